"""The statements that turn values into records."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from glasstile import ir
from glasstile.analysis.groups import Group, Place
from glasstile.isa import records
from glasstile.isa.records import Record, Site
from glasstile.passes.printing.readers import as_words, exists

_TRIPS_AT_ONCE = 256  # that the simulator takes as one array


def only_if(condition: ir.Expr, body: Sequence[ir.Stmt]) -> ir.Body:
    return tuple(body) if condition is ir.TRUE else (ir.If(condition, tuple(body), loc=body[0].loc),)


def _size(region: ir.Region) -> ir.Expr:
    """Return the number of elements in a box with run-time extents, or 0 if it is too large to print."""
    extents = (ir.maximum(ir.cast(ir.as_expr(each), ir.INT64), 0) for each in region.extents)
    size = math.prod(extents, start=ir.Const(1, ir.INT64))
    return ir.cast(ir.select(size <= records.MOST_ELEMENTS, size, 0), ir.INT32)


class Writer:
    """Makes the records of one site."""

    def __init__(self, site: Site, keys: Sequence[ir.Expr], thread: ir.Expr, place: Place) -> None:
        self.site, self.facts = site, place.facts
        self.head = [thread + (site.number << records.THREAD_BITS), *ir.BLOCK]
        self.keys = [word for key in keys for word in self._words(key)[0]]

    def _words(self, value: ir.Expr, present: ir.Expr | None = None) -> tuple[list[ir.Expr], ir.Expr]:
        """The words of a value, which are zero where it does not exist, and the condition that it does."""
        present = exists(value) if present is None else present
        present = ir.TRUE if not present.buffers and self.facts.prove(present) else present
        return [ir.select(present, word, 0) for word in as_words(value)], present

    def _record(self, chunk: ir.Expr, opens: ir.Expr, words: Sequence[tuple[ir.Expr, ir.Expr]] = ()) -> ir.Stmt:
        flags = chunk * (1 << records.CHUNK_SHIFT) + ir.select(opens, records.OPENS, 0)
        for position, (_, present) in enumerate(words):
            flags += ir.select(present, 0, 1 << position)
        inputs = (*(ir.cast(each, ir.UINT32) for each in (*self.head, flags)), *self.keys, *(w for w, _ in words))
        return ir.Call(Record(self.site, len(inputs)), inputs, loc=self.site.loc)

    def values(self, values: Sequence[ir.Expr], opens: ir.Expr = ir.TRUE) -> ir.Body:
        words = [(word, present) for each, present in map(self._words, values) for word in each]
        starts = range(0, max(len(words), 1), records.CHUNK_WORDS)
        return tuple(
            self._record(ir.Const(chunk), ir.FALSE if chunk else opens, words[start : start + records.CHUNK_WORDS])
            for chunk, start in enumerate(starts)
        )

    def sweep(self, region: ir.Region, sharers: Group | None, read: Callable[[ir.Load], ir.Expr]) -> ir.Body:
        """The elements row by row, shared out among `sharers`, or else all of them by each thread."""
        per_chunk, count = records.CHUNK_WORDS // records.words_of(region.buffer.dtype), sharers.count if sharers else 1
        loc, lap, trip = self.site.loc, ir.Var("lap"), ir.Var("trip")
        opening: ir.Body = ()
        size: ir.Expr
        if all(isinstance(each, int) for each in region.extents):
            size, shape = ir.Const(most := math.prod(region.shape)), region.shape
        else:
            size = named = ir.Var("elements")
            most, shape = records.MOST_ELEMENTS, tuple(ir.maximum(each, 1) for each in region.shape)
            opening, self.facts = (ir.Let(named, _size(region), loc=loc),), self.facts.ranging((named, most + 1))
        chunks = ir.maximum((size + (per_chunk - 1)) // per_chunk, 1)
        inner = min(ir.ceildiv(most or 1, per_chunk * count), _TRIPS_AT_ONCE)
        laps = (chunks + (count * inner - 1)) // (count * inner)
        chunk = (trip if laps is ir.ONE else lap * inner + trip) * count + (ir.THREAD - sharers.first if sharers else 0)
        self.facts = self.facts.ranging((lap, ir.ceildiv(most or 1, per_chunk * count * inner)), (trip, inner))
        wanted = self.facts.simplify((sharers.membership if sharers else ir.TRUE) & (chunk < chunks))
        self.facts = self.facts.given(wanted)
        words = []
        for step in range(min(per_chunk, most)):
            index = chunk * per_chunk + step
            element = ir.Load(region.buffer, region.at(ir.unravel(index, shape)))
            found, present = self._words(read(element), (index < size) & exists(element))
            words += [(word, present) for word in found]
        body = only_if(wanted, [self._record(chunk, ir.eq(chunk, 0), words)])
        loop = ir.For(trip, ir.Const(inner), body, ir.LoopKind.INDEPENDENT, loc=loc)
        return *opening, loop if laps is ir.ONE else ir.For(lap, laps, (loop,), loc=loc)
