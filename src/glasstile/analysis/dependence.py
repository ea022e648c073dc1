"""Which statements may change places, judged by whole buffers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeGuard

from glasstile import ir
from glasstile.arith import Facts

_OVERLAPPING_TENSORS = ir.Buffer("overlapping tensors", ir.UINT8, (), ir.Scope.GLOBAL)
_PINNED = (
    *(ir.Barrier, ir.GridBarrier, ir.WaitGemm, ir.Return, ir.Break, ir.Continue),
    *(ir.Assert, ir.Assume, ir.Print, ir.Breakpoint),
)


def storage(buffer: ir.Buffer) -> ir.Buffer:
    """The same for any two buffers that may share memory."""
    return _OVERLAPPING_TENSORS if buffer.root.may_overlap else buffer.root


def in_memory(buffer: ir.Buffer) -> bool:
    return buffer.scope in (ir.Scope.GLOBAL, ir.Scope.SHARED)


def is_guarded(buffer: ir.Buffer) -> bool:
    """Whether a buffer is a tensor, past whose edge loads give its safe value and stores are dropped."""
    return buffer.scope is ir.Scope.GLOBAL and not buffer.physical


def in_bounds(buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> list[ir.Expr]:
    """Return the conditions under which an element exists."""
    signed = [index if index.dtype.kind == "int" else ir.cast(index, ir.INT64) for index in indices]
    signed = [ir.cast(index, ir.INT32) if index.dtype.bits < 32 else index for index in signed]
    return [test for index, extent in zip(signed, buffer.shape) for test in (index >= 0, index < extent)]


def reads(*body: ir.Stmt) -> set[ir.Buffer]:
    return set(map(storage, ir.roots_read(*body)))


def writes(*body: ir.Stmt) -> set[ir.Buffer]:
    return set(map(storage, ir.roots_written(*body)))


def writes_fragment(loop: ir.Parallel) -> bool:
    """If not, only one replica of each iteration runs at all."""
    return any(root.scope is ir.Scope.FRAGMENT for root in ir.roots_written(loop))


def touches(*body: ir.Stmt) -> set[ir.Buffer]:
    return {storage(effect.buffer) for stmt in body for effect in ir.all_effects(stmt)}


def users(root: ir.Buffer, body: ir.Body) -> list[ir.Stmt]:
    """The statements, nested ones too, that access a root themselves."""
    return [stmt for stmt in ir.walk(body) if any(effect.buffer.root is root for effect in ir.own_effects(stmt))]


def bound_within(body: ir.Body) -> set[ir.Var]:
    return {var for stmt in ir.walk(body) for var in (*stmt.defines(), *ir.loop_vars(stmt))}


def storage_of(exprs: Iterable[ir.Expr]) -> set[ir.Buffer]:
    return {storage(buffer) for expr in exprs for buffer in expr.buffers}


def is_pinned(stmt: ir.Stmt) -> bool:
    """Whether it does something that its effects on buffers do not tell, so that nothing may move across it."""
    return any(
        isinstance(each, _PINNED)
        or (
            isinstance(each, ir.Call)
            and (each.instruction.orders or not (each.instruction.pure or each.instruction.lane_exchange))
        )
        or (isinstance(each, ir.Atomic) and each.order != "relaxed")
        for each in ir.walk((stmt,))
    )


def depends(later: ir.Stmt, earlier: ir.Stmt) -> bool:
    """Whether `later` must stay after `earlier`."""
    return bool(
        writes(earlier) & touches(later)
        or writes(later) & touches(earlier)
        or (earlier.defines() and not ir.free_vars((later,)).isdisjoint(earlier.defines()))
    )


def jumps(body: ir.Body) -> bool:
    """Whether it has a `Break` or a `Continue` of the loop around it."""
    arms = (arm for stmt in body if isinstance(stmt, ir.If | ir.Role) for arm in ir.bodies(stmt))
    return any(isinstance(stmt, ir.Break | ir.Continue) for stmt in body) or any(map(jumps, arms))


def is_users_loop(stmt: ir.Stmt) -> TypeGuard[ir.For | ir.While]:
    """Whether it is a loop within one block of the user's grid."""
    return isinstance(stmt, ir.While) or (isinstance(stmt, ir.For) and not stmt.over_blocks)


