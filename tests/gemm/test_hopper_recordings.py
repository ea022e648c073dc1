"""The simulator's cp.async, TMA and wgmma against what a real GPU did. tools/record_hopper.py makes the recording."""

import runpy
from pathlib import Path

import numpy as np
import pytest

RECORDING = Path(__file__).with_name("recordings.npz")
TOOL = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "record_hopper.py"))
PROBES = TOOL["probes"]()


@pytest.mark.parametrize("name", PROBES)
def test_the_simulator_does_what_the_gpu_did(name):
    with np.load(RECORDING) as recording:
        assert recording["version"] == TOOL["VERSION"]
        assert str(recording["target"]).startswith("cuda")
        probe = PROBES[name]
        simulated = TOOL["run"](probe, recording[f"pool.{probe.pool}"], "sim:sm_90a")
        np.testing.assert_array_equal(simulated, recording[name])
