"""The blocks that a last wave leaves idle take the ends of its sums, and the result does not depend on who is first."""

import contextlib

import numpy as np
import pytest
from test_split_k import codes, hopper, product, reference  # noqa: F401

import glasstile as gt
import glasstile.language as T

ALWAYS = {"gt.always_stream_k": True}


def compiled(func, target, multiprocessors, seed=None, **options):
    settings = {"sim": gt.SimOptions(sm_count=multiprocessors, seed=seed)} if target != "cuda" else {}
    return gt.compile(func, target=target, pass_configs={**ALWAYS, **options}, **settings)


def check(kernel, m, n, k, **form):
    rng = np.random.default_rng(k)
    a, b, old = (rng.integers(-2, 3, shape) for shape in ((m, k), (n, k), (m, n)))
    reads = form.get("start") == "tensor" or "finish" in form
    c = np.float32(old) if reads else np.full((m, n), np.nan, np.float32)
    kernel(np.float16(a), np.float16(b), c)
    np.testing.assert_array_equal(c, reference(a, b, old, **form))


@pytest.mark.parametrize("multicast", [True, False])
def test_any_last_wave_is_right(hopper, multicast):  # noqa: F811
    """With 8 blocks: one tile, an odd number, a helper with several tiles, no helper at all, and too few steps."""
    func = product(T.dynamic("m"), 64, T.dynamic("k"))
    kernel = compiled(func, hopper, 2, seed=1, **{"gt.multicast": multicast})
    assert {"stream-k", "tma-store"} <= codes(kernel) and ("multicast" in codes(kernel)) == multicast
    for tiles, steps in ((1, 2), (5, 5), (11, 2), (7, 1), *[(777, 9), (1400, 31)] * (hopper == "cuda")):
        check(kernel, 64 * tiles - 8, 64, 64 * steps - 8)


@pytest.mark.parametrize("form", [{"start": "tensor"}, {"within": "scales terms"}, {"finish": "atomic"}], ids=str)
def test_old_values_and_the_epilogue_count_once(hopper, form):  # noqa: F811
    kernel = compiled(product(128, 64, 192, **form), hopper, 4)
    assert "stream-k" in codes(kernel)
    check(kernel, 128, 64, 192, **form)


