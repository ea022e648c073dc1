"""Runs a generated program as plain Python, by the rules in docs/language.md. It shares no code with the compiler."""

import builtins
import contextlib
import operator
import re
from fractions import Fraction
from math import ceil, floor, trunc
from types import SimpleNamespace


def width(dtype):
    return int(re.sub(r"\D", "", dtype))


def limits(dtype):
    bits = width(dtype)
    return (0, 2**bits - 1) if dtype[0] == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _holds(dtype, number):
    return limits(dtype)[0] <= number <= limits(dtype)[1]


def _literal_type(number):
    return next(each for each in ("int32", "int64", "uint64") if _holds(each, number))


def _common_type(a, b, adapts=False):
    """A literal takes the other side's type if that holds it, and it `adapts` or is too large for an int32."""
    types = [each.dtype if isinstance(each, Int) else _literal_type(each) for each in (a, b)]
    for literal, other, own in ((a, b, types[0]), (b, a, types[1])):
        fits = isinstance(other, Int) and not isinstance(literal, Int) and _holds(other.dtype, literal)
        if fits and (adapts or own != "int32"):
            return other.dtype
    return max(types, key=lambda each: (width(each), each[0] == "u"))


def _binary(compute, adapts=lambda a, b: False):
    def apply(a, b):
        dtype = _common_type(a, b, adapts(a, b))
        result = compute(Int(a, dtype).number, Int(b, dtype).number, width(dtype))
        return result if isinstance(result, bool) else Int(result, dtype)

    return apply


def _exact(function):
    return _binary(lambda a, b, _: function(a, b))


def _quotient(rounding):
    return _exact(lambda a, b: rounding(Fraction(a, b)) if b else 0)


def _remainder(rounding):
    return _exact(lambda a, b: a - b * rounding(Fraction(a, b)) if b else 0)


def _swapped(function):
    return lambda a, b: function(b, a)


class Int:
    """A number of one of the language's integer types."""

    def __init__(self, number, dtype):
        least, _ = limits(dtype)
        self.number, self.dtype = (int(number) - least) % 2 ** width(dtype) + least, dtype

    def __index__(self):
        return self.number

    def __neg__(self):
        return Int(-self.number, self.dtype)

    def __invert__(self):
        return Int(~self.number, self.dtype)

    def __abs__(self):
        return Int(abs(self.number), self.dtype)

    __add__ = __radd__ = _exact(operator.add)
    __mul__ = __rmul__ = _exact(operator.mul)
    __or__ = __ror__ = _exact(operator.or_)
    __xor__ = __rxor__ = _exact(operator.xor)
    __and__ = __rand__ = _binary(lambda a, b, _: a & b, adapts=lambda a, b: True)
    __sub__, __floordiv__, __mod__ = _exact(operator.sub), _quotient(floor), _remainder(floor)
    __lshift__ = _binary(lambda a, count, bits: a << count if 0 <= count < bits else 0)
    __rshift__ = _binary(
        lambda a, count, bits: a >> (count if 0 <= count < bits else bits),
        adapts=lambda a, b: isinstance(b, int) and b < width(a.dtype),
    )
    __rsub__, __rfloordiv__, __rmod__, __rlshift__ = map(_swapped, (__sub__, __floordiv__, __mod__, __lshift__))
    __lt__, __le__, __eq__, __ne__, __gt__, __ge__ = (
        _exact(getattr(operator, name)) for name in ("lt", "le", "eq", "ne", "gt", "ge")
    )


class Tensor:
    """Past the edge a load gives 0."""

    def __init__(self, array):
        self.array, self.dtype = array, array.dtype.name

    def _inside(self, key):
        key = tuple(map(int, key if isinstance(key, tuple) else (key,)))
        return key if all(0 <= at < size for at, size in zip(key, self.array.shape)) else None

    def __getitem__(self, key):
        at = self._inside(key)
        return Int(0 if at is None else self.array[at], self.dtype)

    def __setitem__(self, key, value):
        self.array[self._inside(key)] = Int(value, self.dtype).number


class _Local(dict):
    def __init__(self, _, dtype):
        self.dtype = dtype

    def __getitem__(self, key):
        return super().__getitem__(int(key))

    def __setitem__(self, key, value):
        super().__setitem__(int(key), Int(value, self.dtype))


def _range(*bounds):
    dtype = "int64" if any(getattr(each, "dtype", "") == "int64" for each in bounds) else "int32"
    return (Int(each, dtype) for each in builtins.range(*map(int, bounds)))


def _bits(value):
    return f"{value.number % 2 ** width(value.dtype):0{width(value.dtype)}b}"


def run(source, arguments):
    """Run the program's `main` on NumPy arrays and `(number, dtype)` pairs, one thread after another."""
    place = SimpleNamespace(block=0, thread=0, blocks=1, threads=1)

    @contextlib.contextmanager
    def kernel(blocks, threads):
        place.blocks, place.threads = int(blocks), threads
        yield Int(place.block, "int32")

    least, greatest = _exact(min), _exact(max)
    size = Int(len(arguments[0]), "int32")
    language = SimpleNamespace(
        **dict.fromkeys(("int32", "int64", "uint32")),
        **dict.fromkeys(("serial", "unroll"), _range),
        prim_func=lambda function: function,
        Tensor=lambda *_: None,
        dynamic=lambda _: size,
        Kernel=kernel,
        get_thread_binding=lambda: Int(place.thread, "int32"),
        Parallel=lambda extent: [Int(each, "int32") for each in range(place.thread, extent, place.threads)],
        alloc_local=_Local,
        cast=Int,
        min=least,
        max=greatest,
        clamp=lambda value, low, high: least(greatest(value, low), high),
        if_then_else=lambda holds, a, b: Int(a if holds else b, _common_type(a, b)),
        ceildiv=lambda a, b: _quotient(ceil)(a if isinstance(a, Int) else Int(a, _literal_type(a)), b),
        truncdiv=_quotient(trunc),
        truncmod=_remainder(trunc),
        popcount=lambda value: Int(_bits(value).count("1"), value.dtype),
        clz=lambda value: Int((_bits(value) + "1").index("1"), value.dtype),
    )
    names = {"T": language, "range": _range}
    exec(source.replace("import glasstile.language as T", ""), names)
    values = [Int(*each) if isinstance(each, tuple) else Tensor(each) for each in arguments]
    while place.block < place.blocks:
        names["main"](*values)
        place.block, place.thread = divmod(place.block * place.threads + place.thread + 1, place.threads)
