"""The questions about buffers and slices that `tilelang.utils.language` answers, and TVM's way to describe one."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from glasstile.language.library.tvm_script import decl_buffer
from glasstile.language.ops.memory import access_ptr
from glasstile.language.tracer.buffers import Handle, Variable, to_slice
from glasstile.language.tracer.extents import distance
from glasstile.language.tracer.narrow import widened
from glasstile.language.tracer.values import public, to_index


def _region(operand: Any) -> Any:
    return to_slice(widened(operand), "the argument").bounds


def declared(
    shape: Any, dtype: Any = None, name: str = "", data: Any = None, strides: Any = None, **keywords: Any
) -> Any:
    """`T.decl_buffer`, with the name in the third place, where `tvm.tir` has it."""
    return decl_buffer(shape, dtype or "float32", data, strides, name=name, **keywords)


def is_in(scope: str, buffer: Any, allow_dynamic: bool = True) -> bool:
    """`scope` is a value of `ir.Scope`, or "var" for a `T.alloc_var`."""
    return scope == (
        "var" if isinstance(buffer, Variable) and not buffer.origin else _region(buffer).buffer.scope.value
    )


def product(array: Iterable[Any]) -> Any:
    return math.prod(array)


def elements(buffer: Any) -> Any:
    return math.prod(extents(buffer))


def extents(obj: Any) -> list[Any]:
    """One for each dimension of the buffer, sliced or not."""
    return [public(each) for each in _region(obj).extents]


def origin(obj: Any) -> list[Any]:
    return [public(each) for each in _region(obj).origin]


def strides(obj: Any) -> list[Any]:
    return list(Handle(_region(obj).buffer).strides)


def element_type(obj: Any) -> Any:
    return obj.dtype


def pointer(obj: Any, access_type: str = "r", ignore_last_ndim: int = 0) -> Any:
    return access_ptr(obj, access_type, ignore_last_ndim=ignore_last_ndim)


def is_whole(buffer_region: Any) -> bool:
    return bool(_region(buffer_region).is_whole)


def are_equal(lhs: Any, rhs: Any) -> bool:
    """Whether two indices are sure to be equal."""
    return distance(to_index(lhs), to_index(rhs)) == 0
