"""Two warpgroups take a persistent block's tiles in turn, and pairs of blocks share loads in a grid of one wave."""

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T

ALWAYS = {"gt.always_alternate_tiles": True}


@pytest.fixture
def hopper(request):
    return "cuda" if "cuda" in ",".join(request.config.getoption("target")).split(",") else "sim:sm_90a"


def product(m, n, k, finish="store", tile=(64, 64), threads=128):
    tm, tn = tile

    @T.prim_func
    def main(A: T.Tensor((m, k), "float16"), B: T.Tensor((n, k), "float16"), C: T.Tensor((m, n), "float32")):
        with T.Kernel(T.ceildiv(n, tn), T.ceildiv(m, tm), threads=threads) as (x, y):
            a, b = T.alloc_shared((tm, 64), "float16"), T.alloc_shared((tn, 64), "float16")
            total = T.alloc_fragment(tile, "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, 64), num_stages=3):
                T.copy(A[y * tm, step * 64], a)
                T.copy(B[x * tn, step * 64], b)
                T.gemm(a, b, total, transpose_B=True)
            if finish == "columns":  # through shared memory, since warps hold different rows
                peak = T.alloc_fragment((tn,), "float32")
                T.reduce_max(total, peak, dim=0)
                for i, j in T.Parallel(tm, tn):
                    total[i, j] -= peak[j]
            elif finish == "thread":
                sums = T.alloc_shared((128,), "float32")
                sums[T.get_thread_binding()] = T.get_thread_binding()
                T.sync_threads()
                for i, j in T.Parallel(tm, tn):
                    total[i, j] += sums[127 - j]
            elif finish == "tanh":
                for i, j in T.Parallel(tm, tn):
                    total[i, j] *= T.tanh(total[i, j])
            elif finish == "ptx":
                T.inline_asm("{ .reg .b32 me; mov.u32 me, %%tid.x; }", "")
            T.copy(total, C[y * tm, x * tn])

    return main


def codes(kernel):
    return {each.code for each in kernel.remarks}


def check(kernel, m, n, k, finish="store"):
    rng = np.random.default_rng(m)
    a, b, c = rng.integers(-2, 3, (m, k)), rng.integers(-2, 3, (n, k)), np.full((m, n), np.nan, np.float32)
    kernel(np.float16(a), np.float16(b), c)
    total = np.float32(a) @ np.float32(b).T
    if finish == "columns":
        total -= total.reshape(-1, 64, n).max(1).repeat(64, 0)
    np.testing.assert_array_equal(c, total + (127 - np.arange(n) % 64) * (finish == "thread"))


@pytest.mark.parametrize(("finish", "multicast"), [("store", True), ("columns", False), ("thread", True)])
def test_any_number_of_tiles_and_of_steps_is_right(hopper, finish, multicast):
    """A block gets one to five tiles, and the ring wraps at a different place in each."""
    options = {"sim": gt.SimOptions(sm_count=2, seed=3)} if hopper != "cuda" else {}
    func = product(T.dynamic("m"), 192, T.dynamic("k"), finish)
    kernel = gt.compile(func, target=hopper, pass_configs={**ALWAYS, "gt.multicast": multicast}, **options)
    assert {"alternate-tiles", "tma-store"} <= codes(kernel) and ("multicast" in codes(kernel)) == multicast
    for m, k in ((64, 64), (192, 328), *[(64 * 467, 704)] * (hopper == "cuda")):
        check(kernel, m, 192, k, finish)


@pytest.mark.parametrize(
    ("form", "code"),
    [
        ({"finish": "tanh"}, "alternate-tiles"),
        ({"finish": "store"}, None),
        ({"finish": "tanh", "tile": (128, 256), "threads": 256}, "no-alternate-tiles"),
    ],
)
def test_it_is_chosen_for_a_heavy_epilogue(form, code):
    func = product(4096, 4096, 1536, **{"tile": (128, 128), **form})
    kernel = gt.compile(func, target="sim:sm_90a")
    assert codes(kernel) & {"alternate-tiles", "no-alternate-tiles"} == {code} - {None}


def test_code_that_may_ask_for_its_thread_keeps_its_threads():
    kernel = gt.compile(product(4096, 4096, 256, "ptx"), target="sim:sm_90a", pass_configs=ALWAYS)
    assert "alternate-tiles" not in codes(kernel)


def test_an_odd_grid_of_one_wave_shares_loads(hopper, monkeypatch):
    monkeypatch.setattr("glasstile.passes.grid.multicast._LONG_BYTES", 0)
    kernel = gt.compile(product(64 * 23, 192, 128), target=hopper)
    assert "multicast" in codes(kernel)
    check(kernel, 64 * 23, 192, 128)
