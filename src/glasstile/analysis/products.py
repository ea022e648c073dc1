"""Products that run beside the threads that issue them, and the waits that retire them."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeGuard

from glasstile import ir
from glasstile.analysis.dependence import is_pinned, touches, writes
from glasstile.isa.nvidia import tcgen05

MOST_COMMITS = 8  # of `tcgen05` products in flight, each on an mbarrier of its own
MOST_PAIRED_LEAD = 24  # the products by which the first block of a pair may be ahead of the second


def commit_barriers(paired: bool) -> int:
    """Return the length of the ring of mbarriers on which `tcgen05` products complete."""
    return MOST_COMMITS + MOST_PAIRED_LEAD * paired


def commits_bytes(paired: bool = False) -> int:
    """Return the shared memory for that ring, for one on which a pair meets, and for the address of tensor memory."""
    return ir.UINT64.bytes * (commit_barriers(paired) + MOST_COMMITS * paired + 1)


def is_async_mma(stmt: ir.Stmt) -> TypeGuard[ir.Gemm]:
    """Whether it is a product that can stay in flight. Those of one group of threads complete in order."""
    return isinstance(stmt, ir.Gemm) and stmt.plan.asynchronous


def is_in_tensor_memory(stmt: ir.Stmt) -> TypeGuard[ir.Gemm]:
    return isinstance(stmt, ir.Gemm) and stmt.plan is not None and stmt.plan.kind == "tcgen05"


def operand_roots(kernel: ir.Kernel) -> set[ir.Buffer]:
    """Return the buffers that its products multiply."""
    return {each.buffer.root for s in ir.walk(kernel.body) if isinstance(s, ir.Gemm) for each in (s.a, s.b)}


def columns_for(tiling: Any, row_words: int) -> int:
    """Return the columns of tensor memory for a fragment of which each unit holds rows of that many words."""
    return tcgen05.aligned_columns(tiling.grid[0] * tiling.grid[1] * tiling.repeats[0] * row_words)


def operand_words(gemm: ir.Gemm) -> int:
    """Return the words in a row of A."""
    return gemm.mnk[2] * gemm.a.buffer.dtype.bytes // ir.UINT32.bytes


def scale_columns(gemm: ir.Gemm) -> list[int]:
    """Return the columns of tensor memory that each operand's chunks of scales fill."""
    return [math.prod(each.words.shape) // ir.CHUNK_LANES for each in gemm.operand_scales]


def columns_for_scales(products: Iterable[ir.Gemm]) -> int:
    """Return the columns that the scales of these products take, each in turn."""
    return tcgen05.aligned_columns(max(sum(scale_columns(each)) for each in products))


def blocks_by_tensor_memory(kernel: ir.Kernel) -> int:
    """Return how many of its blocks one multiprocessor's tensor memory holds. Any more would wait for theirs."""
    columns: dict[object, int] = {}
    for stmt in ir.walk(kernel.body):
        if ir.is_call(stmt, tcgen05.Allocate):
            columns[stmt] = ir.as_int(stmt.inputs[1]) or tcgen05.COLUMNS
        elif is_in_tensor_memory(stmt):
            columns[stmt.c.buffer] = columns_for(stmt.plan.tiling, stmt.plan.tiling.share[1])
            if stmt.a.buffer.scope is ir.Scope.FRAGMENT:
                columns[stmt.a.buffer] = columns_for(stmt.plan.tiling, operand_words(stmt))
            columns["scales"] = max(columns.get("scales", 0), columns_for_scales([stmt]))
    return max(tcgen05.COLUMNS // tcgen05.allocated_columns(sum(columns.values())), 1) if columns else sys.maxsize


def commits_offset_bytes(offsets: Mapping[ir.Buffer, int], paired: bool) -> int:
    """Return the first place for `commits_bytes` that none of the shared roots at these offsets ever uses."""
    free = 0
    for root, offset in sorted(offsets.items(), key=lambda each: each[1]):
        if free + commits_bytes(paired) <= offset:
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


def leaves_products_in_flight(stmt: ir.Stmt) -> bool:
    """Whether it is a role of the compiler's whose last product runs on past its end."""
    last = stmt.body[-1] if isinstance(stmt, ir.Role) and stmt.implicit and stmt.body else None
    return isinstance(last, ir.Gemm) and not last.wait


def has_products(kernel: ir.Kernel) -> bool:
    return any(isinstance(stmt, ir.Gemm) for stmt in ir.walk(kernel.body))
