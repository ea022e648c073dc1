"""Put a barrier wherever two statements of a group may touch the same bytes from different threads.

Each statement is summed up, from the inside out, by the accesses that no barrier separates from its start and from
its end. An asynchronous access counts where it is issued, and again where it is waited for.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, reduce
from itertools import dropwhile

from glasstile import ir
from glasstile.analysis.barrier_ids import BarrierIds
from glasstile.analysis.dependence import in_bounds, in_memory, jumps, leaves_loop
from glasstile.analysis.groups import Group, Place, walk_places
from glasstile.analysis.uniformity import Uniformity
from glasstile.arith import Facts
from glasstile.diagnostics import CompileError, remark
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.nvidia.copies import BulkWait, CpAsyncWait
from glasstile.isa.nvidia.sync import ClusterBarrier
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.memory.barriers.accesses import (
    Conflicts,
    MemoryAccess,
    common_group,
    is_cp_async,
    through_pointers,
)
from glasstile.passes.memory.barriers.split import split_branch, with_even_trips, with_roles

_EVEN_TRIPS = "; if they share data, give it the same trips in every thread, and guard its body with an `if`"
_MOST_PROOFS = 32  # for one access against the earlier ones


@frozen
class _Summary:
    """`cuts` holds the groups whose earlier accesses it is sure to order before its end.

    `escaping` has the accesses that are pending where a `break` or a `continue` leaves it.
    """

    body: ir.Body
    exposed: tuple[MemoryAccess, ...] = ()
    pending: tuple[MemoryAccess, ...] = ()
    cuts: tuple[Group, ...] = ()
    escaping: tuple[MemoryAccess, ...] = ()

    @cached_property
    def holds_role(self) -> bool:
        return any(isinstance(stmt, ir.Role) and not stmt.implicit for stmt in ir.walk(self.body))

    @property
    def exits(self) -> tuple[MemoryAccess, ...]:
        return tuple(dict.fromkeys((*self.pending, *self.escaping)))


def _own_accesses(stmt: ir.Stmt, place: Place) -> tuple[MemoryAccess, ...]:
    effects = (each for each in ir.own_effects(stmt) if in_memory(each.buffer) and not each.buffer.arrivals)
    found = [effect for effect in dict.fromkeys(effects) if not effect.buffer.physical]
    return tuple(MemoryAccess(effect, stmt, place) for effect in (*found, *through_pointers(stmt)))


def _all_accesses(stmt: ir.Stmt, place: Place) -> tuple[MemoryAccess, ...]:
    places = dict(walk_places((stmt,), place))
    found = (access for each, inner in walk_places((stmt,), place) for access in _own_accesses(each, inner))
    return tuple(_as_if_unconditional(each, places) for each in found)


def _is_widened(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Parallel) or (isinstance(stmt, ir.For) and stmt.kind is ir.LoopKind.VECTORIZED)


def _as_if_unconditional(access: MemoryAccess, places: Mapping[ir.Stmt, Place]) -> MemoryAccess:
    """Lowering may move a load from a shared tile out of a parallel loop's branches, so those prove nothing."""
    effect = access.effect
    within = list(dropwhile(lambda each: each not in places or not _is_widened(each), access.place.parents))
    if effect.mode is not ir.Mode.READ or effect.buffer.scope is not ir.Scope.SHARED or not within:
        return access
    facts = reduce(Facts.inside, (each for each in within if not isinstance(each, ir.If)), places[within[0]].facts)
    is_movable = any(isinstance(each, ir.If) for each in within) and facts.prove(
        ir.all_of(in_bounds(effect.buffer, effect.origin or ()))
    )
    return replace(access, place=replace(access.place, facts=facts)) if is_movable else access


def _beyond(accesses: Sequence[MemoryAccess], cuts: Sequence[Group], place: Place) -> tuple[MemoryAccess, ...]:
    """Return the accesses that barriers among `cuts` leave to be ordered.

    One that they order within its role still counts for the rest of the block.
    """
    if place.group in cuts and not any(isinstance(each, ir.Role) for each in place.parents):
        return ()
    for cut in dict.fromkeys(cuts):
        accesses = [replace(each, ordered_in=each.ordered_in | {cut}) for each in accesses]
    return tuple(accesses)


