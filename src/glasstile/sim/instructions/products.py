"""`Gemm`, and what wgmma shares with it. A product is computed at once, and holds its operands until its wait."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from glasstile import ir
from glasstile.diagnostics import KernelFault
from glasstile.isa import scalar
from glasstile.isa.machine import Array
from glasstile.isa.nvidia.ptx.matrices import tensor_core_operand
from glasstile.sim.checks import reports
from glasstile.sim.engine import watch
from glasstile.sim.engine.block import Block, Unit
from glasstile.sim.engine.code import Builder, compiles
from glasstile.sim.engine.regions import Box, box, uniform
from glasstile.sim.engine.strand import Step, Strand, Stuck, Wait
from glasstile.sim.instructions.block_scales import scaling
from glasstile.sim.instructions.tiles import once_per_group
from glasstile.sim.state import threadsets
from glasstile.sim.state.arrays import either, greatest
from glasstile.sim.state.events import Agent, ProgramPoint, Use, describe_loops
from glasstile.sim.state.storage import BoundBuffer, raw

WORD_BYTES = 4


class Flight(NamedTuple):
    """Registers that a product in flight holds. `words` are those of a storage, as indices."""

    operands: Operands
    words: Array
    accumulates: bool
    site: ProgramPoint
    path: tuple[int, ...]
    who: str


class Operands:
    """Guards a storage whose registers asynchronous products use."""

    def __init__(self, size_bytes: int, needs_fence: bool) -> None:
        self.flights: list[Flight] = []
        self._needs_fence = self._any_unfenced = needs_fence
        self._unfenced = np.full(size_bytes // WORD_BYTES, needs_fence)  # touched since the last `WgmmaFence`
        self._unpinned = np.zeros_like(self._unfenced)  # written since their last `PinRegisters`
        self._any_unpinned = False
        self._last_touch: ProgramPoint | None = None

    def touch(self, strand: Strand, place: BoundBuffer, use: Use, offsets: Array, by_product: bool = False) -> None:
        """Check an access to the registers at these bytes."""
        words = offsets // WORD_BYTES
        flights = [each for each in self.flights if (not by_product if each.accumulates else use is not Use.READ)]
        if flights:
            touched = np.zeros(len(self._unfenced), np.bool_)
            touched[words] = True
            for flight in flights:
                if (clash := touched[flight.words]).any():
                    raise _in_flight(strand, place, use, flight, int(flight.words[clash][0]) * WORD_BYTES)
        if self._needs_fence and not by_product:
            self._unfenced[words], self._any_unfenced, self._last_touch = True, True, strand.site
            if use is Use.WRITE:
                self._unpinned[words] = self._any_unpinned = True

    def pin(self, threads: slice | Array, lanes: int) -> None:
        """Count pending writes as unfenced: the C compiler may put them off until the registers are pinned."""
        if self._any_unpinned:
            late = self._unpinned.reshape(lanes, -1)
            self._unfenced.reshape(lanes, -1)[threads] |= late[threads]
            late[threads] = False
            self._any_unfenced, self._any_unpinned = greatest(self._unfenced), greatest(late)

    def fence(self, threads: slice | Array, lanes: int) -> None:
        if self._any_unfenced:
            self._unfenced.reshape(lanes, -1)[threads] = False
            self._any_unfenced = greatest(self._unfenced)

    def require_fence(self, strand: Strand, place: BoundBuffer, index: tuple[slice, Any]) -> None:
        if self._any_unfenced and self._unfenced.reshape(strand.block.info.lanes, -1)[index].any():
            raise KernelFault(
                "race",
                f"a wgmma uses `{place.buffer.root.name}` with no `wgmma.fence` since other instructions used it",
                strand.site.loc,
                *([self._last_touch.loc] if self._last_touch else []),
                labels=[f"multiplies, {strand.describe()}", "uses the registers"][: 1 + bool(self._last_touch)],
                notes=[f"in block {strand.block.index}"],
                fix="put `wgmma.fence` before the first wgmma, and after any other use of its registers",
            )


def operands_of(place: BoundBuffer) -> Operands | None:
    guard = place.storage.guard
    return guard if isinstance(guard, Operands) else None


def guard_operands(builder: Builder) -> None:
    """Have each block check the registers that products in flight hold."""
    for root in builder.info.product_roots:
        builder.guards[root] = partial(Operands, needs_fence=root.scope is ir.Scope.LOCAL)


def _in_flight(strand: Strand, place: BoundBuffer, use: Use, flight: Flight, offset: int) -> KernelFault:
    verb, doing = "read" if use is Use.READ else "overwritten", "writing" if flight.accumulates else "reading"
    return KernelFault(
        "race",
        f"`{place.buffer.root.name}` is {verb} while a gemm may still be {doing} it",
        strand.site.loc,
        flight.site.loc,
        labels=[
            ", ".join(filter(None, [use.value, strand.describe()])),
            ", ".join(["is in flight", *describe_loops(flight.site, flight.path), flight.who]),
        ],
        notes=[f"first clash: {place.element(offset)} in block {strand.block.index}"],
        fix=f"call `T.wait_wgmma(0)` before line {strand.site.loc.line}",
    )


@dataclass
class _Queue:
    """The products of one warpgroup, or of one group of threads. They complete in order, up to the tick `done`."""

    agent: Agent
    open: list[Flight] = field(default_factory=list)
    committed: deque[tuple[int, list[Flight]]] = field(default_factory=deque)
    done: int = 0


class Products(Unit):
    """A block's products in flight."""

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self._queues: dict[int, _Queue] = {}

    def queue(self, bits: int) -> _Queue:
        if bits not in self._queues:
            proxy = self._block.info.kernel.per_thread
            self._queues[bits] = _Queue(Agent(self._clocks.channel(bits), bits, engine=reports.PRODUCT, proxy=proxy))
        return self._queues[bits]

    def hold(self, strand: Strand, bits: int, place: BoundBuffer, words: Array, accumulates: bool) -> None:
        operands = operands_of(place)
        if operands is not None:
            who = threadsets.describe(bits >> self._block.first_thread)
            flight = Flight(operands, words, accumulates, strand.site, strand.path, who)
            operands.flights.append(flight)
            self.queue(bits).open.append(flight)

    def commit(self, bits: int) -> None:
        queue = self.queue(bits)
        queue.committed.append((self._clocks.tick(), queue.open))
        queue.open = []

    def wait(self, bits: int, pending: int) -> None:
        for owners, queue in self._queues.items():
            if owners & bits:
                while len(queue.committed) > pending:
                    queue.done, flights = queue.committed.popleft()
                    for flight in flights:
                        flight.operands.flights = [each for each in flight.operands.flights if each is not flight]
                if self._block.info.kernel.per_thread:
                    self._clocks.retire_products(owners, queue.agent.column, queue.done)
                else:
                    self._clocks.acquire(owners & bits, self._clocks.completed(queue.agent.column, queue.done))


