"""`gt.SimOptions`, and what the simulator does with its arguments."""

import multiprocessing
import signal
import sys
import tracemalloc

import numpy as np
import pytest
from sim_helpers import example

import glasstile as gt
import glasstile.language as T


def simulated(function, target="sim", check=True, **options):
    return gt.compile(function, target=target, check=check, sim=gt.SimOptions(**options))


@T.prim_func
def scale(A: T.Tensor(1000, "float32"), B: T.Tensor(1000, "float32")):
    with T.Kernel(4, 2) as (x, y):
        for i in T.Parallel(128):
            B[y * 512 + x * 128 + i] = A[y * 512 + x * 128 + i] * 2


def scale_arguments():
    return np.random.default_rng(0).standard_normal(1000).astype(np.float32), np.full(1000, np.nan, np.float32)


def test_chosen_blocks():
    a, b = scale_arguments()
    simulated(scale, blocks=[1, (2, 1)])(a, b)
    chosen = np.isin(np.arange(1000) // 128, (1, 6))
    np.testing.assert_array_equal(b, np.where(chosen, a * 2, np.nan))
    with pytest.raises(gt.ArgumentError, match=r"block \(4, 0, 0\)"):
        simulated(scale, blocks=[4])(a, b)


@pytest.mark.parametrize(
    "options",
    [{"workers": 0}, {"step_limit": "many"}, {"blocks": 3}, {"blocks": [(1, 2, 3, 4)]}, {"seed": -1}, {"observer": 3}],
)
def test_bad_options(options):
    with pytest.raises(gt.CompileError, match=next(iter(options))):
        gt.SimOptions(**options)


def test_seed_picks_the_schedule():
    @T.prim_func
    def tickets(Count: T.Tensor(1, "int32"), Out: T.Tensor((4, 32), "int32")):
        with T.Kernel(4, threads=32) as bx:
            Out[bx, T.get_thread_binding()] = T.atomic_add(Count[0], 1, return_prev=True)

    def order(seed):
        out = np.full((4, 32), -1, np.int32)
        simulated(tickets, seed=seed)(np.zeros(1, np.int32), out)
        return out.ravel().tolist()

    assert order(None) == sorted(order(1)) == list(range(128))
    assert order(1) == order(1) != order(2)


@pytest.mark.parametrize("target", ["sim", "sim:sm_90a"])
def test_workers_share_a_launch(target):
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 200, 64)).astype(np.float16)
    c = np.full((200, 200), np.nan, np.float16)
    simulated(example("matmul")(200, 200, 64, (64, 64, 32)), target, workers=2)(a, b, c)
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float).T)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("stride, limit, kind", [(127, 128, "race"), (128, 127, "assertion")])
def test_workers_miss_no_fault(stride, limit, kind):
    @T.prim_func
    def kernel(B: T.Tensor(256, "int32")):
        with T.Kernel(2) as bx:
            t = T.get_thread_binding()
            T.device_assert(t * bx < limit)
            B[bx * stride + t] = t

    with pytest.raises(gt.KernelFault) as caught:
        simulated(kernel, workers=2)(np.zeros(256, np.int32))
    assert caught.value.kind == kind and caught.value.locations


def test_interrupt_leaves_the_kernel_usable():
    seen = []

    def interrupt_once(access):
        seen.append(access)
        if len(seen) == 5:
            raise KeyboardInterrupt

    kernel, (a, b) = simulated(scale, observer=interrupt_once, progress=True), scale_arguments()
    with pytest.raises(KeyboardInterrupt):
        kernel(a, b)
    kernel(a, b)
    np.testing.assert_array_equal(b, a * 2)


def test_progress_bar(capsys):
    simulated(scale, progress=True)(*scale_arguments())
    assert "8/8" in capsys.readouterr().err


@pytest.mark.parametrize("target", ["sim", "sim:sm_80"])
def test_edges_are_listed(target, capsys):
    simulated(scale, target, report_edges=True)(*scale_arguments())
    listing = capsys.readouterr().err
    assert listing.count("accesses past") == 1
    assert "24 past the edge of `A`, first A[1000] in block (3, 1, 0)" in listing and "of `B`" in listing


@pytest.mark.parametrize("target", ["sim", "sim:sm_80"])
def test_first_nan_is_found_where_it_is_made(target):
    @T.prim_func
    def kernel(A: T.Tensor(128, "float32"), B: T.Tensor(128, "float32")):
        with T.Kernel(1):
            f = T.alloc_fragment(128, "float32")
            for i in T.Parallel(128):
                f[i] = T.log(A[i]) if A[i] > 0 else -T.infinity("float32")
            for i in T.Parallel(128):
                f[i] = f[i] - f[i]
            for i in T.Parallel(128):
                B[i] = f[i] + 1

    with pytest.raises(gt.KernelFault, match="makes nan") as caught:
        simulated(kernel, target, find_nan=True)(np.arange(128, dtype=np.float32), np.zeros(128, np.float32))
    assert caught.value.kind == "nan" and caught.value.locations[0].text == "f[i] = f[i] - f[i]"


@pytest.mark.parametrize("target", ["sim", "sim:sm_80", "sim:sm_90a"])
def test_masked_attention_makes_no_nan(target):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1, 100, 64)).astype(np.float16)
    simulated(example("attention")(1, 1, 100, 64, True), target, find_nan=True)(q, k, v, out := np.full_like(q, np.nan))
    assert np.isfinite(out).all()


