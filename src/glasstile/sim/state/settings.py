"""What a user can ask of the simulator, and what it tells an observer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

from glasstile import ir
from glasstile.diagnostics import CompileError, Location
from glasstile.isa.machine import Array


class Default(int):
    """A number that the user did not give."""


class Access(NamedTuple):
    """One execution of one access to shared or global memory.

    In per-thread code `addresses` and `active` have the shape `[..., lane]`: the last axis runs over `threads`, which
    are whole warps, and the others over loop iterations. A tile operation, the iterations of a `T.Parallel`, TMA and
    wgmma have no `threads`. Each active address is the first of `width_bytes`. `launch` counts from 0.
    """

    loc: Location
    stmt: ir.Stmt
    block: tuple[int, int, int]
    buffer: ir.Buffer
    mode: ir.Mode
    threads: Array | None
    addresses: Array
    active: Array
    width_bytes: int
    launch: int = 0


@dataclass(frozen=True)
class Settings:
    """How a program is simulated.

    check         Look for races, overruns and uses of never-written values.
    blocks        Run only these blocks of each launch, each an x or an (x, y, z), with the rest of their clusters.
    seed          Shuffle the order of blocks, of warpgroups and of atomics. By default they go in index order.
    workers       The processes that share a launch's blocks.
    progress      Show a progress bar on stderr.
    step_limit    The steps after which a block counts as endless. A `for` iteration is one, and a `while` one five.
    sm_count      The multiprocessors of the simulated device. They limit how many blocks can wait for each other.
    report_edges  List on stderr the lines that reach past the edge of a global tensor.
    find_nan      Stop at the first line that makes a NaN or an infinity.
    observer      Called for every access to shared or global memory.
    """

    check: bool = True
    blocks: Sequence[int | Sequence[int]] | None = None
    seed: int | None = None
    workers: int = 1
    progress: bool = False
    step_limit: int = 1_000_000
    sm_count: int = Default(4)
    report_edges: bool = False
    find_nan: bool = False
    observer: Callable[[Access], object] | None = None

    def __post_init__(self) -> None:
        for name in ("workers", "step_limit", "sm_count"):
            value = getattr(self, name)
            if not isinstance(value, Integral) or value < 1:
                raise CompileError("option", f"the simulator's `{name}` must be a positive integer, not {value!r}")
        if self.seed is not None and (not isinstance(self.seed, Integral) or self.seed < 0):
            raise CompileError("option", f"the simulator's `seed` must be an integer from 0 up, not {self.seed!r}")
        if self.observer is not None and not callable(self.observer):
            raise CompileError("option", f"the simulator's `observer` must be a function, not {self.observer!r}")
        if self.blocks is not None:
            object.__setattr__(self, "blocks", _block_indices(self.blocks))


def _block_indices(blocks: object) -> tuple[tuple[int, ...], ...]:
    try:
        indices = [(each,) if isinstance(each, Integral) else tuple(each) for each in blocks]  # type: ignore[attr-defined]
    except TypeError:
        indices = [()]
    if not all(1 <= len(index) <= 3 and all(isinstance(each, Integral) for each in index) for index in indices):
        raise CompileError(
            "option",
            f"the simulator's `blocks` must be a list of block indices, not {blocks!r}",
            fix="write `blocks=[0, 5]` or `blocks=[(0, 1), (2, 3)]`",
        )
    return tuple((*map(int, index), 0, 0)[:3] for index in indices)
