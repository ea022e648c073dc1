"""TileLang's and TVM's modules, and what each of their names is here."""

from __future__ import annotations

from functools import partial
from typing import Any

from glasstile import ir
from glasstile.compat import host, tvm
from glasstile.compat.importer import Missing, Table
from glasstile.language.library import sparse
from glasstile.runtime import cache

VERSION = "0.1.16"  # the release of TileLang whose language we accept


def _from(module: str, *names: str) -> dict[str, Any]:
    return {name: f"{module}:{name}" for name in names}


def _missing(what: str, fix: str, *names: str) -> dict[str, Any]:
    return {name: Missing(f"`{name}` ({what})", fix) for name in names}


_MATH = _from("glasstile.math", "cdiv", "next_power_of_2")
_JIT = {"compile": host.compile, "par_compile": host.par_compile, **_from("glasstile", "JITKernel")}
_CACHE = _from("glasstile", "disable_cache", "enable_cache")
_CALLBACKS = {
    **_from("glasstile", "register_cuda_postproc", "register_hip_postproc"),
    "register_cuda_postproc_callback": host.cuda_postproc_callback,
    "register_hip_postproc_callback": host.hip_postproc_callback,
}
_SUPPLY = _from("glasstile.profiler", "TensorSupplyType")
_PROFILER = {**_SUPPLY, **_from("glasstile.profiler", "do_bench", "Profiler")}
_TUNER = _from("glasstile.autotuner", "autotune", "AutoTuner", "set_autotune_inputs")
_TENSORS = {
    **_SUPPLY,
    "get_tensor_supply": host.tensor_supply,
    "torch_assert_close": host.assert_close,
    "map_torch_type": host.torch_type,
}
_FP8 = {"determine_fp8_type": host.fp8_type, "determine_torch_fp8_type": host.torch_fp8_type}
_TARGETS = {"determine_target": tvm.target}
_KEYS = _from("glasstile", "PassConfigKey")
_POLICY = _from("glasstile.language", "GemmWarpPolicy")
_LAYOUT_CLASSES = _from("glasstile.language", "Layout", "Fragment")
_SWIZZLES = ("wgmma", "volta", "full_bank", "half_bank", "quarter_bank")
_LAYOUTS = {
    **_LAYOUT_CLASSES,
    **_from("glasstile.layout", "make_swizzled_layout", "make_linear_layout"),
    **{f"make_{kind}_swizzled_layout": host.any_swizzle for kind in _SWIZZLES},
}
_MMA_LAYOUTS = {"make_mma_swizzle_layout": host.any_swizzle, "get_swizzle_layout": host.swizzled_position}
_EMITTERS = {
    **_from("glasstile.compat.emitter", "TensorCoreIntrinEmitter"),
    **_missing(
        "a writer of tensor-core instructions",
        "use `T.gemm`, or `TensorCoreIntrinEmitter`",
        *("INT4TensorCoreIntrinEmitter", "TensorCoreIntrinEmitterWithLadderTransform"),
    ),
}
_SPARSE = {
    "GROUP_CONFIG": {name: sparse.group_of(name) for name, each in ir.DTYPES.items() if each.bits <= 32},
    "get_e_factor": sparse.columns_per_word,
    **_missing("a detail of `mma.sp`", "use `T.gemm_sp`", "get_e_replicate_factor"),
}
_LANGUAGE = {"*": "glasstile.language", **_FP8}
_DRIVER = {
    "get_num_sms": host.sm_count,
    "get_device_name": host.device_name,
    "get_shared_memory_per_block": host.shared_bytes,
    "get_max_dynamic_shared_size_bytes": host.most_shared_bytes,
    "get_registers_per_block": host.registers,
    "get_cuda_device_properties": host.properties,
}
_carver = partial(_missing, "part of the search for tile sizes", "list the candidates, and give them to `autotune`")
_TEMPLATES = _carver("MatmulTemplate", "GEMVTemplate", "ConvTemplate", "ElementwiseTemplate", "FlashAttentionTemplate")
_REQUIREMENTS = {
    "requires_cuda": partial(host.requires_vendor, "nvidia"),
    "requires_rocm": partial(host.requires_vendor, "amd"),
    "requires_cdna": partial(host.requires_vendor, "amd"),
    **dict.fromkeys(("requires_gpu", "requires_cuda_or_cdna", "requires_llvm"), partial(host.requires_vendor, None)),
    "requires_package": host.requires_package,
    "requires_cuda_compute_version": host.requires_version,
    **{
        f"requires_cuda_compute_version_{mode}": partial(host.requires_version, mode=mode)
        for mode in ("ge", "gt", "eq", "le", "lt")
    },
    "main": host.run_tests,
}
_TIR = {
    "*": "glasstile.language",
    **{"const": tvm.const, "IntImm": tvm.immediate, "FloatImm": tvm.immediate},
    **dict.fromkeys(("PrimExpr", "Var"), "glasstile.language.tracer.values:Value"),
    **{"all": "glasstile.language:And", "any": "glasstile.language:Or"},
    **{"indexdiv": "glasstile.language:floordiv", "indexmod": "glasstile.language:floormod"},
    **_missing("a map between indices", "use a `T.Layout`, or a plain function", "IndexMap"),
}
_REGISTRY = dict.fromkeys(("register_func", "register_global_func"), tvm.register_func)

