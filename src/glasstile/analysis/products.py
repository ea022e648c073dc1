"""Products that run beside the threads that issue them, and the waits that retire them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TypeGuard

from glasstile import ir
from glasstile.analysis.dependence import is_pinned, touches, writes

MOST_COMMITS = 8  # of `tcgen05` products in flight, each on an mbarrier of its own
COMMITS_BYTES = 8 * MOST_COMMITS + 8  # of shared memory, for those and for the address of tensor memory


def is_async_mma(stmt: ir.Stmt) -> TypeGuard[ir.Gemm]:
    """Whether it is a product that can stay in flight. Those of one group of threads complete in order."""
    return isinstance(stmt, ir.Gemm) and stmt.plan.asynchronous


def is_in_tensor_memory(stmt: ir.Stmt) -> TypeGuard[ir.Gemm]:
    return isinstance(stmt, ir.Gemm) and stmt.plan is not None and stmt.plan.kind == "tcgen05"


def commits_offset_bytes(offsets: Mapping[ir.Buffer, int]) -> int:
    """Return the first place for `COMMITS_BYTES` that none of the shared roots at these offsets ever uses."""
    free = 0
    for root, offset in sorted(offsets.items(), key=lambda each: each[1]):
        if free + COMMITS_BYTES <= offset:
            break
        free = max(free, ir.ceildiv(offset + root.size_bytes, ir.UINT64.bytes) * ir.UINT64.bytes)
    return free


def wait_for(products: list[ir.Gemm], pending: int, at: ir.Stmt) -> ir.WaitGemm:
    """The wait that retires `products` and leaves `pending` later ones in flight."""
    operands = dict.fromkeys(each.buffer.root for gemm in products for each in (gemm.c, *gemm.inputs))
    fragments = tuple(each for each in operands if each.scope is ir.Scope.FRAGMENT)
    return ir.WaitGemm(pending, fragments, tuple(each for each in operands if each not in fragments), loc=at.loc)


def needs_result(stmt: ir.Stmt, product: ir.Gemm, versioned: Collection[ir.Buffer] = ()) -> bool:
    """Whether `product` must have completed before `stmt` starts. The `versioned` roots are kept apart by slots."""
    if is_async_mma(stmt) and stmt.c == product.c and stmt.plan.queues_behind(product.plan):
        return product.c.buffer in (stmt.a.buffer, stmt.b.buffer)
    shared = (writes(product) & touches(stmt)) | (writes(stmt) & touches(product))
    return bool(shared.difference(versioned))


def drains_products(stmt: ir.Stmt) -> bool:
    """Whether no product may be in flight across it, whatever buffers it uses.

    ptxas runs products one at a time if they are in flight across a loop, or across a branch with products of its own.
    """
    inside = list(ir.walk((stmt,)))
    loops = not isinstance(stmt, ir.Parallel) and any(isinstance(each, ir.For | ir.While) for each in inside)
    nests_products = any(isinstance(each, ir.Gemm) for each in inside[1:])
    return loops or nests_products or (is_pinned(stmt) and not isinstance(stmt, ir.Assume))


def has_products(kernel: ir.Kernel) -> bool:
    return any(isinstance(stmt, ir.Gemm) for stmt in ir.walk(kernel.body))
