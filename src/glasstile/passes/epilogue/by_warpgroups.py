"""Each warpgroup stages and stores its own part of a result, and so waits for no other.

    wait for the last store            role 0..127:    wait; barrier; top = acc[:64]; barrier; copy(top, C[:64])
    barrier; staged = acc        ->    role 128..255:  wait; barrier; end = acc[64:]; barrier; copy(end, C[64:])
    barrier; copy(staged, C)

Barriers of the whole block would bring the warpgroups into step, so that all do their arithmetic at once while the
tensor cores idle. That matters for a store inside a loop of products, such as that of dQ in attention's backward pass,
and for the results of a rotated loop, which its warpgroups end one after another.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.barrier_ids import BarrierIds
from glasstile.analysis.dependence import in_memory, users
from glasstile.analysis.groups import Group, Place, rewrite_kernel, walk_places
from glasstile.diagnostics import remark
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.chips import WARPGROUP
from glasstile.isa.nvidia.copies import BulkWait
from glasstile.layout import Layout, Swizzled, thread
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.lower.tma import why_not_tma
from glasstile.passes.memory.allocate import plan_shared

_SPARE_IDS = 1  # of the barriers, for all of the consumers


@frozen
class _Staging:
    """Three statements in a row. The warpgroups hold consecutive parts of the result along `axis`."""

    wait: ir.Stmt
    fill: ir.Parallel
    copy: ir.Copy
    axis: int
    place: Place

    @property
    def count(self) -> int:
        return self.place.group.count // WARPGROUP

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one warpgroup's part."""
        return tuple(size // self.count if at == self.axis else size for at, size in enumerate(self.fill.dims))

    def role(self, index: int, tile: ir.Buffer) -> ir.Role:
        fill, dst, shift = self.fill, self.copy.dst, index * self.shape[self.axis]
        first, var, (store,) = self.place.group.first + index * WARPGROUP, fill.vars[self.axis], fill.body
        assert isinstance(store, ir.Store)
        dims = list(fill.layout.dims)
        leading, *rest = dims[self.axis]
        dims[self.axis] = (thread(leading.extent // self.count, leading.step), *rest)
        store = replace(store, buffer=tile, value=ir.substitute(store.value, {var: var + shift}))
        fill = replace(fill, extents=self.shape, layout=Layout(self.shape, dims, WARPGROUP, first), body=(store,))
        origin, extents, along = list(dst.origin), list(dst.extents), dst.axes[self.axis]
        origin[along], extents[along] = origin[along] + shift, self.shape[self.axis]
        copy = replace(self.copy, src=ir.Region.whole(tile), dst=ir.Region(dst.buffer, tuple(origin), tuple(extents)))
        body = ir.with_fresh_vars((replace(self.wait), fill, copy))
        return ir.Role(first, WARPGROUP, body, implicit=True, loc=copy.loc)


def _split_axis(fill: ir.Parallel, group: Group) -> int | None:
    """Return the axis whose slowest digit tells the warpgroup."""
    layout: Layout | None = fill.layout
    if layout is None or Group(layout.first, layout.threads) != group or group.count % WARPGROUP:
        return None
    if group.count == WARPGROUP or layout.copies > 1 or layout.padded_shape != layout.shape:
        return None
    for axis, digits in enumerate(layout.dims):
        if digits and (step := digits[0].step) and WARPGROUP % step == 0 and step * digits[0].extent == group.count:
            return axis
    return None


def _stagings(body: ir.Body, places: dict[ir.Stmt, Place]) -> Iterator[_Staging]:
    for wait, fill, copy in zip(body, body[1:], body[2:]):
        match wait, fill, copy:
            case (
                ir.Call(instruction=BulkWait(read=True)),
                ir.Parallel(body=(ir.Store() as store,)) as fill,
                ir.Copy(engine=ir.Engine.TMA, src=src, dst=dst) as copy,
            ) if src == ir.Region.whole(store.buffer) and store.indices == fill.vars and src.shape == fill.extents:
                is_plain = store.buffer.base is None and len(dst.axes) == len(fill.vars)
                axis = _split_axis(fill, places[fill].group)
                if is_plain and axis is not None and not any(map(in_memory, store.value.buffers)):
                    yield _Staging(wait, fill, copy, axis, places[copy])


def _divided(kernel: ir.Kernel, stagings: list[_Staging], context: Context) -> ir.Kernel | None:
    """Return the kernel with roles in place of one tile's stagings, if TMA can store the parts and they fit."""
    first, tile = stagings[0], stagings[0].copy.src.buffer
    if any((each.shape, each.place.group) != (first.shape, first.place.group) for each in stagings):
        return None
    layout = tile.layout and Swizzled.widest(first.shape, tile.dtype.bytes)
    parts = [replace(tile, name=f"{tile.name}_{n}", shape=first.shape, layout=layout) for n in range(first.count)]
    new: dict[ir.Stmt, ir.Body] = {}
    for each in stagings:
        roles = tuple(each.role(index, part) for index, part in enumerate(parts))
        copies = (stmt for stmt in ir.walk(roles) if isinstance(stmt, ir.Copy))
        if any(why_not_tma(copy, each.place.facts, context) for copy in copies):
            return None
        new |= {each.wait: (), each.fill: (), each.copy: roles}
    result = rewrite_kernel(kernel, lambda stmt, _: new.get(stmt))
    return result if plan_shared(result, context)[1] <= context.chip.shared_limit_bytes(kernel.min_blocks) else None


@kernel_pass(needs={"store_with_tma"}, before={"allocate_shared"})
def store_by_warpgroups(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Give each warpgroup its own staging tile and TMA store, where they are out of step."""
    statements = list(ir.walk(kernel.body)) if context.options.warpgroup_stores and context.chip.has("wgmma") else []
    loops = [stmt for stmt in statements if isinstance(stmt, ir.For) and stmt.stages]
    out_of_step = set(statements if any("rotated" in each.traits for each in kernel.schedule) else ir.walk(loops))
    calls = (stmt for stmt in statements if isinstance(stmt, ir.Call))
    waits = {call: call.instruction for call in calls if isinstance(call.instruction, BulkWait)}
    # The user's own waits rely on one thread having issued all of the stores.
    if out_of_step.isdisjoint(waits) or not all(wait.implicit for wait in waits.values()):
        return kernel
    places = dict(walk_places(kernel.body, Place.of(kernel)))
    by_tile: dict[ir.Buffer, list[_Staging]] = {}
    for body in (kernel.body, *(body for stmt in statements for body in ir.bodies(stmt))):
        for staging in _stagings(body, places):
            by_tile.setdefault(staging.copy.src.buffer, []).append(staging)
    for tile, stagings in by_tile.items():
        is_private = len(users(tile, kernel.body)) == 2 * len(stagings)
        if not is_private or out_of_step.isdisjoint(each.copy for each in stagings):
            continue
        if len(BarrierIds(kernel, context.chip).free) < stagings[0].count + _SPARE_IDS:
            continue
        if (trial := _divided(kernel, stagings, context)) is not None:
            copy, kernel = stagings[0].copy, trial
            message = f"each warpgroup stores its own part of `{copy.dst.buffer.name}`, and waits for no other"
            remark("result", "warpgroup-stores", message, copy.loc)
    return kernel
