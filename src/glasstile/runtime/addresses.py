"""Tensors of which a kernel is given only the address: an integer for a `T.ptr`, or mapped memory of the host."""

from __future__ import annotations

import sys
from contextlib import suppress
from ctypes import c_uint, c_void_p
from dataclasses import replace

from glasstile import ir
from glasstile.diagnostics import ArgumentError, Error
from glasstile.runtime import devices
from glasstile.runtime.devices import Device
from glasstile.runtime.tensors import HOST, MemoryPlace, Tensor, describe

_PIN = "make it with `pin_memory=True`, or move it to the GPU"


def _placed(tensor: Tensor, place: MemoryPlace) -> Tensor:
    """Return `tensor` with an empty owner in `place`, so that a call follows PyTorch's stream and allocator there."""
    if (torch := sys.modules.get("torch")) is None or (place != HOST and not torch.cuda.is_initialized()):
        return replace(tensor, owner=None, library="interface", place=place)
    owner = torch.empty(0, dtype=torch.uint8, device="cpu" if place == HOST else f"cuda:{place.ordinal}")
    return replace(tensor, owner=owner, library="torch", place=place)


def at_address(name: str, dtype: ir.DType, address: int, length: int) -> Tensor:
    """Return the `length` elements at an address, on a CUDA GPU or in a live array of the host.

    On the host they end where that array does, so that the simulator reports an access past it.
    """
    tensor = Tensor(None, "interface", dtype, (length,), (1,), address)
    if devices.current("cuda"):
        with suppress(ArgumentError):
            return _placed(tensor, devices.place_of(address, name))
    from glasstile.sim.state.host_memory import HostMemory

    memory = HostMemory()
    if not (room_bytes := memory.bytes_from(address)):
        message = (
            f"`{name}` is the address {address:#x}, which is neither on a CUDA GPU nor in a live array of the host"
        )
        raise ArgumentError("device", message, fix="pass the tensor itself")
    tensor = replace(tensor, shape=(min(length, room_bytes // dtype.bytes),), keeps=memory)
    return _placed(tensor, HOST) if "torch" in sys.modules else describe(tensor.array(), name) or tensor


def mapped(tensor: Tensor, name: str, device: Device) -> Tensor:
    """Return a tensor in pinned memory of the host as `device` sees it."""
    address = 0
    if not tensor.is_empty:
        try:
            with device.using():
                address = device.driver.query("MemHostGetDevicePointer", c_void_p, c_void_p(tensor.address), c_uint(0))
        except Error:
            raise ArgumentError("device", f"`{name}` is in host memory that {device} cannot reach", fix=_PIN) from None
    return _placed(replace(tensor, address=address), device.place)
