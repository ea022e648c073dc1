"""Atomic operations on elements and on tiles."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from glasstile import ir
from glasstile.language.ops.copies import for_each, is_per_thread
from glasstile.language.tracer.boxes import resolve
from glasstile.language.tracer.buffers import Element, Handle, Slice, check_inside, to_element, to_region
from glasstile.language.tracer.extents import sources
from glasstile.language.tracer.sharing import check_iterations
from glasstile.language.tracer.tracing import Kind, current, emit, error, here, launch, settled
from glasstile.language.tracer.values import Value, as_term, to_term
from glasstile.language.tracer.vectors import Vector, to_vector

_ORDERS = {name: name for name in ("relaxed", "acquire", "release", "acq_rel", "seq_cst")} | {"consume": "acquire"}
# Only a read can acquire, and only a write can release (PTX ISA, `ld` and `st`).
_NOT_FOR = {"load": ("release", "acq_rel"), "store": ("acquire", "acq_rel")}


def _order(given: str | None, op: str) -> str:
    allowed = [name for name, order in _ORDERS.items() if order not in _NOT_FOR.get(op, ())]
    if given is not None and given not in allowed:
        message = f"`T.atomic_{op}` has no `memory_order` {given!r}"
        raise error("value", message, f"use one of {', '.join(allowed)}")
    return _ORDERS[given or "relaxed"]


def _check_target(op: str, buffer: ir.Buffer) -> None:
    if buffer.scope not in (ir.Scope.GLOBAL, ir.Scope.SHARED):
        message = f"atomics work on global and shared memory, but `{buffer.name}` is a {buffer.scope.value} buffer"
        raise error("type", message, "use a plain update, such as `+=`")
    if op in ("and", "or", "xor") and not buffer.dtype.is_integer:
        raise error("dtype", f"a bitwise atomic needs integers, but `{buffer.name}` is {buffer.dtype}")


def _on_element(op: str, element: Element, value: Any, order: str, returns: bool) -> Any:
    buffer = element.buffer
    _check_target(op, buffer)
    result = ir.Var("previous", buffer.dtype) if returns else None
    operand = None if op == "load" else to_term(op, value, buffer.dtype)
    emit(ir.Atomic(op, buffer, element.indices, operand, result, order))
    return None if result is None else Value(result)


def _on_tile(op: str, target: ir.Region, source: ir.Region | ir.Expr, order: str, per_thread: bool) -> None:
    _check_target(op, target.buffer)

    def body(at: Sequence[ir.Expr]) -> ir.Body:
        value = ir.Load(source.buffer, source.at(at)) if isinstance(source, ir.Region) else source
        operand = as_term(op, value, target.buffer.dtype)
        return (ir.Atomic(op, target.buffer, target.at(at), operand, order=order),)

    check_iterations(target.shape)
    for_each(target.shape, per_thread, body)


def _warn_if_repeated(source: ir.Region, target: ir.Region) -> None:
    """TileLang takes each element of a local array from just one thread, so there the result is another."""
    tracer = current()
    everyone = all(block.kind in (Kind.HOST, Kind.KERNEL, Kind.LOOP) for block in tracer.block.outwards())
    if source.buffer.scope is ir.Scope.LOCAL and everyone and launch().thread_count > 1:
        found = [sources(index, tracer.definitions) for index in target.origin]
        if not any(ir.THREAD in variables or roots for variables, roots in found):
            message = f"every thread applies its own `{source.buffer.name}` here; to apply it once, make it a fragment"
            warnings.warn_explicit(message, UserWarning, *here())


def _check_covered(dst: Any, target: ir.Region, value: Any) -> None:
    """A copy may fill the start of a longer slice. An atomic that did so would silently leave the rest out."""
    if isinstance(dst, Slice):
        for axis, (written, reached) in enumerate(zip(dst.bounds.extents, target.extents)):
            if isinstance(written, int) and isinstance(reached, int) and reached < written:
                message = f"`{value!r}` covers {reached} of the {written} elements along dimension {axis} of `{dst!r}`"
                raise error("shape", message, "slice both sides to the same extents; to broadcast, use `T.Parallel`")


def _spread(value: Any, dst: Any) -> Any:
    """A box of one element is a value for all of a larger target."""
    if isinstance(value, Handle | Slice) and isinstance(dst, Handle | Slice):
        source = to_region(value, "the source of an atomic")
        if not source.shape and to_region(dst, "the target of an atomic").shape:
            return Element(source.buffer, source.origin)
    return value


def _atomic(op: str) -> Callable[..., Any]:
    def apply(
        dst: Any,
        value: Any,
        memory_order: str | None = None,
        return_prev: bool = False,
        use_tma: bool = False,
        annotations: Any = None,
    ) -> Any:
        """One atomic on an element, or one for each element of a box. Two boxes must have one shape."""
        order = _order(memory_order, op)
        if not isinstance(dst, Handle | Slice) and not isinstance(value, Handle | Slice):
            return _on_element(op, to_element(dst, "the target of an atomic"), value, order, return_prev)
        if return_prev:
            raise error("type", "an atomic on a tile cannot return the old values", "loop over it with `T.Parallel`")
        value = _spread(value, dst)
        if isinstance(value, Handle | Slice) and value.buffer.shape:
            source, target = resolve(value, dst)
            _check_covered(dst, target, value)
            _warn_if_repeated(source, target)
            return _on_tile(op, target, source, order, is_per_thread(source))
        target = to_region(dst, "the target of an atomic")
        term = to_term(op, value, target.buffer.dtype)
        return _on_tile(op, target, settled("value", term), order, is_per_thread())

    apply.__name__ = apply.__qualname__ = f"atomic_{op}"
    return apply


atomic_add, atomic_max, atomic_min = map(_atomic, ("add", "max", "min"))
atomic_and, atomic_or, atomic_xor = map(_atomic, ("and", "or", "xor"))


def _run(operand: Any, count: int) -> ir.Region:
    """`count` elements along the last dimension."""
    region = operand.bounds if isinstance(operand, Slice) else to_region(operand, "an operand of a vector atomic")
    if isinstance(operand, Element):
        region = replace(region, origin=operand.origin)
    if not region.origin:
        raise error("shape", f"`{region.buffer.name}` is a single value, where {count} are needed")
    return check_inside(ir.Region(region.buffer, region.origin, (*[1] * (len(region.origin) - 1), count)))


def _lanes(operand: Any, count: int) -> list[Element]:
    """The elements of that run, each of which stays in the slice that the operand was taken from."""
    run, outer = _run(operand, count), operand.within if isinstance(operand, Element | Slice) else None
    return [Element(run.buffer, run.at([lane]), outer) for lane in range(count)]


def _vector_add(count: int) -> Callable[..., Any]:
    def apply(dst: Any, value: Any, return_prev: bool = False) -> Vector | None:
        """Add consecutive elements, starting at those two. With `return_prev`, give the old ones."""
        target, places = _run(dst, count), _lanes(dst, count)
        given = [] if isinstance(value, Vector) else _lanes(value, count)
        may_leave = any(each.within is not None and each.indices != each.origin for each in (*places, *given))
        if not return_prev and given and not may_leave:
            _on_tile("add", target, _run(value, count), "relaxed", per_thread=True)
            return None
        if given:
            value = Slice(_run(value, count), (len(given[0].origin) - 1,), given[0].within)
        terms = to_vector(value, count)
        return Vector([_on_element("add", place, term, "relaxed", True) for place, term in zip(places, terms)])

    apply.__name__ = apply.__qualname__ = f"atomic_addx{count}"
    return apply


atomic_addx2, atomic_addx4 = map(_vector_add, (2, 4))


def atomic_exchange(dst: Any, value: Any, memory_order: str | None = None) -> Value:
    """Store a value, and give the old one."""
    order = _order(memory_order, "exchange")
    return _on_element("exchange", to_element(dst, "the target of an atomic"), value, order, True)


def atomic_load(src: Any, memory_order: str = "seq_cst") -> Value:
    order = _order(memory_order, "load")
    return _on_element("load", to_element(src, "the source of an atomic load"), None, order, True)


def atomic_store(dst: Any, src: Any, memory_order: str = "seq_cst") -> None:
    _on_element("store", to_element(dst, "the target of an atomic store"), src, _order(memory_order, "store"), False)
