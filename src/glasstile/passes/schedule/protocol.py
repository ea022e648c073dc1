"""The handshake between a producer and its consumers.

Each ring has a `full` and an `empty` mbarrier for each slot, and each side counts the tiles that it has handled. The
producer waits for `empty` and loads; the consumers wait for `full` before their first read, and arrive on `empty`
after their last. The counts run on from one loop, and one block's work, to the next.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from glasstile import ir
from glasstile.analysis.products import is_async_mma, wait_for
from glasstile.diagnostics import Location, remark
from glasstile.isa.chips import WARPGROUP
from glasstile.isa.nvidia.sync import FenceProxyAsync, MbarrierArrive, MbarrierArriveRemote, MbarrierWait
from glasstile.isa.warp import SyncWarp
from glasstile.passes.context import Context
from glasstile.passes.lower.tma import CLUSTER
from glasstile.passes.schedule.channels import loaded_root
from glasstile.passes.schedule.rings import Ring
from glasstile.passes.schedule.turns import is_turn


@dataclass(frozen=True)
class _Use:
    """Positions in one body: a load, and the first and last statement that read what it brings."""

    load: int
    first: int
    last: int


def _uses(body: ir.Body, root: ir.Buffer) -> list[_Use]:
    loads = [position for position, stmt in enumerate(body) if root in ir.roots_written(stmt)]  # nested ones too
    found = []
    for load, end in zip(loads, [*loads[1:], len(body)]):
        if loaded_root(body[load]) is root:
            readers = [position for position in range(load + 1, end) if root in ir.roots_read(body[position])] or [load]
            found.append(_Use(load, readers[0], readers[-1]))
    return found


def _with_variables_read(load: ir.Stmt, passed: ir.Body) -> tuple[ir.Body, ir.Stmt]:
    """For a load that moves past other statements: reads of the variables that they change, and the load with those."""
    changed, lets = ir.roots_written(*passed), []

    def read_now(expr: ir.Expr) -> ir.Expr:
        if not isinstance(expr, ir.Load) or expr.buffer.root not in changed:
            return expr
        lets.append(ir.Let(ir.Var(expr.buffer.name, expr.dtype), expr, loc=load.loc))
        return lets[-1].var

    moved = ir.map_exprs(load, read_now)
    return tuple(lets), moved


def _all_bodies(body: ir.Body) -> list[ir.Body]:
    return [body, *(inner for stmt in ir.walk(body) for inner in ir.bodies(stmt))]


def _only_products_read(roots: list[ir.Buffer], body: ir.Body) -> bool:
    others = (stmt for stmt in ir.walk(body) if not is_async_mma(stmt) and not isinstance(stmt, ir.WaitGemm))
    effects = (effect for stmt in others for effect in ir.own_effects(stmt))
    return not any(each.mode is ir.Mode.READ and each.buffer.root in roots for each in effects)


def streams(stmt: ir.Stmt, rings: set[ir.Buffer], context: Context) -> bool:
    """Whether a loop only multiplies tiles from `rings`, so that nothing in it needs a product to have ended."""
    if not isinstance(stmt, ir.For) or not context.options.overlap_products:
        return False
    products = [each for each in stmt.body if is_async_mma(each) and each.plan.a is None]
    loads = [loaded_root(each) for each in stmt.body if loaded_root(each) in rings]
    others = [each for each in stmt.body if each not in products and loaded_root(each) not in rings]

    def is_harmless(each: ir.Stmt) -> bool:
        if isinstance(each, ir.Let):
            return all(buffer.scope is ir.Scope.GLOBAL for buffer in each.value.buffers)
        return isinstance(each, ir.WaitGemm) and each is stmt.body[-1]

    return bool(products and loads) and len(set(loads)) == len(loads) and all(map(is_harmless, others))


class _Channel:
    """Rings that are read at the same times, and so share their barriers."""

    def __init__(self, rings: list[Ring], span: int, threads: int, paired: bool) -> None:
        self.rings, self.span, self.paired = rings, span, paired  # one thread of each `span` arrives for them all
        self.stages, name, loc = rings[0].stages, "_".join(ring.root.name for ring in rings), rings[0].root.loc

        def barriers(suffix: str, arrivals: int) -> ir.Buffer:
            return ir.Buffer(
                f"{name}_{suffix}",
                ir.UINT64,
                (self.stages,),
                ir.Scope.SHARED,
                arrivals=(arrivals,) * self.stages,
                loc=loc,
            )

        self.full, self.empty = barriers("full", 1), barriers("empty", threads // span * (CLUSTER if paired else 1))
        # The slot and the phase are kept apart, so that no division stands between a wait and the next product.
        self.slot, self.phase = (
            ir.Buffer(f"{name}_{each}", ir.INT32, (), ir.Scope.LOCAL, loc=loc) for each in ("slot", "phase")
        )

    def start(self, loc: Location) -> ir.Body:
        return ir.Store(self.slot, (), ir.ZERO, loc=loc), ir.Store(self.phase, (), ir.ZERO, loc=loc)

    def next(self, loc: Location) -> tuple[ir.Expr, ir.Expr, ir.Body]:
        """The slot and the phase of the next tile, and the statements that name them and move on."""
        slot, phase = ir.Var("slot"), ir.Var("phase")
        wraps = ir.eq(slot, self.stages - 1)
        named = ir.Let(slot, ir.Load(self.slot), loc=loc), ir.Let(phase, ir.Load(self.phase), loc=loc)
        known = ir.Assume((slot >= 0) & (slot < self.stages), loc=loc)
        moved = (
            ir.Store(self.slot, (), ir.select(wraps, 0, slot + 1), loc=loc),
            ir.Store(self.phase, (), ir.select(wraps, phase ^ 1, phase), loc=loc),
        )
        return slot, phase, (*named, known, *moved)

    def release(self, slot: ir.Expr, loc: Location) -> ir.Body:
        empty, lane = ir.Address(self.empty, (slot,)), ir.THREAD % self.span
        # An arrival can overtake the threads' own reads, and with it the load that it allows. The fence holds it back.
        gather = tuple(ir.Call(each, loc=loc) for each in (FenceProxyAsync(), SyncWarp()) if self.span != WARPGROUP)
        if self.paired:
            return (*gather, ir.If(lane < CLUSTER, (ir.Call(MbarrierArriveRemote(), (empty, lane), loc=loc),), loc=loc))
        return (*gather, ir.If(ir.eq(lane, 0), (ir.Call(MbarrierArrive(), (empty,), loc=loc),), loc=loc))


class Protocol:
    """`shared` holds the roots whose loads both blocks of a cluster make alike."""

    def __init__(
        self, kernel: ir.Kernel, stages: dict[ir.Buffer, int], shared: set[ir.Buffer], context: Context
    ) -> None:
        self.context, self.shared = context, shared
        self.deep = {root for root, count in stages.items() if count > 1}
        self.issued: set[ir.Stmt] = set()  # the producer's own statements
        bodies = _all_bodies(kernel.body)
        alike: dict[object, list[ir.Buffer]] = {}
        for root, count in stages.items():
            times = tuple(tuple((use.first, use.last) for use in _uses(body, root)) for body in bodies)
            alike.setdefault((count, times), []).append(root)
        self.channels = []
        for roots in alike.values():
            by_products = kernel.threads % WARPGROUP == 0 and _only_products_read(roots, kernel.body)
            rings = [Ring(root, stages[root]) for root in roots]
            span = WARPGROUP if by_products else context.chip.warp_size
            self.channels.append(_Channel(rings, span, kernel.threads, not shared.isdisjoint(roots)))

    def start(self, loc: Location) -> ir.Body:
        return tuple(stmt for channel in self.channels for stmt in channel.start(loc))

    def producer(self, body: ir.Body) -> ir.Body:
        """`body` with the producer's side in place of each load. A channel's loads go where the last of them was."""
        result: list[ir.Body] = [(ir.map_bodies(stmt, self.producer),) for stmt in body]
        for channel in self.channels:
            for uses in zip(*(_uses(body, ring.root) for ring in channel.rings)):
                last = max(use.load for use in uses)
                loc = body[last].loc
                slot, phase, issued = channel.next(loc)
                full = ir.Address(channel.full, (slot,))
                issued += (ir.Call(MbarrierWait(), (ir.Address(channel.empty, (slot,)), phase ^ 1), loc=loc),)
                for ring, use in zip(channel.rings, uses):
                    result[use.load], copy = _with_variables_read(body[use.load], body[use.load + 1 : last])
                    assert isinstance(copy, ir.Copy)
                    copy = replace(copy, engine=ir.Engine.TMA, barrier=full, multicast=ring.root in self.shared)
                    issued += ring.at(slot, (copy,))
                result[last] = (*issued, ir.Call(MbarrierArrive(), (full,), loc=loc))
                self.issued.update(result[last])
        return tuple(stmt for part in result for stmt in part)

    def consumer(self, body: ir.Body, deferred: list[tuple[_Channel, ir.Expr]] | None = None) -> ir.Body:
        """`body` with the consumers' side. With `deferred`, the slots are listed there and not released."""
        parts = [
            self.consumer_loop(stmt)
            if streams(stmt, self.deep, self.context)
            else (ir.map_bodies(stmt, self.consumer),)
            for stmt in body
        ]
        before: list[ir.Body] = [()] * len(body)
        after: list[ir.Body] = [()] * len(body)
        for channel in self.channels:
            for uses in zip(*(_uses(body, ring.root) for ring in channel.rings)):
                first, last = min(use.first for use in uses), max(use.last for use in uses)
                slot, phase, named = channel.next(body[first].loc)
                wait = ir.Call(MbarrierWait(), (ir.Address(channel.full, (slot,)), phase), loc=body[first].loc)
                # A warpgroup that has its turn should not hold it while it waits for data.
                start = first - (first > 0 and is_turn(body[first - 1]))
                before[start] += (*named, wait)
                for ring, use in zip(channel.rings, uses):
                    parts[use.load] = ()
                    parts[first : last + 1] = [ring.at(slot, part) for part in parts[first : last + 1]]
                if deferred is None:
                    after[last] += channel.release(slot, body[last].loc)
                else:
                    deferred.append((channel, slot))
        return tuple(stmt for each in zip(before, parts, after) for part in each for stmt in part)

    def consumer_loop(self, loop: ir.Stmt) -> ir.Body:
        """Each iteration's products stay in flight while the next one's are issued, and its slots are released late."""
        assert isinstance(loop, ir.For)
        remark(
            "overlap", "products-in-flight", "the products stay in flight from one iteration into the next", loop.loc
        )
        slots: list[tuple[_Channel, ir.Expr]] = []
        kept = tuple(
            replace(s, wait=False) if isinstance(s, ir.Gemm) else s for s in loop.body if not isinstance(s, ir.WaitGemm)
        )
        body = self.consumer(kept, slots)
        products = [stmt for stmt in body if is_async_mma(stmt)]

        def release_before(slot_of: dict[_Channel, ir.Expr], when: ir.Expr) -> ir.Stmt:
            previous = {c: ir.select(ir.eq(slot, 0), c.stages - 1, slot - 1) for c, slot in slot_of.items()}
            return ir.If(
                when, tuple(s for c, slot in previous.items() for s in c.release(slot, loop.loc)), loc=loop.loc
            )

        final = wait_for(products, 0, loop)
        steady = replace(final, pending=len(products), retires=())
        body = (*body, steady, release_before(dict(slots), loop.var > 0))
        return replace(loop, body=body), final, release_before({c: ir.Load(c.slot) for c, _ in slots}, loop.extent > 0)
