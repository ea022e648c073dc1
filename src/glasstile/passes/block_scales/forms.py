"""Which block-scaled products run on the chip's own instructions, and with float4 in which form."""

from __future__ import annotations

import itertools
from contextlib import suppress
from dataclasses import replace
from typing import TypeGuard

from glasstile import ir
from glasstile.analysis.barrier_ids import BarrierIds
from glasstile.analysis.groups import Place, rewrite_kernel, walk_places
from glasstile.diagnostics import CompileError, Location, remark
from glasstile.isa.chips import Chip
from glasstile.isa.nvidia.block_scale import MXFP4, MXFP8, NVFP4
from glasstile.passes.block_scales.conversion import converted, copied_by_threads
from glasstile.passes.block_scales.packing import packable_tiles, with_packed_operands
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.gemm.plan import FP8
from glasstile.passes.lower.copies import in_place_of_tma
from glasstile.passes.normalize.overruns import with_ends
from glasstile.passes.normalize.target import replace_kernel_buffers
from glasstile.passes.tile_opts.tiles import parallel

_INTO_A_FRAGMENT = "change that, or let `T.gemm_blockscaled` multiply into a fragment"
_FIRST_STEPS = 16  # of a loop, which are checked beside its last: by then a step has crossed the end of a word


def _is_nvfp4(gemm: ir.Gemm) -> bool:
    return gemm.operand_scales[0].granularity == NVFP4.block


def _steps_evenly(gemm: ir.Gemm, depth: int, place: Place) -> bool:
    """Whether the tile starts and ends where an instruction of that depth does."""
    starts = (place.facts.alignment(each.start) for each in gemm.operand_scales)
    return all(each % depth == 0 for each in (gemm.mnk[2], *starts))


def _why_not_native(gemm: ir.Gemm, place: Place, context: Context) -> str | None:
    """`order_scales` asks the rest of what `tcgen05` needs, once the kernel is in its normal form."""
    depth, (first, count), chip = (NVFP4 if _is_nvfp4(gemm) else MXFP8).depth, place.group, context.chip
    is_by_hand = isinstance(gemm, ir.TensorMemoryGemm)
    if not (chip.has("scaled_mma") or (chip.has("scaled_tcgen05") and (context.options.tcgen05 or is_by_hand))):
        return f"no block-scaled instruction is used on {chip}"
    if other := next((each.buffer.dtype for each in (gemm.a, gemm.b) if each.buffer.dtype not in FP8), None):
        return f"no block-scaled instruction takes {other}"
    if not _steps_evenly(gemm, depth, place):
        return f"`k_start` may not be a multiple of {depth}"
    if first % chip.warp_size or count % chip.warp_size:
        return f"threads {first} to {first + count - 1} are not whole warps"
    if chip.has("scaled_tcgen05") and gemm.mnk[0] % ir.CHUNK_ROWS:
        return f"tcgen05 scales {ir.CHUNK_ROWS} rows at a time, and M = {gemm.mnk[0]}"
    return None


def _in_shared(region: ir.Region, loc: Location) -> tuple[ir.Body, ir.Region]:
    """Return a matrix in shared memory, and the copy that brings it there from a fragment."""
    if region.buffer.scope is ir.Scope.SHARED:
        return (), region
    tile = ir.Buffer(f"{region.buffer.name}_shared", region.buffer.dtype, region.extents[-2:], ir.Scope.SHARED, loc=loc)
    message = f"`{region.buffer.name}` is first copied to a shared tile: a block-scaled product reads it from there"
    remark("gemm", "staged-operand", message, loc, slow=True)
    return (ir.Copy(region, ir.Region.whole(tile), loc=loc),), ir.Region.whole(tile)


