"""Targets, options and dispatch."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T
from glasstile.isa.chips import CHIPS
from glasstile.kernels.compile import options
from glasstile.kernels.compile.options import parse_pass_configs
from glasstile.passes.context import Options
from glasstile.runtime import devices
from glasstile.runtime.targets import parse_target


def stamp(mark, dtype="int32", threads=64):
    m, k = T.dynamic("m"), T.dynamic("k")

    @T.prim_func
    def kernel(Out: T.Tensor((m, k), dtype)):
        with T.Kernel(m, threads=threads) as row:
            for j in T.Parallel(16):
                Out[row, j] = mark

    return kernel


@pytest.mark.parametrize(
    ("spelling", "meaning"),
    [
        (None, "auto"),
        ("CUDA", "cuda"),
        ("cuda:sm_90", "cuda:sm_90a"),
        ("sim:sm_100f", "sim:sm_100"),
        ("cuda -arch=sm_80", "cuda:sm_80"),
        ({"kind": "cuda", "arch": "sm_89"}, "cuda:sm_89"),
        ('{"kind": "hip", "mcpu": "gfx90a"}', "hip:gfx90a"),
        ("hip -mcpu=gfx942:xnack-", "hip:gfx942"),
        ("llvm -mcpu=skylake", "sim"),
        ("c", "sim"),
    ],
)
def test_spellings_of_a_target(spelling, meaning):
    assert str(parse_target(spelling)) == meaning


def test_the_environment_decides_only_auto(monkeypatch):
    monkeypatch.setenv("GLASSTILE_TARGET", "sim:sm_80")
    assert [str(parse_target(each)) for each in ("auto", "sim")] == ["sim:sm_80", "sim"]


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"target": "metal"}, "target", "nothing is called `metal`"),
        ({"target": "cuda:sm_70"}, "target", "sm_80, sm_86"),
        ({"target": "cuda:gfx942"}, "target", "a chip for `hip`"),
        ({"target": 3}, "target", "not a string"),
        ({"out_idx": 1}, "out_idx", "1 parameters"),
        ({"out_idx": [0, -1]}, "out_idx", "named twice"),
        ({"pass_configs": {"gt.fast_maths": True}}, "option", "did you mean `gt.fast_math`"),
        ({"pass_configs": {"gt.tma": "no"}}, "option", "True or False"),
        ({"pass_configs": ["gt.tma"]}, "option", "mapping"),
        ({"tagret": "sim"}, "option", "did you mean `target`"),
        ({"sim": {"seed": 1}}, "option", "SimOptions"),
        ({"dump": ["sas"]}, "dump", "known words: .*lower_verbose.*sync_map.*sass"),
    ],
)
def test_a_wrong_option_is_refused(options, kind, words):
    with pytest.raises(gt.CompileError, match=words) as caught:
        gt.compile(stamp(1), **options)
    assert caught.value.kind == kind


def test_a_factory_is_not_a_kernel():
    with pytest.raises(gt.CompileError, match=r"`stamp` is not a `T.prim_func`"):
        gt.compile(stamp)


def test_tilelangs_keys_map_onto_our_options():
    keys = gt.PassConfigKey
    given = {
        keys.TL_ENABLE_FAST_MATH: True,
        "tl.disable_tma_lower": True,
        "tl.disable_wgmma": False,
        "gt.persistent": 0,
    }
    assert parse_pass_configs(given)[0] == Options(fast_math=True, tma=False, persistent=False)
    assert parse_pass_configs({key: [] if "FLAGS" in key.name else True for key in keys})[0].implicit_barriers is False


def test_options_for_ptxas_may_be_listed_as_for_nvcc():
    flags = ["-O3", "--ptxas-options=-v,--register-usage-level=10", "-Xptxas -O2"]
    (build,) = gt.compile(stamp(1), target="cuda:sm_80", compile_flags=flags).builds
    assert build.config.flags == tuple(f"--ptxas-options={x}" for x in ("-v", "--register-usage-level=10", "-O2"))
    assert build.binary.image


def test_each_member_of_a_family_keeps_its_own_options():
    @T.prim_func
    def hasty(Out: T.Tensor(T.dynamic("m, k"), "int32")):
        T.annotate_pass_configs({"gt.fast_math": True})
        with T.Kernel(1, threads=64):
            Out[0, 0] = 1

    kernel = gt.compile(gt.dispatch([({"m": 4}, stamp(1)), ({}, hasty)]), target="sim")
    assert [build.config.options.fast_math for build in kernel.builds] == [False, True]


def test_auto_simulates_host_arrays_and_says_so_once():
    script = (
        f"import runpy, numpy, glasstile; stamp = runpy.run_path({__file__!r})['stamp']\n"
        "for mark in (1, 2):\n"
        "    out = numpy.zeros((1, 2), 'int32'); glasstile.compile(stamp(mark))(out); print(out.sum())"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (done.stdout.split(), done.stderr.count("simulator")) == (["2", "4"], 1)


def test_a_gpu_call_without_a_driver_names_the_simulator():
    platform = "hip" if devices.current("cuda") else "cuda"
    with pytest.raises(gt.Error, match=r"(?s)driver.*simulator") as caught:
        gt.compile(stamp(1), target=platform)(np.zeros((1, 2), np.int32))
    assert caught.value.kind == "no_gpu"


@pytest.mark.parametrize(
    ("chip", "threads", "registers", "shared_bytes", "blocks"),
    [("sm_90a", 128, 32, 0, 16), ("sm_90a", 384, 168, 0, 1), ("sm_80", 128, 40, 49152, 3), ("sm_86", 32, 16, 0, 16)],
)
def test_occupancy(chip, threads, registers, shared_bytes, blocks):
    assert CHIPS[chip].occupancy(threads, registers, shared_bytes) == blocks


@pytest.mark.parametrize("chip", CHIPS.values(), ids=str)
def test_the_limits_for_a_number_of_blocks_are_tight(chip):
    for threads, blocks in ((128, 1), (160, 3), (384, 2), (288, 2), (64, 4)):
        registers, shared_bytes = chip.register_limit(threads, blocks), chip.shared_limit_bytes(blocks)
        assert chip.occupancy(threads, registers, shared_bytes) >= blocks
        assert chip.occupancy(threads, 0, shared_bytes + 1) < blocks
        assert registers == chip.registers_per_thread or chip.occupancy(threads, registers + 1) < blocks


def test_dispatch_takes_the_first_variant_that_fits(target):
    limits = [{"m": 2, "k": 4}, {"m": 2}, {"k": 8}, {"m": 4}]
    variants = [(each, stamp(index, threads=64 << index % 2)) for index, each in enumerate(limits)]
    kernel = gt.compile(gt.dispatch(variants), target=target)
    for m, k, expected in ((2, 4, 0), (2, 5, 1), (3, 8, 2), (4, 9, 3), (5, 9, 3), (0, 3, 0)):
        out = np.full((m, k), -1, np.int32)
        kernel(out)
        assert (out == expected).all() and kernel.variant_for(m=m, k=k) == expected
    with pytest.raises(gt.ArgumentError, match="depends on `k`"):
        kernel.variant_for(m=1)


def test_a_family_shows_each_variant():
    kernel = gt.compile(gt.dispatch([({"m": 2}, stamp(1)), ({}, stamp(2, threads=128))]), target="sim:sm_80")
    assert [each.threads for each in kernel.resources] == [64, 128]
    assert kernel.stages["source"].count("__global__") == 2


@pytest.mark.parametrize(
    ("limits", "dtypes", "words"),
    [
        ([{"m": 2}, {}], ["int32", "int8"], "signature of variant 1 differs.*`Out`"),
        ([{"n": 2}, {}], ["int32"] * 2, "`n`, which is unknown"),
        ([{"m": 2.5}, {}], ["int32"] * 2, "must be an integer"),
        ([{}, {"m": 2}], ["int32"] * 2, "variant 1 can never be reached"),
        ([{"m": 4}, {"m": 4, "k": 1}, {}], ["int32"] * 3, "variant 1 can never be reached"),
        ([{"m": -1}, {}], ["int32"] * 2, "variant 0 can never be reached"),
        ([{"m": 256}, {"m": 16}], ["int32"] * 2, "variant 1 can never be reached"),
        ([], [], "one or more"),
    ],
)
def test_a_wrong_family_is_refused(limits, dtypes, words):
    with pytest.raises(gt.CompileError, match=words):
        gt.dispatch([(each, stamp(1, dtype)) for each, dtype in zip(limits, dtypes)])


def test_on_windows_a_path_in_the_flags_keeps_its_backslashes(monkeypatch):
    monkeypatch.setattr(options, "sys", SimpleNamespace(platform="win32"))
    assert options.parse_flags(r'-IC:\kernels -I"C:\my headers"') == (r"-IC:\kernels", r"-IC:\my headers")
