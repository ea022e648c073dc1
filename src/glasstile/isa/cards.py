"""The cards whose speed can be predicted. A chip has a multiprocessor's rates, and a card has all the rest."""

from __future__ import annotations

import re
from dataclasses import replace

from glasstile.diagnostics import ArgumentError
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.chips import CHIPS, MIB, Chip

LOADED_MICROSECONDS = (40, 170, 700)


@frozen
class Card:
    """tools/measure_card.py measures these, and the defaults are an H100's. Latencies and intervals are in cycles.

    gigahertz            The clock. Busy tensor cores lower it to `loaded_gigahertz`, which has one value for each of
                         `LOADED_MICROSECONDS`, since the power limit takes hold in time. If they are busy for a share
                         of the time, it falls by that share to the power `clock_exponent` of the way.
    peak_terabytes       The data sheet's bandwidth each second. Reading or writing reaches `one_way_terabytes`, and a
                         copy `terabytes`, counting both ways. One multiprocessor gets `memory_port_bytes` in a cycle.
    write_heavy          How much longer than by those rates it takes to write two bytes for each that is read.
    l2_terabytes         What all multiprocessors together can read from L2. The next four are for lines that many
                         of them read, for those when it is clusters that read, for stores and for atomics.
    port_bytes           What one multiprocessor gets from L2 in a cycle: of its own lines, and of those that many read.
    dirty_bytes          What the timer's overwriting leaves in L2. Each byte read pushes `eviction_shares` of one out:
                         the first share as a rule, and the second if it is marked to be evicted first.
    launch_microseconds  The time of an empty kernel between two events. Then what a later one adds, or a dependent one.
    stranded_sms         The multiprocessors that are left over by clusters of four blocks, and of eight.
    cluster_bytes        What a multiprocessor reads from another in a cycle. `cluster_latency` is their barrier's.
    turnaround           From the end of a block until the next one runs in its place.
    block_interval       The least between the starts of two blocks on one multiprocessor.
    atomic_interval      The least between two atomic updates of one word.
    memory_latency       That of one sector. The last of several KiB comes after `bulk_latency`, and later again by
                         `queueing` times what their transfer takes. TMA adds `tma_latency`.
    mbarrier_latency     Of a wait whose phase is complete already.
    lone_issue           The cycles for each instruction of a warp that has its scheduler to itself.
    beside_products      How much longer its arithmetic takes while wgmmas keep the tensor cores busy.
    warp_product_share   The share of the tensor cores' peak that `mma.sync` reaches.
    queued_products      The wgmmas that may be unfinished when their warps go on.

    The later microbenchmarks have run only on an H200, which has the same chip. So the H100 has its figures for what is
    within the chip, those of lines that many read in proportion, and no `write_heavy` or shorter clock of its own.
    """

    name: str
    chip: Chip
    sm_count: int
    calibrated: bool = False
    gigahertz: float = 1.98
    loaded_gigahertz: tuple[float, ...] = (1.72, 1.72, 1.55)
    clock_exponent: float = 0.3
    peak_terabytes: float = 3.35
    one_way_terabytes: float = 3.25
    terabytes: float = 3.03
    write_heavy: float = 1
    memory_port_bytes: float = 36
    l2_bytes: int = 50 * MIB
    l2_terabytes: float = 7.8
    l2_shared_terabytes: float = 11.3
    l2_cluster_terabytes: float = 8.6
    l2_write_terabytes: float = 4.1
    l2_atomic_terabytes: float = 2.2
    port_bytes: tuple[float, float] = (53.5, 85)
    dirty_bytes: float = 32e6
    eviction_shares: tuple[float, float] = (0.45, 0.18)
    launch_microseconds: float = 3.54
    next_launch_microseconds: float = 1.76
    dependent_launch_microseconds: float = 0.93
    stranded_sms: tuple[int, int] = (12, 12)
    cluster_bytes: float = 16.7
    cluster_latency: float = 417
    turnaround: float = 330
    block_interval: float = 157
    atomic_interval: float = 3.5
    atomic_latency: float = 336
    fence_latency: float = 403
    l2_latency: float = 283
    memory_latency: float = 680
    bulk_latency: float = 980
    queueing: float = 0.25
    tma_latency: float = 40
    shared_latency: float = 29
    shuffle_latency: float = 25
    barrier_latency: float = 29
    mbarrier_latency: float = 43
    arithmetic_latency: float = 4.6
    lone_issue: float = 1.4
    beside_products: float = 1.46
    queued_products: float = 6
    product_latency: float = 130
    warp_product_share: float = 0.665

    def sms_for_clusters(self, blocks: int) -> int:
        """A cluster lies within one group of multiprocessors, and so the rest of each group stays idle."""
        return self.sm_count if blocks <= 2 else max(self.sm_count - self.stranded_sms[blocks > 4], blocks)

    def __str__(self) -> str:
        return self.name


