"""`T.alloc_tmem`, `T.tcgen05_gemm` and their copies, as instructions.

Until this pass such a buffer is shared memory with a mark, which gives the program its meaning in the simulator. The
user places the commits and their waits. The allocation, the fences and the barriers within a group are added here.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from glasstile import ir
from glasstile.analysis.barrier_ids import BarrierIds
from glasstile.analysis.groups import Group, Place, rewrite_kernel, rewrite_places, walk_places
from glasstile.analysis.uniformity import Uniformity
from glasstile.diagnostics import CompileError, Location
from glasstile.isa.chips import WARPGROUP, Chip
from glasstile.isa.nvidia import tcgen05, wgmma
from glasstile.isa.nvidia.sync import ClusterBarrier, MbarrierWait
from glasstile.layout import Layout, slot, thread
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.gemm.operands import Operand
from glasstile.passes.gemm.plan import has_tensor_core_form
from glasstile.passes.gemm.registers import loop
from glasstile.passes.gemm.scales import chunk_copies, fits_scales, remark_instruction, scaled_call, shaping_dtype
from glasstile.passes.gemm.tcgen05 import Allocation, fenced, moves, row_moves
from glasstile.passes.gemm.warpgroup import descriptor
from glasstile.passes.layouts.swizzle import Candidates, layout_through, with_layouts
from glasstile.passes.normalize.target import split_promises
from glasstile.passes.tile_opts.tiles import parallel

_WORD_BYTES = 4


def _refusal(message: str, *locations: Location, fix: str = "") -> CompileError:
    return CompileError("tensor_memory", message, *locations, fix=fix)


class _Tile(NamedTuple):
    """A buffer's columns. Its matrices lie side by side, in bands of up to 128 rows. Sums are kept in 32 bits."""

    buffer: ir.Buffer
    dtype: ir.DType
    first: int = 0

    @property
    def m(self) -> int:
        return min(self.buffer.dims[-2], tcgen05.LANES)

    @property
    def bands(self) -> int:
        return self.buffer.dims[-2] // self.m

    @property
    def packed(self) -> int:
        return _WORD_BYTES // self.dtype.bytes

    @property
    def band_columns(self) -> int:
        return tcgen05.aligned_columns(ir.ceildiv(self.buffer.dims[-1], self.packed))

    @property
    def columns(self) -> int:
        return math.prod(self.buffer.dims[:-2]) * self.bands * self.band_columns

    def column(self, region: ir.Region, band: int) -> ir.Expr:
        *leading, top, left = (ir.cast(each, ir.INT32) for each in region.origin)
        matrix = sum(index * step for index, step in zip(leading, ir.row_major(self.buffer.dims[:-2])))
        return left // self.packed + (matrix * self.bands + top // self.m + band) * self.band_columns + self.first

    def check(self, region: ir.Region, unit: int, place: Place, loc: Location) -> None:
        """A region is whole bands of one matrix, in steps of `unit` columns."""
        *leading, rows, width = region.extents
        if any(each != 1 for each in leading) or any(
            place.facts.alignment(x) % self.m for x in (rows, region.origin[-2])
        ):
            raise _refusal(f"this must use all {self.m} rows of a band of one matrix of `{self.buffer.name}`", loc)
        if not isinstance(width, int) or width % unit or place.facts.alignment(region.origin[-1]) % unit:
            raise _refusal(f"this must start and end at multiples of {unit} columns of `{self.buffer.name}`", loc)


