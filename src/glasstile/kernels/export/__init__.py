"""Writes a kernel as C that needs no Python: a header, a source file and a CMake file."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from glasstile.codegen.names import KEYWORDS, c_name
from glasstile.diagnostics import CompileError, Error
from glasstile.diagnostics.notices import notice
from glasstile.kernels.export import cmake
from glasstile.kernels.export.device_code import device_code
from glasstile.kernels.export.wrapper import Wrapper

if TYPE_CHECKING:
    from glasstile.kernels.kernel import JITKernel


def host_source(kernel: JITKernel) -> str:
    """The source file, up to where its device code begins."""
    return Wrapper(kernel, c_name(kernel.program.name)).host_code()


def export(kernel: JITKernel, folder: str | os.PathLike[str], name: str) -> list[Path]:
    """Gives the paths of the header, the source and the CMake file. Nothing is written unless all of it builds."""
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()) or name in KEYWORDS:
        fix = f'pass one such as name="{c_name(str(name))}"'
        raise CompileError("export", f"the name {name!r} is not a C identifier", fix=fix)
    wrapper = Wrapper(kernel, name)
    if any(build.lowered.plan.log and build.lowered.plan.log.has_prints for build in wrapper.builds):
        notice(f"the export of `{kernel.program.name}` prints nothing: only a call from Python reads the prints")
    texts = {
        f"{name}.h": wrapper.header(),
        f"{name}.{wrapper.platform.suffix}": wrapper.host_code() + device_code(name, wrapper.builds),
        f"{name}.cmake": cmake.library(name, kernel.chip),
    }
    project = Path(folder, "CMakeLists.txt")
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for file, text in texts.items():
            Path(folder, file).write_text(text, encoding="utf-8")
        if not project.exists():  # one that is there is the user's, or ours and the same
            project.write_text(cmake.PROJECT, encoding="utf-8")
    except OSError as error:
        raise Error("export", f"cannot write to {folder}: {error.strerror}", fix="choose another folder") from None
    return [Path(folder, file) for file in texts]
