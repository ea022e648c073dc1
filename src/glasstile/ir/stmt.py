"""Statements that each thread executes for itself. `tile.py` has those that a group executes together."""

from __future__ import annotations

from dataclasses import field
from enum import Enum
from typing import ClassVar, NamedTuple, TypeAlias, TypeGuard

from glasstile.diagnostics import NOWHERE, Location
from glasstile.diagnostics.frozen import frozen_by_identity as node  # so that a statement can key a table
from glasstile.ir.buffer import Buffer
from glasstile.ir.expr import Address, Expr, Registers, Var


class Mode(Enum):
    READ = "reads"
    WRITE = "writes"
    ATOMIC = "updates atomically"


class Effect(NamedTuple):
    """An access to a box of a buffer. Without `origin` it may be anywhere in the buffer."""

    mode: Mode
    buffer: Buffer
    origin: tuple[Expr, ...] | None = None
    extents: tuple[int | Expr, ...] | None = None


def element_effect(mode: Mode, buffer: Buffer, indices: tuple[Expr, ...], count: int = 1) -> Effect:
    """`count` elements along the last axis."""
    return Effect(mode, buffer, indices, (*[1] * (len(indices) - 1), count)[: len(indices)])


@node
class Stmt:
    loc: Location = field(default=NOWHERE, kw_only=True)

    def effects(self) -> tuple[Effect, ...]:
        """What this node does to memory, apart from its nested statements and the loads in its expressions."""
        return ()

    def defines(self) -> tuple[Var, ...]:
        """The variables that it binds for the rest of the enclosing body."""
        return ()

    def __repr__(self) -> str:
        from glasstile.ir.printer import format_body

        return format_body((self,))


Body: TypeAlias = tuple[Stmt, ...]


@node
class Let(Stmt):
    """Evaluate `value` now, and name it until the end of the enclosing body."""

    var: Var
    value: Expr

    def defines(self) -> tuple[Var, ...]:
        return (self.var,)