def _tiles(kernel: ir.Kernel, buffers: list[ir.Buffer]) -> dict[ir.Buffer, _Tile]:
    products = [each for each in ir.walk(kernel.body) if isinstance(each, ir.TensorMemoryGemm)]
    sums, tiles, used = {each.c.buffer: tcgen05.sums_dtype(shaping_dtype(each)) for each in products}, {}, 0
    for buffer in buffers:
        tiles[buffer] = _Tile(buffer, sums.get(buffer, buffer.dtype), used)
        used += tiles[buffer].columns
    if used > tcgen05.COLUMNS:
        error = _refusal(
            f"these need {used} columns of tensor memory, and there are {tcgen05.COLUMNS}",
            *(each.loc for each in buffers),
            fix="use smaller tiles, or fewer of them",
        )
        error.labels = [f"`{each.buffer.name}`: {each.columns} columns" for each in tiles.values()]
        raise error
    for view in (each for each in kernel.buffers if each.base in tiles):
        tile = tiles[view] = _Tile(view, sums.get(view, view.dtype), tiles[view.root].first)
        rows = {(each.dims[-2:-1], each.dims[-1] * each.dtype.bytes) for each in (view, view.root)}
        is_as_declared = all(each.dtype.bytes == each.buffer.dtype.bytes for each in (tile, tiles[view.root]))
        if len(rows) > 1 or view.strides is not None or view.dtype.bits > 32 or not is_as_declared:
            fix = "keep the number of rows and the bytes of each, and declare sums with 32 bits"
            raise _refusal(f"tensor memory cannot be seen as `{view.name}`", view.loc, view.root.loc, fix=fix)
    return tiles


def _rows(gemm: ir.TensorMemoryGemm) -> int:
    """Return the m of each instruction."""
    return min(gemm.mnk[0], tcgen05.LANES) * gemm.blocks


