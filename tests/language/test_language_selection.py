"""Arg-reductions, sorting and top-k, against PyTorch's stable sort."""

import ml_dtypes
import numpy as np
import pytest
import torch
from language_helpers import execute, in_kernel, refused

import glasstile as gt
import glasstile.language as T


def awkward(shape, dtype, distinct=40):
    """Many ties, both zeros, both infinities, and NaNs of both signs in some of the lines."""
    rng = np.random.default_rng(sum(shape))
    x = rng.integers(-distinct, distinct, shape).astype(np.float64)
    if "float" in dtype:
        special = rng.choice([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan], shape)
        x = np.where(rng.random(shape) < 3 / max(shape), special, x / 4)
    return (x > 0 if dtype == "bool" else x if "float" in dtype else x.astype(np.int64)).astype(
        getattr(ml_dtypes, dtype, dtype)
    )


def select(operation, x, dim, count, target, threads=64, alloc=T.alloc_fragment, **options):
    shape = tuple(count if axis == dim % x.ndim else extent for axis, extent in enumerate(x.shape))

    @T.prim_func
    def main(X: T.Tensor(x.shape, x.dtype), Values: T.Tensor(shape, x.dtype), Indices: T.Tensor(shape, "int32")):
        with T.Kernel(1, threads=threads):
            tile, values, indices = alloc(x.shape, x.dtype), alloc(shape, x.dtype), alloc(shape, "int32")
            T.copy(X, tile)
            operation(tile, values=values, indices=indices, dim=dim)
            T.copy(values, Values)
            T.copy(indices, Indices)

    values, indices = np.ones(shape, x.dtype), np.full(shape, -7, np.int32)
    kernel = gt.compile(main, target=target, **options)
    kernel(x, values, indices)
    got, wanted = values.astype(np.float64), np.take_along_axis(x, indices, dim).astype(np.float64)
    np.testing.assert_array_equal(got, wanted)
    assert (np.signbit(got) == np.signbit(wanted))[got == 0].all()
    return indices, kernel


def order(x, dim, count, descending):
    exact = torch.from_numpy(x if x.dtype == np.int64 else x.astype(np.float64))
    return exact.sort(dim=dim, descending=descending, stable=True).indices.narrow(dim, 0, count).numpy()


@pytest.mark.parametrize(
    ("shape", "dim", "dtype", "alloc"),
    [
        ((6, 100), -1, "float32", T.alloc_fragment),
        ((37, 5), 0, "bfloat16", T.alloc_shared),
        ((300,), 0, "int64", T.alloc_fragment),
        ((2, 9, 3), 1, "float64", T.alloc_shared),
        ((5, 1), 1, "int8", T.alloc_fragment),
    ],
)
def test_nan_wins_an_arg_reduction_and_then_the_lowest_index(target, shape, dim, dtype, alloc):
    x = awkward(shape, dtype, distinct=5)
    for operation, reference in ((T.reduce_argmax, np.argmax), (T.reduce_argmin, np.argmin)):
        wanted = reference(x.astype(np.float64), dim, keepdims=True)
        np.testing.assert_array_equal(select(operation, x, dim, 1, target, alloc=alloc)[0], wanted)


@pytest.mark.also_on("sim:gfx942")
@pytest.mark.parametrize(
    ("shape", "dim", "dtype", "descending"),
    [
        ((3, 20), 1, "float32", False),
        ((333,), 0, "float16", True),
        ((150, 2), 0, "float64", False),
        ((2, 3, 2), 2, "uint8", True),
        ((2, 45), 1, "bool", False),
    ],
)
def test_a_sort_is_stable_with_nan_largest(target, shape, dim, dtype, descending):
    x = awkward(shape, dtype)
    got, _ = select(lambda *a, **k: T.sort(*a, **k, descending=descending), x, dim, shape[dim], target)
    np.testing.assert_array_equal(got, order(x, dim, shape[dim], descending))


