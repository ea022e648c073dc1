"""One search: which candidates to run on which inputs, and which of them wins."""

from __future__ import annotations

import math
import pickle
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

from glasstile import ir
from glasstile.api import compiler
from glasstile.autotuner import first_keys, progress, runners, store, transport
from glasstile.autotuner.agreement import Agreement
from glasstile.autotuner.digests import digest, fingerprint, program_digest
from glasstile.autotuner.results import Config, Trial, TunedKernel, show
from glasstile.autotuner.settings import Settings
from glasstile.autotuner.trial import Bench, Job, Outcome, Site, find_site
from glasstile.diagnostics import ArgumentError, CompileError, Error
from glasstile.diagnostics.notices import notice
from glasstile.kernels.compile.dispatch import Limits, dispatch, program_of
from glasstile.kernels.compile.hooks import active_hooks
from glasstile.language.frontend.program import PrimFunc
from glasstile.profiler import compare, inputs, timing
from glasstile.profiler.snapshot import Snapshot, copy_of, in_library, to_numpy
from glasstile.profiler.timing import Milliseconds
from glasstile.runtime.signature import Signature, output_positions
from glasstile.runtime.targets import parse_target
from glasstile.runtime.tensors import HOST, Tensor, describe, leader_of, torch_stand_in


@dataclass(frozen=True)
class Candidate:
    """A configuration's traced function, with its options for `gt.compile`."""

    func: Any
    options: dict[str, Any]
    signature: Signature

    @cached_property
    def digest(self) -> str:
        return program_digest(self.signature)

    @property
    def portable(self) -> PrimFunc:
        """`func` with its outputs, and the options for the passes that its body and its configuration ask for."""
        func = self.func if isinstance(self.func, PrimFunc) else PrimFunc(self.signature.program)
        pass_configs = {**func.pass_configs, **(self.options.get("pass_configs") or {})}
        return replace(func, program=self.signature.program, pass_configs=pass_configs)


@dataclass(frozen=True)
class _Case:
    """A bench, and the reference's side of it, which stays in this process."""

    bench: Bench
    args: list[Any]
    expected: dict[str, Any]


def _shown(args: Sequence[Any]) -> str:
    pairs = zip(args, map(describe, args))
    return ", ".join(repr(value) if each is None else f"{each.dtype}{list(each.shape)}" for value, each in pairs)


def _shapes(signature: Signature) -> str:
    """Equal for candidates that can share their inputs."""
    return repr([(each.dtype, getattr(each, "steps", ()), getattr(each, "shape", ())) for each in signature.inputs])


def _unfit(error: Exception) -> Outcome:
    return Outcome("unfit", str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}")


def _pruned(outcome: Outcome) -> Outcome:
    return replace(
        outcome, status="pruned", reason=outcome.prediction.labelled() if outcome.prediction else "not tried"
    )


def _fastest_first(indices: Sequence[int], outcomes: Mapping[int, Outcome]) -> list[int]:
    """By their predictions. Those without one come last, in the order that they have."""
    times = {index: each.prediction.microseconds for index, each in outcomes.items() if each.prediction}
    return sorted(indices, key=lambda index: times.get(index, math.inf))


