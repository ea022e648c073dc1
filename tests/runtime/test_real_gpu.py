"""Streams, graphs, threads and array libraries, on a real GPU."""

import runpy
import threading
from pathlib import Path

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T

pytestmark = pytest.mark.gpu
n = T.dynamic("n")


@T.prim_func
def scale(X: T.Tensor((n,), "float32"), gain: T.float32, Y: T.Tensor((n,), "float32")):
    with T.Kernel(T.ceildiv(n, 512), threads=128) as block:
        for i in T.Parallel(512):
            Y[block * 512 + i] = X[block * 512 + i] * gain


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this build of PyTorch has no GPU")
    return torch


def test_a_launch_follows_the_current_stream(torch):
    kernel, x = gt.compile(scale, out_idx=2), torch.zeros(5000, device="cuda")
    kernel(x, 1.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for step in range(1, 4):
            torch.cuda._sleep(50_000_000)  # a launch on any other stream would run before the fill
            x.fill_(step)
            assert kernel(x, 2.0).eq(2 * step).all()


def test_a_first_call_can_be_captured_and_outlives_its_kernel(torch):
    x, graph = torch.zeros(5000, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel = gt.compile(scale, out_idx=2)
        y = kernel(kernel(kernel(x, 2.0), 2.0), 3.0)
    del kernel
    for value in (1, 5):
        x.fill_(value)
        graph.replay()
        assert y.eq(12 * value).all()


def test_odd_views_in_place_use_and_a_new_thread(torch):
    kernel, x = gt.compile(scale), torch.arange(5000.0, device="cuda")
    y = torch.zeros_like(x)
    for _ in range(2):
        kernel(x[1:], 2.0, y[1:])
    thread = threading.Thread(target=lambda: [kernel(y, 2.0, y) for _ in range(2)])
    thread.start()
    thread.join()
    assert y.equal(8 * x)
    with pytest.raises(gt.ArgumentError, match="`Y` is on cpu"):
        kernel(x, 2.0, y.cpu())


def test_gpu_tensors_in_the_simulator(torch):
    x = torch.arange(600.0, device="cuda")
    y = gt.compile(scale, out_idx=2, target="sim")(x, 2.0)
    assert y.is_cuda and y.equal(2 * x)


def test_cupy_on_its_own_stream():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        y = gt.compile(scale, out_idx=2)(cupy.asarray(np.arange(5000, dtype=np.float32)), 2.0)
        assert isinstance(y, cupy.ndarray)
        np.testing.assert_array_equal(y.get(), 2 * np.arange(5000))


def test_jax_arrays_are_read_but_never_written(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    x = jax.numpy.arange(5000, dtype="float32")
    y = gt.compile(scale, out_idx=2)(x, 2.0)
    assert isinstance(y, jax.Array)
    np.testing.assert_array_equal(y, 2 * np.arange(5000))
    with pytest.raises(gt.ArgumentError, match="`Y` is read-only"):
        gt.compile(scale)(x, 2.0, y)


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("blocks", [3, 700])
def test_a_chain_of_dependent_launches_keeps_its_order(torch, by_hand, blocks):
    """Each link reads what other blocks of the last one wrote late, and overwrites what that one read."""
    size = blocks * 128
    Vector = T.Tensor((size,), "int32")

    @T.prim_func
    def link(X: Vector, W: Vector, Y: Vector):
        with T.Kernel(blocks, threads=128) as block:
            T.annotate_constant(W)
            at = block * 128 + T.get_thread_binding()
            if by_hand:
                T.pdl_trigger()
            weight = W[at]
            if by_hand:
                T.pdl_sync()
            value = T.alloc_var("int32", init=X[size - 1 - at])
            if block == 0:
                for _ in T.unroll(200):
                    value = (value * 5 + weight) % 1009
            Y[at] = value + weight

    kernel = gt.compile(link)
    start, w = np.random.default_rng(0).integers(0, 1000, (2, size), dtype=np.int32)
    expected = start
    for _ in range(100):
        expected = expected[::-1].copy()
        for _ in range(200):
            expected[:128] = (expected[:128] * 5 + w[:128]) % 1009
        expected += w
    first, weights = torch.from_numpy(start).cuda(), torch.from_numpy(w).cuda()
    x, y = torch.empty_like(first), torch.empty_like(first)

    def chain():
        torch.add(first, 0, out=x)
        for _ in range(50):
            kernel(x, weights, y)
            kernel(y, weights, x)

    chain()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        chain()
    for run in (chain, graph.replay) * 5:
        torch.cuda._sleep(2_000_000)  # so that the launches queue up
        run()
        np.testing.assert_array_equal(x.cpu().numpy(), expected)


@pytest.mark.parametrize("blocks", [None, 20])
def test_the_llama_example_generates_from_a_graph(torch, monkeypatch, blocks):
    folder = Path(__file__).parents[2] / "examples" / "llama"
    monkeypatch.syspath_prepend(folder)
    example = runpy.run_path(str(folder / "generate.py"))
    config = example["Config"](hidden=96, layers=2, heads=6, kv_heads=2, head_dim=32, mlp=136, vocab=2101)
    weights, tokens = example["random_weights"](config), list(range(124))
    packed = example["pack"](config, weights, example["on_gpu"])
    model = example["Model"](config, packed, 192, "cuda", example["on_gpu"], blocks=blocks)
    for token in model.generate(tokens.copy(), 8):
        logits = model.logits.cpu().numpy()
        np.testing.assert_allclose(logits, example["reference"](config, weights, tokens)[0], atol=0.05)
        assert token == logits.argmax()
        tokens.append(token)
