"""`kernel.predict`: its counts against ones made by hand, how its times scale, and what it says of bad input."""

import math
import pickle

import numpy as np
import pytest
from planted import matmul

import glasstile as gt
import glasstile.language as T
from glasstile.isa.cards import CARDS, card_in_use, usual_card
from glasstile.isa.chips import CHIPS, RELATIVES

HOPPER = "sim:sm_90a"
H100 = CARDS["H100"]


def copied(length):
    @T.prim_func
    def main(X: T.Tensor((length,), "float32"), Y: T.Tensor((length,), "float32")):
        with T.Kernel(T.ceildiv(length, 2048), threads=256) as block:
            for i in T.Parallel(2048):
                Y[block * 2048 + i] = X[block * 2048 + i]

    return main


@T.prim_func
def ragged(
    Lengths: T.Tensor((264,), "int32"), X: T.Tensor((264, 2**16), "float32"), Y: T.Tensor((264, 256), "float32")
):
    with T.Kernel(264, threads=256) as row:
        total = T.alloc_fragment((256,), "float32")
        T.clear(total)
        for step in T.serial(Lengths[row]):
            for i in T.Parallel(256):
                total[i] += X[row, step * 256 + i]
        T.copy(total, Y[row, 0])


@pytest.fixture(scope="module")
def copy():
    return gt.compile(copied(T.dynamic("n")), out_idx=-1, target=HOPPER)


@pytest.fixture(scope="module")
def product():
    return gt.compile(
        matmul(T.dynamic("m"), 4096, 4096, 128, 256, 3, 256), target=HOPPER, pass_configs={"gt.stream_k": False}
    )


@pytest.mark.parametrize("length", [2**26, 2**31 - 2048])
def test_a_copy_takes_its_bytes_over_the_bandwidth(copy, length):
    guess = copy.predict(n=length)
    assert guess.launches[0].memory_bytes == pytest.approx(8 * length, rel=0.01)
    assert guess.microseconds == pytest.approx(8 * length / H100.terabytes / 1e6, rel=0.05)
    assert (guess.bound, guess.calibrated, guess.measured, guess.caveats) == ("memory", True, False, ())
    assert guess.share_of_peak == pytest.approx(8 * length / guess.microseconds / 1e6 / H100.peak_terabytes, rel=0.01)


def test_a_small_launch_is_bound_by_latency_and_an_empty_one_is_free(copy):
    small, empty = copy.predict(n=4096), copy.predict(n=0)
    assert small.bound == "latency" and H100.launch_microseconds < small.microseconds < H100.launch_microseconds + 2
    assert (empty.microseconds, empty.launches) == (0, ()) and "predicted" in str(empty)


def test_arguments_and_sizes_give_the_same(copy):
    x = np.zeros(2**22, np.float32)
    assert copy.predict(x).microseconds == copy.predict(X=x).microseconds == copy.predict(n=x.size).microseconds


def test_a_product_counts_its_operations_and_fetches_each_byte_once(product):
    guess = product.predict(m=4096)
    (launch,) = guess.launches
    assert launch.tensor_flops == pytest.approx(2 * 4096**3) and guess.bound == "tensor"
    assert 3 * 2 * 4096**2 <= launch.memory_bytes < 5 * 2 * 4096**2 < launch.l2_bytes
    assert launch.tiles == pytest.approx(512) and 0.6 < guess.share_of_peak < 1 and not guess.caveats
    assert {event.kind for event in launch.events} >= {"load", "product", "wait"}


def test_time_goes_by_waves(product):
    """16 rows of tiles fill two waves, and a 17th needs a third. Two thousand rows are mostly extrapolated."""
    two, ragged, three, many = (product.predict(m=128 * rows).microseconds for rows in (16, 18, 24, 2000))
    assert ragged > 1.3 * two and ragged == pytest.approx(three, rel=0.1)
    assert many == pytest.approx(three * 2000 / 24, rel=0.2)


def test_trips_that_depend_on_data_are_read_from_it_or_said_to_be_assumed():
    kernel = gt.compile(ragged, out_idx=-1, target=HOPPER)
    x, lengths = np.zeros((264, 2**16), np.float32), np.random.default_rng(0).integers(256, size=264, dtype=np.int32)
    known = kernel.predict(lengths, x)
    assert not known.caveats
    assert known.launches[0].memory_bytes == pytest.approx(1024 * (lengths.sum() + 264), rel=0.02)
    (caveat,) = kernel.predict().caveats
    assert "trip count at test_predict.py" in caveat and caveat in str(kernel.predict())


