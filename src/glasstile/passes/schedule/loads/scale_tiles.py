"""The scales that a short loop of products reads from tensors come by TMA, with the loop's other tiles.

    for i in parallel(128):                               gemm(a, b, part)
        scale[i] = Rows[k, row + i] * Blocks[x, k]   ->   copy(Rows[k, row :+ 128], Rows_tile)
    gemm(a, b, part)                                      copy(Blocks[x, k // 4 * 4 :+ 32], Blocks_tile)
                                                          for i in parallel(128):
                                                              scale[i] = Rows_tile[i] * Blocks_tile[k % 4]

A read into registers can start only one iteration early (`read_ahead.py`), so it makes each iteration as long as a
load from L2, and a short one is quicker than that. The producer runs as far ahead as the loop has stages.
"""

from __future__ import annotations

import math
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.cost import total_cycles
from glasstile.analysis.dependence import depends, is_pinned, writes_fragment
from glasstile.analysis.graph import LoopDependences
from glasstile.analysis.groups import Place, rewrite_kernel
from glasstile.analysis.resources import free_shared_bytes
from glasstile.analysis.uniformity import is_static
from glasstile.arith import Facts
from glasstile.diagnostics import remark
from glasstile.isa.nvidia.copies import TMA_ALIGNMENT_BYTES
from glasstile.layout.memory import CHUNK_BYTES
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.lower.tma import why_not_tma
from glasstile.passes.normalize.simplify import inline_lets
from glasstile.passes.schedule.loads.channels import find_producer_loads
from glasstile.passes.tile_opts.tiles import temporary

_SHORT = 2  # times the latency of a load from L2, below which an iteration does not hide one under load
_MOST_ROWS = 4  # of a box. TMA takes as long for a row of one scale as for a row of an operand
_MOST_BYTES = 2048
_ADJACENT = "keep a step's values adjacent, in rows of a multiple of 16 bytes, and leave shared memory free for them"


def _span(index: ir.Expr, loop: ir.Parallel, facts: Facts) -> tuple[ir.Expr, int] | None:
    """Return the least value that an index takes in the loop, and a bound on the number of its values."""
    at_start = dict.fromkeys(loop.vars, ir.ZERO)
    inner, divisor = index, 1
    match index:
        case ir.Op("floordiv", (numerator, ir.Const(constant))) if constant > 0:
            inner, divisor = numerator, int(constant)
    first, inside = ir.substitute(inner, at_start), facts.inside(loop)
    low, high = inside.bounds(inside.simplify(inner - first))
    if low < 0 or high > _MOST_BYTES * divisor:
        return None
    latest_start = divisor - math.gcd(divisor, facts.alignment(first))
    return facts.simplify(ir.substitute(index, at_start)), (latest_start + int(high)) // divisor + 1


def _box(load: ir.Load, loop: ir.Parallel, facts: Facts) -> ir.Region | None:
    """Return a box around what the loop loads, whose rows start and end as TMA needs, if a small one will do."""
    spans = [span for index in load.indices if (span := _span(index, loop, facts)) is not None]
    if not spans or len(spans) < len(load.indices):
        return None
    (*outer, (start, length)), item_bytes = spans, load.dtype.bytes
    chunk, line = CHUNK_BYTES // item_bytes, TMA_ALIGNMENT_BYTES // item_bytes
    if slack := chunk - math.gcd(chunk, facts.alignment(start)):
        start = start // chunk * chunk
    extents = (*(count for _, count in outer), ir.ceildiv(length + slack, line) * line)
    if math.prod(extents[:-1]) > _MOST_ROWS or math.prod(extents) * item_bytes > _MOST_BYTES:
        return None
    return ir.Region(load.buffer, (*(first for first, _ in outer), start), extents)


def _is_short(loop: ir.For, context: Context) -> bool:
    """Whether it is pipelined, and its products take their operands from shared memory and little time."""
    products = [stmt for stmt in loop.body if isinstance(stmt, ir.Gemm)]
    if loop.stages < 1 or loop.pins or not products:
        return False
    if any(each.plan.kind != "wgmma" or each.plan.a or each.plan.b for each in products):
        return False
    return total_cycles(tuple(products), context.chip).tensor < _SHORT * context.chip.rates.load_latency


def _refuse(what: str, fix: str, stmt: ir.Stmt) -> None:
    message = f"the threads load {what}, and a step is too short to hide that; {fix}"
    remark("pipeline", "no-scales-by-tma", message, stmt.loc, slow=True)


def _explain_unstaged(stmt: ir.Stmt, dependences: LoopDependences) -> None:
    """Leave a remark on a line that takes each step's scales from a tensor to a place from which none come by TMA."""
    match stmt:
        case ir.Let(ir.Var(dtype=dtype) as place) | ir.Store(ir.Buffer(dtype=dtype) as place):
            fix = "read the tensor in the `T.Parallel` loop that uses the value"
        case ir.Parallel((_,), body=(*_, ir.Store(ir.Buffer(dtype=dtype, scope=ir.Scope.SHARED) as place))):
            fix = "`T.copy` the scales to the tile as they are, and do the arithmetic where they are used"
        case _:
            return
    loads = ir.loads(*(expr for each in ir.walk((stmt,)) for expr in ir.expressions(each)))
    scales = [each for each in loads if each.buffer.scope is ir.Scope.GLOBAL and each.dtype.is_float]
    if dtype.is_float and any(dependences.loop.var in ir.substitute(each, dependences.values).vars for each in scales):
        _refuse(f"what `{place.name}` is computed from", fix, stmt)


