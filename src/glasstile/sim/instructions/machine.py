"""Instructions that complete at once, through their own `execute`.

An instruction does not say which inputs reach which results. So where one is tainted, it runs a second time with those
bits flipped, and whatever comes out differently is tainted too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from glasstile import ir
from glasstile.diagnostics import Error, KernelFault
from glasstile.isa.machine import Array, Immediate
from glasstile.isa.warp import SyncWarp
from glasstile.sim.engine import memory, watch
from glasstile.sim.engine.code import Builder, compiles
from glasstile.sim.engine.expressions import USED_AS_ADDRESS
from glasstile.sim.engine.strand import Strand
from glasstile.sim.engine.taints import Undefined, uninitialized
from glasstile.sim.state import threadsets
from glasstile.sim.state.arrays import either, spread
from glasstile.sim.state.events import Agent
from glasstile.sim.state.storage import bytes_of, raw

Tainted = tuple[Any, Any]  # values, and their taint as `[..., byte]` or `[..., 1]`, or `None`


def _flipped(values: Any, taint: Array | None) -> Any:
    if taint is None:
        return values
    ones = np.uint8(1 if values.dtype == np.bool_ else 0xFF)
    return np.ascontiguousarray(bytes_of(values) ^ (taint != 0) * ones).view(values.dtype)[..., 0]


class Lanes:
    """The `isa.machine.Machine` of one execution. It keeps a `trace` of what it was asked."""

    def __init__(self, strand: Strand, root: ir.Buffer | None, as_warp: bool = False) -> None:
        self._strand, self._root, self._as_warp = strand, root, as_warp
        self.warp_size, self.threads, self.active = strand.block.info.chip.warp_size, strand.threads, strand.active
        self.trace: list[tuple[Any, ...]] = []
        self.taint: Any = None  # of all that it has loaded, as one number

    def _lanes(self, mask: Array) -> Any:
        mask = self._strand.narrowed(np.asarray(mask))
        return None if mask.all() else mask

    def _by(self) -> tuple[Agent, Any]:
        agent, numbers = self._strand.agent()
        return agent._replace(team=self.warp_size) if self._as_warp else agent, numbers

    def _resolve(self, space: str, address: Array, width: int, mask: Array) -> list[tuple[Any, Any, Any]]:
        return memory.resolve(self._strand, ir.Scope(space), np.asarray(address), width, self._lanes(mask), self._root)

    def load(self, space: str, address: Array, size_bytes: int, mask: Array) -> Array:
        data, taints = np.zeros((*self._strand.shape, size_bytes), np.uint8), None
        for place, index, lanes in self._resolve(space, address, size_bytes, mask):
            values, taint = memory.load(self._strand, place, index, raw(size_bytes), lanes, self._by())
            np.copyto(data, bytes_of(values), where=True if lanes is None else lanes[..., None])
            taints = either(taints, taint)
        self.taint = either(self.taint, None if taints is None else taints.max())
        self.trace.append((address, mask, data if taints is None else data ^ (taints != 0) * np.uint8(0xFF)))
        return data

    def store(self, space: str, address: Array, data: Array, mask: Array, taint: Array | None = None) -> None:
        values = np.ascontiguousarray(data).view(raw(data.shape[-1]))[..., 0]
        for place, index, lanes in self._resolve(space, address, data.shape[-1], mask):
            memory.store(self._strand, place, index, values, taint, lanes, self._by())
        self.trace.append((address, mask, data))

    def atomic(
        self,
        space: str,
        address: Array,
        dtype: np.dtype[Any],
        update: Callable[..., Array] | None,
        *operands: Array,
        mask: Array,
        order: str = "relaxed",
    ) -> Array:
        result, dtype, taints = np.zeros(self._strand.shape, dtype), np.dtype(dtype), None
        for place, index, lanes in self._resolve(space, address, dtype.itemsize, mask):
            old, taint = memory.atomic(
                self._strand, place, index, dtype, update, list(map(np.asarray, operands)), lanes, order
            )
            result = old if lanes is None else np.where(lanes, old, result)
            taints = either(taints, taint)
        self.taint = either(self.taint, None if taints is None else taints.max())
        self.trace.append((address, mask, _flipped(result, taints), operands))
        return result

    def converge(self, members: Array, mask: Array, orders_memory: bool = False) -> None:
        strand, size, lanes = self._strand, self.warp_size, self._lanes(mask)
        block, members = strand.block, np.asarray(members)
        members = members.view(raw(members.itemsize)).astype(np.uint64) & np.uint64((1 << size) - 1)
        present = np.broadcast_to(True if lanes is None else lanes, strand.shape)
        if lanes is not None:
            gone = threadsets.to_mask(block.returned >> block.first_thread + strand.first, len(self.threads))
            by_warp = np.packbits((present | gone).reshape(*strand.shape[:-1], -1, size), axis=-1, bitorder="little")
            absent = members & ~by_warp.view(raw(size // 8)).astype(np.uint64)[..., 0].repeat(size, -1)
            if (waiting := present & (absent != 0)).any():
                at = int(waiting.argmax())
                first = int(self.threads[at % len(self.threads)]) // size * size
                who = threadsets.describe(int(absent.flat[at]) << first)
                fix = "move it out of the branch, or give it a mask of just the lanes that get here"
                raise strand.fault(
                    "divergent_barrier", f"a warp operation waits for {who}, which never reach it", waiting, fix
                )
        if orders_memory and block.settings.check:
            firsts = block.first_thread + self.threads // size * size
            teams = zip(
                spread(members, strand.shape, lanes).tolist(),
                spread(firsts, strand.shape, lanes).tolist(),
            )
            for bits, first in set(teams):
                block.clocks.meet(bits << first, within_warp=True)

    def undefined(self, stand_in: Array, what: str) -> Array:
        self.taint = either(self.taint, self._strand.block.launch.origin(Undefined(self._strand.site.loc, what)))
        return stand_in

    def fault(self, kind: str, message: str, fix: str = "") -> NoReturn:
        raise self._strand.fault(kind, message, fix=fix)


class _Replay(Lanes):
    """The second run. It sees the same memory but for flipped bits, and changes only marks."""

    def __init__(self, first: Lanes, taint: Any) -> None:
        super().__init__(first._strand, first._root)
        self._recorded, self.taint = iter(first.trace), taint

    def _refuse(self, use: str) -> NoReturn:
        raise uninitialized(self._strand, self.taint, use, per_lane=False)

    def _next(self, address: Array, mask: Array) -> tuple[Any, ...]:
        old_address, old_mask, *rest = next(self._recorded, (address, ~mask))
        if not rest or ((old_mask != mask) & self.active).any():
            self._refuse("decides a branch")
        if ((old_address != address) & mask & self.active).any():
            self._refuse(USED_AS_ADDRESS)
        return tuple(rest)

    def load(self, space: str, address: Array, size_bytes: int, mask: Array) -> Array:
        return self._next(address, mask)[0]

    def store(self, space: str, address: Array, data: Array, mask: Array, taint: Array | None = None) -> None:
        differs = self._next(address, mask)[0] != data
        for place, index, lanes in self._resolve(space, address, data.shape[-1], mask):
            memory.mark(self._strand, place, index, differs * self.taint, data.shape[-1], lanes)

    def atomic(
        self,
        space: str,
        address: Array,
        dtype: np.dtype[Any],
        update: Callable[..., Array] | None,
        *operands: Array,
        mask: Array,
        order: str = "relaxed",
    ) -> Array:
        result, old_operands = self._next(address, mask)
        if any(
            ((bytes_of(old) != bytes_of(new)).any(-1) & mask & self.active).any()
            for old, new in zip(old_operands, operands)
        ):
            self._refuse("is the operand of an atomic")
        return result

    def converge(self, members: Array, mask: Array, orders_memory: bool = False) -> None:
        """Do nothing: the first run has already waited for the lanes."""

    def undefined(self, stand_in: Array, what: str) -> Array:
        return ~stand_in


@contextmanager
def _by_register(strand: Strand, count: int) -> Iterator[None]:
    shape, strand.shape = strand.shape, (count, *strand.shape)
    yield
    strand.shape = shape


def _reader(builder: Builder, operand: ir.Expr) -> Callable[[Strand], list[Tainted]]:
    if not isinstance(operand, ir.Registers):
        value = builder.expressions.bytewise(operand)
        return lambda strand: [value(strand)]
    locate, buffer, count = builder.expressions.registers(operand), operand.buffer, len(operand.offsets)

    def read_registers(strand: Strand) -> list[Tainted]:
        place = strand.block.place(buffer)
        index = locate(strand, place)
        with _by_register(strand, count):
            values, taint = memory.load(strand, place, index, buffer.dtype.numpy, strand.mask)
        return list(zip(values, [None] * count if taint is None else taint))

    return read_registers


def _writer(builder: Builder, output: ir.Var | ir.Registers) -> Callable[[Strand, Iterator[Tainted]], None]:
    if isinstance(output, ir.Var):

        def bind(strand: Strand, results: Iterator[Tainted]) -> None:
            value, taint = next(results)
            value = value[()] if output.dtype.is_float or taint is not None else strand.unified(value[()])
            strand.bind(output, value, None if taint is None else taint.max(-1), taint)

        return bind
    locate, buffer, count = builder.expressions.registers(output), output.buffer, len(output.offsets)

    def write(strand: Strand, results: Iterator[Tainted]) -> None:
        place, values, taints = strand.block.place(buffer), np.empty((count, *strand.shape), buffer.dtype.numpy), None
        for register in range(count):
            values[register], taint = next(results)
            if taint is not None:
                taints = np.zeros((*values.shape, values.itemsize), np.uint8) if taints is None else taints
                taints[register] = taint
        index = locate(strand, place)
        with _by_register(strand, count):
            memory.store(strand, place, index, values, taints, strand.mask)

    return write


def _worst(operands: Sequence[Tainted]) -> Any:
    return max((taint.max() for _, taint in operands if taint is not None), default=None) or None


@compiles(Immediate)
def _immediate(builder: Builder, stmt: ir.Call) -> None:
    instruction, loc, root = stmt.instruction, builder.loc, builder.info.shared_root(*stmt.inputs)
    assert isinstance(instruction, Immediate)
    try:
        instruction.check_executable()
    except Error as error:
        raise error.at(loc) from None
    readers = [_reader(builder, each) for each in stmt.inputs]
    old_readers = [
        _reader(builder, each if isinstance(each, ir.Registers) else ir.Const(0, each.dtype)) for each in stmt.outputs
    ]
    writers = [_writer(builder, each) for each in stmt.outputs]

    def execute(lanes: Lanes, inputs: Sequence[Any], old: Sequence[Any]) -> list[Array]:
        try:
            return [np.asarray(each) for each in instruction.execute(lanes, inputs, old)]
        except Error as error:
            raise error.at(loc) from None

    def call(strand: Strand) -> None:
        inputs, old = ([each for read in side for each in read(strand)] for side in (readers, old_readers))
        lanes = Lanes(strand, root, instruction.warp_access)
        if instruction.memory_fence:  # at both ends, since the text may have accesses on either side of it
            memory.fence(strand)
        results = execute(lanes, [value for value, _ in inputs], [value for value, _ in old])
        if instruction.memory_fence and lanes.trace:
            memory.fence(strand)
        taints: list[Any] = [None] * len(results)
        taint = _worst(inputs) or lanes.taint or _worst(old)
        if taint and strand.block.settings.check:
            try:
                again = execute(_Replay(lanes, taint), *([_flipped(*each) for each in side] for side in (inputs, old)))
            except KernelFault as fault:
                if fault.kind == "uninitialized":
                    raise
                raise uninitialized(strand, taint, f"decides what `{instruction}` does", per_lane=False) from None
            differences = ((bytes_of(a) != bytes_of(b)) & strand.active[..., None] for a, b in zip(results, again))
            taints = [each * taint if each.any() else None for each in differences]
        elif strand.block.settings.find_nan:
            watch.check_instruction(strand, str(instruction), results, [value for value, _ in (*inputs, *old)])
        if jitter := strand.block.info.jitter:
            results = jitter.instruction(instruction, results)
        pairs = zip(results, taints)
        for write in writers:
            write(strand, pairs)

    if instruction.warp_wide:
        builder.gather_teams(builder.info.chip.warp_size)
    builder.emit(call)
    for var in stmt.defines():
        builder.bind(var, varying=True)


@compiles(SyncWarp)
def _sync_warp(builder: Builder, stmt: ir.Call) -> None:
    members = builder.clean(stmt.inputs[0] if stmt.inputs else ir.Const(-1, ir.UINT64), "is a warp's mask")
    builder.gather_teams(builder.info.chip.warp_size)
    builder.emit(lambda strand: Lanes(strand, None).converge(members(strand), strand.active, orders_memory=True))
