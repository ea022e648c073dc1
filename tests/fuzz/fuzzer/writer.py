"""The text of a program so far, and the tensors, tiles and counters that its next line may use.

Every value is an integer, and each tile has a limit that its type holds exactly. So the order of a sum does not
matter, and all targets must give equal results.
"""

import itertools
import math
import random
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

TINY, SMALL, MEDIUM, WIDE, HUGE = 4, 100, 2048, 1 << 16, 1 << 23
CAPACITY = {
    "bool": 1,
    **dict.fromkeys(["float8_e4m3fn", "float8_e5m2"], TINY),
    **dict.fromkeys(["int8", "uint8", "bfloat16"], SMALL),
    **dict.fromkeys(["int16", "uint16", "float16"], MEDIUM),
    **dict.fromkeys(["int32", "uint32", "int64", "uint64", "float32", "float64"], HUGE),
}
_USUAL = ["float32"] * 8 + ["float16"] * 4 + ["int32"] * 3 + ["bfloat16"]


def is_signed(dtype):
    return dtype != "bool" and not dtype.startswith("uint")


class Counter(NamedTuple):
    """A variable with `0 <= name < count`."""

    name: str
    count: int


@dataclass(eq=False)
class Tile:
    name: str
    shape: tuple
    dtype: str
    scope: str  # "shared" or "fragment"
    limit: int
    unread: bool = True

    def at(self, indices):
        return f"{self.name}[{', '.join(map(str, indices))}]"

    def takes(self, other):
        """Whether a plain cast of the other's values is exact."""
        return other.limit <= self.limit and (is_signed(self.dtype) or not is_signed(other.dtype))


