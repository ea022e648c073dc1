"""Keeps Python's cycle collector out of a compile.

The passes make many objects that live until their end. The collector would walk over them again and again, and over
all else that the process holds, such as PyTorch, only to find them alive.
"""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_pausing: set[int] = set()  # the threads that have switched it off


@contextmanager
def paused() -> Iterator[None]:
    """Only a block that finds the collector on pauses it, so threads that overlap cannot keep it off for ever."""
    if not gc.isenabled():
        yield
        return
    thread = threading.get_ident()
    try:
        _pausing.add(thread)
        gc.disable()
        yield
    finally:
        gc.enable()
        _pausing.discard(thread)


def _in_child() -> None:
    """A forked child lacks the thread that would end the pause, or may never leave the block."""
    if _pausing:
        _pausing.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
