"""`import tilelang` and `import tvm` give glasstile, for as long as that is asked for."""

import importlib
import subprocess
import sys
import types

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T
from glasstile.compat import run_script
from glasstile.compat.names import MODULES


@pytest.fixture
def tilelang():
    with gt.as_tilelang():
        yield importlib.import_module("tilelang")


@T.prim_func
def doubled(A: T.Tensor(32), B: T.Tensor(32)):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(32):
            B[i] = A[i] * 2


def test_the_names_last_until_the_installation_ends():
    finders = sys.meta_path[:]
    with gt.as_tilelang():
        with gt.as_tilelang():
            from tilelang.language import Kernel

            assert Kernel is T.Kernel
        assert importlib.import_module("tilelang.layout").Layout is T.Layout
    assert sys.meta_path == finders and not [name for name in sys.modules if name.startswith(("tilelang", "tvm"))]


def test_every_name_that_is_listed_exists(tilelang):
    for name, table in MODULES.items():
        scope = {}
        exec(f"from {name} import *", scope)
        assert {each for each in table if each[0] not in "_*"} <= scope.keys(), name


def test_names_that_start_with_two_underscores_exist_too(tilelang):
    assert all(getattr(tilelang.language, name) is getattr(T, name) for name in ("__exp", "__ldg", "__ffs"))


def test_the_profiler_and_the_tuner_need_no_import_of_their_own():
    code = "import glasstile as gt; gt.profiler.do_bench, gt.autotuner.autotune"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_installed_tilelang_is_shadowed_only_on_request(tmp_path, monkeypatch, capsys):
    (tmp_path / "tilelang.py").write_text("theirs = True\n")
    code = "import glasstile, glasstile.compat, tilelang; assert tilelang.theirs"
    subprocess.run([sys.executable, "-c", f"import sys; sys.path.append({str(tmp_path)!r}); {code}"], check=True)
    monkeypatch.syspath_prepend(tmp_path)
    with gt.as_tilelang():
        assert not hasattr(importlib.import_module("tilelang"), "theirs")
    assert f"and not {tmp_path / 'tilelang.py'}" in capsys.readouterr().err


def test_a_tilelang_that_is_in_use_is_left_alone(monkeypatch):
    theirs, finders = types.ModuleType("tilelang"), sys.meta_path[:]
    monkeypatch.setitem(sys.modules, "tilelang", theirs)
    with pytest.raises(gt.Error, match="before the first `import tilelang`"):
        gt.as_tilelang()
    assert sys.modules["tilelang"] is theirs and sys.meta_path == finders


def test_a_script_runs_as_main_with_its_arguments_and_its_neighbours(tmp_path):
    (tmp_path / "neighbour_of_script.py").write_text("from tilelang import cdiv\n")
    script = tmp_path / "script.py"
    script.write_text("import sys\nfrom neighbour_of_script import cdiv\nseen = __name__, cdiv(int(sys.argv[1]), 4)\n")
    before = sys.argv[:], sys.path[:]
    assert run_script(script, ["9"])["seen"] == ("__main__", 3)
    assert (sys.argv, sys.path) == before


def test_the_chosen_target_replaces_the_one_that_a_kernel_names():
    with gt.as_tilelang("sim:sm_80"):
        import tilelang
        from tilelang.contrib import nvcc

        kernel = tilelang.compile(doubled, [1], "cython", "cuda")
        assert str(kernel.target) == "sim:sm_80" and nvcc.get_target_compute_version() == "8.0"
        np.testing.assert_array_equal(kernel(np.arange(32, dtype=np.float32)), np.arange(32) * 2)


