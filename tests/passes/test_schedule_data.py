"""`kernel.schedule`, pinned schedules, loops that do not ask for stages, and the scheduler's check of its own work."""

import dataclasses
import inspect

import numpy as np
import pytest
from lowering import codes, expect, integers

import glasstile as gt
import glasstile.language as T
from glasstile.passes.schedule import planner
from glasstile.passes.schedule.expansion import waits
from glasstile.passes.schedule.model.steps import Release


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(lines) if text in line)


def summed(steps=5, **pipelining):
    @T.prim_func
    def main(
        A: T.Tensor((steps, 64, 32), "float16"),
        B: T.Tensor((steps, 32, 64), "float16"),
        C: T.Tensor((64, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((64, 32), "float16")
            b = T.alloc_shared((32, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(steps, **pipelining):
                T.copy(A[k, :, :], a)
                T.copy(B[k, :, :], b)
                T.gemm(a, b, c)
            T.copy(c, C)

    return main


def run_summed(target, steps=5, **pipelining):
    a, b = integers(steps, 64, 32), integers(steps, 32, 64)
    return expect(summed(steps, **pipelining), target, [np.float16(a), np.float16(b)], (a @ b).sum(0))


def chained(**pipelining):
    """Statements: 0 and 3 load, 1 and 4 multiply, and 2 lies between the products."""

    @T.prim_func
    def main(
        Q: T.Tensor((64, 64), "float16"),
        K: T.Tensor((4, 64, 64), "float16"),
        V: T.Tensor((4, 64, 64), "float16"),
        Out: T.Tensor((64, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            q, k, v = (T.alloc_shared((64, 64), "float16") for _ in range(3))
            score, mix = (T.alloc_fragment((64, 64), "float32") for _ in range(2))
            weight = T.alloc_fragment((64, 64), "float16")
            T.copy(Q, q)
            T.clear(mix)
            for step in T.Pipelined(4, **pipelining):
                T.copy(K[step, :, :], k)
                T.gemm(q, k, score, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    weight[i, j] = T.max(score[i, j], step)
                T.copy(V[step, :, :], v)
                T.gemm(weight, v, mix)
            T.copy(mix, Out)

    return main


def run_chained(target, **pipelining):
    q, k, v = integers(64, 64, most=2), integers(4, 64, 64, most=2), integers(4, 64, 64, seed=1)
    expected = sum(np.maximum(q @ k[step], step) @ v[step] for step in range(4))
    return expect(chained(**pipelining), target, [np.float16(each) for each in (q, k, v)], expected)


@pytest.mark.parametrize(
    ("chip", "role", "lead"), [("sm_90a", "producer", 2), ("sm_80", "consumer", 2), ("gfx942", "consumer", 1)]
)
def test_the_schedule_gives_each_line_a_role_a_stage_and_an_order(chip, role, lead):
    schedule = gt.compile(summed(num_stages=3), target=f"sim:{chip}").schedule
    (loop,) = schedule
    first = line_of(summed, "T.copy(A")
    assert loop.line == first - 1
    assert [(step.line, step.role, step.stage) for step in loop.steps] == [
        (first, role, 0),
        (first + 1, role, 0),
        (first + 2, "consumer", lead),
    ]
    assert sorted(step.order for step in loop.steps) == [0, 1, 2]
    assert "T.gemm(a, b, c)" in str(loop) and str(loop) == str(schedule)


@pytest.mark.also_on("sim:gfx942")
def test_a_loop_is_pipelined_unless_it_says_no(target):
    (unasked,) = run_summed(target).schedule
    assert unasked.steps[0].stage < unasked.steps[-1].stage
    refused = run_summed(target, num_stages=0)
    assert list(refused.schedule) == [] and codes(refused).isdisjoint({"producer", "pipelined", "register-prefetch"})


def test_a_loop_that_did_not_ask_loses_no_resident_block():
    def crowded(**pipelining):
        @T.prim_func
        def main(A: T.Tensor((4096, 4096), "float16"), C: T.Tensor((4096, 4096), "float32")):
            with T.Kernel(64, 64, threads=128) as (x, y):
                a, b = (T.alloc_shared((64, 256), "float16") for _ in range(2))
                c = T.alloc_fragment((64, 64), "float32")
                T.clear(c)
                for k in T.Pipelined(16, **pipelining):
                    T.copy(A[x * 64, k * 256], a)
                    T.copy(A[y * 64, k * 256], b)
                    T.gemm(a, b, c, transpose_B=True)
                T.copy(c, C[x * 64, y * 64])

        return gt.compile(main, target="cuda:sm_80")

    unasked, refused = crowded(), crowded(num_stages=0)
    assert unasked.resources[0].blocks_per_sm == refused.resources[0].blocks_per_sm == 2
    assert [each.slow for each in unasked.remarks if each.code == "not-pipelined"] == [True]


@pytest.mark.also_on("sim:gfx942")
@pytest.mark.parametrize("steps", [1, 2, 5])
@pytest.mark.parametrize(
    ("order", "stage"), [([0, 1, 2], [0, 0, 3]), ([1, 2, 0], [0, 0, 1]), ([0, 1, 2], [0, 1, 2]), ([0, 1, 2], [0, 0, 0])]
)
def test_pinned_loads(target, steps, order, stage):
    kernel = run_summed(target, steps, order=order, stage=stage)
    (loop,) = kernel.schedule
    assert "pinned" in codes(kernel) and [step.order for step in loop.steps] == order
    if "gfx" not in target:  # where a tile waits in registers, for one stage at most
        assert [step.stage for step in loop.steps] == stage


@pytest.mark.parametrize(
    "pins",
    [
        {"order": [0, 1, 4, 2, 3], "stage": [0, 1, 1, 1, 2]},
        {"num_stages": 2, "order": [-1, 0, 2, -1, 1], "stage": [-1, 0, 0, -1, 1]},
        {"num_stages": 2, "order": [-1, 0, 2, 1], "stage": [-1, 0, 0, 1], "group": [[0, 3], [1], [2], [4]]},
    ],
)
def test_a_pinned_rotation(target, pins):
    kernel = run_chained(target, **pins)
    _, opening, between, _, closing = kernel.schedule[0].steps
    assert "pinned" in codes(kernel) and opening.order < closing.order < between.order
    assert closing.stage - 1 == between.stage == opening.stage


@pytest.mark.parametrize(
    "pins",
    [
        {"order": [0, 1, 2, 3, 4], "stage": [0, 1, 1, 1, 2]},  # `weight` would need two versions
        {"order": [0, 1, 2, 3, 4], "stage": [0, 1, 2, 2, 3]},
        {"num_stages": 2, "order": [-1, 0], "stage": [-1, 0], "group": [[0], [1, 2, 3, 4, 5]]},
    ],
)
def test_a_pin_that_is_not_followed_says_so(target, pins):
    assert [each.slow for each in run_chained(target, **pins).remarks if each.code == "not-pinned"] == [True]


@pytest.mark.parametrize(
    ("order", "stage", "first", "second"),
    [
        ([1, 0, 2, 3, 4], [0, 0, 0, 0, 0], "T.copy(K", "T.gemm(q"),
        ([0, 1, 2, 3, 4], [0, 1, 0, 0, 1], "T.gemm(q", "T.Parallel"),
        ([0, 1, 2, 3, 4], [0, 0, 0, 1, 0], "T.copy(V", "T.gemm(weight"),
    ],
)
def test_a_pin_that_breaks_a_dependence_names_both_lines(target, order, stage, first, second):
    with pytest.raises(gt.CompileError) as caught:
        gt.compile(chained(order=order, stage=stage), target=target)
    assert [each.line for each in caught.value.locations] == [line_of(chained, first), line_of(chained, second)]


def test_a_pin_that_breaks_a_dependence_between_iterations(target):
    def recurrence(distance):
        @T.prim_func
        def main(A: T.Tensor((8, 128), "float32")):
            with T.Kernel(1, threads=128):
                row = T.alloc_shared((128,), "float32")
                for k in T.Pipelined(6, order=[0, 1], stage=[0, 1]):
                    T.copy(A[k, :], row)
                    for i in T.Parallel(128):
                        A[k + distance, i] = row[127 - i]

        return gt.compile(main, target=target)

    with pytest.raises(gt.CompileError, match="next iteration") as caught:
        recurrence(1)
    assert len(caught.value.locations) == 2
    a = integers(8, 128)
    expected = np.concatenate([a[:6, ::-1], a[6:]])
    recurrence(0)(a)
    np.testing.assert_array_equal(a, expected)


def test_a_pin_for_another_number_of_statements():
    with pytest.raises(gt.CompileError, match="for 2 statements, and the loop has 3"):
        summed(order=[0, 1], stage=[0, 1])


def release_at_once(monkeypatch):
    add = waits.Waits.add
    monkeypatch.setattr(
        waits.Waits, "add", lambda self, stmt: self.body.append(stmt) if isinstance(stmt, Release) else add(self, stmt)
    )


def never_wait(monkeypatch):
    monkeypatch.setattr(waits, "must_wait", lambda *_: False)


def reverse_the_steps(monkeypatch):
    plan = planner.plan_loop

    def backwards(*args):
        schedule = plan(*args)
        return dataclasses.replace(schedule, steps=schedule.steps[::-1])

    monkeypatch.setattr(planner, "plan_loop", backwards)


def forget_to_release(monkeypatch):
    add = waits.Waits.add
    monkeypatch.setattr(waits.Waits, "add", lambda self, stmt: isinstance(stmt, Release) or add(self, stmt))


@pytest.mark.schedule_may_fail
@pytest.mark.parametrize("plant", [release_at_once, never_wait, reverse_the_steps, forget_to_release])
def test_a_wrong_schedule_falls_back_and_says_so(monkeypatch, plant):
    plant(monkeypatch)
    monkeypatch.setattr("glasstile.runtime.cache.read", lambda _: None)
    monkeypatch.setattr("glasstile.runtime.cache.write", lambda *_: None)
    kernel = run_chained("sim:sm_90a", num_stages=2)
    assert [each.slow for each in kernel.remarks if each.code == "schedule-check-failed"] == [True]
    assert list(kernel.schedule) == []


@pytest.mark.parametrize("passing", [[], [3], [0, 1, 2, 3, 4], [1, 4]])
def test_a_rotated_loop_under_a_guard(target, passing):
    @T.prim_func
    def sparse(
        Q: T.Tensor((128, 128), "float16"),
        K: T.Tensor((5, 128, 128), "float16"),
        Wanted: T.Tensor((5,), "int32"),
        Out: T.Tensor((128, 128), "float32"),
    ):
        with T.Kernel(1, threads=256):
            q, k, v = (T.alloc_shared((128, 128), "float16") for _ in range(3))
            score, mix = (T.alloc_fragment((128, 128), "float32") for _ in range(2))
            weight = T.alloc_fragment((128, 128), "float16")
            T.copy(Q, q)
            T.clear(mix)
            for step in T.serial(5):
                if Wanted[step] != 0:
                    T.copy(K[step, :, :], k)
                    T.copy(K[4 - step, :, :], v)
                    T.gemm(q, k, score, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
                    for i, j in T.Parallel(128, 128):
                        score[i, j] = T.max(score[i, j], step)
                    T.copy(score, weight)
                    T.gemm(weight, v, mix, policy=T.GemmWarpPolicy.FullRow)
            T.copy(mix, Out)

    q, k = integers(128, 128, most=1), integers(5, 128, 128, most=2)
    expected = sum((np.maximum(q @ k[step], step) @ k[4 - step] for step in passing), np.zeros_like(q))
    kernel = expect(
        sparse, target, [np.float16(q), np.float16(k), np.isin(range(5), passing).astype(np.int32)], expected
    )
    assert target == "sim:sm_80" or {"rotated", "ping-pong"} <= codes(kernel)


@pytest.mark.also_on("sim:gfx942")
def test_a_tile_that_is_loaded_twice_changed_in_place_and_used_again(target):
    @T.prim_func
    def reused(A: T.Tensor((6, 64, 64), "float16"), B: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=128):
            a, b = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(B, b)
            T.clear(c)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[2 * k, :, :], a)
                T.gemm(a, b, c)
                T.copy(A[2 * k + 1, :, :], a)
                for i, j in T.Parallel(64, 64):
                    a[i, j] = T.max(a[i, j], 0)
                T.gemm(a, b, c)
            T.copy(c, a)
            T.copy(a, C)

    a, b = integers(6, 64, 64, most=1), integers(64, 64, most=2)
    kernel = expect(reused, target, [np.float16(a), np.float16(b)], np.float16((a[0::2] + a[1::2].clip(0)).sum(0) @ b))
    assert codes(kernel).isdisjoint({"no-producer", "not-pipelined"})


def test_a_tensor_that_is_updated_in_place_is_still_loaded_early(target):
    @T.prim_func
    def in_place(A: T.Tensor((6, 128), "float32")):
        with T.Kernel(1, threads=128):
            row = T.alloc_shared((128,), "float32")
            for k in T.Pipelined(6, num_stages=3):
                T.copy(A[k, :], row)
                for i in T.Parallel(128):
                    A[k, i] = row[127 - i] + k

    a = integers(6, 128)
    kernel, expected = gt.compile(in_place, target=target), a[:, ::-1] + np.arange(6)[:, None]
    kernel(a)
    np.testing.assert_array_equal(a, expected)
    assert "pipelined" in codes(kernel)


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (3, 3), (1, 5), (5, 1), (4, 3)])
def test_pairs_share_loads_on_a_grid_of_any_size(target, rows, columns):
    m, n = T.dynamic("m"), T.dynamic("n")

    @T.prim_func
    def product(A: T.Tensor((m, 192), "float16"), B: T.Tensor((n, 192), "float16"), C: T.Tensor((m, n), "float32")):
        with T.Kernel(T.ceildiv(n, 64), T.ceildiv(m, 64), threads=128) as (x, y):
            a, b = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            c = T.alloc_fragment((64, 64), "float32")
            cursor = T.alloc_var("int32", 1)
            T.clear(c)
            for _ in T.Pipelined(3, num_stages=2):
                T.copy(A[y * 64, cursor * 64], a)
                T.copy(B[x * 64, cursor * 64], b)
                cursor = (cursor + 1) % 3
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C[y * 64, x * 64])

    a, b = integers(rows * 64 - 8, 192), integers(columns * 64, 192, seed=1)
    kernel = expect(product, target, [np.float16(a), np.float16(b)], a @ b.T)
    assert target == "sim:sm_80" or "multicast" in codes(kernel)


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(("bands", "heads"), [(1, 1), (3, 3), (4, 3), (5, 4)])
def test_long_tiles_pair_with_short_ones_along_an_axis_of_any_length(target, bands, heads, backwards):
    h, n = T.dynamic("h"), T.dynamic("n")

    @T.prim_func
    def prefix(A: T.Tensor((h, n, 256, 64), "float16"), C: T.Tensor((h, n, 256, 256), "float32")):
        with T.Kernel(n, h, threads=256) as (x, head):
            a = T.alloc_shared((256, 64), "float16")
            c = T.alloc_fragment((128, 256), "float32")
            band = n - 1 - x if backwards else x
            T.clear(c)
            for k in T.Pipelined(band + 1, num_stages=2):
                T.copy(A[head, k, :, :], a)
                T.gemm(a[0:128, :], a, c, transpose_B=True)
            T.copy(c, C[head, band, 0, 0])

    a, expected = integers(heads, bands, 256, 64), np.full((heads, bands, 256, 256), np.nan, np.float32)
    expected[:, :, :128] = (a[:, :, :128] @ a.swapaxes(2, 3)).cumsum(1)
    kernel = expect(prefix, target, [np.float16(a)], expected)
    assert target == "sim:sm_80" or "persistent" in codes(kernel)


@pytest.mark.parametrize("threads", [128, 256])
@pytest.mark.parametrize("steps", [0, 1, 5])
def test_the_producer_gathers_rows(target, steps, threads):
    rows, h = threads // 2, T.dynamic("h")

    @T.prim_func
    def paged(
        Q: T.Tensor((h, rows, 64), "float16"),
        Cache: T.Tensor((90, 64), "float16"),
        Table: T.Tensor((6, 64), "int32"),
        Out: T.Tensor((h, rows, 64), "float32"),
    ):
        with T.Kernel(h, threads=threads) as head:
            q, k, v = (T.alloc_shared((each, 64), "float16") for each in (rows, 64, 64))
            score, mix = (T.alloc_fragment((rows, 64), "float32") for _ in range(2))
            weight = T.alloc_fragment((rows, 64), "float16")
            T.copy(Q[head, :, :], q)
            T.clear(mix)
            for step in T.Pipelined(Table[5, 0], num_stages=2):
                for i, j in T.Parallel(64, 64):
                    k[i, j] = Cache[Table[step, i], j]
                    v[i, j] = Cache[Table[step, 63 - i], j]
                T.gemm(q, k, score, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
                for i, j in T.Parallel(rows, 64):
                    score[i, j] = T.max(score[i, j], step)
                T.copy(score, weight)
                T.gemm(weight, v, mix, policy=T.GemmWarpPolicy.FullRow)
            T.copy(mix, Out[head, :, :])

    q, cache = integers(5, rows, 64, most=2), np.pad(integers(90, 64, most=2), ((0, 10), (0, 0)))
    table = np.random.default_rng(0).integers(0, 100, (6, 64), np.int32)
    table[5, 0] = steps
    terms = (np.maximum(q @ cache[table[step]], step) @ cache[table[step, ::-1]] for step in range(steps))
    kernel = expect(paged, target, [np.float16(q), np.float16(cache[:90]), table], sum(terms, np.zeros_like(q)))
    role = "producer" if threads == 256 and target != "sim:sm_80" else "consumer"  # small blocks share a multiprocessor
    assert [step.role for step in kernel.schedule[0].steps[:2]] == [role, role]


@pytest.mark.parametrize("copied", [False, True])
def test_a_tile_that_is_read_from_a_tensor_is_loaded_ahead(target, copied):
    @T.prim_func
    def biased(
        A: T.Tensor((3, 64, 64), "float16"), Bias: T.Tensor((60, 184), "float16"), C: T.Tensor((64, 64), "float32")
    ):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((64, 64), "float16")
            part, total, bias = (T.alloc_fragment((64, 64), "float32") for _ in range(3))
            T.clear(total)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[k, :, :], a)
                T.gemm(a, a, part, clear_accum=True)
                if copied:
                    T.copy(Bias[0, k * 64], bias)
                for i, j in T.Parallel(64, 64):
                    total[i, j] += T.max(part[i, j], bias[i, j] if copied else Bias[i, k * 64 + j])
            T.copy(total, C)

    a, bias = integers(3, 64, 64), integers(60, 184, most=50)
    parts = np.stack(np.split(np.pad(bias, ((0, 4), (0, 8))), 3, axis=1))
    kernel = expect(biased, target, [np.float16(a), np.float16(bias)], np.maximum(a @ a, parts).sum(0))
    assert target == "sim:sm_80" or [step.role for step in kernel.schedule[0].steps].count("producer") == 2