@pytest.mark.parametrize(
    "steps", [lambda n: T.cast(T.ceil(n * 0.5 + 2.5), "int32"), lambda n: T.if_then_else(n > 0, 6 // n, 3)]
)
def test_a_length_that_only_the_device_can_compute(hopper, steps):  # noqa: F811
    @T.prim_func
    def main(
        A: T.Tensor((64, 192), "float16"),
        B: T.Tensor((64, 192), "float16"),
        C: T.Tensor((64, 64), "float32"),
        n: T.int32,
    ):
        with T.Kernel(1, threads=128):
            a, b = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for step in T.Pipelined(steps(n), num_stages=2):
                T.copy(A[0, step * 64], a)
                T.copy(B[0, step * 64], b)
                T.gemm(a, b, total, transpose_B=True)
            T.copy(total, C)

    (a, b), c = np.random.default_rng(0).integers(-2, 3, (2, 64, 192)), np.full((64, 64), np.nan, np.float32)
    kernel = compiled(main, hopper, 2, **{"gt.split_k": False})
    kernel(np.float16(a), np.float16(b), c, 0)
    np.testing.assert_array_equal(c, a @ b.T)
    assert "stream-k" in codes(kernel)


@pytest.mark.parametrize(("options", "code"), [({}, "stream-k"), ({"gt.split_k_blocks": 2}, "split-k")])
def test_inline_ptx_after_the_loop_runs_once(hopper, options, code):  # noqa: F811
    @T.prim_func
    def main(A: T.Tensor((64, 256), "float16"), C: T.Tensor((64, 64), "float32"), Count: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=128):
            a, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for step in T.Pipelined(4, num_stages=3):
                T.copy(A[0, step * 64], a)
                T.gemm(a, a, total, transpose_B=True)
            T.inline_asm("red.global.add.s32 [$0], 1;", "l", T.address_of(Count[0]))
            T.copy(total, C)

    a = np.random.default_rng(0).integers(-2, 3, (64, 256))
    c, count = np.full((64, 64), np.nan, np.float32), np.zeros(1, np.int32)
    kernel = compiled(main, hopper, 4, **options)
    kernel(np.float16(a), c, count)
    assert code in codes(kernel) and count[0] == 128 and (c == a @ a.T).all()


def test_a_loop_whose_schedule_stands_in_a_branch_is_left_alone(hopper):  # noqa: F811
    """A product with an operand in registers stays in flight, so a loop that may make no trips gets a branch."""

    @T.prim_func
    def main(A: T.Tensor((64, 128), "float16"), C: T.Tensor((64, 64), "float32"), steps: T.int32):
        with T.Kernel(1, threads=128):
            a, held = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 32), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.fill(total, 1)
            for step in T.Pipelined(steps, num_stages=3):
                T.copy(A[0, step * 32], a)
                for i, j in T.Parallel(64, 32):
                    held[i, j] = a[i, j] * 2
                T.gemm(held, a, total, transpose_B=True)
            T.copy(total, C)

    a, c = np.random.default_rng(0).integers(-2, 3, (64, 128)), np.full((64, 64), np.nan, np.float32)
    kernel = compiled(main, hopper, 2, **{"gt.split_k": False})
    kernel(np.float16(a), c, 4)
    assert "no-stream-k" in codes(kernel) and (c == 1 + 2 * a @ a.T).all()


def test_a_sum_too_short_for_any_number_of_rows_is_left_alone():
    assert "stream-k" not in codes(gt.compile(product(T.dynamic("m"), 512, 512), target="sim:sm_90a"))


def test_a_loop_that_does_more_than_add_is_left_alone():
    kernel = compiled(product(128, 64, 192, within="scales total"), "sim:sm_90a", 4)
    assert codes(kernel) & {"stream-k", "no-stream-k"} == {"no-stream-k"}


@pytest.mark.parametrize(("guarded", "reason"), [(True, "in a branch"), (False, "other products")])
def test_a_remark_says_what_keeps_the_loop_whole(guarded, reason):
    @T.prim_func
    def main(A: T.Tensor((64, 16384), "float16"), C: T.Tensor((64, 64), "float32"), n: T.int32):
        with T.Kernel(1, threads=128):
            a, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            if n > 0 if guarded else True:
                T.clear(total)
                for steps in [256] if guarded else [2, 256]:
                    for step in T.Pipelined(steps, num_stages=2):
                        T.copy(A[0, step * 64], a)
                        T.gemm(a, a, total, transpose_B=True)
                T.copy(total, C)

    remarks = gt.compile(main, target="sim:sm_90a").remarks
    assert {each.code for each in remarks if reason in each.message} == {"no-split-k", "no-stream-k"}


def test_the_result_is_the_same_whichever_part_ends_first(hopper):  # noqa: F811
    a, b = np.float16(np.random.default_rng(0).standard_normal((2, 64, 256)))
    results = [np.full((64, 64), np.nan, np.float32) for _ in range(3)]
    for seed, c in enumerate(results):
        compiled(product(64, 64, 256), hopper, 2, seed)(a, b, c)
    np.testing.assert_allclose(results[0], np.float64(a) @ np.float64(b).T, atol=1e-3)
    assert len({each.tobytes() for each in results}) == 1


@pytest.mark.parametrize(("rows", "depth", "applies"), [(27, 16384, True), (33, 16384, False), (27, 512, False)])
def test_it_is_chosen_for_a_ragged_wave_of_long_sums(rows, depth, applies):
    func = product(128 * rows, 2048, depth, tile=(128, 256))
    kernel = gt.compile(func, target="sim:sm_90a")
    assert ("stream-k" in codes(kernel)) == applies


@pytest.mark.gpu
def test_calls_on_several_streams_and_from_a_graph_agree(hopper):  # noqa: F811
    if hopper != "cuda":
        pytest.skip("streams and graphs need a GPU: pass --target cuda")
    torch = pytest.importorskip("torch")
    a, b = (torch.randint(-2, 3, (rows, 4096), device="cuda").half() for rows in (128 * 45, 1024))
    kernel = compiled(product(128 * 45, 1024, 4096, tile=(128, 128)), hopper, 0)
    outputs = [torch.full((128 * 45, 1024), torch.nan, device="cuda") for _ in range(4)]
    kernel(a, b, outputs[0])
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel(a, b, outputs[1])
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    for _ in range(20):
        outputs[1].fill_(torch.nan)
        graph.replay()
        for stream, out in zip(streams, outputs[2:]):
            with torch.cuda.stream(stream):
                kernel(a, b, out)
    torch.cuda.synchronize()
    assert all(torch.equal(each, (a.double() @ b.double().T).float()) for each in outputs)


@pytest.mark.parametrize("stored", [40, 41])
def test_never_written_padding_is_a_fault_only_where_it_reaches_a_result(stored):
    @T.prim_func
    def main(A: T.Tensor((40, 128), "float16"), B: T.Tensor((128, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            for i, j in T.Parallel(64, 64):
                if i < 40:
                    c[i, j] = 0
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[0, k * 64], a)
                T.copy(B[k * 64, 0], b)
                T.gemm(a, b, c)
            for i, j in T.Parallel(64, 64):
                if i < stored:
                    C[i, j] = c[i, j]

    rng, kernel = np.random.default_rng(0), compiled(main, "sim:sm_90a", 4)
    a, b, c = rng.integers(-2, 3, (40, 128)), rng.integers(-2, 3, (128, 64)), np.full((64, 64), np.nan, np.float32)
    assert "stream-k" in codes(kernel)
    with pytest.raises(gt.KernelFault, match="never-written") if stored > 40 else contextlib.nullcontext():
        kernel(np.float16(a), np.float16(b), c)
        np.testing.assert_array_equal(c[:40], a @ b)
