"""The state of one function while its Python body runs: the open blocks, and the statements emitted into them."""

from __future__ import annotations

import itertools
import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from enum import Enum
from types import FrameType
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakValueDictionary

from glasstile import ir
from glasstile.diagnostics import NOWHERE, CompileError, Location
from glasstile.diagnostics.location import CalledLocation
from glasstile.language.tracer import limits
from glasstile.language.tracer.objects import BODY, Origin, origin_at

if TYPE_CHECKING:
    from glasstile.language.tracer.buffers import Variable
    from glasstile.language.tracer.names import Names
    from glasstile.language.tracer.state import PythonState

# Every `T.dynamic` size that is alive, so that one name is one size.
DYNAMIC_SIZES: WeakValueDictionary[tuple[str, ir.DType], ir.Var] = WeakValueDictionary()
_declaring, _unnamed_sizes = threading.Lock(), itertools.count()


def is_users(frame: FrameType) -> bool:
    """Whether a frame runs code that is neither glasstile's nor the standard library's."""
    return origin_at(str(frame.f_globals.get("__name__")), frame.f_code.co_filename) is not Origin.BUILT_IN


def here() -> Location:
    """Return the line of the user's program that is running. That of a macro or a helper knows its callers."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame):
        frame = frame.f_back
    if frame is None:
        return NOWHERE
    tracer, outer, callers = _current.get(), frame.f_back, []
    while tracer is not None and tracer.entry is not None and outer is not None and outer is not tracer.entry:
        callers += [Location(outer.f_code.co_filename, outer.f_lineno)] if is_users(outer) else []
        outer = outer.f_back
    if not callers or outer is None:
        return Location(frame.f_code.co_filename, frame.f_lineno)
    where = CalledLocation(frame.f_code.co_filename, frame.f_lineno)
    where.callers = tuple(callers)
    return where


def untraced_frames() -> Iterator[FrameType]:
    """Yield the running calls, inside the kernel function, of the user's functions that Python runs as they are."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not current().entry:
        names = (*frame.f_code.co_varnames[:1], *frame.f_code.co_cellvars, *frame.f_code.co_freevars)
        if is_users(frame) and not any(name.startswith(BODY[:-1]) for name in names):
            yield frame
        frame = frame.f_back


def error(kind: str, message: str, fix: str = "", caught_as: type[Exception] | None = None) -> CompileError:
    """Return an error at the user's current line. `caught_as` is the built-in class that TileLang raises there."""
    made: Any = CompileError if caught_as is None else CompileError.standing_for(caught_as())
    return made(kind, message, here(), fix=fix)


def check_limit(amount: int, limit: int, what: str, fix: str = "") -> None:
    if amount > limit:
        raise error("limit", f"{what}: {amount:,} is past the limit of {limit:,}", fix)


def dynamic_size(name: str, dtype: ir.DType) -> ir.Var:
    """The size of that name. Without a name, it is a new one."""
    with _declaring:
        name = name or f"size_{next(_unnamed_sizes)}"
        return DYNAMIC_SIZES.setdefault((name, dtype), ir.Var(name, dtype))


def is_dynamic_size(var: ir.Var) -> bool:
    return DYNAMIC_SIZES.get((var.name, var.dtype)) is var


def storage_of(buffer: ir.Buffer) -> ir.Buffer | ir.Scope:
    """Return the key under which writes to a buffer are noted. Global tensors share one, as do shared tiles."""
    return buffer.scope if buffer.scope in (ir.Scope.GLOBAL, ir.Scope.SHARED) else buffer.root


def _synchronises(stmt: ir.Stmt) -> bool:
    if isinstance(stmt, ir.Call):
        return stmt.instruction.orders or not (stmt.instruction.pure or stmt.instruction.warp_wide)
    return isinstance(stmt, ir.Barrier | ir.GridBarrier) or (isinstance(stmt, ir.Atomic) and stmt.order != "relaxed")


class Kind(Enum):
    HOST = "function"
    KERNEL = "T.Kernel"
    BRANCH = "branch"
    LOOP = "loop"
    PARALLEL = "T.Parallel loop"


