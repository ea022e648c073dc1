"""A derivative through a kernel is right or raises, and no compiled graph outlives the kernels that it was made for."""

import os
import subprocess
import sys

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T

torch = pytest.importorskip("torch")
forward_ad = torch.autograd.forward_ad
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
Vector = T.Tensor((4,), "float32")


@T.prim_func
def scale(X: Vector, gain: T.float32, Y: Vector):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(4):
            Y[i] = gain * X[i]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ones(request):
    return lambda *shape, **options: torch.ones(shape, device=request.param, **options)


@pytest.mark.parametrize("make", [gt.compile, gt.torch_op])
def test_a_gradient_through_a_written_argument_raises(ones, make):
    kernel, x = make(scale), ones(4, requires_grad=True)
    for _ in range(3):
        whole = ones(2, 4)
        kernel(x, 2.0, whole[1])
        assert whole.tolist() == [[1] * 4, [2] * 4]
        with pytest.raises(RuntimeError, match="no backward kernel"):
            (whole + x).sum().backward()


def test_overwriting_a_value_that_has_a_history_ends_that_history(ones):
    y = 3 * ones(4, requires_grad=True)
    gt.compile(scale)(ones(4), 2.0, y)
    with pytest.raises(RuntimeError, match="no backward kernel"):
        y.sum().backward()


def test_a_scalar_that_requires_a_gradient_counts_too(ones):
    with pytest.raises(RuntimeError, match="no backward kernel"):
        gt.compile(scale, out_idx=-1)(ones(4), ones(requires_grad=True)).sum().backward()


def test_a_gradient_is_not_lost_in_a_numpy_array():
    kernel, x, y = gt.compile(scale), torch.randn(4, requires_grad=True), np.full(4, np.nan, np.float32)
    gain = torch.tensor(2.0, requires_grad=True)
    for call in (lambda: kernel(x, 2.0, y), lambda: gt.compile(scale, out_idx=-1)(np.ones_like(y), gain)):
        with pytest.raises(gt.ArgumentError, match="would lose it in `Y`"):
            call()
    assert np.isnan(y).all()
    with torch.no_grad():
        kernel(x, 2.0, y)
    assert y.tolist() == (2 * x).tolist()
    kernel(x.detach(), 4.0, y)
    assert y.tolist() == (4 * x).tolist()


def test_a_parameter_may_be_updated_and_stays_a_leaf(ones):
    kernel, weight = gt.compile(scale), ones(4, requires_grad=True)
    kernel(weight, 3.0, weight)
    (weight * weight).sum().backward()
    assert weight.is_leaf and weight.grad.tolist() == [6] * 4
    with pytest.raises(gt.ArgumentError, match="writes to a leaf"):
        kernel(ones(4, requires_grad=True), 2.0, weight)
    assert weight.tolist() == [3] * 4


def test_inference_and_a_function_of_the_users_are_left_alone(ones):
    kernel = gt.compile(scale, out_idx=-1)

    class Doubled(torch.autograd.Function):
        forward = backward = jvp = staticmethod(lambda context, x: kernel(x.contiguous(), 2.0))

    x = ones(4, requires_grad=True)
    Doubled.apply(x).sum().backward()
    assert x.grad.tolist() == [2] * 4
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(Doubled.apply(forward_ad.make_dual(x, ones(4)))).tangent.tolist() == [2] * 4
    with torch.inference_mode():
        gt.compile(scale)(x, 2.0, y := ones(4))
        assert not kernel(x, 2.0).requires_grad and y.tolist() == [2] * 4


@pytest.mark.parametrize("make", [gt.compile, gt.torch_op])
def test_a_forward_mode_derivative_raises(ones, make):
    kernel, x = make(scale, out_idx=-1), ones(4)
    with forward_ad.dual_level():
        assert kernel(x, 2.0).tolist() == [2] * 4
        with pytest.raises(gt.ArgumentError, match="no forward-mode derivative"):
            kernel(forward_ad.make_dual(x, x), 2.0)
    for derive in (lambda f: torch.func.jvp(f, (x,), (x,)), lambda f: torch.func.jacfwd(f)(x)):
        with pytest.raises(gt.ArgumentError):
            derive(lambda x: x + kernel(x, 2.0))


@T.prim_func
def multiples(X: Vector, Two: Vector, Three: Vector, Four: Vector):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(4):
            Two[i], Three[i], Four[i] = 2 * X[i], 3 * X[i], 4 * X[i]


