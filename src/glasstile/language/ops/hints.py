"""Layouts that a program gives, and its hints to the compiler."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from glasstile import ir, layout
from glasstile.arith import Facts
from glasstile.diagnostics import remark
from glasstile.language.ops.memory import on_host
from glasstile.language.tracer import limits
from glasstile.language.tracer.absent import lacking
from glasstile.language.tracer.buffers import Handle, to_buffer
from glasstile.language.tracer.extents import Extent, to_shape
from glasstile.language.tracer.narrow import NarrowTile
from glasstile.language.tracer.tracing import check_limit, current, error, here, launch, tracing
from glasstile.language.tracer.values import Value, public, to_expr, to_index, to_int

WARPGROUP_THREADS = 128
_CHECKED_ELEMENTS = 1 << 18  # a layout of up to this many is tried on every element
_TILELANG = {
    r"index|thread|get_\w*forward_\w+|map_region_bounds": "call `map_forward_index` or `map_forward_thread`",
    r"inverse|condense_rep_var|as_post_collective": "write that layout as a function of its own",
}


def _call(function: Callable[..., Any], variables: Sequence[ir.Var]) -> list[ir.Expr]:
    with tracing(None):  # a formula is one expression, so no part of it may be given a name in the kernel
        result = function(*map(Value, variables))
        return [to_index(each) for each in (result if isinstance(result, list | tuple) else (result,))]


class Layout:
    """`forward_fn` maps the indices of an element to its physical indices, which are stored row-major."""

    def __init__(self, shape: Any, forward_fn: Callable[..., Any]) -> None:
        self.extents, self.forward_fn = to_shape(shape), forward_fn

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(public, self.extents))

    def __call__(self, *indices: Any) -> Any:
        return self.forward_fn(*indices)

    def get_input_shape(self) -> list[Any]:
        return list(self.shape)

    def map_forward_index(self, indices: Sequence[Any]) -> list[Any]:
        found = self.forward_fn(*indices)
        return list(found) if isinstance(found, list | tuple) else [found]

    def _physical(self) -> tuple[list[ir.Expr], list[tuple[int, int]], dict[ir.Var, int]]:
        """The physical indices as formulas, the bounds of each, and the extents of their variables."""
        dims = [to_int(extent, "the shape of a buffer with a layout") for extent in self.extents]
        dtype = ir.as_expr(math.prod(dims)).dtype
        ranges = {ir.Var(f"i{axis}", dtype): extent for axis, extent in enumerate(dims)}
        facts = Facts().ranging(*ranges.items())
        physical = [facts.simplify(each) for each in _call(self.forward_fn, list(ranges))]
        return physical, [_bounds(each, ranges, facts) for each in physical], ranges

    def get_output_shape(self) -> list[int]:
        return [high + 1 for _, high in self._physical()[1]]

    def map_linearized_forward_index(self, indices: Sequence[Any]) -> Any:
        return _flat(self.map_forward_index(indices), self.get_output_shape())

    def is_equal(self, other: Any) -> bool:
        """Whether they give every element the same physical indices."""
        if not isinstance(other, Layout) or self.extents != other.extents:
            return False
        (ours, _, our_ranges), (theirs, _, their_ranges) = self._physical(), other._physical()
        return np.array_equal(_table(ours, our_ranges), _table(theirs, their_ranges))

    def reshape(self, shape: Sequence[int]) -> Layout:
        """Return this layout for another shape. Each element, counted in row-major order, keeps its place."""
        _check_reshape(self.shape, shape)
        return Layout(shape, lambda *at: self.forward_fn(*ir.unravel(_flat(at, shape), self.shape)))

    __getattr__ = lacking(_TILELANG)

    def repeat(self, dim: int, factor: int) -> Layout:
        """`factor` of these along one dimension, stored one after another."""
        axis = range(len(self.shape))[dim]

        def forward(*at: Any) -> list[Any]:
            which, within = divmod(at[axis], self.shape[axis])
            return [which, *self.map_forward_index((*at[:axis], within, *at[axis + 1 :]))]

        return Layout([extent * factor if at == axis else extent for at, extent in enumerate(self.shape)], forward)

    def expand(self, leading_shape: Any) -> Layout:
        """Return this layout with further leading dimensions, and a copy of it for each of their indices."""
        count = len(leading := to_shape(leading_shape))
        return Layout((*leading, *self.extents), lambda *at: [*at[:count], *self.map_forward_index(at[count:])])

    def mapped(self, buffer: ir.Buffer) -> layout.Mapped:
        if self.extents != buffer.shape:
            raise error("layout", f"this layout has shape {self.extents}, but `{buffer.name}` has {buffer.shape}")
        physical, bounds, ranges = self._physical()
        variables, dims = list(ranges), list(ranges.values())
        sizes = [high + 1 for _, high in bounds]
        if any(low < 0 for low, _ in bounds) or math.prod(sizes) < math.prod(dims):
            raise error("layout", f"this layout does not give each element of `{buffer.name}` a place of its own")
        formula = ir.as_expr(_flat(physical, sizes))
        if math.prod(dims) <= _CHECKED_ELEMENTS:
            places = ir.evaluate(formula, dict(zip(variables, np.indices(dims, sparse=True))))
            if len(np.unique(places)) < math.prod(dims):
                raise error("layout", f"this layout puts two elements of `{buffer.name}` in one place")
        return layout.Mapped(tuple(variables), formula, math.prod(sizes))


def _flat(indices: Sequence[Any], shape: Sequence[int]) -> Any:
    return sum(index * step for index, step in zip(indices, ir.row_major(shape)))


def _check_reshape(old: Sequence[int], new: Sequence[int]) -> None:
    if math.prod(new) != math.prod(old):
        raise error("layout", f"a layout of shape {old} cannot take the shape {tuple(new)}")


def _table(formulas: Sequence[ir.Expr], ranges: dict[ir.Var, int]) -> list[Any]:
    shape = tuple(ranges.values())
    values = dict(zip(ranges, np.indices(shape, sparse=True)))
    return [np.broadcast_to(ir.evaluate(each, values), shape) for each in formulas]


def _bounds(index: ir.Expr, extents: dict[ir.Var, int], facts: Facts) -> tuple[int, int]:
    """Exact where the index can be tabulated."""
    if index.buffers or not index.vars <= extents.keys():
        raise error("layout", f"a layout may depend on the element's indices only, but this gives `{index}`")
    used = list(index.vars)
    if math.prod(extents[var] for var in used) > limits.TILE_ELEMENTS:
        return facts.bounds(index)
    table = ir.evaluate(index, dict(zip(used, np.indices([extents[var] for var in used], sparse=True))))
    return int(np.min(table)), int(np.max(table))


class Fragment:
    """Which thread holds each element. With `replicate` above 1, the functions also take the number of the copy."""

    def __init__(
        self,
        shape: Any,
        forward_fn: Callable[..., Any] | None = None,
        forward_thread_fn: Callable[..., Any] | None = None,
        replicate: int = 1,
        forward_index_fn: Callable[..., Any] | None = None,
    ) -> None:
        self.shape = tuple(to_int(extent, "the shape of a fragment", least=1) for extent in to_shape(shape))
        self.copies = to_int(replicate, "`replicate`", least=1)
        check_limit(math.prod(self.shape) * self.copies, limits.TILE_ELEMENTS, "elements of a fragment")
        function = forward_fn or forward_thread_fn
        if function is None:
            raise error("layout", "a `T.Fragment` needs `forward_fn` or `forward_thread_fn`")
        self.thread_fn = function

    def get_input_shape(self) -> list[int]:
        return list(self.shape)

    def _thread(self, *at: Any) -> Any:
        """The holder of an element's copy, whose number comes last."""
        found = self.thread_fn(*(at if self.copies > 1 else at[:-1]))
        return found[0] if isinstance(found, list | tuple) else found

    def map_forward_thread(self, indices: Sequence[Any]) -> list[Any]:
        return [self._thread(*indices, 0)]

    def _owner(self) -> tuple[ir.Expr, dict[ir.Var, int]]:
        """The holder, as a formula of the indices and the number of the copy, and the extents of those."""
        extents = {ir.Var(f"i{axis}"): extent for axis, extent in enumerate((*self.shape, self.copies))}
        return _call(self._thread, list(extents))[0], extents

    def get_thread_size(self) -> int:
        return _bounds(*self._owner(), Facts())[1] + 1

    def is_equal(self, other: Any) -> bool:
        """Whether they give every element to the same threads."""
        if not isinstance(other, Fragment):
            return False
        (ours, our_ranges), (theirs, their_ranges) = self._owner(), other._owner()
        return np.array_equal(_table([ours], our_ranges), _table([theirs], their_ranges))

    __getattr__ = lacking(_TILELANG)

    def _derived(self, shape: Sequence[int], copies: int, thread: Callable[..., Any]) -> Fragment:
        return Fragment(shape, forward_thread_fn=thread if copies > 1 else lambda *at: thread(*at, 0), replicate=copies)

    def repeat(self, repeats: Sequence[int], repeat_on_thread: bool = False, lower_dim_first: bool = True) -> Fragment:
        """Tile this layout along each dimension. The copies go to further registers, or else to further threads."""
        if len(repeats) != len(self.shape):
            raise error("rank", f"a layout of shape {self.shape} is repeated by {len(self.shape)} numbers")
        size, order = self.get_thread_size() * bool(repeat_on_thread), 1 if lower_dim_first else -1
        steps = ir.row_major(repeats[::order])[::order]

        def thread(*at: Any) -> Any:
            which = sum(index // extent * step for index, extent, step in zip(at, self.shape, steps))
            return self._thread(*(index % extent for index, extent in zip(at, self.shape)), at[-1]) + size * which

        return self._derived([extent * count for extent, count in zip(self.shape, repeats)], self.copies, thread)

    def reshape(self, shape: Sequence[int]) -> Fragment:
        """Return this layout for another shape. Each element, counted in row-major order, keeps its thread."""
        _check_reshape(self.shape, shape)
        return self._derived(
            shape, self.copies, lambda *at: self._thread(*ir.unravel(_flat(at, shape), self.shape), at[-1])
        )

    def replicate(self, replicate: int) -> Fragment:
        """So many copies of the whole, each in further threads."""
        size, old = self.get_thread_size(), self.copies
        return self._derived(
            self.shape, old * replicate, lambda *at: self._thread(*at[:-1], at[-1] % old) + at[-1] // old * size
        )

    def fitted(self, threads: int) -> layout.Layout | None:
        """Return this as a layout of digits, if it is one. The compiler chooses the order of a thread's registers."""
        owner, ranges = self._owner()
        variables, extents = list(ranges), tuple(ranges.values())
        low, high = _bounds(owner, ranges, Facts())
        if low < 0 or high >= threads:
            raise error("layout", f"this layout uses threads {low} to {high}, but the block has {threads}")
        grid = np.indices(extents)
        owners = np.broadcast_to(ir.evaluate(owner, dict(zip(variables, grid))), extents).ravel()
        counts = np.bincount(owners - low)
        if (counts != counts[0]).any():
            return None
        by_thread = np.argsort(owners, kind="stable").reshape(len(counts), -1).T
        return layout.fit(self.shape, [axis.ravel()[by_thread] for axis in grid[:-1]], by_thread.shape, low)


class PartialFragment(Fragment):
    """Says which threads hold the partial results of a reducer. The compiler chooses that for itself."""

    def __init__(self, *args: Any, combine: int | None = None, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        if combine is not None and self.copies % to_int(combine, "`combine`", least=1):
            raise error(
                "value", f"`combine` is {combine}, which does not divide the {self.copies} copies of `replicate`"
            )


def fragment_layout(given: Any, shape: Sequence[Extent]) -> layout.Layout | None:
    if callable(given) and not isinstance(given, Layout):
        given = Fragment(shape, given)
    if not isinstance(given, Fragment):
        raise error("layout", f"the layout of a fragment or a loop is a `T.Fragment`, not {type(given).__name__}")
    if given.shape != tuple(shape):
        raise error("layout", f"this layout has shape {given.shape}, where {tuple(shape)} is needed")
    threads = launch().thread_count
    found = given.fitted(threads)
    if found is not None and found.threads != threads:
        whole_groups = found.first % WARPGROUP_THREADS == 0 and found.threads % WARPGROUP_THREADS == 0
        if found.first == 0 and threads % found.threads == 0 and not whole_groups:
            return layout.Layout(found.shape, found.dims, threads)
        found = found if whole_groups else None
    if found is None:
        remark(
            "layout",
            "layout-ignored",
            "this layout is no mixed-radix split of the threads, so the compiler picks its own",
            here(),
        )
    return found


def annotate_layout(layout_map: Mapping[Any, Any]) -> None:
    """On a global tensor a layout moves the elements. Elsewhere it affects speed only."""
    for handle, given in layout_map.items():
        on_chip = isinstance(handle, NarrowTile) and not handle.is_packed
        buffer = to_buffer(handle.wide if on_chip else handle, "a key of `T.annotate_layout`")
        if isinstance(given, PartialFragment):
            continue
        if isinstance(given, layout.AnySwizzle) and buffer.scope is ir.Scope.SHARED:
            launch().swizzled.add(buffer.root)
            continue
        if buffer.scope is ir.Scope.LOCAL:
            continue
        if buffer.base is not None and buffer.scope is not ir.Scope.GLOBAL:
            remark(
                "layout",
                "layout-ignored",
                f"the layout of the view `{buffer.name}` follows that of `{buffer.base.name}`",
                here(),
            )
        elif buffer.scope is ir.Scope.FRAGMENT:
            _amend(buffer, "layout", fragment_layout(given, buffer.shape))
        else:
            _annotate_memory(buffer, given)


def _annotate_memory(buffer: ir.Buffer, given: Any) -> None:
    if not callable(given):
        raise error("layout", f"the layout of `{buffer.name}` must be a `T.Layout` or a function of its indices")
    if not isinstance(given, Layout):
        given = Layout(buffer.shape, given)
    if buffer.scope is ir.Scope.SHARED:
        launch().layout_hints[buffer] = given.mapped(buffer)
        return
    if buffer.base is not None or buffer.strides is not None:
        raise error("layout", f"`{buffer.name}` is a view or has strides, so it cannot have a layout too")
    mapped = given.mapped(buffer)
    if mapped.size > math.prod(buffer.dims):
        message = f"this layout spans {mapped.size} elements, but `{buffer.name}` has {math.prod(buffer.dims)}"
        raise error("layout", message, "pad the tensor to whole tiles of the layout")
    _amend(buffer, "layout", mapped)


def _amend(buffer: ir.Buffer, name: str, value: Any) -> None:
    if value is not None:
        tracer = current()
        tracer.amendments.setdefault(buffer, {})[name] = value


def annotate_safe_value(safe_value_map: Mapping[Any, Any]) -> None:
    """What a load past the edge of each global tensor gives, in place of zero."""
    for handle, value in safe_value_map.items():
        buffer = to_buffer(handle, "a key of `T.annotate_safe_value`")
        expr = to_expr(value, buffer.dtype)
        if buffer.scope is not ir.Scope.GLOBAL:
            raise error("type", f"`{buffer.name}` is not a global tensor, so no load may pass its edge")
        on_host((expr,), "a safe value")
        if (earlier := current().amendments.get(buffer, {}).get("safe_value", expr)) is not expr:
            message = f"`{buffer.name}` has the safe value {earlier} already, which holds in the whole function"
            raise error("value", message, "annotate a `T.view` of it, or test the indices with `T.if_then_else`")
        _amend(buffer, "safe_value", expr)


def annotate_constant(*tensors: Any) -> None:
    """Promise that no launch still in flight writes these, as for weights, so that their loads may start early."""
    for handle in tensors:
        buffer = to_buffer(handle, "an argument of `T.annotate_constant`")
        if buffer.scope is not ir.Scope.GLOBAL:
            raise error("type", f"`{buffer.name}` is not a global tensor, so no other launch can write it")
        _amend(buffer.root, "constant", True)


def annotate_host_mapped_buffers(*buffers: Any) -> None:
    """Let these parameters be pinned tensors on the host, which the GPU then reads and writes in place."""
    parameters = [getattr(each, "buffer", None) for each in current().parameters]
    for handle in buffers:
        if not isinstance(handle, Handle):
            raise error("type", f"`T.annotate_host_mapped_buffers` takes whole tensors, not `{handle!r}`")
        if handle.buffer.root not in parameters:
            raise error("value", f"`{handle!r}` is not a parameter, so no caller can put it in host memory")
        _amend(handle.buffer.root, "host_mapped", True)


def use_swizzle(panel_size: int, order: str = "row", enable: bool = True) -> None:
    """Launch the blocks in panels, so that neighbours in time share cached data."""
    if order not in ("row", "col", "column"):
        raise error("value", f'`order` is "row" or "column", not {order!r}')
    if enable:
        size = to_int(panel_size, "`panel_size`", least=1)
        launch().options["block_order"] = size, "row" if order == "row" else "column"


def annotate_min_blocks_per_sm(n: int) -> None:
    """Keep registers low enough for this many blocks on one multiprocessor."""
    launch().options["min_blocks"] = to_int(n, "the number of blocks", least=1)


def annotate_pass_configs(configs: Mapping[Any, Any]) -> None:
    """Options for compiling this function."""
    if not isinstance(configs, Mapping):
        raise error("option", f"the options must be a mapping, not {type(configs).__name__}")
    current().pass_configs.update(configs)


def annotate_compile_flags(flags: str | Sequence[str]) -> None:
    """Further flags for the device compiler."""
    current().compile_flags += [flags] if isinstance(flags, str) else flags


def ignored_hint(*args: Any, **keywords: Any) -> None:
    """A hint about something that the compiler works out for itself."""
