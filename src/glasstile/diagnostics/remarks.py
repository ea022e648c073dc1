"""What the compiler chose or gave up on, and why."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from glasstile.diagnostics.frozen import frozen
from glasstile.diagnostics.location import NOWHERE, Location


@frozen
class Remark:
    """`topic` names the decision, and `code` its outcome, as a word that stays the same between releases.

    `slow` marks a fallback, or an optimisation that was wanted and not applied, and nothing that costs no time.
    """

    topic: str
    code: str
    message: str
    locations: tuple[Location, ...] = ()
    slow: bool = False

    def __str__(self) -> str:
        places = ", ".join(map(str, self.locations))
        return f"{'slow' if self.slow else 'remark'}[{self.topic}]: {self.message}" + (f" ({places})" if places else "")


_collected: ContextVar[list[Remark] | None] = ContextVar("remarks", default=None)


def remark(topic: str, code: str, message: str, *locations: Location, slow: bool = False) -> None:
    """Leave a remark with whoever is collecting them. A repeated remark is kept once."""
    remarks = _collected.get()
    entry = Remark(topic, code, message, tuple(dict.fromkeys(where for where in locations if where != NOWHERE)), slow)
    if remarks is not None and entry not in remarks:
        remarks.append(entry)


def repeat_remarks(remarks: Iterable[Remark]) -> None:
    """Pass on what was collected from an attempt that is kept."""
    for each in remarks:
        remark(each.topic, each.code, each.message, *each.locations, slow=each.slow)


@contextmanager
def collect_remarks() -> Iterator[list[Remark]]:
    remarks: list[Remark] = []
    token = _collected.set(remarks)
    try:
        yield remarks
    finally:
        _collected.reset(token)
