"""TileLang's host functions that have no counterpart of the same form in glasstile."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from functools import partial, wraps
from importlib import import_module
from itertools import takewhile
from typing import Any

import glasstile.language as T
from glasstile import ir, profiler
from glasstile.api import compiler, decorator
from glasstile.api.kernel import JITKernel as Kernel
from glasstile.compat import placement
from glasstile.compat.targets import Target, determine_target
from glasstile.compat.tvm import PassContext
from glasstile.diagnostics import Error
from glasstile.kernels.compile import hooks
from glasstile.language.frontend.program import PrimFunc, with_sizes
from glasstile.language.tracer.absent import Missing, lacking
from glasstile.language.tracer.tracing import error
from glasstile.runtime import cache

_CHUNK_BYTES, _LINE_BYTES = 16, 128  # what one thread moves at once, and one pass over all banks


def jit(func: Any = None, *, target: Any = None, **options: Any) -> Any:
    with suppress(Error):  # a library may have kernels for other chips; calling one of those is the error
        target = placement.target_for(target)
    return decorator.jit(func, target=target, **options)


def compile(
    func: Any = None,
    out_idx: Any = None,
    execution_backend: Any = None,
    target: Any = None,
    target_host: Any = None,
    verbose: Any = None,
    pass_configs: Any = None,
    compile_flags: Any = None,
    **options: Any,
) -> Kernel:
    """`gt.compile`, with the parameters in TileLang's order."""
    where = placement.target_for(Target.current() if target in (None, "auto") else target)
    return compiler.compile(func, out_idx, where, pass_configs, compile_flags=compile_flags, **options)


def par_compile(
    funcs: Iterable[Any],
    *args: Any,
    num_workers: int | None = None,
    ignore_error: bool = False,
    executor: Any = None,
    **options: Any,
) -> list[Kernel | None]:
    """Compiles in threads of its own. An ignored failure gives `None`."""

    def one(func: Any) -> Kernel | None:
        with suppress(*[Error] * ignore_error):
            return compile(func, *args, **options)
        return None

    with ThreadPoolExecutor(num_workers) as pool:
        started = [pool.submit(copy_context().run, one, func) for func in funcs]
    return [each.result() for each in started]


class _CompilesWhenCalled(type):
    def __call__(cls, *args: Any, **keywords: Any) -> Kernel:
        return compile(*args, **keywords)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Kernel)

    def __getitem__(cls, parameters: Any) -> type:
        return cls


class JITKernel(metaclass=_CompilesWhenCalled):
    """The class of kernels. In TileLang, making one compiles a function."""

    from_tilelang_function = staticmethod(compile)


def cached(func: Any = None, out_idx: Any = None, *args: Any, **options: Any) -> Kernel:
    return compile(func, out_idx, **options)


class Lowered:
    """What `tilelang.lower` gives. It has the device source, and no TVM modules."""

    device_mod = host_mod = rt_mod = Missing("IRModule", "`tilelang.compile(func).stages` has every stage")

    __getattr__ = lacking({}, "CompiledArtifact")

    def __init__(self, func_or_mod: Any, target: Any = "auto", *further: Any, **without_effect: Any) -> None:
        kernel = compiler.compile(func_or_mod, None, determine_target(target), PassContext.current().config)
        self.kernel_source, self.params = kernel.get_kernel_source(), kernel.params
        self.target = determine_target(target)


def do_bench(*args: Any, **options: Any) -> Any:
    """`gt.do_bench`. TileLang has `backend` in the seventh place, where it once had `fast_flush`."""
    if len(args) > 6 and isinstance(args[6], str):
        args = (*args[:6], True, *args[6:])
    return profiler.do_bench(*args, **options)


def clear_cache() -> None:
    """Nothing in the cache can be stale, since its keys cover all that a kernel is built from."""


class CacheState:
    enable, disable = staticmethod(cache.enable_cache), staticmethod(cache.disable_cache)
    is_enabled = staticmethod(cache.is_enabled)


def cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def synchronize(device: Any = None) -> None:
    if not placement.tensors_on_host():
        import_module("torch").cuda.synchronize(device)


def current_device() -> int:
    return 0 if placement.tensors_on_host() else int(import_module("torch").cuda.current_device())


def apply_simplify(stmt: PrimFunc, inline_let: bool = False) -> PrimFunc:
    """Drop the tensor parameters that no statement uses. The rest of what TileLang's does always happens."""
    program = stmt.program
    used = {each.root for kernel in program.kernels for each in kernel.buffers}
    kept = [
        at
        for at, each in enumerate(program.params)
        if not isinstance(each, ir.Buffer) or each in used or at in program.outputs
    ]
    params, outputs = tuple(program.params[at] for at in kept), tuple(map(kept.index, program.outputs))
    return replace(stmt, program=with_sizes(replace(program, params=params, outputs=outputs)))


def simplify_prim_func(func: Callable[..., PrimFunc]) -> Callable[..., PrimFunc]:
    return wraps(func)(lambda *args, **keywords: apply_simplify(func(*args, **keywords)))


