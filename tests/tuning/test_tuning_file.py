"""Stored results: when they are used, and that none is ever lost."""

import functools
import json
import runpy
import shutil
import sys
import warnings
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path

import pytest
import stored_searches
import tuning_kernels
from tuning_kernels import LENGTH, assert_accumulates

import glasstile as gt
import glasstile.language as T
from glasstile import ir
from glasstile.autotuner import digests, runners
from glasstile.autotuner.results import show

VERSION_1 = Path(__file__).with_name("tuning_version_1.json")  # never regenerate it: every release must open it
FIRST_RELEASE, BY_SOURCE = (VERSION_1.with_name(f"tuning_{each}.json") for each in ("of_0.1.0", "by_source"))
CONFIGS = {"flaw": ["wrong", None]}


@pytest.fixture(autouse=True)
def without_workers(monkeypatch):
    """Starting a process for each search would take most of the time."""
    monkeypatch.setattr(runners.Worker, "ask", lambda self, job, bench, timeout_s: runners.attempt(job, bench))


@pytest.fixture(autouse=True)
def numpy_inputs(monkeypatch):
    """With PyTorch loaded and a GPU present, references would be given tensors on that GPU."""
    monkeypatch.setattr("glasstile.autotuner.search.torch_stand_in", lambda: None)


def tune(*args, configs=CONFIGS, **options):
    """Like a new run of the user's script, it remembers nothing but the file."""
    return tuning_kernels.tuned(configs, **options)(*args)


def entries(path):
    return json.loads(path.read_text())["entries"]


def test_a_result_is_kept_by_kernel_sizes_target_configurations_and_check(tuning_file):
    changes = [
        lambda: tune(),
        lambda: tune(2 * LENGTH),
        lambda: tune(LENGTH, configs={"threads": [32, 64]}),
        lambda: tuning_kernels.tuned(CONFIGS)(detours=1),
        lambda: tune(target="sim:sm_80"),
        lambda: tune(rtol=0.001),
        lambda: tune(ref_prog=lambda x, y: y + 3 * x),
    ]
    found = [each() for each in changes]
    assert all(each.trials for each in found) and len(entries(tuning_file)) == len(changes)
    for change, first in zip(changes, found):
        again = change()
        assert not again.trials and again.latency.clock == "simulator"
        assert (again.config, again.latency, again.ref_latency) == (first.config, first.latency, first.ref_latency)
    assert found[-1].config == {"flaw": "wrong"}
    assert_accumulates(tune())


def test_a_reference_is_known_by_what_it_captures():
    def scaled(factor):
        return lambda x, y: y + factor * x

    assert [tune(ref_prog=scaled(factor)).config["flaw"] for factor in (2, 3)] == [None, "wrong"]


def test_a_supplier_is_told_the_dtypes_of_its_library():
    torch = pytest.importorskip("torch")
    kernel = tune(supply_prog=lambda params: [torch.randn(each.shape, dtype=each.dtype) for each in params])
    assert kernel.config == {"flaw": None}


def test_options_that_a_body_asks_for_are_those_of_its_trials():
    def asking(fast_math):
        @gt.autotune(configs=[{}], **tuning_kernels.QUICK)
        @gt.jit(target="sim")
        def fill():
            @T.prim_func
            def filled(X: T.Tensor((1,), "float32")):
                T.annotate_pass_configs({"gt.fast_math": fast_math})
                with T.Kernel(1, threads=32):
                    X[0] = 1

            return filled

        return fill()

    def only_fast(program, context):
        assert context.options.fast_math
        return program

    with gt.insert_pass(only_fast, after="traced"):
        assert asking(True).trials
    assert not asking(True).trials and asking(False).trials


@pytest.mark.parametrize("change", [{"index": 0}, {"index": 9}, {"index": 0, "config": "flaw='wrong'"}], ids=str)
def test_an_entry_that_no_longer_fits_the_kernel_is_tuned_again(tuning_file, change):
    tune()
    stored = json.loads(tuning_file.read_text())
    next(iter(stored["entries"].values())).update(change)
    tuning_file.write_text(json.dumps(stored))
    kernel = tune()
    assert kernel.trials and kernel.config == {"flaw": None}


