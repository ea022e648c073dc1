"""A cubin's SASS, with the source line of each instruction."""

from __future__ import annotations

import re
from typing import NamedTuple

from glasstile.diagnostics import Location
from glasstile.diagnostics.line_directives import unescape
from glasstile.runtime import toolchains
from glasstile.runtime.toolchains.nvidia import ptx_locations

_ORIGIN = re.compile(r'"(.*?)", line (\d+)')
_INSTRUCTION = re.compile(r"\s*/\*([0-9a-f]+)\*/\s*(@!?\w+ )?(.*?) ?;$")
_PTX_ENTRY = re.compile(r"\.entry\s+([\w$]+)")
_PTX_WGMMA = re.compile(r"\bwgmma\.mma_async\S*?\.m(\d+)n(\d+)k(\d+)")
_SASS_WGMMA = re.compile(r"[HQIB]GMMA\.(\d+)x(\d+)x(\d+)\S* (?!RZ\b)")  # one into RZ only closes an empty group

_Products = list[tuple[tuple[str, ...], Location | None]]  # the shape and the line of each wgmma


class SassRow(NamedTuple):
    """An instruction of the kernel `entry`, or without an `address` a label."""

    entry: str
    address: int | None
    predicate: str
    text: str
    loc: Location | None


def _rows(image: bytes) -> list[SassRow]:
    """Parse the disassembly.

    A chain of inlined calls ends at the user's line. A subroutine of ptxas's own, as for a division, has none.
    """
    rows, entry, loc, in_subroutine = [], "", None, False
    for line in toolchains.disassemble(image, lines=True).split("\n"):
        if line.lstrip().startswith("//## File"):
            chain = [Location(unescape(file), int(row)) for file, row in _ORIGIN.findall(line)]
            loc = chain[-1] if chain else None
        elif found := _INSTRUCTION.match(line):
            has_line = not in_subroutine and found[3] != "NOP"
            rows.append(SassRow(entry, int(found[1], 16), found[2] or "", found[3], loc if has_line else None))
        elif line.startswith(".text.") and line.endswith(":"):
            entry, loc, in_subroutine = line[len(".text.") : -1], None, False
        elif line.endswith(":"):
            in_subroutine |= line.startswith("$")
            rows.append(SassRow(entry, None, "", line, None))
    return rows


def _ptx_products(ptx: str) -> dict[str, _Products]:
    locations, entry = ptx_locations(ptx), ""
    found: dict[str, _Products] = {}
    for number, line in enumerate(ptx.split("\n"), 1):
        entry = named[1] if (named := _PTX_ENTRY.search(line)) else entry
        for shape in _PTX_WGMMA.findall(line):
            found.setdefault(entry, []).append((shape, locations.get(number)))
    return found


def sass_rows(image: bytes, ptx: str) -> list[SassRow]:
    """Return the rows of a cubin that was assembled from `ptx`.

    ptxas gives some wgmmas the line of a neighbour. It keeps their order, so they take their lines from the PTX,
    unless their shapes or most of their lines say that it has copied or moved a branch.
    """
    rows = _rows(image)
    for entry, products in _ptx_products(ptx).items():
        matches = ((at, _SASS_WGMMA.match(row.text)) for at, row in enumerate(rows) if row.entry == entry)
        shapes = {at: found.groups() for at, found in matches if found}
        cited = (rows[at].loc for at in shapes)
        agreeing = sum(
            mine is not None and loc is not None and mine.line == loc.line for mine, (_, loc) in zip(cited, products)
        )
        if list(shapes.values()) == [shape for shape, _ in products] and 2 * agreeing >= len(products):
            for at, (_, loc) in zip(shapes, products):
                rows[at] = rows[at]._replace(loc=loc)
    return rows
