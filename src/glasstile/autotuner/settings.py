"""The options of a search, and its list of configurations."""

from __future__ import annotations

import inspect
import itertools
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, fields
from typing import Any

from glasstile.autotuner.results import Config
from glasstile.diagnostics import CompileError
from glasstile.kernels.compile.options import nearest
from glasstile.profiler.compare import Tolerance
from glasstile.profiler.inputs import TensorSupplyType

# TileLang's keywords that choose among ways of which we have one.
_WITHOUT_EFFECT = (
    *("backend", "cache_input_tensors", "use_pipeline", "enable_grouped_compile"),
    *("group_compile_size", "benchmark_devices", "benchmark_multi_gpu"),
)


@dataclass(frozen=True)
class Settings:
    """docs/tuning.md describes each."""

    warmup: float = 25
    rep: float = 100
    timeout: float = 100
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    supply_prog: Callable[..., Any] | None = None
    ref_prog: Callable[..., Any] | None = None
    manual_check_prog: Callable[..., Any] | None = None
    rtol: float = 0.01
    atol: float | None = None
    max_mismatched_ratio: float | None = None
    skip_check: bool = False
    early_stop: bool = False
    early_stop_factor: float = 2.0
    do_not_specialize: Sequence[str] | None = None
    sizes: Mapping[Any, Any] | None = None
    keep: int | None = None
    workers: int | None = None
    executor: Executor | None = None
    file: str | os.PathLike[str] | None = None

    @staticmethod
    def of(options: Mapping[str, Any]) -> Settings:
        known = [each.name for each in fields(Settings)]
        for name in options.keys() - {*known, *_WITHOUT_EFFECT}:
            raise CompileError("option", f"the autotuner has no option `{name}`", fix=nearest(name, known))
        if hasattr(options.get("executor"), "get_executor"):  # Dask's client, whose own futures are of another kind
            options = {**options, "executor": options["executor"].get_executor()}
        return Settings(**{name: value for name, value in options.items() if name in known})

    def __post_init__(self) -> None:
        for name in ("warmup", "rep", "timeout", "rtol", "atol", "max_mismatched_ratio", "early_stop_factor"):
            value = getattr(self, name)
            if value is not None or name not in ("atol", "max_mismatched_ratio"):
                self._require(name, isinstance(value, int | float) and 0 <= value < math.inf, "a number, zero or more")
        for name in ("supply_prog", "ref_prog", "manual_check_prog"):
            self._require(name, getattr(self, name) is None or callable(getattr(self, name)), "a function")
        self._require("timeout", self.timeout > 0, "more than zero")
        for name in ("keep", "workers"):
            count = getattr(self, name)
            self._require(name, count is None or (type(count) is int and count > 0), "1 or more")
        self._require("executor", isinstance(self.executor, Executor | None), "an executor of `concurrent.futures`")
        self._require("supply_type", isinstance(self.supply_type, TensorSupplyType), "a `TensorSupplyType`")
        self._require("file", isinstance(self.file, str | os.PathLike | None), "a path")
        names = self.do_not_specialize or ()
        are_names = isinstance(names, list | tuple | set) and all(isinstance(each, str) for each in names)
        self._require("do_not_specialize", are_names, "a list of parameters' names")
        self.size_points()

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise CompileError("option", f"`{name}` must be {wanted}, not {getattr(self, name)!r}")

    def size_points(self) -> list[dict[str, int]]:
        """Every combination of the representative values, from the smallest up."""
        wanted = 'a mapping from sizes to positive integers, such as {"m": [16, 256]}'
        self._require("sizes", isinstance(self.sizes, Mapping | None), wanted)
        axes = {}
        for size, given in (self.sizes or {}).items():
            values: list[Any] = list(given) if isinstance(given, Iterable) else [given]
            are_counts = all(isinstance(each, numbers.Integral) and int(each) > 0 for each in values)
            self._require("sizes", are_counts and bool(values), wanted)
            axes[str(getattr(size, "name", size))] = sorted({int(each) for each in values})
        return _combinations(axes)

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance(self.rtol, self.atol, self.max_mismatched_ratio)

    @property
    def reference(self) -> Callable[..., Any] | None:
        return None if self.skip_check else self.ref_prog


def _combinations(axes: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(axes, values)) for values in itertools.product(*axes.values())]


def list_configs(configs: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> list[Config]:
    """A function is given the kernel's arguments if it can take them. A mapping to lists stands for their product."""
    if callable(configs):
        try:
            inspect.signature(configs).bind(*args, **keywords)
        except TypeError:
            args, keywords = (), {}
        configs = configs(*args, **keywords)
    if isinstance(configs, Mapping) and all(isinstance(each, list | tuple | range) for each in configs.values()):
        configs = _combinations(configs)
    listed = list(configs) if isinstance(configs, Iterable) else []
    if not listed or not all(isinstance(each, Mapping) for each in listed):
        message = f"`configs` must give one or more mappings from parameters to values, not {configs!r}"
        raise CompileError("option", message, fix='write `configs=[{"tile": 64}, {"tile": 128}]`')
    return [dict(each) for each in listed]
