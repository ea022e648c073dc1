"""Python objects that change inside run-time loops and branches.

The body of a loop or a branch is traced once, so Python changes a list or an attribute in it once, however often the
body runs. That is harmless until something depends on the change. Then it is an error:

    for k in T.serial(n):               if A[0] > 0:
        totals.sum += A[k]  # error         settings.gain = 2
                                        B[0] = settings.gain  # error

An object is watched from when traced code first reaches it inside a block that it is older than. The tracer sees
assignments to its items and attributes directly. It finds what calls did to it by comparing its contents.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from io import BytesIO, IOBase, StringIO
from types import FunctionType
from typing import Any, NamedTuple

from glasstile.diagnostics import CompileError, Location
from glasstile.language.tracer.objects import (
    SEQUENCES,
    Contents,
    Origin,
    contents_of,
    holds_state,
    origin_of,
    parts_of,
    reachable,
)
from glasstile.language.tracer.tracing import Block, Tracer, here
from glasstile.language.tracer.values import Value, is_scalar, varies

ABSENT: Any = object()
_USE_A_VARIABLE = (
    "before the block, put a `T.alloc_var(dtype, init)` there, so that assignments store into it, or keep the values "
    "in a `T.alloc_local`"
)


class Slot(NamedTuple):
    """An item or an attribute of some object."""

    key: Any
    is_attribute: bool = False


_ALL = Slot(ABSENT)


def same(a: Any, b: Any) -> bool:
    """Whether it makes no difference which of the two a name or a slot holds."""
    if a is b:
        return True
    if isinstance(a, Value) and isinstance(b, Value):
        return a.expr is b.expr
    if type(a) is type(b) and isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(same, a, b))
    return type(a) is type(b) and isinstance(a, int | float | str) and repr(a) == repr(b)


def _describe(holder: Any, slot: Slot) -> str:
    if isinstance(holder, FunctionType):
        return f"the variable `{slot.key}` of `{holder.__name__}`"
    if slot.is_attribute:
        return f"the attribute `{slot.key}`"
    return f"this Python {'container' if hasattr(holder, '__len__') else 'object'} (a `{type(holder).__name__}`)"


def place_of(holder: Any, slot: Slot) -> Hashable:
    """Return what identifies a slot. The outer variables of functions go by their names, since functions share them."""
    is_variable = isinstance(holder, FunctionType) and slot.key not in vars(holder)
    return slot.key.rpartition(".")[2] if is_variable else (id(holder), slot)


class Fill(NamedTuple):
    """A slot that a function from outside the kernel set in `block`, as it may a cache or a flag.

    For a set, `value` holds the new elements.
    """

    holder: Any
    slot: Slot
    old: Any
    value: Any
    block: Block
    loc: Location

    @property
    def place(self) -> Hashable:
        return place_of(self.holder, self.slot)

    @property
    def subject(self) -> str:
        return _describe(self.holder, self.slot)


class _OutsideCall(NamedTuple):
    """A running call. Its caller checks by trying that it depends on no `Fill` of the holders and names in `reach`."""

    block: Block
    reach: Collection[Hashable]
    tried: Collection[Hashable]  # the places of the fills whose blocks had ended before it
    read: set[tuple[int, Slot]]


@dataclass
class _Watch:
    """`home` is the block that the object was made in or before. `read_at` has the clock of each slot's last read.

    `read_directly_at` leaves out the reads that an `_OutsideCall` answers for.
    """

    holder: Any
    home: Block
    contents: Contents
    is_outer: bool  # it was made outside the traced function
    read_at: dict[Slot, int] = field(default_factory=dict)
    read_directly_at: dict[Slot, int] = field(default_factory=dict)


class _Change(NamedTuple):
    """A change that happens only if `block` runs. A slot that `is_new` has that value if it has any."""

    holder: Any
    block: Block
    loc: Location
    is_new: bool = False
    repeats: bool = False  # each iteration of a loop would change it further
    is_fill: bool = False  # whether a function from outside the kernel depends on it is found by trying


class PythonState:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.watches: dict[int, _Watch] = {}
        self.changes: dict[int, dict[Slot, _Change]] = {}
        self.asks_if_present = False  # whether the program is ready for the present read to find nothing
        self.fills: list[Fill] = []
        self._calls: list[_OutsideCall] = []
        self._is_suspended = False
        self._variables_read_at: dict[str, int] = {}
        self._read_whole: dict[int, tuple[Any, Block]] = {}

    @contextmanager
    def calling_outside(self, reach: Collection[Hashable], tried: Collection[Hashable]) -> Iterator[None]:
        """Around a call of a function from outside the kernel."""
        self._calls.append(_OutsideCall(self.tracer.block, reach, tried, set()))
        self._read_whole.clear()
        try:
            yield
        finally:
            self._calls.pop()
            self._read_whole.clear()

    def _call_that_answers(self, reached: Hashable) -> _OutsideCall | None:
        """Return the innermost call, if it is known to reach this and has opened no run-time block of its own."""
        call = self._calls[-1] if self._calls else None
        return call if call and reached in call.reach and not self.tracer.controls_since(call.block) else None

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Around a call that is only tried, and whose changes will be undone. Nothing is watched, or refused."""
        saved = dict(vars(self))
        vars(self).update(vars(PythonState(self.tracer)), _is_suspended=True)
        try:
            yield
        finally:
            vars(self).update(saved)

    def controls_around_unchanged(self, holder: Any, slot: Slot) -> list[Block]:
        """Return the open loops and branches that the object is older than, if none has changed or used the slot."""
        watch = self.watches.get(id(holder))
        if watch is None or slot in self.changes.get(id(holder), {}):
            return []
        is_used = self.tracer.loop_that_read(watch.home, watch.read_at.get(_ALL, -1))
        return [] if is_used else self.tracer.controls_since(watch.home)

    def reach(self, value: Any, home: Block | None) -> None:
        """Start to watch all that `value` leads to. It was named in `home`, or if that is `None` before tracing."""
        if id(value) in self.watches or not holds_state(value) or self._is_suspended:
            return
        controls = self.tracer.controls_since(home or self.tracer.host)
        if not controls:
            return
        for holder, contents in reachable(value):
            if id(holder) not in self.watches:
                self.watches[id(holder)] = _Watch(holder, home or self.tracer.host, contents, home is None)
                controls[-1].on_close.append(partial(self._release, id(holder)))

    def reach_part(self, holder: Any, part: Any) -> None:
        if (watch := self.watches.get(id(holder))) is not None:
            self.reach(part, None if watch.is_outer else watch.home)

    def _release(self, identity: int) -> None:
        self._compare(self.watches[identity], by_python=True)
        del self.watches[identity]

    def read(self, value: Any) -> None:
        """Note a use that may depend on all that `value` leads to, and refuse it if some of that has changed."""
        if not (self.watches or self.changes) or not holds_state(value):
            return
        if self._read_whole.get(id(value), (None, None))[1] is self.tracer.block:
            return
        self._read_whole[id(value)] = value, self.tracer.block
        for holder, _ in reachable(value):
            if id(holder) in self.watches:
                is_iterator = isinstance(holder, Iterator) and not isinstance(holder, IOBase)
                if is_iterator and (holder is value or type(holder).__module__ == "itertools"):
                    self._refuse_change(self.watches[id(holder)], _ALL, "make the iterator inside the block")
                self._note_read(self.watches[id(holder)], _ALL)
            for slot, change in self.changes.get(id(holder), {}).items():
                if not (change.is_new and slot.is_attribute):
                    self._check_lasts(slot, change)

    def _note_read(self, watch: _Watch, slot: Slot) -> None:
        watch.read_at[slot] = self.tracer.clock
        if call := self._call_that_answers(id(watch.holder)):
            call.read.add((id(watch.holder), slot))
        else:
            watch.read_directly_at[slot] = self.tracer.clock

    def read_variable(self, name: str) -> None:
        """Note that traced code reads a global, or a variable of a function that is not traced."""
        if not self._call_that_answers(name):
            self._variables_read_at[name] = self.tracer.clock
        for each in self.fills:
            if each.place == name and each.old is not ABSENT:
                self._check_lasts(each.slot, _Change(each.holder, each.block, each.loc, is_fill=True))

    def read_slot(self, holder: Any, slot: Slot, asks_if_present: bool = False) -> None:
        if id(holder) in self.watches:
            self._note_read(self.watches[id(holder)], slot)
        for each in (slot, _ALL):
            change = self.changes.get(id(holder), {}).get(each)
            if change is not None and (asks_if_present or self.asks_if_present or not change.is_new):
                self._check_lasts(each, change)

    def _check_lasts(self, slot: Slot, change: _Change) -> None:
        is_tried = change.is_fill and any(place_of(change.holder, slot) in each.tried for each in self._calls)
        if is_tried or not (change.block.may_not_have_run or change.repeats):
            return
        what, kind = _describe(change.holder, slot), change.block.kind.value
        if change.block.is_open:
            message = f"{what} grows once, while the loop is traced, and not in each iteration"
        else:
            message = f"{what} was changed in a run-time {kind}, which is traced once, and is read outside the block"
        labels = ["read here", "changed here"]
        raise CompileError("scope", message, here(), change.loc, labels=labels, fix=_USE_A_VARIABLE)

    def assigning(self, holder: Any, slot: Slot, old: Any, new: Any) -> None:
        """Note that traced code is about to replace `old`, which may be `ABSENT`, by `new`."""
        watch, earlier = self.watches.get(id(holder)), self.changes.get(id(holder), {}).get(slot)
        if watch is None:
            self.changes.get(id(holder), {}).pop(slot, None)
        elif (earlier is not None and not earlier.block.is_open) or not same(old, new):
            was_tested = any((id(holder), each) in call.read for call in self._calls[-1:] for each in (slot, _ALL))
            self._record(watch, slot, old is ABSENT, was_tested and self._note_fill(watch, slot, old, new))

    def _note_fill(self, watch: _Watch, slot: Slot, old: Any, new: Any) -> bool:
        """Add the change to `fills`, if a call answers for it and its value is the same whenever the block runs."""
        controls, place = self.tracer.controls_since(watch.home), place_of(watch.holder, slot)
        is_answered = self._call_that_answers(place if isinstance(place, str) else id(watch.holder))
        if not (controls and is_answered) or new is ABSENT or _holds_run_time_values(new):
            return False
        self.fills.append(Fill(watch.holder, slot, old, new, controls[0], here()))
        return True

    def may_fill(self, name: str, new: Any) -> bool:
        """Whether this assignment to an outer variable is left for `compare` to find."""
        return self._is_suspended or bool(self._call_that_answers(name) and not _holds_run_time_values(new))

    def assigned(self, holder: Any) -> None:
        if id(holder) in self.watches:
            self.watches[id(holder)].contents = contents_of(holder)

    def _record(self, watch: _Watch, slot: Slot, is_new: bool, is_fill: bool = False) -> None:
        holder, changes = watch.holder, self.changes.setdefault(id(watch.holder), {})
        earlier = changes.get(slot)
        is_new = is_new and (slot.is_attribute or not hasattr(holder, "__missing__"))  # a default is a value too
        grows = slot is _ALL and isinstance(holder, (*SEQUENCES, StringIO, BytesIO))
        since = earlier.block if earlier is not None and earlier.block.is_open else watch.home
        read_at = watch.read_directly_at if is_fill else watch.read_at
        reads = read_at.values() if slot is _ALL else [read_at.get(slot, -1)]
        whole = -1 if is_new and slot.is_attribute else read_at.get(_ALL, -1)
        by_name = self._variables_read_at.get(place_of(holder, slot), -1)  # type: ignore[call-overload]
        loop = self.tracer.loop_that_read(since, max([by_name, whole, *reads]))
        if loop is not None:
            message = f"{_describe(holder, slot)} does not carry over: the body of this run-time loop is traced once"
            loop.refuse(CompileError("scope", message, here(), fix=_USE_A_VARIABLE))
        controls = self.tracer.controls_since(watch.home)
        if controls and not (earlier is not None and earlier.repeats):
            repeats = grows and any(block.is_loop for block in controls)
            stays_new = earlier is not None and earlier.is_new and earlier.block is controls[0]
            changes[slot] = _Change(holder, controls[0], here(), is_new or stays_new, repeats, is_fill)
            self._read_whole.clear()

    def _refuse_change(self, watch: _Watch, slot: Slot, fix: str) -> None:
        if controls := self.tracer.controls_since(watch.home):
            what, kind = _describe(watch.holder, slot), controls[0].kind.value
            message = f"{what} is from outside a run-time {kind}, so it cannot change in it"
            controls[-1].refuse(CompileError("scope", message, here(), fix=fix))

    def compare(self, by_python: bool) -> None:
        """Find what a call has changed. It was `by_python` code that the tracer cannot see, or by a built-in."""
        for watch in list(self.watches.values()):
            self._compare(watch, by_python)

    def _compare(self, watch: _Watch, by_python: bool) -> None:
        holder, old, new = watch.holder, watch.contents, contents_of(watch.holder)
        watch.contents = new
        for slot, is_new in differences(holder, old, new):
            if by_python and slot.is_attribute and slot.key[0] == "_" and origin_of(type(holder)) is Origin.INSTALLED:
                continue  # a library's own business
            added = new.position - old.position if is_new and isinstance(holder, set) and slot is _ALL else None
            if self._note_fill(watch, slot, _held(holder, slot, old), added or _held(holder, slot, new)):
                self._record(watch, slot, is_new and slot is not _ALL, is_fill=True)
            elif not is_new or (slot.is_attribute and is_scalar(new.attributes[slot.key])):
                self._refuse_change(watch, slot, _USE_A_VARIABLE)
            else:
                self._record(watch, slot, slot is not _ALL)


