"""Compile a generated program for one target, run it, and compare every tensor with the NumPy reference."""

import ast
import functools
import re
import zlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from fuzzer.comparing import Failure, failure_of, load

import glasstile as gt
from glasstile.api.compiler import _present_chip
from glasstile.runtime.targets import parse_target
from loop_fuzzer.reference import Reference, numpy_dtype

CODES = (
    *("producer", "pipelined", "register-prefetch", "read-ahead", "products-in-flight", "rotated", "ping-pong"),
    *("whole-scores", "rows-skipped", "shared-fence", "warpgroup-stores", "next-tile-early", "arms-merged"),
    *("persistent", "multicast", "heavy-blocks-first", "staged-result", "tma-store", "more-stages", "fewer-stages"),
    *("pairs", "split-k", "alternate-tiles", "scales-by-tma", "halved-product", "im2col", "stream-k"),
    *("sliced-operand", "staggered-output", "evict-first", "unrolled-products"),
    *("rescales-skipped", "short-turns", "filled-last-round"),
)
_POISON = 77
_DEFAULTS = {"SIZES": {}, "SIZES_ON_GPU": {}, "RANGES": {}, "OPTIONS": {}, "SIMULATOR": {}, "TOLERANCE": 0}
_DEFAULTS |= {"L2_BYTES": None}


class Verdict(NamedTuple):
    """`codes` are those of the kernel's remarks. It is `too_large` if its tiles exceed the chip's shared memory."""

    failure: Failure | None = None
    codes: frozenset = frozenset()
    too_large: bool = False


def _settings(source):
    """The constants at the top of the program."""
    given = re.findall(r"^([A-Z0-9_]+) = (.*)", source, re.MULTILINE)
    return _DEFAULTS | {name: ast.literal_eval(value) for name, value in given}


@functools.lru_cache(1)
def _example(source, crowded):
    """The arguments, and what the tensors must hold afterwards. Outputs start poisoned."""
    settings, arrays = _settings(source), {}
    reference = Reference(source, settings["SIZES"] | (settings["SIZES_ON_GPU"] if crowded else {}))
    rng = np.random.default_rng(zlib.crc32(source.encode()))
    for name, (shape, dtype) in reference.tensors.items():
        low, high = settings["RANGES"].get(name, (-2, 2))
        values = np.full(shape, _POISON) if name.startswith("Out") else rng.integers(low, high + 1, shape, np.int16)
        arrays[name] = values.astype(numpy_dtype(dtype))
    arguments = {
        name: array[..., ::2] | array[..., 1::2] << 4 if reference.tensors[name][1] == "uint4" else array
        for name, array in arrays.items()
    }
    expected = reference.run(arrays)
    return arguments, {name: expected[name] if name.startswith(("Out", "Sum")) else arguments[name] for name in arrays}


def _difference(name, found, expected, tolerance):
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    assert np.isfinite(expected).all(), f"the generator wrote a program whose {name} is not finite"
    wrong = np.argwhere(~(abs(found - expected) <= tolerance * (1 + abs(expected))))
    if not len(wrong):
        return None
    first = tuple(wrong[0].tolist())
    return f"{len(wrong)} of {found.size} elements differ: {name}{list(first)} is {found[first]}, not {expected[first]}"


def _with_l2(target, l2_bytes):
    """The target, with a chip whose L2 the compiler takes to be this small. That changes only its cache hints."""
    where = parse_target(target)
    chip = where.chip or _present_chip(where)
    return replace(where, chip=replace(chip, l2_bytes=l2_bytes)) if chip and l2_bytes else where


def compiled(source, target):
    settings, has_ptx = _settings(source), "gfx" not in target and not target.startswith("hip")
    main = load(source if has_ptx else source.replace("HAS_PTX = True", "HAS_PTX = False"))["main"]
    options = {"sim": gt.SimOptions(**settings["SIMULATOR"])} if target.startswith("sim") else {}
    return gt.compile(main, target=_with_l2(target, settings["L2_BYTES"]), pass_configs=settings["OPTIONS"], **options)


def wrong_elements(kernel, source, target):
    """Run the kernel, and describe the first tensor that differs from the reference's. None if all agree."""
    arguments, expected = _example(source, not target.startswith("sim"))
    found, tolerance = {name: array.copy() for name, array in arguments.items()}, _settings(source)["TOLERANCE"]
    kernel(*found.values())
    return next(filter(None, (_difference(name, found[name], expected[name], tolerance) for name in found)), None)


def check(source, target):
    """Run the program on `target`. A schedule that fails the compiler's own check is a failure too."""
    codes = frozenset()
    try:
        kernel = compiled(source, target)
        codes = frozenset(each.code for each in kernel.remarks)
        if detail := wrong_elements(kernel, source, target):
            return Verdict(Failure(target, "wrong result", detail), codes)
    except Exception as error:
        if isinstance(error, gt.CompileError) and error.kind == "shared_memory":
            return Verdict(too_large=True)
        return Verdict(failure_of(target, error), codes)
    for each in kernel.remarks:
        if each.code == "schedule-check-failed":
            return Verdict(Failure(target, each.code, str(each)), codes)
    return Verdict(None, codes)
