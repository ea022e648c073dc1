"""A call's arguments as plain bytes, from which any number of copies can be made in any process."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glasstile import ir
from glasstile.isa.chips import ALLOCATION_ALIGNMENT_BYTES
from glasstile.profiler.inputs import filled
from glasstile.runtime import staging
from glasstile.runtime.tensors import HOST, Tensor, allocate, describe


def to_numpy(value: Any) -> NDArray[Any]:
    """Any library's array on the host. One that is there already is not copied."""
    tensor = describe(value)
    if tensor is None:
        return np.asarray(value)
    with staging.on_host({} if tensor.place == HOST else {0: tensor}, ()) as copies:
        return copies[0] if copies else tensor.array()


def in_library(array: NDArray[Any], like: Tensor | None, strides: tuple[int, ...] = ()) -> Any:
    """A copy in the library and the place of `like`. Without `strides` it is contiguous."""
    strides = strides if strides and min(strides) > 0 else ir.row_major(array.shape)
    return filled(allocate("a copy", ir.DTYPES[array.dtype.name], array.shape, strides, like), array)


def copy_of(value: Any, keep_strides: bool = False) -> Any:
    """A tensor's copy in its own library and place. Anything else is given back."""
    tensor = describe(value)
    return value if tensor is None else in_library(to_numpy(value), tensor, tensor.strides if keep_strides else ())


@dataclass(frozen=True)
class _View:
    storage: int
    offset_bytes: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Snapshot:
    """Saved arguments. Its copies are NumPy arrays with the strides, alignment and overlaps of the originals."""

    def __init__(self, args: Sequence[Any]) -> None:
        originals = {at: tensor for at, each in enumerate(args) if (tensor := describe(each))}
        self._args: list[Any] = [None if at in originals else each for at, each in enumerate(args)]
        self._storages: list[tuple[int, NDArray[np.uint8]]] = []  # each with its address modulo the alignment
        for stretch in staging.stretches(originals):
            storage = np.zeros(stretch.size_bytes, np.uint8)
            self._storages.append((stretch.start % ALLOCATION_ALIGNMENT_BYTES, storage))
            for at, tensor in stretch.tensors.items():
                place = len(self._storages) - 1, tensor.address - stretch.start
                self._args[at] = _View(*place, tensor.dtype.numpy.name, tensor.shape, tensor.strides)
                _array(self._args[at], storage)[...] = to_numpy(args[at])

    def arguments(self) -> list[Any]:
        copies = []
        for remainder, storage in self._storages:
            room = np.empty(storage.size + ALLOCATION_ALIGNMENT_BYTES, np.uint8)
            copies.append(room[(remainder - room.ctypes.data) % ALLOCATION_ALIGNMENT_BYTES :][: storage.size])
            copies[-1][...] = storage
        return [_array(each, copies[each.storage]) if isinstance(each, _View) else each for each in self._args]


def _array(view: _View, storage: NDArray[np.uint8]) -> NDArray[Any]:
    dtype = ir.DTYPES[view.dtype].numpy
    if 0 in view.shape:
        return np.empty(view.shape, dtype)
    return np.ndarray(view.shape, dtype, storage, view.offset_bytes, [step * dtype.itemsize for step in view.strides])
