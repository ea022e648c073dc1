"""Per-lane loads, stores and atomics, with their checks. An `index` counts elements of the access's own width."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.isa import scalar
from glasstile.isa.machine import Array, compare_and_swap, exchange
from glasstile.sim.engine import taints, watch
from glasstile.sim.engine.strand import Strand
from glasstile.sim.state.arrays import greatest, least, spread
from glasstile.sim.state.events import Agent, Event, Footprint, Use
from glasstile.sim.state.settings import Access
from glasstile.sim.state.storage import NEVER, WRITTEN, WRITTEN_BY_ANY, BoundBuffer, bytes_of, raw

STORED_TO_GLOBAL = "is stored to global memory"
_SEEN_BY_OTHERS = (ir.Scope.SHARED, ir.Scope.GLOBAL)


def record(
    strand: Strand,
    place: BoundBuffer,
    use: Use,
    agent: Agent,
    footprint: Footprint,
    data: Callable[[], Array] | None = None,
) -> None:
    """Show an access to the race checker. A write gives its `data`, `[entry, byte]`, before memory changes."""
    storage = place.storage
    if storage.journal is not None:
        storage.journal.append((use, footprint))
    if storage.shadow is not None:
        block = strand.block
        event = Event(agent, use, place, strand.site, strand.path, block.index, block.first_thread, block.clocks)
        storage.shadow.access(event, footprint, block.clocks, data)


def record_bulk(
    strand: Strand,
    place: BoundBuffer,
    use: Use,
    agent: Agent,
    footprint: Footprint,
    data: Callable[[], Array] | None = None,
) -> None:
    """Show the race checker and the observer an access that has no lanes, such as a tile copy."""
    record(strand, place, use, agent, footprint, data)
    if observer := strand.block.settings.observer:
        site, storage = strand.site, place.storage
        addresses = footprint.starts - storage.shadow_offset + storage.address
        active = np.ones(len(addresses), np.bool_)
        observer(
            Access(
                site.loc,
                site.stmt,
                strand.block.index,
                place.buffer.root,
                use.mode,
                None,
                addresses,
                active,
                footprint.width,
                strand.block.launch.number,
            )
        )


def is_watched(strand: Strand, place: BoundBuffer) -> bool:
    storage = place.storage
    return storage.shadow is not None or storage.journal is not None or strand.block.settings.observer is not None


def _watch(
    strand: Strand,
    place: BoundBuffer,
    use: Use,
    index: Any,
    width: int,
    mask: Any,
    values: Any,
    by: tuple[Agent, Any] | None,
) -> None:
    storage, shape = place.storage, strand.shape
    skew = -storage.address % width
    if storage.guard is not None:
        storage.guard.touch(strand, place, use, spread(index, shape, mask) * width)
    if storage.shadow is not None or storage.journal is not None:
        agent, numbers = by or strand.agent()
        starts = spread(index, shape, mask) * width + (skew + storage.shadow_offset)
        if len(starts):
            footprint = Footprint(starts, width, spread(numbers, shape, mask), width)
            data = None if values is None else lambda: bytes_of(spread(values, shape, mask))
            record(strand, place, use, agent, footprint, data)
    observer = strand.block.settings.observer
    if observer and place.buffer.scope in _SEEN_BY_OTHERS:
        site, threads = strand.site, strand.threads if strand.agent()[0].per_thread else None
        addresses = np.broadcast_to(index * width + (skew + storage.address), shape)
        active = np.broadcast_to(True if mask is None else mask, shape)
        observer(
            Access(
                site.loc,
                site.stmt,
                strand.block.index,
                place.buffer.root,
                use.mode,
                threads,
                addresses,
                active,
                width,
                strand.block.launch.number,
            )
        )


@lru_cache(maxsize=64)
def _repeated(mark: int, count: int) -> bytes:
    return bytes((mark,)) * count


@cache
def _clean_mark(mark: int, width: int) -> Any:
    return np.frombuffer(_repeated(mark, width), raw(width))[0]


def is_clean(marks: Any, place: BoundBuffer) -> bool:
    """Whether these marks, of any width, were all left by the place's own writes."""
    return marks.tobytes() == _repeated(place.mark, marks.nbytes)