@dataclass(eq=False)
class Block:
    """A body under construction.

    untaken    Set on the first side of a branch while the second side is being traced.
    condition  Set on a branch outside any kernel; it decides whether the launches inside it happen.
    unrolled   How many copies of this body the enclosing unrolled loops make.
    opened     The tracer's clock when it was opened.
    inserted   Statements that go before a position of `body`. They join it when the block closes.
    certain    Its body runs exactly once, whatever its kind.
    is_operand It is a side of `and`, `or` or a conditional expression.
    broke      Set on a loop that has an `else`: whether a thread left it by `break`.
    sides      Set on the block of a `T.If`: the bodies of its `T.Then` and `T.Else`, by class.
    doubts     Set while it is not known if this is a run-time loop: the errors that count if it is one.
    calls      On an outermost loop: what checks each call of plain Python in it, once a later one has filled a cache.
    """

    kind: Kind
    parent: Block | None
    loc: Location
    body: list[ir.Stmt] = field(default_factory=list)
    bound: list[ir.Var] = field(default_factory=list)
    is_open: bool = True
    untaken: bool = False
    condition: ir.Expr = ir.TRUE
    unrolled: int = 1
    opened: int = 0
    inserted: dict[int, list[ir.Stmt]] = field(default_factory=dict)
    certain: bool = False
    is_operand: bool = False
    broke: Variable | None = None
    sides: dict[type, ir.Body] | None = None
    doubts: list[CompileError] | None = None
    on_close: list[Callable[[], None]] = field(default_factory=list)
    calls: list[Callable[[Any], None]] = field(default_factory=list)

    @property
    def is_control(self) -> bool:
        """Whether the kernel decides how often the body runs, while Python runs it once."""
        return self.kind not in (Kind.HOST, Kind.KERNEL) and not self.certain

    @property
    def is_loop(self) -> bool:
        return self.is_control and self.kind is not Kind.BRANCH

    @property
    def may_not_have_run(self) -> bool:
        """Whether the present statement can be reached without this block's body."""
        return any(block.is_control and not block.is_open for block in self.outwards())

    def refuse(self, problem: CompileError) -> None:
        """Raise an error that is one only because this block is run-time control flow."""
        if self.doubts is None:
            raise problem
        self.doubts.append(problem)

    def outwards(self) -> Iterator[Block]:
        block: Block | None = self
        while block is not None:
            yield block
            block = block.parent


@dataclass
class Launch:
    """The `T.Kernel` that is open. `options` holds further fields of its `ir.Kernel`."""

    grid: tuple[ir.Expr, ...]
    threads: tuple[int, ...]
    prelude: list[str]
    options: dict[str, Any] = field(default_factory=dict)
    layout_hints: dict[ir.Buffer, Any] = field(default_factory=dict)
    swizzled: set[ir.Buffer] = field(default_factory=set)  # the tiles that were given any swizzled layout
    combiners: list[Any] = field(default_factory=list)  # of the open `T.attr` blocks
    cluster: tuple[int, ...] = (1, 1, 1)
    of_bindings: Any = None  # set where `T.thread_binding` opened it
    stream: Any = None  # the variables of `T.rng_init`

    @property
    def thread_count(self) -> int:
        return math.prod(self.threads)


class EagerRun(Protocol):
    """One run of an eager-style function. While it is `probing`, its constants are guesses."""

    probing: bool

    def declare(self, value: Any, annotation: Callable[[], Any]) -> Any:
        """Return what stands for an argument from now on, given its annotation in the body."""

    def reached_kernel(self) -> None:
        """Note that the body opens a `T.Kernel`."""


