"""Block-scaled products into tensor memory, with the user's own roles, copies of scales and waits."""

from dataclasses import replace

import numpy as np
import pytest
from scaled_operands import E4M3, E5M2, FP4, operand

import glasstile as gt
import glasstile.language as T
from glasstile.runtime.targets import parse_target

STEPS, STAGES = 3, 2


def by_roles(types=(E4M3, E5M2), size=32, tk=128, n=128, blocks=1, b_along=True, mistake=None, waits=False):
    """Warp 0 loads, warp 2 reorders the scales, and warp 1 multiplies. A tensor of scales is `[word, row]`."""
    (a_type, b_type), k, own, paired = types, STEPS * tk, n // blocks, blocks == 2
    words, period, padded = max(tk // (4 * size), 1), max(4 * size // tk, 1), -(-n // 128) * 128
    allocate = T.alloc_cluster_barrier if mistake == "loads for both" else T.alloc_barrier
    count = -(-k // (4 * size))
    how = {"sf_a_granularity_k": size, "sf_b_granularity_k": size, "use_2cta": paired, "transpose_B": b_along}

    @T.prim_func
    def main(
        A: T.Tensor((128 * blocks, k), a_type),
        B: T.Tensor((n, k) if b_along else (k, n), b_type),
        SFA: T.Tensor((count, 128 * blocks), "uint32"),
        SFB: T.Tensor((count, n), "uint32"),
        C: T.Tensor((128 * blocks, n), "float32"),
    ):
        with T.Kernel(blocks, threads=128, cluster_dims=blocks) as rank:
            a = T.alloc_shared((STAGES, 128, tk), a_type)
            b = T.alloc_shared((STAGES, own, tk) if b_along else (STAGES, tk, own), b_type)
            sfa, sfb = T.alloc_shared((STAGES, words, 128), "uint32"), T.alloc_shared((STAGES, words, padded), "uint32")
            total = T.alloc_tmem((128, n), "float32")
            held_a = T.alloc_tmem((64 if mistake == "lanes" else 128, 4 * words), "uint32")
            held_b = T.alloc_tmem((128, words * padded // 32 - 4 * (mistake == "columns")), "uint32")
            loaded, ready = allocate([32] * STAGES), T.alloc_cluster_barrier([32 * blocks] * STAGES)
            free, done = T.alloc_barrier([1] * STAGES), T.alloc_barrier(1)
            warp = T.get_thread_binding() // 32
            if warp == 0:
                for step in T.serial(STEPS):
                    at = step % STAGES
                    if mistake != "no wait for the stage":
                        T.mbarrier_wait_parity(free[at], step // STAGES & 1 ^ 1)
                    T.tma_copy(A[rank * 128, step * tk], a[at, :, :], barrier=loaded[at])
                    corner = (rank * own, step * tk) if b_along else (step * tk, rank * own)
                    T.tma_copy(B[corner], b[at, :, :], barrier=loaded[at])
                    T.tma_copy(SFA[step // period * words, rank * 128], sfa[at, :, :], barrier=loaded[at])
                    T.tma_copy(SFB[step // period * words, 0], sfb[at, :, :], barrier=loaded[at])
                    T.mbarrier_arrive(loaded[at])
            elif warp == 2:
                for step in T.serial(STEPS):
                    at = step % STAGES
                    T.mbarrier_wait_parity(loaded[at], step // STAGES & 1)
                    if mistake == "early arrival":
                        T.mbarrier_arrive(ready[at])
                    T.tcgen05_sf_warp_transpose(sfa[at, :, 0:64] if mistake == "part" else sfa[at, :, :])
                    T.tcgen05_sf_warp_transpose(sfb[at, :, :])
                    if mistake != "early arrival":
                        T.mbarrier_arrive(ready[at], 0 if paired else None)
            elif warp == 1 and rank == 0:
                for step in T.serial(STEPS):
                    at = step % STAGES
                    T.mbarrier_wait_parity(ready[at], step // STAGES & 1)
                    if step % period == 0:
                        T.tcgen05_cp_warpx4(sfa[at, :, :], held_a, use_2cta=paired and mistake != "one block")
                        if mistake != "no copy":
                            T.tcgen05_cp_warpx4(sfb[at, :, :], held_b, use_2cta=paired)
                    scales = sfa[at, :, :] if mistake == "shared" else held_a, held_b
                    start = step * {"straddles": 32, "uneven": 8}.get(mistake, tk)
                    operands = a[at, :, :], b[at, :, :], total, *scales
                    if waits:
                        T.gemm_blockscaled(*operands, clear_accum=step == 0, mbar=free[at], k_start=start, **how)
                    else:
                        T.tcgen05_gemm_blockscaled(
                            *operands, clear_accum=step == 0, mbar=free[at], k_start=start, **how
                        )
                T.tcgen05_mma_arrive(done, arrive_2cta=paired)
            T.mbarrier_wait_parity(done, 0)
            T.copy(total, C[rank * 128, 0])

    rng = np.random.default_rng(0)
    left, right = operand(rng, a_type, 128 * blocks, k, size), operand(rng, b_type, n, k, size)
    tensors = left.tensor(), right.tensor(b_along), left.words.T.copy(), right.words.T.copy()
    return main, tensors, left.values @ right.values.T


def run(target, **form):
    main, tensors, expected = by_roles(**form)
    kernel, result = gt.compile(main, target=target), np.full(expected.shape, np.nan, np.float32)
    kernel(*tensors, result)
    np.testing.assert_array_equal(result, expected)
    return kernel


FORMS = {
    "mxfp8 along n": ({"b_along": False, "size": 128, "n": 64}, "mxf8f6f4"),
    "mxfp4": ({"types": (FP4, FP4), "tk": 64, "n": 48}, "mxf4"),
    "nvfp4 by a pair": ({"types": (FP4, FP4), "size": 16, "n": 256, "blocks": 2}, "mxf4nvf4"),
    "a pair that waits for each product": ({"n": 32, "blocks": 2, "waits": True}, "mxf8f6f4"),
    "float4 by fp8": ({"types": (FP4, E4M3), "n": 16}, "mxf8f6f4"),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_product_as_written_and_as_instructions(name):
    form, kind = FORMS[name]
    run("sim", **form)
    assert f"cta_group::{form.get('blocks', 1)}.kind::{kind}.block_scale" in run("sim:sm_100a", **form).stages["source"]


def test_a_pair_assembles():
    sass = gt.compile(by_roles(**FORMS["nvfp4 by a pair"][0])[0], target="cuda:sm_100a").stages["sass"]
    assert "UTCOMMA.2CTA" in sass and "UTCCP" in sass


def test_after_a_failed_probe_single_blocks_convert_and_pairs_are_refused():
    target = parse_target("sim:sm_100a")
    target = replace(target, chip=replace(target.chip, features=target.chip.features - {"scaled_tcgen05"}))
    kernel = run(target, types=(FP4, FP4), size=16, tk=64, n=32)
    assert "converted-block-scales" in {each.code for each in kernel.remarks}
    assert "tcgen05.cp" not in kernel.stages["source"] and "kind::f16" in kernel.stages["source"]
    with pytest.raises(gt.CompileError, match="failed their self-test"):
        run(target, blocks=2)


@pytest.mark.parametrize("where", ["sim", "sim:sm_100a"])
@pytest.mark.parametrize(
    ("mistake", "kind", "line"),
    [
        ("no copy", "uninitialized", "held_b"),
        ("early arrival", "race", "tcgen05_sf_warp"),
        ("no wait for the stage", "race", "T.tma_copy"),
    ],
)
def test_a_fault_is_named_at_its_line(where, mistake, kind, line):
    with pytest.raises(gt.KernelFault) as caught:
        run(where, n=16, mistake=mistake)
    assert caught.value.kind == kind and line in str(caught.value)


@pytest.mark.parametrize(
    ("form", "words", "line"),
    [
        ({"mistake": "lanes"}, "all 128 lanes", "cp_warpx4"),
        ({"mistake": "columns", "n": 256}, "take columns 0 to 7", "cp_warpx4"),
        ({"mistake": "part"}, "chunks of 128 words", "sf_warp_transpose"),
        ({"mistake": "shared"}, "T.tcgen05_cp_warpx4", "gemm_blockscaled"),
        ({"mistake": "straddles"}, "may reach 2 words", "gemm_blockscaled"),
        ({"mistake": "uneven"}, "a multiple of 32", "gemm_blockscaled"),
        ({"mistake": "loads for both", "blocks": 2, "types": (FP4, E4M3)}, "load this for a pair", "T.tma_copy(A"),
        ({"mistake": "one block", "blocks": 2}, "cannot mix", "cp_warpx4"),
        ({"types": (FP4, FP4), "size": 16, "b_along": False}, "k as its last dimension", "gemm_blockscaled"),
    ],
)
def test_a_wrong_layout_is_refused_at_its_line(form, words, line):
    with pytest.raises(gt.CompileError, match=words) as caught:
        run("sim:sm_100a", **form)
    assert line in caught.value.locations[0].text


def test_a_chip_without_tensor_memory_names_the_way_out():
    with pytest.raises(gt.CompileError, match="sm_90a has no tensor memory") as caught:
        run("sim:sm_90a")
    assert "T.alloc_fragment" in str(caught.value)