def _callback(register: Callable[..., Any], func: Any = None, override: bool = True) -> Any:
    if callable(func):
        return register(func, override)
    return partial(register, override=override if func is None else func)


cuda_postproc_callback = partial(_callback, hooks.register_cuda_postproc)
hip_postproc_callback = partial(_callback, hooks.register_hip_postproc)


def fp8_type(fp8_format: str = "e4m3", device: Any = None) -> T.dtype:
    if fp8_format not in ("e4m3", "e5m2"):
        raise error("dtype", f'an fp8 format is "e4m3" or "e5m2", not {fp8_format!r}')
    return T.dtype(f"float8_{fp8_format}{'fnuz' * (placement.chip().vendor == 'amd')}")


def torch_fp8_type(fp8_format: str = "e4m3", device: Any = None) -> Any:
    return fp8_type(fp8_format).as_torch()


def torch_type(spelling: Any) -> Any:
    return T.dtype(spelling).as_torch()


class TypeNames:
    """From a PyTorch dtype to its name."""

    def __getitem__(self, dtype: Any) -> str:
        return str(T.dtype(dtype))


def tensor_supply(supply_type: Any = None) -> Callable[[Any], Any]:
    """A function that makes a PyTorch tensor for one of the parameters that a `supply_prog` is given."""
    kinds = profiler.TensorSupplyType

    def make(param: Any) -> Any:
        torch, dtype = import_module("torch"), T.dtype(param.dtype)
        values = torch.empty(tuple(param.shape), device="cuda")
        if supply_type in (kinds.Zero, kinds.One):
            values.fill_(supply_type is kinds.One)
        elif supply_type in (kinds.Integer, None) or not dtype.is_float:
            values.random_(-2 if dtype.is_float or dtype.kind == "int" else 0, 3)
        elif supply_type in (kinds.Normal, kinds.Randn):
            values.normal_(-1 if supply_type is kinds.Normal else 0)
        else:
            values.uniform_(-1, 1)
        return values.to(dtype.as_torch())

    return make


def any_swizzle(buffer: Any, *args: Any, **keywords: Any) -> Any:
    return T.make_swizzled_layout(buffer)


def swizzled_position(row: Any, column: Any, row_size: int, dtype: Any, swizzle_bytes: Any = None) -> tuple[Any, Any]:
    """Where an element goes so that eight rows' 16-byte chunks fall into different banks."""
    per_chunk = _CHUNK_BYTES // T.dtype(dtype).bytes
    row_bytes = row_size * T.dtype(dtype).bytes
    width_bytes = swizzle_bytes or min(row_bytes & -row_bytes, _LINE_BYTES)
    if width_bytes <= _CHUNK_BYTES:
        return row, column
    turn = row // (_LINE_BYTES // width_bytes) % (width_bytes // _CHUNK_BYTES)
    return row, ((column // per_chunk) ^ turn) * per_chunk + column % per_chunk


def mma_shape(dtype: Any) -> tuple[int, int, int]:
    """The tile of two `mma.sync` instructions, side by side."""
    return 16, 16, 32 if T.dtype(dtype).bits == 8 else 16


def matrix_8x8(transposed: bool) -> T.Fragment:
    """How a warp holds one matrix of `ldmatrix`: four lanes share a row, with two neighbours each."""
    return T.Fragment((8, 8), forward_thread_fn=lambda i, j: j * 4 + i // 2 if transposed else i * 4 + j // 2)


def in_every_thread(kind: type[T.Fragment], buffer: Any, threads: int) -> T.Fragment:
    """The layout in which each thread holds all of a fragment, or all of a shape."""
    shape = getattr(buffer, "shape", buffer)
    return kind(shape, forward_thread_fn=lambda *at: at[-1] if threads > 1 else 0, replicate=threads)


def is_named(start: str | tuple[str, ...], dtype: Any) -> bool:
    """Whether the name of a type, ours or PyTorch's, starts so."""
    return str(dtype).removeprefix("torch.").removeprefix("custom[").startswith(start)


def clear_negative_zeros(tensor: Any) -> None:
    tensor.view(import_module("torch").uint8).masked_fill_(tensor.float() == 0, 0)


def warn_deprecated(method_name: str, new_method_name: str, phaseout_version: str | None = None) -> None:
    end = f", before {phaseout_version} removes it" if phaseout_version else ""
    warnings.warn(f"replace {method_name} by {new_method_name}{end}", DeprecationWarning, stacklevel=3)


def deprecated(method_name: str, new_method_name: str, phaseout_version: str | None = None) -> Any:
    def decorate(func: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(func)
        def warned(*args: Any, **keywords: Any) -> Any:
            warn_deprecated(method_name, new_method_name, phaseout_version)
            return func(*args, **keywords)

        return warned

    return decorate


def with_keywords(func: Callable[..., Any], *names: str) -> Callable[..., Any]:
    """A function of the language, whose leading parameters TileLang calls `names`. Its `span` means nothing here."""

    @wraps(func)
    def call(*args: Any, span: Any = None, **keywords: Any) -> Any:
        named = [keywords.pop(name) for name in takewhile(keywords.__contains__, names[len(args) :])]
        return func(*args, *named, **keywords)

    return call
