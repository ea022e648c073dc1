"""TVMScript's spellings of variables, constants, loops, buffers and pointers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from glasstile import ir
from glasstile.language.ops import maths
from glasstile.language.ops.debugging import device_assert
from glasstile.language.ops.loops import loop_while
from glasstile.language.ops.memory import Pointer, access_ptr, alloc_buffer, dynamic, ptr, tensor_type, to_scope, view
from glasstile.language.ops.tensors import Ref, make_tensor
from glasstile.language.tracer import dtypes
from glasstile.language.tracer.buffers import Element, Handle
from glasstile.language.tracer.dtypes import as_dtype
from glasstile.language.tracer.names import snapshot
from glasstile.language.tracer.tracing import active, current, emit, error, here
from glasstile.language.tracer.values import OnlyIndex, Value, binary, to_address, to_expr, to_int, type_of


class _OfVariables(type(Ref)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Value) and isinstance(instance.expr, ir.Var)


class Var(Ref, metaclass=_OfVariables):
    """As an annotation, `T.Ref`. Called, it gives a name for a parameter or for `T.let`; an integer's is a size too."""

    __iter__ = OnlyIndex.__iter__  # as in TileLang, where any `Var` unpacks; here a block's index does

    def __new__(cls, name: str = "", dtype: Any = "int32", span: Any = None) -> Any:
        kind = as_dtype(dtype)
        if not name:
            return dtypes.dtype(kind)()
        return dynamic(name, kind) if kind.is_integer else Value(ir.Var(name, kind))


def var(dtype: Any, name: str = "") -> Any:
    return Var(name, dtype)


class _Immediate(Value):
    def __init__(self, dtype: Any, value: Any, span: Any = None) -> None:
        super().__init__(to_expr(value, dtype))
        self.value = self._constant("a number", "use `T.cast`")


class IntImm(_Immediate):
    """An integer constant of a given type."""


class FloatImm(_Immediate):
    """A float constant of a given type."""


def constant(value: Any, dtype: Any = None, span: Any = None) -> Value:
    if dtypes.narrow_type(dtype):
        return maths.cast(value, dtype)
    kind = as_dtype(dtype or type_of(value))
    return (FloatImm if kind.is_float else IntImm)(kind, float(value) if isinstance(value, str) else value)


def _node(apply: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda a, b, span=None: apply(a, b)


def _divide(a: Any, b: Any) -> Any:
    return binary("div", a, b) if type_of(a).is_float or type_of(b).is_float else maths.truncdiv(a, b)


Add, Sub, Mul, Div, Mod = map(_node, (operator.add, operator.sub, operator.mul, _divide, maths.truncmod))
EQ, NE, LT, LE, GT, GE = (_node(getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge"))


def itself(value: Any, span: Any = None) -> Any:
    """For the markers that only tell TVM something about a value."""
    return value


def undef() -> int:
    """Return a placeholder, for where the program does not care about the value."""
    return 0


def bind(expr: Any, type_annotation: Any = None) -> Any:
    """The value that `expr` has now."""
    return snapshot("bound", expr if type_annotation is None else maths.cast(expr, type_annotation))


def let(v: Any, value: Any = None) -> Any:
    """`with T.let(value) as name:`, or `T.let(v, value)` for a `v` from `T.int32()`, until the end of the block."""
    if value is None:
        return nullcontext(bind(v))
    var = to_expr(v)
    if not isinstance(var, ir.Var) or var in current().visible:
        raise error("type", f"`{v!r}` has a value already", "assign the new value to a name")
    emit(ir.Let(var, to_expr(value, var.dtype)))
    return nullcontext(v)


@contextmanager
def While(condition: Any) -> Iterator[None]:
    """`with T.While(condition):` is a run-time loop, in which each test reads memory again. It needs no `T.macro`."""
    expr = to_expr(condition)
    if not expr.buffers and not (isinstance(expr, ir.Const) and expr.value):
        message = "this condition reads no variable and no buffer, so the loop's body cannot change it"
        raise error("control_flow", message, "write `while condition:` in a `T.macro`")
    loop = loop_while(lambda: Value(ir.ne(ir.THREAD, -1) if isinstance(expr, ir.Const) else expr))
    yield
    loop.close()


def Assert(condition: Any, message: str = "", error_kind: str = "") -> Any:
    """`T.device_assert`, which may also head a `with` block."""
    device_assert(condition, message)
    return nullcontext()


def ignored_frame(*args: Any, **keywords: Any) -> Any:
    """For what describes a block to TVM's scheduler, and may head a `with` block."""
    return nullcontext()


def decl_buffer(
    shape: Any,
    dtype: Any = "float32",
    data: Any = None,
    strides: Any = None,
    scope: str = "global",
    *,
    name: str = "",
    elem_offset: Any = None,
) -> Any:
    """A view of `data`, or else a new buffer. Outside a function it only describes one, for helpers to ask."""
    if elem_offset is not None and to_int(elem_offset, "`elem_offset`"):
        raise error("view", "a buffer starts where its storage does, so `elem_offset` is 0", "add it to the indices")
    if data is not None:
        made = make_tensor(data, shape, dtype, strides)
    elif active():
        made = alloc_buffer(shape, dtype, scope)
    else:
        made = tensor_type(shape, dtype, strides).tensor("buffer", here(), to_scope(scope))
    if name and isinstance(made, Handle):
        made.take_name(name)
    return made


def allocate(extents: Any, dtype: Any, scope: str = "global", condition: Any = None, annotations: Any = None) -> Handle:
    return alloc_buffer(extents, dtype, scope)


class _OfElements(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Element)


class BufferLoad(metaclass=_OfElements):
    """`buffer[indices]`."""

    def __new__(cls, buffer: Any, indices: Any) -> Any:
        return buffer[tuple(indices)]


def buffer_store(buffer: Any, value: Any, indices: Any) -> None:
    buffer[tuple(indices) if isinstance(indices, list | tuple) else indices] = value


def type_annotation(dtype: Any) -> Value:
    """A value that only carries a type."""
    return constant(0, dtype)


def _as_elements_of(kind: ir.DType, data: Any) -> ir.Address:
    """The same address, in a buffer whose elements have that type."""
    address = data.typed(kind) if isinstance(data, ptr) else to_address(data)
    if isinstance(address, ir.Buffer):
        return ir.Address(address, (0,))
    buffer = address.buffer
    if buffer.dtype == kind:
        return address
    first = sum(index * step for index, step in zip(address.indices, ir.row_major(buffer.shape)))
    flat = view(
        Handle(buffer, named=True), ir.row_major((1, *buffer.shape))[0] * buffer.dtype.bytes // kind.bytes, kind
    )
    return ir.Address(flat.buffer, (ir.as_expr(first * buffer.dtype.bytes // kind.bytes),))


def tvm_access_ptr(ptype: Any, data: Any, offset: Any, extent: Any = None, rw_mask: int = 3) -> Pointer:
    """The address `offset` elements of the type `ptype` after `data`."""
    address = _as_elements_of(as_dtype(ptype.dtype if isinstance(ptype, Value) else ptype), data)
    if address.buffer.strides not in (None, ir.row_major(address.buffer.shape)):
        message = f"`{address.buffer.name}` has strides of its own, so a flat offset names none of its elements"
        raise error("view", message, "write `T.address_of(tensor[i, j])`")
    return access_ptr(Pointer(address), extent=extent, offset=offset)


def handle_add_byte_offset(handle: Any, offset: Any) -> Pointer:
    return tvm_access_ptr("uint8", handle, offset)
