"""Generated chains of launches, which start early and reuse each other's buffers, against NumPy."""

import random

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T

WIDTH, ROWS, MODULUS = 512, 64, 251  # the weights are just large enough to be prefetched
Vectors, Weights = T.Tensor((3, WIDTH), "int32"), T.Tensor((ROWS, WIDTH), "int32")


def steps_of(seed):
    """Each is its kind, the row that it reads, the row that it writes, and where it places hints by hand."""
    rng = random.Random(seed)
    kinds = "product", "product", "reverse", "loop", "leaves", "update", "staged"
    hints = "", "", "", "trigger", "sync"
    return [(rng.choice(kinds), *rng.sample(range(3), 2), rng.choice(hints)) for _ in range(rng.randint(2, 5))]


@T.macro
def launch(X, W, kind, source, result, hint):
    with T.Kernel(8, threads=128) as block:
        if hint == "trigger":
            T.pdl_trigger()
        if hint == "sync":
            T.pdl_sync()
        if kind == "product":
            terms, sums = T.alloc_fragment((8, WIDTH), "int32"), T.alloc_fragment((8,), "int32")
            x = T.alloc_fragment((WIDTH,), "int32")
            T.copy(X[source, :], x)
            T.copy(W[block * 8, 0], terms)
            for i, j in T.Parallel(8, WIDTH):
                terms[i, j] *= x[j]
            T.reduce_sum(terms, sums, dim=1)
            for i in T.Parallel(8):
                X[result, block * 8 + i] = sums[i] % MODULUS
        elif kind == "staged":
            tile = T.alloc_shared((16, WIDTH), "int32")
            T.copy(W[block // 2 * 16, 0], tile)
            for j in T.Parallel(64):
                X[result, block * 64 + j] = tile[X[source, block * 64 + j] % 16, j]
        elif kind == "update":
            for j in T.Parallel(64):
                W[0, block * 64 + j] = X[source, block * 64 + j]
        elif kind == "loop":
            for _ in T.serial(X[source, 0] % 3):
                for j in T.Parallel(64):
                    X[result, block * 64 + j] += 1
        elif kind == "reverse" or block % 2 == 0:
            for j in T.Parallel(64):
                X[result, block * 64 + j] = X[source, WIDTH - 1 - block * 64 - j]


def apply(x, w, kind, source, result, _):
    if kind == "product":
        x[result, :ROWS] = w @ x[source] % MODULUS
    elif kind == "staged":
        x[result] = w[np.arange(WIDTH) // 128 * 16 + x[source] % 16, np.arange(WIDTH) % 64]
    elif kind == "update":
        w[0] = x[source]
    elif kind == "loop":
        x[result] += x[source, 0] % 3
    else:
        x[result] = np.where((kind == "reverse") | (np.arange(WIDTH) // 64 % 2 == 0), x[source, ::-1], x[result])


def check(seed, target):
    """Return the codes of the remarks."""
    steps = steps_of(seed)

    @T.prim_func
    def chain(X: Vectors, W: Weights):
        if seed % 2:
            T.annotate_constant(W)
        for step in steps:
            launch(X, W, *step)

    x, w = (np.random.default_rng(seed).integers(0, MODULUS, (rows, WIDTH), np.int32) for rows in (3, ROWS))
    found = x.copy(), w.copy()
    kernel = gt.compile(chain, target=target)
    kernel(*found)
    for step in steps:
        apply(x, w, *step)
    assert (found[0] == x).all() and (found[1] == w).all(), f"seed {seed}: {steps}"
    return {each.code for each in kernel.remarks}


@pytest.mark.parametrize("first", [0, 8])
def test_generated_chains_agree_with_numpy(hopper, first):
    met = set().union(*(check(seed, hopper) for seed in range(first, first + 8)))
    assert {"early-loads", "early-prefetch", "small-carveout"} <= met
