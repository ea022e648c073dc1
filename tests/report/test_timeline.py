"""`kernel.timeline`. The timed build runs in the simulator, whose stand-in clock moves on by 100 cycles a stamp."""

import ctypes
import inspect
import itertools
import json
import re
import runpy
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T
from glasstile.isa.nvidia.stamps import STAND_IN_CYCLES, Sampling
from glasstile.kernels.call import calls, simulated
from glasstile.kernels.compile.build import Case
from glasstile.kernels.compile.resources import resources_of
from glasstile.tools.timeline.builds import timed_build
from glasstile.tools.timeline.decode import decode
from glasstile.tools.timeline.events import Timeline

EXAMPLES = Path(__file__).parents[2] / "examples"
attention, matmul, softmax, producer_consumer, decode_attention = (
    runpy.run_path(str(EXAMPLES / f"{name}.py"))[name]
    for name in ("attention", "matmul", "softmax", "producer_consumer", "decode")
)
FAST_MATH = {"gt.fast_math": True}


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


def halves(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(np.float16) for shape in shapes]


def run_timed(kernel, args, **sampling):
    """The timed program, and the words that it left, with all the simulator's checks on."""
    call = calls.prepare(kernel.variants, args, {})
    with simulated.host_arguments(call, kernel.chip, Sampling(**{"events": 256} | sampling)) as (build, arrays):
        buffers = [array for each, array in zip(build.program.tensors, arrays) if each.name.startswith("timeline_")]
        for words in buffers:
            words[:] = 0
        build.simulator.run(arrays, call.values)
    return build.program, buffers


def simulate(kernel, args, **sampling):
    """Also checks that the timed build leaves the same bits as the plain one."""
    plain = [each.copy() for each in args]
    kernel(*plain)
    timeline = Timeline(False, "a stand-in", decode(*run_timed(kernel, args, **sampling), 1.0))
    for ours, theirs in zip(args, plain):
        assert ours.tobytes() == theirs.tobytes()
    return timeline


def tracks(timeline):
    found = defaultdict(list)
    for event in timeline.events:
        found[event.launch, event.block, event.role].append(event)
    return found


def poisoned(*shape, dtype=np.float16):
    return np.full(shape, np.nan, dtype)


@pytest.fixture(scope="module")
def attended():
    kernel = gt.compile(attention(1, 1, 256, 128, False, (128, 64), 2, 256), target="sim:sm_90a")
    return simulate(kernel, [*halves(*[(1, 1, 256, 128)] * 3), poisoned(1, 1, 256, 128)])


def test_each_role_of_attention_has_its_own_lines(attended):
    keys, values, first, second = (line_of(attention, each) for each in ("(K[", "(V[", "gemm(q", "gemm(weight"))
    assert set(tracks(attended)) == set(itertools.product([0], [0, 1], ["consumer 0", "consumer 1", "producer"]))
    loads = Counter(each.line for each in tracks(attended)[0, 1, "producer"] if each.kind == "load")
    assert loads == {keys: 4, values: 4, line_of(attention, "(Q["): 1}
    consumer = tracks(attended)[0, 1, "consumer 1"]
    assert Counter(each.line for each in consumer if each.kind == "product") == {first: 4, second: 4}
    softmaxes = [each for each in consumer if each.line == line_of(attention, "score[i, j] = T.exp2")]
    assert len(softmaxes) == 4 and all(line_of(attention, "reduce_max") in each.lines for each in softmaxes)
    assert {each.kind for each in attended.events} == {"load", "store", "product", "math", "wait"}


def test_a_wait_names_the_line_that_it_waited_for(attended):
    keys, values, first, second = (line_of(attention, each) for each in ("(K[", "(V[", "gemm(q", "gemm(weight"))
    assert all((each.waits_for is not None) == (each.kind == "wait") for each in attended.events)
    pairs = {(each.role[:8], each.line, each.waits_for) for each in attended.events}
    assert {("consumer", first, keys), ("consumer", second, values), ("producer", keys, first)} <= pairs
    # Two products are in flight there, and the wait is for the older.
    assert {each.waits_for for each in attended.events if each.line == line_of(attention, "reduce_max")} == {first}
    retired = {(each.block, each.role, each.retired, each.line) for each in attended.events if each.retired}
    waits = [each for each in attended.events if each.reason == "a product in flight"]
    softmaxes = [each for each in attended.events if each.line == line_of(attention, "score[i, j] = T.exp2")]
    ends = {(each.block, each.role, each.end, each.waits_for) for each in waits}
    covered = {(each.block, each.role, each.end, second) for each in softmaxes}
    assert ends <= retired and len(retired - ends) == 2 * 2 * 3 and retired - ends <= covered


