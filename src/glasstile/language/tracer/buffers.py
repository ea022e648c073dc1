"""Buffers as programs see them, and the elements and slices that indexing gives."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

from glasstile import ir
from glasstile.diagnostics import CompileError, Location, remark
from glasstile.language.tracer import dtypes, moments
from glasstile.language.tracer.absent import lacking
from glasstile.language.tracer.extents import Extent, distance, is_negative, is_never_negative
from glasstile.language.tracer.objects import attributes_of, holds_state
from glasstile.language.tracer.tracing import Block, active, current, emit, error, here, untraced_frames
from glasstile.language.tracer.values import (
    Addressable,
    Value,
    is_scalar,
    not_a_scalar,
    plain,
    public,
    to_expr,
    to_index,
)
from glasstile.language.tracer.vectors import Ramp, Vector, VectorOperand, to_vector

_explain = lacking({r"vload|vstore": "index a slice, which is a vector"}, "Buffer")


class _Tile(Addressable):
    """More than one element, so there is no arithmetic on it."""

    def _refuse(self, *_: Any) -> Any:
        raise not_a_scalar(self)

    def __eq__(self, other: object) -> bool:
        return self._refuse() if is_scalar(other) else self is other

    def __deepcopy__(self, memo: Any) -> Any:
        raise error("type", f"Python cannot copy the elements of `{self!r}`", "allocate a tile, and use `T.copy`")

    __hash__ = object.__hash__
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __neg__ = __lt__ = __le__ = __gt__ = __ge__ = __matmul__ = __pow__ = _refuse


class Handle(_Tile):
    """A whole buffer. It takes its name from the first variable that it is assigned to."""

    narrow: dtypes.NarrowType | None = None
    elem_offset, READ, WRITE = 0, 1, 2
    _storage: Handle | None = None

    def __init__(self, buffer: ir.Buffer, named: bool = False) -> None:
        self.buffer, self.named = buffer, named

    def take_name(self, name: str) -> None:
        if not self.named:
            object.__setattr__(self.buffer, "name", name)  # it is still under construction: nothing has printed it
            self.named = True

    @property
    def name(self) -> str:
        return self.buffer.name

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(public, self.buffer.shape))

    @property
    def strides(self) -> tuple[Any, ...]:
        return tuple(map(public, self.buffer.steps))

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes.dtype(self.buffer.dtype)

    @property
    def data(self) -> Handle:
        """The storage, for `T.Tensor(shape, dtype, other.data)` and for calls that take a pointer."""
        if self._storage is None:
            self._storage = copy(self)
            self._storage.named, self._storage._storage = True, self._storage
        return self._storage

    def scope(self) -> str:
        return "local.fragment" if self.buffer.scope is ir.Scope.FRAGMENT else self.buffer.scope.value

    def address(self) -> ir.Address:
        return ir.Address(self.buffer, (0,) * len(self.buffer.shape))

    def access_ptr(
        self, access_mask: Any, ptr_type: Any = "handle", content_lanes: int = 1, offset: Any = 0, extent: Any = None
    ) -> Value:
        """The address `offset` elements from the start, in row-major order."""
        start = self.address()
        return Value(ir.Address(start.buffer, ir.unravel(to_index(offset) * content_lanes, start.buffer.shape)))

    def same_as(self, other: Any) -> bool:
        """Whether these are one buffer, or the `data` of two buffers that share their storage."""
        if not isinstance(other, Handle):
            return False
        are_storage = self._storage is self and other._storage is other
        return self.buffer.root is other.buffer.root if are_storage else self.buffer is other.buffer

    def __getattr__(self, name: str) -> Any:
        """While tracing, Python's own error is quicker for those who only probe, and is reworded on its way out."""
        return self.__getattribute__(name) if active() else _explain(self, name)

    def __repr__(self) -> str:
        return self.buffer.name

    def __iter__(self) -> Iterator[Any]:
        raise error("type", f"`{self!r}` cannot be iterated over", "loop over its indices with `T.serial`")

    def __getitem__(self, key: Any) -> Element | Slice:
        buffer = self.buffer
        keys = key if isinstance(key, tuple) else tuple(key) if isinstance(key, list) else (key,)
        keys = tuple(each.as_slice if isinstance(each, Ramp) else each for each in keys)
        if not buffer.shape and len(keys) == 1 and ir.as_int(to_index(keys[0])) == 0:
            keys = ()
        if len(keys) != len(buffer.shape) or any(each is ... or each is None for each in keys):
            message = f"`{self!r}` has shape {buffer.shape}, so it needs {len(buffer.shape)} indices, not {len(keys)}"
            raise error("rank", message, "give one index or slice for each dimension")
        if not any(isinstance(each, slice) for each in keys):
            return Element(buffer, tuple(_index(each, size) for each, size in zip(keys, buffer.shape)))
        spans = [
            _span(each, size) if isinstance(each, slice) else (_index(each, size), 1)
            for each, size in zip(keys, buffer.shape)
        ]
        origin, extents = zip(*spans)
        sliced = tuple(axis for axis, each in enumerate(keys) if isinstance(each, slice))
        return Slice(ir.Region(buffer, origin, extents), sliced)

    def __setitem__(self, key: Any, value: Any) -> None:
        self[key].store(value)


