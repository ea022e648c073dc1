"""The local names of one call of a traced function: what each stands for, and where it may be read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from glasstile import ir
from glasstile.diagnostics import CompileError, Location
from glasstile.language.tracer.buffers import Element, Handle, Slice, Variable
from glasstile.language.tracer.state import ABSENT, same
from glasstile.language.tracer.tracing import Block, Tracer, here, in_kernel, let, settled
from glasstile.language.tracer.values import Addressable, OnlyIndex, Value
from glasstile.language.tracer.variables import VariableRead, is_new_variable, settle_owners, value_in
from glasstile.language.tracer.vectors import Ramp, Vector, VectorOperand

_USE_A_VARIABLE = "declare it with `{} = T.alloc_var(dtype, init)` before the block, so that assignments store into it"


@dataclass(eq=False)
class Binding:
    """`hides` is the binding that the name had before, in another block. `read_at` is the clock of its last read."""

    value: Any
    block: Block
    loc: Location
    hides: Binding | None
    read_at: int = -1

    def alternatives(self) -> Iterator[Binding]:
        """Yield what the name may still stand for if this binding's block never ran."""
        other = self.hides
        while other is not None:
            yield other
            other = None if other.block.is_open else other.hides


def snapshot(name: str, value: Any) -> Any:
    """Return what `name = value` binds. A run-time value is evaluated now, and a new buffer takes the name."""
    if isinstance(value, Handle):
        value.take_name(name)
    elif is_new_variable(value):
        value.handle.take_name(name)
    elif isinstance(value, VectorOperand) and not isinstance(value, Slice | Ramp):
        return Vector([snapshot(name, each) for each in value.vector()])
    elif isinstance(value, Value) and in_kernel():
        return _evaluated(name, value)
    elif isinstance(value, Slice) and in_kernel():
        region = value.bounds
        origin = tuple(settled(f"{name}_start", each) for each in region.origin)
        extents = tuple(n if isinstance(n, int) else settled(f"{name}_length", n) for n in region.extents)
        return Slice(ir.Region(region.buffer, origin, extents), value.sliced, value.within)
    elif type(value) is tuple and any(isinstance(each, Value | Addressable) for each in value):
        return settle_owners(tuple(keep(f"{name}_{at}", each) for at, each in enumerate(value)))
    elif type(value) is list:
        for at, each in enumerate(value):
            if isinstance(each, Handle) or is_new_variable(each) or _is_just_loaded(each):
                value[at] = snapshot(f"{name}_{at}", each)
    return settle_owners(value)


def _is_just_loaded(value: Any) -> bool:
    """Whether this is a load of the open block. One from outside it belongs to a list that outlives the block."""
    if not isinstance(value, Value) or isinstance(value, VariableRead):
        return False
    moment = getattr(value, "moment", None)
    return moment is not None and moment.block is moment.tracer.block


def keep(name: str, value: Any) -> Any:
    """Return the `snapshot` of what goes into a container. A value that reads no memory is left as it is."""
    is_scalar = isinstance(value, Value) and not isinstance(value, VectorOperand)
    return value if is_scalar and not value.expr.buffers else snapshot(name, value)


def is_new_buffer(value: Any) -> bool:
    """Whether assigning this replaces a variable, where any other value would be stored into it."""
    return isinstance(value, Handle) or is_new_variable(value)


def _evaluated(name: str, value: Value) -> Value:
    if isinstance(value, Element) and value.buffer.arrivals is not None:
        return Element(value.buffer, tuple(settled(name, each) for each in value.indices))
    expr = value.expr
    if isinstance(expr, ir.Address):  # instructions need to see which buffer it points into
        return Value(expr.with_args(tuple(settled(name, each) for each in expr.args))) if ir.loads(expr) else value
    if isinstance(expr, ir.Const | ir.Var) and expr not in ir.BLOCK:
        return Value(expr) if isinstance(value, Element) else value
    return (OnlyIndex if isinstance(value, OnlyIndex) else Value)(let(name, expr))


