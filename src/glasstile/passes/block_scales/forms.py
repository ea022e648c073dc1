"""Which block-scaled products run on the chip's own instructions, and with float4 in which form."""

from __future__ import annotations

from glasstile import ir
from glasstile.analysis.barrier_ids import BarrierIds
from glasstile.analysis.groups import Place, rewrite_kernel, walk_places
from glasstile.diagnostics import Location, remark
from glasstile.isa.chips import Chip
from glasstile.isa.nvidia.block_scale import MXFP4, MXFP8, NVFP4
from glasstile.isa.nvidia.sync import FenceProxyAsync
from glasstile.passes.block_scales.conversion import converted
from glasstile.passes.block_scales.packing import packable_tiles, with_packed_operands
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.gemm.plan import FP8
from glasstile.passes.tile_opts.tiles import parallel


def _is_nvfp4(gemm: ir.Gemm) -> bool:
    return gemm.operand_scales[0].granularity == NVFP4.block


def _steps_evenly(gemm: ir.Gemm, depth: int, place: Place) -> bool:
    """Whether the tile starts and ends where an instruction of that depth does."""
    starts = (place.facts.alignment(each.start) for each in gemm.operand_scales)
    return all(each % depth == 0 for each in (gemm.mnk[2], *starts))


def _why_not_native(gemm: ir.Gemm, place: Place, chip: Chip) -> str | None:
    depth, (first, count) = (NVFP4 if _is_nvfp4(gemm) else MXFP8).depth, place.group
    if not chip.has("scaled_mma"):
        return f"no block-scaled instruction is used on {chip}"
    if other := next((each.buffer.dtype for each in (gemm.a, gemm.b) if each.buffer.dtype not in FP8), None):
        return f"no block-scaled instruction takes {other}"
    if not _steps_evenly(gemm, depth, place):
        return f"`k_start` may not be a multiple of {depth}"
    if first % chip.warp_size or count % chip.warp_size:
        return f"threads {first} to {first + count - 1} are not whole warps"
    return None


def _in_shared(region: ir.Region, loc: Location) -> tuple[ir.Body, ir.Region]:
    """Return a matrix in shared memory, and the copy that brings it there from a fragment."""
    if region.buffer.scope is ir.Scope.SHARED:
        return (), region
    tile = ir.Buffer(f"{region.buffer.name}_shared", region.buffer.dtype, region.extents[-2:], ir.Scope.SHARED, loc=loc)
    message = f"`{region.buffer.name}` is first copied to a shared tile: a block-scaled product reads it from there"
    remark("gemm", "staged-operand", message, loc, slow=True)
    return (ir.Copy(region, ir.Region.whole(tile), loc=loc),), ir.Region.whole(tile)


def _with_shared_scales(gemm: ir.Gemm) -> ir.Body:
    (first, a), (second, b) = (_in_shared(each.words, gemm.loc) for each in gemm.operand_scales)
    scales = (each._replace(words=words) for each, words in zip(gemm.operand_scales, (a, b)))
    return *first, *second, gemm.with_scales(*scales)


def _with_pairs(kernel: ir.Kernel) -> ir.Kernel:
    """NVFP4 must be packed. MXFP4 is where that costs nothing, and else is multiplied as the MXFP8 that it is too."""
    wanted = {
        gemm
        for gemm, place in walk_places(kernel.body, Place.of(kernel))
        if isinstance(gemm, ir.Gemm) and gemm.scales and all(each.float4 for each in gemm.operand_scales)
        if _steps_evenly(gemm, MXFP4.depth, place)
    }
    while True:
        tiles = packable_tiles(kernel, wanted)
        kept = {each for each in wanted if _is_nvfp4(each) or {each.a.buffer, each.b.buffer} <= tiles}
        if kept == wanted:
            return with_packed_operands(kernel, wanted, tiles)
        wanted = kept


def _unpacked_by_threads(copy: ir.Copy, place: Place, ids: BarrierIds) -> ir.Body:
    """Whoever signals the copy's barrier must know that the whole tile has landed."""
    message = "the threads make this copy themselves: the tile has a byte for each float4, since not only products of"
    remark("tma", "no-tma-copy", f"{message} two such tiles read it", copy.loc, slow=True)

    def element(at: tuple[ir.Var, ...]) -> ir.Stmt:
        pair = ir.Load(copy.src.buffer, copy.src.at((*at[:-1], at[-1] // 2)))
        return ir.Store(copy.dst.buffer, copy.dst.at(at), ir.float4_in(pair, at[-1]), loc=copy.loc)

    loop, fence = parallel(copy.dst.shape, element, copy.loc), ir.Call(FenceProxyAsync(), loc=copy.loc)
    return loop, fence, *ids.barrier(place.group, "the copy ends", copy.loc)


def _needs_work(stmt: ir.Stmt) -> bool:
    return (isinstance(stmt, ir.Gemm) and bool(stmt.scales)) or (isinstance(stmt, ir.Copy) and stmt.unpacks)


@kernel_pass(needs={"find_roles"}, before={"mark_wrapping", "lower_tensor_memory"})
def prepare_block_scales(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Pack the float4 operands of block-scaled products that the chip has instructions for, and convert the rest."""
    if not any(map(_needs_work, ir.walk(kernel.body))):
        return kernel
    ids = BarrierIds(kernel, context.chip)

    def choose(stmt: ir.Stmt, place: Place) -> ir.Body | None:
        if not isinstance(stmt, ir.Gemm) or not stmt.scales:
            return None
        reason = _why_not_native(stmt, place, context.chip)
        return (converted(stmt, reason),) if reason else _with_shared_scales(stmt)

    def unpack(stmt: ir.Stmt, place: Place) -> ir.Body | None:
        return _unpacked_by_threads(stmt, place, ids) if isinstance(stmt, ir.Copy) and stmt.unpacks else None

    return rewrite_kernel(_with_pairs(rewrite_kernel(kernel, choose)), unpack)
