"""Wide loads and stores, and the functions that make vectors, convert them and take them apart."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from glasstile import ir
from glasstile.language.ops import casts, maths, memory
from glasstile.language.ops.branches import Branch
from glasstile.language.ops.copies import copy, fill
from glasstile.language.tracer.buffers import Handle, Slice
from glasstile.language.tracer.dtypes import as_dtype, vector_type
from glasstile.language.tracer.tracing import error
from glasstile.language.tracer.values import Value, is_scalar, to_address, to_int, type_of
from glasstile.language.tracer.vectors import Vector, VectorOperand, lanewise, regrouped, to_vector

_WORD = ir.UINT32


def Broadcast(value: Any, lanes: Any) -> Vector:
    return to_vector(value, to_int(lanes, "the number of lanes", least=2))


def Shuffle(vectors: Sequence[Any], indices: Sequence[Any]) -> Any:
    """Those lanes of all the `vectors` and scalars, counted from the first. One lane is a scalar."""
    lanes = [lane for each in vectors for lane in ([each] if is_scalar(each) else to_vector(each))]
    chosen = [to_int(each, "a lane", least=0) for each in indices]
    if max(chosen) >= len(lanes):
        raise error("out_of_bounds", f"there are {len(lanes)} lanes, so there is no lane {max(chosen)}")
    return lanes[chosen[0]] if len(chosen) == 1 else Vector([lanes[at] for at in chosen])


def extract_lane(vector: Any, lane: Any) -> Value:
    return to_vector(vector)[lane]


def cast(value: Any, dtype: Any, *args: Any, **keywords: Any) -> Any:
    """The value in another type. A vector is cast lane by lane."""
    kind = vector_type(dtype)
    if kind is None and not isinstance(value, VectorOperand):
        return casts.cast(value, dtype, *args, **keywords)
    lanes = to_vector(value, kind.lanes if kind else None)
    return Vector([casts.cast(each, kind.element if kind else dtype, *args, **keywords) for each in lanes])


def Cast(dtype: Any, value: Any) -> Any:
    return cast(value, dtype)


def reinterpret(value: Any, dtype: Any) -> Any:
    """The same bits as another type of the same width. A vector's first lane has the lowest bits."""
    if isinstance(value, str):
        value, dtype = dtype, value
    kind = vector_type(dtype)
    if kind is None and not isinstance(value, VectorOperand):
        return maths.reinterpret(value, dtype)
    lanes = to_vector(value).lanes if isinstance(value, VectorOperand) else (maths.cast(value, type_of(value)),)
    element, count = (as_dtype(kind.element), kind.lanes) if kind else (as_dtype(dtype), 1)
    if (bits := len(lanes) * lanes[0].dtype.bits) != count * element.bits:
        raise error("type", f"this has {bits} bits, so it cannot be read as a {dtype}")
    found = regrouped(lanes, element)
    return Vector(found) if kind else found[0]


def _on_pairs(name: str, function: Callable[..., Any]) -> Callable[..., Vector]:
    def apply(*operands: Any) -> Vector:
        pairs = [to_vector(each) for each in operands]
        if len({each.dtype for each in pairs}) != 1 or pairs[0].dtype.lanes != 2 or not pairs[0][0].dtype.is_float:
            given = ", ".join(each.dtype for each in pairs)
            raise error("dtype", f"`T.{name}` takes pairs of floats of one type, such as float16x2, not {given}")
        return lanewise(function)(*pairs)

    apply.__name__ = apply.__qualname__ = name
    return apply


add2, sub2, mul2 = (_on_pairs(f"{name}2", getattr(operator, name)) for name in ("add", "sub", "mul"))
fma2, max2, min2, abs2 = (_on_pairs(f"{name}2", getattr(maths, name)) for name in ("fma", "max", "min", "abs"))


def _run(place: Any, bits: int, scope: ir.Scope, name: str) -> Slice:
    """The elements in `bits` from an address on. They may go on into the next row."""
    address = to_address(place)
    buffer, count = address.buffer, bits // address.buffer.dtype.bits
    if buffer.scope is not scope or not count or not buffer.shape:
        message = f"`T.{name}` takes an address in {scope.value} memory, of elements of up to {bits} bits"
        raise error("type", message, "use `T.copy`")
    handle, (*rows, first) = Handle(buffer, named=True), map(Value, address.indices)
    if rows and buffer.strides is None and not (isinstance(buffer.shape[-1], int) and buffer.shape[-1] % count == 0):
        handle = memory.reshape(handle, math.prod(handle.shape))
        rows, first = [], Value(ir.as_expr(sum(map(operator.mul, address.indices, buffer.steps))))
    return handle[(*rows, slice(first, first + count))]  # type: ignore[return-value]


def _load(name: str, bits: int, scope: ir.Scope) -> Callable[..., Any]:
    def load(src: Any, pred: Any = None) -> Any:
        """That many bits from an address on, as uint32s. Where `pred` fails, nothing is read and they are zero."""
        source = _run(src, bits, scope, name)
        held = memory.alloc_local(source.shape, source.dtype)
        if pred is not None:
            fill(held, 0)
        _copy_if(pred, source, held)
        words = regrouped([held[at] for at in range(source.shape[0])], _WORD)  # type: ignore[misc]
        return words[0] if len(words) == 1 else Vector(words)

    load.__name__ = load.__qualname__ = name
    return load


def _store(name: str, bits: int, scope: ir.Scope) -> Callable[..., None]:
    def store(dst: Any, value: Any, pred: Any = None) -> None:
        """Write that many bits from an address on, unless `pred` fails."""
        target = _run(dst, bits, scope, name)
        words = reinterpret(value, f"uint32x{bits // _WORD.bits}" if bits > _WORD.bits else _WORD)
        held = memory.alloc_local(target.shape, target.dtype)
        for at, element in enumerate(regrouped(getattr(words, "lanes", (words,)), target.buffer.dtype)):
            held[at] = element
        _copy_if(pred, held, target)

    store.__name__ = store.__qualname__ = name
    return store


def _copy_if(condition: Any, source: Any, target: Any) -> None:
    branch = Branch(True if condition is None else condition)
    if branch.then():
        copy(source, target)
    branch.close()


ldg32, ldg64, ldg128, ldg256 = (_load(f"ldg{bits}", bits, ir.Scope.GLOBAL) for bits in (32, 64, 128, 256))
stg32, stg64, stg128, stg256 = (_store(f"stg{bits}", bits, ir.Scope.GLOBAL) for bits in (32, 64, 128, 256))
lds32, lds64, lds128 = (_load(f"lds{bits}", bits, ir.Scope.SHARED) for bits in (32, 64, 128))
sts32, sts64, sts128 = (_store(f"sts{bits}", bits, ir.Scope.SHARED) for bits in (32, 64, 128))
