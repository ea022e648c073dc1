"""Products as `tcgen05.mma`: the allocation of tensor memory, the moves to and from it, the commits and their waits.

The threads meet at a barrier before each product, which the first of them then issues and commits. Commits arrive on a
ring of mbarriers in turn, so "wait until one product is in flight" is a wait on the last but one of those.

In a pair of blocks the first issues each product for both, and its commit arrives in both. So the first alone waits for
the operands, whose loads all complete on its barriers. The second must only tell it when its threads have used tensor
memory since the last product.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from glasstile import ir
from glasstile.analysis.barrier_ids import BarrierIds
from glasstile.analysis.groups import Group, Place, rewrite_kernel
from glasstile.analysis.products import (
    MOST_COMMITS,
    columns_for,
    columns_for_scales,
    commit_barriers,
    commits_offset_bytes,
    is_in_tensor_memory,
    operand_roots,
    operand_words,
    scale_columns,
)
from glasstile.arith import Facts
from glasstile.diagnostics import CompileError, Location
from glasstile.isa.chips import WARPGROUP, Chip
from glasstile.isa.nvidia import tcgen05
from glasstile.isa.nvidia.sync import ClusterBarrier, MbarrierArrive, MbarrierArriveRemote, MbarrierWait
from glasstile.passes.gemm.operands import Operand
from glasstile.passes.gemm.plan import Tiling
from glasstile.passes.gemm.registers import Held, loop, words_of
from glasstile.passes.gemm.scales import chunk_copies, scaled_call
from glasstile.passes.gemm.tcgen05_residency import Residency
from glasstile.passes.gemm.warpgroup import descriptor
from glasstile.passes.normalize.target import split_promises

_MOST_MOVED_REGISTERS = 64  # by one instruction
_IS_FIRST = ir.eq(ir.BLOCK[0] % tcgen05.PAIR, 0)  # of its pair


class _Home(NamedTuple):
    """A fragment's columns. Each unit has `row_words` of them for each of its instructions down the result.

    A thread holds `words` neighbours in a row: two of a sum, or one of an operand.
    """

    tiling: Tiling
    row_words: int
    words: int
    first: int = 0

    def column(self, unit: ir.Expr | int, row: int) -> ir.Expr:
        return ir.as_expr(self.first + (unit * self.tiling.repeats[0] + row) * self.row_words)


def _homes(products: list[ir.Gemm]) -> tuple[dict[ir.Buffer, _Home], int]:
    """Return each fragment's place, and the columns of them all. Each product's scales in turn take the first."""
    homes: dict[ir.Buffer, _Home] = {}
    for gemm in products:
        homes[gemm.c.buffer] = _Home(gemm.plan.tiling, gemm.plan.tiling.share[1], 2)
        if gemm.a.buffer.scope is ir.Scope.FRAGMENT:
            homes[gemm.a.buffer] = _Home(gemm.plan.tiling, operand_words(gemm), 1)
    used = columns_for_scales(products)
    for fragment, home in homes.items():
        homes[fragment] = home._replace(first=used)
        used += columns_for(home.tiling, home.row_words)
    if used > tcgen05.COLUMNS:
        message = f"the products need {used} columns of tensor memory, and there are {tcgen05.COLUMNS}"
        fix = 'use smaller tiles, or pass_configs={"gt.tcgen05": False}'
        raise CompileError("tensor_memory", message, *dict.fromkeys(each.loc for each in products), fix=fix)
    return homes, used


def _runs(count: int, most: int) -> Iterator[tuple[int, int]]:
    """Cut `range(count)` into powers of two, as starts and lengths."""
    start = 0
    while start < count:
        length = min(1 << (count - start).bit_length() - 1, most)
        yield start, length
        start += length


def _move(kind: type[tcgen05.Move], words: int, repeats: int, address: ir.Expr, registers: ir.Registers) -> ir.Call:
    """`address` lacks the warp's quarter of the lanes."""
    move = kind(words, repeats, "f" if registers.dtype == ir.FLOAT32 else "r")
    address += ir.THREAD // tcgen05.WARP_LANES % 4 * (tcgen05.WARP_LANES << tcgen05.LANE_SHIFT)
    return ir.Call(move, (address,), (registers,)) if kind is tcgen05.Load else ir.Call(move, (address, registers))


def _as_words(slots: ir.Buffer) -> ir.Buffer:
    return slots if slots.dtype in (ir.FLOAT32, ir.INT32) else words_of(slots)


