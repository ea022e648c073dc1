"""A program, ready to run on NumPy arrays."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.diagnostics import ArgumentError, Location
from glasstile.isa.atomics import GRID_COUNTER
from glasstile.isa.chips import Chip
from glasstile.isa.machine import Array
from glasstile.sim.batches.runner import Batches
from glasstile.sim.checks.jitter import Jitter
from glasstile.sim.engine import control, workers  # noqa: F401 (registers its statements)
from glasstile.sim.engine.code import Builder
from glasstile.sim.engine.kernel_info import KernelInfo
from glasstile.sim.engine.launch import Launch
from glasstile.sim.engine.watch import Edge
from glasstile.sim.instructions import (  # noqa: F401 (as above)
    barriers,
    cluster,
    launches,
    machine,
    parallel,
    printing,
    scale_copies,
    statements,
    tensor_memory,
    warpgroups,
)
from glasstile.sim.state.host_memory import HostMemory
from glasstile.sim.state.settings import Settings
from glasstile.sim.state.storage import BoundBuffer, bind_tensor, with_sizes

_DEFAULTS = Settings()


def _compile(kernel: ir.Kernel, chip: Chip, settings: Settings, jitter: Jitter | None, as_written: bool) -> Builder:
    builder = Builder(KernelInfo(kernel, chip, settings, jitter, as_written))
    builder.checks = launches.checks_ahead_of_wait(kernel) if settings.check else {}
    builder.body(kernel.body)
    if None in builder.checks:
        builder.emit(builder.checks[None])
    builder.emit(lambda strand: strand.block.end(strand, returned=False))
    return builder


@contextmanager
def _progress(shown: bool, name: str, total: int) -> Iterator[Callable[..., object]]:
    """Yields what to call when a cluster has ended, or that many."""
    if not shown:
        yield lambda count=1: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=False) as bar:
        task, every = bar.add_task(name, total=total), max(total // 200, 1)
        yield lambda count=1: bar.update(task, advance=count, refresh=bar.tasks[0].completed % every < count)


def _run_launch(launch: Launch, batches: Batches | None) -> None:
    settings, name, clusters = launch.info.settings, launch.info.kernel.name, launch.clusters()
    if min(settings.workers, len(clusters)) > 1:
        obstacle = workers.obstacle(launch)
        if obstacle is None:
            with _progress(settings.progress, name, len(clusters)) as on_end:
                obstacle = workers.run(launch, clusters, on_end)
        if obstacle is None:
            return
        print(f"glasstile: `{name}` is simulated in one process: {obstacle}", file=sys.stderr)
    with _progress(settings.progress, name, len(clusters)) as on_end:
        if batches is None or not batches.run(launch, on_end):
            launch.run(clusters, on_end)


class Simulator:
    """Compiles `program`, at any stage of lowering, to closures. `edges` is what the last run found, if asked to.

    `as_written` says that no pass has moved or added arithmetic, loops or buffers, which allows more checks.
    """

    def __init__(
        self,
        program: ir.Program,
        chip: Chip,
        settings: Settings = _DEFAULTS,
        jitter: Jitter | None = None,
        as_written: bool = False,
    ) -> None:
        self.program, self.chip, self.settings = program, chip, settings
        self.edges: list[Edge] = []
        compile_kernel = partial(_compile, chip=chip, settings=settings, jitter=jitter, as_written=as_written)
        self._codes = [compile_kernel(kernel) for kernel in program.kernels]
        self._batches = [Batches(code.info, compile_kernel) if as_written else None for code in self._codes]

    def _bind(self, tensors: Sequence[Array], scalars: Mapping[ir.Var, Any]) -> dict[ir.Buffer, BoundBuffer]:
        program = self.program
        undefined = {*program.scratch, *(program.params[position] for position in program.outputs)}
        written = {root for code in self._codes for root in ir.roots_written(*code.info.kernel.body)}
        places, scalars = {}, {**scalars, ir.SM_COUNT: self.settings.sm_count}
        for number, (root, array) in enumerate(zip(program.tensors, tensors, strict=True)):
            if root in written and not array.flags.writeable:
                raise ArgumentError("read_only", f"`{root.name}` is read-only, but the kernel writes it", root.loc)
            marked = root in undefined and self.settings.blocks is None
            places[root] = bind_tensor(with_sizes(root, scalars), array, number, marked)
        if any(GRID_COUNTER in kernel.buffers for kernel in program.kernels):
            places[GRID_COUNTER] = bind_tensor(GRID_COUNTER, np.zeros(1, np.uint32), len(places), marked=False)
        return places

    def run(
        self,
        tensors: Sequence[Array],
        scalars: Mapping[ir.Var, Any],
        after_launch: Callable[[], object] = lambda: None,
        host_memory: HostMemory | None = None,
    ) -> None:
        """Update `tensors`, which are in the order of `program.tensors`, in place, or raise a `KernelFault`."""
        settings, places = self.settings, self._bind(tensors, scalars)
        edges: dict[tuple[Location, str], Edge] = {}
        with np.errstate(all="ignore"):
            in_order = [Launch(number, code, places, scalars, edges) for number, code in enumerate(self._codes)]
            for index in settings.blocks or ():
                if not any(launch.has_block(index) for launch in in_order):  # type: ignore[arg-type]
                    grids = ", ".join(str(launch.grid) for launch in in_order)
                    raise ArgumentError("blocks", f"the simulator is to run block {index}, but the grid is {grids}")
            for launch, batches in zip(in_order, self._batches):
                launch.host_memory, launch.earlier = host_memory, in_order[: launch.number]
                with launch.watching_tensors():
                    _run_launch(launch, batches)
                after_launch()
        self.edges = list(edges.values())
        if settings.report_edges and not any(kernel.per_thread for kernel in self.program.kernels):
            lines = [f"  {edge}" for edge in self.edges] or ["  none"]
            print(
                f"accesses past the edge of a global tensor in `{self.program.name}`:",
                *lines,
                sep="\n",
                file=sys.stderr,
            )
