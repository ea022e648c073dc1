"""TMA descriptors that a program writes out itself, with the arguments of `cuTensorMapEncodeTiled`."""

from __future__ import annotations

import math
from typing import Any

from glasstile import ir
from glasstile.arith import Facts
from glasstile.diagnostics.frozen import frozen
from glasstile.language.ops.memory import reshape
from glasstile.language.ops.sync import to_barrier
from glasstile.language.ops.tensors import make_tensor
from glasstile.language.tracer.buffers import Handle, check_inside, to_buffer
from glasstile.language.tracer.dtypes import as_dtype
from glasstile.language.tracer.extents import expanded
from glasstile.language.tracer.tracing import emit, error, launch, settled
from glasstile.language.tracer.values import public, to_address, to_index, to_int

# By the values of `CUtensorMapDataType`. Those that flush or round as they load are left out.
_TYPES = ("uint8", "uint16", "uint32", "int32", "uint64", "int64", "float16", "float32", "float64", "bfloat16")
_RANKS, _LONGEST_BOX, _CHUNK_BYTES = range(1, 6), 256, 16
_SIGNATURE = "(type, rank, tensor, *shape, *strides_bytes, *box, *steps, interleave, swizzle, l2_promotion, oob_fill)"


@frozen
class TmaDescriptor:
    """`box` is in the order of the tensor's dimensions, slowest first."""

    tensor: ir.Buffer
    box: tuple[int, ...]
    is_swizzled: bool


def create_tma_descriptor(data_type: Any, rank: Any, tensor: Any, *fields: Any) -> TmaDescriptor:
    """Describe a global tensor and a box of it for `T.tma_load`. Each list has the fastest dimension first."""
    code, count, start = to_int(data_type, "a descriptor's type"), to_int(rank, "its rank"), to_address(tensor)
    if count not in _RANKS or len(fields) != 4 * count + 4:
        raise error("value", f"a TMA descriptor of 1 to {_RANKS[-1]} dimensions takes {_SIGNATURE}")
    source = start.buffer
    if source.scope is not ir.Scope.GLOBAL or any(ir.as_int(each) != 0 for each in start.indices):
        raise error("type", "a TMA descriptor is of a whole global tensor", "put the offset into the coordinates")
    if code not in range(len(_TYPES)) or ir.DTYPES[_TYPES[code]].bytes != source.dtype.bytes:
        fix = "use " + " or ".join(
            f"{at} ({x})" for at, x in enumerate(_TYPES) if ir.DTYPES[x].bytes == source.dtype.bytes
        )
        raise error("dtype", f"the descriptor type {code} does not move the {source.dtype} of `{source.name}`", fix)
    shape, strides, box, steps = (fields[at * count : (at + 1) * count][::-1] for at in range(4))
    interleave, swizzle, _, fill = (to_int(each, "a mode of a descriptor") for each in fields[-4:])
    if interleave or fill or any(to_int(each, "a step") != 1 for each in steps):
        message = "a TMA descriptor here has steps of 1, no interleaving, and zeros past the edge"
        raise error("unsupported", message, "gather the elements in a `T.Parallel` loop")
    lengths, item_bytes = tuple(to_int(each, "the length of a box", least=1) for each in box), source.dtype.bytes
    if max(lengths) > _LONGEST_BOX or lengths[-1] * item_bytes % _CHUNK_BYTES:
        message = (
            f"a box is at most {_LONGEST_BOX} long, with rows in multiples of {_CHUNK_BYTES} bytes, unlike {lengths}"
        )
        raise error("value", message)
    sizes = [expanded(to_index(each, "a stride")) for each in strides]
    if ir.as_int(sizes[-1]) != item_bytes or any((ir.as_int(each) or 0) % _CHUNK_BYTES for each in sizes[:-1]):
        message = (
            f"the strides are in bytes: {item_bytes} for the first, and multiples of {_CHUNK_BYTES} for the others"
        )
        raise error("value", message)
    view = make_tensor(Handle(source, named=True), shape, source.dtype, [_in_elements(x, item_bytes) for x in sizes])
    return TmaDescriptor(view.buffer, lengths, swizzle != 0)


