"""The errors that users see. Each shows their own lines, the cause and a way out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from glasstile.diagnostics.location import NOWHERE, Location, callers_of

_MOST_CALLERS = 3  # the outermost ones
# The kinds of a `CompileError` or an `ArgumentError` that are one more built-in exception too.
_ALSO = {**dict.fromkeys(("type", "dtype", "run_time_value"), TypeError), "assertion": AssertionError}
# What a traced function may raise, and its callers still catch under that name.
_KEPT = (ArithmeticError, AssertionError, AttributeError, LookupError, NameError, RuntimeError, TypeError)

_classes: dict[tuple[type, type], type[Error]] = {}


def _joined(ours: type[Error], builtin: type[Exception]) -> type[Error]:
    if issubclass(ours, builtin):
        return ours
    if (parts := (ours, builtin)) not in _classes:
        _classes[parts] = type(ours.__name__, parts, {"__module__": ours.__module__, "_parts": parts})
    return _classes[parts]


def _made(ours: type[Error], builtin: type[Exception], kind: str, message: str) -> Error:
    return _joined(ours, builtin)(kind, message)


class Error(RuntimeError):
    """Base of every error that glasstile raises on purpose.

    `labels` annotate `locations` one by one, `notes` are further lines, and `fix` is the way out.
    """

    _parts: tuple[type[Error], type[Exception]] | None = None

    def __new__(cls, *args: Any, **keywords: Any) -> Any:
        also = _ALSO.get(args[0]) if cls in (CompileError, ArgumentError) and args else None
        return super().__new__(_joined(cls, also) if also else cls)

    @classmethod
    def standing_for(cls, failure: Exception) -> type[Error]:
        """Return this class, joined with the built-in class of a failure, so that `except` still finds it by that."""
        builtin = next(each for each in type(failure).__mro__ if each.__module__ == "builtins")
        return _joined(cls, builtin) if issubclass(builtin, _KEPT) else cls

    def __init__(
        self,
        kind: str,
        message: str,
        *locations: Location,
        labels: Sequence[str] = (),
        notes: Sequence[str] = (),
        fix: str = "",
    ) -> None:
        super().__init__(message)
        padded = [*labels, *[""] * (len(locations) - len(labels))]
        known = [(where, label) for where, label in zip(locations, padded) if where != NOWHERE]
        self.kind = kind
        self.message = message
        self.locations = [where for where, _ in known]
        self.labels = [label for _, label in known]
        self.notes = list(notes)
        self.fix = fix

    def at(self, where: Location) -> Error:
        """Give the error a location if it has none yet."""
        if not self.locations and where != NOWHERE:
            self.locations, self.labels = [where], [""]
        return self

    def __str__(self) -> str:
        lines = [f"error[{self.kind}]: {self.message}"]
        rows = []
        for where, label in zip(self.locations, self.labels):
            callers = [each for each in callers_of(where) if each not in self.locations][-_MOST_CALLERS:]
            rows += [(where, label), *((each, "called from here") for each in callers)]
        name_width = max((len(str(where)) for where, _ in rows), default=0)
        text_width = max((len(where.text) for where, _ in rows), default=0)
        for where, label in rows:
            lines.append(f"  {where!s:{name_width}}   {where.text:{text_width}}    {label}".rstrip())
        lines += [f"  {note}" for note in self.notes]
        if self.fix:
            lines.append(f"  fix: {self.fix}")
        return "\n".join(lines)

    def __reduce__(self) -> tuple[Any, ...]:
        return _made, (*(self._parts or (type(self), RuntimeError)), self.kind, self.message), self.__dict__


class CompileError(Error, ValueError):
    """The program or an option is wrong or unsupported."""


class ArgumentError(Error, ValueError):
    """A call's arguments do not fit. Nothing was launched."""


class KernelFault(Error):
    """A fault found while running."""
