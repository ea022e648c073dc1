"""The pass that gives each product its plan, and the shared tiles that it reads their layouts."""

from __future__ import annotations

from glasstile import ir
from glasstile.analysis.groups import Place, rewrite_kernel, walk_places
from glasstile.diagnostics import CompileError, remark
from glasstile.isa.nvidia.block_scale import PAIRS
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.gemm.choice import choose_tilings
from glasstile.passes.gemm.one_warpgroup import with_narrow_products_whole
from glasstile.passes.gemm.operands import Operand
from glasstile.passes.gemm.plan import Tiling
from glasstile.passes.gemm.scales import remark_instruction
from glasstile.passes.gemm.staging import planned
from glasstile.passes.gemm.tcgen05_choice import tensor_memory_tilings
from glasstile.passes.layouts.swizzle import Candidates, layout_through, with_layouts, with_views_as_roots


def _products(kernel: ir.Kernel) -> list[tuple[ir.Gemm, Place]]:
    return [(stmt, place) for stmt, place in walk_places(kernel.body, Place.of(kernel)) if isinstance(stmt, ir.Gemm)]


def _rooted(kernel: ir.Kernel) -> ir.Kernel:
    """Where products read a shared buffer only as a matrix of another shape, make that view the root."""
    read: dict[ir.Buffer, list[ir.Buffer]] = {}
    for gemm, _ in _products(kernel):
        for buffer in (gemm.a.buffer, gemm.b.buffer):
            if buffer.scope is ir.Scope.SHARED:
                read.setdefault(buffer.root, []).append(buffer)

    def matrix(buffer: ir.Buffer) -> tuple[object, ...]:
        return buffer.shape[-2:], buffer.dtype.bytes

    fixed = Candidates(kernel).fixed
    views = [used[0] for root, used in read.items() if root not in fixed and matrix(root) not in map(matrix, used)]
    return with_views_as_roots(kernel, views)


def _explain(gemm: ir.Gemm, tiling: Tiling) -> None:
    (m, n, k), atom = tiling.mnk, tiling.atom
    unit = ", with k in pairs of float4" if gemm.scales and gemm.a.buffer.dtype == PAIRS else ""
    remark("gemm", "mma-tiling", f"the {' x '.join(map(str, gemm.mnk))} product runs as {tiling}{unit}", gemm.loc)
    if gemm.scales:
        remark_instruction(gemm)
    if tiling.swapped:
        remark("gemm", "swapped-operands", "the transposed product is computed, which suits wgmma", gemm.loc)
    padded = (*tiling.result.padded_shape, ir.ceildiv(k, atom.mnk[2]) * atom.mnk[2])
    if padded != tiling.mnk:
        remark(
            "gemm",
            "padded-product",
            f"the {m} x {n} x {k} product is padded to {' x '.join(map(str, padded))}",
            gemm.loc,
            slow=True,
        )
    if (copies := tiling.result.copies) > 1:
        message = (
            f"the {m} x {n} result does not divide among {tiling.group.count} threads, so {copies} compute each sum"
        )
        remark("gemm", "slow-product", message, gemm.loc, slow=True)
    for operand, piece in zip(Operand.both(gemm, tiling.swapped), (atom.a, atom.b)):
        if operand.dtype != piece.dtype:
            message = (
                f"{operand.name} is converted to {piece.dtype}: no instruction here multiplies this {operand.dtype}"
            )
            remark("gemm", "slow-product", message, gemm.loc, slow=True)


def _with_plans(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    candidates = Candidates(kernel)
    tilings = tensor_memory_tilings(kernel, candidates, context) or choose_tilings(kernel, candidates, context)
    tilings = with_narrow_products_whole(tilings, kernel, context)
    asynchronous = [place.group for gemm, place in _products(kernel) if not gemm.wait]

    def plan(stmt: ir.Stmt, place: Place) -> ir.Body | None:
        if not isinstance(stmt, ir.Gemm):
            return None
        if not stmt.wait and not context.chip.has("wgmma"):
            message = f"a product that does not wait needs wgmma, which {context.chip} does not have"
            raise CompileError("unsupported", message, stmt.loc, fix="use `T.gemm`, or compile for sm_90a")
        if tiling := tilings.get((stmt, place.group)):
            _explain(stmt, tiling)
        body = planned(stmt, tiling, candidates, place)
        (gemm,) = (each for each in body if isinstance(each, ir.Gemm))
        if gemm.wait and not stmt.wait:
            remark(
                "gemm",
                "product-not-async",
                "the product cannot stay in flight, and is waited for at once",
                stmt.loc,
                slow=True,
            )
        # Only a plain wgmma queues behind those in flight. Before any other they finish, which keeps counts right.
        queues = gemm.plan.kind == "wgmma" and len(body) == 1
        drains = not queues and any(place.group.overlaps(group) for group in asynchronous)
        return (ir.WaitGemm(0, loc=stmt.loc), *body) if drains else body

    return rewrite_kernel(kernel, plan)


def _without_idle_waits(kernel: ir.Kernel) -> ir.Kernel:
    """Drop the waits of threads that never have a product in flight, and may not be able to execute one."""
    busy = [place.group for gemm, place in _products(kernel) if not gemm.wait]

    def drop(stmt: ir.Stmt, place: Place) -> ir.Body | None:
        return () if isinstance(stmt, ir.WaitGemm) and not any(map(place.group.overlaps, busy)) else None

    return rewrite_kernel(kernel, drop)


def _swizzled(kernel: ir.Kernel) -> ir.Kernel:
    candidates = Candidates(kernel)
    allowed = {root: [layout] for root, layout in candidates.fixed.items()}
    for gemm, place in _products(kernel):
        for axis, operand in enumerate(Operand.both(gemm, gemm.plan.swapped)):
            if operand.buffer.scope is ir.Scope.SHARED:
                root = operand.buffer.root
                layouts = allowed.setdefault(root, candidates.of(root))
                if gemm.plan.asynchronous:
                    span = gemm.plan.tiling.atom.mnk[axis]
                    allowed[root] = [
                        each
                        for each in layouts
                        if operand.fits_descriptor(layout_through(operand.buffer, each), span, place.facts)
                    ]
    return with_layouts(kernel, {root: candidates.best(root, layouts) for root, layouts in allowed.items()})


@kernel_pass()
def plan_products(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Give each `Gemm` a `MmaPlan`, with its fragments whole, two-dimensional and of the instruction's types."""
    if not any(isinstance(stmt, ir.Gemm | ir.WaitGemm) for stmt in ir.walk(kernel.body)):
        return kernel
    return _swizzled(_without_idle_waits(_with_plans(_rooted(kernel), context)))
