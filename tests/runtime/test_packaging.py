"""What is shipped works away from the checkout, with NVIDIA's compilers and without them."""

import email
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
WITHOUT_NVIDIA = """
import glasstile.demo
from glasstile.runtime import devices
from glasstile.runtime.toolchains import nvidia_libraries
nvidia_libraries.find_library = nvidia_libraries.find_program = devices.current = lambda *_: None
raise SystemExit(glasstile.demo.main())
"""


def build(kind, source, destination):
    script = f"import setuptools.build_meta as backend; print(backend.build_{kind}({str(destination)!r}))"
    done = subprocess.run([sys.executable, "-c", script], cwd=source, capture_output=True, text=True, check=True)
    return destination / done.stdout.split()[-1]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The folder of a wheel that was built from the sdist."""
    folder = tmp_path_factory.mktemp("packaging")
    ignored = shutil.ignore_patterns("__pycache__", "*.egg-info")
    shutil.copytree(ROOT / "src", folder / "checkout" / "src", ignore=ignored)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "checkout")
    sdist = build("sdist", folder / "checkout", folder)
    with tarfile.open(sdist) as archive:
        archive.extractall(folder, filter="data")
    with zipfile.ZipFile(build("wheel", folder / sdist.name.removesuffix(".tar.gz"), folder)) as wheel:
        wheel.extractall(folder / "installed")
    return folder / "installed"


def output(installed, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    environment["PYTHONPATH"] = str(installed)
    done = subprocess.run([sys.executable, *arguments], cwd=installed.parent, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def test_the_wheel_has_every_file(installed):
    def files(folder):
        found = (path for path in (folder / "glasstile").rglob("*") if "__pycache__" not in path.parts)
        return {path.relative_to(folder).as_posix() for path in found}

    assert "glasstile/py.typed" in files(installed) == files(installed.parent / "checkout" / "src")


def test_the_installed_demo_runs(installed):
    said = output(installed, "-m", "glasstile.demo")
    assert "matches NumPy" in said and "registers" in said
    assert "MMA" in said or "v_mfma" in said


def test_the_demo_runs_where_nvidia_has_no_wheels(installed):
    said = output(installed, "-c", WITHOUT_NVIDIA)
    assert "matches NumPy" in said and "no machine code to show" in said


def test_the_requirements_suit_macos_and_pytorchs_pins(installed):
    (path,) = installed.glob("*.dist-info/METADATA")
    requirements = map(Requirement, email.message_from_bytes(path.read_bytes()).get_all("Requires-Dist"))
    nvidias = [each for each in requirements if each.name.startswith("nvidia")]
    assert not any(each.marker.evaluate({"sys_platform": "darwin", "extra": "test"}) for each in nvidias)
    plain = [each.name for each in nvidias if each.marker.evaluate({"sys_platform": "linux", "extra": ""})]
    # The libraries of CUDA 13 would displace those that CuPy for CUDA 12 uses.
    assert sorted(plain) == ["nvidia-cuda-nvdisasm", "nvidia-cuda-nvrtc-cu12", "nvidia-nvjitlink-cu12"]
    pins = {"nvidia-cuda-nvrtc": ["13.0.88"], "nvidia-cuda-nvrtc-cu12": ["12.1.105", "12.8.93"]}  # PyTorch's
    assert all(pin in each.specifier for each in nvidias for pin in pins.get(each.name, ()))
