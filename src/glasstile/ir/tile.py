"""Statements that a group of threads executes together: the whole block, or the enclosing `Role`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum
from typing import Any, TypeGuard

from glasstile.diagnostics.frozen import frozen
from glasstile.ir.buffer import Buffer
from glasstile.ir.expr import FALSE, ZERO, Address, Expr, Var
from glasstile.ir.scales import Scales
from glasstile.ir.stmt import Body, Effect, Mode, Stmt, node


@frozen
class Region:
    """A box of a buffer: an origin and an extent for each of its dimensions.

    An extent is a run-time value only in a `Copy` or a `Fill`. A box may reach past the edge of a global buffer.
    """

    buffer: Buffer
    origin: tuple[Expr, ...]
    extents: tuple[int | Expr, ...]

    @staticmethod
    def whole(buffer: Buffer) -> Region:
        return Region(buffer, (ZERO,) * len(buffer.shape), buffer.shape)

    @property
    def is_whole(self) -> bool:
        return self == Region.whole(self.buffer)

    @property
    def axes(self) -> tuple[int, ...]:
        """The dimensions whose extent is not 1."""
        return tuple(axis for axis, extent in enumerate(self.extents) if extent != 1)

    @property
    def shape(self) -> tuple[Any, ...]:
        """The extents of `axes`."""
        return tuple(self.extents[axis] for axis in self.axes)

    def at(self, coordinates: Sequence[Any]) -> tuple[Expr, ...]:
        """The buffer's indices for one coordinate along each of `axes`."""
        along = dict(zip(self.axes, coordinates, strict=True))
        return tuple(start + along.get(axis, 0) for axis, start in enumerate(self.origin))

    def effect(self, mode: Mode) -> Effect:
        return Effect(mode, self.buffer, self.origin, self.extents)


@node
class Role(Stmt):
    """Only threads `first` to `first + count - 1` run `body`, and they are the group for what is in it.

    Neither entering nor leaving synchronises, so the roles of a block run side by side.
    A `producer` was made by the compiler: all that it loads is waited for and read by another role.
    So was an `implicit` one, of statements that the user gave to the whole group. Barriers order it like any of those.
    """

    first: int
    count: int
    body: Body
    producer: bool = False
    implicit: bool = False


@node
class TileOp(Stmt):
    """Every thread of the group reaches it, with the same operands."""


@node
class Parallel(TileOp):
    """Independent iterations, shared out among the group. Each is run once, as far as memory can tell.

    layout        A `glasstile.layout.Layout` over `extents`: who runs each iteration. Given or inferred.
    vector        The user's hint for the number of adjacent iterations that one thread takes.
    asynchronous  The body copies global to shared memory, and may do so in each thread's open `cp.async` group.
    """

    vars: tuple[Var, ...]
    extents: tuple[int | Expr, ...]
    body: Body
    layout: Any = None
    vector: int | None = None
    asynchronous: bool = False

    @property
    def dims(self) -> tuple[int, ...]:
        """The extents of a loop that is known to be static."""
        dims = tuple(extent for extent in self.extents if isinstance(extent, int))
        assert len(dims) == len(self.extents), "the loop has a run-time extent"
        return dims


class Engine(Enum):
    THREADS = "threads"  # complete as far as later statements can tell
    ASYNC = "cp.async"  # global to shared, in each thread's open group
    TMA = "tma"  # a load completes on `barrier`; a store is committed as a bulk group of the group's first thread


@frozen
class Window:
    """How a convolution's window moves over an image of (batch, *spatial, channels). Each tuple follows `spatial`.

    It takes `outputs` positions, `strides` apart, of which the first is at `lower`. The patches form a tensor of
    (pixel, *tap, channel), where a pixel counts the positions of all images in row-major order.
    """

    outputs: tuple[int, ...]
    strides: tuple[int, ...]
    lower: tuple[int, ...]

    def corner(self, pixel: Any) -> tuple[Any, ...]:
        """The image and the place in it of the window's first tap. It takes ints, arrays or expressions."""
        places = []
        for outputs, stride, lower in reversed(list(zip(self.outputs, self.strides, self.lower))):
            places.append(pixel % outputs * stride + lower)
            pixel = pixel // outputs
        return pixel, *reversed(places)

    def source(self, indices: Sequence[Any]) -> tuple[Any, ...]:
        """The image's indices for one element of the patches."""
        pixel, *taps, channel = indices
        item, *places = self.corner(pixel)
        return item, *(place + tap for place, tap in zip(places, taps)), channel


