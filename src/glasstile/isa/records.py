"""How a kernel tells the host what it prints and which assertion failed.

A thread writes *records* of 32-bit words to a log, each by itself and in any order:

    site and thread | block x, y, z | chunk and flags | keys | up to `CHUNK_WORDS` words of values

The keys are the counts of the enclosing loops and a slice's run-time bounds. With the site they tell where in the
program's own order a record belongs, so the host can sort and join records whatever the schedule was.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from glasstile import ir
from glasstile.diagnostics import KernelFault, Location
from glasstile.diagnostics.frozen import frozen
from glasstile.ir.stmt import node
from glasstile.isa.extern import Builtin
from glasstile.isa.machine import Array, Immediate, Machine
from glasstile.layout import Digit, Layout

WHO, BLOCK, CHUNK, KEYS = 0, slice(1, 4), 4, 5  # positions in a record
THREAD_BITS = 12  # of `WHO`, below the site's number
NO_THREAD = (1 << THREAD_BITS) - 1  # in a parallel loop whose iterations have no threads yet
CHUNK_WORDS = 8  # the low bits of `CHUNK` flag the words that hold no value
OPENS = 1 << CHUNK_WORDS  # flags one record of each print, so that prints can be counted where records find no room
CHUNK_SHIFT = CHUNK_WORDS + 1
MOST_ELEMENTS = 1 << 22  # of one printed tile

# The log starts with these 64-bit counters. Then come `FAILURES_BYTES` for assertions, and then the prints.
COUNTERS = ("room", "records", "lost", "failures", "earliest")
FAILURES_BYTES = 1 << 20
LOG = ir.Buffer("print_log", ir.UINT64, (len(COUNTERS),), ir.Scope.GLOBAL)


def words_of(dtype: ir.DType) -> int:
    return ir.ceildiv(dtype.bits, 32)


@frozen
class Field:
    """A run-time scalar in a line of text, and its format specification."""

    dtype: ir.DType
    spec: str = ""


@frozen
class Tile:
    """A printed box of a buffer.

    origin       A number, or the type in which that coordinate is among the keys.
    extents      Likewise.
    axes         The dimensions that the user sees.
    spec         The format specification of its elements.
    narrow       The name of their 4-bit type, if any. Then each element of a global buffer is a pair of them.
    steps        A fragment's strides, which place its elements in the root that `holders` describes.
    holders      The arguments of that root's `Layout`, where it matters.
    slots        Set if each thread records these slots of its own. Otherwise the chunks run over the box row by row.
    writers      How many threads are sure to record their `slots`.
    banks        For each element of a whole shared buffer, the character `"0"` plus its bank.
    arrangement  The layout in words, if it was asked for.
    """

    name: str
    dtype: ir.DType
    scope: str
    origin: tuple[int | ir.DType, ...]
    extents: tuple[int | ir.DType, ...]
    axes: tuple[int, ...]
    shape: tuple[int, ...] = ()
    spec: str = ""
    narrow: str = ""
    has_values: bool = True
    steps: tuple[int, ...] = ()
    holders: tuple[Any, ...] | None = None
    slots: tuple[int, ...] | None = None
    writers: int = 1
    banks: str = ""
    arrangement: str = ""

    @property
    def box(self) -> tuple[int | ir.DType, ...]:
        return *self.origin, *self.extents

    @property
    def layout(self) -> Layout | None:
        if self.holders is None:
            return None
        shape, dims, threads, first = self.holders
        return Layout(shape, [[Digit(*digit) for digit in digits] for digits in dims], threads, first)


@frozen
class Site:
    """One print or assertion, and what the host needs to read its records.

    position  Its rank among the statements of the whole program.
    loops     For each count among the keys, the position of its loop and, for a parallel loop, the variable's name.
    """

    loc: Location
    launch: int
    position: int
    loops: tuple[tuple[int, str], ...] = ()
    message: str = ""
    parts: tuple[str | Field, ...] = ()
    tile: Tile | None = None
    only_layout: bool = False
    is_assertion: bool = False
    number: int = 0

    def __repr__(self) -> str:
        return f"#{self.position}"

    @property
    def in_parallel(self) -> bool:
        return any(name for _, name in self.loops)

    @property
    def per_thread(self) -> bool:
        """Whether each thread's records are a print of their own."""
        return not self.in_parallel and (self.tile is None or self.tile.scope == ir.Scope.LOCAL.value)

    @property
    def fields(self) -> list[Field]:
        return [each for each in self.parts if isinstance(each, Field)]

    @property
    def least_records(self) -> int:
        """A print of which the log has fewer was cut short."""
        tile = self.tile
        if tile is None:
            return ir.ceildiv(sum(words_of(each.dtype) for each in self.fields), CHUNK_WORDS)
        size = math.prod(0 if isinstance(each, ir.DType) else each for each in tile.extents)
        count = size * tile.has_values if tile.slots is None else len(tile.slots)
        return ir.ceildiv(count * words_of(tile.dtype), CHUNK_WORDS) * tile.writers

    @property
    def first_value(self) -> int:
        """The position in a record where the keys end."""
        box = self.tile.box if self.tile else ()
        return KEYS + len(self.loops) + sum(words_of(each) for each in box if isinstance(each, ir.DType))


