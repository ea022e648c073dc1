"""Fragments become each thread's registers, and every tile operation goes to its own lowering."""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import writes
from glasstile.analysis.groups import Group, Place
from glasstile.analysis.products import has_products, leaves_products_in_flight
from glasstile.analysis.uniformity import has_tile_ops
from glasstile.isa.chips import WARPGROUP
from glasstile.isa.nvidia.copies import BulkCommit, PrefetchTensorMap
from glasstile.isa.nvidia.sync import (
    ClusterBarrier,
    FenceMbarrierInit,
    MbarrierArrive,
    MbarrierArriveExpect,
    MbarrierArriveRemote,
    MbarrierExpect,
    MbarrierInit,
    MbarrierWait,
)
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.gemm import lower_gemm, lower_wait
from glasstile.passes.gemm.tcgen05 import with_tensor_memory
from glasstile.passes.lower.parallel import in_registers, lower_parallel
from glasstile.passes.lower.short_loops import vectorize_loops, widened
from glasstile.passes.lower.tma import TensorMaps, copy_bytes, lower_prefetch, lower_tma

_EMULATES_CLUSTER_LOADS = 120  # the compute capability


def _arrival(stmt: ir.Stmt) -> ir.Expr | None:
    return stmt.inputs[0] if ir.is_call(stmt, MbarrierArrive) else None


def _is_load(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Copy) and stmt.barrier is not None


def _is_wait_for_prefetched(body: ir.Body) -> bool:
    return ir.is_call(body[0], MbarrierWait) and any(isinstance(s, ir.Copy) and s.prefetched for s in body[1:2])


