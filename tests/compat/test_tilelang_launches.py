"""What TileLang's libraries pass to a launch: addresses, pinned tensors, and kernels in CUDA C++."""

import re

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T

torch = pytest.importorskip("torch")
n = T.dynamic("n")
DEVICES = [("sim:sm_90a", "cpu"), pytest.param("cuda", "cuda", marks=pytest.mark.gpu)]


@T.prim_func
def doubled(source: T.ptr, target: T.ptr, rows: T.int32):
    X, Y = T.make_tensor(source, (rows, 32), "float32"), T.make_tensor(target, (rows, 32), "float32")
    with T.Kernel(rows, threads=32) as row:
        for i in T.Parallel(32):
            Y[row, i] = 2 * X[row, i]


@pytest.mark.parametrize(("where", "device"), DEVICES)
def test_a_pointer_takes_an_address(where, device):
    kernel, x = gt.compile(doubled, target=where), torch.randn(8, 32, device=device)
    kernel(x, torch.empty_like(x), 5)  # after which such calls take the quick way
    for source in (x, x.data_ptr()):
        y = torch.full_like(x, torch.nan)
        kernel(source, y[2:].data_ptr(), 5)
        assert torch.equal(y[2:7], 2 * x[:5]) and y[:2].isnan().all() and y[7:].isnan().all()
    before = x.clone()
    kernel(x.data_ptr(), x.data_ptr(), 8)
    assert torch.equal(x, 2 * before)
    kernel(0, 0, 0)
    with pytest.raises(gt.ArgumentError, match="overlap"):
        kernel(x.data_ptr(), x[1:].data_ptr(), 4)


def test_a_wrong_address_is_an_error_and_no_crash():
    kernel, x, y = gt.compile(doubled, target="sim"), np.ones((2, 32), np.float32), np.ones((3, 32), np.float32)
    for address, words in ((0, "null"), (4096, "live array"), (x.ctypes.data + 1, "aligned"), (-4, "no address")):
        with pytest.raises(gt.ArgumentError, match=words):
            kernel(address, y, 2)
    with pytest.raises(gt.KernelFault):
        kernel(x.ctypes.data, y, 3)

    @T.prim_func
    def unshaped(P: T.ptr):
        with T.Kernel(1, threads=1):
            T.call_extern("void", "touch", P, model=lambda _: None)

    with pytest.raises(gt.ArgumentError, match="how much lies there"):
        gt.compile(unshaped, target="sim")(x.ctypes.data)


@T.prim_func
def offloaded(X: T.Tensor(n, "float32"), Host: T.Tensor(n, "float32")):
    T.annotate_host_mapped_buffers(Host)
    with T.Kernel(T.ceildiv(n, 128)) as block:
        for i in T.Parallel(128):
            Host[block * 128 + i] = X[block * 128 + i] + 1


@pytest.mark.parametrize(("where", "device"), DEVICES)
def test_a_kernel_writes_host_memory_in_place(where, device):
    kernel, x = gt.compile(offloaded, target=where), torch.randn(300, device=device)
    for _ in range(2):
        host = torch.full((300,), torch.nan, pin_memory=device == "cuda")
        version = host._version
        kernel(x, host)
        x.cpu()  # which waits for the stream
        assert torch.equal(host, x.cpu() + 1) and host._version > version
    if device == "cuda":
        with pytest.raises(gt.ArgumentError, match="pin_memory"):
            kernel(x, torch.empty(300))


def test_only_what_the_caller_passes_can_be_mapped():
    with pytest.raises(gt.CompileError, match="does not allocate"):
        gt.compile(offloaded, out_idx=1, target="sim")
    for pick, words in ((lambda X: X[0], "whole tensors"), (lambda X: T.alloc_global(4, "int32"), "not a parameter")):
        with pytest.raises(gt.CompileError, match=words):

            @T.prim_func
            def main(X: T.Tensor(4, "int32")):
                T.annotate_host_mapped_buffers(pick(X))  # noqa: B023


SOURCE = """
// __global__ void retired(int n) {}
extern "C" __global__ void __launch_bounds__(64) shifted(int N, float *__restrict__ out, /* read */ const float *x) {
  int i = blockIdx.x * 64 + threadIdx.y * blockDim.x + threadIdx.x;
  if (i >= N) return;
  out[i] = x[i] + i;
}
__global__ void unnamed(float *a, float *b, int count) { if (threadIdx.x < count) a[threadIdx.x] *= 2; }
"""


def from_source(source, *entries):
    @T.prim_func
    def main(X: T.Tensor(n, "float32"), Out: T.Tensor(n, "float32")):
        for entry in entries:
            T.CUDASourceCodeKernel(T.ceildiv(n, 64), threads=(16, 4), source_code_or_path=source, entry_name=entry)

    return main


def test_a_kernel_in_cuda_gets_the_arguments_that_it_names(tmp_path):
    (path := tmp_path / "shifted.cu").write_text(SOURCE)
    kernel = gt.compile(from_source(path, "shifted", "shifted"), target="cuda:sm_90a")
    assert len(kernel.resources) == 2 and re.search(r"shifted\w*\(n, &Out\S+, &X\S+\);", kernel.get_kernel_source())
    for source, entry, words in (
        (SOURCE, "retired", "one of shifted, unnamed"),
        (SOURCE, "unnamed", "not clear which"),
        (tmp_path / "absent.cu", "shifted", "no file"),
        ("extern __shared__ int room[];" + SOURCE, "shifted", "dynamic shared memory"),
    ):
        with pytest.raises(gt.CompileError, match=words):
            from_source(source, entry)


@pytest.mark.gpu
def test_a_kernel_in_cuda_runs():
    x, out = torch.randn(1000, device="cuda"), torch.full((1000,), torch.nan, device="cuda")
    gt.compile(from_source(SOURCE, "shifted"), target="cuda")(x, out)
    assert torch.equal(out, x + torch.arange(1000, device="cuda"))


def test_out_idx_cannot_turn_a_declared_output_into_an_input():
    @T.prim_func
    def main(X):
        X: T.Tensor(32, "float32")
        Y = T.empty(32, dtype="float32")
        with T.Kernel(1):
            T.copy(X, Y)
        return Y

    assert gt.compile(main, out_idx=-1, target="sim").out_idx == [1]
    with pytest.raises(gt.CompileError, match="leaves out `Y`"):
        gt.compile(main, out_idx=0, target="sim")
