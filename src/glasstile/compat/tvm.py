"""The few pieces of TVM that kernels use."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from glasstile.compat import placement
from glasstile.kernels.compile.hooks import register_cuda_postproc, register_hip_postproc
from glasstile.kernels.compile.options import nearest
from glasstile.language.tracer.dtypes import dtype
from glasstile.language.tracer.tracing import error
from glasstile.language.tracer.values import Value, type_of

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


def DataType(spelling: Any) -> Any:
    return _NarrowType(spelling) if isinstance(spelling, str) and spelling in _NARROW_BITS else dtype(spelling)


_dtype = dtype


def const(value: Any, dtype: Any = None) -> Value:
    return _dtype(dtype or type_of(value))(value)


def immediate(dtype: Any, value: Any) -> Value:
    return const(value, dtype)


def register_func(name: Any, f: Callable[..., Any] | None = None, override: bool = False) -> Any:
    """A call or a decorator, with or without a name. Only the hooks that rewrite device source exist."""
    if callable(name):
        name, f = name.__name__, name
    if name not in _HOOKS:
        fix = nearest(name, _HOOKS) or "`gt.rewrite` and `gt.observe` reach every stage"
        raise error("hook", f"glasstile would never call a function registered as `{name}`", fix)
    return partial(_HOOKS[name], override=override) if f is None else _HOOKS[name](f, override)


def target(spelling: Any = "auto", host: Any = None, return_object: bool = False) -> Any:
    """Targets stay in the spelling that they were given in, which `gt.compile` takes."""
    if spelling != "auto":
        return spelling
    return "cuda" if placement.chip().vendor == "nvidia" else "hip"