def never_written(marks: Array, place: BoundBuffer) -> Array:
    """Return which of these marks, one for each byte, say that the buffer has never written the byte."""
    if place.mark == WRITTEN_BY_ANY:
        return marks == NEVER
    return (marks == NEVER) | (marks >= WRITTEN) & (marks != place.mark) & (marks != WRITTEN_BY_ANY)


def taint_of(
    strand: Strand, place: BoundBuffer, marks: Any, offsets: Callable[[], Any], mask: Any = None
) -> Array | None:
    """Return the taint, `[..., byte]`, of elements that are read. `offsets` gives their bytes in the storage."""
    marks = bytes_of(marks)
    never = never_written(marks, place)
    taint = marks * (marks < WRITTEN)
    if mask is not None:
        never, taint = never & mask[..., None], taint * mask[..., None]
    if never.any():
        lanes = never.any(-1)
        offset = np.broadcast_to(offsets(), lanes.shape).flat[lanes.argmax()]
        taint = np.where(never, strand.block.launch.origin(taints.Origin(strand.site.loc, place, int(offset))), taint)
    return taint if taint.any() else None


def marks_for(place: BoundBuffer, taint: Array | None, width: int) -> Any:
    """Return what a write of elements with this taint, `[..., byte]`, leaves."""
    if taint is None:
        return _clean_mark(place.mark, width)
    place.storage.clean.clear()
    marks = np.empty((*taint.shape[:-1], width), np.uint8)
    marks[...] = np.where(taint, taint, np.uint8(place.mark))
    return marks.view(raw(width))[..., 0]


def load(
    strand: Strand, place: BoundBuffer, index: Any, dtype: np.dtype[Any], mask: Any, by: tuple[Agent, Any] | None = None
) -> tuple[Any, Array | None]:
    """Return the values, and their taint by byte. Lanes outside `mask` may have any index, and get any value."""
    storage = place.storage
    data, marks = storage.typed(dtype)
    if not len(data):
        return np.zeros((), dtype)[()], None
    if storage.guard is not None or is_watched(strand, place):
        _watch(strand, place, Use.READ, index, dtype.itemsize, mask, None, by)
    values = data.take(index, mode="clip")
    if marks is None or is_clean(found := marks.take(index, mode="clip"), place):
        return values, None
    if mask is not None and mask.shape == found.shape and is_clean(found[mask], place):
        return values, None
    return values, taint_of(strand, place, found, lambda: index * dtype.itemsize, mask)


def _lowest_replicas(strand: Strand, place: BoundBuffer, mask: Any) -> Any:
    iterations = strand.iterations
    if iterations is None or iterations.replica is None or place.buffer.scope not in _SEEN_BY_OTHERS:
        return mask
    return iterations.replica == 0 if mask is None else mask & (iterations.replica == 0)


def require_clean(strand: Strand, taint: Any, mask: Any, use: str) -> None:
    if taint is not None and strand.block.settings.check:
        taint = np.broadcast_to(taint if mask is None else taint * mask, strand.shape)
        if taint.any():
            raise taints.uninitialized(strand, taint, use)


def store(
    strand: Strand,
    place: BoundBuffer,
    index: Any,
    values: Any,
    taint: Array | None,
    mask: Any,
    by: tuple[Agent, Any] | None = None,
) -> None:
    """Store each lane's value. `taint` is `[..., byte]`, or `[..., 1]`."""
    storage, shape, width = place.storage, strand.shape, values.dtype.itemsize
    mask = _lowest_replicas(strand, place, mask)
    if storage.guard is not None or is_watched(strand, place):
        _watch(strand, place, Use.WRITE, index, width, mask, values, by)
    if place.buffer.scope in _SEEN_BY_OTHERS:
        strand.block.launch.changes += 1
    mark(strand, place, index, taint, width, mask)
    storage.typed(values.dtype)[0][spread(index, shape, mask)] = spread(values, shape, mask) if values.ndim else values


