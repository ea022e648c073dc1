"""Wide accesses for a nest of short, independent loops.

The nest is cut in three: all loads from memory, into registers; the body, on registers; all stores. So each access can
be as wide as its own addresses allow, and the loads are in flight together before the first is used.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import takewhile

from glasstile import ir
from glasstile.analysis.dependence import (
    bound_within,
    in_bounds,
    in_memory,
    is_guarded,
    is_pinned,
    load_conditions,
    storage,
    touches,
    writes,
)
from glasstile.arith import Facts
from glasstile.diagnostics import Location, remark
from glasstile.isa.nvidia.copies import CpAsync
from glasstile.passes.context import VECTOR_BYTES, Context
from glasstile.passes.lower.conditions import is_store_to, store_condition, with_safe_indices
from glasstile.passes.lower.gathers import row_numbers_first
from glasstile.passes.lower.interleaved import Interleaver
from glasstile.passes.lower.nest import Loops, Nest, from_registers
from glasstile.passes.lower.runs import find_run, is_monotone
from glasstile.passes.lower.transfers import DOWN_A_COLUMN, Transfer, guarded, looped

_Hoisted = tuple[Transfer, list[ir.Expr]]  # a load, and the conditions that it keeps
_STAGED_BYTES = 256  # of registers that hold loads at one time


def _stored_in(body: ir.Body, element: ir.Element, register: ir.Load, also: Sequence[ir.Stmt]) -> ir.Body:
    """Return `body` with each store to `element` made to `register`, and followed by `also`."""

    def rule(stmt: ir.Stmt) -> ir.Body:
        if isinstance(stmt, ir.Store) and is_store_to(stmt, element):
            return replace(stmt, buffer=register.buffer, indices=register.indices), *also
        return (stmt,)

    return ir.rewrite(body, rule)


class Vectorizer:
    """Decides which accesses of one nest leave its body, and writes the result."""

    def __init__(self, nest: Nest, facts: Facts, context: Context) -> None:
        self.nest, self.facts, self.context = nest, facts, context
        self.outer, (self.var, self.extent) = nest.loops[:-1], nest.loops[-1]
        self.guards: list[ir.Expr] = []
        self.body, written = nest.body, writes(*nest.body)
        while len(self.body) == 1 and isinstance(only := self.body[0], ir.If) and not only.otherwise:
            if any(storage(buffer) in written for buffer in only.condition.buffers):
                break
            if any(in_memory(each.buffer) and self.var in each.vars for each in ir.loads(only.condition)):
                break  # a mask in memory is loaded like any other operand
            self.guards += ir.conjuncts(only.condition)
            self.body = only.then
        self.inner = bound_within(self.body)
        self.written = written

    def is_known(self, expr: ir.Expr) -> bool:
        """Whether it can be evaluated before the body runs."""
        return self.inner.isdisjoint(expr.vars) and self.written.isdisjoint(map(storage, expr.buffers))

    def transfer(self, element: ir.Element, loc: Location, outer: Loops) -> Transfer | None:
        """Return the transfer for an access, or `None` if its address is not known before the body runs or does not
        advance by single elements.
        """
        if not in_memory(element.buffer) or not all(map(self.is_known, element.indices)):
            return None
        run = find_run(element, self.var, self.extent, self.facts)
        return None if run is None else Transfer(element, run, outer, self.var, self.facts, loc)

    def turned(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> Vectorizer:
        """Return the same nest, with another loop innermost if an access is wide only along that one."""
        if not indices or self.var in indices[-1].vars or not all(map(self.is_known, indices)):
            return self
        for loop in reversed(self.outer):
            run = find_run(ir.Address(buffer, indices), *loop, self.facts) if loop[0] in indices[-1].vars else None
            if run is not None and run.width > 1:
                loops = (*(each for each in self.nest.loops if each is not loop), loop)
                return Vectorizer(replace(self.nest, loops=loops), self.facts, self.context)
        return self

    def transposing(self, element: ir.Element, storing: bool, loc: Location) -> tuple[ir.Body, ir.Load] | None:
        """Return transposing matrix moves for an access whose pairs run down a column, and the register that has its
        value.
        """
        has_moves = self.context.chip.has("stmatrix" if storing else "ldmatrix")
        if self.guards or not has_moves or (storing and not self.context.options.stmatrix):
            return None
        if (
            element.buffer.scope is not ir.Scope.SHARED
            or len(element.indices) < 2
            or not all(map(self.is_known, element.indices))
        ):
            return None
        row = self.facts.poly(element.indices[-2]).terms
        var = next((var for var, extent in self.nest.loops if extent == 2 and row.get((var,)) == 1), None)
        if var is None:
            return None
        outer = tuple(loop for loop in self.nest.loops if loop[0] is not var and (storing or loop[0] in element.vars))
        transfer = Transfer(element, DOWN_A_COLUMN, outer, var, self.facts, loc)
        moves = transfer.matrices(storing)
        return None if moves is None else (moves, ir.Load(transfer.held, transfer.slot(var)))

    def safe(self, load: ir.Load, conditions: Sequence[ir.Expr]) -> ir.Load:
        return with_safe_indices(load, conditions, self.var, self.extent, self.facts)

    def asynchronous(self) -> ir.Body | None:
        """Return `cp.async` calls if the body is `shared[...] = global[...]`, or zero where a condition fails."""
        match self.body:
            case (ir.Store(value=ir.Load() as source) as store,):
                conditions = []
            case (ir.Store(value=ir.Op("select", (condition, ir.Load() as source, ir.Const(0) as zero))) as store,) if (
                zero is ir.Const(0, zero.dtype)
            ):
                conditions = ir.conjuncts(condition)
            case _:
                return None
        dst = self.transfer(ir.Address(store.buffer, store.indices), store.loc, self.outer)
        src = self.transfer(self.safe(source, conditions), store.loc, self.outer)
        if dst is None or src is None or src.run.repeat > 1 or source.buffer.safe_value is not None:
            return None
        width = min(dst.run.width, src.run.width)
        size_bytes = width * store.buffer.dtype.bytes
        if (
            size_bytes < 4
            or source.buffer.scope is not ir.Scope.GLOBAL
            or any(self.var in each.vars for each in self.guards)
        ):
            return None

        def whole(start: ir.Expr, present: ir.Expr) -> ir.Body:
            operands = ir.Address(store.buffer, dst.indices(start)), ir.Address(source.buffer, src.indices(start))
            call = ir.Call(CpAsync(size_bytes), (*operands, ir.select(present, size_bytes, 0)), loc=store.loc)
            return guarded(ir.all_of(self.guards), (call,), (), store.loc)

        def single(position: ir.Expr) -> ir.Stmt:
            return ir.substitute(self.nest.body[0], {self.var: position})

        src.facts = self.facts.given(*self.guards)
        exact = all(is_monotone(each, self.var, self.facts) for each in conditions)
        return src.pieces(conditions, width, whole, single, guard_singles=False) if exact else None

    def early_loads(self) -> dict[ir.Load, ir.Stmt]:
        """Return the loads from memory that nothing in the body can have changed, each with its first statement."""
        found: dict[ir.Load, ir.Stmt] = {}
        late: set[ir.Expr] = set()

        def may_change(stmt: ir.Stmt, load: ir.Load) -> bool:
            if isinstance(stmt, ir.Store | ir.Atomic) and in_memory(load.buffer) and not is_pinned(stmt):
                return self.may_meet(stmt, ir.Effect(ir.Mode.READ, load.buffer, load.indices, (1,) * len(load.indices)))
            return storage(load.buffer) in writes(stmt) or (is_pinned(stmt) and not isinstance(stmt, ir.Assume))

        def visit(body: ir.Body, earlier: ir.Body, top: ir.Stmt | None) -> None:
            for stmt in body:
                if is_pinned(stmt) or (ir.bodies(stmt) and not isinstance(stmt, ir.If)):
                    earlier += (stmt,)
                for load in ir.loads(*ir.expressions(stmt)):
                    if any(may_change(each, load) for each in earlier):
                        late.add(load)
                    elif in_memory(load.buffer):
                        found.setdefault(load, top or stmt)
                for inner in ir.bodies(stmt):
                    visit(inner, earlier, top or stmt)
                earlier += (stmt,)

        visit(self.body, (), None)
        return {load: stmt for load, stmt in found.items() if load not in late}

    def hoisted(self, load: ir.Load, when: ir.Expr, stmt: ir.Stmt) -> _Hoisted | None:
        """Return a load's transfer ahead of the nest and the conditions that it keeps, or `None` if it stays.

        It keeps them all, unless reading more can neither overrun a tile nor meet a write.
        """
        is_tensor, conditions = is_guarded(load.buffer), [*self.guards, *ir.conjuncts(when)]
        loop_vars = {var for var, _ in self.nest.loops}
        if is_tensor:
            harmless = storage(load.buffer) not in self.nest.changing
        else:
            harmless = storage(load.buffer) not in self.written and (not conditions or self.exists(load))
        element = self.safe(load, conditions) if harmless else load
        used = {var for each in (*element.indices, *(() if harmless else conditions)) for var in each.vars}
        transfer = self.transfer(element, stmt.loc, tuple(loop for loop in self.outer if loop[0] in used))
        if transfer is None or not (transfer.run.width > 1 or (is_tensor and when is ir.TRUE)):
            return None
        follows_var = transfer.run.repeat == 1 and not (harmless and is_tensor)
        known = (used - {self.var}) | ({self.var} if follows_var else set())
        usable = [each for each in conditions if self.is_known(each) and each.vars & loop_vars <= known]
        if harmless:
            return transfer, [each for each in usable if each in self.guards or (ir.bodies(stmt) and not is_tensor)]
        return (transfer, usable) if len(usable) == len(conditions) else None

    def exists(self, load: ir.Load) -> bool:
        return self.facts.prove(ir.all_of(in_bounds(load.buffer, load.indices)))

    def may_meet(self, stmt: ir.Store | ir.Atomic, other: ir.Effect) -> bool:
        """Whether a store and another access may touch one element, in any two iterations."""
        if other.buffer is not stmt.buffer or not other.origin or not other.extents:
            return storage(other.buffer) is storage(stmt.buffer)
        twins = {var: ir.Var(var.name) for var, _ in self.nest.loops}
        facts = self.facts.ranging(*((twins[var], extent) for var, extent in self.nest.loops))
        for mine, theirs, reach in zip(stmt.indices, other.origin, other.extents):
            if mine.dtype == theirs.dtype == ir.INT32 and self.is_known(mine) and self.is_known(theirs):
                start = ir.substitute(theirs, twins)
                if facts.prove(mine < start) or facts.prove(start + reach <= mine):
                    return False
        return True

    def sunk_store(self, stmt: ir.Stmt, later: ir.Body) -> Transfer | None:
        if isinstance(stmt, ir.Atomic):
            plain = (stmt.op, stmt.order, stmt.result) == ("add", "relaxed", None) and is_guarded(stmt.buffer)
            if (
                not plain
                or not self.context.chip.has("vector_atomics")
                or stmt.buffer.dtype not in (ir.FLOAT32, ir.FLOAT16, ir.BFLOAT16)
            ):
                return None
        elif not isinstance(stmt, ir.Store):
            return None
        others = (effect for each in later for effect in ir.all_effects(each))
        if not in_memory(stmt.buffer) or any(map(is_pinned, later)) or any(self.may_meet(stmt, e) for e in others):
            return None
        nest = self.turned(stmt.buffer, stmt.indices)
        transfer = nest.transfer(ir.Address(stmt.buffer, stmt.indices), stmt.loc, nest.outer)
        return transfer if transfer and transfer.run.repeat == 1 and transfer.run.width > 1 else None

    def sunk_from_branch(self, branch: ir.If, later: ir.Body, early: Collection[ir.Load]) -> tuple[ir.Body, ir.Body]:
        """Return the branch with its stores to memory made to registers, and the wide stores that follow the nest.

        Where it is known only inside the body whether an element is stored, a flag beside each register says so.
        """
        stores = [each for each in ir.walk((branch,)) if isinstance(each, ir.Store) and in_memory(each.buffer)]
        before_any_store = {(load.buffer, load.indices) for load in early}
        body: ir.Body = (branch,)
        after: list[ir.Stmt] = []
        for element, store in {ir.Address(each.buffer, each.indices): each for each in stores}.items():
            others = (
                effect
                for stmt in ir.walk((branch,))
                for effect in ir.own_effects(stmt)
                if not ((effect.buffer, effect.origin) in before_any_store and effect.mode is ir.Mode.READ)
                and not (effect.mode is ir.Mode.WRITE and is_store_to(stmt, element))
            )
            when = store_condition((branch,), element)
            if when is None or is_pinned(branch) or any(self.may_meet(store, each) for each in others):
                continue
            if (target := self.sunk_store(store, later)) is None:
                continue
            slot, loc, marks = target.slot(target.var), store.loc, []
            if when.buffers or not self.is_known(when):
                flags = ir.Buffer(f"{store.buffer.name}_stored", ir.BOOL, target.held.shape, ir.Scope.LOCAL, loc=loc)
                body, when = (ir.Store(flags, slot, ir.FALSE, loc=loc), *body), ir.Load(flags, slot)
                marks.append(ir.Store(flags, slot, ir.TRUE, loc=loc))
            body = _stored_in(body, element, ir.Load(target.held, slot), marks)
            after += target.store(store, [*self.guards, *ir.conjuncts(when)])
        return body, tuple(after)

    def staged(self) -> ir.Body:
        early, when = self.early_loads(), load_conditions(self.body)
        interleaver = Interleaver(self.nest.loops, self.guards, self.is_known, self.facts, self.nest.loc)
        interleaved = list(interleaver.loads({load: when[load] for load in early}, self.nest.changing))
        held: dict[ir.Expr, ir.Load] = {load: place for each in interleaved for load, place in each.registers.items()}
        hoisted: list[_Hoisted] = [(each.transfer, each.guards) for each in interleaved]
        before: list[ir.Stmt] = []
        for load, stmt in early.items():
            if load not in held and when[load] is ir.TRUE and (moved := self.transposing(load, False, stmt.loc)):
                before += moved[0]
                held[load] = moved[1]
            if load not in held and (found := self.turned(load.buffer, load.indices).hoisted(load, when[load], stmt)):
                hoisted.append(found)
                held[load] = ir.Load(found[0].held, found[0].slot(found[0].var // found[0].run.repeat))
        chip, whole_warps = self.context.chip, not self.guards
        staged_bytes = sum(transfer.held.size_bytes for transfer, _ in hoisted)
        if staged_bytes > _STAGED_BYTES and self.outer:
            return self.in_batches(staged_bytes)
        for transfer, conditions in hoisted:
            by_matrix = transfer.matrices(False) if whole_warps and not conditions and chip.has("ldmatrix") else None
            before += by_matrix or transfer.load(conditions)
        middle: list[ir.Stmt] = []
        after: list[ir.Stmt] = []
        gathered = {
            element: (each, place)
            for each in interleaver.stores(self.body)
            for element, place in each.registers.items()
        }
        for position, stmt in enumerate(self.body):
            is_last = position == len(self.body) - 1
            if isinstance(stmt, ir.If):
                in_registers, stores = self.sunk_from_branch(stmt, self.body[position + 1 :], early)
                middle += from_registers(in_registers, held)
                after += stores
                continue
            if isinstance(stmt, ir.Store) and (element := ir.Address(stmt.buffer, stmt.indices)) in gathered:
                group, place = gathered[element]
                after += group.transfer.store(stmt, group.guards) if element is next(iter(group.registers)) else ()
                stmt = ir.Store(place.buffer, place.indices, stmt.value, loc=stmt.loc)
            elif isinstance(stmt, ir.Store) and is_last and (moved := self.transposing(element, True, stmt.loc)):
                after += moved[0]
                stmt = ir.Store(moved[1].buffer, moved[1].indices, stmt.value, loc=stmt.loc)
            elif (target := self.sunk_store(stmt, self.body[position + 1 :])) is not None:
                assert isinstance(stmt, ir.Store | ir.Atomic) and stmt.value is not None
                can_matrix = whole_warps and chip.has("stmatrix") and self.context.options.stmatrix
                after += (target.matrices(True) if can_matrix else None) or target.store(stmt, self.guards)
                stmt = ir.Store(target.held, target.slot(target.var), stmt.value, loc=stmt.loc)
            middle += from_registers((stmt,), held)
        return (*before, *self.around(tuple(middle)), *after)

    def around(self, body: ir.Body) -> ir.Body:
        """Return `body` in the nest's loops and guards. Guards that a whole run shares are tested once for it."""
        loc, shared = self.nest.loc, list(takewhile(lambda guard: self.var not in guard.vars, self.guards))
        body = guarded(ir.all_of(self.guards[len(shared) :]), body, (), loc)
        if not shared:
            return looped(self.nest.loops, body, loc)
        return looped(self.outer, guarded(ir.all_of(shared), looped(self.nest.loops[-1:], body, loc), (), loc), loc)

    def in_batches(self, staged_bytes: int) -> ir.Body:
        """Lower the nest in parts of its outermost loop, since its loads are too many to hold at once."""
        extent = self.nest.loops[0][1]
        fitting = [
            each for each in range(1, extent) if extent % each == 0 and staged_bytes * each <= _STAGED_BYTES * extent
        ]
        (batch, count), nest, facts = self.nest.in_batches(max(fitting, default=1), self.facts)
        inner = lower_nest(nest, facts, self.context)
        return (ir.For(batch, ir.Const(count), inner, ir.LoopKind.UNROLLED, loc=self.nest.loc),)


