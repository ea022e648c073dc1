"""The state of a kernel that is being written: its sizes, tensors and tiles, and the statements around one loop.

A block has a band of rows, `bx`, and a head, `by`. Its loop walks along a third size, a tile at each `step`. Every
input is a small integer, and products are clamped before they feed others, so only exponentials are inexact.
"""

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "int32": 4, "int8": 1, "uint8": 1, "uint4": 1}


def indented(lines):
    return [f"    {line}" for line in lines]


class Tile(NamedTuple):
    """A matrix as a product sees it. If it is `transposed`, its buffer has the dimensions the other way round."""

    name: str
    rows: int
    columns: int
    transposed: bool = False

    @property
    def T(self):
        return Tile(self.name, self.columns, self.rows, not self.transposed)


class Statement(NamedTuple):
    lines: list
    writes: str | None
    is_load: bool = False

    def uses(self, name):
        return name is not None and re.search(rf"\b{name}\b", " ".join(self.lines)) is not None

    def must_follow(self, earlier):
        return self.uses(earlier.writes) or earlier.uses(self.writes)


@dataclass
class Loop:
    """`depth` is how far each step moves, and `loaded_bytes` how much it copies into shared memory."""

    depth: int
    before: list = field(default_factory=list)
    body: list = field(default_factory=list)
    after: list = field(default_factory=list)
    loaded_bytes: int = 0
    stages: int | None = None  # where the family wants that many


class Writer:
    """`oddness` is the chance of each unusual spelling. At 0 the kernel is written as the examples are."""

    def __init__(self, rng, spelling_rng, band, threads, dtype, oddness):
        self.rng, self.band, self.threads, self.dtype, self.oddness = rng, band, threads, dtype, oddness
        self.tensors, self.ranges, self.tiles, self.counts = {}, {}, {}, {}
        self.spelling_rng, self.moved_to_shared = spelling_rng, set()  # for `respelling`
        self.patches, self.converts = 0, 0  # the chances that a load gathers an image's patches, and that it converts
        self.spare = []  # shared tiles of an earlier loop, which a later one may take over
        self.tolerance, self.causal, self.window, self.policy = 0, False, None, ""
        self.loop = Loop(0)

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, *choices):
        return self.rng.choice(choices)

    def spelling(self, plain, *others):
        return self.pick(*others) if self.chance(self.oddness) else plain

    def name(self, stem):
        self.counts[stem] = self.counts.get(stem, -1) + 1
        return f"{stem}{self.counts[stem]}"

    def tensor(self, stem, shape, dtype, values=None):
        """The name says what it starts with: poison for "Out", and else integers in the range `values`."""
        name = self.name(stem)
        self.tensors[name] = shape, dtype
        if values:
            self.ranges[name] = values
        return name

    def tensor_bytes(self, name, sizes):
        shape, dtype = self.tensors[name]
        return math.prod(sizes.get(each, each) for each in shape) * _BYTES[dtype]

    def fragment(self, stem, *shape, dtype="float32"):
        name = self.name(stem)
        self.tiles[name] = ("fragment", shape, dtype)
        return Tile(name, shape[0], shape[-1])

    def shared(self, stem, *shape, dtype=None):
        kind = ("shared", shape, dtype or self.dtype)
        name = next((each for each in self.spare if self.tiles[each] == kind), None)
        if name:
            self.spare.remove(name)
        name = name or self.name(stem)
        self.tiles[name] = kind
        return Tile(name, shape[0], shape[-1])

    def size_bytes(self, name):
        _, shape, dtype = self.tiles[name]
        return math.prod(shape) * _BYTES[dtype]

    def shared_bytes(self):
        return sum(self.size_bytes(name) for name, (scope, *_) in self.tiles.items() if scope == "shared")

    def say(self, writes, *lines):
        """Add a statement to the loop's body."""
        self.loop.body.append(Statement(list(lines), writes and writes.name))

    def parallel(self, tile, *lines):
        shape = self.tiles[tile.name][1]
        return [f"for {', '.join('ij'[: len(shape)])} in T.Parallel({', '.join(map(str, shape))}):", *indented(lines)]

    def assign(self, tile, value):
        """Add `tile[i, j] = value` for every element."""
        at = ", ".join("ij"[: len(self.tiles[tile.name][1])])
        self.say(tile, *self.parallel(tile, f"{tile.name}[{at}] = {value}"))

    def accumulator(self, stem, rows, columns):
        tile = self.fragment(stem, rows, columns, dtype="int32" if self.dtype == "int8" else "float32")
        self.loop.before.append(self.spelling(f"T.clear({tile.name})", f"T.fill({tile.name}, 1)"))
        return tile

    def gemm_line(self, a, b, c, options="", operands=None):
        flags = ", transpose_A=True" * a.transposed + ", transpose_B=True" * b.transposed
        return f"T.gemm({', '.join(operands or (a.name, b.name))}, {c.name}{flags}{self.policy}{options})"

    def gemm(self, a, b, c, fresh=False):
        """Add `c += a @ b`, or with `fresh` `c = a @ b`."""
        assert (a.rows, a.columns, b.columns) == (c.rows, b.rows, c.columns)
        if fresh and self.chance(0.4):
            return self.say(c, self.gemm_line(a, b, c, ", clear_accum=True"))
        if fresh:
            self.say(c, f"T.clear({c.name})")
        in_shared = all(self.tiles[each.name][0] == "shared" for each in (a, b))
        if in_shared and a.columns >= 64 and self.chance(self.oddness / 2):
            half = f"half * {a.columns // 2} : (half + 1) * {a.columns // 2}"
            parts = [f"{each.name}[{half}, :]" if each.transposed else f"{each.name}[:, {half}]" for each in (a, b.T)]
            loop = f"for half in T.{self.pick('unroll', 'unroll', 'serial')}(2):"
            return self.say(c, loop, *indented([self.gemm_line(a, b, c, operands=parts)]))
        return self.say(c, self.gemm_line(a, b, c))

    def operand(self, result, in_shared=False, value=None):
        """A product's result as the operand of another: clamped, or else `value`, in the operands' type."""
        value = value or f"T.clamp({result.name}[i, j], -4, 4)"
        if in_shared or self.chance(self.oddness):
            tile = self.shared("passed", result.rows, result.columns)
        else:
            tile = self.fragment("weight", result.rows, result.columns, dtype=self.dtype)
        if value != f"{result.name}[i, j]" and self.chance(0.5):
            self.assign(tile, value)
            return tile
        if value != f"{result.name}[i, j]":
            self.assign(result, value)
        self.say(tile, f"T.copy({result.name}, {tile.name})")
        return tile
