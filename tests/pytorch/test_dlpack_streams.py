"""Arrays of CuPy, JAX and other libraries: a kernel runs after the work on its inputs, and before what reads it.

Without a GPU they are imitated over NumPy's memory, which the stand-in driver takes for a GPU's.
"""

import ctypes
import sys
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T
from glasstile.runtime.driver import Cuda

LENGTH = 512
LEGACY = 1  # how DLPack writes CUDA's null stream
CUPYS, NAMED = 0x7F00_0000_1000, 0x7F00_0000_2000


@T.prim_func
def double(X: T.Tensor((LENGTH,), "float32"), Y: T.Tensor((LENGTH,), "float32")):
    with T.Kernel(1, threads=128):
        for i in T.Parallel(LENGTH):
            Y[i] = 2 * X[i]


class Foreign:
    """Offers only DLPack, and notes each stream that is told to wait for it."""

    device = "a GPU"

    def __init__(self):
        self.memory, self.streams = np.zeros(LENGTH, np.float32), []

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream, max_version):
        self.streams.append(stream)
        return self.memory.__dlpack__()


class Jax(Foreign):
    __module__ = "jaxlib._jax"

    def __array_namespace__(self):
        return SimpleNamespace(empty=lambda shape, dtype, device: Jax())


class CuPy(Foreign):
    device, dtype, shape, strides = SimpleNamespace(id=0), np.dtype("float32"), (LENGTH,), (4,)

    @property
    def data(self):
        return SimpleNamespace(ptr=self.memory.ctypes.data)


@pytest.fixture
def gpu(stand_in_gpu, monkeypatch):
    cuda = SimpleNamespace(Device=nullcontext, runtime=SimpleNamespace(is_hip=False))
    cuda.get_current_stream = lambda: SimpleNamespace(ptr=CUPYS)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=CuPy, cuda=cuda))
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    return stand_in_gpu


@pytest.mark.parametrize(("options", "stream", "told"), [({}, 0, LEGACY), ({"stream": NAMED}, NAMED, NAMED)])
def test_jax_is_told_the_stream_for_inputs_and_fresh_outputs(gpu, options, stream, told):
    x = Jax()
    y = gt.compile(double, out_idx=1)(x, **options)
    assert isinstance(y, Jax) and x.streams[-1] == y.streams[-1] == told
    assert [each.stream for each in gpu.launches] == [stream] and gpu["waits"] == 1


def test_cupy_alone_is_launched_on_its_stream_without_waiting(gpu):
    x, y = CuPy(), CuPy()
    gt.compile(double)(x, y)
    assert [each.stream for each in gpu.launches] == [CUPYS] and not (gpu["waits"] or x.streams or y.streams)


@T.prim_func
def through_scratch(X: T.Tensor((LENGTH,), "float32")):
    Kept = T.alloc_global((LENGTH,), "float32")
    with T.Kernel(1, threads=128):
        T.copy(X, Kept)


@pytest.mark.parametrize(("stream", "capturing"), [(CUPYS, False), (NAMED, False), (CUPYS, True)])
def test_cupys_scratch_belongs_to_the_launchs_stream_and_outlives_a_capture(gpu, monkeypatch, stream, capturing):
    cupy, streams, made = sys.modules["cupy"], [CUPYS], []

    class Scratch(CuPy):
        dtype, shape, strides = np.dtype("uint8"), (4 * LENGTH,), (1,)

        def __init__(self, *given):
            super().__init__()
            made.append((streams[-1], weakref.ref(self)))

    cupy.ndarray, cupy.empty = Scratch, lambda *given: SimpleNamespace(data=None)
    cupy.cuda.ExternalStream = lambda handle, ordinal: nullcontext(streams.append(handle))
    monkeypatch.setattr(Cuda, "is_capturing", lambda driver, stream: capturing)
    x = Scratch()
    x.dtype, x.shape, x.strides = CuPy.dtype, CuPy.shape, CuPy.strides
    gt.compile(through_scratch)(x, stream=stream)
    _, (allocated_on, scratch) = made
    assert allocated_on == stream and (scratch() is not None) == capturing and not gpu["waits"]


@pytest.mark.parametrize(("kinds", "stream", "told"), [((CuPy, Foreign), CUPYS, CUPYS), ((Jax, CuPy), 0, LEGACY)])
def test_the_first_tensor_chooses_the_stream_and_the_other_library_is_told(gpu, kinds, stream, told):
    x, y = (kind() for kind in kinds)
    gt.compile(double)(x, y)
    assert [each.stream for each in gpu.launches] == [stream] and y.streams[-1] == told and gpu["waits"] == 1


