"""Which sweeps a body needs, what each must compute again, and whether it would get the same values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from glasstile import ir
from glasstile.analysis.dependence import (
    bound_within,
    is_pinned,
    load_conditions,
    overwritten,
    reads,
    storage,
    touches,
    users,
    writes,
)
from glasstile.analysis.private_state import starts_by_setting
from glasstile.analysis.uniformity import Uniformity
from glasstile.arith import Facts
from glasstile.passes.context import VECTOR_BYTES, Context
from glasstile.passes.layouts.coalesce import misaligned_streams
from glasstile.passes.tile_opts.long_rows.cache import RowCache, from_caches
from glasstile.passes.tile_opts.long_rows.cluster import Share, in_order
from glasstile.passes.tile_opts.long_rows.cut import CannotStream, Cut
from glasstile.passes.tile_opts.long_rows.sweeps import Sweep, SweepWriter, filling_only, runs_along
from glasstile.passes.tile_opts.tiles import copy_whole, temporary

_MIN_CACHED_BYTES = 4096  # of a row that does not fit whole


def _private_scalars(stmt: ir.Stmt, kernel: ir.Kernel) -> set[ir.Buffer]:
    """Return the scalars that one parallel loop within `stmt` has to itself, and sets before it reads them."""
    found = set()
    for loop in (each for each in ir.walk((stmt,)) if isinstance(each, ir.Parallel)):
        for root in (each for each in ir.roots_written(loop) if each.scope is ir.Scope.LOCAL):
            if starts_by_setting(root, loop.body) and len(users(root, loop.body)) == len(users(root, kernel.body)):
                found.add(root)
    return found


def _touches_own_elements(root: ir.Buffer, stmts: Sequence[ir.Stmt], cut: Cut) -> bool:
    """Whether all accesses to `root` are at one distance from the position along the cut, so chunks cannot meet."""
    facts, inner, places = Facts(), bound_within(tuple(stmts)), set()
    for stmt in ir.walk(stmts):
        if isinstance(stmt, ir.Parallel) and root in touches(stmt):
            var = cut.variable(stmt)
            for effect in (each for each in ir.all_effects(stmt) if storage(each.buffer) is root):
                rests = [facts.simplify(index - var) for index in effect.origin or ()] if var is not None else []
                dims = [dim for dim, rest in enumerate(rests) if inner.isdisjoint(rest.vars) and not rest.buffers]
                places.add((effect.buffer, dims[0], rests[dims[0]]) if dims else None)
    within_loops = {each for stmt in ir.walk(stmts) if isinstance(stmt, ir.Parallel) for each in ir.walk(stmt.body)}
    outside = (e for stmt in ir.walk(stmts) if stmt not in within_loops for e in ir.own_effects(stmt))
    return len(places) == 1 and None not in places and all(storage(each.buffer) is not root for each in outside)


class SweepPlan:
    """The statements of `body` as sweeps along `cut`, between the statements that do not touch it."""

    def __init__(self, body: ir.Body, cut: Cut, kernel: ir.Kernel) -> None:
        self.cut, self.changing = cut, writes(*kernel.body)
        self.uniformity = Uniformity(kernel.body)
        self.private = {root for stmt in body if cut.effects(stmt) for root in _private_scalars(stmt, kernel)}
        self.body = tuple(self._with_snapshots(body))
        self.sweeps: dict[int, Sweep] = {}  # by the position of the last consumer, where the sweep stands
        consumers: list[int] = []
        for position, stmt in enumerate(self.body):
            if consumers and not self._can_join(stmt, consumers):
                self._add_sweep(consumers)
                consumers = []
            if cut.effects(stmt) and (
                self._results(stmt) or stmt.defines() or is_pinned(stmt) or not self._fills(stmt)
            ):
                consumers.append(position)
        if consumers:
            self._add_sweep(consumers)

    def _fills(self, stmt: ir.Stmt) -> set[ir.Buffer]:
        return ir.roots_written(stmt) & self.cut.axes.keys()

    def _results(self, stmt: ir.Stmt) -> set[ir.Buffer]:
        """Return what a statement writes that outlasts a chunk."""
        return writes(stmt) - self.cut.axes.keys() - self.private

    def _inputs(self, stmt: ir.Stmt) -> set[ir.Buffer]:
        return reads(stmt) - self.cut.axes.keys() - self.private

    def _with_snapshots(self, body: ir.Body) -> Iterator[ir.Stmt]:
        """Give a statement that may run again its own copy of each small fragment or scalar that changes after it."""
        for position, stmt in enumerate(body):
            stale = self._inputs(stmt) & writes(*body[position + 1 :]) if self._fills(stmt) else set()
            copies = {}
            for root in (each for each in ir.buffers_in((stmt,)) if each in stale and each not in writes(stmt)):
                if root.scope is ir.Scope.FRAGMENT:
                    copies[root] = temporary(root, "then", root.scope, root.shape)
                    yield copy_whole(root, copies[root], stmt.loc)
                elif root.scope is ir.Scope.LOCAL and not root.shape:
                    copies[root] = temporary(root, "then", root.scope, ())
                    yield ir.Store(copies[root], (), ir.Load(root), loc=stmt.loc)
            yield ir.replace_buffers(stmt, copies)

    def _can_join(self, stmt: ir.Stmt, consumers: list[int]) -> bool:
        """Whether a statement may run chunk by chunk between the chunks of the consumers before it.

        A tensor may be read and then written within one sweep, if each position has its own elements.
        """
        earlier = [self.body[each] for each in consumers]
        if not self.cut.effects(stmt) or any(self.cut.only_position(each) is not None for each in (*earlier, stmt)):
            return False
        results = set().union(*map(self._results, earlier))
        if not results.isdisjoint(self._inputs(stmt)):  # its cache would be filled ahead of the sweep
            return False
        used = touches(*(self.body[each] for each in self._needed(consumers)))
        position = self.body.index(stmt)
        inputs = set().union(*(self._inputs(self.body[each]) for each in self._needed([position])))
        steps = [self.body[each] for each in self._needed([*consumers, position])]
        return all(
            root.scope is ir.Scope.GLOBAL and _touches_own_elements(root, steps, self.cut)
            for root in (results & inputs) | (used & self._results(stmt))
        )

    def _needed(self, consumers: list[int]) -> list[int]:
        """Return the positions of the consumers and of the statements that compute what they read."""
        wanted: set[ir.Buffer] = set()
        found: list[int] = []
        for position in reversed(range(consumers[-1] + 1)):
            stmt = self.body[position]
            if position in consumers or not wanted.isdisjoint(self._fills(stmt)):
                found.append(position)
                wanted = (wanted - overwritten(stmt)) | (ir.roots_read(stmt) & self.cut.axes.keys())
        return found[::-1]

    def _add_sweep(self, consumers: list[int]) -> None:
        steps = [self.body[each] for each in self._needed(consumers)]
        position = self.cut.only_position(steps[-1])
        self.sweeps[consumers[-1]] = Sweep(steps, [self.body[each] for each in consumers], position)

    def _check_inputs(self, end: int, sweep: Sweep, caches: list[RowCache]) -> None:
        """Refuse a sweep that stands at `end`, if a step would not read there what it reads in its own place."""
        as_run: list[ir.Stmt] = []
        for stmt in sweep.steps:
            cached = from_caches(stmt, caches, self.cut.length)
            again = (cached,) if stmt in sweep.consumers else filling_only(cached, self.cut)
            inputs = set().union(*map(self._inputs, again))
            if stmt not in sweep.consumers and any(is_pinned(each) or self._results(each) for each in again):
                raise CannotStream("this line cannot be run a second time", stmt.loc)
            for other in (each for each in self.body[self.body.index(stmt) : end] if each not in sweep.consumers):
                if not inputs.isdisjoint(self.changing if is_pinned(other) else self._results(other)):
                    raise CannotStream("what it is computed from may change at this line", other.loc)
            as_run += again
        for stmt in as_run if sweep.position is None else ():
            self._check_chunked(stmt, as_run)
        if sweep.position is not None and self.uniformity.varies(sweep.position):
            raise CannotStream("each thread reads another element of it here", sweep.consumers[0].loc)

    def _check_chunked(self, stmt: ir.Stmt, steps: list[ir.Stmt]) -> None:
        """Refuse a step that runs once for each chunk, if one chunk's work could meet or repeat another's."""
        if runs_along(stmt, self.cut):
            return
        in_loops = {each for loop in ir.walk((stmt,)) if isinstance(loop, ir.Parallel) for each in ir.walk((loop,))}
        outside = (expr for each in ir.walk((stmt,)) if each not in in_loops for expr in ir.expressions(each))
        if is_pinned(stmt) or any(map(self.uniformity.varies, outside)):
            raise CannotStream("this line waits for other threads, or differs between them", stmt.loc)
        for root in self._results(stmt):
            is_alone = isinstance(stmt, ir.Parallel) and [each for each in steps if root in touches(each)] == [stmt]
            if not is_alone and not _touches_own_elements(root, steps, self.cut):
                raise CannotStream(f"this line writes `{root.name}`, which another chunk may also touch", stmt.loc)

    def _rows_to_cache(self) -> Iterator[tuple[ir.Parallel, ir.Var, ir.Load]]:
        """Yield each load of a tensor's row that is this block's own, and that more than one sweep makes."""
        whole = [each for each in self.sweeps.values() if each.position is None]
        for loop in (stmt for stmt in self.body if sum(stmt in each.steps for each in whole) > 1):
            if not isinstance(loop, ir.Parallel) or (var := self.cut.variable(loop)) is None:
                continue
            filling = tuple(each for stmt in loop.body for each in filling_only(stmt, self.cut))
            for load, when in load_conditions(filling).items():
                is_constant = storage(load.buffer) not in self.changing
                is_certain = when is ir.TRUE and loop.dims[loop.vars.index(var)] == self.cut.length
                is_wanted = not load.vars <= set(loop.vars) if is_constant else is_certain
                if is_wanted and RowCache.can_hold(loop, var, load) and storage(load.buffer) not in writes(loop):
                    yield loop, var, load

    def is_misaligned(self, facts: Facts) -> bool:
        """Whether a row that several sweeps read may start off a 16-byte boundary."""
        rows = self._rows_to_cache()
        return any(misaligned_streams(loop, loop.vars.index(var), facts.inside(loop)) for loop, var, _ in rows)

    def cached_positions(self, cache_bytes: int) -> int:
        """Return how many positions `cache_bytes` hold of the rows that several sweeps read; all, without any."""
        position_bytes = sum(RowCache.bytes_per_position(*each) for each in self._rows_to_cache())
        length = cache_bytes // position_bytes - 2 * VECTOR_BYTES if position_bytes else self.cut.length
        if length >= self.cut.length:
            return self.cut.length
        return length - length % VECTOR_BYTES if length * position_bytes >= _MIN_CACHED_BYTES else 0

    def write(
        self, size: int, cached: int, share: Share | None, facts: Facts, context: Context
    ) -> tuple[ir.Body, list[RowCache]]:
        """Return the body with its sweeps in chunks of `size`, and the caches, which hold up to `cached` positions."""
        for stmt in self.body:
            facts = facts.after(stmt) if isinstance(stmt, ir.Let) else facts
        start: ir.Expr = ir.ZERO
        if share is not None:
            facts, start = facts.ranging((share.rank, share.blocks)), share.start
            cached = min(cached, share.length + share.slack)
        caches = [RowCache.of(*each, start, cached, facts) for each in self._rows_to_cache() if cached]
        steps: list[ir.Body] = []
        for position, stmt in enumerate(self.body):
            steps += (cache.fill(facts, context) for cache in caches if cache.loop is stmt)
            if (sweep := self.sweeps.get(position)) is not None:
                self._check_inputs(position, sweep, caches)
                if share is not None and sweep.position is None:
                    self._check_spread(sweep)
                steps.append(SweepWriter(sweep, self.cut, size, caches, share, facts).write())
            elif not self.cut.effects(stmt):
                steps.append((stmt,) if share is None else share.stored_once(stmt))
        return sum(steps, ()) if share is None else tuple(in_order(steps)), caches

    def _check_spread(self, sweep: Sweep) -> None:
        """Refuse to share out a sweep that leaves results on the chip, where the other blocks would lack them."""
        for stmt in (each for each in sweep.consumers if not runs_along(each, self.cut)):
            if any(root.scope is not ir.Scope.GLOBAL for root in self._results(stmt)):
                raise CannotStream("this line leaves a result in one block", stmt.loc)