def test_a_file_of_version_1_opens_and_keeps_its_entries(tuning_file):
    shutil.copy(VERSION_1, tuning_file)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tune(3 * LENGTH)
    assert entries(VERSION_1).items() < entries(tuning_file).items()


def print_otherwise(monkeypatch):
    """As a release with another tracer or printer does."""
    lines = ir.program_lines
    monkeypatch.setattr(ir, "program_lines", lambda program: [(f"{text};", at) for text, at in lines(program)])


@pytest.mark.parametrize("has_same_text", [True, False])
@pytest.mark.parametrize("fixture", [FIRST_RELEASE, BY_SOURCE], ids=lambda path: path.stem)
def test_stored_results_are_used_without_tuning(tuning_file, monkeypatch, fixture, has_same_text):
    shutil.copy(fixture, tuning_file)
    if not has_same_text:
        print_otherwise(monkeypatch)
    for _ in range(2):
        kernels = [search() for search in stored_searches.SEARCHES.values()]
        assert not any(kernel.trials for kernel in kernels)
        found = [(show(best.config), best.latency) for kernel in kernels for best in kernel.best]
        assert sorted(found) == sorted((each["config"], each["latency_ms"]) for each in entries(fixture).values())
        monkeypatch.setattr(runners.Worker, "ask", lambda *_: pytest.fail("a winner is checked only once"))
    assert entries(fixture).keys() <= entries(tuning_file).keys()


def test_keys_are_the_same_under_every_python(tuning_file):
    for search in stored_searches.SEARCHES.values():
        search()
    assert entries(tuning_file).keys() == entries(BY_SOURCE).keys()


def test_an_old_entry_serves_one_search_and_only_if_its_winner_is_right(tuning_file, monkeypatch):
    shutil.copy(FIRST_RELEASE, tuning_file)
    print_otherwise(monkeypatch)
    scale, tiles, tuned = stored_searches.scale, stored_searches.TILES, stored_searches.tuned
    with pytest.raises(gt.CompileError, match="every configuration"):
        tuned(scale, tiles, ref_prog=lambda x: 3 * x)(300, 4)
    assert not tuned(scale, tiles)(200, 2).trials
    assert tuned(scale, tiles)(200, 5).trials and tuned(scale, tiles)(201, 2).trials


def test_an_old_entry_for_an_edited_kernel_is_held_against_every_configuration(tuning_file):
    def scale(length, factor, tile):
        return stored_searches.scale(length, factor + (tile != 64), tile)

    shutil.copy(FIRST_RELEASE, tuning_file)
    with pytest.raises(gt.CompileError, match="give different results"):
        stored_searches.tuned(scale, stored_searches.TILES)(200, 2)


EDITED = """
import glasstile.language as T
OFFSET = 1
def helper(x):
    return x + OFFSET
def fill(threads):
    @T.prim_func
    def kernel(X: T.Tensor((8,), "float32")):
        with T.Kernel(1, threads=threads):
            for i in T.Parallel(8):
                X[i] = helper(X[i]) * 2
    return kernel
"""


@pytest.mark.parametrize(
    ("old", "new", "is_tuned"),
    [("* 2", "* 3", True), ("x + OFFSET", "x - OFFSET", True), ("= 1", "= 2", True), ("def f", "# note\ndef f", False)],
)
def test_an_edit_is_tuned_again_but_a_comment_is_not(tmp_path, monkeypatch, old, new, is_tuned):
    def search(text, name):
        (tmp_path / name).write_text(text)
        return stored_searches.tuned(runpy.run_path(tmp_path / name)["fill"], {"threads": [32, 64]}, None)()

    assert search(EDITED, "before.py").trials
    print_otherwise(monkeypatch)
    assert bool(search(EDITED.replace(old, new), "after.py").trials) == is_tuned


def test_a_function_is_known_by_its_source_and_never_by_its_bytecode(monkeypatch):
    monkeypatch.setattr(digests, "_bytecode", lambda code: pytest.fail(f"{code} has source"))
    factor = 2

    def decorated(x, *, scale=0.5):
        """A docstring does not count."""
        return [f"{each:>{factor}} {x!r}" for each in (x if x else -x) * scale]

    inner = (lambda: lambda x: x if x > factor else sum(y for y in x))()
    functions = decorated, functools.cache(decorated), functools.partial(decorated, scale=1), inner
    assert digests.digest(*map(digests.fingerprint, functions)) == "3b705b8dda8545591fcd99151e4df38d"


