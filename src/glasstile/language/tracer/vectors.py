"""Short vectors, such as a float32x4. They exist only while tracing: each lane is an ordinary scalar."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce, wraps
from typing import Any

from glasstile import ir
from glasstile.language.tracer import dtypes
from glasstile.language.tracer.tracing import error
from glasstile.language.tracer.values import Value, common_type, to_expr, to_int, wrap


def _operator(name: str, swapped: bool = False) -> Callable[..., Any]:
    apply = getattr(operator, name)
    return lambda self, *other: _on_lanes(apply, (*other, self) if swapped else (self, *other), {})


class VectorOperand:
    """A vector, or what can be read as one. Operators work lane by lane, and a scalar stands in every lane."""

    __array_ufunc__ = None

    def vector(self) -> Vector:
        raise error("type", f"`{self!r}` is no vector")

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", True)
    __floordiv__, __mod__, __neg__, __abs__ = map(_operator, ("floordiv", "mod", "neg", "abs"))
    __and__, __or__, __xor__, __invert__ = map(_operator, ("and_", "or_", "xor", "invert"))
    __lshift__, __rshift__ = map(_operator, ("lshift", "rshift"))
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))


class Vector(VectorOperand):
    def __init__(self, lanes: Sequence[Any]) -> None:
        kind = common_type(lanes)
        self.lanes = tuple(wrap(to_expr(each, kind)) for each in lanes)
        self.dtype = dtypes.with_lanes(kind, len(lanes))

    def vector(self) -> Vector:
        return self

    def __repr__(self) -> str:
        return f"{self.dtype}({', '.join(map(repr, self.lanes))})"

    def __iter__(self) -> Iterator[Value]:
        return iter(self.lanes)

    def __getitem__(self, lane: Any) -> Value:
        at = to_int(lane, "a lane")
        if not 0 <= at < len(self.lanes):
            raise error("out_of_bounds", f"a {self.dtype} has no lane {at}")
        return self.lanes[at]

    def __bool__(self) -> bool:
        raise error("type", f"a {self.dtype} has a truth for each lane", "test one, from `T.extract_lane`")

    def __eq__(self, other: Any) -> Any:
        return _on_lanes(operator.eq, (self, other), {})

    def __ne__(self, other: Any) -> Any:
        return _on_lanes(operator.ne, (self, other), {})

    def astype(self, dtype: Any) -> Vector:
        kind: Any = dtypes.dtype(dtype)
        if kind.lanes not in (1, len(self.lanes)):
            raise error("type", f"a {self.dtype} cannot be cast to {kind}", "`T.reinterpret` keeps the bits")
        return Vector([getattr(kind, "element", kind)(each) for each in self.lanes])


class Ramp(Vector):
    """`base`, `base + stride`, and so on. With a stride of 1 it may be an index, and then means a slice."""

    def __init__(self, base: Any, stride: Any, lanes: Any) -> None:
        super().__init__([base + at * stride for at in range(to_int(lanes, "the number of lanes", least=2))])
        self.as_slice = slice(base, base + len(self.lanes), stride)


def to_vector(value: Any, lanes: int | None = None) -> Vector:
    """A vector, a short slice or a sequence of scalars. With `lanes`, also one scalar for all of them."""
    if isinstance(value, VectorOperand):
        found = value.vector()
    elif isinstance(value, tuple | list):
        found = Vector(value)
    elif lanes is None:
        raise error("type", f"expected a vector, not `{value!r}`")
    else:
        found = Vector([value] * lanes)
    if lanes not in (None, len(found.lanes)):
        raise error("shape", f"a vector of {lanes} lanes is needed here, not a {found.dtype}")
    return found


@dtypes.make_value.register(dtypes.VectorType)
def _vector_of(kind: dtypes.VectorType, value: Any) -> Vector:
    return to_vector(value, kind.lanes).astype(kind)


def _on_lanes(apply: Callable[..., Any], operands: Sequence[Any], keywords: dict[str, Any]) -> Vector:
    read = [each.vector() if isinstance(each, VectorOperand) else each for each in operands]
    count = next(len(each.lanes) for each in read if isinstance(each, Vector))
    columns = [to_vector(each, count).lanes if isinstance(each, Vector) else [each] * count for each in read]
    return Vector([apply(*lane, **keywords) for lane in zip(*columns)])


def lanewise(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of scalars that also takes vectors."""

    @wraps(function)
    def apply(*operands: Any, **keywords: Any) -> Any:
        if any(isinstance(each, VectorOperand) for each in operands):
            return _on_lanes(function, operands, keywords)
        return function(*operands, **keywords)

    return apply


def regrouped(values: Sequence[Value], kind: ir.DType) -> list[Value]:
    """The bits of `values`, the first lowest, as values of another type."""
    old, new = ir.unsigned(values[0].dtype.bits), ir.unsigned(kind.bits)
    words = [ir.bitcast(each.expr, old) for each in values]
    if new.bits >= old.bits:
        count = new.bits // old.bits
        parts = [ir.cast(each, new) << ir.Const(at % count * old.bits, new) for at, each in enumerate(words)]
        words = [reduce(operator.or_, parts[at : at + count]) for at in range(0, len(parts), count)]
    else:
        words = [ir.cast(each >> ir.Const(shift, old), new) for each in words for shift in range(0, old.bits, new.bits)]
    return [wrap(ir.bitcast(each, kind)) for each in words]
