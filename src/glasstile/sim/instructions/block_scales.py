"""The operands of a block-scaled `Gemm`, times their scales."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.isa import scalar
from glasstile.isa.machine import Array
from glasstile.isa.nvidia import block_scale
from glasstile.sim.engine.block import Block
from glasstile.sim.engine.code import Builder
from glasstile.sim.engine.expressions import USED_AS_ADDRESS
from glasstile.sim.engine.regions import box, uniform
from glasstile.sim.engine.strand import Strand
from glasstile.sim.state.arrays import either
from glasstile.sim.state.events import Agent

Tainted = tuple[Array, Any]


def unpacked(pairs: Array, taint: Array | None) -> Tainted:
    """Return the e4m3 values of bytes that hold two float4 each."""
    values = scalar.cast(block_scale.elements(pairs, block_scale.PAIRS), ir.FLOAT8_E4M3)
    return values, None if taint is None else taint.repeat(2, -1)


def scaling(builder: Builder, scales: ir.Scales, dtype: ir.DType) -> Callable[[Strand, Block, Agent, Tainted], Tainted]:
    """Return what multiplies an operand over (m or n, k) by its scales in some block, in float64."""
    region, start = box(builder, scales.words), builder.clean(scales.start, USED_AS_ADDRESS)
    shape: Any = scales.words.extents[-2:]

    def scale(strand: Strand, block: Block, agent: Agent, operand: Tainted) -> Tainted:
        values = block_scale.elements(operand[0], dtype)
        (rows, depth), (first,) = values.shape, uniform(strand, [start])
        down, across, byte = scales.place(rows, np.arange(rows)[:, None], np.arange(depth), first)
        if np.min(across) < 0 or np.max(across) >= shape[1] or np.max(down) >= shape[0]:
            message = f"the scales of elements {first} to {first + depth - 1} lie outside `{scales.words.buffer.name}`"
            raise strand.fault("out_of_bounds", message, fix="count `k_start` from the first scale of that tile")
        words, taint = (
            None if each is None else each.reshape(shape)[down, across]
            for each in region(strand).in_block(block).read(agent)
        )
        assert words is not None
        values = values * block_scale.scale_values(words >> byte * 8 & 0xFF, scales.dtype)
        return values, either(*(None if each is None else each.max(1, keepdims=True) for each in (operand[1], taint)))

    return scale
