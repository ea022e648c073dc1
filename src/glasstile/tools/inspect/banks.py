"""What one warp's access costs: passes over the banks of shared memory, and sectors of global memory.

Addresses are in bytes, as `[request, lane]`, and `active` has the same shape. Each is aligned to the access's width.
"""

from __future__ import annotations

import numpy as np

from glasstile import ir
from glasstile.isa.chips import Chip
from glasstile.isa.machine import Array
from glasstile.layout.memory import BANK_BYTES, LINE_BYTES

BANKS = LINE_BYTES // BANK_BYTES
SECTOR_BYTES = 32
# CDNA serves a 16-byte read to lanes 0-3 with 20-23, 4-7 with 16-19, 8-11 with 28-31, and 12-15 with 24-27.
_CDNA_WIDE_READ = (np.array([0, 5, 1, 4, 2, 7, 3, 6, 8, 13, 9, 12, 10, 15, 11, 14])[:, None] * 4 + np.arange(4)).ravel()


def _sorted_cells(cells: Array, active: Array, merges_equal: bool = True) -> tuple[Array, Array]:
    """Return each row in order, and which of its entries must be served."""
    cells = np.sort(np.where(active, cells, -1), axis=-1)
    served = cells >= 0
    if merges_equal:
        served[:, 1:] &= cells[:, 1:] != cells[:, :-1]
    return cells, served


def _passes(addresses: Array, active: Array, cell_bytes: int, phase_lanes: int, broadcasts: bool) -> Array:
    """Return, for each phase of `phase_lanes` neighbours, the most cells that it wants from one bank."""
    by_phase = (-1, phase_lanes)
    cells, served = _sorted_cells((addresses // cell_bytes).reshape(by_phase), active.reshape(by_phase), broadcasts)
    columns = LINE_BYTES // cell_bytes
    bins = cells % columns + np.arange(len(cells))[:, None] * columns
    return np.bincount(bins[served], minlength=len(cells) * columns).reshape(-1, columns).max(-1)


def _reads_in_pairs(addresses: Array, active: Array) -> Array:
    """Return the requests in which every lane reads what lane `^ 1` does, or every lane what lane `^ 2` does."""
    lanes = np.arange(addresses.shape[-1])
    one, two = (
        ((addresses == addresses[:, other]) | ~active | ~active[:, other]).all(-1) for other in (lanes ^ 1, lanes ^ 2)
    )
    return one | two


def phase_passes(
    addresses: Array, active: Array, width_bytes: int, mode: ir.Mode, chip: Chip, by_rows: bool = False
) -> Array:
    """Return the passes of each phase that has an active lane. All but the first of each are bank conflicts.

    A phase is as many neighbouring lanes as can move 128 bytes: 32 for accesses of up to 4 bytes, 16 for 8 and 8 for
    16. Lanes that want the same word share a pass, unless they update it atomically. On NVIDIA's chips, a wide load
    whose lanes read in pairs has phases of twice as many. That does not hold `by_rows`, as `ldmatrix` reads.
    """
    cell_bytes, broadcasts = max(width_bytes, BANK_BYTES), mode is not ir.Mode.ATOMIC
    phase_lanes, paired = LINE_BYTES // cell_bytes, np.zeros(len(addresses), np.bool_)
    if mode is ir.Mode.READ and chip.vendor == "amd" and width_bytes == 16:
        addresses, active = addresses[:, _CDNA_WIDE_READ], active[:, _CDNA_WIDE_READ]
    elif mode is ir.Mode.READ and chip.vendor == "nvidia" and width_bytes > BANK_BYTES and not by_rows:
        paired = _reads_in_pairs(addresses, active)
    kinds = ((~paired, phase_lanes), (paired, 2 * phase_lanes))
    passes = np.concatenate([_passes(addresses[at], active[at], cell_bytes, lanes, broadcasts) for at, lanes in kinds])
    return passes[passes > 0]


def sectors(addresses: Array, active: Array, width_bytes: int) -> tuple[int, int]:
    """Return the sectors that the requests touch, and the fewest that could hold the bytes that each of them wants."""
    touched = _sorted_cells(addresses // SECTOR_BYTES, active)[1].sum() * -(-width_bytes // SECTOR_BYTES)
    wanted_bytes = _sorted_cells(addresses, active)[1].sum(-1) * width_bytes
    return int(touched), int((-(-wanted_bytes // SECTOR_BYTES)).sum())


def bulk_sectors(starts: Array, width_bytes: int) -> tuple[int, int]:
    """Return `sectors` for one copy without lanes, such as TMA's. Its runs of `width_bytes` start anywhere."""
    starts = np.unique(starts)
    first, last = starts // SECTOR_BYTES, (starts + width_bytes - 1) // SECTOR_BYTES
    touched = (last - first + 1).sum() - (first[1:] == last[:-1]).sum()
    return int(touched), -(-len(starts) * width_bytes // SECTOR_BYTES)