MODULES: dict[str, Table] = {
    "tilelang": {
        **(_MATH | _JIT | _CACHE | _CALLBACKS | _SUPPLY | _KEYS | _LAYOUT_CLASSES),
        **_from("glasstile", "set_log_level"),
        **_from("glasstile.profiler", "Profiler"),
        **_from("glasstile.autotuner", "autotune"),
        **_missing("TVM's lowering", "`tilelang.compile(func).stages` has every stage", "lower"),
        **{"__version__": VERSION, "__file__": __file__, "tvm": "tvm:", "DataType": tvm.DataType},
    },
    "tilelang.autotuner": _TUNER,
    "tilelang.autotuner.tuner": _TUNER,
    "tilelang.backend.target": _TARGETS,
    "tilelang.cache": _CACHE,
    "tilelang.carver": _TEMPLATES,
    "tilelang.carver.arch": _carver("CUDA", "CDNA", "CPU", "auto_infer_current_arch"),
    "tilelang.carver.arch.driver": _DRIVER,
    "tilelang.carver.roller.rasterization": _carver("NoRasterization"),
    "tilelang.carver.template": _TEMPLATES,
    "tilelang.contrib.nvcc": {
        "get_target_compute_version": host.compute_version,
        "parse_compute_version": host.parse_compute_version,
    },
    "tilelang.cuda.language": _LANGUAGE,
    "tilelang.engine": _CALLBACKS,
    "tilelang.engine.callback": _CALLBACKS,
    "tilelang.engine.param": {"KernelParam": "glasstile.profiler.inputs:Parameter"},
    "tilelang.env": {**_CACHE, "env": "tilelang.env:", "TILELANG_CACHE_DIR": str(cache.folder())},
    "tilelang.jit": {**_JIT, "jit": host.jit, "__call__": host.jit},
    "tilelang.jit.kernel": _JIT,
    "tilelang.language": _LANGUAGE,
    "tilelang.language.dtypes": {**_LANGUAGE, "_TORCH_DTYPE_TO_STR": host.TypeNames()},
    "tilelang.language.fp8": _FP8,
    "tilelang.layout": _LAYOUTS,
    "tilelang.layout.swizzle": _LAYOUTS,
    "tilelang.math": _MATH,
    "tilelang.profiler": _PROFILER,
    "tilelang.profiler.bench": _PROFILER,
    "tilelang.testing": {**_REQUIREMENTS, **_TENSORS, **_from("glasstile.testing", "set_random_seed")},
    "tilelang.tileop.base": _POLICY,
    "tilelang.primitives.gemm.base": _POLICY,
    "tilelang.tools": {
        **_missing("a cost model", "see `kernel.resources` and `kernel.traffic`", "Analyzer"),
        **_missing("a picture of a layout", "use `T.print_layout` or `kernel.report`", "plot_layout"),
    },
    "tilelang.tools.cuda": _missing("a profiler inside kernels", "use `T.print`, or `kernel.report`", "iket"),
    "tilelang.transform": {**_KEYS, "simplify_prim_func": host.unchanged},
    "tilelang.transform.simplify": dict.fromkeys(("simplify_prim_func", "apply_simplify"), host.unchanged),
    "tilelang.utils": _TENSORS | _TARGETS | _FP8,
    "tilelang.utils.target": _TARGETS,
    "tilelang.utils.tensor": _TENSORS,
    # Older releases have the tensor-core helpers outside `cuda`.
    **{
        f"tilelang.{package}{module}": table
        for package in ("intrinsics", "cuda.intrinsics")
        for module, table in {
            "": _EMITTERS | _MMA_LAYOUTS,
            **dict.fromkeys((".mma_macro_generator", ".macro.mma_macro_generator"), _EMITTERS),
            **dict.fromkeys((".mma_layout", ".layout.mma_layout"), _MMA_LAYOUTS),
            ".sparse_layout": _SPARSE,
        }.items()
    },
    "tvm": {**_REGISTRY, "DataType": tvm.DataType},
    "tvm.ffi": _REGISTRY,
    "tvm.runtime": {"DataType": tvm.DataType, "const": tvm.const},
    "tvm.target": {"Target": tvm.target},
    "tvm.testing": _REQUIREMENTS,
    "tvm.tir": _TIR,
    "tvm.tirx": _TIR,
}
