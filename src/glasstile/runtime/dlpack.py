"""Reads a DLPack capsule in place (dlpack.h, version 1).

The capsule is never marked as consumed, so its own destructor releases the tensor, and holding it keeps the memory.
"""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

from glasstile import ir

# DLDeviceType. Pinned host memory counts as the host's, and managed memory as the GPU's.
PLATFORMS = {1: "cpu", 2: "cuda", 3: "cpu", 10: "hip", 11: "cpu", 13: "cuda"}
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}  # DLDataTypeCode
_NAMES = {
    6: "bool",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
_READ_ONLY, _COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Exported(NamedTuple):
    capsule: Any
    dtype_name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int
    writable: bool


def export(producer: Any, platform: str, stream: int) -> Exported:
    """Ask `producer` for its memory, ready for use on `stream`."""
    # The protocol writes CUDA's null stream as 1, and takes no stream for the host.
    ordering = {} if platform == "cpu" else {"stream": stream or int(platform == "cuda")}
    try:
        capsule = producer.__dlpack__(max_version=(1, 0), **ordering)
    except TypeError:  # older than version 1
        capsule = producer.__dlpack__(**ordering)
    name = _capsule_name(capsule)
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(_capsule_pointer(capsule, name))
        if managed.major != 1:
            raise BufferError(f"it uses DLPack {managed.major}, and version 1 was asked for")
        tensor, writable = managed.tensor, not managed.flags & (_READ_ONLY | _COPIED)
    elif name == b"dltensor":
        tensor, writable = _Tensor.from_address(_capsule_pointer(capsule, name)), True
    else:
        raise BufferError(f"its capsule is named {name!r}")
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else ir.row_major(shape)
    dtype_name = _NAMES.get(tensor.code) or f"{_KINDS.get(tensor.code, f'code{tensor.code}_')}{tensor.bits}"
    if tensor.lanes != 1:
        dtype_name += f"x{tensor.lanes}"
    return Exported(capsule, dtype_name, shape, strides, (tensor.data or 0) + tensor.byte_offset, writable)