def lower_nest(nest: Nest, facts: Facts, context: Context) -> ir.Body:
    """Return a nest as wide loads, its body on registers, and wide stores. `facts` know the ranges of its loops."""
    if not context.options.vectorize or not any(map(in_memory, touches(*nest.body))):
        return looped(nest.loops, nest.body, nest.loc)
    if not nest.loops:
        nest = replace(nest, loops=((ir.Var("only"), 1),))
    var, extent = nest.loops[-1]
    if extent > VECTOR_BYTES and (size := math.gcd(extent, VECTOR_BYTES)) > 1:  # a swizzle keeps no longer run together
        part = ir.Var(f"{var.name}_part")
        facts = facts.ranging((part, extent // size), (var, size))
        body = ir.substitute(nest.body, {var: part * size + var})
        nest = replace(nest, loops=(*nest.loops[:-1], (part, extent // size), (var, size)), body=body)
    first, body = row_numbers_first(nest.loops, nest.body, nest.changing, nest.loc)
    vectorizer = Vectorizer(replace(nest, body=body), facts, context)
    if nest.asynchronous and context.chip.has("cp.async"):
        singly = replace(vectorizer.nest, loops=(*nest.loops, (ir.Var("only"), 1)))  # for elements of 4 bytes or more
        if (copied := vectorizer.asynchronous() or Vectorizer(singly, facts, context).asynchronous()) is not None:
            return *first, *copied
        remark(
            "pipeline",
            "narrow-access",
            "this copy is not asynchronous: its elements are not adjacent and aligned; pad its rows to 16 bytes",
            nest.loc,
            slow=True,
        )
    return *first, *vectorizer.staged()
