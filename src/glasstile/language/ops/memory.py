"""Tensor types, run-time sizes, allocations and views."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from types import SimpleNamespace
from typing import Any, cast

from glasstile import ir
from glasstile.diagnostics import Location
from glasstile.diagnostics.frozen import frozen_by_identity
from glasstile.language.tracer import limits
from glasstile.language.tracer.buffers import Handle, Variable, to_buffer
from glasstile.language.tracer.dtypes import NarrowType, as_dtype, narrow_type, vector_type
from glasstile.language.tracer.extents import Extent, expanded, to_shape
from glasstile.language.tracer.narrow import NarrowTile, NarrowVariable, packed_shape, packed_strides
from glasstile.language.tracer.tracing import (
    Kind,
    active,
    check_limit,
    current,
    dynamic_size,
    error,
    here,
    is_dynamic_size,
    launch,
)
from glasstile.language.tracer.values import Addressable, Value, to_address, to_index, to_int
from glasstile.language.tracer.vector_buffers import VectorTile, VectorVariable

_SCOPES = {
    **dict.fromkeys(("shared", "shared.dyn"), ir.Scope.SHARED),
    **dict.fromkeys(("local", "local.var"), ir.Scope.LOCAL),
    **{"local.fragment": ir.Scope.FRAGMENT, "global": ir.Scope.GLOBAL},
}
_MOST_ARRIVALS = (1 << 20) - 1  # PTX ISA, "Contents of the mbarrier object"


def split_names(names: Any) -> list[str]:
    found = names.replace(",", " ").split() if isinstance(names, str) else []
    if not found:
        raise error("type", f'expected names, as in "m, n", not {names!r}')
    return found


def dynamic(name: str, dtype: Any = "int32") -> Any:
    """One run-time size for each name. It is read from the arguments at every call."""
    kind = as_dtype(dtype)
    if not kind.is_integer:
        raise error("dtype", f"a size is an integer, not a {kind}")
    sizes = [Value(dynamic_size(each, kind)) for each in split_names(name)]
    return sizes[0] if len(sizes) == 1 else tuple(sizes)


@frozen_by_identity
class TensorType:
    """The annotation of a tensor parameter. `written` is the shape and the strides as the program gave them."""

    shape: tuple[Extent, ...]
    dtype: ir.DType
    strides: tuple[Extent, ...] | None
    written: tuple[tuple[Any, ...], tuple[Any, ...]]
    narrow: NarrowType | None = None  # then `shape` and `dtype` are those of the bytes
    is_vector: bool = False  # then the last dimension runs over the lanes

    def tensor(self, name: str, where: Location, scope: ir.Scope = ir.Scope.GLOBAL) -> Handle:
        buffer = ir.Buffer(name, self.dtype, self.shape, scope, self.strides, packed=bool(self.narrow), loc=where)
        return NarrowTile(self.narrow, buffer) if self.narrow else (VectorTile if self.is_vector else Handle)(buffer)

    @cached_property
    def described(self) -> Handle:
        """A tensor of this type that belongs to no function. Helpers can ask it, and views of it, for their shapes."""
        return self.tensor("tensor", here())

    @property
    def data(self) -> Handle:
        return self.described.data

    def description(self) -> SimpleNamespace:
        """What a tensor of this type would say of itself, for compiling without one."""
        return SimpleNamespace(shape=self.shape, strides=self.strides or ir.row_major(self.shape), dtype=self.dtype)

    def parameter(self, name: str, where: Location) -> Handle:
        handle = self.tensor(name, where)
        handle.take_name(name)
        return handle


def _as_tuple(sizes: Any) -> tuple[Any, ...]:
    return tuple(sizes) if isinstance(sizes, list | tuple) else (sizes,)


def tensor_type(shape: Any, dtype: Any, strides: Any = None) -> TensorType:
    extents = to_shape(shape)
    steps = None if strides is None else to_strides(strides, extents)
    written = _as_tuple(shape), () if strides is None else _as_tuple(strides)
    if narrow := narrow_type(dtype):
        return TensorType(packed_shape(extents), narrow.storage, steps and packed_strides(steps), written, narrow)
    if vector := vector_type(dtype):
        steps = steps and (*(step * vector.lanes for step in steps), 1)
        return TensorType((*extents, vector.lanes), as_dtype(vector.element), steps, written, is_vector=True)
    return TensorType(extents, as_dtype(dtype), steps, written)


def to_strides(strides: Any, shape: tuple[Extent, ...]) -> tuple[Extent, ...]:
    steps = to_shape(strides, "a stride")
    if len(steps) != len(shape):
        raise error("rank", f"a shape of {len(shape)} dimensions cannot have {len(steps)} strides")
    return steps


class ptr(Addressable):
    """Annotates a parameter that is a contiguous tensor of any shape. `T.make_tensor` gives it a shape and a type."""

    def __init__(
        self, dtype: Any = None, storage_scope: str = "global", *, is_size_var: bool = False, name: str = ""
    ) -> None:
        if storage_scope != "global":
            raise error("type", f"a `T.ptr` points into global memory, so its scope cannot be {storage_scope!r}")
        self.name, self.loc = name, here()
        self.buffer: ir.Buffer | None = None

    def typed(self, dtype: ir.DType, packed: bool = False) -> ir.Buffer:
        """The parameter, whose element type is that of its first use."""
        if self.buffer is None:
            shape = (dynamic(f"{self.name}_elements", "int64").expr,)
            self.buffer = ir.Buffer(
                self.name, dtype, shape, ir.Scope.GLOBAL, any_shape=True, packed=packed, loc=self.loc
            )
        return self.buffer

    def address(self) -> ir.Address:
        return ir.Address(self.typed(ir.UINT8), (0,))


def to_scope(scope: Any) -> ir.Scope:
    if scope not in _SCOPES:
        raise error("value", f"there is no scope {scope!r}", f"use one of {', '.join(_SCOPES)}")
    return _SCOPES[scope]


def allocate(name: str, shape: Any, dtype: Any, scope: Any, **fields: Any) -> Handle:
    where, extents = to_scope(scope), to_shape(shape)
    if where is ir.Scope.GLOBAL:
        handle = global_tensor(name, shape, dtype)
        current().scratch.append(handle.buffer)
        return handle
    launch()
    if vector := vector_type(dtype):
        return VectorTile(allocate(name, (*extents, vector.lanes), as_dtype(vector.element), scope).buffer)
    if narrow := narrow_type(dtype):
        return NarrowTile(narrow, allocate(name, shape, narrow.wide, scope).buffer)
    most = limits.LOCAL_ELEMENTS if where is ir.Scope.LOCAL else limits.TILE_ELEMENTS
    dims = tuple(to_int(extent, f"a dimension of a {where.value} buffer", least=1) for extent in extents)
    check_limit(math.prod(dims), most, f"elements of a {where.value} buffer", "work on smaller tiles, in a loop")
    loop = next((block.loc for block in current().block.outwards() if block.kind is Kind.LOOP), None)
    return Handle(ir.Buffer(name, as_dtype(dtype), dims, where, loop=loop, loc=here(), **fields))


def global_tensor(name: str, shape: Any, dtype: Any) -> Handle:
    """Return a global tensor that the host allocates for each call."""
    kind = tensor_type(on_host(to_shape(shape), "the shape of a global buffer"), dtype)
    return kind.tensor(name, here())


def on_host(extents: tuple[Extent, ...], what: str) -> tuple[Extent, ...]:
    """Sizes that the host can work out before it launches anything."""
    scalars = current().host.bound
    found = tuple(each if isinstance(each, int) else expanded(each) for each in extents)
    for extent in (each for each in found if isinstance(each, ir.Expr)):
        given = all(var in scalars or var is ir.SM_COUNT or is_dynamic_size(var) for var in extent.vars)
        if extent.buffers or not given:
            raise error("run_time_value", f"{what} may depend on sizes and scalar parameters only, not on `{extent}`")
    return found


def alloc_shared(shape: Any, dtype: Any, scope: str = "shared.dyn") -> Handle:
    """A tile in the block's shared memory."""
    return allocate("shared", shape, dtype, scope)