@node
class Copy(TileOp):
    """Copy and cast. Both regions have the same `shape`. Past a global edge, loads are safe and stores dropped.

    A TMA load holds the phase of `barrier` open until its bytes land, and does not arrive on it.
    `multicast` says that every block of the cluster makes this same load, so each may fetch a share for all.
    The blocks whose ranks are in `mask` make the same TMA load and order it by hand, so the lowest may load for all.
    Both blocks of a pair make a `paired` TMA load, each of its own box, and both hold the first block's `barrier` open.
    Those in `same_in` load the same box too, but nothing orders them yet. The bytes of a TMA load that is `expected`
    have been announced to its barrier by the program itself.
    One that `adds` makes a relaxed atomic addition to each element of `dst`.
    With a `window`, `src` is a box of the patches of its buffer. `evict_first` is a hint for TMA, as on a `Move`.
    One that `unpacks` takes two float4 from each byte of `src`, so the rows of `dst` are twice as long.
    A TMA load that is `prefetched` starts on its way to L2 before the wait for an mbarrier that precedes it.
    """

    src: Region
    dst: Region
    engine: Engine = Engine.THREADS
    barrier: Address | None = None
    allow_tma: bool = True
    multicast: bool = False
    adds: bool = False
    mask: int = 0
    unpacks: bool = False
    paired: bool = False
    same_in: int = 0
    expected: bool = False
    window: Window | None = None
    evict_first: bool = False
    prefetched: bool = False

    def effects(self) -> tuple[Effect, ...]:
        read = Effect(Mode.READ, self.src.buffer) if self.window else self.src.effect(Mode.READ)
        return read, self.dst.effect(Mode.ATOMIC if self.adds else Mode.WRITE)


@node
class Fill(TileOp):
    dst: Region
    value: Expr

    def effects(self) -> tuple[Effect, ...]:
        return (self.dst.effect(Mode.WRITE),)


class WarpPolicy(Enum):
    SQUARE = "Square"
    FULL_ROW = "FullRow"
    FULL_COL = "FullCol"


@node
class Gemm(TileOp):
    """`c += op(a) @ op(b)`, or `c = ...` where `clear` holds. Each matrix is its region's last two dimensions.

    float32 operands are multiplied at TF32 precision. Without `wait` the product is in flight, as one group, until a
    `WaitGemm` retires it. `plan` is the choice of instruction that layout inference makes.
    `sparse` says that `a` was just expanded from a 2:4 sparse matrix: its kept half, their positions, and whether each
    of those is transposed. `scales` has the fields of a `Scales` for each operand, if they are block-scaled.
    The two blocks of a cluster share a `paired` one: each has its own `a` and `c`, and half of `b` along n.
    """

    a: Region
    b: Region
    c: Region
    transpose_a: bool = False
    transpose_b: bool = False
    policy: WarpPolicy = WarpPolicy.SQUARE
    clear: Expr = FALSE
    wait: bool = True
    plan: Any = None
    sparse: tuple[Region, Region, bool, bool] | None = None
    scales: tuple[tuple[Any, ...], ...] = ()
    paired: bool = False

    @property
    def blocks(self) -> int:
        return 2 if self.paired else 1

    @property
    def mnk(self) -> tuple[int, int, int]:
        return (*self.c.extents[-2:], self.a.extents[-2 if self.transpose_a else -1])  # type: ignore[return-value]

    @property
    def operand_scales(self) -> tuple[Scales, ...]:
        return tuple(Scales(*each) for each in self.scales)

    def with_scales(self, *scales: Scales) -> Gemm:
        return replace(self, scales=tuple(map(tuple, scales)))

    @property
    def inputs(self) -> tuple[Region, ...]:
        """What it reads, apart from the sums."""
        return self.a, self.b, *(each.words for each in self.operand_scales)

    def effects(self) -> tuple[Effect, ...]:
        return (*(each.effect(Mode.READ) for each in (*self.inputs, self.c)), self.c.effect(Mode.WRITE))


