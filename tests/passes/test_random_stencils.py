"""Random stencils against NumPy: taps, strides, boundary rules, masks, types, tilings and spellings.

`python tests/passes/test_random_stencils.py TARGET FIRST COUNT` runs more of them.
"""

import random
import sys

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T

RULES = {
    "zero": lambda at, size, lib: at,
    "clamp": lambda at, size, lib: lib.maximum(lib.minimum(at, size - 1), 0),
    "wrap": lambda at, size, lib: at % size,
}
MASKS = {
    "none": lambda r, c, tap, centre: True,
    "causal": lambda r, c, tap, centre: r + tap >= 2,
    "band": lambda r, c, tap, centre: c < r * 5 + 3,
    "comb": lambda r, c, tap, centre: (c + tap) % 3 != 0,
    "data": lambda r, c, tap, centre: centre > -3,
}


class Tiles:
    minimum, maximum = staticmethod(T.min), staticmethod(T.max)


class Stencil:
    def __init__(self, seed):
        pick = random.Random(seed).choice
        self.dtype = pick(["float16", "float32", "int8", "int32", "float64"])
        self.height, self.width = pick([1, 9, 16]), pick([64, 67, 130, 136, 300, 515])
        self.tile, self.threads = (pick([1, 3, 4, 16]), pick([24, 64, 128, 256, 520])), pick([32, 64, 96, 128])
        self.count, self.step = pick([1, 2, 3, 5, 9]), pick([(0, 1), (1, 0), (1, 1), (0, -1), (0, 2), (2, 0), (0, 8)])
        self.starts = [(pick([-2, -1, 0, 0, 1]), pick([-9, -3, -1, 0, 0, 1, 4])) for _ in range(pick([1, 1, 2, 3]))]
        self.stride, self.shift = (pick([1, 1, 1, 2]), pick([1, 1, 1, 2, 3])), pick([0, 0, 0, 1, 4])
        self.rule, self.mask, self.stored = pick(["zero", *RULES]), pick(["none", *MASKS]), pick(["none", *MASKS])
        self.spelling, self.is_dynamic = pick(["inside", "outside", "unrolled"]), pick([False, False, True])

    def at(self, r, c, start, tap, sizes, lib):
        indices = zip((r, c), self.stride, start, self.step, sizes)
        return [
            RULES[self.rule](x * stride + first + tap * step, size, lib) for x, stride, first, step, size in indices
        ]

    def program(self):
        shape = (T.dynamic("height"), T.dynamic("width")) if self.is_dynamic else (self.height, self.width)
        (rows, columns), dtype, mask, stored = self.tile, self.dtype, MASKS[self.mask], MASKS[self.stored]

        def term(X, W, r, c, tap):
            values = (T.cast(X[tuple(self.at(r, c, each, tap, shape, Tiles))], "float32") for each in self.starts)
            return sum(values) * T.cast(W[c, tap], "float32")

        @T.prim_func
        def main(X: T.Tensor(shape, dtype), W: T.Tensor((self.width, self.count), dtype), Y: T.Tensor(shape, dtype)):
            with T.Kernel(T.ceildiv(shape[1], columns), T.ceildiv(shape[0], rows), threads=self.threads) as (x, y):
                if self.spelling == "inside":
                    for i, j in T.Parallel(rows, columns):
                        r, c, running = y * rows + i, x * columns + j, T.alloc_var("float32", init=0)
                        for tap in T.serial(self.count):
                            if mask(r, c, tap, X[r, c]):
                                running += term(X, W, r, c, tap)
                        if stored(r, c, 0, X[r, c]):
                            Y[r, c + self.shift] = running
                else:
                    total = T.alloc_fragment(self.tile, "float32")
                    T.clear(total)
                    for tap in T.serial(self.count) if self.spelling == "outside" else list(range(self.count)):
                        for i, j in T.Parallel(rows, columns):
                            r, c = y * rows + i, x * columns + j
                            total[i, j] += T.if_then_else(mask(r, c, tap, X[r, c]), term(X, W, r, c, tap), 0)
                    for i, j in T.Parallel(rows, columns):
                        r, c = y * rows + i, x * columns + j
                        if stored(r, c, 0, X[r, c]):
                            Y[r, c + self.shift] = total[i, j]

        return main

    def expected(self, x, w, y):
        (r, c), total = np.indices(x.shape), np.zeros(x.shape)
        for tap in range(self.count):
            for start in self.starts:
                a, b = self.at(r, c, start, tap, x.shape, np)
                exists = (a >= 0) & (a < self.height) & (b >= 0) & (b < self.width)
                value = x[a % self.height, b % self.width] * w[c, tap].astype(float)
                total += value * (exists & MASKS[self.mask](r, c, tap, x))
        chosen = MASKS[self.stored](r, c, 0, x) & (c + self.shift < self.width)
        result = y.copy()
        result[r[chosen], c[chosen] + self.shift] = total[chosen]
        return result


def check(seed, target):
    stencil, rng = Stencil(seed), np.random.default_rng(seed)
    x = rng.integers(-3, 4, (stencil.height, stencil.width)).astype(stencil.dtype)
    w = rng.integers(-1, 2, (stencil.width, stencil.count)).astype(stencil.dtype)
    y = np.full_like(x, 99)
    expected = stencil.expected(x, w, y)
    gt.compile(stencil.program(), target=target)(x, w, y)
    np.testing.assert_array_equal(y, expected, err_msg=str(vars(stencil)))


@pytest.mark.parametrize("seed", range(6))
def test_a_random_stencil(seed):
    check(seed, ("sim:sm_90a", "sim:sm_80", "sim:gfx942")[seed % 3])


if __name__ == "__main__":
    first, count = map(int, sys.argv[2:])
    for seed in range(first, first + count):
        check(seed, sys.argv[1])
    print(f"{count} stencils agree")
