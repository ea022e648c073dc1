"""Products that run beside the threads that issue them, and the waits that retire them."""

from __future__ import annotations

from typing import TypeGuard

from glasstile import ir


def is_async_mma(stmt: ir.Stmt) -> TypeGuard[ir.Gemm]:
    """Whether it is a product that can stay in flight. Those of one group of threads complete in order."""
    return isinstance(stmt, ir.Gemm) and stmt.plan.asynchronous


def wait_for(products: list[ir.Gemm], pending: int, at: ir.Stmt) -> ir.WaitGemm:
    """The wait that retires `products` and leaves `pending` later ones in flight."""
    operands = dict.fromkeys(each.buffer.root for gemm in products for each in (gemm.c, gemm.a, gemm.b))
    fragments = tuple(each for each in operands if each.scope is ir.Scope.FRAGMENT)
    return ir.WaitGemm(pending, fragments, tuple(each for each in operands if each not in fragments), loc=at.loc)
