"""Record what cp.async, TMA, wgmma, clusters and dependent launch do on a Hopper GPU, for the simulator to replay.

    PYTHONPATH=src python tools/record_hopper.py OUTDIR [TARGET]

Each probe is a hand-built per-thread program around one instruction, with raw bytes or registers on both sides, so no
pass and no second instruction can cancel a mistake. Copy OUTDIR/recordings.npz to tests/gemm/.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import glasstile as gt
from glasstile import ir
from glasstile.isa.chips import WARPGROUP
from glasstile.isa.nvidia import cluster, copies, dependent_launch, sync, wgmma
from glasstile.layout import Swizzled

VERSION = 1  # of the file and of the probes: a probe that changes needs a new recording
SHARED_WORDS = 4096
BARRIER = ir.Buffer("barrier", ir.UINT64, (1,), ir.Scope.SHARED, offset_bytes=SHARED_WORDS * 4)
SHARED = ir.Buffer("shared", ir.UINT32, (SHARED_WORDS,), ir.Scope.SHARED, offset_bytes=0)
FIRST_THREAD = ir.eq(ir.THREAD, 0)
WIDTHS_BYTES = (16, 32, 64, 128)


class Probe(NamedTuple):
    """`program(data, out)`. `data` is the start of the input pool that `pool` names, and `out` starts as 0xEE bytes."""

    pool: ir.DType
    program: ir.Program


def make_pools() -> dict[str, Any]:
    """Inputs as bytes. Products get small integers, whose sums are exact in any order."""
    rng = np.random.default_rng(0)
    pools = {str(ir.UINT32): rng.integers(0, 256, SHARED_WORDS * 4, np.uint8)}
    for dtype in wgmma.PTX_TYPES:
        low, high = (-3, 4) if dtype.is_float else (-128, 128)
        values = rng.integers(low, high, SHARED_WORDS * 4 // dtype.bytes).astype(dtype.numpy)
        if dtype == ir.FLOAT32:  # the bits that TF32 drops, and that rounding would carry upward
            values = values.view(np.uint32) | np.uint32(0x1FFF)
        pools[str(dtype)] = values.view(np.uint8)
    return pools


def _tensor(name: str, dtype: ir.DType, *shape: int) -> ir.Buffer:
    return ir.Buffer(name, dtype, shape, ir.Scope.GLOBAL, aligned=True)


def _program(data: ir.Buffer, out: ir.Buffer, body: ir.Body, *maps: ir.TensorMap) -> ir.Program:
    kernel = ir.Kernel(
        "probe", (ir.ONE,) * 3, WARPGROUP, body, implicit_barriers=False, per_thread=True, tensor_maps=maps,
        shared_bytes=SHARED_WORDS * 4 + 8,
    )  # fmt: skip
    return ir.Program("probe", (data, out), (kernel,))


def _words(dst: ir.Buffer, src: ir.Buffer | None, count: int) -> ir.Body:
    """Copy words, or write a pattern that shows what stays untouched, and let every later reader see them."""
    turn = ir.Var("turn")
    index = turn * WARPGROUP + ir.THREAD
    value = ir.Const(0xABABABAB, ir.UINT32) if src is None else ir.Load(src, (index,))
    loop = ir.For(turn, ir.Const(count // WARPGROUP), (ir.Store(dst, (index,), value),))
    return loop, ir.Call(sync.FenceProxyAsync()), ir.Barrier()


def _cp_async(size_bytes: int) -> Probe:
    """Threads copy in reverse order, with every count of present bytes."""
    words = size_bytes // 4
    data, out = _tensor("data", ir.UINT32, WARPGROUP * words), _tensor("out", ir.UINT32, WARPGROUP * words)
    source = ir.Address(data, ((WARPGROUP - 1 - ir.THREAD) * words,))
    inputs = ir.Address(SHARED, (ir.THREAD * words,)), source, ir.THREAD % (size_bytes + 1)
    copy = ir.Call(copies.CpAsync(size_bytes), inputs), ir.Call(copies.CpAsyncCommit()), ir.Call(copies.CpAsyncWait(0))
    body = *_words(SHARED, None, out.dims[0]), *copy, ir.Barrier(), *_words(out, SHARED, out.dims[0])
    return Probe(ir.UINT32, _program(data, out, body))


def _tensor_map(tensor: ir.Buffer, width_bytes: int) -> ir.TensorMap:
    """Boxes of 2 x 8 rows. Without a swizzle they are 48 bytes wide, which no swizzle allows."""
    strides = tuple(ir.Const(step * tensor.dtype.bytes, ir.INT64) for step in tensor.steps[-2::-1])
    box = (width_bytes or 48) // tensor.dtype.bytes, 8, 2
    extents = tuple(map(ir.as_expr, tensor.shape[::-1]))
    return ir.TensorMap(ir.Var("tensor_map", ir.UINT64), tensor, extents, strides, box, width_bytes)


def _tma_load(dtype: ir.DType, width_bytes: int, evict_first: bool = False) -> Probe:
    """One box inside the tensor, one past its far edges and one before its near ones."""
    chunk = 16 // dtype.bytes
    data, out = _tensor("data", dtype, 3, 11, 10 * chunk), _tensor("out", ir.UINT32, 3 * 512)
    tensor_map, barrier = _tensor_map(data, width_bytes), ir.Address(BARRIER, (0,))
    corners = (chunk, 2, 1), (9 * chunk, 6, 2), (-chunk, -3, -1)
    loads = (
        ir.Call(
            copies.TmaLoad(3, evict_first=evict_first),
            (ir.Address(SHARED, (n * 512,)), tensor_map.var, barrier, *map(ir.Const, corner)),
        )
        for n, corner in enumerate(corners)
    )
    return _shown(data, out, tensor_map, list(loads))


def _shown(data: ir.Buffer, out: ir.Buffer, tensor_map: ir.TensorMap, loads: list[ir.Call]) -> Probe:
    """Make the loads, and write all of their shared memory to `out`."""
    barrier = ir.Address(BARRIER, (0,))
    total_bytes = ir.Const(len(loads) * math.prod(tensor_map.box) * data.dtype.bytes)
    body = (
        ir.If(FIRST_THREAD, (ir.Call(sync.MbarrierInit(), (barrier, ir.ONE)), ir.Call(sync.FenceMbarrierInit()))),
        *_words(SHARED, None, out.dims[0]),
        ir.If(FIRST_THREAD, (ir.Call(sync.MbarrierArriveExpect(), (barrier, total_bytes)), *loads)),
        ir.Call(sync.MbarrierWait(), (barrier, ir.ZERO)),
        *_words(out, SHARED, out.dims[0]),
    )
    return Probe(ir.UINT32, _program(data, out, body, tensor_map))


def _tma_im2col(shape: tuple[int, ...], pixels: ir.PixelBox, starts: list[tuple[int, ...]]) -> Probe:
    """Three loads of 16 pixels, each at its offsets and coordinates. They cross rows and images, and leave the last."""
    data, out = _tensor("data", ir.UINT16, *shape), _tensor("out", ir.UINT32, 3 * 512)
    box, barrier = (32, 16, *[1] * (len(shape) - 2)), ir.Address(BARRIER, (0,))
    tensor_map, loads = replace(_tensor_map(data, 64), box=box, pixels=pixels), []
    for n, start in enumerate(starts):
        numbers = (ir.Const(each, ir.UINT16 if at < len(shape) - 2 else ir.INT32) for at, each in enumerate(start))
        operands = ir.Address(SHARED, (n * 512,)), tensor_map.var, barrier, *numbers
        loads.append(ir.Call(copies.TmaLoad(len(shape), im2col=True), operands))
    return _shown(data, out, tensor_map, loads)


def _tma_multicast() -> Probe:
    """Each block of a pair loads one box for both, and shows what it then holds."""
    data, out = _tensor("data", ir.UINT16, 3, 11, 80), _tensor("out", ir.UINT32, 2, 2 * 512)
    tensor_map, barrier, rank = _tensor_map(data, 128), ir.Address(BARRIER, (0,)), ir.BLOCK[0]
    operands = ir.Address(SHARED, (rank * 512,)), tensor_map.var, barrier, rank * 8, rank + 1, rank
    expect = ir.Call(sync.MbarrierArriveExpect(), (barrier, ir.Const(2 * math.prod(tensor_map.box) * 2)))
    words = [ir.THREAD + start for start in range(0, out.dims[1], WARPGROUP)]
    body = (
        ir.If(FIRST_THREAD, (ir.Call(sync.MbarrierInit(), (barrier, ir.ONE)), ir.Call(sync.FenceMbarrierInit()))),
        ir.Call(sync.ClusterBarrier()),
        ir.If(FIRST_THREAD, (expect, ir.Call(copies.TmaLoad(3, multicast=0b11), operands))),
        ir.Call(sync.MbarrierWait(), (barrier, ir.ZERO)),
        *(ir.Store(out, (rank, word), ir.Load(SHARED, (word,))) for word in words),
        ir.Call(sync.ClusterBarrier()),
    )
    program = _program(data, out, body, tensor_map)
    pair = replace(program.kernels[0], grid=(ir.Const(2), ir.ONE, ir.ONE), cluster=2)
    return Probe(ir.UINT32, replace(program, kernels=(pair,)))


def _tma_prefetch() -> Probe:
    """A box that is prefetched, also past the edges, then loads as any other."""
    data, out = _tensor("data", ir.UINT16, 3, 11, 80), _tensor("out", ir.UINT32, 512)
    tensor_map, corner = _tensor_map(data, 128), tuple(map(ir.Const, (24, 5, 1)))
    operands = ir.Address(SHARED, (0,)), tensor_map.var, ir.Address(BARRIER, (0,)), *corner
    probe = _shown(data, out, tensor_map, [ir.Call(copies.TmaLoad(3), operands)])
    (kernel,) = probe.program.kernels
    prefetch = ir.If(FIRST_THREAD, (ir.Call(copies.TmaPrefetch(3), (tensor_map.var, *corner)),))
    return probe._replace(program=replace(probe.program, kernels=(replace(kernel, body=(prefetch, *kernel.body)),)))


def _cluster(blocks: int, dtype: ir.DType) -> Probe:
    """Each block stores a row in its neighbour. Then the last adds up all rows, and each shows what it holds."""
    width, rank = 4 * WARPGROUP, ir.BLOCK[0]
    data, out = _tensor("data", ir.UINT32, blocks, width), _tensor("out", ir.UINT32, blocks, width)
    words, meet = [ir.THREAD * 4 + each for each in range(4)], ir.Call(sync.ClusterBarrier())

    def send(word: ir.Expr) -> ir.Stmt:
        bits = ir.Load(data, (rank, word)) & 0xBFFFFFFF  # as a float it is finite
        return ir.Call(cluster.StoreRemote(4), (ir.Address(SHARED, (word,)), (rank + 1) % blocks, bits))

    add = ir.Call(cluster.SumAcrossCluster(blocks, dtype, 1, 0), (ir.Address(SHARED, (words[0],)),))
    body = (
        meet,
        *map(send, words),
        *(ir.Call(sync.ClusterArrive()), ir.Call(sync.ClusterWait())),
        ir.If(ir.eq(rank, blocks - 1), (add,)),
        meet,
        *(ir.Store(out, (rank, word), ir.Load(SHARED, (word,))) for word in words),
    )
    program = _program(data, out, body)
    together = replace(program.kernels[0], grid=(ir.Const(blocks), ir.ONE, ir.ONE), cluster=blocks)
    return Probe(ir.UINT32, replace(program, kernels=(together,)))


def _dependent_launch() -> Probe:
    """The first launch triggers the second at once and stores late. That prefetches before its wait, and sees them."""
    data, out = _tensor("data", ir.UINT32, WARPGROUP), _tensor("out", ir.UINT32, 2, WARPGROUP)
    turn, mine, theirs = ir.Var("turn"), (ir.ZERO, ir.THREAD), (ir.ZERO, WARPGROUP - 1 - ir.THREAD)
    mixed = ir.Store(out, mine, ir.Load(out, mine) * 5 + ir.Load(data, ((ir.THREAD + turn) % WARPGROUP,)))
    program = _program(data, out, (ir.Call(dependent_launch.TriggerLaunch()), ir.For(turn, ir.Const(200), (mixed,))))
    body = (
        ir.Call(copies.PrefetchToL2(), (ir.Address(out, theirs),)),
        ir.Call(dependent_launch.WaitForLaunch()),
        ir.Store(out, (ir.ONE, ir.THREAD), ir.Load(out, theirs)),
    )
    (first,) = program.kernels
    return Probe(ir.UINT32, replace(program, kernels=(first, replace(first, name="second", body=body))))


def _tma_store(dtype: ir.DType, width_bytes: int, adds: bool = False) -> Probe:
    """One box inside the tensor, and one past its far edges."""
    chunk = 16 // dtype.bytes
    data, out = _tensor("data", ir.UINT32, 2 * 512), _tensor("out", dtype, 3, 11, 10 * chunk)
    tensor_map = _tensor_map(out, width_bytes)
    stores = (
        ir.Call(copies.TmaStore(3, adds), (tensor_map.var, ir.Address(SHARED, (n * 512,)), *map(ir.Const, corner)))
        for n, corner in enumerate([(chunk, 2, 0), (9 * chunk, 6, 2)])
    )
    finish = ir.Call(copies.BulkCommit()), ir.Call(copies.BulkWait(0, read=False))
    body = *_words(SHARED, data, data.dims[0]), ir.If(FIRST_THREAD, (*stores, *finish))
    return Probe(ir.UINT32, _program(data, out, body, tensor_map))


def _descriptors(word: int, extent: int, dtype: ir.DType, width_bytes: int, transposed: bool) -> list[ir.Expr]:
    """The first and the last step of k in a tile that starts at `word`."""
    depth = wgmma.DEPTH_BYTES // dtype.bytes
    layout = Swizzled((2 * depth, extent) if transposed else (extent, 4 * depth), dtype.bytes, width_bytes)
    last = layout.plain_offset((depth, 0) if transposed else (0, 3 * depth)) * dtype.bytes // 4
    bits = ir.Const(wgmma.panel_descriptor(layout, transposed), ir.UINT64)
    starts = (ir.Address(SHARED, (word + offset,)) >> 4 & wgmma.ADDRESS_MASK for offset in (0, last))
    return [ir.cast(start, ir.UINT64) | bits for start in starts]


def _wgmma(instruction: wgmma.Wgmma, width_bytes: int) -> Probe:
    """Two steps: the first overwrites the accumulators, and the second adds to them."""
    dtype, count = instruction.a_dtype, instruction.columns // 2
    sums = ir.Buffer("sums", ir.FLOAT32 if dtype.is_float else ir.INT32, (count,), ir.Scope.LOCAL)
    held = ir.Buffer("held", ir.UINT32, (8,), ir.Scope.LOCAL)
    data, out = _tensor("data", ir.UINT32, SHARED_WORDS), _tensor("out", sums.dtype, WARPGROUP, count)
    left = _descriptors(0, wgmma.ROWS, dtype, width_bytes, instruction.transpose_a)
    if instruction.a_in_registers:
        left = [ir.Registers(held, first, range(4)) for first in (0, 4)]
    right = _descriptors(SHARED_WORDS // 2, instruction.columns, dtype, width_bytes, instruction.transpose_b)
    registers = ir.Registers(sums, 0, range(count))
    pin = ir.Call(wgmma.PinRegisters(count, "f" if dtype.is_float else "r"), outputs=(registers,))
    body = (
        *_words(SHARED, data, SHARED_WORDS),
        *(ir.Store(held, (ir.Const(n),), ir.Load(data, (ir.THREAD * 8 + n,))) for n in range(8)),
        *(ir.Store(sums, (ir.Const(n),), ir.Const(77, sums.dtype)) for n in range(count)),
        ir.Call(wgmma.PinRegisters(8, "r"), outputs=(ir.Registers(held, 0, range(8)),)),
        pin,
        ir.Call(wgmma.WgmmaFence()),
        *(ir.Call(instruction, (a, b, ir.Const(keep)), (registers,)) for keep, (a, b) in enumerate(zip(left, right))),
        ir.Call(wgmma.WgmmaCommit()),
        ir.Call(wgmma.WgmmaWait(0)),
        pin,
        *(ir.Store(out, (ir.THREAD, ir.Const(n)), ir.Load(sums, (n,))) for n in range(count)),
    )
    return Probe(dtype, _program(data, out, body))


def _products() -> Iterator[tuple[wgmma.Wgmma, int]]:
    for width in WIDTHS_BYTES:
        yield wgmma.Wgmma(24, ir.FLOAT16, ir.FLOAT16), width
        yield wgmma.Wgmma(128, ir.FLOAT16, ir.FLOAT16, transpose_a=True, transpose_b=True), width
    yield wgmma.Wgmma(16, ir.BFLOAT16, ir.BFLOAT16, transpose_a=True), 128
    yield wgmma.Wgmma(64, ir.BFLOAT16, ir.BFLOAT16, a_in_registers=True, transpose_b=True), 128
    pairs = [(each, each) for each in wgmma.PTX_TYPES if each.bytes != 2]
    for n, (a, b) in enumerate([*pairs, (ir.FLOAT8_E4M3, ir.FLOAT8_E5M2), (ir.UINT8, ir.INT8)]):
        yield wgmma.Wgmma(16, a, b), WIDTHS_BYTES[n % 4]
        yield wgmma.Wgmma(8, a, b, a_in_registers=True), 128
    yield wgmma.Wgmma(8, ir.FLOAT16, ir.FLOAT16, a_in_registers=True), 64


def probes() -> dict[str, Probe]:
    found = {f"cp.async.{size}": _cp_async(size) for size in (4, 8, 16)}
    for width, dtype in ((0, ir.UINT16), (32, ir.UINT8), (64, ir.UINT32), (128, ir.UINT16)):
        found[f"tma.load.swizzle{width}"] = _tma_load(dtype, width)
        found[f"tma.store.swizzle{width}"] = _tma_store(dtype, width)
    found["tma.load.evict_first"] = _tma_load(ir.UINT16, 128, evict_first=True)
    found["tma.load.multicast"] = _tma_multicast()
    found["tma.prefetch"] = _tma_prefetch()
    found["cluster.2.int32"], found["cluster.4.float32"] = _cluster(2, ir.INT32), _cluster(4, ir.FLOAT32)
    found["dependent_launch"] = _dependent_launch()
    found["tma.store.add"] = _tma_store(ir.UINT32, 128, adds=True)
    for instruction, width in _products():
        found[f"{instruction}{'.registers' * instruction.a_in_registers}.width{width}"] = _wgmma(instruction, width)
    return found | _im2col_probes()


def _im2col_probes() -> dict[str, Probe]:
    padded, strided = ir.PixelBox((-1, -1), (-1, -1), (1, 1)), ir.PixelBox((-2, 0), (-2, -2), (3, 2))
    return {
        "tma.load.im2col.padded": _tma_im2col(
            (2, 4, 5, 40), padded, [(0, 0, 0, -1, -1, 0), (2, 1, 16, 2, 1, 0), (1, 2, 0, 0, 1, 1)]
        ),
        "tma.load.im2col.strided": _tma_im2col(
            (3, 7, 9, 32), strided, [(0, 0, 0, -2, 0, 0), (4, 2, 0, 4, 2, 1), (1, 0, 0, 1, 4, 3)]
        ),
        "tma.load.im2col.1d": _tma_im2col(
            (3, 11, 32), ir.PixelBox((-1,), (-1,), (2,)), [(0, 0, -1, 0), (1, 0, 3, 1), (2, 0, 9, 2)]
        ),
        "tma.load.im2col.3d": _tma_im2col(
            (2, 3, 4, 3, 32),
            ir.PixelBox((0, -1, -1), (-1, -1, 0), (1, 2, 1)),
            [(0, 0, 0, 0, 0, -1, -1, 0), (1, 2, 1, 0, 1, 1, 1, 0), (0, 1, 1, 0, 0, 1, 0, 1)],
        ),
    }


def run(probe: Probe, pool: Any, target: str) -> Any:
    """The probe's output."""
    data, out = probe.program.tensors
    arguments = [
        pool[: data.size_bytes].view(data.dtype.numpy).reshape(data.dims).copy(),
        np.full(out.size_bytes, 0xEE, np.uint8).view(out.dtype.numpy).reshape(out.dims),
    ]
    gt.compile(probe.program, target=target)(*arguments)
    return arguments[1]


def record(folder: Path, target: str = "cuda:sm_90a") -> None:
    pools, found = make_pools(), probes()
    inputs = {f"pool.{name}": pool for name, pool in pools.items()}
    outputs = {name: run(probe, pools[probe.pool], target) for name, probe in found.items()}
    folder.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(folder / "recordings.npz", version=VERSION, target=target, **inputs, **outputs)
    for name, probe in found.items():
        agrees = np.array_equal(outputs[name], run(probe, pools[probe.pool], "sim:sm_90a"))
        print(f"{name:64} {'as simulated' if agrees else 'DIFFERS from the simulator'}")


if __name__ == "__main__":
    record(Path(sys.argv[1]), *sys.argv[2:])
