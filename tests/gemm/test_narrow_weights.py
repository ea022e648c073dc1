"""Products with weights of 2 to 8 bits: exact in every spelling, and a short loop that keeps a product in flight."""

import re
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "int4_linear.py"))
ROWS, COLUMNS, GROUP = 16, 64, 32
E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(float)


def signed(codes, bits):
    return (codes ^ 1 << bits - 1) - (1 << bits - 1)


# The tile's type, the weights in an element, their bits, a weight from its element, its place and a zero point, and the
# same in NumPy from its code.
FORMS = {
    "bytes": ("uint8", 2, 4, lambda w, at, z: (T.cast(w, "int32") >> at * 4 & 15) - 8, lambda c, z: c - 8),
    "halves": ("uint16", 4, 4, lambda w, at, z: T.cast(w >> at * 4 & 15, "float32") - 7, lambda c, z: c - 7),
    "sign extension": ("int32", 8, 4, lambda w, at, z: w << 28 - at * 4 >> 28, lambda c, z: signed(c, 4)),
    "int4": ("int4", 1, 4, lambda w, at, z: w, lambda c, z: signed(c, 4)),
    "uint4": ("uint4", 1, 4, lambda w, at, z: w - z, lambda c, z: c - z),
    "float4": ("float4_e2m1fn", 1, 4, lambda w, at, z: w, lambda c, z: E2M1[c]),
    "two bits": ("int8", 4, 2, lambda w, at, z: (w >> at * 2 & 3) - 2, lambda c, z: c - 2),
    "int8": ("int8", 1, 8, lambda w, at, z: w, lambda c, z: signed(c, 8)),
}


