"""Whether a kernel's products run as `tcgen05.mma`, and in which shapes.

Their fragments keep layouts in registers, like any other product's: those in which `tcgen05.ld` delivers them. All of
a kernel's products use tensor memory or none does, since `mma.sync` would want other layouts of the same fragments.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from glasstile import ir
from glasstile.analysis.blocks import depends_on_block_order
from glasstile.analysis.dependence import leaves_loop, overwritten
from glasstile.analysis.groups import Group, Place, walk_places
from glasstile.analysis.products import columns_for, columns_for_scales, commits_bytes, operand_words
from glasstile.analysis.resources import free_shared_bytes
from glasstile.diagnostics import Location, remark
from glasstile.isa.chips import WARPGROUP, Chip
from glasstile.isa.machine import Asm
from glasstile.isa.nvidia import tcgen05, wgmma
from glasstile.isa.nvidia.block_scale import kind_of
from glasstile.isa.nvidia.scaled_tcgen05 import ScaledMma
from glasstile.layout import Layout
from glasstile.passes.context import Context
from glasstile.passes.gemm.choice import reads_in_place
from glasstile.passes.gemm.operands import Operand, is_whole_fragment
from glasstile.passes.gemm.plan import Atom, Piece, Tiling, has_tensor_core_form
from glasstile.passes.gemm.scales import fits_scales, shaping_dtype
from glasstile.passes.layouts.swizzle import Candidates

_SHAPES = ((128, 1), (128, 2), (64, 1))  # an instruction's m, and the warpgroups that hold its result


class _Unfit(Exception):
    def __init__(self, reason: str, loc: Location) -> None:
        super().__init__(reason)
        self.loc = loc


def _atom(m: int, n: int, warpgroups: int, gemm: ir.Gemm) -> Atom:
    """Along n and k the registers are laid out as wgmma's."""
    a, b, dtype = gemm.a.buffer.dtype, gemm.b.buffer.dtype, tcgen05.sums_dtype(shaping_dtype(gemm))
    rows, sums, operand = tcgen05.row_digits(m, warpgroups), wgmma.accumulator_layout(n), wgmma.operand_layout(a)
    left, result = Layout((m, operand.shape[1]), [rows, operand.dims[1]]), Layout((m, n), [rows, sums.dims[1]])
    instruction = ScaledMma(kind_of(gemm).name) if gemm.scales else tcgen05.Mma(tcgen05.FORMATS[a][0])
    return Atom("tcgen05", Piece(a, left, ()), Piece(b, left, ()), Piece(dtype, result, ()), instruction)


def _tilings(gemm: ir.Gemm, group: Group) -> Iterator[Tiling]:
    """Yield the tilings that need neither padding nor replicas."""
    (m, n, _), a = gemm.mnk, shaping_dtype(gemm)
    for rows, warpgroups in _SHAPES:
        units, rest = divmod(group.count, warpgroups * WARPGROUP)
        for down in (each for each in range(1, units + 1) if not rest and units % each == 0):
            step, across = tcgen05.n_step(rows, a), units // down
            widths = [each for each in range(step, tcgen05.MOST_N + 1, step) if n % (each * across) == 0]
            widths = [each for each in widths if fits_scales(gemm, rows, each)]
            if widths and m % (rows * down) == 0:
                yield Tiling(_atom(rows, max(widths), warpgroups, gemm), gemm.mnk, (down, across), group)


