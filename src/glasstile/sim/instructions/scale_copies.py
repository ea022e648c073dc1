"""`tcgen05.cp`, and the `ScaleCopy` that becomes it. Like a product, it is in flight until a commit is waited for."""

from __future__ import annotations

import numpy as np

from glasstile import ir
from glasstile.isa.nvidia import scaled_tcgen05, tcgen05, wgmma
from glasstile.sim.checks import reports
from glasstile.sim.engine.code import Builder, compiles
from glasstile.sim.engine.expressions import USED_AS_ADDRESS
from glasstile.sim.engine.regions import box
from glasstile.sim.engine.strand import Strand
from glasstile.sim.instructions.copies import each_thread, read_shared, require_within
from glasstile.sim.instructions.tensor_memory import TensorMemory, channel_of, group_issuer, issuing_blocks
from glasstile.sim.instructions.tiles import once_per_group
from glasstile.sim.state.events import Agent, Footprint

_QUARTERS = tcgen05.LANES // ir.CHUNK_LANES


def _in_columns(words: np.ndarray) -> np.ndarray:
    """Return consecutive chunks as `[lane, column]`."""
    chunks = words.reshape(-1, ir.CHUNK_LANES, ir.CHUNK_COLUMNS)
    return np.tile(chunks.swapaxes(0, 1).reshape(ir.CHUNK_LANES, -1), (_QUARTERS, 1))


@compiles(scaled_tcgen05.CopyChunk)
def _copy_chunk(builder: Builder, stmt: ir.Call) -> None:
    instruction, root = stmt.instruction, builder.info.shared_root(stmt.inputs[1])
    assert isinstance(instruction, scaled_tcgen05.CopyChunk)
    operands = [builder.clean(each, USED_AS_ADDRESS) for each in stmt.inputs]

    def copy(strand: Strand) -> None:
        for thread, (address, descriptor) in each_thread(strand, [each(strand) for each in operands]):
            if descriptor & ~wgmma.ADDRESS_MASK != scaled_tcgen05.CHUNK_DESCRIPTOR:
                raise strand.fault("tensor_memory", f"the descriptor of this `{instruction}` is not valid")
            start, agent = (descriptor & wgmma.ADDRESS_MASK) << 4, channel_of(strand, thread)
            footprint = Footprint(np.array([start]), scaled_tcgen05.CHUNK_BYTES)
            indices = start // ir.UINT32.bytes + np.arange(ir.CHUNK_ROWS)
            for block in issuing_blocks(strand, instruction.paired):
                place, reader = block.shared_place(root), Agent(agent, thread, engine=reports.PRODUCT, proxy=True)
                require_within(strand, place, footprint, "a chunk of scales")
                words, taint = read_shared(strand, place, reader, indices, footprint, ir.UINT32)
                taint = None if taint is None else _in_columns(taint)[..., None]
                TensorMemory.of(block).write_scales(strand, thread, address, _in_columns(words), taint)

    builder.emit(copy)


@compiles(ir.ScaleCopy)
def _as_written(builder: Builder, stmt: ir.ScaleCopy) -> None:
    source, target = box(builder, stmt.src), box(builder, stmt.dst)

    def copy(strand: Strand) -> None:
        agent, src, dst = group_issuer(strand), source(strand), target(strand)
        for block in issuing_blocks(strand, stmt.paired):
            words, taint = src.in_block(block).read(agent)
            values = _in_columns(words).astype(stmt.dst.buffer.dtype.numpy)
            dst.in_block(block).write(agent, values, None if taint is None else _in_columns(taint))

    with once_per_group(builder):
        builder.emit(copy)