def mark(strand: Strand, place: BoundBuffer, index: Any, taint: Array | None, width: int, mask: Any) -> None:
    """Note that elements are written."""
    if taint is not None and place.buffer.scope is ir.Scope.GLOBAL and not place.buffer.root.hands_over:
        require_clean(strand, taint.max(-1), mask, STORED_TO_GLOBAL)
    marks = place.storage.typed(raw(width))[1]
    if marks is not None:
        new = marks_for(place, taint, width)
        marks[spread(index, strand.shape, mask)] = spread(new, strand.shape, mask) if new.ndim else new


def _serialised(data: Array, at: Array, update: Callable[..., Array], operands: list[Array], order: Array) -> Array:
    """Update one lane after another. Round `n` serves the `n`th lane at every address."""
    order = order[at[order].argsort(kind="stable")]
    is_first = np.append(True, np.diff(at[order]) != 0)
    positions = np.arange(len(at))
    rank = positions - np.maximum.accumulate(positions * is_first)
    old = np.empty(len(at), data.dtype)
    for lanes in np.split(order[rank.argsort(kind="stable")], np.bincount(rank).cumsum()[:-1]):
        cells = at[lanes]
        old[lanes] = before = data[cells]
        data[cells] = update(before, *(each[lanes] for each in operands))
    return old


def _serialised_swaps(data: Array, at: Array, expected: Array, new: Array, order: Array) -> Array:
    """Serialise compare-and-swaps in few rounds: at each address, the first lane that would succeed is next."""
    old = np.empty(len(at), data.dtype)
    while True:
        old[order] = data[at[order]]
        matching = order[old[order] == expected[order]]
        if not len(matching):
            return old
        winners = matching[np.unique(at[matching], return_index=True)[1]]
        data[at[winners]] = new[winners]
        order = order[~np.isin(order, winners)]


def atomic(
    strand: Strand,
    place: BoundBuffer,
    index: Any,
    dtype: np.dtype[Any],
    update: Callable[..., Array] | None,
    operands: list[Any],
    mask: Any,
    order: str,
    reads: bool = True,
) -> tuple[Array, Array | None]:
    """Return the old values and their taint. Without `update` it only loads, and without `reads` it only stores."""
    storage, shape, launch = place.storage, strand.shape, strand.block.launch
    mask = _lowest_replicas(strand, place, mask)
    at, result = spread(index, shape, mask), np.zeros(shape, dtype)
    if not len(at):
        return result, None
    data, marks = storage.typed(dtype)
    taint = None
    if marks is not None and reads and not is_clean(found := marks.take(index, mode="clip"), place):
        taint = taint_of(strand, place, found, lambda: index * dtype.itemsize, mask)
    kept = None if update is exchange else taint
    if kept is not None and update and place.buffer.scope is ir.Scope.GLOBAL:
        require_clean(strand, kept.max(-1), mask, "is updated atomically")
    _watch(strand, place, Use.UPDATE if update else Use.PEEK, index, dtype.itemsize, mask, None, None)
    if update:
        if launch.info.jitter and scalar.dtype_of(result).is_float:
            update = launch.info.jitter.update(update)
        if launch.info.settings.find_nan and taint is None and scalar.dtype_of(result).is_float:
            update = watch.checked_update(strand, update)
        lanes = np.arange(len(at)) if launch.random is None else launch.random.permutation(len(at))
        given = [spread(each, shape, mask) for each in operands]
        if update is compare_and_swap:
            old = _serialised_swaps(data, at, given[0], given[1], lanes)
        else:
            old = _serialised(data, at, update, given, lanes)
        launch.changes += old.tobytes() != data[at].tobytes()
        if marks is not None:
            marks[at] = spread(marks_for(place, kept, dtype.itemsize), shape, mask)
    else:
        old = data[at]
    if storage.shadow is not None:
        _synchronise(strand, place, at * dtype.itemsize, mask, order, bool(update), reads)
    result[np.broadcast_to(True if mask is None else mask, shape)] = old
    if strand.iterations is not None and strand.iterations.replica is not None:
        result = result[..., np.arange(shape[-1]) - strand.iterations.replica]
    return result, taint


