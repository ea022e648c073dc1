"""Dumps and observers: what a compile shows while it runs."""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glasstile import ir
from glasstile.diagnostics import CompileError
from glasstile.diagnostics.notices import notice
from glasstile.isa.chips import CHIPS
from glasstile.kernels.compile import diffs, edits, listings
from glasstile.kernels.compile.build import Build
from glasstile.kernels.compile.hooks import Hooks, call_hook
from glasstile.kernels.compile.options import nearest
from glasstile.kernels.compile.stages import DEVICE_STAGES, stage_names, stage_text
from glasstile.runtime.signature import UNSHARED

if TYPE_CHECKING:
    from glasstile.kernels.kernel import JITKernel

# What is said about a build once it is lowered for a chip. `timing` is last, so that it covers the others' work.
LISTINGS: dict[str, Callable[[Build], str]] = {
    "layouts": listings.layouts,
    "sync_map": listings.sync_map,
    "bank_conflict": listings.bank_conflict,
    "resources": listings.resources,
    "remarks": listings.remarks,
    "timing": listings.timing,
}
_DEVICE_STAGES = tuple(dict.fromkeys(stage for stages in DEVICE_STAGES.values() for stage in stages))
_SUFFIXES = {"ptx": "ptx", "sass": "sass", "amdgcn": "s", "lower_diff": "diff", "host": "c"}
_numbering = threading.Lock()


def known_words(hooks: Hooks) -> list[str]:
    from glasstile import pipeline

    passes = [each for chip in CHIPS.values() for each in pipeline.passes_for(chip)]
    names = dict.fromkeys(each.name for each in (*passes, *(one.added for one in hooks.insertions)))
    return ["all", "lower_verbose", "lower_diff", *LISTINGS, "host", "traced", *names, *_DEVICE_STAGES]


def parse(dump: Any, hooks: Hooks) -> tuple[str, ...]:
    """The words of `dump` and of `GLASSTILE_DUMP`."""
    given = [] if dump is None else [dump] if isinstance(dump, str) else dump
    if not isinstance(given, list | tuple | set | frozenset) or not all(isinstance(each, str) for each in given):
        raise CompileError("dump", f"`dump` must be a list of words, not {dump!r}")
    words = tuple(re.findall(r"[^,\s]+", ",".join([*given, os.environ.get("GLASSTILE_DUMP", "")])))
    known = known_words(hooks) if words else []
    for word in words:
        if word not in known:
            notes = [f"known words: {', '.join(known)}"]
            raise CompileError("dump", f"there is no dump word `{word}`", notes=notes, fix=nearest(word, known))
    return words


def _wants(build: Build, *words: str) -> bool:
    return any(word in build.config.dump for word in ("all", *words))


def _write_numbered(folder: Path, stem: str, suffix: str, text: str) -> None:
    """Numbers go on from the highest in the folder, so that no earlier dump, and no edit of one, is overwritten."""
    folder.mkdir(parents=True, exist_ok=True)
    numbers = (re.match(r"\d+(?=_)", name) for name in os.listdir(folder))
    number = max((int(found[0]) + 1 for found in numbers if found), default=0)
    path = folder / f"{number:04}_{stem}.{suffix}"
    path.write_text(text, "utf-8", "backslashreplace")


def _emit(build: Build, word: str, text: str, suffix: str = "txt") -> None:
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
        if _wants(build, stage, *["lower_verbose"] * is_ir):
            _emit(build, stage, text, "ir")
        if is_ir and previous and _wants(build, "lower_diff") and text != previous[-1][1]:
            diff = diffs.unified(previous[-1], (stage, text))
            _emit(build, f"lower_diff.{stage}", diff or "only the order of declarations changed", "diff")
        previous[:] = [(stage, text)]
        for observer in observers:
            call_hook(observer, stage, stage, text)

    names = stage_names(build)
    if observers or _wants(build, "lower_verbose", "lower_diff", *(set(names) - set(_DEVICE_STAGES))):
        build.watch(lambda stage, program: show(stage, ir.format_program(program), is_ir=True))
    for stage in names:
        if stage in _DEVICE_STAGES and (observers or _wants(build, stage)):
            show(stage, stage_text(build, stage), is_ir=False)


def finish(kernel: JITKernel) -> None:
    """The dumps that are not stages of the target. Under `"sim"`, those that need a chip describe the kernel's."""
    for (_, variant), shown in zip(kernel.variants, kernel.builds):
        words = variant.config.dump
        if not words:
            return
        for word in dict.fromkeys(words):
            if word in stage_names(variant.build()) and word not in stage_names(shown):
                _emit(variant.build(), word, stage_text(variant.build(), word), "ir")
            elif word not in ("all", "lower_verbose", "lower_diff", "host", *LISTINGS, *stage_names(shown)):
                notice(f"there is no stage `{word}` for {kernel.chip}")
        for word, listing in LISTINGS.items():
            if _wants(shown, word):
                build = shown if word in ("remarks", "timing") else variant.build()
                _emit(build, word, listing(build))
    if _wants(kernel.builds[0], "host"):
        _emit(kernel.variants[0][1].build(), "host", kernel.get_host_source())