_H100 = Card("H100", CHIPS["sm_90a"], 132, calibrated=True)
_H200 = replace(
    _H100,
    name="H200",
    loaded_gigahertz=(1.83, 1.6, 1.48),
    clock_exponent=0.5,
    peak_terabytes=4.8,
    one_way_terabytes=4.7,
    terabytes=4.11,
    write_heavy=1.09,
    memory_port_bytes=45,
    l2_bytes=60 * MIB,
    l2_terabytes=9.0,
    l2_shared_terabytes=13.1,
    l2_cluster_terabytes=9.9,
    l2_write_terabytes=4.8,
    l2_atomic_terabytes=2.7,
    dirty_bytes=42e6,
    eviction_shares=(0.42, 0.18),
    launch_microseconds=3.62,
    l2_latency=289,
    memory_latency=688,
    bulk_latency=1010,
)


def _from_data_sheet(name: str, chip: str, gigahertz: float, terabytes: float, l2_mib: int, sm_count: int = 0) -> Card:
    """A card that was never measured has the H100's latencies, and reaches the same shares of its peaks."""
    sm_count = sm_count or CHIPS[chip].sm_count
    clock, memory = gigahertz / _H100.gigahertz, terabytes / _H100.peak_terabytes
    cache, is_hopper = clock * sm_count / _H100.sm_count, CHIPS[chip].has("wgmma")
    return replace(
        _H100,
        name=name,
        chip=CHIPS[chip],
        sm_count=sm_count,
        calibrated=False,
        gigahertz=gigahertz,
        loaded_gigahertz=tuple(each * clock if is_hopper else gigahertz for each in _H100.loaded_gigahertz),
        peak_terabytes=terabytes,
        terabytes=_H100.terabytes * memory,
        one_way_terabytes=_H100.one_way_terabytes * memory,
        l2_bytes=l2_mib * MIB,
        l2_terabytes=max(_H100.l2_terabytes * cache, terabytes),
        l2_shared_terabytes=max(_H100.l2_shared_terabytes * cache, terabytes),
        l2_cluster_terabytes=max(_H100.l2_cluster_terabytes * cache, terabytes),
        l2_write_terabytes=max(_H100.l2_write_terabytes * cache, terabytes),
        l2_atomic_terabytes=_H100.l2_atomic_terabytes * cache,
        dirty_bytes=_H100.dirty_bytes * l2_mib * MIB / _H100.l2_bytes,
        warp_product_share=_H100.warp_product_share if is_hopper else 1,
    )


CARDS = {  # the first of each chip is its usual card
    card.name: card
    for card in (
        _H100,
        _H200,
        _from_data_sheet("A100", "sm_80", 1.41, 2.04, 40),
        _from_data_sheet("RTX 3090", "sm_86", 1.7, 0.936, 6),
        _from_data_sheet("RTX 4090", "sm_89", 2.52, 1.008, 72),
        _from_data_sheet("B200", "sm_100a", 1.965, 8.0, 126),
        _from_data_sheet("RTX 5090", "sm_120a", 2.41, 1.792, 96),
        _from_data_sheet("MI250X", "gfx90a", 1.7, 1.638, 8),
        _from_data_sheet("MI300X", "gfx942", 2.1, 5.3, 256),
    )
}


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).upper()


def card_named(name: object) -> Card:
    for card in CARDS.values():
        if isinstance(name, str) and _plain(card.name) == _plain(name).removeprefix("NVIDIA"):
            return card
    known = ", ".join(card.name + " (never measured)" * (not card.calibrated) for card in CARDS.values())
    raise ArgumentError("device", f"there is no card {name!r} to predict for", notes=[f"the cards are {known}"])


def is_chip_of(card: Card, chip: Chip) -> bool:
    return card.chip.name.rstrip("a") == chip.name.rstrip("a")


def usual_card(chip: Chip) -> Card:
    """A chip that has no card here borrows the rates of the nearest earlier one."""
    if found := next((card for card in CARDS.values() if is_chip_of(card, chip)), None):
        return found
    earlier = (
        each for each in CARDS.values() if each.chip.vendor == "nvidia" and each.chip.capability < chip.capability
    )
    nearest = max(earlier, key=lambda card: card.chip.capability)
    return replace(nearest, name=f"card with {chip}", chip=chip, sm_count=chip.sm_count, calibrated=False)


def card_in_use(name: str, sm_count: int, chip: Chip) -> Card:
    """Return the card that a driver describes so. Another model of it, or a part of one, is not calibrated."""
    card = next((each for each in CARDS.values() if _plain(each.name) in _plain(name)), None)
    if card and card.sm_count == sm_count and "NVL" not in name:
        return card
    return replace(card or usual_card(chip), name=name, sm_count=sm_count, calibrated=False)
