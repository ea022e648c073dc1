"""The pass that plans, expands, checks and lowers the schedule of each kernel."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from glasstile import ir
from glasstile.analysis.dependence import leaves_loop
from glasstile.analysis.graph import LoopDependences
from glasstile.analysis.groups import Place
from glasstile.analysis.registers import peak_registers
from glasstile.analysis.resources import register_ceiling
from glasstile.diagnostics import collect_remarks, remark, repeat_remarks
from glasstile.isa.nvidia.copies import CpAsyncWait
from glasstile.passes.context import Context, program_pass
from glasstile.passes.grid.pairs import with_pairs
from glasstile.passes.grid.split_k import with_split_k
from glasstile.passes.grid.stream_k import with_scratch
from glasstile.passes.memory.allocate import plan_shared
from glasstile.passes.normalize.target import split_promises
from glasstile.passes.schedule.expansion.check import ScheduleError, check_expansion, check_schedule
from glasstile.passes.schedule.expansion.loop import expand
from glasstile.passes.schedule.expansion.releases import with_shared_fences
from glasstile.passes.schedule.expansion.unrolling import with_unrolled_products
from glasstile.passes.schedule.expansion.waits import waits_by_hand, with_operands_of_waits, with_waits
from glasstile.passes.schedule.loads.channels import (
    ProducerLoads,
    find_producer_loads,
    group_into_channels,
    with_handshakes,
)
from glasstile.passes.schedule.loads.prefetch import take_early_loads
from glasstile.passes.schedule.loads.private_tiles import with_private_tiles
from glasstile.passes.schedule.loads.read_ahead import take_scalar_reads
from glasstile.passes.schedule.model.steps import Channel, EarlyLoad, LoopSchedule
from glasstile.passes.schedule.model.uses import loaded_root
from glasstile.passes.schedule.ordering.loop import plan_loop, split_guards
from glasstile.passes.schedule.ordering.overlap import LoopBody
from glasstile.passes.schedule.ordering.ping_pong import PingPongBarriers
from glasstile.passes.schedule.ordering.slices import with_sliced_operand
from glasstile.passes.schedule.ordering.staggered import with_outputs_in_halves, with_products_in_roles
from glasstile.passes.schedule.records import record
from glasstile.passes.schedule.roles.shared_budget import Expanded, with_roles
from glasstile.passes.schedule.stages import tile_depth, tile_depths, with_free_stages


class _Scheduler:
    """Schedules a kernel from its innermost loops outwards, with no tile in more than `most` slots."""

    def __init__(
        self, kernel: ir.Kernel, loads: ProducerLoads, asked: dict[ir.Buffer, int], most: int, context: Context
    ) -> None:
        self.kernel, self.produced, self.most, self.context = kernel, loads.roots, most, context
        self.depths = {root: min(depth, most) for root, depth in asked.items()}
        self.channels = group_into_channels(kernel, {root: self.depths[root] for root in loads.roots}, loads.gathered)
        self.barriers = PingPongBarriers(kernel, context.chip)
        self.reorders = not waits_by_hand(kernel)
        self.overlaps = self.reorders and context.options.overlap_products
        self.loads_by_hand = not kernel.implicit_barriers or any(
            ir.is_call(s, CpAsyncWait) for s in ir.walk(kernel.body)
        )
        self.rings: set[ir.Buffer] = set()  # those that `cp.async` fills
        self.schedules: list[LoopSchedule] = []

    @cached_property
    def most_registers(self) -> int:
        more_slots = sum(root.size_bytes * (depth - 1) for root, depth in self.depths.items())
        size_bytes, gathers = (
            plan_shared(self.kernel, self.context)[1] + more_slots,
            any(c.gathered for c in self.channels),
        )
        return register_ceiling(self.kernel, size_bytes, gathers, self.context.chip)

    def steps(self, body: ir.Body, place: Place) -> ir.Body:
        """`body` with all that is nested in it scheduled, and with the handshakes for its own loads."""
        result: list[ir.Stmt] = []
        for stmt in body:
            if isinstance(stmt, ir.For) and stmt.stages:
                result += self.loop(stmt, place)
            elif isinstance(stmt, ir.Parallel):
                result.append(stmt)
            else:
                nested = enumerate(ir.bodies(stmt))
                result.append(
                    ir.with_bodies(stmt, [inner and self.body(inner, place.inside(stmt, n)) for n, inner in nested])
                )
            place = place.after(stmt)
        return with_handshakes(tuple(result), self.channels)

    def body(self, body: ir.Body, place: Place) -> ir.Body:
        steps = self.steps(body, place)
        return with_waits(steps, self.rings) if self.overlaps else steps

    def loop(self, loop: ir.For, place: Place) -> ir.Body:
        dependences, inner = LoopDependences(loop, place, self.kernel), place.inside(loop)
        if leaves_loop(loop.body):
            why = "an iteration may end early; put the rest of its body under an `if`, or shorten the loop's extent"
            remark("pipeline", "not-pipelined", f"the loop is not pipelined: {why}", loop.loc, slow=True)
            return (replace(loop, body=self.body(loop.body, inner)),)
        body, before, early = loop.body, ir.Body(), list[EarlyLoad]()
        if not self.loads_by_hand:
            body, early = take_early_loads(
                dependences, lambda root: min(tile_depth(loop, root), self.most), self.produced, self.context
            )
            self.rings.update(load.into for load in early if load.depth)
        elif any(root and root not in self.produced for root in map(loaded_root, ir.walk(body))):
            why = "the kernel waits for its own copies or places its own barriers; leave both to the compiler"
            remark("pipeline", "not-pipelined", f"the loop's loads are not started early: {why}", loop.loc, slow=True)
        if loop.stages > 1 and self.context.options.read_ahead:
            body, reads, before = take_scalar_reads(body, dependences)
            early += reads
        guards, body = ((), body) if early or loop.pins else split_guards(body)
        if self.overlaps and self.context.options.slice_operands and not loop.pins:
            body = with_sliced_operand(body, self.kernel)
        for guard in guards:
            for stmt in guard.head:
                inner = inner.after(stmt)
            inner = inner.inside(guard.branch)
        steps = self.steps(body, inner)
        work = LoopBody(dependences, guards, steps, tuple(early), before, lambda: self.most_registers, self.context)
        schedule = plan_loop(work, self.barriers, self.reorders, self.overlaps)
        check_schedule(schedule)
        self.schedules.append(schedule)
        expanded = expand(schedule, self.rings, self.overlaps)
        return with_products_in_roles(expanded) if schedule.staggered else expanded

    def run(self) -> Expanded:
        body = self.body(self.kernel.body, Place.of(self.kernel))
        if self.channels and self.context.options.share_fences:
            body = with_shared_fences(body)
        check_expansion(body, self.channels, self.reorders)
        return Expanded(
            self.kernel, replace(self.kernel, body=body), self.channels, self.schedules, self.barriers.taken
        )


def _fitted(kernel: ir.Kernel, loads: ProducerLoads, context: Context) -> tuple[Expanded, int]:
    """Schedule as asked, or else with fewer stages, or else with no producer. Also return the shared memory needed."""
    depths, limit = tile_depths(kernel), context.chip.shared_bytes_per_block
    asked = max((1, *depths.values()))
    attempts = [
        (each, most) for each in (loads, ProducerLoads())[: 1 + bool(loads.roots)] for most in range(asked, 0, -1)
    ]
    for chosen, most in attempts:
        if sum(root.size_bytes * min(depths[root], most) for root in chosen.roots) > limit:
            continue
        with collect_remarks() as remarks:
            expanded = _Scheduler(kernel, chosen, depths, most, context).run()
            size_bytes = expanded.shared_bytes(context) if expanded.schedules else 0
        if size_bytes <= limit:
            break
    if chosen is not loads:
        message = "no producer warp is added: its rings do not fit in shared memory; use smaller tiles"
        remark("producer", "no-producer", message, kernel.loc, slow=True)
    if most < asked:
        message = f"shared memory holds only {most} stage{'s' * (most > 1)}; for more stages, use smaller tiles"
        remark("pipeline", "fewer-stages", message, *(each.loop.loc for each in expanded.schedules), slow=True)
    repeat_remarks(remarks)
    return expanded, size_bytes


def _scheduled(source: ir.Kernel, gathers: bool, context: Context) -> ir.Kernel:
    """With `gathers`, the producer takes the loads that TMA cannot make, unless it then lacks registers."""
    with collect_remarks() as remarks:
        kernel, loads = source, find_producer_loads(source, gathers, context)
        if (private := with_private_tiles(kernel, set(loads.roots))).body != kernel.body:
            kernel, loads = private, find_producer_loads(private, gathers, context)
        if (halved := with_outputs_in_halves(kernel, set(loads.roots) - loads.gathered, context)).body != kernel.body:
            kernel, loads = halved, find_producer_loads(halved, gathers, context)
        for load, obstacle in loads.refused:
            # A gather is `cp.async` either way. If the products lose by who issues it, their own remark says so.
            message = f"no producer warp makes this load: {obstacle}"
            remark("producer", "no-producer", message, load.loc, slow=isinstance(load, ir.Copy))
        kernel = with_free_stages(kernel, loads.roots, context)
        expanded, size_bytes = _fitted(kernel, loads, context)
    result, depths = expanded.kernel, dict[Channel, int]()
    budget = expanded.budget(size_bytes, context) if expanded.channels else None
    if expanded.channels and budget is None:
        return _scheduled(source, False, context)
    repeat_remarks(remarks)
    if budget is not None:
        result, depths = with_roles(expanded, budget, loads, context)
        if context.options.unroll_products and context.chip.has("wgmma"):
            spare = budget.registers - peak_registers(expanded.kernel.body)
            result = with_unrolled_products(result, spare, context.chip)
    elif (turns := expanded.ping_pong) is not None:
        promises, body = split_promises(result.body)
        result = replace(result, body=(*promises, turns.start, *body, turns.finish))
    position = {stmt.var: at for at, stmt in enumerate(ir.walk(kernel.body)) if isinstance(stmt, ir.For)}
    schedules = sorted(expanded.schedules, key=lambda each: position[each.loop.var])
    return replace(result, schedule=tuple(record(each, depths) for each in schedules))


def _with_gathers(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    return _scheduled(kernel, True, context)


def _schedule_kernel(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    if waits_by_hand(kernel):
        kernel = with_operands_of_waits(kernel)
    if not any(
        isinstance(stmt, ir.Gemm) or (isinstance(stmt, ir.For) and stmt.stages) for stmt in ir.walk(kernel.body)
    ):
        return kernel
    try:
        return with_split_k(kernel, lambda each, under: with_pairs(each, _with_gathers, under), context)
    except ScheduleError as error:
        return as_written(kernel, error)


@program_pass(needs={"expand_reductions", "choose_pipelined_loops"}, before={"expand_copies", "allocate_shared"})
def schedule_loops(program: ir.Program, context: Context) -> ir.Program:
    """Software-pipeline the loops: start loads early, keep products in flight, and add a producer warp.

    On Hopper:

        for k in range(n):           producer:   for k in range(n): wait(empty); copy(A[k], a[slot]); arrive(full)
            copy(A[k], a)      ->    consumers:  for k in range(n):
            gemm(a, b, c)                            wait(full); gemm(a[slot], b, c, wait=False)
                                                     wait_gemm(pending=1); arrive(empty[slot before])
    """
    result = replace(program, kernels=tuple(_schedule_kernel(kernel, context) for kernel in program.kernels))
    return with_scratch(result) if context.options.stream_k or context.options.always_stream_k else result


def as_written(kernel: ir.Kernel, error: ScheduleError) -> ir.Kernel:
    message = f"the loops run as written, since their schedule failed its own check: {error}. Please report this"
    remark("pipeline", "schedule-check-failed", message, *error.locations, kernel.loc, slow=True)
    return kernel