@cache
def _widening_table(dtype: np.dtype[Any]) -> Array:
    return tensor_core_operand(np.arange(1 << 8 * dtype.itemsize, dtype=raw(dtype.itemsize)).view(dtype))


def _widened(values: Array) -> Array:
    """Return `tensor_core_operand`, from a table for the narrow types, which NumPy converts slowly."""
    if values.itemsize > 2:
        return tensor_core_operand(values)
    if not values.flags.c_contiguous and values.T.flags.c_contiguous:
        return _widened(values.T).T
    return _widening_table(values.dtype).take(values.view(raw(values.itemsize)), mode="wrap")


def transposed(matrix: tuple[Array, Any]) -> tuple[Array, Any]:
    """Return the transposes of a matrix and of its taint."""
    return matrix[0].T, None if matrix[1] is None else matrix[1].T


def multiplied(strand: Strand, a: tuple[Array, Any], b: tuple[Array, Any]) -> tuple[Array, Array | None, list[Array]]:
    """Multiply `[m, k]` by `[k, n]`. Return the product, its taint, and the sources for `watch.check_tile`."""
    (left, left_taint), (right, right_taint) = a, b
    product = _widened(left) @ _widened(right)
    if left.dtype.kind in "iu":
        product = product.astype(np.int64)
    taint = either(
        None if left_taint is None else left_taint.max(1, keepdims=True),
        None if right_taint is None else right_taint.max(0, keepdims=True),
    )
    sources = [watch.worst(left, 1), watch.worst(right, 0)] if strand.block.settings.find_nan else []
    return product, None if taint is None else np.broadcast_to(taint, product.shape), sources


def joined(parts: list[tuple[Array, Any]], axis: int) -> tuple[Array, Any]:
    """Return matrices and their taints side by side."""
    if len(parts) == 1:
        return parts[0]
    values = np.concatenate([each for each, _ in parts], axis)
    if all(taint is None for _, taint in parts):
        return values, None
    return values, np.concatenate([np.zeros(x.shape, np.uint8) if taint is None else taint for x, taint in parts], axis)


class _Halves(Unit):
    """The halves of B that the other block of a pair has sent, before the products are lowered to one block's."""

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self._received: deque[tuple[Array, Any]] = deque()
        self._waiter: Strand | None = None

    def exchange(self, strand: Strand, own: tuple[Array, Any]) -> bool:
        """Send this block's half, and wait for the other."""
        theirs = _Halves.of(next(each for each in self._block.cluster.blocks if each is not self._block))
        theirs._received.append((own[0].copy(), own[1]))
        if theirs._waiter is not None:
            theirs._waiter.waiting, theirs._waiter = None, None
        if not self._received:
            stuck = Stuck("deadlock", "the other block of the pair never comes to this product", "let both make it")
            strand.waiting, self._waiter = Wait(strand.site, lambda: stuck), strand
        return True

    def whole(self, own: tuple[Array, Any]) -> tuple[Array, Any]:
        other = self._received.popleft()
        return joined([other, own] if self._block.first_thread else [own, other], 1)


