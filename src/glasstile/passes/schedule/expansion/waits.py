"""Each product stays in flight until a statement needs it to have completed, and keeps its slots until then.

gemm(q, k, score)                      gemm(q, k, score, wait=False)
release(k)                             gemm(weight, v, mix, wait=False)
gemm(weight, v, mix)           ->      wait_gemm(pending=1); release(k)
release(v)                             score = exp2(score)
score = exp2(score)                    wait_gemm(pending=0); release(v)
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from glasstile import ir
from glasstile.analysis.groups import Place, rewrite_kernel
from glasstile.analysis.products import drains_products, is_async_mma, needs_result, wait_for
from glasstile.isa.nvidia.copies import CpAsyncCommit, CpAsyncWait
from glasstile.isa.nvidia.sync import SchedulingBreak
from glasstile.passes.schedule.model.steps import Acquire, Channel, Release


@dataclass
class Flight:
    """A product in flight, and what releases the slots that it is the last to read."""

    product: ir.Gemm
    releases: list[tuple[Channel, ir.Stmt]] = field(default_factory=list)


def must_wait(stmt: ir.Stmt, product: ir.Gemm, versioned: Collection[ir.Buffer]) -> bool:
    """`versioned` holds the rings that `cp.async` fills, in slots that no product in flight reads."""
    if isinstance(stmt, Acquire | Release) or ir.is_call(stmt, CpAsyncCommit, CpAsyncWait, SchedulingBreak):
        return False
    if isinstance(stmt, ir.Barrier) and stmt.ping_pong:
        return False
    loads = any(isinstance(each, ir.Parallel) and each.asynchronous for each in ir.walk((stmt,)))
    return drains_products(stmt) or needs_result(stmt, product, versioned if loads else ())


class Waits:
    """Takes the statements of one body in turn. `flights` are those that are in flight at its start."""

    def __init__(self, versioned: Collection[ir.Buffer], flights: Sequence[Flight] = ()) -> None:
        self.versioned, self.flights = versioned, list(flights)
        self.body: list[ir.Stmt] = []

    def retire(self, count: int, at: ir.Stmt) -> None:
        """Wait for the oldest `count` products."""
        done, self.flights = self.flights[:count], self.flights[count:]
        if count == 1 and not self.flights and self.body and self.body[-1] is done[0].product:
            self.body[-1] = replace(done[0].product, wait=True)
        elif count:
            wait = wait_for([each.product for each in done], len(self.flights), at)
            busy = {each.product.c.buffer.root for each in self.flights}  # to pin these would stall the later product
            self.body.append(replace(wait, retires=tuple(each for each in wait.retires or () if each not in busy)))
        self.body += [release for each in done for _, release in each.releases]

    def _to_free_slots(self, channel: Channel) -> int:
        """How many products to retire, so that those in flight hold at most one slot of `channel`, and not its last."""
        holders = [n + 1 for n, each in enumerate(self.flights) for held, _ in each.releases if held is channel]
        return max(holders[: len(holders) - (channel.depth > 1)], default=0)

    def add(self, stmt: ir.Stmt) -> None:
        if isinstance(stmt, Release):
            readers = [each for each in self.flights if stmt.slot in ir.free_vars((each.product,))]
            if readers:
                readers[-1].releases.append((stmt.channel, stmt))
                return
        elif isinstance(stmt, ir.WaitGemm) and stmt.retires is None:  # an order asks for it, to free slots early
            self.retire(max(len(self.flights) - stmt.pending, 0), stmt)
            return
        elif isinstance(stmt, Acquire):
            self.retire(self._to_free_slots(stmt.channel), stmt)
        else:
            needed = [n + 1 for n, each in enumerate(self.flights) if must_wait(stmt, each.product, self.versioned)]
            self.retire(max(needed, default=0), stmt)
        if is_async_mma(stmt):
            stmt = replace(stmt, wait=False)
            self.flights.append(Flight(stmt))
        self.body.append(stmt)

    def drain(self) -> None:
        if self.flights:
            self.retire(len(self.flights), self.flights[-1].product)


def with_waits(body: ir.Body, versioned: Collection[ir.Buffer]) -> ir.Body:
    """`body` with no product in flight at its start or its end. Nested bodies are left as they are."""
    waits = Waits(versioned)
    for stmt in body:
        waits.add(stmt)
    waits.drain()
    return tuple(waits.body)


def waits_by_hand(kernel: ir.Kernel) -> bool:
    return any(
        isinstance(stmt, ir.WaitGemm) or (isinstance(stmt, ir.Gemm) and not stmt.wait) for stmt in ir.walk(kernel.body)
    )


def with_operands_of_waits(kernel: ir.Kernel) -> ir.Kernel:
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