def _counts_from_the_end(key: Any) -> bool:
    """Whether an index is a negative Python integer. One that a run-time value gives lies before the start."""
    return isinstance(number := plain(key), int) and number < 0


def _index(key: Any, size: Extent) -> ir.Expr:
    wide = isinstance(key, Value) and key.dtype == ir.UINT32 and ir.finite_range(ir.INT32)[1] < _largest(size)
    index = to_expr(key, ir.INT64) if wide else to_index(key)
    if _counts_from_the_end(key):
        return index if isinstance(size, int) and key < -size else index + size
    if is_negative(index):
        message = f"the index `{index!r}` is always negative, so it lies before the start; to count from the end, add"
        remark("index", "negative-index", f"{message} the size", here())
    return index


def _largest(size: Extent) -> int:
    return size if isinstance(size, int) else ir.finite_range(size.dtype)[1]


def _span(key: slice, size: Extent) -> tuple[ir.Expr, Extent]:
    if key.step is not None and ir.as_int(to_index(key.step)) != 1:
        raise error("slice", "a slice cannot have a step", "index the elements in a `T.Parallel` loop")
    start = ir.ZERO if key.start is None else to_index(key.start)
    stop = ir.as_expr(size) if key.stop is None else to_index(key.stop)
    from_the_end = _counts_from_the_end(key.stop)
    if _counts_from_the_end(key.start) and (key.stop is None or from_the_end):  # `-1:63` is a halo, and stays one
        start += size
    extent = distance(start, stop + size if from_the_end else stop)
    if isinstance(extent, int) and extent < 0:
        raise error("slice", f"the slice {start}:{stop} ends before it starts")
    return start, extent


def out_of_bounds(buffer: ir.Buffer, axis: int, what: str, excess: int = 0) -> CompileError:
    message = f"{what} is outside dimension {axis} of `{buffer.name}`, whose shape is {buffer.shape}"
    return error("out_of_bounds", message + f"; its end exceeds that by {excess}" * (excess > 0))


class Element(Value, Addressable):
    """`buffer[indices]`: a value, a place to store to, or the `origin` of a box.

    One that an operation has been given to write `is_place`: from then on, it reads what that place holds.
    """

    is_place = False
    within: Slice | None = None  # the slice that was indexed to get it

    def __init__(self, buffer: ir.Buffer, origin: tuple[ir.Expr, ...], within: Slice | None = None) -> None:
        self.buffer, self._origin, self.moment, self.within = buffer, origin, moments.now(), within

    @property
    def origin(self) -> tuple[ir.Expr, ...]:
        return tuple(moments.at(self.moment, each) for each in self._origin)

    @property
    def indices(self) -> tuple[ir.Expr, ...]:
        """The element's checked indices, `confined` to the slices that it was taken from.

        A halo before a tensor's start may fold to a negative constant.
        """
        halo = self.buffer.scope is ir.Scope.GLOBAL
        for axis, (index, size) in enumerate(zip(self.origin, self.buffer.shape)):
            if isinstance(index, ir.Const) and isinstance(size, int) and not -size * halo <= index.value < size:
                raise out_of_bounds(self.buffer, axis, f"index {index.value}")
        return confined(self.buffer, self.origin, self.within)

    @property
    def expr(self) -> ir.Expr:
        return moments.at(None if self.is_place else self.moment, ir.Load(self.buffer, self.indices))

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes.dtype(self.buffer.dtype)

    def address(self) -> ir.Address:
        self.is_place = True
        return ir.Address(self.buffer, self.indices)

    def store(self, value: Any) -> None:
        if self.buffer.arrivals is not None:
            raise error("type", f"`{self.buffer.name}` is a barrier", "use `T.barrier_arrive` and `T.barrier_wait`")
        emit(ir.Store(self.buffer, self.indices, to_expr(value, self.buffer.dtype), loc=here()))
        self.is_place = True


