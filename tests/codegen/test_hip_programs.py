"""Whole programs for AMD chips: they build, and their HIP gives the right values when it is run on the host."""

import runpy
from pathlib import Path

import pytest
from printed import run_on_host

import glasstile as gt

pytestmark = pytest.mark.clang
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("path", "multiplies"),
    [("examples/int4_matmul.py", True), ("tests/cases/tiles/reduce_odd_width.py", False)],
)
def test_the_printed_program_passes_its_check(path, multiplies, monkeypatch, tmp_path):
    compile_ = gt.compile

    def compile_for_host(func, target, **options):
        kernel = compile_(func, target=target, **options)
        assert ("v_mfma" in kernel.stages["amdgcn"]) == multiplies
        variant = kernel.variants[0][1]

        def call(*arrays):
            sizes = variant.signature.bind(arrays, {}).values
            run_on_host(variant.build().program, [*arrays, *(sizes[each] for each in kernel.program.scalars)], tmp_path)

        return call

    monkeypatch.setattr(gt, "compile", compile_for_host)
    runpy.run_path(str(ROOT / path))["check"]("hip:gfx942")
