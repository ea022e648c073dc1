"""Which of a launch's bytes go beyond L2 to the card's memory, and how long each transfer takes.

Each byte that is touched is fetched once, since timing starts with a cold cache. The blocks of a wave share what they
fetch. A byte that is touched again later is fetched again if more than L2 holds has passed through it since.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from glasstile import ir
from glasstile.isa.cards import Card
from glasstile.isa.chips import KIB
from glasstile.isa.nvidia.copies import CpAsync
from glasstile.tools.inspect.banks import SECTOR_BYTES
from glasstile.tools.predict.accesses import Access
from glasstile.tools.predict.steps import SCHEDULERS, Transfer

_STAYS_IN_L1_BYTES = 32 * KIB  # a tensor this small is not fetched from L2 again by each block
_HALO = 2  # an access that covers a tensor more often than this sweeps it again; below, its tiles only overlap
_BULK_BYTES = 8 * KIB  # a load of this size has the card's `bulk_latency`


class Traffic(NamedTuple):
    """The bytes of a whole launch, and the microseconds that they take at the rates which the card sustains.

    `contention_us` is what L2 takes over the atomics on the word that has the most.
    """

    memory_bytes: float
    l2_bytes: float
    unique_bytes: float
    memory_us: float
    l2_us: float
    contention_us: float


class Flow(NamedTuple):
    """A transfer's cycles on one multiprocessor's port to L2 and on its share of the memory, and its latency."""

    port: float
    memory: float
    latency: float


def _l2_terabytes(access: Access, card: Card) -> float:
    """Lines that several multiprocessors read at about the same time reach them together."""
    if access.mode is ir.Mode.READ:
        return 1 / (access.wave_share / card.l2_terabytes + (1 - access.wave_share) / card.l2_shared_terabytes)
    return card.l2_write_terabytes if access.mode is ir.Mode.WRITE else card.l2_atomic_terabytes


def _leaves_first(access: Access) -> bool:
    stmt = access.stmt
    return bool(getattr(stmt.instruction if isinstance(stmt, ir.Call) else stmt, "evict_first", False))


def _port_cycles(access: Access, card: Card) -> float:
    """Return what each byte of a request takes of one multiprocessor's port."""
    if access.mode is not ir.Mode.READ:
        return 1 / card.chip.rates.load_bytes
    return access.fanout * (access.wave_share / card.port_bytes[0] + (1 - access.wave_share) / card.port_bytes[1])


def _missing(distance_bytes: float, card: Card) -> float:
    """Return the share that is gone from L2. Each half of the cache keeps its own copy of what both halves read."""
    return min(max(2 * distance_bytes / card.l2_bytes - 1, 0), 1)


def _keep_small_tensors_in_l1(requests: Mapping[Access, float], sizes: Mapping[ir.Buffer, int], sms: int) -> None:
    for access, count in requests.items():
        uses_l1 = access.tensor_map is None and not ir.is_call(access.stmt, CpAsync) and access.mode is ir.Mode.READ
        if uses_l1 and sizes[access.root] <= _STAYS_IN_L1_BYTES and count:
            access.l2_bytes = min(access.l2_bytes, sizes[access.root] * sms / count)


def _set_memory_shares(
    requests: Mapping[Access, float], sizes: Mapping[ir.Buffer, int], waves: float, warm: Collection[str], card: Card
) -> None:
    """`requests` counts those of the whole launch, and `warm` names the tensors that an earlier one left in L2."""
    groups: dict[tuple[ir.Buffer, bool], dict[Access, float]] = {}  # the bytes that each wave wants, summed
    for access, count in requests.items():
        wanted = count * access.l2_bytes * access.fresh * access.wave_share
        groups.setdefault((access.root, access.mode is ir.Mode.READ), {})[access] = wanted
    of_a_wave = 0.0
    for (root, _), wanted_by in groups.items():
        swept = sum(each if each > _HALO * sizes[root] else 0 for each in wanted_by.values())
        of_a_wave += min(max(swept, min(sum(wanted_by.values()), sizes[root])) / waves, sizes[root])
    for (root, is_read), wanted_by in groups.items():
        size, wanted = sizes[root], sum(wanted_by.values())
        is_swept = max(wanted_by.values()) > _HALO * size
        distance = max(of_a_wave, size if is_swept else 0)
        fetched = min(wanted, size) * (not is_read or root.name not in warm)
        fetched += max(wanted - size, 0) * _missing(distance, card)
        for access in wanted_by:
            access.memory_share = access.fresh * access.wave_share * fetched / wanted if wanted else 0


