"""Compile a generated program for one target, run it, and compare its output with the reference's."""

import functools
import random
import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from fuzzer.comparing import Failure, failure_of, load

import glasstile as gt
from integer_fuzzer import reference
from integer_fuzzer.programs import TABLE

_POISON = -77


class Verdict(NamedTuple):
    """It `is_refused` if a divisor or a shift's count happens to fold to a constant that is an error."""

    failure: Failure | None = None
    is_refused: bool = False


def _number(rng, dtype):
    """Any bits, a small number, or one beside an end of the type or a power of two."""
    least, greatest = reference.limits(dtype)
    power = rng.choice((-1, 1)) << rng.randrange(reference.width(dtype))
    choices = (rng.randint(least, greatest), rng.randint(-9, 70), rng.choice((least, greatest, 0, power)))
    return reference.Int(rng.choice(choices) + rng.choice((0, 0, 1, -1)), dtype).number


@functools.lru_cache(1)
def _example(source):
    """The arguments, with the scalars as `(number, dtype)`, and what the output must hold afterwards."""
    rng, size = random.Random(source), int(re.search(r"SIZE = (\d+)", source)[1])

    def array(dtype, count):
        return np.array([_number(rng, dtype) for _ in range(count)], dtype)

    vectors = [array(dtype, size) for dtype in re.findall(r'T.Tensor\(\(n,\), "(\w+)"', source)]
    steps = [rng.choice((-1, 1)) * rng.choice((1 << 28, 10**9, 2**31 - 1)) for _ in range(size)]
    bounds = np.stack([array("int32", size), array("int32", size), np.array(steps, np.int32)], axis=1)
    scalars = [(_number(rng, dtype), dtype) for dtype in re.findall(r"[pr]: T\.(\w+)", source)]
    arguments = [*vectors, array("int32", TABLE), bounds, *scalars]
    expected = np.full((int(re.search(r"Out: T.Tensor\(\((\d+)", source)[1]), size), _POISON, np.int64)
    reference.run(source, [*arguments, expected])
    return [each[0] if isinstance(each, tuple) else each for each in arguments], expected


def _run_printed(main, arguments):
    """Run the HIP source on this machine, where clang's sanitizer ends the process at any undefined behaviour."""
    sys.path.append(str(Path(__file__).parents[2] / "codegen"))
    from printed import run_on_host

    program = gt.compile(main, target="sim:gfx942").variants[0][1].build().program
    tensors, scalars = ([each for each in arguments if np.isscalar(each) == wanted] for wanted in (False, True))
    with tempfile.TemporaryDirectory() as folder:
        run_on_host(program, [*tensors, *scalars, len(tensors[0])], folder)


def check(source, target):
    """Run the program on `target`, or for "host" its printed source."""
    arguments, expected = _example(source)
    found = np.full_like(expected, _POISON)
    try:
        names = load(source)
        if target == "host":
            _run_printed(names["main"], [*arguments, found])
        else:
            gt.compile(names["main"], target=target, check=names["CHECK"])(*arguments, found)
    except Exception as error:
        if isinstance(error, gt.CompileError) and re.search("divides by zero|cannot be shifted", error.message):
            return Verdict(is_refused=True)
        return Verdict(failure_of(target, error))
    if len(wrong := np.argwhere(found != expected)):
        row, i = wrong[0]
        given = [each if np.isscalar(each) else each[i].tolist() for at, each in enumerate(arguments) if at != 3]
        line = re.search(rf"Out\[{row}, i\] = .*", source)[0]
        detail = f"{line}\ngives {found[row, i]}, not {expected[row, i]}, at i = {i}\nA, B, C, Bounds, p, r = {given}"
        return Verdict(Failure(target, "wrong result", detail))
    return Verdict()