def test_a_wait_that_arithmetic_covers_has_its_own_event_only_if_each_line_has():
    kernel = gt.compile(attention(1, 1, 128, 128, False, (128, 64), 2, 256), target="sim:sm_90a")
    apart = simulate(kernel, [*halves(*[(1, 1, 128, 128)] * 3), poisoned(1, 1, 128, 128)], each_line=True)
    events = tracks(apart)[0, 0, "consumer 0"]
    retired = {(each.retired, each.line) for each in events if each.retired}
    assert len(retired) == 3 and retired == {
        (each.end, each.waits_for) for each in events if each.reason == "a product in flight"
    }


def test_events_follow_each_other_across_a_wrap_of_the_clock(attended):
    for events in tracks(attended).values():
        assert [each.start for each in events] == [STAND_IN_CYCLES * (at + 1) for at in range(len(events))]
        assert all(each.end == each.start + STAND_IN_CYCLES for each in events)
    assert attended.microseconds == pytest.approx(max(each.end for each in attended.events) / 1000)
    assert attended.dropped == 0 and attended.notes == ()


def test_it_is_saved_for_perfetto(attended, tmp_path):
    trace = json.loads(attended.save(tmp_path / "new" / "trace.json").read_text("utf-8"))
    names = {(each["pid"], each["tid"]): each["args"]["name"] for each in trace["traceEvents"] if each["ph"] == "M"}
    slices = defaultdict(list)
    for each in trace["traceEvents"]:
        if each["ph"] == "X":
            slices[each["pid"], each["tid"]].append(each)
    assert set(slices) <= set(names) and "consumer 1, products in flight" in names.values()
    own = [
        each
        for track in slices.values()
        for each in track
        if each["cat"] in ("load", "store", "product", "math", "wait")
    ]
    assert len(own) == len(attended.events) and any("T.gemm(q, k" in each["name"] for each in own)
    for track in slices.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-9 for a, b in itertools.pairwise(track))
    assert trace["otherData"]["measured"] is False and "predicted" in trace["otherData"]["title"]


def test_a_timeline_too_long_for_its_buffer_says_what_it_dropped(tmp_path):
    kernel = gt.compile(matmul(64, 64, 512, (64, 64, 64)), target="sim:sm_90a")
    args = [*halves((64, 512), (64, 512)), poisoned(64, 64)]
    whole, cut = simulate(kernel, args), simulate(kernel, args, events=10)
    for track, events in tracks(cut).items():
        assert [each[:6] for each in events] == [each[:6] for each in tracks(whole)[track][:10]]
    assert cut.dropped == len(whole.events) - len(cut.events) > 0 and cut.microseconds == whole.microseconds
    assert "dropped" in str(cut) and "events dropped" in cut.save(tmp_path / "cut.json").read_text("utf-8")
    needed = int(re.search(r"`events=(\d+)`", cut.notes[0])[1])
    assert needed == max(map(len, tracks(whole).values()))
    assert simulate(kernel, args, events=needed).events == whole.events


def test_the_timed_blocks_are_spread_over_a_grid_of_any_size():
    kernel = gt.compile(softmax(T.dynamic("rows"), 256, threads=64), target="sim:sm_90a")
    for rows, blocks in {2: {0, 1}, 13: {0, 4, 8}}.items():
        timeline = simulate(kernel, [*halves((rows, 256)), poisoned(rows, 256)], blocks=3)
        assert {each.block for each in timeline.events} == blocks
        kinds = [each.kind for each in tracks(timeline)[0, 0, "consumer"]]
        assert kinds[:2] == ["load", "math"] and kinds[-1] == "store"
    assert simulate(kernel, [poisoned(0, 256), poisoned(0, 256)]).launches == ()


