"""Sharing a launch's clusters among processes.

Each worker is a fork with a private copy-on-write view of the tensors. It sends back which bytes it touched and what it
wrote. Only if no worker touched what another wrote are the results taken over; otherwise the launch runs again in one
process, where the race checker sees every block.
"""

from __future__ import annotations

import multiprocessing
import signal
import sys
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

import numpy as np

from glasstile import ir
from glasstile.isa.machine import Array
from glasstile.isa.records import record_of
from glasstile.sim.engine.launch import Launch
from glasstile.sim.state.events import Footprint, Use
from glasstile.sim.state.storage import WRITTEN_BY_ANY, Storage

_PIECE_BYTES = 1 << 20


class _Touched(NamedTuple):
    """What a worker did to one storage. Ranges are sorted rows of `(start, end)`, in the bytes of its shadow."""

    read: Array
    written: Array
    data: Array


def _merged(ranges: Array) -> Array:
    if not len(ranges):
        return ranges
    ranges = ranges[ranges[:, 0].argsort(kind="stable")]
    ends = np.maximum.accumulate(ranges[:, 1])
    begins = np.append(True, ranges[1:, 0] > ends[:-1])
    return np.stack([ranges[begins, 0], ends[np.append(begins[1:], True)]], 1)


def _ranges(footprints: Sequence[Footprint]) -> Array:
    parts = (each.starts[:, None] + [0, each.width] for each in footprints)
    return _merged(np.concatenate([np.zeros((0, 2), np.int64), *parts]))


def _pieces(ranges: Array, storage: Storage) -> list[slice | Array]:
    """Return indices into the storage that cover the ranges in order, each of a bounded size."""
    starts, sizes = ranges[:, 0] - storage.shadow_offset, ranges[:, 1] - ranges[:, 0]
    pieces: list[slice | Array] = []
    for rows in np.split(np.arange(len(ranges)), np.flatnonzero(np.diff(sizes.cumsum() // _PIECE_BYTES)) + 1):
        if len(rows):
            pieces.append(slice(starts[rows[0]], starts[rows[0]] + sizes[rows[0]]))
            counts = sizes[rows[1:]]
            pieces.append(np.arange(counts.sum()) + np.repeat(starts[rows[1:]] - counts.cumsum() + counts, counts))
    return pieces


def _work(launch: Launch, clusters: Sequence[int], storages: list[Storage], pipe: Connection) -> None:
    launch.host_memory = None  # what a fork wrote there would be lost
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops its workers
    found: dict[tuple[Storage, bool], list[Array]] = {
        (each, writes): [] for each in storages for writes in (False, True)
    }

    def on_end() -> None:
        for (storage, writes), parts in found.items():
            parts.append(_ranges([each for use, each in storage.journal or () if (use is not Use.READ) == writes]))
        for storage in storages:
            storage.journal = []
        pipe.send(None)

    for storage in storages:
        storage.journal = []
    try:
        launch.run(clusters, on_end)
    except Exception as error:
        pipe.send(error)
        return
    touched = []
    for storage in storages:
        read, written = (_merged(np.concatenate(found[storage, writes])) for writes in (False, True))
        data = [storage.bytes[piece] for piece in _pieces(written, storage)]
        touched.append(_Touched(read, written, np.concatenate([storage.bytes[:0], *data])))
    pipe.send(touched)


def _meet(a: Array, b: Array) -> bool:
    """Whether two sets of merged ranges share a byte."""
    return bool((a[:, 1].searchsorted(b[:, 0], "right") < a[:, 0].searchsorted(b[:, 1])).any())


def _interfere(launch: Launch, results: list[list[_Touched]]) -> bool:
    first = 0
    for storages in launch.written:
        own = [each[first : first + len(storages)] for each in results]
        first += len(storages)
        for mine in own:
            others = [ranges for other in own if other is not mine for each in other for ranges in each[:2]]
            if any(_meet(each.written, ranges) for each in mine for ranges in others):
                return True
    return False


def obstacle(launch: Launch) -> str | None:
    """Return why workers cannot share the launch, or `None`. Its blocks must not talk to each other or to the user."""
    kernel, settings = launch.info.kernel, launch.info.settings
    statements = list(ir.walk(kernel.body))
    if sys.platform != "linux":
        return "`workers` needs Linux"
    if multiprocessing.current_process().daemon:
        return "this process is a worker itself"
    if settings.observer or settings.report_edges:
        return "`observer` and `report_edges` follow every block"
    if kernel.cooperative or any(isinstance(s, ir.Atomic) and s.buffer.scope is ir.Scope.GLOBAL for s in statements):
        return "its blocks meet, through atomics or a grid barrier"
    if any((record := record_of(stmt)) and not record.site.is_assertion for stmt in statements) or any(
        isinstance(stmt, ir.Print | ir.Breakpoint) for stmt in statements
    ):
        return "it prints, or has a breakpoint"
    if any(_is_shared_mapping(storage) for storages in launch.written for storage in storages):
        return "it writes to memory that processes share"
    return None


def run(launch: Launch, clusters: Sequence[int], on_end: Callable[[], object]) -> str | None:
    """Run the clusters in several processes. If that turns out not to work, change nothing and say why."""
    count = min(launch.info.settings.workers, len(clusters))
    context, storages = multiprocessing.get_context("fork"), [each for group in launch.written for each in group]
    processes, pipes = [], []
    results: dict[Connection, list[_Touched]] = {}
    try:
        for number in range(count):
            ours, theirs = context.Pipe(duplex=False)
            share = clusters[len(clusters) * number // count : len(clusters) * (number + 1) // count]
            process = context.Process(target=_work, args=(launch, share, storages, theirs), daemon=True)
            process.start()
            processes.append(process)
            theirs.close()
            pipes.append(ours)
        while len(results) < count:
            ready = wait([each for each in pipes if each not in results])
            for pipe in (each for each in pipes if each in ready):
                try:
                    message = pipe.recv()
                except EOFError:
                    return "a worker died, perhaps for lack of memory"
                if isinstance(message, Exception):
                    raise message
                if message is None:
                    on_end()
                else:
                    results[pipe] = message
    finally:
        for process in processes:
            process.kill()
            process.join()
        for pipe in pipes:
            pipe.close()
    if _interfere(launch, list(results.values())):
        return "one of its blocks touches what another writes"
    for touched in results.values():
        for storage, (_, written, data) in zip(storages, touched):
            for piece in _pieces(written, storage):
                size = len(storage.bytes[piece])
                storage.bytes[piece], data = data[:size], data[size:]
                if storage.marks is not None:
                    storage.marks[piece] = WRITTEN_BY_ANY
    return None


def _is_shared_mapping(storage: Storage) -> bool:
    """Whether processes share this memory, as with an `np.memmap`, so that a fork's writes would not be private."""
    address = storage.bytes.ctypes.data
    with open("/proc/self/maps") as mappings:
        for line in mappings:
            extent, permissions = line.split()[:2]
            start, end = (int(each, 16) for each in extent.split("-"))
            if start <= address < end:
                return permissions.endswith("s")
    return False
