"""The `check` of every example and every regression case, on every target.

A module that sets `NEEDS` to a chip feature is refused, at one of its own lines, by the chips without it. One that
sets `SHARED_BYTES` is refused by the chips with less.
"""

import runpy
from pathlib import Path

import pytest

import glasstile as gt
from glasstile.runtime import devices
from glasstile.runtime.targets import parse_target

ROOT = Path(__file__).parents[1]
PROGRAMS = [
    path
    for folder in ("examples", "tests/cases")
    for path in sorted((ROOT / folder).rglob("*.py"))
    if "\ndef check(" in path.read_text("utf-8")
]


def chip_of(spelling):
    target = parse_target(spelling)
    device = devices.current(target.kind) if target.is_gpu and not target.chip else None
    return device.chip if device else target.default_chip


@pytest.mark.also_on("sim:gfx942", "sim:gfx90a")
@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_check(path, target, monkeypatch):
    monkeypatch.syspath_prepend(path.parent)
    module = runpy.run_path(str(path))
    chip = chip_of(target)
    has_feature = "NEEDS" not in module or chip.has(module["NEEDS"])
    if has_feature and module.get("SHARED_BYTES", 0) <= chip.shared_bytes_per_block:
        module["check"](target)
    else:
        with pytest.raises(gt.CompileError) as caught:
            module["check"](target)
        assert str(path) in [file for file, _ in caught.value.locations]
