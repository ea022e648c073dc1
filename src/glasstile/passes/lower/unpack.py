"""Narrow elements that are loaded several at a time, and stay together in a register until they are converted."""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import in_bounds
from glasstile.arith import Facts
from glasstile.layout import Swizzled
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.lower.nest import Nest
from glasstile.passes.lower.runs import find_run
from glasstile.passes.normalize.simplify import only_store

_WORD_BYTES = 4


def _is_filled_in_words(root: ir.Buffer, kernel: ir.Kernel) -> bool:
    """Whether only TMA and `cp.async` write it. A thread that may read one byte of a word may then read them all."""

    def in_words(stmt: ir.Stmt) -> bool:
        if isinstance(stmt, ir.Parallel) and stmt.asynchronous:
            return True
        if any(each.buffer.root is root and each.mode is not ir.Mode.READ for each in ir.own_effects(stmt)):
            return isinstance(stmt, ir.Copy) and stmt.engine is ir.Engine.TMA
        return all(in_words(each) for body in ir.bodies(stmt) for each in body)

    return all(map(in_words, kernel.body))


def _from_word(load: ir.Load, nest: Nest, kernel: ir.Kernel, facts: Facts) -> ir.Expr | None:
    tile, count = load.buffer, _WORD_BYTES // load.dtype.bytes
    if tile.scope is not ir.Scope.SHARED or not load.dtype.is_integer or count < 2 or tile.base is not None:
        return None
    if not load.indices or tile.dims[-1] % count or not isinstance(tile.layout, Swizzled | None):
        return None
    *leading, last = load.indices
    if last.dtype != ir.INT32 or last.buffers or ir.THREAD not in (part := facts.simplify(last % count)).vars:
        return None
    view = ir.Buffer(tile.name, ir.UINT32, (*tile.dims[:-1], tile.dims[-1] // count), tile.scope, base=tile)
    word = ir.Load(view, (*leading, facts.simplify(last // count)))
    runs = (find_run(word, *loop, facts) for loop in nest.loops if loop[0] in word.indices[-1].vars)
    if not any(run and run.width > 1 for run in runs) or not _is_filled_in_words(tile, kernel):
        return None
    exists = facts.prove(ir.all_of(in_bounds(tile, load.indices)[-2:]))
    return ir.cast(word >> part * load.dtype.bits, load.dtype) if exists else None


def with_word_loads(nest: Nest, kernel: ir.Kernel, facts: Facts, context: Context) -> Nest:
    """Where four lanes each convert their own byte of word after word, let all of them load the whole words.

        w[j] = float16(packed[row, 4 * j + lane % 4])    ->    w[j] = float16(uint8(words[row, j] >> lane % 4 * 8))

    That is how 4-bit weights in their natural order meet a product's layout. The words are adjacent, so four take one
    load, and the `prmt` with which `pack_pairs` spreads a byte over a pair also picks it.
    """
    store = only_store(nest.body) if context.chip.vendor == "nvidia" and context.options.pack_pairs else None
    if store is None or store.buffer.scope is not ir.Scope.LOCAL or store.buffer.dtype not in (ir.FLOAT16, ir.BFLOAT16):
        return nest
    found = {load: _from_word(load, nest, kernel, facts) for load in ir.loads(store.value)}
    return nest.with_loads({load: word for load, word in found.items() if word is not None})


def packed_registers(kernel: ir.Kernel) -> dict[ir.Buffer, ir.Buffer]:
    """Return the local arrays of narrow elements that wide loads fill, each with a view of its registers.

    Of integers, only those that have no register half filled, as a window of a stencil may.
    """
    statements, views = list(ir.walk(kernel.body)), {}
    guarded = (s for s in statements if isinstance(s, ir.If) and any(isinstance(each, ir.Move) for each in s.then))
    at_edges = {stmt for each in guarded for stmt in ir.walk(each.otherwise)}  # these fill what the wide load would
    counts: dict[ir.Buffer, set[int]] = {}  # the elements that each write to an array fills
    for stmt in statements:
        if isinstance(stmt, ir.Move):
            counts.setdefault(stmt.dst.buffer, set()).add(stmt.count)
        elif isinstance(stmt, ir.Store) and stmt.buffer.dtype.is_integer and stmt not in at_edges:
            counts.setdefault(stmt.buffer, set()).add(1)
    for array, found in counts.items():
        size_bytes = min(max(found) * array.dtype.bytes, _WORD_BYTES)
        is_array = array.scope is ir.Scope.LOCAL and array.base is None and len(array.shape) == 1
        is_whole = array.dtype.is_float or len(found) == 1
        if is_array and is_whole and array.dtype.bytes < size_bytes and array.size_bytes % size_bytes == 0:
            shape, dtype = (array.size_bytes // size_bytes,), ir.unsigned(8 * size_bytes)
            views[array] = ir.Buffer(array.name, dtype, shape, ir.Scope.LOCAL, base=array, physical=True)
    return views


@kernel_pass(needs={"lower_to_threads"}, before={"flatten"})
def widen_bfloat16(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Convert loaded bfloat16 values to float32 by one shift or mask. `ptxas` takes two for an upper half."""
    packed = packed_registers(kernel) if context.options.pack_pairs else {}
    arrays = {each: view for each, view in packed.items() if each.dtype == ir.BFLOAT16}

    def rule(expr: ir.Expr) -> ir.Expr:
        match expr:
            case ir.Op("cast", (ir.Load(buffer, (index,)),)) if buffer in arrays and expr.dtype == ir.FLOAT32:
                word = ir.Load(arrays[buffer], (index // 2,))
                return ir.bitcast(ir.select(ir.eq(index % 2, 0), word << 16, word & 0xFFFF0000), ir.FLOAT32)
        return expr

    return replace(kernel, body=ir.map_exprs(kernel.body, rule, lambda each: each.buffers)) if arrays else kernel