@node
class Store(Stmt):
    """`value` has the buffer's type. Past the edge of a global buffer that is not `physical`, nothing happens."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr

    def effects(self) -> tuple[Effect, ...]:
        return (element_effect(Mode.WRITE, self.buffer, self.indices),)


@node
class Move(Stmt):
    """One vector access: copy `count` elements of one type that are adjacent in storage. Never guarded.

    It moves 2, 4, 8 or 16 bytes, and each side in global or shared memory is aligned to that many.
    `evict_first` is set on a 16-byte load of a read-only or constant tensor whose data will not be needed again.
    """

    dst: Address
    src: Address
    count: int
    evict_first: bool = False

    def effects(self) -> tuple[Effect, ...]:
        return (
            element_effect(Mode.READ, self.src.buffer, self.src.indices, self.count),
            element_effect(Mode.WRITE, self.dst.buffer, self.dst.indices, self.count),
        )


@node
class Atomic(Stmt):
    """An atomic `add`, `min`, `max`, `and`, `or`, `xor`, `exchange`, `load` or `store` on global or shared memory.

    `cas` is a compare-and-swap of unsigned integers: it stores `value` where the element equals `expected`.
    `result` receives the old value. Past a global buffer's edge nothing happens, and the result is the safe value.
    `order` is `relaxed`, `acquire`, `release`, `acq_rel` or `seq_cst`.
    """

    op: str
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr | None
    result: Var | None = None
    order: str = "relaxed"
    expected: Expr | None = None

    def effects(self) -> tuple[Effect, ...]:
        return (element_effect(Mode.ATOMIC, self.buffer, self.indices),)

    def defines(self) -> tuple[Var, ...]:
        return () if self.result is None else (self.result,)


class Instruction:
    """What a `Call` executes. `glasstile.isa` defines each one, as a frozen dataclass.

    pure            Its results depend on its inputs alone, so it may be dropped, repeated or moved.
    warp_wide       The lanes of a warp execute it together.
    lane_exchange   It would be pure, but that its results depend on the inputs of other lanes too, as in a shuffle.
    warp_access     Each lane names an address, but the warp makes the access as one, as in `ldmatrix`.
    orders          Memory accesses may not be moved across it.
    synchronizes    It takes part in a protocol beyond its warp: a barrier, an mbarrier, or asynchronous work.
    weak_access     Its accesses to memory are plain loads and stores, by which threads cannot signal each other.
    memory_fence    It is a `fence` or a `membar` for ordinary accesses, which makes relaxed atomics order them.
    signals         It is a fence, or an atomic, volatile or ordered access, by which blocks may wait for each other.
    inexact         The hardware's result may differ from the simulator's in the last bits.
    sees_cluster    It reads the hardware's registers for the cluster, so the compiler must add no cluster of its own.
    """

    pure: bool = False
    warp_wide: bool = False
    lane_exchange: bool = False
    warp_access: bool = False
    orders: bool = False
    synchronizes: bool = False
    memory_fence: bool = False
    signals: bool = False
    weak_access: bool = False
    inexact: bool = False
    sees_cluster: bool = False
    name: ClassVar[str]

    def modes(self, position: int) -> tuple[Mode, ...]:
        """What it may do to the buffer whose address is in input `position`."""
        return () if self.pure or self.lane_exchange else (Mode.READ, Mode.WRITE)

    def __str__(self) -> str:
        return self.name


@node
class Call(Stmt):
    """One instruction. An output is a new variable, or registers that it overwrites or updates in place."""

    instruction: Instruction
    inputs: tuple[Expr, ...] = ()
    outputs: tuple[Var | Registers, ...] = ()

    def effects(self) -> tuple[Effect, ...]:
        through_addresses = [
            Effect(mode, buffer)
            for position, operand in enumerate(self.inputs)
            for buffer in addressed_buffers(operand)
            for mode in self.instruction.modes(position)
        ]
        read = [Effect(Mode.READ, each.buffer) for each in (*self.inputs, *self.outputs) if isinstance(each, Registers)]
        written = [Effect(Mode.WRITE, each.buffer) for each in self.outputs if isinstance(each, Registers)]
        return (*through_addresses, *read, *written)

    def defines(self) -> tuple[Var, ...]:
        return tuple(each for each in self.outputs if isinstance(each, Var))


def is_call(stmt: Stmt, *instructions: type[Instruction]) -> TypeGuard[Call]:
    return isinstance(stmt, Call) and isinstance(stmt.instruction, instructions)


def addressed_buffers(expr: Expr) -> list[Buffer]:
    """The buffers whose addresses `expr` is computed from."""
    if isinstance(expr, Address):
        return [expr.buffer]
    return [buffer for arg in expr.args if arg.buffers for buffer in addressed_buffers(arg)]


@node
class If(Stmt):
    condition: Expr
    then: Body
    otherwise: Body = ()


class LoopKind(Enum):
    SERIAL = "serial"
    UNROLLED = "unrolled"  # serial, and unrolled unless it is too large
    # Unrolled, with a constant trip count, and no iteration depends on another, so the simulator may run all at
    # once. A local buffer written in it is written at different elements by different iterations.
    INDEPENDENT = "independent"
    # The user's `T.vectorized`: means the same as serial, and lowering tries vector accesses.
    VECTORIZED = "vectorized"


class Pin(NamedTuple):
    """The stage and the order that the user gives some statements of a loop. Either is -1 to leave it open.

    `lines` holds the locations of those statements and of all that is nested in them, by which the scheduler knows
    what later passes made of them. `operations` counts their copies and products.
    """

    stage: int
    order: int
    lines: tuple[Location, ...]
    operations: int


@node
class For(Stmt):
    """`for var in range(extent)`. The extent is evaluated once.

    stages       Above 0, the loop is software-pipelined with that many versions of each tile that it loads.
    asked        The user chose `stages`, even if it is 0. Otherwise the compiler may.
    pins         The user's own schedule.
    over_blocks  Each iteration does the work of another block of the user's grid.
    unroll       Whether the device compiler is told to unroll it, or to keep it rolled. With `None` it chooses.
    factor       The copies of the body in a loop that is kept rolled.
    """

    var: Var
    extent: Expr
    body: Body
    kind: LoopKind = LoopKind.SERIAL
    stages: int = 0
    over_blocks: bool = False
    asked: bool = False
    pins: tuple[Pin, ...] = ()
    unroll: bool | None = None
    factor: int = 1


@node
class While(Stmt):
    condition: Expr
    body: Body


@node
class Break(Stmt):
    pass


@node
class Continue(Stmt):
    pass


@node
class Return(Stmt):
    """End the thread. Barriers no longer wait for it."""


@node
class Barrier(Stmt):
    """Hardware barrier `id`, for `count` threads (whole warps) or by default the whole block.

    Without `wait` the thread only arrives. A barrier placed by the compiler has a `reason`, and the locations of the
    two accesses that it separates in `between`. One marked `ping_pong` passes the tensor cores from one warpgroup to
    the next, and orders no memory.
    """

    id: Expr | int = 0
    count: Expr | int | None = None
    wait: bool = True
    reason: str = ""
    between: tuple[Location, ...] = ()
    ping_pong: bool = False


@node
class GridBarrier(Stmt):
    """A barrier over every thread of every block. It makes the launch cooperative."""


@node
class ExpandedGridBarrier(GridBarrier):
    """A grid barrier with the block barriers and atomics that implement it."""

    body: Body


@node
class Assume(Stmt):
    """The user's promise that `condition` holds for the rest of the enclosing body. The simulator checks it."""

    condition: Expr


@node
class Assert(Stmt):
    condition: Expr
    message: str = ""
