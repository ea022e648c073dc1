"""The small C functions and types that stand in for headers. A source holds only those that it uses."""

from __future__ import annotations

import re
from textwrap import dedent

from glasstile import ir
from glasstile.codegen import log
from glasstile.codegen.names import IDENTIFIER

TYPES = {
    ir.BOOL: "bool", ir.FLOAT32: "float", ir.FLOAT64: "double",
    ir.INT8: "signed char", ir.INT16: "short", ir.INT32: "int", ir.INT64: "long long",
    ir.UINT8: "unsigned char", ir.UINT16: "unsigned short", ir.UINT32: "unsigned", ir.UINT64: "unsigned long long",
    ir.FLOAT16: "gt_f16", ir.BFLOAT16: "gt_bf16", ir.FLOAT8_E4M3: "gt_e4m3", ir.FLOAT8_E5M2: "gt_e5m2",
    ir.FLOAT8_E4M3_FNUZ: "gt_e4m3fnuz", ir.FLOAT8_E5M2_FNUZ: "gt_e5m2fnuz", ir.FLOAT8_E8M0: "gt_e8m0",
}  # fmt: skip
# The floats that C lacks. Each is a struct of its `bits`, which converts to and from `float`.
SMALL_FLOATS = {dtype: name.removeprefix("gt_") for dtype, name in TYPES.items() if name.startswith("gt_")}
INLINE = "__device__ __forceinline__"
_OWN_NAME = re.compile(r"\bgt_\w+")
_LIBM_NAMES = {"round": "rint", "abs": "fabs", "min": "fmin", "max": "fmax"}


def libm_name(operator: str, dtype: ir.DType) -> str:
    return _LIBM_NAMES.get(operator, operator) + ("f" if dtype == ir.FLOAT32 else "")


class Library:
    """Definitions by name. One depends on the others that its text mentions."""

    def __init__(self) -> None:
        self._definitions: dict[str, str] = {}
        self._for_preludes: dict[str, str] = {}

    def define(self, text: str) -> None:
        """It defines the first `gt_` name that is followed by a bracket, `=` or `;`. `INLINE` is spelt out."""
        name = re.search(r"\b(gt_\w+)(?:\(| \{| =|;)", text)
        assert name is not None
        self._definitions[name[1]] = dedent(text).strip("\n").rstrip().replace("INLINE", INLINE)

    def offer(self, name: str, text: str) -> None:
        """A name from the usual headers, for a prelude that uses it and does not define it."""
        self._for_preludes[name] = text

    def needed_by(self, kernels: str, prelude: str) -> str:
        """The definitions behind these texts, each after those that it uses."""
        mentioned = set(IDENTIFIER.findall(prelude))
        offered = [
            text
            for name, text in self._for_preludes.items()
            if name in mentioned and not re.search(rf"\b(typedef[^;]*|using|struct|class|define)\s+{name}\b", prelude)
        ]
        seen: set[str] = set()
        ordered: list[str] = []

        def visit(text: str) -> None:
            for name in dict.fromkeys(_OWN_NAME.findall(text)):
                if name in self._definitions and name not in seen:
                    seen.add(name)
                    visit(self._definitions[name])
                    ordered.append(self._definitions[name])

        visit(" ".join((*offered, prelude, kernels)))
        return "\n".join((*ordered, *offered))