def _tiling(gemm: ir.Gemm, place: Place, kernel: ir.Kernel, candidates: Candidates, chip: Chip) -> Tiling:
    (m, n, k), (a, b) = gemm.mnk, Operand.both(gemm)
    if not has_tensor_core_form(a.dtype, b.dtype) or not chip.has(tcgen05.feature_for(shaping_dtype(gemm))):
        raise _Unfit(f"this one multiplies {a.dtype} by {b.dtype}", gemm.loc)
    if any(isinstance(each, ir.For | ir.While) and leaves_loop(each.body) for each in place.parents):
        raise _Unfit("an iteration of this one's loop may end early; shorten the loop's extent instead", gemm.loc)
    tested = (buffer for each in place.parents if isinstance(each, ir.While) for buffer in each.condition.buffers)
    if any(buffer.scope is ir.Scope.FRAGMENT for buffer in tested):
        raise _Unfit("the condition of this one's loop reads a fragment; copy that element to a variable", gemm.loc)
    if gemm.c.buffer.scope is ir.Scope.FRAGMENT and gemm.c.buffer.root.layout is not None:
        raise _Unfit(f"`{gemm.c.buffer.name}` has a layout of its own", gemm.loc)
    if k % (depth := wgmma.DEPTH_BYTES // a.dtype.bytes):
        raise _Unfit(f"K = {k} is not a multiple of {depth}", gemm.loc)
    options = list(_tilings(gemm, place.group))
    if not options:
        least = "128 x 16" if gemm.scales else "64 x 8"
        raise _Unfit(f"{m} x {n} does not divide into tiles of {least} among the warpgroups", gemm.loc)
    # Whole rows keep a reduction within a warp, and 128 of them use all the lanes.
    tiling = min(options, key=lambda each: (each.grid[1], -each.atom.mnk[0]))
    if tiling.result.slots > chip.registers_per_thread:
        raise _Unfit(f"each thread's share of the result needs {tiling.result.slots} registers", gemm.loc)
    restaged_bytes = sum(
        operand.shape[0] * k * operand.dtype.bytes
        for axis, operand in enumerate((a, b))
        if (axis or operand.buffer.scope is not ir.Scope.FRAGMENT)
        and not reads_in_place(operand, tiling.atom.mnk[axis], candidates, place)
    )
    if restaged_bytes > max(free_shared_bytes(kernel, chip), 0):
        raise _Unfit("shared memory has no room to lay an operand out for it", gemm.loc)
    return tiling


def _most_columns(kernel: ir.Kernel, tilings: dict[ir.Gemm, Tiling]) -> int:
    """A bound: later passes may give an accumulator another fragment wherever it is overwritten."""
    versions = Counter(root for stmt in ir.walk(kernel.body) for root in overwritten(stmt))
    seen: Counter[tuple[ir.Buffer, Layout]] = Counter()
    total = columns_for_scales(tilings)
    for gemm, tiling in tilings.items():
        c = gemm.c.buffer
        seen[c, tiling.result] += 1
        is_direct = is_whole_fragment(gemm.c) and c.dtype == tiling.atom.c.dtype
        is_new = not is_direct or seen[c, tiling.result] <= max(versions[c], 1)
        held = gemm.a.buffer.scope is ir.Scope.FRAGMENT
        total += columns_for(tiling, tiling.share[1]) * is_new + columns_for(tiling, operand_words(gemm)) * held
    return total


def _chosen(kernel: ir.Kernel, candidates: Candidates, chip: Chip) -> dict[ir.Gemm, Tiling]:
    products = [each for each in walk_places(kernel.body, Place.of(kernel)) if isinstance(each[0], ir.Gemm)]
    if not products:
        return {}
    loc = products[0][0].loc
    if kernel.threads % WARPGROUP:
        raise _Unfit(f"the block's {kernel.threads} threads are not whole warpgroups of {WARPGROUP}", loc)
    if kernel.cluster > 1 or depends_on_block_order(kernel):
        raise _Unfit("blocks that wait for each other could hang while one waits for tensor memory", loc)
    tiles = (each for each in kernel.buffers if each.scope is ir.Scope.SHARED and each.base is None)
    if 0 <= chip.shared_bytes_per_block - sum(each.size_bytes for each in tiles) < commits_bytes():
        raise _Unfit(f"shared memory has no room for their mbarriers, which take {commits_bytes()} bytes", loc)
    for stmt in ir.walk(kernel.body):
        if isinstance(stmt, ir.Call) and isinstance(stmt.instruction, Asm) and "tcgen05." in stmt.instruction.text:
            raise _Unfit("the kernel uses tensor memory by hand", stmt.loc)
        if isinstance(stmt, ir.Role | ir.Return):
            raise _Unfit("the kernel has roles of its own, or some threads may return early", stmt.loc)
    tilings = {
        gemm: _tiling(gemm, place, kernel, candidates, chip) for gemm, place in products if isinstance(gemm, ir.Gemm)
    }
    if (columns := _most_columns(kernel, tilings)) > tcgen05.COLUMNS:
        raise _Unfit(f"they may need {columns} of tensor memory's {tcgen05.COLUMNS} columns; use smaller tiles", loc)
    return tilings


def why_not_tensor_memory(kernel: ir.Kernel, context: Context) -> str | None:
    """Return why a kernel's products cannot use `tcgen05`, on a chip that has it."""
    try:
        _chosen(kernel, Candidates(kernel), context.chip)
    except _Unfit as unfit:
        return str(unfit)
    return None


def tensor_memory_tilings(
    kernel: ir.Kernel, candidates: Candidates, context: Context
) -> dict[tuple[ir.Gemm, Group], Tiling]:
    """Return a tiling for every product, or none, with a remark that says why."""
    if not (context.chip.has("tcgen05") and context.options.tcgen05):
        return {}
    try:
        return {(gemm, tiling.group): tiling for gemm, tiling in _chosen(kernel, candidates, context.chip).items()}
    except _Unfit as unfit:
        remark("gemm", "no-tcgen05", f"the kernel's products do not use tcgen05: {unfit}", unfit.loc, slow=True)
        return {}
