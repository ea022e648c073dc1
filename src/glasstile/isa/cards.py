"""The cards whose speed can be predicted. A chip says what a multiprocessor does in a cycle, and a card says the rest."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from glasstile.diagnostics import ArgumentError
from glasstile.isa.chips import CHIPS, MIB, Chip


@dataclass(frozen=True)
class Card:
    """tools/measure_card.py measures these. Latencies are in cycles, and bytes are those read plus those written.

    gigahertz, loaded_gigahertz  The clock with idle tensor cores, and with busy ones, whose power lowers it.
    peak_terabytes               The data sheet's bandwidth each second. A copy reaches `terabytes`, and reading alone
                                 `read_terabytes`.
    l2_terabytes                 What all multiprocessors together can read from L2, and `port_bytes` what one can in a
                                 cycle; `l2_write_terabytes` and `port_write_bytes` are for stores.
    launch_microseconds          The time of an empty kernel between two events, and `next_launch_microseconds`
                                 what a second one adds.
    turnaround                   From the end of a block until the next one runs in its place.
    block_interval               The fewest cycles between the starts of two blocks on one multiprocessor.
    atomic_interval              The same between two atomic updates of one word in L2.
    """

    name: str
    chip: Chip
    sm_count: int
    gigahertz: float
    loaded_gigahertz: float
    peak_terabytes: float
    terabytes: float
    read_terabytes: float
    l2_bytes: int
    l2_terabytes: float
    l2_write_terabytes: float
    calibrated: bool = False
    port_bytes: float = 60
    port_write_bytes: float = 32
    launch_microseconds: float = 4.5
    next_launch_microseconds: float = 1.5
    turnaround: float = 1000
    block_interval: float = 150
    atomic_interval: float = 2
    l2_latency: float = 280
    memory_latency: float = 650
    tma_latency: float = 300  # beyond those
    shared_latency: float = 29
    shuffle_latency: float = 26
    barrier_latency: float = 30
    arithmetic_latency: float = 4
    product_latency: float = 90
    warp_product_share: float = 0.62  # of the tensor cores' peak that `mma.sync` reaches

    def __str__(self) -> str:
        return self.name


_H100 = Card("H100", CHIPS["sm_90a"], 132, 1.98, 1.7, 3.35, 3.0, 3.1, 50 * MIB, 5.5, 3.5, calibrated=False)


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
        loaded_gigahertz=_H100.loaded_gigahertz * clock if is_hopper else gigahertz,
        peak_terabytes=terabytes,
        terabytes=_H100.terabytes * memory,
        read_terabytes=_H100.read_terabytes * memory,
        l2_bytes=l2_mib * MIB,
        l2_terabytes=max(_H100.l2_terabytes * cache, terabytes),
        l2_write_terabytes=max(_H100.l2_write_terabytes * cache, terabytes),
        warp_product_share=_H100.warp_product_share if is_hopper else 1,
    )


CARDS = {  # the first of each chip is its usual card
    card.name: card
    for card in (
        _H100,
        _from_data_sheet("H200", "sm_90a", 1.98, 4.8, 60),
        _from_data_sheet("A100", "sm_80", 1.41, 2.04, 40),
        _from_data_sheet("RTX 3090", "sm_86", 1.7, 0.936, 6),
        _from_data_sheet("RTX 4090", "sm_89", 2.52, 1.008, 72),
        _from_data_sheet("B200", "sm_100", 1.965, 8.0, 126),
        _from_data_sheet("RTX 5090", "sm_120", 2.41, 1.792, 96),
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
    earlier = (each for each in CARDS.values() if each.chip.vendor == "nvidia" and each.chip.capability < chip.capability)
    nearest = max(earlier, key=lambda card: card.chip.capability)
    return replace(nearest, name=f"card with {chip}", chip=chip, sm_count=chip.sm_count, calibrated=False)


def card_in_use(name: str, sm_count: int, chip: Chip) -> Card:
    """Return the card that a driver describes so. Another model of it, or a part of one, is not calibrated."""
    card = next((each for each in CARDS.values() if _plain(each.name) in _plain(name)), None)
    if card and card.sm_count == sm_count and "NVL" not in name:
        return card
    return replace(card or usual_card(chip), name=name, sm_count=sm_count, calibrated=False)
