"""The kernels of the probes in `runtime.probes`, and `glasstile selftest`.

Inputs are small random integers, so each result is exact in any order of summation, and outputs start as NaN.
"""

# mypy: ignore-errors
# The annotations of a kernel's parameters are values, which a type checker cannot read.

import itertools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import glasstile as gt
import glasstile.language as T
from glasstile.ir import DTYPES
from glasstile.isa.chips import Chip
from glasstile.runtime import devices, probes
from glasstile.runtime.launches import check_fits
from glasstile.runtime.targets import Target, parse_target
from glasstile.runtime.tensors import MemoryPlace

_MANY_TILES = 400  # more than two for each multiprocessor of any card, so that blocks persist


class Trial(NamedTuple):
    """A kernel whose last parameter is its float32 output."""

    name: str
    function: Any
    inputs: tuple[Any, ...]
    expected: Any


def integers(dtype: str, *shapes: tuple[int, ...]) -> list[Any]:
    rng = np.random.default_rng(0)
    return [rng.integers(-2, 3, shape).astype(np.float32).astype(DTYPES[dtype].numpy) for shape in shapes]


def matmul(
    tile: tuple[int, int, int], threads: int, dtype: str = "float16", transposed: str = "B", tiles: int = 2
) -> Trial:
    """A pipelined product with ragged edges. `transposed` holds the names of the operands that are."""
    (tm, tn, tk), flip_a, flip_b = tile, "A" in transposed, "B" in transposed
    m, n, k = tiles * tm - 16, tn + 16 * (tiles == 2), 5 * tk + 16
    a_shape, b_shape = (k, m) if flip_a else (m, k), (n, k) if flip_b else (k, n)

    @T.prim_func
    def product(A: T.Tensor(a_shape, dtype), B: T.Tensor(b_shape, dtype), C: T.Tensor((m, n), "float32")):
        with T.Kernel(T.ceildiv(n, tn), tiles, threads=threads) as (col, row):
            a = T.alloc_shared((tk, tm) if flip_a else (tm, tk), dtype)
            b = T.alloc_shared((tn, tk) if flip_b else (tk, tn), dtype)
            total = T.alloc_fragment((tm, tn), "int32" if dtype == "int8" else "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, tk), num_stages=3):
                T.copy(A[step * tk, row * tm] if flip_a else A[row * tm, step * tk], a)
                T.copy(B[col * tn, step * tk] if flip_b else B[step * tk, col * tn], b)
                T.gemm(a, b, total, transpose_A=flip_a, transpose_B=flip_b)
            T.copy(total, C[row * tm, col * tn])

    a, b = integers(dtype, a_shape, b_shape)
    expected = (a.T if flip_a else a).astype(np.float32) @ (b.T if flip_b else b).astype(np.float32)
    return Trial(f"a {dtype} matmul in tiles of {tm} x {tn} x {tk}", product, (a, b), expected)


def chain(rows: int, threads: int, dtype: str = "float16") -> Trial:
    """Attention's pattern: one product's result is the next one's operand, and a running sum is rescaled."""
    length, width = 256, 64

    @T.prim_func
    def chained(
        Q: T.Tensor((rows, width), dtype), K: T.Tensor((length, width), dtype), Y: T.Tensor((rows, width), "float32")
    ):
        with T.Kernel(1, threads=threads):
            q, k = T.alloc_shared((rows, width), dtype), T.alloc_shared((width, width), dtype)
            score, mix = T.alloc_fragment((rows, width), "float32"), T.alloc_fragment((rows, width), "float32")
            weight = T.alloc_fragment((rows, width), dtype)
            T.copy(Q, q)
            T.clear(mix)
            for step in T.Pipelined(length // width, num_stages=2):
                T.copy(K[step * width, 0], k)
                T.clear(score)
                T.gemm(q, k, score, transpose_B=True)
                for i, j in T.Parallel(rows, width):
                    weight[i, j] = T.min(T.max(score[i, j], -4), 4)
                    mix[i, j] *= 2
                T.gemm(weight, k, mix, transpose_B=True)
            T.copy(mix, Y)

    q, k = integers(dtype, (rows, width), (length, width))
    expected = np.zeros((rows, width), np.float32)
    for keys in k.astype(np.float32).reshape(-1, width, width):
        expected = 2 * expected + (q.astype(np.float32) @ keys.T).clip(-4, 4) @ keys.T
    return Trial(f"two chained {dtype} products of {rows} rows in {threads} threads", chained, (q, k), expected)


def _relay(cluster: int) -> Trial:
    """TMA loads a ragged tile and stores it again. The blocks of a cluster signal each other in between."""

    @T.prim_func
    def relay(X: T.Tensor((120, 64), "float32"), Y: T.Tensor((120, 64), "float32")):
        with T.Kernel(4, threads=64, cluster_dims=cluster) as row:
            tile, landed, met = T.alloc_shared((32, 64), "float32"), T.alloc_barrier(64), T.alloc_barrier(64)
            T.tma_copy(X[row * 32, 0], tile, barrier=landed)
            T.mbarrier_arrive(landed)
            T.mbarrier_wait_parity(landed, 0)
            if cluster > 1:
                T.mbarrier_arrive(met, 1 - row % 2)
                T.mbarrier_wait_parity(met, 0)
            T.tma_copy(tile, Y[row * 32, 0])
            T.tma_store_wait()

    (x,) = integers("float32", (120, 64))
    return Trial(f"a copy in clusters of {cluster}", relay, (x,), x)


def _exchange() -> Trial:
    """The two blocks of a cluster get one tile by multicast, and write a tile into each other's shared memory."""

    @T.prim_func
    def exchange(X: T.Tensor((4, 8, 64), "float32"), Y: T.Tensor((4, 8, 64), "float32")):
        with T.Kernel(4, threads=64, cluster_dims=2) as block:
            common, mine, theirs = (T.alloc_shared((8, 64), "float32") for _ in range(3))
            landed = T.alloc_barrier(64)
            T.tma_copy(X[block, :, :], common, barrier=landed, cluster_mask=0b11)
            T.mbarrier_arrive(landed)
            T.mbarrier_wait_parity(landed, 0)
            T.copy(X[block, :, :], mine)
            T.copy_cluster(mine, theirs, dst_block=1 - block % 2)
            T.cluster_sync()
            for i, j in T.Parallel(8, 64):
                Y[block, i, j] = 8 * common[i, j] + theirs[i, j]

    (x,) = integers("float32", (4, 8, 64))
    return Trial("multicast and remote stores", exchange, (x,), 8 * x[[0, 0, 2, 2]] + x[[1, 0, 3, 2]])


def _by_hand(dtype: str = "float16", along_k: bool = True) -> Trial:
    """Tensor memory as users write it, where each thread moves a row of its own."""

    @T.prim_func
    def by_hand(A: T.Tensor((128, 128), dtype), C: T.Tensor((128, 128), "float32")):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_tmem((128, 128), dtype), T.alloc_shared((128, 128), dtype)
            total, done = T.alloc_tmem((128, 128), "float32"), T.alloc_barrier(1)
            T.copy(A, a)
            T.copy(A, b)
            T.tcgen05_gemm(a, b, total, transpose_B=along_k, clear_accum=True, mbar=done)
            T.mbarrier_wait_parity(done, 0)
            T.copy(total, C)

    (a,) = integers(dtype, (128, 128))
    wide = a.astype(np.float32)
    return Trial(f"a {dtype} product by hand", by_hand, (a,), wide @ (wide.T if along_k else wide))


def _scaled_operand(dtype: str, rows: int, depth: int, block: int, seed: int) -> tuple[Any, Any, Any]:
    """Return a tensor, its scales as `[row, word]`, and its values."""
    import ml_dtypes  # only here: it is slow to import, and each probe has a process of its own

    rng = np.random.default_rng(seed)
    codes = rng.integers(0, 16, (rows, depth), np.uint8)
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    tensor = values.astype(DTYPES[dtype].numpy) if dtype in DTYPES else codes[:, ::2] | codes[:, 1::2] << 4
    scales = rng.choice([0.5, 1, 2, 3 if block == 16 else 4], (rows, depth // block)).astype(np.float32)
    stored = scales.astype(ml_dtypes.float8_e4m3fn if block == 16 else ml_dtypes.float8_e8m0fnu)
    return tensor, stored.view(np.uint32), values * scales.repeat(block, 1)


def _block_scaled(a_type: str, b_type: str, block: int, n: int, threads: int = 128) -> Trial:
    """Each step has two words of scales in a row, which take the place of those of the step before."""
    m, tk, k = 128, 8 * block, 24 * block
    how = {"k_start": 0, "sf_a_granularity_k": block, "sf_b_granularity_k": block, "transpose_B": True}

    @T.prim_func
    def scaled(
        A: T.Tensor((m, k), a_type),
        B: T.Tensor((n, k), b_type),
        SFA: T.Tensor((m, 6), "uint32"),
        SFB: T.Tensor((n, 6), "uint32"),
        C: T.Tensor((m, n), "float32"),
    ):
        with T.Kernel(1, threads=threads):
            a, b = T.alloc_shared((m, tk), a_type), T.alloc_shared((n, tk), b_type)
            sfa, sfb = T.alloc_shared((m, 2), "uint32"), T.alloc_shared((n, 2), "uint32")
            total = T.alloc_fragment((m, n), "float32")
            for step in T.Pipelined(3, num_stages=2):
                T.copy(A[0, step * tk], a)
                T.copy(B[0, step * tk], b)
                T.copy(SFA[0, step * 2], sfa)
                T.copy(SFB[0, step * 2], sfb)
                T.mma_gemm_blockscaled(a, b, total, sfa, sfb, clear_accum=step == 0, **how)
            T.copy(total, C)

    (a, sfa, left), (b, sfb, right) = _scaled_operand(a_type, m, k, block, 0), _scaled_operand(b_type, n, k, block, 1)
    return Trial(f"{a_type} by {b_type} with a scale for each {block}", scaled, (a, b, sfa, sfb), left @ right.T)


def _block_scales(_: int) -> Iterator[Trial]:
    """NVFP4, MXFP4, and MXFP8 with each type on each side."""
    yield _block_scaled("float4_e2m1fn", "float4_e2m1fn", 16, 256, 256)
    yield _block_scaled("float4_e2m1fn", "float4_e2m1fn", 32, 48)
    yield _block_scaled("float8_e4m3fn", "float8_e5m2", 32, 16)
    yield _block_scaled("float8_e5m2", "float8_e4m3fn", 32, 32)


def _scaled_by_hand(dtype: str, block: int, blocks: int) -> Trial:
    """The scales of 256 columns and of a step of k are reordered and copied by hand. An fp8 B lies along n."""
    m, n, k, own, paired = 128 * blocks, 256, 4 * block, 256 // blocks, blocks == 2
    along_k = dtype not in DTYPES
    how = {"k_start": 0, "sf_a_granularity_k": block, "sf_b_granularity_k": block, "transpose_B": along_k}

    @T.prim_func
    def scaled(
        A: T.Tensor((m, k), dtype),
        B: T.Tensor((n, k) if along_k else (k, n), dtype),
        SFA: T.Tensor((m, 1), "uint32"),
        SFB: T.Tensor((n, 1), "uint32"),
        C: T.Tensor((m, n), "float32"),
    ):
        with T.Kernel(blocks, threads=128, cluster_dims=blocks) as rank:
            a, b = T.alloc_shared((128, k), dtype), T.alloc_shared((own, k) if along_k else (k, own), dtype)
            sfa, sfb = T.alloc_shared((128,), "uint32"), T.alloc_shared((n,), "uint32")
            held_a, held_b = T.alloc_tmem((128, 4), "uint32"), T.alloc_tmem((128, 8), "uint32")
            total, done = T.alloc_tmem((128, n), "float32"), T.alloc_barrier(1)
            T.copy(A[rank * 128, 0], a)
            T.copy(B[rank * own, 0] if along_k else B[0, rank * own], b)
            T.copy(SFA[rank * 128 : rank * 128 + 128, 0], sfa)
            T.copy(SFB[:, 0], sfb)
            if T.get_thread_binding() < 32:
                T.tcgen05_sf_warp_transpose(sfa)
                T.tcgen05_sf_warp_transpose(sfb)
            if paired:
                T.cluster_sync()
            if rank == 0:
                T.tcgen05_cp_warpx4(sfa, held_a, use_2cta=paired)
                T.tcgen05_cp_warpx4(sfb, held_b, use_2cta=paired)
                T.tcgen05_gemm_blockscaled(
                    a, b, total, held_a, held_b, clear_accum=True, mbar=done, use_2cta=paired, **how
                )
            T.mbarrier_wait_parity(done, 0)
            T.copy(total, C[rank * 128, 0])

    (a, sfa, left), (b, sfb, right) = _scaled_operand(dtype, m, k, block, 0), _scaled_operand(dtype, n, k, block, 1)
    inputs = a, b if along_k else b.T.copy(), sfa, sfb
    return Trial(
        f"{dtype} with a scale for each {block}, by hand in clusters of {blocks}", scaled, inputs, left @ right.T
    )


def _scaled_in_tensor_memory(tiles: int) -> Iterator[Trial]:
    yield from _block_scales(tiles)
    yield _scaled_by_hand("float8_e4m3fn", 32, 1)
    for dtype, block in (("float8_e5m2", 32), ("float4_e2m1fn", 32), ("float4_e2m1fn", 16)):
        yield _scaled_by_hand(dtype, block, 2)


def _pipelines(tiles: int) -> Iterator[Trial]:
    yield matmul((128, 128, 32), 128, "bfloat16", "")
    yield matmul((128, 256, 32), 256, tiles=tiles)
    yield matmul((64, 64, 128), 128, "float8_e4m3fn")
    yield chain(128, 256)


def _tensor_memory(tiles: int) -> Iterator[Trial]:
    """Each shape of instruction, kind, width of swizzle and transposition, and A from tensor memory."""
    yield from _pipelines(tiles)
    yield matmul((128, 64, 16), 128, transposed="AB")
    yield matmul((64, 32, 64), 256, "bfloat16", "A")
    yield matmul((64, 24, 48), 128, transposed="")
    yield matmul((64, 40, 24), 128, "float32")
    yield matmul((256, 16, 32), 256, transposed="")
    yield chain(64, 128, "float8_e5m2")
    yield chain(128, 128, "float32")
    yield matmul((128, 48, 64), 128, "int8")
    yield _by_hand()
    yield _by_hand("float8_e4m3fn", along_k=False)


def _pair_by_hand() -> Trial:
    """Each block of a pair has its own A in tensor memory, and half of B."""

    @T.prim_func
    def pair(A: T.Tensor((256, 64), "float16"), B: T.Tensor((64, 64), "float16"), C: T.Tensor((256, 64), "float32")):
        with T.Kernel(2, threads=128, cluster_dims=2) as rank:
            a, b = T.alloc_tmem((128, 64), "float16"), T.alloc_shared((32, 64), "float16")
            total, done = T.alloc_tmem((128, 64), "float32"), T.alloc_barrier(1)
            T.copy(A[rank * 128, 0], a)
            T.copy(B[rank * 32, 0], b)
            T.cluster_sync()
            if rank == 0:
                T.tcgen05_gemm(a, b, total, transpose_B=True, clear_accum=True, mbar=done, use_2cta=True)
            T.mbarrier_wait_parity(done, 0)
            T.copy(total, C[rank * 128, 0])

    a, b = integers("float16", (256, 64), (64, 64))
    return Trial("a product of a pair by hand", pair, (a, b), a.astype(np.float32) @ b.astype(np.float32).T)


def _pairs(tiles: int) -> Iterator[Trial]:
    yield matmul((128, 256, 32), 256, tiles=tiles + tiles % 2)
    yield matmul((128, 64, 64), 128, "bfloat16", "")
    yield matmul((256, 48, 16), 256, transposed="A")
    yield matmul((128, 32, 128), 128, "float8_e4m3fn")
    yield matmul((128, 32, 32), 128, "float32")
    yield matmul((128, 64, 32), 128, "int8")
    yield _pair_by_hand()


def stealing(cluster: int, clusters: int) -> Trial:
    """Each cluster does its own work, and then that of as many others as it can cancel."""

    @T.prim_func
    def steal(X: T.Tensor((clusters, cluster), "float32"), Y: T.Tensor((clusters, cluster), "float32")):
        with T.Kernel(cluster, clusters, threads=1, cluster_dims=cluster) as (rank, first):
            response, landed = T.alloc_shared((4,), "uint32"), T.alloc_barrier(1)
            row, phase = T.alloc_var("int32", init=first), T.alloc_var("int32", init=0)
            while row >= 0:
                Y[row, rank] = X[row, rank]
                T.mbarrier_arrive_expect_tx(landed, 16)
                if cluster == 1:
                    T.clc_try_cancel(response, landed)
                else:
                    T.cluster_sync()
                    if rank == 0:
                        T.clc_try_cancel_multicast(response, landed)
                T.mbarrier_wait_parity(landed, phase)
                phase ^= 1
                row = T.if_then_else(
                    T.clc_is_canceled(response), T.cast(T.clc_get_first_ctaid_y(response), "int32"), -1
                )

    (x,) = integers("float32", (clusters, cluster))
    return Trial(f"clusters of {cluster} that take each other's work", steal, (x,), x)


# For each feature: an instruction that some of its trials must hold, and the trials for a number of tiles.
_TRIALS: dict[str, tuple[str, Callable[[int], Any]]] = {
    "mma": ("mma.sync", _pipelines),
    "tma": ("cp.async.bulk.tensor", lambda _: [_relay(1)]),
    "cluster": ("mapa", lambda _: [_relay(2), _exchange()]),
    "setmaxnreg": ("setmaxnreg", _pipelines),
    "tcgen05": ("tcgen05.mma", _tensor_memory),
    "tcgen05_pairs": ("cta_group::2", _pairs),
    "launch_control": ("try_cancel", lambda tiles: [stealing(size, min(tiles**2, 50_000)) for size in (1, 2)]),
    "scaled_mma": ("kind::mxf4nvf4", _block_scales),
    "scaled_tcgen05": ("tcgen05.cp", _scaled_in_tensor_memory),
}


def problem_with(feature: str, target: Target) -> str:
    """Run one probe in this process, with no feature that other probes vouch for but those that it needs."""
    assert target.chip is not None
    kept = next(((feature, *each.needs) for each in probes.PROBES if each.feature == feature), ())
    others = {"wgmma", *(each.feature for each in probes.PROBES)}.difference(kept)
    target = replace(target, chip=replace(target.chip, features=target.chip.features - others))
    (instruction, trials), is_used = _TRIALS[feature], False
    for trial in trials(_MANY_TILES if target.is_gpu else 3):
        result = np.full(trial.expected.shape, np.nan, np.float32)
        try:
            kernel = gt.compile(trial.function, target=target)
            kernel(*trial.inputs, result)
        except gt.Error as error:
            return f"{trial.name}: {error.message}"
        if wrong := np.count_nonzero(result != trial.expected):
            return f"{trial.name}: {wrong} of {result.size} elements are wrong"
        is_used |= instruction in kernel.stages["source"]
    return "" if is_used else f"no kernel of the probe holds `{instruction}`"


def serve(feature: str, spelling: str, ordinal: str) -> None:
    """What a probe's process runs."""
    target = parse_target(spelling)
    device = devices.device(MemoryPlace("cuda", int(ordinal))) if target.is_gpu else None
    if device:
        device.failed_features = frozenset()
    with device.using() if device else nullcontext():
        print(probes.STARTED, flush=True)
        print(problem_with(feature, target) or probes.PASSED, flush=True)


def _show(chip: Chip, kind: str, ordinal: int) -> list[probes.Outcome]:
    outcomes = []
    for outcome in probes.run_all(chip, kind, ordinal, baseline=True):
        print(f"  {outcome.probe.what:28}{f'FAILED: {outcome.problem}' if outcome.problem else 'passed'}", flush=True)
        outcomes.append(outcome)
    return outcomes


def run(spelling: str | None = None) -> bool:
    """Print the outcome of each probe on each GPU, or on a simulated chip, and return whether all passed."""
    target = parse_target(spelling or "cuda")
    if target.kind == "hip" or target.default_chip.vendor != "nvidia":
        raise gt.CompileError("target", "the self-test is for NVIDIA's chips", fix='use "cuda" or "sim:sm_100a"')
    if target.kind == "sim":
        print(f"{target.default_chip} in the simulator")
        return not any(each.problem for each in _show(target.default_chip, "sim", 0))
    outcomes = []
    for ordinal in range(devices.driver("cuda").device_count):
        device = devices.device(MemoryPlace("cuda", ordinal))
        chip = target.chip or device.chip or target.default_chip
        check_fits(chip, device)
        print(f"{chip} on {device}, {device.driver.device_name(ordinal)}")
        outcomes.append(_show(chip, "cuda", ordinal))
        if chip == device.chip:
            probes.remember(device.probes_key, outcomes[-1])
    return not any(each.problem for each in itertools.chain(*outcomes))
