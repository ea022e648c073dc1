"""Run-time scalars: Python's operators on them build expressions, under the language's promotion rules."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.diagnostics import CompileError
from glasstile.language.tracer import dtypes, limits, moments
from glasstile.language.tracer.dtypes import as_dtype
from glasstile.language.tracer.tracing import active, check_limit, error, in_kernel, is_dynamic_size, let

_BITWISE = ("and", "or", "xor", "shl", "shr")


def _operator(name: str, swapped: bool = False) -> Callable[[Value, Any], Value]:
    return (lambda self, other: binary(name, other, self)) if swapped else lambda self, other: binary(name, self, other)


class Value:
    """A scalar that is known only when the kernel runs."""

    __array_ufunc__ = None  # a NumPy scalar on the left defers to the operators below

    def __init__(self, expr: ir.Expr) -> None:
        self._expr, self.moment = expr, moments.now() if expr.buffers else None

    @property
    def expr(self) -> ir.Expr:
        """The value that its loads gave when Python evaluated it."""
        return moments.at(self.moment, self._expr)

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes.dtype(self._expr.dtype)

    def astype(self, dtype: Any) -> Value:
        return wrap(to_expr(self, dtype))

    def __repr__(self) -> str:
        return repr(self.expr)

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __deepcopy__(self, memo: Any) -> Value:
        return self

    def __hash__(self) -> int:
        """A dict or a set would compare this hash now, and never find the key that the value equals at run time."""
        if active() is None and not isinstance(self.expr, ir.Const):
            return hash(self.expr)
        return hash(self._constant("a key", "choose with `T.if_then_else`, or keep the table in a buffer"))

    def _constant(self, use: str, fix: str) -> Any:
        if not isinstance(self.expr, ir.Const):
            raise error("run_time_value", f"`{self!r}` is known only at run time, but Python needs {use} now", fix)
        return self.expr.value

    def __bool__(self) -> bool:
        fix = "use `T.if_then_else`, `T.min` or `T.max`, or decorate the function that branches on it with `T.macro`"
        return bool(self._constant("its truth", fix))

    def __index__(self) -> int:
        fix = "keep the data in a buffer, or loop at compile time: `for i in list(range(n))`"
        return int(self._constant("an integer", fix))

    def __float__(self) -> float:
        return float(self._constant("a number", "use the functions of `T`, such as `T.sqrt` and `T.cast`"))

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("floormod"), _operator("floormod", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)

    def __eq__(self, other: Any) -> Any:
        return binary("eq", self, other) if is_scalar(other) or isinstance(other, np.ndarray) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        return binary("ne", self, other) if is_scalar(other) or isinstance(other, np.ndarray) else NotImplemented

    def __pow__(self, exponent: Any) -> Value:
        return power(self, exponent)

    def __rpow__(self, base: Any) -> Value:
        return power(base, self)

    def __divmod__(self, other: Any) -> tuple[Value, Value]:
        return self // other, self % other

    def __pos__(self) -> Value:
        return wrap(self.expr)

    def __neg__(self) -> Value:
        return wrap(-to_expr(self, ir.INT32 if self.dtype == ir.BOOL else None))

    def __abs__(self) -> Value:
        return wrap(ir.op("abs", self.expr) if self.dtype.kind in ("int", "float") else self.expr)

    def __invert__(self) -> Value:
        if self.dtype.is_float:
            raise error("type", f"`~` needs an integer or a bool, not a {self.dtype}")
        return wrap(~self.expr)


class OnlyIndex(Value):
    """The index of a one-dimensional grid, which may also be unpacked: `as (bx,)`."""

    def __iter__(self) -> Iterator[Value]:
        yield Value(self.expr)


class Addressable:
    """Something that starts at an element of a buffer."""

    def address(self) -> ir.Address:
        raise error("type", f"{self!r} has no address")


def wrap(expr: ir.Expr) -> Value:
    if expr.size > limits.INLINE_NODES:
        if in_kernel():
            return Value(let("part", expr))
        check_limit(expr.size, limits.HOST_NODES, "terms of an expression outside a kernel")
    return Value(expr)


def plain(value: Any) -> Any:
    """A NumPy scalar as a Python number, an expression as a `Value`, and anything else as it is."""
    if isinstance(value, np.generic):
        return value.item()
    return Value(value) if isinstance(value, ir.Expr) else value


def number_type(value: Any) -> type | None:
    """Return the class that a run-time scalar would have in plain Python, and `None` for anything else.

    What is read from a buffer is NumPy's, as the element of an array is. An index or a parameter is Python's own.
    A dynamic size stays the symbol that the program made.
    """
    if not isinstance(value, Value):
        return None
    tracer, expr = active(), getattr(value, "_expr", None)
    pending, seen = [] if expr is None else [expr], set[ir.Var]()
    is_loaded, is_symbol = expr is None, True
    while pending and not is_loaded:
        expr = pending.pop()
        is_loaded = bool(expr.buffers)
        for var in expr.vars - seen:
            seen.add(var)
            if tracer is not None and var in tracer.definitions:
                pending.append(tracer.definitions[var])
            else:
                is_symbol &= is_dynamic_size(var)
    dtype = as_dtype(value.dtype)
    if is_loaded or not seen or dtype not in (ir.BOOL, ir.INT32, ir.INT64, ir.FLOAT32):
        return dtype.numpy.type
    return None if is_symbol else bool if dtype == ir.BOOL else float if dtype.is_float else int


def varies(value: Any) -> bool:
    """Whether this is a run-time scalar that may differ between threads or iterations. It emits no load."""
    if not isinstance(value, Value):
        return False
    expr = getattr(value, "_expr", None)
    return expr is None or bool(expr.buffers) or not all(map(is_dynamic_size, expr.vars))


def is_scalar(value: Any) -> bool:
    return isinstance(plain(value), Value | int | float)


def not_a_scalar(value: Any) -> CompileError:
    if isinstance(getattr(value, "lanes", None), tuple):
        fix = "take one lane with `T.extract_lane`, or store it to a slice of a tile"
        return error("type", f"this is a {value.dtype}, where one number is needed", fix)
    if isinstance(value, Addressable):
        fix = "work on single elements, in a `T.Parallel` loop; `T.copy` and `T.fill` take whole tiles"
        return error("type", f"`{value!r}` is a tile, where one number is needed", fix)
    return error("type", f"expected a number, not {value!r}")


def _literal_type(number: int | float) -> ir.DType:
    if isinstance(number, bool | float):
        return ir.BOOL if isinstance(number, bool) else ir.FLOAT32
    for candidate in (ir.INT32, ir.INT64, ir.UINT64):
        if dtypes.holds(candidate, number):
            return candidate
    raise error("type", "this integer does not fit in 64 bits")


def type_of(value: Any) -> ir.DType:
    value = plain(value)
    if not is_scalar(value):
        raise not_a_scalar(value)
    return as_dtype(value.dtype) if isinstance(value, Value) else _literal_type(value)


def to_expr(value: Any, dtype: Any = None) -> ir.Expr:
    """A scalar as an expression, cast to `dtype` if there is one."""
    value = plain(value)
    if isinstance(value, Value):
        return value.expr if dtype is None else ir.cast(value.expr, as_dtype(dtype))
    own = type_of(value)
    return ir.Const(value, own if dtype is None else as_dtype(dtype))


@dtypes.make_value.register(dtypes.dtype)
def _scalar_of(kind: dtypes.dtype, value: Any) -> Value:
    return wrap(to_expr(value, kind))


def may_wrap_and_win(op: str, source: ir.DType, target: ir.DType) -> bool:
    """Whether an integer that would lose a `min` or a `max` may win it, once it is cast to `target`."""
    if op not in ("min", "max") or not (source.is_integer and target.is_integer):
        return False
    (low, high), (least, greatest) = ir.finite_range(source), ir.finite_range(target)
    return high > greatest if op == "min" else low < least


def as_term(op: str, value: ir.Expr, dtype: ir.DType) -> ir.Expr:
    """Return a value as an operand of `op` in `dtype`. An integer that is too large to win a `min` still loses it."""
    if may_wrap_and_win(op, value.dtype, dtype):
        value = ir.op(op, value, ir.identity(op, dtype).value)
    return ir.cast(value, dtype)


def to_term(op: str, value: Any, dtype: ir.DType) -> ir.Expr:
    """`as_term` for any value of a program."""
    return as_term(op, to_expr(value, None if type_of(value).is_integer else dtype), dtype)


def to_condition(value: Any) -> ir.Expr:
    expr = to_expr(value)
    if isinstance(expr, ir.Const):
        return ir.Const(expr.value, ir.BOOL)
    return expr if expr.dtype == ir.BOOL else ir.ne(expr, 0)


def to_address(value: Any) -> ir.Address:
    """The address of an element, of a pointer to one, or of the start of a buffer or slice."""
    value = plain(value)
    if isinstance(value, Addressable):
        return value.address()
    if isinstance(value, Value) and isinstance(value.expr, ir.Address):
        return value.expr
    raise error("type", f"expected an element of a buffer, not `{value!r}`")


def to_index(value: Any, what: str = "an index") -> ir.Expr:
    """An integer as an int32 or an int64."""
    expr = to_expr(value)
    if expr.dtype.is_float:
        raise error("type", f"{what} must be an integer, but `{value!r}` is a float", "use `//`, or `T.cast`")
    if isinstance(expr, ir.Const):
        return ir.as_expr(int(expr.value))
    return ir.cast(expr, ir.INT64 if expr.dtype.bits == 64 else ir.INT32)


def to_int(value: Any, what: str, least: int | None = None) -> int:
    """An integer that must be known at compile time."""
    number = ir.as_int(to_index(value, what))
    if number is None:
        raise error("run_time_value", f"{what} must be known at compile time, but `{value!r}` is not")
    if least is not None and number < least:
        raise error("value", f"{what} must be at least {least}, not {number}")
    return number


def public(extent: int | ir.Expr) -> Any:
    """An index or a size as programs see it: an int wherever it is constant."""
    number = ir.as_int(extent)
    return wrap(ir.as_expr(extent)) if number is None else number


def common_type(operands: Sequence[Any]) -> ir.DType:
    operands = [plain(each) for each in operands]
    typed = [type_of(each) for each in operands if isinstance(each, Value)]
    result = typed[0] if typed else type_of(operands[0])
    for each in operands:
        own = type_of(each)
        mask = isinstance(each, int) and own.bits == 64 and dtypes.holds(result, each)  # such as 0xFFFFFFFF
        result = result if mask else dtypes.promoted(result, own)
    return result


def _operand_type(name: str, a: Any, b: Any) -> ir.DType:
    dtype = common_type((a, b))
    if name in ("and", "shr") and not dtype.is_float:
        for literal, other in ((plain(a), b), (plain(b), a)):
            own = type_of(other)
            if type(literal) is int and dtypes.holds(own, literal) and (name == "and" or literal < own.bits):
                return own
    return ir.INT32 if dtype == ir.BOOL and name not in ("and", "or", "xor", "eq", "ne") else dtype


def binary(name: str, a: Any, b: Any) -> Value:
    """An operator of `ir.ARITY` on two scalars, after promotion."""
    dtype = _operand_type(name, a, b)
    left, right = to_expr(a, dtype), to_expr(b, dtype)
    if dtype.is_float:
        return wrap(_on_floats(name, left, right))
    if name == "div":
        raise error("type", "`/` on two integers is ambiguous", 'use `//`, or `T.cast(x, "float32") / y`')
    if name in ir.DIVISIONS and ir.as_int(right) == 0:
        raise error("value", "this divides by zero")
    if name in ("shl", "shr") and not 0 <= (ir.as_int(right) or 0) < dtype.bits:
        raise error("value", f"a {dtype} cannot be shifted by {ir.as_int(right)} bits", "cast it to a wider type first")
    if name in ir.COMPARISONS and left is right and not left.buffers:
        return Value(ir.as_expr(name in ("eq", "le")))
    return wrap(ir.op(name, left, right))


def _on_floats(name: str, left: ir.Expr, right: ir.Expr) -> ir.Expr:
    if name in _BITWISE:
        raise error("type", f"bit operations need integers, not {left.dtype}", "use `T.reinterpret` to get at the bits")
    if name in ("floordiv", "truncdiv"):
        return ir.op(name.removesuffix("div"), ir.op("div", left, right))
    if name == "truncmod":
        return ir.op("fmod", left, right)
    if name == "floormod":
        rest = ir.op("fmod", left, right)
        return ir.select(ir.ne(rest, 0) & ir.ne(rest < 0, right < 0), rest + right, rest)
    return ir.op(name, left, right)


def power(base: Any, exponent: Any) -> Value:
    """Small whole powers are products, so they are exact on integers and defined on negative floats."""
    dtype, exponent = common_type((base, exponent)), plain(exponent)
    if isinstance(exponent, int) and 0 <= exponent <= (8 if dtype.is_float else 64):
        result = wrap(to_expr(base if exponent else 1, dtype))
        for bit in f"{exponent:b}"[1:]:
            result = result * result * base if bit == "1" else result * result
        return result
    if dtype.is_float:
        return wrap(ir.op("pow", to_expr(base, dtype), to_expr(exponent, dtype)))
    if isinstance(base, int) and base == 2:
        return binary("shl", 1, exponent)
    raise error("type", "an integer's exponent must be a small constant", "cast the base to a float type")


def select(condition: Any, then: Any, otherwise: Any) -> Value:
    dtype, decided = common_type((then, otherwise)), to_condition(condition)
    if isinstance(decided, ir.Const):
        return wrap(to_expr(then if decided.value else otherwise, dtype))
    return wrap(ir.select(decided, to_expr(then, dtype), to_expr(otherwise, dtype)))