_PORTABLE = (
    "template <class T> INLINE T gt_min(T a, T b) { return b < a ? b : a; }",
    "template <class T> INLINE T gt_max(T a, T b) { return a < b ? b : a; }",
    # As a choice it would become PTX's `abs`, which `ptx_repairs` must mend, and a user's own nvcc would not.
    """
    template <class T> INLINE T gt_abs(T a) {
      return (T)((a ^ (a >> (8 * sizeof(T) - 1))) + (unsigned long long)(a < 0));
    }""",
    # The integer operators that C leaves undefined for some operands.
    """
    template <class T> INLINE auto gt_unsigned(T a) {
      if constexpr (sizeof(T) == 8) return (unsigned long long)a;
      else return (unsigned)a;
    }""",
    """
    template <class T> INLINE T gt_shl(T a, T count) {
      return gt_unsigned(count) < 8 * sizeof(T) ? (T)(gt_unsigned(a) << count) : (T)0;
    }""",
    """
    template <class T> INLINE T gt_shr(T a, T count) {
      return gt_unsigned(count) < 8 * sizeof(T) ? a >> count : a < 1 && a != 0 ? (T)-1 : (T)0;
    }""",
    """
    // The divisors 0 and -1 are replaced by 1. The quotient is then `a * b`, which wraps, and the remainder 0.
    template <class T> INLINE T gt_divisor(T b) { return b == 0 || (b < 1 && b == (T)-1) ? (T)1 : b; }""",
    "template <class T> INLINE T gt_truncmod(T a, T b) { return a % gt_divisor(b); }",
    """
    template <class T> INLINE T gt_truncdiv(T a, T b) {
      const T quotient = a / gt_divisor(b);
      return b == gt_divisor(b) ? quotient : b == 0 ? (T)0 : (T)(0ULL - a);
    }""",
    """
    template <class T> INLINE T gt_floormod(T a, T b) {
      const T rest = gt_truncmod(a, b);
      return rest != 0 && (rest < 1) != (b < 1) ? rest + b : rest;
    }""",
    """
    template <class T> INLINE T gt_floordiv(T a, T b) {
      const T rest = gt_truncmod(a, b);
      return gt_truncdiv(a, b) - (rest != 0 && (rest < 1) != (b < 1));
    }""",
    """
    template <class T> INLINE T gt_ceildiv(T a, T b) {
      const T rest = gt_truncmod(a, b);
      return gt_truncdiv(a, b) + (rest != 0 && (rest < 1) == (b < 1));
    }""",
    "template <class T> INLINE bool gt_isnan(T a) { return a != a; }",
    """
    template <class To, class From> INLINE To gt_bitcast(From from) {
      To to;
      memcpy(&to, &from, sizeof to);
      return to;
    }""",
    """
    // Toward zero and within [low, high]. A NaN gives 0.
    template <class To, class From> INLINE To gt_saturate(From x, To low, To high) {
      return x != x ? 0 : x <= (From)low ? low : x >= (From)high ? high : (To)x;
    }""",
    "INLINE int gt_clamp(int x, int low, int high) { return x < low ? low : x > high ? high : x; }",
    """
    // Round to odd, after which rounding to a narrower type gives what rounding straight to it would.
    INLINE float gt_odd_float(double x) {
      float nearest = (float)x;
      unsigned bits = gt_bitcast<unsigned>(nearest);
      if (nearest != x && x == x) bits = (bits - (x < 0 ? nearest < x : nearest > x)) | 1;
      return gt_bitcast<float>(bits);
    }""",
    """
    // The same for a 32-bit integer, with no double: a large one keeps its last 8 bits as a single one.
    template <class T> INLINE float gt_odd_word(T x) {
      bool is_small = (unsigned)x + ((T)-1 < 0 ? 1u << 23 : 0u) < 1u << 24;
      return (float)(is_small ? x : (T)(((unsigned)x | (((unsigned)x & 255) + 255)) & ~255u));
    }""",
    """
    // The product of two floats is exact, and `lost` is what rounding the sum left out.
    INLINE float gt_odd_fma(double a, double b, double c) {
      double product = a * b, sum = product + c, part = sum - product, lost = (product - (sum - part)) + (c - part);
      long long bits = gt_bitcast<long long>(sum);
      if (lost < 0 || lost > 0) bits = (bits - ((lost < 0) != (sum < 0))) | 1;
      return gt_odd_float(gt_bitcast<double>(bits));
    }""",
    # Vector accesses. A local array is in registers or, failing that, at any alignment, so it takes `memcpy`.
    """
    template <class V> INLINE void gt_move(void *to, const void *from) {
      typedef V MAY_ALIAS Vector;
      *(Vector *)to = *(const Vector *)from;
    }""",
    """
    template <class V> INLINE void gt_load(void *to, const void *from) {
      V vector;
      gt_move<V>(&vector, from);
      memcpy(to, &vector, sizeof vector);
    }""",
    """
    template <class V> INLINE void gt_store(void *to, const void *from) {
      V vector;
      memcpy(&vector, from, sizeof vector);
      gt_move<V>(to, &vector);
    }""",
    "template <class V> INLINE void gt_copy(void *to, const void *from) { memcpy(to, from, sizeof(V)); }",
    """
    // To nearest even. Beyond the greatest finite value, `Top`, it saturates.
    template <int Mantissa, int Bias, unsigned Top> INLINE unsigned char gt_round_to_fp8(float x) {
      unsigned bits = gt_bitcast<unsigned>(x), size = bits & 0x7fffffff, drop = 23 - Mantissa, code;
      if (size > 0x7f800000) return 0x7f;
      if (size < (128u - Bias) << 23) {  // adding this power of two leaves the subnormal's code in the lowest bits
        unsigned shifter = (128u - Bias + drop) << 23;
        code = gt_bitcast<unsigned>(gt_bitcast<float>(size) + gt_bitcast<float>(shifter)) - shifter;
      } else {
        code = (size - ((127u - Bias) << 23) + (1u << (drop - 1)) - 1 + (size >> drop & 1)) >> drop;
      }
      return (bits >> 24 & 0x80) | (code < Top ? code : Top);
    }""",
    "INLINE unsigned char gt_encode_e4m3(float x) { return gt_round_to_fp8<3, 7, 0x7e>(x); }",
    "INLINE unsigned char gt_encode_e5m2(float x) { return gt_round_to_fp8<2, 15, 0x7b>(x); }",
    """
    INLINE float gt_decode_e4m3(unsigned char bits) {
      return gt_decode_f16((bits & 0x7f) == 0x7f ? 0x7fff : (bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256.0f;
    }""",
    "INLINE float gt_decode_e5m2(unsigned char bits) { return gt_decode_f16(bits << 8); }",
    # An fnuz value is half of what its bits mean in the plain format, but for the codes that are special there.
    """
    template <int Mantissa, int Bias> INLINE unsigned char gt_round_to_fnuz(float x) {
      unsigned char bits = gt_round_to_fp8<Mantissa, Bias, 0x7f>(x);
      return x != x ? 0x80 : bits == 0x80 ? 0 : bits;
    }""",
    "INLINE unsigned char gt_encode_e4m3fnuz(float x) { return gt_round_to_fnuz<3, 8>(x); }",
    "INLINE unsigned char gt_encode_e5m2fnuz(float x) { return gt_round_to_fnuz<2, 16>(x); }",
    """
    INLINE float gt_decode_e4m3fnuz(unsigned char bits) {
      return gt_decode_f16(bits == 0x80 ? 0x7fff : (bits & 0x80) << 8 | (bits & 0x7f) << 7) * 128.0f;
    }""",
    """
    INLINE float gt_decode_e5m2fnuz(unsigned char bits) {
      bool is_large = (bits & 0x7f) >= 0x40;
      return gt_decode_f16(bits == 0x80 ? 0x7fff : (bits - 4 * is_large) << 8) * (is_large ? 1.0f : 0.5f);
    }""",
    """
    // The magnitude, rounded up to a power of two. Code 0 is 2**-127, which is a subnormal float.
    INLINE unsigned char gt_encode_e8m0(float x) {
      unsigned size = gt_bitcast<unsigned>(x) & 0x7fffffff, code = (size + 0x7fffff) >> 23;
      return size > 0x7f800000 ? 0xff : size <= 0x400000 ? 0 : code < 0xfe ? code : 0xfe;
    }""",
    """
    INLINE float gt_decode_e8m0(unsigned char bits) {
      return gt_bitcast<float>((unsigned)bits << 23 | (bits == 0 || bits == 0xff) << 22);
    }""",
    "INLINE float gt_decode_bf16(unsigned short bits) { return gt_bitcast<float>((unsigned)bits << 16); }",
)