def _matrix(operand: Box, agent: Agent | None, is_transposed: bool) -> tuple[Array, Any]:
    values, taint = (
        None if each is None else each.reshape(operand.geometry.extents[-2:]) for each in operand.read(agent)
    )
    assert values is not None
    return transposed((values, taint)) if is_transposed else (values, taint)


@compiles(ir.Gemm)
def _gemm(builder: Builder, stmt: ir.Gemm) -> None:
    with once_per_group(builder):
        if stmt.paired:
            half = box(builder, stmt.b)
            builder.emit(lambda at: _Halves.of(at.block).exchange(at, _matrix(half(at), None, stmt.transpose_b)))
        builder.emit(product_step(builder, stmt))


def product_step(
    builder: Builder,
    stmt: ir.Gemm,
    issuer: Callable[[Strand], Agent] | None = None,
    blocks_of: Callable[[Strand], list[Block]] = lambda strand: [strand.block],
) -> Step:
    """Return what computes a product. One with an `issuer` stays in flight as that agent's, and joins no queue.

    It is computed in each of the blocks that `blocks_of` gives, with their operands B side by side.
    """
    regions, clear = (
        [box(builder, each) for each in (stmt.a, stmt.b, stmt.c)],
        builder.clean(stmt.clear, "decides a branch"),
    )
    dtype, jitter = stmt.c.buffer.dtype, builder.info.jitter
    scalings = [scaling(builder, x, each.buffer.dtype) for x, each in zip(stmt.operand_scales, (stmt.a, stmt.b))]
    guard_operands(builder)

    def words(operand: Box) -> Array:
        return operand.geometry.indices.ravel() * operand.place.buffer.dtype.bytes // WORD_BYTES

    def finish(
        strand: Strand, c: Box, agent: Agent | None, accumulates: bool, total: Array, taint: Any, sources: list[Array]
    ) -> None:
        if accumulates:
            old, old_taint = c.read(None)
            sources.append(old := old.reshape(total.shape))
            total += old.astype(total.dtype, copy=False)
            taint = either(taint, None if old_taint is None else old_taint.reshape(total.shape))
        result = scalar.cast(total, dtype)
        if strand.block.settings.find_nan:
            watch.check_tile(strand, "the gemm", result, sources, taint)
        c.write(agent, result, taint)

    def accumulate(strand: Strand, c: Box, agent: Agent, left: tuple[Array, Any], right: tuple[Array, Any]) -> None:
        total, taint, sources = multiplied(strand, left, right)
        accumulator = agent if c.place.buffer.scope is not ir.Scope.FRAGMENT else None
        if (held := operands_of(c.place)) is not None:
            held.touch(strand, c.place, Use.WRITE, words(c) * WORD_BYTES, by_product=True)
        accumulates = not uniform(strand, [clear])[0]
        is_plain = accumulates and taint is None and not sources and total.dtype == dtype.numpy
        old = c.read(None)[0].reshape(total.shape).copy() if jitter and accumulates else np.float64(0)
        if is_plain and (view := c.clean_view()) is not None:
            view += total
        else:
            finish(strand, c, accumulator, accumulates, total, taint, sources)
        if jitter:
            c.write(None, jitter.product(c.read(None)[0].reshape(total.shape), left[0], right[0], old), None)

    def gemm(strand: Strand) -> None:
        products, group = Products.of(strand.block), strand.group
        a, b, c = (region(strand) for region in regions)
        if stmt.wait:
            products.wait(group, 0)
        agent = issuer(strand) if issuer else strand.group_agent() if stmt.wait else products.queue(group).agent
        blocks = blocks_of(strand)
        right = joined([_matrix(b.in_block(each), agent, stmt.transpose_b) for each in blocks], 1)
        if stmt.paired and not issuer:
            right = _Halves.of(strand.block).whole(right)
        for block in blocks:
            left, own = _matrix(a.in_block(block), agent, stmt.transpose_a), right
            if scalings:
                left = scalings[0](strand, block, agent, left)
                own = transposed(scalings[1](strand, block, agent, transposed(right)))
            accumulate(strand, c.in_block(block), agent, left, own)
        if not stmt.wait and not issuer:
            for operand in (a, b, c):
                if operands_of(operand.place) is not None:
                    products.hold(strand, group, operand.place, words(operand), accumulates=operand is c)
            products.commit(group)

    return gemm


@compiles(ir.WaitGemm)
def _wait_gemm(builder: Builder, stmt: ir.WaitGemm) -> None:
    builder.gather_group()
    builder.emit(lambda strand: Products.of(strand.block).wait(strand.bits, stmt.pending))
