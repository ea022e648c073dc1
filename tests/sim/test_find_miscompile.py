"""`gt.find_miscompile` names the pass that is wrong, and no other."""

from dataclasses import replace

import numpy as np
import pytest
from sim_helpers import example

import glasstile as gt
import glasstile.language as T
from glasstile import ir
from glasstile.isa.nvidia.sync import FenceProxyAsync
from glasstile.runtime import devices
from glasstile.sim.checks.jitter import Jitter
from glasstile.tools.miscompile.agreement import Agreement, Sample

RNG = np.random.default_rng(0)


def on_statements(rule):
    def wrong(program, context):
        kernels = (replace(each, body=ir.rewrite(each.body, rule)) for each in program.kernels)
        return replace(program, kernels=tuple(kernels))

    return wrong


def scaling(old, new):
    """A pass that changes one constant."""

    def change(expr):
        return ir.Const(new, expr.dtype) if isinstance(expr, ir.Const) and expr.value == old else expr

    return on_statements(lambda stmt: ir.map_exprs(stmt, change))


@T.prim_func
def centre(A: T.Tensor((8, 96), "float32"), B: T.Tensor((8, 96), "float32")):
    with T.Kernel(2) as bx:
        s, sums = T.alloc_shared((4, 96), "float32"), T.alloc_fragment(4, "float32")
        T.copy(A[bx * 4, 0], s)
        T.reduce_sum(s, sums, dim=1)
        for i, j in T.Parallel(4, 96):
            B[bx * 4 + i, j] = T.exp(s[i, 95 - j]) * 0.75 - sums[i]


def centre_arguments():
    return RNG.standard_normal((8, 96)).astype(np.float32), np.full((8, 96), np.nan, np.float32)


@pytest.mark.parametrize("chip", ["sm_80", "sm_90a", "gfx942"])
@pytest.mark.parametrize("after", ["traced", "infer_layouts", "place_barriers", "clean_up"])
def test_a_pass_that_is_wrong_by_a_thousandth(chip, after):
    a, b = centre_arguments()
    with gt.insert_pass(scaling(0.75, 0.75 + 2**-10), after=after):
        report = gt.find_miscompile(centre, a, b, target=f"sim:{chip}")
    assert (report.stage, report.previous, report.tensor) == ("wrong", after, "B")
    row, column = report.index
    assert report.expected == pytest.approx(np.exp(a[row, 95 - column]) * 0.75 - a[row].sum(), abs=1e-4)
    assert report.found - report.expected == pytest.approx(np.exp(a[row, 95 - column]) / 1024, abs=1e-4)
    assert [each.text[:2] for each in report.locations] == ["B["]
    assert any(line.startswith("+") and "0.7509" in line for line in report.diff.splitlines())
    assert f"B[{row}, {column}]" in str(report) and np.isnan(b).all()


@pytest.mark.parametrize("after", ["place_barriers", "lower_to_threads"])
def test_a_pass_that_drops_the_barriers(after):
    with gt.insert_pass(on_statements(lambda stmt: () if isinstance(stmt, ir.Barrier) else stmt), after=after):
        report = gt.find_miscompile(centre, *centre_arguments(), target="sim:sm_80")
    assert (report.stage, report.fault.kind) == ("wrong", "race")
    assert "barrier(" in report.diff and "error[race]" in str(report)


def test_a_pass_that_drops_the_fences():
    drop = on_statements(lambda stmt: () if isinstance(getattr(stmt, "instruction", 0), FenceProxyAsync) else stmt)
    a, b = RNG.standard_normal((2, 64, 64)).astype(np.float16)
    with gt.insert_pass(drop, after="place_fences"):
        report = gt.find_miscompile(example("matmul")(64, 64, 64, (64, 64, 32)), a, b, out_idx=-1, target="sim:sm_90a")
    assert report.stage == "wrong" and "proxy fence" in report.fault.message


def test_a_pass_that_makes_invalid_ir():
    unbound = on_statements(
        lambda stmt: replace(stmt, value=ir.Var("x", ir.FLOAT32)) if type(stmt) is ir.Store else stmt
    )
    with gt.insert_pass(unbound, after="simplify"):
        report = gt.find_miscompile(centre, *centre_arguments(), target="sim:sm_80")
    assert report.stage == "wrong" and isinstance(report.fault, gt.CompileError)


def test_a_harmless_pass_is_not_blamed_for_a_wrong_one():
    def harmless(program, context):
        return scaling(0.75, 0.75 + 2**-24)(program, context)

    with gt.insert_pass(harmless, after="simplify"):
        assert gt.find_miscompile(centre, *centre_arguments(), target="sim:sm_80") is None
        with gt.insert_pass(on_statements(lambda stmt: () if type(stmt) is ir.Barrier else stmt), after="place_fences"):
            assert gt.find_miscompile(centre, *centre_arguments(), target="sim:sm_80").stage == "wrong"


def test_a_compiled_kernel_keeps_its_target_hooks_and_outputs():
    with gt.insert_pass(scaling(0.75, 0.5), after="flatten"):
        kernel = gt.compile(centre, out_idx=-1, target="sim:gfx90a")
    assert gt.find_miscompile(kernel, centre_arguments()[0]).stage == "wrong"


