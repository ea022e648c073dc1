"""The few pieces of TVM that kernels use."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from glasstile.kernels.compile.hooks import register_cuda_postproc, register_hip_postproc
from glasstile.language.tracer.absent import Missing, lacking, misspelling_of
from glasstile.language.tracer.dtypes import NarrowType, VectorType, dtype
from glasstile.language.tracer.tracing import error

_NARROW_BITS = {"int1": 1, "uint1": 1, "int2": 2, "uint2": 2}
_HOOKS = {
    f"{prefix}_callback_{platform}_postproc": register
    for prefix in ("tvm", "tilelang")
    for platform, register in (("cuda", register_cuda_postproc), ("hip", register_hip_postproc))
}


class _NarrowType(str):
    """A type that nothing can store, which dequantising kernels name to learn its width."""

    lanes = 1

    @property
    def bits(self) -> int:
        return _NARROW_BITS[self]


class _OfTypes(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, dtype | NarrowType | VectorType | _NarrowType)


class DataType(metaclass=_OfTypes):
    """`T.dtype`, which also takes the names of the types narrower than four bits."""

    def __new__(cls, spelling: Any) -> Any:
        return _NarrowType(spelling) if isinstance(spelling, str) and spelling in _NARROW_BITS else dtype(spelling)


def register_func(name: Any, f: Callable[..., Any] | None = None, override: bool = False) -> Any:
    """A call or a decorator, with or without a name. Only the hooks that rewrite device source exist."""
    if callable(name):
        name, f = name.__name__, name
    if name not in _HOOKS:
        near = misspelling_of(name, _HOOKS)
        fix = f"did you mean `{near}`?" if near else "`tilelang.register_cuda_postproc` and `gt.rewrite` change code"
        raise error("hook", f"glasstile would never call a function registered as `{name}`", fix)
    return partial(_HOOKS[name], override=override) if f is None else _HOOKS[name](f, override)


def get_global_func(name: str, allow_missing: bool = False) -> Any:
    """Programs ask for a code generator to learn whether TileLang was built for a vendor. Calling one is the error."""
    missing = Missing(name, "compile a `T.prim_func` with `tilelang.compile` or `tilelang.lower`")
    if re.fullmatch(r"target\.build\.tilelang_(cuda|hip)(_without_compile)?", name):
        return missing
    return None if allow_missing else missing()


def pass_decorator(*args: Any, **keywords: Any) -> Any:
    """For the decorators that make a pass or a visitor of TVM's IR. Running what they make is the error."""
    if args and callable(args[0]):
        return Missing("tvm.transform", "`gt.insert_pass` adds a pass, and `gt.rewrite` changes the source")
    return pass_decorator


class PassContext:
    """Inside its `with` block, `config` has the options of `tilelang.lower`."""

    __getattr__ = lacking({})

    def __init__(self, opt_level: int = 2, *further: Any, config: Any = None, **without_effect: Any) -> None:
        self.opt_level, self.config = opt_level, dict(config or {})

    @staticmethod
    def current() -> PassContext:
        return _pass_context.get() or PassContext()

    def __enter__(self) -> PassContext:
        self._token = _pass_context.set(self)
        return self

    def __exit__(self, *problem: object) -> None:
        _pass_context.reset(self._token)


_pass_context: ContextVar[PassContext | None] = ContextVar("pass_context", default=None)