def _reason(first: MemoryAccess, second: MemoryAccess) -> str:
    a, b = first.effect, second.effect
    overlaid = "" if a.buffer.root is b.buffer.root else f" `{b.buffer.name}`, in the same memory"
    iteration = " of an earlier iteration" * bool(first.earlier)
    return f"one line{iteration} {a.mode.value} `{a.buffer.name}`, and the next {b.mode.value}{overlaid or ' it'}"


class _Placer:
    def __init__(self, kernel: ir.Kernel, context: Context) -> None:
        self.ids = BarrierIds(kernel, context.chip)
        self.has_roles = any(isinstance(stmt, ir.Role) for stmt in ir.walk(kernel.body))
        self.uniformity = Uniformity(kernel.body)
        self.conflicts = Conflicts(self.uniformity, kernel.implicit_barriers)
        self.placed: set[ir.Stmt] = set()
        self.in_flight: dict[type, list[tuple[ir.Effect, ir.Stmt, Group]]] = {CpAsyncWait: [], BulkWait: []}
        for stmt, place in walk_places(kernel.body, Place.of(kernel)):
            if is_cp_async(stmt) or (isinstance(stmt, ir.Parallel) and stmt.asynchronous):
                self.in_flight[CpAsyncWait] += [
                    (ir.Effect(ir.Mode.WRITE, root), stmt, place.group) for root in ir.roots_written(stmt)
                ]
            elif isinstance(stmt, ir.Copy) and stmt.src.buffer.scope is ir.Scope.SHARED:
                self.in_flight[BulkWait].append((ir.Effect(ir.Mode.READ, stmt.src.buffer), stmt, place.group))

    def clash(
        self, before: Sequence[MemoryAccess], after: Sequence[MemoryAccess]
    ) -> tuple[MemoryAccess, MemoryAccess] | None:
        """Return two accesses that need a barrier between them, or `None`.

        Proofs for all pairs would take quadratic time, so where a barrier is harmless it ends a long run of them.
        """
        for b in after:
            most = len(self.conflicts.known) + _MOST_PROOFS
            for a in before:
                if self.conflicts.between(a, b):
                    return a, b
                if len(self.conflicts.known) > most and all(self.is_reached_by_all(x.place) for x in (a, b)):
                    message = f"`{b.effect.buffer.name}` has too many accesses to compare, so a barrier parts them"
                    remark("barrier", "extra-barrier", f"{message}; make them in a loop", b.loc, slow=True)
                    return a, b
        return None

    def is_reached_by_all(self, place: Place) -> bool:
        around = (stmt for stmt in place.parents if not isinstance(stmt, ir.Parallel))
        return not any(isinstance(stmt, ir.Role) or self.uniformity.diverges(stmt) for stmt in around)

    def exposed_from(self, parts: list[_Summary], position: int) -> Sequence[MemoryAccess]:
        """Return the accesses that a barrier before `position` must order.

        Roles in a row may wait for each other, so a barrier that any of them needs goes before them all.
        """
        exposed = list(parts[position].exposed)
        for part in parts[position + 1 :] if self.has_roles and parts[position].holds_role else ():
            if not part.holds_role and (part.exposed or part.pending or part.cuts):
                break
            exposed += part.exposed
        return exposed

    def sequence(self, parts: list[_Summary], place: Place, carried: Sequence[MemoryAccess] = ()) -> _Summary:
        """Join `parts`, adding to the list each barrier that they need. `carried` are pending at its start."""
        exposed: list[MemoryAccess] = []
        pending: tuple[MemoryAccess, ...] = ()
        escaping: list[MemoryAccess] = []
        cuts: list[Group] = []
        position = 0
        while position < len(parts):
            part = parts[position]
            if clash := self.clash((*carried, *pending), self.exposed_from(parts, position)):
                part = self.barrier(clash, place)
                parts.insert(position, part)
            exposed += _beyond(part.exposed, cuts, place)
            escaping += (*pending, *part.escaping) if leaves_loop(part.body) else ()
            carried, pending = _beyond(carried, part.cuts, place), _beyond(pending, part.cuts, place)
            pending, position = pending + part.pending, position + 1
            cuts += part.cuts
        body = tuple(stmt for part in parts for stmt in part.body)
        return _Summary(body, tuple(exposed), pending, tuple(cuts), tuple(dict.fromkeys(escaping)))

    def barrier(self, clash: tuple[MemoryAccess, MemoryAccess], place: Place) -> _Summary:
        """Return the barrier for two accesses. Between two parts of one role, only that role waits."""
        group = common_group(*clash) or place.group
        group = group if place.group.contains(group) else place.group
        body = self.ids.barrier(group, _reason(*clash), clash[0].loc, clash[1].loc)
        if group != place.group:
            body = (ir.Role(group.first, group.count, body, loc=clash[1].loc),)
        self.placed.update(body)
        return _Summary(body, cuts=(group,))

    def parts(self, body: ir.Body, place: Place) -> list[_Summary]:
        parts: list[_Summary] = []
        for stmt in body:
            parts.append(self.statement(stmt, place))
            place = place.after(stmt)
        # A warpgroup that waited at a barrier during its turn would keep the others from getting there.
        turns = [position for position, stmt in enumerate(body) if isinstance(stmt, ir.Barrier) and stmt.ping_pong]
        for take, give in zip(turns[::2], turns[1::2]):
            parts[take] = replace(
                parts[take], exposed=tuple(each for part in parts[take:give] for each in part.exposed)
            )
        return parts

    def statement(self, stmt: ir.Stmt, place: Place) -> _Summary:
        match stmt:
            case ir.If():
                return self.branch(stmt, place)
            case ir.For(kind=kind) if kind is not ir.LoopKind.VECTORIZED:
                return self.loop(stmt, place)
            case ir.While():
                return self.loop(stmt, place)
            case ir.Role():
                return self.role(stmt, place)
            case ir.Barrier(count=count, wait=True, ping_pong=False):
                everyone = count is None or ir.as_int(count) == place.group.count
                return _Summary((stmt,), cuts=(place.group,) * everyone)
            case ir.GridBarrier() | ir.Call(instruction=ClusterBarrier()):
                return _Summary((stmt,), cuts=(place.group,))
            case ir.Call(instruction=CpAsyncWait() | BulkWait() as wait):
                landed = (
                    MemoryAccess(effect, replace(ir.TileOp(), loc=at.loc), place)
                    for effect, at, group in self.in_flight[type(wait)]
                    if group.overlaps(place.group)  # a thread waits only for the copies that it issued
                )
                return _Summary((stmt,), pending=tuple(landed))
        accesses = _all_accesses(stmt, place)
        if isinstance(stmt, ir.Copy):  # by now only TMA, whose global side nothing else in the block touches
            origins = tuple(each for each in accesses if each.effect not in stmt.effects())
            return _Summary((stmt,), accesses, origins)
        if isinstance(stmt, ir.Parallel) and stmt.asynchronous:
            return _Summary((stmt,), accesses, tuple(each for each in accesses if each.effect.mode is ir.Mode.READ))
        return _Summary((stmt,), () if isinstance(stmt, ir.WaitGemm) else accesses, accesses)

    def role(self, stmt: ir.Role, place: Place) -> _Summary:
        inner = place.inside(stmt)
        summary = self.sequence(self.parts(stmt.body, inner), inner)
        return replace(summary, body=(replace(stmt, body=summary.body),))

    def branch(self, stmt: ir.If, place: Place) -> _Summary:
        test = _own_accesses(stmt, place)
        arms = []
        for branch, body in enumerate(ir.bodies(stmt)):
            inner = place.inside(stmt, branch) if body else place
            arms.append(self.sequence(self.parts(body, inner), inner, test))
        exposed = (*test, *arms[0].exposed, *arms[1].exposed)
        pending = (*arms[0].pending, *arms[1].pending, *test)
        escaping = (*arms[0].escaping, *arms[1].escaping, *test)
        new = ir.with_bodies(stmt, [arm.body for arm in arms])
        if not self.uniformity.diverges(stmt):
            cuts = tuple(cut for cut in arms[0].cuts if cut in arms[1].cuts)
            return _Summary((new,), exposed, pending, cuts, escaping)
        # The two arms are run by different threads, the first arm first.
        clash = self.clash(arms[0].pending, arms[1].exposed)
        between = self.barrier(clash, place).body if clash else ()
        assert isinstance(new, ir.If)
        return _Summary(split_branch(new, between, self.placed), exposed, pending, (), escaping)

    def loop(self, stmt: ir.For | ir.While, place: Place) -> _Summary:
        inner = place.inside(stmt)
        parts = self.parts(stmt.body, inner)
        summary = self.sequence(parts, inner)
        diverges = self.uniformity.diverges(stmt)
        once = isinstance(stmt, ir.For) and place.facts.bounds(stmt.extent)[1] <= 1
        carried = () if once else [each.before(stmt) for each in summary.exits]
        if not diverges:
            summary = self.sequence(parts, inner, carried) if carried else summary
        elif not self.placed.isdisjoint(ir.walk(summary.body)):
            return self.evened(stmt, place) or self.uneven_loop(stmt, place, summary)
        elif clash := self.clash(carried, summary.exposed):
            # Most such clashes are only unproved, so they refuse no program and keep no search from ending early.
            if self.is_reached_by_all(place) and self.is_strided(stmt) and (even := self.evened(stmt, place)):
                return even
            message = "threads leave this loop at different times, so no barrier parts its iterations"
            message += _EVEN_TRIPS
            remark("barrier", "missing-barrier", message, clash[0].loc, clash[1].loc, stmt.loc, slow=True)
        runs = isinstance(stmt, ir.For) and place.facts.prove(stmt.extent > 0) and not leaves_loop(stmt.body)
        stale = tuple(each.before(stmt) for each in summary.exits)
        return _Summary(
            (replace(stmt, body=summary.body),), summary.exposed, stale, summary.cuts if runs and not diverges else ()
        )

    def is_strided(self, loop: ir.For | ir.While) -> bool:
        """Whether only the thread's index tells its trips from another's."""
        if isinstance(loop, ir.While) or jumps(loop.body):
            return False
        return not self.uniformity.varies(ir.substitute(loop.extent, {ir.THREAD: ir.ZERO}))

    def evened(self, stmt: ir.For | ir.While, place: Place) -> _Summary | None:
        even = with_even_trips(stmt, place, self.uniformity)
        return None if even is None else self.sequence(self.parts(even, place), place)

    def uneven_loop(self, stmt: ir.For | ir.While, place: Place, summary: _Summary) -> _Summary:
        needed = [each for each in ir.walk(summary.body) if each in self.placed and isinstance(each, ir.Barrier)]
        where = (*(needed[0].between if needed else ()), stmt.loc)
        if any(root.scope is ir.Scope.SHARED for root in ir.roots_written(stmt)):
            message = "these lines need a barrier between them, in a loop that threads leave at different times"
            fix = "give the loop the same number of trips in every thread, and guard its body with an `if`"
            raise CompileError("divergent_barrier", message, *where, fix=fix)
        remark(
            "barrier",
            "missing-barrier",
            "threads leave this loop at different times, so its global accesses stay unordered" + _EVEN_TRIPS,
            *where,
            slow=True,
        )
        accesses = _all_accesses(stmt, place)
        return _Summary((stmt,), accesses, accesses)


def _placed(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    placer, place = _Placer(kernel, context), Place.of(kernel)
    return replace(kernel, body=placer.sequence(placer.parts(kernel.body, place), place).body)


@kernel_pass(needs={"allocate_shared", "expand_copies"})
def place_barriers(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Put a barrier between each two statements that may touch the same bytes from different threads.

    Where the user has turned implicit barriers off, the compiler's own shared buffers still get theirs.
    """
    try:
        return _placed(kernel, context)
    except CompileError as error:
        if error.kind == "divergent_barrier" and (other := with_roles(kernel)) is not None:
            with suppress(CompileError):
                return _placed(other, context)
        raise
