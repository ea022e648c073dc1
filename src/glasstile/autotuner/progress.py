"""What the user sees of a search: bars in a terminal or a notebook, and a summary on stderr everywhere."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from glasstile.autotuner.results import Trial
from glasstile.diagnostics.notices import notice

_MOST_LISTED = 12


@contextmanager
def bars(titles: Sequence[str], total: int) -> Iterator[list[Callable[[], None]]]:
    """For each title, a function that advances its bar by one."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(file=None if "ipykernel" in sys.modules else sys.stderr, stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    is_watched = console.is_terminal or console.is_jupyter
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not is_watched) as progress:
        yield [partial(progress.advance, progress.add_task(title, total=total)) for title in titles]


def dropped_lines(trials: Sequence[Trial]) -> list[str]:
    dropped = [f"dropped {trial}" for trial in trials if trial.status not in ("ok", "pruned")]
    more = len(dropped) - _MOST_LISTED
    return dropped[:_MOST_LISTED] + [f"and {more} more"] * (more > 0)


def summarise(subject: str, best: Trial, trials: Sequence[Trial], unpredicted: str) -> None:
    """`unpredicted` says why the winner has no prediction, if one was asked for."""
    searched, pruned = f"{subject} over {len(trials)} configurations", sum(each.status == "pruned" for each in trials)
    if best.latency is not None and best.latency.clock == "gpu":
        headline = f"tuned {searched}{f', of which {pruned} were pruned by their predictions' * bool(pruned)}: {best}"
    elif best.prediction:
        headline = f"took the predicted winner of {searched}, which was not timed on a GPU: {best}"
    elif best.latency is None:
        headline = f"took the first that compiles of {searched}: {best}"
    else:
        headline = f"tuned {searched}: {best}, which says nothing about a GPU"
    notes = (
        best.prediction.caveats if best.prediction else [f"no time was predicted: {unpredicted}"] * bool(unpredicted)
    )
    notice("\n  ".join([headline, *notes, *dropped_lines(trials)]))
