"""Edit and rerun: a dumped source or PTX file in `GLASSTILE_EDIT_DIR` is built in place of what it was dumped from."""

from __future__ import annotations

import os
import re
import zlib
from pathlib import Path

from glasstile.diagnostics import CompileError
from glasstile.diagnostics.notices import notice
from glasstile.runtime.binaries import Text

_TAG_DIGITS = 8


def file_stem(name: str, identity: str, word: str) -> str:
    """A dump's file name, without its number and its suffix. The tag ties it to one build of one program."""
    return re.sub(r"[^\w.-]", "_", f"{name[:80]}.{identity[:_TAG_DIGITS]}.{word}")


def folder() -> str | None:
    return os.environ.get("GLASSTILE_EDIT_DIR") or None


def _marker(generated: str) -> str:
    return f"// glasstile dump {zlib.crc32(generated.encode('utf-8', 'backslashreplace')):08x}\n"


def sealed(text: str) -> str:
    """`text` with a last line that lets `find` tell an edited dump from one that is as it was written."""
    return text + _marker(text)


def _is_edited(text: str) -> bool:
    return text != sealed(text[: -len(_marker(""))])


def find(name: str, identity: str, stage: str) -> Text | None:
    """The dump of this stage of this build that was edited last."""
    directory = folder()
    if directory is None:
        return None
    stem = file_stem(name, identity, stage)
    any_build = re.compile(r"\d+_" + re.escape(stem).replace(identity[:_TAG_DIGITS], "[0-9a-f]+"))
    try:
        paths = sorted(path for path in Path(directory).iterdir() if any_build.fullmatch(path.stem))
        paths.sort(key=lambda path: path.stat().st_mtime_ns)
        edited = [Text(text, str(path)) for path in paths if _is_edited(text := path.read_text("utf-8-sig"))]
    except (OSError, UnicodeError) as error:
        raise CompileError("edit", f"GLASSTILE_EDIT_DIR cannot be read: {error}") from None
    ours = [each for each in edited if Path(str(each.origin)).stem.endswith(stem)]
    if edited and not ours:
        reason = "it was dumped for another program, chip, alignment or version"
        notice(f"not using {edited[-1].origin} for this build of `{name}`: {reason}")
    return ours[-1] if ours else None
