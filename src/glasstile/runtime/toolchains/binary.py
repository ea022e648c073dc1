"""What a toolchain gives back, and how its failures are shown."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from glasstile.diagnostics import NOWHERE, CompileError, Location
from glasstile.diagnostics.frozen import frozen
from glasstile.diagnostics.line_directives import DIRECTIVE, line_locations

if TYPE_CHECKING:
    from subprocess import CompletedProcess

_SHOWN_ERRORS = 5


class Usage(NamedTuple):
    """What one thread of a kernel takes. `static_shared_bytes`, per block, can only come from a prelude or an edit."""

    registers: int
    spill_bytes: int
    stack_bytes: int
    static_shared_bytes: int = 0


class Note(NamedTuple):
    """The assembler's word that it gave up some speed, such as C7510 for a serialised wgmma."""

    code: str
    message: str
    entry: str  # empty if it names none


@frozen
class Binary:
    """`image` is a cubin or a code object, `assembly` is PTX or amdgcn text, and `usage` has each entry in order."""

    image: bytes
    assembly: str
    log: str
    usage: dict[str, Usage]
    notes: tuple[Note, ...] = ()
    is_for_older_chip: bool = False  # the compiler does not know the chip that was asked for

    @property
    def loadable(self) -> bytes:
        """What the driver is given: the image, or else the PTX, which it assembles for its own chip."""
        return self.assembly.encode() + b"\0" if self.is_for_older_chip else self.image

    def to_json(self) -> dict[str, Any]:
        """Everything but the image."""
        return {name: value for name, value in vars(self).items() if name != "image"}

    @classmethod
    def from_json(cls, data: dict[str, Any], image: bytes) -> Binary:
        usage = {entry: Usage(*values) for entry, values in data["usage"].items()}
        return cls(image, **{**data, "usage": usage, "notes": tuple(Note(*each) for each in data["notes"])})


def run_tool(command: Sequence[str | Path], folder: Path | None = None) -> CompletedProcess[str]:
    import subprocess  # like `tempfile` below, it would take a tenth of the time of a cache hit to import

    try:
        return subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", errors="replace", check=False)
    except OSError as error:
        raise CompileError("toolchain", f"{command[0]} cannot be run: {error.strerror}", fix="reinstall it") from None


@contextmanager
def temporary_folder() -> Iterator[Path]:
    import tempfile

    try:
        with tempfile.TemporaryDirectory(prefix="glasstile-") as folder:
            yield Path(folder)
    except OSError as error:
        fix = "set TMPDIR to a folder that can be written"
        raise CompileError("toolchain", f"the tool's temporary files cannot be used: {error}", fix=fix) from None


def which(name: str, folders: Sequence[Path] | None = None) -> Path | None:
    """A program in `folders`, or else on PATH."""
    import shutil

    found = shutil.which(name, path=None if folders is None else os.pathsep.join(map(str, folders)))
    return Path(found) if found else None


def fingerprint(path: Path | None) -> str:
    """Tells one installed version of a tool from another."""
    if path is None:
        return "none"
    status = os.stat(path)
    return f"{os.path.realpath(path)} {status.st_size} {status.st_mtime_ns}"


def usage_of(entries: Sequence[str], found: dict[str, Usage]) -> dict[str, Usage]:
    for entry in entries:
        if entry not in found:
            fix = 'keep its name, and `extern "C"`, when editing the code'
            raise CompileError("toolchain", f"the code that was built has no kernel `{entry}`", fix=fix)
    return {entry: found[entry] for entry in entries}


def without_directives(source: str) -> str:
    """The same lines, for which a compiler cites their own numbers."""
    return DIRECTIVE.sub("", source)


def rejection(
    tool: str, what: str, text: str, errors: Sequence[tuple[int, str]], log: str, file: str | None,
    locations: dict[int, Location], fix: str = "",
) -> CompileError:  # fmt: skip
    """`errors` holds a line of `text` and a message for each. They are shown in `file`, or else in the Python."""
    if not errors:
        return CompileError("toolchain", f"{tool} failed", notes=log.strip().splitlines()[-20:], fix=fix)
    lines, shown = text.split("\n"), errors[:_SHOWN_ERRORS]
    places = (Location(file, number) if file else locations.get(number, NOWHERE) for number, _ in shown)
    notes = []
    for number, message in shown:
        notes.append(f"line {number} of the {what}: {message}")
        notes += [f"    {line.strip()[:200]}" for line in lines[number - 1 : number]]
    return CompileError(
        "toolchain", f"{tool} rejects the {what}: {errors[0][1]}", *dict.fromkeys(places), notes=notes, fix=fix
    )


def source_rejection(tool: str, source: str, name: str, log: str, file: str | None) -> CompileError:
    """From the log of compiling `without_directives(source)` under `name`."""
    pattern = rf"^{re.escape(name)}[(:](\d+)(?:\)|:\d+): (?:catastrophic |fatal )?error[^:]*: (.*)"
    errors = [(int(number), message) for number, message in re.findall(pattern, log, re.MULTILINE)]
    fix = ""
    if "cannot open source file" in log or "could not open source file" in log:
        fix = "for CUDA's headers, `pip install nvidia-cuda-runtime`; for your own, pass `-I` in `compile_flags`"
    return rejection(tool, "source", source, errors, log, file, line_locations(source), fix)