class Variable(Element):
    """A place that assignment to its name stores into: a `T.alloc_var`, or a macro's `T.Ref` parameter.

    owner             The names or the container that it belongs to. Any other container only holds its value.
    source            The variable that it was copied from, and in which block, so that a container could carry it.
    copy_assigned_at  Where such a copy of it was assigned.
    """

    owner: Any = None
    source: tuple[Variable, Block] | None = None
    copy_assigned_at: Location | None = None

    def __init__(self, buffer: ir.Buffer, origin: tuple[ir.Expr, ...] = (), named: bool = False) -> None:
        super().__init__(buffer, origin)
        self.made_at = self.moment.clock if self.moment else 0
        self.handle, self.moment = Handle(buffer, named), None  # each use reads what it holds then

    def store(self, value: Any) -> None:
        if holds_state(self.owner):
            self._check_no_plain_function_holds_it()
        super().store(value)

    def _check_no_plain_function_holds_it(self) -> None:
        """Python that the tracer does not see takes the variable itself from its container, and not its value."""
        names = {name for name, each in attributes_of(self.owner).items() if each is self}
        for frame in untraced_frames():
            if not names.isdisjoint(frame.f_code.co_names) or any(each is self for each in frame.f_locals.values()):
                where = Location(frame.f_code.co_filename, frame.f_lineno)
                message = f"`{self.buffer.name}` changes while `{frame.f_code.co_name}`, which is not traced, uses it"
                fix = "call that function by its name, or make it a `T.macro`"
                raise CompileError("scope", message, where, here(), labels=["used here", "changed here"], fix=fix)

    def __getitem__(self, key: Any) -> Variable:
        if ir.as_int(to_index(key)) != 0:
            raise error("out_of_bounds", f"`{self.buffer.name}` is a single value")
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        self[key].store(value)


class Range(NamedTuple):
    min: Any
    extent: Any


