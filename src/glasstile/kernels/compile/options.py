"""`pass_configs`: our keys, and TileLang's mapped onto them."""

from __future__ import annotations

import difflib
import re
import shlex
import sys
from collections.abc import Mapping, Sized
from dataclasses import fields
from enum import Enum
from typing import Any

from glasstile.diagnostics import CompileError
from glasstile.passes.context import Options


class PassConfigKey(str, Enum):
    """TileLang's keys. Those without a counterpart in `Options` tune passes that we do not have, and change nothing."""

    ARITH_Z3_RLIMIT = "arith.z3_rlimit"
    CUDA_KERNELS_OUTPUT_DIR = "cuda.kernels_output_dir"
    TIR_ADD_LOWER_PASS = "tirx.add_lower_pass"
    TIR_DISABLE_CSE = "tirx.disable_cse_tir"
    TIR_DISABLE_STORAGE_REWRITE = "tirx.disable_storage_rewrite"
    TIR_DISABLE_VECTORIZE = "tirx.disable_vectorize"
    TIR_ENABLE_DEBUG = "tirx.enable_debug"
    TIR_ENABLE_EQUIV_TERMS_IN_CSE = "tir.enable_equiv_terms_in_cse_tir"
    TIR_MERGE_STATIC_SMEM = "tirx.merge_static_smem"
    TIR_NOALIAS = "tirx.noalias"
    TIR_SIMPLIFY = "tirx.Simplify"
    TIR_USE_ASYNC_COPY = "tirx.use_async_copy"
    TL_AST_PRINT_ENABLE = "tl.ast_print_enable"
    TL_CONFIG_INDEX_BITWIDTH = "tl.config_index_bitwidth"
    TL_CPU_PARALLEL = "tl.cpu_parallel"
    TL_CPU_PARALLEL_MIN_TRIP = "tl.cpu_parallel_min_trip"
    TL_CUDA_COMPILER = "tl.cuda_compiler"
    TL_DEBUG_MERGE_SHARED_MEMORY_ALLOCATIONS = "tl.debug_merge_shared_memory_allocations"
    TL_DEVICE_COMPILE_FLAGS = "tl.device_compile_flags"
    TL_DISABLE_BUFFER_INIT_CHECK = "tl.disable_buffer_init_check"
    TL_DISABLE_DATA_RACE_CHECK = "tl.disable_data_race_check"
    TL_DISABLE_DYNAMIC_TAIL_SPLIT = "tl.disable_dynamic_tail_split"
    TL_DISABLE_FAST_MATH = "tl.disable_fast_math"
    TL_DISABLE_LOOP_UNSWITCHING = "tl.disable_loop_unswitching"
    TL_DISABLE_OUT_OF_BOUND_WARNING = "tl.disable_out_of_bound_warning"
    TL_DISABLE_PRELOWER_SEMANTIC_CHECK = "tl.disable_prelower_semantic_check"
    TL_DISABLE_SAFE_MEMORY_ACCESS = "tl.disable_safe_memory_legalize"
    TL_DISABLE_SHARED_MEMORY_REUSE = "tl.disable_shared_memory_reuse"
    TL_DISABLE_SHUFFLE_ELECT = "tl.disable_shuffle_elect"
    TL_DISABLE_THREAD_STORAGE_SYNC = "tl.disable_thread_storage_sync"
    TL_DISABLE_TMA_LOWER = "tl.disable_tma_lower"
    TL_DISABLE_VECTORIZE_256 = "tl.disable_vectorize_256"
    TL_DISABLE_WARP_SPECIALIZED = "tl.disable_warp_specialized"
    TL_DISABLE_WGMMA = "tl.disable_wgmma"
    TL_DUMP_IR_DIR = "tl.dump_ir_path"
    TL_DYNAMIC_ALIGNMENT = "tl.dynamic_alignment"
    TL_EMIT_LINE_DIRECTIVES = "tl.emit_line_directives"
    TL_ENABLE_AGGRESSIVE_SHARED_MEMORY_MERGE = "tl.enable_aggressive_shared_memory_merge"
    TL_ENABLE_ASYNC_COPY = "tl.enable_async_copy"
    TL_ENABLE_AUTO_SCHEDULE = "tl.enable_auto_schedule"
    TL_ENABLE_AUTO_WARP_SPECIALIZATION = "tl.enable_auto_warp_specialization"
    TL_ENABLE_DUMP_IR = "tl.enable_dump_ir"
    TL_ENABLE_FAST_MATH = "tl.enable_fast_math"
    TL_ENABLE_FP32X2_REDUCTION = "tl.enable_fp32x2_reduction"
    TL_ENABLE_LOWER_LDGSTG = "tl.enable_lower_ldgstg"
    TL_ENABLE_LOWER_LDGSTG_PREDICATED = "tl.enable_lower_ldgstg_predicated"
    TL_ENABLE_PTXAS_VERBOSE_OUTPUT = "tl.enable_ptxas_verbose_output"
    TL_ENABLE_REDUCER_PLAN_VERBOSE = "tl.enable_reducer_plan_verbose"
    TL_ENABLE_VECTORIZE_PLANNER_VERBOSE = "tl.enable_vectorize_planner_verbose"
    TL_FORCE_LET_INLINE = "tl.force_let_inline"
    TL_IF_STMT_BINDING_INLINE_REPLAYABLE_BINDS = "tl.if_stmt_binding_inline_replayable_binds"
    TL_LAYOUT_COST_MODEL = "tl.layout_cost_model"
    TL_LAYOUT_VISUALIZATION_ENABLE = "tl.layout_visualization_enable"
    TL_LAYOUT_VISUALIZATION_FORMATS = "tl.layout_visualization_formats"
    TL_LOOP_UNSWITCHING_ALLOW_NON_TRIVIAL_ELSE = "tl.loop_unswitching_allow_non_trivial_else"
    TL_PASS_PROFILE = "tl.pass_profile"
    TL_PASS_PROFILE_THRESHOLD_MS = "tl.pass_profile_threshold_ms"
    TL_PTXAS_REGISTER_USAGE_LEVEL = "tl.ptxas_register_usage_level"
    TL_REDUCER_FORCE_BASELINE = "tl.reducer_force_baseline"
    TL_SIMPLIFY = "tl.Simplify"
    TL_SIMPLIFY_APPLY_CONSTRAINTS_TO_BOOLEAN_BRANCHES = "apply_constraints_to_boolean_branches"
    TL_SIMPLIFY_CONVERT_BOOLEAN_TO_AND_OF_ORS = "convert_boolean_to_and_of_ors"
    TL_SIMPLIFY_ENABLE_LET_INLINE = "enable_simplify_let_inline"
    TL_SIMPLIFY_PROPAGATE_KNOWNS_TO_PROVE_CONDITIONAL = "propagate_knowns_to_prove_conditional"
    TL_SIMPLIFY_PROPAGATE_KNOWNS_TO_SIMPLIFY_EXPRESSIONS = "propagate_knowns_to_simplify_expressions"
    TL_SIMPLIFY_TRANSITIVELY_PROVE_INEQUALITIES = "transitively_prove_inequalities"
    TL_STORAGE_REWRITE_DETECT_INPLACE = "tl.storage_rewrite_detect_inplace"


