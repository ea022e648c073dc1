"""Keeps glasstile usable in a child that is forked while other threads use it.

The child has only the thread that forked, so a lock that another thread held would stay held for ever. Our own locks
are released in the child. Those of NVRTC and of an import in progress are out of reach, so a fork waits for compiles.
"""

from __future__ import annotations

import os
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

_LONGEST_WAIT_S = 60  # a user's hook may itself be waiting for the thread that forks
_LOCK_TYPES = (type(threading.Lock()), type(threading.RLock()))

_changed = threading.Condition()
_depths = Counter[int]()  # by thread: how many `postponed` blocks it is in
_forking: set[int] = set()


@contextmanager
def postponed() -> Iterator[None]:
    """Make a fork by another thread wait until the `with` block ends."""
    thread = threading.get_ident()
    with _changed:
        if not _depths[thread]:
            _changed.wait_for(lambda: not _forking, _LONGEST_WAIT_S)
        _depths[thread] += 1
    try:
        yield
    finally:
        with _changed:
            _depths[thread] -= 1
            if not _depths[thread]:
                del _depths[thread]
                _changed.notify_all()


def _before() -> None:
    with _changed:
        _forking.add(threading.get_ident())
        _changed.notify_all()
        _changed.wait_for(lambda: _depths.keys() <= _forking, _LONGEST_WAIT_S)


def _in_parent() -> None:
    with _changed:
        _forking.discard(threading.get_ident())
        _changed.notify_all()


def _in_child() -> None:
    """Release the locks in a forked child.

    Before Python 3.12 each `cached_property` has a lock too, which it holds while it computes.
    """
    global _changed
    _changed = threading.Condition()
    _forking.clear()
    for thread in _depths.keys() - {threading.get_ident()}:
        del _depths[thread]
    for name, module in sys.modules.copy().items():
        for value in vars(module).values() if name.startswith("glasstile.") else ():
            if type(value) in _LOCK_TYPES:
                value._at_fork_reinit()  # as the standard library does for its own
            elif issubclass(type(value), type) and value.__module__ == name:
                for member in vars(value).values():
                    if isinstance(member, cached_property) and hasattr(member, "lock"):
                        member.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