def test_lines_of_arithmetic_can_be_timed_apart():
    kernel = gt.compile(softmax(1, 256, threads=32), target="sim:sm_90a")
    joined, apart = (simulate(kernel, [*halves((1, 256)), poisoned(1, 256)], each_line=on) for on in (False, True))
    lines = [line_of(softmax, each) for each in ("T.reduce_max", "T.exp2", "T.reduce_sum")]
    (together,) = (each for each in joined.events if each.kind == "math")
    assert set(lines) < set(together.lines)
    assert [each.line for each in apart.events if each.kind == "math"] == lines


def test_without_a_producer_the_wait_is_for_the_threads_own_copies():
    kernel = gt.compile(matmul(64, 64, 256, (64, 64, 32)), target="sim:sm_80")
    events = simulate(kernel, [*halves((64, 256), (64, 256)), poisoned(64, 64)]).events
    assert {each.role for each in events} == {"consumer"}
    assert sum(each.kind == "product" for each in events) == 8
    assert line_of(matmul, "T.copy(B[") in {each.waits_for for each in events if "asynchronous" in each.reason}


def test_roles_written_by_hand():
    kernel = gt.compile(producer_consumer(256), target="sim:sm_90a")
    found = tracks(simulate(kernel, [*halves((64, 256), (64, 256)), poisoned(64, 64, dtype=np.float32)]))
    causes = {(role, each.waits_for) for (_, _, role), events in found.items() for each in events}
    assert ("producer", line_of(producer_consumer, "barrier_arrive(drained")) in causes
    assert ("consumer", line_of(producer_consumer, "T.tma_copy(B")) in causes


def test_each_launch_has_its_own_events():
    kernel = gt.compile(decode_attention(1, 1, 4, 128, 64, splits=2), target="sim:sm_90a")
    results = poisoned(1, 1, 4, 2, 64, dtype=np.float32), poisoned(1, 1, 4, 2, dtype=np.float32), poisoned(1, 1, 4, 64)
    timeline = simulate(kernel, [*halves((1, 1, 4, 64), (1, 1, 128, 64), (1, 1, 128, 64)), *results])
    assert [{each.launch for each in launch.events} for launch in timeline.launches] == [{0}, {1}]
    assert timeline.microseconds == sum(each.microseconds for each in timeline.launches)


def leaves_early():
    @T.prim_func
    def double(X: T.Tensor((2, 64), "float32"), Y: T.Tensor((2, 64), "float32")):
        with T.Kernel(2, threads=64) as block:
            for i in T.Parallel(64):
                Y[block, i] = X[block, i] * 2
            if block == 1:
                T.thread_return()
            T.sync_threads()
            for i in T.Parallel(64):
                Y[block, i] += 1

    return double


def test_a_thread_that_returns_ends_its_track():
    kernel = gt.compile(leaves_early(), target="sim:sm_90a")
    found = tracks(simulate(kernel, [np.ones((2, 64), np.float32), poisoned(2, 64, dtype=np.float32)]))
    assert [[each.kind for each in events] for events in found.values()] == [["store", "wait", "store"], ["store"]]


@pytest.mark.parametrize(
    "make",
    [
        lambda: attention(4, 16, 4096, 128, False, (128, 128), 2, 256),
        lambda: matmul(4096, 4096, 4096, (128, 256, 64), 3, 256),
        lambda: softmax(8192, 4096),
    ],
    ids=["attention", "matmul", "softmax"],
)
def test_the_clock_costs_no_spill_stage_or_block_and_only_a_timed_build_reads_it(make):
    kernel = gt.compile(make(), target="cuda:sm_90a", pass_configs=FAST_MATH)
    plain = kernel.builds[0]
    timed, losses = timed_build(kernel.variants[0][1], Case(kernel.chip), Sampling())
    (ours,), (theirs,) = resources_of(timed), resources_of(plain)
    assert losses == () and timed.binary.notes == ()
    assert (ours.spill_bytes, ours.shared_bytes, ours.blocks_per_sm) == (0, theirs.shared_bytes, theirs.blocks_per_sm)
    assert timed.program.kernels[0].schedule == plain.program.kernels[0].schedule
    for word in ("HGMMA", "WARPGROUP.DEPBAR"):
        assert timed.sass.count(word) == plain.sass.count(word)
    assert not re.search(
        r"BAR\.SYNC(?:(?!STG|LD[GS]|ST[GS]|SYNCS|BRA)[\s\S])*?SR_CLOCKLO", timed.sass.split("BAR.SYNC", 1)[1]
    )
    assert "SR_CLOCKLO" in timed.sass and not re.search("CLOCK|GLOBALTIMER", kernel.stages["sass"])


