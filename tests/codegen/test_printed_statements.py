"""Names, statements, atomics and instructions, as printed."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
from printed import build, legalized, local, program, run_on_host, tensor, unrolled, view

import glasstile as gt
from glasstile import codegen, ir
from glasstile.diagnostics import CompileError, Location
from glasstile.isa import scalar
from glasstile.isa.chips import CHIPS
from glasstile.isa.extern import ExternCall
from glasstile.isa.machine import Asm
from glasstile.isa.nvidia import copies, sync, wgmma
from glasstile.runtime import toolchains

T = ir.THREAD
BOTH_VENDORS = ["sm_80", pytest.param("gfx942", marks=pytest.mark.clang)]


@dataclass(frozen=True)
class Ptx(Asm):
    text: str
    constraints: tuple[str, ...]
    name = "ptx"


def text_of(kernel, chip="sm_90a"):
    return codegen.device_source(legalized(kernel, chip), CHIPS[chip]).text


def awkward_names():
    names = [
        "float",
        "register",
        "threadIdx",
        "main",
        "größe",
        "数",
        "expf",
        "gt_min",
        "__x",
        "x",
        "x",
        "x_1",
        "a b",
        "NULL",
    ]
    inputs = [tensor(name, ir.FLOAT32, 128) for name in names]
    out, thread = tensor("out", ir.FLOAT32, 128), ir.Var("thread")
    body, total = [ir.Let(thread, 127 - T)], ir.op("exp", ir.Const(0, ir.FLOAT32))
    for each in inputs:
        body.append(ir.Let(var := ir.Var(each.name, ir.FLOAT32), ir.Load(each, [thread])))
        total = total + var
    return program([*inputs, out], [*body, ir.Store(out, (T,), total)])


def test_awkward_names_stay_apart(run):
    kernel = awkward_names()
    *inputs, out = np.random.default_rng(0).integers(0, 99, (len(kernel.params), 128)).astype(np.float32)
    run(kernel, *inputs, out)
    np.testing.assert_array_equal(out, 1 + np.sum(inputs, axis=0)[::-1])


def test_names_are_kept_where_c_allows():
    text = text_of(awkward_names()).replace("__restrict__ ", "")
    assert re.search(r"float \*float_, .*float \*x, float \*x_1, .*float \*out\)", text)
    assert build(awkward_names(), "sm_80").image


@pytest.mark.parametrize("chip", BOTH_VENDORS)
def test_lines_lead_back_to_any_file(chip):
    where, out = Location('C:\\my "dir"??/größe\n%22%s.py', 7), tensor("out", ir.INT32, 128)
    kernel = program([out], [ir.Store(out, (T,), T, loc=where), ir.Assert(T < 200, 'a "b" */ \\')])
    source = codegen.device_source(kernel, CHIPS[chip])
    (number,) = (at for at, line in enumerate(source.text.split("\n"), 1) if "out[thread]" in line)
    assert source.locations[number] == where
    assert build(kernel, chip).image


@pytest.mark.clang
def test_deep_and_shared_expressions_stay_small(tmp_path):
    data = tensor("data", ir.UINT32, 128)
    values = np.random.default_rng(0).integers(0, 2**32, 128, np.uint32)
    expr, wanted = ir.Load(data, [T]), values
    for step in range(1200):
        expr = ir.select(ir.eq(expr & 4, 0), expr * 3, expr ^ expr >> 3) + step
        wanted = np.where(wanted & 4 == 0, wanted * np.uint32(3), wanted ^ wanted >> 3) + np.uint32(step)
    kernel = program(
        [data], [ir.Let(x := ir.Var("x", ir.UINT32), expr.args[0]), ir.Store(data, (T,), x + expr.args[1])]
    )
    assert len(codegen.device_source(kernel, CHIPS["sm_90a"]).text) < 1_000_000
    run_on_host(kernel, [values], tmp_path)
    np.testing.assert_array_equal(values, wanted)


def test_a_large_side_that_is_not_chosen_is_not_evaluated(run):
    data, out = tensor("data", ir.INT32, 128), tensor("out", ir.INT32, 128)
    far = ir.cast(T // 64, ir.INT64) << 44
    total = sum((ir.Load(data, [far + each]) for each in range(128)), ir.ZERO)
    count = local("count", ir.INT32)
    body = [
        ir.Store(count, (), ir.ZERO),
        ir.While((T < 64) & (ir.Load(count) < total), (ir.Store(count, (), ir.Load(count) + 1),)),
        ir.Store(out, (T,), ir.select(T < 64, total, -1) + ir.Load(count)),
    ]
    result = np.full(128, 99, np.int32)
    run(program([data, out], body), np.ones(128, np.int32), result)
    np.testing.assert_array_equal(result, np.where(np.arange(128) < 64, 256, -1))


def test_loops_take_their_extent_once_and_can_be_left(run):
    data, i = tensor("data", ir.INT32, 128), ir.Var("i")
    mine = ir.Load(data, [T])
    step = (ir.If(ir.eq(i, 2), (ir.Continue(),)), ir.If(ir.eq(i, 50), (ir.Break(),)), ir.Store(data, (T,), mine + 1))
    values = np.arange(128, dtype=np.int32)
    run(program([data], [ir.If(T >= 100, (ir.Return(),)), ir.For(i, mine, step)]), values)
    assert values.tolist() == [t + (t < 100) * sum(i != 2 for i in range(min(t, 50))) for t in range(128)]


def through_registers(dtype, shared=None):
    """Scales 16 elements a thread, reading them through vectors and writing them through a view of words."""
    a, b = tensor("a", dtype, 2048), tensor("b", dtype, 2048)
    x, y, wide = local("x", dtype, 16), local("y", dtype, 16), local("wide", ir.FLOAT32, 16)
    words, count = local("words", ir.UINT32, 4 * dtype.bytes), 16 // dtype.bytes

    def move(dst, src):
        def at(buffer, i):
            return ir.Address(buffer, [i * count if buffer.scope is ir.Scope.LOCAL else (i * 128 + T) * count])

        return unrolled(dtype.bytes, lambda i: ir.Move(at(dst, i), at(src, i), count))

    body = [
        move(x, a),
        *((move(shared, x), ir.Barrier(), move(x, shared)) if shared else ()),
        unrolled(16, lambda i: ir.Store(wide, (i,), ir.cast(ir.Load(x, [i]), ir.FLOAT32) * 2)),
        unrolled(16, lambda i: ir.Store(y, (i,), ir.cast(ir.Load(wide, [i]), dtype))),
        unrolled(4 * dtype.bytes, lambda i: ir.Store(words, (i,), ir.Load(view(y, ir.UINT32), [i]))),
        move(b, view(words, dtype)),
    ]
    return program([a, b], body)


@pytest.mark.parametrize("dtype", [ir.FLOAT16, ir.FLOAT8_E5M2, ir.FLOAT32])
def test_vectors_and_views_keep_the_order_of_elements(run, dtype):
    a = np.random.default_rng(0).standard_normal(2048).astype(dtype.numpy)
    b = np.full_like(a, np.nan)
    run(through_registers(dtype), a, b)
    np.testing.assert_array_equal(b.astype(float), a.astype(float) * 2)


def test_vectors_and_views_stay_in_registers():
    kernel = through_registers(ir.FLOAT16, ir.Buffer("s", ir.FLOAT16, (2048,), ir.Scope.SHARED, offset_bytes=1024))
    binary = build(kernel, "sm_90a")
    used = Counter(re.findall(r"\*/\s+(?:@\S+ )?([A-Z][\w.]+)", toolchains.disassemble(binary.image)))
    assert binary.usage["main_kernel"].stack_bytes == 0
    assert [used[each] for each in ("LDG.E.128.CONSTANT", "STS.128", "LDS.128", "STG.E.128", "PRMT")] == [2, 2, 2, 2, 0]


ORDERS = ("relaxed", "acquire", "release", "acq_rel", "seq_cst")
ATOMIC_TYPES = [ir.INT8, ir.UINT16, ir.INT32, ir.INT64, ir.FLOAT8_E4M3, ir.FLOAT16, ir.BFLOAT16, ir.FLOAT32, ir.FLOAT64]


def atomic_operators(dtype):
    return ["add", "min", "max", "exchange", "load", "store", *["and", "or", "xor"] * dtype.is_integer]


def every_atomic(dtype):
    """Each thread has its own cell for each operator, so that neighbours share words."""
    operators = atomic_operators(dtype)
    cells, old = (tensor(name, dtype, 128 * len(operators)) for name in ("cells", "old"))
    operand, body = tensor("operand", dtype, 128), []
    for at, operator in enumerate(operators):
        index, value = (T + 128 * at,), None if operator == "load" else ir.Load(operand, [T])
        result = None if operator == "store" else ir.Var("seen", dtype)
        body.append(ir.Atomic(operator, cells, index, value, result, ORDERS[at % 5]))
        body.append(ir.Store(old, index, ir.Const(0, dtype) if result is None else result))
    return program([cells, old, operand], body)


@pytest.mark.parametrize("dtype", ATOMIC_TYPES)
def test_atomics_update_their_own_element(run, dtype):
    operators, rng = atomic_operators(dtype), np.random.default_rng(0)
    before, old = rng.integers(-50, 50, (2, len(operators), 128)).astype(dtype.numpy)
    operand, cells = rng.integers(-50, 50, 128).astype(dtype.numpy), before.copy()
    run(every_atomic(dtype), cells.reshape(-1), old.reshape(-1), operand)
    for operator, first, seen, last in zip(operators, before, old, cells):
        plain = {"load": first, "store": operand, "exchange": operand}
        np.testing.assert_array_equal(
            last, plain[operator] if operator in plain else scalar.apply(operator, first, operand)
        )
        np.testing.assert_array_equal(seen, 0 if operator == "store" else first)


@pytest.mark.parametrize("chip", ["sm_90a", *BOTH_VENDORS])
def test_atomics_build_for_every_type_space_and_order(chip):
    params, body = [], []
    for at, dtype in enumerate(ir.DTYPES.values()):
        params.append(tensor("cells", dtype, 128))
        for buffer in (params[-1], ir.Buffer("s", dtype, (128,), ir.Scope.SHARED, offset_bytes=0)):
            for operator in atomic_operators(dtype):
                at += 1
                result = ir.Var("seen", dtype) if operator == "load" or (at % 2 and operator != "store") else None
                value = None if operator == "load" else ir.cast(T, dtype)
                body.append(ir.Atomic(operator, buffer, (T,), value, result, ORDERS[at % 5]))
    assert "warning" not in build(program(params, body), chip).log


def test_an_atomic_whose_result_is_unused_is_a_reduction():
    total = tensor("total", ir.FLOAT32, 1)
    add = ir.Atomic("add", total, (ir.ZERO,), ir.cast(T, ir.FLOAT32))
    assert "red.relaxed.gpu.global.add.f32" in build(program([total], [add]), "sm_80").assembly


def passing_round(blocks):
    """Each block takes its neighbour's value and adds one, three times over."""
    data, block, taken = tensor("data", ir.INT32, blocks * 128), ir.BLOCK[0], ir.Var("taken")
    take = ir.Let(taken, ir.Load(data, [(block + 1) % blocks * 128 + T]))
    step = (take, ir.GridBarrier(), ir.Store(data, (block * 128 + T,), taken + 1), ir.GridBarrier())
    return program([data], [ir.For(ir.Var("round"), ir.Const(3), step)], blocks=blocks)


