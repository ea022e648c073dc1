"""The options and checks of the simulator that speak of the program as written, when a chip's final IR is what runs."""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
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


def _kinds_in_doubt(call: Call, chip: Chip) -> set[str]:
    """A program with a breakpoint is left out, since it would stop there twice."""
    from glasstile.sim.checks.doubts import kinds_in_doubt

    config, kernels = call.variant.config, call.variant.program.kernels
    if not config.check or any(isinstance(stmt, ir.Breakpoint) for each in kernels for stmt in ir.walk(each.body)):
        return set()
    scalars = {**call.values, ir.WARP_SIZE: chip.warp_size}
    return {kind for kernel in kernels for kind in kinds_in_doubt(kernel, scalars)}


def look_first(call: Call, chip: Chip) -> None:
    """Run the program as written on copies of the tensors, if it may show something that the chip's final IR cannot.

    Lowering turns edges into branches, packs floats, simplifies indices, reuses registers from one iteration to the
    next, and gives each thread its share of a tile operation whatever the others do.
    """
    from glasstile.sim import Simulator

    settings = call.variant.config.sim
    is_asked = settings is not None and (settings.report_edges or settings.find_nan)
    kinds = _kinds_in_doubt(call, chip)
    if not is_asked and not kinds:
        return
    build = call.variant.build_for(Case(chip, sharing=call.sharing, tile_level=True))
    if build.passes:
        quiet = replace(build.simulator.settings, observer=None, progress=False)
        arrays = staging.detached(call.given) + call.host_scratch(build.program, quiet.sm_count)
        try:
            Simulator(build.program, chip, quiet, as_written=True).run(arrays, call.values)
        except KernelFault as fault:
            if is_asked or fault.kind in kinds:  # the chip's own run reports the others
                raise
