"""A `Sort` becomes parallel loops and reductions, which get their layouts and barriers like any others.

All three methods work on the unique keys of `sort_keys.py`, so the result never depends on the order of the threads.

    by rounds    One maximum for each rank. It needs no shared memory, and serves the arg-reductions.
    by sorting   The keys go to shared memory. Short lines are ranked by counting, and long ones by a bitonic network.
    by filter    For a few of many. A line is split into 2k groups. The k-th largest of their maxima is at most the
                 k-th largest element, and usually only about 1.4k elements reach it. Those are sorted. If there is no
                 room for them all, the k-th of those that found room is a higher threshold, and the filter repeats.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.groups import Place, rewrite_kernel
from glasstile.diagnostics import remark
from glasstile.math import next_power_of_2
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.tile_opts.sort_keys import Key, SortKeys, beats
from glasstile.passes.tile_opts.tiles import parallel

_MOST_ROUNDS = 2  # from here on the filter costs fewer instructions
_GROUP_STEP = 16  # the groups and the room for candidates are multiples of this
_BANKS = 32
_NOT_LIKE_IEEE = (ir.FLOAT8_E4M3_FNUZ, ir.FLOAT8_E5M2_FNUZ, ir.FLOAT8_E8M0)  # in their sign bit or their NaN
# Rough counts of instructions, to choose between the two ways of sorting.
_COMPARE_COST, _EXCHANGE_COST, _BARRIER_COST = 4, 20, 40

Line = tuple[ir.Expr, ...]  # the coordinates of a line: those of its elements, without the sorted dimension
Words = Sequence[ir.Buffer]  # a buffer for each word of a key


def _load(words: Words, *indices: ir.Expr | int) -> Key:
    return [ir.Load(word, indices) for word in words]


def _store(words: Words, indices: Sequence[ir.Expr | int], key: Key) -> list[ir.Stmt]:
    at = tuple(map(ir.as_expr, indices))
    return [ir.Store(word, at, part) for word, part in zip(words, key)]


def _named(key: Key) -> tuple[list[ir.Stmt], Key]:
    names = [ir.Var("key", part.dtype) for part in key]
    return list(map(ir.Let, names, key)), names


class Selection:
    def __init__(self, stmt: ir.Sort, threads: int) -> None:
        self.stmt, self.threads, src = stmt, threads, stmt.src
        self.length, self.count = ir.as_int(src.extents[stmt.dim]) or 1, stmt.count
        self.lines: tuple[int, ...] = tuple(src.extents[axis] for axis in src.axes if axis != stmt.dim)  # type: ignore[misc]
        self.axis = sum(axis < stmt.dim for axis in src.axes)  # of the sorted dimension among those of `lines`
        dtype = ir.FLOAT32 if src.buffer.dtype in _NOT_LIKE_IEEE else src.buffer.dtype
        self.keys = SortKeys(dtype, self.length, stmt.descending, stmt.nan_first)
        self.groups = ir.ceildiv(2 * self.count, _GROUP_STEP) * _GROUP_STEP
        self.room = self.groups + _GROUP_STEP

    def _along(self, line: Sequence[ir.Expr | int], inserted: ir.Expr | int, extent: int) -> tuple:  # type: ignore[type-arg]
        """Coordinates or a shape with the sorted dimension put back, unless its extent is 1."""
        return (*line[: self.axis], *[inserted] * (extent > 1), *line[self.axis :])

    def _each(self, extent: int, body: Callable[[Line, ir.Expr], Iterable[ir.Stmt]], last: bool = False) -> ir.Parallel:
        """A loop over `extent` positions of every line, with its axes in the operands' order or the positions last."""
        axis, width = len(self.lines) if last else self.axis, extent > 1
        shape = (*self.lines[:axis], *[extent] * width, *self.lines[axis:])

        def iteration(at: tuple[ir.Var, ...]) -> ir.Body:
            return tuple(body((*at[:axis], *at[axis + width : len(shape)]), at[axis] if width else ir.ZERO))

        return parallel(shape or (1,), iteration, self.stmt.loc)

    def _buffer(self, name: str, dtype: ir.DType, shape: Sequence[int], scope: ir.Scope = ir.Scope.SHARED) -> ir.Buffer:
        return ir.Buffer(f"{self.stmt.src.buffer.name}_{name}", dtype, tuple(shape), scope, loc=self.stmt.loc)

    def _words(self, name: str, shape: Sequence[int], scope: ir.Scope = ir.Scope.SHARED) -> Words:
        return [self._buffer(name, word, shape, scope) for word in self.keys.words]

    def _element(self, line: Line, position: ir.Expr) -> ir.Expr:
        at = self.stmt.src.at(self._along(line, position, self.length))
        return ir.cast(ir.Load(self.stmt.src.buffer, at), self.keys.dtype)

    def _key(self, line: Line, position: ir.Expr) -> Key:
        return self.keys.key(self._element(line, position), position, self.stmt.values is not None)

    def _results(self, line: Line, rank: ir.Expr, key: Key) -> list[ir.Stmt]:
        wanted = ((self.stmt.values, self.keys.value), (self.stmt.indices, self.keys.position))
        at = self._along(line, rank, self.count)
        return [ir.Store(to.buffer, to.at(at), ir.cast(part(key), to.buffer.dtype)) for to, part in wanted if to]

    def _publish(self, ranked: Words) -> ir.Stmt:
        return self._each(self.count, lambda line, rank: self._results(line, rank, _load(ranked, *line, rank)))

    def by_rounds(self) -> ir.Body:
        shape = (*self.lines[: self.axis], self.length, *self.lines[self.axis :])
        left, best = (
            self._words("keys", shape, ir.Scope.FRAGMENT),
            self._words("best", self.lines or (1,), ir.Scope.FRAGMENT),
        )

        def place(line: Line, position: ir.Expr) -> Line:
            return (*line[: self.axis], position, *line[self.axis :])

        def winner(line: Line) -> Key:
            return _load(best, *(line or (0,)))

        def maximum(terms: ir.Buffer, result: ir.Buffer) -> ir.Stmt:
            return ir.Reduce("max", ir.Region.whole(terms), ir.Region.whole(result), self.axis)

        find = [maximum(left[0], best[0])]
        if len(left) == 2:
            tied = self._buffer("tied", left[1].dtype, shape, ir.Scope.FRAGMENT)

            def among_best(line: Line, position: ir.Expr) -> list[ir.Stmt]:
                first, second = _load(left, *place(line, position))
                return _store([tied], place(line, position), [ir.select(ir.eq(first, winner(line)[0]), second, 0)])

            find += self._each(self.length, among_best), maximum(tied, best[1])
        start = self._each(self.length, lambda line, at: _store(left, place(line, at), self._key(line, at)))
        if self.count == 1:
            return start, *find, self._each(1, lambda line, rank: self._results(line, rank, winner(line)))
        turn = ir.Var("rank")

        def record(line: Line, rank: ir.Expr) -> list[ir.Stmt]:
            return [ir.If(ir.eq(rank, turn), tuple(self._results(line, rank, winner(line))))]

        def retire(line: Line, position: ir.Expr) -> list[ir.Stmt]:
            names, key = _named(_load(left, *place(line, position)))
            stays = ir.ne(key[-1], winner(line)[-1])  # the last word has the position
            return names + _store(left, place(line, position), [ir.select(stays, part, 0) for part in key])

        one_round = (*find, self._each(self.count, record), self._each(self.length, retire))
        return start, ir.For(turn, ir.Const(self.count), one_round)

    def _counts(self, size: int) -> bool:
        """Whether ranking `size` keys of each line by counting is cheaper than a bitonic network."""
        trips, levels = ir.ceildiv(math.prod(self.lines) * size, self.threads), (size - 1).bit_length()
        network = levels * (levels + 1) // 2 * (ir.ceildiv(trips, 2) * _EXCHANGE_COST + _BARRIER_COST)
        return bool(trips * size * _COMPARE_COST <= network)

    def _by_counting(self, keys: Words, size: int, used: Callable[[Line], ir.Expr], ranked: Words) -> ir.Stmt:
        """A key's rank is the number of keys that beat it."""

        def rank_one(line: Line, at: ir.Expr) -> list[ir.Stmt]:
            rank, other, bound = self._buffer("rank", ir.INT32, (), ir.Scope.LOCAL), ir.Var("other"), ir.Var("used")
            names, key = _named(_load(keys, *line, at))
            step = ir.Store(rank, (), ir.Load(rank) + ir.cast(beats(_load(keys, *line, other), key), ir.INT32))
            keep = ir.If(ir.Load(rank) < self.count, tuple(_store(ranked, (*line, ir.Load(rank)), key)))
            count = (*names, ir.Store(rank, (), ir.ZERO), ir.For(other, bound, (step,)), keep)
            return [ir.Let(bound, used(line)), ir.If(at < bound, count)]

        return self._each(size, rank_one, last=True)

    def _bitonic(self, keys: Words, size: int, used: Callable[[Line], ir.Expr]) -> ir.Stmt:
        """Every exchange puts the greater key first, so the pairs that reach past the used keys can be left out."""
        level, step = ir.Var("level"), ir.Var("step")

        def exchange(line: Line, pair: ir.Expr) -> list[ir.Stmt]:
            distance, low, high = ir.Var("distance"), ir.Var("low"), ir.Var("high")
            (names, first), (more, second) = (_named(_load(keys, *line, at)) for at in (low, high))
            swap = _store(keys, (*line, low), second) + _store(keys, (*line, high), first)
            return [
                ir.Let(distance, ir.ONE << level - step),
                ir.Let(low, pair * 2 - (pair & distance - 1)),
                # The first step of a level compares each half with the other's mirror image.
                ir.Let(high, low ^ ir.select(ir.eq(step, 0), distance * 2 - 1, distance)),
                ir.If(high < used(line), (*names, *more, ir.If(beats(second, first), tuple(swap)))),
            ]

        steps = ir.For(step, level + 1, (self._each(next_power_of_2(size) // 2, exchange, last=True),))
        return ir.For(level, ir.Const((size - 1).bit_length()), (steps,))

    def _ranked_keys(self, keys: Words, size: int) -> Words:
        """Where the first `count` keys of each line end up."""
        return self._words("ranked", (*self.lines, self.count)) if self._counts(size) else keys

    def _sort(self, keys: Words, size: int, used: Callable[[Line], ir.Expr], ranked: Words) -> ir.Stmt:
        return self._bitonic(keys, size, used) if ranked is keys else self._by_counting(keys, size, used, ranked)

    def by_sorting(self) -> ir.Body:
        keys = self._words("keys", (*self.lines, self.length))
        ranked = self._ranked_keys(keys, self.length)
        return (
            self._each(self.length, lambda line, at: _store(keys, (*line, at), self._key(line, at))),
            self._sort(keys, self.length, lambda line: ir.Const(self.length), ranked),
            self._publish(ranked),
        )

    def _first_threshold(self, keys: Words, ranked: Words, threshold: Words) -> ir.Body:
        maxima = self._buffer("maxima", self.keys.ordered_type, (*self.lines, self.groups))

        def offer(line: Line, at: ir.Expr) -> list[ir.Stmt]:
            group = (at + at // _BANKS) % self.groups  # lanes that hold runs of 2, 4 or 8 then meet different banks
            return [ir.Atomic("max", maxima, (*line, group), self.keys.ordered(self._element(line, at)))]

        def as_key(line: Line, group: ir.Expr) -> list[ir.Stmt]:
            key = self.keys.joined(ir.Load(maxima, (*line, group)), self.keys.place(group))
            return _store(keys, (*line, group), key)

        def lowest_of_its_value(line: Line, _: ir.Expr) -> list[ir.Stmt]:
            ordered = self.keys.parts(_load(ranked, *line, self.count - 1))[0]
            return _store(threshold, (*line, 0), self.keys.joined(ordered, ir.Const(0, ir.UINT32)))

        return (
            ir.Fill(ir.Region.whole(maxima), ir.Const(0, maxima.dtype)),
            self._each(self.length, offer),
            self._each(self.groups, as_key, last=True),
            self._sort(keys, self.groups, lambda line: ir.Const(self.groups), ranked),
            self._each(1, lowest_of_its_value),
        )

    def by_filter(self) -> ir.Body:
        keys, threshold = (
            self._words("candidates", (*self.lines, self.room)),
            self._words("threshold", (*self.lines, 1)),
        )
        found, overflow = self._buffer("found", ir.INT32, (*self.lines, 1)), self._buffer("overflow", ir.INT32, (1,))
        ranked, done = self._ranked_keys(keys, self.room), ir.Var("done", ir.BOOL)

        def collect(line: Line, at: ir.Expr) -> list[ir.Stmt]:
            (names, key), slot = _named(self._key(line, at)), ir.Var("slot")
            no_room = ir.Atomic("max", overflow, (ir.ZERO,), ir.ONE)
            take = (
                ir.Atomic("add", found, (*line, ir.ZERO), ir.ONE, slot),
                ir.If(slot < self.room, tuple(_store(keys, (*line, slot), key)), (no_room,)),
            )
            return [*names, ir.If(~beats(_load(threshold, *line, 0), key), take)]

        one_pass = (
            *(ir.Fill(ir.Region.whole(each), ir.ZERO) for each in (found, overflow)),
            self._each(self.length, collect),
            self._sort(keys, self.room, lambda line: ir.minimum(ir.Load(found, (*line, 0)), self.room), ranked),
            ir.Let(done, ir.eq(ir.Load(overflow, (0,)), 0)),
            ir.If(done, (ir.Break(),)),
            self._each(1, lambda line, _: _store(threshold, (*line, 0), _load(ranked, *line, self.count - 1))),
        )
        return *self._first_threshold(keys, ranked, threshold), ir.While(ir.TRUE, one_pass), self._publish(ranked)


def _shared_bytes(body: Iterable[ir.Stmt]) -> int:
    roots = {each.root for each in ir.buffers_in(body)}
    return sum(each.size_bytes for each in roots if each.scope is ir.Scope.SHARED)


def _at(stmt: ir.Sort, body: ir.Body) -> ir.Body:
    return ir.rewrite(body, lambda each: replace(each, loc=stmt.loc))


@kernel_pass(before={"demote_fragments", "expand_tiles"})
def expand_selections(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Replace each sort, top-k and arg-reduction by parallel loops and reductions."""

    def expand(stmt: ir.Stmt, place: Place) -> ir.Body | None:
        if not isinstance(stmt, ir.Sort):
            return None
        selection = Selection(stmt, place.group.count)
        if stmt.count <= _MOST_ROUNDS:
            return _at(stmt, selection.by_rounds())
        body = selection.by_filter() if selection.length > 2 * selection.room else selection.by_sorting()
        needed, limit = _shared_bytes(body) - _shared_bytes((stmt,)), context.chip.shared_bytes_per_block
        # Tiles that do not fit side by side must take turns, so only the operands are sure to be alive here.
        taken = declared if (declared := _shared_bytes(kernel.body)) <= limit else _shared_bytes((stmt,))
        if needed + taken <= limit:
            return _at(stmt, body)
        message = f"this takes one reduction for each of {stmt.count} ranks: its {needed} bytes of keys do not fit"
        remark("reduction", "sort-by-rounds", f"{message} in shared memory", stmt.loc, slow=True)
        return _at(stmt, selection.by_rounds())

    return rewrite_kernel(kernel, expand)
