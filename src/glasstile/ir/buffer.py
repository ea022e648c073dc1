"""Buffers: named, typed, shaped views of storage."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any, Protocol

from glasstile.diagnostics import NOWHERE, Location
from glasstile.diagnostics.frozen import frozen_by_identity
from glasstile.ir.dtypes import DType

if TYPE_CHECKING:
    from glasstile.ir.expr import Expr


class Scope(Enum):
    GLOBAL = "global"
    SHARED = "shared"
    FRAGMENT = "fragment"  # one logical tile, spread over the registers of a group of threads
    LOCAL = "local"  # private to each thread


class MemoryLayout(Protocol):
    """Where each element of a global or shared buffer lies. `glasstile.layout` has the implementations."""

    @property
    def size(self) -> int:
        """Elements of storage, padding included."""

    def offset(self, indices: Sequence[Any]) -> Any:
        """The offset in elements. Indices are ints, NumPy arrays or expressions, and so is the result."""


@frozen_by_identity
class Buffer:
    """Compared by identity. To change one, a pass makes a new one and calls `replace_buffers`.

    shape         Static, except in global scope. A mutable scalar is a local buffer of shape `()`.
    strides       In elements, for global scope; `None` is row-major.
    base          Set on a view: the root buffer whose bytes it reinterprets. An element of the view is at the
                  same *logical* row-major byte of the root, whatever the root's layout.
    layout        A `MemoryLayout` (global, shared) or a `glasstile.layout.Layout` (fragment). Roots only.
    physical      A one-dimensional view that indexes the root's storage directly, with no layout and no guard.
    offset_bytes  A shared root's place in the block's shared memory, once allocated.
    aligned       Set on a global root that the launch promises to be aligned; see `passes.context.Context`.
    any_shape     Set on a one-dimensional parameter that takes a contiguous tensor of any shape.
    packed        Set on a global root whose bytes hold two 4-bit elements each. It takes int8 and uint8 alike.
    may_overlap   Set on a global root that may share memory with the others so marked.
    constant      Set on a global root that no launch still in flight writes, by the user's promise.
    host_mapped   Set on a parameter that may be given pinned host memory, which the GPU then uses in place.
    hands_over    Set on the compiler's own scratch, in which registers pass to another block, padding and all.
    by_hand       Set on a shared root whose accesses the user orders, with implicit barriers off or from other blocks.
    safe_value    What a load past the edge of a global tensor gives, if not zero.
    arrivals      Set on a shared uint64 buffer of mbarriers: the arrival count of each.
    cluster_wide  Set on mbarriers from `T.alloc_cluster_barrier`.
    holds         Set on the local buffer that a fragment has become: its layout, by which reports name elements.
    loop          The run-time loop that it is allocated in. Each iteration finds its contents undefined.
    collects      Set on a shared root in which a parallel loop gathers its updates of a fragment: that one's name.
    stream        Set on a local root of `T.rng_init`, which may carry from one parallel iteration to another.
    tensor_memory Set on a shared root that stands for Blackwell's tensor memory, until `lower_tensor_memory`.
    """

    name: str
    dtype: DType
    shape: tuple[int | Expr, ...]
    scope: Scope
    strides: tuple[int | Expr, ...] | None = None
    base: Buffer | None = None
    layout: Any = None
    physical: bool = False
    offset_bytes: int | None = None
    aligned: bool = False
    may_overlap: bool = False
    constant: bool = False
    host_mapped: bool = False
    hands_over: bool = False
    by_hand: bool = False
    any_shape: bool = False
    packed: bool = False
    safe_value: Expr | None = None
    arrivals: tuple[int, ...] | None = None
    cluster_wide: bool = False
    holds: Any = None
    loop: Location | None = None
    collects: str = ""
    stream: bool = False
    tensor_memory: bool = False
    loc: Location = NOWHERE

    def __repr__(self) -> str:
        return f"<{self.scope.value} {self.name}>"

    @property
    def root(self) -> Buffer:
        return self.base or self

    @property
    def covers_root(self) -> bool:
        """False for a view of only the start of its root, and for one of a tensor, which may have gaps."""
        if self.base is None or self.scope is Scope.GLOBAL:
            return self.base is None
        return math.prod(self.dims) * self.dtype.bytes == math.prod(self.base.dims) * self.base.dtype.bytes

    @property
    def dims(self) -> tuple[int, ...]:
        """The shape of a buffer that is known to be static."""
        assert all(isinstance(extent, int) for extent in self.shape), f"{self.name} has a dynamic shape"
        return self.shape  # type: ignore[return-value]

    @property
    def steps(self) -> tuple[Any, ...]:
        """The strides in elements, declared or row-major."""
        return self.strides if self.strides is not None else row_major(self.shape)

    @property
    def size_bytes(self) -> int:
        """The storage of a static buffer, padding included."""
        laid_out = self.layout is not None and self.scope is not Scope.FRAGMENT
        return (self.layout.size if laid_out else math.prod(self.dims)) * self.dtype.bytes

    def offset(self, indices: Sequence[Any]) -> Any:
        """Where an element lies in the root's storage, counted in this buffer's elements."""
        linear = sum(index * step for index, step in zip(indices, self.steps))
        root = self.root
        if self.physical or root.layout is None or root.scope is Scope.FRAGMENT:
            return linear
        if self is root:
            return root.layout.offset(indices)
        mine, theirs = self.dtype.bytes, root.dtype.bytes
        if mine >= theirs:
            return root.layout.offset(unravel(linear * (mine // theirs), root.shape)) // (mine // theirs)
        parts = theirs // mine
        return root.layout.offset(unravel(linear // parts, root.shape)) * parts + linear % parts


def row_major(shape: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def unravel(linear: Any, shape: Sequence[Any]) -> tuple[Any, ...]:
    """The coordinates of a row-major index. The first is left unbounded, so an overrun stays one."""
    steps = row_major(shape)
    return tuple(linear // step % shape[axis] if axis else linear // step for axis, step in enumerate(steps))
