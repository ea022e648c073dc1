"""Hold `kernel.predict` against times that were measured. It needs no GPU.

    python benchmarks/predictions.py race.jsonl times.jsonl

The files come from `race.py --json` and from `time_predicted.py`, at the same commit as this checkout, and name their
card. A race's contenders that are sets of options are reported apart.
"""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import ml_dtypes
import numpy as np
import time_predicted
from contender import FAST_MATH, Contender, options_in

import glasstile as gt
from glasstile.isa.cards import CARDS

TARGET = "sim:sm_90a"
SIZES = {
    "attention causal dynamic 8x1500 d128": {"batch": 8, "length": 1500},
    "product dynamic 3000x5120x5120": {"m": 3000, "n": 5120, "k": 5120},
    "stream gate dynamic 8191x14336": {"m": 8191},
}


def arguments(row, kernel):
    """Only the experts' rows depend on data. They are drawn as the race draws them."""
    if "experts" not in row:
        return ()
    a, b, _, c = (np.zeros(param.dims, ml_dtypes.bfloat16) for param in kernel.program.params)
    ends = np.sort(np.random.default_rng(0).integers(len(a) // 16, size=len(b), dtype=np.int32)) * 16
    ends[-1] = len(a)
    return a, b, ends, c


def card_of(name):
    return next(card for card in CARDS if card in name)


def rows(paths):
    """Yield each row's group, its name, its card, and its tilings' kernels with their times."""
    racer, card = Contender("glasstile", TARGET, []), None
    for record in (json.loads(line) for path in paths for line in Path(path).read_text("utf-8").splitlines()):
        card = card_of(record["card"]) if "card" in record else card
        if record.get("suite") in ("everyday", "examples"):
            row = record["workload"]
            for name, result in record["contenders"].items():
                if ((options := options_in(name)) or name == "glasstile") and "tilings_us" in result:
                    programs = enumerate(racer.harness.WORKLOADS[row]().programs)
                    timed = [each() for at, each in programs if str(at) not in result.get("refused", ())]
                    kernels = [gt.compile(each, target=TARGET, pass_configs=FAST_MATH | options) for each in timed]
                    yield record["suite"] + f" with {name}" * bool(options), row, card, kernels, result["tilings_us"]
        elif row := record.get("row"):
            kernels = [time_predicted.compiled(row, at, TARGET) for at in range(len(record["us"]))]
            yield "unseen" if row in time_predicted.UNSEEN else "planted", row, card, kernels, record["us"]


def main():
    errors, losses = defaultdict(list), defaultdict(list)
    for group, row, card, kernels, times in rows(sys.argv[1:]):
        sizes = SIZES.get(row, {})
        predicted = [each.predict(*arguments(row, each), **sizes, device=card).microseconds for each in kernels]
        errors[group] += [abs(guess / time - 1) for guess, time in zip(predicted, times, strict=True)]
        losses[group].append(times[predicted.index(min(predicted))] / min(times))
        cells = "  ".join(f"{time:7.1f} us {guess / time - 1:+5.0%}" for guess, time in zip(predicted, times))
        first = [each.code for each in kernels[0].explain(device=card)][:1] if group == "planted" else []
        print(f"{row:40} {losses[group][-1]:.2f}  {cells}", *first, flush=True)
    for group, each in errors.items():
        median, ninetieth = np.percentile(each, [50, 90])
        loss = statistics.geometric_mean(losses[group]) - 1
        print(
            f"{group}: {len(each)} tilings, median error {median:.1%}, 90% within {ninetieth:.0%}, winner +{loss:.1%}"
        )


if __name__ == "__main__":
    main()
