"""A map from (thread, slot) to an element of a tile.

Each dimension's index is a mixed-radix number, and each of its digits comes either from the thread's index or from
the register slot. The result of a warp's 16 x 8 `mma.sync` reads like the figure in the PTX manual:

    Layout((16, 8), [[slot(2), thread(8, step=4)], [thread(4, step=1), slot(2)]])

Thread 5 holds rows 1 and 9, columns 2 and 3. Slots are numbered row-major over the slot digits, so neighbours along
the last dimension are neighbours in registers, and two layouts that place every element alike are equal. A thread
digit in no dimension is replication. The digits may cover more than the shape; the rest is padding that holds nothing.
What this cannot express is a thread index that is not a concatenation of digits, such as an XOR.

The methods that take indices work alike on ints, NumPy arrays and expressions.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from glasstile.diagnostics.frozen import frozen

_MAX_WASTE = 1.35  # slots taken for better coalescing, as a multiple of the fewest


class Digit(NamedTuple):
    """`(thread // step) % extent`, or a digit of the slot where `step` is `None`."""

    extent: int
    step: int | None

    def __repr__(self) -> str:
        return f"slot({self.extent})" if self.step is None else f"thread({self.extent}, step={self.step})"


def slot(extent: int) -> Digit:
    """Return a digit that is taken from the register slot."""
    return Digit(extent, None)


def thread(extent: int, step: int) -> Digit:
    """Return a digit that is `(thread index // step) % extent`."""
    return Digit(extent, step)


def _merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    """Drop digits of extent 1 and join neighbours that count on from each other."""
    result: list[Digit] = []
    for digit in (each for each in digits if each.extent > 1):
        continues = None if digit.step is None else digit.step * digit.extent
        if result and result[-1].step == continues:
            digit = Digit(result.pop().extent * digit.extent, digit.step)
        result.append(digit)
    return tuple(result)


@frozen
class Layout:
    """`dims` lists each dimension's digits, slowest first. Threads `first` to `first + threads - 1` take part.

    The gaps that the digits leave in the thread index, up to `threads`, are replication.
    """

    shape: tuple[int, ...]
    dims: tuple[tuple[Digit, ...], ...]
    threads: int
    first: int

    def __init__(
        self, shape: Sequence[int], dims: Iterable[Iterable[Digit]], threads: int | None = None, first: int = 0
    ) -> None:
        merged = tuple(map(_merged, dims))
        spanned = max((each.extent * each.step for digits in merged for each in digits if each.step), default=1)
        self.__dict__.update(shape=tuple(shape), dims=merged, threads=threads or spanned, first=first)
        assert all(padded >= extent for padded, extent in zip(self.padded_shape, shape, strict=True)), self
        used = math.prod(each.extent for digits in merged for each in digits if each.step)
        assert used * self.copies == self.threads, f"the thread digits of {self} overlap"

    def __repr__(self) -> str:
        dims = ", ".join(str(list(digits)) for digits in self.dims)
        extras = f", threads={self.threads}" * (self.copies > 1) + f", first={self.first}" * bool(self.first)
        return f"Layout({self.shape}, [{dims}]{extras})"

    @cached_property
    def replicas(self) -> tuple[Digit, ...]:
        """The thread digits that no dimension uses, fastest first."""
        used = sorted((each.step, each.extent) for digits in self.dims for each in digits if each.step)
        gaps, reached = [], 1
        for step, extent in (*used, (self.threads, 1)):
            if step > reached:
                gaps.append(thread(step // reached, reached))
            reached = step * extent
        return tuple(gaps)

    @property
    def copies(self) -> int:
        return math.prod(each.extent for each in self.replicas)

    @cached_property
    def padded_shape(self) -> tuple[int, ...]:
        return tuple(math.prod(each.extent for each in digits) for digits in self.dims)

    @cached_property
    def slot_shape(self) -> tuple[int, ...]:
        """The slots that each dimension contributes."""
        return tuple(math.prod(each.extent for each in digits if each.step is None) for digits in self.dims)

    @property
    def slots(self) -> int:
        return math.prod(self.slot_shape)

    def coordinates(self, thread_index: Any, slot_index: Any) -> tuple[Any, ...]:
        """Return the element in a thread's slot. It is padding if it lies outside `shape`."""
        local, below = thread_index - self.first, self.slots
        result = []
        for digits in self.dims:
            index: Any = 0
            for extent, step in digits:
                if step is None:
                    below //= extent
                index = index * extent + (local // step if step else slot_index // below) % extent
            result.append(index)
        return tuple(result)

    def _digit_values(self, coordinates: Sequence[Any]) -> Iterable[tuple[Digit, Any]]:
        for digits, index, below in zip(self.dims, coordinates, self.padded_shape):
            for position, digit in enumerate(digits):
                below //= digit.extent
                yield digit, index // below % digit.extent if position else index // below

    def slot_of(self, coordinates: Sequence[Any]) -> Any:
        """Return the slot in which an element's holders keep it."""
        result: Any = 0
        for digit, value in self._digit_values(coordinates):
            if digit.step is None:
                result = result * digit.extent + value
        return result

    def owner(self, coordinates: Sequence[Any]) -> Any:
        """Return the lowest thread that holds an element."""
        return sum((value * digit.step for digit, value in self._digit_values(coordinates) if digit.step), self.first)

    def replica_offset(self, thread_index: Any) -> Any:
        """Return how far a thread is from the lowest one that holds the same elements."""
        return sum((thread_index - self.first) // step % extent * step for extent, step in self.replicas)

    def table(self) -> tuple[list[NDArray[np.int64]], NDArray[np.bool_]]:
        """Return each coordinate as a `[slot, thread - first]` array, and a mask that is false on padding."""
        size = self.slots, self.threads
        found = self.coordinates(np.arange(self.threads) + self.first, np.arange(self.slots)[:, None])
        coordinates = [np.broadcast_to(each, size) for each in found]
        valid = np.ones(size, bool)
        for index, extent in zip(coordinates, self.shape):
            valid &= index < extent
        return coordinates, valid

    def select(self, axes: Sequence[int | None]) -> Layout:
        """Return the layout over the chosen dimensions, in that order; `None` adds one of extent 1.

        The threads that differ along a dropped dimension become replicas.
        """
        shape = [1 if axis is None else self.shape[axis] for axis in axes]
        return Layout(shape, [() if axis is None else self.dims[axis] for axis in axes], self.threads, self.first)

    def with_shape(self, shape: Sequence[int]) -> Layout:
        """Return the same digits over another shape that they cover."""
        return Layout(shape, self.dims, self.threads, self.first)


def replicated(shape: Sequence[int], threads: int, first: int = 0) -> Layout:
    """Return the layout in which every thread holds the whole tile."""
    return Layout(shape, [[slot(extent)] for extent in shape], threads, first)


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def blocked(
    shape: Sequence[int], threads: int, vector: int = 1, first: int = 0, axis: int = -1, most: int = 0, least: int = 1
) -> Layout:
    """Return a blocked layout, whose accesses coalesce: a thread takes `vector` neighbours along `axis`, and the next
    thread the next ones.

    Of the ways to split the threads among the dimensions, it takes one that wastes the fewest slots, with as many
    threads as possible along `axis`, up to `most` if given. Threads that are left over hold replicas.

    Up to `least` threads along `axis`, one more is worth some wasted slots, so that a warp touches few sectors.
    """
    if not shape:
        return replicated(shape, threads, first)
    axis %= len(shape)
    order = [axis, *(each for each in reversed(range(len(shape))) if each != axis)]
    units = [-(-shape[each] // (vector if each == axis else 1)) for each in order]

    def best(position: int, available: int) -> tuple[int, tuple[int, ...]]:
        if position == len(units):
            return 1, ()
        options = []
        for count in (each for each in _divisors(available) if position or not most or each <= most):
            slots, counts = best(position + 1, available // count) if units[position] > 1 or count == 1 else (1, ())
            if units[position] > 1 or count == 1:
                options.append((slots * -(-units[position] // count), (count, *counts)))
            if count >= units[position]:
                break
        if position == 0:
            fewest = min(slots for slots, _ in options)
            affordable = [each for each in options if each[0] <= fewest * _MAX_WASTE]
            lanes = min(least, max(counts[0] for _, counts in affordable))
            options = [each for each in affordable if each[1][0] >= lanes]
        return min(options, key=lambda option: (option[0], [-count for count in option[1]]))

    dims: list[list[Digit]] = [[] for _ in shape]
    step = 1
    for each, unit, count in zip(order, units, best(0, threads)[1]):
        dims[each] = [slot(-(-unit // count)), thread(count, step), slot(vector if each == axis else 1)]
        step *= count
    return Layout(shape, dims, threads, first)
