"""The scales of a `tcgen05` product into a fragment, in the order in which `tcgen05.cp` takes them to tensor memory.

    gemm(a, b, c, scales=(sfa, sfb))     becomes     for chunk, at in parallel(words, 128):
                                                       sfa_chunks[chunk, at] = sfa[at % 4 * 32 + at // 4, chunk]
                                                     gemm(a, b, c, scales=(sfa_chunks, ...))

A tile of 128 rows in the layout "blockscaled_chunk_kmajor" has that order already.
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.groups import Place, rewrite_kernel
from glasstile.diagnostics import collect_remarks, remark, repeat_remarks
from glasstile.isa.nvidia.block_scale import depth_of
from glasstile.passes.block_scales.conversion import converted
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.gemm.tcgen05_choice import why_not_tensor_memory
from glasstile.passes.tile_opts.tiles import parallel


def _is_in_order(scales: ir.Scales, kernel: ir.Kernel) -> bool:
    words, root = scales.words, scales.words.buffer.root
    is_plain = root.layout is None and all(buffer.root is not root for buffer, _ in kernel.layout_hints)
    is_whole = words.extents[-2:] == words.buffer.shape[-2:] and words.extents[-2] == ir.CHUNK_ROWS
    return is_plain and is_whole and scales.layout is ir.ScaleLayout.INTERLEAVED


def _reordered(scales: ir.Scales, gemm: ir.Gemm, rows: int, place: Place) -> tuple[ir.Stmt, ir.Scales]:
    """Return the loop that fills a tile of chunks, and the scales in it. Rows and words past the last repeat that."""
    source, depth, chunks, loc = scales.words.buffer, depth_of(gemm), ir.ceildiv(rows, ir.CHUNK_ROWS), gemm.loc
    message = (
        f"the threads reorder `{source.name}` for `tcgen05.cp` before each product; a whole tile of {ir.CHUNK_ROWS}"
        f" rows in the layout {ir.ScaleLayout.INTERLEAVED.value!r} is copied as it is"
    )
    remark("gemm", "staged-scales", message, loc, slow=True)
    shape = scales.word_count(depth, place.facts.alignment(scales.start)) * chunks, ir.CHUNK_ROWS
    tile = ir.Buffer(f"{source.name}_chunks", source.dtype, shape, ir.Scope.SHARED, loc=loc)

    def word(at: tuple[ir.Var, ...]) -> ir.Stmt:
        row = at[0] % chunks * ir.CHUNK_ROWS + at[1] % ir.CHUNK_COLUMNS * ir.CHUNK_LANES + at[1] // ir.CHUNK_COLUMNS
        k = ir.minimum(at[0] // chunks * scales.word_depth, depth - 1)
        return ir.Store(tile, at, scales.word(rows, ir.minimum(row, rows - 1), k)[0], loc=loc)

    return parallel(shape, word, loc), scales._replace(words=ir.Region.whole(tile), layout=ir.ScaleLayout.CHUNKS)


@kernel_pass(needs={"prepare_block_scales", "add_threads"}, before={"plan_products"})
def order_scales(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Lay the scales of `tcgen05` products out for their copies, or convert products that cannot use `tcgen05`."""
    if not context.chip.has("scaled_tcgen05") or not any(map(ir.is_scaled, ir.walk(kernel.body))):
        return kernel

    def rule(gemm: ir.Stmt, place: Place) -> ir.Body | None:
        if not ir.is_scaled(gemm):
            return None
        both = [
            (None, each) if _is_in_order(each, kernel) else _reordered(each, gemm, rows, place)
            for each, rows in zip(gemm.operand_scales, gemm.mnk)
        ]
        return *(loop for loop, _ in both if loop is not None), gemm.with_scales(*(each for _, each in both))

    with collect_remarks() as remarks:
        ordered = rewrite_kernel(kernel, rule)
    if (reason := why_not_tensor_memory(ordered, context)) is None:
        repeat_remarks(remarks)
        return ordered
    reason = f"the block-scaled products cannot use tcgen05: {reason}"
    return replace(kernel, body=ir.rewrite(kernel.body, lambda x: converted(x, reason) if ir.is_scaled(x) else x))
