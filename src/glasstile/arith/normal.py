"""From expressions to the normal form, with an interval and a known divisor for each atom.

Signed arithmetic is taken to be exact, as that of an index must be. Where the program's may overflow, the pass
`mark_wrapping` has put `ir.wrapped` around it, which is seen through only where the intervals rule an overflow out.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod

from glasstile import ir
from glasstile.arith.poly import Monomial, Poly

Interval = tuple[int, int]
SIGNED = (ir.INT32, ir.INT64)
_MAX_TERMS = 64


def _is_mask(value: int) -> bool:
    return value > 0 and value & (value + 1) == 0


def _by_constant(atom: ir.Expr | None, name: str) -> tuple[ir.Expr, int] | None:
    """`(x, c)` if `atom` is `x // c` or `x % c`, as `name` says."""
    if isinstance(atom, ir.Op) and atom.name == name and atom.dtype in SIGNED:
        divisor = ir.as_int(atom.args[1])
        if divisor is not None and divisor > 0:
            return atom.args[0], divisor
    return None


class Normalizer(ABC):
    """Holds what is known of single atoms. `Facts` adds the relations between them."""

    def __init__(self, ranges: dict[ir.Expr, Interval], divisors: dict[ir.Expr, int]) -> None:
        self.ranges = ranges
        self.divisors = divisors
        self._polys: dict[ir.Expr, Poly] = {}
        self._intervals: dict[ir.Expr, Interval] = {}

    @abstractmethod
    def simplify_opaque(self, expr: ir.Expr) -> ir.Expr:
        """Simplify the operands of a node that the normal form does not see into."""

    @abstractmethod
    def is_nonnegative(self, poly: Poly) -> bool:
        """Whether `poly >= 0` can be proved."""

    def poly(self, expr: ir.Expr | int) -> Poly:
        if isinstance(expr, int):
            return Poly.of(expr)
        found = self._polys.get(expr)
        if found is None:
            self._polys[expr] = Poly.of(expr)  # a proof made on the way may come across it again
            found = self._structure(expr) if expr.dtype in SIGNED or isinstance(expr, ir.Const) else None
            if found is None:
                simpler = self.simplify_opaque(expr)
                opaque = isinstance(simpler, ir.Op) and isinstance(expr, ir.Op) and simpler.name == expr.name
                found = self._atom(simpler) if opaque or simpler is expr else self.poly(simpler)
            self._polys[expr] = found
        return found

    def _atom(self, atom: ir.Expr) -> Poly:
        low, high = self.atom_interval(atom)
        return Poly.of(low if low == high else atom)

    def fits(self, poly: Poly, dtype: ir.DType) -> bool:
        (low, high), (least, greatest) = self.interval(poly), ir.finite_range(dtype)
        return least <= low and high <= greatest

    def _may_overflow(self, atom: ir.Expr) -> bool:
        """For an operation that stays whole, such as a shift by a variable. With a constant there, it would not."""
        if not isinstance(atom, ir.Op) or atom.name not in ir.OVERFLOWING:
            return False
        found, (least, greatest) = self._derived_interval(atom), ir.finite_range(atom.dtype)
        return found is None or found[0] < least or found[1] > greatest

    def _structure(self, expr: ir.Expr) -> Poly | None:
        if isinstance(expr, ir.Const):
            return Poly.of(int(expr.value))
        if not isinstance(expr, ir.Op):
            return None
        name, args = expr.name, expr.args
        if name in ("add", "sub", "mul"):
            a, b = self.poly(args[0]), self.poly(args[1])
            if name == "mul":
                return a * b if len(a.terms) * len(b.terms) <= _MAX_TERMS else None
            return self._recombined(a + b if name == "add" else a - b)
        if name == "neg":
            return self.poly(args[0]) * -1
        if name in ("cast", "wrapped") and args[0].dtype in SIGNED:
            inner = self.poly(args[0])
            if name == "wrapped" and any(self._may_overflow(atom) for monomial in inner.terms for atom in monomial):
                return None
            if expr.dtype.bits > args[0].dtype.bits or self.fits(inner, expr.dtype):
                return inner
            return self._wrapped_apart(inner, expr.dtype) if name == "wrapped" else None
        if len(args) != 2 or args[0].dtype not in SIGNED:
            return None
        return self._binary(name, self.poly(args[0]), self.poly(args[1]), expr.dtype)

    def _wrapped_apart(self, poly: Poly, dtype: ir.DType) -> Poly | None:
        """`wrapped(g*a + b) == wrapped(g*a) + b`, if `g` is a power of two and `b` a variable from 0 to `g - 1`."""
        small, large = poly.split(lambda monomial, factor: factor == 1 and len(monomial) == 1)
        (low, high), size = self.interval(small), math.gcd(*large.terms.values(), 1 << 16)
        if not small.terms or not large.terms or low < 0 or high >= size:
            return None
        return self._atom(ir.wrapped(large.to_expr(dtype))) + small

    def _binary(self, name: str, a: Poly, b: Poly, dtype: ir.DType) -> Poly | None:
        if name in ("min", "max"):
            for small, large in ((a, b), (b, a)):
                if self.is_nonnegative(large - small):
                    return small if name == "min" else large
            return self._atom(ir.op(name, a.to_expr(dtype), b.to_expr(dtype)))
        if name in ("xor", "or") and (not a.terms or not b.terms):
            return a + b
        if not b.is_constant:
            return self._by_multiple(name, a, b, dtype) if name in ("floordiv", "floormod") else None
        value = b.constant
        if name in ("shl", "shr") and 0 <= value < dtype.bits - 1:
            return a * (1 << value) if name == "shl" else self.floordiv(a, 1 << value, dtype)
        if name == "and" and _is_mask(value) and value < ir.finite_range(dtype)[1]:
            return self.floormod(a, value + 1, dtype)
        if name in ("xor", "or") and 0 < value < 1 << 30:  # (g*a + b) ^ c == g*a + (b ^ c), if c < g and g is 2^n
            size = 1 << value.bit_length()
            high, low = a.split(lambda monomial, factor: bool(monomial) and factor % size == 0)
            if high.terms and self.interval(low)[0] >= 0 and self.fits(low, ir.INT32):
                return high + self.poly(ir.op(name, low.to_expr(dtype), value))
        if name in ("truncdiv", "truncmod") and self.interval(a)[0] >= 0:
            name = name.replace("trunc", "floor")
        if name == "ceildiv" and value > 0:
            return self.floordiv(a + (value - 1), value, dtype)
        if name == "ceildiv" and (value < -1 or (value and self.fits(a * -1, dtype))):
            return self.floordiv(a, -value, dtype) * -1
        if name in ("floordiv", "floormod") and value > 0:
            return self.floordiv(a, value, dtype) if name == "floordiv" else self.floormod(a, value, dtype)
        return None

    def _by_multiple(self, name: str, poly: Poly, divisor: Poly, dtype: ir.DType) -> Poly | None:
        """`(g*a + b) // n == g*a // n` and `(g*a + b) % n == g*a % n + b`, if `g` divides `n > 0` and `0 <= b < g`."""
        by = divisor.to_expr(dtype)
        if (most := self.alignment(by)) <= 1 or self.interval(divisor)[0] <= 0:
            return None
        divisors = {
            monomial: self._term_divisor(monomial, factor) for monomial, factor in poly.terms.items() if monomial
        }
        for size in sorted({math.gcd(each, most) for each in divisors.values()} - {1}, reverse=True):
            small = Poly({key: poly.terms[key] for key, each in divisors.items() if each % size}) + poly.constant % size
            low, high = self.interval(small)
            if small.terms and 0 <= low <= high < size:
                result = self._atom(ir.op(name, (poly - small).to_expr(dtype), by))
                return result + small if name == "floormod" else result
        return None

    def _factored(self, rest: Poly, divisor: int) -> tuple[int, Poly, Poly] | None:
        """`(g, a, b)` with `rest == g * a + b`, `0 <= b < g`, and `g > 1` dividing `divisor`."""
        factors = {math.gcd(factor, divisor) for monomial, factor in rest.terms.items() if monomial}
        for factor in sorted(factors - {1}, reverse=True):
            scaled, small = rest.divmod(factor)
            low, high = self.interval(small)
            if low // factor == high // factor:
                return factor, scaled + low // factor, small - low // factor * factor
        return None

    def _division(self, name: str, poly: Poly, divisor: int, dtype: ir.DType) -> Poly:
        narrow = all(atom.dtype != ir.INT64 for monomial in poly.terms for atom in monomial)
        if narrow and divisor < 1 << 31 and self.fits(poly, ir.INT32):
            dtype = ir.INT32
        return self._atom(ir.op(name, poly.to_expr(dtype), divisor))

    def _overflows_alone(self, part: Poly, whole: Poly, dtype: ir.DType) -> bool:
        """Whether some terms of a sum that fits would not, without the others. A constant term is left out of it:
        `legalize_integers` adds that after dividing.
        """
        return not self.fits(part - part.constant, dtype) and self.fits(whole, dtype)

    def floordiv(self, poly: Poly, divisor: int, dtype: ir.DType) -> Poly:
        quotient, rest = poly.divmod(divisor)
        low, high = self.interval(rest)
        if low // divisor == high // divisor:
            return quotient + low // divisor
        if self._overflows_alone(rest, poly, dtype):
            return self._division("floordiv", poly, divisor, dtype)
        if split := self._factored(rest, divisor):  # (g*a + b) // (g*n) == a // n
            return quotient + self.floordiv(split[1], divisor // split[0], dtype)
        if (inner := _by_constant(rest.atom, "floordiv")) and inner[1] * divisor < 1 << 31:  # x//a // b == x // (a*b)
            return quotient + self.floordiv(self.poly(inner[0]), inner[1] * divisor, inner[0].dtype)
        if (inner := _by_constant(rest.atom, "floormod")) and inner[1] % divisor == 0:  # x%(a*b) // a == x//a % b
            shifted = self.floordiv(self.poly(inner[0]), divisor, inner[0].dtype)
            return quotient + self.floormod(shifted, inner[1] // divisor, inner[0].dtype)
        return quotient + self._division("floordiv", rest, divisor, dtype)

    def floormod(self, poly: Poly, divisor: int, dtype: ir.DType) -> Poly:
        if _is_mask(divisor - 1):
            poly = self._unwrapped(poly, divisor)
        _, rest = poly.split(lambda monomial, factor: self._term_divisor(monomial, factor) % divisor == 0)
        _, rest = rest.divmod(divisor)
        low, high = self.interval(rest)
        if low // divisor == high // divisor:
            return rest - low // divisor * divisor
        if not _is_mask(divisor - 1) and self._overflows_alone(rest, poly, dtype):
            return self._division("floormod", poly, divisor, dtype)
        if split := self._factored(rest, divisor):  # (g*a + b) % (g*n) == g * (a % n) + b
            return self.floormod(split[1], divisor // split[0], dtype) * split[0] + split[2]
        if (inner := _by_constant(rest.atom, "floormod")) and inner[1] % divisor == 0:  # x%(a*b) % a == x % a
            return self.floormod(self.poly(inner[0]), divisor, inner[0].dtype)
        is_hashed = any(isinstance(atom, ir.Op) and atom.name == "wrapped" for each in rest.terms for atom in each)
        apart = self._by_multiple("floormod", rest, Poly.of(divisor), dtype) if is_hashed else None
        return apart or self._division("floormod", rest, divisor, dtype)

    def _unwrapped(self, poly: Poly, power_of_two: int) -> Poly:
        """A polynomial with the same low bits, which no overflow changes."""
        for monomial, factor in poly.terms.items():
            match monomial:
                case (ir.Op("wrapped", (inner,)),) if power_of_two <= 1 << inner.dtype.bits:
                    poly = poly - Poly({monomial: factor}) + self.poly(inner) * factor
        return poly

    def _recombined(self, poly: Poly) -> Poly:
        """`x // c * c + x % c == x`, also where the first part is itself a remainder."""
        if len(poly.terms) < 2:
            return poly
        for monomial, factor in poly.terms.items():
            part = _by_constant(monomial[0], "floormod") if len(monomial) == 1 else None
            if part is None or factor * part[1] not in poly.terms.values():
                continue
            whole, dtype = self.poly(part[0]), part[0].dtype
            upper = self.floordiv(whole, part[1], dtype).atom
            for other, scale in poly.terms.items():
                if upper is None or len(other) != 1 or scale != factor * part[1]:
                    continue
                wrapped = _by_constant(other[0], "floormod")
                if other[0] is upper or (wrapped and wrapped[0] is upper):
                    merged = whole if other[0] is upper else self.floormod(whole, part[1] * wrapped[1], dtype)  # type: ignore[index]
                    return self._recombined(poly - Poly({monomial: factor, other: scale}) + merged * factor)
        return poly

    def interval(self, poly: Poly) -> Interval:
        low = high = 0
        for monomial, factor in poly.terms.items():
            if len(monomial) == 1:
                a, b = self._intervals.get(monomial[0]) or self.atom_interval(monomial[0])
                a, b = a * factor, b * factor
                low, high = (low + a, high + b) if a <= b else (low + b, high + a)
                continue
            least = greatest = factor
            for atom in monomial:
                a, b = self.atom_interval(atom)
                corners = (least * a, least * b, greatest * a, greatest * b)
                least, greatest = min(corners), max(corners)
            low, high = low + least, high + greatest
        return low, high

    def bounds(self, expr: ir.Expr | int) -> Interval:
        """The least and the greatest value that an integer expression can have."""
        low, high = self.interval(self.poly(expr))
        least, greatest = ir.finite_range(ir.INT64 if isinstance(expr, int) else expr.dtype)
        return max(low, least), min(high, greatest)

    def atom_interval(self, atom: ir.Expr) -> Interval:
        found = self._intervals.get(atom)
        if found is None:
            least, greatest = whole = ir.finite_range(atom.dtype)
            low, high = self._derived_interval(atom) or whole
            if low < least or high > greatest:
                low, high = whole
            known_low, known_high = self.ranges.get(atom, whole)
            found = self._intervals[atom] = max(low, known_low), min(high, known_high)
        return found

    def _derived_interval(self, atom: ir.Expr) -> Interval | None:
        if isinstance(atom, ir.Bounded):
            return 0, atom.buffer.dims[atom.dim] - 1
        if not isinstance(atom, ir.Op) or atom.args[-1].dtype.is_float:
            return None
        if atom.name in ("cast", "abs", "popcount", "clz"):
            low, high = self.bounds(atom.args[0])
            return (low, high) if atom.name == "cast" else (0, max(-low, high) if atom.name == "abs" else 64)
        if len(atom.args) < 2:
            return None
        (a, b), (c, d) = self.bounds(atom.args[-2]), self.bounds(atom.args[-1])
        if atom.name == "floordiv" and c == d:  # the constant of a numerator in normal form may carry it past the type
            b = min(self.interval(self.poly(atom.args[0]))[1], b + max(d - 1, 0))
        match atom.name:
            case "select":
                return min(a, c), max(b, d)
            case "min":
                return min(a, c), min(b, d)
            case "max":
                return max(a, c), max(b, d)
            case "floordiv" | "truncdiv" | "ceildiv" if d > 0 and c >= 0 and (a >= 0 or atom.name != "truncdiv"):
                sign = -1 if atom.name == "ceildiv" else 1
                corners = [sign * (sign * above // max(below, 1)) for above in (a, b) for below in (c, d)]
                corners += [0] * (c == 0)
                return min(corners), max(corners)
            case "floormod" | "truncmod" if d > 0 and c >= 0 and (a >= 0 or atom.name == "floormod"):
                most = max(d - max(self._term_divisor((atom,), 1), 1), 0)  # a multiple of what divides both sides
                return 0, min(b, most) if a >= 0 else most
            case "and" if a >= 0 or c >= 0:
                return 0, min(high for low, high in ((a, b), (c, d)) if low >= 0)
            case "or" | "xor" if a >= 0 and c >= 0:
                return 0, (1 << max(b, d).bit_length()) - 1
            case "shr" if a >= 0 and c >= 0:
                return 0, b >> min(c, 64)
            case "shl" if a >= 0 and c >= 0 and d < 64:
                return a << c, b << d
        return None

    def _term_divisor(self, monomial: Monomial, factor: int) -> int:
        for atom in monomial:
            if atom in self.divisors:
                factor *= self.divisors[atom]
            elif isinstance(atom, ir.Op) and atom.name in ("min", "max", "select", "floormod") and atom.dtype in SIGNED:
                factor *= math.gcd(*(self.alignment(arg) for arg in atom.args[-2:]))
            elif isinstance(atom, ir.Op) and atom.name == "wrapped":
                factor *= math.gcd(self.alignment(atom.args[0]), 1 << atom.dtype.bits)
        return factor

    def alignment(self, expr: ir.Expr | int) -> int:
        """The largest number known to divide an integer expression; 0 for zero itself."""
        return math.gcd(*(self._term_divisor(monomial, factor) for monomial, factor in self.poly(expr).terms.items()))
