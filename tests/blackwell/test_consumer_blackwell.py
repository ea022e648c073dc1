"""sm_120a: TMA, a producer warp and mma.sync, in 99 KB. Hopper can run all of it."""

import numpy as np
import pytest

import glasstile as gt
from glasstile import selftest

FOR_AN_H100 = selftest.matmul((128, 256, 64), 256)  # three stages of 48 KB


@pytest.mark.parametrize("where", ["sim:sm_120a", pytest.param("cuda:sm_120a", marks=pytest.mark.gpu)], ids=str)
def test_a_tiling_for_an_h100_gets_fewer_stages(where):
    kernel, result = gt.compile(FOR_AN_H100.function, target=where), np.full_like(FOR_AN_H100.expected, np.nan)
    kernel(*FOR_AN_H100.inputs, result)
    np.testing.assert_array_equal(result, FOR_AN_H100.expected)
    assert {"fewer-stages", "producer"} <= {each.code for each in kernel.remarks}


def test_loads_call_no_routine_of_the_driver():
    """With a cluster's addresses they would, and ptxas would then ignore the register budgets and spill."""
    kernel = gt.compile(FOR_AN_H100.function, target="cuda:sm_120a")
    sass, (resources,) = kernel.stages["sass"], kernel.resources
    assert all(each in sass for each in ("UTMALDG", "USETMAXREG", "HMMA")) and "CALL" not in sass
    assert resources.shared_bytes <= 99 * 1024 and not resources.spill_bytes
