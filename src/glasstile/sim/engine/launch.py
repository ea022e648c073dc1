"""One launch. Clusters run one after another, and several are resident only while they wait for each other."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.diagnostics import ArgumentError, KernelFault, Location
from glasstile.isa import scalar
from glasstile.isa.machine import Array
from glasstile.sim.checks.races import Shadow
from glasstile.sim.engine.cluster import Cluster, deadlock
from glasstile.sim.engine.code import Builder
from glasstile.sim.engine.strand import Strand
from glasstile.sim.engine.taints import AnyOrigin
from glasstile.sim.engine.watch import Edge
from glasstile.sim.state.host_memory import HostMemory
from glasstile.sim.state.storage import (
    ADDRESS_SPACE_BITS,
    FIRST_ADDRESS,
    WRITTEN,
    BoundBuffer,
    RaceChecker,
    Storage,
    overlapping,
    shadow_bytes,
    with_sizes,
)

_NULL_PAGE_BYTES = 1 << 16  # no allocation starts below this


def _value_of(expr: ir.Expr, env: Mapping[Any, Any]) -> Any:
    """Evaluate an expression over the program's scalars."""
    if isinstance(expr, ir.Op):
        return scalar.meaning(expr)(*(_value_of(arg, env) for arg in expr.args))
    return expr.dtype.numpy.type(expr.value) if isinstance(expr, ir.Const) else env[expr]


def _foreign_address(strand: Strand, addresses: Any, lanes: Any) -> KernelFault:
    everywhere = np.broadcast_to(addresses, strand.shape)
    address = int(everywhere.flat[0 if lanes is None else np.broadcast_to(lanes, strand.shape).argmax()])
    if _NULL_PAGE_BYTES <= address < FIRST_ADDRESS // 2:
        return strand.fault(
            "out_of_bounds",
            f"the pointer {address:#x} leads into no writable NumPy array or PyTorch tensor on the host",
            lanes,
            notes=["the simulator follows a table of pointers only in a plain call of the kernel, in one process"],
            fix="keep the arrays alive and on the CPU, and stay inside them",
        )
    fix = "compute the pointer from the address of an element of one of the kernel's tensors"
    return strand.fault("out_of_bounds", f"the global address {address:#x} lies in no tensor", lanes, fix=fix)


