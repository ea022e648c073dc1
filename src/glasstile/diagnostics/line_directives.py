"""Writing and reading the `#line` directives that tie generated C to the user's Python."""

from __future__ import annotations

import re

from glasstile.diagnostics.location import Location

DIRECTIVE = re.compile(r'^#line (\d+)(?: "(.*)")?[ \t\r]*$', re.MULTILINE)
_ESCAPE = re.compile(rb"\\([0-7]{1,3}|.)")


def c_string(text: str) -> str:
    """Return a C string literal, in ASCII, that holds `text` as UTF-8."""
    data = text.encode(errors="surrogateescape")
    plain = (f"\\{chr(b)}" if b in b'"\\' else chr(b) if 32 <= b < 127 else f"\\{b:03o}" for b in data)
    return '"' + "".join(plain).replace("??", "?\\077") + '"'  # two question marks may begin a trigraph


def file_literal(file: str) -> str:
    """Return a file's name as a C string.

    The assemblers cannot read a quote or a control character in a name however it is escaped, so those get codes.
    """
    return c_string(re.sub(r'["\0-\x1f]|%(?=[0-2][0-9A-F])', lambda found: f"%{ord(found[0]):02X}", file))


def unescape(literal: str) -> str:
    """Undo `file_literal`, for what stands between the quotes."""

    def byte(escape: re.Match[bytes]) -> bytes:
        return bytes([int(escape[1], 8) & 0xFF]) if escape[1][0] in b"01234567" else escape[1]

    coded = _ESCAPE.sub(byte, literal.encode(errors="surrogateescape")).decode(errors="surrogateescape")
    return re.sub(r"%([0-2][0-9A-F])", lambda code: chr(int(code[1], 16)), coded)


def line_locations(text: str) -> dict[int, Location]:
    """Return, for each line of C, counted from 1, what the nearest directive above it names."""
    found: dict[int, Location] = {}
    where = None
    for number, line in enumerate(text.split("\n"), 1):
        if directive := DIRECTIVE.match(line):
            file = unescape(directive[2]) if directive[2] is not None else where.file if where else ""
            where = Location(file, int(directive[1]))
        elif where is not None and line:
            found[number] = where
    return found