@T.prim_func
def multiples_backward(dTwo: Vector, dThree: Vector, dX: Vector):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(4):
            dX[i] = 2 * dTwo[i] + 3 * dThree[i]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_gradient_through_a_result_that_the_backward_kernel_leaves_out_raises(ones, is_compiled):
    op, x = gt.torch_op(multiples, out_idx=[1, 2, 3], backward=multiples_backward), ones(4, requires_grad=True)
    function = torch.compile(lambda x: op(x), backend="aot_eager", fullgraph=True) if is_compiled else op
    for used, expected in (([0], 2), ([1], 3), ([0, 1], 5)):
        results = function(x)
        assert torch.autograd.grad(sum(results[at] for at in used).sum(), x)[0].tolist() == [expected] * 4
    for used in ([2], [0, 2]):
        results = function(x)
        with pytest.raises(gt.ArgumentError, match="takes no `dFour`"):
            sum(results[at] for at in used).sum().backward()


def test_a_number_that_requires_a_gradient_is_refused_by_an_operator(ones):
    op, gain = gt.torch_op(scale, out_idx=-1), ones(requires_grad=True)
    for call in (lambda: op(ones(4), gain), lambda: op(ones(4), gain=gain)):
        with pytest.raises(gt.ArgumentError, match="takes it as a number"):
            call()
    assert op(ones(4), 3 * gain.detach()).tolist() == [3] * 4


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", [torch.jit.trace, lambda function, x: make_fx(function)(x)], ids=["jit", "fx"])
def test_a_traced_graph_has_the_operator_and_refuses_the_plain_kernel(ones, trace):
    kernel, op = gt.compile(scale, out_idx=-1), gt.torch_op(scale, out_idx=-1)
    for _ in range(2):
        kernel(ones(4), 2.0)
    with pytest.raises(gt.ArgumentError, match="tracing a graph"):
        trace(lambda x: kernel(x, 2.0), ones(4))
    assert trace(lambda x: op(x, 2.0), ones(4))(3 * ones(4)).tolist() == [6] * 4


@pytest.mark.parametrize("changed", ["forward", "backward"])
def test_a_compiled_graph_is_not_used_after_a_change_that_gives_another_kernel(ones, changed):
    gains = {"forward": 2.0, "backward": 2.0}

    def forward(X):
        @T.prim_func
        def kernel(X: Vector, Y: Vector):
            with T.Kernel(1, threads=4):
                Y[T.get_thread_binding()] = X[T.get_thread_binding()] * abs(gains["forward"])

        return kernel

    def backward(X):
        @T.prim_func
        def kernel(dY: Vector, dX: Vector):
            with T.Kernel(1, threads=4):
                dX[T.get_thread_binding()] = dY[T.get_thread_binding()] * abs(gains["backward"])

        return kernel

    def found(function):
        y = function(x)
        return {"forward": y[0].item(), "backward": torch.autograd.grad(y.sum(), x)[0][0].item()}[changed]

    op, x = gt.torch_op(forward, out_idx=-1, backward=backward), ones(4, requires_grad=True)
    compiled = torch.compile(lambda x: op(x), backend="aot_eager", fullgraph=True)
    assert found(compiled) == 2
    gains[changed] = -2.0
    assert found(compiled) == 2
    gains[changed] = 3.0
    with pytest.raises(gt.ArgumentError, match="has changed since"):
        found(compiled)
    torch.compiler.reset()
    assert found(op) == found(compiled) == 3


NAMED = """
import sys, torch, glasstile as gt, glasstile.language as T

def filled(length):
    @T.prim_func
    def kernel(X: T.Tensor((4,), "float32"), Y: T.Tensor((length,), "float32")):
        with T.Kernel(1, threads=32):
            T.fill(Y, X[0])
    return kernel

function = torch.compile(lambda x: torch.ops.tests.filled(x), fullgraph=True)
for length in map(int, sys.argv[1:]):
    op = gt.torch_op(filled(length), out_idx=-1, name="tests::filled", target="sim")
    assert function(torch.ones(4)).tolist() == [1] * length
"""


def test_a_named_operator_meets_no_graph_of_its_earlier_kernel(tmp_path):
    """The second graph would be found in memory, and else on the disk."""
    (tmp_path / "named.py").write_text(NAMED)
    variables = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    subprocess.run([sys.executable, tmp_path / "named.py", "4", "8"], env=variables, check=True)
