"""Time kernels on a GPU beside the vendor's libraries, as compiled by glasstile and by other contenders.

    python benchmarks/race.py                                   the examples and the everyday kernels
    python benchmarks/race.py --suite everyday attention        only rows whose names hold one of these words
    python benchmarks/race.py --against ../old --against tilelang --json results.jsonl

The suites are the examples, everyday kernels as people first write them, and specialists: both against hand-written
libraries. A contender is `tilelang`, which compiles the same source; `triton`, which has kernels of its own; the
folder of another checkout of glasstile; or options for this one, as in `gt.stream_k=True,gt.multicast=False`.

Each row has a few tilings, which all compile first and are checked against the peer's result. Each contender's
fastest is then timed in turn with the others' and with the peers, on random data, with L2 flushed before every launch.
A time is the median of the rounds. A ratio is the best peer's time over the contender's, so above 1 is faster.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
from pathlib import Path

from contender import SUITES, ask, options_in

PROCESSES = multiprocessing.get_context("spawn")
COMPILE_SHARES = {"tilelang": 3, "triton": 0}  # of the processes, beside 1 for a glasstile


class Entrant:
    """A contender's processes: some that compile into its cache, and one that launches."""

    def __init__(self, name, jobs, args):
        self.name, self.args, self.settings = name, args, (name, args.target, tuple(args.also))
        self.launcher, self.compiles = PROCESSES.Pool(1), {}
        self.compilers = PROCESSES.Pool(jobs) if jobs else None
        for _ in range(jobs):  # so that they import now
            self.compilers.apply_async(ask, (self.settings, "rows"))

    def start(self, method, *args):
        return self.launcher.apply_async(ask, (self.settings, method, *args))

    def call(self, method, *args):
        return self.start(method, *args).get(self.args.patience)

    def compile(self, row, count):
        tasks = ((self.settings, "fill_cache", row, tiling) for tiling in range(count if self.compilers else 0))
        self.compiles[row] = [self.compilers.apply_async(ask, task) for task in tasks]

    def restart(self):
        """A fault or a hang on the GPU leaves the process's context unusable."""
        self.launcher.terminate()
        self.launcher = PROCESSES.Pool(1)

    def stop(self):
        for pool in filter(None, (self.launcher, self.compilers)):
            pool.terminate()


def race(row, entrants, args):
    """The times of the peers, and each contender's result. One that fails has an "error", and drops out."""
    results, running, checks, peers = {each.name: {} for each in entrants}, list(entrants), {}, {}

    @contextlib.contextmanager
    def attempt(entrant):
        try:
            yield results[entrant.name]
        except Exception as error:
            results[entrant.name]["error"] = repr(error)[-300:]
            running.remove(entrant)
            if not isinstance(error, AssertionError | ImportError):
                entrant.restart()

    for entrant in entrants:
        with attempt(entrant) as result:
            built = [each.get(args.patience) for each in entrant.compiles[row]]
            tilings = [position for position, each in enumerate(built) if not isinstance(each, str)]
            if refused := {position: each for position, each in enumerate(built) if position not in tilings}:
                result["refused"] = refused
            assert tilings or not built, "every tiling was refused"
            result["compile_s"] = [built[each] for each in tilings]
            checks[entrant] = entrant.start("prepare", row, tilings)
    for entrant in list(running):  # every check ends before any timing starts
        with attempt(entrant):
            checks[entrant] = checks[entrant].get(args.patience)
            if not checks[entrant][0]:
                running.remove(entrant)
    for entrant in list(running):
        with attempt(entrant) as result:
            tilings = range(checks[entrant][0])
            # There and back, since the first meets a cooler card.
            times = [entrant.call("time", each, args.milliseconds / 2) for each in (*tilings, *reversed(tilings))]
            result["tilings_us"] = [round((times[each] + times[-1 - each]) / 2, 1) for each in tilings]
            result["rounds_us"] = []
    for turn in range(args.rounds):
        for entrant in running[:: -1 if turn % 2 else 1]:
            with attempt(entrant) as result:
                best = result["tilings_us"].index(min(result["tilings_us"]))
                result["rounds_us"].append(round(entrant.call("time", best, args.milliseconds), 2))
        for entrant in running[:1]:
            with attempt(entrant):
                for peer in checks[entrant][1]:
                    peers.setdefault(peer, []).append(entrant.call("time", peer, args.milliseconds))
    peers = {name: round(statistics.median(times), 2) for name, times in peers.items()}
    for result in (results[each.name] for each in running):
        result["us"] = statistics.median(result["rounds_us"])
        result["ratio"] = round(min(peers.values()) / result["us"], 3)
    return {"peers_us": peers, "contenders": results}


