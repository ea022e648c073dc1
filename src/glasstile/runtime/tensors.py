"""One description of a tensor, whichever array library it comes from. No library is ever imported here first."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from glasstile import ir
from glasstile.diagnostics import ArgumentError
from glasstile.diagnostics.frozen import frozen_by_identity
from glasstile.runtime import dlpack

_OVERLAP_STEPS = 100_000  # deciding overlap exactly is NP-complete; past this, two views count as overlapping


class MemoryPlace(NamedTuple):
    """Whose memory a tensor is in: `cpu`, or a `cuda` or `hip` device."""

    platform: str
    ordinal: int = 0

    def __str__(self) -> str:
        return self.platform if self == HOST else f"{self.platform}:{self.ordinal}"


HOST = MemoryPlace("cpu")


@frozen_by_identity
class Tensor:
    """`strides` count elements.

    `library` is `numpy`, `torch`, `cupy` or `jax`. For any other it is the protocol: `dlpack`, or `interface` for the
    CUDA Array Interface, whose producer may name a `stream` that has work on the tensor.
    """

    owner: Any
    library: str
    dtype: ir.DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int
    place: MemoryPlace = HOST
    writable: bool = True
    keeps: Any = None  # what else the memory's life depends on
    stream: int | None = None

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def span_bytes(self) -> int:
        """From the first element to the end of the last."""
        return span(self.shape, self.strides) * self.dtype.bytes

    def array(self) -> NDArray[Any]:
        """A NumPy view of a tensor on the host."""
        return (np.asarray(self.owner) if self.library == "numpy" else self._bits()).view(self.dtype.numpy)

    def _bits(self) -> NDArray[Any]:
        """A view as unsigned integers. For a tensor on a GPU it is good for address arithmetic only."""
        if self.is_empty:
            return np.empty(self.shape, f"u{self.dtype.bytes}")
        interface = {
            "version": 3,
            "data": (self.address, not self.writable),
            "typestr": f"<u{self.dtype.bytes}",
            "shape": self.shape,
            "strides": tuple(stride * self.dtype.bytes for stride in self.strides),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, tensor=self))

    def flattened(self) -> Tensor:
        """A contiguous tensor, as one dimension."""
        owner = np.asarray(self.owner).reshape(-1) if self.library == "numpy" else self.owner
        return replace(self, owner=owner, shape=(span(self.shape, self.strides),), strides=(1,))

    def is_same_view(self, other: Tensor) -> bool:
        return (self.place, self.address, self.dtype, self.shape) == (
            (other.place, other.address, other.dtype, other.shape)
        ) and all(a == b or extent == 1 for a, b, extent in zip(self.strides, other.strides, self.shape))

    def is_reshape_of(self, other: Tensor) -> bool:
        """Whether both are row-major views of the same bytes."""
        is_contiguous = all(same_strides(each.shape, each.strides, ir.row_major(each.shape)) for each in (self, other))
        return is_contiguous and (self.address, self.span_bytes) == (other.address, other.span_bytes)

    def overlaps(self, other: Tensor) -> bool:
        """Whether an element is in both. Interleaved views of one allocation do not overlap."""
        end, other_end = self.address + self.span_bytes, other.address + other.span_bytes
        if self.place != other.place or max(self.address, other.address) >= min(end, other_end):
            return False
        try:
            return bool(np.shares_memory(self._bits(), other._bits(), max_work=_OVERLAP_STEPS))  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements of storage that a view with strides of zero or more reaches over."""
    return 0 if 0 in shape else 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides))


def _dtype(name: str, argument: str) -> ir.DType:
    name = "int8" if name == "float4_e2m1fn_x2" else name  # tensors of 4-bit types are declared by their bytes
    if name not in ir.DTYPES:
        raise ArgumentError("dtype", f"`{argument}` has dtype {name}, which kernels cannot take")
    return ir.DTYPES[name]