@node
class TensorMemoryGemm(Gemm):
    """A product into a buffer in tensor memory, which the group's first thread starts.

    Without `wait`, it is in flight until a commit of that thread is waited for. With a `barrier`, one on that barrier
    follows it, in both blocks if it is `paired`. Of those, only one executes the statement.
    """

    barrier: Address | None = None


def is_scaled(stmt: Stmt) -> TypeGuard[Gemm]:
    return isinstance(stmt, Gemm) and bool(stmt.scales)


@node
class ScaleCopy(TileOp):
    """Consecutive chunks of scales go from shared memory to tensor memory, as `ScaleLayout` describes both.

    The group's first thread starts it, in order with its products, and their commits cover it. A `paired` one is made
    in both blocks.
    """

    src: Region
    dst: Region
    paired: bool = False

    def effects(self) -> tuple[Effect, ...]:
        return self.src.effect(Mode.READ), self.dst.effect(Mode.WRITE)


@node
class WaitGemm(TileOp):
    """Wait until at most `pending` of the group's products are in flight.

    `retires` lists the fragments of the products that this completes, and `reads` their shared operands, where the
    compiler knows them.
    """

    pending: int = 0
    retires: tuple[Buffer, ...] | None = None
    reads: tuple[Buffer, ...] = ()

    def effects(self) -> tuple[Effect, ...]:
        updated = (Effect(mode, buffer) for buffer in self.retires or () for mode in (Mode.READ, Mode.WRITE))
        return (*updated, *(Effect(Mode.READ, buffer) for buffer in self.reads))


@node
class Reduce(TileOp):
    """Reduce dimension `dim` of `src`, in the type of `dst`, whose `shape` is that of the other dimensions.

    `op` is `sum`, `max`, `min`, `abssum`, `absmax`, `and`, `or` or `xor`. Without `clear` the old `dst` joins in once.
    """

    op: str
    src: Region
    dst: Region
    dim: int
    clear: bool = True
    nan_propagate: bool = False

    def effects(self) -> tuple[Effect, ...]:
        old = () if self.clear else (self.dst.effect(Mode.READ),)
        return self.src.effect(Mode.READ), *old, self.dst.effect(Mode.WRITE)


@node
class Scan(TileOp):
    """An inclusive `sum` or `max` scan along dimension `dim` of `src`, in the type of `dst`, which has its `shape`."""

    op: str
    src: Region
    dst: Region
    dim: int
    reverse: bool = False

    def effects(self) -> tuple[Effect, ...]:
        return self.src.effect(Mode.READ), self.dst.effect(Mode.WRITE)


@node
class Sort(TileOp):
    """The first `count` elements of each line of `src` along `dim`, once it is sorted, and their positions in the line.

    Equal elements keep their order, and NaNs go first or last. The results have the `shape` of `src` with `count` along
    `dim`. This is a sort, a top-k, or with a `count` of 1 an arg-reduction.
    """

    src: Region
    values: Region | None
    indices: Region | None
    dim: int
    count: int
    descending: bool = False
    nan_first: bool = False

    def effects(self) -> tuple[Effect, ...]:
        return self.src.effect(Mode.READ), *(each.effect(Mode.WRITE) for each in (self.values, self.indices) if each)


@node
class Print(Stmt):
    """Print `message`, then either `values`, in each thread that gets here, or the tile `region`, once per block.

    `values` mixes text and scalars. `block` and `thread` select who prints. `layout` adds who holds each element;
    `only_layout` leaves the values out. Any subset of the group may reach it.
    """

    message: str = ""
    values: tuple[Expr | str, ...] = ()
    region: Region | None = None
    block: tuple[int, ...] | None = None
    thread: int | None = None
    layout: bool = False
    only_layout: bool = False

    def effects(self) -> tuple[Effect, ...]:
        return () if self.region is None or self.only_layout else (self.region.effect(Mode.READ),)


@node
class Breakpoint(Stmt):
    """Open the debugger in the simulator. `values` are what the user's `names` stand for at this line."""

    names: tuple[str, ...] = ()
    values: tuple[Expr | Region, ...] = ()

    def effects(self) -> tuple[Effect, ...]:
        return tuple(each.effect(Mode.READ) for each in self.values if isinstance(each, Region))
