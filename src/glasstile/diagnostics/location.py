"""A place in the user's source."""

from __future__ import annotations

import linecache
import os
from typing import NamedTuple


class Location(NamedTuple):
    """A `(file, line)` pair. Lines count from 1."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    @property
    def text(self) -> str:
        """The line itself without its indentation, or nothing where Python keeps no source."""
        return linecache.getline(self.file, self.line).strip()


class CalledLocation(Location):
    """A line of a macro or a helper. It equals the plain location, and knows its `callers`, innermost first."""

    callers: tuple[Location, ...] = ()


def callers_of(where: Location) -> tuple[Location, ...]:
    return where.callers if isinstance(where, CalledLocation) else ()


NOWHERE = Location("", 0)
