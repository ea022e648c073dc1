"""Reading a `T.alloc_var`. The name, item or attribute that it was made for is the variable; all else holds a value."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeGuard

from glasstile import ir
from glasstile.diagnostics import CompileError
from glasstile.language.tracer.buffers import Element, Variable
from glasstile.language.tracer.moments import Moment
from glasstile.language.tracer.objects import Contents, holds_state, reachable
from glasstile.language.tracer.tracing import Block, active, here
from glasstile.language.tracer.vectors import VectorOperand


class VariableRead(Element):
    """What a variable held when it was read. A `T.Ref` parameter or `v[0] = ...` can still store into the variable."""

    def __init__(self, variable: Variable) -> None:
        super().__init__(variable.buffer, variable.origin)
        self.variable = variable

    def __getitem__(self, key: Any) -> VariableRead:
        return VariableRead(self.variable[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        self.variable[key].store(value)
        self.is_place = True


def is_new_variable(value: Any) -> TypeGuard[Variable]:
    """Whether this comes straight from `T.alloc_var`, so that the name or slot which takes it is that variable."""
    return isinstance(value, Variable) and not value.handle.named and value.owner is None


def value_in(held: Any) -> Any:
    """Return what a name, an item or an attribute that holds this gives when it is read."""
    if not isinstance(held, Variable):
        return held
    if held.copy_assigned_at is not None:
        message = f"`{held.buffer.name}` was put in a container and assigned there, which does not change it"
        fix = "read it from the container, or make the variable in it: `totals = [T.alloc_var(dtype)]`"
        raise CompileError("scope", message, here(), held.copy_assigned_at, labels=["read here", "assigned"], fix=fix)
    return held.vector() if isinstance(held, VectorOperand) else VariableRead(held)


def _slots(holder: Any, contents: Contents) -> Iterator[tuple[Any, Callable[[Any], None]]]:
    """Yield each part of an object, and what replaces it there."""
    for key, part in contents.items:
        yield part, partial(operator.setitem, holder, key)
    for name, part in contents.attributes.items():
        yield part, partial(object.__setattr__, holder, name)  # also of a frozen dataclass


def claim_variables(value: Any) -> Any:
    """Give each new variable inside `value` to the container that holds it."""
    tracer = active()
    if tracer is not None and tracer.loose and holds_state(value):
        tracer.loose = [each for each in tracer.loose if each.owner is None]
        for holder, contents in reachable(value, through_code=False) if tracer.loose else ():
            for part in contents.parts():
                if isinstance(part, Variable) and part.owner is None:
                    part.owner, tracer.has_variables_in_containers = holder, True
    return value


def read_copied_variables(value: Any) -> Any:
    """Return `value`, with each variable that Python has copied into it from another container read now."""
    tracer = active()
    if tracer is None or not tracer.has_variables_in_containers or not holds_state(value):
        return value
    for holder, contents in reachable(value, through_code=False):
        seen: set[int] = set()
        for part, replace in () if isinstance(holder, tuple) else _slots(holder, contents):
            own = _as_held_by(holder, part)
            if isinstance(own, Variable) and id(own) in seen and not isinstance(own, VectorOperand):
                own = variable_at(Moment(tracer), own.buffer.name, own.expr)  # as in `[T.alloc_var(dtype)] * 2`
                own.owner = holder
            seen.add(id(own))
            if own is not part:
                replace(own)
                tracer.state.assigned(holder)
    return _as_held_by(None, value)


def _as_held_by(holder: Any, part: Any) -> Any:
    if isinstance(part, tuple):
        parts = [_as_held_by(part, each) for each in part]
        return part if all(map(operator.is_, parts, part)) else tuple.__new__(type(part), parts)
    is_foreign = isinstance(part, Variable) and part.owner is not None and part.owner is not holder
    return value_in(part) if is_foreign else part


def settle_owners(value: Any) -> Any:
    """Return a container that is about to be kept. It owns the new variables in it, and holds the values of others."""
    return read_copied_variables(claim_variables(value))


def variable_at(moment: Moment, name: str, first: ir.Expr) -> Variable:
    """Return a new variable that gets its first value at an earlier moment, whose block is still open."""
    variable = Variable(ir.Buffer(name, first.dtype, (), ir.Scope.LOCAL, loc=here()), named=True)
    moment.tracer.insert(moment.block, moment.position, ir.Store(variable.buffer, (), first, loc=here()))
    return variable


def own_copy(read: VariableRead, control: Block) -> Variable:
    """Return a new variable that gets the value which was read, just before that open loop or branch."""
    assert read.moment is not None and control.parent is not None
    tracer, start = read.moment.tracer, read.moment
    if start.block is control.parent:
        first: ir.Expr = ir.Load(read.buffer, read.indices)
    else:
        start, first = Moment(tracer, before=control), read.expr
    copy = variable_at(start, f"{read.buffer.name}_copy", first)
    copy.source = read.variable, control.parent
    tracer.has_variables_in_containers = True
    return copy
