"""Where an undefined value comes from, and the fault for using it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from glasstile import ir
from glasstile.diagnostics import KernelFault, Location
from glasstile.sim.engine.strand import Strand
from glasstile.sim.state.storage import BoundBuffer


class Origin(NamedTuple):
    """A read of a never-written element, at a byte of a place's storage."""

    loc: Location
    place: BoundBuffer
    offset_bytes: int

    @property
    def name(self) -> str:
        return self.place.name_at(self.offset_bytes)


class Undefined(NamedTuple):
    """A result that the hardware leaves open."""

    loc: Location
    name: str


class BadInteger(NamedTuple):
    """A result that is wrong since it has wrapped, or was divided by zero. `name` is the kind of the fault."""

    loc: Location
    name: str
    operation: str


AnyOrigin = Origin | Undefined | BadInteger
_INTEGER_FAULTS = {
    "overflow": (
        "an integer that has overflowed",
        'compute it in int64, as in `T.cast(row, "int64") * width`; to wrap on purpose, mask it with `&` or `%`',
    ),
    "division_by_zero": (
        "the result of an integer division by zero",
        "test the divisor first, or divide by `T.max(divisor, 1)`",
    ),
}


def uninitialized(strand: Strand, taint: Any, use: str, per_lane: bool = True) -> KernelFault:
    """Return the fault for a tainted value that is put to a `use` whose effect would show."""
    origin = strand.block.launch.origins[int(np.ravel(taint)[np.argmax(taint != 0)]) - 1]
    name, here = origin.name, strand.site.loc
    who = strand.describe(taint != 0 if per_lane else None)
    locations, labels = [here], [f"uses it, {who}" if who else "uses it"]
    if origin.loc != here:
        locations.append(origin.loc)
        labels.append("computes it" if isinstance(origin, BadInteger) else "reads it")
    if isinstance(origin, BadInteger):
        what, fix = _INTEGER_FAULTS[name]
        notes = [f"{origin.operation}, in block {strand.block.index}"]
        return KernelFault(name, f"{what} {use}", *locations, labels=labels, notes=notes, fix=fix)
    if isinstance(origin, Undefined):
        return KernelFault(
            "uninitialized",
            f"the result of {name} {use}",
            *locations,
            labels=labels,
            notes=[f"in block {strand.block.index}"],
            fix="give that lane a defined value, or leave its result unused",
        )
    root = origin.place.buffer.root
    notes = [f"never written: {origin.place.element(origin.offset_bytes)} in block {strand.block.index}"]
    fix = f"write all of `{name}` that is read first, "
    fix += "in an earlier launch" if root.scope is ir.Scope.GLOBAL else "as with `T.clear`"
    if root.loop is not None:
        notes.append(f"why: `{name}` is allocated in the loop at {root.loop}, and each iteration starts afresh")
        fix += ", or allocate it before the loop"
    return KernelFault(
        "uninitialized", f"a never-written element of `{name}` {use}", *locations, labels=labels, notes=notes, fix=fix
    )
