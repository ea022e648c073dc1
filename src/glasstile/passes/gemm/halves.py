"""A product whose result is used once, element by element, runs in two halves if the whole would spill.

    gemm(a, b, part, clear=True)                       gemm(a[0 :+ 128], b, half, clear=True)
    for i, j in parallel(256, 128):          ->        for i, j in parallel(128, 128): total[i, j] += half[i, j] * ...
        total[i, j] += part[i, j] * scale[i]           gemm(a[128 :+ 128], b, half, clear=True)
                                                       for i, j in parallel(128, 128): total[128 + i, j] += ...

That is how a product with block scales can have a tile of 256 x 128: 192 registers of sums in place of 256.
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import depends, is_pinned, reads, touches, users, writes
from glasstile.analysis.groups import Place
from glasstile.analysis.registers import peak_registers
from glasstile.analysis.resources import budget_for
from glasstile.diagnostics import remark
from glasstile.isa.nvidia import wgmma
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.gemm.operands import Operand
from glasstile.passes.gemm.plan import MmaPlan, Tiling, warpgroup_atom
from glasstile.passes.layouts.swizzle import layout_through
from glasstile.passes.tile_opts.tiles import temporary


def _is_fresh_product(stmt: ir.Stmt) -> bool:
    """Whether wgmma overwrites a whole fragment with the product of two shared tiles."""
    if not isinstance(stmt, ir.Gemm) or stmt.clear is not ir.TRUE or stmt.plan.kind != "wgmma" or stmt.sparse:
        return False
    return stmt.wait and stmt.c.is_whole and not (stmt.plan.a or stmt.plan.b or stmt.plan.swapped)


def _uses_each_element(loop: ir.Stmt, gemm: ir.Gemm) -> bool:
    """Whether each iteration of the loop reads its own element of the result, and changes nothing of the product's."""
    part = gemm.c.buffer
    if not isinstance(loop, ir.Parallel) or loop.layout != part.layout or loop.extents != part.shape:
        return False
    if any(isinstance(stmt, ir.Call) for stmt in ir.walk(loop.body)) or is_pinned(loop) or writes(loop) & reads(gemm):
        return False
    effects = (each for each in ir.all_effects(loop) if each.buffer.root is part)
    return all(each.buffer is part and each.origin == loop.vars for each in effects)