def _with_shared_inputs(gemm: ir.Gemm, chip: Chip) -> ir.Body:
    """Scales are read from shared memory, and by `tcgen05` so are fp8 operands. float4 gets there when it is packed."""
    copies, regions = zip(*(_in_shared(each.words, gemm.loc) for each in gemm.operand_scales))
    gemm = gemm.with_scales(*(each._replace(words=words) for each, words in zip(gemm.operand_scales, regions)))
    if chip.has("scaled_tcgen05") and not _is_nvfp4(gemm):
        copy, a = _in_shared(gemm.a, gemm.loc)
        copies, gemm = (*copies, copy), replace(gemm, a=a)
    return *(each for copy in copies for each in copy), gemm


def _with_pairs(kernel: ir.Kernel, chip: Chip) -> ir.Kernel:
    """NVFP4 must be packed. MXFP4 is where that costs nothing, and else is multiplied as the MXFP8 that it is too.

    `tcgen05` takes two scales from a word for each 64 packed elements, so coarser ones rule packing out.
    """
    wanted = {
        gemm
        for gemm, place in walk_places(kernel.body, Place.of(kernel))
        if ir.is_scaled(gemm) and all(each.float4 for each in gemm.operand_scales)
        if _steps_evenly(gemm, MXFP4.depth, place)
        if chip.has("scaled_mma") or all(each.granularity <= MXFP4.block for each in gemm.operand_scales)
    }
    while True:
        tiles = packable_tiles(kernel, wanted, chip)
        kept = {each for each in wanted if _is_nvfp4(each) or {each.a.buffer, each.b.buffer} <= tiles}
        if kept == wanted:
            return with_packed_operands(kernel, wanted, tiles, chip)
        wanted = kept


