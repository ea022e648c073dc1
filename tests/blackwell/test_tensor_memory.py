"""sm_100a: a plain `T.gemm` as tcgen05, and the faults of its protocol."""

from dataclasses import replace

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T
from glasstile import ir, selftest
from glasstile.isa.nvidia import tcgen05
from glasstile.isa.nvidia.sync import MbarrierWait
from glasstile.passes.context import kernel_pass

B200 = "sim:sm_100a"
TRIALS = list(selftest._tensor_memory(3))
MATMUL = selftest.matmul((128, 64, 32), 128, tiles=3)
CHAIN = selftest.chain(128, 256)


def codes(kernel):
    return {each.code for each in kernel.remarks}


def check(trial, **options):
    kernel, result = gt.compile(trial.function, target=B200, **options), np.full_like(trial.expected, np.nan)
    kernel(*trial.inputs, result)
    np.testing.assert_array_equal(result, trial.expected)
    return kernel


def calls(body, *kinds):
    return [stmt for stmt in ir.walk(body) if ir.is_call(stmt, *kinds)]


def final_body(kernel):
    return kernel.builds[0].program.kernels[0].body


@pytest.mark.parametrize("trial", TRIALS, ids=[each.name for each in TRIALS])
def test_each_shape_and_kind_gives_the_product(trial):
    assert calls(final_body(check(trial)), tcgen05.Mma)


@pytest.mark.parametrize("switch", ["tcgen05", "tma", "overlap_products", "fold_clear", "persistent"])
def test_each_switch_keeps_the_result(switch):
    for trial in (MATMUL, CHAIN):
        kernel = check(trial, pass_configs={f"gt.{switch}": False})
        assert bool(calls(final_body(kernel), tcgen05.Mma)) == (switch != "tcgen05")


def test_a_sum_stays_in_tensor_memory_for_its_whole_loop():
    kernel = check(MATMUL)
    (loop,) = (
        each
        for each in ir.walk(final_body(kernel))
        if isinstance(each, ir.For) and each.var.name == "step" and calls(each.body, tcgen05.Mma)
    )
    assert "products-in-flight" in codes(kernel)
    assert not calls(loop.body, tcgen05.Move) and not calls(final_body(kernel), tcgen05.Store)


@pytest.mark.parametrize("trial", [TRIALS[1], CHAIN], ids=["matmul", "chain"])
def test_the_machine_code_has_the_native_instructions_and_no_spills(trial):
    kernel = gt.compile(trial.function, target="cuda:sm_100a")
    sass = kernel.stages["sass"]
    assert all(each in sass for each in ("UTCHMMA", "UTMALDG", "LDTM")) and " HMMA" not in sass
    assert not kernel.resources[0].spill_bytes and not kernel.builds[0].binary.notes


