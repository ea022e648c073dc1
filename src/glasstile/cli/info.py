"""`glasstile info`: what is installed, and what was found."""

from __future__ import annotations

import os
import platform
import sys

import numpy as np

from glasstile.diagnostics import Error
from glasstile.diagnostics.version import __version__
from glasstile.isa.chips import CHIPS
from glasstile.runtime import cache, devices, toolchains
from glasstile.runtime.targets import PLATFORMS
from glasstile.runtime.tensors import MemoryPlace


def _gpus(kind: str) -> str:
    try:
        found = [devices.device(MemoryPlace(kind, ordinal)) for ordinal in range(devices.driver(kind).device_count)]
    except Error as problem:
        return f"no GPU: {problem.message}"
    return "; ".join(f"{each}, {each.sm_count} multiprocessors" + ", unsupported" * (not each.chip) for each in found)


def describe_installation() -> str:
    sections = {
        f"glasstile {__version__}": {
            "package": os.path.dirname(os.path.dirname(__file__)),
            "Python": f"{platform.python_version()} at {sys.executable}",
            "NumPy": np.__version__,
            "chips": ", ".join(CHIPS),
            "cache": str(cache.folder()),
        },
        "toolchains": {name: found or "not found" for name, found in toolchains.available().items()},
        "GPUs": {kind: _gpus(kind) for kind in PLATFORMS.values()},
        "environment": {name: value for name, value in sorted(os.environ.items()) if name.startswith("GLASSTILE_")},
    }
    lines = []
    for title, rows in sections.items():
        lines += [title] * bool(rows) + [f"  {name:10} {value}" for name, value in rows.items()]
    return "\n".join(lines)
