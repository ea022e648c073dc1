"""Maths functions for AMD chips, which without ROCm's device libraries have only what clang expands by itself.

The rest are Taylor series in `double` after the usual range reductions. CDNA runs `double` at the rate of `float`, so
the `float` functions round those results. Each loop has constant bounds and is unrolled into constants.
"""

from __future__ import annotations

import re

from glasstile import ir
from glasstile.codegen.library import libm_name

_BUILT_IN = {"floor", "ceil", "trunc", "round", "abs", "copysign", "min", "max", "fma", "sqrt"}
_BUILT_IN_FOR_FLOAT = {"exp", "exp2", "log", "log2", "log10"}
_FAST = {"exp2": "exp2f(x)", "log2": "logf(x)", "rcp": "rcpf(x)", "sqrt": "sqrtf(x)", "rsqrt": "rsqf(x)"} | {
    name: f"{name}f(__builtin_amdgcn_fractf(x * 0.15915494f))"  # the instruction takes revolutions
    for name in ("sin", "cos")
}
_FAST["tanh"] = "rcpf(1 + __builtin_amdgcn_exp2f(x * 2.88539008f)) * -2 + 1"  # 1 - 2 / (1 + e^2x)


def _bits_of_two_over_pi(words: int) -> str:
    """64 bits at a time, after two words of zeros. Machin's formula gives pi."""
    one = 1 << 64 * (words + 1)

    def inverse_arctangent(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(16 * words))

    bits = 2 * one * one // (16 * inverse_arctangent(5) - 4 * inverse_arctangent(239)) >> 64
    return ", ".join(f"{bits >> 64 * each & (1 << 64) - 1:#x}" for each in reversed(range(words + 2)))


