"""What a rewritten function calls in place of Python's own assignment, control flow and operators."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from typing import Any

from glasstile.language.ops import branches, debugging, loops, maths
from glasstile.language.tracer import dtypes
from glasstile.language.tracer.buffers import Element, Variable
from glasstile.language.tracer.names import Names, is_new_buffer, keep, snapshot
from glasstile.language.tracer.tracing import Kind, Tracer, error, in_kernel
from glasstile.language.tracer.values import Addressable, Value

_OPERATORS = {
    **{"Add": "add", "Sub": "sub", "Mult": "mul", "Div": "truediv", "FloorDiv": "floordiv", "Mod": "mod", "Pow": "pow"},
    **{"LShift": "lshift", "RShift": "rshift", "BitOr": "or", "BitXor": "xor", "BitAnd": "and", "MatMult": "matmul"},
}


def _contains(item: Any, container: Any) -> Any:
    if isinstance(item, Value) and isinstance(container, tuple | list | set | frozenset | range):
        return branches.Or(*(item == each for each in loops.expand(container)))
    return item in container


_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    **{"Eq": operator.eq, "NotEq": operator.ne, "Lt": operator.lt, "LtE": operator.le, "Gt": operator.gt},
    **{"GtE": operator.ge, "Is": operator.is_, "IsNot": operator.is_not, "In": _contains},
    "NotIn": lambda item, container: branches.Not(_contains(item, container)),
}


def _extreme(python: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    def extreme(*args: Any, **keywords: Any) -> Any:
        items = list(args[0]) if len(args) == 1 else args
        if any(isinstance(each, Value) for each in items) and not keywords:
            return reduce(ours, items)
        result = python(items, **keywords)
        return int(result) if hasattr(result, "const_name") else result  # it no longer stands for that `T.const`

    return extreme


def _or_at_run_time(python: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **keywords: (ours if any(isinstance(x, Value) for x in args) else python)(*args, **keywords)


def _quantifier(conjunction: bool) -> Callable[[Any], Any]:
    def quantify(items: Any) -> Any:
        result: Any = conjunction
        for item in items:
            result = (branches.And if conjunction else branches.Or)(result, item)
            if not isinstance(result, Value) and bool(result) != conjunction:
                break
        return result if isinstance(result, Value) else bool(result)

    return quantify


_BUILTINS: dict[Any, Callable[..., Any]] = {
    range: _or_at_run_time(range, loops.serial),
    min: _extreme(min, maths.min),
    max: _extreme(max, maths.max),
    int: _or_at_run_time(int, lambda value: value if value.dtype.is_integer else value.astype("int32")),
    float: _or_at_run_time(float, lambda value: value.astype("float64" if value.dtype == "float64" else "float32")),
    bool: _or_at_run_time(bool, lambda value: value != 0),
    round: _or_at_run_time(round, maths.round),
    all: _quantifier(True),
    any: _quantifier(False),
    print: debugging.python_print,
    builtins.breakpoint: lambda: debugging.breakpoint() if in_kernel() else builtins.breakpoint(),
}


class _Key:
    """`key[a, b:c]` is what Python would pass to `__getitem__`."""

    def __getitem__(self, key: Any) -> Any:
        return key


class Body(Names):
    """One call of a kernel function or a macro."""

    key = _Key()
    branch = branches.Branch
    loop = loops.Iteration
    loop_while = staticmethod(loops.loop_while)
    expand = staticmethod(loops.expand)
    choose = staticmethod(branches.choose)
    logical = staticmethod(branches.logical)
    negate = staticmethod(branches.Not)
    snapshot = staticmethod(snapshot)
    keep = staticmethod(keep)
    field = staticmethod(debugging.field)
    text = staticmethod(debugging.text)

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        self.entry = tracer.block

    @staticmethod
    def builtin(function: Any) -> Any:
        return next((ours for python, ours in _BUILTINS.items() if python is function), function)

    @staticmethod
    def call_lazily(function: Any, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """A call of something named `if_then_else`. Ours runs the statements of the chosen side only."""
        if function is not branches.if_then_else:
            return function(condition, then(), otherwise())
        return branches.lazy_if_then_else(condition, then, otherwise)

    @staticmethod
    def compare(names: tuple[str, ...], first: Any, *rest: Callable[[], Any]) -> Any:
        operands = [first]

        def link(name: str, operand: Callable[[], Any]) -> Callable[[], Any]:
            def compute() -> Any:
                operands.append(operand())
                return _COMPARISONS[name](*operands[-2:])

            return compute

        return branches.logical(True, *map(link, names, rest))

    @staticmethod
    def chain(result: Any, *steps: Any) -> Any:
        """A long run of binary operators, as pairs of an operator and its right operand."""
        for how, operand in zip(steps[::2], steps[1::2]):
            result = getattr(operator, f"__{_OPERATORS[how]}__")(result, operand())
        return result

    @staticmethod
    def unpack(names: tuple[str, ...], value: Any) -> Any:
        """All values are read before any is assigned, so that `a, b = b, a` swaps."""
        if type(value) not in (tuple, list):
            return value
        names = names if len(names) == len(value) else ("value",) * len(value)
        fresh = (isinstance(each, Variable) and not each.handle.named for each in value)
        return [
            x if new or not isinstance(x, Value) else snapshot(name, x) for name, x, new in zip(names, value, fresh)
        ]

    @staticmethod
    def update(how: str, old: Any, value: Any) -> Any:
        return getattr(operator, f"__i{_OPERATORS[how]}__")(old, value)

    def set_item(self, value: Any, container: Any, key: Any) -> None:
        if isinstance(container, Addressable):
            container[key] = value  # type: ignore[index]
            return
        present = isinstance(container, list) or (isinstance(container, dict) and key in container)
        if present and isinstance(container[key], Variable) and not is_new_buffer(value):
            container[key].store(value)
            return
        if present and not self._owns(container):
            message = "a Python container from outside a run-time loop or branch cannot be changed inside it"
            raise error("scope", message, "keep the values in a `T.alloc_local`")
        container[key] = snapshot("item", value)

    @staticmethod
    def attribute(name: str, old: Callable[[], Any], value: Any) -> Any:
        """What an attribute holds after an assignment. One that is a variable is stored into."""
        with suppress(AttributeError):
            if isinstance(variable := old(), Variable) and not is_new_buffer(value):
                variable.store(value)
                return variable
        return snapshot(name, value)

    def adopt(self, name: str, value: Callable[[], Any]) -> None:
        """A `nonlocal` or `global` name."""
        with suppress(NameError):
            self.hold(name, value())

    def _owns(self, container: Any) -> bool:
        """Whether no run-time control flow lies between here and where a container was named."""
        homes = [each.block for each in self.bindings.values() if each.value is container]
        return not homes or self.tracer.block in homes or self.tracer.block.kind in (Kind.HOST, Kind.KERNEL)

    def update_item(self, how: str, container: Any, key: Any, value: Any) -> None:
        self.set_item(self.update(how, container[key], value), container, key)

    @staticmethod
    def annotated(annotation: Callable[[], Any], value: Any) -> Any:
        """`name: T.float32 = value` casts. Other annotations are for readers."""
        try:
            kind = annotation()
        except NameError:
            return value
        return kind(value) if isinstance(kind, dtypes.dtype) and not isinstance(value, Variable) else value

    def declare(self, name: str, annotation: Callable[[], Any]) -> Any:
        """`name: type`, which in an eager-style function says what a parameter is."""
        binding = self.find(name)
        if binding is None or self.tracer.eager is None:
            return binding and binding.value
        return self.hold(name, self.tracer.eager.declare(binding.value, annotation))

    def returning(self, value: Any) -> Any:
        for block in self.tracer.block.outwards():
            if block is self.entry:
                break
            if block.kind is not Kind.KERNEL:
                fix = "end the thread with `T.thread_return()`, or keep the result in a `T.alloc_var` and return that"
                raise error("control_flow", f"`return` cannot stand in a run-time {block.kind.value}", fix)
        return keep("result", value) if isinstance(value, Value) and not isinstance(value, Element) else value

    def check(self, condition: Any, message: Callable[[], Any]) -> None:
        """An `assert`. It is checked now if it can be, and `python -O` does not drop it."""
        if self.tracer.eager is not None and self.tracer.eager.probing:
            return
        decided = branches.decide(condition)
        if decided is False:
            raise error("assertion", f"assertion failed: {message()}")
        if decided is not True:
            debugging.promise(debugging.assertion(decided, message()))
