"""Lets a script that asks PyTorch for a GPU run on the CPU.

Functions are replaced, and no `TorchFunctionMode` is used, since a mode holds neither in other threads nor inside
`backward()`.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from importlib import import_module
from types import ModuleType
from typing import Any

from glasstile.compat import placement, torch_cuda
from glasstile.compat.torch_cuda import constantly, nothing
from glasstile.diagnostics import Error

_FACTORIES = (
    *("arange", "as_tensor", "asarray", "empty", "empty_like", "empty_permuted", "empty_strided", "eye", "full"),
    *("full_like", "linspace", "logspace", "normal", "ones", "ones_like", "rand", "rand_like", "randint"),
    *("randint_like", "randn", "randn_like", "randperm", "scalar_tensor", "tensor", "tril_indices", "triu_indices"),
    *("zeros", "zeros_like", "hann_window", "hamming_window", "bartlett_window", "blackman_window", "kaiser_window"),
    *("sparse_coo_tensor", "sparse_csr_tensor", "sparse_csc_tensor", "sparse_bsr_tensor"),
)
_TENSOR_FACTORIES = ("new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros")
_MARKERS = ("mark", "range_push", "range_pop", "range_start", "range_end")
_MARK = "_glasstile_on_gpu"  # on a storage that the script believes to be on a GPU


def _names_gpu(device: Any) -> bool:
    if isinstance(device, str):
        return device.partition(":")[0] == "cuda"
    return type(device) is int or getattr(device, "type", None) == "cuda"


def _host(device: Any) -> Any:
    return "cpu" if _names_gpu(device) else device


def _is_dense(tensor: Any) -> bool:
    """Other tensors have no storage of their own."""
    return str(tensor.layout) == "torch.strided"


def _marked(tensor: Any) -> Any:
    if _is_dense(tensor):
        setattr(tensor.untyped_storage(), _MARK, True)
    return tensor


def _is_marked(tensor: Any) -> bool:
    return _is_dense(tensor) and hasattr(tensor.untyped_storage(), _MARK)


def _factory(make: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(make)
    def on_host(*args: Any, **keywords: Any) -> Any:
        keywords.pop("pin_memory", None)
        if not _names_gpu(keywords.get("device")):
            return make(*args, **keywords)
        return _marked(make(*args, **{**keywords, "device": "cpu"}))

    return on_host


def _for_scripts(pretended: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch itself and glasstile get the truth, since they would go on to use the GPU."""

    def answer(*args: Any, **keywords: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        return (real if caller in ("torch", "glasstile") else pretended)(*args, **keywords)

    return answer


def _devices_say_cuda() -> bool:
    said = os.environ.get("GLASSTILE_TENSOR_DEVICE", "").strip().lower() or "cpu"
    if said not in ("cpu", "cuda"):
        raise Error("option", f'GLASSTILE_TENSOR_DEVICE is "cpu" or "cuda", not {said!r}')
    return said == "cuda"


def _moves(torch: Any) -> dict[str, Any]:
    """A move between the host and the GPU makes a copy, so a kernel's writes do not reach the original."""
    real_to, real_is_cuda = torch.Tensor.to, torch.Tensor.is_cuda.__get__
    real_device, pretended = torch.Tensor.device.__get__, torch.device("cuda", 0)

    def to(tensor: Any, *args: Any, **keywords: Any) -> Any:
        device = args[0] if args and "device" not in keywords else keywords.get("device")
        to_gpu = _names_gpu(device)
        if not to_gpu and not (isinstance(device, str) and device == "cpu"):
            return real_to(tensor, *args, **keywords)
        keywords.pop("device", None)
        moved = real_to(tensor, "cpu", *args[1:], **keywords)
        if device is pretended:  # another tensor's device, which is this one's too
            return moved
        if moved is tensor and _is_marked(tensor) != to_gpu:
            moved = tensor.clone()
        return _marked(moved) if to_gpu else moved

    def cuda(tensor: Any, device: Any = None, non_blocking: bool = False, **keywords: Any) -> Any:
        return to(tensor, "cuda", **keywords)

    def cpu(tensor: Any, **keywords: Any) -> Any:
        return to(tensor, "cpu", **keywords)

    def device_of(tensor: Any) -> Any:
        return pretended if tensor.is_cpu else real_device(tensor)

    return {
        **({"device": property(_for_scripts(device_of, real_device))} if _devices_say_cuda() else {}),
        **{"to": to, "cuda": cuda, "cpu": cpu},
        "pin_memory": lambda tensor, device=None: tensor,
        "is_pinned": _for_scripts(constantly(True), torch.Tensor.is_pinned),
        "get_device": _for_scripts(constantly(0), torch.Tensor.get_device),
        "record_stream": nothing,
        "is_cuda": property(_for_scripts(lambda tensor: True, real_is_cuda)),
    }


def _torch_functions(torch: Any) -> dict[str, Any]:
    load = torch.load

    class AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, cls.__base__)

    class Generator(torch.Generator, metaclass=AnyGenerator):  # type: ignore[misc,name-defined]
        def __new__(cls, device: Any = "cpu") -> Any:
            return super().__new__(cls, _host(device))

    def load_on_host(file: Any, map_location: Any = None, *args: Any, **keywords: Any) -> Any:
        return load(file, _host(map_location or "cpu"), *args, **keywords)

    return {
        **{name: _factory(getattr(torch, name)) for name in _FACTORIES},
        "load": load_on_host,
        "Generator": Generator,
    }


