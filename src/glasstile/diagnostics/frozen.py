"""Immutable dataclasses that are quick to define.

`dataclass(frozen=True)` compiles six methods for each class, which takes a millisecond, and a first compile imports
two hundred such classes. Here only `__init__` is compiled, and all classes share the other methods. `fields` and
`replace` work as usual. A subclass that adds fields takes one of these decorators too.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import MISSING, FrozenInstanceError, dataclass, field, fields
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda decorator: decorator


_Class = TypeVar("_Class")


def _initializer(cls: Any) -> Callable[..., None]:
    """Return the `__init__` that a frozen dataclass with these fields has."""
    scope: dict[str, Any] = {"__name__": cls.__module__, "_set": object.__setattr__, "_missing": MISSING}
    positional: list[str] = []
    by_keyword: list[str] = []
    lines = []
    for each in fields(cls):
        assert each.init, "a frozen class takes every field as an argument"
        name = parameter = value = each.name
        if each.default is not MISSING:
            scope[f"_default_{name}"], parameter = each.default, f"{name}=_default_{name}"
        elif each.default_factory is not MISSING:
            scope[f"_make_{name}"], parameter = each.default_factory, f"{name}=_missing"
            value = f"_make_{name}() if {name} is _missing else {name}"
        (by_keyword if each.kw_only else positional).append(parameter)
        lines.append(f"_set(self, {name!r}, {value})")
    lines.append("self.__post_init__()" if hasattr(cls, "__post_init__") else "pass")
    parameters = ["self", *positional, *["*"] * bool(by_keyword), *by_keyword]
    exec(f"def __init__({', '.join(parameters)}): {'; '.join(lines)}", scope)
    scope["__init__"].__qualname__ = f"{cls.__qualname__}.__init__"
    return scope["__init__"]


def _refuse_change(self: Any, name: str, value: Any = None) -> NoReturn:
    raise FrozenInstanceError(f"cannot change `{name}` of a `{type(self).__name__}`; use `dataclasses.replace`")


def _represent(self: Any) -> str:
    shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _supply(cls: type, **methods: Callable[..., Any]) -> None:
    """Give `cls` each of the methods that it does not define itself."""
    for name, method in methods.items():
        if vars(cls).get(name) is None:
            setattr(cls, name, method)


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
def frozen_by_identity(cls: type[_Class]) -> type[_Class]:
    """Like `dataclass(frozen=True, eq=False)`, but a `__repr__` of a base class is kept."""
    cls.__doc__ = cls.__doc__ or cls.__name__  # else `dataclass` makes one from the signature
    dataclass(init=False, eq=False, repr=False)(cls)
    if "__init__" not in vars(cls):
        _supply(cls, __init__=_initializer(cls))
    _supply(cls, __setattr__=_refuse_change, __delattr__=_refuse_change)
    if cls.__repr__ is object.__repr__:
        _supply(cls, __repr__=_represent)
    return cls


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: type[_Class]) -> type[_Class]:
    """Like `dataclass(frozen=True)`: compared, hashed and shown by its fields."""
    names = [each.name for each in fields(frozen_by_identity(cls)) if each.compare]  # type: ignore[arg-type]
    values = attrgetter(*names) if len(names) > 1 else lambda self: tuple(getattr(self, name) for name in names)

    def equals(self: Any, other: Any) -> Any:
        return values(self) == values(other) if type(other) is type(self) else NotImplemented

    _supply(cls, __eq__=equals, __hash__=lambda self: hash(values(self)), __repr__=_represent)
    return cls