class _Stager:
    """Gives tiles to the scales of one kernel's loops, while shared memory lasts."""

    def __init__(self, kernel: ir.Kernel, context: Context) -> None:
        self.kernel, self.context = kernel, context
        self.copies: list[ir.Copy] = []
        self.taken_bytes = 0

    def copy_for(self, box: ir.Region, outer: ir.For, facts: Facts, user: ir.Stmt) -> ir.Copy | None:
        tile = replace(temporary(box.buffer, "tile", ir.Scope.SHARED, box.shape), loc=user.loc)
        copy, size_bytes = ir.Copy(box, ir.Region.whole(tile), loc=user.loc), tile.size_bytes * max(outer.stages, 2)
        if why_not_tma(copy, facts, self.context):
            return None
        if self.taken_bytes + size_bytes > free_shared_bytes(self.kernel, self.context.chip):
            return None
        self.taken_bytes += size_bytes
        self.copies.append(copy)
        return copy

    def staged(self, stmt: ir.Parallel, dependences: LoopDependences, facts: Facts) -> ir.Body:
        """Return the copies for a loop's scales, and the loop as it reads their tiles."""
        body = inline_lets(stmt.body, frozenset(ir.roots_read(stmt) - ir.roots_written(stmt)))
        inner = {var for each in ir.walk(body) for var in (*each.defines(), *ir.loop_vars(each))} | {ir.THREAD}
        copies: dict[ir.Region, ir.Copy | None] = {}
        values: dict[ir.Expr, ir.Expr] = {}
        for load in ir.loads(*(expr for each in ir.walk(body) for expr in ir.expressions(each))):
            if load.buffer.scope is not ir.Scope.GLOBAL or any(index.buffers for index in load.indices):
                continue
            changes = dependences.loop.var in ir.substitute(load, dependences.values).vars
            if not changes or not inner.isdisjoint(load.vars):
                continue
            if (box := _box(load, stmt, facts)) is not None and box not in copies:
                copies[box] = self.copy_for(box, dependences.loop, facts, stmt)
            if box is None or (copy := copies[box]) is None:
                if len(load.vars.intersection(stmt.vars)) < 2 and self.context.options.tma:
                    _refuse(f"`{load.buffer.name}`", _ADJACENT, stmt)
            else:
                at = (facts.inside(stmt).simplify(load.indices[axis] - box.origin[axis]) for axis in box.axes)
                values[load] = ir.Load(copy.dst.buffer, tuple(ir.cast(each, ir.INT32) for each in at))
        if not values:
            return (stmt,)
        return *filter(None, copies.values()), replace(stmt, body=ir.map_exprs(body, lambda e: values.get(e, e)))

    def loop(self, loop: ir.Stmt, place: Place) -> ir.Stmt | None:
        if not isinstance(loop, ir.For) or not _is_short(loop, self.context):
            return None
        result: list[ir.Stmt] = []
        waiting: ir.Body = ()  # held back until the next product has been issued, so that it runs beside that
        inner = place.inside(loop)
        for stmt in loop.body:
            if isinstance(stmt, ir.Gemm) and not any(is_pinned(each) or depends(stmt, each) for each in waiting):
                result, waiting = [*result, stmt, *waiting], ()
                continue
            new: ir.Body = (stmt,)
            reads_tensor = any(root.scope is ir.Scope.GLOBAL for root in ir.roots_read(stmt))
            if isinstance(stmt, ir.Parallel) and reads_tensor and is_static(stmt) and writes_fragment(stmt):
                new = self.staged(stmt, LoopDependences(loop, place, self.kernel), inner.facts)
            elif reads_tensor and not isinstance(stmt, ir.Copy):
                _explain_unstaged(stmt, LoopDependences(loop, place, self.kernel))
            if len(new) > 1 and not any(isinstance(each, ir.Gemm) for each in result):
                waiting += new
            else:
                result, waiting = [*result, *waiting, *new], ()
            inner = inner.after(stmt)
        return replace(loop, body=(*result, *waiting))


@kernel_pass(needs={"expand_reductions"}, before={"schedule_loops"})
def load_scales_by_tma(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Give a shared tile to each short row of values that a quick pipelined loop of wgmma reads from a tensor."""
    loops = (each for each in ir.walk(kernel.body) if isinstance(each, ir.For) and each.stages)
    if not context.options.scales_by_tma or not any(isinstance(s, ir.Parallel) for each in loops for s in each.body):
        return kernel
    stager = _Stager(kernel, context)
    result = rewrite_kernel(kernel, stager.loop)
    tiles = {copy.dst.buffer for copy in stager.copies}
    if not tiles or not tiles < set(find_producer_loads(result, False, context).roots):
        return kernel
    for copy in stager.copies:
        remark("pipeline", "scales-by-tma", f"the producer loads `{copy.src.buffer.name}` ahead, by TMA", copy.loc)
    return result
