"""The text of a program under construction, what is in scope at its end, and random expressions over that."""

import itertools
import random
from contextlib import contextmanager
from typing import NamedTuple

THREADS, COLUMNS, LENGTH = 32, 24, 4
IMPORT = "import glasstile.language as T\n"
MODULUS = 101  # every value that is kept is reduced by it, so nothing overflows


class Place(NamedTuple):
    """Something that holds a number. With a `level` it is Python's own, and can only be assigned at that level."""

    text: str
    level: int | None = None
    function: int = 0  # how many functions lie around its definition
    is_fixed: bool = False


class Writer:
    """`level` counts the run-time blocks and the functions around the next line."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines, self.indent, self.level, self.function = [], 2, 0, 0
        self.serials = itertools.count()
        self.places, self.arrays, self.calls, self.objects = [], [], [], []
        self.in_loop = False  # whether `break` and `continue` may stand here
        self.may_return = False
        self.nonlocals = set()

    def name(self, stem):
        return f"{stem}{next(self.serials)}"

    def line(self, *texts):
        self.lines += ["    " * self.indent + text for text in texts]

    def chance(self, probability):
        return self.random.random() < probability

    def one_of(self, *choices):
        choice = self.random.choice(choices)
        return choice() if callable(choice) else choice

    def add(self, *texts, is_variable=False, is_fixed=False):
        self.places += [Place(text, None if is_variable else self.level, self.function, is_fixed) for text in texts]

    @contextmanager
    def block(self, header, levels=1, in_loop=None, may_return=None):
        """An indented body, whose names end with it."""
        scopes = (self.places, self.arrays, self.calls, self.objects)
        sizes, was_in_loop, could_return = list(map(len, scopes)), self.in_loop, self.may_return
        self.may_return = could_return if may_return is None else may_return
        self.line(header)
        self.indent, self.level = self.indent + 1, self.level + levels
        self.in_loop = was_in_loop if in_loop is None else in_loop
        yield
        self.indent, self.level, self.in_loop = self.indent - 1, self.level - levels, was_in_loop
        self.may_return = could_return
        for scope, size in zip(scopes, sizes):
            del scope[size:]

    def index(self, length):
        return self.one_of(str(self.random.randrange(length)), lambda: f"{self.operand(1)} % {length}")

    def element(self):
        array = self.one_of("A", "Out", *self.arrays, *self.arrays)
        return f"{array}[t, {self.index(6)}]" if array in ("A", "Out") else f"{array}[{self.index(LENGTH)}]"

    def target(self):
        """Something that may be assigned to here."""
        open_ = [each for each in self.places if not each.is_fixed and each.level in (None, self.level)]
        if not open_ or self.chance(0.3):
            return self.element()
        place = self.random.choice(open_)
        if place.text.isidentifier() and place.function < self.function:
            self.nonlocals.add(place.text)
        return place.text

    def operand(self, depth=0):
        if self.chance(0.1):
            return str(self.random.randrange(1, 9))
        if self.places and self.chance(0.65):
            return self.random.choice(self.places).text
        return self.element() if depth < 1 else self.one_of("t", f"A[t, {self.random.randrange(6)}]")

    def condition(self, depth=1):
        a, b = self.expression(depth - 1), self.operand()
        forms = [f"{a} < {b}", f"{a} % 2 == 0", f"{a} % 3", f"not {a} % 3", f"-5 < {a} <= {b}", f"({a} > 2) is True"]
        forms += [f"{a} % 5 in {table}" for table in ("(0, 2)", "{1, 4}", "{0: 1, 3: 1}", "range(2)")]
        if depth and self.chance(0.25):
            parts = self.condition(depth - 1), self.condition(depth - 1)
            return self.one_of("({} and {})", "({} or {})").format(*parts)
        return self.one_of(*forms)

    def call(self, depth):
        name, count = self.random.choice(self.calls)
        return f"{name}({', '.join(self.expression(depth) for _ in range(count))})"

    def expression(self, depth=2):
        """An expression that binds as tightly as a name does."""
        if depth <= 0 or self.chance(0.15):
            return self.operand()
        if self.calls and self.chance(0.25):
            return self.call(depth - 1)
        a, b = self.expression(depth - 1), self.expression(depth - 1)
        return self.one_of(
            *(f"({a} + {b})", f"({a} + {b})", f"({a} - {b})", f"({a} * {b} % {MODULUS})", f"({a} ^ {b})"),
            *(f"min({a}, {b})", f"T.max({a}, {b})", f"abs({a})", f"sum([{a}, {b}])", f"({a} or {b})"),
            *(f"(lambda p, q: p - 2 * q)({a}, {b})", f"Pair({a}, {b}).first", f"[{a}, {b}][0]", f"blend({a}, {b})"),
            *(f"({a} > 0 and {b})", f"({a} or {b} < 0)", f"(any(p > 3 for p in [{a}, {b}]) * 2)"),
            f"{{0: 3, 1: 5}}.get({a} % 3, {b})",
            f"sum(p * q for p, q in zip(({a}, {b}), (1, 2)))",
            lambda: f"({a} if {self.condition(depth - 1)} else {b})",
            lambda: f"exchange({self.random.choice(self.arrays)}, {a})" if self.arrays else b,
        )

    def value(self, depth=2):
        """An expression whose value is small enough to keep."""
        return self.operand() if self.chance(0.3) else f"{self.expression(depth)} % {MODULUS}"