class _Lowering:
    def __init__(self, kernel: ir.Kernel, context: Context) -> None:
        self.kernel, self.context = kernel, context
        self.maps, self.changing = TensorMaps(), writes(*kernel.body)
        self.registers = {
            fragment: ir.Buffer(
                fragment.name,
                fragment.dtype,
                (fragment.layout.slots,),
                ir.Scope.LOCAL,
                holds=fragment.layout,
                loc=fragment.loc,
            )
            for fragment in kernel.buffers
            if fragment.scope is ir.Scope.FRAGMENT
        }

    def body(self, body: ir.Body, place: Place) -> ir.Body:
        result: list[ir.Stmt] = []
        position = 0
        while position < len(body):
            stmt = body[position]
            kind = _is_load if _is_load(stmt) else (lambda each: isinstance(each, ir.Role))
            end = next((at for at in range(position, len(body)) if not kind(body[at])), len(body))
            if _is_load(stmt):
                arrives = place.group.count == 1 and end < len(body) and _arrival(body[end]) is not None
                result += self.loads(body[position:end], body[end] if arrives else None, place)
                position = end + arrives
            elif end > position:
                result += self.roles(body[position:end], place)
                position = end
            else:
                result += self.prefetch(body[position + 1], place) if _is_wait_for_prefetched(body[position:]) else ()
                result += self.statement(stmt, place)
                place, position = place.after(stmt), position + 1
        return tuple(result)

    def roles(self, roles: ir.Body, place: Place) -> ir.Body:
        """Lower adjacent roles.

        Those of different threads become the arms of one branch, which register budgets need.
        """
        role, *rest = (each for each in roles if isinstance(each, ir.Role))
        group = Group(role.first, role.count)
        apart = next((at for at, r in enumerate(rest) if group.overlaps(Group(r.first, r.count))), len(rest))
        others = (
            self.roles(tuple(rest[:apart]), replace(place, facts=place.facts.given(~group.membership))) if apart else ()
        )
        chosen = ir.eq(ir.THREAD, group.first) if group.count == 1 else group.membership
        body = self.body(role.body, place.inside(role))
        if not role.implicit and any(map(leaves_products_in_flight, ir.walk(role.body))):
            # ptxas serialises products in flight across branches. In a copy for each warpgroup, those are decided.
            again = ir.with_fresh_vars(ir.rewrite(body, replace))
            body = (ir.If(ir.THREAD < group.first + WARPGROUP, body, again, loc=role.loc),)
        branch = ir.If(place.facts.simplify(chosen), body, others, loc=role.loc)
        return branch, *(self.roles(tuple(rest[apart:]), place) if rest[apart:] else ())

    def by_first_thread(self, body: ir.Body, place: Place) -> ir.Body:
        return body if place.group.count == 1 else (ir.If(ir.eq(ir.THREAD, place.group.first), body, loc=body[0].loc),)

    def prefetch(self, load: ir.Stmt, place: Place) -> ir.Body:
        assert isinstance(load, ir.Copy)
        calls = lower_prefetch(load, place.facts, self.maps, self.kernel.cluster)
        return in_registers(self.by_first_thread(calls, place), self.registers, place.facts)

    def loads(self, copies: ir.Body, arrival: ir.Stmt | None, place: Place) -> ir.Body:
        """Lower adjacent TMA loads. They announce their bytes together, with the arrival that follows them if any."""
        expected: dict[ir.Expr, int] = {}
        of_pair: dict[ir.Expr, int] = {}  # the first block announces those of both
        issued: list[ir.Stmt] = []
        chip = self.context.chip
        within_block = chip.has("setmaxnreg") and chip.capability >= _EMULATES_CLUSTER_LOADS
        for copy in copies:
            assert isinstance(copy, ir.Copy) and copy.barrier is not None
            sizes, blocks = (of_pair, self.kernel.cluster) if copy.paired else (expected, 1)
            if not copy.expected:
                sizes[copy.barrier] = sizes.get(copy.barrier, 0) + copy_bytes(copy) * blocks
            issued += lower_tma(copy, place.facts, self.maps, self.kernel.cluster, within_block)
        merged = None if arrival is None else _arrival(arrival)
        announced: list[ir.Stmt] = [
            ir.Call(
                MbarrierArriveExpect() if barrier is merged else MbarrierExpect(),
                (barrier, ir.Const(size)),
                loc=copies[0].loc,
            )
            for barrier, size in expected.items()
        ]
        if of_pair:
            loc, is_first = copies[0].loc, ir.eq(ir.BLOCK[0] % self.kernel.cluster, 0)
            both = (ir.Call(MbarrierExpect(), (barrier, ir.Const(size)), loc=loc) for barrier, size in of_pair.items())
            announced.append(ir.If(is_first, tuple(both), loc=loc))
        unmerged = [] if arrival is None or merged in expected else [arrival]
        return in_registers(self.by_first_thread((*announced, *issued, *unmerged), place), self.registers, place.facts)

    def statement(self, stmt: ir.Stmt, place: Place) -> ir.Body:
        match stmt:
            case ir.Parallel():
                return lower_parallel(stmt, self.registers, self.changing, self.kernel, place, self.context)
            case ir.Gemm():
                return in_registers(lower_gemm(stmt, self.registers, place, self.context), self.registers, place.facts)
            case ir.WaitGemm():
                return lower_wait(stmt, self.registers, self.context)
            case ir.Copy():
                store = (*lower_tma(stmt, place.facts, self.maps), ir.Call(BulkCommit(), loc=stmt.loc))
                return in_registers(self.by_first_thread(store, place), self.registers, place.facts)
            case ir.Call(MbarrierWait()):
                spin, calls = (
                    not self.context.chip.has("tma"),
                    ir.walk(self.kernel.body if self.kernel.cluster > 1 else ()),
                )
                publishing = (
                    each.instruction == MbarrierArriveRemote(True) for each in calls if isinstance(each, ir.Call)
                )
                stmt = replace(stmt, instruction=MbarrierWait(spin, across_blocks=any(publishing)))
        header = ir.with_bodies(stmt, [()] * len(ir.bodies(stmt)))
        (header,) = in_registers((header,), self.registers, place.facts)
        nested = [
            inner and self.body(inner, place.inside(stmt, branch)) for branch, inner in enumerate(ir.bodies(stmt))
        ]
        lowered = ir.with_bodies(header, nested)
        if isinstance(lowered, ir.For) and self.context.options.vectorize and not has_tile_ops(stmt):
            return widened(lowered, self.changing, place.facts, self.context)
        return (lowered,)

    def prologue(self) -> ir.Body:
        """Return the code in which one thread initialises the mbarriers, and the block waits for that."""
        loc, chip = self.kernel.loc, self.context.chip
        setup = [
            ir.Call(
                MbarrierInit(), (ir.Address(buffer, ir.unravel(index, buffer.shape)), ir.Const(count)), loc=buffer.loc
            )
            for buffer in self.kernel.buffers
            for index, count in enumerate(buffer.arrivals or ())
        ]
        if not setup:
            return ()
        prefetch = [ir.Call(PrefetchTensorMap(), (each.var,), loc=loc) for each in self.maps.maps]
        in_cluster = self.kernel.cluster > 1
        fence = [ir.Call(FenceMbarrierInit(), loc=loc)] if in_cluster and chip.has("tma") else []
        by_one = ir.If(ir.eq(ir.THREAD, 0), (*prefetch, *setup, *fence), loc=loc)
        if in_cluster:
            return by_one, ir.Call(ClusterBarrier(), loc=loc)
        return by_one, ir.Barrier(reason="the mbarriers are initialised", between=(loc, loc), loc=loc)


@kernel_pass(needs={"place_barriers", "place_fences"})
def lower_to_threads(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Turn fragments into arrays of registers, and tile operations and roles into the code that each thread runs."""
    lowering, place = _Lowering(kernel, context), Place.of(kernel)
    lowering.kernel = with_tensor_memory(kernel, lowering.registers, context.chip)
    body = vectorize_loops(lowering.body(lowering.kernel.body, place), lowering.changing, place.facts, context)
    return replace(
        kernel,
        body=(*lowering.prologue(), *body),
        tensor_maps=lowering.maps.maps,
        implicit_barriers=False,
        per_thread=True,
        bounds_thread=not has_products(kernel),  # it changes how ptxas orders a product's loads, and not for the better
        layout_hints=(),
    )
