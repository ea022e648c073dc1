"""From CUDA C++ to PTX and a cubin, and back to SASS."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from glasstile.diagnostics import CompileError, Location
from glasstile.diagnostics.line_directives import line_locations, unescape
from glasstile.runtime.toolchains import nvidia_libraries as tools
from glasstile.runtime.toolchains import ptx_repairs
from glasstile.runtime.toolchains.binary import (
    Binary,
    Note,
    Usage,
    fingerprint,
    rejection,
    run_tool,
    source_rejection,
    temporary_folder,
    usage_of,
    without_directives,
)

# Variables that are never read, or read before they are set, are how padding and unused registers look in C.
_OPTIONS = ("-std=c++17", "-lineinfo", "--diag-suppress=177,549,550")
_PTX_ERROR = re.compile(r"line (\d+); (?:error|fatal)\s*: (.*)")
_LOC = re.compile(r"\s*\.loc\s+(\d+) (\d+) \d+(?:.*inlined_at (\d+) (\d+))?")


def _options(source: str, architecture: str, flags: Sequence[str]) -> list[str]:
    options = [f"-arch={architecture}", *_OPTIONS]
    if re.search(r"^\s*#\s*include", source, re.MULTILINE):
        options += [f"-I{folder}" for folder in (Path.cwd(), *tools.include_folders())]
    elif tools.nvrtc_version() >= (12, 4):
        options.append("--minimal")
    if tools.nvrtc_version() >= (12, 9):  # else it starts the driver, and a hit in the driver's cache has no log
        options.append("--no-cache")
    return [*options, "--ptxas-options=-v", *flags]


def build(
    source: str, architecture: str, entries: Sequence[str], flags: Sequence[str], ptx: str | None,
    rewrite_ptx: Callable[[str], str] | None, source_file: str | None, ptx_file: str | None,
) -> Binary:  # fmt: skip
    wanted, architecture = architecture, _nearest_known(architecture)
    if ptx is None:
        output = _compile(source, architecture, flags, source_file)
        ptx = ptx_repairs.repair(output.ptx)
        if tools.nvrtc_version() >= ptx_repairs.FIRST_SOUND_VERSION:
            output = output._replace(ptx=ptx)
    else:
        output = tools.Output("")
    if rewrite_ptx is not None:
        ptx = rewrite_ptx(ptx)
    if ptx != output.ptx or not output.cubin:
        output = _assemble(ptx, architecture)
        if not output.cubin:
            raise _ptx_rejection(source, ptx, output.log, ptx_file)
    usage = usage_of(entries, _usage(output.log))
    return Binary(output.cubin, ptx, output.log, usage, _notes(output.log), is_for_older_chip=architecture != wanted)


def _nearest_known(architecture: str) -> str:
    """For a chip that is newer than NVRTC, the newest before it. The driver then assembles that one's PTX."""
    capability, known = int(re.sub(r"\D", "", architecture)), tools.nvrtc_architectures()
    older = [each for each in known if each < capability]
    return architecture if capability in known or not older else f"sm_{max(older)}"


def _compile(source: str, architecture: str, flags: Sequence[str], file: str | None) -> tools.Output:
    output = tools.run_nvrtc(source, _options(source, architecture, flags))
    if output.cubin:
        return output
    # Compile again, and stop before the assembler: either that gives the PTX that it cites, or an error in the C++.
    in_ptx = _PTX_ERROR.search(output.log) is not None
    text = source if in_ptx and not file else without_directives(source)
    again = tools.run_nvrtc(text, _options(source, architecture.replace("sm_", "compute_"), flags))
    if not again.ptx:
        raise source_rejection("NVRTC", source, tools.SOURCE_NAME, again.log, file)
    if in_ptx and file:
        raise _ptx_rejection(
            source, again.ptx, tools.run_nvrtc(text, _options(source, architecture, flags)).log, None, file
        )
    raise _ptx_rejection(source, again.ptx, output.log, None)


def _assemble(ptx: str, architecture: str) -> tools.Output:
    """ptxas comes first, since its code is NVRTC's exactly. Each must be as new as the PTX.

    The code of a later major version might not load on this driver, so such a ptxas is passed over.
    """
    output = None
    if (ptxas := tools.find_program("ptxas")) and tools.ptxas_major(ptxas) <= tools.nvrtc_version()[0]:
        output = tools.run_ptxas(ptxas, ptx, architecture)
    if (output is None or "Unsupported .version" in output.log) and (linker := tools.find_library(tools.NVJITLINK)):
        output = tools.run_nvjitlink(linker, ptx, architecture)
    if output is None:
        message = "edited or repaired PTX needs an assembler, and neither nvJitLink nor ptxas is installed"
        raise CompileError(
            "toolchain",
            message,
            fix="`pip install nvidia-nvjitlink`, with `-cu12` for NVRTC 12, or put `ptxas` on PATH",
        )
    return output


