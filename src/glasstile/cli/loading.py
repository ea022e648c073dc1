"""From `FILE.py:NAME key=value ...` to a compiled kernel."""

from __future__ import annotations

import ast
import inspect
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from glasstile import ir
from glasstile.api import compiler
from glasstile.api.decorator import JITFunction
from glasstile.api.kernel import JITKernel
from glasstile.diagnostics import ArgumentError, Error
from glasstile.kernels.compile import dumps
from glasstile.kernels.compile.dispatch import Family, program_of
from glasstile.kernels.compile.options import nearest
from glasstile.kernels.compile.variant import Variant
from glasstile.language import dynamic
from glasstile.language.frontend.program import PrimFunc
from glasstile.runtime.signature import scalar_value
from glasstile.runtime.targets import parse_target
from glasstile.tools.inspect import dump_words

USAGE = "usage"  # the kind of an error in the command line itself
_KERNELS = (PrimFunc, Family, JITKernel, ir.Program)
_WORDS = {"true": True, "false": False, "none": None}  # as strings, all three would be true
_DYNAMIC = re.compile(r"""(?:T\.)?dynamic\(["']?(\w+)["']?\)""")  # a shell may have taken the quotes


@dataclass
class Subject:
    """One of `_KERNELS`, the options that its `gt.jit` gives, and the values given for its run-time scalars."""

    kernel: Any
    options: dict[str, Any] = field(default_factory=dict)
    sizes: dict[str, Any] = field(default_factory=dict)

    def compile(self, target: str | None, dump: Sequence[str] = ()) -> JITKernel:
        if isinstance(self.kernel, JITKernel):
            return _retargeted(self.kernel, target, dump)
        return compiler.compile(self.kernel, **{**self.options, "dump": dump, **({"target": target} if target else {})})


def _retargeted(kernel: JITKernel, target: str | None, dump: Sequence[str]) -> JITKernel:
    """Compile a kernel again for `target`, with the options and the hooks that it had."""
    where = parse_target(target or "auto") if target or str(kernel.target) == "sim" else kernel.target
    config = kernel.variants[0][1].config
    config = replace(config, dump=dump_words.parse(dump, config.hooks))
    chip = where.default_chip if target else kernel.chip
    again = JITKernel([(limits, Variant(each.program, None, config, chip)) for limits, each in kernel.variants], where)
    for build in again.builds:
        dumps.watch(build, ())
    dump_words.finish(again)
    return again


def parse_values(pairs: Sequence[str]) -> dict[str, Any]:
    """Each value is a Python literal, a size such as `T.dynamic("m")`, or else a string."""
    values = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not key.isidentifier():
            raise Error(USAGE, f"`{pair}` is not of the form key=value", fix="write, for example, `block=128`")
        if key in values:
            raise Error(USAGE, f"`{key}` is given twice")
        try:
            values[key] = ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError):
            if text.startswith(("(", "[", "{")):
                raise Error(USAGE, f"the value of `{key}` is not a Python literal: {text}") from None
            values[key] = dynamic(size[1]) if (size := _DYNAMIC.fullmatch(text)) else _WORDS.get(text, text)
    return values


def _import(path: Path) -> ModuleType:
    """Its neighbours can be imported, and what it keeps under `if __name__ == "__main__"` does not run."""
    if not path.is_file():
        raise Error(USAGE, f"there is no file `{path}`")
    path = path.resolve()
    module = ModuleType(path.stem if path.stem not in sys.modules else f"{path.stem}_file")
    module.__file__ = str(path)
    sys.path.insert(0, str(path.parent))
    sys.modules[module.__name__] = module
    loader = SourceFileLoader(module.__name__, str(path))
    exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
    return module


def _find(reference: str) -> tuple[Any, str]:
    file, colon, name = reference.rpartition(":")
    if not colon or not all(part.isidentifier() for part in name.split(".")):
        raise Error(USAGE, f"`{reference}` does not name a kernel", fix="write FILE.py:NAME")
    found: Any = _import(Path(file))
    offered = [
        key
        for key, value in vars(found).items()
        if isinstance(value, (*_KERNELS, JITFunction))
        or (inspect.isfunction(value) and value.__module__ == found.__name__)
    ]
    for part in name.split("."):
        if not hasattr(found, part):
            notes = [f"its kernels and functions: {', '.join(offered) or 'none'}"]
            raise Error(USAGE, f"`{file}` has no `{name}`", notes=notes, fix=nearest(name, offered))
        found = getattr(found, part)
    return found, name


def _take_arguments(function: Any, name: str, values: dict[str, Any]) -> inspect.BoundArguments:
    """Removes from `values` those that `function` has parameters for."""
    signature = inspect.signature(function)
    parameters = signature.parameters.values()
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    taken = {key: values.pop(key) for key in list(values) if takes_any or key in signature.parameters}
    required = (each.name for each in parameters if each.default is each.empty and "*" not in str(each)[:1])
    if missing := [key for key in required if key not in taken]:
        notes = [f"it is {name}{signature}", *(f"it has no parameter `{key}`" for key in values)]
        fix = f"add {' '.join(f'{key}=...' for key in missing)}"
        raise Error(USAGE, f"`{name}` needs a value for {', '.join(missing)}", notes=notes, fix=fix)
    leading = [taken.pop(each.name, each.default) for each in parameters if each.kind is each.POSITIONAL_ONLY]
    return signature.bind(*leading, **taken)


def _sizes(kernel: Any, name: str, values: Mapping[str, Any], parameters: Sequence[str]) -> dict[str, Any]:
    program = kernel.members[0][1] if isinstance(kernel, Family) else program_of(kernel)
    scalars = {var.name: var for var in program.scalars}
    for key in values.keys() - scalars.keys():
        known = [*parameters, *scalars]
        notes = [f"it takes: {', '.join(known) or 'nothing'}"]
        raise Error(USAGE, f"`{name}` has no parameter or size `{key}`", notes=notes, fix=nearest(key, known))
    return {key: scalar_value(scalars[key], value) for key, value in values.items()}


def load(reference: str, values: Mapping[str, Any], sizes: Mapping[str, Any]) -> Subject:
    """A factory takes the `values` that it has parameters for. The others, and `sizes`, are run-time scalars."""
    (named, name), rest = _find(reference), dict(values)
    found = named
    options: dict[str, Any] = {}
    parameters: list[str] = []
    while not isinstance(found, _KERNELS):
        if isinstance(found, JITFunction):
            options = found.options
            if found.is_eager:
                found, rest = _trace_eager(found, rest), {}
                continue
            found = found.func
        if not callable(found) or isinstance(found, type):
            what = f"{'is' if found is named else 'gives'} {found!r:.60}"
            fix = "name a `T.prim_func`, a function that returns one, a `gt.jit` function, a family or a kernel"
            raise Error(USAGE, f"`{name}` {what}, which is not a kernel", fix=fix)
        arguments = _take_arguments(found, name, rest)
        parameters += arguments.signature.parameters
        found = found(*arguments.args, **arguments.kwargs)
    return Subject(found, options, _sizes(found, name, {**rest, **sizes}, parameters))


def _trace_eager(function: JITFunction, values: Mapping[str, Any]) -> PrimFunc:
    try:
        return function.get_tir(**values)
    except ArgumentError as problem:
        raise Error(USAGE, problem.message, *problem.locations, notes=problem.notes, fix=problem.fix) from None
