"""The local names of one call of a traced function: what each stands for, and where it may be read."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from glasstile import ir
from glasstile.diagnostics import CompileError, Location
from glasstile.language.tracer.buffers import Element, Handle, Slice, Variable
from glasstile.language.tracer.tracing import Block, Kind, Tracer, here, in_kernel, let, settled
from glasstile.language.tracer.values import Addressable, Value

_USE_A_VARIABLE = "declare it with `{} = T.alloc_var(dtype, init)` before the block, so that assignments store into it"


@dataclass(eq=False)
class Binding:
    """`hides` is the binding that the name had before, in another block. `read_in` has the blocks that read this."""

    value: Any
    block: Block
    loc: Location
    hides: Binding | None
    read_in: set[Block] = field(default_factory=set)

    def rivals(self) -> Iterator[Binding]:
        """What the name may still stand for if this binding's block never ran."""
        other = self.hides
        while other is not None:
            yield other
            other = None if other.block.is_open else other.hides


def snapshot(name: str, value: Any) -> Any:
    """What `name = value` keeps: a run-time value is evaluated now, and a new buffer takes the name."""
    if isinstance(value, Handle):
        value.christen(name)
    elif isinstance(value, Variable) and not value.handle.named:
        value.handle.christen(name)
    elif isinstance(value, Value) and in_kernel():
        return _evaluated(name, value)
    elif isinstance(value, Slice) and in_kernel():
        region = value.region
        origin = tuple(settled(f"{name}_start", each) for each in region.origin)
        extents = tuple(n if isinstance(n, int) else settled(f"{name}_length", n) for n in region.extents)
        return Slice(ir.Region(region.buffer, origin, extents), value.sliced)
    elif type(value) in (tuple, list) and any(isinstance(each, Value | Addressable) for each in value):
        lasting = isinstance(value, list)  # a list of variables stays one, whatever it is assigned to
        parts = [x if lasting and _is_old_variable(x) else keep(f"{name}_{at}", x) for at, x in enumerate(value)]
        if not lasting:
            return tuple(parts)
        value[:] = parts
    return value


def keep(name: str, value: Any) -> Any:
    """`snapshot` for what goes into a container. A value that reads no memory cannot change, and is left alone."""
    return value if isinstance(value, Value) and not value.expr.buffers else snapshot(name, value)


def _is_old_variable(value: Any) -> bool:
    return isinstance(value, Variable) and value.handle.named


def is_new_buffer(value: Any) -> bool:
    """Whether assigning this replaces a variable, where any other value would be stored into it."""
    return isinstance(value, Handle) or (isinstance(value, Variable) and not value.handle.named)


def _evaluated(name: str, value: Value) -> Value:
    if isinstance(value, Element) and value.buffer.arrivals is not None:
        return Element(value.buffer, tuple(settled(name, each) for each in value.indices))
    expr = value.expr
    if isinstance(expr, ir.Address):  # instructions need to see which buffer it points into
        return Value(expr.with_args(tuple(settled(name, each) for each in expr.args))) if ir.loads(expr) else value
    if isinstance(expr, ir.Const | ir.Var) and expr not in ir.BLOCK:
        return value
    return Value(let(name, expr))


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Value) and isinstance(b, Value):
        return a.expr is b.expr
    if type(a) is type(b) and isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(_same, a, b))
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)


class Names:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.bindings: dict[str, Binding] = {}

    def find(self, name: str) -> Binding | None:
        """The latest binding, but for those in the other side of a branch that is open."""
        binding = self.bindings.get(name)
        while binding and not binding.block.is_open and any(block.untaken for block in binding.block.outwards()):
            binding = binding.hides
        return binding

    def read(self, name: str) -> Any:
        binding = self.find(name)
        if binding is None:
            raise NameError(f"`{name}` has no value here")
        if not binding.block.is_open:
            self._check_outlives(name, binding)
        binding.read_in.add(self.tracer.block)
        return binding.value

    def _check_outlives(self, name: str, binding: Binding) -> None:
        """A Python value outlives its block, unless the name's value would then depend on what ran."""
        ended = [block for block in binding.block.outwards() if not block.is_open]
        run_time = isinstance(binding.value, Value) and not isinstance(binding.value, Variable)
        if run_time and not (binding.value.expr.vars <= self.tracer.visible and binding.hides is None):
            problem = f"`{name}` was assigned in a {ended[0].kind.value}, and that value ended with it"
        elif all(_same(binding.value, each.value) for each in binding.rivals()) or ended[0].kind is Kind.KERNEL:
            return
        else:
            problem = f"`{name}` is a compile-time name, so it cannot change in a run-time {ended[0].kind.value}"
        labels = ["read here", "assigned here"]
        raise CompileError("scope", problem, here(), binding.loc, labels=labels, fix=_USE_A_VARIABLE.format(name))

    def assign(self, name: str, value: Any) -> Any:
        old = self.find(name)
        if old is not None and isinstance(old.value, Variable) and old.block.is_open and not is_new_buffer(value):
            old.value.store(value)
            return old.value
        if old is not None and old.block.is_open and old.block is not self.tracer.block:
            self._check_not_carried(name, old, value)
        return self.define(name, value)

    def _check_not_carried(self, name: str, old: Binding, value: Any) -> None:
        """A loop's body is traced once, so what it read from a name cannot see a later assignment in it."""
        for loop in self.tracer.block.outwards():
            if loop is old.block:
                return
            if loop.kind is Kind.LOOP and any(loop in block.outwards() for block in old.read_in):
                break
        else:
            return
        if _same(old.value, value) or (isinstance(old.value, Handle) and isinstance(value, Value)):
            return  # a number that takes a buffer's name is a new use of that name, and ends with its block
        problem = (
            f"`{name}` does not carry over: each iteration of this run-time loop starts from its value before the loop"
        )
        if not isinstance(old.value, Value):
            labels = ["assigned here", "the value before the loop"]
            raise CompileError("scope", problem, here(), old.loc, labels=labels, fix=_USE_A_VARIABLE.format(name))
        warnings.warn_explicit(f"{problem}; {_USE_A_VARIABLE.format(name)}", UserWarning, *here())

    def define(self, name: str, value: Any) -> Any:
        """Bind a name, even if it stood for a variable."""
        return self.hold(name, snapshot(name, value))

    def hold(self, name: str, value: Any) -> Any:
        """Bind a name to a value as it is."""
        hidden, block = self.bindings.get(name), self.tracer.block
        if hidden is not None and hidden.block is block:
            hidden = hidden.hides
        self.bindings[name] = Binding(value, block, here(), hidden)
        return value

    def live(self) -> dict[str, Any]:
        found = {name: self.find(name) for name in self.bindings}
        return {name: binding.value for name, binding in found.items() if binding and binding.block.is_open}