def _replace(undo: ExitStack, owner: Any, replacements: dict[str, Any]) -> None:
    for name, value in replacements.items():
        if name in vars(owner):
            undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            undo.callback(delattr, owner, name)
        setattr(owner, name, value)


def _with_host_device(start: Callable[..., None]) -> Callable[..., None]:
    """The constructor of something that takes a device, or the type of one, first."""

    def on_host(self: Any, *args: Any, **keywords: Any) -> None:
        named = {name: _host(value) if name.startswith("device") else value for name, value in keywords.items()}
        start(self, *map(_host, args[:1]), *args[1:], **named)

    return on_host


def _operators_on_host(register: Callable[..., None]) -> Callable[..., None]:
    """An operator's implementation for CUDA serves the CPU, unless the CPU was given one first."""
    served = set()

    def impl(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **keywords: Any) -> None:
        if library.ns != "aten" and (dispatch_key or library.dispatch_key) in ("CPU", "CUDA"):
            if (library, op_name) in served:
                return
            served.add((library, op_name))
            dispatch_key = "CPU"
        register(library, op_name, fn, dispatch_key, **keywords)

    return impl


@contextmanager
def _nvtx_range(*args: Any, **keywords: Any) -> Iterator[None]:
    yield


def _pretend_version(undo: ExitStack, version: ModuleType) -> None:
    """`torch.version.cuda` is that of the device compiler, or `None` for an AMD chip."""
    real = version.cuda
    answer = _for_scripts(lambda _: placement.cuda_version(), lambda _: real)
    undo.callback(setattr, version, "__class__", type(version))
    version.__class__ = type("module", (ModuleType,), {"cuda": property(answer)})


@contextmanager
def cuda_on_host(torch: Any) -> Iterator[None]:
    # PyTorch remembers which functions follow the default device. It must see the real ones.
    defaults = import_module("torch.utils._device")
    defaults._device_constructors()
    answers = torch_cuda.functions(torch)
    methods = {name: _factory(getattr(torch.Tensor, name)) for name in _TENSOR_FACTORIES}
    with ExitStack() as undo:
        _replace(undo, torch, _torch_functions(torch))
        _replace(undo, torch.Tensor, methods | _moves(torch))
        for owner in (defaults.DeviceContext, torch.autocast):  # the first is behind `with torch.device(...)`
            _replace(undo, owner, {"__init__": _with_host_device(owner.__init__)})
        for owner in filter(None, (torch.cuda, getattr(torch, "accelerator", None))):
            present = answers.keys() & vars(owner).keys()
            _replace(undo, owner, {name: _for_scripts(answers[name], getattr(owner, name)) for name in present})
        _replace(undo, torch.cuda, torch_cuda.shared_with_pytorch(torch))
        _replace(undo, torch.cuda.nvtx, dict.fromkeys(_MARKERS, nothing) | {"range": _nvtx_range})
        _replace(undo, torch.cuda.profiler, dict.fromkeys(("start", "stop"), nothing))
        _replace(undo, torch._C, {"_cuda_getCurrentRawStream": constantly(0)})
        _replace(undo, torch.library.Library, {"impl": _operators_on_host(torch.library.Library.impl)})
        _pretend_version(undo, torch.version)
        yield
