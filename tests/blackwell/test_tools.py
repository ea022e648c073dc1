"""Prints, reports and predictions on both kinds of Blackwell, and in pairs of blocks."""

import numpy as np
import pytest
from test_pairs import PERSISTENT, by_hand

import glasstile as gt
import glasstile.language as T
from glasstile import selftest

CHIPS = pytest.mark.parametrize("where", ["sim:sm_100a", "sim:sm_120a"])


@CHIPS
def test_a_sum_is_printed_while_it_is_formed(where, capsys):
    @T.prim_func
    def main(A: T.Tensor((256, 32), "float16"), B: T.Tensor((16, 32), "float16"), C: T.Tensor((256, 16), "float32")):
        with T.Kernel(2, threads=128) as row:
            a, b = T.alloc_shared((128, 16), "float16"), T.alloc_shared((16, 16), "float16")
            total = T.alloc_fragment((128, 16), "float32")
            T.clear(total)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(A[row * 128, step * 16], a)
                T.copy(B[0, step * 16], b)
                T.gemm(a, b, total, transpose_B=True)
                T.print(total)
            T.copy(total, C[row * 128, 0])

    inputs, printed = selftest.integers("float16", (256, 32), (16, 32)), []
    for target in ("sim", where):
        gt.compile(main, 2, target)(*inputs)
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1] and printed[0].count("total") >= 4


@CHIPS
def test_a_report_names_the_chips_instructions(where, tmp_path):
    gt.compile(selftest.matmul((128, 64, 32), 128).function, target=where).report(path := tmp_path / "report.html")
    assert ("UTCHMMA.2CTA" if "100" in where else "UTMALDG") in path.read_text("utf-8")


@pytest.mark.parametrize("written_by_hand", [False, True])
def test_the_time_model_follows_a_pair(written_by_hand):
    function, sizes = (by_hand()[0], {}) if written_by_hand else (PERSISTENT.function, {"count": 1000})
    flops = 2 * 256 * (96 * 64 if written_by_hand else 1000 * 64 * 16)
    (launch,) = (guess := gt.compile(function, target="sim:sm_100a").predict(**sizes)).launches
    assert not guess.calibrated and not launch.caveats and np.isfinite(guess.microseconds)
    assert launch.tensor_flops == pytest.approx(flops, rel=0.1)
