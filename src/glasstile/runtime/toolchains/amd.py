"""From HIP to amdgcn text and a code object, with ROCm's clang or any other that is new enough."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from glasstile.diagnostics import CompileError
from glasstile.runtime.toolchains.binary import (
    Binary,
    Usage,
    fingerprint,
    run_tool,
    source_rejection,
    temporary_folder,
    usage_of,
    which,
    without_directives,
)

if TYPE_CHECKING:
    from subprocess import CompletedProcess

OLDEST_CLANG = 19
CLANG_NAMES = ("amdclang++", *(f"clang++-{number}" for number in range(OLDEST_CLANG, OLDEST_CLANG + 10)), "clang++")
_INSTALL = f"install ROCm, or `apt-get install clang-{OLDEST_CLANG} lld-{OLDEST_CLANG} clang-tools-{OLDEST_CLANG}`"
_SOURCE_NAME = "kernel.hip"
# Views read one type's bytes as another's. Tensors are in device memory, where the hardware's float atomics work.
_FLAGS = ("-x", "hip", "-std=c++17", "-O3", "-fno-strict-aliasing", "-munsafe-fp-atomics", "--cuda-device-only")
_CODE_OBJECT = "-mcode-object-version=5"  # newer clangs default to 6, which only ROCm 6.3 and later load


@cache
def _candidates() -> tuple[Path, ...]:
    """Each clang that may do, best first."""
    rocm = [Path(each) for each in (os.environ.get("ROCM_PATH"), "/opt/rocm") if each]
    names = [str(root / folder / "clang++") for root in rocm for folder in ("lib/llvm/bin", "llvm/bin")]
    return tuple(found for name in (*names, *CLANG_NAMES) if (found := which(name)))


@cache
def _clang() -> tuple[Path, str] | None:
    """The compiler, and how it describes itself."""
    for path in _candidates():
        banner = run_tool([path, "--version"]).stdout.partition("\n")[0]
        number = re.search(r"clang version (\d+)", banner)
        if number and (banner.startswith("AMD") or int(number[1]) >= OLDEST_CLANG) and "Apple" not in banner:
            return path, banner
    return None


def find_clang() -> Path:
    found = _clang()
    if found is None:
        message = f"AMD chips need ROCm's clang, or clang {OLDEST_CLANG} or newer, and neither is installed"
        raise CompileError("toolchain", message, fix=f'{_INSTALL}; the simulator, as in "sim:gfx942", needs neither')
    return found[0]


def build(source: str, architecture: str, entries: Sequence[str], flags: Sequence[str], file: str | None) -> Binary:
    clang = str(find_clang())
    headers = () if re.search(r"^\s*#\s*include\s*<hip/", source, re.MULTILINE) else ("-nogpuinc", "-nogpulib")
    with temporary_folder() as folder:
        path, assembly, image = (Path(folder, name) for name in (_SOURCE_NAME, "kernel.s", "kernel.hsaco"))

        def compile_(text: str) -> CompletedProcess[str]:
            path.write_bytes(text.encode(errors="replace"))
            options = [*_FLAGS, _CODE_OBJECT, *headers, f"--offload-arch={architecture}", "-gline-tables-only", *flags]
            # The name and the folder are kept out of the output, so that it is the same each time.
            stable = ["-fdebug-compilation-dir=.", "-fuse-cuid=none", f"-fdebug-prefix-map={folder}=."]
            return run_tool([clang, *options, *stable, "-S", str(path), "-o", str(assembly)])

        compiled = compile_(source)
        if compiled.returncode:
            log = compile_(without_directives(source)).stderr.replace(str(path), _SOURCE_NAME)
            raise source_rejection("clang", source, _SOURCE_NAME, log, file)
        target = ["--target=amdgcn-amd-amdhsa", f"-mcpu={architecture}", "-nogpulib", _CODE_OBJECT]
        linked = run_tool([clang, *target, assembly.name, "-Wl,--strip-debug", "-o", image.name], folder)
        if linked.returncode:
            notes = linked.stderr.splitlines()[-20:]
            fix = "define it in the kernel's prelude" if "undefined" in linked.stderr else _INSTALL
            raise CompileError("toolchain", "the code object could not be linked", notes=notes, fix=fix)
        text = assembly.read_text(encoding="utf-8", errors="replace")
        return Binary(image.read_bytes(), text, compiled.stderr, usage_of(entries, _usage(text)))


def _usage(assembly: str) -> dict[str, Usage]:
    """From the code object's metadata (LLVM's AMDGPUUsage, "Code Object V3 and Above Metadata")."""
    usage = {}
    for record in assembly.partition("amdhsa.kernels:")[2].split("\n  - ")[1:]:
        fields = dict(re.findall(r"^ {4}\.(\w+): +(\S+)$", f"    {record}", re.MULTILINE))
        if "vgpr_count" in fields:
            usage[fields["name"]] = Usage(
                int(fields["vgpr_count"]),
                4 * int(fields.get("vgpr_spill_count", 0)),
                int(fields["private_segment_fixed_size"]),
                int(fields["group_segment_fixed_size"]),
            )
    return usage


def version() -> str:
    return "clang " + ", ".join(map(fingerprint, _candidates()))


def available() -> dict[str, str | None]:
    found = _clang()
    return {"clang": f"{found[1]} at {found[0]}" if found else None}