class Tracer:
    """definitions  The value of each `Let`, to see through names.
    ranges       The least and greatest value of loop, thread and block indices, where they are known.
    amendments   Fields that annotations give to buffers; they are applied when the function closes.
    parameters   What stands for each run-time parameter and each `T.empty` so far.
    reducers     The buffers from `T.alloc_reducer`, and the operation of each.
    promises     Assertions and assumptions made outside any kernel. Each later kernel starts with them.
    clock        Counts the statements emitted and the blocks opened.
    written      The clock of the last statement that may have changed each `storage_of` a buffer.
    loose        The variables that no name and no container owns yet.
    new_body     Gives the `Body` for a function from outside the kernel, from the text of its file.
    """

    state: PythonState
    new_body: Callable[[Any], Names]

    def __init__(self, name: str, loc: Location, eager: EagerRun | None = None) -> None:
        self.name, self.eager = name, eager
        self.host = self.block = Block(Kind.HOST, None, loc)
        self.launch: Launch | None = None
        self.kernels: list[ir.Kernel] = []
        self.scratch: list[ir.Buffer] = []
        self.calls: list[Names] = []
        self.entry: FrameType | None = None  # the frame that calls the kernel function, while that runs
        self.promises: list[ir.Stmt] = []
        self.visible: set[ir.Var] = {ir.THREAD, *ir.BLOCK, ir.WARP_SIZE, ir.SM_COUNT}
        self.definitions: dict[ir.Var, ir.Expr] = {}
        self.ranges: dict[ir.Expr, tuple[int, int]] = {}
        self.amendments: dict[ir.Buffer, dict[str, Any]] = {}
        self.parameters: list[Any] = []
        self.reducers: dict[ir.Buffer, str] = {}
        self.pass_configs: dict[Any, Any] = {}
        self.compile_flags: list[str] = []
        self.written: dict[ir.Buffer | ir.Scope, int] = {}
        self.loose: list[Variable] = []
        self.has_variables_in_containers = False
        self.statements = self.expansions = self.clock = 0

    @property
    def in_parallel(self) -> bool:
        return any(block.kind is Kind.PARALLEL for block in self.block.outwards())

    def controls_since(self, home: Block) -> list[Block]:
        """Return the open run-time loops and branches that `home` is not inside of, innermost first."""
        found = []
        for block in self.block.outwards():
            if block.opened <= home.opened and block in home.outwards():
                break
            found += [block] * block.is_control
        return found

    def loop_that_read(self, home: Block, read_at: int) -> Block | None:
        """Return the outermost open loop that has read something from `home`, whose last read was at that clock."""
        loops = [block for block in self.controls_since(home) if block.is_loop and block.opened <= read_at]
        return loops[-1] if loops else None

    def open(self, kind: Kind, *variables: ir.Var) -> Block:
        check_limit(sum(1 for _ in self.block.outwards()), limits.NESTING, "run-time loops and branches in one another")
        self.clock += 1
        self.block = Block(
            kind, self.block, here(), [], list(variables), unrolled=self.block.unrolled, opened=self.clock
        )
        self.visible.update(variables)
        return self.block

    def close(self, block: Block) -> ir.Body:
        if block is not self.block or block.parent is None:
            message = f"this {self.block.kind.value} was left half way, by an exception or a generator"
            raise CompileError("control_flow", message, self.block.loc)
        for action in block.on_close:
            action()
        block.is_open, self.block = False, block.parent
        self.visible.difference_update(block.bound)
        for position in sorted(block.inserted, reverse=True):
            block.body[position:position] = block.inserted.pop(position)
        return tuple(block.body)

    def insert(self, block: Block, position: int, stmt: ir.Stmt) -> None:
        """Put a statement into an open block, before the one that has that position."""
        block.inserted.setdefault(position, []).append(stmt)
        self.bind(block, stmt)

    def bind(self, block: Block, stmt: ir.Stmt) -> None:
        """Make the variables that a statement defines visible for the rest of its block."""
        block.bound += stmt.defines()
        self.visible.update(stmt.defines())
        if isinstance(stmt, ir.Let):
            self.definitions[stmt.var] = stmt.value

    def note_writes(self, stmt: ir.Stmt) -> None:
        """Advance the clock. After a statement that synchronises, other threads' writes may show anywhere."""
        self.clock += 1
        changed = [storage_of(root) for root in ir.roots_written(stmt)]
        if _synchronises(stmt):
            changed += [ir.Scope.GLOBAL, ir.Scope.SHARED]
        self.written.update(dict.fromkeys(changed, self.clock))

    def count_expansion(self) -> None:
        self.expansions += 1
        what = "iterations of compile-time loops and calls of macros"
        check_limit(self.expansions, limits.EXPANSIONS, what, "use a run-time loop, such as `T.serial`")

    def check_visible(self, expr: ir.Expr, where: Location, binds: tuple[ir.Var, ...] = ()) -> None:
        for var in expr.vars - self.visible:
            if var not in binds and not is_dynamic_size(var):
                message = f"`{var.name}` is used outside the block that defines it"
                raise CompileError("scope", message, where, fix="keep the value in a `T.alloc_var`")


