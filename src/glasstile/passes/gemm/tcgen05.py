"""Products as `tcgen05.mma`: the allocation of tensor memory, the moves to and from it, the commits and their waits.

The threads meet at a barrier before each product, which the first of them then issues and commits. Commits arrive on a
ring of mbarriers in turn, so "wait until one product is in flight" is a wait on the last but one of those.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from glasstile import ir
from glasstile.analysis.barrier_ids import BarrierIds
from glasstile.analysis.groups import Group, Place, rewrite_kernel
from glasstile.analysis.products import COMMITS_BYTES, MOST_COMMITS, is_in_tensor_memory
from glasstile.arith import Facts
from glasstile.diagnostics import CompileError, Location
from glasstile.isa.chips import WARPGROUP, Chip
from glasstile.isa.nvidia import tcgen05
from glasstile.isa.nvidia.sync import MbarrierWait
from glasstile.passes.gemm.operands import Operand
from glasstile.passes.gemm.plan import Tiling
from glasstile.passes.gemm.registers import Held, loop, words_of
from glasstile.passes.gemm.tcgen05_choice import columns_for, operand_words
from glasstile.passes.gemm.tcgen05_residency import Residency
from glasstile.passes.gemm.warpgroup import descriptor

_MOST_MOVED_REGISTERS = 64  # by one instruction
_STEP_COLUMNS = 8  # of an A in tensor memory, for one instruction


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
    """Return each fragment's place, and the columns to allocate."""
    homes: dict[ir.Buffer, _Home] = {}
    for gemm in products:
        homes[gemm.c.buffer] = _Home(gemm.plan.tiling, gemm.plan.tiling.share[1], 2)
        if gemm.a.buffer.scope is ir.Scope.FRAGMENT:
            homes[gemm.a.buffer] = _Home(gemm.plan.tiling, operand_words(gemm), 1)
    used = 0
    for fragment, home in homes.items():
        homes[fragment] = home._replace(first=used)
        used += columns_for(home.tiling, home.row_words)
    if used > tcgen05.COLUMNS:
        message = f"the products need {used} columns of tensor memory, and there are {tcgen05.COLUMNS}"
        fix = 'use smaller tiles, or pass_configs={"gt.tcgen05": False}'
        raise CompileError("tensor_memory", message, *dict.fromkeys(each.loc for each in products), fix=fix)
    return homes, max(1 << (used - 1).bit_length(), tcgen05.LEAST_COLUMNS)


def _runs(count: int, most: int) -> Iterator[tuple[int, int]]:
    """Cut `range(count)` into powers of two, as starts and lengths."""
    start = 0
    while start < count:
        length = min(1 << (count - start).bit_length() - 1, most)
        yield start, length
        start += length


