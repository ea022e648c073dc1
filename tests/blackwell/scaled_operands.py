"""Random block-scaled operands, with their values as ml_dtypes reads them."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

FP4, E4M3, E5M2 = "float4_e2m1fn", "float8_e4m3fn", "float8_e5m2"


class Operand(NamedTuple):
    """`codes` has a byte for each `[row, k]`, and `words` is `[row, word]`."""

    dtype: str
    codes: np.ndarray
    words: np.ndarray
    values: np.ndarray

    def tensor(self, k_major=True):
        codes = np.ascontiguousarray(self.codes if k_major else self.codes.T)
        if self.dtype == FP4:
            return codes[:, ::2] | codes[:, 1::2] << 4
        return codes.view(getattr(ml_dtypes, self.dtype))


def operand(rng, dtype, rows, depth, granularity):
    """Every sum of a thousand of their products is exact in float32. An e4m3 scale has a sign, which is ignored."""
    element = getattr(ml_dtypes, dtype)
    codes = (
        rng.integers(0, 16, (rows, depth), np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32).astype(element)
    )
    shape = rows, -(-depth // (4 * granularity)) * 4
    if granularity == 16:
        scales = rng.choice([1, 1.5, 2, 3, -1, -3], shape).astype(ml_dtypes.float8_e4m3fn)
    else:
        scales = rng.integers(126, 130, shape, np.uint8).view(ml_dtypes.float8_e8m0fnu)
    values = codes.astype(float) * np.abs(scales.astype(float)).repeat(granularity, 1)[:, :depth]
    return Operand(dtype, codes.view(np.uint8), scales.view("<u4"), values)