_DOUBLE = """
// e^r - 1, for |r| < 0.35.
INLINE double gt_expm1_small(double r) {
  double sum = 1;
  UNROLL for (int k = 14; k > 1; --k) sum = fma(sum, r * (1.0 / k), 1);
  return sum * r;
}

// e^(x + tail), where the tail is tiny.
INLINE double gt_exp_sum(double x, double tail) {
  if (!(fabs(x) < 800)) return x < 0 ? 0 : x * INF;
  double n = rint(x * 1.4426950408889634);
  return ldexp(1 + gt_expm1_small(fma(-n, LN2, x) + fma(-n, LN2_TAIL, tail)), (int)n);
}

// e^(x * (k + tail)).
INLINE double gt_exp_product(double x, double k, double tail) {
  EXACT
  double product = x * k;
  return gt_exp_sum(product, fma(x, tail, fma(x, k, -product)));
}

INLINE double gt_exp_f64(double x) { return gt_exp_sum(x, 0); }

INLINE double gt_exp2_f64(double x) { return gt_exp_product(x, LN2, LN2_TAIL); }

INLINE double gt_exp10_f64(double x) { return gt_exp_product(x, 2.302585092994046, -2.1707562233822494e-16); }

INLINE double gt_expm1_f64(double x) { return fabs(x) < 0.35 ? gt_expm1_small(x) : gt_exp_f64(x) - 1; }

// The logarithm, and in `tail` what rounding it left out: ln m = 2 atanh((m - 1) / (m + 1)) for the mantissa m.
INLINE double gt_log_sum(double x, double &tail) {
  EXACT
  tail = 0;
  if (!(x > 0 && x < INF)) return x == 0 ? -INF : x < 0 ? NOT_A_NUMBER : x;
  int exponent;
  double m = frexp(x, &exponent);
  if (m < 0.7071067811865476) m *= 2, --exponent;
  double f = m - 1, s = f / (m + 1), s_tail = fma(-s, f, f - 2 * s) / (m + 1), series = 0;
  UNROLL for (int k = 25; k > 1; k -= 2) series = fma(series, s * s, 2.0 / k);
  double whole = exponent * LN2, head = whole + 2 * s;
  double rest = (whole - head + 2 * s) + fma(exponent, LN2_TAIL, fma(exponent, LN2, -whole));
  rest += 2 * s_tail * (1 + s * s) + series * s * s * s;
  tail = head - (head + rest) + rest;
  return head + rest;
}

// ln(x) * (k + k_tail).
INLINE double gt_log_scaled(double x, double k, double k_tail) {
  double tail, head = gt_log_sum(x, tail);
  return fabs(head) < INF ? fma(head, k, fma(head, k_tail, tail * k)) : head;
}

INLINE double gt_log_f64(double x) { double tail; return gt_log_sum(x, tail); }

INLINE double gt_log2_f64(double x) { return gt_log_scaled(x, 1.4426950408889634, 2.0355273740931033e-17); }

INLINE double gt_log10_f64(double x) { return gt_log_scaled(x, 0.4342944819032518, 1.098319650216765e-17); }

INLINE double gt_log1p_f64(double x) {
  double u = 1 + x;
  return u == 1 ? x : gt_log_f64(u) + (u > 0 && u < INF ? (x - (u - 1)) / u : 0);
}

INLINE double gt_pow_f64(double x, double y) {
  if (y == 0 || x == 1 || (x == -1 && fabs(y) == INF)) return 1;
  bool whole = y == trunc(y), odd = whole && y / 2 != trunc(y / 2);
  if (x < 0 && x > -INF && !whole) return NOT_A_NUMBER;
  double tail, head = gt_log_sum(fabs(x), tail), size = gt_exp_product(y, head, tail);
  return odd ? copysign(size, x) : size;
}

// x, less a whole number of quarter turns. A large x is multiplied by just those bits of 2 / pi that matter.
INLINE double gt_reduce_angle(double x, int &quarters) {
  if (!(fabs(x) > 0x1p30 && fabs(x) < INF)) {
    double n = rint(x * 0.6366197723675814);
    quarters = fabs(n) < INF ? (int)n : 0;
    return n == 0 ? x : fma(n, 1.4973849048591698e-33, fma(-n, 6.123233995736766e-17, fma(-n, HALF_PI, x)));
  }
  static constexpr unsigned long long table[] = {TWO_OVER_PI};
  int exponent;
  unsigned long long mantissa = (unsigned long long)ldexp(frexp(fabs(x), &exponent), 53), window[3];
  int first = exponent - 53 - 2 + 128;
  UNROLL for (int k = 0; k < 3; ++k)
    window[k] = table[first / 64 + k] << first % 64 | table[first / 64 + k + 1] >> 1 >> (63 - first % 64);
  unsigned __int128 wide = mantissa, turns = (wide * window[0] << 64) + wide * window[1] + (wide * window[2] >> 64);
  int sign = x < 0 ? -1 : 1;
  quarters = sign * (int)(((turns >> 125) + 1) >> 1);
  turns <<= 2;
  double high = (double)(int)(turns >> 96), middle = (double)(unsigned)(turns >> 64);
  return sign * HALF_PI * (high * 0x1p-32 + middle * 0x1p-64 + (double)(unsigned long long)turns * 0x1p-128);
}

// sin(x + quarters * pi / 2).
INLINE double gt_sine(double x, int quarters) {
  int more;
  double r = gt_reduce_angle(x, more), sum = 1;
  bool cosine = (quarters + more) & 1;
  UNROLL for (int k = 18; k > 0; k -= 2) sum = fma(sum, r * r * (cosine ? -1.0 / (k * k - k) : -1.0 / (k * k + k)), 1);
  return (cosine ? sum : sum * r) * ((quarters + more) & 2 ? -1 : 1);
}

INLINE double gt_sin_f64(double x) { return gt_sine(x, 0); }

INLINE double gt_cos_f64(double x) { return gt_sine(x, 1); }

INLINE double gt_tan_f64(double x) { return gt_sine(x, 0) / gt_sine(x, 1); }

INLINE double gt_atan2_f64(double y, double x) {
  if (x != x || y != y) return x + y;
  double low = fmin(fabs(x), fabs(y)), high = fmax(fabs(x), fabs(y));
  double ratio = low == 0 ? 0 : low == high ? 1 : low / high, sum = 0;
  bool upper = ratio > 0.41421356237309503;
  double t = upper ? (ratio - 1) / (ratio + 1) : ratio;
  UNROLL for (int k = 43; k > 0; k -= 2) sum = fma(sum, -t * t, 1.0 / k);
  double angle = fma(sum, t, upper ? HALF_PI / 2 : 0);
  if (fabs(y) > fabs(x)) angle = HALF_PI - angle;
  return copysign(copysign(1, x) < 0 ? 2 * HALF_PI - angle : angle, y);
}

INLINE double gt_atan_f64(double x) { return gt_atan2_f64(x, 1); }

INLINE double gt_asin_f64(double x) { return gt_atan2_f64(x, sqrt((1 - x) * (1 + x))); }

INLINE double gt_acos_f64(double x) { return gt_atan2_f64(sqrt((1 - x) * (1 + x)), x); }

INLINE double gt_cosh_f64(double x) {
  double root = gt_exp_f64(fabs(x) / 2);
  return root / 2 * root + 0.5 / (root * root);
}

INLINE double gt_sinh_f64(double x) {
  double e = gt_expm1_f64(fabs(x));
  return copysign(fabs(x) > 40 ? gt_cosh_f64(x) : (e + e / (e + 1)) / 2, x);
}

INLINE double gt_tanh_f64(double x) {
  double e = gt_expm1_f64(2 * fabs(x));
  return copysign(fabs(x) > 20 ? 1 : e / (e + 2), x);
}

INLINE double gt_asinh_f64(double x) {
  double a = fabs(x);
  return copysign(a > 0x1p30 ? gt_log_f64(a) + LN2 : gt_log1p_f64(a + a * a / (1 + sqrt(1 + a * a))), x);
}

INLINE double gt_acosh_f64(double x) {
  double t = x - 1;
  return x < 1 ? NOT_A_NUMBER : x > 0x1p30 ? gt_log_f64(x) + LN2 : gt_log1p_f64(t + sqrt(t * (t + 2)));
}

INLINE double gt_atanh_f64(double x) { return copysign(gt_log1p_f64(2 * fabs(x) / (1 - fabs(x))) / 2, x); }

// 2 / sqrt(pi) * x * e^(-x^2) * the sum of (2 x^2)^k / (2k + 1)!!, whose terms are all positive.
template <int Terms> INLINE double gt_erf_series(double x) {
  double square = x * x, sum = 1;
  UNROLL for (int k = Terms; k > 0; --k) sum = fma(sum, square * (2.0 / (2 * k + 1)), 1);
  return 1.1283791670955126 * x * gt_exp_f64(-square) * sum;
}

INLINE double gt_erf_f64(double x) {
  double sum = gt_erf_series<110>(x);
  return fabs(x) > 6 || fabs(sum) > 1 ? copysign(1, x) : sum;
}

INLINE double gt_rsqrt_f64(double x) { return 1 / sqrt(x); }

// Long division, in which each subtraction is exact.
INLINE double gt_fmod_f64(double x, double y) {
  if (!(fabs(x) < INF && fabs(y) > 0)) return NOT_A_NUMBER;
  double rest = fabs(x);
  while (rest >= fabs(y)) {
    int ours, theirs;
    double mantissa = frexp(fabs(y), &theirs);
    if (frexp(rest, &ours) < mantissa) --ours;
    rest -= ldexp(mantissa, ours);
  }
  return copysign(rest, x);
}

INLINE float gt_erf_f32(float x) { return (float)(fabs(x) > 4 ? copysign(1, x) : gt_erf_series<48>(x)); }

INLINE float gt_rsqrt_f32(float x) { return 1 / __builtin_sqrtf(x); }
"""
_WORDS = {
    "LN2": "0.6931471805599453",
    "LN2_TAIL": "2.3190468138462996e-17",
    "HALF_PI": "1.5707963267948966",
    "INF": "__builtin_inf()",
    "NOT_A_NUMBER": '__builtin_nan("")',
    "UNROLL": '_Pragma("unroll")',
    "EXACT": "#pragma clang fp contract(off)",
    **{name: f"__builtin_{name}" for name in ("fma", "fabs", "rint", "trunc", "ldexp", "frexp", "copysign", "sqrt")},
    **{name: f"__builtin_{name}" for name in ("fmin", "fmax")},
}


def maths_function(operator: str, dtype: ir.DType) -> str:
    if operator in ir.FAST_MATH:
        return f"gt_{operator}"
    if operator in _BUILT_IN or (dtype == ir.FLOAT32 and operator in _BUILT_IN_FOR_FLOAT):
        return f"__builtin_{libm_name(operator, dtype)}"
    return f"gt_{operator}_f{dtype.bits}"


def maths_definitions() -> list[str]:
    """Where two define the same name, the later is the better."""
    rounded = [
        *(f"INLINE float gt_{name}_f32(float x) {{ return (float)gt_{name}_f64(x); }}" for name in ir.MATH),
        *(
            f"INLINE float gt_{name}_f32(float x, float y) {{ return (float)gt_{name}_f64(x, y); }}"
            for name in ("pow", "atan2", "fmod")
        ),
    ]
    fast = (
        f"INLINE float gt_fast_{name}(float x) {{ return __builtin_amdgcn_{text}; }}" for name, text in _FAST.items()
    )
    words = _WORDS | {"TWO_OVER_PI": _bits_of_two_over_pi(20)}
    written = re.sub(r"(//.*)|\w+", lambda word: words.get(word[0], word[0]), _DOUBLE)
    return [*rounded, *fast, *written.split("\n\n")]