_current: ContextVar[Tracer | None] = ContextVar("tracer", default=None)
active = _current.get


@contextmanager
def tracing(tracer: Tracer | None) -> Iterator[None]:
    token = _current.set(tracer)
    try:
        yield
    finally:
        _current.reset(token)


def current() -> Tracer:
    tracer = _current.get()
    if tracer is None:
        raise error("outside_kernel", "this only works inside a `T.prim_func` or a `gt.jit` function")
    return tracer


def in_kernel() -> bool:
    tracer = _current.get()
    return tracer is not None and tracer.launch is not None


def launch() -> Launch:
    """Return the open `T.Kernel`, or raise an error if there is none."""
    found = current().launch
    if found is None:
        raise error("outside_kernel", "this only works inside a kernel", "move it into `with T.Kernel(...):`")
    return found


def add_prelude(source: str) -> None:
    """Put C source before the open kernel. The same text goes there once."""
    if source not in launch().prelude:
        launch().prelude.append(source)


def located(stmt: ir.Stmt, where: Location) -> ir.Stmt:
    """Return the statement with `where` on each part of it that has no location."""
    if stmt.loc != NOWHERE:
        return stmt
    return replace(ir.map_bodies(stmt, lambda body: (located(each, where) for each in body)), loc=where)


def _with_settled_operands(stmt: ir.TileOp) -> ir.Stmt:
    """Evaluate first each operand that reads what the operation writes, as in `T.copy(Next[node[0], :], node)`."""
    written = ir.roots_written(stmt)
    names = {
        expr: let("operand", expr)
        for expr in dict.fromkeys(ir.expressions(stmt))
        if any(load.buffer.root in written for load in ir.loads(expr)) and not isinstance(expr, ir.Address)
    }
    return ir.map_operands(stmt, lambda expr: names.get(expr, expr))


def emit(stmt: ir.Stmt) -> None:
    """Append a statement to the open block, at the user's current line unless it has one."""
    launch()
    tracer = current()
    if stmt.loc == NOWHERE:
        stmt = located(stmt, here())
    together = isinstance(stmt, ir.TileOp | ir.Role | ir.Barrier | ir.GridBarrier) and not isinstance(stmt, ir.Parallel)
    if together and tracer.in_parallel:
        message = "all threads do this together, so it cannot stand inside a `T.Parallel` loop"
        raise CompileError("inside_parallel", message, stmt.loc, fix="move it out, or make the loop `T.serial`")
    if together and isinstance(stmt, ir.TileOp):
        stmt = _with_settled_operands(stmt)
    tracer.statements += 1
    check_limit(tracer.statements, limits.STATEMENTS, "statements", "use a run-time loop, such as `T.serial`")
    defined = stmt.defines()
    for expr in ir.expressions(stmt):
        tracer.check_visible(expr, stmt.loc, (*defined, *ir.loop_vars(stmt)))
    tracer.block.body.append(stmt)
    tracer.bind(tracer.block, stmt)
    tracer.note_writes(stmt)


def let(name: str, expr: ir.Expr) -> ir.Var:
    """Evaluate an expression now, and return the variable that holds its value."""
    var = ir.Var(name, expr.dtype)
    emit(ir.Let(var, expr, loc=here()))
    return var


def settled(name: str, expr: ir.Expr) -> ir.Expr:
    """Return an expression whose value no later store can change. One with loads is evaluated now."""
    return let(name, expr) if expr.buffers and ir.loads(expr) else expr