def show(row, outcome):
    time, peer = min(((time, name) for name, time in outcome["peers_us"].items()), default=(0, ""))
    results = outcome["contenders"]
    cells = (f"{each['ratio']:.3f}" if "ratio" in each else "error" * ("error" in each) for each in results.values())
    print(f"{row:40}{peer:>19}{time:9.1f}" + "".join(f"{cell:>11}" for cell in cells))
    for name, result in results.items():
        for tiling, why in result.get("refused", {}).items():
            print(f"    {name} refused tiling {tiling}: {why}")
        if "error" in result:
            print(f"    {name}: {result['error']}")
    sys.stdout.flush()


def run(entrants, args, record):
    """Return whether glasstile failed in any row."""
    rows = {
        row: about
        for row, about in entrants[0].call("rows").items()
        if about[0] in args.suite and any(word in row for word in args.words or [""])
    }
    if not rows:
        sys.exit(f"no row of {' or '.join(args.suite)} has one of those words in its name")
    for row, (_, count) in rows.items():
        for entrant in entrants:
            entrant.compile(row, count)
    about = {}
    for entrant in list(entrants):
        try:
            about[entrant.name] = entrant.call("describe")
        except Exception as error:
            if entrant.name == "glasstile":
                raise
            print(f"{entrant.name} does not start, and is left out: {error!r}")
            entrant.stop()
            entrants.remove(entrant)
    versions = {name: each["version"] for name, each in about.items()}
    record({"card": about["glasstile"]["card"], "torch": about["glasstile"]["torch"], "versions": versions})
    names = "".join(f"{Path(each.name).name[-10:]:>11}" for each in entrants)
    print(f"{about['glasstile']['card']:40}{'best peer':>19}{'us':>9}{names}")
    for each in (each for entrant in entrants for row in rows for each in entrant.compiles[row]):
        each.wait(args.patience)  # a busy host launches late, and that time would count as the kernel's
    failed = False
    for row, (suite, _) in rows.items():
        outcome = race(row, entrants, args)
        record({"workload": row, "suite": suite, **outcome})
        show(row, outcome)
        failed |= "error" in outcome["contenders"]["glasstile"]
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="run only the rows whose names hold one of these")
    parser.add_argument("--suite", action="append", choices=SUITES, help="may be repeated")
    parser.add_argument("--against", action="append", default=[], metavar="CONTENDER", help="may be repeated")
    parser.add_argument("--json", type=Path, default=os.devnull, help="write a line for each row, as it ends")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--milliseconds", type=float, default=25, help="of launches, for each time")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 16), help="processes that compile")
    parser.add_argument("--patience", type=float, default=60, help="seconds after which a step counts as hung")
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--also", action="append", default=[], metavar="FILE.py", help="more everyday workloads")
    args = parser.parse_intermixed_args()
    args.suite = args.suite or ["examples", "everyday"]
    for name in args.against:
        if name not in COMPILE_SHARES and not options_in(name) and not (Path(name) / "src" / "glasstile").is_dir():
            parser.error(f"{name} is not tilelang, triton, options, or a folder that holds src/glasstile")
    shares = {name: COMPILE_SHARES.get(name, 1) for name in ("glasstile", *args.against)}
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        for name in ("GLASSTILE_CACHE_DIR", "TILELANG_CACHE_DIR"):
            os.environ.setdefault(name, str(Path(cache, name)))
        entrants = []
        for name, share in shares.items():
            entrants.append(Entrant(name, -(-args.jobs * share // sum(shares.values())), args))
            stack.callback(entrants[-1].stop)
        file = stack.enter_context(open(args.json, "w", encoding="utf-8"))
        return run(entrants, args, lambda line: print(json.dumps(line), file=file, flush=True))


if __name__ == "__main__":
    sys.exit(main())
