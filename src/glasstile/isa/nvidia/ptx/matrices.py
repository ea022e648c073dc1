"""Warp-wide matrix instructions (PTX ISA, "Warp Level Matrix Multiply-Accumulate Instructions")."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.isa.machine import Array
from glasstile.isa.nvidia.ptx.form import LANES, SINCE_HOPPER, Form, Lanes, opcode, storage, variants, width
from glasstile.isa.nvidia.ptx.fragments import Fragment, fragments
from glasstile.isa.nvidia.ptx.rounding import FORMATS

_SIDE = 8  # ldmatrix and its relatives move square matrices of 16-bit elements
_ROW_BYTES = 16


@cache
def _places(fragment: Fragment) -> tuple[Array, Array]:
    """Return the row-major index of each element of each lane's registers, lane by lane, and its inverse."""
    layout, order = fragment
    (rows, columns), _ = layout.table()
    by_word = (rows * layout.shape[1] + columns).T.reshape(LANES, len(order), -1)
    places = by_word[:, list(order)].ravel()
    return places, places.argsort()


def _element(kind: str) -> np.dtype[Any]:
    return FORMATS[kind].dtype.numpy if kind in FORMATS else storage(kind)


def _side_by_side(lanes: Lanes, registers: list[Array]) -> Array:
    """Stack registers as `[..., lane, register]`, with only the leading axes that some register has."""
    shape = np.broadcast_shapes(lanes.mask.shape[-1:], *(each.shape for each in registers))
    stacked = np.empty((*shape, len(registers)), registers[0].dtype)
    for position, register in enumerate(registers):
        stacked[..., position] = register
    return stacked


def _matrix(lanes: Lanes, registers: list[Array], fragment: Fragment, kind: str) -> Array:
    """Gather the lanes' registers into `[..., warp, row, column]`."""
    elements = _side_by_side(lanes, registers).view(_element(kind))
    by_warp = elements.reshape(*elements.shape[:-2], -1, LANES * elements.shape[-1])
    return by_warp.take(_places(fragment)[1], -1).reshape(*by_warp.shape[:-1], *fragment.layout.shape)


def _multiply(
    shape: tuple[int, int, int], kinds: tuple[str, str, str], saturate: bool, lanes: Lanes, *operands: list[Array]
) -> list[Array]:
    """Compute an `mma`. The ISA leaves the order and the rounding of the sum open. This one is rounded to nearest."""
    lanes.converge()
    layouts = fragments(*shape, width(kinds[0]), width(kinds[2]))
    a, b, c = map(partial(_matrix, lanes), operands, layouts, kinds)
    total = tensor_core_operand(a) @ tensor_core_operand(b).swapaxes(-1, -2) + c
    if c.dtype.kind == "i":
        total = (np.clip(total, *ir.finite_range(ir.INT32)) if saturate else total).astype(np.int64)
    by_lane = total.astype(c.dtype, copy=False).reshape(*total.shape[:-2], -1).take(_places(layouts[2])[0], -1)
    words = by_lane.view(operands[2][0].dtype).reshape(*total.shape[:-3], -1, len(operands[2]))
    return [words[..., position] for position in range(words.shape[-1])]


def _product(m: int, k: int, a: str, b: str, c: str, satfinite: str = "", needs: str | None = None) -> Form:
    counts = [len(each.order) for each in fragments(m, 8, k, width(a), width(c))]
    word, total = "f64" if a == "f64" else "b32", f"{{{counts[2]}}}{'f16x2' if c == 'f16' else c}"
    return Form(
        opcode(f"mma.sync.aligned.m{m}n8k{k}.row.col", satfinite, c, a, b, c),
        total,
        f"{{{counts[0]}}}{word} {{{counts[1]}}}{word} {total}",
        partial(_multiply, (m, 8, k), (a, b, c), bool(satfinite)),
        needs,
        warp_wide=True,
    )


def _to_registers(matrices: Array, transposed: bool) -> list[Array]:
    """Scatter `[..., warp, matrix, row, column]` to the lanes: each gets two neighbours in a row of each matrix."""
    words = np.ascontiguousarray(matrices.swapaxes(-1, -2) if transposed else matrices).view(np.uint32)
    return [words[..., each, :, :].reshape(*words.shape[:-4], -1) for each in range(words.shape[-3])]


def _from_registers(lanes: Lanes, registers: list[Array], transposed: bool) -> Array:
    words = np.ascontiguousarray(np.stack([lanes.by_warp(each) for each in registers], -2))
    matrices = words.view(np.uint16).reshape(*words.shape[:-1], _SIDE, _SIDE)
    return matrices.swapaxes(-1, -2) if transposed else matrices


def _load(count: int, transposed: bool, lanes: Lanes, address: Array) -> list[Array]:
    lanes.converge()
    rows = lanes.machine.load("shared", address, _ROW_BYTES, lanes.mask & (lanes.lane < _SIDE * count))
    matrices = np.ascontiguousarray(rows).view(np.uint16).reshape(*rows.shape[:-2], -1, LANES // _SIDE, _SIDE, _SIDE)
    return _to_registers(matrices[..., :count, :, :], transposed)


def _store(transposed: bool, lanes: Lanes, address: Array, registers: list[Array]) -> None:
    lanes.converge()
    matrices = _from_registers(lanes, registers * (LANES // _SIDE // len(registers)), transposed)
    rows = np.ascontiguousarray(matrices).view(np.uint8).reshape(*lanes.mask.shape, _ROW_BYTES)
    lanes.machine.store("shared", address, rows, lanes.mask & (lanes.lane < _SIDE * len(registers)))


def _transpose(lanes: Lanes, register: Array) -> Array:
    lanes.converge()
    return _to_registers(_from_registers(lanes, [register], False), True)[0]


def forms() -> Iterator[Form]:
    for kind, total in (("f16", "f16"), ("f16", "f32"), ("bf16", "f32"), ("tf32", "f32")):
        for depth_bits in (128, 256):
            yield _product(16, depth_bits // width(kind), kind, kind, total)
    for a, b, satfinite in variants("s8 u8", "s8 u8", "- satfinite"):
        for m, k in ((8, 16), (16, 16), (16, 32)):
            yield _product(m, k, a, b, "s32", satfinite)
    for a, b in variants("e4m3 e5m2", "e4m3 e5m2"):
        yield _product(16, 32, a, b, "f32", needs="fp8")
    yield _product(8, 4, "f64", "f64", "f64")
    for k in (4, 8, 16):
        yield _product(16, k, "f64", "f64", "f64", needs=SINCE_HOPPER)
    for count, trans in variants("1 2 4", "- trans"):
        name, words = opcode(f"matrix.sync.aligned.m8n8.x{count}", trans, "shared.b16"), f"{{{count}}}b32"
        load, store = partial(_load, int(count), bool(trans)), partial(_store, bool(trans))
        yield Form(f"ld{name}", words, "[shared]", load, modes=(ir.Mode.READ,), warp_wide=True)
        yield Form(f"st{name}", "", f"[shared] {words}", store, "stmatrix", (ir.Mode.WRITE,), warp_wide=True)
    yield Form("movmatrix.sync.aligned.m8n8.trans.b16", "b32", "b32", _transpose, warp_wide=True)


def tensor_core_operand(values: Array) -> Array:
    """Return an operand as the tensor cores see it, in a type that NumPy multiplies quickly. TF32 drops 13 bits."""
    if values.dtype == np.float32:
        return (values.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
    return values.astype(np.float64 if values.dtype.kind in "iu" or values.dtype == np.float64 else np.float32)