@pytest.mark.parametrize(("stream", "waits"), [(None, 1), (NAMED, 2)])
def test_the_cuda_array_interface_is_read_and_its_stream_waited_for(gpu, stream, waits):
    def array(memory, **changes):
        fields = {"shape": (LENGTH,), "typestr": "<f4", "data": (memory.ctypes.data, False), "version": 3}
        return SimpleNamespace(__cuda_array_interface__=fields | changes)

    gpu.parameters, kernel = (ctypes.c_void_p,) * 2, gt.compile(double)
    x, y = np.zeros((2, LENGTH), np.float32)
    kernel(array(x, stream=stream), array(y))
    assert gpu.launches[0].arguments == [x.ctypes.data, y.ctypes.data] and gpu["waits"] == waits
    for kind, changes in {"read_only": {"data": (y.ctypes.data, True)}, "stride": {"strides": (8,)}}.items():
        with pytest.raises(gt.ArgumentError) as caught:
            kernel(array(x), array(y, **changes))
        assert caught.value.kind == kind


@pytest.mark.parametrize("failure", [BufferError, RuntimeError])
def test_a_stream_is_waited_for_if_its_library_cannot_export_the_array(gpu, failure):
    class Unexportable(CuPy):
        def __dlpack__(self, **options):
            raise failure("DLPack has no such dtype")

    waits_at_launch = []
    gpu.effect = lambda: waits_at_launch.append(gpu["waits"])
    gt.compile(double)(Jax(), Unexportable())
    assert waits_at_launch == [1]


@pytest.mark.gpu
@pytest.mark.parametrize("names_stream", [False, True])
def test_a_real_producer_on_a_stream_of_its_own(names_stream):
    """PyTorch plays the other library. Its fill is held back, so a kernel that did not wait would read zeros."""
    torch = pytest.importorskip("torch")
    theirs, kernel = torch.cuda.Stream(), gt.compile(double)

    class Wrapped:
        def __init__(self, tensor):
            self.tensor, self.__dlpack_device__ = tensor, tensor.__dlpack_device__

        def __dlpack__(self, **options):
            with torch.cuda.stream(theirs):
                return self.tensor.__dlpack__(**options)

    x, y = torch.zeros(2, LENGTH, device="cuda")
    kernel(x, y)
    x.fill_(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(theirs):
        torch.cuda._sleep(200_000_000)
        x.fill_(3)
    kernel(Wrapped(x), Wrapped(y), **({"stream": torch.cuda.Stream()} if names_stream else {}))
    with torch.cuda.stream(theirs):
        assert y.eq(6).all()


@pytest.mark.gpu
@pytest.mark.parametrize("output", ["cupy", "torch"])
def test_real_cupy_with_work_pending_on_its_stream(output):
    cupy, torch = pytest.importorskip("cupy"), pytest.importorskip("torch")
    text = 'extern "C" __global__ void stall() { for (long long end = clock64() + 200000000; clock64() < end;); }'
    stall, x = cupy.RawKernel(text, "stall"), cupy.zeros(LENGTH, "float32")

    @T.prim_func
    def output_first(Y: T.Tensor((LENGTH,), "float32"), X: T.Tensor((LENGTH,), "float32")):
        with T.Kernel(1, threads=128):
            T.copy(X, Y)

    kernel, y = gt.compile(output_first), cupy.zeros_like(x) if output == "cupy" else torch.zeros(LENGTH, device="cuda")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        for value in (1, 2):  # the first round compiles, which takes longer than the stall
            stall((1,), (1,), ())
            x.fill(value)
            kernel(y, x)
            assert y.tolist() == [value] * LENGTH


@pytest.mark.gpu
@pytest.mark.parametrize("names_stream", [False, True])
def test_real_jax_with_work_pending(names_stream, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax, kernel = pytest.importorskip("jax"), gt.compile(double, out_idx=1)
    options = {"stream": pytest.importorskip("cupy").cuda.Stream(non_blocking=True)} if names_stream else {}

    @jax.jit
    def slowly_add_100(x):
        return jax.lax.fori_loop(0, 100, lambda _, x: jax.numpy.roll(x, 1) + 1, x)[:LENGTH]

    for start in (1, 2, 3):
        y = kernel(slowly_add_100(jax.numpy.full(2**26, start, "float32")), **options)
        assert isinstance(y, jax.Array) and (y + 1).tolist() == [2 * (start + 100) + 1] * LENGTH


@pytest.mark.gpu
def test_an_output_for_a_named_stream_is_not_memory_that_the_current_one_still_writes():
    torch = pytest.importorskip("torch")
    kernel, x, side = gt.compile(double, out_idx=1), torch.ones(LENGTH, device="cuda"), torch.cuda.Stream()
    kernel(x)
    torch.cuda.synchronize()
    torch.cuda._sleep(10**8)
    torch.full((LENGTH,), 7.0, device="cuda")  # freed at once, and filled only after the sleep
    y = kernel(x, stream=side)
    torch.cuda.synchronize()
    assert y.tolist() == [2] * LENGTH
