"""Bytes, and the buffers that lie in them.

Beside each byte, where it can be never-written, is a *mark*: `NEVER`, a taint, or at least `WRITTEN`. A taint is the
number of the line that read a never-written value which has ended up here. In overlaid shared memory each root writes
a mark of its own, so that it finds another root's bytes never-written.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Protocol

import numpy as np
from numpy.lib.stride_tricks import as_strided

from glasstile import ir
from glasstile.isa.chips import ALLOCATION_ALIGNMENT_BYTES
from glasstile.isa.machine import Array
from glasstile.sim.state.clocks import Clocks
from glasstile.sim.state.events import Event, Footprint, Use

NEVER, WRITTEN, WRITTEN_BY_ANY = 0, 128, 255
POISON = 0xFF  # what never-written bytes hold: NaN, or -1
ADDRESS_SPACE_BITS = 44  # each global tensor has its own range of addresses
FIRST_ADDRESS = 1 << 58  # above every address of the host or of a GPU, so that one of those is told from ours


@cache
def raw(width_bytes: int) -> np.dtype[Any]:
    """Return a type that only carries this many bytes."""
    return np.dtype(f"u{width_bytes}" if width_bytes in (1, 2, 4, 8) else f"V{width_bytes}")


def bytes_of(values: Any) -> Array:
    """Return the values' bytes along a new last axis."""
    return np.asarray(values, order="C")[..., None].view(np.uint8)


def bits_differ(a: Any, b: Any) -> Any:
    return (bytes_of(a) != bytes_of(b)).any(-1)


class RaceChecker(Protocol):
    """See `checks.races.Shadow`."""

    def access(self, event: Event, new: Footprint, clocks: Clocks, data: Callable[[], Array] | None = None) -> None: ...

    def forget(self) -> None: ...


class Guard(Protocol):
    """Checks the accesses to registers, which the race checker does not follow."""

    def touch(self, strand: Any, place: BoundBuffer, use: Use, offsets: Array) -> None:
        """Raise a fault if the strand may not access the elements at these bytes."""


