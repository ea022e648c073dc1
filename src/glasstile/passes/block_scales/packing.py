"""Tiles of float4, two elements to a byte as the tensor cores read them.

Such a tile is traced with an e4m3 for each element. If it is only multiplied, and copied from tensors or other such
tiles, it keeps their bytes instead, so that an engine can load it:

    for i, k in parallel(128, 256):                            for i, k in parallel(128, 128):
      a[i, k] = decode(A[i, k // 2], k % 2)       becomes        a[i, k] = A[i, k]
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from glasstile import ir
from glasstile.analysis.groups import Place, rewrite_kernel, walk_places
from glasstile.arith import Facts
from glasstile.diagnostics import CompileError, Location, remark
from glasstile.isa import scalar
from glasstile.isa.chips import Chip
from glasstile.isa.machine import Array
from glasstile.isa.nvidia.block_scale import PAIRS, elements
from glasstile.passes.gemm.operands import Operand
from glasstile.passes.tile_opts.tiles import parallel

_PACKABLE = "a shared tile with k as its last dimension, which is only copied from float4 and multiplied"
_EVERY_BYTE = np.arange(256, dtype=np.uint8)


def _evaluated(value: ir.Expr, byte: ir.Load, contents: Array) -> Array | None:
    """Return what `value` is for each of these contents of `byte`, if it depends on nothing else."""
    known: dict[ir.Expr, Array] = {byte: contents.view(byte.dtype.numpy)}
    for expr in ir.subexpressions(value, within=lambda each: each is not byte):
        if isinstance(expr, ir.Const):
            known[expr] = np.array([expr.value]).astype(expr.dtype.numpy)
        elif isinstance(expr, ir.Op):
            known[expr] = scalar.meaning(expr)(*(known[each] for each in expr.args))
        else:
            return None
    return known[value].astype(np.float64)


def _source_byte(halves: list[ir.Expr], facts: Facts) -> ir.Expr | None:
    """Return the byte that holds two neighbouring values: one of a tensor, or of a tile once that is packed."""
    low, high = (next(reversed(ir.loads(each)), None) for each in halves)  # any others may be in its indices
    if low is None or high is None or low.dtype.bits != 8 or not low.indices:
        return None
    pairs, (*rows, column) = elements(_EVERY_BYTE[:, None], PAIRS), low.indices
    if low is high and low.buffer.scope is ir.Scope.GLOBAL and low.dtype.is_integer:
        byte, given, wanted = ir.cast(low, PAIRS), _EVERY_BYTE, pairs.T
    elif low.dtype == ir.FLOAT8_E4M3 and facts.alignment(column) % 2 == 0:
        if (high.buffer, *high.indices[:-1]) != (low.buffer, *rows) or facts.simplify(
            high.indices[-1] - column
        ) is not ir.ONE:
            return None
        byte, wanted = ir.Load(low.buffer, (*rows, column // 2)), np.array([pairs[:16, 0]] * 2)
        given = scalar.cast(wanted[0], low.dtype)
    else:
        return None
    with np.errstate(all="ignore"):
        found = [_evaluated(each, load, given) for each, load in zip(halves, (low, high))]
    return None if any(each is None or (each != right).any() for each, right in zip(found, wanted)) else byte


def _loading_bytes(loop: ir.Parallel, facts: Facts) -> ir.Parallel | None:
    """Return the loop over bytes, if `loop` only copies float4 along the rows of a tile.

    That is decided from what it computes for every value of its source, so its spelling does not matter.
    """
    *names, store = loop.body or [None]
    if not isinstance(store, ir.Store) or store.buffer.dtype != ir.FLOAT8_E4M3 or loop.layout or not store.indices:
        return None
    for name in reversed(names):
        if not isinstance(name, ir.Let):
            return None
        store = ir.substitute(store, {name.var: name.value})
    *rows, column = store.indices
    along = [var for var in loop.vars if var in column.vars]
    if len(along) != 1 or any(along[0] in each.vars for each in rows):
        return None
    var, axis = along[0], loop.vars.index(along[0])
    start, extent = facts.simplify(column - var), loop.extents[axis]
    if var in start.vars or facts.alignment(start) % 2 or not isinstance(extent, int) or extent % 2:
        return None
    halved = replace(loop, extents=(*loop.extents[:axis], extent // 2, *loop.extents[axis + 1 :]), vector=None)
    values = [facts.inside(halved).simplify(ir.substitute(store.value, {var: var * 2 + half})) for half in range(2)]
    if (byte := _source_byte(values, facts.inside(halved))) is None:
        return None
    return replace(halved, body=(replace(store, indices=(*rows, start // 2 + var), value=byte),))


def _is_even(region: ir.Region, facts: Facts) -> bool:
    return all(facts.alignment(each) % 2 == 0 for each in (region.origin[-1], region.extents[-1]))


def _halved(region: ir.Region, tile: ir.Buffer) -> ir.Region:
    return ir.Region(
        tile, (*region.origin[:-1], region.origin[-1] // 2), (*region.extents[:-1], region.extents[-1] // 2)
    )


def packable_tiles(kernel: ir.Kernel, products: Collection[ir.Gemm], chip: Chip) -> set[ir.Buffer]:
    """Return the tiles that nothing touches but these products, and copies of whole bytes that feed them."""
    scopes = (ir.Scope.SHARED, ir.Scope.FRAGMENT) if chip.has("scaled_mma") else (ir.Scope.SHARED,)
    operands = {each.buffer for gemm in products for each in (gemm.a, gemm.b)}
    unfit = {
        x
        for x in kernel.buffers
        if x.scope not in scopes or x.base or x.tensor_memory or x.dims[-1:] == () or x.dims[-1] % 2
    }
    copies: list[set[ir.Buffer]] = []  # the two sides of each are packed together, or not at all
    for stmt, place in walk_places(kernel.body, Place.of(kernel)) if products else ():
        if place.parallel is not None:
            continue
        effects = ir.all_effects(stmt) if isinstance(stmt, ir.Parallel) else ir.own_effects(stmt)
        used = {each.buffer.root for each in effects}
        if isinstance(stmt, ir.Gemm) and stmt in products:
            used -= operands - {
                x.buffer for x in Operand.both(stmt) if not (x.k_major and _is_even(x.region, place.facts))
            }
        elif isinstance(stmt, ir.Copy) and stmt.unpacks and _is_even(stmt.dst, place.facts):
            used.remove(stmt.dst.buffer)
        elif isinstance(stmt, ir.Parallel) and (loop := _loading_bytes(stmt, place.facts)):
            store = loop.body[0]
            assert isinstance(store, ir.Store)
            source = [store.value.buffer] if isinstance(store.value, ir.Load) and store.value.dtype.is_float else []
            copies.append({store.buffer, *source})
            used -= copies[-1]
        unfit |= used
    for _ in copies:
        for sides in copies:
            unfit |= sides if sides & unfit else set()
            operands |= sides if sides & operands else set()
    return operands - unfit


def _packed_copy(operand: Operand, chip: Chip, loc: Location) -> tuple[ir.Stmt, ir.Region]:
    """Return the loop that packs an operand into a tile of its own, and that tile. `mma.sync` can take a fragment."""
    stays = operand.buffer.scope is ir.Scope.FRAGMENT and operand.k_major and chip.has("scaled_mma")
    if not stays:
        message = f"{operand.name} (`{operand.buffer.name}`) is first packed into a shared tile of its own"
        remark("gemm", "staged-operand", f"{message}: it is not {_PACKABLE}", loc, slow=True)
    shape, scope = (operand.shape[0], operand.shape[1] // 2), ir.Scope.FRAGMENT if stays else ir.Scope.SHARED
    tile = ir.Buffer(f"{operand.buffer.name}_packed", PAIRS, shape, scope, loc=loc)

    def pair(at: tuple[ir.Var, ...]) -> ir.Stmt:
        low, high = (ir.e4m3_as_float4(ir.Load(operand.buffer, operand.at(at[0], at[1] * 2 + n))) for n in range(2))
        return ir.Store(tile, at, ir.cast(low | high << 4, PAIRS), loc=loc)

    return parallel(shape, pair, loc), ir.Region.whole(tile)


def with_packed_operands(
    kernel: ir.Kernel, products: Collection[ir.Gemm], tiles: Collection[ir.Buffer], chip: Chip
) -> ir.Kernel:
    """Make these products read pairs. The `packable_tiles` are packed in place, and other operands are copied."""
    packed = {
        each: replace(each, dtype=PAIRS, shape=(*each.dims[:-1], each.dims[-1] // 2), layout=None) for each in tiles
    }

    def product(gemm: ir.Gemm) -> ir.Body:
        copies, regions = [], []
        for operand in Operand.both(gemm):
            if operand.buffer in packed:
                regions.append(_halved(operand.region, packed[operand.buffer]))
            elif isinstance(gemm, ir.TensorMemoryGemm):
                message = f"tcgen05 reads NVFP4 two to a byte, and `{operand.buffer.name}` cannot be kept so"
                raise CompileError("layout", message, gemm.loc, fix=f"make it {_PACKABLE}")
            else:
                copy, region = _packed_copy(operand, chip, gemm.loc)
                copies.append(copy)
                regions.append(region)
        return *copies, replace(gemm, a=regions[0], b=regions[1], transpose_a=False, transpose_b=True)

    def rule(stmt: ir.Stmt, place: Place) -> ir.Body | None:
        if isinstance(stmt, ir.Gemm) and stmt in products:
            return product(stmt)
        if isinstance(stmt, ir.Copy) and stmt.dst.buffer in packed:
            return (replace(stmt, dst=_halved(stmt.dst, packed[stmt.dst.buffer]), unpacks=False),)
        if isinstance(stmt, ir.Parallel) and not ir.roots_written(stmt).isdisjoint(packed):
            loop = _loading_bytes(stmt, place.facts)
            assert loop is not None
            return (ir.replace_buffers(loop, packed),)
        return None

    hints = tuple(each for each in kernel.layout_hints if each[0] not in packed)
    return replace(rewrite_kernel(kernel, rule), layout_hints=hints)
