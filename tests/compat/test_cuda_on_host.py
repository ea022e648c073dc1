"""A script that asks PyTorch for a GPU runs on the CPU and the simulator."""

import subprocess
import sys
import threading

import pytest
import torch

import glasstile as gt
import glasstile.language as T

SCRIPT = """
import tilelang, tilelang.language as T
from tilelang.profiler import do_bench
import torch

@tilelang.jit(target="cuda")
def squares(X):
    N = T.const("N")
    X: T.Tensor((N,), T.float16)
    Y = T.empty((N,), T.float16)
    with T.Kernel(1):
        for i in T.Parallel(N):
            Y[i] = X[i] * X[i]
    return Y

assert torch.cuda.is_available()
for x in torch.randn(40, device="cuda").half(), torch.randn(24).half().cuda():
    torch.testing.assert_close(squares(x), x * x)
    torch.cuda.synchronize()
print(do_bench(lambda: squares(x)).clock)
start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
start.record(), squares(x), end.record()
assert start.elapsed_time(end) > 0
"""


@pytest.fixture
def tilelang():
    with gt.as_tilelang("sim"):
        import tilelang

        yield tilelang


def test_a_script_runs_without_a_gpu_with_one_notice_and_labelled_times(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "-m", "glasstile", "run", tmp_path / "script.py"], capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stdout == "simulator\n", done.stderr
    placed, *times = [line for line in done.stderr.splitlines() if line.startswith("glasstile:")]
    assert '"cuda" tensors live on the CPU' in placed
    assert len(times) == 2 and all("simulator" in line and "nothing about a GPU" in line for line in times)


def test_pytorch_is_itself_again_afterwards():
    owners = (torch, torch.Tensor, torch.cuda)
    before = [dict(vars(owner)) for owner in owners]
    with gt.as_tilelang("sim"):
        assert torch.zeros(1, device="cuda").is_cuda
    assert all(vars(owner)[name] is value for owner, old in zip(owners, before) for name, value in old.items())
    assert not torch.zeros(1).is_cuda


def test_every_way_of_asking_for_the_gpu_gives_a_host_tensor(tilelang):
    made = [
        torch.ones(2, device=torch.device("cuda", 0)),
        torch.ones(2, device=torch.cuda.current_device()),
        torch.ones(2).to("cuda:0", torch.float16, non_blocking=True),
        torch.ones(2).to(device="cuda", dtype=torch.float16),
        torch.ones(2).new_ones(2, device="cuda"),
        torch.nn.LayerNorm(2).cuda().weight,
        torch.nn.LayerNorm(2).to("cuda").weight,
        torch.nn.LayerNorm(2, device="cuda").weight,
        torch.randint(1, 2, (2,), device="cuda", generator=torch.Generator("cuda")),
    ]
    with torch.device("cuda"), torch.cuda.stream(torch.cuda.Stream()):
        made.append(torch.ones(2))
    worker = threading.Thread(target=lambda: made.append(torch.ones(2, device="cuda")))
    worker.start(), worker.join()
    assert [(each.device.type, each.tolist()) for each in made] == [("cpu", [1, 1])] * 11


def test_a_move_makes_a_copy_as_it_would_on_a_gpu(tilelang):
    original = torch.zeros(2)
    moved = original.cuda().add_(1)
    fetched = moved.cpu()
    moved.cuda().add_(1)
    assert [each[0] for each in (original, fetched, moved)] == [0, 1, 2]


def test_the_gpu_s_generator_can_be_seeded_and_forked(tilelang):
    torch.cuda.manual_seed_all(5)
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        inside = torch.rand(4, device="cuda")
    assert torch.equal(inside, torch.rand(4, device="cuda"))


def test_questions_about_the_gpu_are_answered_for_the_simulated_chip():
    with gt.as_tilelang("sim:sm_86"):
        from tilelang.carver.arch import driver

        assert torch.cuda.get_device_capability() == (8, 6)
        assert torch.cuda.get_device_properties(0).multi_processor_count == driver.get_num_sms()
        assert driver.get_num_sms() == gt.SimOptions().sm_count