@pytest.mark.parametrize("spare_bytes", [0, 128])
def test_a_kernel_that_fills_shared_memory_still_compiles(spare_bytes):
    size = 227 * 1024 - 64 * 16 * 2 - spare_bytes

    @T.prim_func
    def main(A: T.Tensor((64, 16), "float16"), X: T.Tensor((size,), "int8"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, ballast = T.alloc_shared((64, 16), "float16"), T.alloc_shared((size,), "int8")
            total = T.alloc_fragment((64, 64), "float32")
            T.copy(X, ballast)
            T.copy(A, a)
            T.gemm(a, a, total, transpose_B=True, clear_accum=True)
            T.copy(total, C)
            T.copy(ballast, X)

    (a,), kernel = selftest.integers("float16", (64, 16)), gt.compile(main, 2, B200)
    np.testing.assert_array_equal(kernel(a, np.zeros(size, np.int8)), a.astype("f") @ a.astype("f").T)
    assert ("no-tcgen05" in codes(kernel)) == (not spare_bytes)


def test_a_fragment_follows_branches_and_loops_of_any_length():
    """Its last writer is a product on some paths and the threads on others. Twelve products are in flight at once."""

    @T.prim_func
    def main(A: T.Tensor((64, 16), "float16"), trips: T.int32, mode: T.int32, C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, held = T.alloc_shared((64, 16), "float16"), T.alloc_fragment((64, 16), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.copy(A, held)
            T.fill(total, 1)
            for step in T.serial(trips):
                if (mode >> step) & 1 == 1:
                    T.gemm(held, a, total, transpose_B=True, clear_accum=step == 2)
                elif step != 1:
                    for i, j in T.Parallel(64, 64):
                        total[i, j] += i
            if mode == 5:
                for _ in range(1):
                    products(a, total)
            T.copy(total, C)

    (a,) = selftest.integers("float16", (64, 16))
    kernel, product = gt.compile(main, out_idx=-1, target=B200), a.astype("f") @ a.astype("f").T
    assert "no-tcgen05" not in codes(kernel)
    for trips, mode in [(0, 0), (0, 5), *((4, mode) for mode in range(16))]:
        expected = np.ones((64, 64))
        for step in range(trips):
            expected = expected * (step != 2) + product if mode >> step & 1 else expected + np.c_[:64] * (step != 1)
        np.testing.assert_array_equal(kernel(a, trips, mode), expected + 12 * product * (mode == 5))


def products(a, total):
    list(map(lambda _: T.gemm(a, a, total, transpose_B=True), range(12)))  # a loop would be the kernel's


@pytest.mark.parametrize(
    ("trial", "words"),
    [
        (selftest.matmul((32, 64, 32), 128), "32 x 64 does not divide"),
        (selftest.matmul((64, 64, 32), 64), "64 threads are not whole warpgroups"),
        (selftest.matmul((64, 64, 8), 128), "K = 8"),
        (selftest.matmul((64, 640, 16), 512), "640 of tensor memory's 512 columns"),
    ],
    ids=["rows", "threads", "depth", "columns"],
)
def test_what_does_not_suit_tensor_memory_uses_older_products_and_says_why(trial, words):
    (said,) = (each for each in check(trial).remarks if each.code == "no-tcgen05")
    assert words in said.message and said.slow


@T.prim_func
def twice(A: T.Tensor((128, 32), "float16"), C: T.Tensor((128, 128), "float32")):
    with T.Kernel(1, threads=128):
        a, held = T.alloc_shared((128, 32), "float16"), T.alloc_fragment((128, 32), "float16")
        total = T.alloc_fragment((128, 128), "float32")
        T.copy(A, a)
        T.copy(A, held)
        T.gemm(a, a, total, transpose_B=True, clear_accum=True)
        T.gemm(held, a, total, transpose_B=True)
        T.copy(total, C)


(_A,) = selftest.integers("float16", (128, 32))
TWICE = selftest.Trial("twice", twice, (_A,), 2 * _A.astype("f") @ _A.astype("f").T)


def fault_of(trial, pick, change, number=0):
    """Run with the `number`th statement that `pick` accepts changed. Return the fault, and that statement."""
    changed = []

    @kernel_pass(needs={"lower_to_threads"})
    def plant(kernel, context):
        changed[:] = [stmt for stmt in ir.walk(kernel.body) if pick(stmt)][number : number + 1]
        return replace(kernel, body=ir.rewrite(kernel.body, lambda s: change(s) if s in changed else s))

    with gt.insert_pass(plant, after="lower_to_threads"):
        try:
            check(trial)
        except gt.KernelFault as fault:
            return fault, changed[0]
    return None, changed and changed[0]


def is_a(*kinds):
    return lambda stmt: ir.is_call(stmt, *kinds)


def is_barrier(stmt):
    return isinstance(stmt, ir.Barrier) and "issues the product" in stmt.reason and "held" in stmt.loc.text


def doubled(times):
    return lambda stmt: tuple(replace(stmt) for _ in range(times))


def deleted(stmt):
    return ()


def with_input(position, change):
    return lambda s: replace(s, inputs=tuple(change(x) if at == position else x for at, x in enumerate(s.inputs)))


def test_the_matmul_needs_each_of_its_waits_commits_and_fences():
    protocol = is_a(MbarrierWait, tcgen05.Commit, tcgen05.FenceAfterSync, tcgen05.FenceBeforeSync)
    number = 0
    while (outcome := fault_of(MATMUL, protocol, deleted, number))[1]:
        assert outcome[0], f"nothing misses {outcome[1].instruction}, which is number {number}"
        number += 1
    assert number == 10


LOAD, MMA, ALLOCATE, FREE = map(is_a, (tcgen05.Load, tcgen05.Mma, tcgen05.Allocate, tcgen05.Deallocate))
VERSION, NO_PERMIT = ir.Const(1 << 46, ir.UINT64), ir.Call(tcgen05.RelinquishPermit())
PLANTED = {
    "read early": (lambda s: is_a(MbarrierWait)(s) and "+ 15" in str(s.inputs[0]), deleted, "race", "has completed"),
    "foreign lanes": (LOAD, with_input(0, lambda x: x + (32 << 16)), "out_of_bounds", "from lane 32"),
    "foreign columns": (MMA, with_input(0, lambda x: x - 8), "out_of_bounds", "not allocated"),
    "leak": (FREE, deleted, "tensor_memory", "without freeing"),
    "allocated twice": (ALLOCATE, doubled(2), "tensor_memory", "without freeing"),
    "too much": (ALLOCATE, doubled(3), "deadlock", "never come free"),
    "freed twice": (FREE, doubled(2), "tensor_memory", "no allocation"),
    "no permit": (ALLOCATE, lambda s: (NO_PERMIT, s), "tensor_memory", "permit"),
    "odd size": (ALLOCATE, with_input(1, lambda x: x + 16), "tensor_memory", "power of two"),
    "store in flight": (is_a(tcgen05.WaitForStores), deleted, "race", "tcgen05.wait::st"),
    "no fence before": (is_a(tcgen05.FenceBeforeSync), deleted, "race", "before_thread_sync"),
    "no fence after": (is_a(tcgen05.FenceAfterSync), deleted, "race", "after_thread_sync"),
    "no barrier": (is_barrier, deleted, "race", "synchronise the threads"),
    "no commit": (is_a(tcgen05.Commit), deleted, "deadlock", "products_done"),
    "hopper's descriptor": (MMA, with_input(2, lambda x: x ^ VERSION), "tensor_memory", "descriptor"),
    "half a warp": (LOAD, lambda s: ir.If(ir.THREAD < 16, (s,)), "divergent_barrier", "do not all reach"),
    "never written": (MMA, with_input(4, lambda x: ir.ONE), "uninitialized", "tensor memory"),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_named_at_its_line(name):
    pick, change, kind, words = PLANTED[name]
    fault, stmt = fault_of(TWICE, pick, change)
    assert fault is not None and fault.kind == kind and words in str(fault)
    lines = [each.text for each in fault.locations]
    assert stmt.loc in fault.locations or (name == "no commit" and lines == ["T.copy(total, C)"])
