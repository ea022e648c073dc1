"""Float operations with a stated rounding, which neither fast maths nor fusing may change. They are PTX."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from glasstile import ir
from glasstile.language.ops.assembly import inline_asm
from glasstile.language.ops.maths import cast, fma
from glasstile.language.tracer.tracing import error
from glasstile.language.tracer.values import Value, common_type

_MODES = {"rn": "rn", "rz": "rz", "ru": "rp", "rd": "rm"}  # CUDA's names, and PTX's


def _instruction(name: str, operands: tuple[Any, ...], dtype: ir.DType) -> Value:
    letter, numbers = "d" if dtype.bits == 64 else "f", ", ".join(f"${at}" for at in range(len(operands) + 1))
    inputs = (cast(each, dtype) for each in operands)
    constraints = f"={letter}" + f",{letter}" * len(operands)
    return inline_asm(f"{name}.f{dtype.bits} {numbers};", constraints, *inputs, dtype=dtype, pure=True)


def _rounded(name: str, arity: int) -> Callable[..., Value]:
    def apply(*operands: Any, rounding_mode: str = "rn") -> Value:
        if len(operands) == arity + 1:
            operands, rounding_mode = operands[:-1], operands[-1]
        if len(operands) != arity or not isinstance(rounding_mode, str) or rounding_mode not in _MODES:
            raise error("value", f"this takes {arity} numbers, and a rounding mode: one of {', '.join(_MODES)}")
        dtype = common_type(operands)
        if dtype in (ir.FLOAT16, ir.BFLOAT16) and rounding_mode == "rn":
            # float32 has over twice their digits, so rounding twice gives the same, except for a fused sum.
            halves = tuple(cast(each, dtype) for each in operands)
            return fma(*halves) if name == "fma" else cast(_instruction(f"{name}.rn", halves, ir.FLOAT32), dtype)
        if dtype not in (ir.FLOAT32, ir.FLOAT64):
            message = f"the rounding {rounding_mode!r} needs float32 or float64, not {dtype}"
            raise error("dtype", message, "cast the operands")
        return _instruction(f"{name}.{_MODES[rounding_mode]}", operands, dtype)

    return apply


ieee_add, ieee_sub, ieee_mul, ieee_fdiv = (_rounded(name, 2) for name in ("add", "sub", "mul", "div"))
ieee_frcp, ieee_fsqrt, ieee_fmaf = _rounded("rcp", 1), _rounded("sqrt", 1), _rounded("fma", 3)


def fast_rcp(x: Any) -> Value:
    """The hardware's approximation of `1 / x`, in float32."""
    return _instruction("rcp.approx.ftz", (x,), ir.FLOAT32)


def fmul(x: Any, y: Any) -> Value:
    """A product that is never fused with a sum. float32 holds that of two narrower floats exactly."""
    dtype = common_type((x, y))
    if not dtype.is_float:
        raise error("dtype", f"`T.fmul` needs floats, not {dtype}", "use `*`")
    return _instruction("mul.rn", (x, y), dtype if dtype.bits == 64 else ir.FLOAT32).astype(dtype)
