"""An atomic that the chip has no instruction for loses no update when many threads meet at one element."""

import ml_dtypes  # noqa: F401 (gives NumPy its bfloat16)
import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T

BINS, COUNT = 7, 448
_UFUNCS = {"add": np.add, "max": np.maximum, "min": np.minimum, "xor": np.bitwise_xor}


@pytest.mark.also_on("sim:gfx942")
@pytest.mark.parametrize("order", ["relaxed", "acq_rel"])
@pytest.mark.parametrize(
    ("op", "dtype"), [("add", "int8"), ("xor", "uint16"), ("add", "bfloat16"), ("max", "float32"), ("min", "float64")]
)
def test_contended_updates_in_global_and_shared_memory(op, dtype, order, target):
    update = getattr(T, f"atomic_{op}")

    @T.prim_func
    def kernel(A: T.Tensor((2, COUNT), dtype), Out: T.Tensor((3, BINS), dtype)):
        with T.Kernel(2, threads=64) as block:
            own = T.alloc_shared(BINS, dtype)
            T.copy(Out[block, :], own)
            for i in T.Parallel(COUNT):
                update(own[i % BINS], A[block, i], memory_order=order)
                update(Out[2, i % BINS], A[block, i], memory_order=order)
            T.copy(own, Out[block, :])

    rng = np.random.default_rng(0)
    a, out = (rng.integers(-2, 3, shape).astype(dtype) for shape in ((2, COUNT), (3, BINS)))
    terms = a.reshape(2, -1, BINS)
    parts = zip(out, (*terms, terms.reshape(-1, BINS)))
    wanted = [_UFUNCS[op].reduce(np.vstack([first, rest]), dtype=dtype) for first, rest in parts]
    gt.compile(kernel, target=target)(a, out)
    np.testing.assert_array_equal(out, wanted)
