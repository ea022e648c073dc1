"""`gt.compile`."""

from __future__ import annotations

from itertools import zip_longest
from typing import Any

from glasstile.api.kernel import JITKernel
from glasstile.diagnostics import CompileError, forks
from glasstile.isa.chips import Chip
from glasstile.isa.machine import check_executable
from glasstile.kernels.compile import dumps
from glasstile.kernels.compile.build import Case, Config
from glasstile.kernels.compile.dispatch import Family, program_of
from glasstile.kernels.compile.hooks import active_hooks
from glasstile.kernels.compile.options import nearest, parse_flags, parse_pass_configs
from glasstile.kernels.compile.variant import Variant
from glasstile.runtime.targets import Target, parse_target
from glasstile.tools.inspect import dump_words

# TileLang's keywords that choose among things of which we have one.
_WITHOUT_EFFECT = ("execution_backend", "target_host", "verbose", "debug_root_path")
_KEYWORDS = ("out_idx", "target", "pass_configs", "dump", "check", "sim", "compile_flags", *_WITHOUT_EFFECT)


@forks.postponed()
def compile(
    func: Any,
    out_idx: Any = None,
    target: Any = "auto",
    pass_configs: Any = None,
    dump: Any = None,
    *,
    check: bool = True,
    sim: Any = None,
    compile_flags: Any = None,
    **tilelang_keywords: Any,
) -> JITKernel:
    """Compile a `T.prim_func`, or a family from `gt.dispatch`, into a callable kernel.

    out_idx        The positions of the parameters that each call allocates, uninitialised, and returns.
    target         `"auto"`, `"sim"`, `"cuda"` or `"hip"`; the last three may name a chip, as in `"sim:sm_80"`.
    pass_configs   Options, by our keys (`"gt.fast_math"`) or by TileLang's.
    dump           Words that name what to print while compiling, added to those of `GLASSTILE_DUMP`.
    check          Whether the simulator looks for races, overruns and other faults.
    sim            A `gt.SimOptions`.
    compile_flags  Further flags for the device compiler.
    """
    for keyword in tilelang_keywords:
        if keyword not in _WITHOUT_EFFECT:
            raise CompileError("option", f"`gt.compile` has no option `{keyword}`", fix=nearest(keyword, _KEYWORDS))
    members = func.members if isinstance(func, Family) else (({}, program_of(func)),)
    where = parse_target(target)
    _check_sim_options(sim)
    hooks = active_hooks()
    words, further_flags = dump_words.parse(dump, hooks), parse_flags(compile_flags)
    present = _present_chip(where)
    chip = present or where.default_chip
    variants = []
    for (limits, program), function in zip_longest(members, func.functions if isinstance(func, Family) else [func]):
        options, flags = parse_pass_configs(pass_configs, function)
        config = Config(options, flags + further_flags, hooks, words, bool(check), sim)
        if sim is not None and where.kind == "sim":
            from glasstile.kernels.call.as_written import with_blocks_in_place

            program, config = with_blocks_in_place(program, config)
        variants.append((dict(limits), Variant(program, out_idx, config, chip)))
    kernel = JITKernel(variants, where, getattr(func, "traced_remarks", ()))
    for (_, variant), build in zip(variants, kernel.builds):
        dumps.watch(build, hooks.observers)
        # Make what a call will need, so that a wrong program fails here and not at its first call.
        if present or (where.is_gpu and where.chip):
            _ = build.binary
        elif where.kind == "sim":
            check_executable(build.program)
        else:
            _ = (variant.build_for(Case(chip, tile_level=True)) if where.kind == "auto" else build).program
    dump_words.finish(kernel)
    return kernel


def _check_sim_options(given: Any) -> None:
    if given is not None:
        from glasstile.sim import Settings

        if not isinstance(given, Settings):
            raise CompileError("option", f"`sim` must be a `gt.SimOptions`, not {type(given).__name__}")


def _present_chip(target: Target) -> Chip | None:
    """The chip of the current GPU, for a target that leaves the choice to it."""
    if target.kind == "sim" or target.chip:
        return None
    from glasstile.runtime import devices

    device = devices.current(None if target.kind == "auto" else target.kind)
    return device.trusted(device.chip) if device and device.chip else None
