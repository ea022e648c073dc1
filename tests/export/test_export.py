"""Exported C, built with warnings as errors and run against the recording stand-ins for the drivers."""

import ctypes
import runpy
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_bool, c_double, c_float, c_int8, c_int32, c_int64, c_uint8, c_uint16, c_void_p
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T
from glasstile import selftest
from glasstile.runtime.toolchains.amd import find_clang

ROOT = Path(__file__).parents[2]
recorder = runpy.run_path(str(ROOT / "tests/stand_ins/recorder.py"))
TARGETS = {"cuda": "cuda:sm_90a", "hip": "hip:gfx942"}
STRICT = ["-Wall", "-Wextra", "-Werror", "-O2", "-shared", "-fPIC", "-Wl,-z,defs"]
BAD_ARGUMENT, NOT_INITIALIZED, DRIVER_ERROR = 1, 2, 3
STREAM, X, Y = 0x57, 1 << 40, 2 << 40  # nothing runs, so tensors need no memory

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")


@pytest.fixture(scope="module", params=["cuda", pytest.param("hip", marks=pytest.mark.clang)])
def platform(request):
    return request.param


class Exported:
    """One export, linked with a stand-in of its own. Calling it gives the status and the launches."""

    def __init__(self, func, platform, folder, parameters, target=None, **options):
        self.kernel = gt.compile(func, target=target or TARGETS[platform], **options)
        _, self.source, _ = self.kernel.export(folder, name="layer")
        recorder["build"](platform, folder / "driver.so")
        hip = ["-x", "hip", "--offload-arch=gfx942", "-nogpuinc", "-nogpulib", "-no-hip-rt"]
        compiler = ["gcc", "-std=c99", "-pedantic", "-pthread"] if platform == "cuda" else [find_clang(), *hip]
        inputs = [self.source, "-x", "none", folder / "driver.so"]
        subprocess.run([*compiler, *STRICT, *inputs, "-o", folder / "layer.so"], check=True)
        self.driver = recorder["Recorder"](platform, folder / "driver.so")
        self.library = ctypes.CDLL(str(folder / "layer.so"))
        self.library.layer_call.argtypes = [*parameters, c_void_p]
        self.library.layer_last_error.restype = ctypes.c_char_p

    def init(self):
        assert self.library.layer_init() == 0, self.error
        return self

    def __call__(self, *args):
        self.driver.launches.clear()
        return self.library.layer_call(*args, STREAM), list(self.driver.launches)

    @property
    def error(self):
        return self.library.layer_last_error().decode()


