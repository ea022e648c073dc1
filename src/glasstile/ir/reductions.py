"""The operator behind each kind of reduction and scan, and the value that it starts from."""

from __future__ import annotations

import math

from glasstile.ir.dtypes import DType, finite_range
from glasstile.ir.expr import Const

# From the `op` of a `Reduce` or a `Scan` to the operator that combines two partial results.
COMBINERS = {
    **{"sum": "add", "max": "max", "min": "min", "and": "and", "or": "or", "xor": "xor"},
    **{"abssum": "add", "absmax": "max"},
}


def identity(op: str, dtype: DType, keeps_bits: bool = False) -> Const:
    """Return the result of a reduction over nothing. `op` is a key or a value of `COMBINERS`.

    A float sum starts from 0.0 and a maximum from minus infinity, which change a lone -0.0 or NaN. With `keeps_bits`
    they start from -0.0, and from NaN, which loses to every number.
    """
    if keeps_bits and dtype.is_float:
        return Const(math.nan if op in ("max", "min") else -0.0, dtype)
    low, high = (-math.inf, math.inf) if dtype.is_float else finite_range(dtype)
    return Const({"max": low, "min": high, "and": -1}.get(op, 0), dtype)
