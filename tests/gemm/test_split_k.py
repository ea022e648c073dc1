"""The blocks of a cluster share a long loop of products, where that changes nothing but the order of the sum."""

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T


@pytest.fixture
def hopper(request):
    return "cuda" if "cuda" in ",".join(request.config.getoption("target")).split(",") else "sim:sm_90a"


def product(m, n, k, start="zero", within=None, finish="store", tile=(64, 64), dtype="float16", total_type="float32"):
    tm, tn = tile

    @T.prim_func
    def main(A: T.Tensor((m, k), dtype), B: T.Tensor((n, k), dtype), C: T.Tensor((m, n), total_type)):
        with T.Kernel(T.ceildiv(n, tn), T.ceildiv(m, tm), threads=128) as (x, y):
            T.use_swizzle(2)
            a, b = T.alloc_shared((tm, 64), dtype), T.alloc_shared((tn, 64), dtype)
            total, part = (T.alloc_fragment(tile, total_type) for _ in range(2))
            if start == "tensor":
                T.copy(C[y * tm, x * tn], total)
            elif start not in ("first product", "first step"):
                T.clear(total)
            if start == "stores":
                T.copy(total, C[y * tm, x * tn])
            for step in T.Pipelined(T.ceildiv(k, 64), num_stages=3):
                T.copy(A[y * tm, step * 64], a)
                T.copy(B[x * tn, step * 64], b)
                if start == "first step" and step == 0:
                    T.clear(total)
                if within in ("scales terms", "scales total"):
                    T.gemm(a, b, part, transpose_B=True, clear_accum=True)
                    for i, j in T.Parallel(tm, tn):
                        if within == "scales terms":
                            total[i, j] += part[i, j] * (step + 1)
                        else:
                            total[i, j] = part[i, j] - total[i, j]
                else:
                    T.gemm(a, b, total, transpose_B=True, clear_accum=step == 0 if start == "first product" else False)
            if finish == "store":
                T.copy(total, C[y * tm, x * tn])
            elif finish == "atomic":
                for i, j in T.Parallel(tm, tn):
                    T.atomic_add(C[y * tm + i, x * tn + j], total[i, j])
            else:
                old, peak = T.alloc_shared(tile, total_type), T.alloc_fragment((tm,), total_type)
                T.copy(C[y * tm, x * tn], old)
                T.reduce_max(total, peak, dim=1)
                for i, j in T.Parallel(tm, tn):
                    C[y * tm + i, x * tn + j] = total[i, j] - peak[i] + old[i, j]

    return main


def reference(a, b, c, start="zero", within=None, finish="store", **_):
    total = np.float64(c) * (start == "tensor")
    for step, at in enumerate(range(0, a.shape[1], 64)):
        part = np.float64(a[:, at : at + 64]) @ np.float64(b[:, at : at + 64]).T
        total = part - total if within == "scales total" else total + part * (step + 1 if within else 1)
    return total + c * (finish != "store") - total.max(1, keepdims=True) * (finish == "rows")


def codes(kernel):
    return {each.code for each in kernel.remarks}


def run(kernel, m, n, k, **form):
    rng = np.random.default_rng(k)
    a, b = (rng.integers(-2, 3, (rows, k)).astype(form.get("dtype", "float16")) for rows in (m, n))
    c = rng.integers(1, 99, (m, n)).astype(form.get("total_type", "float32"))
    expected = reference(a, b, c, **form)
    kernel(a, b, c)
    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize(
    ("blocks", "sizes", "form"),
    [
        (4, (100, 72, 512), {}),
        (4, (64, 64, 320), {}),
        (2, (64, 64, 320), {"start": "first product"}),
        (4, (64, 64, 128), {"start": "first product"}),
        (2, (64, 64, 192), {"start": "first step"}),
        (2, (128, 64, 200), {"start": "tensor"}),
        (4, (64, 64, 448), {"within": "scales terms"}),
        (2, (64, 64, 256), {"finish": "atomic"}),
        (2, (64, 64, 256), {"finish": "rows"}),
        (4, (64, 24, 256), {"tile": (64, 24)}),
        (4, (16, 64, 256), {"tile": (16, 64)}),
        (2, (64, 64, 256), {"dtype": "int8", "total_type": "int32"}),
    ],
    ids=str,
)
def test_a_split_loop_gives_the_whole_sum(hopper, blocks, sizes, form):
    kernel = gt.compile(product(*sizes, **form), target=hopper, pass_configs={"gt.split_k_blocks": blocks})
    assert "split-k" in codes(kernel)
    run(kernel, *sizes, **form)


def test_dynamic_sizes_may_leave_a_block_no_iteration(hopper):
    func = product(T.dynamic("m"), 64, T.dynamic("k"), start="tensor")
    kernel = gt.compile(func, target=hopper, pass_configs={"gt.split_k_blocks": 4})
    assert {"split-k", "producer"} <= codes(kernel)
    for m, k in ((64, 8), (130, 320), (64, 576)):
        run(kernel, m, 64, k, start="tensor")


@pytest.mark.parametrize("form", [{"within": "scales total"}, {"start": "stores"}, {"total_type": "float16"}], ids=str)
def test_a_loop_that_is_no_plain_sum_stays_whole(hopper, form):
    kernel = gt.compile(product(64, 64, 256, **form), target=hopper, pass_configs={"gt.split_k_blocks": 2})
    assert "no-split-k" in codes(kernel)
    run(kernel, 64, 64, 256, **form)


@pytest.mark.parametrize(
    ("sizes", "splits"),
    [((512, 512, 32768), True), ((512, 512, 512), False), ((1024, 512, 32768), False), ((1024, 512, 4096), True)],
)
def test_only_a_long_loop_on_a_small_grid_is_split_by_the_cost_model(sizes, splits):
    found = codes(gt.compile(product(*sizes, tile=(128, 128)), target="sim:sm_90a"))
    assert ("split-k" in found) == splits
    assert {"producer", "products-in-flight", "tma-store"} <= found


def test_another_number_of_blocks_is_refused():
    with pytest.raises(gt.CompileError, match="must be 0, 2 or 4"):
        gt.compile(product(64, 64, 256), target="sim:sm_90a", pass_configs={"gt.split_k_blocks": 3})
