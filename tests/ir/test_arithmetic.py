"""The simplifier, the intervals and the prover, against plain evaluation of random expressions."""

import random

import numpy as np
import pytest

from glasstile import ir
from glasstile.arith import Facts

X, Y, N = ir.Var("x"), ir.Var("y"), ir.Var("n")
CONSTANTS = (1, 2, 3, 4, 6, 8, 16, 32)


def random_index(rng, depth):
    if not depth:
        return rng.choice([X, Y, N, X, ir.Const(rng.randint(-9, 40))])
    a, b, c = random_index(rng, depth - 1), random_index(rng, rng.randrange(depth)), rng.choice(CONSTANTS)
    forms = [a + b, a - b, a * c + b, a // c, a % c, a // c * c + a % c, a // c % 4 * c + a % c, a ^ b, a & 7, a >> 2]
    forms += [ir.minimum(a, b), ir.maximum(a, b), ir.select(a < b, a, c), ir.op("truncdiv", a, c), a * Y]
    return rng.choice(forms)


@pytest.mark.parametrize("seed", range(8))
def test_what_is_derived_holds_for_every_value(seed):
    rng = random.Random(seed)
    grid = dict(zip((X, Y, N), np.meshgrid(np.arange(64), np.arange(12), np.arange(0, 96, 8))))
    for _ in range(150):
        condition = random_index(rng, 1) <= random_index(rng, 2)
        facts = (
            Facts()
            .given(N >= 0, N < 96, ir.eq(N % 8, 0))
            .ranging((X, 64), (Y, ir.minimum(N // 4, 12)))
            .given(condition)
        )
        possible = (grid[Y] < grid[N] // 4) & ir.evaluate(condition, grid)

        def values(expr, possible=possible):
            return np.broadcast_to(ir.evaluate(expr, grid), possible.shape)[possible]

        expr, other = random_index(rng, 3), random_index(rng, 2)
        for each in (expr, expr < other, ir.eq(expr, other), ~(expr <= other)):
            assert (values(facts.simplify(each)) == values(each)).all(), (each, condition)
        low, high = facts.bounds(expr)
        assert ((low <= values(expr)) & (values(expr) <= high)).all(), (expr, condition)
        divisor = facts.alignment(expr)
        assert not (values(expr) % divisor if divisor else values(expr)).any(), (expr, condition)


def test_a_tile_of_a_divisible_size_needs_no_guard():
    block = ir.Var("block")
    facts = Facts().given(N >= 0, ir.eq(N % 64, 0)).ranging((block, ir.ceildiv(N, 64)), (X, 64))
    assert facts.prove(block * 64 + X < N)
    assert not facts.prove(block * 64 + X + 1 < N)


def test_a_hash_keeps_its_overflow():
    hashed = ir.wrapped(X * 1103515245 + 12345) % 1000
    assert Facts().ranging((X, 128)).simplify(hashed) is hashed


def test_a_minimum_that_bounds_a_loop_can_be_simplified():
    trips = ir.ceildiv(ir.minimum(200, Y * 64 + 64), 64)
    assert Facts().ranging((Y, 4)).ranging((X, trips - 1)).bounds(trips) == (1, 4)
