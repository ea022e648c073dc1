"""Every operator and cast on every type, as printed, against its NumPy meaning."""

import numpy as np
import pytest
from printed import build, program, tensor

from glasstile import ir
from glasstile.isa import scalar

THREADS, BLOCKS = 256, 8
LANES = THREADS * BLOCKS
LANE = ir.BLOCK[0] * THREADS + ir.THREAD
DTYPES = list(ir.DTYPES.values())
BITWISE = {"and", "or", "xor", "not", "shl", "shr", "popcount", "clz"}
DIVISIONS = ("floordiv", "floormod", "truncdiv", "truncmod", "ceildiv")
OF_INTEGERS = {"ceildiv", "udiv", "urem", "wrapped"}
APPROXIMATE = ir.MATH - {"sqrt", "floor", "ceil", "trunc", "round"} | {"pow", "atan2"}
EDGES = [0, -0.0, 1, -1, 0.5, 2.5, -3.5, 2, 3, 448, 464, 465, 57344, 61440, 65520, 2**31, -(2**31), 2**32, 2**63, 2**64]
TIES = [1 + 2.0**-bits + nudge for bits in (3, 4, 8, 11, 24) for nudge in (0, 2**-40, -(2**-40))]


def samples(dtype, rng):
    """Any bits, ordinary magnitudes, and the edges of every type."""
    if dtype == ir.BOOL:
        return rng.random(LANES) < 0.5
    values = rng.integers(0, 256, LANES * dtype.bytes, np.uint8).view(dtype.numpy)
    low, high = ir.finite_range(dtype)
    if dtype.is_float:
        ordinary = rng.standard_normal(LANES // 2) * rng.choice([1e-3, 1, 5, 60], LANES // 2)
        edges = np.array([*EDGES, *TIES, low, high, np.inf, -np.inf, np.nan], np.float64)
    else:
        ordinary = rng.integers(-20, 20, LANES // 2)
        edges = np.array([ir.representable(each, dtype) for each in (low, high, 0, -1, 2**30 + 2**22 + 1)], dtype.numpy)
    values[: LANES // 2] = ordinary.astype(dtype.numpy)
    values[-LANES // 8 :] = rng.choice(edges, LANES // 8).astype(dtype.numpy)
    return rng.permutation(values)


def applications(a, b, c):
    dtype = a.dtype
    found = [ir.cast(a, each) for each in DTYPES if each != dtype] + [ir.select(a < b, a, c)]
    found += [ir.bitcast(a, each) for each in DTYPES if each.bits == dtype.bits and ir.BOOL not in (each, dtype)]
    if dtype == ir.BOOL:
        return [*found, ~a, *(ir.op(name, a, b) for name in ("and", "or", "xor", "min", "max", "add", "lt", "eq"))]
    if dtype == ir.FLOAT8_E8M0:  # its arithmetic is traced in float32
        return found
    if dtype.is_float:
        names = (
            ir.ARITY.keys()
            - BITWISE
            - OF_INTEGERS
            - ir.FAST_MATH
            - {"cast", "bitcast", "select", "floormod", "copysign"}
        )
        constants = [ir.select(a < b, a, ir.Const(each, dtype)) for each in (0.1, -0.0, 1e-40, -np.inf, np.nan, 3e38)]
        found.append(ir.op("copysign", a, ir.select(ir.op("isnan", b), 1, b)))  # a NaN may lose its sign
        return [*found, *constants, *(ir.op(name, *(a, b, c)[: ir.ARITY[name]]) for name in sorted(names))]
    names = BITWISE | ir.COMPARISONS | {"add", "sub", "mul", "neg", "abs", "min", "max", "fma"}
    found += [ir.op(name, *(a, b, c)[: ir.ARITY[name]]) for name in sorted(names)]
    found += [ir.op(name, x, y) for name in DIVISIONS for x in (a, a & 127) for y in (b, b & 7, 8, 7, -4, -1)]
    found += [a << (b & dtype.bits - 1), a >> (b & dtype.bits - 1), ir.wrapped(a * b + c) // 3]
    found += [ir.cast(ir.wrapped(a + 1) > a, dtype), ir.wrapped(a + b << 1) | c & 1]
    found += [
        a - (b - c),
        -(-a + 0),
        (a & 15) // 3,
        (a & 15) - 8 >> 1,
        ((a & 15) - 8) % 3,
        ir.wrapped(a + b << 1) | c & 1,
    ]
    return found + [ir.maximum(a, limit) ^ limit for limit in ir.finite_range(dtype)]


def every_operator(dtype):
    inputs = [tensor(name, dtype, LANES) for name in "abc"]
    exprs = applications(*(ir.Load(each, [LANE]) for each in inputs))
    outputs = [tensor(f"out{at}", expr.dtype, LANES) for at, expr in enumerate(exprs)]
    body = [ir.Store(out, (LANE,), expr) for out, expr in zip(outputs, exprs)]
    return program([*inputs, *outputs], body, THREADS, BLOCKS), exprs


def meaning(expr, arrays):
    if isinstance(expr, ir.Load):
        return arrays["abc".index(expr.buffer.name)]
    if isinstance(expr, ir.Const):
        return np.full(LANES, expr.value, expr.dtype.numpy)
    return scalar.meaning(expr)(*(meaning(arg, arrays) for arg in expr.args))


def allowed_ulps(expr):
    if getattr(expr, "name", "") not in APPROXIMATE:
        return 0
    return {ir.FLOAT32: 8, ir.FLOAT64: 32}.get(expr.dtype, 1)


def differences(expr, got, wanted):
    if not expr.dtype.is_float:
        return got != wanted
    bits = [each.view(f"i{expr.dtype.bytes}").astype(object) for each in (got, wanted)]
    either_zero = (got == wanted) & (getattr(expr, "name", "") in ("min", "max"))
    return ~((abs(bits[0] - bits[1]) <= allowed_ulps(expr)) | (np.isnan(got) & np.isnan(wanted)) | either_zero)


@pytest.mark.parametrize("dtype", DTYPES)
def test_operators_mean_what_numpy_does(run, dtype):
    rng = np.random.default_rng(0)
    kernel, exprs = every_operator(dtype)
    with np.errstate(all="ignore"):
        inputs = [samples(dtype, rng) for _ in "abc"]
        outputs = [samples(expr.dtype, rng) for expr in exprs]
        run(kernel, *inputs, *outputs)
        wrong = []
        for expr, got in zip(exprs, outputs):
            wanted = meaning(expr, inputs)
            for lane in np.flatnonzero(differences(expr, got, wanted))[:2]:
                wrong.append(f"{expr!r} of {[each[lane] for each in inputs]} is {got[lane]}, not {wanted[lane]}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("chip", ["sm_80", "sm_90a", pytest.param("gfx90a", marks=pytest.mark.clang)])
@pytest.mark.parametrize("dtype", [ir.INT8, ir.UINT64, ir.FLOAT8_E4M3, ir.FLOAT16, ir.BFLOAT16, ir.FLOAT64])
def test_operators_build_without_warnings(chip, dtype):
    assert "warning" not in build(every_operator(dtype)[0], chip).log


def fast_maths():
    x, out = tensor("x", ir.FLOAT32, 128), tensor("out", ir.FLOAT32, 128 * len(ir.FAST_MATH))
    values = (ir.op(name, ir.Load(x, [ir.THREAD])) for name in sorted(ir.FAST_MATH))
    return program([x, out], (ir.Store(out, (ir.THREAD + 128 * at,), value) for at, value in enumerate(values)))


def test_fast_maths_is_one_approximate_instruction_each():
    assert build(fast_maths(), "sm_80").assembly.count(".approx.") == len(ir.FAST_MATH)


@pytest.mark.clang
def test_fast_maths_uses_the_hardware_on_amd():
    assembly = build(fast_maths(), "gfx942").assembly
    assert all(f"v_{name}_f32" in assembly for name in ("exp", "log", "rcp", "sqrt", "rsq", "sin", "cos"))
