"""The launchers against the stand-ins for the drivers, with programs that are per-thread code already."""

import ctypes
import gc
import math
import runpy
import shutil
import sys
import threading
import tracemalloc
from ctypes import c_float, c_int32, c_uint16, c_void_p
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T
from glasstile import ir
from glasstile.kernels.call import fast_call
from glasstile.runtime import devices, driver
from glasstile.runtime.signature import Signature
from glasstile.runtime.toolchains import nvidia_libraries

torch = pytest.importorskip("torch")
stand_in = runpy.run_path(str(Path(__file__).parents[1] / "stand_ins" / "recorder.py"))
STREAM = 0x7F00_1234_5600  # wider than an int, to catch a truncated handle
AXPY = (c_void_p, c_void_p, c_float, c_int32)


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("the stand-ins need gcc")
    folder = tmp_path_factory.mktemp("stand_ins")
    for platform in ("cuda", "hip"):
        stand_in["build"](platform, folder / f"{platform}.so")
    return folder


def forget_drivers():
    devices.driver.cache_clear()
    devices.device.cache_clear()


@pytest.fixture
def connect(libraries, tmp_path, monkeypatch):
    """Gives a fresh stand-in in place of a driver. PyTorch's tensors then claim to be on its GPUs."""

    def connect(platform="cuda", **settings):
        if platform == "hip" and not shutil.which("clang++-19"):
            pytest.skip("HIP needs clang 19")
        path = shutil.copy(libraries / f"{platform}.so", tmp_path)
        for kind in (driver.Cuda, driver.Hip):
            names = [path if kind.PLATFORM == platform else str(tmp_path / "absent.so")]
            monkeypatch.setattr(kind, "library_names", lambda _, names=names: names)
        monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: tensor.get_device() >= 0))
        monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: getattr(tensor, "ordinal", 0))
        monkeypatch.setattr(torch.version, "hip", "6" if platform == "hip" else None)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        recorder = stand_in["Recorder"](platform, path)
        recorder.stream = STREAM
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda at: recorder.stream + at, raising=False)
        for name, value in settings.items():
            recorder[name] = value
        forget_drivers()
        return recorder

    yield connect
    forget_drivers()


def on(ordinal, tensor):
    """PyTorch's compiled code sees every tensor on the CPU, so another device has to be another class."""
    members = {"ordinal": ordinal, "__torch_function__": torch._C._disabled_torch_function_impl}
    return tensor.as_subclass(type("Placed", (torch.Tensor,), members))


def axpy(threads=64, scalar=ir.FLOAT32, strided=False, name="axpy"):
    """y += alpha * x."""
    n, step, alpha = ir.Var("n"), ir.Var("step"), ir.Var("alpha", scalar)
    x = ir.Buffer("x", ir.FLOAT32, (n,), ir.Scope.GLOBAL)
    y = ir.Buffer("y", ir.FLOAT32, (n,), ir.Scope.GLOBAL, strides=(step,) if strided else None)
    i = ir.BLOCK[0] * threads + ir.THREAD
    store = ir.Store(y, (i,), ir.Load(y, (i,)) + ir.cast(alpha, ir.FLOAT32) * ir.Load(x, (i,)))
    grid = (ir.ceildiv(n, threads), ir.ONE, ir.ONE)
    kernel = ir.Kernel(name, grid, threads, (ir.If(i < n, (store,)),), per_thread=True, shared_bytes=0)
    return ir.Program(name, (x, y, alpha), (kernel,), (n, step) if strided else (n,))


def with_kernel(program, **changes):
    return replace(program, kernels=(replace(program.kernels[0], **changes),))


def floats(address, count, step=1):
    return np.ctypeslib.as_array((c_float * (count * step)).from_address(address))[::step]


def run_axpy(x, y, alpha, n, step=1):
    floats(y, n, step)[...] += alpha * floats(x, n)


