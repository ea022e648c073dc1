"""Another legal rounding of each inexact operation, exaggerated.

How far a result moves under it shows how far a correct compiler or GPU may move it, by summing in another order, fusing
a product or approximating a function (Monte Carlo arithmetic). Exact results stay exact, and equal ones equal.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.isa import scalar

_WIDE_UNITS = 8  # of the last place, for 32 bits and more; a narrow operation moves by one
_CAST_UNITS = 1 / 8  # enough to tip a value that lies near the middle between two results
_TF32, _FP8_SUM, _APPROXIMATION = 2.0**-9, 2.0**-13, 2.0**-11  # relative errors of the hardware
_TRUNCATED_TERM = 2.0**-25  # of the sum: tensor cores cut each term off two bits below its last place
_SINE = 2.0**-20  # an absolute one
_ARITHMETIC = ("add", "sub", "mul", "div", "fma", "sqrt")
_EXACT = ("select", "bitcast", "neg", "abs", "min", "max", "floor", "ceil", "trunc", "round", "copysign")


@cache
def _epsilon(dtype: ir.DType) -> float:
    """Return the distance from 1 to the next value."""
    return next(2.0**-bits for bits in range(52, 0, -1) if ir.representable(1 + 2.0**-bits, dtype) != 1)


def _unit(dtype: ir.DType) -> float:
    return _epsilon(dtype) * (_WIDE_UNITS if dtype.bits >= 32 else 1)


def _wide(values: Any) -> Any:
    return values.astype(np.float64)


def _whole(*arrays: Any) -> bool:
    return all((each == np.rint(each)).all() for each in arrays)


@dataclass(frozen=True)
class Jitter:
    """Samples 0 and 1 move everything away from zero and toward it, as a biased rounding would. The rest are random.

    With `hardware`, what only a real GPU does inexactly moves too.
    """

    sample: int
    hardware: bool = False

    def _noise(self, wide: Any, dtype: ir.DType) -> Any:
        """Return a number from -1 to 1 that is a function of the value."""
        if self.sample < 2:
            return np.copysign(1 / _WIDE_UNITS if dtype.bits >= 32 else 1.0, wide) * (-1) ** self.sample
        mixed = np.asarray(wide).view(np.uint64) + np.uint64(self.sample)
        for _ in range(2):
            mixed = (mixed ^ mixed >> np.uint64(31)) * np.uint64(0x9E3779B97F4A7C15)
        return mixed.view(np.int64) / 2.0**63

    def _moved(self, result: Any, wide: Any, reach: Any) -> Any:
        dtype = scalar.dtype_of(result)
        moved = scalar.cast(np.asarray(wide + reach * self._noise(wide, dtype)), dtype)
        return np.where(np.isfinite(wide + reach) & (reach != 0), moved, result)[()]

    def cast(self, values: Any, result: Any) -> Any:
        if not scalar.dtype_of(values).is_float or not scalar.dtype_of(result).is_float:
            return result
        wide = _wide(values)
        reach = abs(wide) * (
            _epsilon(scalar.dtype_of(result)) * _CAST_UNITS * (_WIDE_UNITS if result.itemsize > 2 else 1)
        )
        return self._moved(result, wide, reach * (wide != _wide(result)))

    def operator(self, node: ir.Op, function: scalar.Function) -> scalar.Function:
        name, dtype = node.name, node.dtype
        if name in _EXACT or not dtype.is_float:
            return function
        if name == "cast":
            return lambda values: self.cast(values, function(values))
        precise = scalar.function(name, ir.FLOAT64) if name in _ARITHMETIC and dtype != ir.FLOAT64 else None

        def arithmetic(*args: Any) -> Any:
            result = function(*args)
            wide = precise(*map(_wide, args)) if precise else _wide(result)
            return self._moved(result, wide, abs(wide) * _unit(dtype) * (not precise or wide != _wide(result)))

        def approximated(*args: Any) -> Any:
            """Perturb a maths function. Its argument is scaled or reduced first, and a fast one flushes subnormals."""
            result = arithmetic(*(self._moved(each, _wide(each), abs(_wide(each)) * _unit(dtype)) for each in args))
            if name.endswith(("sin", "cos", "tan", "tanh")) and dtype != ir.FLOAT64:
                of_tanh = abs(_wide(result)) * _APPROXIMATION if self.hardware and name.endswith("tanh") else 0
                result = self._moved(result, _wide(result), _SINE + of_tanh)
            return scalar.flush(result) if self.sample == 1 and dtype == ir.FLOAT32 else result

        is_division = name.endswith(("div", "mod"))
        return arithmetic if name in _ARITHMETIC or (is_division and precise) else approximated

    def sum(self, result: Any, terms: Any, add: Callable[[Any], Any], count: int) -> Any:
        """Perturb `result`, which `add` has made of `terms`, up to `count` at a time."""
        dtype = scalar.dtype_of(result)
        if not dtype.is_float:
            return result
        size = add(abs(_wide(terms)))
        return self._summed(result, size, _unit(dtype) * max(math.sqrt(count) / 4, 1), _whole(_wide(terms)))

    def product(self, result: Any, left: Any, right: Any, old: Any) -> Any:
        dtype = scalar.dtype_of(result)
        if not dtype.is_float:
            return result
        unit = _unit(dtype) * max(math.sqrt(len(right)) / 4, 1)
        if self.hardware and self.sample < 2 and dtype == ir.FLOAT32:  # a bias, which grows with the count of terms
            unit = max(unit, _TRUNCATED_TERM * len(right) * _WIDE_UNITS)
        a, b, before = _wide(left), _wide(right), _wide(old)
        products, exact = abs(a) @ abs(b), _whole(a, b, before)
        size = products + abs(before)
        if left.dtype == np.float32 and not (exact and max(abs(a).max(), abs(b).max()) * _TF32 <= 1):
            size, exact = size + products * (_TF32 * _WIDE_UNITS / unit), False  # some chips keep all the bits
        if left.itemsize == 1 and self.hardware:
            unit, exact = max(unit, _FP8_SUM * len(right) / 4 * _WIDE_UNITS), False  # Hopper truncates each term
        return self._summed(result, size, unit, exact)

    def _summed(self, result: Any, size: Any, unit: float, whole: bool) -> Any:
        """Perturb a sum, unless its terms are small whole numbers, which add exactly in any order."""
        is_exact = whole & (size * _epsilon(scalar.dtype_of(result)) <= 1)
        return self._moved(result, _wide(result), size * unit * ~is_exact)

    def update(self, update: Callable[..., Any]) -> Callable[..., Any]:
        """Return the perturbed update of an atomic. One that only chooses between its operands stays exact."""

        def moved(old: Any, *operands: Any) -> Any:
            new, terms = update(old, *operands), np.stack([old, *operands])
            return np.where((new == terms).any(0), new, self.sum(new, terms, lambda each: each.sum(0), 2))

        return moved

    def instruction(self, instruction: ir.Instruction, results: Sequence[Any]) -> list[Any]:
        """Perturb the results of the user's own approximations and products, and of what a model stands in for."""
        return [
            self._moved(each, _wide(each), abs(_wide(each)) * (_APPROXIMATION * _WIDE_UNITS))
            if self.hardware and instruction.inexact and scalar.dtype_of(each).is_float
            else each
            for each in results
        ]