@pytest.mark.parametrize(
    ("line", "fix", "caught_as"),
    [
        ("tilelang.language.reduce_summ", "T.reduce_sum", AttributeError),
        ("tilelang.language.alloc_tcgen05_smem_desc()", "Blackwell", gt.Error),
        ("tilelang.language.Tensor(4, tilelang.language.float6_e2m3fn)", "uint8", gt.Error),
        ("tilelang.autotun", "autotune", AttributeError),
        ("from tilelang.profiler import do_benchmark", "do_bench", ImportError),
        ("from tilelang.language import tma_load_2sm; tma_load_2sm()", "T.tcgen05_gemm", gt.Error),
        ("import tilelang.autotuners", "autotuner", ModuleNotFoundError),
        ("from tilelang.carver.template import MatmulTemplate as M; M()", "autotune", gt.Error),
        ("from tvm.tirx.stmt_functor import substitute; substitute(1, 2)", "kernel.stages", gt.Error),
        ("from tilelang.ascend.language import Kernel; Kernel(1)", "NVIDIA and AMD", gt.Error),
        ("from tilelang.env import TL_ROOT; TL_ROOT + '/src'", "GLASSTILE_", gt.Error),
        ("from tilelang.env import DEV; assert not DEV", "GLASSTILE_", gt.Error),
        ("tilelang.tools.Analyzer.analysis(None)", "kernel.resources", gt.Error),
        ("tilelang.tvm.register_func('tvm_callback_cuda_compile', print)", "postproc", gt.Error),
    ],
)
def test_what_is_missing_says_so_at_its_line(tmp_path, line, fix, caught_as):
    script = tmp_path / "script.py"
    script.write_text(f"import tilelang\n{line}\n")
    with pytest.raises(gt.CompileError) as caught:
        run_script(script)
    assert isinstance(caught.value, caught_as) and fix in caught.value.fix
    assert caught.value.locations[0] == (str(script), 2)


