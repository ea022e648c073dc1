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

from glasstile.compat import unsupported
from glasstile.diagnostics import CompileError
from glasstile.language.tracer.absent import Missing, UnknownName, misspelling_of
from glasstile.language.tracer.tracing import here

# From a name to `"module:attribute"`, to a `Computed`, or to the object itself.
# The key "*" names a module that gives all other names.
Table = Mapping[str, Any]


@dataclass(frozen=True)
class Computed:
    """A value that depends on the machine, and is worked out when it is asked for."""

    compute: Callable[[], Any]


class _UnknownImport(CompileError, ModuleNotFoundError):
    """A `ModuleNotFoundError` too, so that a script can do without what it imports."""


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _resolved(entry: Any) -> Any:
    if isinstance(entry, Computed):
        return entry.compute()
    if not isinstance(entry, str) or ":" not in entry:
        return entry
    module, _, attribute = entry.partition(":")
    return getattr(import_module(module), attribute) if attribute else import_module(module)


class AliasModule(ModuleType):
    """Looks each name up when it is used. With a `__call__` in its table, it is a function too.

    `elsewhere` has the names of the whole package, since its modules import one another's, and so give them too.
    """

    def __init__(self, name: str, table: Table, children: Sequence[str], elsewhere: Table) -> None:
        super().__init__(name)
        self._table, self._children, self._elsewhere = table, children, elsewhere

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self._table.get("__call__", self._refuse)(*args, **keywords)

    def _refuse(self, *args: Any, **keywords: Any) -> NoReturn:
        if fix := unsupported.module_fix(self.__name__):
            Missing(self.__name__, fix)()
        raise CompileError("type", f"`{self.__name__}` is a module, so it cannot be called", here())

    def __dir__(self) -> list[str]:
        inherited = import_module(self._table["*"]).__all__ if "*" in self._table else ()
        return sorted({*inherited, *self._table, *self._children} - {"*", "__call__"})

    def __getattr__(self, name: str) -> Any:
        value = self._look_up(name)
        if not isinstance(self._table.get(name), Computed):
            setattr(self, name, value)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        """Importing `tilelang.language.print` must not replace `T.print`."""
        if not (isinstance(value, AliasModule) and name in dir(self) and "*" in self._table):
            super().__setattr__(name, value)

    def _look_up(self, name: str) -> Any:
        inherited = import_module(self._table["*"]) if "*" in self._table else None
        if name in self._table:
            return _resolved(self._table[name])
        if inherited and not _is_special(name) and hasattr(inherited, name):
            return getattr(inherited, name)
        if name in self._children:
            return import_module(f"{self.__name__}.{name}")
        if name == "__all__":
            hidden = set(self._children) - set(inherited.__all__) if inherited else ()  # such as `math` and `random`
            return [each for each in dir(self) if not each.startswith("_") and each not in hidden]
        if _is_special(name):
            raise AttributeError(name)
        if name in self._elsewhere and not unsupported.is_foreign(self.__name__):
            return _resolved(self._elsewhere[name])
        path = f"{self.__name__}.{name}"
        if unsupported.is_listed_module(path):
            return import_module(path)
        if fix := unsupported.name_fix(self.__name__, name):
            return Missing(path, fix)
        if inherited:
            return getattr(inherited, name)  # for its error
        near = misspelling_of(name, dir(self))
        fix = f"did you mean `{near}`?" if near else "docs/tilelang.md lists what is missing"
        raise UnknownName("unknown_name", f"glasstile has no `{path}`", here(), fix=fix)


class AliasFinder:
    """Serves the modules of `tables`, the packages above them, and those that `unsupported` explains."""

    def __init__(self, tables: Mapping[str, Table]) -> None:
        packages = (name.rsplit(".", up)[0] for name in tables for up in range(1, name.count(".") + 1))
        self._tables = {**{name: {} for name in packages}, **tables}
        self._everywhere: dict[str, dict[str, Any]] = {}
        for name, table in reversed(list(tables.items())):
            self._everywhere.setdefault(name.partition(".")[0], {}).update(table)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, last = name.rpartition(".")
        if name not in self._tables and not isinstance(sys.modules.get(package), AliasModule):
            return None
        if name in self._tables or unsupported.module_fix(name):
            return ModuleSpec(name, self, origin="glasstile", is_package=True)  # type: ignore[arg-type]
        # `from package import last` ends up here too, once the package turns out not to have that name.
        try:
            getattr(sys.modules[package], last)
        except UnknownName as problem:
            raise _UnknownImport(problem.kind, problem.message, *problem.locations, fix=problem.fix) from None
        raise _UnknownImport("unknown_name", f"`{name}` is no module", here(), fix=f"`from {package} import {last}`")

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        parts = (name.rpartition(".") for name in self._tables)
        children = [last for first, _, last in parts if first == spec.name]
        elsewhere = self._everywhere[spec.name.partition(".")[0]]
        return AliasModule(spec.name, self._tables.get(spec.name, {}), children, elsewhere)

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