class Slice(VectorOperand, _Tile):  # type: ignore[misc]
    """A box of a buffer. `sliced` lists the dimensions that were written as slices, of the buffer or of `within`.

    A short run of elements is also a vector, which each thread reads or writes for itself.
    """

    def __init__(self, region: ir.Region, sliced: tuple[int, ...], within: Slice | None = None) -> None:
        self._region, self.sliced, self.buffer, self.moment = region, sliced, region.buffer, moments.now()
        self.within = within

    @property
    def bounds(self) -> ir.Region:
        """The box that its bounds gave when Python evaluated them."""
        origin = tuple(moments.at(self.moment, each) for each in self._region.origin)
        extents = tuple(n if isinstance(n, int) else moments.at(self.moment, n) for n in self._region.extents)
        return ir.Region(self.buffer, origin, extents)

    @property
    def region(self) -> list[Range]:
        """The same as programs see it: a range for each dimension of the buffer."""
        return [Range(*map(public, pair)) for pair in zip(self.bounds.origin, self.bounds.extents)]

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(public(self.bounds.extents[axis]) for axis in self.sliced)

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes.dtype(self.buffer.dtype)

    def address(self) -> ir.Address:
        return ir.Address(self.buffer, self.bounds.origin)

    def scope(self) -> str:
        return Handle(self.buffer).scope()

    def __iter__(self) -> Iterator[Any]:
        raise error("type", f"`{self!r}` cannot be iterated over", "loop over its indices with `T.serial`")

    def __getitem__(self, key: Any) -> Element | Slice:
        """Indices count from the start of the slice, along its sliced dimensions."""
        region = self.bounds
        shape = tuple(region.extents[axis] for axis in self.sliced)
        part = Handle(ir.Buffer(repr(self), self.buffer.dtype, shape, self.buffer.scope))[key]
        starts = dict(zip(self.sliced, part.indices if isinstance(part, Element) else part.bounds.origin))
        origin = tuple(start + starts.get(axis, 0) for axis, start in enumerate(region.origin))
        if isinstance(part, Element):
            return Element(self.buffer, origin, self)
        if all(isinstance(size, int) for size in shape):
            check_inside(ir.Region(replace(part.buffer, scope=ir.Scope.LOCAL), part.bounds.origin, part.bounds.extents))
        lengths = dict(zip(self.sliced, part.bounds.extents))
        extents = tuple(lengths.get(axis, 1) for axis in range(len(origin)))
        return Slice(ir.Region(self.buffer, origin, extents), tuple(self.sliced[axis] for axis in part.sliced), self)

    def __setitem__(self, key: Any, value: Any) -> None:
        self[key].store(value)

    def _lanes(self) -> ir.Buffer | None:
        """Return a local buffer for this slice's lanes, or `None` if it is no vector."""
        shape = check_inside(self.bounds).shape
        if len(shape) != 1 or not dtypes.vector_type(f"{self.buffer.dtype}x{shape[0]}"):
            return None
        return ir.Buffer("lanes", self.buffer.dtype, shape, ir.Scope.LOCAL, loc=here())

    def _lane(self, lane: ir.Expr) -> tuple[ir.Expr, ...]:
        return confined(self.buffer, self.bounds.at([lane]), self.within)

    def vector(self) -> Vector:
        if (held := self._lanes()) is None:
            raise not_a_scalar(self)
        loads = [ir.Load(self.buffer, self._lane(ir.as_expr(lane))) for lane in range(held.dims[0])]
        values = [moments.at(self.moment, each) for each in loads]
        if values[0] is not loads[0]:  # it may have been overwritten since
            return Vector([Value(each) for each in values])
        _each_lane(held, lambda lane: ir.Store(held, (lane,), ir.Load(self.buffer, self._lane(lane))))
        return Vector([Value(ir.Load(held, (lane,))) for lane in range(held.dims[0])])

    def astype(self, dtype: Any) -> Vector:
        return self.vector().astype(dtype)

    def store(self, value: Any) -> None:
        if not isinstance(value, VectorOperand) or (held := self._lanes()) is None:
            fix = "use `T.copy(source, slice)` or `T.fill(slice, value)`"
            raise error("type", "a slice cannot be assigned to, except a vector of 2, 4, ... 64 elements", fix)
        for lane, each in enumerate(to_vector(value, held.dims[0])):
            Element(held, (ir.as_expr(lane),)).store(each)
        _each_lane(held, lambda lane: ir.Store(self.buffer, self._lane(lane), ir.Load(held, (lane,))))

    def __repr__(self) -> str:
        spans = zip(self.bounds.origin, self.bounds.extents)
        parts = (f"{at}:{at + extent}" if axis in self.sliced else f"{at}" for axis, (at, extent) in enumerate(spans))
        return f"{self.buffer.name}[{', '.join(parts)}]"


def _each_lane(held: ir.Buffer, move: Callable[[ir.Expr], ir.Store]) -> None:
    lane = ir.Var("lane")
    current().ranges[lane] = 0, held.dims[0] - 1
    emit(ir.For(lane, ir.as_expr(held.dims[0]), (move(lane),), ir.LoopKind.VECTORIZED))


def check_inside(region: ir.Region) -> ir.Region:
    """Refuse a box that is sure to leave its buffer. Only global tensors have a defined outside."""
    if region.buffer.scope is not ir.Scope.GLOBAL:
        for axis, (start, extent, size) in enumerate(zip(region.origin, region.extents, region.buffer.dims)):
            first = ir.as_int(start) or 0
            excess = first + (ir.as_int(extent) or 0) - size
            if first < 0 or excess > 0:
                raise out_of_bounds(region.buffer, axis, f"{start}:{start + extent}", excess)
    return region


def confined(buffer: ir.Buffer, indices: Sequence[ir.Expr], outer: Slice | None) -> tuple[ir.Expr, ...]:
    """Return an element's indices, such that leaving a slice that it was taken from is like leaving the buffer."""
    return tuple(_confined(buffer, axis, index, outer) for axis, index in enumerate(indices))


