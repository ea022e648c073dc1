"""The command line of a generator: runs a range of seeds in several processes, and sums up their verdicts."""

import argparse
import collections
import contextlib
import signal
import sys
import textwrap
import time
from multiprocessing.connection import wait

from fuzzer.comparing import Failure
from fuzzer.workers import Worker


def _verdicts_of(seeds, args, prepare, verdict):
    """Each seed with its verdicts by target, as they come in."""
    waiting, end = collections.deque(seeds), time.monotonic() + args.seconds
    workers = [Worker(prepare, args.target) for _ in range(min(args.jobs, len(seeds)))]
    while any(each.deadline for each in workers):
        ready = wait([each.pipe for each in workers if each.deadline], timeout=0.5)
        for position, worker in enumerate(workers):
            if not worker.is_due(ready):
                continue
            seed, answer = worker.job, worker.answer()
            if isinstance(answer, str):
                if seed is None:
                    sys.exit("a worker did not start")
                answer = {target: verdict(Failure(target, answer, "the process was lost")) for target in args.target}
            if answer:
                yield seed, answer
            more = waiting and time.monotonic() < end
            # A fault on a GPU leaves the process's context unusable.
            if answer and any(each.failure and each.failure.kind != "wrong result" for each in answer.values()):
                worker.process.kill()
                workers[position] = Worker(prepare, args.target) if more else worker
            elif more:
                worker.give(waiting.popleft(), args.patience)


def _summarize(results, targets, seconds, rows):
    """Print the table, and return whether any program failed."""
    rows = {"fail": lambda verdict: verdict.failure, **rows}
    print(f"\n{f'{len(results)} programs in {seconds:.0f} s':24}" + "".join(f"{each:>16}" for each in targets))
    for name, holds in rows.items():
        counts = (sum(bool(holds(each[target])) for each in results.values()) for target in targets)
        print(f"{name:24}" + "".join(f"{count:9} {count / max(len(results), 1):6.1%}" for count in counts))
    kinds = collections.defaultdict(list)
    for seed, verdicts in sorted(results.items()):
        for failure in filter(None, (each.failure for each in verdicts.values())):
            kinds[failure.target, failure.kind].append((seed, failure.detail))
    for (target, kind), cases in kinds.items():
        print(f"\n{len(cases)} on {target}, {kind}: {' '.join(str(seed) for seed, _ in cases[:20])}")
        print(textwrap.indent(cases[0][1][-900:], "    "))
    return bool(kinds)


def main(description, generate, prepare, verdict, rows, default_target):
    """Run the command line, and return whether any program failed.

    In each worker, `prepare(targets)` gives the function from a seed to its `verdict` by target. A verdict's first
    field is its `failure`. `rows` has, for each line of the closing table, the test of a verdict that it counts.
    """
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", action="append", help=f"may be repeated; {default_target} by default")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100, help="programs")
    parser.add_argument("--seeds", type=int, nargs="+", help="these seeds, in place of --first and --count")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no program after this long")
    parser.add_argument("--patience", type=float, default=60, help="seconds after which a program counts as hung")
    parser.add_argument("--show", type=int, metavar="SEED", help="print this program, and run nothing")
    args = parser.parse_args()
    if args.show is not None:
        return print(generate(args.show), end="")
    args.target = args.target or [default_target]
    seeds = args.seeds or range(args.first, args.first + args.count)
    results, start = {}, time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        for seed, verdicts in _verdicts_of(seeds, args, prepare, verdict):
            results[seed] = verdicts
            for failure in filter(None, (each.failure for each in verdicts.values())):
                print(f"seed {seed} on {failure.target}: {failure.kind}", flush=True)
    return _summarize(results, args.target, time.monotonic() - start, rows)
