"""Writes a valid program of integer arithmetic for each seed.

Expressions lean towards the identities that hold only without overflow, such as `x * 4 // 4 == x`, and towards values
whose range the compiler knows. Loop bounds and plain indices are kept apart from that, since they may not overflow.
"""

import random
import re

TYPES = ("int32",) * 8 + ("int64", "int64", "uint32", "uint32", "uint64", "int8", "uint8", "int16", "uint16")
_SMALL = (2, 3, 4, 5, 6, 7, 8, 12, 16, 31, 32, 64, 96, 127, 128, 255, 1000, 1024)
_LARGE = (40000, 65535, 65536, 1 << 20, 1 << 29, 1 << 30, (1 << 30) + 1, 1103515245, 2**31 - 2, 2**31 - 1)
_MASKS = (1, 3, 7, 15, 255, 0xFFFF, 0x3FFFFFFF, 0x7FFFFFFF, 0xFFFFFFFF, -8, -256)
_COMPARISONS = ("<", "<=", "==", "!=", ">", ">=")
TABLE = 37

# `x`, `y` and `z` are expressions, `c` and `d` positive constants, `k` a shift's count and `?` a comparison.
_FORMS = (
    *("x + y", "x - y", "x * y", "x + c", "x - c", "c - x", "x * c", "x * -c", "x * c + y", "-x", "~x", "abs(x)"),
    *("x & y", "x | y", "x ^ y", "x & m", "x & m", "x | c", "x ^ c", "T.popcount(x)", "T.clz(x)"),
    *("x << k", "x >> k", "x << y", "x >> y", "x << (y & 63)", "x >> (y % 40)", "1 << x", "(x << k) >> k"),
    *("(x << (y & 31)) | (x >> (32 - (y & 31)))", "(x >> k) << k", "(x << k) & m"),
    *("x // c", "x % c", "x // -c", "x % -c", "x // q", "x % q", "c // q", "T.truncdiv(x, q)", "T.truncmod(x, q)"),
    *("T.truncdiv(x, c)", "T.truncmod(x, c)", "T.truncdiv(x, -c)", "x // -1", "T.ceildiv(x, -1)"),
    *("T.ceildiv(x, c)", "T.ceildiv(x, -c)", "T.ceildiv(x, q)", "T.ceildiv(x & m, (y & 255) + 1)"),
    *("x * c // c", "(x * c + y) // c", "(x * c + y) % c", "(x + c) // d", "(x - c) // d", "(x - c) % d"),
    *("(x + y) // 2", "(x + c - 1) // c", "x // c * c + x % c", "x % (c * 4) // c", "x // c // d", "x * c % d"),
    *("T.min(x, y)", "T.max(x, y)", "T.min(x, c)", "T.max(x, 0)", "T.max(x + c, x)", "T.min(x * c, x)"),
    *("T.clamp(x, -c, d)", "T.max(0, T.min(c, x))", "T.if_then_else(x ? y, z, x)", "T.if_then_else(x < 0, -x, x)"),
    *("T.cast(x, t)", "T.cast(x, t)", 'T.cast(x * y, "int64")', 'T.cast(x + c, "int64") * d', "T.cast(x ? y, t)"),
)
_CONDITIONS = (
    *("x ? y", "x ? c", "x ? 0", "x + c ? x", "x + y ? x", "x - y ? 0", "x * c ? 0", "x * x ? 0", "abs(x) ? 0"),
    *("x % c == 0", "x * c % c == 0", "(x << k) ? 0", "-x ? 0", "x * c ? y * c", "T.max(0, T.min(c, x)) == c"),
    *("T.max(0, T.min(y, x)) != y", "x ? y and y ? z", "x ? c or not y ? z", "0 <= x < c"),
)


