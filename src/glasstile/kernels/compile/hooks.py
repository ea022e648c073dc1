"""Ways for a user to watch a compile or to step into it. A kernel keeps the hooks that it was compiled under."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

from glasstile import ir
from glasstile.diagnostics import NOWHERE, CompileError, Error, Location
from glasstile.diagnostics.frozen import frozen, frozen_by_identity
from glasstile.diagnostics.notices import notice
from glasstile.isa.chips import Chip
from glasstile.kernels.compile.options import nearest
from glasstile.passes.context import Context, Pass
from glasstile.runtime.targets import PLATFORMS, Target


def _name(function: Any) -> str:
    return getattr(function, "__qualname__", None) or repr(function)


def _definition(function: Any) -> Location:
    code = getattr(function, "__code__", None)
    return Location(code.co_filename, code.co_firstlineno) if code else NOWHERE


def call_hook(function: Callable[..., Any], stage: str, *args: Any, gives: type = object) -> Any:
    """Call a user's function, and blame it by name for what goes wrong."""
    try:
        result = function(*args)
    except Exception as error:
        message = f"the hook `{_name(function)}` raised {type(error).__name__} at the stage `{stage}`: {error}"
        raise CompileError("hook", message, _definition(function)) from error
    if not isinstance(result, gives) or (gives is str and not str(result).strip()):
        what = "no text" if gives is str else f"no {gives.__name__}"
        message = f"the hook `{_name(function)}` returned {what} at the stage `{stage}`, but {result!r:.60}"
        raise CompileError("hook", message, _definition(function), fix="return what is to be built")
    return result


@frozen_by_identity
class Rewrite:
    """With a `platform` it is a post-processor of TileLang's: for that platform only, and also given the target."""

    stage: str
    function: Callable[..., str]
    platform: str | None = None


@frozen
class Insertion:
    """A user's pass, and the pass that it directly follows or precedes."""

    added: Pass
    anchor: str
    follows: bool


@frozen_by_identity
class Hooks:
    """Compared by identity, since the same function may do something else in another `with` block."""

    observers: tuple[Callable[[str, str], Any], ...] = ()
    rewrites: tuple[Rewrite, ...] = ()
    insertions: tuple[Insertion, ...] = ()

    def rewrites_for(self, stage: str, chip: Chip) -> list[Rewrite]:
        return [
            each for each in self.rewrites if each.stage == stage and each.platform in (None, PLATFORMS[chip.vendor])
        ]

    def rewritten(self, stage: str, text: str, chip: Chip) -> str:
        if chip.vendor != "nvidia" and self.rewrites_for("ptx", chip):
            notice(f"{chip} has no PTX, so a rewrite of it does nothing")
        for each in self.rewrites_for(stage, chip):
            target = [str(Target(each.platform, chip))] if each.platform else []
            text = call_hook(each.function, stage, text, *target, gives=str)
        return text

    def within(self, passes: Sequence[Pass]) -> Hooks:
        """Without the insertions that need, or stand next to, a pass that is not among `passes`."""
        names, kept = {"traced", *(each.name for each in passes)}, []
        for each in self.insertions:
            if each.anchor in names and each.added.needs <= names:
                names.add(each.added.name)
                kept.append(each)
        return replace(self, insertions=tuple(kept))

    def with_insertions(self, passes: Sequence[Pass]) -> list[Pass]:
        result = list(passes)
        for each in self.insertions:
            names = ["traced", *(one.name for one in result)]
            if each.anchor not in names[not each.follows :]:
                message = f"`{each.added.name}` is placed next to `{each.anchor}`, which is no pass of this target"
                notes = [f"passes: {', '.join(names[1:])}"]
                raise CompileError("pass_order", message, notes=notes, fix=nearest(each.anchor, names[1:]))
            result.insert(names.index(each.anchor) - (not each.follows), each.added)
        return result


_NONE = Hooks()
_scoped: ContextVar[Hooks] = ContextVar("hooks", default=_NONE)
_postprocessors: tuple[Rewrite, ...] = ()
_registering = threading.Lock()
_combined: tuple[Any, Hooks] = (None, _NONE)  # the last result of `active_hooks`, after what it was made from


