"""The quick frozen classes behave as the standard library's do."""

import pickle
from dataclasses import FrozenInstanceError, dataclass, field, replace

import pytest

from glasstile.diagnostics.frozen import frozen, frozen_by_identity


def classes(decorate):
    @decorate
    class Base:
        label: str = field(default="", kw_only=True, compare=False)

    @decorate
    class Pair(Base):
        first: int
        rest: tuple = field(default_factory=tuple, repr=False)

        def __post_init__(self):
            if self.first < 0:
                raise ValueError(self.first)

    return Base, Pair


@frozen
class Single:
    value: int


def observed(decorate):
    base, pair = classes(decorate)
    made = [base(), base(label="a"), pair(1), pair(1, label="a"), pair(1, (2,)), replace(pair(1), first=2)]
    for call in (pair, lambda: pair(1, (), "a"), lambda: pair(1, other=2), lambda: pair(-1)):
        with pytest.raises((TypeError, ValueError)):
            call()
    for change in (lambda: setattr(made[2], "first", 2), lambda: delattr(made[2], "first")):
        with pytest.raises(FrozenInstanceError):
            change()
    return list(map(repr, made)), [a == b for a in made for b in made], len(set(made)), pair.__match_args__


def test_like_dataclasses():
    assert observed(frozen) == observed(dataclass(frozen=True))
    assert observed(frozen_by_identity) == observed(dataclass(frozen=True, eq=False))
    assert pickle.loads(pickle.dumps(Single(3))) == Single(3) != 3