class _Writer:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.checked = rng.random() < 0.8  # else divisors may be zero
        self.types = [rng.choice(TYPES) for _ in "ABC"]
        self.values = ["A[i]", "B[i]", "C[i]", "p", "r", "i", "i"]
        self.lines, self.depth, self.names, self.outputs = [], 0, 0, 0

    def constant(self):
        return self.rng.choice(_SMALL if self.rng.random() < 0.7 else _LARGE)

    def leaf(self, depth):
        rng = self.rng
        if rng.random() < 0.08:
            return f"Table[{self.index(depth)}]"
        return rng.choice(self.values[-3:] if rng.random() < 0.4 else self.values)

    def index(self, depth):
        """Some lie past an edge. A hash ends in an operation that keeps only its low bits."""
        hashed, c = self.expression(min(depth, 1) + 1), self.rng.choice(_SMALL)
        as_word = f'T.cast({hashed}, "int32")'
        positions = (
            f"i - {c}",
            f"i * 3 // {c}",
            f"{c} - i",
            f"block * 16 - {c} + lane",
            "Bounds[i, 0]",
            "lane % 5 - 1",
        )
        return self.rng.choice((f"{as_word} % {TABLE}", f"{as_word} & 63", f"({as_word} >> 5) % 41", *positions))

    def expression(self, depth):
        return self.leaf(depth) if depth <= 0 else f"({self.filled(self.rng.choice(_FORMS), depth)})"

    def filled(self, form, depth):
        rng, parts = self.rng, {}

        def divisor():
            value = self.expression(depth - 2)
            guards = ("({} | 1)", "(({} & 255) + 1)", "T.max({}, 1)", "({} % 7 - 9)")
            return rng.choice(guards if self.checked else ("{}", "({} & 3)", "({} % 3 - 1)", *guards)).format(value)

        makers = {
            **dict.fromkeys("xyz", lambda: self.expression(rng.randrange(depth))),
            **dict.fromkeys("cd", self.constant),
            "k": lambda: rng.choice((1, 2, 4, 7, 8, 16, 24, 28, 30, 31)),
            "m": lambda: rng.choice(_MASKS),
            "q": divisor,
            "t": lambda: repr(rng.choice(TYPES)),
            "?": lambda: rng.choice(_COMPARISONS),
        }

        def part(match):
            if match[0] not in parts or match[0] == "?":
                parts[match[0]] = str(makers[match[0]]())
            return parts[match[0]]

        return re.sub(r"\b[xyzcdkmqt]\b|\?", part, form)

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    def name(self, value):
        self.names += 1
        self.line(f"v{self.names} = {value}")
        self.values.append(f"v{self.names}")

    def output(self, value):
        self.line(f"Out[{self.outputs}, i] = {value}")
        self.outputs += 1

    def nested(self, header, write):
        self.line(header)
        self.depth, values = self.depth + 1, list(self.values)
        write()
        self.depth, self.values = self.depth - 1, values

    def loop_header(self):
        """Bounds anywhere in int32, with few trips between them."""
        rng = self.rng
        start, stop, step = "Bounds[i, 0]", "Bounds[i, 1]", rng.choice((1 << 28, 1 << 29, 10**9, 2**31 - 1))
        wide = (f'T.cast({each}, "int64")' for each in (start, stop))
        bounds = (
            *(f"0, {stop}, {step}", f"{start}, {stop}, {step}", f"{start}, {stop}, -{step}", f"{start}, 0, -{step}"),
            *(f"{start}, {stop}, Bounds[i, 2]", f"-2000000000, {stop}, {step}", f"{', '.join(wide)}, {step}"),
            *(f"{start}, T.min({stop}, {start} | 7)", f"T.ceildiv({stop}, {step})", f"{start} | 3, {start} & -4, -1"),
            *(f"{start} & -8, {start} | 7, 3", f"(T.max({stop}, 1) - 1) // {step} + 1", "lane, 70, 32"),
        )
        return f"range({rng.choice(bounds)})" if rng.random() < 0.7 else f"T.unroll({rng.choice((2, 4, 5))})"

    def loop(self):
        self.names += 1
        total, var = f"total{self.names}", f"j{self.names}"
        self.line(f"{total} = T.alloc_local(1, {self.rng.choice(TYPES)!r})")
        self.line(f"{total}[0] = {self.expression(1)}")
        header = self.loop_header()

        def body():
            self.values += [f"{total}[0]", var if "unroll" in header else f"({var} ^ 1)"]
            updates = (f"{total}[0] * 31 + {self.values[-1]}", f"{total}[0] + {self.constant()}", self.expression(2))
            self.line(f"{total}[0] = {self.rng.choice(updates)}")
            if self.rng.random() < 0.4:
                self.output(self.expression(2))

        self.nested(f"for {var} in {header}:", body)
        self.output(f"{total}[0]")
        self.values.append(f"{total}[0]")

    def branch(self):
        self.nested(f"if {self.filled(self.rng.choice(_CONDITIONS), 2)}:", lambda: self.statements(2))
        if self.rng.random() < 0.5:
            self.nested("else:", lambda: self.statements(1))

    def statements(self, count):
        for _ in range(count):
            kind = self.rng.choices(("name", "output", "branch", "loop"), (4, 3, 2 * (self.depth < 3), 1))[0]
            if kind in ("name", "output"):
                getattr(self, kind)(self.expression(self.rng.randint(1, 3)))
            else:
                getattr(self, kind)()
        self.output(self.expression(2))


def generate(seed):
    """The source of a module with `main`, and with the constants that say how to run it."""
    writer = _Writer(seed)
    rng = writer.rng
    size = rng.choice((32, 50, 64))
    writer.line("i = block * 32 + lane")
    writer.nested("if i < n:", lambda: writer.statements(rng.randint(6, 12)))
    in_parallel = rng.random() < 0.5
    tensors = [f'{name}: T.Tensor((n,), "{dtype}")' for name, dtype in zip("ABC", writer.types)]
    parameters = (
        *tensors,
        f'Table: T.Tensor(({TABLE},), "int32")',
        'Bounds: T.Tensor((n, 3), "int32")',
        "p: T.int32",
        f"r: T.{rng.choice(('int32', 'int64', 'uint32'))}",
        f'Out: T.Tensor(({writer.outputs}, n), "int64")',
    )
    lines = (
        "import glasstile.language as T",
        "",
        f"SIZE = {size}",
        f"CHECK = {writer.checked}",
        f"""n = {rng.choice(("SIZE", 'T.dynamic("n")'))}""",
        "\n\n@T.prim_func\ndef main(",
        *(f"    {each}," for each in parameters),
        "):",
        "    with T.Kernel(T.ceildiv(n, 32), threads=32) as block:",
        "        for lane in T.Parallel(32):" if in_parallel else "        lane = T.get_thread_binding()",
        *(" " * (8 + 4 * in_parallel) + each for each in writer.lines),
    )
    return "\n".join(lines) + "\n"
