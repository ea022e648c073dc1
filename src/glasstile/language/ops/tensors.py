"""The annotations of parameters, and tensors over storage that exists already."""

from __future__ import annotations

from typing import Any

from glasstile.diagnostics import Error
from glasstile.language.ops.memory import as_bytes, narrow_view, ptr, tensor_type, to_strides, view_of
from glasstile.language.ops.pointers import at_address
from glasstile.language.tracer.buffers import Handle, to_buffer
from glasstile.language.tracer.dtypes import as_dtype, narrow_type
from glasstile.language.tracer.extents import to_shape
from glasstile.language.tracer.tracing import (
    error,
)
from glasstile.language.tracer.values import Value, is_scalar


class _Subscripted(type):
    def __call__(cls, *args: Any, **keywords: Any) -> Any:
        try:
            return super().__call__(*args, **keywords)
        except Error:
            raise
        except TypeError as problem:  # a signature's annotations are evaluated before any tracing starts
            raise error("type", str(problem).replace(".__new__", "")) from None

    def __getitem__(cls, key: Any) -> Any:
        return cls(key) if not isinstance(key, tuple) or all(map(is_scalar, key)) else cls(*key)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Handle)


class Tensor(metaclass=_Subscripted):
    """The type of a contiguous, row-major tensor. With `data`, another buffer's storage under a new shape."""

    def __new__(
        cls, shape: Any, dtype: Any = "float32", data: Any = None, strides: Any = None, scope: str = "global"
    ) -> Any:
        if data is not None:
            return make_tensor(data, shape, dtype, strides)
        return tensor_type(shape, dtype, strides)


class StridedTensor(Tensor):
    """The type of a tensor whose strides, in elements, are given. They may be dynamic."""

    def __new__(cls, shape: Any, strides: Any, dtype: Any = "float32") -> Any:
        return Tensor(shape, dtype, strides=strides)


class Ref(metaclass=_Subscripted):
    """Annotates a macro's parameter that stands for the caller's variable or element, not for its value."""

    def __new__(cls, *_: Any) -> Any:
        return cls


def make_tensor(
    pointer: Any = None, shape: Any = None, dtype: Any = "float32", strides: Any = None, **tilelang_keywords: Any
) -> Any:
    """A tensor over the storage of a `T.ptr` parameter or of another buffer, or at a run-time address."""
    for name, value in tilelang_keywords.items():
        if name in ("ptr", "addr"):
            pointer = value
        elif (name, value) != ("storage_scope", "global"):
            raise error("type", f"`T.make_tensor` does not take `{name}={value!r}`")
    if narrow := narrow_type(dtype):
        if isinstance(pointer, ptr):
            pointer.typed(narrow.storage, packed=True)
        return narrow_view(pointer, to_shape(shape), narrow, strides, make_tensor)
    pointer, extents, kind = as_bytes(pointer), to_shape(shape), as_dtype(dtype)
    if isinstance(pointer, Value):
        return at_address(pointer, extents, kind, None if strides is None else to_strides(strides, extents))
    source = pointer.typed(kind) if isinstance(pointer, ptr) else to_buffer(pointer, "the storage of a tensor")
    return view_of(source, extents, kind, strides)
