"""`--target` chooses where the tests that take the `target` fixture run. A test marked `gpu` needs a real one."""

import functools
import gc
import inspect
import os
import runpy
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from compile_once import SharedCompiles

from glasstile.pytest_plugin import parametrize, split_targets

DEFAULT_TARGETS = ("sim", "sim:sm_80", "sim:sm_90a")
_SHARING_COMPILES = ("blackwell", "gemm", "language", "passes", "printing")
_SETTINGS = ("GLASSTILE_TARGET", "GLASSTILE_DUMP", "GLASSTILE_DUMP_DIR", "GLASSTILE_EDIT_DIR", "GLASSTILE_TUNING_FILE")


def pytest_addoption(parser):
    parser.addoption("--target", action="append", default=[], help="targets to test on; repeat it or use commas")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU, and is skipped without one")
    config.addinivalue_line("markers", "clang: needs clang 19 or newer, and is skipped without it")
    config.addinivalue_line("markers", "also_on(*targets): further targets for the `target` fixture, without --target")
    config.addinivalue_line("markers", "schedule_may_fail: a schedule that fails its own check does not fail the test")
    split_targets(config.getoption("target"))
    gc.set_threshold(50_000)
    for name in _SETTINGS:
        os.environ.pop(name, None)
    folder = os.environ["GLASSTILE_CACHE_DIR"] = tempfile.mkdtemp(prefix="glasstile-tests-")
    os.environ["XDG_DATA_HOME"] = os.path.join(folder, "data")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_collection_finish():
    """Or else the garbage collector spends a quarter of the time walking over PyTorch and the collected tests."""
    gc.freeze()


def pytest_generate_tests(metafunc):
    further = [each for mark in metafunc.definition.iter_markers("also_on") for each in mark.args]
    targets = split_targets(metafunc.config.getoption("target")) or (*DEFAULT_TARGETS, *further)
    parametrize(metafunc, "target", targets, scope="function")  # so the cases of a test stay together, on one worker


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from glasstile.runtime import devices

        if devices.current() is None:
            pytest.skip("there is no GPU")
    if item.get_closest_marker("clang"):
        from glasstile.runtime import toolchains

        if not toolchains.available()["clang"]:
            pytest.skip("clang 19 or newer is not installed")


@pytest.fixture
def hopper(request):
    """The GPU if the tests were asked to run there, and otherwise the simulated H100."""
    return "cuda" if "cuda" in ",".join(request.config.getoption("target")).split(",") else "sim:sm_90a"


@pytest.fixture(autouse=True)
def _schedules_pass_their_check(request, monkeypatch):
    """For a user such a kernel falls back to its loops as written, which would hide the fault here."""

    def fail(kernel, error):
        pytest.fail(f"the schedule of `{kernel.name}` failed its own check: {error} {error.locations}")

    if not request.node.get_closest_marker("schedule_may_fail"):
        monkeypatch.setattr("glasstile.passes.schedule.planner.as_written", fail)


@functools.lru_cache(maxsize=1)
def _compiles_of(function):
    return SharedCompiles()


@pytest.fixture(autouse=True)
def _cases_share_compiles(request, monkeypatch):
    """Not in a test that may patch the compiler, nor in the folders that test builds, caches and threads."""
    may_patch = "monkeypatch" in inspect.signature(request.function).parameters
    if request.path.parent.name in _SHARING_COMPILES and not may_patch:
        _compiles_of(request.function).install(monkeypatch)


@pytest.fixture
def stand_in_gpu(tmp_path, monkeypatch):
    """The recorder of a CUDA driver that has a clock and runs nothing. Child processes find that driver too."""
    from glasstile.runtime import devices, driver

    if not shutil.which("gcc"):
        pytest.skip("the stand-in needs gcc")
    folder, library = Path(__file__).with_name("stand_ins"), tmp_path / "libcuda.so.1"
    subprocess.run(["gcc", "-shared", "-fPIC", folder / "clock.c", "-o", library], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(driver.Cuda, "library_names", lambda _: [str(library)])
    for name in ("driver", "device"):
        monkeypatch.setattr(devices, name, functools.cache(getattr(devices, name).__wrapped__))
    return runpy.run_path(str(folder / "recorder.py"))["Recorder"]("cuda", library)


def _refuse_skip(report):
    """CI installs every tool, so there a skip would hide a gap."""
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"only GPU tests may skip in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("gpu") else _refuse_skip(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))
