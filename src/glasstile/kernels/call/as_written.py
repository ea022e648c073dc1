"""Options of the simulator that speak of the program as written, although a chip's final IR is what runs."""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.uniformity import may_split_tile_ops
from glasstile.diagnostics import KernelFault
from glasstile.isa.chips import Chip
from glasstile.kernels.call.calls import Call
from glasstile.kernels.compile.build import Case, Config
from glasstile.runtime import staging


def with_blocks_in_place(program: ir.Program, config: Config) -> tuple[ir.Program, Config]:
    """Chosen blocks are those of `T.Kernel`, so no pass may renumber them, or give one the work of several."""
    if config.sim is None or config.sim.blocks is None:
        return program, config
    kernels = tuple(replace(kernel, block_order=None) for kernel in program.kernels)
    options = replace(config.options, persistent=False, balance_tiles=False)
    return replace(program, kernels=kernels), replace(config, options=options)


def _is_in_doubt(program: ir.Program) -> bool:
    """A kernel with a breakpoint is left out, since it would stop there twice."""
    stops = any(isinstance(stmt, ir.Breakpoint) for kernel in program.kernels for stmt in ir.walk(kernel.body))
    return not stops and any(may_split_tile_ops(kernel.body) for kernel in program.kernels)


def look_first(call: Call, chip: Chip) -> None:
    """List edges, find NaNs and find tile operations that threads disagree on, with copies of the tensors.

    Lowering turns edges into branches, packs floats, and gives each thread its share whatever the others do.
    """
    from glasstile.sim import Simulator

    settings = call.variant.config.sim
    is_asked = settings is not None and (settings.report_edges or settings.find_nan)
    if not is_asked and not (call.variant.config.check and _is_in_doubt(call.variant.program)):
        return
    build = call.variant.build_for(Case(chip, sharing=call.sharing, tile_level=True))
    if build.passes:
        quiet = replace(build.simulator.settings, observer=None, progress=False)
        try:
            Simulator(build.program, chip, quiet).run(staging.detached(call.given), call.values)
        except KernelFault as fault:
            if is_asked or fault.kind == "divergent_barrier":  # the chip's own run reports the others
                raise
