"""Pipelining without a producer: each iteration starts the loads of a later one.

With `cp.async` they go straight into a ring of shared buffers. Without it, or where a load converts its elements, the
next tile waits in registers.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from glasstile import ir
from glasstile.analysis.dependence import (
    in_memory,
    is_pinned,
    is_users_loop,
    leaves_loop,
    overwritten,
    reads,
    storage_of,
    users,
    writes,
)
from glasstile.analysis.groups import Place, rewrite_kernel
from glasstile.analysis.products import is_async_mma, wait_for
from glasstile.analysis.registers import registers_of
from glasstile.diagnostics import collect_remarks, remark, repeat_remarks
from glasstile.isa.nvidia.copies import CpAsyncCommit, CpAsyncWait
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.layouts.coalesce import coalesced
from glasstile.passes.layouts.infer import is_static
from glasstile.passes.memory.allocate import plan_shared
from glasstile.passes.normalize.simplify import inline_lets
from glasstile.passes.schedule.channels import is_load
from glasstile.passes.schedule.rings import NO_RING, Ring, can_be_ring
from glasstile.passes.schedule.turns import is_turn
from glasstile.passes.tile_opts.tiles import copy_loop, temporary

_MOST_WAITING_REGISTERS = 64


@dataclass(frozen=True)
class _Load:
    """`ahead` is `stmt` as a loop that needs nothing from its own iteration but the loop variable."""

    stmt: ir.Stmt
    ahead: ir.Parallel
    conditions: tuple[ir.Expr, ...]

    @property
    def store(self) -> ir.Store:
        (store,) = self.ahead.body
        assert isinstance(store, ir.Store)
        return store

    @property
    def root(self) -> ir.Buffer:
        return self.store.buffer.root

    @property
    def is_plain(self) -> bool:
        value = self.store.value
        return isinstance(value.args[1] if isinstance(value, ir.Op) and value.name == "select" else value, ir.Load)

    def guarded(self, stmt: ir.Stmt) -> ir.Stmt:
        return ir.If(ir.all_of(self.conditions), (stmt,), loc=stmt.loc) if self.conditions else stmt


def _as_load(stmt: ir.Stmt) -> ir.Parallel | None:
    """A statement that only brings global memory to shared memory, as a loop with one store."""
    loop = copy_loop(stmt) if isinstance(stmt, ir.Copy) and is_load(stmt) else stmt
    if not isinstance(loop, ir.Parallel) or loop.asynchronous or not is_static(loop):
        return None
    body = inline_lets(loop.body, frozenset(ir.roots_read(loop)))
    if len(body) != 1 or not isinstance(store := body[0], ir.Store) or store.buffer.scope is not ir.Scope.SHARED:
        return None
    from_global = any(buffer.scope is ir.Scope.GLOBAL for buffer in store.value.buffers)
    reads_fragment = any(root.scope is ir.Scope.FRAGMENT for root in ir.roots_read(loop))
    return replace(loop, body=body) if from_global and not reads_fragment else None


def _changing(loop: ir.For, kernel: ir.Kernel) -> set[ir.Buffer]:
    """What may change while a loop runs. One that waits for other roles or blocks also sees what they write."""
    changing = writes(*loop.body)
    if any(map(is_pinned, loop.body)):
        changing |= {root for root in writes(*kernel.body) if root.scope is ir.Scope.GLOBAL}
        for role in ir.walk(kernel.body):
            if isinstance(role, ir.Role) and loop not in ir.walk(role.body):
                # What a producer loads outside its loops has been waited for before this one.
                repeated = tuple(filter(is_users_loop, ir.walk(role.body)))
                changing |= set(filter(in_memory, writes(*(repeated if role.producer else role.body))))
    return changing


class _Finder:
    def __init__(self, loop: ir.For, kernel: ir.Kernel) -> None:
        self.loop, self.kernel, self.changing = loop, kernel, _changing(loop, kernel)
        self.values: dict[ir.Var, ir.Expr] = {}
        self.unknown: set[ir.Var] = set()  # bound in the loop, to what only its own iteration can tell

    def is_known(self, expr: ir.Expr) -> bool:
        return self.unknown.isdisjoint(expr.vars) and self.changing.isdisjoint(storage_of([expr]))

    def obstacle(self, load: _Load, later: ir.Body) -> str | None:
        if load.root not in overwritten(load.ahead):
            return "it fills only part of its buffer"
        if not self.unknown.isdisjoint(ir.free_vars((load.ahead,))) or not self.changing.isdisjoint(reads(load.ahead)):
            return "it reads what the loop computes"
        used_elsewhere = len(users(load.root, self.kernel.body)) != len(users(load.root, (load.stmt, *later)))
        if used_elsewhere or load.root in ir.roots_written(*later):
            return f"`{load.root.name}` is written elsewhere, or read outside the iteration that loads it"
        return None if can_be_ring(load.root, self.kernel) else NO_RING

    def loads(self, body: ir.Body, conditions: tuple[ir.Expr, ...]) -> Iterator[_Load]:
        for position, stmt in enumerate(body):
            if isinstance(stmt, ir.Let) and self.is_known(stmt.value):
                self.values[stmt.var] = ir.substitute(stmt.value, self.values)
            elif isinstance(stmt, ir.If) and self.is_known(stmt.condition):
                condition = ir.substitute(stmt.condition, self.values)
                yield from self.loads(stmt.then, (*conditions, condition))
                yield from self.loads(stmt.otherwise, (*conditions, ~condition))
            elif (loop := _as_load(stmt)) is not None:
                load = _Load(stmt, ir.substitute(loop, self.values), conditions)
                if obstacle := self.obstacle(load, body[position + 1 :]):
                    remark(
                        "pipeline", "not-pipelined", f"this load is not started early: {obstacle}", stmt.loc, slow=True
                    )
                else:
                    yield load
            else:
                self.unknown.update(stmt.defines())


def _for_iteration(loop: ir.For, index: ir.Expr, body: ir.Body) -> ir.Stmt:
    return ir.If(index < loop.extent, ir.iteration(loop, body, index), loc=loop.loc)


def _replaced(body: ir.Body, new: dict[ir.Stmt, ir.Body]) -> ir.Body:
    return tuple(
        each for s in body for each in (new[s] if s in new else (ir.map_bodies(s, lambda b: _replaced(b, new)),))
    )


def _beside_product(work: ir.Body, body: ir.Body) -> ir.Body:
    """`body`, with `work` done while its first wgmma runs, or else at its start."""
    position, product = next(((at, stmt) for at, stmt in enumerate(body) if is_async_mma(stmt)), (0, None))
    if product is None or any(is_turn(stmt) for stmt in body):
        return (*work, *body)
    finish = (wait_for([product], 0, product),) if product.wait else ()
    return (*body[:position], replace(product, wait=False), *work, *finish, *body[position + 1 :])


def _through_rings(loop: ir.For, loads: list[_Load], stages: int) -> ir.Body:
    started = tuple(load.guarded(replace(load.ahead, asynchronous=True, layout=None)) for load in loads)
    rest = _replaced(loop.body, {load.stmt: () for load in loads})
    for load in loads:
        ring = Ring(load.root, stages)
        started, rest = (ring.at(loop.var % stages, each) for each in (started, rest))
    commit, early = ir.Call(CpAsyncCommit(), loc=loop.loc), ir.Var("early", loop.var.dtype)
    wait = ir.Call(CpAsyncWait(max(stages - 2, 0)), loc=loop.loc)
    if stages == 1:
        return (replace(loop, body=(*started, commit, wait, *rest)),)
    lead = ir.Const(stages - 1, early.dtype)
    prologue = ir.For(early, lead, (_for_iteration(loop, early, started), commit), ir.LoopKind.UNROLLED, loc=loop.loc)
    ahead = _for_iteration(loop, loop.var + lead, started), commit
    return prologue, replace(loop, body=(wait, *_beside_product(ahead, rest)))


def _through_registers(loop: ir.For, loads: list[_Load], place: Place, context: Context) -> ir.Body:
    fetches: list[ir.Stmt] = []
    new: dict[ir.Stmt, ir.Body] = {}
    budget = _MOST_WAITING_REGISTERS
    for load in loads:
        layout, at = coalesced(load.ahead, place.group, context), load.ahead.vars
        waiting = temporary(load.store.buffer, "next", ir.Scope.FRAGMENT, load.ahead.extents, layout)
        value = load.store.value
        if isinstance(value, ir.Op) and value.name == "cast":  # to convert at once would be to wait for the load
            unconverted = replace(waiting, dtype=value.args[0].dtype)
            if registers_of(unconverted) * len(loads) <= _MOST_WAITING_REGISTERS:
                value, waiting = value.args[0], unconverted
        budget -= registers_of(waiting)
        if budget < 0 or load.conditions:
            remark(
                "pipeline",
                "not-pipelined",
                "this load is not started early: it cannot wait in registers",
                load.stmt.loc,
                slow=True,
            )
            continue
        fetch = replace(load.ahead, body=(ir.Store(waiting, at, value, loc=load.store.loc),), layout=layout)
        arrived = ir.cast(ir.Load(waiting, at), load.store.buffer.dtype)
        deliver = replace(load.ahead, body=(replace(load.store, value=arrived),), layout=layout)
        fetches.append(fetch)
        new[load.stmt] = (deliver, _for_iteration(loop, loop.var + 1, (fetch,)))
    first = _for_iteration(loop, ir.Const(0, loop.var.dtype), tuple(fetches))
    return (first, replace(loop, body=_replaced(loop.body, new))) if fetches else (loop,)


def _pipelined(kernel: ir.Kernel, context: Context, most_stages: int) -> ir.Kernel:
    asynchronous = context.chip.has("cp.async") and context.options.async_copy

    def pipeline(stmt: ir.Stmt, place: Place) -> ir.Body | None:
        if not isinstance(stmt, ir.For) or not stmt.stages or place.parallel or leaves_loop(stmt.body):
            return None
        loads = list(_Finder(stmt, kernel).loads(stmt.body, ()))
        direct = [load for load in loads if load.is_plain and asynchronous]
        stages = min(stmt.stages, most_stages)
        if direct:
            remark(
                "pipeline",
                "pipelined",
                f"`cp.async` loads {len(direct)} tile{'s' * (len(direct) > 1)} in {stages} stages",
                stmt.loc,
                slow=stages < stmt.stages,
            )
            return _through_rings(stmt, direct, stages)
        if loads and stages > 1:
            remark("pipeline", "register-prefetch", "the next iteration's tiles wait in registers", stmt.loc)
            return _through_registers(stmt, loads, place, context)
        return None

    return rewrite_kernel(kernel, pipeline)


def _asked_stages(kernel: ir.Kernel) -> int:
    """0 if the kernel pipelines its loads by hand."""
    statements = list(ir.walk(kernel.body))
    by_hand = any(ir.is_call(stmt, CpAsyncWait) for stmt in statements)
    if by_hand or not kernel.implicit_barriers:
        return 0
    return max((stmt.stages for stmt in statements if isinstance(stmt, ir.For)), default=0)


def with_all_stages(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """What `prefetch_tiles` would make of a kernel if there were room."""
    loops = (stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.For) and stmt.stages)
    loads = any(_as_load(stmt) for loop in loops for stmt in ir.walk(loop.body))
    return _pipelined(kernel, context, asked) if loads and (asked := _asked_stages(kernel)) else kernel


@kernel_pass(needs={"infer_layouts"}, before={"expand_copies"})
def prefetch_tiles(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """With fewer stages than asked for, if no more fit."""
    if not (asked := _asked_stages(kernel)):
        return kernel
    for stages in range(asked, 0, -1):
        with collect_remarks() as remarks:
            result = _pipelined(kernel, context, stages)
        if result.body == kernel.body or plan_shared(result, context)[1] <= context.chip.shared_bytes_per_block:
            break
    repeat_remarks(remarks)
    return result
