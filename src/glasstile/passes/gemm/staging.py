"""Moving operands and results through temporaries, until a product has the form that its instruction takes."""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.groups import Place
from glasstile.diagnostics import Location, remark
from glasstile.passes.gemm.choice import reads_in_place
from glasstile.passes.gemm.operands import Operand, is_whole_fragment
from glasstile.passes.gemm.plan import BY_DESCRIPTORS, MmaPlan, Tiling, accumulator_dtype
from glasstile.passes.layouts.swizzle import Candidates


def _moved(operand: Operand, scope: ir.Scope, dtype: ir.DType, k_major: bool, loc: Location) -> tuple[ir.Stmt, Operand]:
    shape = operand.shape if k_major else operand.shape[::-1]
    buffer = ir.Buffer(f"{operand.buffer.name}_operand", dtype, shape, scope, loc=loc)
    moved = Operand(operand.name, ir.Region.whole(buffer), k_major)
    if k_major == operand.k_major:
        return ir.Copy(operand.region, moved.region, loc=loc), moved
    across, k = ir.Var("i"), ir.Var("k")
    value = ir.cast(ir.Load(operand.buffer, operand.at(across, k)), dtype)
    store = ir.Store(buffer, moved.at(across, k), value, loc=loc)
    return ir.Parallel((across, k), operand.shape, (store,), loc=loc), moved


def _staged_operand(
    gemm: ir.Gemm, axis: int, tiling: Tiling | None, candidates: Candidates, place: Place
) -> tuple[ir.Stmt, Operand] | None:
    operand = Operand.both(gemm, tiling is not None and tiling.swapped)[axis]
    scope, is_wgmma = operand.buffer.scope, tiling is not None and tiling.atom.kind in BY_DESCRIPTORS
    if tiling is not None and scope is ir.Scope.FRAGMENT and not (is_wgmma and axis == 1):
        dtype = (tiling.atom.a, tiling.atom.b)[axis].dtype
        alone = axis == 0 or operand.buffer is not gemm.a.buffer  # one fragment cannot have both layouts
        if alone and is_whole_fragment(operand.region) and operand.k_major and operand.dtype == dtype:
            return None
        return _moved(operand, scope, dtype, True, gemm.loc)
    if tiling is not None and is_wgmma:
        if reads_in_place(operand, tiling.atom.mnk[axis], candidates, place):
            return None
    elif scope is ir.Scope.SHARED:
        return None
    transposes = is_wgmma and not operand.k_major and operand.dtype.bytes != 2
    instruction = tiling and tiling.atom.kind
    if transposes:
        reason = f"{instruction} reads {operand.dtype} only with k as the last dimension"
    elif scope is ir.Scope.SHARED:
        reason = f"{instruction} cannot read that part of it, or that layout"
    else:
        reason = "the product reads it only from there"
    message = f"{operand.name} (`{operand.buffer.name}`) is first copied to a shared tile of its own: {reason}"
    remark("gemm", "staged-operand", message, gemm.loc, slow=True)
    return _moved(operand, ir.Scope.SHARED, operand.dtype, operand.k_major or transposes, gemm.loc)


def _staged_result(gemm: ir.Gemm) -> tuple[ir.Gemm, ir.Stmt]:
    """The product into a fragment of its own, and the loop that adds that to the user's."""
    target, dtype, loc = gemm.c.buffer, accumulator_dtype(gemm), gemm.loc
    product = ir.Buffer(f"{target.name}_product", dtype, gemm.mnk[:2], ir.Scope.FRAGMENT, loc=loc)
    reason = f"sums are formed in {dtype}" if dtype != target.dtype else "it is not a whole two-dimensional fragment"
    remark(
        "gemm",
        "staged-accumulator",
        f"the product is added to `{target.name}` from a fragment of its own: {reason}",
        loc,
        slow=True,
    )
    i, j = ir.Var("i"), ir.Var("j")
    indices = Operand("C", gemm.c, True).at(i, j)
    common = max(dtype, target.dtype, key=lambda each: (each.is_float, each.bits))
    common = ir.FLOAT32 if common.bits < 32 else common
    new, old = ir.cast(ir.Load(product, (i, j)), common), ir.cast(ir.Load(target, indices), common)
    store = ir.Store(target, indices, ir.cast(ir.select(gemm.clear, new, old + new), target.dtype), loc=loc)
    return replace(gemm, c=ir.Region.whole(product), clear=ir.TRUE), ir.Parallel(
        (i, j), gemm.mnk[:2], (store,), loc=loc
    )


def planned(gemm: ir.Gemm, tiling: Tiling | None, candidates: Candidates, place: Place) -> ir.Body:
    """The product with its plan, between the statements that stage it. A product that has any of those waits."""
    before: list[ir.Stmt] = []
    swapped = tiling is not None and tiling.swapped
    operands = list(Operand.both(gemm, swapped))
    for axis in range(2):
        if staged := _staged_operand(gemm, axis, tiling, candidates, place):
            move, operands[axis] = staged
            before.append(move)
    after: list[ir.Stmt] = []
    if not is_whole_fragment(gemm.c) or gemm.c.buffer.dtype != accumulator_dtype(gemm):
        gemm, addition = _staged_result(gemm)
        after.append(addition)
    a, b = reversed(operands) if swapped else operands
    held = (each.buffer.scope is ir.Scope.FRAGMENT for each in operands)
    plan = MmaPlan.scalar(gemm.mnk[:2], place.group) if tiling is None else MmaPlan.tiled(tiling, *held)
    wait = gemm.wait or not plan.asynchronous or bool(before or after)
    gemm = replace(gemm, a=a.region, b=b.region, transpose_a=not a.k_major, transpose_b=b.k_major, wait=wait, plan=plan)
    return (*before, gemm, *after)