@pytest.mark.parametrize("platform", ["cuda", "hip"])
def test_each_call_sends_its_own_grid_stream_and_arguments(connect, platform):
    gpu = connect(platform)
    gpu.parameters = AXPY
    kernel = gt.compile(axpy())
    pairs = [(torch.zeros(n), torch.zeros(n)) for n in (100, 100, 1000)]
    for stream in (STREAM, 0, STREAM):
        gpu.stream = stream
        for x, y in pairs * 2:
            for alpha in (1.5, 0.0, -0.0, 2, np.float32(3)):
                assert kernel(x, y, alpha) is None
                seen = gpu.launches.pop()
                assert (seen.grid, seen.block, seen.stream) == ((math.ceil(len(x) / 64), 1, 1), (64, 1, 1), stream)
                assert seen.arguments == [x.data_ptr(), y.data_ptr(), alpha, len(x)]
                assert math.copysign(1, seen.arguments[2]) == math.copysign(1, alpha)
    assert (gpu.launches, gpu["modules"], gpu["waits"]) == ([], 1, 0)


def test_a_repeated_call_runs_one_python_frame(connect):
    gpu = connect()
    kernel, x, y = gt.compile(axpy()), torch.zeros(8), torch.zeros(8)
    for _ in range(2):
        kernel(x, y, 1.0)
    gpu.listen(False)
    files = []
    sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename))
    kernel(x, y, 1.0)
    sys.setprofile(None)
    assert [each for each in files if each != __file__] == ["<launcher of axpy>"]


def test_checks_still_hold_after_good_calls(connect):
    gpu = connect(devices=2)
    kernel, x, y = gt.compile(axpy(scalar=ir.INT32), target="cuda"), torch.zeros(8), torch.zeros(8)
    for _ in range(3):
        kernel(x, y, 1)
    wide = torch.zeros(16)
    wrong = [
        ("dtype", "`x`", (x.int(), y, 1)),
        ("rank", "`y`", (x, y[None], 1)),
        ("shape", "`y`", (x, wide, 1)),
        ("stride", "`x`", (wide[::2], y, 1)),
        ("device", "`y`", (x, on(1, y.clone()), 1)),
        ("device", "`y`", (x, on(-1, y.clone()), 1)),
        ("overlap", "`y`", (wide[:8], wide[4:12], 1)),
        ("type", "`alpha`", (x, y, 1.0)),
        ("range", "`alpha`", (x, y, 2**31)),
        ("type", "`x`", (None, y, 1)),
        ("count", "`alpha`", (x, y)),
        ("count", "takes 3", (x, y, 1, 1)),
    ]
    for kind, words, args in wrong:
        with pytest.raises(gt.ArgumentError, match=words) as caught:
            kernel(*args)
        assert caught.value.kind == kind
    assert len(gpu.launches) == 3


def test_a_wrapper_of_the_call_outlasts_the_first_launch(connect):
    gpu, seen = connect(), []
    kernel, x, y = gt.compile(axpy()), torch.zeros(8), torch.zeros(8)
    kernel.torch_function = lambda *args: seen.append(kernel.adapter.func(*args))
    for _ in range(3):
        kernel(x, y, 1.0)
    assert len(seen) == len(gpu.launches) == 3


def test_autograd_sees_repeated_calls_too(connect):
    gpu = connect()
    gpu.parameters = AXPY
    kernel, x, y = gt.compile(axpy()), torch.zeros(8), torch.zeros(8)
    for count in (1, 2, 3):
        kernel(x, y, 1.0)
        assert (x._version, y._version) == (0, count)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(gt.ArgumentError, match="forward-mode"):
        kernel(torch.autograd.forward_ad.make_dual(x, x), y, 1.0)
    x.requires_grad_()
    for _ in range(2):
        with torch.no_grad():
            kernel(x, y, 1.0)
    assert not y.requires_grad
    kernel(x, y, 1.0)
    with pytest.raises(RuntimeError, match="no backward kernel"):
        y.sum().backward()
    allocating = gt.compile(axpy(), out_idx=1)
    for _ in range(3):
        result = allocating(x, 1.0)
        assert gpu.launches[-1].arguments[1] == result.data_ptr()
        with pytest.raises(RuntimeError, match="`axpy`, which has no backward kernel"):
            torch.autograd.grad((result.mul_(2) + x).sum(), x)
    leaf = torch.zeros(8, requires_grad=True)
    for _ in range(2):
        kernel(x.detach(), leaf, 1.0)
        with pytest.raises(gt.ArgumentError, match="writes to a leaf"):
            kernel(x, leaf, 1.0)
    assert leaf.is_leaf