def _confined(buffer: ir.Buffer, axis: int, index: ir.Expr, outer: Slice | None) -> ir.Expr:
    """Return `index` where it lies in each of those slices, and elsewhere the first index past the buffer's end.

    A run of elements that starts there is outside too. The buffer's own edges need no test.
    """
    tests = []
    while outer is not None:
        if axis in outer.sliced:
            start = outer.bounds.origin[axis]
            end = start + outer.bounds.extents[axis]
            if ir.as_int(start) != 0 and not is_never_negative(distance(start, index)):
                tests.append(index >= start)
            if distance(end, buffer.shape[axis]) != 0 and not is_never_negative(distance(index, end) - 1):
                tests.append(index < end)
        outer = outer.within
    if not tests:
        return index
    size = ir.as_expr(buffer.shape[axis])
    dtype = ir.INT64 if ir.INT64 in (index.dtype, size.dtype) else ir.INT32
    return ir.select(ir.all_of(tests), ir.cast(index, dtype), ir.cast(size, dtype))


def cut_to(region: ir.Region, outer: Slice | None) -> ir.Region:
    """Return a box without what lies past the end of the slices that it was taken from.

    A box of a tile must keep a constant shape, so it is cut only where its overhang is a constant. What cannot be cut
    off, as before a slice's start, stops the kernel.
    Along a dimension of extent 1, its index is `confined`.
    """
    origin = list(region.origin)
    for axis in (each for each in range(len(origin)) if each not in region.axes):
        origin[axis] = _confined(region.buffer, axis, origin[axis], outer)
    return replace(_shortened(region, outer), origin=tuple(origin))


def _shortened(region: ir.Region, outer: Slice | None) -> ir.Region:
    if outer is None:
        return region
    bounds, extents = outer.bounds, list(region.extents)
    for axis in (each for each in outer.sliced if each in region.axes):
        end = bounds.origin[axis] + bounds.extents[axis]
        room, lead = distance(region.origin[axis], end), distance(bounds.origin[axis], region.origin[axis])
        if ir.as_int(bounds.origin[axis]) != 0 and not is_never_negative(lead):
            emit(ir.Assert(ir.as_expr(lead) >= 0, f"the box starts before the slice `{outer!r}`", loc=here()))
        if distance(end, region.buffer.shape[axis]) == 0 or is_never_negative(distance(extents[axis], room)):
            continue
        if isinstance(room, int) and isinstance(extents[axis], int):
            extents[axis] = max(room, 0)
        elif region.buffer.scope is ir.Scope.GLOBAL:
            extents[axis] = ir.maximum(ir.minimum(ir.as_expr(room), extents[axis]), 0)
        else:
            emit(ir.Assert(ir.as_expr(room) >= extents[axis], f"the box ends after the slice `{outer!r}`", loc=here()))
    return _shortened(replace(region, extents=tuple(extents)), outer.within)


def too_narrow(operand: Handle) -> CompileError:
    message = f"`{operand!r}` has elements narrower than a byte, which this operation does not take"
    return error("dtype", message, "index it, or use `T.copy`, `T.fill` or `T.gemm`")


def to_slice(operand: Any, what: str) -> Slice:
    """A buffer, a slice or an element as a box."""
    if isinstance(operand, Handle):
        return Slice(ir.Region.whole(to_buffer(operand, what)), tuple(range(len(operand.buffer.shape))))
    if isinstance(operand, Element):
        return Slice(ir.Region(operand.buffer, operand.indices, (1,) * len(operand.indices)), ())
    if isinstance(operand, Slice):
        return operand if operand.within is None else Slice(cut_to(operand.bounds, operand.within), operand.sliced)
    raise error("type", f"{what} must be a buffer or a slice of one, not `{operand!r}`")


def to_region(operand: Any, what: str) -> ir.Region:
    return check_inside(to_slice(operand, what).bounds)


def static_region(operand: Any, what: str) -> ir.Region:
    region = to_region(operand, what)
    if not all(isinstance(extent, int) for extent in region.extents):
        raise error("run_time_value", f"the extents of {what} must be known at compile time, but are {region.extents}")
    if 0 in region.extents:
        raise error("shape", f"{what} is empty")
    return region


def to_buffer(operand: Any, what: str) -> ir.Buffer:
    if not isinstance(operand, Handle):
        raise error("type", f"{what} must be a whole buffer, not `{operand!r}`")
    if operand.narrow:
        raise too_narrow(operand)
    return operand.buffer


def to_element(operand: Any, what: str) -> Element:
    if not isinstance(operand, Element):
        raise error("type", f"{what} must be an element of a buffer, such as `A[i]`, not `{operand!r}`")
    return operand