def leaves_loop(body: ir.Body) -> bool:
    """Whether a `Break`, `Continue` or `Return` may cut an iteration of the loop with this body short."""
    for stmt in body:
        if isinstance(stmt, ir.Break | ir.Continue | ir.Return):
            return True
        if isinstance(stmt, ir.For | ir.While):
            if any(isinstance(each, ir.Return) for each in ir.walk(stmt.body)):
                return True
        elif any(map(leaves_loop, ir.bodies(stmt))):
            return True
    return False


def load_conditions(body: ir.Body) -> dict[ir.Load, ir.Expr]:
    """For each load, when it is evaluated. That is `ir.TRUE` only for one that is sure to be."""
    found: dict[ir.Load, ir.Expr] = {}
    seen: set[tuple[ir.Expr, ir.Expr]] = set()

    def visit(expr: ir.Expr, when: ir.Expr) -> None:
        if not expr.buffers or (expr, when) in seen:
            return
        seen.add((expr, when))
        if isinstance(expr, ir.Load):
            found[expr] = found.get(expr, ir.FALSE) | when
        paths = [when] * len(expr.args)
        if isinstance(expr, ir.Op) and expr.name in ("select", "and", "or") and expr.args[0].dtype == ir.BOOL:
            paths[1:] = [when & ~expr.args[0]] if expr.name == "or" else [when & expr.args[0], when & ~expr.args[0]]
        for arg, path in zip(expr.args, paths):
            visit(arg, path)

    def walk(body: ir.Body, when: ir.Expr) -> None:
        for stmt in body:
            for expr in ir.expressions(stmt):
                visit(expr, when)
            if isinstance(stmt, ir.If):
                walk(stmt.then, when & stmt.condition)
                walk(stmt.otherwise, when & ~stmt.condition)
            elif isinstance(stmt, ir.For | ir.While):
                # Whether a loop gets this far depends on the loop, which its variable or its test stands for.
                walk(stmt.body, when & (stmt.var >= 0 if isinstance(stmt, ir.For) else stmt.condition))

    walk(body, ir.TRUE)
    return found


def covers(loop: ir.Parallel, store: ir.Store) -> bool:
    """Whether a store that every iteration makes reaches every element of its buffer."""
    extents = dict(zip(loop.vars, loop.extents))
    used = [index for index in store.indices if index is not ir.ZERO]
    return len(set(used)) == len(used) and all(
        extents.get(index) == extent or (index is ir.ZERO and extent == 1)  # type: ignore[call-overload]
        for index, extent in zip(store.indices, store.buffer.shape)
    )


def box_of(loop: ir.Parallel, buffer: ir.Buffer, indices: tuple[ir.Expr, ...], facts: Facts) -> ir.Region | None:
    """The region that `indices` cover, if each of the loop's variables counts along one dimension, in order."""
    origin, extents, order = [], [], []
    for index in indices:
        used = [var for var in loop.vars if var in index.vars]
        if len(used) > 1:
            return None
        origin.append(facts.inside(loop).simplify(index - sum(used)))
        extents.append(loop.extents[loop.vars.index(used[0])] if used else 1)
        order += used
    plain = tuple(order) == loop.vars and all(each.vars.isdisjoint(loop.vars) for each in origin)
    return ir.Region(buffer, tuple(origin), tuple(extents)) if plain else None


def overwritten(stmt: ir.Stmt) -> set[ir.Buffer]:
    """The roots whose old contents a tile operation replaces entirely, without reading them."""
    match stmt:
        case ir.Copy(dst=dst) | ir.Fill(dst=dst) | ir.Reduce(dst=dst) | ir.Scan(dst=dst) if dst.is_whole:
            whole = {dst.buffer}
        case ir.Sort(values=values, indices=indices):
            whole = {each.buffer for each in (values, indices) if each and each.is_whole}
        case ir.Gemm(c=c, clear=ir.TRUE) if c.is_whole and c.buffer.root not in (
            stmt.a.buffer.root,
            stmt.b.buffer.root,
        ):
            return {c.buffer.root}
        case ir.Parallel() if not leaves_loop(stmt.body):
            whole = {each.buffer for each in stmt.body if isinstance(each, ir.Store) and covers(stmt, each)}
        case _:
            return set()
    return {buffer.root for buffer in whole if buffer.covers_root} - ir.roots_read(stmt)
