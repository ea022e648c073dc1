"""Printing, breakpoints, assertions and assumptions."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from glasstile import ir
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.records import MOST_ELEMENTS, DebugAssert, DebugPrint
from glasstile.language.tracer.buffers import Handle, Slice, check_inside, to_region, to_slice
from glasstile.language.tracer.narrow import NarrowTile, widened
from glasstile.language.tracer.objects import parts_of
from glasstile.language.tracer.text import Text, UnknownText, joined, unknown
from glasstile.language.tracer.tracing import current, emit, error, here, in_kernel, launch
from glasstile.language.tracer.values import Value, is_scalar, number_type, to_condition, to_expr, to_int

_CONVERSIONS = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


@frozen
class _Formatted:
    """A run-time value or a tile in an f-string."""

    value: Any
    spec: str = ""

    def __str__(self) -> str:
        return str(self.value)

    @property
    def is_unknown(self) -> bool:
        return number_type(self.value) is not None


def field(value: Any, conversion: int, spec: str) -> Any:
    """One `{...}` of an f-string."""
    if isinstance(value, Value | Handle | Slice):
        return _Formatted(value, spec)
    if isinstance(value, Text):
        return value
    if _is_run_time(value) and not spec:
        return joined(*_pieces(value), *[unknown("")] * is_unknown(value))
    shown = format(_CONVERSIONS[conversion](value) if conversion in _CONVERSIONS else value, spec)
    return unknown(shown) if is_unknown(value) else shown


def is_unknown(value: Any) -> bool:
    """Whether the text of this object would show a number that is known only at run time."""
    return any(isinstance(each, UnknownText) or number_type(each) is not None for each in parts_of(value))


def _pieces(item: Any) -> list[str | _Formatted]:
    """Text, scalars and tiles."""
    if isinstance(item, tuple | list) and any(map(_is_run_time, item)):
        inner = [piece for each in item for piece in (", ", *_pieces(each))]
        opening, closing = "[]" if isinstance(item, list) else "()"
        return [opening, *inner[1:], closing]
    return list(item.parts) if isinstance(item, Text) else [_Formatted(item) if _is_run_time(item) else str(item)]


def _is_run_time(item: Any) -> bool:
    return isinstance(item, Value | Handle | Slice | Text) or (
        isinstance(item, tuple | list) and any(map(_is_run_time, item))
    )


def _selection(block: Any, thread: Any) -> dict[str, Any]:
    kernel = launch()
    if block is not None:
        block = tuple(to_int(each, "`block`", 0) for each in (block if isinstance(block, tuple | list) else (block,)))
        if not 1 <= len(block) <= len(ir.BLOCK):
            raise error("value", "`block` is an index, or a tuple of up to three")
        if any(
            index >= (ir.as_int(extent) or math.inf) for index, extent in zip(block, (*kernel.grid, ir.ONE, ir.ONE))
        ):
            raise error("value", f"there is no block {block} in a grid of {kernel.grid}")
    if thread is not None:
        indices = [to_int(each, "`thread`", 0) for each in (thread if isinstance(thread, tuple | list) else (thread,))]
        if len(indices) == 1:
            thread = indices[0]
        elif not 1 < len(indices) <= 3 or any(index >= size for index, size in zip(indices, kernel.threads)):
            raise error("value", f"there is no thread {tuple(indices)} in a block of {kernel.threads}")
        else:
            thread = sum(index * step for index, step in zip(indices, ir.row_major(kernel.threads[::-1])[::-1]))
        if thread >= kernel.thread_count:
            raise error("value", f"there is no thread {thread} in a block of {kernel.thread_count}")
    return {"block": block, "thread": thread}


def _checked(spec: str, dtype: ir.DType) -> str:
    if isinstance(spec, Text):
        raise error("run_time_value", f"the format `{spec}` must be known at compile time")
    try:
        format(0.0 if dtype.is_float else False if dtype == ir.BOOL else -1, spec)
    except (ValueError, OverflowError):
        raise error("value", f"`{spec}` is no format for a {dtype}", "use one of Python's for numbers") from None
    return spec


def _line(message: str, pieces: Sequence[str | _Formatted]) -> dict[str, Any]:
    """The fields of a statement that says text and scalars. Plain text joins the message."""
    if all(isinstance(each, str) for each in pieces):
        return {"message": " ".join(filter(None, (message, "".join(map(str, pieces)).strip())))}
    values: list[ir.Expr | str] = []
    specs: list[str] = []
    for piece in pieces:
        if isinstance(piece, _Formatted):
            values.append(value := to_expr(piece.value))
            specs.append(_checked(piece.spec, value.dtype))
        elif values and isinstance(values[-1], str):
            values[-1] += piece
        else:
            values.append(piece)
            specs.append("")
    return {"message": message, "values": tuple(values), "specs": tuple(specs) if any(specs) else ()}


def _tile(operand: Any, what: str, spec: str = "") -> dict[str, Any]:
    """The fields of a statement that shows a tile. Of a packed tensor it shows whole bytes."""
    box = to_slice(widened(operand), what)
    region, axes, kind = check_inside(box.bounds), box.sliced, getattr(operand, "narrow", None)
    if region.buffer.arrivals is not None:
        raise error("type", f"`{region.buffer.name}` is a barrier, and has no elements to print")
    if math.prod(ir.as_int(each) or 0 for each in region.extents) > MOST_ELEMENTS:
        raise error("size", f"`{box!r}` has over {MOST_ELEMENTS} elements, too many to print", "print a slice")
    specs = (_checked(spec, region.buffer.dtype),) * bool(spec)
    if kind and operand.is_packed:
        (*starts, start), (*extents, extent) = region.origin, region.extents
        count = (start % 2 + extent + 1) // 2
        region = ir.Region(operand.buffer, (*starts, start // 2), (*extents, ir.as_int(count) or count))
        axes = tuple(sorted({*axes, len(starts)}))
    whole = len(axes) == len(region.extents)
    return {"region": region, "axes": None if whole else axes, "specs": specs, "narrow": str(kind or "")}


def _emit_print(pieces: Sequence[str | _Formatted], message: str, layout: bool = False, **selection: Any) -> None:
    """Each tile is a print of its own, headed by the text before it."""
    start = 0
    for position, piece in enumerate(pieces):
        if isinstance(piece, _Formatted) and isinstance(piece.value, Handle | Slice):
            line = _line(message, pieces[start:position])
            if "values" in line:
                emit(DebugPrint(**line, **selection))
                line = {}
            emit(DebugPrint(**line, **_tile(piece.value, "a printed tile", piece.spec), layout=layout, **selection))
            start, message = position + 1, ""
    line = _line(message, pieces[start:])
    if not start or any(line.values()):
        emit(DebugPrint(**line, **selection))


def print(
    obj: Any = None,
    msg: str = "",
    block: Any = None,
    thread: Any = None,
    layout: bool = False,
    *,
    warp_group_id: int = 0,
    warp_id: int = 0,
) -> None:
    """Print a scalar or a string from each thread, or a tile once for each block. The warp arguments are ignored."""
    if isinstance(obj, float):  # a constant keeps all its digits
        obj = Value(ir.Const(obj, ir.FLOAT64))
    pieces = [] if obj is None else _pieces(Value(to_expr(obj)) if is_scalar(obj) else obj)
    if _is_run_time(msg):
        pieces, msg = [*_pieces(msg), " ", *pieces], ""
    _emit_print(pieces, str(msg), layout=bool(layout), **_selection(block, thread))


def python_print(*items: Any, **options: Any) -> None:
    """Python's `print`: from the kernel if it is given a run-time value, and otherwise now."""
    if not in_kernel() or not any(map(_is_run_time, items)):
        return builtins.print(*items, **options)
    separator = " " if options.get("sep") is None else options["sep"]
    pieces = [piece for item in items for piece in (separator, *_pieces(item))][1:]
    labelled = len(items) > 1 and not _is_run_time(items[0]) and separator == " "
    _emit_print(pieces[2:] if labelled else pieces, str(items[0]) if labelled else "")


