"""Expressions: immutable, free of side effects and interned, so `is` and `==` both mean structural equality.

The Python operators build nodes for compiler code. They take an int for the other side's type and widen mixed
integers; the language's own promotion rules live in `glasstile.language`. Use `eq` and `ne` to compare.
"""

from __future__ import annotations

import itertools
import operator
import threading
import weakref
import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from glasstile.ir.buffer import Buffer, Scope
from glasstile.ir.dtypes import BOOL, INT32, INT64, UINT32, UINT64, DType, finite_range, representable

# Every operator, by arity. Operands have the result's type, except where noted.
#   div                      floats only
#   add, sub, mul, neg       integers wrap; `glasstile.arith` takes signed ones not to, except under `wrapped`
#   wrapped                  its operand, which is signed arithmetic that may overflow
#   floordiv, floormod       round toward minus infinity; truncdiv and truncmod toward zero; ceildiv, of integers
#                            only, toward infinity. An integer divisor of zero gives zero
#   udiv, urem               of integers read as unsigned, by a divisor that is not zero
#   min, max                 for floats, a NaN loses to a number
#   and, or, xor, not        bitwise on integers, logical on bool, where `and` and `or` short-circuit
#   shl, shr                 `shr` is arithmetic on signed types; a count that is negative, or not below the type's
#                            width, shifts every bit out
#   comparisons and tests    give bool
#   cast                     to the result's type, as `representable` describes; bitcast keeps the bits
#   select                   (condition, a, b) evaluates only the chosen side
#   round                    ties to even
#   fast_*                   float32 only: the hardware's approximation, with subnormals flushed
MATH = frozenset(
    {"exp", "exp2", "exp10", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf"}
    | {"sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"}
    | {"floor", "ceil", "trunc", "round"}
)
FAST_MATH = frozenset(f"fast_{name}" for name in ("exp2", "log2", "rcp", "sqrt", "rsqrt", "sin", "cos", "tanh"))
TESTS = frozenset({"isnan", "isinf", "isfinite"})
COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
DIVISIONS = frozenset({"floordiv", "floormod", "truncdiv", "truncmod", "ceildiv"})
POLYNOMIAL = frozenset({"add", "sub", "mul", "neg"})  # the result's low bits depend only on those of the operands
OVERFLOWING = POLYNOMIAL | {"shl"}  # on integers, the exact result may not fit the type
ARITY: dict[str, int] = {
    **dict.fromkeys(MATH | FAST_MATH | TESTS | {"neg", "abs", "not", "popcount", "clz", "cast", "bitcast"}, 1),
    "wrapped": 1,
    **dict.fromkeys(COMPARISONS | DIVISIONS | {"add", "sub", "mul", "div", "udiv", "urem"}, 2),
    **dict.fromkeys({"min", "max", "and", "or", "xor", "shl", "shr", "pow", "atan2", "fmod", "copysign"}, 2),
    **dict.fromkeys({"select", "fma"}, 3),
}

Operand: TypeAlias = "Expr | int | float | bool"


class _Entry(weakref.ref):
    __slots__ = ("key",)
    key: tuple[Any, ...]


# A `WeakValueDictionary` runs Python code for each lookup and each death, which was a tenth of a compile.
_interned: dict[tuple[Any, ...], _Entry] = {}
_dead: list[_Entry] = []  # they leave `_interned` when the next node is made, under the lock
_interning = threading.RLock()
_serials = itertools.count()
_NOTHING: frozenset[Any] = frozenset()
_INT32_LOW, _INT32_HIGH = finite_range(INT32)


def _binary(name: str, swapped: bool = False) -> Callable[[Expr, Operand], Expr]:
    return (lambda self, other: op(name, other, self)) if swapped else (lambda self, other: op(name, self, other))


class Expr:
    """Each node knows its `args`, the `vars` and `buffers` under it, and its `size` as a tree.

    `order` is a fingerprint that sorts nodes the same way in every process.
    """

    __slots__ = ("__weakref__", "args", "buffers", "dtype", "order", "size", "vars")
    __array_ufunc__ = None  # a NumPy integer on the left defers to the operators below
    dtype: DType
    args: tuple[Expr, ...]
    vars: frozenset[Var]
    buffers: frozenset[Buffer]
    size: int
    order: int

    @classmethod
    def _intern(cls, key: Any, label: str, dtype: DType, args: tuple[Expr, ...], **fields: Any) -> Any:
        key = (cls, key, dtype, args)
        if (entry := _interned.get(key)) is not None and (node := entry()) is not None:
            return node
        node = object.__new__(cls)
        for name, value in fields.items():
            setattr(node, name, value)
        variables = _NOTHING
        buffers = frozenset((fields["buffer"],)) if "buffer" in fields and cls is not Bounded else _NOTHING
        size, order = 1, zlib.crc32(label.encode())
        for arg in args:
            if not arg.vars <= variables:
                variables = arg.vars if variables <= arg.vars else variables | arg.vars
            if not arg.buffers <= buffers:
                buffers = buffers | arg.buffers if buffers else arg.buffers
            size += arg.size
            order = (order * 1000003 + arg.order) & 0xFFFFFFFFFFFF
        node.dtype, node.args, node.vars, node.buffers, node.size, node.order = (
            dtype, args, variables, buffers, size, order,
        )  # fmt: skip
        with _interning:
            while _dead:
                entry = _dead.pop()
                if _interned.get(entry.key) is entry:
                    del _interned[entry.key]
            new = _Entry(node, _dead.append)
            new.key = key
            if (first := _interned.setdefault(key, new)()) is not None:  # another thread may have been quicker
                return first
            _interned[key] = new
            return node

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        """The same node over other operands, folded where they are constants."""
        return self

    def __repr__(self) -> str:
        from glasstile.ir.printer import format_expr

        return format_expr(self)

    def __bool__(self) -> bool:
        raise TypeError(f"`{self!r}` has no truth value at compile time")

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __floordiv__, __rfloordiv__ = _binary("floordiv"), _binary("floordiv", True)
    __mod__, __rmod__ = _binary("floormod"), _binary("floormod", True)
    __and__, __rand__ = _binary("and"), _binary("and", True)
    __or__, __ror__ = _binary("or"), _binary("or", True)
    __xor__, __rxor__ = _binary("xor"), _binary("xor", True)
    __lshift__, __rlshift__ = _binary("shl"), _binary("shl", True)
    __rshift__, __rrshift__ = _binary("shr"), _binary("shr", True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", True)
    __le__, __ge__ = _binary("le"), _binary("le", True)

    def __neg__(self) -> Expr:
        return op("neg", self)

    def __invert__(self) -> Expr:
        return op("not", self)


class Const(Expr):
    __slots__ = __match_args__ = ("value",)
    value: Any

    def __new__(cls, value: bool | int | float, dtype: DType = INT32) -> Const:
        return (_recent_constant if type(value) is int else _constant)(value, dtype)


def _constant(value: bool | int | float, dtype: DType) -> Const:
    value = representable(value, dtype)
    text = repr(value)  # tells 0.0 from -0.0, and lets NaN equal itself
    return Const._intern(text, text, dtype, (), value=value)


_recent_constant = lru_cache(maxsize=1 << 12)(_constant)


class Var(Expr):
    """An immutable value. Two variables of one name are different variables."""

    __slots__ = ("name", "serial")
    __match_args__ = ("name",)
    name: str
    serial: int

    def __init__(self, name: str, dtype: DType = INT32) -> None:
        self.name, self.dtype, self.serial = name, dtype, next(_serials)
        self.args, self.vars, self.buffers, self.size = (), frozenset((self,)), _NOTHING, 1
        self.order = zlib.crc32(name.encode())


class Op(Expr):
    """One of the operators in `ARITY`. Build it with `op`, `cast`, `bitcast` or `select`."""

    __slots__ = ("name",)
    __match_args__ = ("name", "args")
    name: str

    def __new__(cls, name: str, args: tuple[Expr, ...], dtype: DType) -> Op:
        return cls._intern(name, name, dtype, args, name=name)

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        if self.name in ("cast", "bitcast"):
            return (cast if self.name == "cast" else bitcast)(args[0], self.dtype)
        return wrapped(args[0]) if self.name == "wrapped" else op(self.name, *args)


class Element(Expr):
    """A node that names one element of a buffer."""

    __slots__ = ("buffer",)
    __match_args__ = ("buffer", "args")
    buffer: Buffer

    def __new__(cls, buffer: Buffer, indices: Sequence[Expr | int] = ()) -> Any:
        return cls._intern(buffer, buffer.name, cls._dtype(buffer), tuple(map(as_expr, indices)), buffer=buffer)

    @staticmethod
    def _dtype(buffer: Buffer) -> DType:
        return buffer.dtype

    @property
    def indices(self) -> tuple[Expr, ...]:
        return self.args

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return type(self)(self.buffer, args)


class Load(Element):
    """The element's value. Past the edge of a global buffer that is not `physical`, its safe value."""

    __slots__ = ()


class Address(Element):
    """The element's address in bytes: a uint32 in the shared window, else a uint64 pointer."""

    __slots__ = ()

    @staticmethod
    def _dtype(buffer: Buffer) -> DType:
        return UINT32 if buffer.scope is Scope.SHARED else UINT64


class Registers(Expr):
    """The elements `buffer[base + offset]` of a flat local buffer, as that many operands of an instruction."""

    __slots__ = ("buffer", "offsets")
    __match_args__ = ("buffer", "base", "offsets")
    buffer: Buffer
    offsets: tuple[int, ...]

    def __new__(cls, buffer: Buffer, base: Expr | int, offsets: Sequence[int]) -> Registers:
        offsets = tuple(map(int, offsets))
        args = (as_expr(base),)
        return cls._intern((buffer, offsets), buffer.name, buffer.dtype, args, buffer=buffer, offsets=offsets)

    @property
    def base(self) -> Expr:
        return self.args[0]

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return Registers(self.buffer, args[0], self.offsets)


class Bounded(Expr):
    """`index`, which must lie within dimension `dim` of `buffer`. Only the simulator checks that.

    It keeps overruns visible by dimension after indices have been flattened.
    """

    __slots__ = ("buffer", "dim")
    __match_args__ = ("index", "buffer", "dim")
    buffer: Buffer
    dim: int

    def __new__(cls, index: Expr, buffer: Buffer, dim: int) -> Bounded:
        return cls._intern((buffer, dim), "bounded", index.dtype, (index,), buffer=buffer, dim=dim)

    @property
    def index(self) -> Expr:
        return self.args[0]

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return Bounded(args[0], self.buffer, self.dim)


TRUE, FALSE = Const(True, BOOL), Const(False, BOOL)
ZERO, ONE = Const(0), Const(1)

THREAD = Var("thread")  # the flat index in the block; blocks are always launched one-dimensional
BLOCK = (Var("block_x"), Var("block_y"), Var("block_z"))
WARP_SIZE = Var("warp_size")  # replaced by the chip's number in the first pass
GRID_BLOCKS = Var("grid_blocks", UINT32)  # the blocks of the launch, along all three axes
SM_COUNT = Var("sm_count")  # a launch argument that the runtime supplies: the device's multiprocessors


def as_expr(value: Operand, dtype: DType | None = None) -> Expr:
    """An expression as it is; a Python number as a constant of `dtype`, by default bool or a fitting integer."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, bool) and dtype is None:
        return TRUE if value else FALSE
    if dtype is None or dtype == INT32:
        dtype = INT32 if _INT32_LOW <= operator.index(value) <= _INT32_HIGH else INT64  # type: ignore[arg-type]
    return Const(value, dtype)


def as_int(value: Expr | int | None) -> int | None:
    """The value of an integer constant, or `None`."""
    if isinstance(value, Const):
        return None if value.dtype.is_float else int(value.value)
    return value if isinstance(value, int) else None


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype == dtype:
        return value
    return Const(value.value, dtype) if isinstance(value, Const) else Op("cast", (value,), dtype)


def bitcast(value: Expr, dtype: DType) -> Expr:
    if isinstance(value, Op) and value.name == "bitcast":
        value = value.args[0]
    return value if value.dtype == dtype else Op("bitcast", (value,), dtype)


def wrapped(value: Expr) -> Expr:
    """The same value, with a mark that keeps the compiler from assuming that its arithmetic does not overflow."""
    overflows = isinstance(value, Op) and value.name in OVERFLOWING and value.dtype.kind == "int"
    return Op("wrapped", (value,), value.dtype) if overflows and value.dtype.bits >= 32 else value


def _alike(operands: Sequence[Operand]) -> tuple[Expr, ...]:
    if len(operands) == 2 and isinstance(a := operands[0], Expr):  # by far the commonest case
        b = as_expr(operands[1], a.dtype)
        if a.dtype is b.dtype:
            return a, b
    model = next((each.dtype for each in operands if isinstance(each, Expr)), None)
    args = [as_expr(each, model) for each in operands]
    widest = max((arg.dtype for arg in args), key=lambda dtype: (dtype.bits, dtype.kind == "uint"))
    assert all(arg.dtype == widest or (arg.dtype.is_integer and widest.is_integer) for arg in args), args
    return tuple(cast(arg, widest) for arg in args)


def select(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    a, b = _alike((then, otherwise))
    if isinstance(condition, Const) or a is b:
        return b if condition is FALSE else a
    return Op("select", (condition, a, b), a.dtype)


_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "xor", "neg", *COMPARISONS)},
    **{"floormod": operator.mod, "and": operator.and_, "or": operator.or_, "min": min, "max": max, "abs": abs},
    "shl": lambda a, count: a << count if 0 <= count < 64 else 0,
    "shr": lambda a, count: a >> (count if count >= 0 else 64),
    "ceildiv": lambda a, b: -(-a // b),
}
_RIGHT_IDENTITY = {
    **dict.fromkeys(("add", "sub", "or", "xor", "shl", "shr"), 0),
    **dict.fromkeys(("mul", "floordiv", "truncdiv", "ceildiv"), 1),
}


def _fold(name: str, args: tuple[Expr, ...], dtype: DType) -> Expr | None:
    """Constant integer operands and identities. Float arithmetic is left as written."""
    first = args[0]
    if first.dtype.is_float:
        return Const(-first.value, dtype) if name == "neg" and isinstance(first, Const) else None
    if not isinstance(first, Const) and not isinstance(args[-1], Const):
        return None
    values = [arg.value if isinstance(arg, Const) else None for arg in args]
    if None not in values:
        by_zero = name in DIVISIONS and values[1] == 0  # left for the simulator to name
        if name == "not":
            return Const(not values[0] if dtype == BOOL else ~values[0], dtype)  # type: ignore[operator]
        return Const(_FOLDS[name](*values), dtype) if name in _FOLDS and not by_zero else None
    if len(args) != 2:
        return None
    for constant, other, on_right in ((values[1], args[0], True), (values[0], args[1], False)):
        if constant is None:
            continue
        if dtype == BOOL and name in ("and", "or"):
            return other if constant == (name == "and") else Const(constant, BOOL)
        if constant == _RIGHT_IDENTITY.get(name) and (on_right or name in ("add", "mul", "or", "xor")):
            return other
        if (name in ("mul", "and") and constant == 0) or (name == "floormod" and on_right and constant == 1):
            return Const(0, dtype)
    return None


def op(name: str, *operands: Operand) -> Expr:
    """Apply an operator from `ARITY` other than a cast."""
    for each in operands:
        if not isinstance(each, Expr) and type(each) is not int:  # as keys, 0.0 and -0.0 are one, as are 1 and True
            return _applied(name, operands)
    return _recently_applied(name, operands)


def _applied(name: str, operands: tuple[Operand, ...]) -> Expr:
    if name == "select":
        return select(as_expr(operands[0]), *operands[1:])
    args = _alike(operands)
    dtype = BOOL if name in COMPARISONS or name in TESTS else args[0].dtype
    folded = _fold(name, args, dtype)
    return Op(name, args, dtype) if folded is None else folded


_recently_applied = lru_cache(maxsize=1 << 14)(_applied)


def forget_recent_operations() -> None:
    """`op` keeps its latest results alive, since passes build the same ones many times. This lets them go."""
    _recently_applied.cache_clear()


def eq(a: Operand, b: Operand) -> Expr:
    return op("eq", a, b)


def ne(a: Operand, b: Operand) -> Expr:
    return op("ne", a, b)


def minimum(a: Operand, b: Operand) -> Expr:
    return op("min", a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    return op("max", a, b)


def all_of(conditions: Sequence[Expr]) -> Expr:
    result: Expr = TRUE
    for condition in dict.fromkeys(conditions):
        result = result & condition
    return result


def conjuncts(condition: Expr) -> list[Expr]:
    """The inverse of `all_of`."""
    if isinstance(condition, Op) and condition.name == "and" and condition.dtype == BOOL:
        return [*conjuncts(condition.args[0]), *conjuncts(condition.args[1])]
    return [] if condition is TRUE else [condition]


def ceildiv(a: Any, b: Any) -> Any:
    """For the compiler's own counts, whose divisor is positive. The operator `ceildiv` takes any integers."""
    return (a + (b - 1)) // b
