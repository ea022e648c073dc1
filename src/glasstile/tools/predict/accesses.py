"""What each access to global or shared memory costs, on average for one warp that makes it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from glasstile import ir
from glasstile.isa.chips import Chip
from glasstile.isa.machine import Array
from glasstile.isa.nvidia.copies import CpAsync, TmaLoad, TmaStore
from glasstile.isa.nvidia.ptx import Ptx
from glasstile.layout.memory import LINE_BYTES
from glasstile.tools.inspect import banks
from glasstile.tools.predict.values import Values

_MOST_REQUESTS = 128  # of one access, whose banks and sectors are counted
_TAGS_IN_A_PASS = 4  # the lines that L1 is taken to look up at once. Its banks are those of shared memory
_MEMORIES = (ir.Scope.GLOBAL, ir.Scope.SHARED)


@dataclass(eq=False)
class Access:
    """One place in the code. A copy by TMA has a `tensor_map`, and its `element` is the corner of its box.

    The costs are those of one request, and stay zero if no thread of the surveyed block makes it.

    passes        Cycles of the L1 and shared memory's data path, against `ideal_passes` without bank conflicts.
    sectors       Those that its lanes touch, against `ideal_sectors` if their bytes were adjacent.
    l2_bytes      What goes to or from L2. Loads share the sectors that L1 holds. The share `fresh` is new to the block.
    lanes         Those that are active; `distinct` is their share that has an address of its own, in a whole block.
    wave_share    The share of its requests, by the blocks of a wave, that has an address of its own.
    memory_share  The share of `l2_bytes` that goes on to the card's memory.
    contends      If it is atomic, it waits for the other updates of its word.
    """

    stmt: ir.Stmt
    element: ir.Element
    mode: ir.Mode
    width_bytes: int
    guards: tuple[ir.Expr, ...] = ()
    tensor_map: ir.TensorMap | None = None
    passes: float = 0
    ideal_passes: float = 0
    sectors: float = 0
    ideal_sectors: float = 0
    l2_bytes: float = 0
    fresh: float = 1
    lanes: float = 0
    distinct: float = 1
    wave_share: float = 1
    memory_share: float = 1
    contends: bool = True

    @property
    def root(self) -> ir.Buffer:
        return self.element.buffer.root

    @property
    def fanout(self) -> int:
        """The blocks that each of its bytes lands in."""
        instruction = self.stmt.instruction if isinstance(self.stmt, ir.Call) else None
        return max(instruction.multicast.bit_count(), 1) if isinstance(instruction, TmaLoad) else 1

    @property
    def is_global(self) -> bool:
        return self.root.scope is ir.Scope.GLOBAL


def _loads(expr: ir.Expr, guards: tuple[ir.Expr, ...], seen: set[ir.Expr]) -> Iterator[tuple[ir.Load, tuple]]:
    """Yield each load from memory, with the conditions of the choices that it is in."""
    if expr in seen or all(buffer.scope not in _MEMORIES for buffer in expr.buffers):
        return
    seen.add(expr)
    if isinstance(expr, ir.Load) and expr.buffer.scope in _MEMORIES:
        yield expr, guards
    conditions: list[tuple[ir.Expr, ...]] = [()] * len(expr.args)
    if isinstance(expr, ir.Op) and expr.name == "select":
        conditions[1:] = (expr.args[0],), (~expr.args[0],)
    for arg, condition in zip(expr.args, conditions):
        yield from _loads(arg, guards + condition, seen)


def _ptx_access(stmt: ir.Call, text: str, address: ir.Address) -> Access:
    """The opcode of inline PTX says how wide its access is."""
    mode = ir.Mode.ATOMIC if re.search(r"\b(atom|red)\.", text) else ir.Mode.READ if stmt.outputs else ir.Mode.WRITE
    if matrices := re.search(r"matrix\S*\.x(\d)", text):
        return Access(stmt, address, mode, 16, (ir.THREAD % 32 < 8 * int(matrices[1]),))
    form = re.search(r"\b(?:ld|st|atom|red)\.\S*?(?:\.v(\d))?\.(?:bf|[busf])(\d+)(x2)?\s", text)
    width_bytes = int(form[1] or 1) * int(form[2]) // 8 * (2 if form[3] else 1) if form else address.buffer.dtype.bytes
    return Access(stmt, address, mode, width_bytes)


def _addresses(*exprs: ir.Expr) -> list[ir.Address]:
    found = ir.subexpressions(*exprs, within=lambda expr: expr.buffers)
    return [each for each in found if isinstance(each, ir.Address) and each.buffer.scope in _MEMORIES]


def _new_pixels(box: ir.PixelBox) -> float:
    """The share of im2col's reads that no other tap of the window has made. Padding is taken to be even."""
    axes = zip(box.lower, box.upper, box.strides)
    return math.prod(stride / max(1 - lower - upper, stride) for lower, upper, stride in axes)