def alloc_fragment(shape: Any, dtype: Any, scope: str = "local.fragment") -> Handle:
    """One tile for the block, spread over its threads' registers."""
    return allocate("fragment", shape, dtype, scope)


def alloc_local(shape: Any, dtype: Any, scope: str = "local") -> Handle:
    """An array that is private to each thread."""
    return allocate("local", shape, dtype, scope)


def alloc_global(shape: Any, dtype: Any, scope: str = "global") -> Handle:
    """Scratch in global memory that lives for one call, and that all its launches share."""
    return allocate("scratch", shape, dtype, scope)


def alloc_buffer(shape: Any, dtype: Any = "float32", scope: str = "global", annotations: Any = None) -> Handle:
    return allocate("buffer", shape, dtype, scope)


def alloc_var(dtype: Any, *args: Any, init: Any = None, scope: str = "local.var") -> Variable:
    """A mutable scalar for each thread. It starts at `init`, or at zero."""
    values = [each for each in (*args, init) if each is not None and not isinstance(each, str)]
    if len(values) > 1:
        raise error("type", "a variable has one initial value")
    if narrow := narrow_type(dtype):
        variable: Variable = NarrowVariable(narrow, allocate("variable", (), narrow.arithmetic, "local").buffer)
    else:
        variable = (VectorVariable if vector_type(dtype) else Variable)(allocate("variable", (), dtype, "local").buffer)
    variable.store(values[0] if values else 0)
    current().loose.append(variable)
    return variable


