"""TVM's way to name the indices of threads and blocks. Outside a `T.Kernel`, the bindings make up a launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from glasstile import ir
from glasstile.language.ops import kernel
from glasstile.language.ops.loops import Loop
from glasstile.language.ops.memory import on_host
from glasstile.language.tracer.extents import Extent, distance, to_extent
from glasstile.language.tracer.tracing import Kind, check_limit, current, emit, error, here
from glasstile.language.tracer.values import Value, to_int


class _KernelOfBindings(kernel.Kernel):
    """Its grid and its block grow with each binding, so the threads' indices get their values when it ends."""

    def __init__(self) -> None:
        super().__init__(1, threads=1)
        self.extents: dict[str, Extent] = {}
        self.thread_indices = [ir.Var(f"thread_{axis}") for axis in "xyz"]
        self.__enter__()
        tracer, self.launch.of_bindings = current(), self
        tracer.visible.update(self.thread_indices)
        for var in (ir.THREAD, *ir.BLOCK):
            tracer.ranges.pop(var, None)

    def bind(self, thread: str, extent: Extent) -> Value:
        if distance(self.extents.setdefault(thread, extent), extent) != 0:
            raise error("launch", f"{thread} runs to {self.extents[thread]} in this kernel, not to {extent}")
        grid, threads = ([self.extents.get(f"{owner}Idx.{axis}", 1) for axis in "xyz"] for owner in ("block", "thread"))
        self.launch.grid = tuple(map(ir.as_expr, on_host(tuple(grid), "a grid")))
        self.launch.threads = tuple(to_int(each, "the extent of a thread's index", least=1) for each in threads)
        check_limit(self.launch.thread_count, ir.MAX_THREADS, "threads in a block")
        return Value((self.thread_indices if thread.startswith("thread") else ir.BLOCK)["xyz".index(thread[-1])])

    def end(self) -> None:
        for dim, var in enumerate(self.thread_indices):
            current().insert(self.block, 0, ir.Let(var, kernel.get_thread_binding(dim).expr, loc=here()))
        self.__exit__(None)


class thread_binding(Value, Loop):
    """A thread's or a block's index: as a value, or as a loop or a `with` block that binds it."""

    def __init__(self, start: Any, stop: Any = None, thread: str = "threadIdx.x", annotations: Any = None) -> None:
        start, stop, thread = (0, start, stop) if isinstance(stop, str) else (start, stop, thread)
        start, stop = (0, start) if stop is None else (start, stop)
        owner, _, axis = str(thread).partition(".")
        if owner not in ("threadIdx", "blockIdx") or axis not in ("x", "y", "z"):
            raise error("value", f'`thread` is "threadIdx.x" or one of its kin, not {thread!r}')
        if to_int(start, "the start") != 0:
            raise error("launch", f"{thread} starts from 0, not from {start}")
        self.opened = None if current().launch else _KernelOfBindings()
        if growing := kernel.launch().of_bindings:
            super().__init__(growing.bind(thread, to_extent(stop, "the extent")).expr)
            return
        dim, of_thread = "xyz".index(axis), owner == "threadIdx"
        extent = kernel.get_thread_extent(dim) if of_thread else kernel.get_block_extent(dim)
        if isinstance(extent, int) and to_int(stop, "the extent") != extent:
            raise error("launch", f"{thread} runs from 0 to {extent} in this kernel, not from {start} to {stop}")
        super().__init__((kernel.get_thread_binding if of_thread else kernel.get_block_binding)(dim).expr)

    def open(self, names: Sequence[str]) -> Value:
        self.block = current().open(Kind.BRANCH)
        self.block.certain = True
        return Value(self.expr)

    def close(self) -> None:
        for stmt in current().close(self.block):
            emit(stmt)
        if self.opened:
            self.opened.end()

    def __enter__(self) -> Value:
        return self.open(())

    def __exit__(self, failure: Any, *_: Any) -> None:
        if failure is None:
            self.close()


def launch_thread(thread: str, extent: Any) -> thread_binding:
    return thread_binding(extent, thread=thread)
