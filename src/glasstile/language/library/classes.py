"""Classes whose methods hold statements, and the tile schedulers that are written so."""

from __future__ import annotations

from types import FunctionType
from typing import Any

from glasstile import ir
from glasstile.language.frontend.function import macro
from glasstile.language.ops import maths
from glasstile.language.ops.memory import alloc_var
from glasstile.language.tracer.buffers import Variable
from glasstile.language.tracer.tracing import active, error
from glasstile.language.tracer.values import Value


class _Method(macro):
    """A macro while a function is traced, and a plain method at other times."""

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return (super().__call__ if active() else self.__wrapped__)(*args, **keywords)  # type: ignore[attr-defined]


def meta_class(cls: type) -> type:
    """Make each method of a class a macro, but for the special ones such as `__init__`."""
    for name, method in list(vars(cls).items()):
        if isinstance(method, FunctionType) and not name.startswith("__"):
            setattr(cls, name, _Method(method))
    return cls


class BaseTileScheduler:
    """Visits tiles by a linear index. A subclass sets `_total_tiles`, and defines `update_current_idx`."""

    def __init__(self, stateful: bool = True, name: str | None = None) -> None:
        self._total_tiles: Any = 0
        self._name, self._stateful = name or "tile", stateful
        if stateful:
            self._m_idx, self._n_idx = self._variable("m_idx"), self._variable("n_idx")
            self._linear_idx, self._current_iter = self._variable("linear_idx"), self._variable("current_iter")

    def _variable(self, name: str) -> Variable:
        variable = alloc_var("int32")
        variable.handle.take_name(f"{self._name}_{name}")
        return variable

    def _state(self, name: str) -> Any:
        if not self._stateful:
            raise error("type", "this scheduler keeps no state", "use `coord(tile)`, or pass `stateful=True`")
        return getattr(self, f"_{name}")

    m_idx = property(lambda self: +self._state("m_idx"))
    n_idx = property(lambda self: +self._state("n_idx"))
    linear_idx = property(lambda self: +self._state("linear_idx"))
    current_iter = property(lambda self: +self._state("current_iter"))

    def update_current_idx(self, linear_idx: Any) -> None:
        raise error("type", f"`{type(self).__name__}` must define `update_current_idx`")

    def _move_to(self, linear_idx: Any, iteration: Any) -> None:
        self._state("linear_idx").store(linear_idx)
        self._state("current_iter").store(iteration)
        self.update_current_idx(self.linear_idx)

    def init(self, linear_init: Any) -> None:
        self._move_to(linear_init, 0)

    def next_tile(self, step: Any) -> None:
        self._move_to(self.linear_idx + step, self.current_iter + 1)

    def valid(self) -> Any:
        return self.linear_idx < self._total_tiles


class PersistentTileScheduler(BaseTileScheduler):
    """Each of `num_workers` takes every `num_workers`-th tile, in panels that are `swizzle_size` wide.

    With `column_major`, a panel runs down all the rows. A worker is a cluster, and `m_idx` counts clusters of rows.
    """

    def __init__(
        self,
        num_m_tiles: Any,
        num_n_tiles: Any,
        num_workers: Any = None,
        swizzle_size: Any = 1,
        column_major: bool = True,
        cluster_size: int = 1,
        stateful: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(stateful, name)
        self.num_workers = Value(ir.SM_COUNT) // cluster_size if num_workers is None else num_workers
        self.swizzle_size, self.cluster_size = swizzle_size, cluster_size
        self._order = 1 if column_major else -1
        self._length, self._breadth = (maths.ceildiv(num_m_tiles, cluster_size), num_n_tiles)[:: self._order]
        self._total_tiles = self._length * self._breadth

    def coord(self, tile_id: Any) -> tuple[Any, ...]:
        """The row and the column of a tile. An index past the end gives a harmless pair."""
        panel, within = divmod(tile_id, self._length * self.swizzle_size)
        first = panel * self.swizzle_size
        along, across = divmod(within, maths.clamp(self._breadth - first, 1, self.swizzle_size))
        return (along, first + across)[:: self._order]

    def update_current_idx(self, linear_idx: Any) -> None:
        for name, value in zip(("m_idx", "n_idx"), self.coord(linear_idx)):
            self._state(name).store(value)

    def init(self, worker_id: Any) -> None:
        super().init(worker_id)

    def next_tile(self, step: Any = None) -> None:
        super().next_tile(self.num_workers if step is None else step)
