"""The words of `dump`, and the dumps that are no stage of a compile."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any

from glasstile.diagnostics import CompileError
from glasstile.diagnostics.notices import notice
from glasstile.isa.chips import CHIPS
from glasstile.kernels.compile.build import Build
from glasstile.kernels.compile.dumps import ALL_DEVICE_STAGES, emit, wants
from glasstile.kernels.compile.hooks import Hooks
from glasstile.kernels.compile.options import nearest
from glasstile.kernels.compile.stages import stage_names, stage_text
from glasstile.kernels.kernel import CompiledKernel
from glasstile.tools.inspect import listings

# What is said about a build once it is lowered for a chip. `timing` is last, so that it covers the others' work.
LISTINGS: dict[str, Callable[[Build], str]] = {
    "layouts": listings.layouts,
    "sync_map": listings.sync_map,
    "bank_conflict": listings.bank_conflict,
    "resources": listings.resources,
    "remarks": listings.remarks,
    "timing": listings.timing,
}


def known_words(hooks: Hooks) -> list[str]:
    from glasstile import pipeline

    passes = [each for chip in CHIPS.values() for each in pipeline.passes_for(chip)]
    names = dict.fromkeys(each.name for each in (*passes, *(one.added for one in hooks.insertions)))
    return ["all", "lower_verbose", "lower_diff", *LISTINGS, "host", "traced", *names, *ALL_DEVICE_STAGES]


def parse(dump: Any, hooks: Hooks) -> tuple[str, ...]:
    """Return the words of `dump` and of `GLASSTILE_DUMP`."""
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


def finish(kernel: CompiledKernel) -> None:
    """Return the dumps that are not stages of the target.

    Under `"sim"`, those that need a chip describe the kernel's.
    """
    for (_, variant), shown in zip(kernel.variants, kernel.builds):
        words = variant.config.dump
        if not words:
            return
        for word in dict.fromkeys(words):
            if word in stage_names(variant.build()) and word not in stage_names(shown):
                emit(variant.build(), word, stage_text(variant.build(), word), "ir")
            elif word not in ("all", "lower_verbose", "lower_diff", "host", *LISTINGS, *stage_names(shown)):
                notice(f"there is no stage `{word}` for {kernel.chip}")
        for word, listing in LISTINGS.items():
            if wants(shown, word):
                build = shown if word == "timing" else variant.build()
                emit(build, word, listing(build))
    if wants(kernel.builds[0], "host"):
        from glasstile.kernels import export

        emit(kernel.variants[0][1].build(), "host", export.host_source(kernel))