_Key = PassConfigKey
_SWITCHES = {  # the field of `Options`, and the value that a true key gives it
    _Key.TL_ENABLE_FAST_MATH: ("fast_math", True),
    _Key.TL_DISABLE_FAST_MATH: ("fast_math", False),
    _Key.TL_DISABLE_WARP_SPECIALIZED: ("warp_specialize", False),
    _Key.TL_DISABLE_TMA_LOWER: ("tma", False),
    _Key.TL_DISABLE_WGMMA: ("wgmma", False),
    _Key.TL_DISABLE_THREAD_STORAGE_SYNC: ("implicit_barriers", False),
    _Key.TL_ENABLE_ASYNC_COPY: ("async_copy", True),
    _Key.TIR_DISABLE_VECTORIZE: ("vectorize", False),
}
# What nvcc needs and our compilers refuse: these concern its host compiler, or turn on what is always on here.
_FOR_NVCC = re.compile(r"-O[23]|--?(expt-[\w-]+|extended-lambda|shared)|-Wno-.*|(-Xcompiler|--compiler-options)=.*")
_OURS = {f"gt.{each.name}": each for each in fields(Options)}
_THEIRS = {spelling: key for key in _Key for spelling in (key.value, key.value.replace("tirx.", "tir."))}


def nearest(word: str, known: Any) -> str:
    """A question for an error's `fix`, or nothing."""
    return "".join(f"did you mean `{each}`?" for each in difflib.get_close_matches(word, list(known), 1, 0.5))


