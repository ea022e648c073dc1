"""Reading a `T.alloc_var`. The name, item or attribute that it was made for is the variable; all else holds a value."""

from __future__ import annotations

import operator
from contextlib import suppress
from typing import Any, TypeGuard

from glasstile import ir
from glasstile.diagnostics import CompileError
from glasstile.language.tracer.buffers import Element, Variable
from glasstile.language.tracer.objects import holds_state, reachable
from glasstile.language.tracer.tracing import active, here
from glasstile.language.tracer.vectors import VectorOperand


class VariableRead(Element):
    """What a variable held when it was read. A `T.Ref` parameter or `v[0] = ...` can still store into the variable."""

    def __init__(self, variable: Variable, by_name: bool) -> None:
        super().__init__(variable.buffer, variable.origin)
        self.variable, self.by_name = variable, by_name

    def __getitem__(self, key: Any) -> VariableRead:
        return VariableRead(self.variable[key], self.by_name)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.variable[key].store(value)
        self.moment = None  # a plain function that stores through its parameter reads the variable through it too


def is_new_variable(value: Any) -> TypeGuard[Variable]:
    """Whether this comes straight from `T.alloc_var`, so that the name or slot which takes it is that variable."""
    return isinstance(value, Variable) and not value.handle.named and value.owner is None


def value_in(held: Any, by_name: bool = False) -> Any:
    """Return what a name, an item or an attribute that holds this gives when it is read."""
    if not isinstance(held, Variable):
        return held
    if held.copy_assigned_at is not None:
        message = f"`{held.buffer.name}` was put in a container and assigned there, which does not change it"
        fix = "read it from the container, or make the variable in it: `totals = [T.alloc_var(dtype)]`"
        raise CompileError("scope", message, here(), held.copy_assigned_at, labels=["read here", "assigned"], fix=fix)
    return held.vector() if isinstance(held, VectorOperand) else VariableRead(held, by_name)


def settle_owners(value: Any, only_loose: bool = False) -> Any:
    """Give each variable inside `value` to the container that holds it. In a copy of that container it is read now."""
    tracer = active()
    if tracer is None or not holds_state(value):
        return value
    tracer.loose = [each for each in tracer.loose if each.owner is None]
    if not tracer.loose and (only_loose or not tracer.has_variables_in_containers):
        return value
    for holder, contents in reachable(value, through_code=False):
        for parts, put in ((contents.items, operator.setitem), (contents.attributes.items(), setattr)):
            for key, part in parts:
                if isinstance(part, Variable) and part.owner is None:
                    part.owner, tracer.has_variables_in_containers = holder, True
                elif isinstance(part, Variable) and part.owner is not holder:
                    with suppress(TypeError, AttributeError):  # a tuple or a frozen object
                        put(holder, key, value_in(part))
                        tracer.state.assigned(holder)
    return value


def own_copy(read: VariableRead) -> Variable:
    """Return a new variable that starts, where the read happened, with the value that was read."""
    assert read.moment is not None
    copy = Variable(
        ir.Buffer(f"{read.buffer.name}_copy", read.buffer.dtype, (), ir.Scope.LOCAL, loc=here()), named=True
    )
    copy.source = read.variable
    read.moment.tracer.has_variables_in_containers = True
    store = ir.Store(copy.buffer, (), ir.Load(read.buffer, read.indices), loc=here())
    read.moment.tracer.insert(read.moment.block, read.moment.position, store)
    return copy