def active_hooks() -> Hooks:
    """The hooks that a compile in this thread would get now."""
    global _combined
    scoped, registered = _scoped.get(), _postprocessors
    if not registered:
        return scoped
    parts, hooks = _combined
    if parts != (scoped, registered):
        hooks = replace(scoped, rewrites=(*registered, *scoped.rewrites))
        _combined = (scoped, registered), hooks
    return hooks


@contextmanager
def _adding(field: str, hook: Any) -> Iterator[None]:
    outer = _scoped.get()
    token = _scoped.set(replace(outer, **{field: (*getattr(outer, field), hook)}))
    try:
        yield
    finally:
        _scoped.reset(token)


@contextmanager
def only(hooks: Hooks) -> Iterator[None]:
    """Inside the `with` block, compiles get what `active_hooks` gave in another thread or process."""
    token = _scoped.set(replace(hooks, rewrites=tuple(each for each in hooks.rewrites if each not in _postprocessors)))
    try:
        yield
    finally:
        _scoped.reset(token)


def _require_callable(function: Any) -> None:
    if not callable(function):
        raise CompileError("hook", f"a hook must be a function, not {function!r:.60}")


def observe(function: Callable[[str, str], Any]) -> AbstractContextManager[None]:
    """Inside the `with` block, each compile calls `function(stage, text)` for every stage, in order."""
    _require_callable(function)
    return _adding("observers", function)


def rewrite(stage: str, function: Callable[[str], str]) -> AbstractContextManager[None]:
    """Inside the `with` block, what `function(text)` returns for `"source"` or `"ptx"` is what gets built."""
    if stage not in ("source", "ptx"):
        fix = "to change the IR, use `gt.insert_pass`"
        raise CompileError("hook", f'only "source" and "ptx" can be rewritten, not {stage!r}', fix=fix)
    _require_callable(function)
    return _adding("rewrites", Rewrite(stage, function))


def _run_checked(given: Pass, program: ir.Program, context: Context) -> ir.Program:
    try:
        result = given.run(program, context)
    except Error:
        raise
    except Exception as error:
        raise CompileError("hook", f"the pass `{given.name}` raised {type(error).__name__}: {error}") from error
    if not isinstance(result, ir.Program):
        raise CompileError("hook", f"the pass `{given.name}` returned no program, but {result!r:.60}")
    ir.verify(result)
    return result


def insert_pass(
    added: Pass | Callable[[ir.Program, Context], ir.Program], *, after: str | None = None, before: str | None = None
) -> AbstractContextManager[None]:
    """Inside the `with` block, run `added` directly `after` or `before` the stage of that name."""
    if (after is None) == (before is None):
        raise CompileError("pass_order", "a pass needs exactly one of `after=` and `before=`")
    if not isinstance(added, Pass):
        _require_callable(added)
        added = Pass(getattr(added, "__name__", "user_pass"), added)
    checked = replace(added, run=partial(_run_checked, added))  # no closure, so that it can go to another process
    checked.run.__doc__ = added.run.__doc__
    return _adding("insertions", Insertion(checked, after or before or "", follows=before is None))


def _register(platform: str, function: Callable[[str, str], str] | None, override: bool) -> Any:
    global _postprocessors
    if function is not None:
        _require_callable(function)
    with _registering:
        others = tuple(each for each in _postprocessors if each.platform != platform)
        if others != _postprocessors and not override:
            raise CompileError("hook", f"a {platform} post-processor is registered already", fix="pass override=True")
        _postprocessors = others if function is None else (*others, Rewrite("source", function, platform))
    return function


def register_cuda_postproc(func: Callable[[str, str], str] | None, override: bool = True) -> Any:
    """From now on, in every thread, build `func(code, target)` in place of the CUDA source. `None` ends that."""
    return _register("cuda", func, override)


def register_hip_postproc(func: Callable[[str, str], str] | None, override: bool = True) -> Any:
    """As `register_cuda_postproc`, for HIP source."""
    return _register("hip", func, override)