def print_layout(buffer: Any, msg: str = "", block: Any = 0) -> None:
    """Print who holds each element of a tile, or which bank it lies in."""
    tile = _tile(buffer, "the tile of `T.print_layout`")
    emit(DebugPrint(str(msg), **tile, layout=True, only_layout=True, **_selection(block, None)))


def breakpoint() -> None:
    """Stop in the simulator's debugger, with the run-time values and buffers that have names here."""
    tracer = current()
    found: dict[str, ir.Expr | ir.Region] = {}
    for name, value in tracer.calls[-1].live().items():
        if isinstance(value, NarrowTile):
            value = Handle(value.buffer) if value.is_packed else value.wide
        if isinstance(value, Handle | Slice):
            if value.buffer.arrivals is None:
                found[name] = to_region(value, name)
        elif isinstance(value, Value) or (isinstance(value, int | float) and abs(value) < 2**63):
            found[name] = to_expr(value)
    emit(ir.Breakpoint(tuple(found), tuple(found.values())))


def assertion(condition: Any, message: Any) -> ir.Assert:
    """Emit an assertion. If its message is an f-string, it shows the values of the thread that fails."""
    pieces = [
        str(each) if isinstance(getattr(each, "value", ""), Handle | Slice) else each for each in _pieces(message)
    ]
    line: dict[str, Any] = _line("", pieces) | {"message": "".join(map(str, pieces))}
    return DebugAssert(to_condition(condition), **line, loc=here())


def device_assert(condition: Any, msg: str = "", no_stack_info: bool = False) -> None:
    """Stop the kernel, with the message and this line, unless the condition holds."""
    promise(assertion(condition, msg))


def assume(condition: Any) -> None:
    """Promise that a condition holds from here to the end of the block. The simulator checks it."""
    promise(ir.Assume(to_condition(condition), loc=here()))


def promise(stmt: ir.Assert | ir.Assume) -> None:
    """Emit an assumption. One that is made outside `T.Kernel` goes at the start of every later launch."""
    if in_kernel():
        return emit(stmt)
    tracer = current()
    reached = ir.all_of([block.condition for block in tracer.block.outwards()])
    tracer.promises.append(replace(stmt, condition=~reached | stmt.condition))
