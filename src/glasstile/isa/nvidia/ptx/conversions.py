"""Conversions (PTX ISA, `cvt` and `cvt.pack`)."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from glasstile.isa.machine import Array
from glasstile.isa.nvidia.ptx.floats import ROUNDINGS
from glasstile.isa.nvidia.ptx.form import SINCE_HOPPER, Form, join_bits, opcode, split_bits, storage, variants, width
from glasstile.isa.nvidia.ptx.integers import INTEGERS
from glasstile.isa.nvidia.ptx.rounding import FORMATS, TO_INTEGER, clamped, format_of, sticky_sum

_ALL_INTEGERS = f"u8 s8 {INTEGERS}"
_TO_WHOLE = "rni rzi rmi rpi"


def _limits(kind: str) -> tuple[int, int]:
    bits = width(kind)
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if kind[0] == "s" else (0, (1 << bits) - 1)


def _saturate(target: str, value: Array) -> Array:
    (low, high), own = _limits(target), np.iinfo(value.dtype)
    return np.clip(value, max(low, own.min), min(high, own.max))


def _float_to_integer(mode: str, flush: bool, target: str, source: str, bits: Array) -> Array:
    value = TO_INTEGER[mode[1]](FORMATS[source].decode(bits, flush))
    (low, high), dtype = _limits(target), storage(target)
    result = np.where(value >= high, dtype.type(high), np.maximum(value, low).astype(dtype))
    from_nan = np.ones(1, dtype) << width(target) - 1 if 64 in (width(target), width(source)) else np.zeros(1, dtype)
    return np.where(np.isnan(value), from_nan, result)


def _integer_to_float(mode: str, target: str, value: Array) -> Array:
    wide = value.astype(np.float64)
    if value.itemsize == 8 and target != "f64":
        wide = sticky_sum((value >> 32 << 32).astype(np.float64), (value & 0xFFFFFFFF).astype(np.float64))
    return FORMATS[target].encode(FORMATS[target].round(wide, mode))


def _float_to_float(modifiers: tuple[str, ...], target: str, source: str, bits: Array) -> Array:
    """Convert between two float types.

    `.ftz` concerns only the float32 side. On the way to float16 the hardware ignores it, whatever the ISA says.
    """
    mode, ftz, clamp, finite = modifiers
    value, format = format_of(source).decode(bits, bool(ftz) and source == "f32" and target != "f16"), format_of(target)
    if mode.endswith("i"):
        value = TO_INTEGER[mode[1]](value)
    elif mode:
        value = format.round(value, mode, bool(finite), bool(ftz) and target == "f32")
    return format.encode(clamped(value, clamp))


def _float_form(mode: str, ftz: str, clamp: str, finite: str, target: str, source: str, needs: str | None) -> Form:
    convert = partial(_float_to_float, (mode, ftz, clamp, finite), target, source)
    name = opcode("cvt", mode, ftz, finite, clamp, target, source)
    if source.endswith("x2"):
        return Form(name, target, source, lambda both: join_bits([convert(x) for x in split_bits(both, 2)]), needs)
    if target.endswith("x2"):
        return Form(name, target, "f32 f32", lambda high, low: join_bits([convert(low), convert(high)]), needs)
    return Form(name, target, source, convert, needs, any_nan=target in ("f64", "tf32") or source in ("f64", "bf16"))


def _between_floats() -> Iterator[Form]:
    everywhere = (
        *variants("-", "- ftz", "- sat", "-", "f32", "f16"),
        *variants("-", "-", "-", "-", "f32", "bf16"),
        *variants("-", "-", "-", "-", "f64", "f16 f32"),
        *variants("-", "ftz", "-", "-", "f64 f32", "f32"),
        *variants("-", "- ftz", "sat", "-", "f32", "f32"),
        *variants(ROUNDINGS, "- ftz", "- sat", "-", "f16", "f32"),
        *variants(ROUNDINGS, "- ftz", "- sat", "-", "f32", "f64"),
        *variants(ROUNDINGS, "-", "-", "-", "f16", "f64"),
        *variants(_TO_WHOLE, "- ftz", "- sat", "-", "f32", "f32"),
        *variants(_TO_WHOLE, "-", "-", "-", "f16", "f16"),
        *variants(_TO_WHOLE, "-", "-", "-", "f64", "f64"),
        *variants("rn rz", "-", "- relu", "- satfinite", "f16 bf16 f16x2 bf16x2", "f32"),
    )
    since_hopper = (
        *variants("rm rp", "-", "-", "-", "bf16", "f32"),
        *variants(ROUNDINGS, "-", "-", "-", "bf16", "f64 f16"),
        *variants(ROUNDINGS, "-", "-", "-", "f16", "bf16"),
        *variants("-", "-", "-", "-", "f64", "bf16"),
        *variants(_TO_WHOLE, "-", "-", "-", "bf16", "bf16"),
        *variants("rn rz", "-", "- relu", "-", "tf32", "f32"),
    )
    eight_bit = (
        *variants("rn", "-", "- relu", "satfinite", "e4m3x2 e5m2x2", "f32 f16x2"),
        *variants("rn", "-", "- relu", "-", "f16x2", "e4m3x2 e5m2x2"),
    )
    for rows, needs in ((everywhere, None), (since_hopper, SINCE_HOPPER), (eight_bit, "fp8")):
        for mode, ftz, clamp, finite, target, source in dict.fromkeys(rows):
            yield _float_form(mode, ftz, clamp, finite, target, source, needs)


def _away_to_tf32(finite: bool, bits: Array) -> Array:
    """Round to TF32, with ties away from zero.

    ptxas does this in integer arithmetic, so a NaN with only low bits set becomes an infinity.
    """
    step, exponent = np.uint32(1 << 13), 0x7F800000
    rounded = np.where(bits & exponent == exponent, bits, bits + step // 2) // step * step
    return np.where(finite & (rounded & exponent == exponent), rounded - step, rounded)


def _pack(target: str, high: Array, low: Array, *rest: Array) -> Array:
    bits = width(target)
    high, low = (_saturate(target, each).view(np.uint32) & (1 << bits) - 1 for each in (high, low))
    return (rest[0] << 2 * bits if rest else 0) | high << bits | low


def forms() -> Iterator[Form]:
    for target, source in variants(_ALL_INTEGERS, _ALL_INTEGERS):
        yield Form(f"cvt.{target}.{source}", f"~{target}", f"~{source}", lambda value: value)
        (low, high), (least, most) = _limits(target), _limits(source)
        if least < low or most > high:
            yield Form(f"cvt.sat.{target}.{source}", f"~{target}", f"~{source}", partial(_saturate, target))
    for mode, ftz, sat, target, source in (
        *variants(_TO_WHOLE, "-", "-", _ALL_INTEGERS, "f16 f32 f64"),
        *variants(_TO_WHOLE, "ftz", "-", "u32 s32", "f32"),
        *variants(_TO_WHOLE, "-", "sat", "u8 s8 u16 s16 u32 s32", "f16 f32"),
        *variants(_TO_WHOLE, "-", "-", "u16 s16 u32 s32", "bf16"),
    ):
        meaning = partial(_float_to_integer, mode, bool(ftz), target, source)
        needs, result = (SINCE_HOPPER, target) if source == "bf16" else (None, f"~{target}")
        yield Form(opcode("cvt", mode, ftz, sat, target, source), result, source, meaning, needs)
    for mode, target, source in (
        *variants(ROUNDINGS, "f16 f32", _ALL_INTEGERS),
        *variants("rn", "f64", _ALL_INTEGERS),
        *variants(ROUNDINGS, "bf16", INTEGERS),
    ):
        needs, operand = (SINCE_HOPPER, source) if target == "bf16" else (None, f"~{source}")
        yield Form(f"cvt.{mode}.{target}.{source}", target, operand, partial(_integer_to_float, mode, target), needs)
    yield from _between_floats()
    for finite in ("", "satfinite"):
        yield Form(opcode("cvt.rna", finite, "tf32.f32"), "tf32", "f32", partial(_away_to_tf32, bool(finite)))
    for target in ("u16", "s16"):
        yield Form(f"cvt.pack.sat.{target}.s32", "u32", "s32 s32", partial(_pack, target))
    for target in ("u8", "s8", "u4", "s4"):
        yield Form(f"cvt.pack.sat.{target}.s32.b32", "u32", "s32 s32 b32", partial(_pack, target))
