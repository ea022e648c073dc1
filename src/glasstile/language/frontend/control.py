"""What a rewritten function calls in place of Python's own names, assignment, calls, control flow and operators."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import BuiltinFunctionType, ModuleType
from typing import Any

from glasstile import ir
from glasstile.diagnostics import CompileError, Error
from glasstile.language.frontend import operators, outside, slots
from glasstile.language.frontend.early_returns import EarlyReturns
from glasstile.language.frontend.misuse import check_iterable
from glasstile.language.frontend.source import Text
from glasstile.language.ops import branches, debugging, loops
from glasstile.language.tracer import dtypes
from glasstile.language.tracer.buffers import Element, Variable
from glasstile.language.tracer.names import Names, is_new_buffer, keep, snapshot
from glasstile.language.tracer.objects import holds_state, parts_of
from glasstile.language.tracer.state import ABSENT, Slot, same
from glasstile.language.tracer.text import joined
from glasstile.language.tracer.tracing import Block, Tracer, active, error
from glasstile.language.tracer.values import Value, varies
from glasstile.language.tracer.variables import (
    VariableRead,
    claim_variables,
    is_new_variable,
    read_copied_variables,
    settle_owners,
    value_in,
)

_NOT_PYTHONS = ("run_time_value", "scope", "control_flow")  # kinds of error for code that plain Python would run


def _raise_if_refusal(failure: BaseException | None) -> None:
    if isinstance(failure, CompileError) and failure.kind in _NOT_PYTHONS:
        raise failure


@contextmanager
def _suppressing(manager: suppress) -> Iterator[None]:
    try:
        yield
    except BaseException as failure:
        _raise_if_refusal(failure)
        if not manager.__exit__(type(failure), failure, None):
            raise


def _refuse_remembered_load(result: Any) -> None:
    """`functools.cache` would give every iteration the first one's value, and a later call that of a branch."""
    if any(map(varies, parts_of(result))):
        message = "a cached function cannot give a run-time value in a run-time loop or branch, which is traced once"
        raise error("scope", message, "call it before the block, or take the cache off")


def _looped_over(items: Any) -> Any:
    """Return what a `for` statement iterates over. A block's index can be unpacked, but would loop just once."""
    if not isinstance(items, loops.Loop):
        check_iterable(items, "in this `for`")
    return outside.iterable(items)


def _comprehended(items: Any) -> Iterator[Any]:
    """Return a comprehension's iterator. As in Python, a generator expression takes it when it is made."""
    check_iterable(items, "in this comprehension")
    return iter(outside.iterable(items))


class _Key:
    """`key[a, b:c]` is what Python would pass to `__getitem__`."""

    def __getitem__(self, key: Any) -> Any:
        return key


