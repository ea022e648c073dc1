"""The toolchains, behind the disk cache."""

from __future__ import annotations

import os
import re

from glasstile.diagnostics.frozen import frozen
from glasstile.isa.chips import Chip
from glasstile.runtime import cache, toolchains
from glasstile.runtime.toolchains import Binary

_INCLUDE = r"(?m)^[ \t]*#[ \t]*include[ \t]*(?:<(.*?)>)?"
_HEADER_FLAGS = ("-I", "-i", "--include", "--pre-include", "@")


@frozen
class Text:
    """Source or PTX. `origin` is what errors cite its lines under, if it is not the compiler's own."""

    text: str
    origin: str | None = None


def _reads_users_files(source: str, flags: tuple[str, ...]) -> bool:
    """A header of the user's may change while the text that includes it does not.

    Only one in angle brackets that the working directory lacks is taken to be the toolchain's.
    """
    headers = re.findall(_INCLUDE, source) if "include" in source else []
    return any(not name or os.path.exists(name) for name in headers) or any(f.startswith(_HEADER_FLAGS) for f in flags)


def build(
    source: Text,
    ptx: Text | None,
    chip: Chip,
    entries: tuple[str, ...],
    assemble_for: str | None,
    flags: tuple[str, ...],
) -> Binary:
    """Compile `source` into a binary. If `ptx` is given, assemble that in place of the source's own PTX."""
    edited = ptx and (ptx.text, toolchains.other_versions())
    key = cache.key("binary", source.text, edited, chip.name, entries, assemble_for, flags, toolchains.version(chip))
    is_whole = not _reads_users_files(source.text, flags)
    if is_whole and (entry := cache.read(key)):
        return Binary.from_json(*entry)
    binary = toolchains.build(
        source.text,
        chip,
        entries,
        assemble_for=assemble_for,
        flags=flags,
        ptx=ptx.text if ptx else None,
        source_file=source.origin,
        ptx_file=ptx.origin if ptx else None,
    )
    if is_whole:
        cache.write(key, binary.to_json(), binary.image)
    return binary


def disassemble(image: bytes) -> str:
    key = cache.key("sass", image, toolchains.other_versions())
    if entry := cache.read(key):
        return str(entry[0])
    text = toolchains.disassemble(image)
    cache.write(key, text)
    return text
