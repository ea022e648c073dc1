"""Telling a cache from state, when a function from outside the kernel fills a slot in a run-time loop or branch.

    def size(n):                            def first_time(key):
        if n not in SIZES:                      if key in SEEN:
            SIZES[n] = compute(n)                   return 0
        return SIZES[n]                         SEEN[key] = True
                                                return 1

Both add a key once. It is a cache only if no call can tell whether the key is there. So each call that can reach the
slot is made again with the slot the other way, and must give the same result, statements and changes. In a loop it
must also leave the filled slot as it is, which a counter does not. What that second call does is thrown away.
"""

from __future__ import annotations

import operator
import re
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

from glasstile import ir
from glasstile.diagnostics import CompileError
from glasstile.language.tracer.buffers import Element
from glasstile.language.tracer.objects import Contents, contents_of, holds_state, reachable
from glasstile.language.tracer.state import ABSENT, Fill, Slot, differences, place_of, same
from glasstile.language.tracer.tracing import Kind, Tracer, here
from glasstile.language.tracer.values import Value

Snapshot = list[tuple[Any, Contents]]


class _Outcome(NamedTuple):
    """What a call gave and emitted, and what the objects that it could reach held before and after it."""

    result: Snapshot
    statements: Sequence[ir.Stmt]
    before: Snapshot
    after: Snapshot


def _now(held: Snapshot) -> Snapshot:
    return [(holder, contents_of(holder)) for holder, _ in held]


def _outcome(tracer: Tracer, call: Callable[[], Any], before: Snapshot) -> tuple[Any, _Outcome]:
    block, start = tracer.block, len(tracer.block.body)
    result = call()
    return result, _Outcome(list(reachable([result], through_code=False)), block.body[start:], before, _now(before))


def _shown(part: Any) -> str:
    if isinstance(part, Value):  # without `expr`, which may emit a load
        return repr((part.buffer.name, part._origin) if isinstance(part, Element) else part._expr)
    return type(part).__name__ if holds_state(part) else re.sub(r" at 0x\w+", "", repr(part))


def _described(held: Snapshot) -> list[Any]:
    return [
        ([_shown(key) for key, _ in each.items], list(each.attributes), list(map(_shown, each.parts())), each.position)
        for _, each in held
    ]


def _changes(outcome: _Outcome) -> Iterator[tuple[Any, Slot, Any]]:
    """Yield each holder and slot that the call changed, with the new value."""
    for (holder, old), (_, new) in zip(outcome.before, outcome.after):
        for slot, _ in differences(holder, old, new):
            found = new.attributes if slot.is_attribute else dict(new.items)
            yield holder, slot, found.get(slot.key, [new.items, new.position])


def _summary(outcome: _Outcome, ignored: Collection[Hashable]) -> Any:
    """Return all that the program can see of a call, apart from the `ignored` places."""
    changes = [
        (id(holder), slot, _described(list(reachable([value], through_code=False))))
        for holder, slot, value in _changes(outcome)
        if place_of(holder, slot) not in ignored
    ]
    return _described(outcome.result), list(map(repr, outcome.statements)), changes


def _put_attribute(holder: Any, name: str, value: Any) -> None:
    """Set what `Contents.attributes` has under that name, or delete it."""
    if isinstance(holder, FunctionType) and name not in vars(holder):
        cells = dict(zip(holder.__code__.co_freevars, holder.__closure__ or ()))
        module, _, name = name.rpartition(".")
        if not module and name in cells:
            return _put_attribute(cells[name], "cell_contents", value)
        scope = vars(contents_of(holder).attributes[module]) if module else holder.__globals__
        return operator.delitem(scope, name) if value is ABSENT else operator.setitem(scope, name, value)
    base: Any = type if isinstance(holder, type) else object
    return base.__delattr__(holder, name) if value is ABSENT else base.__setattr__(holder, name, value)


def _restore(held: Snapshot) -> None:
    """Give each object these contents again. Raises `ValueError` for one that has no way back, such as an iterator."""
    for holder, wanted in held:
        present = contents_of(holder)
        for slot, _ in differences(holder, wanted, present):
            if slot.is_attribute:
                _put_attribute(holder, slot.key, wanted.attributes.get(slot.key, ABSENT))
            elif isinstance(holder, dict):
                holder.clear()
                for key, value in wanted.items:
                    holder[key] = value
            elif isinstance(holder, list | deque):
                holder.clear()
                holder.extend(value for _, value in wanted.items)
            elif isinstance(holder, set):
                holder.clear()
                holder.update(wanted.position)
            else:
                raise ValueError("it cannot be restored")