def test_a_backward_pass_can_allocate_and_launch(tilelang):
    @tilelang.jit(target="cuda")
    def triple(X, Y):
        with T.Kernel(1):
            for i in T.Parallel(4):
                Y[i] = X[i] * 3

    def tripled(x):
        y = torch.empty(4, device="cuda")
        triple(x.contiguous(), y)
        return y

    class Triple(torch.autograd.Function):
        forward = backward = staticmethod(lambda context, x: tripled(x))

    x = torch.randn(4, device="cuda", requires_grad=True)
    Triple.apply(x).square().sum().backward()
    torch.testing.assert_close(x.grad, 18 * x.detach())


def test_a_supply_makes_tensors_for_parameters(tilelang):
    from tilelang.engine.param import KernelParam
    from tilelang.utils.tensor import TensorSupplyType, get_tensor_supply

    uniform = get_tensor_supply(TensorSupplyType.Auto)(KernelParam("A", "bfloat16", (8, 32)))
    assert uniform.dtype == torch.bfloat16 and uniform.shape == (8, 32) and -1 <= uniform.min() < 0 < uniform.max() <= 1
    assert set(get_tensor_supply()(KernelParam("B", "uint8", (256,))).tolist()) == {0, 1, 2}


def test_the_comparison_allows_only_its_share_of_mismatches(tilelang):
    wanted = torch.ones(100)
    got = wanted.index_fill(0, torch.tensor([7, 9]), float("nan"))
    tilelang.testing.torch_assert_close(got, wanted, max_mismatched_ratio=0.02)
    with pytest.raises(AssertionError, match=r"2 of 100 .* at \(7,\)"):
        tilelang.testing.torch_assert_close(got, wanted, max_mismatched_ratio=0.01)


def test_a_kernel_without_inputs_gives_a_pytorch_tensor(tilelang):
    @T.prim_func
    def count(Out: T.Tensor(4, "int32")):
        with T.Kernel():
            for i in T.Parallel(4):
                Out[i] = i

    assert torch.equal(tilelang.compile(count, 0, target="cuda")(), torch.arange(4, dtype=torch.int32))


def test_the_usual_calls_and_keywords_work(tilelang):
    assert torch.ones(2, pin_memory=True).is_pinned() and torch.ones(2, device="cuda").get_device() == 0
    assert torch.cuda.current_stream() == torch.cuda.default_stream() and not torch.cuda.is_current_stream_capturing()
    assert torch.cuda.memory_stats()["allocated_bytes.all.peak"] == 0 and int(torch.version.cuda.split(".")[0]) >= 12
    x = torch.randn(4, 4, device="cuda")
    with torch.cuda.nvtx.range("step"), torch.cuda.device_of(x), torch.autocast(device_type="cuda", dtype=torch.half):
        assert (x @ x).dtype == torch.half
    with pytest.raises(gt.CompileError, match="call the kernels directly"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        pass


def test_an_operator_for_cuda_takes_the_tensors(tilelang):
    @torch.library.custom_op("glasstile_tests::negated", mutates_args=(), device_types="cuda")
    def negated(x: torch.Tensor) -> torch.Tensor:
        return -x

    assert negated(torch.ones(2, device="cuda")).tolist() == [-1, -1]


def test_devices_can_say_cuda_for_libraries_that_check(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("GLASSTILE_TENSOR_DEVICE", "cuda")
    with gt.as_tilelang(target="sim"):
        x = torch.ones(2, device="cuda", requires_grad=True)
        y = torch.nn.Linear(2, 2).to(x.device)(x) + torch.zeros(2, device=x.device)
        y.sum().backward()
        assert y.device == x.grad.device == torch.device("cuda:0") and y.to(x.device) is y
        assert torch.empty(2, device="meta").device.type == "meta"
    assert x.device.type == "cpu"