_SMALL_FLOAT = """
    struct gt_NAME {
      BITS bits;
      gt_NAME() = default;
      INLINE gt_NAME(float x) : bits(gt_encode_NAME(x)) {}
      INLINE operator float() const { return gt_decode_NAME(bits); }
      static INLINE gt_NAME from_bits(BITS bits) { gt_NAME x; x.bits = bits; return x; }
    };"""


def portable_library(memcpy: str = "memcpy", may_alias: str = "") -> Library:
    """What reads the same in CUDA and HIP. A dialect adds the rest, and replaces what its chip does natively."""
    library = Library()
    for text in (*_PORTABLE, *log.DEFINITIONS):
        library.define(text.replace("memcpy", memcpy).replace(" MAY_ALIAS", may_alias))
    for dtype, name in SMALL_FLOATS.items():
        library.define(_SMALL_FLOAT.replace("NAME", name).replace("BITS", TYPES[ir.unsigned(dtype.bits)]))
    aliases = {f"{dtype}_t": dtype for dtype in TYPES if dtype.is_integer} | {"uint": ir.UINT32, "ushort": ir.UINT16}
    for alias, dtype in (aliases | {"half_t": ir.FLOAT16, "bfloat16_t": ir.BFLOAT16}).items():
        library.offer(alias, f"typedef {TYPES[dtype]} {alias};")
    library.offer("uchar", f"typedef {TYPES[ir.UINT8]} uchar;")
    library.offer("TL_DEVICE", f"#define TL_DEVICE {INLINE}")
    library.offer("TL_DEVICE_NOINLINE", "#define TL_DEVICE_NOINLINE __device__ __attribute__((noinline))")
    return library
