"""Drivers of CUDA 12 and 13, and chips that our tables or our compiler do not know."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T
from glasstile.runtime import toolchains
from glasstile.runtime.toolchains import nvidia_libraries


@T.prim_func
def double(X: T.Tensor((64,), "float32")):
    with T.Kernel(1, threads=64):
        for i in T.Parallel(64):
            X[i] *= 2


@pytest.fixture
def chosen(tmp_path, monkeypatch):
    """Gives the release of NVRTC that is taken from empty files with the names of three, for a driver's CUDA."""
    for root, release in {"cu13": "13.0", "cuda_nvrtc": "12.8", "toolkit": "12.9"}.items():
        (folder := tmp_path / root / "lib").mkdir(parents=True)
        (folder / f"libnvrtc.so.{release[:2]}").touch()
        (folder / f"libnvrtc-builtins.so.{release}").touch()
    monkeypatch.setattr(nvidia_libraries, "_candidates", lambda: sorted(tmp_path.iterdir()))
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)

    def chosen(driver, choice=""):
        monkeypatch.setattr(nvidia_libraries, "_drivers_major", lambda: driver)
        monkeypatch.setenv("GLASSTILE_NVRTC", str(choice))
        return nvidia_libraries._release(nvidia_libraries.find_library.__wrapped__(nvidia_libraries.NVRTC))

    return chosen


def test_the_compiler_is_the_newest_that_the_driver_serves(chosen):
    assert [chosen(driver) for driver in (12, 13, 14, None, 11)] == [(12, 9), *[(13, 0)] * 4]


def test_the_user_may_choose_the_compiler(chosen, tmp_path):
    choices = ("12", " 12.8 ", tmp_path / "cuda_nvrtc", tmp_path / "toolkit/lib", tmp_path / "cu13/lib/libnvrtc.so.13")
    assert [chosen(12, each) for each in choices] == [(12, 9), (12, 8), (12, 8), (12, 9), (13, 0)]
    with pytest.raises(gt.CompileError, match=r"(?s)'12\.4', which names no NVRTC.*installed: 12\.9"):
        chosen(13, "12.4")


def test_the_driver_is_asked_for_its_version(stand_in_gpu):
    script = "from glasstile.runtime.toolchains import nvidia_libraries as each; print(each._drivers_major())"
    assert subprocess.check_output([sys.executable, "-c", script], env=os.environ, text=True) == "13\n"


@pytest.mark.parametrize("chip", ["sm_87", "sm_103", "sm_110", "sm_121"])
def test_a_relative_of_a_chip_gets_code_that_it_can_load(chip):
    binary = gt.compile(double, target=f"cuda:{chip}").builds[0].binary
    if int(chip[3:]) in nvidia_libraries.nvrtc_architectures():
        assert binary.loadable == binary.image and f".target {chip}\n" in binary.assembly
    else:
        assert binary.loadable.startswith(b"//")


def test_a_chip_newer_than_the_compiler_gets_ptx_and_the_drivers_limits(stand_in_gpu, monkeypatch):
    monkeypatch.setattr("glasstile.runtime.probes.PROBES", ())
    stand_in_gpu["capability"] = 139
    for target in ("cuda", "cuda:sm_80"):
        gt.compile(double, target=target)(np.zeros(64, np.float32))
    kernel = gt.compile(double, target="cuda")
    assert (kernel.chip.name, kernel.chip.shared_bytes_per_block) == ("sm_139", 200 * 1024)
    binary = kernel.builds[0].binary
    assert f".target sm_{max(nvidia_libraries.nvrtc_architectures())}\n".encode() in binary.loadable
    assert len(stand_in_gpu.launches) == 2 and "EXIT" in toolchains.disassemble(binary.image)


n = T.dynamic("n")


@T.prim_func
def in_pairs(X: T.Tensor((n, 64), "float32"), Y: T.Tensor((n, 64), "float32")):
    with T.Kernel(n, threads=64, cluster_dims=2) as row:
        tile, landed, met = T.alloc_shared((64,), "float32"), T.alloc_barrier(64), T.alloc_barrier(64)
        T.tma_copy(X[row, :], tile, barrier=landed)
        T.mbarrier_arrive(landed)
        T.mbarrier_wait_parity(landed, 0)
        T.mbarrier_arrive(met, 1 - row % 2)
        T.mbarrier_wait_parity(met, 0)
        T.copy(tile, Y[row, :])


@pytest.mark.parametrize("chip", ["sm_90a", "sm_100", "sm_120"])
def test_hopper_and_later_chips_have_tma_and_clusters(chip):
    kernel, x = gt.compile(in_pairs, out_idx=1, target=f"sim:{chip}"), np.random.default_rng(0).random((4, 64), "f")
    np.testing.assert_array_equal(kernel(x), x)
    assert all(each in kernel.variants[0][1].build().binary.assembly for each in ("release.cluster", "acquire.cluster"))


@pytest.mark.gpu
def test_blocks_of_a_cluster_meet_on_a_gpu():
    x = np.random.default_rng(0).random((4, 64), "f")
    np.testing.assert_array_equal(gt.compile(in_pairs, out_idx=1, target="cuda")(x), x)


def test_a_grid_that_clusters_do_not_divide_is_refused_before_the_launch(stand_in_gpu):
    for target in ("sim", "sim:sm_90a", "cuda"):
        with pytest.raises(gt.ArgumentError, match="3 blocks along x, which do not divide into clusters of 2"):
            gt.compile(in_pairs, out_idx=1, target=target)(np.zeros((3, 64), np.float32))
    assert not stand_in_gpu.launches
    assert "clusters of 2" in gt.compile(in_pairs, target="cuda:sm_90a").get_host_source()
    with pytest.raises(gt.CompileError, match="sm_80 has no clusters") as caught:
        gt.compile(in_pairs, target="cuda:sm_80")
    assert caught.value.locations[0][0] == __file__


@pytest.mark.clang
def test_code_for_amd_loads_on_rocm_6_0():
    assert ".amdhsa_code_object_version 5" in gt.compile(double, target="hip:gfx942").stages["amdgcn"]


def test_accumulators_start_as_zero_only_for_the_compilers_that_need_it():
    """Before 12.9, ptxas runs each wgmma alone if its registers are undefined, even where it overwrites them."""
    matmul = runpy.run_path(str(Path(__file__).parents[2] / "examples/matmul.py"))["matmul"](256, 256, 256)
    kernel = gt.compile(matmul, target="cuda:sm_90a")
    assert re.search(r"float total\[\d+\] gt_accumulator_start\(\);", kernel.stages["source"])
    with gt.rewrite("source", lambda text: text.replace("< 1209", "< 9999")):
        as_before = gt.compile(matmul, target="cuda:sm_90a")
    assert not kernel.builds[0].binary.notes and not as_before.builds[0].binary.notes
    is_old = nvidia_libraries.nvrtc_version() < (12, 9)
    assert (as_before.stages["ptx"] == kernel.stages["ptx"]) == is_old
