"""What is looked for only on request: accesses past a tensor's edge, and the first NaN or infinity."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.diagnostics import Location
from glasstile.sim.engine.strand import Strand, Value
from glasstile.sim.state.storage import subscript


@dataclass
class Edge:
    """A line that reaches past the edge of a global tensor: how many elements in all, and the first of them."""

    loc: Location
    tensor: str
    count: int
    element: str
    block: tuple[int, int, int]

    def __str__(self) -> str:
        return (
            f"{self.loc}   {self.loc.text}    {self.count} past the edge of `{self.tensor}`,"
            f" first {self.element} in block {self.block}"
        )


def note_edge(strand: Strand, buffer: ir.Buffer, count: int, first: Sequence[int]) -> None:
    loc, edges = strand.site.loc, strand.block.launch.edges
    if (loc, buffer.name) not in edges:
        edges[loc, buffer.name] = Edge(loc, buffer.name, 0, subscript(buffer, first), strand.block.index)
    edges[loc, buffer.name].count += count


def past_edge(strand: Strand, buffer: ir.Buffer, indices: Sequence[Any], lanes: Any) -> None:
    if strand.block.settings.report_edges and lanes.any():
        lanes = np.broadcast_to(lanes, strand.shape)
        first = [np.broadcast_to(index, strand.shape).flat[lanes.argmax()] for index in indices]
        note_edge(strand, buffer, int(lanes.sum()), first)


def _is_float(values: Any) -> bool:
    return values.dtype.kind not in "iub"


def _made(result: Any, sources: Sequence[Any]) -> Any:
    """Return where `result` is a NaN that no source is, or an infinity from finite sources."""
    made_nan, made_infinity = np.isnan(result), np.isinf(result)
    for source in filter(_is_float, sources):
        made_nan, made_infinity = made_nan & ~np.isnan(source), made_infinity & np.isfinite(source)
    return made_nan | made_infinity


def check_lanes(strand: Strand, name: str, result: Any, sources: Sequence[Any]) -> None:
    made = strand.narrowed(_made(result, sources))
    if strand.taint is not None:
        made = made & (strand.taint == 0)
    if made.any():
        at = np.broadcast_to(made, strand.shape).argmax()
        value, *operands = (np.broadcast_to(each, strand.shape).flat[at] for each in (result, *sources))
        message = f"{name}({', '.join(map(str, operands))}) makes {value} in {result.dtype}"
        raise strand.fault("nan", message, made, fix="clamp or mask the operands, or compute in a wider type")


def nan_checked(name: str, function: Callable[..., Any], args: list[Value]) -> Value:
    def value(strand: Strand) -> Any:
        operands = [arg(strand) for arg in args]
        result = function(*operands)
        check_lanes(strand, name, result, operands)
        return result

    return value


def checked_update(strand: Strand, update: Callable[..., Any]) -> Callable[..., Any]:
    """Return an atomic's update function, made to raise if it creates a NaN or an infinity."""

    def checked(old: Any, *operands: Any) -> Any:
        new = update(old, *operands)
        if (made := _made(new, [old, *operands])).any():
            message = f"an atomic turns {old[made][0]} into {new[made][0]} in {new.dtype}"
            raise strand.fault("nan", message, fix="scale the operands, or accumulate in a wider type")
        return new

    return checked


def check_tile(strand: Strand, name: str, result: Any, sources: Sequence[Any], taint: Any) -> None:
    """Raise if a tile operation has made a NaN or an infinity.

    Each source broadcasts against `result`, and stands for the worst value that goes into that element.
    """
    if _is_float(result) and (made := _made(result, sources) & (taint is None or taint == 0)).any():
        index = tuple(map(int, np.argwhere(made)[0]))
        message = f"{name} makes {result[index]} in {result.dtype}, at {list(index)} of its result"
        raise strand.fault("nan", message, fix="scale the operands, or compute in a wider type")


def check_instruction(strand: Strand, name: str, results: Sequence[Any], operands: Sequence[Any]) -> None:
    """Raise if an instruction has made a NaN or an infinity that none of its lanes had. Packed operands are skipped."""
    if all(map(_is_float, operands)):
        sources = [worst(each, None) for each in operands]
        for result in filter(_is_float, results):
            check_tile(strand, f"`{name}`", np.broadcast_to(result, strand.shape), sources, ~strand.active)


def worst(values: Any, axis: int | None) -> Any:
    """Return NaN if one lies along `axis`, else infinity if one does, else a finite number."""
    return np.abs(values.astype(np.float64)).max(axis, keepdims=axis is not None)
