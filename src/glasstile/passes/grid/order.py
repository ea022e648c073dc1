"""The order in which the blocks of the user's grid are taken up.

`coordinates` maps a running number to the block that gets it. Blocks with neighbouring numbers run at the same time,
so they should share what they load; and the longest should not come last.
"""

from __future__ import annotations

import math
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.blocks import (
    block_count,
    block_dependent,
    block_sources,
    depends_on_block_order,
    observes_blocks,
    sloping_axis,
)
from glasstile.arith import Facts
from glasstile.diagnostics import remark
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.chips import Chip
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.normalize.target import split_promises

# The blocks that are sorted by length together. In fewer waves the longest outlasts the rest of the last section, and
# in more, the keys and values of the section's heads no longer stay in L2.
_SECTION_WAVES = 2
_WIDEST_PANEL = 256  # along an axis of run-time length


@frozen
class TileOrder:
    """The axis `fast` changes fastest. With `panel`, it wraps after that many, and the other of x and y moves on.

    Along an axis that is `backwards`, the numbers count down.

    A `section` is as many whole lines along the axis, such as the bands of a head, as have that many blocks. Its lines
    take turns: each one's first block, then each one's second. Only the first section may have fewer lines.
    """

    fast: int = 0
    panel: int | None = None
    backwards: bool = False
    section: int | None = None

    def coordinates(self, number: ir.Expr, grid: tuple[ir.Expr, ...]) -> dict[ir.Var, ir.Expr]:
        axes = [self.fast, *(axis for axis in range(3) if axis != self.fast)]
        a, b, c = (grid[axis] for axis in axes)
        plane, within = number // (a * b), number % (a * b)
        along, across = within % a, within // a
        if self.panel is not None:
            panel = min(self.panel, ir.as_int(a) or _WIDEST_PANEL)  # so that `b * panel` cannot overflow
            start = within // (b * panel) * panel
            exact = (ir.as_int(a) or 1) % panel == 0
            width = panel if exact else ir.minimum(a - start, panel)
            rest = within % (b * panel)
            along, across = start + rest % width, rest // width
        if self.section is not None:  # counted from the end, so that the last section is a whole one
            lines, left = ir.ceildiv(ir.Const(self.section, a.dtype), a), a * b * c - 1 - number
            passed, rest = left // (lines * a) * lines, left % (lines * a)
            width = ir.minimum(b * c - passed, lines)
            line = b * c - 1 - passed - rest % width
            along, across, plane = a - 1 - rest // width, line % b, line // b
        if self.backwards:
            along = a - 1 - along
        return {ir.BLOCK[axis]: value for axis, value in zip(axes, (along, across, plane))}


def renumbered(kernel: ir.Kernel, body: ir.Body, coordinates: dict[ir.Var, ir.Expr]) -> ir.Body:
    """`body` as the block with those coordinates."""
    names = {var: ir.Var(f"tile_{var.name[-1]}") for var in ir.BLOCK}
    named: list[ir.Stmt] = []
    for var, value in coordinates.items():
        inside = (names[var] >= 0) & (names[var] < kernel.grid[ir.BLOCK.index(var)])
        named += [ir.Let(names[var], value, loc=kernel.loc), ir.Assume(inside, loc=kernel.loc)]
    return (*named, *ir.substitute(body, names))


def load_bytes(kernel: ir.Kernel) -> dict[int, dict[ir.Copy, int]]:
    """For x and for y, the loads in loops that neighbours along that axis have in common, with their sizes."""
    sources = block_dependent(kernel.body)
    loops = (stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.For))
    copies = [
        s
        for loop in loops
        for s in ir.walk(loop.body)
        if isinstance(s, ir.Copy) and s.src.buffer.scope is ir.Scope.GLOBAL
    ]
    return {
        axis: {
            copy: copy.dst.buffer.size_bytes
            for copy in copies
            if ir.BLOCK[axis] not in block_sources(ir.expressions(copy), sources)
        }
        for axis in (0, 1)
    }


def cache_order(kernel: ir.Kernel, chip: Chip, fast: int | None = None) -> TileOrder:
    """Panels of the shape for which one wave of blocks loads the fewest distinct bytes."""
    common = {axis: sum(loads.values()) for axis, loads in load_bytes(kernel).items()}
    if all(common.values()):
        fast = 1 if fast is None else fast
        ideal = math.sqrt(chip.sm_count * common[fast] / common[1 - fast])
        return TileOrder(fast, 1 << max(round(math.log2(ideal)), 1))
    if fast is None and kernel.block_order is not None:
        return TileOrder(int(kernel.block_order[1] == "row"), kernel.block_order[0])
    return TileOrder(fast or 0)


@kernel_pass(needs={"schedule_loops"}, before={"lower_to_threads"})
def order_blocks(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """For a kernel that is not persistent: the longest blocks first, or the panels that `T.use_swizzle` asks for."""
    if ir.SM_COUNT in kernel.grid[0].vars or depends_on_block_order(kernel) or observes_blocks(kernel):
        return kernel
    if kernel.cluster > 1:  # its blocks must keep their neighbours
        return kernel
    if context.options.balance_tiles and (slope := sloping_axis(kernel)) is not None:
        remark("order", "heavy-blocks-first", "the blocks with the most work start first", kernel.loc)
        section = _SECTION_WAVES * context.chip.sm_count * kernel.min_blocks
        order = TileOrder(slope.axis, backwards=slope.grows, section=section)
    elif kernel.block_order is not None and ir.as_int(kernel.grid[0]) != 1 and ir.as_int(kernel.grid[1]) != 1:
        order = TileOrder(int(kernel.block_order[1] == "row"), kernel.block_order[0])
    else:
        return kernel
    if Facts().bounds(block_count(kernel))[1] >= 1 << 31:
        return kernel
    promises, body = split_promises(kernel.body)
    number = (ir.BLOCK[2] * kernel.grid[1] + ir.BLOCK[1]) * kernel.grid[0] + ir.BLOCK[0]
    return replace(kernel, body=(*promises, *renumbered(kernel, body, order.coordinates(number, kernel.grid))))