def _width(gemm: ir.TensorMemoryGemm) -> int:
    """Return the n of each instruction."""
    (m, n, k), (a, b) = gemm.mnk, (each.dtype for each in Operand.both(gemm))
    if not has_tensor_core_form(a, b) or a not in tcgen05.FORMATS:
        fix = "use float16, bfloat16, float32, fp8 or 8-bit integers, or `T.gemm` into a fragment"
        raise _refusal(f"tcgen05 does not multiply {a} by {b}", gemm.loc, fix=fix)
    if gemm.paired and (m < tcgen05.LANES or n > tcgen05.MOST_N):
        message = f"each block of a pair has 128 or 256 rows of up to {tcgen05.MOST_N} sums, and this is {m} x {n}"
        raise _refusal(message, gemm.loc, fix="change the tiles, or leave `use_2cta` out")
    step = tcgen05.n_step(_rows(gemm), shaping_dtype(gemm), gemm.a.buffer.root.tensor_memory)
    depth = wgmma.DEPTH_BYTES // a.bytes
    if n % step or k % depth:
        raise _refusal(f"N must be a multiple of {step} and K of {depth}, and they are {n} and {k}", gemm.loc)
    widths = (each for each in range(step, tcgen05.MOST_N + 1, step) if n % each == 0)
    return max(each for each in widths if fits_scales(gemm, _rows(gemm) // gemm.blocks, each))


def _with_operand_layouts(kernel: ir.Kernel) -> ir.Kernel:
    candidates, allowed = Candidates(kernel), dict[ir.Buffer, list[object]]()
    for gemm, place in walk_places(kernel.body, Place.of(kernel)):
        if not isinstance(gemm, ir.TensorMemoryGemm):
            continue
        for operand, span in zip(Operand.both(gemm), (_rows(gemm) // gemm.blocks, _width(gemm) // gemm.blocks)):
            if not (root := operand.buffer.root).tensor_memory:
                allowed[root] = [
                    each
                    for each in allowed.get(root, candidates.of(root))
                    if operand.fits_descriptor(layout_through(operand.buffer, each), span, place.facts, 1)
                ]
                if not allowed[root]:
                    fix = (
                        "give it a tile of its own, with k as its last dimension unless its elements have 8 or 16 bits"
                    )
                    raise _refusal(f"tcgen05 cannot read {operand.name} (`{root.name}`) where it is", gemm.loc, fix=fix)
    return with_layouts(kernel, {root: candidates.best(root, layouts) for root, layouts in allowed.items()})


def _read_marks(roots: Iterable[ir.Buffer], last: bool = False) -> ir.Body:
    return tuple(ir.Call(tcgen05.Reads(last), (ir.Address(each, (ir.ZERO,) * len(each.shape)),)) for each in roots)


def _waits_for_all_products(wait: ir.Stmt, statements: list[tuple[ir.Stmt, Place]]) -> bool:
    """Whether it waits for the only phase of a barrier, which one commit ends that follows all of the products."""
    if not ir.is_call(wait, MbarrierWait) or ir.as_int(wait.inputs[1]) != 0:
        return False
    barrier, products = (
        wait.inputs[0].buffers,
        [each for each in statements if isinstance(each[0], ir.TensorMemoryGemm)],
    )
    signals = [
        (at, stmt, place)
        for at, (stmt, place) in enumerate(statements)
        if not ir.is_call(stmt, MbarrierWait) and any(each.buffers & barrier for each in ir.expressions(stmt))
    ]
    if len(signals) != 1 or any(each.arrivals != (1,) for each in barrier):
        return False
    ((at, commit, place),) = signals
    return (
        (ir.is_call(commit, tcgen05.Commit) or isinstance(commit, ir.TensorMemoryGemm))
        and not any(isinstance(each, ir.For | ir.While) for each in place.parents)
        and not any(isinstance(stmt, ir.TensorMemoryGemm) for stmt, _ in statements[at + 1 :])
        and all(each.group == place.group for _, each in products)
    )


def _with_operands_freed(kernel: ir.Kernel) -> ir.Kernel:
    """Once the whole block has waited for its last product, later tiles may take the operands' shared memory."""
    statements = list(walk_places(kernel.body, Place.of(kernel)))
    wait = next((each for each in kernel.body if _waits_for_all_products(each, statements)), None)
    if wait is None:
        return kernel
    operands: dict[ir.Buffer, None] = {}
    others: set[ir.Buffer] = set()  # an address or a TMA store may outlive the products
    for stmt, _ in statements:
        if isinstance(stmt, ir.TensorMemoryGemm):
            operands |= {each.buffer.root: None for each in (stmt.a, stmt.b) if not each.buffer.root.tensor_memory}
        elif isinstance(stmt, ir.Copy):
            others.add(stmt.src.buffer.root)
        else:
            others.update(each.root for expr in ir.expressions(stmt) for each in ir.addressed_buffers(expr))
    marks = tuple(replace(each, loc=wait.loc) for each in _read_marks((x for x in operands if x not in others), True))
    return replace(kernel, body=ir.rewrite(kernel.body, lambda stmt: (stmt, *marks) if stmt is wait else stmt))


def _only_copies(branch: ir.If) -> bool:
    """Whether it uses tensor memory, and nothing in it needs other warps."""
    return any(each.tensor_memory for each in ir.buffers_in((branch,))) and not any(
        isinstance(each, ir.Role | ir.Gemm | ir.Barrier | ir.Break | ir.Continue)
        or (isinstance(each, ir.Call) and each.instruction.synchronizes)
        for each in ir.walk((branch,))
    )


def _matrices(copy: ir.Copy, loc: Location) -> list[ir.Copy]:
    """Cut a copy along its first dimension."""

    def part(region: ir.Region, index: int) -> ir.Region:
        extents = tuple(1 if axis == region.axes[0] else each for axis, each in enumerate(region.extents))
        return ir.Region(region.buffer, region.at([index, *[0] * len(region.axes[1:])]), extents)

    if not isinstance(count := copy.src.shape[0], int):
        raise _refusal("a copy of tensor memory needs a constant number of matrices", loc)
    return [replace(copy, src=part(copy.src, index), dst=part(copy.dst, index)) for index in range(count)]


class _Lowering:
    def __init__(self, kernel: ir.Kernel, buffers: list[ir.Buffer], chip: Chip) -> None:
        self.tiles, self.ids = _tiles(kernel, buffers), BarrierIds(kernel, chip)
        self.allocation = Allocation(sum(self.tiles[each].columns for each in buffers), kernel.paired, buffers[0].loc)
        self.chip, self.uniformity = chip, Uniformity(kernel.body)
        self.waits: dict[Group, tuple[ir.Buffer, ir.Buffer]] = {}  # the mbarrier and the phase of a group's `T.gemm`s

    def _barrier(self, place: Place, loc: Location) -> ir.Body:
        return self.ids.barrier(place.group, "the threads share tensor memory", loc, loc)

    def _is_per_warp(self, place: Place) -> bool:
        """Whether a branch may part the warps of one warpgroup. Each has its own lanes, so they need not meet in it."""
        within = itertools.takewhile(lambda each: not isinstance(each, ir.Role), reversed(place.parents))
        branches = (each for each in within if isinstance(each, ir.If) and _only_copies(each))
        return place.group.count == WARPGROUP and any(self.uniformity.varies(each.condition) for each in branches)

    def _completion(self, place: Place, loc: Location) -> tuple[ir.Stmt, ir.Body]:
        """Return the commit for a product that waits for itself, and the wait."""
        if place.group not in self.waits:
            done = ir.Buffer("product_done", ir.UINT64, (1,), ir.Scope.SHARED, arrivals=(1,), loc=loc)
            self.waits[place.group] = done, ir.Buffer("product_phase", ir.INT32, (), ir.Scope.LOCAL, loc=loc)
        done, phase = self.waits[place.group]
        barrier = ir.Address(done, (ir.ZERO,))
        wait = ir.Call(MbarrierWait(), (barrier, ir.Load(phase))), ir.Store(phase, (), ir.Load(phase) ^ 1)
        return ir.Call(tcgen05.Commit(self.allocation.paired), (barrier,)), wait

    def _scales_at(self, words: ir.Region, place: Place, loc: Location) -> ir.Expr:
        if place.facts.alignment(words.origin[-1]) % ir.CHUNK_COLUMNS:
            raise _refusal(
                f"scales must start at a multiple of {ir.CHUNK_COLUMNS} columns of `{words.buffer.name}`", loc
            )
        return self.allocation.base + self.tiles[words.buffer].column(words, 0)

    def scale_copy(self, copy: ir.ScaleCopy, place: Place) -> ir.Body:
        source, loc = copy.src, copy.loc
        if place.facts.alignment(source.buffer.offset(source.origin)) % ir.CHUNK_COLUMNS:
            raise _refusal(f"these scales may not start at a multiple of 16 bytes of `{source.buffer.name}`", loc)
        copies = chunk_copies(source, self._scales_at(copy.dst, place, loc), copy.dst.shape[-1], copy.paired)
        issued = ir.If(ir.eq(ir.THREAD, place.group.first), (ir.Call(tcgen05.FenceAfterSync()), *copies))
        return *self._barrier(place, loc), *_read_marks([source.buffer]), issued

    def product(self, gemm: ir.TensorMemoryGemm, place: Place) -> ir.Body:
        (a, b), n, loc, base = Operand.both(gemm), _width(gemm), gemm.loc, self.allocation.base
        sums, held, k = self.tiles[gemm.c.buffer], self.tiles.get(a.buffer), wgmma.DEPTH_BYTES // a.dtype.bytes
        if place.group.first % tcgen05.WARP_LANES or place.group.count % tcgen05.WARP_LANES:
            raise _refusal("the threads that start a product must be whole warps", loc)
        if not self.chip.has(tcgen05.feature_for(shaping_dtype(gemm))):
            fix = "use `T.gemm` into a `T.alloc_fragment`"
            raise CompileError("unsupported", f"{self.chip} has no tcgen05 product of {a.dtype}", loc, fix=fix)
        sums.check(gemm.c, 8, place, loc)
        if held is not None:
            held.check(gemm.a, k, place, loc)
            if held.m != sums.m:
                raise _refusal(f"`{a.buffer.name}` and `{sums.buffer.name}` must have the same rows in a band", loc)
            if held.dtype != a.dtype:
                raise _refusal(f"`{a.buffer.name}` holds sums too, so it must be float32", loc)
        instruction, steps = tcgen05.Mma(tcgen05.FORMATS[a.dtype][0], held is not None, gemm.paired), gemm.mnk[2] // k
        product = tcgen05.Product(_rows(gemm), n, a.dtype, b.dtype, not a.k_major, not b.k_major)
        shape = ir.Const(product.bits, ir.UINT32)
        if gemm.scales:
            remark_instruction(gemm)
        scales = [self._scales_at(each.words, place, loc) for each in gemm.operand_scales]

        def products(step: ir.Expr) -> ir.Body:
            facts = place.facts.ranging((step, steps)) if isinstance(step, ir.Var) else place.facts
            keep, calls = ir.select(ir.eq(step, 0), ir.cast(~gemm.clear, ir.INT32), 1), []
            for band in range(gemm.mnk[0] // sums.m):
                if held is not None:
                    left = base + held.column(gemm.a, band) + step * tcgen05.STEP_COLUMNS
                else:
                    left = descriptor(a, band * sums.m, step * k, facts, tcgen05.DESCRIPTOR_VERSION)
                for first in range(0, gemm.mnk[1], n):
                    right = descriptor(b, first, step * k, facts, tcgen05.DESCRIPTOR_VERSION)
                    result = base + sums.column(gemm.c, band) + first
                    call = ir.Call(instruction, (result, left, right, shape, keep))
                    calls.append(scaled_call(call, gemm, n, (band * sums.m, first), step, scales))
            return tuple(calls)

        commits, wait = list[ir.Stmt](), ir.Body()
        if gemm.barrier is not None:
            commits.append(ir.Call(tcgen05.Commit(gemm.paired, gemm.paired), (gemm.barrier,)))
        if gemm.wait:
            commit, wait = self._completion(place, loc)
            commits.append(commit)
        issued = ir.Call(tcgen05.FenceAfterSync()), *loop("k", steps, products, ir.LoopKind.UNROLLED), *commits
        marks = _read_marks(each.buffer for each in (a, b) if each.buffer not in self.tiles)
        return *self._barrier(place, loc), *marks, ir.If(ir.eq(ir.THREAD, place.group.first), issued), *wait

    def copy(self, copy: ir.Copy, place: Place) -> ir.Body:
        """It goes through registers. With 128 rows each thread gets one, and several warpgroups split the columns."""
        loads, loc, (first, threads) = copy.src.buffer in self.tiles, copy.loc, place.group
        region, other = (copy.src, copy.dst) if loads else (copy.dst, copy.src)
        if other.buffer in self.tiles or other.buffer.scope is ir.Scope.LOCAL or copy.engine is not ir.Engine.THREADS:
            raise _refusal("tensor memory cannot be copied in this way", loc, fix="`T.copy` it through a fragment")
        if first % WARPGROUP or threads % WARPGROUP:
            message = f"threads {first} to {first + threads - 1} cannot reach all the lanes of tensor memory"
            raise _refusal(message, loc, fix=f"copy it in whole warpgroups of {WARPGROUP} threads")
        if any(each != 1 for each in region.extents[:-2]):
            return tuple(each for part in _matrices(copy, loc) for each in self.copy(part, place))
        tile = self.tiles[region.buffer]
        across, words = threads // WARPGROUP, 2 if tile.packed == 1 else 1
        run = words * tile.packed
        tile.check(region, 4 * run * across, place, loc)
        rows, width = region.shape
        assert isinstance(rows, int) and isinstance(width, int)
        share, kind = width // across, tcgen05.Load if loads else tcgen05.Store
        held = ir.Buffer(f"{tile.buffer.name}_held", tile.dtype, (rows * width // threads,), ir.Scope.LOCAL, loc=loc)
        own = self.allocation.base + (ir.THREAD - first) // WARPGROUP * (share // tile.packed)
        corners = [own + tile.column(region, band) for band in range(rows // tile.m)]
        if tile.m == tcgen05.LANES:
            down, along, calls = (
                [slot(len(corners)), thread(WARPGROUP, 1)],
                [slot(share)],
                row_moves(kind, held, corners),
            )
        else:
            down, along = tcgen05.row_digits(tile.m, 1), [slot(share // (4 * run)), thread(4, 1), slot(run)]
            calls = moves(kind, held, words, corners, tile.m, 1)
        layout = Layout((rows, width), [down, [thread(across, WARPGROUP), *along]], threads, first)

        def element(at: tuple[ir.Var, ...]) -> ir.Stmt:
            index = (ir.as_expr(layout.slot_of(at)),)
            value = ir.cast(ir.Load(held, index) if loads else ir.Load(other.buffer, other.at(at)), tile.buffer.dtype)
            target, where = (other.buffer, other.at(at)) if loads else (held, index)
            return ir.Store(target, where, ir.cast(value, target.dtype))

        elements = parallel((rows, width), element, loc, layout)
        before, after = (() if self._is_per_warp(place) else self._barrier(place, loc) for _ in range(2))
        body = *before, *fenced(calls, loc), *after
        return (*body, elements) if loads else (elements, *body)

    def statement(self, stmt: ir.Stmt, place: Place) -> ir.Body | None:
        if isinstance(stmt, ir.Return):
            fix = "put the rest of the kernel under an `if`"
            raise _refusal("a block that returns early would not free its tensor memory", stmt.loc, fix=fix)
        if isinstance(stmt, ir.If) and self._is_per_warp(place.inside(stmt)) and not self._is_per_warp(place):
            arms = [rewrite_places(arm, place.inside(stmt, n), self.statement) for n, arm in enumerate(ir.bodies(stmt))]
            return *self._barrier(place, stmt.loc), ir.with_bodies(stmt, arms), *self._barrier(place, stmt.loc)
        used = [
            each
            for each in ir.buffers_in((ir.with_bodies(stmt, [()] * len(ir.bodies(stmt))),))
            if each.root in self.tiles
        ]
        if not used:
            return None
        is_plain = not any(buffer.root in self.tiles for expr in ir.expressions(stmt) for buffer in expr.buffers)
        if is_plain and isinstance(stmt, ir.TensorMemoryGemm):
            body = self.product(stmt, place)
        elif is_plain and isinstance(stmt, ir.ScaleCopy):
            body = self.scale_copy(stmt, place)
        elif is_plain and isinstance(stmt, ir.Copy) and not stmt.adds:
            body = self.copy(stmt, place)
        else:
            message = f"`{used[0].name}` is in tensor memory, which only products and `T.copy` can use"
            raise _refusal(message, stmt.loc, fix="copy it to a fragment first")
        return ir.rewrite(body, lambda each: replace(each, loc=stmt.loc))


@kernel_pass(needs={"find_roles", "specialize"}, before={"simplify"})
def lower_tensor_memory(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Give the user's buffers in tensor memory their columns, and turn their products and copies into instructions."""
    buffers = [each for each in kernel.buffers if each.tensor_memory and each.base is None]
    commits = [each for each in ir.walk(kernel.body) if ir.is_call(each, tcgen05.Commit)]
    if (buffers or commits) and not context.chip.has("tcgen05"):
        fix = "use `T.gemm` into a `T.alloc_fragment`, which runs on every chip, or compile for sm_100a"
        loc = buffers[0].loc if buffers else commits[0].loc
        raise CompileError("unsupported", f"{context.chip} has no tensor memory", loc, fix=fix)
    if kernel.paired and not context.chip.has("tcgen05_pairs"):
        message = f"products by pairs of blocks failed their self-test on this {context.chip}"
        raise CompileError("unsupported", message, kernel.body[-1].loc, fix="leave `use_2cta` out")
    if not buffers:
        return kernel
    kernel = _with_operands_freed(_with_operand_layouts(kernel))
    lowering = _Lowering(kernel, buffers, context.chip)
    promises, body = split_promises(rewrite_kernel(kernel, lowering.statement).body)
    everyone, allocation = Place.of(kernel).group, lowering.allocation
    start, finish = allocation.start(lowering.ids, everyone), allocation.finish(lowering.ids, everyone)
    phases = (ir.Store(phase, (), ir.ZERO, loc=phase.loc) for _, phase in lowering.waits.values())
    body = body[:-1] if kernel.paired and ir.is_call(body[-1], ClusterBarrier) else body  # `finish` starts with one
    return replace(kernel, body=(*promises, *phases, *start, *body, *finish))