def scaling(m, n, threads):
    @T.prim_func
    def scale(A1: T.Tensor((m, n), "float32"), A_1: T.Tensor((m, n), "float32"), stream: T.int32):
        with T.Kernel(T.ceildiv(n, 256), (m - 3) // 2 + 2, threads=threads) as (col, row):
            for i, j in T.Parallel(2, 256):
                A_1[2 * row + i, col * 256 + j] = A1[2 * row + i, col * 256 + j] * stream

    return scale


@pytest.fixture(scope="module")
def family(platform, tmp_path_factory):
    m, n = T.dynamic("m"), T.dynamic("n")
    limits = ({"m": 16, "n": 512}, {"m": 16}, {})
    func = gt.dispatch([(each, scaling(m, n, 64 << at)) for at, each in enumerate(limits)])
    exported = Exported(
        func, platform, tmp_path_factory.mktemp("family"), [c_void_p, c_void_p, c_int32, c_int64, c_int64]
    )
    assert exported(X, Y, 1, 4, 4) == (NOT_INITIALIZED, []) and "layer_init" in exported.error
    exported.driver.parameters = [c_void_p, c_void_p, c_int32, c_int32, c_int32]
    return exported.init().init()


@pytest.mark.parametrize(("m", "n"), [(1, 4), (2, 512), (16, 513), (17, 4), (1000, 100000)])
def test_a_call_launches_what_python_would(family, m, n):
    status, (launch,) = family(X, Y, -7, m, n)
    assert (status, family.error) == (0, "")
    assert launch.block == (64 << family.kernel.variant_for(m=m, n=n), 1, 1)
    assert launch.grid == (-(-n // 256), (m - 3) // 2 + 2, 1)
    assert (launch.stream, launch.arguments) == (STREAM, [X, Y, -7, m, n])


def test_an_empty_grid_launches_nothing_and_empty_tensors_may_be_null(family):
    assert family(X, Y, 1, 0, 8) == family(None, None, 1, 8, 0) == (0, [])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((None, Y, 1, 4, 4), "`A1` is a null pointer"),
        ((X, Y + 2, 1, 4, 4), "`A_1` is not aligned"),
        ((X, Y, 1, -1, 4), "`m` is -1, which is negative"),
        ((X, Y, 1, 4, 2**31 - 1), "`n` is 2147483647, which is too large"),
        ((X, Y, 1, 2**30, 2**30), "`A1` too large"),
        ((X, Y, 1, 200000, 4), "100000 blocks along y"),
    ],
)
def test_bad_arguments_give_a_code_and_a_message(family, args, message):
    assert family(*args) == (BAD_ARGUMENT, [])
    assert message in family.error


def test_a_refused_launch_is_reported(family):
    family.driver["failure"] = 719
    assert family(X, Y, 1, 4, 4) == (DRIVER_ERROR, []) and "719" in family.error
    family.driver["failure"] = 0


def test_threads_keep_their_own_arguments_and_messages(family):
    def work(m):
        return family.library.layer_call(X, Y, m, m, 4, STREAM), family.error

    modules, sizes = family.driver["modules"], range(-200, 200)
    family.driver.launches.clear()
    with ThreadPoolExecutor(8) as pool:
        for m, (status, error) in zip(sizes, pool.map(work, sizes)):
            assert (status, f"is {m}," in error) == (m < 0, m < 0)
    assert sorted(each.arguments[2:4] for each in family.driver.launches) == [[m, m] for m in range(1, 200)]
    assert family.driver["modules"] == modules


def test_a_call_goes_to_its_threads_device(family, platform):
    def on_second_device():
        driver, context = family.driver.library, c_void_p()
        if platform == "hip":
            driver.hipSetDevice(1)
        else:
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 1)
            driver.cuCtxSetCurrent(context)
        return family(X, Y, 1, 4, 4)[1][0].device

    with ThreadPoolExecutor(1) as pool:
        assert (pool.submit(on_second_device).result(), family(X, Y, 1, 4, 4)[1][0].device) == (1, 0)


def test_the_source_is_the_host_source_and_then_device_code(family, platform):
    text = family.source.read_text()
    assert text.startswith(
        family.kernel.get_host_source()
        .replace("scale", "layer")
        .replace("SCALE", "LAYER")
        .replace("layer_kernel", "scale_kernel")
    )
    assert "export format 1" in text
    assert platform == "cuda" or "cuda" not in (text + family.source.with_suffix(".h").read_text()).lower()


@pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")
def test_the_c_source_also_builds_as_cpp(tmp_path):
    _, source, _ = gt.compile(scaling(4, 4, 64), target="cuda:sm_90a").export(tmp_path, name="layer")
    recorder["build"]("cuda", tmp_path / "driver.so")
    subprocess.run(["g++", *STRICT, source, tmp_path / "driver.so", "-o", tmp_path / "layer.so"], check=True)
    assert ctypes.CDLL(str(tmp_path / "layer.so")).layer_init() == 0


@pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is not installed")
def test_cmake_builds_a_library(family, platform):
    folder = family.source.parent
    driver = f"-D{'CUDA_DRIVER' if platform == 'cuda' else 'HIP_RUNTIME'}={folder / 'driver.so'}"
    subprocess.run(["cmake", "-S", folder, "-B", folder / "build", driver], check=True)
    subprocess.run(["cmake", "--build", folder / "build"], check=True)
    assert b"layer_last_error" in (folder / "build/liblayer.a").read_bytes()