def test_observer_sees_every_byte():
    seen = []
    a, b = scale_arguments()
    simulated(scale, "sim:sm_80", observer=seen.append)(a, b)
    for name, array in (("A", a), ("B", b)):
        accesses = [each for each in seen if each.buffer.name == name]
        touched = np.concatenate(
            [(each.addresses[each.active][:, None] + np.arange(each.width_bytes)).ravel() for each in accesses]
        )
        np.testing.assert_array_equal(np.sort(touched) - touched.min(), np.arange(array.nbytes))
        assert touched.min() % 256 == array.ctypes.data % 256 and all(len(each.threads) == 128 for each in accesses)


def test_checks_can_be_turned_off():
    @T.prim_func
    def kernel(B: T.Tensor(1, "int32")):
        with T.Kernel(1):
            B[0] = T.get_thread_binding()

    simulated(kernel, check=False)(b := np.full(1, -1, np.int32))
    assert 0 <= b[0] < 128


def test_race_through_overlapping_arguments():
    @T.prim_func
    def transpose(A: T.Tensor((2, 128), "float32"), B: T.Tensor((128, 2), "float32")):
        with T.Kernel(2) as bx:
            for i in T.Parallel(128):
                B[i, bx] = A[bx, i]

    both = np.arange(256, dtype=np.float32)
    with pytest.raises(gt.KernelFault, match="the same bytes are"):
        simulated(transpose)(both.reshape(2, 128), both.reshape(128, 2))


def test_scratch_starts_unwritten():
    @T.prim_func
    def kernel(B: T.Tensor(128, "int32")):
        scratch = T.alloc_global(128, "int32")
        with T.Kernel(1):
            for i in T.Parallel(100):
                scratch[i] = i
        with T.Kernel(1):
            for i in T.Parallel(128):
                B[i] = scratch[i]

    with pytest.raises(gt.KernelFault, match=r"never written: scratch\[100\]"):
        simulated(kernel)(np.zeros(128, np.int32))


def test_scratch_may_have_a_place_for_each_multiprocessor(target):
    @T.prim_func
    def kernel(X: T.Tensor(1000, "int32"), Sum: T.Tensor(1, "int32")):
        parts = T.alloc_global((2, T.get_sm_count()), "int32")
        with T.Kernel(T.get_sm_count(), threads=32) as block:
            own = T.alloc_var("int32", 0)
            for i in T.serial(block, 1000, T.get_sm_count()):
                own += X[i]
            parts[1, block] = own
        with T.Kernel(1, threads=32):
            total = T.alloc_var("int32", 0)
            for i in T.serial(T.get_sm_count()):
                total += parts[1, i]
            Sum[0] = total

    x, found = np.random.default_rng(0).integers(0, 99, 1000, np.int32), np.full(1, -1, np.int32)
    gt.compile(kernel, target=target)(x, found)
    assert found[0] == x.sum()


@pytest.mark.skipif(sys.maxsize < 2**32, reason="it needs a 64-bit address space")
def test_a_huge_output_is_not_shadowed_densely():
    @T.prim_func
    def kernel(B: T.Tensor((1024, 1 << 20), "int8")):
        with T.Kernel(4) as bx:
            for i in T.Parallel(128):
                B[bx * 300, i] += 1

    compiled, b = simulated(kernel), np.zeros((1024, 1 << 20), np.int8)
    tracemalloc.start()
    try:
        compiled(b)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert b[::300, :129].sum(1).tolist() == [128] * 4 and peak_bytes < 32 << 20


def test_chosen_blocks_are_those_of_the_program():
    """The passes would renumber these blocks, and on Hopper make them persistent."""
    a, b = (np.ones((rows, 64), np.float16) for rows in (2048, 2560))
    for target in ("sim:sm_80", "sim:sm_90a"):
        c = np.zeros((2048, 2560), np.float16)
        simulated(example("matmul")(2048, 2560, 64, (128, 256, 64), threads=256), target, blocks=[(1, 3)])(a, b, c)
        assert np.argwhere(c[::128, ::256]).tolist() == [[3, 1]] and (c[384:512, 256:512] == 64).all()


@pytest.mark.parametrize("target", ["sim", "sim:sm_80"])
def test_overflow_is_found_in_packed_halves_and_in_atomics(target):
    @T.prim_func
    def kernel(A: T.Tensor(512, "float16"), Total: T.Tensor(1, "float16")):
        with T.Kernel(1):
            f = T.alloc_fragment(512, "float16")
            T.copy(A, f)
            for i in T.Parallel(512):
                f[i] *= f[i]
            for i in T.Parallel(512):
                T.atomic_add(Total[0], f[i])

    for value, line in ((300, "f[i] *= f[i]"), (30, "T.atomic_add(Total[0], f[i])")):
        with pytest.raises(gt.KernelFault, match="inf") as caught:
            simulated(kernel, target, find_nan=True)(np.full(512, value, np.float16), np.zeros(1, np.float16))
        assert caught.value.locations[0].text == line


def test_workers_say_when_they_cannot_share(capsys):
    @T.prim_func
    def count(Total: T.Tensor(1, "int32")):
        with T.Kernel(3):
            T.atomic_add(Total[0], 1)

    simulated(count, workers=2)(total := np.zeros(1, np.int32))
    assert total[0] == 384 and "one process: its blocks meet" in capsys.readouterr().err


@pytest.mark.parametrize("workers", [1, 2])
def test_ctrl_c_stops_a_launch_and_its_workers(workers):
    @T.prim_func
    def endless(B: T.Tensor(2, "int32")):
        with T.Kernel(2, threads=1) as bx:
            while B[bx] >= 0:
                B[bx] ^= 1

    kernel = simulated(endless, workers=workers, step_limit=10**9)
    usual = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.3, 5)  # Python drops one that meets a fork's hooks
            kernel(np.zeros(2, np.int32))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)
    assert not multiprocessing.active_children()
