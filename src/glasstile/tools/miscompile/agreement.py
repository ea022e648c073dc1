"""Whether a result is one that the program allows, though its bits differ from those of `"sim"`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from glasstile.isa import scalar
from glasstile.isa.machine import Array

_MARGIN = 2  # times the furthest that a sample has moved an element
_TIPPED_SHARE = 0.01  # of a tensor. A wrong rounding mode moves half of the elements


class Sample(NamedTuple):
    """The tensors after another legal run. What another order of the threads changes may be anything."""

    tensors: Sequence[Array]
    is_reordered: bool = False


class Difference(NamedTuple):
    """The first wrong element of the `number`th tensor, how many are wrong, and how far that one may be off."""

    number: int
    at: tuple[int, ...]
    wrong: int
    allowed: float


def _distance(a: Array, b: Array) -> Array:
    """Zero between two NaNs, and infinite between a NaN or an infinity and anything else."""
    if not scalar.dtype_of(a).is_float:
        return np.where(a == b, 0.0, np.maximum(abs(a.astype(np.float64) - b.astype(np.float64)), 1))
    a, b = a.astype(np.float64), b.astype(np.float64)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0.0, np.nan_to_num(abs(a - b), nan=np.inf, posinf=np.inf))


def _only_tipped(want: Array, got: Array, wrong: Array) -> bool:
    """Whether just a few elements differ, each by one step of its type. No set of samples tips every last rounding."""
    if not scalar.dtype_of(want).is_float or wrong.sum() > max(wrong.size * _TIPPED_SHARE, 1):
        return False
    a, b = (each[wrong].view(f"i{each.itemsize}").astype(np.int64) for each in (want, got))
    return bool((abs(a - b) == 1).all())


class Agreement:
    """Each element may be as far off as `samples` show that it can be. They are drawn only while one is further off."""

    def __init__(
        self, expected: Sequence[Array], samples: Callable[[], Iterator[Sample]], rtol: float, atol: float
    ) -> None:
        self.expected, self._samples, self._rtol, self._atol = expected, samples(), rtol, atol
        self._spreads: dict[int, Array] = {}

    def _draw(self) -> bool:
        sample = next(self._samples, None)
        for number, (want, got) in enumerate(zip(self.expected, sample.tensors if sample else ())):
            if (distance := _distance(want, got)).any():
                # An integer that rounding can change, such as the index of a maximum, has no neighbours.
                if (sample and sample.is_reordered) or not scalar.dtype_of(want).is_float:
                    distance[distance > 0] = np.inf
                self._spreads[number] = np.maximum(self._spreads.get(number, 0.0), distance)
        return sample is not None

    def _allowed(self, number: int) -> Array:
        size = np.nan_to_num(abs(self.expected[number].astype(np.float64)), posinf=0.0)
        return _MARGIN * self._spreads.get(number, 0.0) + self._atol + self._rtol * size

    def difference(self, found: Sequence[Array]) -> Difference | None:
        with np.errstate(all="ignore"):
            for number, (want, got) in enumerate(zip(self.expected, found)):
                if want.tobytes() == got.tobytes():
                    continue
                distance = _distance(want, got)
                while (wrong := distance > (allowed := self._allowed(number))).any():
                    if number in self._spreads and _only_tipped(want, got, wrong):
                        break
                    if not self._draw():
                        at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
                        return Difference(number, at, int(wrong.sum()), float(np.asarray(allowed)[at]))
        return None
