"""Without a reference, candidates that ran on the same inputs are compared with each other.

A majority decides nothing: tile sizes that do not divide a length often make the same mistake together.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glasstile.autotuner.results import Config, show
from glasstile.autotuner.trial import POISON_BYTE, Bench
from glasstile.diagnostics import CompileError, Location
from glasstile.profiler import compare
from glasstile.runtime.signature import Signature


@dataclass(frozen=True, eq=False)
class _Group:
    """Candidates that agree. Only the first one's results are kept."""

    indices: list[int]
    signature: Signature
    bench: Bench
    results: Mapping[str, NDArray[Any]]

    def unwritten(self, name: str) -> NDArray[np.bool_]:
        """A flat mask of the elements that hold the bits which they started with."""
        bits = f"u{self.results[name].itemsize}"
        now = self.results[name].reshape(-1).view(bits)
        at = compare.updated_arguments(self.signature).get(name)
        if at is None:
            return np.isnan(self.results[name].reshape(-1)) | (
                now == np.full(now.itemsize, POISON_BYTE, "u1").view(bits)
            )
        return now == self.bench.inputs.arguments()[at].reshape(-1).view(bits)


class Agreement:
    def __init__(self, configs: Sequence[Config], tolerance: compare.Tolerance) -> None:
        self._configs = configs
        self._tolerance = replace(tolerance, rounded_share=1)  # neither side is exact, and they sum in different orders
        self._groups: dict[str, list[_Group]] = {}  # by the token of their inputs

    def add(self, index: int, signature: Signature, bench: Bench, results: Mapping[str, NDArray[Any]]) -> None:
        groups, new = self._groups.setdefault(bench.token, []), _Group([index], signature, bench, results)
        same = next((each for each in groups if not self._difference(new, each)), None)
        groups.append(new) if same is None else same.indices.append(index)

    @property
    def is_unanimous(self) -> bool:
        return all(len(groups) == 1 for groups in self._groups.values())

    def _name(self, group: _Group) -> str:
        return show(self._configs[group.indices[0]])

    def _difference(self, one: _Group, other: _Group) -> str | None:
        problems = (
            self._tolerance.problem(name, one.results[name], other.results[name], f"those with {self._name(other)}")
            for name in _comparable(one, other)
        )
        return next(filter(None, problems), None)

    def _omission(self, one: _Group, other: _Group) -> str | None:
        """What `one` leaves unwritten, if `other` writes it, and they differ in nothing that `other` leaves out."""
        found = None
        for name in _comparable(one, other):
            differing = self._tolerance.misses(one.results[name], other.results[name])[1]
            if not differing.any():
                continue
            mine, theirs = (np.count_nonzero(differing & each.unwritten(name)) for each in (one, other))
            if theirs:
                return None
            is_by_chance = one.results[name].dtype.kind in "iub" and mine < np.count_nonzero(differing)
            if mine and not is_by_chance:
                found = f"it leaves {mine} of the {differing.size} elements of `{name}` unwritten or NaN"
        return found and f"{found}, unlike {self._name(other)}"

    def dropped(self, subject: str, where: Location) -> dict[int, str]:
        """The reason for each candidate that is wrong. Raises if they differ and nothing tells which are right."""
        reasons: dict[int, str] = {}
        for groups in self._groups.values():
            whole = []
            for group in sorted(groups, key=lambda each: min(each.indices)):
                omissions = (self._omission(group, other) for other in groups if other is not group)
                if omission := next(filter(None, omissions), None):
                    reasons |= dict.fromkeys(group.indices, omission)
                else:
                    whole.append(group)
            if differences := [self._difference(each, whole[0]) or "its results differ" for each in whole[1:]]:
                message = f"the configurations of {subject} give different results, so at least one is wrong"
                notes = [f"with {self._name(each)}, {text}" for each, text in zip(whole[1:4], differences)]
                fix = "give `ref_prog` to tell which are right, or `skip_check=True` if they are meant to differ"
                raise CompileError("tuning", message, where, notes=notes, fix=fix)
        return reasons


def _comparable(one: _Group, other: _Group) -> list[str]:
    """A result whose shape or type follows the configuration, as working space may, has no counterpart."""
    pairs = ((name, mine, other.results.get(name)) for name, mine in one.results.items())
    return [name for name, a, b in pairs if b is not None and (a.shape, a.dtype) == (b.shape, b.dtype)]