class Names:
    """`own` has the function's local names. `parent` is the traced function that it is defined in, if any."""

    def __init__(self, tracer: Tracer, parent: Names | None = None) -> None:
        self.tracer, self.parent = tracer, parent
        self.own: frozenset[str] = frozenset()
        self.bindings: dict[str, Binding] = {}

    def owner_of(self, name: str) -> Names | None:
        """Return the enclosing traced function that has this local name."""
        names = self.parent
        while names is not None and name not in names.own:
            names = names.parent
        return names

    def find(self, name: str) -> Binding | None:
        """Return the name's latest binding. In an `else`, skip those that its `if` side made."""
        binding = self.bindings.get(name)
        while binding and not binding.block.is_open and any(block.untaken for block in binding.block.outwards()):
            binding = binding.hides
        return binding

    def read(self, name: str) -> Any:
        binding = self.find(name)
        if binding is not None and not binding.block.is_open:
            self._check_outlives(name, binding)
        if binding is None or binding.value is ABSENT:
            raise NameError(f"`{name}` has no value here")
        binding.read_at = self.tracer.clock
        self.tracer.state.reach(binding.value, binding.block)
        return value_in(binding.value)

    def _check_outlives(self, name: str, binding: Binding) -> None:
        """Refuse to read a name from a block that has ended, if its value depends on whether that block ran."""
        ended = [block for block in binding.block.outwards() if not block.is_open]
        controls = [block for block in ended if block.is_control]
        kind = (controls or ended)[0].kind.value
        run_time = isinstance(binding.value, Value) and not isinstance(binding.value, Variable)
        if run_time and not (binding.value.expr.vars <= self.tracer.visible and not (controls and binding.hides)):
            problem = f"`{name}` was assigned in a {kind}, and that value ended with it"
        elif controls and self.tracer.state.asks_if_present and binding.hides is None:
            problem = f"`{name}` has a value only if a run-time {kind} has run"
        elif not controls or all(x.value is ABSENT or same(binding.value, x.value) for x in binding.alternatives()):
            return
        else:
            problem = f"`{name}` is a compile-time name, so it cannot change in a run-time {kind}"
        labels = ["read here", "assigned here"]
        raise CompileError("scope", problem, here(), binding.loc, labels=labels, fix=_USE_A_VARIABLE.format(name))

    def assign(self, name: str, value: Any) -> Any:
        old = self.find(name)
        if old is not None and isinstance(old.value, Variable) and old.block.is_open and not is_new_buffer(value):
            old.value.store(value)
            return old.value
        return self.define(name, value)

    def _check_not_carried(self, name: str, value: Any) -> None:
        """Refuse to assign a name that an open loop has read: the body is traced once, and would not see it."""
        latest = self.bindings.get(name)
        if latest is None or latest.block is self.tracer.block:
            return
        for old in (latest, *latest.alternatives()):
            loop = self.tracer.loop_that_read(old.block, old.read_at)
            if loop is None or same(old.value, value):
                continue
            if isinstance(old.value, Handle) and isinstance(value, Value):
                continue  # a number that takes a buffer's name is a new use of that name, and ends with its block
            problem = f"`{name}` does not carry over: the body of this run-time loop is traced once"
            fix = f"{_USE_A_VARIABLE.format(name)}; for a value that is new in each iteration, use another name"
            labels = ["assigned here", "the value before the loop"]
            loop.refuse(CompileError("scope", problem, here(), old.loc, labels=labels, fix=fix))

    def define(self, name: str, value: Any) -> Any:
        """Bind a name, even if it stood for a variable."""
        value = snapshot(name, value)
        if isinstance(value, Variable):
            value.owner = self
        return self.hold(name, value)

    def hold(self, name: str, value: Any) -> Any:
        """Bind a name to a value as it is."""
        self._check_not_carried(name, value)
        hidden, block = self.bindings.get(name), self.tracer.block
        if hidden is not None and hidden.block is block:
            hidden = hidden.hides
        self.bindings[name] = Binding(value, block, here(), hidden)
        return value

    def forget(self, name: str) -> None:
        """`del name`."""
        self.read(name)
        self.hold(name, ABSENT)

    def live(self) -> dict[str, Any]:
        found = {name: self.find(name) for name in self.bindings}
        return {name: binding.value for name, binding in found.items() if binding and binding.block.is_open}
