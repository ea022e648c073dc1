"""The disk cache. It can only ever save time: whatever goes wrong with it is a miss.

An entry is one file, written beside its place and renamed into it, so no lock is needed:

    MAGIC, the SHA-256 of the key and of all that follows, one line of JSON, then raw bytes
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal

MAGIC = b"glasstile cache 1\n"
DEFAULT_LIMIT_MIB = 1024
_OURS = re.compile(r"[0-9a-f]{64}\.(entry|[0-9a-f]{16}\.partial)")  # nothing else in the folder is ever removed
_ABANDONED_SECONDS = 3600
_SWEEPS_PER_LIMIT = 16

_enabled = True


def disable_cache() -> None:
    """Neither read nor write the disk cache in this process."""
    global _enabled
    _enabled = False


def enable_cache() -> None:
    global _enabled
    _enabled = True


def is_enabled() -> bool:
    return _enabled


def user_folder(kind: Literal["cache", "data"]) -> Path:
    """glasstile's own among the user's caches, or among the data that must outlive them."""
    try:
        import platformdirs
    except ImportError:  # run from a checkout, without its dependencies
        usual = {"cache": "~/.cache", "data": "~/.local/share"}[kind]
        return Path(os.environ.get(f"XDG_{kind.upper()}_HOME") or os.path.expanduser(usual), "glasstile")
    find = platformdirs.user_cache_dir if kind == "cache" else platformdirs.user_data_dir
    return Path(find("glasstile", appauthor=False))


def folder() -> Path:
    chosen = os.environ.get("GLASSTILE_CACHE_DIR")
    return Path(os.path.expanduser(chosen)) if chosen else user_folder("cache")


def _usable_folder() -> Path | None:
    """There is none if the cache is off, or for a user without a home, as in many containers."""
    try:
        found = folder() if _enabled else None
    except RuntimeError:
        return None
    return None if str(found).startswith("~") else found


@cache
def _own_source() -> str:
    """A digest of glasstile itself, so that no edit or upgrade meets an older entry."""
    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for directory, children, names in os.walk(package):
        children[:] = sorted(child for child in children if child != "__pycache__")
        for name in sorted(names):
            with suppress(OSError), open(os.path.join(directory, name), "rb", buffering=0) as file:
                digest.update(os.fsencode(name) + file.read())
    return digest.hexdigest()


def key(*parts: Any) -> str:
    """`parts` must be everything that the entry depends on, as values whose `repr` shows all of them."""
    return hashlib.sha256(ascii((_own_source(), parts)).encode()).hexdigest()


def _checksum(entry_key: str, content: bytes) -> bytes:
    return hashlib.sha256(entry_key.encode() + content).digest()


def _is_private(status: os.stat_result) -> bool:
    """Entries hold code that gets run, so one that another user could have written is not read."""
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def read(entry_key: str) -> tuple[Any, bytes] | None:
    """The JSON and the bytes that were written under `entry_key`, if they are there and whole."""
    directory = _usable_folder()
    if directory is None:
        return None
    path = directory / f"{entry_key}.entry"
    try:
        with open(path, "rb") as file:
            stored = file.read() if _is_private(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    content = stored[len(MAGIC) + 32 :]
    if not stored.startswith(MAGIC + _checksum(entry_key, content)):
        return None
    with suppress(OSError):
        os.utime(path)  # eviction goes by last use
    record, _, blob = content.partition(b"\n")
    return json.loads(record), blob


def write(entry_key: str, record: Any, blob: bytes = b"") -> None:
    directory = _usable_folder()
    if directory is None:
        return
    content = json.dumps(record).encode() + b"\n" + blob
    partial = directory / f"{entry_key}.{os.urandom(8).hex()}.partial"
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(MAGIC + _checksum(entry_key, content) + content)
        os.replace(partial, directory / f"{entry_key}.entry")
        # Listing a full cache is slow, so a write sweeps with a chance in proportion to its size. The key is the dice.
        if int(entry_key[:8], 16) / 2**32 * _limit_bytes() <= len(content) * _SWEEPS_PER_LIMIT * 4:
            _sweep(directory)
    except OSError:
        with suppress(OSError):
            partial.unlink()


def _limit_bytes() -> int:
    try:
        return int(float(os.environ["GLASSTILE_CACHE_LIMIT_MIB"]) * 2**20)
    except (KeyError, ValueError, OverflowError):
        return DEFAULT_LIMIT_MIB * 2**20


def _sweep(directory: Path) -> None:
    """Remove what killed writers left behind, and the least recently used entries, leaving room under the limit."""
    entries = []
    for path in directory.iterdir():
        with suppress(OSError):
            if _OURS.fullmatch(path.name):
                status = path.stat()
                if path.suffix == ".entry":
                    entries.append((status.st_mtime, status.st_size, path))
                elif time.time() - status.st_mtime > _ABANDONED_SECONDS:
                    path.unlink()
    room_bytes = _limit_bytes() * (1 - 2 / _SWEEPS_PER_LIMIT)
    for _, size_bytes, path in sorted(entries, reverse=True):
        room_bytes -= size_bytes
        if room_bytes < 0:
            with suppress(OSError):
                path.unlink()
