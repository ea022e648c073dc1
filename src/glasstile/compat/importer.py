"""Modules that are only tables of other modules' names, and the import hooks that serve them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NoReturn

from glasstile.diagnostics import CompileError
from glasstile.kernels.compile.options import nearest
from glasstile.language.absent import UnknownName
from glasstile.language.tracer.tracing import here

# From a name to `"module:attribute"`, or to the object itself. The key "*" names a module that gives all other names.
Table = Mapping[str, Any]


@dataclass(frozen=True)
class Missing:
    """Can be imported, since scripts import at their top what only one of their options needs. Using it is an error."""

    what: str
    fix: str

    def __call__(self, *args: Any, **keywords: Any) -> NoReturn:
        raise CompileError("unsupported", f"glasstile has no {self.what}", here(), fix=self.fix)

    def __getattr__(self, name: str) -> Missing:
        if name.startswith("_"):
            raise AttributeError(name)
        return self


class _UnknownImport(CompileError, ModuleNotFoundError):
    """A `ModuleNotFoundError` too, so that a script can do without what it imports."""


class AliasModule(ModuleType):
    """Looks each name up when it is first used. With a `__call__` in its table, it is a function too."""

    def __init__(self, name: str, table: Table, children: Sequence[str]) -> None:
        super().__init__(name)
        self._table, self._children = table, children

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self._look_up("__call__")(*args, **keywords)

    def __dir__(self) -> list[str]:
        inherited = import_module(self._table["*"]).__all__ if "*" in self._table else ()
        return sorted({*inherited, *self._table, *self._children} - {"*", "__call__"})

    def __getattr__(self, name: str) -> Any:
        value = self._look_up(name)
        setattr(self, name, value)
        return value

    def _look_up(self, name: str) -> Any:
        if name in self._children:
            return import_module(f"{self.__name__}.{name}")
        if name in self._table:
            entry = self._table[name]
            if not isinstance(entry, str) or ":" not in entry:
                return entry
            module, _, attribute = entry.partition(":")
            return getattr(import_module(module), attribute) if attribute else import_module(module)
        if name == "__all__":
            return [each for each in dir(self) if not each.startswith("_")]
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(name)
        if "*" in self._table:
            return getattr(import_module(self._table["*"]), name)
        fix = nearest(name, dir(self)) or "docs/tilelang.md lists what is missing"
        raise UnknownName("unknown_name", f"glasstile has no `{self.__name__}.{name}`", here(), fix=fix)


class AliasFinder:
    """Serves the modules of `tables`, and the packages above them."""

    def __init__(self, tables: Mapping[str, Table]) -> None:
        packages = (name.rsplit(".", up)[0] for name in tables for up in range(1, name.count(".") + 1))
        self._tables = {**{name: {} for name in packages}, **tables}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self._tables:
            return ModuleSpec(name, self, origin="glasstile", is_package=True)  # type: ignore[arg-type]
        package, _, last = name.rpartition(".")
        if package not in self._tables:
            return None
        # `from package import last` ends up here too, once the package turns out not to have that name.
        try:
            getattr(sys.modules[package], last)
        except UnknownName as problem:
            raise _UnknownImport(problem.kind, problem.message, *problem.locations, fix=problem.fix) from None
        raise _UnknownImport("unknown_name", f"`{name}` is no module", here(), fix=f"`from {package} import {last}`")

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        parts = (name.rpartition(".") for name in self._tables)
        return AliasModule(spec.name, self._tables[spec.name], [last for first, _, last in parts if first == spec.name])

    def exec_module(self, module: ModuleType) -> None:
        """An alias has no code to run."""


class ImportWatcher:
    """Calls `then(module)` once someone else has imported the module `name`."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then, self._searching = name, then, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_tell(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                self._then(module)

        spec.loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec
