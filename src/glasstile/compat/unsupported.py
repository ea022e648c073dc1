"""The parts of TileLang and TVM that glasstile has no counterpart of, and what to use in their place.

They can all be imported. The keys are regular expressions.
"""

from __future__ import annotations

import re

from glasstile.language.tracer.absent import fix_for

_STAGES = "glasstile has no TVM IR; `kernel.stages` shows every stage, and `gt.observe` and `gt.rewrite` reach them"
_SEARCH = "list the candidates, and give them to `autotune`"
_PRODUCTS = "use `T.gemm`, or `TensorCoreIntrinEmitter`"
_TOOLCHAIN = "glasstile runs the device compiler itself; see `kernel.show_ptx()` and `kernel.export`"
_CACHE = "the cache is automatic; `disable_cache()` and GLASSTILE_CACHE_DIR control it"
_LAYOUTS = "write a `T.Layout` or a `T.Fragment`, or leave the choice to the compiler"
_CALLS = "call the kernel itself, or write it out for C with `kernel.export`"

# Here a familiar name, such as `gemm` or `Layout`, means something else than in the rest of the package.
_FOREIGN = {
    r"tilelang\.(ascend|metal|webgpu)|tilelang\.contrib\.(cutedsl|pto\w+|bisheng)": (
        "glasstile compiles for NVIDIA and AMD GPUs; use `tilelang.language`"
    ),
    r"tilelang\.layout\.(cute|ascend)": _LAYOUTS,
    r"tilelang\.ir|tvm\.(relax|relay|topi|s_tir|driver)": _STAGES,
}
# Every name and module under these is explained by its entry, unless compat/names.py gives it a meaning.
_MODULES = {
    **_FOREIGN,
    r"tilelang\.carver\.\w+": _SEARCH,
    r"tilelang\.(cuda\.|rocm\.)?intrinsics|tilelang\.tileop\.gemm\w*|tilelang\.(cuda|rocm|cpu)\.op": _PRODUCTS,
    r"tilelang\.(analysis|instrumentation|transform|backend|errors|utils\.pass_diff\w*)": _STAGES,
    r"tilelang\.(cuda|rocm|cpu)\.(transform|pipeline|codegen|\w*backend|debug)|[\w.]+\._\w*ffi_api": _STAGES,
    r"tilelang\.engine\.(lower|host_mapped|semantic_check)|tilelang\.testing\.ir": _STAGES,
    r"tilelang\.language\.(eager|overrides|frame|utils|tir\.exports)": _STAGES,
    r"tilelang\.tools\.(lower_trace|pass_\w+|compile_only)": "`glasstile dump` and `kernel.report` show every pass",
    r"tilelang\.tools\.Analyzer": "see `kernel.resources` and `kernel.traffic`",
    r"tilelang\.tools\.plot_layout": "use `T.print_layout` or `kernel.report`",
    r"tilelang\.tools\.cuda": "use `T.print`, or `kernel.report`",
    r"tilelang\.autodd": "`gt.find_miscompile` names the pass that changed a result",
    r"tilelang\.(contrib\.\w+|libinfo|cpu\.toolchain)|tvm\.(contrib|libinfo|support)": _TOOLCHAIN,
    r"tilelang\.(cuda|rocm)\.target|tvm\.target": 'name the target, as in "cuda:sm_90a"',
    r"tilelang\.cache\.\w+": _CACHE,
    r"tilelang\.env": "glasstile's settings are the GLASSTILE_* variables of docs/running.md",
    r"tilelang\.jit\.(adapter|abi|param|diagnostics)|tilelang\.engine\.param": _CALLS,
    r"tilelang\.autotuner\.(capture|grouped_compile|param|report|tuner)": "use `autotune`; see docs/tuning.md",
    r"tilelang\.profiler\.(bench|msprof|torch_bench|wall)": "use `do_bench`",
    r"tilelang\.testing\.perf_regression": "time the kernels with `do_bench`",
    r"tilelang\.layout\.(gemm_sp|swizzle_mode|swizzle|partial_fragment)": _LAYOUTS,
    r"tilelang\.utils\.language|tilelang\._typing": "a buffer or a slice has `.shape`, `.dtype` and `.scope()`",
    r"tvm\.(runtime|ffi|rpc|exec)": _CALLS,
    r"tvm\.(ir|tirx?|te|arith|script|transform|instrument|base|error|testing\.\w+)": _STAGES,
}
# Names that many modules give, since they import them.
_NAMES = {
    r"[A-Z]\w*(Template|Policy|Node|Info)|\w*Rasterization\w*|Hint|Edge|CPU|RDNA|METAL": _SEARCH,
    r"\w*_(block|blocks|func|region|expr|read|epilogue)|try_inline\w*": _STAGES,
    r"Gemm[A-Z]*\w*|\w+IntrinEmitter\w*": _PRODUCTS,
    r"\w+Adapter|CompiledArtifact|Program": _CALLS,
    r"make_\w+_(layout|slice)\w*|\w*[fF]ractal\w*|SwizzleMode": _LAYOUTS,
    r"\w*Cache": _CACHE,
    r"get_autotune_inputs": "keep what you give to `set_autotune_inputs`",
    r"Feature": "use `pytest.mark.skipif`",
    r"ARCH_CONFIGS|AnalysisResult": "see `kernel.resources` and `kernel.traffic`",
    r"tirx|ir_transform|get_buffer_region\w+|get_prim_func_name|TVMTarget": _STAGES,
    r"compile_(cuda|hip|ascend)|\w+_dirs|\w+_search_path|register_(c|metal)_postproc\w*": _TOOLCHAIN,
    r"IR[A-Z]\w+|Object|build|side_effect|is_device_call|\w*let_value|to_\w+_region|retri\w+": _STAGES,
}
# Their public names work. The rest are their helpers and imports.
_INNER_MODULES = {
    r"tilelang(\.\w+)?\.language\.[\w.]+": "it is a detail of TileLang; docs/language.md lists the language's names",
    r"tilelang\.(jit\.kernel|engine\.callback|layout\.\w+)": _STAGES,
}
_LANGUAGE = r"tilelang(\.(cuda|rocm|cpu))?\.(language|dtypes)(\.[\w.]+)?|tvm\.(tirx?|script)(\.[\w.]+)?"


def _under(module: str, areas: dict[str, str]) -> str:
    return next((fix for pattern, fix in areas.items() if re.fullmatch(rf"({pattern})(\.[\w.]+)?", module)), "")


def is_foreign(module: str) -> bool:
    return bool(_under(module, _FOREIGN))


def module_fix(module: str) -> str:
    return _under(module, _MODULES)


def is_listed_module(path: str) -> bool:
    """Whether `package.name`, which nobody has imported, is a module rather than one of the package's names."""
    package, _, name = path.rpartition(".")
    return bool(module_fix(path)) and not module_fix(package) and not name[0].isupper()


def name_fix(module: str, name: str) -> str:
    """What replaces a name of TileLang's or TVM's. Nothing for a name that they do not have either."""
    of_language = fix_for(name) if re.fullmatch(_LANGUAGE, module) else ""
    of_module = module_fix(module) or module_fix(f"{module}.{name}")
    return of_language or of_module or fix_for(name, _NAMES) or fix_for(module, _INNER_MODULES)
