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

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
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
    reachable,
)
from glasstile.language.tracer.tracing import Block, Tracer, here
from glasstile.language.tracer.values import Value, is_scalar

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


@dataclass
class _Watch:
    """`home` is the block that the object was made in or before. `read_at` has the clock of each slot's last read."""

    holder: Any
    home: Block
    contents: Contents
    is_outer: bool  # it was made outside the traced function
    read_at: dict[Slot, int] = field(default_factory=dict)


class _Change(NamedTuple):
    """A change that happens only if `block` runs. A slot that `is_new` has that value if it has any."""

    holder: Any
    block: Block
    loc: Location
    is_new: bool = False
    repeats: bool = False  # each iteration of a loop would change it further


class PythonState:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.watches: dict[int, _Watch] = {}
        self.changes: dict[int, dict[Slot, _Change]] = {}
        self.asks_if_present = False  # whether the program is ready for the present read to find nothing
        self._read_whole: dict[int, tuple[Any, Block]] = {}

    def reach(self, value: Any, home: Block | None) -> None:
        """Start to watch all that `value` leads to. It was named in `home`, or if that is `None` before tracing."""
        if id(value) in self.watches or not holds_state(value):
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
                if isinstance(holder, Iterator) and (holder is value or type(holder).__module__ == "itertools"):
                    self._refuse_change(self.watches[id(holder)], _ALL, "make the iterator inside the block")
                self.watches[id(holder)].read_at[_ALL] = self.tracer.clock
            for slot, change in self.changes.get(id(holder), {}).items():
                if not (change.is_new and slot.is_attribute):
                    self._check_lasts(slot, change)

    def read_slot(self, holder: Any, slot: Slot, asks_if_present: bool = False) -> None:
        if id(holder) in self.watches:
            self.watches[id(holder)].read_at[slot] = self.tracer.clock
        for each in (slot, _ALL):
            change = self.changes.get(id(holder), {}).get(each)
            if change is not None and (asks_if_present or self.asks_if_present or not change.is_new):
                self._check_lasts(each, change)

    def _check_lasts(self, slot: Slot, change: _Change) -> None:
        if not change.block.may_not_have_run and not change.repeats:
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
            self._record(watch, slot, is_new=old is ABSENT)

    def assigned(self, holder: Any) -> None:
        if id(holder) in self.watches:
            self.watches[id(holder)].contents = contents_of(holder)

    def _record(self, watch: _Watch, slot: Slot, is_new: bool) -> None:
        holder, changes = watch.holder, self.changes.setdefault(id(watch.holder), {})
        earlier = changes.get(slot)
        is_new = is_new and (slot.is_attribute or not hasattr(holder, "__missing__"))  # a default is a value too
        grows = slot is _ALL and isinstance(holder, SEQUENCES)
        since = earlier.block if earlier is not None and earlier.block.is_open else watch.home
        reads = watch.read_at.values() if slot is _ALL else [watch.read_at.get(slot, -1)]
        whole = -1 if is_new and slot.is_attribute else watch.read_at.get(_ALL, -1)
        loop = self.tracer.loop_that_read(since, max([whole, *reads]))
        if loop is not None:
            message = f"{_describe(holder, slot)} does not carry over: the body of this run-time loop is traced once"
            loop.refuse(CompileError("scope", message, here(), fix=_USE_A_VARIABLE))
        controls = self.tracer.controls_since(watch.home)
        if controls and not (earlier is not None and earlier.repeats):
            repeats = grows and any(block.is_loop for block in controls)
            stays_new = earlier is not None and earlier.is_new and earlier.block is controls[0]
            changes[slot] = _Change(holder, controls[0], here(), is_new or stays_new, repeats)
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
        for slot, is_new in _differences(holder, old, new):
            if by_python and watch.is_outer and _is_cache(holder, slot, is_new, old, new):
                continue
            if not is_new or (slot.is_attribute and is_scalar(new.attributes[slot.key])):
                self._refuse_change(watch, slot, _USE_A_VARIABLE)
            else:
                self._record(watch, slot, slot is not _ALL)


def _is_cache(holder: Any, slot: Slot, is_new: bool, old: Contents, new: Contents) -> bool:
    """Whether a plain function has only cached a result: in a dict, in place of `None`, or in a library's object."""
    if not slot.is_attribute:
        return is_new and isinstance(holder, dict)
    is_lazy = old.attributes.get(slot.key, ABSENT) is None and not is_scalar(new.attributes.get(slot.key))
    return is_lazy or (slot.key.startswith("_") and origin_of(type(holder)) is Origin.INSTALLED)


def _differences(holder: Any, old: Contents, new: Contents) -> Iterator[tuple[Slot, bool]]:
    """Yield each slot that differs, and whether something was only added."""
    kept = all(a is b or same(a, b) for pair in zip(old.items, new.items) for a, b in zip(*pair))
    if not kept or len(new.items) < len(old.items):
        yield _ALL, False
    elif isinstance(holder, dict):
        yield from ((Slot(key), True) for key, _ in new.items[len(old.items) :])
    elif len(new.items) > len(old.items):
        yield _ALL, True
    if old.position != new.position:
        yield _ALL, isinstance(holder, set) and old.position < new.position
    for name in {**old.attributes, **new.attributes}:
        inherited = getattr(type(holder), name, ABSENT)
        before = old.attributes.get(name, inherited)
        if not same(before, new.attributes.get(name, inherited)) and not isinstance(before, cached_property):
            yield Slot(name, True), before is ABSENT