@pytest.mark.filterwarnings("ignore")
def test_a_repeated_call_is_refused_while_pytorch_traces_a_graph(connect):
    connect()
    kernel, x = gt.compile(axpy(), out_idx=1), torch.zeros(8)
    make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
    for trace in (torch.jit.trace, lambda function, x: make_fx(function)(x)):
        for _ in range(3):
            kernel(x, 1.0)
        with pytest.raises(gt.ArgumentError, match="tracing a graph"):
            trace(lambda x: kernel(x, 1.0), x)


def test_a_view_of_freed_storage_is_refused_after_good_calls(connect):
    gpu = connect()
    kernel, whole, y = gt.compile(axpy()), torch.zeros(512), torch.zeros(256)
    x = whole[256:]
    for _ in range(2):
        kernel(x, y, 1.0)
    whole.untyped_storage().resize_(0)
    with pytest.raises(gt.ArgumentError) as caught:
        kernel(x, y, 1.0)
    assert "freed" in caught.value.message and len(gpu.launches) == 2


def test_an_untouched_tensor_may_be_none_and_is_checked_if_it_is_not(connect):
    gpu = connect()
    gpu.parameters, program = AXPY, axpy()
    program = replace(program, params=(replace(program.params[0], name="bias"), *program.params))
    kernel, x, bias = gt.compile(program, out_idx=2), torch.zeros(8), torch.zeros(8)
    for given in (None, None, None, bias, bias, None):
        y = kernel(given, x, 1.0)
        assert gpu.launches.pop().arguments == [x.data_ptr(), y.data_ptr(), 1.0, 8]
    for wrong in (bias.int(), bias[1:], 0):
        with pytest.raises(gt.ArgumentError, match="`bias`"):
            kernel(wrong, x, 1.0)


def test_calls_are_checked_without_pytorchs_guards_too(connect, monkeypatch):
    gpu = connect()
    monkeypatch.setattr(fast_call, "_guards_work", lambda _: False)
    kernel, x, y = gt.compile(axpy()), torch.zeros(8), torch.zeros(8)
    for _ in range(3):
        kernel(x, y, 1)
    with pytest.raises(gt.ArgumentError, match="`x` has dtype"):
        kernel(x.view(torch.int32), y, 1)
    assert len(gpu.launches) == 3


def test_a_scalar_parameter_can_choose_the_variant(connect):
    gpu = connect()
    variants = [({"alpha": 2}, axpy(scalar=ir.INT32, name="low")), ({}, axpy(scalar=ir.INT32, name="high"))]
    kernel, x, y = gt.compile(gt.dispatch(variants)), torch.zeros(8), torch.zeros(8)
    for alpha in (2, 2, 3, 3) * 2:
        kernel(x, y, alpha)
    assert [seen.name for seen in gpu.launches] == ["low_kernel", "low_kernel", "high_kernel", "high_kernel"] * 2


def test_keywords_and_an_explicit_stream(connect):
    gpu = connect()
    gpu.parameters = AXPY
    kernel, x, y = gt.compile(axpy()), torch.zeros(8), torch.zeros(8)
    kernel(x, y, 1.0)
    kernel(x, alpha=2.0, y=y, stream=77)
    assert (gpu.launches[-1].stream, gpu.launches[-1].arguments) == (77, [x.data_ptr(), y.data_ptr(), 2.0, 8])


def test_half_and_negative_scalars_are_packed_as_their_bits(connect):
    gpu = connect()
    x, y = torch.zeros(8), torch.zeros(8)
    for dtype, kind, value, bits in (
        (ir.BFLOAT16, c_uint16, -1.5, 0xBFC0),
        (ir.INT64, ctypes.c_int64, -(2**40), -(2**40)),
    ):
        gpu.parameters = (c_void_p, c_void_p, kind, c_int32)
        gt.compile(axpy(scalar=dtype))(x, y, value)
        assert gpu.launches[-1].arguments[2:] == [bits, 8]


