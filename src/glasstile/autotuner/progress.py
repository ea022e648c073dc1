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
    dropped = [f"dropped {trial}" for trial in trials if trial.status != "ok"]
    more = len(dropped) - _MOST_LISTED
    return dropped[:_MOST_LISTED] + [f"and {more} more"] * (more > 0)


def summarise(subject: str, best: Trial, trials: Sequence[Trial]) -> None:
    if best.latency is None:
        headline = f"there is no GPU to tune {subject} on, so it takes the first that compiles: {best}"
    else:
        headline = f"tuned {subject} over {len(trials)} configurations: {best}"
        headline += ", which says nothing about a GPU" * (best.latency.clock == "simulator")
    notice("\n  ".join([headline, *dropped_lines(trials)]))