def test_tvm_s_helpers_build_expressions(tilelang, target):
    from tvm import DataType, tir

    assert [DataType(each).bits for each in ("int2", "int4", "float16", T.int64)] == [2, 4, 16, 64]

    def as_half(byte: tir.PrimExpr):
        assert isinstance(byte, tir.PrimExpr) and byte.dtype == "uint8"
        return tir.reinterpret("float16", tir.Cast("uint16", byte) << tir.const(8, "uint16"))

    @T.prim_func
    def main(A: T.Tensor(32, "uint8"), B: T.Tensor(32, "float16")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                B[i] = tir.Select(
                    tir.all(i > tir.IntImm("int32", 1), i < 30), as_half(A[i]), tir.FloatImm("float16", 1)
                )

    a, wanted = np.arange(50, 82, dtype=np.uint8), np.ones(32, np.float16)
    wanted[2:30] = (a[2:30].astype(np.uint16) << 8).view(np.float16)
    np.testing.assert_array_equal(gt.compile(main, 1, target)(a), wanted)


@pytest.mark.parametrize("way", ["tvm", "tilelang", "callback"])
def test_a_post_processor_changes_the_source(tilelang, way):
    def tilelang_callback_cuda_postproc(code, target):
        return f"// seen for {target}\n{code}"

    register = {
        "tvm": tilelang.tvm.register_func("tvm_callback_cuda_postproc", override=True),
        "tilelang": tilelang.tvm.ffi.register_global_func,
        "callback": tilelang.engine.callback.register_cuda_postproc_callback,
    }[way]
    try:
        assert register(tilelang_callback_cuda_postproc) is tilelang_callback_cuda_postproc
        assert gt.compile(doubled, target="cuda:sm_90a").get_kernel_source().startswith("// seen for cuda")
    finally:
        gt.register_cuda_postproc(None)


def test_flags_that_are_meant_for_nvcc_are_accepted():
    flags = ["-O3", "--expt-relaxed-constexpr -Wno-deprecated-declarations", "-Xcompiler", "-fPIC", "-DMARK=7"]
    with gt.rewrite("source", lambda text: f"static_assert(MARK == 7);\n{text}"):
        kernel = gt.compile(doubled, target="cuda:sm_90a", compile_flags=[*flags, "--ptxas-options=-v,-O3"])
    assert kernel.resources[0].registers > 0


def test_a_body_can_choose_its_options_and_the_caller_wins():
    @T.prim_func
    def main(A: T.Tensor(64)):
        T.annotate_pass_configs({gt.PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True})
        with T.Kernel(1, threads=64):
            tile, i = T.alloc_shared(64, "float32"), T.get_thread_binding()
            tile[i] = i
            A[i] = tile[63 - i]

    with pytest.raises(gt.KernelFault):
        gt.compile(main, 0, "sim:sm_80")()
    kernel = gt.compile(main, 0, "sim:sm_80", {"tl.disable_thread_storage_sync": False})
    np.testing.assert_array_equal(kernel(), np.arange(64)[::-1])


@pytest.mark.parametrize(("operand", "total", "transposed"), [("float16", "float16", False), ("int8", "int32", True)])
def test_a_product_written_with_the_tensor_core_helper(tilelang, operand, total, transposed):
    from tilelang.intrinsics import TensorCoreIntrinEmitter

    emitter = TensorCoreIntrinEmitter(operand, operand, total, False, transposed, 2, 1, 16, 32, chunk=32)

    @T.prim_func
    def main(A: T.Tensor((32, 32), operand), B: T.Tensor((32, 32), operand), C: T.Tensor((32, 32), total)):
        with T.Kernel(1, threads=64):
            a, b = T.alloc_local(emitter.local_size_a, operand), T.alloc_local(2 * emitter.local_size_b, operand)
            c = T.alloc_local(2 * emitter.local_size_out, total)
            T.clear(c)
            for step in T.serial(32 // emitter.micro_size_k):
                emitter.ldmatrix_a(a, A, step)
                emitter.ldmatrix_b(b, B, step)
                emitter.mma(a, b, c)
            emitter.stmatrix(c, C)

    a, b = np.random.default_rng(0).integers(-4, 5, (2, 32, 32))
    got = gt.compile(main, 2, "sim:sm_80")(a.astype(operand), b.astype(operand))
    np.testing.assert_array_equal(got, a @ (b.T if transposed else b))


def test_a_library_may_mention_at_its_top_what_it_cannot_use(tilelang):
    from tvm import tirx
    from tvm.tirx import PyStmtExprMutator, functor
    from tvm.tirx.transform import prim_func_pass

    @functor.mutator
    class Renamer(PyStmtExprMutator):
        def visit(self, node: tirx.For | None) -> list[tirx.Stmt]: ...

    class Plain(PyStmtExprMutator): ...

    @prim_func_pass(opt_level=0)
    def rename(func, module, context): ...

    widths = {tilelang.language.float6_e3m2fn: 6, T.float16: 16}
    assert widths["float16"] == 16 and not isinstance(3, tirx.For)
    for use in (Renamer, Plain, rename):
        with pytest.raises(gt.CompileError, match="fix:"):
            use()


def test_a_submodule_does_not_hide_the_function_of_its_name(tilelang):
    importlib.import_module("tilelang.language.print")
    scope = {}
    exec("import math\nfrom tilelang.language import *", scope)
    assert tilelang.language.print is scope["print"] is T.print and scope["math"].pi > 3


def test_questions_about_a_target_are_answered_for_its_chip():
    with gt.as_tilelang("sim:sm_90a"):
        from tilelang.backend.target import determine_target
        from tilelang.carver.arch import auto_infer_current_arch, is_hopper_arch
        from tilelang.contrib import nvcc
        from tilelang.cuda.target import target_has_async_copy, target_is_cuda, target_is_turing
        from tilelang.utils.device import get_max_dynamic_shared_memory
        from tvm.target import Target

        here, old = determine_target("auto", return_object=True), Target({"kind": "cuda", "arch": "sm_75"})
        assert here == "cuda" == here.kind.name and here.attrs["arch"] == "sm_90a" and nvcc.have_tma(here)
        assert target_is_cuda(old) and target_is_turing(old) and not target_has_async_copy(old)
        assert not target_is_cuda(Target("hip -mcpu=gfx942")) and not nvcc.have_fp8("8.6")
        with old:
            assert nvcc.get_target_compute_version() == "7.5"
        assert is_hopper_arch(auto_infer_current_arch()) and get_max_dynamic_shared_memory() == 227 * 1024


def test_lowering_gives_the_source_for_the_options_around_it(tilelang):
    @T.prim_func
    def main(A: T.Tensor(32)):
        with T.Kernel(1, threads=32):
            A[T.get_thread_binding()] = T.exp(A[T.get_thread_binding()])

    exact = tilelang.lower(main, target={"kind": "cuda", "arch": "sm_80"})
    with tilelang.tvm.transform.PassContext(config={"tl.enable_fast_math": True, "tl.cpu_parallel": True}):
        fast = tilelang.lower(main, target="cuda -arch=sm_80")
    assert "expf(" in exact.kernel_source and fast.kernel_source != exact.kernel_source
    assert [(each.name, each.shape) for each in exact.params] == [("A", (32,))]


def test_making_a_kernel_object_compiles(tilelang):
    kernel = tilelang.JITKernel(doubled, out_idx=[1], target="cuda")
    assert isinstance(kernel, tilelang.JITKernel) and (kernel(np.ones(32, np.float32)) == 2).all()
    assert tilelang.par_compile([doubled, "no function"], ignore_error=True)[1] is None


def test_a_kernel_has_tilelang_s_methods_or_says_what_to_use(tilelang, tmp_path, capsys):
    kernel = tilelang.compile(doubled, out_idx=[1])
    assert kernel.run_once().shape == (32,)
    kernel.export_sources(kernel_path=tmp_path / "new" / "doubled.cu")
    kernel.show_source("kernel")
    assert capsys.readouterr().out.strip() == (tmp_path / "new" / "doubled.cu").read_text().strip()
    with pytest.raises(ValueError, match="not been tuned"):
        kernel.get_tuner_result()
    with pytest.raises(gt.CompileError, match=r"kernel\.resources"):
        kernel.n_regs  # noqa: B018
    assert not hasattr(kernel, "artifact") and not hasattr(kernel, "nothing")


def test_simplifying_drops_a_tensor_that_nothing_uses(tilelang):
    from tilelang.transform import simplify_prim_func

    @simplify_prim_func
    def make(with_bias):
        @T.prim_func
        def main(A: T.Tensor(256), Bias: T.Tensor(T.dynamic("n")), B: T.Tensor(256)):
            with T.Kernel(1, threads=256), T.ws(-1):
                i = T.get_thread_binding()
                B[i] = A[i] + Bias[0] if with_bias else A[i]

        return main

    ones = np.ones(256, np.float32)
    assert (tilelang.compile(make(False), -1)(ones) == 1).all()
    assert (tilelang.compile(make(True), -1)(ones, ones) == 2).all()


def test_layouts_are_compared_by_what_they_mean():
    rows = T.Layout((4, 8), lambda i, j: [j, i])
    assert rows.get_output_shape() == [8, 4] and rows.map_linearized_forward_index([1, 2]) == 9
    assert rows.reshape([32]).is_equal(T.Layout([32], lambda i: [i % 8, i // 8]))
    assert not rows.is_equal(T.Layout((4, 8), lambda i, j: [j, 3 - i]))
    lanes = T.Fragment((8,), lambda i: i)
    assert lanes.repeat([2]).is_equal(T.Fragment((16,), lambda i: i % 8)) and not lanes.is_equal(lanes.replicate(2))
    with pytest.raises(gt.CompileError, match="function of its own"):
        rows.inverse()
    assert T.GemmWarpPolicy.from_warp_partition(4, 1).is_full_row()


def test_functions_take_tilelang_s_keywords(tilelang):
    language = tilelang.language
    assert language.ceildiv(lhs=9, rhs=4, span=None) == 3 and language.align_up(9, y=4) == 12
    assert language.Select(condition=False, true_value=1, false_value=2) == 2
    assert tilelang.next_power_of_2(x=5) == 8 and language.pow(x=2, y=3, span=None) == 8
    assert language.is_float4(value="float4_e2m1fn") and language.get_tvm_dtype(value="half") == "float16"
    assert tilelang.carver.arch.is_ada_arch(arch=tilelang.carver.arch.get_arch("cuda:sm_89"))
    assert language.get_swizzle_layout(row_idx=1, col_idx=0, row_size=64, dtype="float16") == (1, 8)
    assert repr(language.sub2(y=language.float32x2(1, 2), x=language.float32x2(5, 7))[1]) == "7.0 - 2.0"
    assert isinstance(language.ptr(dtype="float16", storage_scope="global"), language.ptr)


def test_buffers_and_views_can_be_described_outside_a_function(tilelang):
    rows = tilelang.tvm.tir.decl_buffer((4, 16), "int8", "rows", strides=(64, 1))
    words = T.view(rows, (4, 4), "int32", strides=(16, 1))
    assert (rows.name, words.shape, words.strides) == ("rows", (4, 4), (16, 1))
    assert words.data.same_as(rows.data) and not words.same_as(rows)
    assert not rows.data.same_as(T.decl_buffer((4, 16), "int8").data)
    assert T.decl_buffer(8, scope="shared").scope() == "shared"
    pair = T.Tensor(2, "float16")
    assert T.view(pair, (), "float32").data.same_as(pair.data)
    with pytest.raises(gt.CompileError, match="elem_offset"):
        T.decl_buffer(8, elem_offset=2)


def test_the_tensor_core_helper_takes_the_programs_number_for_a_thread(tilelang):
    @T.prim_func
    def main(A: T.Tensor((16, 16), "float32")):
        with T.Kernel(1, threads=32):
            lane, c = 31 - T.get_thread_binding(), T.alloc_local(8, "float32")
            T.fill(c, T.get_thread_binding())
            tilelang.intrinsics.TensorCoreIntrinEmitter(block_row_warps=1, thread_var=lane).stmatrix(c, A)

    row, column = np.indices((16, 16))
    np.testing.assert_array_equal(gt.compile(main, 0, "sim")(), 31 - (row % 8 * 4 + column % 8 // 2))


def test_helpers_describe_buffers_and_slices(tilelang):
    from tilelang.utils.language import is_full_region, is_global, is_shared, retrieve_offset, retrieve_shape

    @T.prim_func
    def main(A: T.Tensor((4, 8))):
        with T.Kernel(1):
            tile = T.alloc_shared((2, 8), "float32")
            assert is_global(A[1, :]) and is_shared(tile) and not is_shared(A) and is_full_region(tile[:, :])
            assert (retrieve_shape(A[1, 2:6]), retrieve_offset(A[1, 2:6])) == ([1, 4], [1, 2])

    assert main.with_attr("global_symbol", "other").__name__ == "other"


def test_a_library_may_launch_through_the_adapter_and_wrap_the_call(tilelang):
    kernel, x = tilelang.compile(doubled, out_idx=-1, target="sim"), np.arange(32, dtype=np.float32)
    assert kernel.adapter.result_idx == [1] and [each.name for each in kernel.adapter.params] == ["A", "B"]
    original = kernel.torch_function
    kernel.torch_function = lambda x: original(x) + 1
    np.testing.assert_array_equal(kernel(x), 2 * x + 1)
    np.testing.assert_array_equal(kernel.adapter.func(x), 2 * x)
    with pytest.raises(gt.CompileError, match=r"kernel\.export"):
        _ = kernel.adapter.lib


def test_a_function_without_a_launch_is_refused_only_when_compiled():
    @T.prim_func
    def unfinished(A: T.Tensor(32)):
        pass

    with pytest.raises(gt.CompileError, match="`unfinished` launches nothing") as caught:
        gt.compile(unfinished, target="sim")
    assert caught.value.locations[0].file == __file__


def test_the_unpacked_float4_can_be_told_from_the_packed_one(tilelang):
    from tilelang.language.dtypes import is_float4, is_float4_e2m1_unpacked, is_float4_e2m1fn

    kinds = T.float4_e2m1fn, T.float4_e2m1_unpacked
    answers = [(each.bits, is_float4(each), is_float4_e2m1fn(each), is_float4_e2m1_unpacked(each)) for each in kinds]
    assert answers == [(4, True, True, False), (8, True, False, True)]

    @T.prim_func
    def widen(A: T.Tensor(32, T.float4_e2m1fn), B: T.Tensor(32)):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared(32, T.float4_e2m1_unpacked)
            T.copy(A, tile)
            T.copy(tile, B)

    codes = np.random.default_rng(0).integers(0, 16, 32)
    wanted = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * np.where(codes & 8, -1, 1)
    result = np.full(32, np.nan, np.float32)
    gt.compile(widen, target="sim:sm_90a")((codes[::2] | codes[1::2] << 4).astype(np.uint8), result)
    np.testing.assert_array_equal(result, wanted)


def test_a_script_of_timings_runs_its_own_functions(tilelang, capsys):
    script = """
import tilelang.testing
from tilelang.engine.lower import lower
from tilelang.cuda.intrinsics.layout.utils import get_mma_micro_size

def regression_depth():
    tilelang.testing.process_func(lambda dtype: get_mma_micro_size(dtype)[2], "regression_depth", dtype="int8")

tilelang.testing.regression()
"""
    exec(script, scope := {})
    assert capsys.readouterr().out == "depth: 32.0\n" and scope["lower"] is tilelang.lower