def _of_call(stmt: ir.Call, kernel: ir.Kernel) -> Iterator[Access]:
    instruction = stmt.instruction
    if isinstance(instruction, TmaLoad | TmaStore):
        mode = ir.Mode.READ if isinstance(instruction, TmaLoad) else ir.Mode.WRITE
        (tensor_map,) = (each for each in kernel.tensor_maps if each.var in stmt.inputs[mode is ir.Mode.READ].vars)
        corner = ir.Address(tensor_map.buffer, stmt.inputs[-instruction.rank :])
        size_bytes = math.prod(tensor_map.box) * tensor_map.buffer.dtype.bytes
        fresh = _new_pixels(tensor_map.pixels) if tensor_map.pixels else 1
        yield Access(stmt, corner, mode, size_bytes, tensor_map=tensor_map, l2_bytes=size_bytes, fresh=fresh)
    elif isinstance(instruction, CpAsync):
        for address in _addresses(stmt.inputs[0])[:1]:
            yield Access(stmt, address, ir.Mode.WRITE, instruction.size_bytes)
        for address in _addresses(stmt.inputs[1])[:1]:
            yield Access(stmt, address, ir.Mode.READ, instruction.size_bytes, (stmt.inputs[2] > 0,))
    elif isinstance(instruction, Ptx) and instruction.modes(0):
        yield from (_ptx_access(stmt, instruction.text, address) for address in _addresses(*stmt.inputs)[:1])


def accesses_of(stmt: ir.Stmt, kernel: ir.Kernel) -> list[Access]:
    """Return a statement's own accesses."""
    if isinstance(stmt, ir.Assume):
        return []
    seen: set[ir.Expr] = set()
    loads = (each for expr in ir.expressions(stmt) for each in _loads(expr, (), seen))
    found = [Access(stmt, load, ir.Mode.READ, load.dtype.bytes, guards) for load, guards in loads]
    match stmt:
        case ir.Store() | ir.Atomic():
            mode = ir.Mode.WRITE if isinstance(stmt, ir.Store) else ir.Mode.ATOMIC
            found.append(Access(stmt, ir.Address(stmt.buffer, stmt.indices), mode, stmt.buffer.dtype.bytes))
        case ir.Move():
            for address, mode in ((stmt.src, ir.Mode.READ), (stmt.dst, ir.Mode.WRITE)):
                found.append(Access(stmt, address, mode, stmt.count * address.buffer.dtype.bytes))
        case ir.Call():
            found += _of_call(stmt, kernel)
    return [each for each in found if each.root.scope in _MEMORIES]


def _byte_addresses(access: Access, values: Values) -> Array:
    offset, _ = values.offset(access.element)
    return np.abs(np.asarray(offset, np.int64)) * access.element.buffer.dtype.bytes + (access.root.offset_bytes or 0)


