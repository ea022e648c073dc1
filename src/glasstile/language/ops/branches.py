"""Branches: statements, conditional expressions and the boolean operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from glasstile import ir
from glasstile.language.ops.memory import on_host
from glasstile.language.tracer.tracing import Block, Kind, current, emit, error, here, in_kernel, launch, let
from glasstile.language.tracer.values import (
    Value,
    common_type,
    is_scalar,
    plain,
    select,
    to_condition,
    to_expr,
    type_of,
    wrap,
)


def decide(condition: Any) -> bool | ir.Expr:
    """Return the truth of a condition if it is known now, and otherwise its expression."""
    condition = plain(condition)
    if not isinstance(condition, Value):
        return bool(condition)
    expr = to_condition(condition)
    return bool(expr.value) if isinstance(expr, ir.Const) else expr


class Branch:
    """An `if`. `then` and `otherwise` say whether that side is to be traced, and open its block."""

    def __init__(self, condition: Any) -> None:
        self.condition, self.loc = decide(condition), here()
        self.sides: list[Block] = []
        if not isinstance(self.condition, bool) and not in_kernel():
            on_host((self.condition,), "a branch outside a kernel")

    @property
    def is_run_time(self) -> bool:
        return not isinstance(self.condition, bool)

    def _open(self, condition: ir.Expr) -> bool:
        self.sides.append(current().open(Kind.BRANCH))
        self.sides[-1].condition = condition
        return True

    def then(self) -> bool:
        return self.condition if isinstance(self.condition, bool) else self._open(self.condition)

    def otherwise(self) -> bool:
        if isinstance(self.condition, bool):
            return not self.condition
        current().close(self.sides[0])
        self.sides[0].untaken = True
        return self._open(~self.condition)

    def close(self) -> None:
        if isinstance(self.condition, bool):
            return
        current().close(self.sides[-1])
        self.sides[0].untaken = False
        if any(side.body for side in self.sides):
            emit(ir.If(self.condition, *(tuple(side.body) for side in self.sides), loc=self.loc))


def traced_apart(compute: Callable[[], Any]) -> tuple[Any, ir.Body]:
    """Return the result of `compute`, and the statements that it needs, which are not emitted."""
    if not in_kernel():
        return compute(), ()
    block = current().open(Kind.BRANCH)
    block.is_operand = True
    result = _unread(compute())
    return result, current().close(block)


def _unread(result: Any) -> Any:
    """Return a side's result as bare expressions, whose loads happen at its end and only if it is chosen."""
    if isinstance(result, tuple):
        return tuple.__new__(type(result), map(_unread, result))
    return result.expr if isinstance(result, Value) else result


def _merge(condition: ir.Expr, then: tuple[Any, ir.Body], otherwise: tuple[Any, ir.Body]) -> Any:
    """Return one of two results, by a run-time condition. The statements of a side run only if that side is chosen."""
    (a, a_body), (b, b_body) = then, otherwise
    if not a_body and not b_body:
        if a is b and not is_scalar(a) and not isinstance(a, tuple):
            return a
        if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
            parts = (_merge(condition, (x, ()), (y, ())) for x, y in zip(a, b))
            return tuple.__new__(type(a) if type(a) is type(b) else tuple, parts)
    if a is None and b is None:
        return emit(ir.If(condition, a_body, b_body))
    if not is_scalar(a) or not is_scalar(b):
        message = f"a run-time condition can only choose between numbers, not `{a!r}` and `{b!r}`"
        raise error("type", message, "write an `if` statement with the use of each in its own side")
    if not a_body and not b_body:
        return select(condition, a, b)
    chosen = ir.Buffer("chosen", common_type((a, b)), (), ir.Scope.LOCAL, loc=here())
    emit(ir.If(condition, *((*body, ir.Store(chosen, (), to_expr(x, chosen.dtype))) for x, body in (then, otherwise))))
    return Value(let("chosen", ir.Load(chosen)))


