"""The source and the assembly as rows of `[line, text, place]`, without the directives that only say where from."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any

from glasstile.diagnostics import Error, Location
from glasstile.diagnostics.line_directives import DIRECTIVE, line_locations, unescape
from glasstile.kernels.compile.build import Build
from glasstile.kernels.compile.stages import DEVICE_STAGES
from glasstile.runtime.toolchains.nvidia import ptx_locations
from glasstile.tools.inspect.report.places import NO_PLACE, Places
from glasstile.tools.inspect.sass import sass_rows

Rows = Iterator[tuple[int, str, int]]

_TITLES = {"nvidia": "CUDA", "amd": "HIP", "ptx": "PTX", "sass": "SASS", "amdgcn": "AMDGCN"}
_PTX_NOISE = re.compile(r"\s*($|\.loc\s|\.file\s|// (begin|end) inline asm)")
_PTX_INSTRUCTION = re.compile(r"\s*[a-z@{].*;")
_AMD_FILE = re.compile(r'\s*\.file\s+(\d+) "(.*?)"(?: "(.*?)")?(?: md5 \w+)?$')
_AMD_LOC = re.compile(r"\s*\.loc\s+(\d+) (\d+)")
_AMD_NOISE = re.compile(r"\s*($|\.Ltmp\d+:|\.cfi_|;;#ASM)")


def _source(build: Build, places: Places) -> Rows:
    locations = line_locations(build.source)
    for number, line in enumerate(build.source.rstrip().split("\n"), 1):
        if not DIRECTIVE.match(line):
            yield (
                number,
                line,
                NO_PLACE if line.strip() in ("}", "#pragma unroll") else places.known(locations.get(number)),
            )


def _ptx(build: Build, places: Places) -> Rows:
    text = re.split(r"\n\s*\.section\s+\.debug_", build.binary.assembly)[0]
    locations = ptx_locations(build.binary.assembly)
    for number, line in enumerate(text.split("\n"), 1):
        if not _PTX_NOISE.match(line):
            place = places.known(locations.get(number)) if _PTX_INSTRUCTION.match(line) else NO_PLACE
            yield number, re.sub(r" ?\t", " ", re.sub(r"^\t", "  ", line)), place


def _sass(build: Build, places: Places) -> Rows:
    """Yield the rows of SASS, each labelled with its address."""
    for row in sass_rows(build.binary.image, build.binary.assembly):
        if row.address is None:
            yield -1, row.text, NO_PLACE
        else:
            yield row.address, f"{row.predicate:>6}{row.text}", places.known(row.loc)


def _amdgcn(build: Build, places: Places) -> Rows:
    """Yield the rows of AMDGCN. clang cites line 0 for what it merged or moved, and such a row has no place."""
    files, place, is_shown = {}, NO_PLACE, True
    for number, line in enumerate(build.binary.assembly.split("\n"), 1):
        if re.match(r"\s*\.(section|text|amdgpu_metadata)\b", line):
            is_shown = ".debug_" not in line
        if file := _AMD_FILE.match(line):
            files[file[1]] = os.path.join(*(unescape(part) for part in file.groups()[1:] if part is not None))
        elif loc := _AMD_LOC.match(line):
            place = places.known(Location(files.get(loc[1], ""), int(loc[2])))
        elif is_shown and not _AMD_NOISE.match(line):
            yield number, line.replace("\t", "  "), place if re.match(r"\t[a-z]", line) else NO_PLACE


_READERS = {"source": _source, "ptx": _ptx, "sass": _sass, "amdgcn": _amdgcn}


def device_listings(build: Build, places: Places) -> list[dict[str, Any]]:
    """Return the source and the assembly. A stage whose tool is missing or refuses has the error in place of rows."""
    listings = []
    for stage in DEVICE_STAGES[build.chip.vendor]:
        listing: dict[str, Any] = {
            "stage": stage,
            "title": _TITLES.get(stage) or _TITLES[build.chip.vendor],
            "rows": [],
        }
        try:
            listing["rows"] = list(_READERS[stage](build, places))
        except Error as problem:
            listing["problem"] = str(problem)
        listings.append(listing)
    return listings