class Writer(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.params, self.lines, self.allocations = [], [], []
        self.dynamic, self.sizes, self.offsets = [], {}, {}
        self.scopes = [[]]  # the tiles that hold values, by the body in which they got them
        self.blocks, self.loops = [], []
        self.threads = range(128)  # those that run the current line
        self.extents = [16]  # few, so that shapes meet
        self.tidiness = 0.0  # the chance that a tensor is aligned
        self.may_jump = False  # whether all the threads in the innermost loop run the current line
        self._serials = itertools.count()

    def chance(self, probability):
        return self.random() < probability

    def name(self, stem):
        return f"{stem}{next(self._serials)}"

    def line(self, text):
        self.lines.append("    " * (len(self.scopes) - 1) + text)

    @contextmanager
    def nested(self, header, counter=None):
        self.line(header + ":")
        self.scopes.append([])
        self.loops += [counter] * bool(counter)
        start = len(self.lines)
        yield
        self.write_unread()
        if len(self.lines) == start:
            self.line("pass")
        del self.loops[len(self.loops) - bool(counter) :]
        self.scopes.pop()

    def parallel(self, shape, extents=None, hints=""):
        """The header of a parallel loop, and its counters."""
        counters = [Counter(name, extent) for name, extent in zip("ijl", shape)]
        names, extents = ", ".join(each.name for each in counters), ", ".join(map(str, extents or shape))
        return f"for {names} in T.Parallel({extents}{hints})", counters

    def size(self, value):
        """A run-time size."""
        self.dynamic.append(name := self.name("n"))
        self.sizes[name] = value
        return name

    def scalar(self, value):
        self.params.append(f"{(name := self.name('p'))}: T.int32")
        self.sizes[name] = value
        return name

    def dtype(self, limit=TINY, signed=True):
        known = [*CAPACITY] if self.chance(0.4) else _USUAL
        return self.choice([each for each in known if CAPACITY[each] >= limit and (is_signed(each) or not signed)])

    def shape(self, rank=None):
        shape = [self.choice(self.extents) for _ in range(rank or self.choice([1, 1, 2, 2, 2, 2, 2, 3]))]
        while math.prod(shape) > (4096 if len(shape) < 3 else 1500):
            shape[shape.index(max(shape))] = self.choice([1, 2, 3, 4, 8])
        return tuple(shape)

    def tensor(self, stem, shape, dtype):
        """A parameter. The stem says what it holds at first: see `comparing._memory`."""
        name, tidy = self.name(stem), self.chance(self.tidiness)
        shown = [self.size(each) if self.chance(0.15) else each for each in shape]
        kind = f'T.Tensor(({", ".join(map(str, shown))},), "{dtype}")'
        if not tidy and self.chance(0.15):
            order = self.sample(range(len(shape)), len(shape)) if self.chance(0.3) else reversed(range(len(shape)))
            strides, step = [0] * len(shape), self.choice([1, 1, 1, 2])
            for axis in order:
                strides[axis] = self.size(step) if self.chance(0.4) else step
                step = step * shape[axis] + self.choice([0, 1, 8, -step * shape[axis] % 16])
            kind = f'T.StridedTensor(({", ".join(map(str, shown))},), ({", ".join(map(str, strides))},), "{dtype}")'
        if not tidy and self.chance(0.2):
            self.offsets[name] = self.choice([1, 2, 3, 4])
        self.params.append(f"{name}: {kind}")
        return name

    def window(self, stem, shape, dtype, along, apart=()):
        """A box of a new tensor, which may reach past its edges.

        The box moves along each axis with the counter in `along`, if any; each counter in `apart` has its own axis.
        """
        tidy = self.chance(self.tidiness)
        sizes, parts = [], []
        for axis, (extent, counter) in enumerate(zip(shape, along)):
            unit = 16 if tidy and axis == len(shape) - 1 else 1
            shift = self.choice([1, 2, 3, 4, 8, -1, -4]) * unit if self.chance(0.06 if tidy else 0.2) else 0
            size = extent * (counter.count if counter else 1) + max(shift, 0)
            size += self.randint(1 - extent, 3) if self.chance(0.4) else 0
            start = f"{counter.name} * {extent}{f' + {shift}' * bool(shift)}" if counter else str(max(shift, 0))
            if not counter:
                size = max(size, shift + 1)
            sizes.append(-(-max(size, 1) // unit) * unit)
            parts.append((start, extent))
        leading = True
        for counter in apart:
            position = self.randrange(len(sizes)) if self.chance(0.25) else 0
            leading &= position == 0
            sizes.insert(position, counter.count)
            parts.insert(position, (counter.name, None))
        as_point = leading and self.chance(0.5)
        indices = [start if as_point or not extent else f"{start} : {start} + {extent}" for start, extent in parts]
        return f"{self.tensor(stem, sizes, dtype)}[{', '.join(indices)}]"

    def _dealt(self, counters, rank):
        along, apart = [None] * rank, []
        for counter in counters:
            if along[axis := self.randrange(rank)] is None and self.chance(0.7):
                along[axis] = counter
            else:
                apart.append(counter)
        return along, apart

    def input(self, shape, dtype):
        counters = [each for each in (*self.loops, *self.blocks) if self.chance(0.8)]
        return self.window("In", shape, dtype, *self._dealt(counters, len(shape)))

    def output(self, shape, dtype, stem="Out"):
        """No two blocks meet in it, but a block's iterations may."""
        counters = [*self.blocks, *(each for each in self.loops if self.chance(0.8))]
        return self.window(stem, shape, dtype, *self._dealt(counters, len(shape)))

    def allocate(self, shape, dtype, scope=None, limit=None):
        """A tile that the caller is about to write whole."""
        scope = scope or self.choice(["fragment", "fragment", "shared"])
        limit = min(limit or self.choice([TINY, SMALL, SMALL, WIDE]), CAPACITY[dtype])
        tile = Tile(self.name(scope[0]), tuple(shape), dtype, scope, limit)
        self.allocations.append(f'{tile.name} = T.alloc_{scope}({tile.shape}, "{dtype}")')
        return tile

    def hold(self, tile):
        """Say that the tile has just been written."""
        tile.unread = True
        if tile not in self.tiles:
            self.scopes[-1].append(tile)
        return tile

    def load(self, tile):
        dtype = tile.dtype if self.chance(0.8) or not is_signed(tile.dtype) else self.dtype()
        self.line(f"T.copy({self.input(tile.shape, dtype)}, {tile.name}{', disable_tma=True' * self.chance(0.03)})")
        return self.hold(tile)

    @property
    def tiles(self):
        return [tile for scope in self.scopes for tile in scope]

    def existing(self, suits=lambda tile: True):
        """A tile that holds values, most likely a recent one, or `None`."""
        found = [tile for tile in self.tiles if suits(tile)]
        weights = [(position + 1) * (1 + 2 * tile.unread) for position, tile in enumerate(found)]
        return self.choices(found, weights)[0] if found else None

    def source(self, suits=lambda tile: True, shape=None, dtype=None, scope=None, limit=None):
        """A tile to read. If none suits, one with these properties is loaded here."""
        tile = self.existing(suits) if self.chance(0.93) else None
        dtype = dtype or self.dtype(1, signed=False)
        tile = tile or self.load(self.allocate(shape or self.shape(), dtype, scope, limit))
        tile.unread = False
        return tile

    def result(self, shape, limit=1, signed=False, avoid=(), scope=None):
        """A tile to overwrite: a new one, or one whose values have been used."""

        def suits(tile):
            fits = tile.shape == tuple(shape) and tile.limit >= limit and (is_signed(tile.dtype) or not signed)
            return fits and not tile.unread and tile not in avoid and scope in (None, tile.scope)

        tile = self.existing(suits) if self.chance(0.5) else None
        least = max(limit, self.choice([TINY, SMALL, SMALL, WIDE]))
        return tile or self.allocate(shape, self.dtype(limit, signed), scope, least)

    def write_out(self, tile):
        tile.unread = False
        dtype = self.dtype(tile.limit, is_signed(tile.dtype)) if self.chance(0.2) else tile.dtype
        self.line(f"T.copy({tile.name}, {self.output(tile.shape, dtype)})")

    def write_unread(self):
        for tile in self.scopes[-1]:
            if tile.unread:
                self.write_out(tile)
