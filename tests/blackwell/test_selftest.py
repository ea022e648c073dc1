"""A GPU that our lowerings have never run on is probed first, and gets older instructions where a probe fails."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import glasstile as gt
from glasstile import selftest
from glasstile.runtime import devices, probes

stand_in = runpy.run_path(str(Path(__file__).parents[1] / "stand_ins" / "recorder.py"))
SIMULATED = probes._START.replace("serve(*", "sys.argv[2] = sys.argv[2].replace('cuda', 'sim'); serve(*")


@pytest.fixture
def card(stand_in_gpu, monkeypatch, tmp_path):
    """Makes the stand-in a GPU of some compute capability, as a new process would find it."""
    monkeypatch.setenv("GLASSTILE_CACHE_DIR", str(tmp_path / "cache"))

    def card(capability, script=None):
        stand_in_gpu["capability"] = capability
        monkeypatch.setenv("STAND_IN_CAPABILITY", str(capability))
        monkeypatch.setattr(probes, "_START", script or probes._START)
        devices.device.cache_clear()
        return stand_in_gpu

    return card


def launched_ptx(target="cuda", trial=None):
    trial = trial or selftest.matmul((128, 128, 32), 128)
    kernel = gt.compile(trial.function, target=target)
    kernel(*trial.inputs, np.zeros_like(trial.expected))
    ((build, _),) = kernel.launcher._loaded
    return build.binary.assembly


def test_a_card_that_passes_gets_its_own_instructions_and_is_probed_once(card, capsys):
    card(120, SIMULATED)
    assert ".target sm_120a" in (ptx := launched_ptx()) and "cp.async.bulk.tensor" in ptx
    said = capsys.readouterr().err
    assert "checked on this GPU first" in said and "older instructions" not in said
    card(120, "raise SystemExit(1)")
    assert "cp.async.bulk.tensor" in launched_ptx() and not capsys.readouterr().err


def test_a_card_that_gives_wrong_results_gets_older_instructions(card, capsys):
    """The stand-in runs nothing, so the outputs of the probes keep their poison."""
    card(100)
    for target in ("cuda", "cuda:sm_100a", "cuda:sm_100"):
        assert "mma.sync" in (ptx := launched_ptx(target)) and "cp.async.bulk" not in ptx and "tcgen05" not in ptx
    assert "TMA (a copy in clusters of 1: 7680 of 7680 elements are wrong)" in capsys.readouterr().err
    gpu = card(100, "print('passed')")
    trial, before = selftest._relay(1), len(gpu.launches)
    for target in ("cuda", "cuda:sm_100a"):
        with pytest.raises(gt.CompileError, match="no TMA"):
            gt.compile(trial.function, target=target)(*trial.inputs, np.zeros_like(trial.expected))
    assert len(gpu.launches) == before and "older instructions" in capsys.readouterr().err
    assert selftest.run()
    card(100)
    assert "cp.async.bulk" in launched_ptx()


def test_a_probe_that_hangs_costs_only_its_feature(card, capsys, monkeypatch):
    card(120, "import sys, time; time.sleep(99 * (sys.argv[1] == 'setmaxnreg')); print('passed')")
    monkeypatch.setattr(probes, "TIME_LIMIT_SECONDS", 3)
    assert "cp.async.bulk" not in launched_ptx()
    assert devices.current().failed_features == {"setmaxnreg"}
    assert "a producer warp (it did not end within 3 s)" in capsys.readouterr().err


def test_a_card_that_fails_pairs_multiplies_in_single_blocks(card, capsys):
    card(100, "import sys; print('started'); print('it is wrong' if sys.argv[1] == 'tcgen05_pairs' else 'passed')")
    assert "cta_group::1" in (ptx := launched_ptx()) and "cta_group::2" not in ptx
    assert "products by pairs of blocks (it is wrong)" in capsys.readouterr().err
    card(100, "print('passed')")
    assert selftest.run()
    card(100)
    assert "cta_group::2" in launched_ptx()


@pytest.mark.parametrize(("version", "bits"), [(13010, [0, 1, 0]), (13020, [1, 1, 1])])
def test_the_map_of_a_small_tensor_is_mended_for_older_drivers(card, version, bits):
    gpu, trial = card(120, "print('passed')"), selftest.matmul((128, 64, 64), 128, tiles=4)
    gpu["version"], gpu.parameters = version, [stand_in["TensorMap"]] * 3
    gt.compile(trial.function, target="cuda")(*trial.inputs, np.zeros_like(trial.expected))
    assert [each.extents[0] >> 21 for each in gpu.launches[-1].arguments] == bits


@pytest.mark.parametrize(("capability", "feature"), [(120, "scaled_mma"), (100, "scaled_tcgen05"), (90, None)])
def test_block_scales_are_converted_where_their_probe_fails_or_the_gpu_lacks_them(card, capability, feature):
    card(capability, f"import sys; print('started'); print('it is wrong' if sys.argv[1] == {feature!r} else 'passed')")
    trial = selftest._block_scaled("float4_e2m1fn", "float4_e2m1fn", 16, 16)
    ptx = launched_ptx("cuda" if feature else "cuda:sm_120a", trial)
    assert ".block_scale." not in ptx and "bf16" in ptx and ("tcgen05.mma" in ptx) == (capability == 100)


def test_a_probe_that_never_reached_the_gpu_is_tried_again(card):
    card(120, "raise SystemExit('the GPU is busy')")
    assert "tma" in devices.current().failed_features
    card(120, "print('passed')")
    assert not devices.current().failed_features


def test_lowerings_that_have_run_on_hardware_are_not_probed(card, capsys):
    card(90, "raise SystemExit(1)")
    assert "wgmma" in launched_ptx()
    card(120)
    assert "mma.sync" in launched_ptx("cuda:sm_80") and not capsys.readouterr().err


def test_the_command_reports_each_probe(card, capsys):
    card(120, "import sys; print('started'); print('it is wrong' if sys.argv[1] == 'cluster' else 'passed')")
    assert not selftest.run()
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0] == "sm_120a on cuda:0 (sm_120), Stand-in"
    assert "TMA passed" in lines and "clusters FAILED: it is wrong" in lines


@pytest.mark.gpu
def test_this_gpu_passes():
    assert selftest.run()