def _contention_us(requests: Mapping[Access, float], sizes: Mapping[ir.Buffer, int], card: Card) -> float:
    most = 0.0
    for access, count in requests.items():
        if access.mode is ir.Mode.ATOMIC and access.contends:
            updates = count * access.lanes
            words = min(sizes[access.root] / access.width_bytes, updates * access.distinct * access.wave_share)
            most = max(most, updates / max(words, 1))
    return most * card.atomic_interval / card.gigahertz / 1000


def settle(
    transfers: Mapping[Transfer, float], by_name: Mapping[str, int], warm: Collection[str], waves: float, card: Card
) -> Traffic:
    """Set each access's `memory_share`, from the executions of each transfer and the bytes of each tensor."""
    requests: dict[Access, float] = defaultdict(float)
    for transfer, times in transfers.items():
        for access, count in transfer.requests.items():
            requests[access] += times * count
    sizes = {each.root: by_name.get(each.root.name, SECTOR_BYTES) for each in requests}
    _keep_small_tensors_in_l1(requests, sizes, card.sm_count)
    _set_memory_shares(requests, sizes, max(waves, 1), warm, card)
    l2_bytes = read = written = pushed_out = 0.0
    l2_us = {True: 0.0, False: 0.0}  # loads and stores have paths of their own
    for access, count in requests.items():
        moved, missed = count * access.l2_bytes, count * access.l2_bytes * access.memory_share
        l2_bytes += moved
        l2_us[access.mode is ir.Mode.READ] += moved / _l2_terabytes(access, card) / 1e6
        read += missed * (access.mode is not ir.Mode.WRITE)
        pushed_out += missed * (access.mode is not ir.Mode.WRITE) * card.eviction_shares[_leaves_first(access)]
        written += missed * (access.mode is not ir.Mode.READ)
    total, mixed = read + written, 2 * min(read, written)
    evicted = min(pushed_out, card.dirty_bytes) * max(read - written, 0) / max(total, 1)
    memory_us = (mixed / card.terabytes + (total - mixed + evicted) / card.one_way_terabytes) / 1e6
    memory_us *= float(np.interp(written / max(total, 1), (1 / 2, 2 / 3, 1), (1, card.write_heavy, 1)))
    unique_bytes = min(total, sum(sizes.values()))
    return Traffic(total, l2_bytes, unique_bytes, memory_us, max(l2_us.values()), _contention_us(requests, sizes, card))


def _latency(transfer: Transfer, l2_bytes: float, card: Card) -> float:
    """A load is complete when its slowest part is."""
    requests = transfer.requests
    touched = sum(count * each.sectors * SECTOR_BYTES for each, count in requests.items()) or l2_bytes or 1
    beyond_l1 = min(l2_bytes / touched * max(sum(requests.values()) / SCHEDULERS, 1), 1)
    beyond_l2 = max((x.memory_share / x.fresh / x.wave_share for x in requests if x.l2_bytes), default=0)
    far = card.memory_latency + min(l2_bytes / _BULK_BYTES, 1) * (card.bulk_latency - card.memory_latency)
    near = card.l2_latency + beyond_l2 * (far - card.l2_latency)
    by_tma = any(each.tensor_map for each in requests)
    return card.shared_latency + beyond_l1 * (near - card.shared_latency) + card.tma_latency * by_tma


def flow(transfer: Transfer, traffic: Traffic, share: float, card: Card) -> Flow:
    """`share` is the bytes that one multiprocessor gets in a cycle, of each terabyte a second of the card."""
    moved = {each: count * each.l2_bytes for each, count in transfer.requests.items()}
    own = sum(size * _port_cycles(each, card) for each, size in moved.items())
    port = max(own, sum(size / _l2_terabytes(each, card) for each, size in moved.items()) / share)
    terabytes = traffic.memory_bytes / traffic.memory_us / 1e6 if traffic.memory_us else card.terabytes
    memory = sum(size * x.memory_share for x, size in moved.items()) / min(terabytes * share, card.memory_port_bytes)
    if transfer.mode is not ir.Mode.READ:
        return Flow(port, memory, 0)
    return Flow(port, memory, _latency(transfer, sum(moved.values()), card) * transfer.rounds + card.queueing * memory)
