"""Copies between the host and a GPU, for tensors that are on the other side from where their kernel runs.

Copies keep their tensors' strides, alignment and overlap, so that a call means the same on either side.
"""

from __future__ import annotations

import ctypes
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glasstile.isa.chips import ALLOCATION_ALIGNMENT_BYTES
from glasstile.passes.context import VECTOR_BYTES
from glasstile.runtime import devices
from glasstile.runtime.devices import Device
from glasstile.runtime.tensors import HOST, MemoryPlace, Tensor, current_stream


@dataclass
class _Stretch:
    """A range of addresses, and the tensors in it by position."""

    place: MemoryPlace
    start: int
    size_bytes: int
    tensors: dict[int, Tensor]

    def downloaded(self, device: Device, address: int) -> NDArray[np.uint8]:
        storage = np.empty(self.size_bytes + ALLOCATION_ALIGNMENT_BYTES, np.uint8)
        storage = storage[(address - storage.ctypes.data) % ALLOCATION_ALIGNMENT_BYTES :]
        device.download(storage.ctypes.data, address, self.size_bytes)
        return storage

    def view(self, position: int, storage: NDArray[np.uint8]) -> NDArray[Any]:
        tensor = self.tensors[position]
        address = storage.ctypes.data + tensor.address - self.start
        return replace(tensor, library="dlpack", address=address, place=HOST, writable=True, keeps=storage).array()


def stretches(tensors: Mapping[int, Tensor]) -> list[_Stretch]:
    found: list[_Stretch] = []
    for position, tensor in sorted(tensors.items(), key=lambda pair: (pair[1].place, pair[1].address)):
        if not found or found[-1].place != tensor.place or found[-1].start + found[-1].size_bytes <= tensor.address:
            found.append(_Stretch(tensor.place, tensor.address, 0, {}))
        last = found[-1]
        last.size_bytes = max(last.size_bytes, tensor.address - last.start + tensor.span_bytes)
        last.tensors[position] = tensor
    return found


@contextmanager
def on_device(tensors: Mapping[int, Tensor], written: Collection[int], device: Device) -> Iterator[dict[int, int]]:
    """The address of a copy of each host tensor. Use it inside `device.using()`, and wait for the work on them."""
    with ExitStack() as allocations:
        addresses: dict[int, int] = {}
        for stretch in stretches(tensors):
            offset_bytes = stretch.start % ALLOCATION_ALIGNMENT_BYTES
            start = allocations.enter_context(device.memory(offset_bytes + stretch.size_bytes)) + offset_bytes
            device.upload(start, stretch.start, stretch.size_bytes)
            addresses |= {at: start + tensor.address - stretch.start for at, tensor in stretch.tensors.items()}
        yield addresses
        for position in tensors.keys() & written:
            tensor = tensors[position]
            if tensor.span_bytes == tensor.array().nbytes:
                device.download(tensor.address, addresses[position], tensor.span_bytes)
            else:  # the gaps between its elements are not ours to write
                alone = _Stretch(HOST, tensor.address, tensor.span_bytes, {position: tensor})
                tensor.array()[...] = alone.view(position, alone.downloaded(device, addresses[position]))


@contextmanager
def on_host(tensors: Mapping[int, Tensor], written: Collection[int]) -> Iterator[dict[int, NDArray[Any]]]:
    """A copy of each GPU tensor, once the caller's stream has finished with it."""
    copies = []
    for stretch in stretches(tensors):
        device = devices.device(stretch.place)
        with device.using():
            for tensor in stretch.tensors.values():
                device.wait(current_stream(tensor.library, tensor.place))
            copies.append((stretch, device, stretch.downloaded(device, stretch.start)))
    yield {position: stretch.view(position, storage) for stretch, _, storage in copies for position in stretch.tensors}
    for stretch, device, storage in copies:
        if stretch.tensors.keys() & written:
            with device.using():
                device.upload(stretch.start, storage.ctypes.data, stretch.size_bytes)


def detached(tensors: Sequence[Tensor]) -> list[NDArray[Any]]:
    """A copy on the host of each tensor, wherever it is, for a run that must leave no trace.

    Host allocators align to 16 bytes only, so what a host address has beyond that is chance, and is not kept.
    """
    with on_host({at: each for at, each in enumerate(tensors) if each.place != HOST}, ()) as copies:
        for stretch in stretches({at: each for at, each in enumerate(tensors) if each.place == HOST}):
            storage = np.empty(stretch.size_bytes + ALLOCATION_ALIGNMENT_BYTES, np.uint8)
            storage = storage[(stretch.start % VECTOR_BYTES - storage.ctypes.data) % ALLOCATION_ALIGNMENT_BYTES :]
            ctypes.memmove(storage.ctypes.data, stretch.start, stretch.size_bytes)
            copies |= {position: stretch.view(position, storage) for position in stretch.tensors}
    return [copies[position] for position in range(len(tensors))]
