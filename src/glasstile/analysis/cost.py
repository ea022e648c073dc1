"""How many cycles of one multiprocessor a statement takes, on the engine that runs it.

These are throughputs at the chip's peak rates, for a block that has the multiprocessor to itself. The scheduler ranks
the orders of a loop's tile operations by them, and `tools/predict` prices the per-thread code that comes of those.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from glasstile import ir
from glasstile.isa.chips import Chip

_SPECIAL_FUNCTIONS = ("exp", "exp2", "exp10", "log", "log2", "log10", "tanh", "rsqrt", "sin", "cos")
_BRANCH_TAKEN = 0.5  # the share of the time that either arm of a branch is taken to run

# The instructions of an accurate float32 function, from tools/measure_card.py. The other functions take `_OF_OTHERS`.
_ROUTINES = {"div": 17, "sqrt": 11.5, "rsqrt": 5, "exp": 9.5, "exp2": 5, "tanh": 18, "pow": 82}
_ROUNDINGS = ("floor", "ceil", "trunc", "round")
_OF_OTHERS, _OF_INTEGER_DIVISION, _OF_FLOAT64 = 26, 17, 2
_FREE = ("bitcast", "wrapped", "neg", "abs", "not")  # the next instruction applies them to its operand


class Cycles(NamedTuple):
    """The time on the tensor cores, in the threads' own instructions, and of the latter in special functions."""

    tensor: float = 0
    threads: float = 0
    special: float = 0


def _sum(parts: list[Cycles], times: float = 1) -> Cycles:
    return Cycles(*(times * sum(each) for each in zip(*parts)))


def _share(expr: ir.Expr, loop: ir.Parallel) -> float:
    """The share of a thread's iterations that compute `expr`: one that follows only the row is computed once for it."""
    if loop.layout is None or any(stmt.defines() for stmt in ir.walk(loop.body)):
        return 1
    return 1 / math.prod(slots for var, slots in zip(loop.vars, loop.layout.slot_shape) if var not in expr.vars)


def instructions(node: ir.Op) -> tuple[float, float]:
    """Return the instructions of one operation in one thread, and how many of those are special functions."""
    name, widest = node.name, max((node.dtype, node.args[-1].dtype), key=lambda dtype: dtype.bits)
    if name in _FREE or (name == "cast" and not node.dtype.is_float and not node.args[0].dtype.is_float):
        return 0, 0
    width = 1 if widest.bits < 64 else _OF_FLOAT64
    if name in ir.FAST_MATH or name in _ROUNDINGS:
        return 1, 1
    if node.dtype.is_float and (name in ir.MATH or name in ("div", "pow", "atan2", "fmod")):
        return _ROUTINES.get(name, _OF_OTHERS) * width**2, 1
    if name in ir.DIVISIONS or name in ("udiv", "urem"):
        return (3 * width, 0) if isinstance(node.args[1], ir.Const) else (_OF_INTEGER_DIVISION * width**2, 1)
    return width, 0


def thread_cycles(count: float, functions: float, chip: Chip) -> Cycles:
    """The time of `count` instructions, summed over the threads, of which `functions` are special."""
    return Cycles(0, count / chip.rates.operations, functions / chip.rates.special_functions)


def product_cycles(multiplies: float, item_bytes: float, chip: Chip) -> float:
    return multiplies * item_bytes / 2 / chip.rates.multiplies


def _of_elements(loop: ir.Parallel, chip: Chip) -> Cycles:
    """Arithmetic, special functions and memory accesses run side by side, so the slowest of them sets the time."""
    inside, rates = list(ir.walk(loop.body)), chip.rates
    operations = [
        expr
        for expr in ir.subexpressions(*(expr for stmt in inside for expr in ir.expressions(stmt)))
        if isinstance(expr, ir.Op) and expr.dtype.is_float
    ]
    functions = sum(_share(each, loop) for each in operations if each.name.removeprefix("fast_") in _SPECIAL_FUNCTIONS)
    calls = sum(isinstance(stmt, ir.Call) for stmt in inside)
    moved_bytes = sum(
        each.buffer.dtype.bytes
        for each in ir.all_effects(loop)
        if each.buffer.scope in (ir.Scope.GLOBAL, ir.Scope.SHARED)
    )
    extents = (loop.layout.slots, loop.layout.threads) if loop.layout else (ir.as_int(e) or 1 for e in loop.extents)
    elements = math.prod(extents)
    _, arithmetic, special = thread_cycles(elements * max(len(operations) + calls, 1), elements * functions, chip)
    return Cycles(0, max(arithmetic, special, elements * moved_bytes / rates.shared_bytes), special)


def cycles(stmt: ir.Stmt, chip: Chip) -> Cycles:
    """Copies between global and shared memory count for nothing: an engine of their own makes them."""
    match stmt:
        case ir.Gemm():
            return Cycles(tensor=product_cycles(math.prod(stmt.mnk), stmt.a.buffer.dtype.bytes, chip))
        case ir.Parallel():
            return _of_elements(stmt, chip)
    if not isinstance(stmt, ir.If | ir.For | ir.While | ir.Role):
        return Cycles()
    nested = [cycles(each, chip) for body in ir.bodies(stmt) for each in body]
    trips = ir.as_int(stmt.extent) or 1 if isinstance(stmt, ir.For) else 1
    only_arithmetic = isinstance(stmt, ir.If) and not any(each.tensor for each in nested)
    return _sum(nested, _BRANCH_TAKEN if only_arithmetic else trips)


def total_cycles(body: ir.Body, chip: Chip) -> Cycles:
    return _sum([cycles(stmt, chip) for stmt in body])


def load_cycles(size_bytes: int, chip: Chip) -> float:
    """From the start of a load until its last byte is in shared memory, when it hits in L2."""
    return chip.rates.load_latency + size_bytes / chip.rates.load_bytes
