"""Where a kernel runs, and the ways to spell that."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from glasstile.diagnostics import CompileError
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.chips import CHIPS, RELATIVES, Chip

PLATFORMS = {"nvidia": "cuda", "amd": "hip"}
_DEFAULT_CHIPS = {"hip": CHIPS["gfx942"]}
_KINDS = {
    **{kind: kind for kind in ("auto", "sim", "cuda", "hip")},
    **{"cutedsl": "cuda", "nvptx": "cuda", "rocm": "hip"},
    **{"c": "sim", "cpu": "sim", "llvm": "sim"},
}


@frozen
class Target:
    """`kind` is `auto`, `sim`, `cuda` or `hip`. A GPU target without a chip takes that of the GPU at hand."""

    kind: str
    chip: Chip | None = None

    def __str__(self) -> str:
        return f"{self.kind}:{self.chip}" if self.chip else self.kind

    @property
    def is_gpu(self) -> bool:
        return self.kind in ("cuda", "hip")

    @property
    def default_chip(self) -> Chip:
        """The chip whose code is shown when no GPU decides."""
        return self.chip or _DEFAULT_CHIPS.get(self.kind, CHIPS["sm_90a"])


def chip_named(name: str) -> Chip | None:
    """The chip for the architecture `name`. One newer than our tables gets the least that a recent chip has."""
    if name in ("sm_90", "sm_90a"):
        return CHIPS["sm_90a"]
    if recent := re.fullmatch(r"(sm_[12]\d\d)[af]?", name):
        known = CHIPS | RELATIVES
        return known.get(name) or known.get(recent[1]) or replace(CHIPS["sm_120"], name=recent[1])
    return CHIPS.get(name) or RELATIVES.get(name)


def _unknown(spelling: Any, problem: str) -> CompileError:
    return CompileError(
        "target",
        f"{spelling!r} is not a target: {problem}",
        notes=[f"chips: {', '.join(CHIPS | RELATIVES)}"],
        fix='use "auto", "sim", "cuda" or "hip", or name a chip as in "sim:sm_80" or "cuda:sm_90a"',
    )


def _kind_and_chip(spelling: Any) -> tuple[str, str | None]:
    """Ours are `kind:chip`. TileLang's are `kind -arch=chip`, `kind -mcpu=chip`, or a mapping with those keys."""
    if isinstance(spelling, str) and spelling.lstrip().startswith("{"):
        try:
            spelling = json.loads(spelling)
        except ValueError:
            raise _unknown(spelling, "it is not valid JSON") from None
    if isinstance(spelling, Mapping):
        chip = spelling.get("arch") or spelling.get("mcpu")
        return str(spelling.get("kind")), chip and str(chip)
    if not isinstance(spelling, str):
        raise _unknown(spelling, "it is not a string")
    head, _, rest = spelling.strip().lower().partition(" ")
    kind, colon, chip = head.partition(":")
    option = re.search(r"-(?:arch|mcpu)[= ](\S+)", rest)
    return kind, chip if colon else option and option[1]


def parse_target(spelling: Any) -> Target:
    if isinstance(spelling, Target):
        return spelling
    word, chip_name = _kind_and_chip("auto" if spelling is None else spelling)
    kind = _KINDS.get(word)
    if kind is None:
        raise _unknown(spelling, f"nothing is called `{word}`")
    if kind == "auto" and chip_name is None:
        chosen = os.environ.get("GLASSTILE_TARGET", "").strip()
        if chosen.lower() in ("", "auto"):
            return Target(kind)
        try:
            return parse_target(chosen)
        except CompileError as error:
            error.notes.append("it comes from GLASSTILE_TARGET")
            raise
    if chip_name is None or (kind == "sim" and word != "sim"):
        return Target(kind)
    chip = chip_named(chip_name.partition(":")[0])  # AMD appends features, as in gfx942:xnack-
    if chip is None and chip_name.isdigit():
        raise _unknown(spelling, f'a kernel runs on the GPU that holds its tensors, so write "{kind}"')
    if chip is None:
        raise _unknown(spelling, f"there is no chip `{chip_name}`")
    if kind not in ("sim", PLATFORMS[chip.vendor]):
        raise _unknown(spelling, f"{chip} is a chip for `{PLATFORMS[chip.vendor]}`")
    return Target(kind, chip)
