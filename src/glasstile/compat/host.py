"""TileLang's host functions that have no counterpart of the same form in glasstile."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import glasstile as gt
import glasstile.language as T
from glasstile.compat import placement
from glasstile.compat.torch_host import properties
from glasstile.language.tracer.tracing import error

_UNIT_BYTES = {"bytes": 1, "kb": 2**10, "mb": 2**20}
_CHUNK_BYTES, _LINE_BYTES = 16, 128  # what one thread moves at once, and one pass over all banks


def jit(func: Any = None, *, target: Any = None, **options: Any) -> Any:
    return gt.jit(func, target=placement.target_for(target), **options)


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
) -> gt.JITKernel:
    """`gt.compile`, with the parameters in TileLang's order."""
    return gt.compile(func, out_idx, placement.target_for(target), pass_configs, compile_flags=compile_flags, **options)


def par_compile(funcs: Iterable[Any], *args: Any, num_workers: int | None = None, **options: Any) -> list[gt.JITKernel]:
    with ThreadPoolExecutor(num_workers) as pool:
        started = [pool.submit(copy_context().run, partial(compile, func, *args, **options)) for func in funcs]
    return [each.result() for each in started]


def unchanged(func: Any) -> Any:
    """For decorators that ask for a pass which always runs."""
    return func


def _callback(register: Callable[..., Any], func: Any = None, override: bool = True) -> Any:
    if callable(func):
        return register(func, override)
    return partial(register, override=override if func is None else func)


cuda_postproc_callback = partial(_callback, gt.register_cuda_postproc)
hip_postproc_callback = partial(_callback, gt.register_hip_postproc)


def fp8_type(fp8_format: str = "e4m3") -> T.dtype:
    if fp8_format not in ("e4m3", "e5m2"):
        raise error("dtype", f'an fp8 format is "e4m3" or "e5m2", not {fp8_format!r}')
    return T.dtype(f"float8_{fp8_format}")


def torch_fp8_type(fp8_format: str = "e4m3") -> Any:
    return fp8_type(fp8_format).as_torch()


def torch_type(spelling: Any) -> Any:
    return T.dtype(spelling).as_torch()


class TypeNames:
    """From a PyTorch dtype to its name."""

    def __getitem__(self, dtype: Any) -> str:
        return str(T.dtype(dtype))


def tensor_supply(supply_type: Any = None) -> Callable[[Any], Any]:
    """A function that makes a PyTorch tensor for one of the parameters that a `supply_prog` is given."""
    kinds = gt.TensorSupplyType

    def make(param: Any) -> Any:
        torch, dtype = import_module("torch"), T.dtype(param.dtype)
        values = torch.empty(param.shape, device="cuda")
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


def compute_version(target: Any = None) -> str:
    return "{}.{}".format(*placement.capability())


def parse_compute_version(version: str) -> tuple[int, int]:
    major, minor = version.split(".")[:2]
    return int(major), int(minor.rstrip("af"))


def sm_count(device_id: int = 0) -> int:
    return placement.sm_count()


def device_name(device_id: int = 0) -> str:
    gpu = placement.device()
    return gpu.architecture if gpu else properties().name


def shared_bytes(device_id: int = 0, format: str = "bytes") -> int:
    """Without asking for more."""
    return properties().shared_memory_per_block // _UNIT_BYTES[format]


def most_shared_bytes(device_id: int = 0, format: str = "bytes") -> int:
    return placement.chip().shared_bytes_per_sm // _UNIT_BYTES[format]


def registers(device_id: int = 0) -> int:
    return placement.chip().registers_per_sm


def is_vendor(vendor: str, *target: Any) -> bool:
    return placement.chip().vendor == vendor


def _skip_unless(holds: bool, reason: str) -> Any:
    return import_module("pytest").mark.skipif(not holds, reason=reason)


def requires_vendor(vendor: str | None, test: Any) -> Any:
    """The simulator stands in for a GPU, so these tests run without one."""
    return _skip_unless(vendor is None or is_vendor(vendor), f"needs a chip by {vendor}")(test)


def requires_version(major_version: int, minor_version: int = 0, mode: str = "ge") -> Any:
    holds = is_vendor("nvidia") and getattr(operator, mode)(placement.capability(), (major_version, minor_version))
    return _skip_unless(holds, f"needs a compute capability {mode} {major_version}.{minor_version}")


def requires_package(*names: str) -> Any:
    return _skip_unless(all(find_spec(name.partition(".")[0]) for name in names), f"needs {', '.join(names)}")


def run_tests() -> None:
    """Run the calling file under pytest."""
    sys.exit(import_module("pytest").main([sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))


def assert_close(
    tensor_a: Any,
    tensor_b: Any,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0.001,
    verbose: bool = False,
    equal_nan: bool = True,
    base_name: str = "LHS",
    ref_name: str = "RHS",
    **attributes_to_check: bool,
) -> bool:
    """Two PyTorch tensors agree, but for at most that share of their elements."""
    if tensor_a.shape != tensor_b.shape:
        raise AssertionError(f"{base_name} has the shape {tensor_a.shape}, but {ref_name} has {tensor_b.shape}")
    got, wanted = tensor_a.detach().double(), tensor_b.detach().to(tensor_a.device).double()
    wrong = ~got.isclose(wanted, rtol=rtol, atol=atol, equal_nan=equal_nan)
    count = int(wrong.sum())
    if count > wrong.numel() * max_mismatched_ratio:
        first = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{count} of {wrong.numel()} elements differ by more than rtol={rtol} and atol={atol}; "
            f"at {first}, {base_name} is {got[first].item()} and {ref_name} is {wanted[first].item()}"
        )
    return True
