"""The tuner with predictions: `keep=`, and no GPU."""

import numpy as np
import pytest
from tuning_kernels import QUICK

import glasstile as gt
import glasstile.language as T
from glasstile.runtime import devices

LENGTH = 2**15
BLOCKS = {"blocks": [1, 32, 2, 4]}  # the more, the faster on a GPU


def doubled(blocks, flaw=False, length=LENGTH):
    @T.prim_func
    def main(X: T.Tensor((length,), "float32"), Y: T.Tensor((length,), "float32")):
        with T.Kernel(blocks, threads=256) as block:
            for step in T.serial(length // blocks // 1024):
                for i in T.Parallel(1024):
                    at = block * (length // blocks) + step * 1024 + i
                    Y[at] = X[at] * (3 if flaw else 2)

    return main


def tuned(configs=BLOCKS, target="sim:sm_90a", **options):
    return gt.autotune(gt.jit(doubled, out_idx=-1, target=target), configs=configs, **QUICK, **options)


def test_keep_runs_only_those_predicted_fastest(target, capsys):
    kernel = tuned(target=target, keep=2, ref_prog=lambda x: 2 * x)()
    assert [each.status for each in kernel.trials] == ["pruned", "ok", "pruned", "ok"]
    assert [each.latency is not None for each in kernel.trials] == [False, True, False, True]
    assert all(each.prediction.microseconds > 0 for each in kernel.trials)
    assert "dropped" not in capsys.readouterr().err


def test_keep_1_is_not_timed_nor_stored(tuning_file, capsys):
    kernel = tuned(keep=1)(length=2**28)  # far too large to simulate
    assert (kernel.config, kernel.latency) == ({"blocks": 32}, None) and not tuning_file.exists()
    assert "not timed" in (printed := capsys.readouterr().err) and "predicted for the H100" in printed


def test_a_predicted_winner_that_is_wrong_gives_way_to_the_next():
    configs = [{"blocks": 1}, {"blocks": 32, "flaw": True}, {"blocks": 4}]
    kernel = tuned(configs, keep=1, ref_prog=lambda x: 2 * x)()
    assert [each.status for each in kernel.trials] == ["pruned", "wrong", "ok"] and kernel.latency is None
    x = np.random.default_rng(0).standard_normal(LENGTH, np.float32)
    np.testing.assert_array_equal(kernel(x), 2 * x)


def test_the_simulator_checks_all_and_the_prediction_chooses(capsys):
    kernel = tuned()()
    assert kernel.config == {"blocks": 32} and all(each.latency.clock == "simulator" for each in kernel.trials)
    assert "not timed on a GPU" in capsys.readouterr().err


def test_a_pruned_search_does_not_stand_in_for_a_whole_one():
    assert tuned(keep=2)().trials and not tuned(keep=2)().trials and tuned()().trials


@pytest.mark.skipif(devices.current() is not None, reason="there is a GPU")
def test_a_gpu_target_without_a_gpu_takes_the_predicted_winner(capsys):
    kernel = tuned(target="cuda:sm_90a")(length=2**28)
    assert (kernel.config, kernel.latency) == ({"blocks": 32}, None) and "not timed" in capsys.readouterr().err


@pytest.mark.parametrize("keep", [0, -1, 1.5, True, "3"])
def test_keep_must_be_a_count(keep):
    with pytest.raises(gt.CompileError, match="`keep` must be 1 or more"):
        tuned(keep=keep)