def _halved(gemm: ir.Gemm) -> tuple[int, Tiling] | None:
    """Return the axis of the result along which every thread holds a share of both halves, and the tiling of one."""
    tiling: Tiling = gemm.plan.tiling
    (m, n, k), atom = tiling.mnk, tiling.atom
    if tiling.repeats[0] % 2 == 0:
        return 0, replace(tiling, mnk=(m // 2, n, k))
    if tiling.grid[1] == 1 and n % 2 == 0 and n // 2 in wgmma.column_counts(atom.a.dtype):
        return 1, replace(tiling, atom=warpgroup_atom(atom.a.dtype, atom.b.dtype, n // 2), mnk=(m, n // 2, k))
    return None


def half_of(region: ir.Region, dim: int, which: int) -> ir.Region:
    origin, extents = list(region.origin), list(region.extents)
    extents[dim] //= 2
    origin[dim] += which * extents[dim]
    return ir.Region(region.buffer, tuple(origin), tuple(extents))


def _in_halves(gemm: ir.Gemm, loop: ir.Parallel, between: ir.Body, place: Place) -> ir.Body | None:
    """The statements `between` the two stay behind the first half, so that they run beside it."""
    if (choice := _halved(gemm)) is None:
        return None
    axis, tiling = choice
    plan, shape, part = MmaPlan.tiled(tiling, False, False), tiling.mnk[:2], gemm.c.buffer
    half = temporary(part, "half", ir.Scope.FRAGMENT, shape, plan.c)
    body: list[ir.Stmt] = []
    for which in range(2):
        a = half_of(gemm.a, -1 if gemm.transpose_a else -2, which) if axis == 0 else gemm.a
        b = half_of(gemm.b, -2 if gemm.transpose_b else -1, which) if axis == 1 else gemm.b
        product = replace(gemm, a=a, b=b, c=ir.Region.whole(half), plan=plan)
        operand = Operand.both(product)[axis]
        layout = layout_through(operand.buffer, operand.buffer.root.layout)
        if not operand.fits_descriptor(layout, tiling.atom.mnk[axis], place.facts):
            return None
        element = ir.Var("element", part.dtype)
        named = ir.map_exprs(loop.body, lambda expr, name=element: name if expr is ir.Load(part, loop.vars) else expr)  # type: ignore[misc]
        values = {loop.vars[axis]: loop.vars[axis] + which * shape[axis], element: ir.Load(half, loop.vars)}
        use = replace(loop, extents=shape, layout=plan.c, body=ir.rewrite(ir.substitute(named, values), replace))
        body += (product, *between * (which == 0), *ir.with_fresh_vars((use,)))
    return tuple(body)


def _rewritten(body: ir.Body, place: Place, kernel: ir.Kernel, done: list[ir.Gemm]) -> ir.Body:
    result: list[ir.Stmt] = []
    position = 0
    while position < len(body):
        stmt, new = body[position], None
        end = position + 1
        if isinstance(stmt, ir.Gemm) and _is_fresh_product(stmt):
            part = stmt.c.buffer
            at = next((at for at in range(end, len(body)) if part in touches(body[at])), position)
            loop, between = body[at], body[end:at]
            only_use = set(users(part, kernel.body)) <= {stmt, *ir.walk((loop,))} and _uses_each_element(loop, stmt)
            if only_use and not any(is_pinned(each) or depends(each, stmt) for each in between):
                assert isinstance(loop, ir.Parallel)
                if (new := _in_halves(stmt, loop, between, place)) is not None:
                    done.append(stmt)
                    end = at + 1
        elif not isinstance(stmt, ir.Parallel):
            nested = [_rewritten(b, place.inside(stmt, n), kernel, done) for n, b in enumerate(ir.bodies(stmt))]
            stmt = ir.with_bodies(stmt, nested)
        result += new or (stmt,)
        place, position = place.after(stmt), end
    return tuple(result)


def _is_like(root: ir.Buffer, part: ir.Buffer) -> bool:
    """Whether a loop that writes `root` could be halved with `part`, which a reduction's partial results could not."""
    return root.scope is not ir.Scope.FRAGMENT or root.shape == part.shape


def _explain_whole(kernel: ir.Kernel, done: list[ir.Gemm]) -> None:
    """Leave a remark on each product that is only used element by element, and that stays whole although it spills."""
    loops = [each for each in ir.walk(kernel.body) if isinstance(each, ir.Parallel)]
    for gemm in (each for each in ir.walk(kernel.body) if isinstance(each, ir.Gemm) and each not in done):
        part = gemm.c.buffer
        others = [each for each in users(part, kernel.body) if each is not gemm]
        alike = (loop for loop in loops if all(_is_like(root, part) for root in ir.roots_written(loop)))
        if not _is_fresh_product(gemm) or not others or not set(ir.walk(alike)).issuperset(others):
            continue
        if len(others) > 1:
            why = "more than one line uses it; use it in a single statement, or use smaller tiles"
        else:
            why = "its tile, or the loop that uses it, cannot be divided; use smaller tiles"
        message = f"`{part.name}` may spill, and is not computed in two halves: {why}"
        remark("gemm", "no-halved-product", message, gemm.loc, *(each.loc for each in others), slow=True)


@kernel_pass(needs={"fold_clear"}, before={"schedule_loops"})
def halve_products(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Where registers would spill, compute a product that is used only once in two halves, which share theirs."""
    stmts = list(ir.walk(kernel.body))
    if not context.options.halve_products or not any(map(_is_fresh_product, stmts)):
        return kernel
    if not kernel.implicit_barriers or any(isinstance(each, ir.For) and each.pins for each in stmts):
        return kernel
    if (needed := peak_registers(kernel.body)) <= budget_for(kernel.threads, 1, context.chip).registers:
        return kernel
    done: list[ir.Gemm] = []
    body = _rewritten(kernel.body, Place.of(kernel), kernel, done)
    if peak_registers(body) >= needed:
        _explain_whole(kernel, done)
        return kernel
    for gemm in done:
        message = f"`{gemm.c.buffer.name}` is computed and used in two halves, since the whole would spill"
        remark("gemm", "halved-product", message, gemm.loc)
    return replace(kernel, body=body)