@pytest.mark.parametrize("is_direct", [True, False])
def test_outputs_are_new_tensors_each_time(connect, monkeypatch, is_direct):
    gpu, guards = connect(), torch._C._dynamo.guards
    monkeypatch.setattr(guards, "_empty_strided_cuda", guards._empty_strided_cpu if is_direct else None)
    gpu.parameters = AXPY
    kernel, x = gt.compile(axpy(), out_idx=1), torch.zeros(70)
    outputs = [kernel(x, 1.0) for _ in range(4)]
    assert [seen.arguments[1] for seen in gpu.launches] == [each.data_ptr() for each in outputs]
    assert {(each.shape, each.dtype) for each in outputs} == {((70,), torch.float32)}


@pytest.mark.parametrize("platform", ["cuda", "hip"])
def test_numpy_arrays_are_copied_there_and_written_ones_back(connect, platform):
    gpu = connect(platform)
    gpu.parameters, gpu.effect = (*AXPY, c_int32), run_axpy
    x, whole = np.random.default_rng(0).standard_normal((2, 91)).astype(np.float32)
    x.flags.writeable = False
    expected = whole.copy()
    expected[1::3] += 2 * x[:30]
    gt.compile(axpy(strided=True), target=platform)(x[:30], whole[1::3], 2)
    np.testing.assert_array_equal(whole, expected)
    assert gpu.launches[0].arguments[1] % 16 == whole[1:].ctypes.data % 16
    assert gpu["allocations"] == 0


def test_gpu_tensors_run_in_the_simulator_through_a_copy(connect):
    gpu = connect()
    x, y = torch.arange(20.0), torch.ones(40)
    gt.compile(axpy(strided=True), target="sim:sm_80")(x, y[::2], 2)
    assert (y[::2].tolist(), y[1::2].tolist(), gpu.launches) == ((1 + 2 * x).tolist(), [1] * 20, [])


@pytest.mark.parametrize("platform", ["cuda", "hip"])
def test_a_launch_goes_to_the_tensors_device_from_any_thread(connect, platform):
    gpu = connect(platform, devices=2)
    kernel = gt.compile(axpy())
    pairs = [(on(ordinal, torch.zeros(8)), on(ordinal, torch.zeros(8))) for ordinal in (1, 0)]
    before = devices.driver(platform).current_ordinal()

    def work():
        for x, y in pairs * 3:
            kernel(x, y, 1.0)

    work()
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert [(seen.device, seen.stream) for seen in gpu.launches] == [(1, STREAM + 1), (0, STREAM)] * 6
    assert devices.driver(platform).current_ordinal() == before


def test_threads_never_see_each_others_arguments(connect):
    gpu = connect()
    gpu.parameters = AXPY
    kernel, tensors = gt.compile(axpy()), [(torch.zeros(8), torch.zeros(8)) for _ in range(4)]
    for _ in range(2):
        kernel(*tensors[0], 0)

    def work(index):
        for _ in range(200):
            kernel(*tensors[index], index)

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(gpu.launches) == 802
    for x, y, index, _ in (seen.arguments for seen in gpu.launches):
        assert [x, y] == [each.data_ptr() for each in tensors[int(index)]]


def test_large_shared_memory_and_cooperative_launches(connect):
    gpu = connect()
    program = axpy()
    body = (*program.kernels[0].body, ir.GridBarrier())
    gt.compile(with_kernel(program, shared_bytes=200_000, body=body))(torch.zeros(8), torch.zeros(8), 1)
    assert (gpu.launches[0].shared_bytes, gpu.launches[0].cooperative, gpu.launches[0].stream) == (
        200_000,
        True,
        STREAM,
    )