def test_references_on_one_line_are_told_apart():
    references = lambda x, y: y + 2 * x, lambda x, y: y + 3 * x
    assert [tune(ref_prog=each).config["flaw"] for each in references] == [None, "wrong"]


@pytest.mark.skipif(sys.platform != "linux", reason="the data folder is moved by XDG_DATA_HOME")
def test_results_are_carried_out_of_the_cache_once_and_outlive_it(tmp_path, monkeypatch):
    monkeypatch.delenv("GLASSTILE_TUNING_FILE")
    monkeypatch.setenv("GLASSTILE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    (tmp_path / "cache").mkdir()
    shutil.copy(FIRST_RELEASE, tmp_path / "cache/tuning.json")
    kept = tmp_path / "data/glasstile/tuning.json"
    assert not stored_searches.SEARCHES["no reference"]().trials
    stored = json.loads(kept.read_text())
    stored["entries"] = {key: each for key, each in stored["entries"].items() if each["kernel"] != "shift"}
    kept.write_text(json.dumps(stored))
    assert stored_searches.SEARCHES["eager"]().trials
    shutil.rmtree(tmp_path / "cache")
    assert not stored_searches.SEARCHES["a lambda"]().trials


def test_a_link_stays_a_link_and_a_read_only_file_is_read_and_left(tuning_file, tmp_path):
    tuning_file.symlink_to(real := tmp_path / "real.json")
    tune()
    real.write_bytes(content := real.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    real.chmod(0o444)
    assert tuning_file.is_symlink() and not tune().trials
    with pytest.warns(UserWarning, match="read-only"):
        tune(2 * LENGTH)
    assert real.read_bytes() == content


DAMAGE = {
    "cut short": lambda whole: whole[: len(whole) // 2],
    "empty": lambda whole: b"",
    "not text": lambda whole: b"\xff\x00\xfe" * 9,
    "other JSON": lambda whole: b"[1, 2]",
    "a field missing": lambda whole: whole.replace(b'"index"', b'"indx"'),
    "a wrong type": lambda whole: whole.replace(b'"index": 1', b'"index": "1"'),
    "a wrong version": lambda whole: whole.replace(b'"version": 1', b'"version": "one"'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_set_aside_with_a_warning(tuning_file, damage):
    damaged = DAMAGE[damage](VERSION_1.read_bytes())
    for aside in ("tuning.json.damaged", "tuning.json.damaged-2"):
        tuning_file.write_bytes(damaged)
        with pytest.warns(UserWarning, match=f"is damaged .* set aside as .*{aside}$"):
            assert tune().config == {"flaw": None}
    assert [each.read_bytes() for each in tuning_file.parent.glob("*.damaged*")] == [damaged] * 2
    assert not tune().trials


def test_a_file_from_a_later_release_is_left_as_it_is(tuning_file):
    later = '{"format": "glasstile tuning", "version": 99, "results": []}'
    tuning_file.write_text(later)
    with pytest.warns(UserWarning, match="has version 99"):
        assert tune().config == {"flaw": None}
    assert tuning_file.read_text() == later


def test_a_file_that_cannot_be_written_costs_only_a_warning(tmp_path):
    (tmp_path / "plain").write_text("")
    with pytest.warns(UserWarning, match="the result is not stored"):
        assert tune(file=tmp_path / "plain" / "tuning.json").config == {"flaw": None}


def test_searches_side_by_side_all_keep_their_results(tmp_path):
    path = tmp_path / "new folder" / "shared.json"
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda count: tune(count * LENGTH, file=path), range(1, 7)))
    assert len(entries(path)) == 6


def test_a_sweep_in_which_the_executor_lost_work_is_not_stored(tuning_file):
    class Unreliable(Executor):
        count = 0

        def submit(self, function, *args):
            future, self.count = Future(), self.count + 1
            future.set_exception(ConnectionError("gone")) if self.count == 2 else future.set_result(function(*args))
            return future

    kernel = tune(configs={"threads": [32, 64]}, executor=Unreliable())
    assert [trial.status for trial in kernel.trials] == ["lost", "ok"] and not tuning_file.exists()
