"""Reading and assigning the items and attributes of Python objects from traced code."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import MemberDescriptorType, ModuleType
from typing import Any

from glasstile.language.frontend import outside
from glasstile.language.tracer.buffers import Variable
from glasstile.language.tracer.names import is_new_buffer, snapshot
from glasstile.language.tracer.objects import holds_state, is_ours
from glasstile.language.tracer.state import ABSENT, Slot
from glasstile.language.tracer.tracing import Tracer, error, here
from glasstile.language.tracer.variables import VariableRead, is_new_variable, own_copy, value_in

_PLAIN_ACCESS = {"__getitem__", "__setitem__"}


def _stored_slot(holder: Any, slot: Slot) -> Slot | None:
    """Return the slot if the object simply stores it, and `None` if code of the object's own decides what it means."""
    if slot.is_attribute:
        found = ABSENT if isinstance(holder, type | ModuleType) else inspect.getattr_static(type(holder), slot.key, 0)
        is_data = isinstance(found, MemberDescriptorType) or not hasattr(type(found), "__get__")
        return slot if is_data else None
    kind = type(holder)
    if any(inspect.isfunction(getattr(kind, name, None)) for name in _PLAIN_ACCESS):
        return None
    if isinstance(holder, dict):
        return slot
    if isinstance(holder, list | tuple | deque) and hasattr(slot.key, "__index__"):
        index = slot.key.__index__()
        return Slot(index + len(holder) if index < 0 else index)
    return None


def _peek(holder: Any, slot: Slot) -> Any:
    """What a stored slot holds, without running any code of the object's."""
    if slot.is_attribute:
        found = inspect.getattr_static(holder, slot.key, ABSENT)
        return getattr(holder, slot.key, ABSENT) if isinstance(found, MemberDescriptorType) else found
    if isinstance(holder, dict):
        return holder.get(slot.key, ABSENT)
    return holder[slot.key] if 0 <= slot.key < len(holder) else ABSENT


def _get(holder: Any, slot: Slot) -> Any:
    return getattr(holder, slot.key) if slot.is_attribute else holder[slot.key]


def _put(holder: Any, slot: Slot, value: Any) -> None:
    if slot.is_attribute:
        setattr(holder, slot.key, value)
    else:
        holder[slot.key] = value


def _accessor(holder: Any, slot: Slot, writes: bool) -> Callable[..., Any] | None:
    """Return what reads or writes the slot, if that is a property or a special method from outside the kernel."""
    if not slot.is_attribute:
        method = outside.special_method(holder, "__setitem__" if writes else "__getitem__")
        return method and partial(method, slot.key)
    found = None if isinstance(holder, type) else inspect.getattr_static(type(holder), slot.key, None)
    function = type(found) is property and (found.fset if writes else found.fget)
    return partial(outside.call, function, holder) if function and outside.runs_users_code(function) else None


def _variable_for(tracer: Tracer, holder: Any, slot: Slot) -> Any:
    """Return what a stored slot holds. A value read from a variable before a run-time block becomes a variable too.

    So `State(total)` can carry a sum round a loop. That variable starts afresh wherever its holder is made.
    """
    held = _peek(holder, slot)
    if not isinstance(held, VariableRead) or held.is_place or held.moment is None or isinstance(holder, tuple):
        return held
    controls = tracer.state.controls_around_unchanged(holder, slot)
    if not controls or not held.moment.block.is_open:
        return held
    with suppress(AttributeError):  # a frozen object keeps the value
        variable = own_copy(held, controls[-1])
        variable.owner = holder
        _put(holder, slot, variable)
        tracer.state.assigned(holder)
    return _peek(holder, slot)


def read(tracer: Tracer, holder: Any, slot: Slot) -> Any:
    """Read `holder[key]` or `holder.key`."""
    if not holds_state(holder):
        value = _get(holder, slot)
        if isinstance(holder, ModuleType):  # such as `random`, whose functions are the methods of one generator
            tracer.state.read_variable(slot.key)
            tracer.state.reach(value, None)
        return value
    state, stored = tracer.state, _stored_slot(holder, slot)
    if stored is not None and _variable_for(tracer, holder, stored) is not ABSENT:
        for each in (holder, *type(holder).__mro__) if slot.is_attribute else (holder,):
            state.read_slot(each, stored)
        if slot.is_attribute:  # it may have been assigned through `vars`
            state.read_slot(getattr(holder, "__dict__", None), Slot(slot.key))
        value = _get(holder, slot)
        state.reach_part(holder, value)
    elif (accessor := _accessor(holder, slot, writes=False)) is not None:
        value = accessor()
    else:
        value = _get(holder, slot)
        if not (slot.is_attribute and callable(value)):  # a method is looked into when it is used
            state.read(holder)
            state.compare(by_python=not isinstance(holder, dict))
    return value_in(value)


def write(tracer: Tracer, holder: Any, slot: Slot, value: Any, names_it: bool) -> None:
    """`holder[key] = value` or `holder.key = value`. A slot that is a variable is stored into."""
    if not holds_state(holder) and not (slot.is_attribute and isinstance(_peek(holder, slot), Variable)):
        if not is_ours(type(holder).__module__) and (controls := tracer.controls_since(tracer.host)):
            message = f"a `{type(holder).__name__}` cannot change in a run-time {controls[0].kind.value}"
            controls[-1].refuse(error("scope", f"{message}, which is traced once", "use a `T.alloc_var`"))
        return _put(holder, slot, value)
    state, stored = tracer.state, _stored_slot(holder, slot)
    old = ABSENT if stored is None else _variable_for(tracer, holder, stored)
    if stored is None and (accessor := _accessor(holder, slot, writes=True)) is not None:
        return accessor(value)
    if stored is None:
        state.read(holder)
        with suppress(Exception):
            old = _get(holder, slot) if slot.is_attribute or isinstance(holder, dict) else ABSENT
    if isinstance(old, Variable) and not is_new_buffer(value) and not isinstance(holder, tuple):
        if old.source is None:
            return old.store(value)
        source, home = old.source
        if tracer.controls_since(home):
            source.copy_assigned_at = here()
            return old.store(value)
    if names_it:
        value = snapshot(slot.key if slot.is_attribute else "item", value)
    elif isinstance(value, VariableRead) and is_new_variable(value.variable):
        value = value.variable  # a helper that makes a variable and then hands it to an object
    if stored is None:
        _put(holder, slot, value)
        return state.compare(by_python=True)
    if isinstance(value, Variable) and value.owner is None:
        value.owner, tracer.has_variables_in_containers = holder, True
    if type(holder) is dict and "__builtins__" in holder and tracer.controls_since(tracer.host):
        raise error("scope", "a global cannot change in a run-time loop or branch", "use a `T.alloc_var`")
    state.assigning(holder, stored, old, value)
    _put(holder, slot, value)
    state.assigned(holder)
