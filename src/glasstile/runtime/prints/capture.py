"""Where a call's prints go: to `sys.stdout`, or into the list of a `gt.capture()`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from html import escape
from itertools import islice
from numbers import Integral

from glasstile.diagnostics import ArgumentError
from glasstile.diagnostics.notices import notice
from glasstile.isa.records import Log, LogFormat
from glasstile.runtime.prints.printed import Printed
from glasstile.runtime.prints.records import Reading

LIMIT, BYTES = "GLASSTILE_PRINT_LIMIT", "GLASSTILE_PRINT_BYTES"
_DEFAULTS = {LIMIT: 50_000, BYTES: 64 << 20}
_MOST_DISPLAYED = 20


def _setting(name: str) -> int:
    text = os.environ.get(name, "").strip() or str(_DEFAULTS[name])
    if not (text.isascii() and text.isdigit()):
        raise ArgumentError("option", f"{name} must be a whole number, not {text!r}", fix=f"unset {name}")
    return int(text)


class Prints(list[Printed]):
    """What the calls in a `gt.capture()` printed. `dropped` counts the prints beyond the limit."""

    def __init__(self, limit: int | None) -> None:
        super().__init__()
        self.limit, self.dropped = limit, 0

    def __str__(self) -> str:
        return "".join(f"{each}\n" for each in self)

    def _repr_html_(self) -> str:
        parts = [each._repr_html_() or f"<pre>{escape(str(each))}</pre>" for each in self[:_MOST_DISPLAYED]]
        rest = len(self) - len(parts)
        return "".join(parts) + f"<pre>and {rest} more</pre>" * bool(rest)


_captured: ContextVar[Prints | None] = ContextVar("captured", default=None)


@contextmanager
def capture(limit: int | None = None) -> Iterator[Prints]:
    """Collect, in place of printing, what the kernels that this thread calls print. `limit` is for each call."""
    if limit is not None and (isinstance(limit, bool) or not isinstance(limit, Integral) or limit < 0):
        raise ArgumentError("option", f"`limit` must be a whole number, not {limit!r}")
    prints = Prints(limit)
    token = _captured.set(prints)
    try:
        yield prints
    finally:
        _captured.reset(token)


class Output:
    """The prints of one call. `room` is the number of records that the log of each launch has to hold."""

    def __init__(self, log: LogFormat) -> None:
        self._sites, self._captured = log.sites, _captured.get()
        given = None if self._captured is None else self._captured.limit
        self._left = self._limit = _setting(LIMIT) if given is None else int(given)
        self._dropped, self._overflowed = 0, False
        self.room = _setting(BYTES) // (4 * log.width) if log.has_prints else 0

    def deliver(self, log: Log) -> None:
        """Raises a failed assertion, after the prints that precede it."""
        if not len(log.records) and not len(log.failures) and not log.overflowed:
            return
        reading = Reading(self._sites, log)
        kept = list(islice(reading, self._left))
        self._left -= len(kept)
        self._dropped += len(reading) - len(kept) + reading.cut_short + log.lost
        self._overflowed |= log.overflowed
        if self._captured is None:
            _write("".join(f"{each}\n" for each in kept))
        else:
            self._captured.extend(kept)
        if reading.fault:
            raise reading.fault from None

    def __enter__(self) -> Output:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._dropped and not self._overflowed:
            return
        message = f"{self._dropped} more prints are left out: the limit is {self._limit} for a call ({LIMIT})"
        if self._overflowed:
            message = (
                f"about {self._dropped} more prints are left out, earlier ones too: the limits are {self._limit} for a"
                f" call ({LIMIT}) and {_setting(BYTES)} bytes for a launch ({BYTES}); select with `block=` or a slice"
            )
        if self._captured is None:
            _write(f"glasstile: {message}\n")
        else:
            self._captured.dropped += self._dropped
            notice(message)


def _write(text: str) -> None:
    """In one piece, so that the calls of several threads do not mix."""
    if text and sys.stdout is not None:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
