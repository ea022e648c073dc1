"""Runs jobs: in worker processes on this machine, or through an executor."""

from __future__ import annotations

import os
import platform
import queue
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace

from filelock import FileLock

from glasstile.autotuner.trial import Bench, Job, Outcome, Site, attempt
from glasstile.autotuner.worker import Worker
from glasstile.runtime import cache

Work = Mapping[int, tuple[Job, Bench | None]]
_MOST_WORKERS = 32


@contextmanager
def _gpu_to_ourselves(site: Site) -> Iterator[None]:
    """Candidates that ran side by side would spoil each other's times."""
    visible = [os.environ.get(f"{each}_VISIBLE_DEVICES") for each in ("CUDA", "HIP")]
    name = f"gpu-{zlib.crc32(ascii((platform.node(), visible, site.ordinal)).encode()):x}.lock"
    with ExitStack() as held:
        if not site.is_simulator:
            with suppress(OSError):  # like all that is in the cache, it is done without on a read-only disk
                cache.folder().mkdir(0o700, parents=True, exist_ok=True)
                held.enter_context(FileLock(cache.folder() / name))
        yield


def _collect(futures: dict[Future[Outcome], int]) -> Iterator[tuple[int, Outcome]]:
    try:
        for future in as_completed(futures):
            try:
                outcome = future.result()
            except Exception as error:
                outcome = Outcome("lost", f"the executor gave no answer: {type(error).__name__}: {error}")
            yield futures.pop(future), outcome
    finally:
        for future in futures:
            future.cancel()


class LocalRunner:
    """Compiles side by side, and then times one candidate after another. A simulator's runs are side by side too."""

    def __init__(self, workers: int | None, timeout_s: float) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        count = workers or min(cores, _MOST_WORKERS)
        self._timeout_s, self._owned = timeout_s, ExitStack()
        variables = {}
        if not cache.is_enabled():  # binaries pass from one worker to another through a cache
            variables["GLASSTILE_CACHE_DIR"] = self._owned.enter_context(tempfile.TemporaryDirectory())
        workers_made = [self._owned.enter_context(closing(Worker(variables))) for _ in range(count)]
        self._threads = self._owned.enter_context(ThreadPoolExecutor(count))
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()  # so jobs in sequence all go to one process
        for worker in workers_made:
            self._idle.put(worker)
            self._owned.callback(worker.retire)

    def close(self) -> None:
        self._owned.close()

    def _ask(self, job: Job, bench: Bench | None) -> Outcome:
        worker = self._idle.get()
        try:
            return worker.ask(job, bench, self._timeout_s)
        finally:
            self._idle.put(worker)

    def run(self, work: Work, compiled: Callable[[], None], stop_factor: float | None) -> Iterator[tuple[int, Outcome]]:
        """`compiled` is called as each compile ends. Past `stop_factor` times the best time, measuring is brief."""
        futures = {
            self._threads.submit(self._ask, job, bench if job.site.is_simulator else None): index
            for index, (job, bench) in work.items()
        }
        ready = []
        for index, outcome in _collect(futures):
            job, bench = work[index]
            compiled()
            if outcome.status == "ok" and bench and not job.site.is_simulator:
                ready.append(index)
            else:
                yield index, outcome
        limit_ms = None
        for index in sorted(ready):
            job, bench = work[index]
            with _gpu_to_ourselves(job.site):
                outcome = self._ask(replace(job, effort=replace(job.effort, give_up_above_ms=limit_ms)), bench)
            if stop_factor and outcome.latency_ms and not (outcome.results and bench and bench.expected):
                limit_ms = min(outcome.latency_ms * stop_factor, limit_ms or float("inf"))
            yield index, outcome


def _run_apart(job: Job, bench: Bench | None, timeout_s: float) -> Outcome:
    """What an executor is given. Its own processes never run a candidate, so they outlive every one."""
    with closing(Worker()) as worker:
        outcome = worker.ask(job, bench if job.site.is_simulator else None, timeout_s)
        if outcome.status != "ok" or job.site.is_simulator or bench is None:
            return outcome
        with _gpu_to_ourselves(job.site):
            return worker.ask(job, bench, timeout_s)


def run_with(executor: Executor, work: Work, timeout_s: float) -> Iterator[tuple[int, Outcome]]:
    return _collect({executor.submit(_run_apart, *pair, timeout_s): index for index, pair in work.items()})


def run_here(job: Job, bench: Bench | None) -> Outcome:
    """For a job that cannot be sent to another process."""
    with _gpu_to_ourselves(job.site):
        return attempt(job, bench)
