"""A shared tile of unpacked values holds the packed words instead, and its readers unpack them.

    for i, j in parallel(64, 128):                                    for i, j in parallel(64, 64):
      w[i, j] = (W[i, k + j // 2] >> j % 2 * 4) % 16        becomes     w[i, j] = W[i, k + j]
    ... w[n, m] ...                                                   ... (w[n, m // 2] >> m % 2 * 4) % 16 ...

The load is then a plain copy, which an engine can make ahead of time, and the tile is smaller. `T.copy` between 4-bit
tiles is traced as the loop on the left.
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import overwritten, users
from glasstile.analysis.groups import Place, walk_places
from glasstile.arith import Facts
from glasstile.diagnostics import remark
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.normalize.simplify import only_store, simplify_body
from glasstile.passes.tile_opts.tiles import copy_loop


def _unpacking(loop: ir.Parallel, facts: Facts) -> tuple[ir.Store, ir.Load, int] | None:
    """For a loop that fills a shared tile with several elements from each that it loads: store, load and how many."""
    match only_store(loop.body):
        case ir.Store(tile, indices, value) as store if tile.scope is ir.Scope.SHARED and indices == loop.vars:
            loads = ir.loads(value)
        case _:
            return None
    if len(loads) != 1 or loads[0].buffer.scope is not ir.Scope.GLOBAL or tile not in overwritten(loop):
        return None
    word, last = loads[0], loop.vars[-1]
    decoding = ir.rewrite_expr(value, lambda expr: expr, done={word: ir.Var("word", word.dtype)})
    if len(decoding.vars - set(loop.vars)) != 1 or not word.dtype.is_integer or last not in word.vars:
        return None
    for count in (8, 4, 2):
        if tile.dims[-1] % count == 0 and word.dtype.bytes < tile.dtype.bytes * count:
            high, low = ir.Var("high"), ir.Var("low")
            inside = facts.inside(loop).ranging((high, tile.dims[-1] // count), (low, count))
            if all(
                low not in inside.simplify(each).vars
                for each in ir.substitute(word.indices, {last: high * count + low})
            ):
                return store, word, count
    return None


def _with_words(kernel: ir.Kernel, loop: ir.Parallel, store: ir.Store, word: ir.Load, count: int) -> ir.Kernel | str:
    """The kernel with the loop's tile packed, or why it cannot be."""
    tile, last = store.buffer, loop.vars[-1]
    fixed = {buffer for buffer, _ in kernel.layout_hints} | {each.root for each in kernel.buffers if each.base}
    if tile in fixed or tile.layout is not None:
        return "it has a layout or a view"

    def as_loop(stmt: ir.Stmt) -> ir.Stmt:
        to_registers = (
            isinstance(stmt, ir.Copy) and stmt.src.buffer is tile and stmt.dst.buffer.scope is ir.Scope.FRAGMENT
        )
        return copy_loop(stmt) if to_registers and isinstance(stmt, ir.Copy) else stmt

    body = ir.rewrite(kernel.body, as_loop)
    for stmt in users(tile, body):
        addressed = any(tile in ir.addressed_buffers(expr) for expr in ir.expressions(stmt))
        if stmt not in loop.body and (addressed or any(effect.buffer is tile for effect in stmt.effects())):
            return "another line writes it, or takes it as a whole"
    words = replace(tile, dtype=word.dtype, shape=(*tile.dims[:-1], tile.dims[-1] // count))
    fetch = ir.Store(words, loop.vars, ir.substitute(word, {last: last * count}), loc=store.loc)

    def unpacked(expr: ir.Expr) -> ir.Expr:
        if not isinstance(expr, ir.Load) or expr.buffer is not tile:
            return expr
        held = ir.Var("word", word.dtype)
        decoding = ir.wrapped(ir.rewrite_expr(store.value, lambda each: each, done={word: held}))
        at = {var: ir.cast(index, var.dtype) for var, index in zip(loop.vars, expr.indices)}
        return ir.substitute(decoding, {**at, held: ir.Load(words, (*expr.indices[:-1], expr.indices[-1] // count))})

    body = ir.rewrite(body, lambda stmt: replace(loop, extents=words.shape, body=(fetch,)) if stmt is loop else stmt)
    return replace(kernel, body=simplify_body(ir.map_exprs(body, unpacked), Facts.of(kernel)))


def _with_one_tile_packed(kernel: ir.Kernel) -> ir.Kernel | None:
    for loop, place in walk_places(kernel.body, Place.of(kernel)):
        if isinstance(loop, ir.Parallel) and loop.layout is None and (found := _unpacking(loop, place.facts)):
            if not isinstance(result := _with_words(kernel, loop, *found), str):
                return result
            message = (
                f"`{found[0].buffer.name}` is unpacked on its way to shared memory, so no engine loads it: {result}"
            )
            remark("dtype", "unpacked-tile", message, loop.loc, slow=True)
    return None


@kernel_pass(needs={"simplify"}, before={"recognize_copies"})
def keep_tiles_packed(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Move the unpacking of narrow values from the load of a shared tile to its readers."""
    narrow = any(each.scope is ir.Scope.GLOBAL and each.dtype.is_integer for each in kernel.buffers)
    while narrow and kernel.implicit_barriers and (packed := _with_one_tile_packed(kernel)) is not None:
        kernel = packed
    return kernel