@pytest.mark.clang
def test_only_aligned_tensors_that_are_apart_get_the_aligned_build(tmp_path):
    m, step = T.dynamic("m"), T.dynamic("step")

    @T.prim_func
    def gather(A: T.StridedTensor((m, 64), (step, 1), "float32"), B: T.Tensor((m, 64), "float32")):
        with T.Kernel(m, threads=64) as row:
            T.copy(A[row, :], B[row, :])

    exported = Exported(gather, "hip", tmp_path, [c_void_p, c_void_p, c_int64, c_int64]).init()
    end = X + (9 * 100 + 64) * 4
    aligned = [(X, Y, 10, 100), (X, end, 10, 100), (Y + 2560, Y, 10, 64)]
    general = [(X + 4, Y, 10, 100), (X, Y + 8, 10, 100), (X, Y, 10, 101), (X, Y, 10, 0), (X, end - 16, 10, 100)]
    for index, calls in enumerate((aligned, general)):
        assert {exported(*args)[1][0].name for args in calls} == {f"layer_{index}_gather_kernel"}


def test_launches_share_scratch_and_may_be_cooperative(platform, tmp_path):
    n = T.dynamic("n", "int64")

    @T.prim_func
    def reverse(A: T.Tensor((n,), "float32"), B: T.Tensor((n,), "float32"), parts: T.int32):
        staged = T.alloc_global((n,), "float32")
        with T.Kernel(T.ceildiv(n, 64), threads=64) as block:
            for i in T.Parallel(64):
                staged[block * 64 + i] = A[block * 64 + i]
        with T.Kernel(n // parts, threads=128) as block:
            T.sync_grid()
            for i in T.Parallel(128):
                B[block * 128 + i] = staged[n - 1 - block * 128 - i]

    exported = Exported(reverse, platform, tmp_path, [c_void_p, c_void_p, c_int32, c_int64]).init()
    exported.driver.parameters = [c_void_p, c_void_p, c_int64]
    status, (first, second) = exported(X, Y, 128, 640)
    assert (status, first.grid[0], second.grid[0], first.cooperative, second.cooperative) == (0, 10, 5, False, True)
    assert (first.dependent, second.dependent) == (platform == "cuda", False)
    scratch = first.arguments[1]
    assert (first.arguments, second.arguments) == ([X, scratch, 640], [Y, scratch, 640]) and scratch
    assert exported(X, Y, 0, 640) == (BAD_ARGUMENT, []) and "divisor" in exported.error
    assert exported.driver["allocations"] == 0


def test_a_small_grid_in_a_chain_asks_for_its_carveout(platform, tmp_path):
    @T.prim_func
    def twice(X: T.Tensor((8, 4096), "float32")):
        with T.Kernel(8, threads=128) as block:
            tile = T.alloc_shared((2, 4096), "float32")
            T.copy(X[block, :], tile[1, :])
            for j in T.Parallel(4096):
                X[block, j] = tile[1, 4095 - j]
        with T.Kernel(1, threads=128):
            T.clear(X[0, :])

    exported = Exported(twice, platform, tmp_path, [c_void_p]).init()
    assert exported(X)[0] == 0 and exported.driver["carveout"] == (15 if platform == "cuda" else 0)


def test_scalars_arrive_in_their_own_types(platform, tmp_path):
    @T.prim_func
    def scalars(
        Out: T.Tensor((1,), "float64"),
        a: T.float16,
        b: T.bfloat16,
        c: T.float8_e4m3fn,
        d: T.float64,
        e: T.int8,
        f: T.bool,
    ):
        with T.Kernel(1, threads=64):
            Out[0] = d + a + b + c + e + T.cast(f, "int32")

    exported = Exported(scalars, platform, tmp_path, [c_void_p, *[c_float] * 3, c_double, c_int8, c_bool]).init()
    exported.driver.parameters = [c_void_p, c_uint16, c_uint16, c_uint8, c_double, c_int8, c_bool]
    rng = np.random.default_rng(0)
    values = [
        0,
        -0.0,
        np.inf,
        65520,
        1e-40,
        2**-25,
        3 * 2**-25,
        *rng.standard_normal(500) * 2.0 ** rng.integers(-28, 18, 500),
    ]
    for x in np.array(values, np.float32):
        with np.errstate(over="ignore"):
            halves = [x.astype(dtype).view(np.uint16) for dtype in (np.float16, ml_dtypes.bfloat16)]
        byte = np.clip(x, -448, 448).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
        assert exported(X, x, x, x, 0.1, -3, True)[1][0].arguments == [X, *halves, byte, 0.1, -3, True]


@pytest.mark.parametrize("chip", ["sm_100a", "sm_120a"])
def test_blackwell_gets_its_grid_and_a_mended_map_of_each_small_tensor(chip, tmp_path):
    """Of C, A and B, only A has more than 128 KiB. On sm_100a, the grid is one of pairs."""
    function = selftest.matmul((128, 64, 64), 128, tiles=4).function
    exported = Exported(function, "cuda", tmp_path, [c_void_p] * 3, f"cuda:{chip}")
    exported.driver["capability"] = int(chip[3:-1])
    exported.init().driver.parameters = [recorder["TensorMap"]] * 3
    status, (launch,) = exported(X, Y, 2 * Y)
    assert (status, launch.grid) == (0, (2, 2, 1) if chip == "sm_100a" else (1, 4, 1))
    assert [each.extents[0] >> 21 for each in launch.arguments] == [0, 1, 0]


def test_tensor_maps_are_built_and_shared_memory_is_raised(tmp_path):
    m = T.dynamic("m")

    @T.prim_func
    def through(A: T.Tensor((m, 256), "float16"), B: T.Tensor((m, 256), "float16")):
        with T.Kernel(T.ceildiv(m, 128), threads=128) as row:
            tile, full = T.alloc_shared((128, 256), "float16"), T.alloc_barrier(128)
            T.tma_copy(A[row * 128, 0], tile, barrier=full)
            T.barrier_arrive(full)
            T.barrier_wait(full, 0)
            for i, j in T.Parallel(128, 256):
                B[row * 128 + i, j] = tile[i, j] + tile[i, 0]

    exported = Exported(through, "cuda", tmp_path, [c_void_p, c_void_p, c_int64]).init()
    exported.driver.parameters = [recorder["TensorMap"]]
    status, (launch,) = exported(X, Y, 300)
    (tensor_map,) = launch.arguments
    assert (status, launch.grid) == (0, (3, 1, 1)) and launch.shared_bytes > 64 * 1024
    assert tensor_map.address == X and 300 in tensor_map.extents and 512 in tensor_map.strides
    assert exported(X, Y, 0) == (0, [])


@pytest.mark.parametrize("name", ["", "2d", "my-layer", "../up", "größe", "int", 7])
def test_a_name_that_is_no_c_identifier_is_refused(name, tmp_path):
    kernel = gt.compile(scaling(4, 4, 64), target="cuda:sm_90a")
    with pytest.raises(gt.CompileError, match="not a C identifier"):
        kernel.export(tmp_path, name=name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("rows", [1, 5000])
def test_a_product_is_launched_as_its_plan_says(product, rows):
    plan = product.kernel.variants[0][1].build().lowered.plan
    (planned,), values = plan.launches, dict(zip(plan.variables, (rows, recorder["SM_COUNT"])))
    maps = [recorder["TensorMap"]] * len(planned.maps)
    product.driver.parameters = [*maps, *[c_void_p] * len(planned.pointers), *[c_int32] * len(planned.scalars)]
    tensors = (X, Y, 3 << 40)
    status, (launch,) = product(*tensors, rows)
    assert (status, launch.grid) == (0, planned.blocks(values, product.kernel.chip))
    assert (launch.block[0], launch.shared_bytes) == (planned.threads, planned.shared_bytes)
    assert [getattr(each, "address", each) for each in launch.arguments] == [
        *(tensors[at] for at in (*(each.tensor for each in planned.maps), *planned.pointers)),
        *(values[plan.variables[at]] for at in planned.scalars),
    ]


@pytest.fixture(scope="module")
def product(platform, tmp_path_factory):
    func = runpy.run_path(str(ROOT / "examples/matmul.py"))["matmul"](T.dynamic("m"), 512, 512, tile=(64, 64, 64))
    return Exported(func, platform, tmp_path_factory.mktemp("product"), [*[c_void_p] * 3, c_int64]).init()


def test_an_export_has_no_log_and_checks_assertions_on_sizes(platform, tmp_path, capsys):
    n = T.dynamic("n")

    def doubling(speaks):
        @T.prim_func
        def double(A: T.Tensor((n,), "float32")):
            assert n % 64 == 0, 'whole "rows", 100%'
            with T.Kernel(T.ceildiv(n, 64), threads=64) as block:
                if speaks:
                    T.print(A[block])
                A[block * 64 + T.get_thread_binding()] *= 2

        return double

    func = gt.dispatch([({"n": 256}, doubling(False)), ({}, doubling(True))])
    exported = Exported(func, platform, tmp_path, [c_void_p, c_int64]).init()
    assert "prints nothing" in capsys.readouterr().err
    assert exported(X, 130) == (BAD_ARGUMENT, [])
    assert 'assertion failed: whole "rows", 100%' in exported.error
    assert exported(X, 128)[0] == 0
    exported.driver.parameters = [c_void_p, c_void_p, c_int32]
    assert exported(X, 512)[1][0].arguments == [X, None, 512]


@pytest.mark.parametrize("suffix", ["h", "c", "cmake"])
def test_only_generated_files_are_replaced(tmp_path, suffix):
    @T.prim_func
    def zero(Out: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=32):
            Out[0] = 0

    first_lines = {  # as release 0.1.0 writes them, and as an editor on Windows saves them
        "h": "/* Generated by glasstile (export format 1). The code is for sm_90a. */\n",
        "c": "\ufeff/* Generated by glasstile (export format 1). */\r\n",
        "cmake": "# Generated by glasstile (export format 1). It defines the static library `k`.\n",
    }
    for each, line in first_lines.items():
        (tmp_path / f"k.{each}").write_bytes(line.encode())
    kernel, own = gt.compile(zero, target="cuda:sm_90a"), tmp_path / f"k.{suffix}"
    assert all(len(path.read_text().splitlines()) > 1 for path in kernel.export(tmp_path, "k"))
    generated = own.read_text()
    for edited in (generated + "mine\n", generated.replace("\n", "\nmine\n", 1)):
        own.write_text(edited)
        with pytest.raises(gt.Error, match=f"k.{suffix} was edited"):
            kernel.export(tmp_path, "k")
        assert own.read_text() == edited
    own.write_bytes(generated.replace("\n", "\r\n").encode("utf-8-sig"))  # as a checkout on Windows has it
    assert kernel.export(tmp_path, "k") and own.read_text() == generated
    own.write_bytes(b"// caf\xe9\n" + first_lines[suffix].encode())
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in tmp_path.iterdir()}
    with pytest.raises(gt.Error, match=f"k.{suffix} exists and was not generated"):
        kernel.export(tmp_path, "k")
    assert before == {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in tmp_path.iterdir()}


def test_a_map_for_im2col_has_its_corners_and_strides(tmp_path):
    convolution = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "convolution.py"))["convolution"]
    func = convolution(2, 10, 64, 64, stride=2, tile=(64, 64, 64))
    exported = Exported(func, "cuda", tmp_path, [c_void_p] * 3).init()
    exported.driver.parameters = [recorder["TensorMap"]] * 3
    status, (launch,) = exported(X, Y, 3 << 40)
    image, weights, _ = sorted(launch.arguments, key=lambda each: each.address)
    assert (status, image.address, image.extents[:4], image.box[:2]) == (0, X, [64, 10, 10, 2], [64, 64])
    assert (image.lower[:2], image.upper[:2], image.steps[:2]) == ([-1, -1], [-2, -2], [2, 2])
    assert weights.steps[:2] == [0, 0]
