"""Makes `import tilelang` give glasstile, and undoes that."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from glasstile.compat import placement
from glasstile.compat.importer import AliasFinder, AliasModule, ImportWatcher
from glasstile.compat.names import MODULES
from glasstile.compat.torch_host import cuda_on_host
from glasstile.diagnostics import Error
from glasstile.diagnostics.notices import notice
from glasstile.runtime.targets import parse_target

_PACKAGES = ("tilelang", "tvm")
_installed: list[Installation] = []


class Installation:
    """Lasts until `uninstall()`, or until the end of the `with` block that it heads."""

    def __init__(self, target: Any) -> None:
        self._undo = ExitStack()
        if not _installed:
            self._alias_modules()
        _installed.append(self)
        self._undo.callback(_installed.remove, self)
        self._undo.enter_context(placement.preferring(target))
        if "torch" in sys.modules:
            self._place_tensors(sys.modules["torch"])
        else:
            self._add_finder(ImportWatcher("torch", self._place_tensors))

    def _add_finder(self, finder: Any) -> None:
        sys.meta_path.insert(0, finder)
        self._undo.callback(sys.meta_path.remove, finder)

    def _alias_modules(self) -> None:
        for name in _PACKAGES:
            if sys.modules.get(name) is not None:
                fix = f"call `gt.as_tilelang()` before the first `import {name}`"
                raise Error("shadowed", f"another `{name}` has been imported already", fix=fix)
        if (found := PathFinder.find_spec("tilelang")) and found.origin:
            notice(f"`import tilelang` now gives glasstile, and not {found.origin}")
        self._add_finder(AliasFinder(MODULES))
        self._undo.callback(_forget_aliases)

    def _place_tensors(self, torch: ModuleType) -> None:
        # Unlike `is_available`, `device_count` starts no driver, so a script may still set CUDA_VISIBLE_DEVICES.
        if not placement.tensors_on_host() and (parse_target("auto").kind == "sim" or not torch.cuda.device_count()):
            self._undo.enter_context(placement.on_host())
            self._undo.enter_context(cuda_on_host(torch))

    def uninstall(self) -> None:
        self._undo.close()

    def __enter__(self) -> Installation:
        return self

    def __exit__(self, *problem: object) -> None:
        self.uninstall()


def _forget_aliases() -> None:
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), AliasModule):  # `isinstance` would wake other libraries' lazy modules
            del sys.modules[name]


def install(target: Any = None) -> Installation:
    """From now on `import tilelang` and `import tvm` give glasstile.

    `target` replaces whichever target a kernel names. Without a GPU, or with a `sim` target, PyTorch's "cuda" tensors
    live on the CPU and kernels run in the simulator.
    """
    return Installation(None if target is None or target == "auto" else parse_target(target))


def run_script(path: str | os.PathLike[str], args: Sequence[str] = (), target: Any = None) -> dict[str, Any]:
    """Run a file as `python path *args` would, under `install(target)`. Returns its global names."""
    script = Path(path)
    if not script.is_file():
        raise Error("script", f"there is no file `{script}`")
    argv, search_path = sys.argv, sys.path[:]
    with install(target):
        sys.argv = [str(script), *args]
        sys.path.insert(0, str(script.resolve().parent))
        try:
            return runpy.run_path(str(script), run_name="__main__")
        finally:
            sys.argv, sys.path[:] = argv, search_path
