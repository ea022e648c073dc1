"""What `plan_products` and `swizzle_shared` choose, on hand-built tile IR."""

import pytest

from glasstile import ir
from glasstile.diagnostics import CompileError, collect_remarks
from glasstile.isa.chips import CHIPS
from glasstile.isa.nvidia.sync import FenceProxyAsync
from glasstile.layout import Swizzled
from glasstile.passes.context import Context, Options
from glasstile.passes.gemm import plan_products
from glasstile.passes.layouts.swizzle import swizzle_shared

whole = ir.Region.whole


def shared(*shape, dtype=ir.FLOAT16):
    return ir.Buffer("tile", dtype, shape, ir.Scope.SHARED)


def fragment(*shape, dtype=ir.FLOAT32):
    return ir.Buffer("held", dtype, shape, ir.Scope.FRAGMENT)


def gemm(m, n, k, dtype=ir.FLOAT16, **fields):
    c = fragment(m, n, dtype=ir.FLOAT32 if dtype.is_float else ir.INT32)
    return ir.Gemm(whole(shared(m, k, dtype=dtype)), whole(shared(n, k, dtype=dtype)), whole(c), False, True, **fields)


def planned(*body, chip="sm_90a", threads=128, hints=(), **options):
    kernel = ir.Kernel("k", (ir.ONE,) * 3, threads, body, layout_hints=hints)
    program, context = ir.Program("k", (), (kernel,)), Context(CHIPS[chip], Options(**options))
    with collect_remarks() as remarks:
        program = swizzle_shared.run(plan_products.run(program, context), context)
    ir.verify(program)
    return program.kernels[0].body, [each.message for each in remarks if each.slow]


@pytest.mark.parametrize(
    ("product", "where", "plan"),
    [
        (gemm(128, 256, 64), {"threads": 256}, "wgmma m64n256k16 on 2x1 warpgroups"),
        (gemm(192, 96, 64), {"threads": 384}, "wgmma m64n96k16 on 3x1 warpgroups"),
        (gemm(192, 128, 64), {"threads": 256}, "wgmma m64n64k16 on 1x2 warpgroups"),
        (gemm(64, 512, 64), {"threads": 256}, "wgmma m64n256k16 on 1x2 warpgroups"),
        (gemm(128, 128, 64, policy=ir.WarpPolicy.FULL_COL), {"threads": 256}, "wgmma m64n64k16 on 1x2 warpgroups"),
        (gemm(64, 40, 64, ir.INT8), {}, "wgmma m64n8k32 on 1x1 warpgroups"),
        (gemm(128, 128, 32), {"wgmma": False}, "mma m16n8k16 on 2x2 warps"),
        (gemm(128, 128, 32, ir.FLOAT8_E5M2), {"chip": "sm_89"}, "mma m16n8k32 on 2x2 warps"),
        (gemm(64, 64, 32, ir.INT8), {"chip": "gfx90a", "threads": 256}, "mfma m16n16k16 on 2x2 warps"),
        (gemm(64, 64, 32, ir.INT8), {"chip": "gfx942", "threads": 256}, "mfma m16n16k32 on 2x2 warps"),
    ],
)
def test_fast_plans_need_nothing_else(product, where, plan):
    (only,), slow = planned(product, **where)
    assert (str(only.plan), slow) == (plan, [])


@pytest.mark.parametrize(
    ("product", "where", "kind", "reason"),
    [
        (gemm(32, 32, 64), {}, "mma", "M = 32 is not a multiple of 64"),
        (gemm(64, 64, 64), {"threads": 64}, "mma", "not whole warpgroups"),
        (gemm(64, 64, 64), {"threads": 100}, "fma", "not whole warps"),
        (gemm(20, 8, 16), {"chip": "sm_80", "threads": 32}, "mma", "padded to 32 x 8 x 16"),
        (gemm(64, 64, 64, ir.FLOAT8_E4M3), {"chip": "sm_80"}, "mma", "converted to float16"),
        (gemm(64, 64, 64, ir.FLOAT8_E4M3), {"chip": "gfx942"}, "mfma", "converted to float16"),
    ],
)
def test_each_fallback_says_why(product, where, kind, reason):
    (only,), slow = planned(product, **where)
    assert only.plan.kind == kind
    assert any(reason in each for each in slow)


def test_wgmma_and_mma_agree_on_a_shared_accumulator():
    first = gemm(256, 64, 64)
    second = ir.Gemm(whole(shared(256, 24)), whole(shared(24, 64)), first.c)
    (one, other), _ = planned(first, second, threads=256)
    assert (one.plan.kind, other.plan.kind) == ("wgmma", "mma")
    assert one.plan.c == other.plan.c


@pytest.mark.parametrize("chip", ["sm_80", "sm_90a", "gfx942"])
def test_a_result_has_the_layout_of_the_next_left_operand(chip):
    first, weight = gemm(128, 64, 64), whole(fragment(128, 64, dtype=ir.FLOAT16))
    second = ir.Gemm(weight, whole(shared(64, 128)), whole(fragment(128, 128)))
    (one, _, other), slow = planned(first, ir.Copy(first.c, weight), second, chip=chip, threads=256)
    assert one.plan.c == other.plan.a
    assert chip == "gfx942" or not slow


def test_the_swizzle_is_the_widest_that_every_use_allows():
    a, b = whole(shared(64, 64)), whole(shared(64, 64))
    (only,), _ = planned(ir.Gemm(a, b, whole(fragment(64, 64))), threads=256)
    assert [each.buffer.layout.width_bytes for each in (only.a, only.b)] == [128, 64]


@pytest.mark.parametrize("hint", [None, Swizzled((64, 64), 2, 32)])
def test_a_tile_whose_address_is_taken_keeps_the_layout_that_its_user_expects(hint):
    product = gemm(64, 64, 64)
    use = ir.Call(FenceProxyAsync(), (ir.Address(product.a.buffer, (0, 0)),))
    body, slow = planned(use, product, hints=((product.a.buffer, hint),) if hint else ())
    assert body[0].inputs[0].buffer.layout == hint
    assert body[-1].plan.kind == "wgmma"
    assert bool(slow) == (hint is None)


def test_tiles_that_meet_fragments_or_are_read_down_columns_are_swizzled():
    staged, turned, straight = (whole(shared(64, 64)) for _ in range(3))
    i, j = ir.Var("i"), ir.Var("j")
    turn = ir.Parallel((i, j), (64, 64), (ir.Store(straight.buffer, (i, j), ir.Load(turned.buffer, (j, i))),))
    (copy, loop), _ = planned(ir.Copy(whole(fragment(64, 64)), staged), turn)
    (store,) = loop.body
    assert copy.dst.buffer.layout == store.value.buffer.layout == Swizzled((64, 64), 2, 128)
    assert store.buffer.layout is None


def test_a_product_that_cannot_stay_in_flight_first_retires_those_that_are():
    body, _ = planned(gemm(64, 64, 64, wait=False), gemm(32, 64, 64, wait=False), ir.WaitGemm(1))
    assert [each.wait if isinstance(each, ir.Gemm) else each.pending for each in body] == [False, 0, True, 1]


def test_a_product_in_flight_needs_wgmma():
    with pytest.raises(CompileError, match="needs wgmma"):
        planned(gemm(64, 64, 64, wait=False), chip="sm_80")
