"""Run a generated program under plain Python, once for each thread, and compare a target's result with that."""

import contextlib
import functools
import zlib
from typing import NamedTuple

import numpy as np
from fuzzer.comparing import Failure, failure_of, load

import glasstile as gt
from python_fuzzer.writer import COLUMNS, IMPORT, THREADS


class Verdict(NamedTuple):
    """A program that `is_refused` got an error at one of its lines, and was one that may get such an error."""

    failure: Failure | None = None
    is_refused: bool = False


class _PlainLanguage:
    """`T` for one thread, with no tracing: a variable is a number, and a local array is a list."""

    serial = unroll = range
    min, max = min, max
    prim_func = macro = staticmethod(lambda function: function)
    Tensor = staticmethod(lambda shape, dtype: None)
    Kernel = staticmethod(lambda blocks, threads: contextlib.nullcontext())
    alloc_var = staticmethod(lambda dtype, value=0: int(value))
    alloc_local = staticmethod(lambda length, dtype: [None] * length)
    if_then_else = staticmethod(lambda condition, a, b: a if condition else b)

    def __init__(self, thread):
        self.get_thread_binding = lambda: thread

    @staticmethod
    def fill(array, value):
        array[:] = [value] * len(array)


@functools.lru_cache(1)
def _example(source):
    """The arguments, and what they hold afterwards. Every column of `Out` starts with values that differ."""
    arguments = np.random.default_rng(zlib.crc32(source.encode())).integers(-9, 10, (2, THREADS, COLUMNS), np.int32)
    expected, code = arguments.astype(object), compile(source.replace(IMPORT, ""), "<plain>", "exec", dont_inherit=True)
    for thread in range(THREADS):
        names = {"T": _PlainLanguage(thread), "__name__": __name__}
        exec(code, names)
        names["main"](*expected)
    return arguments, expected.astype(np.int64)


def check(source, target):
    """Run the program on `target`. It must agree with Python, or be refused at a line if it says that it may be."""
    arguments, expected = _example(source)
    found = [each.copy() for each in arguments]
    try:
        gt.compile(load(source)["main"], target=target)(*found)
    except Exception as error:
        is_refusal = isinstance(error, gt.CompileError) and error.kind not in ("internal", "python")
        if is_refusal and "MAY_BE_REFUSED = True" in source and error.locations[0].text:
            return Verdict(is_refused=True)
        return Verdict(failure_of(target, error))
    for name, got, wanted in zip(("A", "Out"), found, expected):
        for thread, column in np.argwhere(got != wanted)[:1]:
            detail = f"{name}[{thread}, {column}] is {got[thread, column]}, and Python gives {wanted[thread, column]}"
            return Verdict(Failure(target, "wrong result", detail))
    return Verdict()