def _from_strided(array: Any, argument: str, library: str, address: int, place: MemoryPlace, writable: bool) -> Tensor:
    """For NumPy and CuPy, whose strides count bytes."""
    if not array.dtype.isnative:
        fix = f"pass `{argument}.astype({argument}.dtype.newbyteorder())`"
        raise ArgumentError("dtype", f"`{argument}` is byte-swapped", fix=fix)
    dtype = _dtype(array.dtype.name, argument)
    if any(stride % dtype.bytes and extent > 1 for stride, extent in zip(array.strides, array.shape)):
        message = f"`{argument}` has strides of {array.strides} bytes, which are not whole {dtype} elements"
        raise ArgumentError("stride", message, fix="pass a copy")
    strides = tuple(stride // dtype.bytes for stride in array.strides)
    return Tensor(array, library, dtype, array.shape, strides, address, place, writable)


def held_bytes(tensor: Any) -> int:
    """What the storage of a PyTorch tensor holds, from the tensor's first element on."""
    return tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.element_size()


def _from_torch(torch: Any, tensor: Any, argument: str) -> Tensor:
    dtype = _dtype(str(tensor.dtype).removeprefix("torch."), argument)
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise ArgumentError("stride", f"`{argument}` is not a dense tensor", fix=f"pass `{argument}.to_dense()`")
    if tensor.is_neg():
        raise ArgumentError("stride", f"`{argument}` is a negated view", fix=f"pass `{argument}.resolve_neg()`")
    if not tensor.is_cuda and not tensor.is_cpu:
        raise ArgumentError("device", f"`{argument}` is on {tensor.device}", fix="move it to the CPU or to a GPU")
    place = MemoryPlace("hip" if torch.version.hip else "cuda", tensor.get_device()) if tensor.is_cuda else HOST
    described = Tensor(tensor, "torch", dtype, tuple(tensor.shape), tensor.stride(), tensor.data_ptr(), place)
    if not described.is_empty and held_bytes(tensor) < described.span_bytes:  # as a sharded parameter between its uses
        raise ArgumentError("device", f"`{argument}` has no memory for its elements: its storage was freed or shrunk")
    return described


def _from_dlpack(producer: Any, argument: str) -> Tensor:
    library = "jax" if type(producer).__module__.startswith("jax") else "dlpack"
    if library == "jax" and "Tracer" in type(producer).__name__:
        fix = "call the kernel outside `jax.jit`, or through `jax.pure_callback`"
        raise ArgumentError("type", f"`{argument}` is being traced by JAX, and has no memory yet", fix=fix)
    try:
        device_type, ordinal = producer.__dlpack_device__()
        platform = dlpack.PLATFORMS.get(int(device_type))
        if platform is None:
            raise BufferError(f"it is on a device of type {device_type}")
        place = HOST if platform == "cpu" else MemoryPlace(platform, int(ordinal))
        exported = dlpack.export(producer, platform, current_stream(library, place))
    except Exception as error:
        raise ArgumentError("type", f"`{argument}` cannot be shared through DLPack: {error}") from error
    dtype, writable = _dtype(exported.dtype_name, argument), exported.writable and library != "jax"
    shape, strides, address = exported.shape, exported.strides, exported.address
    return Tensor(producer, library, dtype, shape, strides, address, place, writable, exported.capsule)


def _from_interface(producer: Any, argument: str) -> Tensor:
    """Version 3 of the CUDA Array Interface, as Numba specifies it. Only the driver knows an address's device."""
    from glasstile.runtime import devices

    try:
        given = producer.__cuda_array_interface__
        shape, (address, is_read_only), dtype = tuple(given["shape"]), given["data"], np.dtype(given["typestr"])
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError("type", f"`{argument}` has no usable `__cuda_array_interface__`: {error!r}") from error
    if given.get("mask") is not None:
        raise ArgumentError("type", f"`{argument}` is a masked array", fix="pass its data")
    strides = given.get("strides") or [step * dtype.itemsize for step in ir.row_major(shape)]
    layout = SimpleNamespace(dtype=dtype, shape=shape, strides=tuple(strides))
    place = devices.place_of(address, argument) if address else devices.current_device("cuda").place
    tensor = _from_strided(layout, argument, "interface", address or 0, place, not is_read_only)
    return replace(tensor, owner=producer, stream=given.get("stream"))


def describe(value: Any, argument: str = "a tensor") -> Tensor | None:
    """`None` if `value` is no tensor. Errors call it `argument`."""
    if isinstance(value, np.ndarray):
        return _from_strided(value, argument, "numpy", value.ctypes.data, HOST, value.flags.writeable)
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and isinstance(value, torch.Tensor):
        try:
            return _from_torch(torch, value, argument)
        except (RuntimeError, ValueError) as error:  # it is a placeholder, as under `torch.vmap` or in a lazy module
            raise ArgumentError("type", f"`{argument}` has no memory of its own: {error}") from None
    if cupy is not None and isinstance(value, cupy.ndarray):
        place = MemoryPlace("hip" if cupy.cuda.runtime.is_hip else "cuda", value.device.id)
        return _from_strided(value, argument, "cupy", value.data.ptr, place, True)
    if hasattr(type(value), "__dlpack__"):
        return _from_dlpack(value, argument)
    return _from_interface(value, argument) if _has_interface(value) else None


def _has_interface(value: Any) -> bool:
    name = "__cuda_array_interface__"
    return hasattr(type(value), name) or (not isinstance(value, type) and name in getattr(value, "__dict__", ()))


def is_tensor(value: Any) -> bool:
    """Whether `describe` takes `value` for one. It asks nothing of the value's library."""
    return hasattr(type(value), "__dlpack__") or _has_interface(value)


def leader_of(tensors: Iterable[Tensor]) -> Tensor | None:
    """The one whose library, device and stream a call follows: the first on a GPU, or else the first."""
    return min(tensors, key=lambda tensor: tensor.place == HOST, default=None)


def nothing(dtype: ir.DType, like: Tensor | None) -> Tensor:
    """An empty tensor in the library and the place of `like`, for an argument that was left out."""
    if like is None or like.library == "numpy":
        return Tensor(np.empty(0, dtype.numpy), "numpy", dtype, (0,), (1,), 0)
    return replace(like, dtype=dtype, shape=(0,), strides=(1,), address=0)


def torch_stand_in() -> Tensor | None:
    """If PyTorch is in use, an empty tensor on its current GPU, or else on the host."""
    torch = sys.modules.get("torch")
    return describe(torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu")) if torch else None


def current_stream(library: str, place: MemoryPlace) -> int:
    """The stream that the caller's work is on. A library that has no such notion follows PyTorch, if that is in use."""
    if place == HOST:
        return 0
    if library == "cupy":
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(place.ordinal):
            return int(cupy.cuda.get_current_stream().ptr)
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return int(torch._C._cuda_getCurrentRawStream(place.ordinal))
    return 0


def _empty(name: str, dtype: ir.DType, shape: tuple[int, ...], strides: tuple[int, ...], like: Tensor | None) -> Any:
    library, place = (like.library, like.place) if like else ("numpy", HOST)
    strides_bytes = tuple(stride * dtype.bytes for stride in strides)
    if like is not None and library == "torch":
        torch = sys.modules["torch"]
        array = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=like.owner.device)
    elif library == "cupy":
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(place.ordinal):
            array = cupy.ndarray(shape, dtype.numpy, cupy.empty(span(shape, strides), dtype.numpy).data, strides_bytes)
    elif like is not None and hasattr(like.owner, "__array_namespace__") and library != "numpy":
        namespace = like.owner.__array_namespace__()
        array = namespace.empty(shape, dtype=getattr(namespace, dtype, dtype.numpy), device=like.owner.device)
    elif place != HOST:
        message = f"the output `{name}` cannot be allocated by the library of the inputs"
        raise ArgumentError("type", message, fix="compile without `out_idx`, and pass the output in")
    elif strides == ir.row_major(shape) or 0 in shape:
        array = np.empty(shape, dtype.numpy)
    else:
        array = np.ndarray(shape, dtype.numpy, np.empty(span(shape, strides) * dtype.bytes, np.uint8), 0, strides_bytes)
    return array


def allocate(
    name: str, dtype: ir.DType, shape: tuple[int, ...], strides: tuple[int, ...], like: Tensor | None
) -> Tensor:
    """An uninitialised tensor in the library and the place of `like`, or else a NumPy array."""
    try:
        array = _empty(name, dtype, shape, strides, like)
    except (MemoryError, ValueError, RuntimeError) as error:
        if like is not None and like.place != HOST:  # callers catch their library's own error for a full GPU
            raise
        raise ArgumentError("size", f"`{name}` of shape {shape} cannot be allocated", notes=[str(error)]) from None
    tensor = describe(array, name)
    assert tensor is not None
    if tensor.dtype != dtype or not same_strides(shape, tensor.strides, strides):
        message = f"the library of the inputs cannot make the output `{name}`, of {dtype} with strides {strides}"
        raise ArgumentError("type", message, fix="pass PyTorch, CuPy or NumPy arrays")
    if tensor.writable:
        return tensor
    # Nobody else has seen this array yet, so it may be filled even where arrays are immutable.
    return Tensor(array, tensor.library, dtype, shape, strides, tensor.address, tensor.place, True, tensor.keeps)


def same_strides(shape: Sequence[int], a: Sequence[int], b: Sequence[int]) -> bool:
    """Strides that no index is ever multiplied by do not count."""
    return 0 in shape or all(x == y or extent == 1 for x, y, extent in zip(a, b, shape))