def _lines(addresses: Array, active: Array) -> Array:
    """Return the 128-byte lines that each request touches."""
    lines = np.sort(np.where(active, addresses // LINE_BYTES, -1), axis=-1)
    return (np.diff(lines, axis=-1, prepend=-1) > 0).sum(-1)


def _fetched_bytes(sectors: float, lines: float) -> float:
    """A lone sector of a line costs as much as two, in L2 and in memory."""
    return max(sectors, 2 * lines) * banks.SECTOR_BYTES


class Counter:
    """Sums the costs of accesses over a survey of one block's threads. `finish` turns them into averages."""

    def __init__(self, accesses: dict[ir.Stmt, list[Access]], chip: Chip) -> None:
        self._accesses, self._chip = accesses, chip
        self._requests: dict[Access, int] = {}
        self._lines: dict[Access, float] = {}
        self._touched: dict[Access, list[Array]] = {}

    def __call__(self, stmt: ir.Stmt, values: Values, weight: Array) -> None:
        for access in self._accesses.get(stmt, ()):
            if access.tensor_map is None and len(self._touched.get(access, ())) < 16:
                self._count(access, values, weight > 0)

    def _count(self, access: Access, values: Values, reached: Array) -> None:
        active, size = reached, self._chip.warp_size
        for guard in access.guards:
            holds, is_guess = values(guard)
            active = active & (holds | is_guess)
        arrays = np.broadcast_arrays(_byte_addresses(access, values), active, reached)
        addresses, active, reached = (each.reshape(-1, size) for each in arrays)
        self._requests[access] = self._requests.get(access, 0) + int(reached.any(-1).sum())
        addresses, active = addresses[made := active.any(-1)], active[made]
        if not len(addresses):
            return
        self._touched.setdefault(access, []).append(addresses[active])
        access.lanes += int(active.sum())
        step = -(-len(addresses) // _MOST_REQUESTS) | 1
        scale, addresses, active = len(addresses) / len(addresses[::step]), addresses[::step], active[::step]
        if access.is_global:
            touched, ideal = banks.sectors(addresses, active, access.width_bytes)
            access.sectors += scale * touched
            access.ideal_sectors += scale * ideal
            lines = int(_lines(addresses, active).sum())
            self._lines[access] = self._lines.get(access, 0) + scale * lines
            if not ir.is_call(access.stmt, CpAsync):  # which crosses L1 once, into shared memory
                passes = banks.phase_passes(addresses, active, access.width_bytes, ir.Mode.READ, self._chip)
                access.passes += scale * max(int(passes.sum()), lines / _TAGS_IN_A_PASS)
                access.ideal_passes += scale * len(passes)
        else:
            by_rows = isinstance(access.stmt, ir.Call) and access.stmt.instruction.warp_wide
            passes = banks.phase_passes(addresses, active, access.width_bytes, access.mode, self._chip, by_rows)
            access.passes += scale * int(passes.sum())
            access.ideal_passes += scale * len(passes)

    def finish(self) -> None:
        in_l1: dict[ir.Buffer, Array] = {}  # the sectors that earlier loads have brought
        for access, parts in self._touched.items():
            addresses = np.unique(np.concatenate(parts))
            access.distinct = len(addresses) / access.lanes
            if access.is_global:
                own = np.unique(addresses // banks.SECTOR_BYTES)
                access.l2_bytes = _fetched_bytes(access.sectors, self._lines[access])
                if access.mode is ir.Mode.READ and not (ir.is_call(access.stmt, CpAsync) and access.width_bytes == 16):
                    held = in_l1.get(access.root, own[:0])
                    own, in_l1[access.root] = np.setdiff1d(own, held, assume_unique=True), np.union1d(own, held)
                    access.l2_bytes = 0
                new_bytes = _fetched_bytes(len(own), len(np.unique(own * banks.SECTOR_BYTES // LINE_BYTES)))
                access.l2_bytes = max(access.l2_bytes, new_bytes)
                access.fresh = new_bytes / access.l2_bytes if new_bytes else 1
            for name in ("passes", "ideal_passes", "sectors", "ideal_sectors", "l2_bytes", "lanes"):
                setattr(access, name, getattr(access, name) / self._requests[access])


def note_sharing(access: Access, values: Values, weight: Array) -> None:
    """Set `wave_share` from a survey of the blocks of one wave. A box of TMA also loses what lies past the edge."""
    active = weight > weight.max() * 1e-9
    if (tensor_map := access.tensor_map) is None:
        place = _byte_addresses(access, values)
    else:
        place, inside = np.zeros((), np.int64), 1.0
        for index, extent, side in zip(access.element.indices, tensor_map.extents, tensor_map.box):
            (start, is_guess), (end, _) = values(index), values(extent)
            place = place * 1_000_003 + start
            inside = inside * (
                1
                if is_guess or tensor_map.pixels
                else np.clip(np.minimum(start + side, end) - np.maximum(start, 0), 0, side) / side
            )
        access.l2_bytes = access.width_bytes * float(np.average(np.broadcast_to(inside, weight.shape), weights=active))
    place = np.broadcast_to(place, np.broadcast_shapes(np.shape(place), weight.shape))
    rows = np.sort(np.where(active, place, np.iinfo(np.int64).min).reshape(-1, weight.shape[-1]), axis=-1)
    own = (rows[:, 1:] != rows[:, :-1]).sum() + (rows[:, 0] != np.iinfo(np.int64).min).sum()
    access.wave_share = float(own / np.broadcast_to(active, place.shape).sum())
