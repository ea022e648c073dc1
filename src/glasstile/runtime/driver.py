"""The CUDA driver API and the HIP runtime's module API through ctypes. They differ in little but their spelling.

Calls have no `argtypes`, which would cost more than a launch's other work together. So every argument that is not a
C `int` must be passed as a ctypes value.
"""

from __future__ import annotations

import ctypes
import os
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_uint, c_uint32, c_uint64, c_void_p
from typing import Any, ClassVar

from glasstile.diagnostics import Error
from glasstile.runtime.plan import LaunchPlan, MapPlan
from glasstile.runtime.toolchains import nvidia_libraries

TENSOR_MAP_BYTES = 128
TENSOR_MAP_ALIGNMENT = 128  # cuda.h asks for 64 up to CUDA 12, and 128 since
USE_SIMULATOR = 'or run on the CPU in the simulator, with target="sim"'

_ADVICE = {  # by CUresult; hipError_t has the same numbers for those that it shares
    (2,): "the GPU's memory is full; free some, such as with `torch.cuda.empty_cache()`",
    (3,): 'a GPU cannot be used after a fork; start worker processes with "spawn"',
    (34,): "the library that was found is a toolkit's stub; take its `stubs` folder out of LD_LIBRARY_PATH",
    (46,): "the GPU is in exclusive mode, and another process holds it",
    (100,): "check `CUDA_VISIBLE_DEVICES` or `HIP_VISIBLE_DEVICES`, and that a container is given the GPU",
    (700, 710, *range(714, 720)): 'this or an earlier kernel faulted; the simulator finds the line: target="sim:CHIP"',
    (701,): "a block needs more registers than a multiprocessor has; use fewer threads",
    (702,): "a kernel ran for longer than a GPU that drives a display allows; split it, or use another GPU",
    (720,): "`T.sync_grid` needs every block to be resident at once, so launch fewer",
    (803,): "the driver's library and its kernel module differ in version; restart the machine after an upgrade",
    (804,): "this GPU cannot use CUDA's forward-compatibility library; take `cuda/compat` off the library path",
    tuple(range(900, 909)): "a graph is being captured; pass GPU tensors, and launch on the capturing stream",
}

Invocation = tuple[Callable[..., int], tuple[Any, ...]]  # a driver function, and arguments that are ready for it


class Driver(ABC):
    """`SPELLINGS` has the functions whose names differ from ours by more than `PREFIX`."""

    PLATFORM: ClassVar[str]
    PREFIX: ClassVar[str]
    SPELLINGS: ClassVar[dict[str, str]]
    SM_COUNT_ATTRIBUTE: ClassVar[int]
    INSTALL: ClassVar[str]

    def __init__(self) -> None:
        self.library = self._open()
        self.device_count = 0
        try:
            self.call("Init", 0)
            self.device_count = self.query("DeviceGetCount", c_int)
        except Error as error:
            message = f"the {self.PLATFORM.upper()} driver finds no usable GPU: {error.message}"
            raise self._missing(message, error.fix) from None
        if not self.device_count:
            raise self._missing(f"the {self.PLATFORM.upper()} driver finds no GPU")

    def _missing(self, message: str, fix: str = "") -> Error:
        return Error("no_gpu", message, fix=f"{fix or self.INSTALL}, {USE_SIMULATOR}")

    def _open(self) -> ctypes.CDLL:
        names = self.library_names()
        for name in names:
            try:
                return ctypes.CDLL(name)
            except OSError:
                continue
        raise self._missing(f"there is no {self.PLATFORM.upper()} driver: {names[0]} cannot be loaded")

    def function(self, name: str) -> Any:
        spelling = self.PREFIX + self.SPELLINGS.get(name, name)
        try:
            return getattr(self.library, spelling)
        except AttributeError:
            raise Error("old_driver", f"the driver is too old: it has no `{spelling}`", fix=self.INSTALL) from None

    def check(self, status: int, action: str) -> None:
        if status:
            raise self.failure(status, f"{action} failed with {self.error_name(status)} ({status})")

    def call(self, name: str, *args: Any) -> None:
        function = self.function(name)
        self.check(function(*args), function.__name__)

    def query(self, name: str, result_type: Any, *args: Any) -> Any:
        """For the functions whose first argument receives their result."""
        result = result_type()
        self.call(name, byref(result), *args)
        return result.value

    def attribute(self, attribute: int, ordinal: int) -> int:
        return self.query("DeviceGetAttribute", c_int, attribute, self.query("DeviceGet", c_int, ordinal))

    def device_name(self, ordinal: int) -> str:
        name = ctypes.create_string_buffer(256)
        self.call("DeviceGetName", name, len(name), self.query("DeviceGet", c_int, ordinal))
        return name.value.decode()

    def is_capturing(self, stream: int) -> bool:
        status = c_int()
        self.call("StreamIsCapturing", c_void_p(stream), byref(status))
        return bool(status.value)

    def failure(self, status: int, message: str) -> Error:
        """Return the error for a driver's status, with a fix where one is known."""
        return Error("driver", message, fix=next((fix for codes, fix in _ADVICE.items() if status in codes), ""))

    @abstractmethod
    def library_names(self) -> list[str]: ...

    @abstractmethod
    def error_name(self, status: int) -> str: ...

    @abstractmethod
    def architecture(self, ordinal: int) -> str: ...

    @abstractmethod
    def current_ordinal(self) -> int | None:
        """The device that this thread's calls go to now."""

    @abstractmethod
    def using(self, ordinal: int) -> AbstractContextManager[None]:
        """Send this thread's calls to a device, and afterwards to where they went before."""

    @abstractmethod
    def entry(self, module: int, name: str, launch: LaunchPlan) -> c_void_p:
        """A module's kernel, ready for that launch's shared memory."""

    @abstractmethod
    def invocation(
        self, entry: c_void_p, launch: LaunchPlan, grid: Sequence[int], stream: int, parameters: Any
    ) -> Invocation:
        """`parameters` is a ctypes array of the address of each of the kernel's parameters."""