def _synchronise(
    strand: Strand, place: BoundBuffer, offsets: Array, mask: Any, order: str, writes: bool, reads: bool
) -> None:
    """Pass knowledge through the atomic variables at `offsets` (PTX ISA, "Release and Acquire Patterns")."""
    block, has_fences = strand.block, strand.block.info.has_fences
    releases, acquires = (order in (each, "acq_rel", "seq_cst") for each in ("release", "acquire"))
    publishes, collects = writes and (releases or has_fences), reads and (acquires or has_fences)
    if not publishes and not collects:
        return
    lanes = spread(strand.agent()[1], strand.shape, mask)
    for offset in np.unique(offsets).tolist():
        bits = _threads_of(strand, lanes[offsets == offset])
        mailbox = block.launch.mailboxes.setdefault((place.storage.shadow, offset + place.storage.shadow_offset), {})
        if publishes:
            block.clocks.publish(bits, mailbox, relaxed=not releases)
        if collects and mailbox:
            block.clocks.collect(bits, mailbox, relaxed=not acquires)


def _threads_of(strand: Strand, lanes: Array) -> int:
    """Return the set of threads that may be running these lanes."""
    if not (agent := strand.agent()[0]).per_thread:
        return agent.bits
    return sum(1 << lane for lane in set(lanes.tolist())) << strand.block.first_thread + strand.first


def fence(strand: Strand) -> None:
    """Execute a memory fence in the running lanes."""
    if strand.block.settings.check:
        strand.block.clocks.fence_memory(_threads_of(strand, spread(strand.agent()[1], strand.shape, strand.mask)))


def resolve(
    strand: Strand, space: ir.Scope, address: Any, width: int, mask: Any, root: ir.Buffer | None
) -> list[tuple[BoundBuffer, Any, Any]]:
    """Return the place, the index and the lanes of each buffer that raw addresses name.

    A shared `root` confines them.
    """
    address = address.astype(np.int64)
    if space is ir.Scope.SHARED:
        found = [(strand.block.shared_place(root), mask)]
    else:
        found = strand.block.launch.tensors_at(strand, address, mask)
    return [
        (place, checked_index(strand, place, address - place.storage.address, width, lanes), lanes)
        for place, lanes in found
    ]


def checked_index(strand: Strand, place: BoundBuffer, offset: Any, width: int, mask: Any) -> Any:
    """Return the index of `width` bytes at an `offset` of the storage, which must be aligned and within the root."""
    low = 0 if place.buffer.scope is ir.Scope.GLOBAL else place.start
    shift, has_gaps = width.bit_length() - 1, place.buffer.scope is ir.Scope.GLOBAL and place.has_gaps
    misalignment = offset + place.storage.address & width - 1
    if not offset.ndim:
        is_sound = low <= offset <= place.end - width and not misalignment
    else:
        is_sound = low <= least(offset) and greatest(offset) <= place.end - width and not greatest(misalignment)
    if is_sound and not has_gaps:
        return offset >> shift
    wrong = (offset < low) | (offset > place.end - width)
    if has_gaps:
        wrong = wrong | place.in_gap(offset) | place.in_gap(offset + width - 1)
    for kind, lanes in (("out_of_bounds", wrong), ("misaligned", misalignment != 0)):
        if not lanes.any():
            continue
        strand.suspect = True
        if (lanes := lanes if mask is None else lanes & mask).any():
            at = int(np.broadcast_to(offset, lanes.shape).flat[lanes.argmax()])
            raise bad_address(strand, kind, place, at, width, lanes)
    return offset >> shift


def bad_address(strand: Strand, kind: str, place: BoundBuffer, offset: int, width: int, lanes: Any) -> Exception:
    root = place.buffer.root
    if kind == "misaligned":
        return strand.fault(
            kind,
            f"an access of {width} bytes to {place.element(offset)} is not aligned to its size",
            lanes,
            notes=[f"its address is {(offset + place.storage.address) % width} past a multiple of {width}"],
            fix="start at an aligned element, or make narrower accesses",
        )
    return strand.fault(
        kind,
        f"an access of {width} bytes lies outside `{root.name}`",
        lanes,
        notes=[f"it is at byte {offset - place.start}, and `{root.name}` has the shape {root.shape} of {root.dtype}"],
        fix=f"give its view the shape that `{root.name}` has, or pass a larger tensor"
        if place.overhangs and not place.buffer.physical
        else "guard the access, or correct its address",
    )