@pytest.mark.parametrize("option", [True, False])
def test_a_launch_that_waits_may_start_early(connect, option):
    @T.prim_func
    def clear(X: T.Tensor((8,), "float32")):
        with T.Kernel(1):
            T.clear(X)

    gpu = connect()
    gt.compile(clear, pass_configs={"gt.dependent_launch": option})(torch.zeros(8))
    assert gpu.launches[0].dependent == option


@pytest.mark.parametrize(("blocks", "overlaps", "percent"), [(8, True, 15), (8, False, 0), (400, True, 0)])
def test_a_small_grid_in_a_chain_leaves_its_spare_shared_memory_to_l1(connect, blocks, overlaps, percent):
    @T.prim_func
    def twice(X: T.Tensor((blocks, 4096), "float32")):
        with T.Kernel(blocks, threads=128) as block:
            tile = T.alloc_shared((2, 4096), "float32")
            T.copy(X[block, :], tile[1, :])
            for j in T.Parallel(4096):
                X[block, j] = tile[1, 4095 - j]
        with T.Kernel(1, threads=128):
            T.clear(X[0, :])

    gpu = connect()
    gt.compile(twice, pass_configs={"gt.dependent_launch": overlaps})(torch.zeros(blocks, 4096))
    assert len(gpu.launches) == 2 and gpu["carveout"] == percent


def test_tensor_maps_are_aligned_and_encoded_once(connect):
    gpu = connect()
    program = axpy()
    x, (n,) = program.params[0], program.sizes
    tensor_map = ir.TensorMap(ir.Var("x_map", ir.UINT64), x, (ir.Const(32), n // 32), (ir.Const(128),), (32, 8), 128)
    gpu.parameters = (stand_in["TensorMap"], *AXPY)
    kernel = gt.compile(with_kernel(program, tensor_maps=(tensor_map,)))
    inputs, y = [torch.zeros(640), torch.zeros(640)], torch.zeros(640)
    for alpha, given in enumerate(inputs * 3):
        kernel(given, y, alpha)
        seen, *rest = gpu.launches[-1].arguments
        assert (seen.address, seen.extents[:2], seen.strides[0], seen.box[:2]) == (
            given.data_ptr(),
            [32, 20],
            128,
            [32, 8],
        )
        assert (seen.type, seen.rank, seen.swizzle, gpu.launches[-1].addresses[0] % 64) == (7, 2, 3, 0)
        assert rest == [given.data_ptr(), y.data_ptr(), alpha, 640]
    assert gpu["maps"] == 2


def test_a_stride_that_no_tensor_map_can_hold_takes_the_general_variant():
    step = ir.Var("step", ir.INT64)
    rows = ir.Buffer("rows", ir.FLOAT32, (2, 8), ir.Scope.GLOBAL, strides=(step, 1))
    signature = Signature(ir.Program("strided", (rows,), (), (step,)))
    assert [signature.is_irregular(0, ((2, 8), (each, 1))) for each in (2**38 - 4, 2**38)] == [False, True]


def through_scratch():
    program = axpy()
    (x, y, _), (kernel,) = program.params, program.kernels
    middle = replace(y, name="middle")
    first = replace(kernel, name="first", body=ir.replace_buffers(kernel.body, {y: middle}))
    second = replace(kernel, name="second", body=ir.replace_buffers(kernel.body, {x: middle}))
    second = replace(second, grid=(ir.minimum(kernel.grid[0], ir.SM_COUNT), ir.ONE, ir.ONE))
    return replace(program, kernels=(first, second), scratch=(middle,))


@pytest.mark.parametrize("zeros", [torch.zeros, lambda n: np.zeros(n, np.float32)], ids=["torch", "numpy"])
def test_launches_in_sequence_share_their_scratch(connect, zeros):
    gpu = connect()
    gpu.parameters = AXPY
    kernel, x, y = gt.compile(through_scratch(), target="cuda"), zeros(1000), zeros(1000)
    for _ in range(3):
        kernel(x, y, 1)
        first, second = gpu.launches[-2:]
        assert [(each.name, each.grid[0]) for each in (first, second)] == [("first_kernel", 16), ("second_kernel", 6)]
        assert first.arguments[1] == second.arguments[1] not in (first.arguments[0], second.arguments[0])
    assert (len(gpu.launches), gpu["allocations"]) == (6, 0)


def test_a_product_takes_scratch_only_where_it_shares_tiles_and_has_a_pool(connect):
    gpu = connect()
    matmul = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "matmul.py"))["matmul"]
    kernel = gt.compile(matmul(T.dynamic("m"), 128, T.dynamic("k"), (128, 128, 64)), target="cuda")
    for depth, named, count in ((128, {}, 1), (32768, {}, 2), (32768, {"stream": STREAM + 8}, 1)):
        tensors = [torch.empty(128, each, dtype=torch.half) for each in (depth, depth, 128)]
        for _ in range(3):
            gpu.launches.clear()
            kernel(*tensors, **named)
            assert len(gpu.launches) == count
    assert gpu["waits"] == 0 and [each.name for each in kernel.resources] == ["linear_kernel"]


