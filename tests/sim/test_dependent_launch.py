"""Launches that overlap: where the compiler waits, and what the simulator says of a wait that comes too late."""

import re
from dataclasses import replace

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T
from glasstile import ir
from glasstile.isa.chips import CHIPS
from glasstile.isa.nvidia.dependent_launch import WaitForLaunch
from glasstile.sim import Simulator

N = 512
Vector = T.Tensor((N,), "float32")
WAIT, TRIGGER = "griddepcontrol.wait", "griddepcontrol.launch_dependents"


def chain(wait="none", constant=False):
    """`Y = (X + 1) * W` in two launches. `wait` says where the second has its `T.pdl_sync()`."""

    @T.prim_func
    def main(X: Vector, W: Vector, Y: Vector):
        Between = T.alloc_global((N,), "float32")
        if constant:
            T.annotate_constant(W)
        with T.Kernel(N // 128, threads=128, name="first") as block:
            for i in T.Parallel(128):
                Between[block * 128 + i] = X[block * 128 + i] + 1
        with T.Kernel(N // 128, threads=128, name="second") as block:
            x, w = T.alloc_fragment((128,), "float32"), T.alloc_fragment((128,), "float32")
            if wait == "first":
                T.pdl_sync()
                T.pdl_trigger()
            if wait == "one thread":
                if T.get_thread_binding() == 0:
                    T.pdl_sync()
                T.sync_threads()
            if wait == "one block" and block == 0:
                T.pdl_sync()
            if wait == "after weights":
                T.copy(W[block * 128], w)
                T.pdl_sync()
            T.copy(Between[block * 128], x)
            if wait == "late":
                T.pdl_sync()
            if wait != "after weights":
                T.copy(W[block * 128], w)
            for i in T.Parallel(128):
                Y[block * 128 + i] = x[i] * w[i]

    return main


def run(func, target, **options):
    x, w = np.random.default_rng(0).standard_normal((2, N)).astype(np.float32)
    y = np.full(N, np.nan, np.float32)
    kernel = gt.compile(func, target=target, **options)
    kernel(x, w, y)
    np.testing.assert_array_equal(y, (x + 1) * w)
    return kernel


def second_kernel(func, **options):
    """The parameters and the body of the last launch's source."""
    source = gt.compile(func, target="cuda:sm_90a", **options).get_kernel_source()
    return source.split('extern "C"')[-1].split("\n", 1)


def order(body):
    return list(dict.fromkeys(re.findall(rf"{WAIT}|{TRIGGER}|\b(?:W|Between|Y)(?=\[)", body)))


@pytest.mark.parametrize("target", ["sim", "sim:sm_90a", "sim:sm_80", "sim:gfx942"])
@pytest.mark.parametrize("wait", ["none", "first", "one thread", "after weights"])
def test_a_wait_in_time_is_clean(wait, target):
    run(chain(wait, constant=wait != "first"), target)


@pytest.mark.parametrize("target", ["sim", "sim:sm_90a"])
@pytest.mark.parametrize("wait", ["late", "one block"])
def test_a_late_wait_is_a_race_between_launches(wait, target):
    with pytest.raises(gt.KernelFault, match=r"race between launches.*`Between`") as caught:
        run(chain(wait), target)
    assert caught.value.kind == "race"
    reader, writer = (each.text for each in caught.value.locations)
    assert "T.copy(Between" in reader and "= X[" in writer


@pytest.mark.parametrize("constant", [False, True])
def test_only_a_constant_argument_may_be_read_ahead_of_an_earlier_call(constant):
    @T.prim_func
    def main(X: Vector, W: Vector, Y: Vector):
        with T.Kernel(1, threads=128):
            if constant:
                T.annotate_constant(W)
            w = T.alloc_fragment((N,), "float32")
            T.copy(W, w)
            T.pdl_sync()
            for i in T.Parallel(N):
                Y[i] = (X[i] + 1) * w[i]

    if constant:
        run(main, "sim:sm_90a")
    else:
        with pytest.raises(gt.KernelFault, match=r"annotate_constant\(W\)"):
            run(main, "sim:sm_90a")


def test_the_compiler_waits_before_every_access_but_to_constants():
    parameters, body = second_kernel(chain())
    assert order(body) == [WAIT, TRIGGER, "Between", "W", "Y"] and "__restrict__" not in parameters
    parameters, body = second_kernel(chain(constant=True))
    assert order(body) == ["W", WAIT, TRIGGER, "Between", "Y"] and "__restrict__" not in parameters


def test_the_assembler_keeps_each_load_on_its_side_of_the_wait():
    sass = gt.compile(chain(constant=True), target="cuda:sm_90a").stages["sass"]
    found = " ".join(re.findall(r"LDG|STG|ACQBULK", sass))
    assert found in ("ACQBULK LDG STG LDG ACQBULK LDG STG", "LDG ACQBULK LDG STG ACQBULK LDG STG")


@pytest.mark.parametrize("wait", ["late", "one block"])
def test_on_a_gpu_a_late_wait_is_made_good(wait):
    kernel = run(chain(wait), "sim:sm_90a", check=False)
    assert order(second_kernel(chain(wait))[1])[0] == WAIT
    assert ("earlier-wait" in {each.code for each in kernel.remarks}) == (wait == "late")


def test_the_option_leaves_only_the_waits_of_the_user():
    off = {"pass_configs": {"gt.dependent_launch": False}}
    assert order(second_kernel(chain(), **off)[1]) == ["Between", "W", "Y"]
    assert order(second_kernel(chain("after weights", True), **off)[1]) == ["W", WAIT, "Between", "Y"]


def test_a_tensor_that_the_function_writes_is_not_taken_as_constant():
    @T.prim_func
    def main(X: Vector, W: Vector, Y: Vector):
        Between = T.alloc_global((N,), "float32")
        T.annotate_constant(Between)
        with T.Kernel(1):
            T.copy(W, Between)
        with T.Kernel(1):
            for i in T.Parallel(N):
                Y[i] = (X[i] + 1) * Between[i]

    assert "not-constant" in {each.code for each in run(main, "sim:sm_90a").remarks}
    assert order(second_kernel(main)[1])[0] == WAIT


def test_threads_that_return_at_once_wait_too_and_the_simulator_would_notice():
    @T.prim_func
    def main(X: Vector, W: Vector, Y: Vector):
        with T.Kernel(2, threads=N) as block:
            if block == 1:
                T.thread_return()
            T.pdl_sync()
            i = T.get_thread_binding()
            Y[i] = (X[i] + 1) * W[i]

    program = run(main, "sim:sm_90a").builds[0].program
    (kernel,) = program.kernels
    waits = [stmt for stmt in ir.walk(kernel.body) if ir.is_call(stmt, WaitForLaunch)]
    added = [stmt for stmt in waits if "pdl_sync" not in stmt.loc.text]
    planted = replace(kernel, body=ir.rewrite(kernel.body, lambda stmt: () if stmt in added else stmt))
    with pytest.raises(gt.KernelFault, match="ends without having waited"):
        Simulator(replace(program, kernels=(planted,)), CHIPS["sm_90a"]).run(list(np.ones((3, N), np.float32)), {})


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_producer_warp_waits_before_its_loads(by_hand):
    Matrix = T.Tensor((256, 256), "float16")

    @T.prim_func
    def square(A: Matrix, C: T.Tensor((256, 256), "float32")):
        with T.Kernel(2, 2, threads=128) as (x, y):
            a, b = T.alloc_shared((128, 64), "float16"), T.alloc_shared((128, 64), "float16")
            c = T.alloc_fragment((128, 128), "float32")
            if by_hand:
                T.pdl_sync()
            T.clear(c)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[y * 128, k * 64], a)
                T.copy(A[x * 128, k * 64], b)
                T.gemm(a, b, c, transpose_B=True)
            if by_hand:
                T.pdl_trigger()
            T.copy(c, C[y * 128, x * 128])

    a = np.random.default_rng(0).integers(-2, 3, (256, 256)).astype(np.float16)
    c = np.full((256, 256), np.nan, np.float32)
    kernel = gt.compile(square, target="sim:sm_90a")
    kernel(a, c)
    np.testing.assert_array_equal(c, np.float32(a) @ np.float32(a).T)
    assert not [each for each in kernel.remarks if each.slow]
    body = second_kernel(square)[1]
    assert body.index(WAIT) < body.index("cp.async.bulk.tensor")
    assert (TRIGGER in body) == by_hand
    blackwell = gt.compile(square, target="cuda:sm_100a").get_kernel_source()
    assert blackwell.index(WAIT) < blackwell.index("tcgen05.alloc") and TRIGGER not in blackwell


@pytest.mark.parametrize("target", ["sim", "sim:sm_90a"])
def test_the_count_of_multiprocessors_may_stand_in_a_grid(target):
    @T.prim_func
    def main(Counts: T.Tensor((8,), "int32")):
        with T.Kernel(T.get_sm_count(), threads=1) as block:
            Counts[block] = T.get_sm_count()

    counts = np.zeros(8, np.int32)
    gt.compile(main, target=target, sim=gt.SimOptions(sm_count=5))(counts)
    assert counts.tolist() == [5] * 5 + [0] * 3


@pytest.mark.parametrize(
    ("load", "by_hand", "starts_early"),
    [("ld.global", True, True), ("ld.global.nc", True, False), ("ldu.global", False, False)],
)
def test_a_load_of_the_users_that_no_wait_holds_back_keeps_the_launch_in_turn(load, by_hand, starts_early):
    @T.prim_func
    def main(address: T.int64, Y: Vector):
        with T.Kernel(1, threads=N):
            if by_hand:
                T.pdl_sync()
            Y[T.get_thread_binding()] = T.inline_asm(f"{load}.f32 $0, [$1];", "=f,l", address, dtype="float", pure=True)

    kernel = gt.compile(main, target="cuda:sm_90a")
    assert (WAIT in kernel.get_kernel_source()) == starts_early
    assert ("launch-in-turn" in {each.code for each in kernel.remarks}) != starts_early


def row_sums(rows, constant=False, skips=False):
    """`Y = W @ X`, a block for each row. If it `skips`, a block that is told to returns before it loads."""

    @T.prim_func
    def main(X: T.Tensor((1024,), "float32"), W: T.Tensor((rows, 1024), "float32"), Y: T.Tensor((rows,), "float32")):
        if constant:
            T.annotate_constant(W)
        with T.Kernel(1, threads=128):
            T.clear(Y)
        with T.Kernel(rows, threads=128) as row:
            terms, total = T.alloc_fragment((1024,), "float32"), T.alloc_fragment((1,), "float32")
            if skips and X[0] > 100:
                T.thread_return()
            for j in T.Parallel(1024):
                terms[j] = W[row, j] * X[j]
            T.reduce_sum(terms, total, dim=0)
            T.copy(total, Y[row])

    return main


def test_l2_is_asked_early_for_a_blocks_own_part_of_a_tensor():
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-4, 5, shape).astype(np.float32) for shape in (1024, (32, 1024)))
    y = np.full(32, np.nan, np.float32)
    gt.compile(row_sums(32), target="sim:sm_90a")(x, w, y)
    np.testing.assert_array_equal(y, w @ x)
    assert re.findall(r"prefetch.global.L2.*&(\w+)\[", second_kernel(row_sums(32))[1].split(WAIT)[0]) == ["W"]
    for func in (row_sums(8), row_sums(2048), row_sums(32, skips=True), row_sums(32, constant=True)):
        assert "prefetch" not in second_kernel(func)[1]
    assert "prefetch" not in second_kernel(row_sums(32), pass_configs={"gt.prefetch_early": False})[1]


