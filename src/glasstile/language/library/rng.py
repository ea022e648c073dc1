"""Random numbers: Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"), a stream per thread.

The key is the seed. The high half of the counter is the stream's number, and the low half is the place in it, as in
cuRAND. A counter gives four words, which a thread keeps until it has used them.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from glasstile import ir
from glasstile.diagnostics import remark
from glasstile.language.ops import maths
from glasstile.language.ops.branches import Else, If, Then
from glasstile.language.ops.kernel import get_block_binding, get_block_extent
from glasstile.language.ops.memory import allocate
from glasstile.language.tracer.buffers import Variable
from glasstile.language.tracer.tracing import error, here, launch, let
from glasstile.language.tracer.values import Value, to_expr, type_of

_PHILOX = "curandStatePhilox4_32_10_t"
_GENERATORS = (_PHILOX, "curandStateMRG32k3a_t", "curandStateXORWOW_t")
_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


class _Stream(NamedTuple):
    seed: Variable
    number: Variable
    place: Variable
    is_fresh: Variable  # whether `words` are those of `place`
    words: tuple[Variable, ...]


def _named(name: str, value: Any, dtype: str) -> Value:
    return Value(let(name, to_expr(value, dtype)))


def _variable(name: str, dtype: str, value: Any = 0) -> Variable:
    variable = Variable(allocate("variable", (), dtype, "local", stream=True).buffer)
    variable.store(value)
    variable.handle.take_name(f"rng_{name}")
    return variable


def _halves(value: Value) -> tuple[Value, Value]:
    return value.astype("uint32"), (value >> 32).astype("uint32")


def _philox(counter: tuple[Value, ...], key: tuple[Value, ...]) -> tuple[Value, ...]:
    for done in range(_ROUNDS):
        products = (word.astype("uint64") * factor for word, factor in zip(counter[::2], _MULTIPLIERS))
        (low0, high0), (low1, high1) = (_halves(_named("product", each, "uint64")) for each in products)
        key0, key1 = (part + maths.cast(step * done % 2**32, "uint32") for part, step in zip(key, _KEY_STEPS))
        mixed = high1 ^ counter[1] ^ key0, low1, high0 ^ counter[3] ^ key1, low0
        counter = tuple(_named("word", each, "uint32") for each in mixed)
    return counter


def rng_init(seed: Any, seq: Any = None, off: Any = 0, generator: str = _PHILOX) -> None:
    """Start this thread at word `off` of stream `seq`. By default each thread of the grid has a stream of its own."""
    if generator not in _GENERATORS:
        raise error("unsupported", f"there is no generator {generator!r}", f'use "{_PHILOX}"')
    if generator != _PHILOX:
        remark("rng", "other-generator", f"these numbers come from Philox, and not from {generator}", here())
    if seq is None:
        seq = maths.cast(0, "int64")
        for axis in (2, 1, 0):
            seq = seq * get_block_extent(axis) + get_block_binding(axis)
        seq = seq * launch().thread_count + Value(ir.THREAD)
    if any(type_of(each).is_float for each in (seed, seq, off)):
        raise error("type", "a seed, a stream's number and an offset are integers")
    if launch().stream is None:
        key, number, place = (_variable(name, "uint64") for name in ("seed", "stream", "place"))
        words = tuple(_variable(f"word{at}", "uint32") for at in range(4))
        launch().stream = _Stream(key, number, place, _variable("is_fresh", "bool"), words)
    for variable, value in zip(launch().stream, (seed, seq, off, False)):
        variable.store(value)


def rng_rand() -> Value:
    """The next uint32 of this thread's stream."""
    stream = launch().stream
    if stream is None:
        raise error("value", "this kernel has no stream of random numbers yet", "call `T.rng_init(seed)` first")
    with If(stream.is_fresh):
        with Then():
            for word, following in zip(stream.words, stream.words[1:]):
                word.store(following)
        with Else():
            made = _philox((*_halves(stream.place >> 2), *_halves(stream.number)), _halves(stream.seed))
            for at, word in enumerate(stream.words):  # those before the place are left out
                choices = [(stream.place % 4 == skipped, each) for skipped, each in enumerate(made[at:])]
                word.store(sum(test.astype("uint32") * each for test, each in choices))
    stream.place.store(stream.place + 1)
    stream.is_fresh.store(stream.place % 4 != 0)
    return _named("random", stream.words[0], "uint32")


def _uniform(bits: int) -> Value:
    if bits == 32:
        return rng_rand().astype("float32") * 2.0**-32 + 2.0**-33
    whole = rng_rand().astype("uint64") ^ rng_rand().astype("uint64") << 21
    return whole.astype("float64") * 2.0**-53 + 2.0**-54


def rng_rand_float(bit: int = 32, dist: str = "uniform") -> Value:
    """A float of that width: uniform in (0, 1], or from the standard normal distribution."""
    if bit not in (32, 64) or dist not in ("uniform", "normal"):
        raise error("value", f'`bit` is 32 or 64 and `dist` is "uniform" or "normal", not {bit!r} and {dist!r}')
    if dist == "uniform":
        return _uniform(bit)
    return maths.sqrt(-2 * maths.log(_uniform(bit))) * maths.sin(_uniform(bit) * (2 * math.pi))  # Box and Muller