def _set(fill: Fill, value: Any) -> None:
    if fill.slot.is_attribute:
        if not same(contents_of(fill.holder).attributes.get(fill.slot.key, ABSENT), value):
            _put_attribute(fill.holder, fill.slot.key, value)
    elif isinstance(fill.holder, set):
        (fill.holder.difference_update if value is ABSENT else fill.holder.update)(fill.value)
    elif value is ABSENT:
        fill.holder.pop(fill.slot.key, None)
    else:
        fill.holder[fill.slot.key] = value


def _places(held: Snapshot) -> set[Hashable]:
    """Return the holders' identities, and the places of their functions' outer variables."""
    functions = (each for each in held if isinstance(each[0], FunctionType))
    variables = {place_of(each, Slot(name, True)) for each, contents in functions for name in contents.attributes}
    return variables | {id(holder) for holder, _ in held}


def _reached(fills: Sequence[Fill], held: Snapshot) -> list[Fill]:
    places = _places(held) if fills else set()
    return [each for each in fills if id(each.holder) in places or each.place in places]


def _require_same(
    tracer: Tracer, call: Callable[[], Any], first: _Outcome, fills: Sequence[Fill], filled: bool
) -> None:
    """Make a call again, from the state that it first met, but with these slots `filled` or as they were before."""
    present = _now([*first.before, *((each.holder, Contents([], {})) for each in fills)])
    block, launches, is_same = tracer.open(Kind.BRANCH), len(tracer.kernels), False
    block.certain = True
    try:
        _restore(first.before)
        for each in fills if filled else reversed(fills):
            _set(each, each.value if filled else each.old)
        with tracer.state.suspended():
            second = _outcome(tracer, call, _now(first.before))[1]
        ignored = {each.place for each in tracer.state.fills}
        is_settled = not filled or all(place_of(*each[:2]) not in ignored for each in _changes(second))
        is_same = is_settled and _summary(first, ignored) == _summary(second, ignored)
        _restore(present)
        tracer.close(block)
    except Exception:  # the call failed the other way, which is a difference too
        is_same = False
    del tracer.kernels[launches:]
    if not is_same:
        fill = fills[0]
        message = f"this call depends on {fill.subject}, which changed in a run-time {fill.block.kind.value}"
        fix = "such a block is traced once, so make the change before it, or keep the value in a `T.alloc_var`"
        raise CompileError("scope", message, here(), fill.loc, labels=["depends on it", "changed here"], fix=fix)


def may_matter(tracer: Tracer) -> bool:
    """Whether a call could now fill a slot in a run-time block, or meet one that was filled there."""
    return bool(tracer.state.watches or tracer.state.fills)


def checked(tracer: Tracer, call: Callable[[], Any], held: Snapshot) -> Any:
    """Make a call that can reach `held`. Refuse it if it depends on a slot that was filled in a run-time block."""
    state = tracer.state
    if not may_matter(tracer):
        return call()
    doubtful = _reached([each for each in state.fills if each.block.may_not_have_run], held)
    known = len(state.fills)
    with state.calling_outside(_places(held), {each.place for each in doubtful}):
        result, outcome = _outcome(tracer, call, held)
        state.compare(by_python=True)
    if doubtful:
        _require_same(tracer, call, outcome, doubtful, filled=False)
    if loops := [block for block in tracer.block.outwards() if block.is_loop]:
        loops[-1].calls.append(partial(_require_same_next_time, tracer, call, outcome, tracer.clock))
        for earlier in list(loops[-1].calls) if len(state.fills) > known else ():
            earlier(state.fills[known:])
    return result


def _require_same_next_time(
    tracer: Tracer, call: Callable[[], Any], first: _Outcome, clock: int, new: Sequence[Fill]
) -> None:
    """The next iteration of a loop makes this call with the slots filled."""
    carried = [each for each in _reached(new, first.before) if each.block.opened <= clock]
    if carried:
        _require_same(tracer, call, first, _reached(tracer.state.fills, first.before), filled=True)
