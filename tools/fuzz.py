"""Compare targets with "sim" on generated programs, and shrink those that disagree.

    python tools/fuzz.py --seeds 0:5000 --jobs 14                each program on one simulated chip, in rotation
    python tools/fuzz.py --seeds 0:300 --jobs 14 --targets cuda  a real GPU, through PyTorch
    python tools/fuzz.py --show 17                               print one program
    python tools/fuzz.py FILE.py ...                             run saved programs again

Each failing program is saved in the folder `--out`, with its failure in a comment. The exit status is 1 if any fails.
For a GPU, the jobs simulate and compile, and one more process launches.
"""

import argparse
import collections
import contextlib
import os
import signal
import sys
import tempfile
import textwrap
import time
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "fuzz"))

from fuzzer import Failure, Outcome, chip_for, compare, generate, shrink
from fuzzer.workers import Worker

import glasstile as gt
from glasstile.runtime import devices

MAIN_CHIPS = ("sim:sm_80", "sim:sm_90a", "sim:gfx942")
REPORTS = 10  # of progress, in one run


class Job(NamedTuple):
    """`case` is a seed or a file. With a `failure`, the job is to shrink it."""

    case: Any
    targets: tuple
    expected: dict | None = None
    failure: Failure | None = None


def source_of(case, args):
    return generate(case, args.crowded) if isinstance(case, int) else case.read_text()


def prepare(args, launches):
    if args.targets != "cuda":
        gt.disable_cache()
    if launches:  # now, so that starting up is not taken for a hang
        import torch

        torch.zeros(1, device="cuda")

    def run(job):
        source = source_of(job.case, args)
        return shrink(source, job.failure, args.shrink) if job.failure else compare(source, *job[1:3])

    return run


class Runner(Worker):
    def __init__(self, args, launches):
        super().__init__(prepare, args, launches)
        self.launches = launches


class Campaign:
    def __init__(self, args, cases):
        self.args, self.total, self.start = args, len(cases), time.monotonic()
        self.on_gpu = args.targets == "cuda"
        given = args.targets and tuple(args.targets.split(","))
        if self.on_gpu:
            given = (f"cuda:{(devices.current('cuda') or sys.exit('there is no NVIDIA GPU')).chip}",)
        jobs = (Job(case, given or ((chip_for(case),) if isinstance(case, int) else MAIN_CHIPS)) for case in cases)
        self.jobs = {False: collections.deque(jobs), True: collections.deque()}  # by whether they launch
        self.counts, self.paths, self.agreeing = (collections.Counter() for _ in range(3))
        self.kinds, self.workers = collections.defaultdict(list), []

    def report(self):
        seconds = time.monotonic() - self.start
        print(f"{self.counts.total()} of {self.total} programs in {seconds:.0f} s: {dict(self.counts)}", flush=True)

    def save(self, case, source, failure, suffix=""):
        self.args.out.mkdir(parents=True, exist_ok=True)
        path = self.args.out / f"{f'seed_{case}' if isinstance(case, int) else case.stem}{suffix}.py"
        notes = f"{failure.target}: {failure.detail}".splitlines()
        path.write_text(source + "".join(f"# {line}\n" for line in notes))
        return path

    def record(self, job, outcome):
        self.paths.update(outcome.paths)
        if self.on_gpu and outcome.agreeing and job.targets != ("cuda",):
            return self.jobs[True].append(Job(job.case, ("cuda",), outcome.expected))
        self.counts["disagree" if outcome.failures else "too large for a chip" if outcome.too_large else "agree"] += 1
        self.agreeing.update(outcome.agreeing)
        if outcome.too_large:
            print(f"{job.case}: needs more shared memory than {' and '.join(outcome.too_large)} has", flush=True)
        for failure in outcome.failures[:1]:
            path = self.save(job.case, source_of(job.case, self.args), failure)
            print(f"{path}: {' '.join(each.target for each in outcome.failures)}: {failure.kind}", flush=True)
            self.kinds[failure.kind].append((job.case, failure.detail))
            if self.args.shrink and failure.target != "worker":
                self.jobs[failure.target == "cuda"].appendleft(Job(job.case, (), failure=failure))
        if self.counts.total() % max(self.total // REPORTS, 10) == 0 and self.counts.total() < self.total:
            self.report()

    def collect(self, worker):
        """Take a worker's answer, or note that there is none. Says whether the worker can go on."""
        job, answer, worker.job = worker.job, worker.answer(), None
        lost = isinstance(answer, str)
        if job is None:
            return not lost or sys.exit("a worker did not start")
        if job.failure:
            if not lost:
                print(f"{self.save(job.case, *answer, '_small')}: shrunk", flush=True)
            return not lost
        if lost:
            answer = Outcome([Failure("worker", answer, f"the process for {job.targets} was lost to a {answer}")])
        self.record(job, answer)
        # A fault on the GPU leaves the process's context unusable.
        return not lost and not (worker.launches and any(each.kind != "wrong result" for each in answer.failures))

    def work(self):
        args, workers = self.args, self.workers
        workers += [Runner(args, launches) for launches in [True] * self.on_gpu + [False] * min(args.jobs, self.total)]
        while time.monotonic() - self.start < args.seconds:
            for worker in workers:
                if worker.deadline is None and self.jobs[worker.launches]:
                    job = self.jobs[worker.launches].popleft()
                    worker.give(job, args.patience + args.shrink * bool(job.failure))
            if not any(self.jobs.values()) and not any(each.job for each in workers):
                return
            ready = wait([each.pipe for each in workers if each.deadline], timeout=0.5)
            for position, worker in enumerate(workers):
                if worker.is_due(ready) and not self.collect(worker):
                    worker.process.kill()
                    workers[position] = Runner(args, worker.launches)

    def run(self):
        """Whether any program failed. Ctrl-C and SIGTERM end the run early, with its summary."""
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            self.work()
        self.report()
        print(f"agree, by target: {dict(self.agreeing.most_common())}")
        print(f"paths taken on Hopper and sm_100a: {dict(self.paths.most_common())}")
        for kind, cases in self.kinds.items():
            print(f"{len(cases):5} {kind}: {' '.join(str(case) for case, _ in cases[:20])}")
            print(f"        {textwrap.shorten(cases[0][1], 300)}")
        sys.stdout.flush()
        for worker in self.workers:
            worker.process.kill()
        return bool(self.kinds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, help="saved programs, in place of seeds")
    parser.add_argument("--seeds", default="0:100", help="START:STOP, or several seeds and ranges with commas")
    parser.add_argument("--targets", help='with commas, where "cuda:CHIP" only assembles; or "cuda" alone, for the GPU')
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--shrink", type=float, default=30, help="seconds for shrinking each failure; 0 for none")
    parser.add_argument("--patience", type=float, default=120, help="seconds after which a program counts as hung")
    parser.add_argument("--crowded", action="store_true", help="more blocks than a GPU runs at once")
    parser.add_argument("--out", type=Path, default=Path("build/fuzz"), help="the folder for failing programs")
    parser.add_argument("--show", type=int, metavar="SEED", help="print this program, and run nothing")
    args = parser.parse_args()
    if args.show is not None:
        return print(generate(args.show, args.crowded), end="")
    ranges = [[int(each) for each in part.split(":")] for part in args.seeds.split(",")]
    seeds = [seed for bounds in ranges for seed in (range(*bounds) if len(bounds) > 1 else bounds)]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:  # how binaries reach the launching process
        os.environ["GLASSTILE_CACHE_DIR"] = cache
        return Campaign(args, args.files or seeds).run()


if __name__ == "__main__":
    sys.exit(main())
