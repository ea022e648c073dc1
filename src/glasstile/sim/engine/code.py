"""A kernel becomes a flat list of steps. Each kind of statement and of instruction registers how."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from glasstile import ir
from glasstile.diagnostics import NOWHERE, CompileError
from glasstile.isa.nvidia.sync import MbarrierArrive
from glasstile.sim.engine.expressions import Expressions
from glasstile.sim.engine.kernel_info import KernelInfo
from glasstile.sim.engine.strand import Step, Strand
from glasstile.sim.state import threadsets
from glasstile.sim.state.events import ProgramPoint
from glasstile.sim.state.storage import Guard

Rule = Callable[["Builder", Any], None]
_R = TypeVar("_R", bound=Rule)
_RULES: dict[type, Rule] = {}


def compiles(*kinds: type) -> Callable[[_R], _R]:
    """Register `rule(builder, stmt)` for statements of these types, or for the `Call`s of these instructions."""

    def register(rule: _R) -> _R:
        _RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


class Label:
    pc: int


class Builder:
    """Emits steps, and knows what surrounds the statement at hand.

    in_vector    It is in a loop that runs as one array, where nothing may block.
    in_parallel  It is in a `Parallel`, where no barrier is implied.
    unordered    It is in one of `KernelInfo.unordered_loops`, where no barrier is implied either.
    guards       For the roots whose registers are checked: what makes a block's guard, given the size in bytes.
    checks       A step to run ahead of some statements, and under `None` at the end.
    varying      The variables that may differ between threads.
    """

    def __init__(self, info: KernelInfo) -> None:
        self.info = info
        self.steps: list[Step] = []
        self.sites: list[ProgramPoint] = []
        self.guards: dict[ir.Buffer, Callable[[int], Guard]] = {}
        self.checks: dict[ir.Stmt | None, Step] = {}
        self.expressions = Expressions(info.settings.check, info.settings.find_nan, info.jitter, info.integer_checks)
        self.value, self.clean = self.expressions.value, self.expressions.clean
        self.stmt: ir.Stmt = ir.Return(loc=info.kernel.loc)
        self.loc = info.kernel.loc
        self.group = threadsets.span(0, info.kernel.threads)
        self.scope: tuple[Any, ...] = ()
        self.loops: tuple[str | None, ...] = ()
        self.exits: tuple[Label, Label] | None = None  # where `Continue` and `Break` go
        self.in_vector = self.in_parallel = False
        self.unordered: tuple[str, str] | None = None
        self.varying: set[ir.Var] = {ir.THREAD}

    @contextmanager
    def nested(self, **changes: Any) -> Iterator[None]:
        """Change some of the surroundings for a while. What is bound meanwhile goes out of scope."""
        before = {name: getattr(self, name) for name in ("scope", *changes)}
        self.__dict__.update(changes)
        yield
        self.__dict__.update(before)

    def emit(self, step: Step) -> None:
        self.steps.append(step)
        self.sites.append(ProgramPoint(self.stmt, self.loc, self.group, self.scope, self.loops, self.unordered))

    def bind(self, key: Any, varying: bool = False, static: bool = False) -> None:
        """Declare that strands hold a value under `key` from the next step on."""
        self.scope = (*self.scope, key)
        for names, member in ((self.varying, varying), (self.expressions.static, static)):
            (names.add if member else names.discard)(key)

    def varies(self, expr: ir.Expr) -> bool:
        return not expr.vars.isdisjoint(self.varying) or any(each.scope is ir.Scope.LOCAL for each in expr.buffers)

    def place(self, label: Label) -> None:
        label.pc = len(self.steps)

    def join(self, label: Label) -> None:
        """Place a label at which strands that went different ways come together."""
        self.place(label)
        self.emit(lambda strand: len(strand.window) > 1 and _pause(strand))

    def body(self, body: ir.Body) -> None:
        with self.nested():
            for stmt in body:
                self.statement(stmt)

    def statement(self, stmt: ir.Stmt) -> None:
        subject = stmt.instruction if isinstance(stmt, ir.Call) else stmt
        rule = next((_RULES[kind] for kind in type(subject).__mro__ if kind in _RULES), None)
        outer = self.stmt, self.loc
        self.stmt, self.loc = stmt, self.loc if stmt.loc == NOWHERE else stmt.loc
        if rule is None:
            raise CompileError(
                "unsupported", f"the simulator has no meaning for `{subject}`", self.loc, fix="run it on a GPU"
            )
        around, inside = self.unordered, self.info.unordered_loops.get(stmt)
        touched = _touched(stmt, as_a_whole=bool(inside) or isinstance(stmt, ir.Parallel))
        ordered = not self.in_parallel and not around and any(map(self._is_ordered_for_the_user, touched))
        if ordered and isinstance(subject, MbarrierArrive):  # it speaks only for the threads that arrive
            self.gather_group()
        elif ordered:
            self.implicit_barrier()
        if stmt in self.checks:
            self.emit(self.checks[stmt])
        self.unordered = around or inside
        rule(self, stmt)
        self.unordered = around
        if ordered and self._ends_for_all_at_once(stmt):
            self.implicit_barrier()
        self.stmt, self.loc = outer

    def _ends_for_all_at_once(self, stmt: ir.Stmt) -> bool:
        """Whether a barrier follows the statement: a role may come after it, or it is a warpgroup's product."""
        has_roles = any(group != self.group and group & self.group == group for group in self.info.groups)
        return isinstance(stmt, ir.Gemm) or (has_roles and not isinstance(stmt, ir.If | ir.For | ir.While))

    def _is_ordered_for_the_user(self, buffer: ir.Buffer) -> bool:
        """Whether implicit barriers cover the buffer.

        The compiler's own shared buffers get them even when they are off.
        """
        kernel = self.info.kernel
        if buffer.scope is ir.Scope.SHARED and not kernel.per_thread and not buffer.root.by_hand:
            return True
        return kernel.implicit_barriers and buffer.scope in (ir.Scope.SHARED, ir.Scope.GLOBAL)

    def gather(self, waits_for: Callable[[Strand, Strand], Any]) -> None:
        """Wait here for the chosen strands that are behind, unless they turn out to need this one to go on first."""
        if self.in_vector:
            return

        def gather(strand: Strand) -> bool:
            others = behind(strand) if len(strand.window) > 1 and not strand.waived else ()
            if others and any(waits_for(strand, other) for other in others):
                strand.pc -= 1
                strand.gathers = waits_for
                return True
            strand.gathers, strand.waived = None, False
            return False

        self.emit(gather)

    def gather_teams(self, size: int) -> None:
        """Gather the strand's warps or warpgroups."""

        def shares_a_team(strand: Strand, other: Strand) -> bool:
            first = strand.block.first_thread
            return any(team << first & other.bits for team in threadsets.teams(strand.bits >> first, size))

        self.gather(shares_a_team)

    def gather_group(self) -> None:
        """Gather the group, and wait for the statements of the groups around it."""
        group = self.group

        def related(strand: Strand, other: Strand) -> bool:
            site = other.waiting.site if other.waiting else other.block.sites[other.pc]
            return bool(other.bits >> other.block.first_thread & group) or site.group & group == group

        self.gather(related)

    def implicit_barrier(self) -> None:
        self.gather_group()
        if self.info.settings.check:
            self.emit(_order_group)


def _pause(strand: Strand) -> bool:
    """Let the strands that are further back run, if there are any that can."""
    return any(other is not strand and other.waiting is None for other in strand.window)


def behind(strand: Strand) -> list[Strand]:
    progress = strand.progress
    return [other for other in strand.window if other is not strand and other.progress <= progress]


def _order_group(strand: Strand) -> None:
    """Make an implicit barrier. Threads that skipped the statement take part, as if their branch were split there."""
    bits = strand.group
    for other in behind(strand) if len(strand.window) > 1 else ():
        if other.progress != strand.progress:  # one that stands at the next step is past this one
            bits &= ~other.bits
    strand.block.clocks.meet(bits | strand.bits)


def _touched(stmt: ir.Stmt, as_a_whole: bool) -> list[ir.Buffer]:
    effects = ir.all_effects(stmt) if as_a_whole else ir.own_effects(stmt)
    buffers = [effect.buffer for effect in effects]
    if isinstance(stmt, ir.Call):
        buffers += [buffer for each in stmt.inputs for buffer in each.buffers]
    return buffers
