"""Finding NVIDIA's compilers, in their wheels or in a CUDA toolkit, and calling them through ctypes."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from glasstile.diagnostics import CompileError
from glasstile.runtime.toolchains.binary import run_tool, temporary_folder, which

_WINDOWS = sys.platform == "win32"
_LIBRARY_FOLDERS = ("bin/x86_64", "bin/x64", "bin") if _WINDOWS else ("lib", "lib64")
NVRTC = "nvrtc64_1??_0.dll" if _WINDOWS else "libnvrtc.so.1?"
NVJITLINK = "nvJitLink_1??_0.dll" if _WINDOWS else "libnvJitLink.so.1?"
_BUILTINS = "nvrtc-builtins64_*.dll" if _WINDOWS else "libnvrtc-builtins.so.1?.*"
DRIVER = "nvcuda.dll" if _WINDOWS else "libcuda.so.1"
SOURCE_NAME = "/glasstile/kernel.cu"  # a relative name would put the working directory in the output
_NVJITLINK_INPUT_PTX = 2


class Output(NamedTuple):
    """After a failure only the log is set."""

    log: str
    ptx: str = ""
    cubin: bytes = b""


def _candidates() -> Iterator[Path]:
    """Folders that may have a toolkit's layout: CUDA 13's wheels, CUDA 12's, then toolkits."""
    wheels = [Path(each or ".").absolute() / "nvidia" for each in sys.path]
    yield from (wheel / "cu13" for wheel in wheels)
    yield from (wheel / name for wheel in wheels for name in ("cuda_nvrtc", "cuda_nvcc", "cuda_runtime", "nvjitlink"))
    yield from (Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX") if os.environ.get(name))
    if nvcc := which("nvcc"):
        yield nvcc.resolve().parent.parent
    yield Path("/usr/local/cuda")


def _libraries(pattern: str, roots: Iterable[Path]) -> list[Path]:
    """An uninstalled toolkit may leave its links behind, and those do not count."""
    folders = (root / folder for root in roots for folder in (*_LIBRARY_FOLDERS, ""))
    return [path for folder in folders if os.path.isdir(folder) for path in folder.glob(pattern) if path.exists()]


def _release(path: Path) -> tuple[int, int]:
    """A library's CUDA version. Its own name has the major number, and that of NVRTC's builtins beside it the minor."""
    major = int(re.findall(r"[._](1\d)", path.name)[0])
    beside = (re.search(rf"[._]{major}\.?(\d+)", each.name) for each in path.parent.glob(_BUILTINS))
    return major, max((int(found[1]) for found in beside if found), default=0)


@cache
def _drivers_major() -> int | None:
    """The newest CUDA whose code the driver loads, if there is a driver. Asking does not start it."""
    version = ctypes.c_int()
    try:
        return None if ctypes.CDLL(DRIVER).cuDriverGetVersion(ctypes.byref(version)) else version.value // 1000
    except (OSError, AttributeError):
        return None


def _chosen_nvrtc(choice: str, installed: Sequence[Path]) -> Path:
    """`choice` is a version such as `12` or `12.9`, the library's path, or a folder that holds it."""
    if re.fullmatch(r"\d+(\.\d+)?", choice):
        numbers = tuple(map(int, choice.split(".")))
        found = [each for each in installed if _release(each)[: len(numbers)] == numbers]
    elif (path := Path(choice).expanduser()).is_file():
        return path
    else:
        found = _libraries(NVRTC, [path])
    if not found:
        notes = ["installed: {}.{} at {}".format(*_release(each), each) for each in installed]
        fix = "give an installed version, the library's path, or its folder"
        raise CompileError("toolchain", f"GLASSTILE_NVRTC is {choice!r}, which names no NVRTC", notes=notes, fix=fix)
    return max(found, key=_release)


@cache
def find_library(pattern: str) -> Path | None:
    """The newest whose code the driver can load. If none is old enough, the newest still compiles."""
    on_path = (Path(each) for each in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if each)
    installed = _libraries(pattern, dict.fromkeys(chain(_candidates(), on_path)))
    if pattern == NVRTC and (choice := os.environ.get("GLASSTILE_NVRTC", "").strip()):
        return _chosen_nvrtc(choice, installed)
    releases = {each: _release(each) for each in installed}
    has_choice = len({major for major, _ in releases.values()}) > 1  # else a cache hit need not load the driver
    most = has_choice and _drivers_major()
    return max(installed, key=lambda each: (not most or releases[each][0] <= most, releases[each]), default=None)


@cache
def _roots() -> tuple[Path, ...]:
    """Return the folders to search. Those of the chosen NVRTC's major version come first, so that the tools match."""
    chosen = find_library(NVRTC)
    majors = re.findall(r"[._](1\d)", chosen.name)[:1] if chosen else []

    def is_other(root: Path) -> bool:
        return any([str(_release(each)[0])] != majors for each in _libraries(NVRTC, [root]))

    return tuple(sorted(dict.fromkeys(filter(os.path.isdir, _candidates())), key=is_other))


@cache
def find_program(name: str) -> Path | None:
    roots = _candidates() if name == "nvdisasm" else _roots()  # the newest reads every older cubin
    return which(name, [root / "bin" for root in roots]) or which(name)


def include_folders() -> list[Path]:
    return [folder for root in _roots() for folder in (root / "include", root / "include" / "cccl") if folder.is_dir()]


def _load(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise CompileError(
            "toolchain", f"{path.name} cannot be loaded", notes=[str(error)], fix="reinstall it"
        ) from None


@cache
def _nvrtc() -> ctypes.CDLL:
    path = find_library(NVRTC)
    if path is None:
        raise CompileError(
            "toolchain",
            "NVIDIA's compiler, NVRTC, is not installed",
            fix='use the simulator with target="sim"; or, on Linux and Windows, `pip install nvidia-cuda-nvrtc-cu12`',
        )
    for builtins in path.parent.glob(_BUILTINS):  # NVRTC opens its own by name, and would not look here
        _load(builtins)
    return _load(path)


def nvrtc_version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _nvrtc().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


@cache
def nvrtc_architectures() -> tuple[int, ...]:
    """The compute capabilities that it compiles for, as 90 for 9.0."""
    count = ctypes.c_int()
    _nvrtc().nvrtcGetNumSupportedArchs(ctypes.byref(count))
    numbers = (ctypes.c_int * count.value)()
    _nvrtc().nvrtcGetSupportedArchs(numbers)
    return tuple(numbers)


def _strings(texts: Sequence[str]) -> Any:
    return (ctypes.c_char_p * len(texts))(*map(os.fsencode, texts))


def _fetch(library: ctypes.CDLL, getter: str, handle: ctypes.c_void_p) -> bytes:
    size = ctypes.c_size_t()
    if getattr(library, f"{getter}Size")(handle, ctypes.byref(size)) or not size.value:
        return b""
    data = ctypes.create_string_buffer(size.value + 1)
    getattr(library, getter)(handle, data)
    return data.raw[:-1]


def _text(data: bytes) -> str:
    return data.rstrip(b"\0").decode(errors="replace")


def run_nvrtc(source: str, options: Sequence[str]) -> Output:
    nvrtc, program = _nvrtc(), ctypes.c_void_p()
    if nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(errors="replace"), SOURCE_NAME.encode(), 0, None, None
    ):
        return Output("nvrtcCreateProgram failed")
    try:
        status = nvrtc.nvrtcCompileProgram(program, len(options), _strings(options))
        log = _text(_fetch(nvrtc, "nvrtcGetProgramLog", program))
        if status:
            return Output(log or f"nvrtcCompileProgram gave error {status}")
        return Output(log, _text(_fetch(nvrtc, "nvrtcGetPTX", program)), _fetch(nvrtc, "nvrtcGetCUBIN", program))
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def run_nvjitlink(path: Path, ptx: str, architecture: str) -> Output:
    library, linker = _load(path), ctypes.c_void_p()
    options = [f"-arch={architecture}", "-Xptxas=-v", "-lineinfo", "-no-cache"]
    data = ptx.encode(errors="replace")
    try:
        status = (
            library.nvJitLinkCreate(ctypes.byref(linker), len(options), _strings(options))
            or library.nvJitLinkAddData(
                linker, _NVJITLINK_INPUT_PTX, data, ctypes.c_size_t(len(data) + 1), b"kernel.ptx"
            )
            or library.nvJitLinkComplete(linker)
        )
        log = "\n".join(_text(_fetch(library, f"nvJitLinkGet{kind}Log", linker)) for kind in ("Error", "Info"))
        return Output(log) if status else Output(log, ptx, _fetch(library, "nvJitLinkGetLinkedCubin", linker))
    finally:
        library.nvJitLinkDestroy(ctypes.byref(linker))


@cache
def ptxas_major(path: Path) -> int:
    found = re.search(r"release (\d+)", run_tool([path, "--version"]).stdout)
    return int(found[1]) if found else 0


def run_ptxas(path: Path, ptx: str, architecture: str) -> Output:
    with temporary_folder() as folder:
        Path(folder, "kernel.ptx").write_bytes(ptx.encode(errors="replace"))
        done = run_tool([path, f"-arch={architecture}", "-v", "-lineinfo", "kernel.ptx", "-o", "kernel.cubin"], folder)
        log = done.stdout + done.stderr
        return Output(log) if done.returncode else Output(log, ptx, Path(folder, "kernel.cubin").read_bytes())
