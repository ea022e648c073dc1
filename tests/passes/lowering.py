"""What the tests of the passes share."""

import numpy as np

import glasstile as gt


def integers(*shape, dtype=np.float32, seed=0, most=4):
    """Small enough that every order of summation gives the same bits."""
    return np.random.default_rng([seed, *shape]).integers(-most, most + 1, shape).astype(dtype)


def expect(func, target, inputs, expected, **options):
    """Run `func` on the inputs and a poisoned output, and compare."""
    out = np.full(expected.shape, np.nan if expected.dtype.kind == "f" else -99, expected.dtype)
    kernel = gt.compile(func, target=target, **options)
    kernel(*inputs, out)
    np.testing.assert_array_equal(out, expected)
    return kernel


def remarks(func, topic, chip="sm_90a", **options):
    return [each for each in gt.compile(func, target=f"sim:{chip}", **options).remarks if each.topic == topic]


def final_ir(func, chip="sm_90a", stage="clean_up", **options):
    return gt.compile(func, target=f"sim:{chip}", **options).stages[stage]


def codes(kernel):
    return {each.code for each in kernel.remarks}