def test_the_assembler_keeps_a_streamed_constant_ahead_of_the_wait():
    sass = gt.compile(row_sums(16384, constant=True), target="cuda:sm_90a").stages["sass"]
    (streams,) = (each for each in sass.split(".text.") if "LDG.E.EF" in each)
    assert re.findall(r"LDG.E.EF|ACQBULK", streams) == ["LDG.E.EF", "LDG.E.EF", "ACQBULK"]


@pytest.mark.parametrize(("rows", "constants", "hinted"), [(8192, 2, "AB"), (8192, 1, ""), (4096, 2, "")])
def test_weights_that_overflow_l2_together_are_evicted_first(rows, constants, hinted):
    Weights, Sums = T.Tensor((rows, 1024), "float32"), T.Tensor((2, rows), "float32")

    @T.prim_func
    def main(A: Weights, B: Weights, Y: Sums):
        T.annotate_constant(*(A, B)[:constants])
        for at, W in enumerate((A, B)):
            with T.Kernel(rows, threads=128) as row:
                terms, total = T.alloc_fragment((1024,), "float32"), T.alloc_fragment((1,), "float32")
                T.copy(W[row, 0], terms)
                T.reduce_sum(terms, total, dim=0)
                Y[at, row] = total[0]

    source = gt.compile(main, target="cuda:sm_90a").get_kernel_source()
    assert "".join(re.findall(r"evict_first\(&.*, &(\w)\[", source)) == hinted
