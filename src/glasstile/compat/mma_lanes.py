"""Which lane and slot of a warp holds each element of an `mma.sync` operand, under TileLang's names for those maps.

The rule is that of the PTX ISA, "Matrix Fragments for mma.m16n8k16" and its kin. An operand is 16 x k, with k 32 bytes
long; that of B is two instructions' side by side. It has four quarters of 8 x k/2, and a register holds a run of k/8
elements from each. Lanes 4r to 4r + 3 share row r of a quarter. The registers of A go down the rows first, and those
of B along k first. The maps take Python integers and run-time values alike.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

IndexMap = Callable[[Any, Any], tuple[Any, Any]]


def _element(operand: str, k: int) -> IndexMap:
    run = k // 8

    def element(thread_id: Any, local_id: Any) -> tuple[Any, Any]:
        fast, slow = local_id // run % 2, local_id // run // 2
        down, along = (fast, slow) if operand == "a" else (slow, fast)
        return down * 8 + thread_id // 4, (along * 4 + thread_id % 4) * run + local_id % run

    return element


def _holder(operand: str, k: int, transposed: bool = False) -> IndexMap:
    run = k // 8

    def holder(i: Any, j: Any) -> tuple[Any, Any]:
        row, column = (j, i) if transposed else (i, j)
        down, along = row // 8, column // (4 * run)
        register = along * 2 + down if operand == "a" else down * 2 + along
        return row % 8 * 4 + column // run % 4, register * run + column % run

    return holder


def _row_for_ldmatrix(operand: str, k: int) -> IndexMap:
    """Each eight lanes give `ldmatrix.x4` the rows of one quarter."""

    def element(thread_id: Any, local_id: Any = 0) -> tuple[Any, Any]:
        fast, slow = thread_id // 8 % 2, thread_id // 16
        down, along = (fast, slow) if operand == "a" else (slow, fast)
        return down * 8 + thread_id % 8, along * (k // 2) + local_id % (k // 2)

    return element


def _maps(operand: str, k: int) -> dict[str, IndexMap]:
    held, tile = f"32x{k // 2}", f"16x{k}"
    plain, transposed = _holder(operand, k), _holder(operand, k, transposed=True)
    return {
        f"mma_load_{operand}_{held}_to_shared_{tile}_layout": _element(operand, k),
        f"shared_{tile}_to_mma_{operand}_{held}_layout": plain,
        f"shared_{tile}_to_mma_{held}_layout_sr_{operand}": plain,
        f"shared_{'32x16' if k == 32 else tile}_to_mma_{operand}_{held}_layout_trans": transposed,
        f"shared_{tile}_to_mma_{held}_layout_rs_{operand}": transposed,
    }


MAPS: dict[str, IndexMap] = {
    **{name: each for operand in "ab" for k in (8, 16, 32) for name, each in _maps(operand, k).items()},
    **{
        f"ldmatrix_32x{k // 2}_to_shared_16x{k}_layout_{operand}": _row_for_ldmatrix(operand, k)
        for operand in "ab"
        for k in (8, 32, 64)
    },
    "ldmatrix_32x8_to_shared_16x16_layout": _row_for_ldmatrix("a", 16),
    "ldmatrix_trans_32x8_to_shared_16x16_layout": _row_for_ldmatrix("b", 16),
    "mma_load_a_32x32_to_shared_16x64_layout": _element("a", 64),
    "mma_load_b_32x16_to_shared_8x64_layout": _element("b", 64),
    "shared_8x64_to_mma_b_32x16_layout": _holder("b", 64),
    # Two results of 16 x 8, side by side, lie as a 16-bit A does.
    **dict.fromkeys(
        ("mma_store_index_map", "mma_store_32x8_to_shared_16x16_layout", "mma_32x8_to_shared_16x16_layout"),
        _element("a", 16),
    ),
}