def _in_elements(size_bytes: ir.Expr, item_bytes: int) -> Any:
    return public(Facts().simplify(size_bytes // item_bytes))


def _dense_box(start: ir.Address, box: tuple[int, ...]) -> ir.Region:
    """Return the region of a shared tile that the box's elements fill, one after another from `start`."""
    tile, shape = start.buffer, tuple(each for each in box if each != 1)
    first, origin = len(tile.shape) - len(shape), tuple(Facts().simplify(expanded(each)) for each in start.indices)
    has_same_rows = first >= 0 and shape[1:] == tile.shape[first + 1 :] and shape[0] <= tile.dims[first]
    if has_same_rows and all(ir.as_int(each) == 0 for each in origin[first + 1 :]):
        starts = (*start.indices[: first + 1], *origin[first + 1 :])
        return check_inside(ir.Region(tile, starts, (1,) * first + shape))
    row, offset = math.prod(shape[1:]), sum(index * step for index, step in zip(start.indices, tile.steps))
    if math.prod(tile.dims) % row or Facts().alignment(expanded(ir.as_expr(offset))) % row:
        raise error("shape", f"a box of {box} does not start at one of its own rows in `{tile.name}`")
    rows = reshape(Handle(tile, named=True), (math.prod(tile.dims) // row, *shape[1:])).buffer
    return check_inside(ir.Region(rows, (ir.as_expr(offset // row), *[ir.ZERO] * (len(shape) - 1)), shape))


def tma_load(descriptor: Any, mbarrier: Any, smem_addr: Any, *coordinates: Any) -> None:
    """Start loading the descriptor's box at those coordinates, fastest first. An eviction policy may follow them.

    One thread does it, and the program itself tells the barrier how many bytes to expect.
    """
    if not isinstance(descriptor, TmaDescriptor):
        raise error("type", f"expected a descriptor from `T.create_tma_descriptor`, not `{descriptor!r}`")
    tensor, box, start = descriptor.tensor, descriptor.box, to_address(smem_addr)
    if len(coordinates) - len(box) not in (0, 1):
        raise error("rank", f"this descriptor takes {len(box)} coordinates, not {len(coordinates)}")
    if start.buffer.scope is not ir.Scope.SHARED or start.buffer.dtype != tensor.dtype:
        raise error("type", f"this load needs the address of a shared tile of {tensor.dtype}")
    if descriptor.is_swizzled != (start.buffer.root in launch().swizzled):
        message = f"the descriptor and `{start.buffer.name}` must both be swizzled, or neither"
        raise error("layout", message, "give the tile `make_swizzled_layout`, or the descriptor the swizzle 0")
    origin = tuple(settled("coordinate", to_index(each)) for each in coordinates[: len(box)][::-1])
    source, target = ir.Region(tensor, origin, box), _dense_box(start, box)
    if descriptor.is_swizzled and target.buffer is not start.buffer:
        raise error(
            "layout", f"a swizzled box of {box} must fill whole rows of `{start.buffer.name}`", "use `T.tma_copy`"
        )
    emit(ir.Copy(source, target, ir.Engine.TMA, to_barrier(mbarrier), expected=True))


def _four_rows(tensor: Any, tile: Any, column: Any, rows: Any) -> list[tuple[ir.Region, ir.Region]]:
    """Return each of the tensor's rows with its row of the tile."""
    outer, inner = to_buffer(tensor, "the global tensor"), to_buffer(tile, "the shared tile")
    if (outer.scope, inner.scope) != (ir.Scope.GLOBAL, ir.Scope.SHARED) or outer.dtype != inner.dtype:
        raise error("type", f"`{outer.name}` must be a global tensor, and `{inner.name}` a shared tile of its type")
    if len(outer.shape) != 2 or len(inner.shape) != 2 or inner.shape[0] != 4:
        raise error("shape", f"this moves four rows of a matrix, not {inner.shape} of {outer.shape}")
    if not isinstance(rows, list | tuple) or len(rows) != 4:
        raise error("type", f"`rows` is a list of four indices, not {rows!r}")
    first, *tops = (settled("coordinate", to_index(each)) for each in (column, *rows))
    box = 1, inner.shape[1]
    return [
        (ir.Region(outer, (top, first), box), ir.Region(inner, (ir.as_expr(at), ir.ZERO), box))
        for at, top in enumerate(tops)
    ]


def tma_gather4_bytes(K_box: Any, dtype: Any) -> Any:
    """The bytes that a `T.tma_gather4` of rows of that length brings."""
    return 4 * K_box * as_dtype(dtype).bytes


def tma_gather4(
    src: Any,
    dst: Any,
    col: Any,
    rows: Any,
    *,
    barrier: Any,
    swizzle: Any = None,
    eviction_policy: str | None = None,
    annotations: Any = None,
) -> None:
    """Start loading four rows of a matrix, from column `col` on, as one TMA load each.

    One thread does it, and the program itself tells the barrier how many bytes to expect.
    """
    for source, target in _four_rows(src, dst, col, rows):
        emit(ir.Copy(source, target, ir.Engine.TMA, to_barrier(barrier), expected=True))


def tma_scatter4(
    src: Any,
    dst: Any,
    col: Any,
    rows: Any,
    *,
    swizzle: Any = None,
    eviction_policy: str | None = None,
    annotations: Any = None,
) -> None:
    """Start storing the four rows of a shared tile to those rows of a matrix, as one TMA store each."""
    for target, source in _four_rows(dst, src, col, rows):
        emit(ir.Copy(source, target, ir.Engine.TMA))
