"""sm_100a: products that two blocks share, chosen by the compiler and written by hand."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from test_tensor_memory import B200, calls, check, codes, deleted, fault_of, final_body, is_a, with_input

import glasstile as gt
import glasstile.language as T
from glasstile import ir, selftest
from glasstile.isa.nvidia import tcgen05
from glasstile.isa.nvidia.copies import TmaLoad
from glasstile.isa.nvidia.sync import ClusterBarrier, MbarrierArriveRemote, MbarrierWait
from glasstile.selftest import Trial, integers

TRIALS = list(selftest._pairs(3))


def batched(rows=2, twist=None, batch=3):
    """A batch of products, of which each pair of blocks takes up several. `rows` counts tiles."""
    count, m, n, k = T.dynamic("count"), rows * 128, 16, 64

    @T.prim_func
    def main(
        A: T.Tensor((count, m, k), "float16"),
        B: T.Tensor((count, n, k), "float16"),
        C: T.Tensor((count, m, n), "float32"),
    ):
        with T.Kernel(count, rows, threads=128) as (item, row):
            a, b = T.alloc_shared((128, 16), "float16"), T.alloc_shared((n, 16), "float16")
            total, trips = T.alloc_fragment((128, n), "float32"), T.alloc_var("int32", init=4)
            ballast = T.alloc_shared((60_000,), "float16")  # so that blocks persist
            T.fill(ballast, 0)
            if twist == "uneven" and row == 1:
                trips = 3
            T.clear(total)
            for step in T.Pipelined(trips if twist == "uneven" else 4, num_stages=2):
                T.copy(A[item, row * 128, step * 16], a)
                T.copy(B[item, 0, step * 16], b)
                T.gemm(a, b, total, transpose_B=True)
                if twist == "rescaled":
                    for i, j in T.Parallel(128, n):
                        total[i, j] *= 2
                elif twist == "reads B":
                    for i, j in T.Parallel(128, n):
                        total[i, j] += b[j, 0]
            for i, j in T.Parallel(128, n):
                total[i, j] += ballast[i]
            T.copy(total, C[item, row * 128, 0])

    (a, b), expected = integers("float16", (batch, m, k), (batch, n, k)), np.zeros((batch, m, n), np.float32)
    for step in range(4):
        left, right = (each[..., step * 16 : step * 16 + 16].astype("f") for each in (a, b))
        if twist == "uneven" and step == 3:
            left[:, 128:] = 0
        expected += left @ right.swapaxes(1, 2) + right[:, None, :, 0] * (twist == "reads B")
        expected *= 1 + (twist == "rescaled")
    return Trial("batched", main, (a, b), expected)


PERSISTENT = batched()


@pytest.mark.parametrize("trial", TRIALS, ids=[each.name for each in TRIALS])
def test_each_shape_and_kind_gives_the_product(trial):
    products = calls(final_body(check(trial)), tcgen05.Mma)
    assert products and all(each.instruction.paired for each in products)


@pytest.mark.parametrize("twist", [None, "rescaled"])
def test_pairs_persist_and_each_block_loads_half_of_b(twist):
    kernel = check(batched(twist=twist), sim=gt.SimOptions(seed=1))
    (lowered,) = kernel.builds[0].program.kernels
    assert {"pairs", "persistent"} <= codes(kernel) and lowered.cluster == 2
    assert next(each.box for each in lowered.tensor_maps if each.buffer.name == "B")[1] == 8
    assert all(each.instruction.paired for each in calls(lowered.body, TmaLoad))


def test_every_stage_of_the_lowering_gives_the_same_result():
    trial = TRIALS[1]
    kernel = gt.compile(trial.function, target=B200)
    assert gt.find_miscompile(kernel, *trial.inputs, np.zeros_like(trial.expected)) is None


@pytest.mark.parametrize(
    ("trial", "options", "words"),
    [
        (batched(3, batch=1), {}, "odd number of blocks along y"),
        (batched(twist="uneven", batch=1), {}, "no neighbouring blocks make the same products"),
        (batched(twist="reads B", batch=1), {}, "`b` is not simply loaded"),
        (selftest.matmul((64, 64, 32), 128), {}, "tiles of 128 rows"),
        (TRIALS[1], {"gt.tma": False}, "no producer warp"),
    ],
    ids=["odd", "uneven", "reads B", "rows", "no TMA"],
)
def test_what_does_not_suit_pairs_runs_in_single_blocks_and_says_why(trial, options, words):
    (said,) = (each for each in check(trial, pass_configs=options).remarks if "pairs" in each.code)
    assert said.code == "no-pairs" and words in said.message


def test_pairs_assemble_with_the_compiler_of_a_plain_install():
    """NVRTC 12 wants the mask of a multicast commit in a register."""
    pytest.importorskip("nvidia.cuda_nvrtc")
    script = "import glasstile as gt; from glasstile import selftest as s; "
    script += "assert 'multicast' in gt.compile(next(iter(s._pairs(3))).function, target='cuda:sm_100a').stages['ptx']"
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"GLASSTILE_NVRTC": "12"}, check=True)


def test_the_machine_code_has_the_instructions_of_pairs():
    kernel = gt.compile(TRIALS[0].function, target="cuda:sm_100a")
    assert "UTCHMMA.2CTA" in (sass := kernel.stages["sass"]) and "UTMALDG.2D.2CTA" in sass
    assert not kernel.resources[0].spill_bytes and not kernel.builds[0].binary.notes


@pytest.mark.parametrize("pairs", [True, False])
def test_blocks_per_multiprocessor_count_tensor_memory(pairs):
    """By its other resources, three blocks would fit. A pair must keep the third out, or it could hang."""

    @T.prim_func
    def main(
        A: T.Tensor((128_000, 32), "float16"), B: T.Tensor((144, 32), "float16"), C: T.Tensor((128_000, 144), "float16")
    ):
        with T.Kernel(1000, threads=128) as row:
            a, b = T.alloc_shared((128, 16), "float16"), T.alloc_shared((144, 16), "float16")
            total, part = T.alloc_tmem((128, 144), "float32"), T.alloc_fragment((128, 16), "float32")
            T.copy(A[row * 128, 0], a)
            T.copy(B[0, 0], b)
            T.gemm(a, b, total, transpose_B=True, clear_accum=True)
            T.copy(total[:, 0:16], part)
            T.copy(part, C[row * 128, 0])

    (used,) = gt.compile(by_hand(256)[0] if pairs else main, target="cuda:sm_100a").resources
    assert used.blocks_per_sm == 2 and (used.shared_bytes > 228 * 1024 // 3 - 1024) == pairs


def test_the_paired_matmul_needs_each_of_its_waits_commits_and_fences():
    waits = MbarrierWait, ClusterBarrier, MbarrierArriveRemote
    protocol = is_a(*waits, tcgen05.Commit, tcgen05.FenceAfterSync, tcgen05.FenceBeforeSync)
    number = 0
    while (outcome := fault_of(PERSISTENT, protocol, deleted, number))[1]:
        assert outcome[0], f"nothing misses {outcome[1].instruction}, which is number {number}"
        number += 1
    assert number >= 15


def changed(**fields):
    return lambda stmt: replace(stmt, instruction=replace(stmt.instruction, **fields))


def in_first_block(stmt):
    return ir.If(ir.eq(ir.BLOCK[0] % 2, 0), (stmt,))


PLANTED = {
    "one block allocates": (tcgen05.Allocate, in_first_block, "deadlock", "never comes to `tcgen05.alloc`"),
    "one block frees": (tcgen05.Deallocate, in_first_block, "tensor_memory", "without freeing"),
    "mixed groups": (tcgen05.Mma, changed(paired=False), "tensor_memory", "cta_group::1"),
    "128 rows": (tcgen05.Mma, with_input(3, lambda x: x - (8 << 24)), "tensor_memory", "descriptor"),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_named_at_its_line(name):
    instruction, change, kind, words = PLANTED[name]
    fault, stmt = fault_of(PERSISTENT, is_a(instruction), change)
    assert fault is not None and fault.kind == kind and words in str(fault) and stmt.loc in fault.locations


def by_hand(n=64, mistake=None):
    """A warp of each block loads, and a warp of the first multiplies. The result leaves through the operands' bytes."""
    rows = 64 if mistake == "rows" else 128

    @T.prim_func
    def main(
        A: T.Tensor((2 * rows, 96), "float16"), B: T.Tensor((96, n), "float16"), C: T.Tensor((2 * rows, n), "float16")
    ):
        with T.Kernel(2, threads=128, cluster_dims=1 if mistake == "no cluster" else 2) as rank:
            a, b = T.alloc_shared((2, rows, 32), "float16"), T.alloc_shared((2, 32, n // 2), "float16")
            total, staged = T.alloc_tmem((rows, n), "float32"), T.alloc_shared((rows, n), "float16")
            landed, used, summed = T.alloc_cluster_barrier([64, 64]), T.alloc_barrier([1, 1]), T.alloc_barrier(1)
            thread = T.get_thread_binding()
            if thread < 32:
                for step in T.serial(3):
                    if mistake != "reloads early" or rank == 0:
                        T.barrier_wait(used[step % 2], step // 2 ^ 1)
                    T.tma_copy(A[rank * rows, step * 32], a[step % 2, :, :], barrier=landed[step % 2])  # load
                    T.tma_copy(B[step * 32, rank * n // 2], b[step % 2, :, :], barrier=landed[step % 2])
                    T.barrier_arrive(landed[step % 2], rank if mistake == "arrives at home" else 0)
            elif thread < 64 and rank == 0:
                for step in T.serial(3):
                    T.barrier_wait(landed[step % 2], step // 2)  # landed
                    left, right, done = a[step % 2, :, :], b[step % 2, :, :], used[step % 2]
                    T.tcgen05_gemm(left, right, total, clear_accum=step == 0, mbar=done, use_2cta=True)
                    if mistake == "mixed":
                        T.tcgen05_gemm(left, right, total[:, 0 : n // 2], mbar=None)  # single
                T.tcgen05_mma_arrive(summed, arrive_2cta=mistake != "commits at home")
            T.barrier_wait(summed, 0)  # summed
            T.copy(total, staged)
            T.copy(staged, C[rank * rows, 0])

    return main, integers("float16", (2 * rows, 96), (96, n))


@pytest.mark.parametrize("where", ["sim", B200])
def test_a_pair_by_hand(where):
    main, (a, b) = by_hand()
    np.testing.assert_array_equal(gt.compile(main, 2, where)(a, b), a.astype("f") @ b.astype("f"))


def test_a_tile_takes_the_operands_bytes_after_the_last_product():
    (kernel,) = gt.compile(by_hand()[0], 2, B200).builds[0].program.kernels
    offsets = {each.name: each.offset_bytes for each in kernel.buffers if each.base is None}
    assert offsets["a"] == offsets["staged"]


@pytest.mark.parametrize("where", ["sim", B200])
@pytest.mark.parametrize(
    ("mistake", "kind", "line"),
    [
        ("commits at home", "deadlock", "# summed"),
        ("arrives at home", "deadlock", "# landed"),
        ("reloads early", "race", "# load"),
    ],
)
def test_a_hang_or_a_race_between_the_two_blocks_is_named_at_its_line(where, mistake, kind, line):
    main, inputs = by_hand(mistake=mistake)
    with pytest.raises(gt.KernelFault) as caught:
        gt.compile(main, 2, where)(*inputs)
    assert caught.value.kind == kind and any(each.text.endswith(line) for each in caught.value.locations)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("no cluster", "cluster_dims=2"),
        ("mixed", "cannot mix"),
        ("rows", "128 or 256 rows"),
        ("chip", "no tensor memory"),
    ],
)
def test_a_mistake_is_refused_at_its_line(mistake, words):
    with pytest.raises(gt.CompileError) as caught:
        gt.compile(by_hand(mistake=mistake)[0], target="sim:sm_90a" if mistake == "chip" else B200)
    assert words in str(caught.value) and any(
        x in caught.value.locations[0].text for x in ("tcgen05_gemm", "alloc_tmem")
    )
