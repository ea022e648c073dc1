"""Sorting, top-k and arg-reductions of tiles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from glasstile import ir
from glasstile.language.ops.tiles import axis_of, check_on_chip
from glasstile.language.tracer.buffers import static_region
from glasstile.language.tracer.dtypes import holds
from glasstile.language.tracer.narrow import widened
from glasstile.language.tracer.tracing import emit, error


def _select(
    source: Any,
    values: Any,
    indices: Any,
    dim: Any,
    count: Callable[[Any, int], int],
    descending: bool,
    nan_first: bool,
) -> None:
    """`count` gives the number of ranks from the source's box and its sorted dimension."""
    src = static_region(widened(source), "the source")
    axis = axis_of(widened(source), src, dim)
    ranks = count(src, axis)
    shape = tuple(ranks if each == axis else extent for each, extent in enumerate(src.extents))
    results = {name: each for name, each in (("values", values), ("indices", indices)) if each is not None}
    if not results:
        raise error("type", "there is nowhere to put the result", "give `values`, `indices` or both")
    boxes = {name: static_region(each, f"`{name}`") for name, each in results.items()}
    check_on_chip(src, *boxes.values())
    for name, box in boxes.items():
        if box.shape != tuple(extent for extent in shape if extent != 1):
            message = f"from {src.extents}, along dimension {axis}, `{name}` gets {shape}, but it has {box.extents}"
            raise error("shape", message)
    length, places = ir.as_int(src.extents[axis]) or 1, boxes.get("indices")
    if places and not holds(places.buffer.dtype, length - 1):
        message = f"`{places.buffer.name}` is {places.buffer.dtype}, which cannot hold the indices of {length}"
        raise error("dtype", f"{message} elements", "make it int32")
    if len(boxes) == 2 and boxes["values"] == boxes["indices"]:
        raise error("race", "the values and the indices cannot go to the same place")
    emit(ir.Sort(src, boxes.get("values"), places, axis, ranks, descending, nan_first))


def _arg_reduction(name: str, descending: bool) -> Callable[..., None]:
    def apply(source: Any, indices: Any, dim: int = -1, values: Any = None, annotations: Any = None) -> None:
        """The position of the extreme along `dim`, and with `values` the extreme. NaN wins, then the lowest index."""
        _select(source, values, indices, dim, lambda src, axis: 1, descending=descending, nan_first=True)

    apply.__name__ = apply.__qualname__ = name
    return apply


reduce_argmax, reduce_argmin = _arg_reduction("reduce_argmax", True), _arg_reduction("reduce_argmin", False)


def sort(
    source: Any, values: Any, indices: Any = None, dim: int = -1, descending: bool = False, annotations: Any = None
) -> None:
    """A stable sort along `dim`, in which NaN is the largest. `values` may be `source` itself."""
    _select(source, values, indices, dim, lambda src, axis: src.extents[axis], bool(descending), bool(descending))


def topk(source: Any, values: Any, indices: Any, dim: int = -1, annotations: Any = None) -> None:
    """The largest k along `dim`, the largest first. k is the extent of `values` there. A tie gives the lowest index."""

    def count(src: ir.Region, axis: int) -> int:
        result = indices if values is None else values
        if result is None:
            return 1
        shape = static_region(result, "`values`").shape
        others = sum(each != axis for each in src.axes)
        ranks = shape[sum(each < axis for each in src.axes)] if len(shape) > others else 1
        if ranks > src.extents[axis]:
            raise error("shape", f"this asks for the largest {ranks} of {src.extents[axis]} elements")
        return int(ranks)

    _select(source, values, indices, dim, count, descending=True, nan_first=True)
