"""The arrays behind host addresses that a kernel loads, as from a table of pointers.

A pointer is followed only into a NumPy array or a PyTorch tensor that is alive, so a wrong one is a fault and no crash.
"""

from __future__ import annotations

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import compress, filterfalse
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.isa.machine import Array
from glasstile.sim.state.storage import BoundBuffer, Storage


def _live(*classes: type) -> Iterator[Any]:
    """The objects of those classes.

    The collector does not track arrays, nor containers of nothing else, so those are found through their holders.
    """
    found, frame = gc.get_objects(), sys._getframe().f_back
    while frame is not None:
        found.append(list(frame.f_locals.values()))
        frame = frame.f_back
    while found:
        yield from compress(found, map(frozenset(classes).__contains__, map(type, found)))
        found = list(filterfalse(gc.is_tracked, gc.get_referents(*found)))


def _allocations() -> Iterator[tuple[int, int, Any]]:
    """The address, the bytes and the owner of each piece of host memory."""
    torch = sys.modules.get("torch")
    for each in _live(np.ndarray, *((torch.Tensor, torch.nn.Parameter) if torch else ())):
        if isinstance(each, np.ndarray):
            while isinstance(each.base, np.ndarray):
                each = each.base
            if each.flags.forc and each.flags.writeable and not each.dtype.hasobject:
                yield each.ctypes.data, each.nbytes, each
        elif each.is_cpu:
            with suppress(RuntimeError):  # a sparse or a wrapped tensor has no storage of its own
                storage = each.untyped_storage()
                yield storage.data_ptr(), storage.nbytes(), storage


class HostMemory:
    """`places` are the allocations that one call has reached, by their addresses."""

    def __init__(self) -> None:
        self.places: dict[int, BoundBuffer] = {}
        self._owners: list[Any] = []  # which keep the memory alive

    @cached_property
    def _spans(self) -> Array:
        """The start and the end of each allocation, in order, after an empty one. One inside another is left out."""
        spans = [(0, 0)]
        for start, size_bytes, owner in sorted(_allocations(), key=lambda each: (each[0], -each[1])):
            if start and start + size_bytes > max(spans[-1][1], start):
                spans.append((start, start + size_bytes))
                self._owners.append(owner)
        return np.array(spans, np.int64)

    def numbers(self, addresses: Array) -> Array:
        """Which allocation each address is in, or 0 for none."""
        found = np.maximum(self._spans[:, 0].searchsorted(addresses, "right") - 1, 0)
        return np.where(addresses < self._spans[found, 1], found, 0)

    def bytes_from(self, address: int) -> int:
        """How far the allocation that holds `address` goes on, or 0 if there is none."""
        number = int(self.numbers(np.array(address, np.int64)))
        return number and int(self._spans[number, 1]) - address

    def place(self, number: int) -> BoundBuffer:
        start, end = self._spans[number].tolist()
        size_bytes = end - start
        if start not in self.places:
            data = np.frombuffer((ctypes.c_uint8 * size_bytes).from_address(start), np.uint8)
            buffer = ir.Buffer(f"the array at {start:#x}", ir.UINT8, (size_bytes,), ir.Scope.GLOBAL)
            self.places[start] = BoundBuffer(buffer, Storage(data, start), 0, size_bytes)
        return self.places[start]
