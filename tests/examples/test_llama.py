"""The versions of examples/llama agree, its counters need what the manual says, and its benchmark's peer is right."""

import runpy
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T

ROOT = Path(__file__).parents[2]
TINY = {"hidden": 32, "layers": 1, "heads": 2, "kv_heads": 1, "head_dim": 16, "mlp": 16, "vocab": 24}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "llama")
    return import_module("generate")


def test_one_kernel_chooses_the_tokens_of_six_launches(example, monkeypatch):
    monkeypatch.setattr("decode_step.MOST_MERGED", 0)
    example.check("sim", [{"rows": 8}, {"blocks": 3}])


def test_the_tilings_of_a_wide_model_give_the_same_logits(example, monkeypatch):
    for module in ("products", "decode_step"):
        monkeypatch.setattr(f"{module}.is_narrow", lambda config: False)
    example.check("sim")


def test_one_kernel_is_clean_on_hopper_with_its_blocks_shuffled(example, monkeypatch):
    monkeypatch.setattr("one_kernel.CHUNK", 320)  # so that the ring of weights wraps
    example.check("sim:sm_90a", [{"blocks": 3, "sim": gt.SimOptions(seed=1)}])


def step(example, blocks, **options):
    config = example.Config(**TINY)
    model = example.Model(
        config, example.pack(config, example.random_weights(config)), 64, "sim", blocks=blocks, **options
    )
    model.step()


@T.macro
def relaxed_signal(Counters, phase):
    T.sync_threads()
    if T.get_thread_binding() == 0:
        T.atomic_add(Counters[phase, 0], 1)


def test_a_counter_without_release_is_a_race(example, monkeypatch):
    monkeypatch.setattr("one_kernel.signal", relaxed_signal)
    with pytest.raises(gt.KernelFault) as caught:
        step(example, 2)
    assert caught.value.kind == "race"


def test_more_blocks_than_can_be_resident_are_refused(example):
    with pytest.raises(gt.Error, match=r"resident|at once"):
        step(example, 9, sim=gt.SimOptions(sm_count=1))


def test_the_benchmarks_peer_takes_the_same_step(example):
    torch, benchmark = pytest.importorskip("torch"), runpy.run_path(str(ROOT / "benchmarks" / "llama.py"))

    def place(array):
        return torch.tensor(array.astype(np.float32)).bfloat16() if array.itemsize == 2 else torch.tensor(array)

    config = example.Config(**TINY)
    model = benchmark["prepared"](config, benchmark["drawn_in_torch"](config, "cpu"), "sim", place)
    expected = benchmark["step_in_torch"](config, model, torch.float32)()
    after = int(model.token), int(model.pos)
    benchmark["rewind"](model)
    model.step()
    torch.testing.assert_close(model.logits, expected, atol=0.03, rtol=0)
    assert (int(model.token), int(model.pos)) == after
