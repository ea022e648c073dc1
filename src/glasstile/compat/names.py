"""TileLang's and TVM's modules, and what each of their names is here. compat/unsupported.py explains the rest."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

import glasstile.language as T
from glasstile import ir, math
from glasstile.compat import buffers, host, mma_lanes, placement, targets, testing, torch_cuda, tvm
from glasstile.compat.importer import Computed, Table
from glasstile.language.library import sparse, tvm_script
from glasstile.language.ops.warp import AMONG_32_LANES
from glasstile.language.tracer.absent import Missing
from glasstile.language.tracer.buffers import Range, Slice
from glasstile.runtime import cache
from glasstile.runtime.toolchains.nvidia_libraries import nvrtc_version

VERSION = "0.1.16"  # the release of TileLang whose language we accept


def _from(module: str, *names: str) -> dict[str, Any]:
    return {name: f"{module}:{name}" for name in names}


def _missing(fix: str, *names: str) -> dict[str, Any]:
    return {name: Missing(name, fix) for name in names}


def _each(function: Any, arguments: dict[str, Any], *keywords: str) -> dict[str, Any]:
    """`function` under several names, each with its own first argument. TileLang calls the next ones `keywords`."""
    found = {name: partial(function, first) for name, first in arguments.items()}
    return {name: host.with_keywords(each, *keywords) for name, each in found.items()} if keywords else found


_MATH = {"cdiv": math.cdiv, "next_power_of_2": host.with_keywords(math.next_power_of_2, "x")}
_JIT = {
    **{"compile": host.compile, "par_compile": host.par_compile, "JITKernel": host.JITKernel},
    **dict.fromkeys(("JITImpl", "JITFunc"), "glasstile.api.decorator:JITFunction"),
    **{"TargetLike": str | dict[str, Any], "ExecutionBackend": str},  # for annotations
}
_CACHE = {
    **_from("glasstile", "disable_cache", "enable_cache"),
    **{"is_cache_enabled": cache.is_enabled, "clear_cache": host.clear_cache, "CacheState": host.CacheState},
}
_SETTINGS = {
    **_CACHE,
    "env": "tilelang.env:",
    "TILELANG_CACHE_DIR": Computed(lambda: str(cache.folder())),
    "get_cache_write_dir": lambda: str(cache.folder()),
    **{f"{name}_HOME": Computed(partial(os.environ.get, f"{name}_HOME", "")) for name in ("CUDA", "ROCM")},
    "get_default_target": torch_cuda.constantly("auto"),
    "get_default_execution_backend": torch_cuda.constantly("auto"),
}
_CALLBACKS = {
    **_from("glasstile", "register_cuda_postproc", "register_hip_postproc"),
    "register_cuda_postproc_callback": host.cuda_postproc_callback,
    "register_hip_postproc_callback": host.hip_postproc_callback,
}
_SUPPLY = _from("glasstile", "TensorSupplyType")
_PROFILER = {**_SUPPLY, "do_bench": host.do_bench, **_from("glasstile", "Profiler")}
_TUNER = _from("glasstile", "autotune", "AutoTuner", "set_autotune_inputs")
_TENSORS = {
    **_SUPPLY,
    "get_tensor_supply": host.tensor_supply,
    "torch_assert_close": testing.assert_close,
    "map_torch_type": host.torch_type,
    "is_float8_dtype": partial(host.is_named, "float8"),
    "fp8_remove_negative_zeros_": host.clear_negative_zeros,
}
_FP8 = {"determine_fp8_type": host.fp8_type, "determine_torch_fp8_type": host.torch_fp8_type}
_BUFFERS = {
    **_each(buffers.is_in, {f"is_{scope.value}": scope.value for scope in ir.Scope}),
    **_each(buffers.is_in, {"is_shared_dynamic": "shared", "is_local_var": "var", "is_tensor_memory": "tmem"}),
    **{"get_buffer_elems": buffers.elements, "array_reduce": buffers.product, "is_full_region": buffers.is_whole},
    **{"retrieve_shape": buffers.extents, "retrieve_stride": buffers.strides, "retrieve_offset": buffers.origin},
    **{"retrieve_dtype": buffers.element_type, "retrieve_ptr": buffers.pointer, "prim_expr_equal": buffers.are_equal},
}
_DEPRECATION = {"deprecated": host.deprecated, "deprecated_warning": host.warn_deprecated}
_DEVICE = {
    **{"IS_CUDA": True, "IS_NPU": False, "IS_MPS": False, "Event": "torch.cuda:Event"},
    "get_current_device": host.current_device,
    "device_synchronize": host.synchronize,
    "get_available_cpu_count": host.cpu_count,
    "get_max_dynamic_shared_memory": lambda device=None: placement.chip().shared_bytes_per_block,
}
_TARGETS = {
    **dict.fromkeys(("determine_target", "auto_detect_target"), targets.determine_target),
    "Target": targets.Target,
    **_each(targets.is_kind, {f"target_is_{kind}": kind for kind in ("cuda", "hip", "metal")}),
    **_each(targets.is_kind, {f"check_{kind}_availability": kind for kind in ("cuda", "hip", "metal", "ascend")}),
    **_each(targets.has_feature, {f"target_has_{name}": name for name in ("ldmatrix", "stmatrix")}),
    **_each(targets.has_feature, {"target_has_async_copy": "cp.async", "target_has_bulk_copy": "tma"}),
    "target_get_warp_size": lambda target: targets.chip_of(target).warp_size,
    "target_get_mcpu": lambda target: targets.determine_target(target).attrs.get("mcpu"),
}
_GENERATIONS = {
    **{"volta": ("sm_70",), "turing": ("sm_75",), "ampere": ("sm_80", "sm_86"), "ada": ("sm_89",)},
    **{"hopper": ("sm_90",), "sm120": ("sm_12",), "cdna": ("gfx9",), "gfx950": ("gfx950",), "rdna": ("gfx1",)},
}
_TARGETS |= _each(targets.is_chip, {f"target_is_{name}": chips for name, chips in _GENERATIONS.items()})
_TARGETS["target_is_ampere"] = partial(targets.is_chip, ("sm_8",))  # unlike carver, this counts Ada too
_NVCC = {
    "get_target_compute_version": targets.compute_version,
    "parse_compute_version": targets.parse_compute_version,
    "get_target_arch": targets.architecture_suffix,
    "get_cuda_version": lambda cuda_path=None: nvrtc_version(),
    **_each(targets.is_at_least, {"have_fp16": (5, 3), "have_int8": (6, 0), "have_tensorcore": (7, 0)}),
    **_each(targets.is_at_least, {"have_bf16": (8, 0), "have_fp8": (8, 9)}),
    **_each(targets.has_feature, {"have_tma": "tma", "have_pdl": "sm_90", "have_mbarrier": "sm_90"}),
    "is_hopper": _TARGETS["target_is_hopper"],
}
_DRIVER = {
    "get_num_sms": targets.sm_count,
    "get_device_name": targets.device_name,
    "get_shared_memory_per_block": targets.shared_bytes,
    "get_max_dynamic_shared_size_bytes": targets.most_shared_bytes,
    "get_registers_per_block": targets.registers,
    "get_cuda_device_properties": host.with_keywords(torch_cuda.properties, "device_id"),
}
_ARCHITECTURES = {
    **{"CUDA": targets.CUDA, "CDNA": targets.CDNA, "TileDevice": targets.Architecture},
    **dict.fromkeys(("get_arch", "auto_infer_current_arch"), targets.architecture),
    **_each(targets.is_chip, {f"is_{name}_arch": chips for name, chips in _GENERATIONS.items()}, "arch"),
    **_each(targets.is_chip, dict.fromkeys(("is_cuda_arch", "has_mma_support"), ("sm_",)), "arch"),
}
_KEYS = _from("glasstile", "PassConfigKey")
_POLICY = _from("glasstile.language", "GemmWarpPolicy")
_LAYOUT_CLASSES = _from("glasstile.language", "Layout", "Fragment", "PartialFragment")
_SWIZZLES = ("wgmma", "tcgen05mma", "volta", "full_bank", "half_bank", "quarter_bank")
_LAYOUTS = {
    **_LAYOUT_CLASSES,
    **_from("glasstile.layout", "make_swizzled_layout"),
    "make_linear_layout": host.with_keywords(T.make_linear_layout, "buffer_or_load_or_region"),
    **{f"make_{kind}_swizzled_layout": host.any_swizzle for kind in _SWIZZLES},
    **_each(host.matrix_8x8, {"make_gemm_fragment_8x8": False, "make_gemm_fragment_8x8_transposed": True}),
    "make_fully_replicated_layout_fragment": partial(host.in_every_thread, T.Fragment),
    **_each(
        host.in_every_thread, {"make_fully_replicated_partial_fragment": T.PartialFragment}, "shape", "thread_extent"
    ),
}
_MMA = {
    **{
        "make_mma_swizzle_layout": host.any_swizzle,
    },
    "get_swizzle_layout": host.with_keywords(host.swizzled_position, "row_idx", "col_idx"),
    "get_mma_micro_size": host.mma_shape,
    **mma_lanes.MAPS,
    **_from("glasstile.compat.emitter", "TensorCoreIntrinEmitter"),
}
_SPARSE = {
    "GROUP_CONFIG": {name: sparse.group_of(name) for name, each in ir.DTYPES.items() if each.bits <= 32},
    "get_e_factor": sparse.columns_per_word,
}
# What TileLang calls the leading parameters of those functions where glasstile has other names for them.
_KEYWORDS = {
    **dict.fromkeys(("ceildiv", "cdiv"), ("lhs", "rhs")),
    **dict.fromkeys(("atan2", "copysign"), ("x1", "x2")),
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor", "shift_left", "shift_right", "align_up"), ("x", "y")),
    **dict.fromkeys(("ieee_add", "ieee_sub", "ieee_mul", "ieee_fdiv"), ("x", "y")),
    **dict.fromkeys(("tvm_warp_shuffle_up", "tvm_warp_shuffle_down"), ("mask", "value", "offset")),
    **dict.fromkeys(("And", "Or", "Not"), ("a", "b")),
    **dict.fromkeys(("call_extern", "call_pure_extern"), ("dtype", "func_name")),
    **dict.fromkeys(("add2", "sub2", "mul2", "max2", "min2", "abs2", "fma2"), ("x", "y", "z")),
    **dict.fromkeys(("extract_lane", "infinity", "reinterpret", "round", "pow"), ()),
    "ptx_arrive_barrier_expect_tx": ("barrier_id", "byte_count"),
    "ptx_ldmatrix": ("trans", "num", "src_access_ptr", "dst_access_ptr"),
    **{"ieee_frcp": ("x",), "ieee_fsqrt": ("x",), "ieee_fmaf": ("x", "y", "z")},
    **{"address_of": ("obj",), "assume": ("cond",), "Select": ("condition", "true_value", "false_value")},
    **{"tvm_warp_shuffle": ("mask", "value", "warp_id"), "ptx_cp_async": ("dst_access_ptr", "src_access_ptr")},
}
_LANGUAGE = {
    "*": "glasstile.language",
    **AMONG_32_LANES,
    **{
        name: host.with_keywords(AMONG_32_LANES.get(name) or getattr(T, name), *names)
        for name, names in _KEYWORDS.items()
    },
    **dict.fromkeys(("gemm_v1", "gemm_v2"), T.gemm),  # as older releases have it
    **{"get_tvm_dtype": lambda value: T.dtype(value), "AnyDType": Any, "Any": Any, "__tilelang_dialect__": "cuda"},
    **_each(host.is_named, {"is_float4": "float4", "is_float4_e2m1fn": "float4_e2m1fn"}, "value"),
    **_each(host.is_named, {"is_float4_e2m1_unpacked": "float4_e2m1_unpacked"}, "value"),
    **_each(host.is_named, {"is_f8f6f4_family": ("float8", "float6", "float4")}, "value"),
    **_FP8,
    **_MMA,
}
_LANGUAGE_MODULES = (
    *("allocate", "annotations", "atomic", "builtin", "cluster", "common", "copy_op", "customize", "eager"),
    *("eager.builder", "experimental", "experimental.gemm_sp_op", "fill_op", "fp8", "gemm_op", "intrinsics", "kernel"),
    *("logical", "loop", "math", "math_intrinsics", "meta", "pdl", "prefetch", "print", "proxy", "random", "reduce_op"),
    *("scan_op", "symbolics", "tile_schedule", "tir", "tir.common", "tir.ir", "tir.op", "warp_specialize", "warpgroup"),
)
_MMA_MODULES = (
    *("mma_macro_generator", "macro.mma_macro_generator", "mma_layout", "layout.mma_layout", "sparse_layout"),
    *("utils", "layout.utils"),
)
_DIALECTS = ("tilelang.language", *(f"tilelang.{name}.language" for name in ("cuda", "rocm", "cpu")))
_TYPES = {
    **_LANGUAGE,
    "_TORCH_DTYPE_TO_STR": host.TypeNames(),
    "_all_dtypes": [*ir.DTYPES],
    "resolve_torch_storage_dtype": lambda value: T.dtype(T.dtype(value).as_torch()),
}
_REQUIREMENTS = {
    "requires_cuda": testing.requires_chip("an NVIDIA chip", "sm_"),
    **dict.fromkeys(("requires_rocm", "requires_cdna"), testing.requires_chip("an AMD chip", "gfx")),
    **dict.fromkeys(("requires_gpu", "requires_cuda_or_cdna", "requires_llvm"), testing.requires_chip("a chip", "")),
    **{f"requires_{name}": testing.requires_chip(name, name) for name in ("gfx950", "metal", "ascend", "cutedsl")},
    "requires_package": testing.requires_package,
    "requires_cuda_compute_version": testing.requires_version,
    **{
        f"requires_cuda_compute_version_{mode}": partial(testing.requires_version, mode=mode)
        for mode in ("ge", "gt", "eq", "le", "lt")
    },
    "main": testing.run_tests,
}
_TIMINGS = {"process_func": testing.print_latency, "regression": testing.run_timings}
_TESTING = {
    **_REQUIREMENTS,
    **_from("glasstile.testing", "set_random_seed"),
    **dict.fromkeys(("default_target_is_cutedsl", "ascend_backend_compiled"), torch_cuda.constantly(False)),
    **_TIMINGS,
    "without_kernel_cache": testing.without_kernel_cache,
    "torch_assert_close": testing.assert_close,
}
_TIR = {
    **_LANGUAGE,
    **{"const": tvm_script.constant, "convert": tvm_script.itself, "BufferRegion": Slice},
    **{"all": T.And, "any": T.Or, "indexdiv": T.floordiv, "indexmod": T.floormod, "div": T.Div, "power": T.pow},
    "decl_buffer": buffers.declared,
    **_missing("use a `T.Layout`, or a plain function", "IndexMap"),
}
_REGISTRY: dict[str, Any] = dict.fromkeys(("register_func", "register_global_func"), tvm.register_func)
_REGISTRY |= {"get_global_func": tvm.get_global_func}
_PASSES = {
    "PassContext": tvm.PassContext,
    **dict.fromkeys(("prim_func_pass", "module_pass", "pass_instrument", "mutator", "visitor"), tvm.pass_decorator),
}
_RUNTIME = {
    **{"DataType": tvm.DataType, "const": tvm_script.constant, "convert": tvm_script.itself},
    **_each(targets.tvm_device, {"cuda": "cuda", "rocm": "hip"}),
}
_ERRORS = dict.fromkeys(("TVMError", "InternalError"), "glasstile:Error")
_SIMPLIFY = {"simplify_prim_func": host.simplify_prim_func, "apply_simplify": host.apply_simplify}

# A module also gives the names of the others in its package. Where two differ, the first one here counts.
MODULES: dict[str, Table] = {
    "tilelang": {
        **(_MATH | _JIT | _CACHE | _CALLBACKS | _SUPPLY | _KEYS | _LAYOUT_CLASSES | _DEPRECATION),
        **_from("glasstile", "set_log_level", "Profiler", "autotune"),
        **{"lower": host.Lowered, "lazy_jit": host.jit, "build_date": torch_cuda.constantly(None)},
        **{"__version__": VERSION, "__file__": __file__, "tvm": "tvm:", "DataType": tvm.DataType},
    },
    "tilelang.autotuner": _TUNER,
    "tilelang.backend.target": _TARGETS,
    "tilelang.cache": {**_CACHE, "cached": host.cached},
    "tilelang.carver.arch": _ARCHITECTURES,
    "tilelang.carver.arch.driver": _DRIVER,
    "tilelang.carver.arch.driver.cuda_driver": _DRIVER,
    "tilelang.contrib.nvcc": _NVCC,
    "tilelang.dtypes": _TYPES,
    "tilelang.engine": _CALLBACKS,
    "tilelang.engine.callback": _CALLBACKS,
    "tilelang.engine.lower": {"lower": host.Lowered, "__call__": host.Lowered},
    "tilelang.engine.param": {"KernelParam": "glasstile.profiler.inputs:Parameter"},
    "tilelang.env": _SETTINGS,
    "tilelang.jit": {**_JIT, "Kernel": host.JITKernel, "PrimFunc": T.PrimFunc, "jit": host.jit, "__call__": host.jit},
    "tilelang.jit.adapter.nvrtc": {"is_nvrtc_available": True},
    "tilelang.jit.exceptions": dict.fromkeys(("JITNoBuilderError", "EagerJITBuildError"), "glasstile:CompileError"),
    "tilelang.jit.kernel": _JIT,
    "tilelang.layout": _LAYOUTS,
    **{f"tilelang.layout.{name}": _LAYOUTS for name in ("layout", "fragment", "swizzle")},
    "tilelang.math": _MATH,
    "tilelang.profiler": _PROFILER,
    "tilelang.testing": {**_TESTING, "nvcc": "tilelang.contrib.nvcc:"},
    "tilelang.testing.perf_regression": _TIMINGS,
    "tilelang.tileop.base": _POLICY,
    "tilelang.primitives.gemm.base": _POLICY,
    "tilelang.tools": {},
    "tilelang.transform": _KEYS | _SIMPLIFY,
    "tilelang.transform.simplify": _SIMPLIFY,
    "tilelang.utils": _TENSORS | _BUFFERS,
    "tilelang.utils.device": _DEVICE,
    "tilelang.utils.language": _BUFFERS,
    "tilelang.utils.target": _TARGETS,
    "tilelang.utils.tensor": _TENSORS,
    "tilelang.utils.deprecated": {**_DEPRECATION, "__call__": host.deprecated},
    "tilelang.utils.version": {},
    # Older releases have the tensor-core helpers outside `cuda`.
    **{
        f"tilelang.{package}{module}": _SPARSE if module == ".sparse_layout" else _MMA
        for package in ("intrinsics", "cuda.intrinsics")
        for module in ("", *(f".{name}" for name in _MMA_MODULES))
    },
    **dict.fromkeys(_DIALECTS, _LANGUAGE),
    **{f"{dialect}.{name}": _LANGUAGE for dialect in _DIALECTS for name in _LANGUAGE_MODULES},
    "tilelang.language.dtypes": _TYPES,
    "tvm": {
        **_REGISTRY,
        **_RUNTIME,
        **_ERRORS,
        **_missing("ask a type's `.is_float` or `.is_integer`", "DataTypeCode"),
    },
    "tvm.error": _ERRORS,
    "tvm.contrib.nvcc": _NVCC,
    "tvm.ffi": _REGISTRY,
    "tvm.ir": {"PrimExpr": T.PrimExpr, "Range": Range},
    "tvm.runtime": _RUNTIME,
    "tvm.target": {"Target": targets.Target},
    "tvm.te": {"var": T.Var, "size_var": T.Var},
    "tvm.testing": _REQUIREMENTS,
    **{f"tvm.{name}": _PASSES for name in ("transform", "instrument", "ir.transform", "ir.instrument")},
    **{f"tvm.{name}.{part}": _PASSES for name in ("tir", "tirx") for part in ("transform", "functor")},
    **{f"tvm.{name}{part}": _TIR for name in ("tir", "tirx") for part in ("", ".expr", ".op")},
    **{f"tvm.script.{name}": _LANGUAGE for name in ("tir", "tirx")},
}