def test_an_empty_grid_launches_nothing_and_a_huge_one_is_refused(connect):
    gpu = connect()
    program = axpy()
    kernel = gt.compile(with_kernel(program, grid=(ir.ONE, program.sizes[0], ir.ONE)))
    for _ in range(3):
        kernel(torch.zeros(0), torch.zeros(0), 1)
    with pytest.raises(gt.ArgumentError, match="65536 blocks along y"):
        kernel(torch.zeros(65536), torch.zeros(65536), 1)
    assert gpu.launches == []


@pytest.mark.parametrize("platform", ["cuda", "hip"])
def test_dispatch_launches_the_variant_for_the_size(connect, platform):
    gpu = connect(platform)
    kernel = gt.compile(gt.dispatch([({"n": 16}, axpy(64, name="small")), ({}, axpy(256, name="large"))]))
    for n in (1, 16, 17, 1000) * 3:
        kernel(torch.zeros(n), torch.zeros(n), 1)
    expected = [("small_kernel", 1, 64), ("small_kernel", 1, 64), ("large_kernel", 1, 256), ("large_kernel", 4, 256)]
    assert [(seen.name, seen.grid[0], seen.block[0]) for seen in gpu.launches] == expected * 3


def test_an_older_chips_lowering_is_assembled_for_the_gpu_at_hand(connect):
    connect(capability=89)
    x, y = torch.zeros(8), torch.zeros(8)
    kernel = gt.compile(axpy(), target="cuda:sm_80")
    kernel(x, y, 1)
    ((build, _),) = kernel.launcher._loaded
    assert build.chip.name == "sm_80" and ".target sm_89" in build.binary.assembly
    with pytest.raises(gt.ArgumentError, match=r"compiled for sm_90a, which cuda:0 \(sm_89\) cannot run"):
        gt.compile(axpy(), target="cuda:sm_90a")(x, y, 1)


def test_a_captured_call_neither_waits_nor_copies(connect):
    gpu = connect(capturing=1)
    kernel = gt.compile(through_scratch(), target="cuda")
    kernel(torch.zeros(8), torch.zeros(8), 1)
    with pytest.raises(gt.ArgumentError, match="captured"):
        kernel(np.zeros(8, np.float32), np.zeros(8, np.float32), 1)
    assert (len(gpu.launches), gpu["waits"]) == (2, 0)


@pytest.mark.parametrize(
    ("settings", "target", "words"),
    [
        ({}, "hip:gfx942", r"(?s)no HIP driver.*simulator"),
        ({"devices": 0}, "cuda", r"(?s)CUDA_ERROR_NO_DEVICE.*simulator"),
        ({"failure": 804}, "cuda", r"forward-compatibility"),
        ({"failure": 2}, "cuda", r"memory is full"),
        ({"failure": 900}, "cuda", r"graph is being captured"),
        ({"capability": 75}, "cuda", r"no back end for cuda:0 \(sm_75\)"),
        ({"failure": 700}, "cuda", r"(?s)launching `axpy` failed.*simulator"),
    ],
)
def test_driver_trouble_says_what_to_do(connect, settings, target, words):
    gpu = connect(**settings)
    kernel = gt.compile(axpy(), target=target.partition(":")[0])
    with pytest.raises(gt.Error, match=words):
        kernel(np.zeros(8, np.float32), np.zeros(8, np.float32), 1)
    assert gpu["allocations"] == 0


