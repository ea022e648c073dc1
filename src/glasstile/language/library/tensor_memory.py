"""Blackwell's tensor memory, for kernels that place their own commits and waits."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from glasstile import ir
from glasstile.isa.nvidia import tcgen05
from glasstile.language.ops.memory import allocate
from glasstile.language.ops.sync import to_barrier
from glasstile.language.ops.tiles import GemmWarpPolicy, product_of
from glasstile.language.tracer.buffers import Handle
from glasstile.language.tracer.dtypes import as_dtype
from glasstile.language.tracer.extents import to_shape
from glasstile.language.tracer.tracing import emit, error, here, launch


def alloc_tmem(shape: Any, dtype: Any) -> Handle:
    """Matrices in tensor memory, in the last two dimensions. Only `T.tcgen05_gemm` and `T.copy` can use them."""
    if len(extents := to_shape(shape)) < 2 or extents[-2] not in tcgen05.TILE_ROWS:
        raise error("shape", f"tensor memory holds matrices of 64, 128 or 256 rows, and this shape is {extents}")
    if (kind := as_dtype(dtype)).bits > 32 or kind == ir.BOOL:
        raise error("dtype", f"tensor memory cannot hold {kind}", "use a type of 8, 16 or 32 bits")
    return allocate("tmem", shape, kind, "shared", tensor_memory=True)


def deallocate_tmem(tmem: Any) -> None:
    """Nothing: a block's tensor memory is one allocation, which is freed at its end."""
    if not isinstance(tmem, Handle) or not tmem.buffer.tensor_memory:
        raise error("type", f"expected a buffer from `T.alloc_tmem`, not `{tmem!r}`")


def _refuse_pairs(wanted: Any) -> None:
    if wanted:
        raise error("unsupported", "glasstile has no products by pairs of blocks", "let each block load all of B")


def tcgen05_gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    *,
    mbar: Any,
    use_2cta: bool = False,
    annotations: Any = None,
) -> None:
    """Start `T.gemm` into tensor memory. `mbar` gets one arrival when this and all earlier products have completed."""
    _refuse_pairs(use_2cta)
    product = product_of(A, B, C, transpose_A, transpose_B, policy, clear_accum, in_tensor_memory=True)
    if ir.Scope.FRAGMENT in (product.a.buffer.scope, product.b.buffer.scope):
        raise error("type", "this product reads no fragment", "copy A to a `T.alloc_tmem`, or B to a `T.alloc_shared`")
    if product.b.buffer.tensor_memory or (product.a.buffer.tensor_memory and transpose_A):
        raise error("type", "only A can be in tensor memory, and it cannot be transposed there")
    given: dict[str, Any] = {each.name: getattr(product, each.name) for each in fields(product)} | {"wait": False}
    emit(ir.TensorMemoryGemm(**given, barrier=None if mbar is None else to_barrier(mbar)))


def tcgen05_mma_arrive(mbar: Any, arrive_2cta: bool = False) -> None:
    """One arrival for each warp that gets here, when the products that it has started have completed."""
    _refuse_pairs(arrive_2cta)
    commit = ir.Call(tcgen05.Commit(), (to_barrier(mbar),), loc=here())
    emit(ir.If(ir.eq(ir.THREAD % tcgen05.WARP_LANES, 0), (commit,)))


def tcgen05_before_thread_sync() -> None:
    """Nothing: the compiler fences each use of tensor memory."""
    launch()


tcgen05_after_thread_sync = tcgen05_before_thread_sync