@pytest.mark.parametrize("target", ["sim:sm_90a", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_attention_rounds_differently_but_is_right(target):
    q, k, v = RNG.standard_normal((3, 1, 1, 100, 64)).astype(np.float16)
    options = {"out_idx": -1, "pass_configs": {"gt.fast_math": True}}
    assert gt.find_miscompile(example("attention")(1, 1, 100, 64, True), q, k, v, target=target, **options) is None


@pytest.mark.parametrize("moved, steps, is_wrong", [(1, 1, False), (1, 2, True), (500, 1, True)])
def test_a_few_last_bits_may_tip_where_no_sample_tipped_them(moved, steps, is_wrong):
    expected = RNG.standard_normal(1000).astype(np.float16)
    sample, found = expected.copy(), expected.copy()
    sample.view(np.int16)[-1] += 1
    found.view(np.int16)[:moved] += steps
    agreement = Agreement([expected], lambda: iter([Sample([sample])]), 0, 0)
    assert (agreement.difference([found]) is not None) == is_wrong


def test_sums_in_another_order_with_barriers_turned_off(target):
    @T.prim_func
    def kernel(A: T.Tensor((2, 1024), "float16"), B: T.Tensor(2, "float16"), Total: T.Tensor(1, "float32")):
        with T.Kernel(1):
            f, sums = T.alloc_fragment((2, 1024), "float16"), T.alloc_fragment(2, "float16")
            T.copy(A, f)
            T.reduce_sum(f, sums, dim=1)
            T.copy(sums, B)
            for i, j in T.Parallel(2, 1024):
                T.atomic_add(Total[0], f[i, j] * 0.3)

    a, off = RNG.standard_normal((2, 1024)).astype(np.float16), {"gt.implicit_barriers": False}
    assert gt.find_miscompile(kernel, a, np.zeros(1, np.float32), target=target, out_idx=1, pass_configs=off) is None


def test_tickets_may_be_drawn_in_any_order(target):
    @T.prim_func
    def kernel(A: T.Tensor((8, 48), "int32"), Count: T.Tensor(1, "int32"), Out: T.Tensor(384, "int32")):
        with T.Kernel(1):
            f = T.alloc_fragment((8, 48), "int32")
            T.copy(A, f)
            for i, j in T.Parallel(8, 48):
                Out[T.atomic_add(Count[0], 1, return_prev=True)] = f[i, j]

    a = RNG.integers(0, 1000, (8, 48), np.int32)
    assert gt.find_miscompile(kernel, a, np.zeros(1, np.int32), target=target, out_idx=-1) is None


def test_a_fault_of_the_program_itself_is_raised():
    @T.prim_func
    def kernel(B: T.Tensor(1, "int32")):
        with T.Kernel(1):
            B[0] = T.get_thread_binding()

    with pytest.raises(gt.KernelFault, match="race"):
        gt.find_miscompile(kernel, np.zeros(1, np.int32), target="sim:sm_80")


def test_chosen_blocks_are_the_same_at_every_stage():
    a, b = RNG.integers(-3, 4, (2, 64, 32)).astype(np.float16)
    product, chosen = example("matmul")(64, 64, 32, (32, 32, 32)), gt.SimOptions(blocks=[(1, 0)])
    assert gt.find_miscompile(product, a, b, out_idx=-1, target="sim:sm_80", sim=chosen) is None


def test_a_tolerance_is_added():
    with gt.insert_pass(scaling(0.75, 0.75 + 2**-10), after="simplify"):
        assert gt.find_miscompile(centre, *centre_arguments(), target="sim:sm_80", atol=0.1) is None
    with pytest.raises(gt.CompileError, match="rtol"):
        gt.find_miscompile(centre, *centre_arguments(), rtol=-1)


def test_without_a_gpu_the_launch_is_said_to_be_left_out(monkeypatch, capsys):
    monkeypatch.setattr(devices, "current", lambda platform=None: None)
    assert gt.find_miscompile(centre, *centre_arguments(), target="cuda:sm_80") is None
    assert "not the launch" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float8_e4m3fn"])
@pytest.mark.parametrize("depth", [512, 1024])
def test_a_real_product_is_right(dtype, depth):
    a, b = RNG.random((2, 128, depth)).astype(ir.DTYPES[dtype].numpy)
    product = example("matmul")(128, 128, depth, (64, 64, 64), dtype=dtype, out="float32")
    assert gt.find_miscompile(product, a, b, out_idx=-1, target="cuda") is None


def test_the_tolerance_of_a_launch_covers_terms_that_are_all_cut_off():
    (a, b), old = RNG.random((2, 64, 64)).astype(np.float16), np.full((64, 64), 64, np.float32)
    terms, step = a[:, :, None].astype(float) * b.astype(float), float(np.spacing(old[0, 0])) / 4
    exact, cut = np.float32(old + terms.sum(1)), old + (terms // step * step).sum(1)
    assert (Jitter(1, hardware=True).product(exact, a, b, old) <= cut).all()
    assert (Jitter(1).product(exact, a, b, old) > cut).all()


@pytest.mark.gpu
@pytest.mark.parametrize("stage, old, new", [("source", "0.75f", "0.76f"), ("ptx", "0f3F400000", "0f3F410000")])
def test_a_rewrite_that_breaks_the_launch(stage, old, new):
    assert gt.find_miscompile(centre, *centre_arguments(), target="cuda") is None
    with gt.rewrite(stage, lambda text: text.replace(old, new)):
        report = gt.find_miscompile(centre, *centre_arguments(), target="cuda")
    assert (report.stage, report.tensor) == (stage, "B") and new in report.diff


@pytest.mark.gpu
def test_a_wrong_pass_is_found_before_the_launch():
    with gt.insert_pass(scaling(0.75, 0.5), after="simplify"):
        assert gt.find_miscompile(centre, *centre_arguments(), target="cuda").stage == "wrong"
