"""The faults that only a program as it was written can show, and whether it may have one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from glasstile import ir
from glasstile.analysis.private_state import observed_in_loop
from glasstile.analysis.uniformity import may_split_tile_ops
from glasstile.isa.nvidia.dependent_launch import is_dependent
from glasstile.sim.checks.integers import integer_checks
from glasstile.sim.checks.lifetimes import allocated_in_loops


def kinds_in_doubt(kernel: ir.Kernel, scalars: Mapping[ir.Var, Any]) -> set[str]:
    """Return the kinds of fault that lowering would hide, and that cannot be ruled out for these arguments."""
    integers = integer_checks(kernel, scalars)
    doubts = {
        "divergent_barrier": may_split_tile_ops(kernel.body),
        "overflow": integers.exact or integers.sums,
        "division_by_zero": integers.divisions,
        "uninitialized": allocated_in_loops(kernel),
        "race": is_dependent(kernel)
        or any(isinstance(stmt, ir.Parallel) and observed_in_loop(stmt) for stmt in ir.walk(kernel.body)),
    }
    return {kind for kind, is_in_doubt in doubts.items() if is_in_doubt}
