"""A program with all the builds that its calls have needed."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from glasstile import ir
from glasstile.isa.chips import Chip
from glasstile.kernels.compile.build import Build, Case, Config
from glasstile.runtime.signature import Sharing, Signature, output_positions


class Variant:
    def __init__(self, program: ir.Program, out_idx: Any, config: Config, chip: Chip) -> None:
        # With `out_idx` in the IR, the simulator knows that those tensors start undefined.
        self.program = replace(program, outputs=output_positions(program, out_idx))
        self.config, self.chip = config, chip
        self.signature = Signature(self.program)
        self._builds: dict[Case, Build] = {}

    def build(self, unaligned: frozenset[int] = frozenset(), overlapping: bool = False) -> Build:
        """The build for the kernel's chip. The arguments are those of `passes.context.Context`."""
        return self.build_for(Case(self.chip, frozenset(unaligned), Sharing(overlapping=overlapping)))

    def build_for(self, case: Case) -> Build:
        return self._builds.get(case) or self._builds.setdefault(case, Build(self.program, self.config, case))
