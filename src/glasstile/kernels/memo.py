"""The bounded tables in which functions keep their kernels, and the part of each key that is no argument."""

from __future__ import annotations

import os
import threading
from collections.abc import Hashable
from typing import Any

from glasstile.kernels.compile.hooks import active_hooks

_REMEMBERED = 1024  # entries in each table; the oldest makes room
# `os.environ.get` takes about as long as a launch, so every call reads the dictionary behind it.
ENVIRONMENT = vars(os.environ)["_data"]
_VARIABLES = tuple(map(os.environ.encodekey, ("GLASSTILE_TARGET", "GLASSTILE_DUMP", "GLASSTILE_EDIT_DIR")))
_storing = threading.Lock()


def remember(table: dict[Any, Any], key: Hashable, value: Any) -> Any:
    with _storing:
        if len(table) >= _REMEMBERED:
            del table[next(iter(table))]
        table[key] = value
    return value


def surroundings() -> Hashable:
    """What changes a compile without being an argument of it."""
    return active_hooks(), *map(ENVIRONMENT.get, _VARIABLES)
