"""Parsing and binding PTX, without a kernel around it."""

import random
import re

import numpy as np
import pytest
from ptx_manual import MANUAL, updated_manual
from ptx_probes import THREADS, Scratchpad, all_probes

import glasstile as gt
from glasstile import ir
from glasstile.isa.nvidia.mma import Mma
from glasstile.isa.nvidia.ptx import Ptx


def execute(text, constraints, *inputs):
    outputs = [np.zeros(THREADS, np.uint32)] * constraints.count("=")
    return Ptx(text, constraints).execute(Scratchpad(), inputs, outputs)[0]


def test_the_manual_lists_the_table_of_forms():
    assert MANUAL.read_text() == updated_manual(), "run tests/ptx/ptx_manual.py"


def test_spellings_of_operands_and_special_registers_are_one_instruction():
    texts = ("add.u32 $0, ${1}, %laneid; // why", "add.u32\t%0, %1,\n /* why */ %%laneid;")
    first, second = (Ptx(text, constraints) for text, constraints in zip(texts, ("=&r, i", ("=r", "n"))))
    assert first == second and hash(first) == hash(second)
    assert (first.text, first.constraints) == ("add.u32 %0, %1, %%laneid;", ("=r", "n"))


def test_declarations_are_scoped_and_cannot_hide_the_compilers_registers():
    text = Ptx(".reg .b32 %r<2>; mov.b32 %r1, $1; mov.b32 $0, %r1;", "=r,r").text
    assert text.startswith("{") and "%r1" not in text
    nested = "{ .reg .u32 t; mov.u32 t, 1; { .reg .u32 t; mov.u32 t, 2; mov.u32 $0, t; } mad.lo.u32 $0, $0, 10, t; }"
    assert (execute(nested, "=r") == 21).all()


@pytest.mark.parametrize(
    ("literal", "bits"),
    [
        ("017", 15),
        ("0b101", 5),
        ("0xFFU", 255),
        ("-1", 2**32 - 1),
        ("(0xf0 & 0xcc) | 0xaa", 0xEA),
        ("0f3F800000", 127 << 23),
    ],
)
def test_constants(literal, bits):
    assert (execute(f"mov.b32 $0, {literal};", "=r") == bits).all()


def test_every_truth_table_of_lop3():
    columns = [np.full(THREADS, each, np.uint32) for each in (0xF0, 0xCC, 0xAA)]
    assert [execute(f"lop3.b32 $0, $1, $2, $3, {n};", "=r,r,r,r", *columns)[0] & 0xFF for n in range(256)] == [
        *range(256)
    ]


@pytest.mark.parametrize(
    ("text", "pure", "warp_wide", "orders", "modes", "needs"),
    [
        ("add.s32 $0, $0, 1;", True, False, False, (), None),
        ("shfl.sync.bfly.b32 $0, $0, 1, 31, -1;", False, True, False, (), None),
        ("ld.nc.L1::no_allocate.global.u32 $0, [$1];", False, False, False, (ir.Mode.READ,), None),
        ("st.release.gpu.global.u32 [$1], $0;", False, False, True, (ir.Mode.WRITE,), None),
        ("add.rn.bf16x2 $0, $0, $0;", True, False, False, (), "sm_90"),
    ],
)
def test_what_passes_are_told(text, pure, warp_wide, orders, modes, needs):
    ptx = Ptx(text, "+r,l", pure=True)
    assert (ptx.pure, ptx.warp_wide, ptx.orders, ptx.modes(0), ptx.needs) == (pure, warp_wide, orders, modes, needs)


@pytest.mark.parametrize("dtype", [ir.FLOAT16, ir.BFLOAT16, ir.FLOAT32, ir.FLOAT8_E4M3, ir.INT8, ir.FLOAT64])
def test_the_compilers_product_multiplies_its_layouts(dtype):
    mma, rng = Mma(dtype, dtype), np.random.default_rng(0)
    a, b, c = (rng.integers(-4, 5, layout.shape) for layout in (mma.a, mma.b, mma.c))

    def words(matrix, layout, order, element):
        by_lane = np.ascontiguousarray(matrix[tuple(layout.table()[0])].T.astype(element.numpy))
        return [np.tile(by_lane.view(f"u{max(element.bytes, 4)}")[:, word], THREADS // 32) for word in order]

    inputs = words(a, mma.a, mma.a_order, dtype) + words(b, mma.b, mma.b_order, dtype)
    before, after = (words(each, mma.c, mma.c_order, mma.accumulator_dtype) for each in (c, a @ b.T + c))
    np.testing.assert_array_equal(mma.instruction.execute(Scratchpad(), inputs, before), after)


_FRAGMENTS = [
    *'{}[](),;:@!|$%.+-<>"\\\n\0é',
    "$9",
    "%0",
    "0x",
    "0f",
    "1e999",
    "1<<99",
    "9" * 30,
    ".reg",
    "bra",
    "/*",
    "//",
    "_",
]


def _mutated(rng, text, other):
    words = re.findall(r"\w+|.", text)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(words) + 1)
        new = rng.choice([[], [rng.choice(_FRAGMENTS)], [rng.choice(re.findall(r"\w+|.", other))], words[at : at + 3]])
        words[at : at + rng.randint(0, 2)] = new
    return "".join(words)


def test_mutated_text_is_accepted_or_is_a_compile_error():
    rng = random.Random(0)
    probes = all_probes()
    seeds = [probe.ptx for probe in (*rng.sample(probes, 150), *probes[-60:])]
    outcomes = set()
    for _ in range(3000):
        seed = rng.choice(seeds)
        try:
            Ptx(_mutated(rng, seed.text, rng.choice(seeds).text), seed.constraints).check_executable()
            outcomes.add("accepted")
        except gt.CompileError as error:
            outcomes.add(error.kind)
    assert outcomes == {"accepted", "ptx_syntax", "ptx_operand", "asm_operands", "needs_model"}


@pytest.mark.parametrize(
    ("text", "traits"),
    [
        ("{ .reg .b32 xbar, mma; mov.b32 xbar, %1; mov.b32 %0, xbar; } // bar.sync 0; membar.gl;", {"pure"}),
        ("bar.sync 1, 128; mov.b32 %0, %1;", {"synchronizes", "orders", "warp_wide"}),
        ("membar.gl; mov.b32 %0, %1;", {"memory_fence", "orders"}),
        ("fence.proxy.async; mov.b32 %0, %1;", {"orders"}),
        ("shfl.sync.bfly.b32 %0, %1, 1, 31, -1;", {"warp_wide", "lane_exchange"}),
        ("ex2.approx.f32 %0, %1;", {"pure", "inexact"}),
    ],
)
def test_traits_come_from_the_opcodes(text, traits):
    instruction = Ptx(text, ("=r", "r"), pure=True)
    names = ("pure", "warp_wide", "lane_exchange", "warp_access", "orders", "synchronizes", "memory_fence", "inexact")
    assert {name for name in names if getattr(instruction, name)} == traits
