"""Finds the entries that release 0.1.0 stored.

Their keys are digests of that release's IR text and of the reference's bytecode. Where both are still the same, the key
is computed again. Elsewhere an entry is known by its texts: the kernel, its tensors, the GPU and the winner.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any

from glasstile.autotuner.digests import digest
from glasstile.autotuner.settings import Settings
from glasstile.autotuner.store import Entry

_DEFAULT_TOLERANCE = 0.01
_TARGETS = {  # that release compiled for a relative of these chips
    **dict.fromkeys(("cuda:sm_87", "cuda:sm_88"), "cuda:sm_86"),
    **dict.fromkeys(("cuda:sm_101", "cuda:sm_103", "cuda:sm_110"), "cuda:sm_100"),
    **dict.fromkeys(("cuda:sm_100a", "cuda:sm_101a", "cuda:sm_103a", "cuda:sm_110a"), "cuda:sm_100"),
    **dict.fromkeys(("cuda:sm_121", "cuda:sm_120a", "cuda:sm_121a"), "cuda:sm_120"),
}


def _fingerprint(value: Any, depth: int = 4) -> Any:
    """Stored keys were made by this, so it must not change."""
    if isinstance(value, int | float | str | bytes | None):
        return value
    if isinstance(value, tuple):
        parts = list(value)
    elif isinstance(value, partial):
        parts = [value.func, value.args, *sorted(value.keywords.items())]
    elif isinstance(value, CodeType):
        parts = [value.co_code, *value.co_names, *value.co_consts]
    elif isinstance(getattr(value, "__code__", None), CodeType):
        parts = [value.__code__, value.__defaults__, *(value.__kwdefaults__ or {}).items()]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # the variable has no value yet
                parts.append(cell.cell_contents)
    else:
        return getattr(value, "__name__", type(value).__name__)
    return [_fingerprint(each, depth - 1) for each in parts] if depth else None


def key(first_program: str, conditions: Sequence[Any], settings: Settings) -> str:
    """`conditions` are the configurations, the options, the sizes, the given shapes and the site."""
    tolerances = (settings.rtol, settings.atol, settings.max_mismatched_ratio)
    checks = settings.reference and (
        *map(_fingerprint, (settings.reference, settings.manual_check_prog)),
        tuple(_DEFAULT_TOLERANCE if each is None else each for each in tolerances),
    )
    *rest, (target, gpu) = conditions
    return digest(first_program, *rest, (_TARGETS.get(target, target), gpu), checks)


def _tensors(shown: str) -> list[str]:
    return re.findall(r"\w+\[[\d, ]*\]", shown)


def by_texts(
    entries: Mapping[str, Entry], arguments: Callable[[int], str], program: Callable[[int], str]
) -> list[Entry]:
    """Of a kernel's `entries` for one GPU, those of that release that may be meant.

    `arguments` and `program` give an entry's `sizes` and `program` for the configuration at an index. Each entry
    stands in for one search only, so that a later edit of the kernel or of its options is tuned again.
    """
    old = [entry for name, entry in entries.items() if "-" not in name]
    taken = [(entry.latency_ms, _tensors(entry.sizes)) for name, entry in entries.items() if "-" in name]
    free = [entry for entry in old if (entry.latency_ms, _tensors(entry.sizes)) not in taken]
    fitting = [entry for entry in free if _tensors(entry.sizes) == _tensors(arguments(entry.index))]
    return [entry for entry in fitting if entry.program == program(entry.index)] or fitting
