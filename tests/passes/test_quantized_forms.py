"""However 4-bit weights are unpacked and scaled, the result is exact, and bit operations convert two at a time."""

import ml_dtypes
import numpy as np
import pytest
from lowering import expect, integers
from spellings import codes

import glasstile as gt
import glasstile.language as T

ROWS, COLUMNS = 32, 64
# The type of the words, and a weight's value from its word and its place in it. Each is the nibble less 8.
FIELDS = {
    "int32 arithmetic": ("uint8", lambda word, at, kind: T.cast((T.cast(word, "int32") >> at * 4 & 15) - 8, kind)),
    "in float32": ("uint8", lambda word, at, kind: T.cast(word >> at * 4 & 15, "float32") - 8),
    "selected": ("uint8", lambda word, at, kind: T.cast(T.if_then_else(at == 0, word & 15, word >> 4), kind) - 8),
    "uint32 words": ("uint32", lambda word, at, kind: T.cast(word >> at * 4 & 15, kind) - 8),
    "int32 words": ("int32", lambda word, at, kind: T.cast((word >> at * 4 & 15) - 8, "float32")),
}


def dequantize(words, weight, kind="float16", scales="float16"):
    count = 2 * np.dtype(words).itemsize

    @T.prim_func
    def unpack(
        W: T.Tensor((ROWS, COLUMNS // count), words),
        Scale: T.Tensor((ROWS,), scales),
        Zero: T.Tensor((ROWS,), "uint8"),
        Out: T.Tensor((ROWS, COLUMNS), kind),
    ):
        with T.Kernel(1, threads=64):
            w = T.alloc_fragment((ROWS, COLUMNS), kind)
            for i, j in T.Parallel(ROWS, COLUMNS):
                w[i, j] = weight(W[i, j // count], j % count, Zero[i]) * Scale[i]
            T.copy(w, Out)

    return unpack


def operands(kind):
    """Bytes, their nibbles, scales from subnormal to overflowing, and zero points."""
    rng, info = np.random.default_rng(0), ml_dtypes.finfo(kind)
    packed = rng.permutation(np.arange(ROWS * COLUMNS // 2) % 256).astype(np.uint8).reshape(ROWS, -1)
    scale = rng.standard_normal(ROWS).astype(kind)
    scale[:3] = 3 * info.smallest_subnormal, info.max / 3, 0
    nibbles = np.stack([packed & 15, packed >> 4], -1).reshape(ROWS, COLUMNS).astype(int)
    return packed, nibbles, scale, rng.integers(0, 256, ROWS, np.uint8)


def scaled(weights, scale):
    with np.errstate(over="ignore"):
        return (weights * scale.astype(float)[:, None]).astype(scale.dtype)


@pytest.mark.parametrize(("form", "kind"), [*((form, "float16") for form in FIELDS), ("in float32", "bfloat16")])
def test_fields_are_converted_by_bit_operations(hopper, form, kind):
    words, field = FIELDS[form]
    packed, nibbles, scale, zero = operands(np.dtype(getattr(ml_dtypes, kind, kind)))
    func = dequantize(words, lambda word, at, _: field(word, at, kind), kind, kind)
    out = np.full((ROWS, COLUMNS), np.nan, scale.dtype)
    kernel = gt.compile(func, target=hopper)
    kernel(packed.view(words), scale, zero, out)
    np.testing.assert_array_equal(out.view(np.uint16), scaled(nibbles - 8, scale).view(np.uint16))
    assert "packed-conversion" in codes(func) and "cvt.rn" not in kernel.stages["ptx"]


def test_an_integer_zero_point_is_converted_once(target):
    packed, nibbles, scale, zero = operands(np.float16)
    func = dequantize("uint8", lambda word, at, z: T.cast((word >> at * 4 & 15) - T.cast(z, "int32"), "float16"))
    expect(func, target, [packed, scale, zero], scaled(nibbles - zero[:, None], scale))
    assert "packed-conversion" in codes(func)


def test_a_float32_scale_keeps_its_digits_and_says_what_that_costs(target):
    packed, nibbles, _, zero = operands(np.float16)
    scale = np.random.default_rng(1).standard_normal(ROWS).astype(np.float32)
    func = dequantize("uint8", lambda word, at, _: FIELDS["in float32"][1](word, at, ""), scales="float32")
    expect(func, target, [packed, scale, zero], scaled(nibbles - 8, scale).astype(np.float16))
    assert "conversion-not-packed" in codes(func)


@pytest.mark.parametrize(("narrow", "start"), [("uint4", 0), ("int4", 0), ("int4", 1)])
def test_a_shared_tile_of_nibbles_stays_packed_if_it_starts_on_a_byte(target, narrow, start):
    @T.prim_func
    def unpack(W: T.Tensor((ROWS, COLUMNS), narrow), Out: T.Tensor((ROWS, COLUMNS), "float16")):
        with T.Kernel(1, threads=64):
            tile, w = T.alloc_shared((ROWS, 32), narrow), T.alloc_fragment((ROWS, 32), "float16")
            for step in T.Pipelined(2, num_stages=2):
                T.copy(W[0, step * 32 + start], tile)
                for i, j in T.Parallel(ROWS, 32):
                    w[i, j] = T.cast(tile[ROWS - 1 - i, j], "float16")
                T.copy(w, Out[0, step * 32])

    packed, nibbles, _, _ = operands(np.float16)
    values = np.pad(nibbles if narrow == "uint4" else (nibbles ^ 8) - 8, ((0, 0), (0, start)))[::-1, start:]
    expect(unpack, target, [packed.view(narrow[:-1] + "8")], values.astype(np.float16))
    assert ("pipelined" in codes(unpack, "sm_80")) == (start == 0)


@pytest.mark.parametrize("kind", ["float16", "int32"])
def test_a_narrow_word_is_sign_extended_by_a_shift_that_overflows(hopper, kind):
    @T.prim_func
    def unpack(W: T.Tensor((ROWS, COLUMNS // 2), "uint8"), Out: T.Tensor((ROWS, COLUMNS), kind)):
        with T.Kernel(1, threads=64):
            for i, j in T.Parallel(ROWS, COLUMNS):
                Out[i, j] = T.cast(W[i, j // 2], "int32") << 28 - j % 2 * 4 >> 28

    packed, nibbles, _, _ = operands(np.float16)
    expect(unpack, hopper, [packed], ((nibbles ^ 8) - 8).astype(kind))


def test_fields_of_neighbouring_bytes_come_from_one_window(hopper):
    @T.prim_func
    def blend(W: T.Tensor((ROWS, COLUMNS // 2), "uint8"), Out: T.Tensor((ROWS, COLUMNS), "float16")):
        with T.Kernel(1, threads=64):
            for i, j in T.Parallel(ROWS, COLUMNS):
                Out[i, j] = T.cast(W[i, j // 2] >> j % 2 * 4 & 15, "float16") * T.cast(W[i, j // 2 + 1] & 7, "float16")

    packed, nibbles, _, _ = operands(np.float16)
    following = np.pad(packed[:, 1:] & 7, ((0, 0), (0, 1))).repeat(2, 1)
    expect(blend, hopper, [packed], (nibbles * following).astype(np.float16))


@pytest.mark.parametrize("order", ["high first", "halves", "backwards", "low twice"])
def test_an_iteration_that_decodes_both_halves_of_a_byte(hopper, order):
    @T.prim_func
    def main(A: T.Tensor((16, 64), "float16"), W: T.Tensor((64, 32), "uint8"), Out: T.Tensor((64, 16), "float32")):
        with T.Kernel(1, threads=128):
            a, packed = T.alloc_shared((16, 32), "float16"), T.alloc_shared((64, 16), "uint8")
            w, total = T.alloc_fragment((64, 32), "float16"), T.alloc_fragment((64, 16), "float32")
            T.clear(total)
            T.clear(w)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(A[0, step * 32], a)
                T.copy(W[0, step * 16], packed)
                for n, h in T.Parallel(64, 16):
                    byte = T.cast(packed[n, h], "int32")
                    if order == "backwards":
                        for v in T.serial(2):
                            w[n, 2 * h + 1 - v] = byte >> 4 * v & 15
                    else:
                        w[n, {"high first": 2 * h + 1, "halves": h + 16, "low twice": 2 * h}[order]] = byte >> 4
                        w[n, h if order == "halves" else 2 * h] = byte & 15
                T.gemm(w, a, total, transpose_B=True)
            T.copy(total, Out)

    a, packed = integers(16, 64, dtype=np.float16), np.random.default_rng(0).integers(0, 256, (64, 2, 16), np.uint8)
    low, high = packed & 15, packed >> 4
    halves = {"backwards": (high, low), "low twice": (low, 0 * high)}.get(order, (low, high))
    weights = np.stack(halves, 2 if order == "halves" else 3).reshape(64, 64)
    kernel = expect(main, hopper, (a, packed.reshape(64, 32)), np.float32(weights) @ a.T)
    refused = "no-sliced-operand" in {each.code for each in kernel.remarks if each.slow}
    assert refused == (order in ("backwards", "low twice"))


def test_two_weights_of_a_word_may_overflow_in_different_ways(hopper):
    def decoded(word):
        return word * 1103515245 >> 28, (word & 15) + 2147483640 >> 28

    @T.prim_func
    def main(A: T.Tensor((16, 64), "float16"), W: T.Tensor((64, 32), "int32"), Out: T.Tensor((64, 16), "float32")):
        with T.Kernel(1, threads=128):
            a, words = T.alloc_shared((16, 32), "float16"), T.alloc_shared((64, 16), "int32")
            w, total = T.alloc_fragment((64, 32), "float16"), T.alloc_fragment((64, 16), "float32")
            T.clear(total)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(A[0, step * 32], a)
                T.copy(W[0, step * 16], words)
                for n, h in T.Parallel(64, 16):
                    w[n, 2 * h], w[n, 2 * h + 1] = decoded(words[n, h])
                T.gemm(w, a, total, transpose_B=True)
            T.copy(total, Out)

    a = integers(16, 64, dtype=np.float16)
    words = np.random.default_rng(0).integers(-(2**31), 2**31, (64, 32), np.int32)
    kernel = expect(main, hopper, (a, words), np.float32(np.stack(decoded(words), 2).reshape(64, 64)) @ a.T)
    assert "no-sliced-operand" not in {each.code for each in kernel.remarks}
