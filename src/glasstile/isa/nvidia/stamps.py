"""The instructions by which a timed build reads its clocks, and the buffer that they write.

One thread of each role writes a *track*. Each launch has a buffer of 32-bit words, which the host clears:

    stamps  for each stamp, and in it for each track: clock, and 1 + the number of the `Span` that begins,
            or 0 for the span after the last
    starts  for each track: clock, block + 1, 64-bit time
    stops   for each track: clock, cursor, 64-bit time
    ends    `ENDS` 64-bit times, of which the largest is when the last block ended

A clock counts the cycles of one multiprocessor, and wraps. A time is in nanoseconds, and is the same across the GPU.
The simulator has neither, so its stand-in moves on by `STAND_IN_CYCLES` with each stamp, at 1 GHz.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glasstile import ir
from glasstile.diagnostics import Location
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.machine import Array, Asm, Immediate, Machine, exchange

ENDS = 128  # several, so that many short blocks do not queue at one address
# The cursor of a thread that writes no track starts far past the end of the stamps: at `UNSAMPLED` where it would
# write one in a timed block, and else at `IDLE`. So a thread needs no second register to know what to do as it ends.
UNSAMPLED, IDLE = 1 << 30, 1 << 31
MARK_WORDS, STAMP_WORDS = 4, 2
LONGEST_RUN = 16  # of stamps that share one move of the cursor
STAND_IN_CYCLES = 100
_STAND_IN_START = (1 << 32) - 5 * STAND_IN_CYCLES  # so that it soon wraps


class Sampling(NamedTuple):
    """How a build is timed.

    blocks     How many blocks of each launch have tracks.
    events     The room in each track.
    each_line  Adjacent lines of one kind of work get a stamp each.
    lends      The consumers hand a few registers to the producer, which has none to spare for stamps.
    resident   For each launch, the blocks of a multiprocessor that registers must leave room for.
    """

    blocks: int = 4
    events: int = 16384
    each_line: bool = False
    lends: bool = False
    resident: tuple[int, ...] = ()


@frozen
class Span:
    """What a thread does from one stamp to the next.

    locations  The lines of the work, the dearest first.
    waits_for  For a wait, the line whose work it waits for, where the program's text tells.
    reason     For a wait, that in words.
    in_flight  Set on a product that goes on after it has been issued.
    pending    Set on what waits for such products: how many it leaves in flight.
    """

    kind: str
    locations: tuple[Location, ...]
    waits_for: Location | None = None
    reason: str = ""
    in_flight: bool = False
    pending: int | None = None


@frozen
class Tracks:
    """The buffer of one launch. Each timed block has one track for each of `roles`. Offsets are in words."""

    roles: tuple[str, ...]
    sampling: Sampling
    spans: tuple[Span, ...] = ()

    @property
    def count(self) -> int:
        return len(self.roles) * self.sampling.blocks

    @property
    def starts(self) -> int:
        """A run that begins in the last place goes on past it."""
        return ir.ceildiv(STAMP_WORDS * (self.room + LONGEST_RUN * self.count), MARK_WORDS) * MARK_WORDS

    @property
    def stops(self) -> int:
        return self.starts + MARK_WORDS * self.count

    @property
    def ends(self) -> int:
        return self.stops + MARK_WORDS * self.count

    @property
    def room(self) -> int:
        """The stamps of all tracks. One more than the events, since a stamp also ends the event before it."""
        return self.count * (self.sampling.events + 1)

    @property
    def words(self) -> int:
        return self.ends + 2 * ENDS


def role_names(jobs: Sequence[str]) -> list[str]:
    """Number the roles that have the same job, as in `consumer 0`, `consumer 1`, `producer`."""
    return [f"{job} {jobs[:at].count(job)}" if jobs.count(job) > 1 else job for at, job in enumerate(jobs)]


def _stand_in(cursor: Array, tracks: int) -> Array:
    return (cursor.astype(np.uint64) % UNSAMPLED // tracks + 1) * STAND_IN_CYCLES + _STAND_IN_START


def _store_words(machine: Machine, address: Array, words: Sequence[Array], mask: Array) -> None:
    columns = [np.broadcast_to(np.asarray(each).astype(np.uint32), machine.active.shape) for each in words]
    machine.store("global", address, np.stack(columns, -1).view(np.uint8), mask)


class _Timing(Immediate, Asm):
    def modes(self, position: int) -> tuple[ir.Mode, ...]:
        return () if position else (ir.Mode.WRITE,)


@frozen
class Stamp(_Timing):
    """`(stamps, [value]) -> [cursor]`: if the cursor is below `room`, write the clock `place` stamps beyond it.

    Stamps in straight-line code form a run. Only the first writes its `span`, and only the last moves the cursor on, so
    the assembler computes one test and one address for them all, and each takes two instructions. The cursor moves on
    past the end too, and so counts what found no room.

    One that `awaits` reads the clock only once the load of `value` has arrived, by a test whose result never differs.
    A warp runs on past a barrier until it next touches memory, so one `after_barrier` writes its `span` first.
    """

    span: int
    tracks: int
    room: int
    place: int = 0
    is_last: bool = True
    awaits: bool = False
    after_barrier: bool = False
    name = "stamp"

    @property
    def constraints(self) -> tuple[str, ...]:
        return "+r", "l", *("r",) * self.awaits

    @property
    def _offset_bytes(self) -> int:
        return 4 * STAMP_WORDS * self.tracks * self.place

    @property
    def _advance(self) -> int:
        return self.tracks * (self.place + 1) * self.is_last

    @property
    def text(self) -> str:
        read, test = "mov.u32 now, %%clock;", f"setp.lt.u32 p, %0, {self.room};"
        if self.awaits:
            mixed = f"shr.u32 now, %0, {IDLE.bit_length() - 1}; and.b32 now, now, %2; or.b32 now, now, %0;"
            read, test = f"@p {read}", f"{mixed} setp.lt.u32 p, now, {self.room};"
        place = f"{test} mad.wide.u32 at, %0, {4 * STAMP_WORDS}, %1;"
        write = f"@p st.global.u32 [at + {self._offset_bytes}], now;"
        if self.after_barrier:
            read = f"@p st.global.u32 [at + {self._offset_bytes + 4}], {self.span + 1}; {read}"
        elif not self.place:
            write = f"@p st.global.v2.u32 [at], {{now, {self.span + 1}}};"
        move = f" add.u32 %0, %0, {self._advance};" * self.is_last
        return f"{{ .reg .pred p; .reg .b32 now; .reg .b64 at; {place} {read} {write}{move} }}"

    def execute(self, machine: Machine, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Array]:
        cursor = outputs[0]
        address = inputs[0] + cursor.astype(np.uint64) * np.uint64(4 * STAMP_WORDS) + np.uint64(self._offset_bytes)
        if (mask := machine.active & (cursor < self.room)).any():
            now = _stand_in(cursor + np.uint32(self.place * self.tracks), self.tracks)
            is_named = self.after_barrier or not self.place
            _store_words(machine, address, (now, np.array(self.span + 1)) if is_named else (now,), mask)
        return (cursor + np.uint32(self._advance),)

    def __str__(self) -> str:
        return f"{self.name}[{self.span}]"


@frozen
class Mark(_Timing):
    """`(address, word)`: write the clock, `word` and the time, at the start of a track or at its stop."""

    tracks: Tracks
    stops: bool
    name = "mark"
    text = (
        "{ .reg .b32 now, low, high; .reg .b64 time; mov.u64 time, %%globaltimer; mov.u32 now, %%clock; "
        "mov.b64 {low, high}, time; st.global.v4.u32 [%0], {now, %1, low, high}; }"
    )
    constraints = ("l", "r")

    def execute(self, machine: Machine, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Array]:
        address, word = inputs
        now = _stand_in(word, self.tracks.count) if self.stops else np.array(_STAND_IN_START, np.uint64)
        _store_words(machine, address, (now, word, now, now >> np.uint64(32)), machine.active)
        return ()

    def __str__(self) -> str:
        return f"{self.name}[{'stop' if self.stops else 'start'}]"


@frozen
class MarkEnd(_Timing):
    """`(ends)`: raise the 64-bit time that belongs to this multiprocessor to the present."""

    name = "mark_end"
    text = (
        f"{{ .reg .b32 sm; .reg .b64 time, at; mov.u32 sm, %%smid; and.b32 sm, sm, {ENDS - 1}; "
        "mad.wide.u32 at, sm, 8, %0; mov.u64 time, %%globaltimer; red.relaxed.gpu.global.max.u64 [at], time; }"
    )
    constraints = ("l",)

    def execute(self, machine: Machine, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Array]:
        now = np.array(_STAND_IN_START, np.uint64)
        machine.atomic("global", inputs[0], now.dtype, exchange, now, mask=machine.active)
        return ()


def tracks_of(kernel: ir.Kernel) -> Tracks:
    """The layout of the buffer of a launch of a timed build."""
    calls = (stmt.instruction for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Call))
    return next(each.tracks for each in calls if isinstance(each, Mark))