class Body(Names):
    """One call of a kernel function or a macro, whose source is in `source`.

    `home` is the block that the function was defined in, or `None` if that was before tracing began.
    """

    key = _Key()
    branch = branches.Branch
    loop_while = staticmethod(loops.loop_while)
    loop_forever = staticmethod(loops.loop_forever)
    choose = staticmethod(branches.choose)
    logical = staticmethod(branches.logical)
    logical_test = staticmethod(branches.logical_test)
    negate = staticmethod(branches.Not)
    snapshot = staticmethod(snapshot)
    keep = staticmethod(keep)
    field = staticmethod(debugging.field)
    text = staticmethod(joined)
    unary = staticmethod(operators.unary)
    binary = staticmethod(operators.binary)

    def __init__(self, tracer: Tracer, source: Text, parent: Body | None = None, home: Block | None = None) -> None:
        super().__init__(tracer, parent)
        self.source, self.home, self.state = source, home, tracer.state
        self._early, self._result = EarlyReturns(tracer), ABSENT
        self._callees: list[Any] = []  # of the calls whose arguments are being evaluated

    def enter(self, own: tuple[str, ...]) -> None:
        self.own = frozenset(own)

    def is_tracing(self) -> bool:
        return active() is self.tracer

    def helper(self, own: tuple[str, ...]) -> HelperBody:
        """Start a call of a plain function that is defined in this one."""
        body = HelperBody(self.tracer, self.source, self, self.home)
        body.enter(own)
        return body

    @staticmethod
    def loop(items: Any, names: tuple[str, ...]) -> loops.Iteration:
        return loops.Iteration(_looped_over(items), names)

    @staticmethod
    def expand(items: Any) -> Iterator[Any]:
        return loops.expand(_comprehended(items))

    def outer(self, name: str, value: Any) -> Any:
        """A global or a built-in."""
        self.state.read_variable(name)
        self.state.reach(value, None)
        return value_in(value)

    def enclosing(self, name: str, cell: Callable[[], Any]) -> Any:
        """A variable of a function around this one."""
        if (owner := self.owner_of(name)) is not None:
            return owner.read(name)
        value = cell()
        self.state.read_variable(name)
        self.state.reach(value, self.home)
        return value_in(value)

    def assign_outer(self, name: str, value: Any, cell: Callable[[], Any], is_nonlocal: bool) -> Any:
        """Assignment to a `nonlocal` or a `global` name."""
        if is_nonlocal and (owner := self.owner_of(name)) is not None:
            return owner.assign(name, value)
        old = ABSENT
        with suppress(NameError):
            old = cell()
        if isinstance(old, Variable) and not is_new_buffer(value):
            old.store(value)
            return old
        controls = self.tracer.controls_since((is_nonlocal and self.home) or self.tracer.host)
        if controls and old is not ABSENT and not same(old, value) and not self.state.may_fill(name, value):
            message = f"`{name}` is a compile-time name, so it cannot change in a run-time {controls[0].kind.value}"
            controls[-1].refuse(error("scope", message, "make it a `T.alloc_var` before the block"))
        return self.snapshot(name, value)

    @staticmethod
    def given(value: Any) -> Any:
        """What a call, an iterator or Python's own variable gives. A new variable stays one, to be named."""
        return value if is_new_variable(value) else value_in(value)

    def private(self, value: Any) -> Any:
        """A variable of a lambda or a comprehension. It is older than the sides of `and`, `or` and `if` in those."""
        self.state.reach(value, next(block for block in self.tracer.block.outwards() if not block.is_operand))
        return self.given(value)

    def spread(self, items: Iterable[Any]) -> Iterator[Any]:
        """`*items`."""
        return map(self.given, outside.iterable(items))

    def surely_present(self, read: Callable[[], Any]) -> Any:
        """A name, an item or an attribute inside a `try` that handles its absence."""
        outer, self.state.asks_if_present = self.state.asks_if_present, True
        try:
            return read()
        finally:
            self.state.asks_if_present = outer

    def use(self, value: Any) -> Any:
        """An operand of something that may look at all of it."""
        if holds_state(value) and not outside.is_traced(value):
            self.state.read(claim_variables(value))
        return value

    def item(self, holder: Any, key: Any) -> Any:
        return slots.read(self.tracer, holder, Slot(key))

    def attribute(self, holder: Any, name: str) -> Any:
        return slots.read(self.tracer, holder, Slot(name, True))

    def set_item(self, value: Any, holder: Any, key: Any) -> None:
        slots.write(self.tracer, holder, Slot(key), value, names_it=not isinstance(self, HelperBody))

    def set_attribute(self, value: Any, holder: Any, name: str) -> None:
        slots.write(self.tracer, holder, Slot(name, True), value, names_it=not isinstance(self, HelperBody))

    def deleted(self) -> None:
        self.state.compare(by_python=False)

    def callee(self, function: Any, only_adds: bool) -> Any:
        """Start a call. A built-in method that `only_adds` to its container reads none of it."""
        self._callees.append(function)
        if not (only_adds and isinstance(function, BuiltinFunctionType)):
            self.argument(function)
        if not self.is_tracing():
            return function
        is_method = isinstance(function, BuiltinFunctionType) and not isinstance(function.__self__, ModuleType)
        if is_method and (self.tracer.has_variables_in_containers or self.tracer.loose):
            return partial(self._call_with_variables, function)
        return operators.callable_for(function)

    @staticmethod
    def _call_with_variables(method: Any, /, *args: Any, **keywords: Any) -> Any:
        """Call a built-in method, which may copy variables from one container to another."""
        result = operators.callable_for(method)(*args, **keywords)
        for each in (method.__self__, *args, *keywords.values()):
            read_copied_variables(each)
        return result

    def argument(self, value: Any) -> Any:
        function = self._callees[-1]
        if not holds_state(value) or outside.is_traced(function):
            return value
        return claim_variables(value) if outside.runs_users_code(function) else self.use(value)

    def called(self, result: Any) -> Any:
        """End a call."""
        function = self._callees.pop()
        is_ours = str(getattr(function, "__module__", "")).startswith("glasstile.")
        if self.state.watches and not is_ours and not outside.is_traced(function):
            self.state.compare(by_python=not isinstance(function, BuiltinFunctionType))
        if hasattr(function, "cache_info") and self.tracer.controls_since(self.tracer.host):
            _refuse_remembered_load(result)
        return self.given(read_copied_variables(result))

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
                return operators.COMPARISONS[name](*operands[-2:])

            return compute

        return branches.logical(True, *map(link, names, rest))

    @staticmethod
    def chain(result: Any, *steps: Any) -> Any:
        """A long run of binary operators, as pairs of an operator and its right operand."""
        for how, operand in zip(steps[::2], steps[1::2]):
            result = operators.binary(how, result, operand())
        return result

    def unpack(self, names: tuple[str, ...], value: Any) -> Any:
        """All values are read before any is assigned, so that `a, b = b, a` swaps."""
        if type(value) not in (tuple, list):
            return self.spread(value)
        names = names if len(names) == len(value) else ("value",) * len(value)
        values = list(self.spread(value))
        return [
            self.snapshot(n, x) if isinstance(x, Value) and not is_new_variable(x) else x for n, x in zip(names, values)
        ]

    def update(self, how: str, old: Any, value: Any) -> Any:
        result = operators.binary(how, old, value, in_place=True)
        if holds_state(old):
            self.state.compare(by_python=False)
        return result

    @staticmethod
    def annotated(annotation: Callable[[], Any], value: Any) -> Any:
        """`name: T.float32 = value` casts. Other annotations are for readers."""
        try:
            kind = annotation()
        except NameError:
            return value
        return kind(value) if isinstance(kind, dtypes.dtype) and not is_new_variable(value) else value

    def declare(self, name: str, annotation: Callable[[], Any]) -> Any:
        """`name: type`, which in an eager-style function says what a parameter is."""
        binding = self.find(name)
        if binding is None or self.tracer.eager is None:
            return binding and binding.value
        return self.hold(name, self.tracer.eager.declare(binding.value, annotation))

    @staticmethod
    def subject(value: Any, by_type: bool) -> Any:
        """The subject of a `match` that Python runs. Some pattern may go `by_type`, as `int()` and `True` do."""
        if by_type and any(isinstance(each, Value) for each in parts_of(value)):
            raise error("run_time_value", "this pattern cannot test a run-time value", "use `if` and `==`")
        return value

    @staticmethod
    def raises(operand: Any, exception: str) -> Any:
        """A divisor, an index or an assertion inside a `try` that handles the exception which Python might raise."""
        parts = operand if isinstance(operand, tuple) else (operand,)
        if any(isinstance(each, Value) and not isinstance(each.expr, ir.Const) for each in parts):
            message = f"a running kernel raises no `{exception}`, so the handler around this would never be reached"
            raise error("control_flow", message, "test for the case with `if`")
        return operand

    @staticmethod
    def caught(kind: Any) -> None:
        """The start of an `except` clause. One that is not meant for our errors must not hide a refusal."""
        if not (isinstance(kind, type) and issubclass(kind, Error)):
            _raise_if_refusal(sys.exc_info()[1])

    @staticmethod
    def manager(given: Any) -> Any:
        return _suppressing(given) if type(given) is suppress else outside.manager(given)

    def is_running(self) -> Any:
        return self._early.is_running()

    def returns(self, value: Any, controls: list[Any], cleanups: list[Any]) -> bool:
        """A `return` statement. Return whether Python is to leave the function too, with `result`."""
        if self.tracer.controls_since(self._early.start.block):
            self._early.take(value, controls, cleanups)
            return False
        self._result = self.returning(value)
        return True

    def result(self) -> Any:
        return self._early.result() if self._result is ABSENT else self._result

    def returning(self, value: Any) -> Any:
        return keep("result", value) if isinstance(value, Value) and not isinstance(value, Element) else value

    def failed(self, message: Any) -> Exception:
        """Return what a failed `assert` raises while tracing."""
        return error("assertion", f"assertion failed: {message}")

    def check(self, condition: Any, message: Callable[[], Any]) -> None:
        """An `assert`. It is checked now if it can be, and `python -O` does not drop it."""
        if self.tracer.eager is not None and self.tracer.eager.probing:
            return
        decided = branches.decide(condition)
        if decided is False:
            raise self.failed(message())
        if decided is not True:
            debugging.promise(debugging.assertion(decided, message()))