def choose(condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """`then() if condition else otherwise()`."""
    decided = decide(condition)
    if isinstance(decided, bool):
        return then() if decided else otherwise()
    return _merge(decided, traced_apart(then), traced_apart(otherwise))


def choose_between(condition: Any, a: Any, b: Any) -> Any:
    """`a if condition else b`, of values that are evaluated already."""
    return choose(condition, lambda: a, lambda: b)


def logical(conjunction: bool, *operands: Callable[[], Any], as_condition: bool = False) -> Any:
    """`and` or `or`. Python values short-circuit now, and run-time ones when the kernel runs.

    As in Python, the result is one of the operands. `as_condition` says that only its truth is needed.
    """
    result = operands[0]()
    for operand in operands[1:]:
        left = decide(result)
        if isinstance(left, bool):
            if left != conjunction:
                return result
            result = operand()
            continue
        value, body = traced_apart(operand)
        right = ir.as_expr(decide(value))
        are_scalars = not as_condition and is_scalar(result) and is_scalar(value)
        are_numbers = are_scalars and any(type_of(each) != ir.BOOL for each in (result, value))
        if body or are_numbers:  # as in Python, `count or 1` is a number
            sides = ((value, body), (result, ())) if are_numbers else ((Value(right), body), (not conjunction, ()))
            result = _merge(left, *(sides if conjunction else sides[::-1]))
        else:
            result = wrap(left & right if conjunction else left | right)
    return result


def logical_test(conjunction: bool, *operands: Callable[[], Any]) -> Any:
    """`and` or `or`, where only the truth of the result is needed."""
    return logical(conjunction, *operands, as_condition=True)


def Not(condition: Any) -> Any:
    decided = decide(condition)
    return not decided if isinstance(decided, bool) else wrap(~decided)


def And(*conditions: Any) -> Any:
    return logical_test(True, lambda: True, *(lambda each=each: each for each in conditions))  # type: ignore[misc]


def Or(*conditions: Any) -> Any:
    return logical_test(False, lambda: False, *(lambda each=each: each for each in conditions))  # type: ignore[misc]


def if_then_else(cond: Any, t: Any, f: Any) -> Any:
    """`t` where `cond` holds and `f` elsewhere, in their common type. Only the chosen side is evaluated."""
    if any(isinstance(plain(each), Value) for each in (cond, t, f)):
        return select(cond, t, f)
    chosen = t if cond else f
    return float(chosen) if isinstance(t, float) or isinstance(f, float) else chosen


def lazy_if_then_else(condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """`if_then_else`, where the statements that a side needs run only if it is chosen."""
    decided, sides = decide(condition), (traced_apart(then), traced_apart(otherwise))
    if not isinstance(decided, bool):
        return _merge(decided, *sides)
    for stmt in sides[not decided][1]:
        emit(stmt)
    return if_then_else(decided, sides[0][0], sides[1][0])


class If:
    """`with T.If(c):` holds a `with T.Then():` and perhaps a `with T.Else():`. It needs no `T.macro`."""

    def __init__(self, condition: Any) -> None:
        launch()
        self.condition = to_condition(condition)
        self.sides: dict[type, ir.Body] = {}

    def __enter__(self) -> None:
        self.block = current().open(Kind.BRANCH)
        self.block.sides = self.sides

    def __exit__(self, failure: Any, *_: Any) -> None:
        if failure is None:
            if current().close(self.block) or Then not in self.sides:
                raise error("control_flow", "the statements of a `T.If` go in `with T.Then():` and `with T.Else():`")
            emit(ir.If(self.condition, self.sides[Then], self.sides.get(Else, ()), loc=self.block.loc))


class Then:
    def __enter__(self) -> None:
        sides = current().block.sides
        if sides is None or type(self) in sides:
            raise error("control_flow", f"`T.{type(self).__name__}` stands once, directly inside a `with T.If(...):`")
        self.sides, self.block = sides, current().open(Kind.BRANCH)

    def __exit__(self, failure: Any, *_: Any) -> None:
        if failure is None:
            self.sides[type(self)] = current().close(self.block)


class Else(Then):
    pass