def linear(form, kind, depth, tk=128, natural=True, allocate=T.alloc_fragment):
    storage, count, _, weight, _ = FORMS[form]

    @T.prim_func
    def main(
        A: T.Tensor((ROWS, depth), kind),
        W: T.Tensor((COLUMNS, depth // count), storage),
        Scale: T.Tensor((COLUMNS, depth // GROUP), kind),
        Zero: T.Tensor((COLUMNS,), "uint8"),
        C: T.Tensor((ROWS, COLUMNS), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, packed = T.alloc_shared((ROWS, tk), kind), T.alloc_shared((COLUMNS, tk // count), storage)
            w = allocate((COLUMNS, tk), kind)
            total = T.alloc_fragment((ROWS, COLUMNS) if natural else (COLUMNS, ROWS), "float32")
            T.clear(total)
            for step in T.Pipelined(depth // tk, num_stages=2):
                T.copy(A[0, step * tk], a)
                T.copy(W[0, step * (tk // count)], packed)
                for n, k in T.Parallel(COLUMNS, tk):
                    value = weight(packed[n, k // count], k % count, T.cast(Zero[n] & 15, "int32"))
                    w[n, k] = T.cast(value, kind) * Scale[n, (step * tk + k) // GROUP]
                T.gemm(*((a, w) if natural else (w, a)), total, transpose_B=True)
            for m, n in T.Parallel(ROWS, COLUMNS):
                C[m, n] = total[m, n] if natural else total[n, m]

    return main


def check(form, kind, target, depth=384, **tiling):
    storage, _, bits, _, values = FORMS[form]
    rng, dtype = np.random.default_rng(depth), getattr(ml_dtypes, kind, kind)
    codes, zero = rng.integers(0, 1 << bits, (COLUMNS, depth)), rng.integers(0, 16, COLUMNS)
    packed = (codes.reshape(COLUMNS, -1, 8 // bits) << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)
    a, scale = rng.integers(-2, 3, (ROWS, depth)), 2.0 ** rng.integers(-2, 2, (COLUMNS, depth // GROUP))
    c = np.full((ROWS, COLUMNS), np.nan, np.float32)
    kernel = gt.compile(linear(form, kind, depth, **tiling), target=target)
    kernel(a.astype(dtype), packed if "4" in storage else packed.view(storage), scale.astype(dtype), np.uint8(zero), c)
    np.testing.assert_array_equal(c, a @ (values(codes, zero[:, None]) * scale.repeat(GROUP, 1)).T)
    return {each.code for each in kernel.remarks}


@pytest.mark.parametrize(
    ("form", "kind"), [*((form, "float16") for form in FORMS), *((form, "bfloat16") for form in ("uint4", "float4"))]
)
def test_each_spelling_is_exact_and_takes_the_fast_path(hopper, form, kind):
    assert check(form, kind, hopper) >= {"producer", "packed-conversion", "sliced-operand", "products-in-flight"}


@pytest.mark.parametrize(("depth", "tk", "natural"), [(256, 256, False), (192, 96, True), (160, 32, False)])
def test_any_number_of_slices_and_trips(hopper, depth, tk, natural):
    check("bytes", "float16", hopper, depth, tk=tk, natural=natural)


def test_weights_that_are_converted_into_a_shared_tile_stay_in_registers(hopper):
    assert check("bytes", "float16", hopper, allocate=T.alloc_shared) >= {"relay-in-registers", "sliced-operand"}


def test_two_products_of_converted_weights_are_not_serialised():
    @T.prim_func
    def gated(A: T.Tensor((16, 512), "float16"), W: T.Tensor((2, 64, 512), "int8"), C: T.Tensor((16, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, sums = T.alloc_shared((16, 64), "float16"), [T.alloc_fragment((16, 64), "float32") for _ in range(2)]
            for step in T.Pipelined(8, num_stages=3):
                T.copy(A[0, step * 64], a)
                for which, total in enumerate(sums):
                    packed, w = T.alloc_shared((64, 64), "int8"), T.alloc_fragment((64, 64), "float16")
                    T.copy(W[which, 0, step * 64], packed)
                    T.copy(packed, w)
                    T.gemm(a, w, total, transpose_B=True, clear_accum=step == 0)
            for m, n in T.Parallel(16, 64):
                C[m, n] = sums[0][m, n] * sums[1][m, n]

    codes = {each.code for each in gt.compile(gated, target="cuda:sm_90a").remarks}
    assert "swapped-operands" in codes and "assembler-note" not in codes


def test_a_loop_of_a_loaded_length_is_not_serialised():
    @T.prim_func
    def ragged(
        A: T.Tensor((16, 512), "float16"),
        W: T.Tensor((64, 512), "int8"),
        Trips: T.Tensor((1,), "int32"),
        C: T.Tensor((16, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, packed = T.alloc_shared((16, 64), "float16"), T.alloc_shared((64, 64), "int8")
            w, total = T.alloc_fragment((64, 64), "float16"), T.alloc_fragment((16, 64), "float32")
            T.clear(total)
            for step in T.Pipelined(Trips[0], num_stages=2):
                T.copy(A[0, step * 64], a)
                T.copy(W[0, step * 64], packed)
                T.copy(packed, w)
                T.gemm(a, w, total, transpose_B=True)
            T.copy(total, C)

    codes = {each.code for each in gt.compile(ragged, target="cuda:sm_90a").remarks}
    assert "products-in-flight" in codes and "assembler-note" not in codes
    kernel, rng = gt.compile(ragged, out_idx=3, target="sim:sm_90a"), np.random.default_rng(0)
    a, w = rng.integers(-2, 3, (16, 512)), rng.integers(-128, 128, (64, 512))
    for trips in (0, 3):
        found = kernel(np.float16(a), np.int8(w), np.int32([trips]))
        np.testing.assert_array_equal(found, a[:, : trips * 64] @ w[:, : trips * 64].T)


def main_loop(kernel):
    """The instructions of the innermost loop around the first wgmma, without their predicates."""
    lines = re.findall(r"^(\.L_\w+:)|^\s*/\*\w+\*/\s*(?:@\S+ )?(.*?) ?;", kernel.stages["sass"], re.MULTILINE)
    lines = [label or text for label, text in lines]
    first = next(at for at, line in enumerate(lines) if line.startswith("HGMMA"))
    jumps = ((at, re.search(r"BRA.*\((\S+)\)", line)) for at, line in enumerate(lines) if at > first)
    loops = ((lines.index(f"{jump[1]}:"), at) for at, jump in jumps if jump)
    start, end = next(each for each in loops if each[0] < first)
    return [line for line in lines[start : end + 1] if not line.endswith(":")]


def assert_operands_outlast_their_products(loop):
    """No instruction writes a register that a wgmma in flight reads, and a wait always leaves one group in flight."""
    groups, reading = [], set()
    for line in loop * 2:
        registers = [int(each) for each in re.findall(r"\bR(\d+)", line)]
        if line.startswith("HGMMA"):
            reading |= set(range(registers[1], registers[1] + 4))
            groups, reading = ([*groups, reading], set()) if "gsb0" in line else (groups, reading)
        elif line.startswith("WARPGROUP.DEPBAR"):
            assert line.endswith("0x1")
            groups = groups[-1:]
        elif written := re.match(r"(\S+) (?:P\w+, )?R(\d+)", line):
            count = 4 if ".128" in written[1] else 2 if ".64" in written[1] or ".WIDE" in written[1] else 1
            assert reading.union(*groups).isdisjoint(range(int(written[2]), int(written[2]) + count)), line


@pytest.mark.parametrize(
    ("make", "most_per_pair"),
    [
        (lambda: EXAMPLE["int4_linear"](8, 4096, 4096, *EXAMPLE["TILINGS"][8]), 3.5),
        (lambda: EXAMPLE["int4_linear"](T.dynamic("m"), 4224, 4096, *EXAMPLE["TILINGS"][None], "bfloat16"), 4.75),
        (lambda: linear("uint4", "float16", 4096, tk=256), 4.75),
    ],
    ids=["prepacked", "prepacked bfloat16", "natural order"],
)
def test_the_loop_in_sass(make, most_per_pair):
    kernel = gt.compile(make(), target="cuda:sm_90a")
    loop = main_loop(kernel)
    assert_operands_outlast_their_products(loop)
    names = [line.split()[0].split(".")[0] for line in loop]
    converting = sum(map(names.count, ("LOP3", "SHF", "PRMT", "HADD2", "HMUL2", "HFMA2", "I2F", "F2FP")))
    assert converting <= most_per_pair * 4 * names.count("HGMMA")
    assert not any(re.match(r"LDS(\.[US]8)? ", line) for line in loop) and kernel.resources[0].spill_bytes == 0