def _barriers(arrive_count: Any, cluster_wide: bool) -> Handle:
    counts = tuple(to_int(each, "each arrive_count", least=1) for each in _as_tuple(arrive_count))
    check_limit(max(counts, default=0), _MOST_ARRIVALS, "arrivals at a barrier")
    return allocate("barrier", len(counts), ir.UINT64, "shared", arrivals=counts, cluster_wide=cluster_wide)


def alloc_barrier(arrive_count: Any) -> Handle:
    """One barrier in shared memory for each count. A phase ends after that many arrivals."""
    return _barriers(arrive_count, False)


def alloc_cluster_barrier(arrive_count: Any) -> Handle:
    """`T.alloc_barrier`. Where two blocks share their products, the TMA loads of both complete on the first one's."""
    return _barriers(arrive_count, True)


def _size_bits(shape: tuple[Extent, ...], dtype: ir.DType) -> Extent:
    return math.prod(shape) * dtype.bits  # type: ignore[arg-type]


def view_of(source: ir.Buffer, shape: tuple[Extent, ...], dtype: ir.DType, strides: Any) -> Handle:
    root = source.root
    dense = zip(source.shape, source.strides or (), ir.row_major(source.shape))
    if strides is None and any(extent != 1 and step != wanted for extent, step, wanted in dense):
        message = f"`{source.name}` has strides of its own, so a view of it needs explicit strides too"
        raise error("view", message, "pass `strides=`, in elements of the view")
    steps = None if strides is None else to_strides(strides, shape)
    if steps == ir.row_major(shape):
        steps = None
    if root.scope is ir.Scope.GLOBAL and active():
        shape = on_host(shape, "the shape of a view")
        steps = steps and on_host(steps, "the strides of a view")
    elif root.scope is not ir.Scope.GLOBAL:
        shape = tuple(to_int(extent, f"a dimension of a {root.scope.value} buffer", least=1) for extent in shape)
        if steps is not None:
            raise error("view", "only a view of a global tensor can have strides", "compute the indices yourself")
    reach: Any = math.prod(shape) if steps is None else 1 + sum((n - 1) * step for n, step in zip(shape, steps))  # type: ignore[arg-type]
    spanned: Any = 1 + sum((n - 1) * step for n, step in zip(root.shape, root.steps))
    size_bits = _size_bits(root.shape if root.strides is None else (spanned,), root.dtype)
    needed, present = ir.as_int(reach * dtype.bits), ir.as_int(size_bits)
    if needed is not None and present is not None and needed > present:
        raise error("view", f"this view needs {needed // 8} bytes, but `{root.name}` has {present // 8}")
    return Handle(ir.Buffer(f"{root.name}_view", dtype, shape, root.scope, steps, base=root, loc=here()))


def as_bytes(storage: Any) -> Any:
    """Return a whole global 4-bit tensor as the bytes that hold it, and anything else as it is."""
    is_packed = isinstance(storage, NarrowTile) and storage.is_packed and isinstance(storage.wide, Handle)
    return Handle(storage.buffer, named=True) if is_packed else storage


