import pytest
from printed import legalized, run_on_host

import glasstile as gt


@pytest.fixture(
    params=[
        pytest.param("host", marks=pytest.mark.clang),
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("cuda:sm_80", marks=pytest.mark.gpu),
    ]
)
def run(request, tmp_path):
    """Runs printed code on NumPy arrays: HIP on the host, and CUDA with and without the newest instructions."""

    def run_program(program, *arrays):
        if request.param == "host":
            run_on_host(legalized(program, "gfx942"), arrays, tmp_path)
        else:
            gt.compile(program, target=request.param)(*arrays)

    return run_program