class Cuda(Driver):
    """Works in each device's primary context, which the CUDA runtime, and so PyTorch, CuPy and JAX, use too."""

    PLATFORM, PREFIX = "cuda", "cu"
    SPELLINGS: ClassVar[dict[str, str]] = {
        name: f"{name}_v2"
        for name in (
            *("MemAlloc", "MemFree", "MemcpyHtoD", "MemcpyDtoH", "MemcpyDtoDAsync"),
            *("CtxPushCurrent", "CtxPopCurrent", "EventDestroy", "MemHostGetDevicePointer"),
        )
    }
    SM_COUNT_ATTRIBUTE = 16
    INSTALL = "install an NVIDIA driver of version 525 or newer"

    _REFUSED_CODE = (36, 200, 209, 222)  # CALL_REQUIRES_NEWER_DRIVER, INVALID_IMAGE, NO_BINARY_FOR_GPU, UNSUPPORTED_PTX
    _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute
    _LIMITS: ClassVar[dict[str, int]] = {  # the CUdevice_attribute for each field of `Chip`
        **{"shared_bytes_per_block": 97, "shared_bytes_per_sm": 81, "reserved_shared_bytes": 111},
        **{"threads_per_sm": 39, "blocks_per_sm": 106, "registers_per_sm": 82},
    }
    MAX_DYNAMIC_SHARED_SIZE_BYTES, PREFERRED_SHARED_MEMORY_CARVEOUT = 8, 9  # CUfunction_attribute
    _SHARED_BYTES_BY_DEFAULT = 48 * 1024
    _CONFIG = struct.Struct("@7IPPI0P")  # CUlaunchConfig: grid, block, shared bytes, stream, attributes, their count
    PROGRAMMATIC_STREAM_SERIALIZATION = 6  # CUlaunchAttributeID
    DEPENDENT_LAUNCH_VERSION = 12030  # an older driver cannot capture such a launch in a graph
    _EARLY_START = (c_uint64 * 9)(PROGRAMMATIC_STREAM_SERIALIZATION, 1)  # CUlaunchAttribute: the id, then the value
    MAP_TYPES: ClassVar[dict[str, int]] = {  # CUtensorMapDataType; one-byte types are UINT8, which is 0
        **{"int16": 1, "uint16": 1, "uint32": 2, "int32": 3, "uint64": 4, "int64": 5},
        **{"float16": 6, "float32": 7, "float64": 8, "bfloat16": 9},
    }
    SWIZZLES = (0, 32, 64, 128)  # CUtensorMapSwizzle, by position
    L2_PROMOTION_128B = 2
    # Up to this version, drivers set a bit that is wrong for a small tensor. CUTLASS and Triton clear it too.
    SMALL_MAP_VERSION, SMALL_MAP_BYTES, SMALL_MAP_BIT = 13010, 128 * 1024, 64 + 21
    SMALL_MAP_CAPABILITY = 100  # earlier chips have run with the bit as it is

    def __init__(self) -> None:
        super().__init__()
        self._contexts: dict[int, c_void_p] = {}
        self._launch, self._get_device = self.function("LaunchKernelEx"), self.function("CtxGetDevice")
        self._overlaps = self.query("DriverGetVersion", c_int) >= self.DEPENDENT_LAUNCH_VERSION

    def library_names(self) -> list[str]:
        return [nvidia_libraries.DRIVER]

    def error_name(self, status: int) -> str:
        name = c_char_p()
        self.function("GetErrorName")(status, byref(name))
        return (name.value or b"an unknown error").decode()

    def failure(self, status: int, message: str) -> Error:
        if status in self._REFUSED_CODE:
            major, minor = divmod(self.query("DriverGetVersion", c_int) // 10, 100)
            if major < (needed := nvidia_libraries.nvrtc_version()[0]):
                problem = f"the driver serves CUDA {major}.{minor}, and the kernel needs CUDA {needed}"
                fix = "run `pip install nvidia-cuda-nvrtc-cu12` and leave GLASSTILE_NVRTC unset, or " * (major == 12)
                fix += f"install a driver of version {525 if needed == 12 else 580} or newer, {USE_SIMULATOR}"
                return Error("old_driver", problem, notes=[message], fix=fix)
        return super().failure(status, message)

    def architecture(self, ordinal: int) -> str:
        major, minor = (self.attribute(each, ordinal) for each in (self._CAPABILITY_MAJOR, self._CAPABILITY_MINOR))
        return f"sm_{major}{minor}"

    def limits(self, ordinal: int) -> dict[str, Any]:
        """The fields of `Chip` that the driver knows for a device."""
        found = {}
        for field, attribute in self._LIMITS.items():
            with suppress(Error):
                found[field] = self.attribute(attribute, ordinal)
        return found

    def current_ordinal(self) -> int | None:
        device = c_int()
        return None if self._get_device(byref(device)) else device.value

    @contextmanager
    def using(self, ordinal: int) -> Iterator[None]:
        if ordinal not in self._contexts:
            device = self.query("DeviceGet", c_int, ordinal)
            self._contexts[ordinal] = c_void_p(self.query("DevicePrimaryCtxRetain", c_void_p, device))
        if self.query("CtxGetCurrent", c_void_p) is None and self.device_count == 1:
            self.call("CtxSetCurrent", self._contexts[ordinal])  # for good, as the runtime does in a new thread
        self.call("CtxPushCurrent", self._contexts[ordinal])
        try:
            yield
        finally:
            self.function("CtxPopCurrent")(byref(c_void_p()))

    def entry(self, module: int, name: str, launch: LaunchPlan) -> c_void_p:
        entry = c_void_p(self.query("ModuleGetFunction", c_void_p, c_void_p(module), name.encode()))
        if launch.shared_bytes > self._SHARED_BYTES_BY_DEFAULT // 2:  # static shared memory counts against it too
            self.call("FuncSetAttribute", entry, self.MAX_DYNAMIC_SHARED_SIZE_BYTES, launch.shared_bytes)
        if launch.carveout is not None:
            self.call("FuncSetAttribute", entry, self.PREFERRED_SHARED_MEMORY_CARVEOUT, launch.carveout)
        return entry

    def invocation(
        self, entry: c_void_p, launch: LaunchPlan, grid: Sequence[int], stream: int, parameters: Any
    ) -> Invocation:
        shape = (*grid, launch.threads, 1, 1, launch.shared_bytes)
        if launch.cooperative:
            return self.function("LaunchCooperativeKernel"), (entry, *map(c_uint, shape), c_void_p(stream), parameters)
        attributes = (ctypes.addressof(self._EARLY_START), 1) if launch.dependent and self._overlaps else (0, 0)
        return self._launch, (self._CONFIG.pack(*shape, stream, *attributes), entry, parameters, None)

    def tensor_map(
        self, plan: MapPlan, address: int, extents: Sequence[int], strides_bytes: Sequence[int], capability: int
    ) -> bytes:
        storage = ctypes.create_string_buffer(TENSOR_MAP_BYTES + TENSOR_MAP_ALIGNMENT)
        start = ctypes.addressof(storage) + -ctypes.addressof(storage) % TENSOR_MAP_ALIGNMENT
        rank = len(extents)
        box: tuple[Any, ...] = ((c_uint32 * rank)(*plan.box), (c_uint32 * rank)(*[1] * rank))
        if (pixels := plan.pixels) is not None:
            corners = ((c_int * (rank - 2))(*each) for each in (pixels.lower, pixels.upper))
            box = (*corners, *plan.box[:2], (c_uint32 * rank)(1, *pixels.strides, 1))
        self.call(
            "TensorMapEncodeIm2col" if pixels else "TensorMapEncodeTiled",
            c_void_p(start),
            self.MAP_TYPES.get(plan.dtype, 0),
            rank,
            c_void_p(address),
            (c_uint64 * rank)(*extents),
            (c_uint64 * rank)(*strides_bytes),
            *box,
            0,  # not interleaved
            self.SWIZZLES.index(plan.swizzle_bytes),
            self.L2_PROMOTION_128B,
            0,  # zero past the edge
        )
        encoded = bytearray(ctypes.string_at(start, TENSOR_MAP_BYTES))
        last_byte = sum((extent - 1) * stride for extent, stride in zip(extents, (plan.dtype.bytes, *strides_bytes)))
        is_small = capability >= self.SMALL_MAP_CAPABILITY and last_byte + 1 < self.SMALL_MAP_BYTES
        if is_small and self.query("DriverGetVersion", c_int) <= self.SMALL_MAP_VERSION:
            encoded[self.SMALL_MAP_BIT // 8] &= ~(1 << self.SMALL_MAP_BIT % 8)
        return bytes(encoded)


class Hip(Driver):
    PLATFORM, PREFIX = "hip", "hip"
    SPELLINGS: ClassVar[dict[str, str]] = {
        **{"DeviceGetCount": "GetDeviceCount", "MemAlloc": "Malloc", "MemFree": "Free"},
        "MemHostGetDevicePointer": "HostGetDevicePointer",
    }
    SM_COUNT_ATTRIBUTE = 63
    INSTALL = "install ROCm 6 or newer"

    _PROPERTIES_BYTES = 8192  # room for any version of hipDeviceProp_t
    _ARCHITECTURE_OFFSET = 1160  # of gcnArchName in hipDeviceProp_tR0600

    def library_names(self) -> list[str]:
        """A runtime that is loaded already, such as the copy in PyTorch's wheel, is found by its versioned name."""
        names = ["libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6"]
        loaded = [name for name in names if _is_loaded(name)]
        return [*loaded, *names, os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib", names[0])]

    def error_name(self, status: int) -> str:
        function = self.function("GetErrorName")
        function.restype = c_char_p
        return (function(status) or b"an unknown error").decode()

    def architecture(self, ordinal: int) -> str:
        properties = ctypes.create_string_buffer(self._PROPERTIES_BYTES)
        self.call("GetDevicePropertiesR0600", properties, ordinal)
        return ctypes.string_at(ctypes.addressof(properties) + self._ARCHITECTURE_OFFSET).decode().partition(":")[0]

    def current_ordinal(self) -> int | None:
        return self.query("GetDevice", c_int)

    @contextmanager
    def using(self, ordinal: int) -> Iterator[None]:
        before = self.current_ordinal()
        self.call("SetDevice", ordinal)
        try:
            yield
        finally:
            self.function("SetDevice")(before)

    def entry(self, module: int, name: str, launch: LaunchPlan) -> c_void_p:
        return c_void_p(self.query("ModuleGetFunction", c_void_p, c_void_p(module), name.encode()))

    def invocation(
        self, entry: c_void_p, launch: LaunchPlan, grid: Sequence[int], stream: int, parameters: Any
    ) -> Invocation:
        args = (entry, *map(c_uint, (*grid, launch.threads, 1, 1, launch.shared_bytes)), c_void_p(stream), parameters)
        if launch.cooperative:
            return self.function("ModuleLaunchCooperativeKernel"), args
        return self.function("ModuleLaunchKernel"), (*args, None)


def _is_loaded(name: str) -> bool:
    try:
        return hasattr(os, "RTLD_NOLOAD") and bool(ctypes.CDLL(name, os.RTLD_NOLOAD))
    except OSError:
        return False