class Search:
    """`trace` gives a configuration's function. `source` gives the user's function and the call's arguments.

    `given` are the arguments to tune on, if the user has any.
    """

    def __init__(
        self,
        name: str,
        configs: Sequence[Config],
        trace: Callable[[Config], Any],
        source: Callable[[], Any],
        options: Mapping[str, Any],
        settings: Settings,
        given: Sequence[Any] | None,
    ) -> None:
        self._name, self._configs, self._trace, self._source = name, configs, trace, source
        self._options, self._settings = options, settings
        tensors = [tensor for each in given or () if (tensor := describe(each))]
        self._leader = leader_of(tensors)
        self._given = None if settings.sizes else given
        self._effort = timing.Effort(settings.warmup, settings.rep)
        self._candidates: dict[int, Candidate | Exception] = {}

    @cached_property
    def _site(self) -> Site:
        target, leader = parse_target(self._options.get("target")), self._leader
        spelling = str(target) if target.kind != "auto" or leader is None else leader.place.platform
        if executor := self._settings.executor:
            return executor.submit(find_site, spelling, None).result()
        return find_site(spelling, leader.place.ordinal if leader and leader.place != HOST else None)

    @cached_property
    def _like(self) -> Tensor | None:
        """The library and the place of the tensors that the user's functions are given."""
        return self._leader or torch_stand_in()

    def _candidate(self, index: int) -> Candidate | Exception:
        if index not in self._candidates:
            config, options = dict(self._configs[index]), dict(self._options)
            if own := config.pop("pass_configs", None):
                options["pass_configs"] = {**(options.get("pass_configs") or {}), **own}
            try:
                func = self._trace(config)
                program = program_of(func)
                program = replace(program, outputs=output_positions(program, options.get("out_idx")))
                self._candidates[index] = Candidate(func, options, Signature(program))
            except Exception as error:  # a factory refuses a configuration in any way that it likes
                self._candidates[index] = error
        return self._candidates[index]

    @cached_property
    def _first(self) -> Candidate:
        """If nothing can be traced, the fault is more likely the kernel's than the configurations'."""
        candidates = (self._candidate(index) for index in range(len(self._configs)))
        found = next((each for each in candidates if isinstance(each, Candidate)), self._candidate(0))
        if isinstance(found, Exception):
            raise found
        return found

    def _conditions(self, sizes: dict[str, int]) -> tuple[Any, ...]:
        """All that decides the winner, but for the kernel and the check."""
        options = {name: value for name, value in self._options.items() if name != "target"}
        if self._settings.keep:
            options["keep"] = self._settings.keep
        if (first := self._first.portable).pass_configs or first.compile_flags:
            options["annotated"] = first.pass_configs, first.compile_flags
        tensors = [each for each in map(describe, self._given or ()) if each]
        given = [(each.shape, each.strides) for each in tensors if self._first.signature.shape_vars]
        return self._configs, sorted(options.items()), sizes, given, (self._site.target, self._site.name)

    @cached_property
    def _checks(self) -> Any:
        settings = self._settings
        functions = (settings.reference, settings.reference and settings.manual_check_prog)
        tolerances = settings.rtol, settings.atol, settings.max_mismatched_ratio
        return not settings.skip_check and ([fingerprint(each, is_deep=False) for each in functions], tolerances)

    def _key(self, sizes: dict[str, int]) -> str:
        """The first half of a stored key. The second is a digest of the kernel's source."""
        return digest(fingerprint(self._conditions(sizes)), self._checks)

    def key(self) -> str:
        """Equal for searches in this process that would find the same."""
        return digest(self._first.digest, [*map(self._conditions, self._settings.size_points())], self._checks)

    def would_give(self, kernel: TunedKernel) -> bool:
        """Whether the winners of an earlier search with this key still trace to the same programs."""
        winners = (self._candidate(self._configs.index(trial.config)) for trial in kernel.best)
        digests = {each.digest if isinstance(each, Candidate) else "" for each in winners}
        return digests == {program_digest(variant.signature) for _, variant in kernel.variants}

    def run(self) -> TunedKernel:
        points, trials = self._settings.size_points(), list[Trial]()
        with closing(runners.LocalRunner(self._settings.workers, self._settings.timeout)) as runner:
            found = [self._stored(sizes, runner) or self._tune(sizes, runner, trials) for sizes in points]
        members = [(limits, self._winner(index)) for limits, index in _limits(points, [each[0] for each in found])]
        family = dispatch([(limits, each.portable) for limits, each in members])
        kernels = [(limits, compiler.compile(each.func, **each.options)) for limits, each in members]
        return TunedKernel(family, kernels, [each[1] for each in found], trials, found[-1][2])

    def _winner(self, index: int) -> Candidate:
        candidate = self._candidate(index)
        assert isinstance(candidate, Candidate)
        return candidate

    def _time(self, latency_ms: float | None) -> Milliseconds | None:
        clock = "simulator" if self._site.is_simulator else "gpu"
        return None if latency_ms is None else Milliseconds(latency_ms, clock)

    @cached_property
    def _reference_clock(self) -> str:
        return "gpu" if self._like and self._like.place != HOST else "host"

    def _time_reference(self, args: Sequence[Any]) -> Milliseconds | None:
        if not self._settings.ref_prog or self._settings.executor:
            return None
        run = partial(self._settings.ref_prog, *map(copy_of, args))
        times = timing.measure(run, self._effort)[0] if self._reference_clock == "gpu" else [timing.host_time(run)]
        return Milliseconds(statistics.median(times), self._reference_clock)

    def _stored_key(self, sizes: dict[str, int]) -> str:
        return f"{self._key(sizes)}-{digest(fingerprint(self._source()))}"

    def _programs(self, index: int) -> str:
        return digest(self._first.digest, self._winner(index).digest)

    def _fits(self, entry: store.Entry) -> bool:
        return entry.index < len(self._configs) and isinstance(self._candidate(entry.index), Candidate)

    def _stored(
        self, sizes: dict[str, int], runner: runners.LocalRunner
    ) -> tuple[int, Trial, Milliseconds | None] | None:
        """A result for this very IR is taken as it is, and one for the same source if its winner is still right."""
        path = store.tuning_file(self._settings.file)
        entries = {name: each for name, each in store.read(path).items() if each.gpu == self._site.name} if path else {}
        key = self._key(sizes)
        ours = (each for name, each in entries.items() if name.startswith(key) and self._fits(each))
        entry = next((each for each in ours if each.program == self._programs(each.index)), None)
        if entry is None:
            entry = entries.get(self._stored_key(sizes)) or self._of_first_release(entries, sizes)
            if not path or not entry or not self._is_named_by(entry) or not self._is_right(entry, sizes, runner):
                return None
            if entries.get(self._stored_key(sizes)) is not entry and not self._has_same_ir(entry):
                notice(
                    f"`{self._name}` takes the configuration that glasstile 0.1.0 stored, which gives right results. "
                    f"If the kernel was edited since, delete its entries from {path} to time it again"
                )
            store.write(path, self._stored_key(sizes), replace(entry, program=self._programs(entry.index)), False)
        best = Trial(self._configs[entry.index], latency=self._time(entry.latency_ms), sizes=sizes)
        ref_ms = entry.ref_latency_ms
        return entry.index, best, None if ref_ms is None else Milliseconds(ref_ms, self._reference_clock)

    def _is_named_by(self, entry: store.Entry) -> bool:
        """Whether the configuration at the entry's index is the one that its text names."""
        return self._fits(entry) and digest(entry.config) == digest(show(self._configs[entry.index]))

    def _of_first_release(self, entries: Mapping[str, store.Entry], sizes: dict[str, int]) -> store.Entry | None:
        exact = entries.get(first_keys.key(self._first.digest, self._conditions(sizes), self._settings))
        if exact:
            return exact
        found = first_keys.by_texts(
            {name: each for name, each in entries.items() if each.kernel == self._name and self._is_named_by(each)},
            cache(lambda index: _shown(self._arguments(self._winner(index).signature, sizes)[0])),
            lambda index: self._winner(index).digest,
        )
        if len({each.index for each in found}) != 1:
            return None
        # With the same IR and no bytecode in it, the key differs only if the options or the configurations do.
        is_same_ir = self._has_same_ir(found[0])
        return None if is_same_ir and not self._settings.reference and "sim" not in self._options else found[0]

    def _has_same_ir(self, entry: store.Entry) -> bool:
        """Whether an entry of release 0.1.0 is known to be for this very program."""
        return entry.program == self._winner(entry.index).digest

    def _is_right(self, entry: store.Entry, sizes: dict[str, int], runner: runners.LocalRunner) -> bool:
        """Runs a stored winner once. Without a reference, other configurations stand in for one.

        Those are the first and the last if the program is unchanged, and else all, as in a new search.
        """
        settings, index, indices = self._settings, entry.index, {entry.index}
        if not settings.reference and not settings.skip_check:
            indices.update((0, len(self._configs) - 1) if self._has_same_ir(entry) else range(len(self._configs)))
        subject = f"the stored winner of `{self._name}`"
        outcomes, _, agreement = self._try(sorted(indices), subject, sizes, runner, timing.Effort(0, 0))
        return outcomes[index].status == "ok" and agreement.is_unanimous

    def _tune(
        self, sizes: dict[str, int], runner: runners.LocalRunner, log: list[Trial]
    ) -> tuple[int, Trial, Milliseconds | None]:
        subject = f"`{self._name}`" + f" at {show(sizes)}" * bool(sizes)
        where = self._first.signature.program.loc
        outcomes, cases = self._outcomes(subject, sizes, runner)
        trials = [
            Trial(self._configs[at], each.status, each.reason, self._time(each.latency_ms), sizes, each.prediction)
            for at, each in sorted(outcomes.items())
        ]
        log += trials
        sound = [index for index, trial in enumerate(trials) if trial.status == "ok"]
        if not sound:
            notes = [*progress.dropped_lines(trials), "the first in full:", *trials[0].reason.splitlines()]
            raise CompileError("tuning", f"every configuration of {subject} was dropped", where, notes=notes)
        by_time = sorted(sound, key=lambda index: trials[index].latency or 0)
        index = _fastest_first(by_time, outcomes)[0] if self._site.is_simulator or not self._site.name else by_time[0]
        best = replace(trials[index], reason="")
        progress.summarise(subject, best, trials, outcomes[index].reason)
        if best.latency is None:
            return index, best, None
        ref_ms = self._time_reference(cases[index].args)
        if (path := store.tuning_file(self._settings.file)) and all(trial.status != "lost" for trial in trials):
            texts = self._name, _shown(cases[index].args), self._site.name, show(best.config)
            entry = store.Entry(*texts, index, self._programs(index), best.latency, ref_ms)
            store.write(path, self._stored_key(sizes), entry)
        return index, best, ref_ms

    def _outcomes(
        self, subject: str, sizes: dict[str, int], runner: runners.LocalRunner
    ) -> tuple[dict[int, Outcome], dict[int, _Case]]:
        """Run every candidate, or the `keep` that are predicted fastest. If all of those fail, the next ones follow."""
        keep, site, everyone = self._settings.keep, self._site, range(len(self._configs))
        predicted = self._predict(everyone, subject, sizes, runner) if keep or not site.name else {}
        is_decided = keep == 1 and not self._settings.reference and any(x.prediction for x in predicted.values())
        if not site.name or is_decided:
            kept = _fastest_first([index for index, each in predicted.items() if each.status == "ok"], predicted)
            return predicted | {index: _pruned(predicted[index]) for index in kept[keep or len(kept) :]}, {}
        waiting = _fastest_first([at for at in everyone if not predicted or predicted[at].status == "ok"], predicted)
        outcomes, cases, sound = dict(predicted), dict[int, _Case](), list[int]()
        effort = timing.Effort(0, 0) if keep == 1 else self._effort
        while waiting and not sound:
            is_ranked = keep and all(predicted[index].prediction for index in waiting)
            count = keep if keep and is_ranked else len(waiting)
            batch, waiting = sorted(waiting[:count]), waiting[count:]
            tried, cases, agreement = self._try(batch, subject, sizes, runner, effort if is_ranked else self._effort)
            dropped = agreement.dropped(subject, self._first.signature.program.loc)
            tried |= {index: Outcome("wrong", reason) for index, reason in dropped.items()}
            for index, each in tried.items():
                each = replace(each, latency_ms=None) if keep == 1 and is_ranked else each
                outcomes[index] = replace(each, prediction=predicted[index].prediction) if predicted else each
            sound = [index for index in batch if tried[index].status == "ok"]
        if site.is_simulator and not keep and len(sound) > 1:
            predicted = self._predict(sound, subject, sizes, runner)
            launches = (launch for x in predicted.values() if x.prediction for launch in x.prediction.launches)
            guess = next((caveat for launch in launches for caveat in launch.caveats), "")
            for index, each in predicted.items():  # the simulator has seen the work that the model had to guess
                prediction = None if guess else each.prediction
                outcomes[index] = replace(outcomes[index], reason=guess or each.reason, prediction=prediction)
        return outcomes | {index: _pruned(predicted[index]) for index in waiting}, cases

    def _predict_for(self, signature: Signature, sizes: dict[str, int]) -> tuple[Snapshot | None, dict[str, Any]]:
        """The tensors go along only if some hold integers, which may decide the work."""
        has_integers = any(isinstance(each, ir.Buffer) and not each.dtype.is_float for each in signature.inputs)
        if self._given is None and not self._settings.supply_prog and not (has_integers and self._site.is_simulator):
            return None, {each.name: 1 for each in signature.inputs if isinstance(each, ir.Var)} | sizes
        args, by_name = self._arguments(signature, sizes)
        values = signature.bind(args, by_name).values
        if has_integers:
            return Snapshot(args), by_name
        return None, {var.name: value for var, value in values.items()}

    def _predict(
        self, indices: Sequence[int], subject: str, sizes: dict[str, int], runner: runners.LocalRunner
    ) -> dict[int, Outcome]:
        outcomes: dict[int, Outcome] = {}
        work: dict[int, tuple[Job, Bench | None]] = {}
        by_signature: dict[str, Any] = {}
        for index in indices:
            candidate = self._candidate(index)
            if isinstance(candidate, Exception):
                outcomes[index] = _unfit(candidate)
                continue
            try:
                if (shapes := _shapes(candidate.signature)) not in by_signature:
                    by_signature[shapes] = self._predict_for(candidate.signature, sizes)
                work[index] = replace(self._job(candidate, self._effort), predict_for=by_signature[shapes]), None
            except ArgumentError as error:
                outcomes[index] = _unfit(error)
        with progress.bars([f"predicting {subject}"], len(work)) as (predicted,):
            return dict(sorted((outcomes | dict(self._run(work, runner, predicted))).items()))

    def _job(self, candidate: Candidate, effort: timing.Effort) -> Job:
        return Job((candidate.portable, candidate.options, replace(active_hooks(), observers=())), self._site, effort)

    def _try(
        self,
        indices: Sequence[int],
        subject: str,
        sizes: dict[str, int],
        runner: runners.LocalRunner,
        effort: timing.Effort,
    ) -> tuple[dict[int, Outcome], dict[int, _Case], Agreement]:
        outcomes: dict[int, Outcome] = {}
        cases: dict[int, _Case] = {}
        by_signature: dict[str, _Case] = {}
        work: dict[int, tuple[Job, Bench | None]] = {}
        agreement = Agreement(self._configs, self._settings.tolerance)
        for index in indices:
            candidate = self._candidate(index)
            if isinstance(candidate, Exception):
                outcomes[index] = _unfit(candidate)
                continue
            signature = candidate.signature
            if self._site.name:
                try:
                    if self._given is not None:
                        signature.bind(self._given, {})
                except ArgumentError as error:
                    outcomes[index] = _unfit(error)
                    continue
                shapes = _shapes(signature)
                cases[index] = by_signature[shapes] = by_signature.get(shapes) or self._case(signature, sizes)
            work[index] = self._job(candidate, effort), cases[index].bench if index in cases else None
        with progress.bars([f"compiling {subject}", "measuring"], len(work)) as (compiled, finished):
            for index, outcome in self._run(work, runner, compiled):
                if outcome.results and cases[index].expected:
                    outcome = self._checked_by_hand(outcome, cases[index])
                elif outcome.results:
                    agreement.add(index, self._winner(index).signature, cases[index].bench, outcome.results)
                outcomes[index] = replace(outcome, results=None)
                finished()
        return outcomes, cases, agreement

    def _run(
        self, work: runners.Work, runner: runners.LocalRunner, compiled: Callable[[], None]
    ) -> Iterator[tuple[int, Outcome]]:
        settings, sent, unsent = self._settings, {}, {}
        for index, (job, bench) in work.items():
            try:
                sent[index] = replace(job, recipe=transport.dumps(job.recipe)), bench
            except pickle.PicklingError as error:
                unsent[index] = str(error)
        if settings.executor:
            stream = runners.run_with(settings.executor, sent, settings.timeout)
        else:
            stream = runner.run(sent, compiled, settings.early_stop_factor if settings.early_stop else None)
        for index, outcome in stream:
            if settings.executor:
                compiled()
            if outcome.status == "unsent":
                unsent[index] = outcome.reason
            else:
                yield index, outcome
        if unsent:
            notice(
                f"{len(unsent)} configurations of `{self._name}` run in this process, where a crash is fatal, "
                f"since they hold something that cannot be sent to another ({next(iter(unsent.values()))})"
            )
        for index in unsent:
            yield index, runners.run_here(*work[index])

    def _arguments(self, signature: Signature, sizes: dict[str, int]) -> tuple[list[Any], dict[str, int]]:
        """What candidates are called with, by position and by name."""
        settings, by_name = self._settings, {}
        if self._given is not None:
            args = list(self._given)
        elif settings.supply_prog:
            args = list(settings.supply_prog(inputs.parameters(signature, sizes)))
            by_name = inputs.sizes_by_name(signature, sizes)
            signature.bind(args, by_name)
        else:
            like = self._like if settings.ref_prog else None
            args = inputs.make_inputs(signature, settings.supply_type, sizes, like)
            by_name = inputs.sizes_by_name(signature, sizes)
        return args, by_name

    def _case(self, signature: Signature, sizes: dict[str, int]) -> _Case:
        settings, (args, by_name) = self._settings, self._arguments(signature, sizes)
        snapshot = Snapshot(args)
        expected = compare.expected_results(signature, settings.reference, args) if settings.reference else {}
        is_judged_here = settings.manual_check_prog if expected else not settings.skip_check
        on_host = {name: to_numpy(value) for name, value in expected.items()}
        return _Case(Bench(snapshot, by_name, on_host, None if is_judged_here else settings.tolerance), args, expected)

    def _checked_by_hand(self, outcome: Outcome, case: _Case) -> Outcome:
        assert outcome.results and self._settings.manual_check_prog
        results = [in_library(each, describe(case.expected[name])) for name, each in outcome.results.items()]
        try:
            if self._settings.manual_check_prog(results, list(case.expected.values())) is False:
                return Outcome("wrong", "`manual_check_prog` returned False")
        except Exception as error:
            return Outcome("wrong", f"`manual_check_prog` raised {type(error).__name__}: {error}")
        return outcome


def _limits(points: Sequence[dict[str, int]], winners: Sequence[int]) -> list[tuple[Limits, int]]:
    """Each winner serves up to the values that it won at. Above the largest value of a size there is no limit."""
    largest, members = points[-1], list[tuple[Limits, int]]()
    for at, (point, winner) in enumerate(zip(points, winners)):
        is_covered = at + 1 < len(points) and winners[at + 1] == winner
        if not (is_covered and all(points[at + 1][name] >= value for name, value in point.items())):
            members.append(({name: value for name, value in point.items() if value < largest[name]}, winner))
    return members if len(set(winners)) > 1 else [({}, winners[0])]