def moves(
    kind: type[tcgen05.Move], slots: ir.Buffer, words: int, corners: Sequence[ir.Expr], m: int, warpgroups: int
) -> list[ir.Call]:
    """Return the loads or stores of a thread's `slots`, which hold its share of a matrix of `m` rows at each corner.

    The rows are laid out as `row_digits` says. Each instruction moves 16 lanes, which are two rows of each thread.
    """
    held, halves, calls = _as_words(slots), m // 4 // tcgen05.HALF_LANES // warpgroups, []
    pitch, own_half = held.dims[0] // (2 * halves * len(corners)), ir.THREAD // WARPGROUP % warpgroups
    for pair, (corner, half) in enumerate(itertools.product(corners, range(halves))):
        for start, repeats in _runs(pitch // words, _MOST_MOVED_REGISTERS // (2 * words)):
            cells = itertools.product(range(start, start + repeats), range(2), range(words))
            offsets = [(2 * pair + lower) * pitch + repeat * words + word for repeat, lower, word in cells]
            address = corner + (own_half + half) * (tcgen05.HALF_LANES << tcgen05.LANE_SHIFT) + 4 * words * start
            calls.append(_move(kind, words, repeats, address, ir.Registers(held, 0, offsets)))
    return calls


def row_moves(kind: type[tcgen05.Move], slots: ir.Buffer, corners: Sequence[ir.Expr]) -> list[ir.Call]:
    """As `moves`, where each thread holds a run of its own lane at each corner."""
    held, calls = _as_words(slots), []
    pitch = held.dims[0] // len(corners)
    for band, corner in enumerate(corners):
        for start, count in _runs(pitch, _MOST_MOVED_REGISTERS):
            registers = ir.Registers(held, 0, range(band * pitch + start, band * pitch + start + count))
            calls.append(_move(kind, tcgen05.WHOLE_ROWS, count, corner + start, registers))
    return calls


def fenced(calls: list[ir.Call], loc: Location) -> ir.Body:
    """Return moves that follow what the threads have waited for, and are complete at their next barrier or arrival."""
    wait = [ir.Call(tcgen05.WaitForStores())] * any(ir.is_call(each, tcgen05.Store) for each in calls)
    body = ir.Call(tcgen05.FenceAfterSync()), *calls, *wait, ir.Call(tcgen05.FenceBeforeSync())
    return tuple(replace(each, loc=loc) for each in body) if calls else ()


class Allocation:
    """All of a block's tensor memory, which its first warp allocates and frees. `base` is the address.

    `paired` blocks use each other's, so there all threads of both meet after the allocation and before the end.
    """

    def __init__(self, used_columns: int, paired: bool, loc: Location, offset_bytes: int | None = None) -> None:
        self.columns, self.paired, self.loc = ir.Const(tcgen05.allocated_columns(used_columns)), paired, loc
        self.cell = ir.Buffer("tensor_memory_at", ir.INT32, (1,), ir.Scope.SHARED, offset_bytes=offset_bytes, loc=loc)
        self.base = ir.Var("tensor_memory", ir.INT32)

    def _by_first_warp(self, *calls: ir.Call) -> ir.Stmt:
        body = tuple(replace(each, loc=self.loc) for each in calls)
        return ir.If(ir.THREAD < tcgen05.WARP_LANES, body, loc=self.loc)

    def _barrier(self, ids: BarrierIds, group: Group, reason: str) -> ir.Body:
        if self.paired:
            return (ir.Call(ClusterBarrier(), loc=self.loc),)
        return ids.barrier(group, reason, self.loc, self.loc)

    def start(self, ids: BarrierIds, group: Group) -> ir.Body:
        allocate = ir.Call(tcgen05.Allocate(self.paired), (ir.Address(self.cell, (ir.ZERO,)), self.columns))
        relinquish = ir.Call(tcgen05.RelinquishPermit(self.paired))
        return (
            self._by_first_warp(allocate, relinquish, ir.Call(tcgen05.FenceBeforeSync())),
            *self._barrier(ids, group, "tensor memory is allocated"),
            ir.Let(self.base, ir.Load(self.cell, (ir.ZERO,)), loc=self.loc),
        )

    def finish(self, ids: BarrierIds, group: Group) -> ir.Body:
        free = ir.Call(tcgen05.FenceAfterSync()), ir.Call(tcgen05.Deallocate(self.paired), (self.base, self.columns))
        return *self._barrier(ids, group, "tensor memory is freed"), self._by_first_warp(*free)


class _Ring:
    """Mbarriers that are used in turn. Each thread counts the uses, modulo two turns of the ring."""

    def __init__(self, name: str, length: int, arrivals: int, offset_bytes: int, loc: Location) -> None:
        barriers = ir.Buffer(name, ir.UINT64, (length,), ir.Scope.SHARED, loc=loc)
        self.barriers = replace(barriers, arrivals=(arrivals,) * length, offset_bytes=offset_bytes)
        self.length, self.end_bytes = length, offset_bytes + barriers.size_bytes
        self.uses = ir.Buffer(f"{name}_uses", ir.INT32, (), ir.Scope.LOCAL, loc=loc)

    @property
    def next(self) -> ir.Address:
        return ir.Address(self.barriers, (ir.Load(self.uses) & self.length - 1,))

    def advance(self, loc: Location) -> ir.Stmt:
        return ir.Store(self.uses, (), ir.Load(self.uses) + 1 & 2 * self.length - 1, loc=loc)

    def wait(self, age: int, loc: Location) -> ir.Stmt:
        """Wait for the use that lies `age` before the latest one.

        If there have not been that many, the wait is for parity 1 of a new barrier, and returns at once.
        """
        number = ir.Load(self.uses) + (2 * self.length - 1 - age)
        barrier, parity = ir.Address(self.barriers, (number & self.length - 1,)), number >> self.length.bit_length() - 1
        return ir.Call(MbarrierWait(), (barrier, parity & 1), loc=loc)


class _Emitter:
    def __init__(self, kernel: ir.Kernel, registers: Held, chip: Chip) -> None:
        products = [each for each in ir.walk(kernel.body) if is_in_tensor_memory(each)]
        (self.homes, columns), loc = _homes(products), products[0].loc
        self.group: Group = products[0].plan.tiling.group
        self.registers, self.ids = registers, BarrierIds(kernel, chip)
        placed = {
            each: each.offset_bytes for each in kernel.buffers if each.base is None and each.offset_bytes is not None
        }
        self.paired = kernel.paired
        self.done = _Ring(
            "products_done", commit_barriers(self.paired), 1, commits_offset_bytes(placed, self.paired), loc
        )
        self.ready = _Ring("pair_ready", MOST_COMMITS, tcgen05.PAIR, self.done.end_bytes, loc)
        self.has_moved = ir.Buffer("has_moved", ir.INT32, (), ir.Scope.LOCAL, loc=loc)  # since the pair last met
        self.allocation = Allocation(columns, self.paired, loc, (self.ready if self.paired else self.done).end_bytes)
        self.base = self.allocation.base

    def counted(self, body: ir.Body) -> ir.Body:
        counts = self.done.uses, *(self.ready.uses, self.has_moved) * self.paired
        return *(ir.Store(each, (), ir.ZERO, loc=each.loc) for each in counts), *body

    def allocated(self, body: ir.Body) -> ir.Body:
        return *self.allocation.start(self.ids, self.group), *body, *self.allocation.finish(self.ids, self.group)

    def _moved(self, kind: type[tcgen05.Move], fragments: list[ir.Buffer], loc: Location) -> ir.Body:
        calls = []
        for fragment in fragments:
            home, atom = self.homes[fragment], self.homes[fragment].tiling.atom
            corners = [self.base + home.column(ir.THREAD // atom.threads, row) for row in range(home.tiling.repeats[0])]
            calls += moves(kind, self.registers[fragment], home.words, corners, atom.mnk[0], atom.threads // WARPGROUP)
        noted = (ir.Store(self.has_moved, (), ir.ONE, loc=loc),) if calls and self.paired else ()
        return *fenced(calls, loc), *noted

    def load(self, fragments: list[ir.Buffer], loc: Location) -> ir.Body:
        return self._moved(tcgen05.Load, fragments, loc)

    def store(self, fragments: list[ir.Buffer], loc: Location) -> ir.Body:
        return self._moved(tcgen05.Store, fragments, loc)

    def issue(self, gemm: ir.Gemm, facts: Facts) -> ir.Body:
        tiling: Tiling = gemm.plan.tiling
        (m, n, k), (down, across), (a, b), loc = tiling.atom.mnk, tiling.grid, Operand.both(gemm), gemm.loc
        steps, sums, held = gemm.mnk[2] // k, self.homes[gemm.c.buffer], self.homes.get(a.buffer)
        instruction = tcgen05.Mma(tcgen05.FORMATS[a.dtype][0], held is not None, gemm.paired)
        product = tcgen05.Product(m * gemm.blocks, n, a.dtype, b.dtype, not a.k_major, not b.k_major)
        shape, widths = ir.Const(product.bits, ir.UINT32), scale_columns(gemm)
        scales = [self.base + sum(widths[:at]) for at in range(len(widths))]
        parts = zip(gemm.operand_scales, scales, widths)
        copies = (chunk_copies(each.words, column, width, gemm.paired) for each, column, width in parts)

        def products(step: ir.Expr) -> ir.Body:
            known = facts.ranging((step, steps)) if isinstance(step, ir.Var) else facts
            keep = ir.select(ir.eq(step, 0), ir.cast(~gemm.clear, ir.INT32), 1)
            calls = []
            for unit in range(down * across):
                for row in range(tiling.repeats[0]):
                    if held is not None:
                        left = self.base + held.column(unit, row) + step * tcgen05.STEP_COLUMNS
                    else:
                        left = descriptor(
                            a, (row * down + unit % down) * m, step * k, known, tcgen05.DESCRIPTOR_VERSION
                        )
                    for column in range(tiling.repeats[1]):
                        first = (unit // down * tiling.repeats[1] + column) * n
                        right = descriptor(b, first, step * k, known, tcgen05.DESCRIPTOR_VERSION)
                        result = self.base + sums.column(unit, row) + column * n
                        call = ir.Call(instruction, (result, left, right, shape, keep))
                        calls.append(scaled_call(call, gemm, n, ((row * down + unit % down) * m, first), step, scales))
            return tuple(calls)

        issued: ir.Body = (
            ir.Call(tcgen05.FenceAfterSync()),
            *itertools.chain(*copies),
            *loop("k", steps, products, ir.LoopKind.UNROLLED),
            ir.Call(tcgen05.Commit(self.paired, self.paired), (self.done.next,)),
        )
        if self.paired:
            issued = self._meeting(loc), ir.If(_IS_FIRST, issued)
        return (
            *self.ids.barrier(self.group, "one thread issues the product for all", loc, loc),
            ir.If(ir.eq(ir.THREAD, 0), ir.rewrite(issued, lambda stmt: replace(stmt, loc=loc)), loc=loc),
            self.done.advance(loc),
        )

    def _meeting(self, loc: Location) -> ir.Stmt:
        """Let the first block of a pair wait until the threads of both have done with tensor memory."""
        arrive = ir.Call(MbarrierArriveRemote(), (self.ready.next, ir.ZERO))
        meet = arrive, self.ready.advance(loc), ir.If(_IS_FIRST, (self.ready.wait(0, loc),))
        return ir.If(ir.ne(ir.Load(self.has_moved), 0), (*meet, ir.Store(self.has_moved, (), ir.ZERO)))

    def retire(self, age: int, loc: Location) -> ir.Body:
        return (self.done.wait(age, loc),)


def _with_paired_loads(kernel: ir.Kernel) -> ir.Kernel:
    """Let the operands of both blocks complete on the first block's barriers, on which only that block waits."""
    operands = operand_roots(kernel)
    loads = {s: s.barrier for s in ir.walk(kernel.body) if isinstance(s, ir.Copy) and s.dst.buffer.root in operands}
    barriers = {each.buffer for each in loads.values() if each is not None}

    def rule(stmt: ir.Stmt) -> ir.Stmt:
        if isinstance(stmt, ir.Copy) and stmt in loads:
            return replace(stmt, paired=True)
        if not ir.is_call(stmt, MbarrierArrive, MbarrierWait) or barriers.isdisjoint(stmt.inputs[0].buffers):
            return stmt
        if isinstance(stmt.instruction, MbarrierWait):
            return ir.If(_IS_FIRST, (stmt,), loc=stmt.loc)
        return replace(stmt, instruction=MbarrierArriveRemote(), inputs=(*stmt.inputs, ir.ZERO))

    for_both = {each: replace(each, arrivals=(tcgen05.PAIR,) * each.dims[0]) for each in barriers}
    return replace(kernel, body=ir.replace_buffers(ir.rewrite(kernel.body, rule), for_both))


def _has_product(stmt: ir.Stmt) -> bool:
    return any(map(is_in_tensor_memory, ir.walk((stmt,))))


def with_tensor_memory(kernel: ir.Kernel, registers: Held, chip: Chip) -> ir.Kernel:
    """Replace the `tcgen05` products and their waits by each thread's code. `registers` has the fragments' slots."""
    if not any(map(_has_product, kernel.body)):
        return kernel
    kernel = _with_paired_loads(kernel) if kernel.paired else kernel
    emitter = _Emitter(kernel, registers, chip)
    residency = Residency(emitter.homes, emitter)

    def lowered(body: ir.Body, place: Place) -> ir.Body:
        body = emitter.counted(residency.body(body, residency.start, frozenset(), place)[0])
        return body if kernel.paired else emitter.allocated(body)

    def in_consumers(stmt: ir.Stmt, place: Place) -> ir.Stmt:
        is_theirs = isinstance(stmt, ir.Role) and _has_product(stmt)
        return ir.with_bodies(stmt, [lowered(ir.bodies(stmt)[0], place.inside(stmt))]) if is_theirs else stmt

    if kernel.threads == emitter.group.count:
        return replace(kernel, body=lowered(kernel.body, Place.of(kernel)))
    kernel = rewrite_kernel(kernel, in_consumers)  # there is a producer warp
    promises, roles = split_promises(kernel.body)
    return replace(kernel, body=(*promises, *emitter.allocated(roles))) if kernel.paired else kernel