class HelperBody(Body):
    """One call of a plain function that is defined inside a traced one.

    It evaluates nothing when it binds a name, so that `A[i]` stays a place, and its `range` loops are Python's.
    """

    @staticmethod
    def expand(items: Any) -> Iterator[Any]:
        return _comprehended(items)

    @staticmethod
    def snapshot(name: str, value: Any) -> Any:  # type: ignore[override]
        return settle_owners(value)

    keep = snapshot  # type: ignore[assignment]

    @staticmethod
    def loop(items: Any, names: tuple[str, ...]) -> loops.Iteration:
        return loops.Iteration(_looped_over(items), names, in_helper=True)

    @staticmethod
    def annotated(annotation: Callable[[], Any], value: Any) -> Any:
        return value

    def define(self, name: str, value: Any) -> Any:
        return self.hold(name, self.snapshot(name, self.given(value)))

    def failed(self, message: Any) -> Exception:
        return AssertionError(message)

    def yielding(self, value: Any, *controls: Any) -> Any:
        if any(each.is_run_time for each in controls):
            message = "a generator cannot yield or return inside a run-time loop or branch, whose body is traced once"
            raise error("control_flow", message, "pass a function to call there, in place of yielding")
        return value

    def returning(self, value: Any) -> Any:
        if type(value) is list and any(binding.value is value for binding in self.bindings.values()):
            for each in value:  # so that `a, b = helper()` names the variables that the helper has listed
                if isinstance(each, Variable) and each.owner is value and each.made_at >= self._early.start.clock:
                    each.owner = None
                    self.tracer.loose.append(each)
        return _with_new_variables(value)


def _with_new_variables(result: Any) -> Any:
    """A helper that returns variables which it made hands them over, where any other variable gives its value."""
    if type(result) is tuple:
        return tuple(map(_with_new_variables, result))
    return result.variable if isinstance(result, VariableRead) and is_new_variable(result.variable) else result
