"""Calls of C functions. Those of CUDA's that the language has itself need no model, and no NVIDIA chip."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from glasstile import ir
from glasstile.isa.extern import ExternCall
from glasstile.language.library.descriptors import TmaDescriptor
from glasstile.language.ops import maths, warp
from glasstile.language.ops.assembly import Model, check_model, to_argument
from glasstile.language.tracer.dtypes import as_dtype
from glasstile.language.tracer.tracing import add_prelude, current, emit, error
from glasstile.language.tracer.values import Value, select

_C_NAME = re.compile(r"[A-Za-z_:][\w:]*(<[\w:<>,*&\- ]*>)?", re.ASCII)
_NO_RESULT = ("", "void", "handle")


def _half_towards_zero(x: Value) -> Value:
    """The nearest float16, or the one before it if that is further from zero than `x`."""
    nearest = x.astype("float16")
    before = maths.reinterpret((maths.reinterpret(nearest, "uint16") - 1).astype("uint16"), "float16")
    return select(abs(nearest.astype("float32")) > abs(x), before, nearest)


# The type that each argument is converted to, and the meaning. C reserves these names, so no prelude defines them.
_SCALAR: dict[str, tuple[str, Callable[[Any], Any]]] = {
    **{f"{name}f": ("float32", function) for name, function in maths.APPROXIMATIONS.items()},
    **{"__popc": ("uint32", maths.popcount), "__clz": ("uint32", maths.clz), "__ffs": ("uint32", maths.find_first_set)},
    **{f"__float_as_{kind}": ("float32", partial(maths.reinterpret, dtype=kind)) for kind in ("int", "uint")},
    **{f"__{kind}_as_float": (kind, partial(maths.reinterpret, dtype="float32")) for kind in ("int", "uint")},
    "__float2half_rz": ("float32", _half_towards_zero),
}
# Each takes a mask, and then between so many further arguments.
_WARP: dict[str, tuple[int, int, Callable[..., Any]]] = {
    **{f"__{name}_sync": (1, 1, getattr(warp, f"{name}_sync")) for name in ("any", "all", "ballot", "match_any")},
    **{f"__shfl_{mode}_sync": (2, 3, warp.AMONG_32_LANES[f"shfl_{mode}"]) for mode in ("xor", "up", "down")},
    "__shfl_sync": (2, 3, warp.AMONG_32_LANES["shfl_sync"]),
}


def _built_in(name: str, arguments: Sequence[Any]) -> Value | None:
    if name in _SCALAR and len(arguments) == 1:
        kind, function = _SCALAR[name]
        return function(maths.cast(arguments[0], kind))
    if name in _WARP and _WARP[name][0] < len(arguments) <= _WARP[name][1] + 1 and not current().in_parallel:
        return _WARP[name][2](*arguments[1:], mask=arguments[0])
    return None


def import_source(source: str | None = None) -> None:
    """Put C source before the kernel, for `T.call_extern` to call."""
    if source is not None and not isinstance(source, str):
        raise error("type", f"the source must be a string, not {source!r}")
    if source:
        add_prelude(source)


def _sleep(nanoseconds: Any) -> None:
    """The simulator has no clock."""


def _call(args: Sequence[Any], dtype: Any, model: Model | None, pure: bool) -> Value | None:
    check_model(model)
    if dtype is None and len(args) > 1 and isinstance(args[1], str):
        dtype, *args = args
    if not args or not isinstance(args[0], str) or not _C_NAME.fullmatch(args[0]):
        raise error("type", "this needs the name of a C function", 'as in `T.call_extern("float32", "name", x)`')
    if any(isinstance(each, TmaDescriptor) for each in args):
        raise error("unsupported", "a TMA descriptor cannot be passed to a C function", "load with `T.tma_load`")
    returns = dtype is not None and not (isinstance(dtype, str) and dtype in _NO_RESULT)
    if returns and model is None and (known := _built_in(args[0], args[1:])) is not None:
        return maths.cast(known, dtype)
    if model is None and args[0] == "__nanosleep":
        model = _sleep
    results = (ir.Var("returned", as_dtype(dtype)),) if returns else ()
    instruction = ExternCall(args[0], len(args) - 1, returns, pure and returns, model)
    emit(ir.Call(instruction, tuple(map(to_argument, args[1:])), results))
    return next(map(Value, results), None)


def call_extern(*args: Any, dtype: Any = None, model: Model | None = None) -> Any:
    """`T.call_extern(dtype, name, *arguments)` calls a C function; the simulator calls `model` instead.

    The type may be given as `dtype=`. "void", "handle" or none means that there is no result.
    """
    return _call(args, dtype, model, pure=False)


def call_pure_extern(*args: Any, dtype: Any = None, model: Model | None = None) -> Any:
    """`T.call_extern` for a function without side effects, whose calls may be moved or dropped."""
    return _call(args, dtype, model, pure=True)