def _switch(name: str, value: Any) -> bool:
    if isinstance(value, Sized) or value not in (True, False):
        raise CompileError("option", f"the option `{name}` must be True or False, not {value!r}")
    return bool(value)


def _one_by_one(word: str) -> list[str]:
    """nvcc splits a list of options for ptxas at its commas, and NVRTC does not."""
    flag, _, listed = word.partition("=")
    is_list = flag in ("-Xptxas", "--ptxas-options")
    return [f"--ptxas-options={each}" for each in listed.split(",") if each] if is_list else [word]


def parse_flags(flags: Any) -> tuple[str, ...]:
    """Flags for the device compiler, from a string or a list of strings."""
    parts = [] if flags is None else [flags] if isinstance(flags, str) else flags
    if not isinstance(parts, list | tuple) or not all(isinstance(part, str) and "\0" not in part for part in parts):
        raise CompileError("option", f"compiler flags must be a string or a list of strings, not {flags!r}")
    joined = re.sub(r"(-Xcompiler|--compiler-options|-Xptxas|--ptxas-options)\s+", r"\1=", " ".join(parts))
    lexer = shlex.shlex(joined, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if sys.platform == "win32":  # a backslash parts a path there, and escapes nothing
        lexer.escape = ""
    try:
        words = list(lexer)
    except ValueError as error:
        raise CompileError("option", f"the compiler flags {flags!r} cannot be split: {error}") from None
    return tuple(each for word in words if not _FOR_NVCC.fullmatch(word) for each in _one_by_one(word))


def parse_pass_configs(pass_configs: Any, func: Any = None) -> tuple[Options, tuple[str, ...]]:
    """The options for the passes, and flags for the device compiler. Our keys win over TileLang's.

    `func` may have options and flags of its own, from annotations in its body. `pass_configs` wins over those.
    """
    if not isinstance(pass_configs, Mapping | None):
        raise CompileError("option", f"`pass_configs` must be a mapping, not {type(pass_configs).__name__}")
    ours: dict[str, Any] = {}
    theirs: dict[str, Any] = {}
    flags: tuple[str, ...] = ()
    for spelling, value in (*getattr(func, "pass_configs", {}).items(), *(pass_configs or {}).items()):
        name = str(getattr(spelling, "value", spelling))
        key = _THEIRS.get(name)
        if name in _OURS:
            ours[_OURS[name].name] = _switch(name, value) if isinstance(_OURS[name].default, bool) else value
        elif key is None:
            notes = [f"ours: {', '.join(_OURS)}"]
            raise CompileError(
                "option", f"there is no option `{name}`", notes=notes, fix=nearest(name, _OURS | _THEIRS)
            )
        elif key is _Key.TL_DEVICE_COMPILE_FLAGS:
            flags = parse_flags(value)
        elif key in _SWITCHES:
            field, when_true = _SWITCHES[key]
            theirs[field] = when_true == _switch(name, value)
    return Options(**theirs | ours), parse_flags(getattr(func, "compile_flags", None)) + flags
