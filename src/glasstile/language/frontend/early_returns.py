"""`return` under a run-time condition, in a macro or a helper.

Python must go on tracing, so such a `return` only stores its value and its number. What follows it is put under a test:

    if x < 0:                   if x < 0: returned, result = 1, -x
        return -x       ->      if returned == 0:
    y = f(x)                        y = f(x)
    return y                        returned, result_2 = 2, y
                                return result if returned == 1 else result_2

Until a `return` has been traced under run-time control flow, that test is Python's `True`, and costs nothing.
"""

from __future__ import annotations

import ast
from typing import Any

from glasstile import ir
from glasstile.language.frontend.syntax import changed, load, nodes_of, own_nodes, place
from glasstile.language.ops import branches, loops
from glasstile.language.tracer.buffers import Variable
from glasstile.language.tracer.moments import Moment
from glasstile.language.tracer.tracing import Block, Kind, Tracer, emit, error
from glasstile.language.tracer.values import Value, is_scalar
from glasstile.language.tracer.variables import variable_at

RUNNING = "<running>"  # the name that the rewriter turns into `EarlyReturns.is_running`


def _has(stmt: ast.stmt, kind: type) -> bool:
    return any(isinstance(each, kind) for each in own_nodes([stmt]))


def is_generator(function: ast.FunctionDef) -> bool:
    return any(isinstance(each, ast.Yield | ast.YieldFrom) for each in nodes_of(function))


def _always_returns(body: list[ast.stmt]) -> bool:
    def ends(stmt: ast.stmt) -> bool:
        match stmt:
            case ast.If(_, then, otherwise):
                return _always_returns(then) and _always_returns(otherwise)
            case ast.With(body=inner):
                return _always_returns(inner)
            case ast.Try(inner, handlers, otherwise):
                return _always_returns(inner + otherwise) and all(_always_returns(each.body) for each in handlers)
            case ast.Match(_, [*_, ast.match_case(ast.MatchAs(None), None)] as cases):
                return all(_always_returns(each.body) for each in cases)
            case ast.For(orelse=otherwise) | ast.While(orelse=otherwise) if not _has(stmt, ast.Break):
                is_endless = isinstance(stmt, ast.While) and isinstance(stmt.test, ast.Constant) and stmt.test.value
                return bool(is_endless) or _always_returns(otherwise)
        return isinstance(stmt, ast.Return | ast.Raise)

    return any(map(ends, body))


def _if_running(body: list[ast.stmt], model: ast.stmt) -> list[ast.stmt]:
    test = ast.If(load(RUNNING), body or [ast.Pass()], [])
    place(test, model)
    return [test]


def _guarded(body: list[ast.stmt]) -> list[ast.stmt]:
    for at, stmt in enumerate(body):
        if isinstance(stmt, ast.Return):
            return body[: at + 1]
        if _has(stmt, ast.Return):
            return [*body[:at], _guarded_inside(stmt), *_if_running(_guarded(body[at + 1 :]), stmt)]
    return body


def _guarded_inside(stmt: Any) -> Any:
    fields = {name: _guarded(getattr(stmt, name)) for name in ("body", "orelse", "finalbody") if hasattr(stmt, name)}
    for name in ("handlers", "cases"):
        fields |= {name: list(map(_guarded_inside, getattr(stmt, name)))} if hasattr(stmt, name) else {}
    if isinstance(stmt, ast.For | ast.While):
        fields["body"] = _if_running(fields["body"], stmt)
    if isinstance(stmt, ast.For | ast.While | ast.Try) and stmt.orelse:
        fields["orelse"] = _if_running(fields["orelse"], stmt)
    return changed(stmt, **fields)


def with_guards(function: ast.FunctionDef) -> list[ast.stmt]:
    """Return the function's body, with all that may follow a `return` under `if RUNNING`."""
    body = function.body
    if is_generator(function) or not any(type(each) is ast.Return and each not in body for each in nodes_of(function)):
        return body
    return _guarded(body if _always_returns(body) else [*body, ast.copy_location(ast.Return(None), body[-1])])


class EarlyReturns:
    """The `return` statements of one call. `results` has the value of each, in the order in which they were traced."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.start = tracer, Moment(tracer)
        self.results: list[Any] = []
        self.returned: Variable | None = None  # the number of the `return` that a thread took, or 0

    def _own_loop(self) -> Block | None:
        return next((block for block in self.tracer.controls_since(self.start.block) if block.is_loop), None)

    def is_running(self) -> Any:
        """Return whether no `return` has been taken. In a run-time loop, leave the loop if one has."""
        if self.returned is None:
            return True
        if self._own_loop() is None:
            return self.returned == 0
        emit(ir.If(ir.ne(self.returned.expr, 0), (ir.Break(),)))
        return True

    def take(self, value: Any, controls: list[Any], cleanups: list[Any]) -> None:
        """Trace a `return` under run-time control flow. The rewriter says which statements lie around it."""
        blocks = self.tracer.controls_since(self.start.block)
        in_kernel = any(block.kind is Kind.KERNEL for block in self.start.block.outwards())
        is_grid = any(isinstance(getattr(each, "loop", None), loops.grid) for each in controls)
        if not in_kernel or is_grid or any(block.kind is Kind.PARALLEL for block in blocks):
            where = "a `T.Parallel` or a `T.grid`" if in_kernel else f"a run-time {blocks[0].kind.value} of a launch"
            fix = "end the thread with `T.thread_return()`, or put the rest under a condition"
            raise error("control_flow", f"`return` cannot stand in {where}", fix)
        self.returned = self.returned if self.returned is not None else variable_at(self.start, "returned", ir.ZERO)
        self.results.append(self._kept(value))
        self.returned.store(len(self.results))
        if self._own_loop() is not None:
            loops.check_no_cleanups(cleanups)
            loops.loop_break()

    def _kept(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple.__new__(type(value), map(self._kept, value))
        if not isinstance(value, Value):
            if not is_scalar(value) and self.results and value is not self.results[0] and value is not None:
                message = f"a run-time condition can only choose between numbers and tuples of them, not `{value!r}`"
                raise error("type", message, "write an `if` statement with the use of each in its own side")
            return value
        kept = variable_at(self.start, "result", ir.Const(0, value.expr.dtype))
        kept.store(value)
        return kept

    def result(self) -> Any:
        """Return what the call gives, once its whole body has been traced."""
        if self.returned is None:
            return None
        if len({each is None for each in self.results}) > 1:
            raise error("type", "under a run-time condition, a function returns a value on every path or on none")
        result = self.results[-1]
        for number, each in enumerate(self.results[:-1] if result is not None else (), 1):
            result = branches.choose_between(self.returned == number, each, result)
        return _read(result, self.results[-1])


def _read(result: Any, model: Any) -> Any:
    """Return a result as plain values, in tuples of the same classes as those of `model`."""
    if isinstance(result, tuple):
        return tuple.__new__(type(model), map(_read, result, model))
    return +result if isinstance(result, Variable) else result