class _Emitter:
    def __init__(self, kernel: ir.Kernel, registers: Held, chip: Chip) -> None:
        products = [each for each in ir.walk(kernel.body) if is_in_tensor_memory(each)]
        self.homes, self.columns = _homes(products)
        self.group: Group = products[0].plan.tiling.group
        self.registers, self.ids, self.chip, self.loc = registers, BarrierIds(kernel, chip), chip, products[0].loc
        assert kernel.shared_bytes is not None
        offset = kernel.shared_bytes - COMMITS_BYTES  # which `plan_shared` has left free
        done = ir.Buffer("products_done", ir.UINT64, (MOST_COMMITS,), ir.Scope.SHARED, loc=self.loc)
        self.done = replace(done, arrivals=(1,) * MOST_COMMITS, offset_bytes=offset)
        self.allocation = ir.Buffer(
            "tensor_memory_address",
            ir.INT32,
            (1,),
            ir.Scope.SHARED,
            offset_bytes=offset + done.size_bytes,
            loc=self.loc,
        )
        self.base = ir.Var("tensor_memory", ir.INT32)
        self.commits = ir.Buffer("commits", ir.INT32, (), ir.Scope.LOCAL, loc=self.loc)  # modulo two turns of the ring

    def _barrier(self, reason: str, loc: Location) -> ir.Body:
        return self.ids.barrier(self.group, reason, loc, loc)

    def _by_first_warp(self, *calls: tuple[ir.Instruction, tuple[ir.Expr, ...]]) -> ir.Stmt:
        body = tuple(ir.Call(*each, loc=self.loc) for each in calls)
        return ir.If(self.chip.warp_size > ir.THREAD, body, loc=self.loc)

    def start(self) -> ir.Body:
        allocate = tcgen05.Allocate(), (ir.Address(self.allocation, (ir.ZERO,)), ir.Const(self.columns))
        return (
            ir.Store(self.commits, (), ir.ZERO, loc=self.loc),
            self._by_first_warp(allocate, (tcgen05.RelinquishPermit(), ()), (tcgen05.FenceBeforeSync(), ())),
            *self._barrier("tensor memory is allocated", self.loc),
            ir.Let(self.base, ir.Load(self.allocation, (ir.ZERO,)), loc=self.loc),
        )

    def finish(self) -> ir.Body:
        free = tcgen05.Deallocate(), (self.base, ir.Const(self.columns))
        return *self._barrier("tensor memory is freed", self.loc), self._by_first_warp(
            (tcgen05.FenceAfterSync(), ()), free
        )

    def _moves(
        self, fragment: ir.Buffer, kind: type[tcgen05.Move]
    ) -> Iterator[tuple[ir.Instruction, ir.Expr, ir.Registers]]:
        """Each moves 16 lanes, which are two of a thread's rows."""
        home, slots = self.homes[fragment], self.registers[fragment]
        atom, words = home.tiling.atom, home.words
        held, constraint = (slots, "f") if words == 2 else (words_of(slots), "r")
        halves, pitch = atom.c.layout.slot_shape[0] // 2, home.row_words // 4
        own_half = ir.THREAD // WARPGROUP % (atom.threads // WARPGROUP)
        lane = ir.THREAD // self.chip.warp_size % 4 * tcgen05.WARP_LANES + own_half * tcgen05.MOVED_LANES
        for pair in range(home.tiling.repeats[0] * halves):
            row, half = divmod(pair, halves)
            lanes = (lane + half * tcgen05.MOVED_LANES) * (1 << tcgen05.LANE_SHIFT)
            corner = self.base + lanes + home.column(ir.THREAD // atom.threads, row)
            for start, repeats in _runs(pitch // words, _MOST_MOVED_REGISTERS // (2 * words)):
                offsets = [
                    (2 * pair + lower) * pitch + (start + repeat) * words + word
                    for repeat in range(repeats)
                    for lower in range(2)
                    for word in range(words)
                ]
                yield kind(words, repeats, constraint), corner + 4 * words * start, ir.Registers(held, 0, offsets)

    @staticmethod
    def _fenced(calls: list[ir.Call], loc: Location) -> ir.Body:
        fenced = ir.Call(tcgen05.FenceAfterSync()), *calls, ir.Call(tcgen05.FenceBeforeSync())
        return tuple(replace(each, loc=loc) for each in fenced)

    def load(self, fragments: list[ir.Buffer], loc: Location) -> ir.Body:
        moves = (move for each in fragments for move in self._moves(each, tcgen05.Load))
        calls = [ir.Call(load, (address,), (held,)) for load, address, held in moves]
        return self._fenced(calls, loc) if calls else ()

    def store(self, fragments: list[ir.Buffer], loc: Location) -> ir.Body:
        moves = (move for each in fragments for move in self._moves(each, tcgen05.Store))
        calls = [ir.Call(store, (address, held)) for store, address, held in moves]
        return self._fenced([*calls, ir.Call(tcgen05.WaitForStores())], loc) if calls else ()

    def issue(self, gemm: ir.Gemm, facts: Facts) -> ir.Body:
        tiling: Tiling = gemm.plan.tiling
        (m, n, k), (down, across), (a, b), loc = tiling.atom.mnk, tiling.grid, Operand.both(gemm), gemm.loc
        steps, sums, held = gemm.mnk[2] // k, self.homes[gemm.c.buffer], self.homes.get(a.buffer)
        instruction = tcgen05.Mma(tcgen05.FORMATS[a.dtype][0], held is not None)
        shape = ir.Const(tcgen05.Product(m, n, a.dtype, b.dtype, not a.k_major, not b.k_major).bits, ir.UINT32)

        def products(step: ir.Expr) -> ir.Body:
            known = facts.ranging((step, steps)) if isinstance(step, ir.Var) else facts
            keep = ir.select(ir.eq(step, 0), ir.cast(~gemm.clear, ir.INT32), 1)
            calls = []
            for unit in range(down * across):
                for row in range(tiling.repeats[0]):
                    if held is not None:
                        left = self.base + held.column(unit, row) + step * _STEP_COLUMNS
                    else:
                        left = descriptor(
                            a, (row * down + unit % down) * m, step * k, known, tcgen05.DESCRIPTOR_VERSION
                        )
                    for column in range(tiling.repeats[1]):
                        first = (unit // down * tiling.repeats[1] + column) * n
                        right = descriptor(b, first, step * k, known, tcgen05.DESCRIPTOR_VERSION)
                        result = self.base + sums.column(unit, row) + column * n
                        calls.append(ir.Call(instruction, (result, left, right, shape, keep)))
            return tuple(calls)

        count = ir.Load(self.commits)
        issued = (
            ir.Call(tcgen05.FenceAfterSync()),
            *loop("k", steps, products, ir.LoopKind.UNROLLED),
            ir.Call(tcgen05.Commit(), (ir.Address(self.done, (count & MOST_COMMITS - 1,)),)),
        )
        return (
            *self._barrier("one thread issues the product for all", loc),
            ir.If(ir.eq(ir.THREAD, 0), ir.rewrite(issued, lambda stmt: replace(stmt, loc=loc)), loc=loc),
            ir.Store(self.commits, (), count + 1 & 2 * MOST_COMMITS - 1, loc=loc),
        )

    def retire(self, age: int, loc: Location) -> ir.Body:
        """A product from before the first counts as in the ring's second turn, and a new barrier's parity 1 is over."""
        number = ir.Load(self.commits) + (2 * MOST_COMMITS - 1 - age)
        barrier, parity = (
            ir.Address(self.done, (number & MOST_COMMITS - 1,)),
            number >> MOST_COMMITS.bit_length() - 1 & 1,
        )
        return (ir.Call(MbarrierWait(), (barrier, parity), loc=loc),)


def _has_product(stmt: ir.Stmt) -> bool:
    return any(map(is_in_tensor_memory, ir.walk((stmt,))))


def with_tensor_memory(kernel: ir.Kernel, registers: Held, chip: Chip) -> ir.Kernel:
    """Replace the `tcgen05` products and their waits by each thread's code. `registers` has the fragments' slots."""
    if not any(map(_has_product, kernel.body)):
        return kernel
    emitter = _Emitter(kernel, registers, chip)
    residency = Residency(emitter.homes, emitter)

    def lowered(body: ir.Body, place: Place) -> ir.Body:
        return *emitter.start(), *residency.body(body, residency.start, frozenset(), place)[0], *emitter.finish()

    def in_consumers(stmt: ir.Stmt, place: Place) -> ir.Stmt:
        is_theirs = isinstance(stmt, ir.Role) and _has_product(stmt)
        return ir.with_bodies(stmt, [lowered(ir.bodies(stmt)[0], place.inside(stmt))]) if is_theirs else stmt

    if kernel.threads == emitter.group.count:
        return replace(kernel, body=lowered(kernel.body, Place.of(kernel)))
    return rewrite_kernel(kernel, in_consumers)  # there is a producer warp
