"""The wording of races."""

from __future__ import annotations

from glasstile.diagnostics import KernelFault, Location
from glasstile.diagnostics.location import callers_of
from glasstile.sim.state import threadsets
from glasstile.sim.state.events import Event, Use, describe_lane, describe_loops

CP_ASYNC, TMA_LOAD, TMA_STORE, PRODUCT = "an asynchronous copy", "a TMA load", "a TMA store", "a gemm"
_WAITS = {
    CP_ASYNC: "wait for the copy's group, and then synchronise the threads,",
    TMA_LOAD: "wait on the copy's barrier, with the right parity,",
    TMA_STORE: "call `T.tma_store_wait({})` in the thread that started the store, and then synchronise,",
    PRODUCT: "call `T.wait_wgmma(0)`, or wait on a tcgen05 commit, and after it signal or synchronise,",
}


def _label(event: Event, lane: int, with_block: bool) -> str:
    agent = event.agent
    parts = [event.use.value, *describe_loops(event.site, event.path)]
    if agent.per_thread or agent.iterations:
        parts.append(describe_lane(agent, lane))
    else:
        parts.append(threadsets.describe(agent.bits >> event.first_thread))
    return ", ".join([*parts, f"block {event.block}"] if with_block else parts)


def _headline(name: str, old: Event, new: Event) -> str:
    verb = {Use.WRITE: "overwritten", Use.UPDATE: "updated atomically"}.get(new.use, "read")
    doing = {Use.WRITE: "writing", Use.UPDATE: "updating"}.get(old.use, "reading")
    if old.cluster != new.cluster or (old.block != new.block and not old.agent.engine):
        other = "another block"
    elif old.agent.iterations and old.agent.iterations == new.agent.iterations:
        other = "another iteration"
    else:
        other = old.agent.engine or ("another thread" if old.agent.per_thread else "another statement")
    by = f" by {new.agent.engine}" if new.agent.engine else ""
    return f"`{name}` is {verb}{by} while {other} may still be {doing} it"


def _parting_lines(a: Location, b: Location) -> tuple[Location, Location]:
    """Return the two lines in the outermost function where their calls differ, which is where a barrier would go."""
    chains = ((*reversed(callers_of(each)), each) for each in (a, b))
    return next(((mine, theirs) for mine, theirs in zip(*chains) if mine != theirs), (a, b))


def _advice(old: Event, new: Event) -> tuple[str, str]:
    """Return why the two are unordered, and the likely fix."""
    first, second = (each.line for each in _parting_lines(old.site.loc, new.site.loc))
    if old.cluster != new.cluster:
        return (
            "the blocks of a launch run in no order, unless one releases and the other acquires through an atomic",
            "give each block its own elements, use an atomic, or order the blocks with `T.sync_grid()` or a new launch",
        )
    if old.agent.iterations and old.agent.iterations == new.agent.iterations:
        return (
            "the iterations of a parallel loop run in no order",
            "write to another buffer, split the loop in two, or use an atomic or a reduction",
        )
    if old.agent.engine:
        wait = _WAITS[old.agent.engine].format("read=False" if old.use is not Use.READ else "")
        return (
            f"nothing tells line {second} that {old.agent.engine} from line {first} is complete",
            f"{wait} before line {second}",
        )
    if old.site.unordered and old.site.unordered == new.site.unordered:
        return old.site.unordered
    is_one_line = len(set(_parting_lines(old.site.loc, new.site.loc))) == 1 and old.site.group == new.site.group
    is_one_visit = describe_loops(old.site, old.path) == describe_loops(new.site, new.path) and not new.agent.engine
    if (old.site.stmt is new.site.stmt and old.path == new.path) or (is_one_line and is_one_visit):
        return (
            "the threads of one statement, and the iterations of a parallel loop, run in no order",
            "read into a variable or a fragment in a statement of its own, let one thread write, or use an atomic",
        )
    if old.site.group != new.site.group or new.agent.engine:
        return (
            f"no barrier that line {second} waits on is signalled after line {first}",
            f"arrive on a barrier after line {first}, and wait on it before line {second}",
        )
    where = f"between line {first} and line {second}"
    if second <= first and not is_one_visit:
        where = f"after line {first}, before the loop comes round to line {second}"
    barrier = "T.sync_threads()" if old.block == new.block else "T.cluster_sync()"
    return (
        "no barrier lies between them" if old.block == new.block else "no barrier of both blocks lies between them",
        f"put `{barrier}` {where}; between roles, arrive on a barrier and wait",
    )


def race(old: Event, old_lane: int, new: Event, new_lane: int, address: int, unfenced: bool) -> KernelFault:
    """Return the fault for a race at an `address` of the shadow. If `unfenced`, only a proxy fence is missing."""
    offset, old_offset = (address - each.place.storage.shadow_offset for each in (new, old))
    name, old_name = new.place.name_at(offset), old.place.name_at(old_offset)
    if unfenced:
        access = "read of" if old.use in (Use.READ, Use.PEEK) else "write to"
        message = f"`{name}` is used by {new.agent.engine} with no proxy fence after an ordinary {access} it"
        why = "TMA and wgmma can overtake ordinary accesses, unless a proxy fence follows those"
        fix = f"call `T.fence_proxy_async()` after line {old.site.loc.line}, before the threads synchronise"
    else:
        message, (why, fix) = _headline(name, old, new), _advice(old, new)
    notes = [f"first clash: {new.place.element(offset)} in block {new.block}"]
    if old_name != name:
        notes.append(f"the same bytes are {old.place.element(old_offset)}")
    labels = [_label(event, lane, old.block != new.block) for event, lane in ((new, new_lane), (old, old_lane))]
    return KernelFault(
        "race", message, new.site.loc, old.site.loc, labels=labels, notes=[*notes, f"why: {why}"], fix=fix
    )