@pytest.mark.parametrize("chip", BOTH_VENDORS)
def test_a_grid_barrier_builds_and_keeps_its_loop_rolled(chip):
    assert "#pragma unroll 1" in text_of(passing_round(4), chip)
    assert build(passing_round(4), chip).image


@pytest.mark.gpu
def test_a_grid_barrier_orders_blocks_in_launch_after_launch():
    kernel, data = gt.compile(passing_round(40), target="cuda"), np.arange(40 * 128, dtype=np.int32)
    for _ in range(3):
        kernel(data)
    np.testing.assert_array_equal(data, np.roll(np.arange(40 * 128), -9 * 128) + 9)


def test_hopper_instructions_build_and_products_are_not_serialised():
    a, out = tensor("a", ir.FLOAT16, 4096), tensor("out", ir.FLOAT32, 4096)
    tile = ir.Buffer("tile", ir.FLOAT16, (4096,), ir.Scope.SHARED, offset_bytes=0)
    barrier = ir.Address(ir.Buffer("full", ir.UINT64, (1,), ir.Scope.SHARED, offset_bytes=8192), [0])
    tensor_map = ir.TensorMap(ir.Var("map", ir.UINT64), a, (ir.Const(4096),), (), (64,), 0)
    total, step = local("total", ir.FLOAT32, 32), ir.Var("step")
    sums, descriptor = ir.Registers(total, 0, range(32)), ir.cast(ir.Address(tile, [0]) >> 4, ir.UINT64)
    loop = (
        ir.Call(copies.TmaLoad(1), (ir.Address(tile, [0]), tensor_map.var, barrier, step * 64)),
        ir.Call(sync.MbarrierWait(), (barrier, step % 2)),
        ir.Barrier(1 + T // 128, 256, wait=False),
        ir.Call(wgmma.WgmmaFence()),
        ir.Call(wgmma.Wgmma(64, ir.FLOAT16, ir.FLOAT16), (descriptor, descriptor, step > 0), (sums,)),
        ir.Call(wgmma.WgmmaCommit()),
        ir.Call(wgmma.WgmmaWait(0)),
        ir.Call(wgmma.PinRegisters(32, "f"), (), (sums,)),
    )
    store = unrolled(32, lambda i: ir.Store(out, (i * 128 + T,), ir.Load(total, [i])))
    binary = build(
        program([a, out], [ir.For(step, ir.Const(8), loop), store], tensor_maps=(tensor_map,), cluster=2), "sm_90a"
    )
    assert binary.assembly.count("wgmma.mma_async") == 1
    assert ".param .align 64 .b8 main_kernel_param_0[128]" in binary.assembly
    assert (binary.notes, binary.usage["main_kernel"].stack_bytes) == ((), 0)


def operands_as_bits():
    outputs = [tensor("out", dtype, 128) for dtype in (ir.FLOAT32, ir.FLOAT16, ir.BOOL, ir.INT8)]
    results = [ir.Var("result", each.dtype) for each in outputs]
    text = (
        "xor.b32 %0, %4, %7; mov.b16 %1, %5; shl.b32 %2, %6, 8; { .reg .b32 t; mov.u32 t, %%tid.x; sub.s32 %3, 0, t; }"
    )
    inputs = (ir.cast(T, ir.FLOAT32), ir.cast(T, ir.FLOAT16), T < 5, ir.Const(-0.0, ir.FLOAT32))
    call = ir.Call(Ptx(text, ("=r", "=h", "=r", "=r", "r", "h", "r", "n")), inputs, tuple(results))
    return program(outputs, [call, *(ir.Store(out, (T,), each) for out, each in zip(outputs, results))])


def test_operands_of_any_type_fit_their_constraints():
    assert "%tid.x" in build(operands_as_bits(), "sm_80").assembly


@pytest.mark.gpu
def test_operands_travel_as_bits():
    arrays, lanes = [np.ones(128, each.dtype.numpy) for each in operands_as_bits().params], np.arange(128)
    gt.compile(operands_as_bits(), target="cuda")(*arrays)
    for got, wanted in zip(arrays, (-lanes, lanes, lanes < 5, -lanes)):
        np.testing.assert_array_equal(got, wanted)


def test_a_prelude_takes_typed_pointers_and_no_variable_hides_it(run):
    data, out, result = tensor("data", ir.FLOAT16, 256), tensor("pair_sum", ir.FLOAT32, 128), ir.Var("r", ir.FLOAT32)
    prelude = (
        "template <class T> __device__ float pair_sum(const T *at, uint8_t k) { return ((float)at[0] + at[1]) * k; }"
    )
    call = ir.Call(ExternCall("pair_sum", 2, True), (ir.Address(data, [2 * T]), ir.Const(3)), (result,))
    kernel = program([data, out], [call, ir.Store(out, (T,), result)], prelude=prelude)
    values, sums = np.arange(256, dtype=np.float16), np.full(128, np.nan, np.float32)
    assert build(kernel, "sm_80").image
    run(kernel, values, sums)
    np.testing.assert_array_equal(sums, 3 * values.astype(float).reshape(128, 2).sum(1))


@pytest.mark.parametrize(
    ("chip", "stmt"),
    [
        ("sm_80", ir.Call(wgmma.WgmmaFence(), loc=Location("user.py", 9))),
        ("gfx942", ir.Call(Ptx("trap;", ()), loc=Location("user.py", 9))),
        ("gfx942", ir.Barrier(1, 128, loc=Location("user.py", 9))),
    ],
)
def test_what_a_chip_lacks_is_a_located_error(chip, stmt):
    with pytest.raises(CompileError, match=chip) as caught:
        text_of(program([], [stmt], threads=256), chip)
    assert caught.value.locations == [("user.py", 9)]
