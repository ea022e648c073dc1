"""Dumps and observers: what a compile shows while it runs."""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from glasstile import ir
from glasstile.diagnostics import CompileError
from glasstile.kernels.compile import diffs, edits
from glasstile.kernels.compile.build import Build
from glasstile.kernels.compile.hooks import call_hook
from glasstile.kernels.compile.stages import DEVICE_STAGES, stage_names, stage_text
from glasstile.runtime.signature import UNSHARED

ALL_DEVICE_STAGES = tuple(dict.fromkeys(stage for stages in DEVICE_STAGES.values() for stage in stages))
_SUFFIXES = {"ptx": "ptx", "sass": "sass", "amdgcn": "s", "lower_diff": "diff", "host": "c"}
_numbering = threading.Lock()


def wants(build: Build, *words: str) -> bool:
    return any(word in build.config.dump for word in ("all", *words))


def _write_numbered(folder: Path, stem: str, suffix: str, text: str) -> None:
    """Numbers go on from the highest in the folder, so that no earlier dump, and no edit of one, is overwritten."""
    folder.mkdir(parents=True, exist_ok=True)
    numbers = (re.match(r"\d+(?=_)", name) for name in os.listdir(folder))
    number = max((int(found[0]) + 1 for found in numbers if found), default=0)
    path = folder / f"{number:04}_{stem}.{suffix}"
    path.write_text(text, "utf-8", "backslashreplace")


def emit(build: Build, word: str, text: str, suffix: str = "txt") -> None:
    name, text = build.traced.name, text.removesuffix("\n") + "\n"
    folder = os.environ.get("GLASSTILE_DUMP_DIR")
    if not folder:
        sys.stderr.write(f"==== {word}: {name} for {'sim' if build.case.tile_level else build.chip} ====\n{text}")
        return
    suffix = {"nvidia": "cu", "amd": "hip"}[build.chip.vendor] if word == "source" else _SUFFIXES.get(word, suffix)
    text = edits.sealed(text) if word in ("source", "ptx") else text
    try:
        with _numbering:
            _write_numbered(Path(folder), edits.file_stem(name, build.identity, word), suffix, text)
    except OSError as error:
        raise CompileError("dump", f"GLASSTILE_DUMP_DIR cannot be written: {error}") from None


def watch_late(build: Build) -> None:
    """Dump a build that a call needs, such as one for unaligned tensors. Observers see only what `gt.compile` does."""
    if build.case.unaligned or build.case.sharing != UNSHARED:
        watch(build, ())


def watch(build: Build, observers: Sequence[Callable[[str, str], Any]]) -> None:
    """Show each stage as soon as it exists, so that those before a failure are seen."""
    if not observers and not build.config.dump:
        return
    previous: list[tuple[str, str]] = []

    def show(stage: str, text: str, is_ir: bool) -> None:
        if wants(build, stage, *["lower_verbose"] * is_ir):
            emit(build, stage, text, "ir")
        if is_ir and previous and wants(build, "lower_diff") and text != previous[-1][1]:
            diff = diffs.unified(previous[-1], (stage, text))
            emit(build, f"lower_diff.{stage}", diff or "only the order of declarations changed", "diff")
        previous[:] = [(stage, text)]
        for observer in observers:
            call_hook(observer, stage, stage, text)

    names = stage_names(build)
    if observers or wants(build, "lower_verbose", "lower_diff", *(set(names) - set(ALL_DEVICE_STAGES))):
        build.watch(lambda stage, program: show(stage, ir.format_program(program), is_ir=True))
    for stage in names:
        if stage in ALL_DEVICE_STAGES and (observers or wants(build, stage)):
            show(stage, stage_text(build, stage), is_ir=False)
