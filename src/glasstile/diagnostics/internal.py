"""What a user sees when glasstile itself goes wrong."""

from __future__ import annotations

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from glasstile.diagnostics.errors import CompileError, Error
from glasstile.diagnostics.location import NOWHERE, Location

REPORT_IT = "report it with this kernel; until it is mended, writing the line in another way may get round it"


def _line_in_hand(failure: BaseException) -> Location | None:
    """Return the line of the statement that the innermost frame was working on."""
    for frame, _ in reversed(list(traceback.walk_tb(failure.__traceback__))):
        where = getattr(frame.f_locals.get("stmt"), "loc", NOWHERE)
        if isinstance(where, Location) and where != NOWHERE:
            return where
    return None


@contextmanager
def our_fault(step: str, fallback: Location) -> Iterator[None]:
    """Turn every failure inside into a located error. One that nobody raised on purpose is reported as our bug."""
    try:
        yield
    except Error as error:
        if not error.locations:
            error.at(_line_in_hand(error) or fallback)
        raise
    except (MemoryError, RecursionError) as failure:
        resource = "memory" if isinstance(failure, MemoryError) else "Python's stack"
        where = _line_in_hand(failure) or fallback
        raise CompileError("limit", f"{step} ran out of {resource}", where, fix="make the program smaller") from None
    except Exception as failure:
        origin = traceback.extract_tb(failure.__traceback__)[-1]
        note = f"{type(failure).__name__} at {os.path.basename(origin.filename)}:{origin.lineno}: {failure}"
        message = f"{step} failed. This is a fault in glasstile, and not in your program"
        where = _line_in_hand(failure) or fallback
        raise CompileError("internal", message, where, notes=[note], fix=REPORT_IT) from failure
