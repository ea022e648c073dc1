"""Turns a plan and a call's addresses and scalars into driver calls that are ready to be made, any number of times."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.diagnostics import ArgumentError
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.chips import OPTIONAL_FEATURES, Chip
from glasstile.runtime.devices import Device
from glasstile.runtime.driver import TENSOR_MAP_ALIGNMENT, TENSOR_MAP_BYTES, Cuda, Invocation
from glasstile.runtime.plan import LaunchPlan, Plan

_SLOT_BYTES = 8  # for a pointer or a scalar, which is little-endian and so starts its slot
_REMEMBERED = 512

MapShape = tuple[tuple[int, ...], tuple[int, ...]]  # a tensor map's extents, and its strides in bytes


@frozen
class Sizes:
    """A plan's expressions, evaluated. `launches` has `(index, grid, maps)` for those whose grid is not empty."""

    launches: tuple[tuple[int, tuple[int, ...], tuple[MapShape, ...]], ...]
    scratch_bytes: tuple[int, ...]


def _bits(value: Any, dtype: ir.DType) -> int:
    if not dtype.is_float:
        return int(value) % 2**64
    stored = struct.pack("<f", value) if dtype is ir.FLOAT32 else np.array(value, dtype.numpy).tobytes()
    return int.from_bytes(stored, "little")


class Parameters:
    """The memory that one launch's parameters are read from: the array of their addresses, the maps, then the slots."""

    def __init__(self, launch: LaunchPlan) -> None:
        slots = len(launch.pointers) + len(launch.scalars)
        maps_bytes = len(launch.maps) * TENSOR_MAP_BYTES
        self._offsets = [*range(0, maps_bytes, TENSOR_MAP_BYTES), *(maps_bytes + _SLOT_BYTES * i for i in range(slots))]
        self._addresses = struct.Struct(f"<{len(self._offsets)}Q")
        self._values = struct.Struct(f"<{maps_bytes}s{slots}Q")
        words = (self._addresses.size + TENSOR_MAP_ALIGNMENT + self._values.size) // _SLOT_BYTES
        self._storage = ctypes.c_uint64 * words

    def pack(self, maps: bytes, slots: Sequence[int]) -> Any:
        storage = self._storage()
        base = ctypes.addressof(storage)
        start = base + self._addresses.size
        start += -start % TENSOR_MAP_ALIGNMENT
        self._addresses.pack_into(storage, 0, *[start + offset for offset in self._offsets])
        self._values.pack_into(storage, start - base, maps, *slots)
        return storage


class LoadedPlan:
    """One build on one device. `scalars` are the values of `Program.scalars`."""

    def __init__(self, plan: Plan, entries: Sequence[str], image: bytes, chip: Chip, device: Device) -> None:
        self.plan, self.chip, self.device = plan, chip, device
        self._entries = [device.entry(image, name, each) for name, each in zip(entries, plan.launches)]
        self._parameters = [Parameters(launch) for launch in plan.launches]
        self._sizes = lru_cache(_REMEMBERED)(self._evaluate)
        self._tensor_map = lru_cache(_REMEMBERED)(self._encode)

    def sizes(self, scalars: Sequence[Any]) -> Sizes:
        values = (*scalars, self.device.sm_count)
        return self._sizes(*[values[index] for index in self.plan.host_variables])

    def _evaluate(self, *host_values: int) -> Sizes:
        plan = self.plan
        values = {plan.variables[index]: value for index, value in zip(plan.host_variables, host_values)}

        def numbers(exprs: Sequence[ir.Expr]) -> tuple[int, ...]:
            return tuple(int(ir.evaluate(expr, values)) for expr in exprs)

        launches = tuple(
            (index, grid, tuple((numbers(each.extents), numbers(each.strides_bytes)) for each in launch.maps))
            for index, launch in enumerate(plan.launches)
            if (grid := launch.blocks(values, self.chip))
        )
        return Sizes(launches, numbers(plan.scratch_bytes))

    def _encode(self, launch: int, index: int, address: int, shape: MapShape) -> bytes:
        driver = self.device.driver
        assert isinstance(driver, Cuda)
        with self.device.using():
            return driver.tensor_map(self.plan.launches[launch].maps[index], address, *shape, self.chip.capability)

    def invocations(
        self, addresses: Sequence[int], scalars: Sequence[Any], stream: int, log_address: int = 0
    ) -> tuple[Invocation, ...]:
        """`addresses` are of the parameters and the scratch. The result is never changed, so threads may share it."""
        addresses = (*addresses, log_address)
        values, variables = (*scalars, self.device.sm_count), self.plan.variables
        ready = []
        for index, grid, shapes in self.sizes(scalars).launches:
            launch = self.plan.launches[index]
            maps = [
                self._tensor_map(index, at, addresses[each.tensor], shapes[at]) for at, each in enumerate(launch.maps)
            ]
            slots = [addresses[position] for position in launch.pointers]
            slots += [_bits(values[position], variables[position].dtype) for position in launch.scalars]
            parameters = self._parameters[index].pack(b"".join(maps), slots)
            ready.append(self.device.driver.invocation(self._entries[index], launch, grid, stream, parameters))
        return tuple(ready)


def invoke(device: Device, invocations: Sequence[Invocation], name: str) -> None:
    """Launch on `device`, whichever is current.

    Making its context current costs more than a launch, so that is left until a launch is refused for the lack of it.
    """
    driver, done = device.driver, 0
    if driver.device_count == 1 or driver.current_ordinal() == device.ordinal:
        while done < len(invocations) and not invocations[done][0](*invocations[done][1]):
            done += 1
    if done < len(invocations):
        with device.using():
            for function, args in invocations[done:]:
                driver.check(function(*args), f"launching `{name}`")


def check_fits(chip: Chip, device: Device) -> str | None:
    """The architecture to assemble for, if it is not `chip` itself. Raises if `device` cannot run code for `chip`."""
    if device.chip is None or not (chip.name == device.chip.name or _runs_on(chip, device.chip)):
        fix = f'target="{device.place.platform}", or ' * bool(device.chip) + f'the simulator with target="sim:{chip}"'
        message = f"the kernel is compiled for {chip}, which {device} cannot run"
        raise ArgumentError("device", message, fix=f"use {fix}")
    return None if device.chip.name == chip.name else device.chip.name


def _runs_on(chip: Chip, other: Chip) -> bool:
    return chip.vendor == other.vendor == "nvidia" and chip.features - OPTIONAL_FEATURES <= other.features