@frozen
class Record(Builtin, Immediate):
    """`([log], words...)`: append one record of `count` words. It changes nothing that the kernel can see.

    The log and the `width` of all the program's records come last of all the passes, so that no other has to tell
    the log from the user's tensors. Where the log is null, a print does nothing and a failed assertion traps.
    """

    site: Site
    count: int
    width: int = 0
    name = "record"

    @property
    def template(self) -> str:  # type: ignore[override]
        operands = ", ".join(f"{{{position}}}" for position in range(self.count + 1))
        return f"gt_record_{'failure' if self.site.is_assertion else 'print'}<{self.width}>({operands});"

    def modes(self, position: int) -> tuple[ir.Mode, ...]:
        return ()

    def execute(self, machine: Machine, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Array]:
        return ()

    def __str__(self) -> str:
        subject = self.site.message or (self.site.tile.name if self.site.tile else "")
        return f"record_{'failure' if self.site.is_assertion else 'print'}[{subject!r}]"


@frozen
class Precondition(Immediate):
    """`(condition, the message's scalars...)`: an assertion on sizes, which the host checks before any launch."""

    site: Site
    name = "checked_by_host"

    def execute(self, machine: Machine, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Array]:
        if not inputs[0].all():
            machine.fault("assertion", failure_text(self.site.message))
        return ()


def record_of(stmt: ir.Stmt) -> Record | None:
    return stmt.instruction if isinstance(stmt, ir.Call) and isinstance(stmt.instruction, Record) else None


def records_in(program: ir.Program) -> list[Record]:
    return [found for kernel in program.kernels for stmt in ir.walk(kernel.body) if (found := record_of(stmt))]


@frozen
class LogFormat:
    """What the host needs to read a program's log: its sites, and the words in each record."""

    sites: tuple[Site, ...]
    width: int

    @staticmethod
    def of(program: ir.Program) -> LogFormat | None:
        found = records_in(program)
        sites = tuple({each.site.number: each.site for each in found}.values())
        return LogFormat(sites, max(each.count for each in found)) if found else None

    @property
    def has_prints(self) -> bool:
        return not all(site.is_assertion for site in self.sites)


class Log(NamedTuple):
    """What a launch left: `[record, word]` for prints and for assertions, and the prints that found no room."""

    records: Array
    failures: Array
    lost: int = 0
    overflowed: bool = False


@node
class DebugPrint(ir.Print):
    """A `Print` that knows its `site` and the `counts` of the loops around it, once it has been numbered.

    axes       The dimensions of `region` that were written as slices.
    specs      The format specification of each of `values`, or of the elements of `region`.
    narrow     As in `Tile`.
    detached   It does not count as a read of `region`.
    unwritten  Nothing can have written `region` yet.
    """

    axes: tuple[int, ...] | None = None
    specs: tuple[str, ...] = ()
    narrow: str = ""
    site: Site | None = None
    counts: tuple[ir.Expr, ...] = ()
    detached: bool = False
    unwritten: bool = False

    def effects(self) -> tuple[ir.Effect, ...]:
        return () if self.region is None or self.detached else (self.region.effect(ir.Mode.READ),)


@node
class DebugAssert(ir.Assert):
    """Likewise for an `Assert`. With `values`, they are its message."""

    values: tuple[ir.Expr | str, ...] = ()
    specs: tuple[str, ...] = ()
    site: Site | None = None
    counts: tuple[ir.Expr, ...] = ()


@node
class DebugBreakpoint(ir.Breakpoint):
    """A `Breakpoint` that counts as a read of shared memory only. `tiles` describes each region among its values.

    Once layouts are known, a fragment is represented by one of its elements, which follows it into the registers.
    """

    tiles: tuple[Tile | None, ...] = ()

    def effects(self) -> tuple[ir.Effect, ...]:
        return tuple(each for each in super().effects() if each.buffer.scope is ir.Scope.SHARED)


def failure_text(message: str) -> str:
    return "assertion failed" + f": {message}" * bool(message)


def failure(site: Site, record: Array, message: str) -> KernelFault:
    """Return the error for an assertion's record. It has the `block`, and the `thread` where one is known."""
    block, thread = tuple(record[BLOCK].tolist()), int(record[WHO]) & NO_THREAD
    counts = list(zip(site.loops, record[KEYS:].tolist()))
    serial, parallel = ([str(n) for (_, name), n in counts if bool(name) is wanted] for wanted in (False, True))
    label = [f"iteration {serial[0] if len(serial) == 1 else '(' + ', '.join(serial) + ')'}"] if serial else []
    label += [f"parallel index ({', '.join(parallel)})"] * bool(parallel) + [f"thread {thread}"] * (thread != NO_THREAD)
    fault = KernelFault(
        "assertion", failure_text(message), site.loc, labels=[", ".join(label)], notes=[f"in block {block}"]
    )
    fault.__dict__.update(block=block, thread=None if thread == NO_THREAD else thread)
    return fault


def values_in(words: Array, dtype: ir.DType) -> Array:
    """Decode the values that a kernel has turned into words along the last axis."""
    if dtype.bits == 64:
        return np.ascontiguousarray(words).view(dtype.numpy)
    return words != 0 if dtype == ir.BOOL else words.astype(f"u{dtype.bytes}").view(dtype.numpy)