class Storage:
    """Flat bytes from `address` on. In a view of wider elements, the one at byte `n` has the index `n // width`."""

    def __init__(self, data: Array, address: int = 0, marked: bool = False) -> None:
        self.bytes, self.address = data, address
        self.marks = np.zeros(len(data), np.uint8) if marked else None
        self.shadow: RaceChecker | None = None
        self.shadow_offset = 0
        self.journal: list[tuple[Use, Footprint]] | None = None  # a worker's accesses
        self.guard: Guard | None = None
        self.clean: set[int] = set()  # the starts of roots whose every byte is known to be written, and untainted
        self._views: dict[np.dtype[Any], tuple[Array, Any]] = {}

    @staticmethod
    def fresh(size_bytes: int) -> Storage:
        return Storage(np.full(size_bytes, POISON, np.uint8), marked=True)

    def typed(self, dtype: np.dtype[Any]) -> tuple[Array, Any]:
        """Return the data as `dtype`, and the marks in elements of the same width."""
        found = self._views.get(dtype)
        if found is None:
            width = dtype.itemsize
            first = -self.address % width
            whole = slice(first, first + max(len(self.bytes) - first, 0) // width * width)
            marks = None if self.marks is None else self.marks[whole].view(raw(width))
            found = self._views[dtype] = self.bytes[whole].view(dtype), marks
        return found


@dataclass(frozen=True, eq=False)
class BoundBuffer:
    """A buffer, with static sizes, whose root's first element is at byte `start` of `storage`.

    The root ends before byte `end`. A local buffer has a copy for each thread, `pitch_bytes` apart. `mark` is what a
    write leaves. The place of all shared memory lists its `tenants`.
    """

    buffer: ir.Buffer
    storage: Storage
    start: int
    end: int
    mark: int = WRITTEN_BY_ANY
    pitch_bytes: int = 0
    safe_value: Any = 0
    tenants: tuple[BoundBuffer, ...] = ()

    @property
    def address(self) -> int:
        return self.storage.address + self.start

    @cached_property
    def overhangs(self) -> bool:
        """It is a view whose run-time sizes reach beyond its root."""
        buffer = self.buffer
        if buffer.base is None or buffer.scope is not ir.Scope.GLOBAL or 0 in buffer.dims:
            return False
        reaches = [(extent - 1) * step * buffer.dtype.bytes for extent, step in zip(buffer.dims, buffer.steps)]
        first, last = (self.start + sum(each for each in reaches if each * sign > 0) for sign in (-1, 1))
        return first < 0 or last + buffer.dtype.bytes > self.end

    @cached_property
    def grid(self) -> tuple[Array, Any]:
        """The data and the marks in the buffer's shape, for one without a layout."""
        buffer, width = self.buffer, self.buffer.dtype.bytes
        strides = [step * width for step in buffer.steps]
        data, marks = (
            None if flat is None else _strided(flat[self.start // width :], buffer.dims, strides)
            for flat in self.storage.typed(buffer.dtype.numpy)
        )
        return data, marks  # type: ignore[return-value]

    @cached_property
    def _axes(self) -> list[tuple[int, int, int]]:
        """The step, extent and number of each dimension of the root that moves, largest step first."""
        root = self.buffer.root
        moving = [(step, extent, axis) for axis, (step, extent) in enumerate(zip(root.steps, root.dims))]
        return sorted((each for each in moving if each[0] and each[1] > 1), key=lambda each: -abs(each[0]))

    @cached_property
    def has_gaps(self) -> bool:
        """The root's strides skip bytes, in a way that `in_gap` can tell."""
        reach = 1
        for step, extent, _ in reversed(self._axes):
            if step < reach:
                return False
            reach += step * (extent - 1)
        return self.buffer.root.layout is None and reach > math.prod(extent for _, extent, _ in self._axes)

    def in_gap(self, offset_bytes: Array) -> Array:
        rest = (offset_bytes - self.start) // self.buffer.root.dtype.bytes
        for step, extent, _ in self._axes:
            rest = rest - np.minimum(rest // step, extent - 1) * step
        return rest != 0

    def element(self, offset_bytes: int) -> str:
        """Return the element at a byte of the storage, as the user would write it."""
        for tenant in self.tenants:
            if tenant.start <= offset_bytes < tenant.end:
                return tenant.element(offset_bytes)
        root = self.buffer.root
        thread, offset_bytes = divmod(offset_bytes, self.pitch_bytes) if self.pitch_bytes else (0, offset_bytes)
        rest = (offset_bytes - self.start) // root.dtype.bytes
        if root.holds is not None:
            return subscript(root, root.holds.coordinates(thread, rest))
        if root.layout is not None and root.scope is not ir.Scope.FRAGMENT:
            offsets = np.broadcast_to(root.offset(np.indices(root.dims, sparse=True)), root.dims)
            found = np.argwhere(offsets == rest)
            return subscript(root, found[0]) if len(found) else f"the padding of {root.name}"
        indices = [0] * len(root.shape)
        rest -= sum(step * (extent - 1) for step, extent, _ in self._axes if step < 0)
        for step, extent, axis in self._axes:
            count, rest = divmod(rest, abs(step))
            indices[axis] = count if step > 0 else extent - 1 - count
        return subscript(root, indices)

    def name_at(self, offset_bytes: int) -> str:
        owners = (each for each in self.tenants if each.start <= offset_bytes < each.end)
        return next(owners, self).buffer.root.name


def subscript(buffer: ir.Buffer, indices: Sequence[Any]) -> str:
    return f"{buffer.name}[{', '.join(str(int(index)) for index in indices)}]" if len(indices) else buffer.name


def with_sizes(buffer: ir.Buffer, sizes: Mapping[ir.Var, Any]) -> ir.Buffer:
    """Return a global buffer with numbers for its run-time sizes and strides."""

    def numbers(values: Sequence[Any]) -> tuple[int, ...]:
        return tuple(int(ir.evaluate(each, sizes)) for each in values)

    return replace(
        buffer,
        shape=numbers(buffer.shape),
        strides=buffer.strides and numbers(buffer.strides),
        base=buffer.base and with_sizes(buffer.base, sizes),
    )


def _strided(flat: Array, shape: tuple[int, ...], strides: list[int]) -> Array:
    """Call `as_strided` on a view as integers, since it does not know e5m2."""
    return as_strided(flat.view(f"u{flat.itemsize}"), shape, strides).view(flat.dtype)


def address_of(array: Array, number: int, index: Sequence[int]) -> int:
    """Return the address of an element of the `number`th tensor, as an observer sees it."""
    place = bind_tensor(ir.Buffer("tensor", ir.UINT8, (), ir.Scope.GLOBAL), array, number, marked=False)
    return place.address + sum(at * stride for at, stride in zip(index, array.strides))


def bind_tensor(buffer: ir.Buffer, array: Array, number: int, marked: bool) -> BoundBuffer:
    """Give the `number`th tensor its place, over the array's own bytes."""
    reaches = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides)]
    base = FIRST_ADDRESS + (number << ADDRESS_SPACE_BITS)
    if not array.size:
        return BoundBuffer(buffer, Storage(np.zeros(0, np.uint8), base), 0, 0)
    before, size_bytes = -sum(each for each in reaches if each < 0), sum(map(abs, reaches)) + array.itemsize
    lowest = array[(*(slice(-1, None) if each < 0 else slice(1) for each in reaches), None)].view(np.uint8)
    data = as_strided(lowest, (size_bytes,), (1,))
    address = base + data.ctypes.data % ALLOCATION_ALIGNMENT_BYTES
    return BoundBuffer(buffer, Storage(data, address, marked), before, size_bytes)


def overlapping(storages: Sequence[Storage]) -> list[list[Storage]]:
    """Sort the tensors into sets whose bytes may overlap, and place each within its set."""
    sets: list[list[Storage]] = []
    first = end = 0
    for storage in sorted(storages, key=lambda each: each.bytes.ctypes.data):
        real = storage.bytes.ctypes.data
        if real >= end:
            sets.append([])
            first = real - real % ALLOCATION_ALIGNMENT_BYTES
        sets[-1].append(storage)
        storage.shadow_offset, end = real - first, max(end, real + len(storage.bytes))
    return sets


def shadow_bytes(storages: Sequence[Storage]) -> int:
    """Return the size of one of the sets that `overlapping` gives."""
    return max(each.shadow_offset + len(each.bytes) for each in storages)