def ptx_locations(ptx: str) -> dict[int, Location]:
    """For each line of PTX, counted from 1, the outermost source line that it comes from."""
    files = {number: unescape(name) for number, name in re.findall(r'^\s*\.file\s+(\d+) "(.*)"', ptx, re.MULTILINE)}
    outermost: dict[tuple[str, str], tuple[str, str]] = {}
    found, where = {}, None
    for number, line in enumerate(ptx.split("\n"), 1):
        if loc := _LOC.match(line):
            own, caller = (loc[1], loc[2]), (loc[3], loc[4])
            file, row = outermost[own] = outermost.get(caller, caller) if loc[3] else own
            where = Location(files[file], int(row)) if file in files and int(row) else where
        elif where is not None:
            found[number] = where
    return found


def _ptx_rejection(source: str, ptx: str, log: str, file: str | None, source_file: str | None = None) -> CompileError:
    # The compiler joins a relative name to the working directory, so take each name as the source spells it.
    spelt = {Path(where.file).name: where.file for where in line_locations(source).values()}
    if source_file:
        spelt = {Path(tools.SOURCE_NAME).name: source_file}
    locations = {
        number: Location(spelt[name], where.line)
        for number, where in ptx_locations(ptx).items()
        if (name := Path(where.file).name) in spelt
    }
    errors = [(int(number), message) for number, message in _PTX_ERROR.findall(log)]
    error = rejection("ptxas", "PTX", ptx, errors, log, file, locations)
    if tools.nvrtc_version() < (12, 4) and re.search(r"\.e[45]m[32]", ptx):
        error.fix = "fp8 products on sm_89 need NVRTC 12.4 or newer: install one, or name one in GLASSTILE_NVRTC"
    return error


def _usage(log: str) -> dict[str, Usage]:
    def number(pattern: str, text: str) -> int:
        found = re.search(pattern, text)
        return int(found[1]) if found else 0

    patterns = (r"Used (\d+) registers", r"(\d+) bytes spill stores", r"(\d+) bytes stack frame", r"(\d+) bytes smem")
    _, *sections = re.split(r"Compiling entry function '([^']*)'", log)
    return {
        entry: Usage(*(number(pattern, text) for pattern in patterns))
        for entry, text in zip(sections[::2], sections[1::2])
    }


def _notes(log: str) -> tuple[Note, ...]:
    notes = []
    for code, message in re.findall(r"\((C75\d\d)\)\s*(.*)", log):
        entry = re.search(r"function '([^']*)'", message)
        notes.append(Note(code, message.strip(), entry[1] if entry else ""))
    return tuple(dict.fromkeys(notes))


def disassemble(image: bytes, lines: bool) -> str:
    nvdisasm = tools.find_program("nvdisasm")
    if nvdisasm is None:
        raise CompileError(
            "toolchain",
            "SASS needs nvdisasm, which is not installed",
            fix="on Linux and Windows, `pip install nvidia-cuda-nvdisasm`",
        )
    with temporary_folder() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(image)
        done = run_tool([nvdisasm, "-c", *(["-gi"] if lines else []), path])
    if done.returncode:
        raise CompileError("toolchain", "nvdisasm failed", notes=done.stderr.splitlines(), fix="install a newer one")
    return done.stdout


def version() -> str:
    return f"nvrtc {fingerprint(tools.find_library(tools.NVRTC))}"


def other_versions() -> str:
    found = (tools.find_program("ptxas"), tools.find_library(tools.NVJITLINK), tools.find_program("nvdisasm"))
    return ", ".join(map(fingerprint, found))


def available() -> dict[str, str | None]:
    nvrtc = tools.find_library(tools.NVRTC)
    others = {name: tools.find_program(name) for name in ("nvdisasm", "ptxas")}
    others["nvJitLink"] = tools.find_library(tools.NVJITLINK)
    described = "{}.{} at {}".format(*tools.nvrtc_version(), nvrtc) if nvrtc else None
    return {"NVRTC": described} | {name: str(path) if path else None for name, path in others.items()}
