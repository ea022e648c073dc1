"""One print: its records joined into arrays, and its text."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.diagnostics import Location
from glasstile.diagnostics.frozen import frozen_by_identity
from glasstile.isa import records
from glasstile.isa.machine import Array
from glasstile.isa.records import CHUNK, CHUNK_WORDS, KEYS, WHO, Site, Tile
from glasstile.layout import Layout
from glasstile.runtime.prints import grids


@frozen_by_identity
class Printed:
    """One print. `str` gives its text.

    values    The tile, the scalar, or several scalars in a row. Where `known` is false it holds NaN, or else 0.
    known     False for an element that was never written, lies outside its buffer, or is held by no printing thread.
    msg       The message.
    block     `(x, y, z)`.
    thread    `None` for a tile that the block prints together, and inside a `T.Parallel`.
    index     Inside a `T.Parallel`, the iteration.
    name      A tile's buffer.
    origin    The coordinates in that buffer of the tile's first element.
    owners    With `layout=True`, for a fragment: each element's lowest thread, and in `registers` its place there.
    banks     With `layout=True`, for a shared tile: each element's bank, counted from the start of the buffer.
    location  The print's `(file, line)`.
    """

    values: Array
    known: Array
    msg: str
    block: tuple[int, int, int]
    thread: int | None
    index: tuple[int, ...] | None
    location: Location
    _site: Site
    name: str | None = None
    origin: tuple[int, ...] = ()
    owners: Array | None = None
    registers: Array | None = None
    banks: Array | None = None
    _line: str = ""
    _extents: tuple[int, ...] = ()
    _absent: Array | None = None

    @cached_property
    def _heading(self) -> str:
        site, tile = self._site, self._site.tile
        names = [name for _, name in site.loops if name]
        who = [f"block {self.block}", *(f"{name} = {at}" for name, at in zip(names, self.index or ()))]
        who += [f"thread {self.thread}"] * (self.thread is not None)
        said = [f"[{', '.join(who)}]" * (not site.only_layout), self.msg, self._line]
        if tile:
            spans = enumerate(zip(self.origin, self._extents))
            box = ", ".join(f"{at}:{at + extent}" if axis in tile.axes else str(at) for axis, (at, extent) in spans)
            said.append(f"{tile.name}[{box}]: {tile.scope} {tile.narrow or tile.dtype}")
        return " ".join(filter(None, said))

    def __str__(self) -> str:
        tile, whole = self._site.tile, self._site.only_layout
        if tile is None:
            return self._heading
        if not self.values.size:
            most = f"has over {records.MOST_ELEMENTS} elements; print a slice"
            return f"{self._heading} {most if all(self._extents) else 'is empty'}"
        origin, lines = [self.origin[axis] for axis in tile.axes], [self._heading]

        def add(cell: grids.Cell) -> None:
            lines.extend(grids.lines(self.values.shape, origin, cell, whole))

        def value(at: tuple[int, ...]) -> str:
            if self.known[at]:
                return grids.number(self.values[at], ir.DTYPES[self.values.dtype.name], tile.spec)
            return "." if self._absent is not None and self._absent[at] else "?"

        if not whole:
            add(value)
        if (owners := self.owners) is not None and (registers := self.registers) is not None:
            lines.append(f"  thread and register ({tile.arrangement}):")
            add(lambda at: f"t{owners[at]}:r{registers[at]}")
        elif (banks := self.banks) is not None:
            lines.append(f"  bank ({tile.arrangement}):")
            add(lambda at: f"b{banks[at]}")
        elif tile.arrangement:
            lines.append(f"  {tile.arrangement}")
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str | None:
        from glasstile.runtime.prints.heatmap import tile_html

        if (tile := self._site.tile) is None or not self.values.size:
            return None
        origin = [self.origin[axis] for axis in tile.axes]
        if self._site.only_layout and (places := self.banks if self.owners is None else self.owners) is not None:
            return tile_html(f"{self._heading}, {'bank' if self.owners is None else 'thread'}", places, origin)
        return tile_html(self._heading, self.values, origin, self.owners, ~self.known)


def _blank(values: Array, known: Array, dtype: ir.DType) -> Array:
    return np.where(known, values, np.array(math.nan if dtype.is_float else 0, values.dtype))


def _words(site: Site, rows: Array) -> tuple[Array, Array]:
    """`[record, CHUNK_WORDS]`: the words of values, and which of them hold one."""
    words = np.zeros((len(rows), CHUNK_WORDS), np.uint32)
    found = rows[:, site.first_value : site.first_value + CHUNK_WORDS]
    words[:, : found.shape[1]] = found
    return words, rows[:, CHUNK, None] >> np.arange(CHUNK_WORDS, dtype=np.uint32) & 1 == 0


def scalars_in(site: Site, rows: Array) -> tuple[str, Array, Array]:
    """The line, the values and which are known."""
    words: list[int] = []
    flags = 0
    for _, row in sorted({row[CHUNK] >> records.CHUNK_SHIFT: row for row in rows.tolist()}.items()):
        flags |= row[CHUNK] % records.OPENS << len(words)
        words += row[site.first_value : site.first_value + CHUNK_WORDS]
    texts, values, known, at = [], [], [], 0
    for part in site.parts:
        if isinstance(part, str):
            texts.append(part)
            continue
        count, dtype = records.words_of(part.dtype), part.dtype
        known.append(not flags >> at & 1 and at + count <= len(words))
        if known[-1]:
            values.append(records.values_in(np.array(words[at : at + count], np.uint32), dtype)[0])
            texts.append(grids.number(values[-1], dtype, part.spec))
        else:
            values.append(dtype.numpy.type(math.nan if dtype.is_float else 0))
            texts.append("?")
        at += count
    if len(values) == 1:
        return "".join(texts), np.array(values[0]), np.array(known[0])
    alike = len({each.dtype for each in values}) == 1
    return "".join(texts), np.array(values if alike else [each.item() for each in values]), np.array(known, bool)


def _elements(site: Site, tile: Tile, rows: Array) -> tuple[Array, Array, Array]:
    """`[record, element]`: the values, which are known, and their running numbers."""
    words, known = _words(site, rows)
    values = records.values_in(words, tile.dtype)
    numbers = (rows[:, CHUNK, None] >> records.CHUNK_SHIFT).astype(np.int64) * values.shape[1]
    return values, known[:, :: records.words_of(tile.dtype)], numbers + np.arange(values.shape[1])


def _gathered(size: int, places: Array, wanted: Array, values: Array, known: Array) -> tuple[Array, Array, Array]:
    """Flat arrays of the values, of which are known, and of which were recorded at all."""
    whole, is_known, is_there = np.zeros(size, values.dtype), np.zeros(size, bool), np.zeros(size, bool)
    is_there[places[wanted]] = True
    whole[places[wanted & known]], is_known[places[wanted & known]] = values[wanted & known], True
    return whole, is_known, is_there


def _box(site: Site, tile: Tile, row: Array) -> tuple[list[int], list[int]]:
    """The origin and the extents."""
    bounds, at = [], KEYS + len(site.loops)
    for each in tile.box:
        if isinstance(each, ir.DType):
            at += (count := records.words_of(each))
            each = int(records.values_in(row[at - count : at], each)[0])
        bounds.append(each)
    return bounds[: len(tile.origin)], [max(each, 0) for each in bounds[len(tile.origin) :]]


def _places(tile: Tile, origin: list[int], extents: list[int]) -> tuple[Array, Array]:
    """Return each element's flat index in the buffer's root, and whether it lies inside the buffer."""
    spans = np.ix_(*(np.arange(start, start + extent) for start, extent in zip(origin, extents)))
    inside = np.ones(extents, bool)
    for index, size in zip(spans, tile.shape):
        inside &= (index >= 0) & (index < size)
    return inside * sum(index * step for index, step in zip(spans, tile.steps or ir.row_major(tile.shape))), inside


def _from_holders(site: Site, tile: Tile, layout: Layout, rows: Array) -> tuple[Array, Array, Array]:
    """As `_gathered`, for the whole root of a fragment."""
    assert tile.slots
    values, known, numbers = _elements(site, tile, rows)
    threads = (rows[:, WHO, None] & records.NO_THREAD).astype(np.int64)
    wanted = (numbers < len(tile.slots)) & (threads >= layout.first) & (threads < layout.first + layout.threads)
    at = layout.coordinates(threads, np.take(tile.slots, numbers, mode="clip"))
    for index, size in zip(at, layout.shape):
        wanted &= index < size
    places = sum((index * step for index, step in zip(at, ir.row_major(layout.shape))), np.zeros_like(numbers))
    return _gathered(math.prod(layout.shape), places, wanted, values, known)


def _unpacked(pairs: Array, narrow: str, dtype: ir.DType) -> Array:
    import ml_dtypes

    halves = np.stack([pairs.view(np.uint8) & 15, pairs.view(np.uint8) >> 4], -1)
    return halves.view(getattr(ml_dtypes, narrow)).astype(np.float32).astype(dtype.numpy)


def _tile(site: Site, tile: Tile, rows: Array) -> dict[str, Any]:
    (origin, asked), layout, dtype = _box(site, tile, rows[0]), tile.layout, tile.dtype
    extents = asked if math.prod(asked) <= records.MOST_ELEMENTS else [0] * len(asked)
    size, found = math.prod(extents), {}
    if layout or tile.banks:
        linear, inside = _places(tile, origin, extents)
    if layout and tile.arrangement:
        at = ir.unravel(linear, layout.shape)
        found["owners"] = np.where(inside, layout.owner(at), -1)
        found["registers"] = np.where(inside, layout.slot_of(at), -1)
    if tile.banks:
        banks = np.frombuffer(tile.banks.encode(), np.uint8).astype(np.int64) - ord("0")
        found["banks"] = np.where(inside, banks[linear], -1)
    if not tile.has_values or tile.slots == ():
        values, known, there = np.zeros(size, dtype.numpy), np.zeros(size, bool), np.ones(size, bool)
    elif tile.slots and layout:
        values, known, there = (each[linear] for each in _from_holders(site, tile, layout, rows))
        known, there = known & inside, there | ~inside
    else:
        values, known, numbers = _elements(site, tile, rows)
        values, known, there = _gathered(size, numbers, numbers < size, values, known)
    if tile.narrow and tile.scope == ir.Scope.GLOBAL.value:
        dtype = ir.FLOAT8_E4M3 if tile.narrow.startswith("float") else dtype
        values, known, there = _unpacked(values, tile.narrow, dtype).ravel(), known.repeat(2), there.repeat(2)
        origin, asked, extents = ([*each[:-1], 2 * each[-1]] for each in (origin, asked, extents))
    found |= {"values": _blank(values, known, dtype), "known": known, "_absent": ~there}
    arrays = {name: np.reshape(each, [extents[axis] for axis in tile.axes]) for name, each in found.items()}
    return {"name": tile.name, "origin": tuple(origin), "_extents": tuple(asked), **arrays}


def printed(site: Site, rows: Array) -> Printed:
    head = rows[0].tolist()
    index = tuple(count for (_, name), count in zip(site.loops, head[KEYS:]) if name) if site.in_parallel else None
    thread = head[WHO] & records.NO_THREAD if site.per_thread and not site.only_layout else None
    if site.tile:
        found = _tile(site, site.tile, rows)
    else:
        found = dict(zip(("_line", "values", "known"), scalars_in(site, rows)))
    block = tuple(head[records.BLOCK])
    return Printed(msg=site.message, block=block, thread=thread, index=index, location=site.loc, _site=site, **found)
