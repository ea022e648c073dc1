"""A set of threads is an int with one bit for each thread of the cluster."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from glasstile.isa.machine import Array


def span(first: int, count: int) -> int:
    return (1 << count) - 1 << first


def lowest(bits: int) -> int:
    return (bits & -bits).bit_length() - 1


def from_mask(mask: Array) -> int:
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


@lru_cache(maxsize=1024)
def to_mask(bits: int, count: int) -> Array:
    packed = np.frombuffer((bits & span(0, count)).to_bytes(-(-count // 8), "little"), np.uint8)
    return np.unpackbits(packed, count=count, bitorder="little").view(np.bool_)


@lru_cache(maxsize=1024)
def members(bits: int) -> slice | Array:
    """Return the set as an index into an array of threads."""
    first, end = lowest(bits), bits.bit_length()
    return slice(first, end) if bits.bit_count() == end - first else np.flatnonzero(to_mask(bits, end))


@lru_cache(maxsize=1024)
def teams(bits: int, size: int) -> tuple[int, ...]:
    """Return the whole warps, or other aligned runs of `size` threads, that the set has a member in."""
    runs = (span(first, size) for first in range(0, bits.bit_length(), size))
    return tuple(run for run in runs if run & bits)


def describe(bits: int) -> str:
    """Return words such as `thread 5` or `threads 0-31, 64-95`."""
    single = bits.bit_count() == 1
    runs: list[str] = []
    while bits and len(runs) < 4:
        first = lowest(bits)
        count = lowest(~(bits >> first))
        runs.append(f"{first}-{first + count - 1}" if count > 1 else str(first))
        bits &= ~span(first, count)
    return f"thread{'' if single else 's'} {', '.join(runs)}{', ...' if bits else ''}"