@pytest.mark.also_on("sim:gfx942")
@pytest.mark.parametrize(
    ("shape", "dim", "count", "dtype", "distinct"),
    [
        ((8, 256), 1, 8, "float32", 4000),
        ((1001,), 0, 50, "bfloat16", 40),
        ((130, 3), 0, 5, "int64", 2),  # ties fill the room for candidates, so the filter repeats
        ((900,), 0, 150, "int32", 1),
        ((4, 30), 1, 2, "float8_e5m2", 9),
        ((4, 30), 1, 7, "int16", 9),
    ],
)
def test_top_k_gives_the_largest_first(target, shape, dim, count, dtype, distinct):
    x = awkward(shape, dtype, distinct)
    got, _ = select(T.topk, x, dim, count, target, alloc=T.alloc_shared if count == 5 else T.alloc_fragment)
    np.testing.assert_array_equal(got, order(x, dim, count, True))


def test_top_k_needs_no_implicit_barriers_and_no_luck(target):
    at = np.arange(1024)
    x = np.where((at + at // 32) % 16 < 3, 1000 + at, -at).astype(np.float32)  # three groups have all the large ones
    got, _ = select(T.topk, x, 0, 8, target, pass_configs={"tl.disable_thread_storage_sync": True})
    np.testing.assert_array_equal(got, order(x, 0, 8, True))


def test_keys_that_do_not_fit_in_shared_memory_are_selected_by_rounds():
    x = awkward((256, 40), "float32")
    got, kernel = select(T.topk, x, 1, 3, "sim:gfx942", threads=256)
    np.testing.assert_array_equal(got, order(x, 1, 3, True))
    assert [each.slow for each in kernel.remarks if each.code == "sort-by-rounds"] == [True]


def test_slices_are_sorted_in_place_and_a_product_is_selected_from_in_a_loop(target):
    @T.prim_func
    def main(A: T.Tensor((128, 32), "float16"), B: T.Tensor((32, 128), "float16"), Out: T.Tensor((2, 64, 6), "int64")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 128), "float16")
            scores, top = T.alloc_fragment((64, 128), "float32"), T.alloc_shared((64, 6), "int64")
            T.copy(B, b)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(A[step * 64, 0], a)
                T.gemm(a, b, scores, clear_accum=True)
                T.topk(scores, None, top[:, 0:5])
                T.sort(top[:, 0:5], top[:, 0:5])
                T.reduce_argmin(scores, top[:, 5])
                T.copy(top, Out[step, :, :])

    a, b = (np.random.default_rng(seed).integers(-9, 9, (128, 32)).astype(np.float16) for seed in (0, 1))
    scores, got = a.astype(np.float32) @ b.T.astype(np.float32), np.full((2, 64, 6), -7)
    gt.compile(main, target=target)(a, b.T.copy(), got)
    wanted = np.column_stack([np.sort(order(scores, 1, 5, True)), scores.argmin(1)])
    np.testing.assert_array_equal(got.reshape(128, 6), wanted)


@pytest.mark.parametrize(
    ("kind", "words", "line"),
    [
        ("dtype", "make it int32", "T.reduce_argmax(f, m) # here"),
        ("shape", "gets (32, 32)", "T.sort(f, m) # here"),
        ("shape", "largest 32 of 8", "T.topk(s[:, 0:8], f, None) # here"),
        ("type", "global memory", "T.sort(A, A) # here"),
        ("type", "nowhere", "T.topk(f, None, None) # here"),
        ("value", "`dim` is 2", "T.sort(f, f, dim=2) # here"),
        ("inside_parallel", "together", "for i in T.Parallel(4):\n    T.sort(f, f) # here"),
    ],
)
def test_a_mistake_is_refused_at_its_line(tmp_path, kind, words, line):
    with refused(kind, words):
        execute(tmp_path, in_kernel(line))