class Launch:
    """The program's `number`th launch. `tensors` are the places of the program's global roots, in order.

    changes    Counts writes to shared and global memory, so that a loop that polls can sleep until the next.
    mailboxes  What has been released through each atomic variable.
    origins    The reads of never-written elements; a taint is a position here, from 1.
    written    The storages that this launch may write, and those that overlap them.
    """

    def __init__(
        self,
        number: int,
        code: Builder,
        tensors: Mapping[ir.Buffer, BoundBuffer],
        scalars: Mapping[ir.Var, Any],
        edges: dict[tuple[Location, str], Edge],
    ) -> None:
        self.number, self.code, self.info, self.edges = number, code, code.info, edges
        kernel, settings = self.info.kernel, self.info.settings
        self.env: dict[Any, Any] = {
            var: var.dtype.numpy.type(ir.representable(value, var.dtype)) for var, value in scalars.items()
        }
        self.env |= {ir.SM_COUNT: np.int32(settings.sm_count), ir.WARP_SIZE: np.int32(self.info.chip.warp_size)}
        self.sizes = {var: int(value) for var, value in self.env.items() if not var.dtype.is_float}
        self.env |= {each.var: np.uint64(number) for number, each in enumerate(kernel.tensor_maps)}
        width, height, depth = (max(int(_value_of(extent, self.env)), 0) for extent in kernel.grid)
        self.grid = width, height, depth
        self.env[ir.GRID_BLOCKS] = np.uint32(math.prod(self.grid) % 2**32)
        self._arguments = tensors, scalars
        self._tensors = list(tensors.values())
        used = (*kernel.buffers, *(each.buffer for each in kernel.tensor_maps))
        self.places = {each: self._view(each, tensors[each.root]) for each in used if each.scope is ir.Scope.GLOBAL}
        self.tensor_map_places: dict[int, BoundBuffer] = {}
        self.boxes: dict[object, dict[tuple[int, ...], Any]] = {}  # where regions of tensors have been found to lie
        self.random = None if settings.seed is None else np.random.default_rng(settings.seed)
        self.host_memory: HostMemory | None = None  # set where pointers into it may be followed
        self.earlier: Sequence[Launch] = ()  # of this call
        self.changes = self._started = 0
        self._queue: Any = ()  # the numbers of the clusters to run
        self.mailboxes: dict[tuple[RaceChecker | None, int], dict[int, Array]] = {}
        self.origins: list[AnyOrigin] = []
        self._taints: dict[tuple[Location, str], int] = {}
        self._some_missed_the_grid_barrier = False
        self._targets = [tensors[root].storage for root in self.info.written]
        self.written: list[list[Storage]] = []

    def with_code(self, code: Builder) -> Launch:
        """Return a launch of another kernel, on the same arguments."""
        return Launch(self.number, code, *self._arguments, self.edges)

    def _view(self, buffer: ir.Buffer, root: BoundBuffer) -> BoundBuffer:
        safe = buffer.safe_value if buffer.safe_value is not None else buffer.root.safe_value
        value = scalar.cast(np.int32(0) if safe is None else _value_of(safe, self.env), buffer.dtype)
        return replace(root, buffer=with_sizes(buffer, self.sizes), safe_value=value)

    @contextmanager
    def watching_tensors(self) -> Iterator[None]:
        """Attach a race checker to each tensor that the launch may write, for the length of the `with` block."""
        for storages in overlapping([place.storage for place in self._tensors]):
            is_written = any(storage in storages for storage in self._targets)
            shadow = Shadow(shadow_bytes(storages), lasting=True) if is_written and self.info.settings.check else None
            for storage in storages:
                storage.shadow = shadow
            self.written += [storages] * is_written
        try:
            yield
        finally:
            for place in (*self._tensors, *(self.host_memory.places.values() if self.host_memory else ())):
                place.storage.shadow = None

    def tensors_at(self, strand: Strand, address: Any, mask: Any) -> list[tuple[BoundBuffer, Any]]:
        """Return the tensors that raw addresses point into, each with its lanes."""
        numbers = address - FIRST_ADDRESS + (1 << ADDRESS_SPACE_BITS - 1) >> ADDRESS_SPACE_BITS
        low = int(numbers.min())
        if low == numbers.max():
            found = [(low, mask)]
        else:
            found = [
                (int(each), numbers == each if mask is None else (numbers == each) & mask)
                for each in np.unique(numbers)
            ]
        found = [(number, lanes) for number, lanes in found if lanes is None or lanes.any()]
        places = [(self._tensors[number], lanes) for number, lanes in found if 0 <= number < len(self._tensors)]
        for number, lanes in found:
            if not 0 <= number < len(self._tensors):
                places += self._host_arrays_at(strand, address, lanes)
        return places

    def _host_arrays_at(self, strand: Strand, address: Any, mask: Any) -> Iterator[tuple[BoundBuffer, Any]]:
        if self.host_memory is None:
            raise _foreign_address(strand, address, mask)
        numbers = self.host_memory.numbers(address)
        for number in np.unique(numbers).tolist():
            if (lanes := (numbers == number) & (strand.active if mask is None else mask)).any():
                if not number:
                    raise _foreign_address(strand, address, lanes)
                place = self.host_memory.place(number)
                if place.storage.shadow is None and self.info.settings.check:
                    place.storage.shadow = Shadow(place.end, lasting=True)
                    self.written.append([place.storage])
                yield place, lanes

    def origin(self, origin: AnyOrigin) -> np.uint8:
        """Return the taint for a read. One line and buffer have one taint, which stands for their latest such read."""
        key = origin.loc, origin.name
        taint = self._taints.setdefault(key, min(len(self._taints) + 1, WRITTEN - 1))
        self.origins[taint - 1 : taint] = [origin]
        return np.uint8(taint)

    def block_index(self, cluster: int, rank: int) -> tuple[int, int, int]:
        rest, x = divmod(cluster * self.info.kernel.cluster + rank, self.grid[0])
        return x, rest % self.grid[1], rest // self.grid[1]

    def has_block(self, index: Sequence[int]) -> bool:
        return all(0 <= each < extent for each, extent in zip(index, self.grid))

    def clusters(self) -> Sequence[int]:
        """Return the numbers of those to run, in order."""
        (width, height, depth), size = self.grid, self.info.kernel.cluster
        if width % size:
            message = f"the grid's x extent {width} is no multiple of the cluster size {size}"
            raise ArgumentError("grid", message, self.info.kernel.loc)
        numbers: Any = range(width * height * depth // size)
        chosen: Any = self.info.settings.blocks
        if chosen is not None:
            numbers = sorted({((z * height + y) * width + x) // size for x, y, z in filter(self.has_block, chosen)})
        if self.random is None:
            return numbers
        # A GPU starts blocks in order as others end, and a block that waits for an earlier one relies on that.
        step = self._most_resident if self.info.may_wait_for_blocks else max(len(numbers), 1)
        waves = (self.random.permutation(numbers[first : first + step]) for first in range(0, len(numbers), step))
        return [number for wave in waves for number in wave.tolist()]

    @cached_property
    def _most_resident(self) -> int:
        """In clusters."""
        if not self.info.settings.check or not self.info.may_wait_for_blocks:
            return sys.maxsize
        return max(self.info.residency.blocks // self.info.kernel.cluster, 1)

    def _not_resident(self, *locations: Location, labels: Sequence[str]) -> KernelFault:
        device, total = self.info.residency, math.prod(self.grid)
        return KernelFault(
            "deadlock",
            f"the blocks wait for each other, but only {device.blocks} of the {total} can be resident at once",
            *locations,
            labels=labels,
            notes=[
                f"why: each of {device.sm_count} multiprocessors of {self.info.chip} holds {device.blocks_per_sm},"
                f" at {self.info.kernel.threads} threads and {device.shared_bytes} bytes of shared memory",
            ],
            fix=f"launch at most {device.blocks} blocks and loop in each, or split the launch where they wait",
        )

    def _check_cooperative(self) -> None:
        """Raise if a launch with a grid barrier does not fit. The driver refuses it even if no block gets that far."""
        kernel = self.info.kernel
        if kernel.cooperative and math.prod(self.grid) > self._most_resident * kernel.cluster:
            barrier = next(stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.GridBarrier))
            raise self._not_resident(barrier.loc, kernel.loc, labels=["waits for every block", "launches them"])

    def cancel_cluster(self) -> int | None:
        """Take a cluster that has not started out of the launch. The first wave of them counts as started."""
        first_wave = max(int(self.info.settings.sm_count) // self.info.kernel.cluster, 1)
        position = max(self._started, first_wave)
        return self._queue.pop(position) if position < len(self._queue) else None

    def run(self, clusters: Sequence[int], on_end: Callable[[], object]) -> None:
        self._check_cooperative()
        self._queue, self._started = list(clusters) if self.info.cancels_clusters else clusters, 0
        resident: list[Cluster] = []
        while True:
            if starts := self._started < len(self._queue) and len(resident) < self._most_resident:
                resident.append(Cluster(self, self._queue[self._started]))
                self._started += 1
            elif not resident:
                return
            ran = [cluster.run() for cluster in resident if not cluster.all_in(cluster.at_grid)]
            for cluster in [each for each in resident if not each.clocks.live]:
                resident.remove(cluster)
                self._some_missed_the_grid_barrier |= any(block.bits & ~block.returned for block in cluster.blocks)
                cluster.dismantle()
                on_end()
            if not starts and resident and not any(ran):
                self._unblock(resident, all_started=self._started == len(self._queue))

    def _unblock(self, resident: list[Cluster], all_started: bool) -> None:
        if all(each.all_in(each.at_grid) for each in resident) and not self._some_missed_the_grid_barrier:
            for cluster in resident:
                cluster.let_through(cluster.at_grid)
            for storages in self.written:
                if storages[0].shadow is not None:
                    storages[0].shadow.forget()
        elif not any(cluster.stop_gathering() for cluster in resident):
            stuck = deadlock(resident)
            if all_started or stuck.kind != "deadlock":
                raise stuck
            waits = dict(zip(stuck.locations[::-1], stuck.labels[::-1]))
            raise self._not_resident(*waits, labels=list(waits.values()))
