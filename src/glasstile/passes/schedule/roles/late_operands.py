"""The remarks for operands, such as attention's queries, that a persistent block cannot load a tile ahead."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from glasstile import ir
from glasstile.analysis.blocks import block_count
from glasstile.diagnostics import Location, remark
from glasstile.isa.chips import Chip
from glasstile.passes.grid.persistent import Persistence
from glasstile.passes.schedule.loads.channels import ProducerLoads


def _reads_tile(stmt: ir.Stmt) -> bool:
    """Whether it reads an element of a tensor for each one that it writes, and not only a scale for each row."""
    if not isinstance(stmt, ir.Parallel):
        return isinstance(stmt, ir.Copy) and stmt.src.buffer.scope is ir.Scope.GLOBAL
    spanned = {var for var, extent in zip(stmt.vars, stmt.extents) if ir.as_int(extent) != 1}
    reads = (each for each in ir.all_effects(stmt) if each.mode is ir.Mode.READ)
    return any(
        each.buffer.scope is ir.Scope.GLOBAL and spanned <= {var for index in each.origin or () for var in index.vars}
        for each in reads
    )


def _loaded_by_threads(kernel: ir.Kernel, produced: Sequence[ir.Buffer]) -> Iterator[tuple[ir.Buffer, ir.Stmt]]:
    """Yield each tile, with its load, from which the threads make an operand that a pipelined loop then only reads."""
    stmts = list(ir.walk(kernel.body))
    for position, loop in enumerate(stmts):
        if not isinstance(loop, ir.For) or not loop.stages:
            continue
        products = (each for each in ir.walk(loop.body) if isinstance(each, ir.Gemm))
        needed = {region.buffer.root for each in products for region in (each.a, each.b)} - ir.roots_written(loop)
        for stmt in (each for each in reversed(stmts[:position]) if isinstance(each, ir.TileOp)):
            if written := ir.roots_written(stmt).intersection(needed).difference(produced):
                needed |= {root for root in ir.roots_read(stmt) if root.scope is not ir.Scope.GLOBAL}
                if _reads_tile(stmt):
                    yield min(written, key=lambda each: each.name), stmt


def _stages_result(root: ir.Buffer, kernel: ir.Kernel) -> bool:
    """Whether it is a shared tile that is also copied to a tensor."""
    copies = (each for each in ir.walk(kernel.body) if isinstance(each, ir.Copy))
    stored = {each.src.buffer.root for each in copies if each.dst.buffer.scope is ir.Scope.GLOBAL}
    return root.scope is ir.Scope.SHARED and root in stored


def _refuse(root: ir.Buffer, why: str, loc: Location, slow: bool) -> None:
    message = f"the next tile's `{root.name}` is not loaded while this tile's loop runs: {why}"
    remark("persistent", "no-next-tile-early", message, loc, slow=slow)


def describe_late_operands(
    persistence: Persistence, loads: ProducerLoads, cramped: Sequence[ir.Buffer], chip: Chip
) -> None:
    """The producer loads the `cramped` tiles, but has no room for a second slot.

    That is not slow: the load starts once the loop has read the tile, and room would cost stages or a smaller tile.
    The same goes for a tile that later stages a result. Nor is a wait of the threads slow, if another block or
    warpgroup has the multiprocessor meanwhile.
    """
    kernel = persistence.kernel
    if (total := ir.as_int(block_count(kernel))) is not None and total <= chip.sm_count * persistence.blocks:
        return  # no block has a next tile
    for root in cramped:
        _refuse(root, "shared memory has no room for a second slot, so it waits for the loop's end", root.loc, False)
    for root, load in _loaded_by_threads(kernel, loads.roots):
        if _stages_result(root, kernel):
            _refuse(root, "it also stages a result, which saves shared memory", load.loc, False)
            continue
        why = (isinstance(load, ir.Copy) and loads.obstacles.get(root)) or "the threads load it themselves"
        fix = "`T.copy` it to a shared tile that no other line writes, and scale or copy it from there into another"
        is_exposed = persistence.blocks == 1 and not persistence.alternates
        _refuse(root, why if "; " in why else f"{why}; {fix}", load.loc, is_exposed)
