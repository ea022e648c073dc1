"""Keep the tensor cores busy while the threads compute.

A loop with one product before some arithmetic and another after it, as in attention, is rotated: the last product of
each iteration is issued just after the first of the next, and runs beside the arithmetic that does not need it. Then
every product is made asynchronous, and waited for only where something depends on it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from glasstile import ir
from glasstile.analysis.barrier_ids import BarrierIds
from glasstile.analysis.dependence import depends, is_pinned, leaves_loop, storage_of, touches, writes
from glasstile.analysis.groups import Place, rewrite_kernel
from glasstile.analysis.products import is_async_mma, wait_for
from glasstile.analysis.registers import peak_registers
from glasstile.diagnostics import remark
from glasstile.isa.chips import WARPGROUP
from glasstile.isa.nvidia.sync import SchedulingBreak
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.normalize.target import split_promises
from glasstile.passes.schedule.budget import budget_for
from glasstile.passes.schedule.channels import find_channels, loaded_root
from glasstile.passes.schedule.turns import Turns, is_turn

_SPECIAL_FUNCTIONS = ("exp", "exp2", "exp10", "log", "log2", "log10", "tanh", "rsqrt", "sin", "cos")
_SQUEEZED_REGISTERS = 12  # that ptxas finds, when it must, among those set aside for scalars
_MULTIPLIES_PER_FUNCTION = 128  # 16-bit multiplies that a multiprocessor makes in the time of one special function


def _arithmetic_limits(loop: ir.For) -> bool:
    """Whether the loop's special functions take about as long as its products, or longer."""
    multiplies = sum(math.prod(stmt.mnk) * stmt.a.buffer.dtype.bytes // 2 for stmt in loop.body if is_async_mma(stmt))
    functions = sum(
        math.prod(ir.as_int(extent) or 1 for extent in stmt.extents)
        for stmt in loop.body
        if isinstance(stmt, ir.Parallel)
        for expr in ir.subexpressions(*(expr for each in ir.walk(stmt.body) for expr in ir.expressions(each)))
        if isinstance(expr, ir.Op) and expr.name.removeprefix("fast_") in _SPECIAL_FUNCTIONS
    )
    return functions * _MULTIPLIES_PER_FUNCTION >= 0.75 * multiplies


def _conflicts(stmt: ir.Stmt, product: ir.Gemm) -> bool:
    """Products on one accumulator run in order by themselves."""
    if is_async_mma(stmt) and stmt.c == product.c and stmt.plan == product.plan:
        return product.c.buffer in (stmt.a.buffer, stmt.b.buffer)
    return depends(stmt, product)


def _stops_products(stmt: ir.Stmt) -> bool:
    """Whether no product may be in flight across it, whatever buffers it uses."""
    inside = list(ir.walk((stmt,)))
    loops = not isinstance(stmt, ir.Parallel) and any(isinstance(each, ir.For | ir.While) for each in inside)
    nests_products = any(isinstance(each, ir.Gemm) for each in inside[1:])
    return loops or nests_products or (is_pinned(stmt) and not is_turn(stmt) and not ir.is_call(stmt, SchedulingBreak))


def _sink_waits(body: ir.Body) -> ir.Body:
    """Each wgmma stays in flight until the first statement that needs it to have ended."""
    result: list[ir.Stmt] = []
    flying: list[ir.Gemm] = []

    def retire(count: int, at: ir.Stmt) -> None:
        if count == len(flying) == 1 and result[-1] is flying[0]:
            result[-1] = replace(flying[0], wait=True)
        elif count:
            result.append(wait_for(flying[:count], len(flying) - count, at))
        del flying[:count]

    for stmt in body:
        stops = _stops_products(stmt)
        needed = [position + 1 for position, product in enumerate(flying) if stops or _conflicts(stmt, product)]
        retire(max(needed, default=0), stmt)
        if is_async_mma(stmt):
            stmt = replace(stmt, wait=False)
            flying.append(stmt)
        result.append(stmt if isinstance(stmt, ir.Parallel) else ir.map_bodies(stmt, _sink_waits))
    if flying:
        retire(len(flying), flying[-1])
    return tuple(result)


@dataclass(frozen=True)
class _Rotation:
    """One iteration in four parts: `first` ends with the first product, and `last` with the last."""

    first: ir.Body
    beside: ir.Body  # may run while the previous iteration's `last` does
    after: ir.Body
    last: ir.Body


def _needed_by(targets: list[ir.Stmt], earlier: ir.Body) -> list[ir.Stmt]:
    """`targets`, after the statements of `earlier` that they depend on."""
    chosen = list(targets)
    for stmt in reversed(earlier):
        if any(depends(each, stmt) for each in chosen):
            chosen.insert(0, stmt)
    return chosen


def _plan_rotation(loop: ir.For, stages: dict[ir.Buffer, int]) -> _Rotation | str:
    """The parts, or why there are none."""
    products = [stmt for stmt in loop.body if is_async_mma(stmt)]
    opening, closing = products[0], products[-1]
    if leaves_loop(loop.body) or any(map(is_pinned, loop.body)):
        return "its body has statements that cannot be moved"
    operands = {root for each in (opening, closing) for root in ir.roots_read(each) if root.scope is ir.Scope.SHARED}
    if any(stages.get(root, 0) < 2 for root in operands & ir.roots_written(*loop.body)):
        return "an operand in shared memory is not loaded ahead by TMA in two stages or more"
    first = _needed_by([opening], loop.body[: loop.body.index(opening)])
    rest = [stmt for stmt in loop.body if stmt not in first and stmt is not closing]
    if any(depends(stmt, closing) for stmt in loop.body[loop.body.index(closing) + 1 :]):
        return "the last product's result is used in the same iteration"
    others = touches(*first, *(stmt for stmt in rest if loaded_root(stmt) is None))
    last = [*(stmt for stmt in rest if loaded_root(stmt) in ir.roots_read(closing) - others), closing]
    rest = [stmt for stmt in rest if stmt not in last]
    lets = _needed_by([ir.If(ir.TRUE, tuple(last))], tuple(stmt for stmt in loop.body if isinstance(stmt, ir.Let)))[:-1]
    defined = {var for stmt in loop.body for var in stmt.defines()}
    if storage_of(expr for stmt in (*lets, *last) for expr in ir.expressions(stmt)) & writes(*loop.body):
        return "a value that the loop changes selects the last product's operands"
    if not defined.isdisjoint(ir.free_vars((*lets, *last))) or any(depends(a, b) for a in first for b in last):
        return "the first product needs the last one's result or operands"
    beside: list[ir.Stmt] = []
    after: list[ir.Stmt] = []
    for stmt in rest:
        (after if any(depends(stmt, other) for other in (*last, *after)) else beside).append(stmt)
    if not any(isinstance(stmt, ir.Parallel) for stmt in beside):
        return "all of its arithmetic needs the last product"
    return _Rotation(tuple(first), tuple(beside), tuple(after), (*lets, *last))


def _rotated(loop: ir.For, parts: _Rotation, turns: Turns | None, late_wait: bool) -> ir.Body:
    take, give = ((turns.take,), (turns.give,)) if turns else ((), ())
    # Left alone, ptxas lifts the wait for the last product above the arithmetic that was to run beside it.
    pause = (ir.Call(SchedulingBreak(), (ir.THREAD // WARPGROUP,), loc=loop.loc),) * late_wait
    zero = ir.Const(0, loop.var.dtype)
    opening = (*parts.first[:-1], *take, parts.first[-1])
    prologue = ir.iteration(loop, (*opening, *give, *parts.beside, *parts.after), zero)
    ahead = ir.iteration(loop, (*opening, *parts.beside, *pause, *parts.after), loop.var + 1)
    steady = (*ahead[: len(opening)], *ir.iteration(loop, parts.last, loop.var), *give, *ahead[len(opening) :])
    epilogue = ir.iteration(loop, parts.last, loop.extent - 1)
    return (*prologue, replace(loop, extent=loop.extent - 1, body=steady), *epilogue)


def _describe_waits(kernel: ir.Kernel) -> ir.Kernel:
    """The user waits by count, so any of the role's asynchronous products may be the one that a wait retires."""

    def describe(stmt: ir.Stmt, place: Place) -> ir.Stmt | None:
        if not isinstance(stmt, ir.WaitGemm) or stmt.retires is not None:
            return None
        products = [
            each
            for each in ir.walk(kernel.body)
            if is_async_mma(each)
            and not each.wait
            and each.plan.c.first < sum(place.group)
            and place.group.first < each.plan.c.first + each.plan.c.threads
        ]
        return wait_for(products, stmt.pending, stmt)

    return rewrite_kernel(kernel, describe)


@kernel_pass(needs={"expand_reductions"}, before={"specialize_warps"})
def overlap_products(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    statements = list(ir.walk(kernel.body))
    if any(isinstance(stmt, ir.WaitGemm) or (isinstance(stmt, ir.Gemm) and not stmt.wait) for stmt in statements):
        return _describe_waits(kernel)
    if not context.options.overlap_products or sum(map(is_async_mma, statements)) < 2:
        return kernel
    stages, ids = find_channels(kernel, context).stages, BarrierIds(kernel, context.chip)
    all_turns: list[Turns] = []

    def rotate(stmt: ir.Stmt, place: Place) -> ir.Body | None:
        if not isinstance(stmt, ir.For) or not stmt.stages or sum(map(is_async_mma, stmt.body)) < 2:
            return None
        if all(is_async_mma(each) or isinstance(each, ir.Copy | ir.Let) for each in stmt.body):
            return None
        parts = _plan_rotation(stmt, stages)
        if not isinstance(parts, str):
            available = budget_for(kernel.threads, 1, context.chip).registers + _SQUEEZED_REGISTERS
            if (needed := peak_registers(_sink_waits(_rotated(stmt, parts, None, False)))) > available:
                parts = f"it would need about {needed - available} registers more than there are"
        if isinstance(parts, str):
            remark(
                "overlap", "not-rotated", f"no product runs on into the next iteration: {parts}", stmt.loc, slow=True
            )
            return None
        remark(
            "overlap",
            "rotated",
            "the last product runs beside the next iteration's arithmetic",
            parts.last[-1].loc,
            stmt.loc,
        )
        groups, odd_threads = divmod(kernel.threads, WARPGROUP)
        whole_block = place.group.count == kernel.threads
        has_ids = groups in range(2, len(ids.free) - 1) and ids.free[-1] - ids.free[-groups] < groups  # in a row
        can_take_turns = whole_block and not odd_threads and has_ids
        # With a third warpgroup, one's products fit beside the arithmetic of the other two.
        late_wait = kernel.threads <= 2 * WARPGROUP and _arithmetic_limits(stmt)
        if late_wait and can_take_turns:
            remark(
                "overlap",
                "no-ping-pong",
                "the warpgroups take no turns: their arithmetic is longer than their products",
                stmt.loc,
            )
        elif context.options.take_turns and can_take_turns and not all_turns:
            remark("overlap", "ping-pong", "the warpgroups take turns at the tensor cores", stmt.loc)
            all_turns.append(Turns(kernel.threads, ids, stmt.loc))
        body = _rotated(stmt, parts, all_turns[0] if all_turns and whole_block else None, late_wait)
        return body if place.facts.prove(stmt.extent > 0) else (ir.If(stmt.extent > 0, body, loc=stmt.loc),)

    promises, body = split_promises(_sink_waits(rewrite_kernel(kernel, rotate).body))
    return replace(
        kernel, body=(*promises, *(each.start for each in all_turns), *body, *(each.finish for each in all_turns))
    )