def _unpacked_by_threads(copy: ir.Copy, place: Place, ids: BarrierIds) -> ir.Body:
    def element(at: tuple[ir.Var, ...]) -> ir.Stmt:
        pair = ir.Load(copy.src.buffer, copy.src.at((*at[:-1], at[-1] // 2)))
        return ir.Store(copy.dst.buffer, copy.dst.at(at), ir.float4_in(pair, at[-1]), loc=copy.loc)

    obstacle = "only a tile for block-scaled products of float4 by float4 keeps two elements in a byte"
    after = in_place_of_tma(copy, obstacle, place, ids) if copy.engine is ir.Engine.TMA else ()
    return parallel(copy.dst.shape, element, copy.loc), *after


def _check_by_hand(gemm: ir.TensorMemoryGemm, place: Place, context: Context) -> None:
    """Refuse what would need a conversion, or scales from past the end of their buffer."""
    if reason := _why_not_native(gemm, place, context):
        raise CompileError("layout", f"tcgen05 cannot make this product: {reason}", gemm.loc, fix=_INTO_A_FRAGMENT)
    for scales, rows in zip(gemm.operand_scales, gemm.mnk):
        words = scales.word_count(gemm.mnk[2], place.facts.alignment(scales.start))
        columns = words * ir.ceildiv(rows, ir.CHUNK_ROWS) * ir.CHUNK_COLUMNS
        if columns > scales.words.shape[-1]:
            message = (
                f"{gemm.mnk[2]} elements from `k_start` on may reach {words} words of scales in each of {rows} rows,"
                f" which take {columns} columns, and `{scales.words.buffer.name}` has {scales.words.shape[-1]}"
            )
            raise CompileError("layout", message, gemm.loc, fix="make `k_start` a multiple of K, or add columns")


def _check_start(gemm: ir.Gemm, scales: ir.Scales, rows: int, start: int) -> None:
    words, last = scales.words, gemm.mnk[2] - 1
    places = [scales.place(rows, rows - 1, k, start) for k in (0, last)]
    if not all(down < words.extents[-2] and 0 <= across < words.extents[-1] for down, across, _ in places):
        message = f"the scales of elements {start} to {start + last} lie outside `{words.buffer.name}`"
        fix = "count `k_start` from the first scale of that tile: pass 0 if it holds only this step's words"
        if scales.layout is ir.ScaleLayout.INTERLEAVED:
            fix = f"make K a divisor or a multiple of the {scales.word_depth} elements of a word"
        raise CompileError("layout", message, gemm.loc, fix=fix)


def _check_starts(kernel: ir.Kernel) -> None:
    """Refuse a loop that is sure to take `k_start` past a tile of scales, where a GPU would read other tiles' bytes."""
    values: dict[ir.Var, ir.Expr] = {}
    for stmt, ends in with_ends(kernel.body, {}):
        if isinstance(stmt, ir.Let):
            values[stmt.var] = ir.substitute(stmt.value, values)
        if not ir.is_scaled(stmt) or isinstance(stmt, ir.TensorMemoryGemm):
            continue
        for scales, rows in zip(stmt.operand_scales, stmt.mnk):
            start = ir.substitute(scales.start, values)
            if start.vars and start.vars <= ends.keys():
                steps = {
                    var: (*range(min(last, _FIRST_STEPS)), last) for var, (_, last) in ends.items() if var in start.vars
                }
                for at in itertools.product(*steps.values()):
                    with suppress(ir.NotAnIndex, ZeroDivisionError):
                        _check_start(stmt, scales, rows, int(ir.evaluate(start, dict(zip(steps, at)))))


def _with_scales_in_shared(kernel: ir.Kernel, chip: Chip) -> ir.Kernel:
    """For a GPU that has tensor memory, but whose block-scaled products have failed their self-test."""
    users = [each for each in ir.walk(kernel.body) if isinstance(each, ir.ScaleCopy) or _is_scaled_by_hand(each)]
    if users and kernel.paired:
        message = f"block-scaled products failed their self-test on this {chip}, and a pair's cannot be converted"
        raise CompileError("unsupported", message, users[0].loc, fix="leave `use_2cta` out")
    held = {each.dst.buffer.root for each in users if isinstance(each, ir.ScaleCopy)}
    held.update(scales.words.buffer.root for each in users if ir.is_scaled(each) for scales in each.operand_scales)
    body = ir.rewrite(kernel.body, lambda each: copied_by_threads(each) if isinstance(each, ir.ScaleCopy) else each)
    return replace_kernel_buffers(replace(kernel, body=body), {x: replace(x, tensor_memory=False) for x in held})


def _is_scaled_by_hand(stmt: ir.Stmt) -> TypeGuard[ir.TensorMemoryGemm]:
    return isinstance(stmt, ir.TensorMemoryGemm) and bool(stmt.scales)


def _needs_work(stmt: ir.Stmt) -> bool:
    return ir.is_scaled(stmt) or isinstance(stmt, ir.ScaleCopy) or (isinstance(stmt, ir.Copy) and stmt.unpacks)


@kernel_pass(needs={"find_roles", "find_pairs"}, before={"mark_wrapping", "lower_tensor_memory"})
def prepare_block_scales(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Pack the float4 operands of block-scaled products that the chip has instructions for, and convert the rest."""
    if not any(map(_needs_work, ir.walk(kernel.body))):
        return kernel
    _check_starts(kernel)
    chip, ids = context.chip, BarrierIds(kernel, context.chip)
    if chip.has("tcgen05") and not chip.has("scaled_tcgen05"):
        kernel = _with_scales_in_shared(kernel, chip)

    def choose(stmt: ir.Stmt, place: Place) -> ir.Body | None:
        if _is_scaled_by_hand(stmt) and chip.has("scaled_tcgen05"):
            _check_by_hand(stmt, place, context)
        if not ir.is_scaled(stmt):
            return None
        reason = _why_not_native(stmt, place, context)
        return converted(stmt, reason, place.group.first) if reason else _with_shared_inputs(stmt, chip)

    def unpack(stmt: ir.Stmt, place: Place) -> ir.Body | None:
        return _unpacked_by_threads(stmt, place, ids) if isinstance(stmt, ir.Copy) and stmt.unpacks else None

    copied = {each.src.buffer.root for each in ir.walk(kernel.body) if isinstance(each, ir.ScaleCopy)}
    kernel = replace(kernel, layout_hints=tuple(each for each in kernel.layout_hints if each[0] not in copied))
    return rewrite_kernel(_with_pairs(rewrite_kernel(kernel, choose), chip), unpack)