def test_integers_that_a_thread_holds_in_registers_are_read_from_the_data_too():
    @T.prim_func
    def summed(Counts: T.Tensor((32,), "int32"), X: T.Tensor((4096, 256), "float32"), Y: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=256):
            rows, total = T.alloc_var("int32", init=0), T.alloc_var("float32", init=0)
            for at in T.serial(32):
                rows += Counts[at]
            for row in T.serial(rows):
                total += X[row, T.get_thread_binding()]
            Y[T.get_thread_binding()] = total

    kernel = gt.compile(summed, out_idx=-1, target=HOPPER)
    counts = np.random.default_rng(0).integers(128, size=32, dtype=np.int32)
    guess = kernel.predict(counts, np.zeros((4096, 256), np.float32))
    assert "Counts_held" in kernel.stages["source"] and not guess.caveats
    assert guess.launches[0].memory_bytes == pytest.approx(1024 * counts.sum(), rel=0.01)


def test_stream_k_is_followed_with_nothing_assumed():
    program = matmul(128, 4096, 14336, 64, 128, 4, 128)
    found = gt.compile(program, target=HOPPER, pass_configs={"gt.always_stream_k": True, "gt.split_k": False}).explain()
    guess = found.prediction
    assert len(guess.launches) == 2 and not guess.caveats and all(each.launch == 1 for each in found)
    assert guess.launches[1].tensor_flops == pytest.approx(2 * 128 * 4096 * 14336, rel=0.01)


def test_clusters_of_four_leave_multiprocessors_idle():
    program = matmul(T.dynamic("m"), 256, 16384, 128, 256, 3, 256)
    kernel = gt.compile(program, target=HOPPER, pass_configs={"gt.split_k_blocks": 4})
    fits, spills_over = (kernel.predict(m=128 * clusters).launches[0] for clusters in (30, 33))
    assert (fits.blocks, spills_over.blocks) == (120, 132) and fits.waves <= 1 < spills_over.waves


def test_a_long_while_loop_is_counted():
    def counted(trips):
        @T.prim_func
        def main(Y: T.Tensor((32,), "float32"), step: T.int32):
            with T.Kernel(1, threads=32):
                done, x = T.alloc_var("int32", init=0), T.alloc_var("float32", init=1)
                while done * 2 < trips * 6:
                    x = x * x + 0.1
                    done += step
                Y[T.get_thread_binding()] = x

        return gt.compile(main, target=HOPPER).predict(step=3)

    short, long = counted(10**5), counted(10**7)
    assert not long.caveats and long.microseconds == pytest.approx(100 * short.microseconds, rel=0.05)


def test_another_card_has_other_rates_and_says_that_it_was_never_measured(copy):
    h100, h200, a100 = (copy.predict(n=2**28, device=name) for name in ("h100", "NVIDIA H200", "A100"))
    assert h200.microseconds < h100.microseconds < a100.microseconds
    assert h100.calibrated and h200.calibrated and not a100.calibrated and "A100 was never measured" in str(a100)
    assert str(h100).startswith("predicted for the H100, not measured")
    assert pickle.loads(pickle.dumps(h200)).microseconds == h200.microseconds


@pytest.mark.parametrize(
    ("target", "card"), [("sim:sm_80", "A100"), ("sim:sm_100a", "B200"), ("sim:sm_120a", "RTX 5090")]
)
def test_the_card_is_the_usual_one_of_the_chip(target, card):
    guess = gt.compile(matmul(2048, 2048, 2048, 128, 128, 2, 128), target=target).predict()
    assert guess.card.name == card and not guess.calibrated and not guess.launches[0].caveats
    assert guess.launches[0].tensor_flops > 0 and math.isfinite(guess.microseconds)


def test_every_chip_has_a_card_and_only_the_measured_model_is_calibrated():
    assert all(usual_card(chip).sm_count == chip.sm_count for chip in (CHIPS | RELATIVES).values())
    assert card_in_use("NVIDIA H100 80GB HBM3", 132, H100.chip) is H100
    for name, count in (("NVIDIA H100 PCIe", 114), ("NVIDIA H100 NVL", 132), ("NVIDIA H20", 78)):
        card = card_in_use(name, count, H100.chip)
        assert (card.calibrated, card.sm_count) == (False, count)


@pytest.mark.parametrize(
    ("named", "says"),
    [
        ({"n": 8, "device": "H1000"}, r"(?s)no card 'H1000'.*H100, H200, A100 \(never measured\)"),
        ({"n": 8, "device": 0}, "no card 0"),
        ({}, r"(?s)depends on `n`.*n=4096"),
        ({"m": 8}, "no size `m`"),
        ({"n": -1}, "`n` cannot be -1"),
        ({"n": 2.5}, r"`n` cannot be 2\.5"),
        ({"n": 2**40}, "`n` cannot be"),
    ],
)
def test_bad_input(copy, named, says):
    with pytest.raises(gt.ArgumentError, match=says):
        copy.predict(**named)