def _holds_run_time_values(value: Any) -> bool:
    return any(map(varies, parts_of(value)))


def _held(holder: Any, slot: Slot, contents: Contents) -> Any:
    if slot.is_attribute:
        return contents.attributes.get(slot.key, getattr(type(holder), slot.key, ABSENT))
    return dict(contents.items).get(slot.key, ABSENT)


def differences(holder: Any, old: Contents, new: Contents) -> Iterator[tuple[Slot, bool]]:
    """Yield each slot that differs, and whether something was only added."""
    kept = all(a is b or same(a, b) for pair in zip(old.items, new.items) for a, b in zip(*pair))
    if not kept or len(new.items) < len(old.items):
        yield _ALL, False
    elif isinstance(holder, dict):
        yield from ((Slot(key), True) for key, _ in new.items[len(old.items) :])
    elif len(new.items) > len(old.items):
        yield _ALL, True
    if old.position != new.position:
        yield _ALL, isinstance(holder, set | StringIO | BytesIO) and old.position < new.position
    for name in {**old.attributes, **new.attributes}:
        inherited = getattr(type(holder), name, ABSENT)
        before = old.attributes.get(name, inherited)
        after = new.attributes.get(name, inherited)
        if not same(before, after) and (not isinstance(before, cached_property) or _holds_run_time_values(after)):
            yield Slot(name, True), before is ABSENT
