"""Strings that were made from run-time values. The kernel can print one, and Python cannot look into it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from glasstile.language.tracer.tracing import active, error


class Text(str):
    """A string with run-time values or tiles in it. It spells their expressions, and `parts` keeps them."""

    parts: tuple[Any, ...]

    def __add__(self, other: Any) -> Any:
        return joined(self, other) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return joined(other, self) if isinstance(other, str) else NotImplemented


class UnknownText(Text):
    """A string with numbers in it, whose digits are known only when the kernel runs."""

    def __bool__(self) -> bool:
        return True


def _refusing(name: str) -> Callable[..., Any]:
    def method(self: UnknownText, *args: Any, **keywords: Any) -> Any:
        if active() is not None:
            raise unknown_characters(self)
        return getattr(str, name)(self, *args, **keywords)

    return method


def unknown_characters(text: str) -> Exception:
    message = f"the text `{text}` holds a run-time value, but Python needs its characters now"
    return error("run_time_value", message, "use the number itself, or loop at compile time: `for i in list(range(n))`")


_SPECIAL = ("len", "iter", "getitem", "contains", "hash", "eq", "ne", "lt", "le", "gt", "ge", "mul", "rmul", "mod")
for _name in (*(f"__{each}__" for each in _SPECIAL), *(each for each in vars(str) if not each.startswith("_"))):
    setattr(UnknownText, _name, _refusing(_name))


def joined(*parts: Any) -> str:
    """Return the text of strings and formatted values in a row. One of those may say that it `is_unknown`."""
    pieces = tuple(piece for part in parts for piece in getattr(part, "parts", (part,)))
    spelled = "".join(map(str, parts))
    if all(isinstance(each, str) for each in pieces) and not any(isinstance(each, UnknownText) for each in parts):
        return spelled
    is_unknown = any(isinstance(each, UnknownText) or getattr(each, "is_unknown", False) for each in parts)
    result = (UnknownText if is_unknown else Text)(spelled)
    result.parts = pieces
    return result


def unknown(spelled: str) -> UnknownText:
    """Return what Python's own formatting has made of run-time values. A print shows it as it is spelled."""
    result = UnknownText(spelled)
    result.parts = (str(spelled),)
    return result
