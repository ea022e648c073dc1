"""Which of a launch's bytes go beyond L2, to the card's memory.

Each byte that is touched is fetched once, since timing starts with a cold cache. The blocks of a wave share what they
fetch. A byte that is touched again later is fetched again if more than L2 holds has passed through it since.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from glasstile import ir
from glasstile.isa.cards import Card
from glasstile.isa.chips import KIB
from glasstile.isa.nvidia.copies import CpAsync
from glasstile.tools.predict.accesses import Access

_STAYS_IN_L1_BYTES = 32 * KIB  # a tensor this small is not fetched from L2 again by each block
_HALO = 2  # an access that covers a tensor more often than this sweeps it again; below, its tiles only overlap


class Traffic(NamedTuple):
    """The bytes of a whole launch, and the microseconds that they take at the rates which the card sustains."""

    memory_bytes: float
    l2_bytes: float
    unique_bytes: float
    memory_us: float
    l2_us: float

    @staticmethod
    def of(requests: Mapping[Access, float], sizes: Mapping[ir.Buffer, int], card: Card) -> Traffic:
        l2_bytes, l2_us, memory = 0.0, [0.0, 0.0], [0.0, 0.0]  # read, and written
        for access, count in requests.items():
            is_written, moved = access.mode is not ir.Mode.READ, count * access.l2_bytes
            l2_bytes += moved
            l2_us[is_written] += moved / l2_terabytes(access.mode, card) / 1e6
            memory[is_written] += moved * access.memory_share
            memory[0] += moved * access.memory_share * (access.mode is ir.Mode.ATOMIC)
        (read, written), total, mixed = memory, sum(memory), 2 * min(memory)
        evicted = min(card.eviction_share * read, card.dirty_bytes) * max(read - written, 0) / max(total, 1)
        memory_us = (mixed / card.terabytes + (total - mixed + evicted) / card.one_way_terabytes) / 1e6
        return Traffic(total, l2_bytes, min(total, sum(sizes.values())), memory_us, max(l2_us))


def l2_terabytes(mode: ir.Mode, card: Card) -> float:
    rates = {ir.Mode.READ: card.l2_terabytes, ir.Mode.WRITE: card.l2_write_terabytes}
    return rates.get(mode, card.l2_atomic_terabytes)


def _missing(distance_bytes: float, card: Card) -> float:
    """Return the share that is gone from L2. Each half of the cache keeps its own copy of what both halves read."""
    return min(max(2 * distance_bytes / card.l2_bytes - 1, 0), 1)


def keep_small_tensors_in_l1(requests: Mapping[Access, float], sizes: Mapping[ir.Buffer, int], sms: int) -> None:
    for access, count in requests.items():
        uses_l1 = access.tensor_map is None and not ir.is_call(access.stmt, CpAsync) and access.mode is ir.Mode.READ
        if uses_l1 and sizes[access.root] <= _STAYS_IN_L1_BYTES and count:
            access.l2_bytes = min(access.l2_bytes, sizes[access.root] * sms / count)


def set_memory_shares(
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
