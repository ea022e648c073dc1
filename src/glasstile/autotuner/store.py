"""The tuning file: `{"format": "glasstile tuning", "version": 1, "entries": {key: entry}}`, as JSON.

It holds only choices among the caller's own configurations, never code, so it is safe to share. Hours of tuning may be
in it, so what cannot be read is never overwritten.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import os
import stat
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from glasstile.runtime import cache

FORMAT, VERSION = "glasstile tuning", 1


@dataclass(frozen=True)
class Entry:
    """`index` is the winner's among the configurations, and `program` a digest of the IR that was tuned."""

    kernel: str
    sizes: str
    gpu: str
    config: str
    index: int
    program: str
    latency_ms: float
    ref_latency_ms: float | None

    def __post_init__(self) -> None:
        times = [self.latency_ms, 0 if self.ref_latency_ms is None else self.ref_latency_ms]
        if not all(isinstance(each, str) for each in (self.kernel, self.sizes, self.gpu, self.config, self.program)):
            raise TypeError(f"the entry for `{self.kernel}` holds something else in place of a text")
        if type(self.index) is not int or self.index < 0 or not all(0 <= each < math.inf for each in times):
            raise ValueError(f"the entry for `{self.kernel}` holds an impossible number")


class _Newer(Exception):
    """The file is whole, but a later glasstile wrote it."""


_DAMAGE = (ValueError, TypeError, KeyError, AttributeError, RecursionError)  # what parsing a damaged file raises


def tuning_file(chosen: str | os.PathLike[str] | None) -> Path | None:
    """The user's choice, or else a file in the user's data folder. A user without a home has none."""
    if named := chosen or os.environ.get("GLASSTILE_TUNING_FILE"):
        return Path(named).expanduser().resolve()
    with suppress(RuntimeError):
        path = cache.user_folder("data") / "tuning.json"
        if cache.is_enabled() and path.is_absolute():
            _carry_over(cache.folder() / "tuning.json", path := path.resolve())
            return path
    return None


def _carry_over(old: Path, path: Path) -> None:
    """Copy the results that release 0.1.0 kept in the cache. A mark there keeps a deleted entry from returning."""
    with suppress(OSError, _Newer, *_DAMAGE):
        content = old.read_bytes()
        mark = Path(f"{old}.carried-{hashlib.sha256(content + os.fsencode(path)).hexdigest()[:16]}")
        if not mark.exists() and (missing := _parse(content)):
            missing = {key: missing[key] for key in missing.keys() - read(path).keys()}
            if missing:
                _add(path, missing)
            mark.touch()


def _parse(content: bytes) -> dict[str, Entry]:
    stored: Any = json.loads(content)
    if stored["format"] != FORMAT or stored["version"] < VERSION:
        raise ValueError("it is not a tuning file")
    if stored["version"] > VERSION:
        raise _Newer(f"it has version {stored['version']}, and this glasstile reads version {VERSION}")
    return {key: Entry(**entry) for key, entry in stored["entries"].items()}


def read(path: Path) -> dict[str, Entry]:
    """It takes no lock, since the file is replaced in one step. So a file in a read-only folder serves too."""
    with suppress(OSError, _Newer, *_DAMAGE):  # `write` follows a miss, and says what is the matter
        return _parse(path.read_bytes())
    return {}


def _load(path: Path) -> dict[str, Entry]:
    """Call it with the lock held."""
    try:
        return _parse(path.read_bytes())
    except FileNotFoundError:
        return {}
    except _DAMAGE as error:
        names = (Path(f"{path}.damaged{f'-{number}' * (number > 1)}") for number in itertools.count(1))
        aside = path.rename(next(name for name in names if not os.path.lexists(name)))
        problem = f"{type(error).__name__}: {error}"
        warnings.warn(f"the tuning file {path} is damaged ({problem}), and is set aside as {aside}", stacklevel=2)
        return {}


def _replace(path: Path, text: str, like: os.stat_result | None) -> None:
    """In one step, once `text` is on the disk. The new file has the mode of `like`, and its owners where we may."""
    partial, mode = Path(f"{path}.{os.urandom(8).hex()}.partial"), 0o600 if like else 0o666
    try:
        with open(partial, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if like:
            for owners in ((-1, like.st_gid), (like.st_uid, -1)) if hasattr(os, "chown") else ():
                with suppress(OSError):
                    os.chown(partial, *owners)
            partial.chmod(stat.S_IMODE(like.st_mode))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _add(path: Path, added: Mapping[str, Entry]) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        status = path.stat() if path.exists() else None
        if status and not (status.st_mode & 0o222 and os.access(path, os.W_OK)):  # a rename would not ask
            raise PermissionError("it is read-only")
        entries = {name: asdict(each) for name, each in {**_load(path), **added}.items()}
        text = json.dumps({"format": FORMAT, "version": VERSION, "entries": entries}, indent=1, sort_keys=True)
        _replace(path, text + "\n", status)


def write(path: Path, key: str, entry: Entry, is_new: bool = True) -> None:
    """Unless `is_new`, the file has this result under another key, so a failure loses nothing."""
    try:
        _add(path, {key: entry})
    except (OSError, _Newer) as error:
        if is_new:
            message = f"the result is not stored, and the tuning file {path} is left as it is: {error}"
            warnings.warn(message, stacklevel=2)
