"""The examples as scripts, and their code for Hopper at real sizes. tests/test_programs.py runs each one's `check`."""

import re
import runpy
from importlib import import_module
from pathlib import Path

import pytest

import glasstile as gt

EXAMPLES = Path(__file__).parents[2] / "examples"
REAL_SIZES = {  # of the examples that come closest to the limit on registers
    "attention_backward.attention_backward": (4, 16, 4096, 128, True),
    "fp8_attention.fp8_attention": (4, 16, 4096, 128, True),
    "fp8_block_scaled.fp8_block_scaled": (4096, 8192, 8192),
    "linear_attention.linear_attention": (4, 16, 4096, 128),
    "matmul_epilogue.matmul_epilogue": (4096, 4096, 4096),
    "mla_decode.mla_decode": (64, 128, 8192),
}


@pytest.fixture(autouse=True)
def beside_the_examples(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setenv("GLASSTILE_TUNING_FILE", str(tmp_path / "tuning.json"))


def test_the_index_links_every_example():
    linked = re.findall(r"\]\((\w+\.py)\)", (EXAMPLES / "README.md").read_text("utf-8"))
    assert set(linked) == {path.name for path in EXAMPLES.glob("*.py")}


@pytest.mark.parametrize("name", REAL_SIZES)
def test_the_default_tiles_fit_hopper_without_spills(name):
    module, factory = name.split(".")
    kernel = gt.compile(getattr(import_module(module), factory)(*REAL_SIZES[name]), target="cuda:sm_90a")
    assert not any(launch.spill_bytes for launch in kernel.resources)
    assert [each.message for each in kernel.remarks if each.slow and each.topic != "overlap"] == []


def test_attention_at_its_fastest_tiling_does_not_spill_without_fast_math():
    func = import_module("attention").attention(4, 32, 4096, 128, True, (128, 128), 2, 256)
    assert gt.compile(func, target="cuda:sm_90a").resources[0].spill_bytes == 0


def test_an_example_runs_as_a_script(capsys):
    runpy.run_path(str(EXAMPLES / "softmax.py"), run_name="__main__")
    assert capsys.readouterr().out == "the results match the reference\n"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_tuned_layer_serves_every_batch(device, monkeypatch):
    torch, example = pytest.importorskip("torch"), import_module("tune_matmul")
    monkeypatch.setenv("GLASSTILE_TARGET", {"cpu": "sim", "cuda": "cuda"}[device])
    layer = example.tuned_linear(64, 128, [8, 100], example.CONFIGS[:6:3], workers=1)
    assert [trial.status for trial in layer.trials] == ["ok"] * 4
    for rows in (1, 9, 130):
        a, b = (torch.randn(count, 128, device=device).half() for count in (rows, 64))
        torch.testing.assert_close(layer(a, b).float(), a.float() @ b.float().T, rtol=1e-2, atol=5e-2)
