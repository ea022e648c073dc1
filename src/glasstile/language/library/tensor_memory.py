"""Blackwell's tensor memory, for kernels that place their own commits and waits."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from glasstile import ir
from glasstile.isa.nvidia import tcgen05
from glasstile.language.ops.branches import Branch
from glasstile.language.ops.memory import allocate
from glasstile.language.ops.sync import to_barrier
from glasstile.language.ops.tiles import GemmWarpPolicy, product_of
from glasstile.language.tracer.buffers import Handle
from glasstile.language.tracer.dtypes import as_dtype
from glasstile.language.tracer.extents import sources, to_shape
from glasstile.language.tracer.tracing import current, emit, error, here, launch
from glasstile.language.tracer.values import Value


def alloc_tmem(shape: Any, dtype: Any) -> Handle:
    """Matrices in tensor memory, in the last two dimensions. Only products and `T.copy` can use them."""
    if len(extents := to_shape(shape)) < 2 or extents[-2] not in tcgen05.TILE_ROWS:
        raise error("shape", f"tensor memory holds matrices of 64, 128 or 256 rows, and this shape is {extents}")
    if (kind := as_dtype(dtype)).bits > 32 or kind == ir.BOOL:
        raise error("dtype", f"tensor memory cannot hold {kind}", "use a type of 8, 16 or 32 bits")
    return allocate("tmem", shape, kind, "shared", tensor_memory=True)


def deallocate_tmem(tmem: Any) -> None:
    """Nothing: a block's tensor memory is one allocation, which is freed at its end."""
    if not isinstance(tmem, Handle) or not tmem.buffer.root.tensor_memory:
        raise error("type", f"expected a buffer from `T.alloc_tmem`, not `{tmem!r}`")


def start_product(product: ir.Gemm) -> None:
    """Emit a product. That of a pair is the first block's to start: one from each block would add it twice."""
    if not isinstance(product, ir.TensorMemoryGemm) or not product.paired:
        return emit(product)
    tracer = current()
    reached = ir.all_of([block.condition for block in tracer.block.outwards()])
    if product.wait and ir.BLOCK[0] not in sources(reached, tracer.definitions)[0]:
        fix = "use `T.tcgen05_gemm_blockscaled`, and wait on its `mbar` in both blocks"
        raise error(
            "unsupported", "only the first block starts a pair's product, so only that one would wait here", fix
        )
    first = Branch(Value(ir.eq(ir.BLOCK[0] % tcgen05.PAIR, 0)))
    if first.then():
        emit(product)
    first.close()


def tcgen05_gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    *,
    mbar: Any = None,
    use_2cta: bool = False,
    annotations: Any = None,
) -> None:
    """Start `T.gemm` into tensor memory. `mbar` gets one arrival when this and all earlier products have completed.

    With `use_2cta`, the first of a cluster of two starts it for both. A result in a fragment is waited for at once.
    """
    product = product_of(A, B, C, transpose_A, transpose_B, policy, clear_accum, mbar, bool(use_2cta))
    if mbar is not None and not product.c.buffer.root.tensor_memory:
        fix = "use `T.alloc_tmem`, or leave `mbar` out"
        raise error("type", f"a product arrives on `mbar` only if `{product.c.buffer.name}` is in tensor memory", fix)
    start_product(replace(product, wait=not product.c.buffer.root.tensor_memory))


def tcgen05_mma_arrive(mbar: Any, arrive_2cta: bool = False) -> None:
    """One arrival for each warp that gets here, when the products that it has started have completed.

    With `arrive_2cta`, it is made in both blocks of the pair.
    """
    commit = ir.Call(tcgen05.Commit(bool(arrive_2cta), bool(arrive_2cta)), (to_barrier(mbar),), loc=here())
    emit(ir.If(ir.eq(ir.THREAD % tcgen05.WARP_LANES, 0), (commit,)))


def tcgen05_before_thread_sync() -> None:
    """Nothing: the compiler fences each use of tensor memory."""
    launch()


tcgen05_after_thread_sync = tcgen05_before_thread_sync