def narrow_view(storage: Any, shape: Any, kind: NarrowType, strides: Any, make: Callable[..., Handle]) -> Handle:
    """Return a view in a 4-bit type. `make(storage, shape, dtype, strides)` gives the view of its bytes."""
    if isinstance(storage, NarrowTile) and storage.narrow == kind and not storage.is_packed:
        return NarrowTile(kind, make(storage.wide, shape, kind.wide, strides).buffer)
    steps = None if strides is None else packed_strides(to_strides(strides, to_shape(shape)))
    pairs = make(as_bytes(storage), None if shape is None else packed_shape(to_shape(shape)), kind.storage, steps)
    if not isinstance(pairs, Handle) or pairs.buffer.scope is not ir.Scope.GLOBAL or not pairs.buffer.shape:
        message = f"only a global tensor of the function holds {kind} two to a byte, so `{storage!r}` has no such view"
        raise error("view", message, "unpack the bytes with >> and &")
    return NarrowTile(kind, pairs.buffer)


def view(src: Any, shape: Any = None, dtype: Any = None, strides: Any = None) -> Handle:
    """The same bytes under another shape or type. Without a shape, the last dimension adapts to the type."""
    src = src.described if isinstance(src, TensorType) else src
    if narrow := narrow_type(getattr(src, "dtype", None) if dtype is None else dtype):
        return narrow_view(src, shape, narrow, strides, view)
    source = to_buffer(src := as_bytes(src), "the source of a view")
    if vector := vector_type(src.dtype if dtype is None else dtype):
        scalars = view(Handle(source, named=True), None, vector.element).shape
        *rows, length = (*scalars[:-2], math.prod(scalars[-2:])) if isinstance(src, VectorTile) else scalars
        wanted = (*rows, length // vector.lanes) if shape is None else _as_tuple(shape)
        return VectorTile(view(Handle(source, named=True), (*wanted, vector.lanes), vector.element).buffer)
    kind = source.dtype if dtype is None else as_dtype(dtype)
    if shape is None and source.shape and kind.bits != source.dtype.bits:
        extents = (*source.shape[:-1], source.shape[-1] * source.dtype.bits // kind.bits)
    else:
        extents = source.shape if shape is None else to_shape(shape)
    old, new = ir.as_int(_size_bits(source.shape, source.dtype)), ir.as_int(_size_bits(extents, kind))
    if strides is None and None not in (old, new) and old != new:
        message = (
            f"`{source.name}` is {source.dtype}{list(source.shape)}, which is not the size of {kind}{list(extents)}"
        )
        raise error("view", message, f"keep the bit count: it has {old}, and the view {new}", AssertionError)
    return view_of(source, extents, kind, strides)


def reshape(src: Any, shape: Any) -> Handle:
    """The same elements, in row-major order, under another shape."""
    return view(src, shape)


class Pointer(Value, Addressable):
    """An address, and how many elements from there are meant, if the program said so."""

    def __init__(self, address: ir.Address, extent: Any = None) -> None:
        super().__init__(address)
        self.extent = extent

    def address(self) -> ir.Address:
        return cast(ir.Address, self.expr)


def access_ptr(
    base: Any, access_type: str = "r", *extents: Any, extent: Any = None, offset: Any = 0, ignore_last_ndim: int = 0
) -> Pointer:
    """The address of an element, or of the start of a buffer or slice; `offset` elements further, row-major.

    The last `ignore_last_ndim` indices count as zero.
    """
    address = to_address(base)
    kept = len(address.indices) - to_int(ignore_last_ndim, "`ignore_last_ndim`", least=0)
    address = ir.Address(address.buffer, tuple(index if at < kept else 0 for at, index in enumerate(address.indices)))
    extents = tuple(each for given in extents for each in _as_tuple(given))
    if ir.as_int(step := to_index(offset)) != 0:
        shape = address.buffer.shape
        first = sum(index * each for index, each in zip(address.indices, ir.row_major(shape)))
        address = ir.Address(address.buffer, ir.unravel(first + step, shape))
    return Pointer(address, math.prod(extents) if extents else extent)


def address_of(element: Any) -> Pointer:
    return access_ptr(element)