def test_a_driver_of_cuda_12_loads_the_code_of_nvrtc_12_only(connect):
    gpu, args = connect(version=12040), (np.zeros(8, np.float32), np.zeros(8, np.float32), 1)
    if nvidia_libraries.nvrtc_version() < (13, 0):
        gt.compile(axpy(), target="cuda")(*args)
        assert len(gpu.launches) == 1
    else:
        with pytest.raises(gt.Error, match=r"(?s)old_driver.*serves CUDA 12\.4.*nvrtc-cu12.*580 or newer"):
            gt.compile(axpy(), target="cuda")(*args)


def test_ten_thousand_calls_leak_nothing(connect):
    gpu = connect()
    gpu.listen(False)
    kernel, x, y = gt.compile(axpy()), torch.zeros(8), torch.zeros(8)
    kernel(x, y, 0.0)
    references = sys.getrefcount(x)
    tracemalloc.start()
    for step in range(10_000):
        kernel(x, y, float(step))
    for _ in range(20):
        gt.compile(axpy())(x, y, 0.0)
    gc.collect()
    held_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held_bytes < 1_500_000
    assert (sys.getrefcount(x), gpu["modules"]) == (references, 1)


def test_a_map_for_im2col_is_encoded_with_its_pixels(connect):
    gpu, program = connect(), axpy()
    x, (n,) = program.params[0], program.sizes
    extents, strides = (ir.Const(8), ir.Const(5), ir.Const(4), n // 160), tuple(map(ir.Const, (32, 160, 640)))
    pixels = ir.PixelBox((-1, -2), (0, -3), (2, 1))
    tensor_map = ir.TensorMap(ir.Var("x_map", ir.UINT64), x, extents, strides, (8, 64, 1, 1), 32, pixels)
    gpu.parameters = (stand_in["TensorMap"], *AXPY)
    gt.compile(with_kernel(program, tensor_maps=(tensor_map,)))(torch.zeros(640), torch.zeros(640), 2)
    seen = gpu.launches[-1].arguments[0]
    assert (seen.extents[:4], seen.box[:2], seen.swizzle) == ([8, 5, 4, 4], [8, 64], 1)
    assert (seen.lower[:2], seen.upper[:2], seen.steps[:2]) == ([-1, -2], [0, -3], [2, 1])


def test_addresses_and_mapped_memory_reach_the_launch_without_a_copy(connect, monkeypatch):
    @T.prim_func
    def main(source: T.ptr, Host: T.Tensor(32, "float32")):
        T.annotate_host_mapped_buffers(Host)
        with T.Kernel(1, threads=32):
            T.copy(T.make_tensor(source, 32, "float32"), Host)

    recorder, kernel, room = connect(), gt.compile(main, target="cuda"), torch.zeros(2048)
    recorder.parameters, page = (c_void_p, c_void_p), -room.data_ptr() % 4096 // 4
    monkeypatch.setattr(torch, "empty", lambda *shape, dtype=None, device=None: torch.zeros(*shape, dtype=dtype))
    pinned, unpinned = on(-1, room[page : page + 32]), on(-1, room[page + 4 : page + 36])
    for source in (0x7000_0000, room[-32:], room[-32:], 0x7000_0100):
        kernel(source, pinned)
        address = source if isinstance(source, int) else source.data_ptr()
        assert list(recorder.launches[-1].arguments) == [address, pinned.data_ptr() + 4096]
        assert recorder.launches[-1].stream == STREAM
        with pytest.raises(gt.ArgumentError, match="cannot reach"):
            kernel(source, unpinned)
    for source in (room[-32:], room[-32:], 0x7000_0000, 0x7000_0100):  # the quick way for tensors takes no address
        kernel(source, room[:32])
        assert recorder.launches[-1].arguments[0] == (source if isinstance(source, int) else source.data_ptr())
