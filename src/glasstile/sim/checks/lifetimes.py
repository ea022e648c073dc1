"""When a block's buffers hold values that matter, in a program as it was written."""

from __future__ import annotations

from glasstile import ir
from glasstile.analysis.dependence import overwritten


def _is_set_first(root: ir.Buffer, body: ir.Body) -> bool:
    first = next(stmt for stmt in body if root in ir.buffers_in((stmt,)))
    is_scalar_store = isinstance(first, ir.Store) and not root.shape and root not in ir.roots_read(first)
    return is_scalar_store or root in overwritten(first)


def allocated_in_loops(kernel: ir.Kernel) -> dict[ir.Stmt, list[ir.Buffer]]:
    """Return, for each loop, the roots that it allocates and does not evidently overwrite before it reads them."""
    found: dict[ir.Stmt, list[ir.Buffer]] = {}
    loops = [stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.For | ir.While)]
    for root in (each for each in kernel.buffers if each.loop is not None and not each.arrivals):
        users = [each for each in loops if each.loc == root.loop and root in ir.buffers_in(each.body)]
        for loop in users:  # `T.grid` makes several loops on one line
            if not any(each in users for each in ir.walk(loop.body)) and not _is_set_first(root, loop.body):
                found.setdefault(loop, []).append(root)
    return found


def least_shared_bytes(kernel: ir.Kernel) -> int:
    """Return the shared memory that a block needs however its buffers are overlaid."""
    if kernel.shared_bytes is not None:
        return kernel.shared_bytes

    def operations(body: ir.Body) -> list[ir.Stmt]:
        nested = ([stmt] if isinstance(stmt, ir.Parallel) or not ir.bodies(stmt) else within(stmt) for stmt in body)
        return [stmt for each in nested for stmt in each]

    def within(stmt: ir.Stmt) -> list[ir.Stmt]:
        return [each for body in ir.bodies(stmt) for each in operations(body)]

    spans: dict[ir.Buffer, list[range]] = {}  # from each overwrite, or the first use, to the last use of those values
    statements = operations(kernel.body)
    for position, stmt in enumerate(statements):
        for root in {
            each.root
            for each in ir.buffers_in((stmt,))
            if each.scope is ir.Scope.SHARED and not each.root.tensor_memory
        }:
            own = spans.setdefault(root, [])
            start = own.pop().start if own and root not in overwritten(stmt) else position
            own.append(range(start, position + 1))
    live = (
        sum(root.size_bytes for root, own in spans.items() if any(position in span for span in own))
        for position in range(len(statements))
    )
    return max(live, default=0)