def test_a_call_through_the_driver_is_made_once_and_decoded(stand_in_gpu, capsys):
    x = np.ones((2, 64), np.float32)
    _, (words,) = run_timed(gt.compile(leaves_early(), target="sim:sm_90a"), [x, x.copy()], events=2)

    def effect(_, y, buffer):
        ctypes.memmove(y, x.ctypes.data, x.nbytes)
        ctypes.memmove(buffer, words.ctypes.data, words.nbytes)

    stand_in_gpu.parameters, stand_in_gpu.effect = (ctypes.c_void_p,) * 3, effect
    kernel = gt.compile(leaves_early(), out_idx=-1, target="cuda")
    timeline = kernel.timeline(x, events=2)
    assert timeline.measured and "measured on the Stand-in" in str(timeline) and len(stand_in_gpu.launches) == 1
    assert [each.kind for each in timeline.events] == ["store", "wait", "store"] and timeline.dropped == 1
    assert "`events=3` keeps them all" in capsys.readouterr().err
    np.testing.assert_array_equal(timeline.result, x)
    assert kernel.timeline(x, events=2).notes == timeline.notes and not capsys.readouterr().err


@pytest.mark.parametrize("target", ["sim", "sim:sm_90a", "auto"])
def test_without_a_gpu_it_is_predicted_and_runs_nothing(target, tmp_path):
    kernel = gt.compile(matmul(256, 256, 1024, (128, 128, 64), threads=256), target=target)
    args = [*halves((256, 1024), (256, 1024)), poisoned(256, 256)]
    timeline = kernel.timeline(*args)
    assert not timeline.measured and "predicted for" in str(timeline) and np.isnan(args[2]).all()
    assert timeline.microseconds == pytest.approx(kernel.predict(*args).microseconds)
    assert {each.role for each in timeline.events} == {"consumer 0", "consumer 1", "producer"}
    counts = Counter((each.role, each.kind, each.line) for each in timeline.events)
    assert counts["producer", "load", line_of(matmul, "T.copy(A[")] == 16
    assert counts["consumer 1", "product", line_of(matmul, "T.gemm")] == 16
    assert all((each.waits_for is not None) == (each.kind == "wait") for each in timeline.events)
    assert "measured:" not in timeline.save(tmp_path / "trace.json").read_text("utf-8").replace('"measured":', "")


def test_a_prediction_takes_sizes_and_a_card():
    kernel = gt.compile(softmax(T.dynamic("rows"), 1024), target="cuda:sm_90a")
    assert "predicted for the H200" in kernel.timeline(rows=4096, device="H200").title
    with pytest.raises(gt.ArgumentError, match="rows"):
        kernel.timeline(device="H200")


@pytest.mark.parametrize("options", [{"blocks": 0}, {"events": 1.5}, {"events": True}, {"blocks": 4096}])
def test_a_bad_size_of_the_buffer_is_refused(options):
    x = np.ones((2, 64), np.float32)
    with pytest.raises(gt.ArgumentError, match="timeline"):
        gt.compile(leaves_early(), target="sim:sm_90a").timeline(x, x.copy(), **options)


@pytest.mark.gpu
def test_on_a_gpu_the_results_are_the_same_and_each_role_fills_its_time():
    kernel = gt.compile(attention(1, 8, 2048, 128, False, (128, 128), 2, 256), target="cuda", pass_configs=FAST_MATH)
    inputs, plain, timed = halves(*[(1, 8, 2048, 128)] * 3), poisoned(1, 8, 2048, 128), poisoned(1, 8, 2048, 128)
    kernel(*inputs, plain)
    timeline = kernel.timeline(*inputs, timed)
    assert timeline.measured and plain.tobytes() == timed.tobytes() and np.isfinite(timed).all()
    (launch,) = timeline.launches
    for events in tracks(timeline).values():
        assert all(a.start <= a.end == b.start for a, b in itertools.pairwise(events))
        assert events[-1].end <= launch.microseconds * 1000 * launch.gigahertz + 1
    assert Counter(each.kind for each in timeline.events)["product"] >= 4 * 32
