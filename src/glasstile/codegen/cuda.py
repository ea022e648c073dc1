"""CUDA C++ for NVRTC, with no headers. Section names refer to the PTX ISA."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache, cached_property
from typing import ClassVar

from glasstile import ir
from glasstile.codegen.dialect import ACQUIRING, RELEASING, Dialect
from glasstile.codegen.library import SMALL_FLOATS, Library, libm_name, portable_library
from glasstile.isa.chips import Chip

_HALF_ARITY = {"add": 2, "sub": 2, "mul": 2, "fma": 3, "min": 2, "max": 2, "neg": 1, "abs": 1}
# Before Hopper the only bfloat16 arithmetic is fma. The constants are 1, -1 and -0.
_BFLOAT16_BY_FMA = {"add": ("0x3f80", "%1, k, %2"), "sub": ("0xbf80", "%2, k, %1"), "mul": ("0x8000", "%1, %2, k")}
_APPROXIMATIONS = {"exp2": "ex2", "log2": "lg2"}
_REGISTERS = {8: "r", 16: "h", 32: "r", 64: "l"}
# The vendor's types, their headers, and the words by which a prelude shows that it expects them.
_VENDOR_TYPES = {
    ir.FLOAT16: ("__half", "cuda_fp16.h", r"cuda_(fp16|bf16|fp8)\.h|\b__half2?\b|\bhalf2?\s*[*&]|\bhalf2\b"),
    ir.BFLOAT16: ("__nv_bfloat16", "cuda_bf16.h", r"cuda_(bf16|fp8)\.h|nv_bfloat16"),
    ir.FLOAT8_E4M3: ("__nv_fp8_e4m3", "cuda_fp8.h", r"cuda_fp8\.h|__nv_fp8"),
    ir.FLOAT8_E5M2: ("__nv_fp8_e5m2", "cuda_fp8.h", r"cuda_fp8\.h|__nv_fp8"),
}

_DEFINITIONS = (
    "struct alignas(64) gt_tensor_map { unsigned long long opaque[16]; };",
    """
    #if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1209  // these serialise a wgmma on undefined registers
    #define gt_accumulator_start() = {}
    #else
    #define gt_accumulator_start()
    #endif
    """,
    "INLINE unsigned gt_shared_address(const void *at) { return (unsigned)__cvta_generic_to_shared(at); }",
    "template <class T> INLINE T gt_fetch_add(T *at, decltype(T()) x) { return atomicAdd(at, x); }",
    "template <class T> INLINE T gt_fetch_max(T *at, decltype(T()) x) { return atomicMax(at, x); }",
    "INLINE unsigned gt_grid_blocks() { return gridDim.x * gridDim.y * gridDim.z; }",
    """
    INLINE void gt_load_evict_first(void *to, const void *from) {
      uint4 words;
      asm("ld.global.cs.nc.v4.b32 {%0, %1, %2, %3}, [%4];"
          : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w) : "l"(__cvta_generic_to_global(from)));
      memcpy(to, &words, sizeof words);
    }""",
    """
    INLINE void gt_load_early_evict_first(void *to, const void *from) {  // ptxas would move `.nc` behind the wait
      uint4 words;
      asm volatile("ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];"
          : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w) : "l"(__cvta_generic_to_global(from)));
      memcpy(to, &words, sizeof words);
    }""",
    "INLINE void gt_trap() { __trap(); }",
    "INLINE int gt_popcount(unsigned x) { return __popc(x); }",
    "INLINE int gt_popcount64(unsigned long long x) { return __popcll(x); }",
    "INLINE int gt_clz(unsigned x) { return __clz(x); }",
    "INLINE int gt_clz64(unsigned long long x) { return __clzll(x); }",
    """
    INLINE float gt_decode_f16(unsigned short bits) {
      float x;
      asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
      return x;
    }""",
    """
    INLINE gt_f16 gt_f16_from_double(double x) {
      gt_f16 h;
      asm("cvt.rn.f16.f64 %0, %1;" : "=h"(h.bits) : "d"(x));
      return h;
    }""",
    """
    // A cooperative launch leaves the address of the grid's own counter in two registers.
    INLINE unsigned *gt_grid_counter() {
      unsigned high, low;
      asm("mov.u32 %0, %%envreg1; mov.u32 %1, %%envreg2;" : "=r"(high), "=r"(low));
      return (unsigned *)((unsigned long long)high << 32 | low) + 1;
    }""",
    """
    // The least compare-and-swap has 16 bits. A change to another byte of the word is no failure.
    INLINE unsigned char gt_compare_and_swap_byte(unsigned char *at, unsigned expected, unsigned wanted) {
      const unsigned skip = (unsigned long long)at % 4;
      unsigned *word = (unsigned *)(at - skip), found = *(volatile unsigned *)word, seen;
      do {
        seen = (found & ~(255u << 8 * skip)) | expected << 8 * skip;
        found = atomicCAS(word, seen, seen ^ (expected ^ wanted) << 8 * skip);
      } while (found != seen && (found >> 8 * skip & 255) == expected);
      return found >> 8 * skip;
    }""",
)
_ENCODE_HALF = """
    INLINE unsigned short gt_encode_NAME(float x) {
      unsigned short bits;
      asm("cvt.rn.NAME.f32 %0, %1;" : "=h"(bits) : "f"(x));
      return bits;
    }"""
_ENCODE_FP8 = """
    INLINE unsigned char gt_encode_NAME(float x) {
      unsigned short pair;
      asm("cvt.rn.satfinite.NAMEx2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0f), "f"(x));
      return pair;
    }"""
_DECODE_E4M3 = """
    INLINE float gt_decode_e4m3(unsigned char bits) {
      unsigned pair;
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)bits));
      return gt_decode_f16(pair);
    }"""


def _half_operator(operator: str, dtype: ir.DType, chip: Chip) -> str:
    """The explicit `.rn` keeps the assembler from fusing a product with a sum."""
    name, arguments = SMALL_FLOATS[dtype], "abc"[: _HALF_ARITY[operator]]
    rounding = ".rn" if operator in ("fma", *_BFLOAT16_BY_FMA) else ""
    text = f"{operator}{rounding}.{name} {', '.join(f'%{each}' for each in range(len(arguments) + 1))};"
    if dtype == ir.BFLOAT16 and operator in _BFLOAT16_BY_FMA and not chip.has("bf16_arithmetic"):
        constant, operands = _BFLOAT16_BY_FMA[operator]
        text = f"{{ .reg .b16 k; mov.b16 k, {constant}; fma.rn.bf16 %0, {operands}; }}"
    inputs = ", ".join(f'"h"({each}.bits)' for each in arguments)
    return f"""
    INLINE gt_{name} gt_{operator}_{name}({", ".join(f"gt_{name} {each}" for each in arguments)}) {{
      gt_{name} result;
      asm("{text}" : "=h"(result.bits) : {inputs});
      return result;
    }}"""


def _whole_store(words: int) -> str:
    operands = ", ".join(f"%{each + 1}" for each in range(words))
    inputs = ", ".join(f'"r"(words[{each}])' for each in range(words))
    return f"""
    INLINE void gt_store_{4 * words}(void *to, const void *from) {{
      unsigned words[{words}];
      memcpy(words, from, sizeof words);
      asm volatile("st.global.v{words}.b32 [%0], {{{operands}}};"
                   :: "l"(__cvta_generic_to_global(to)), {inputs} : "memory");
    }}"""


@cache
def _library(chip: Chip) -> Library:
    library = portable_library()
    for text in (*_DEFINITIONS, _whole_store(2), _whole_store(4)):
        library.define(text)
    for dtype, name in SMALL_FLOATS.items():
        if dtype.bits == 16:
            library.define(_ENCODE_HALF.replace("NAME", name))
            for operator in _HALF_ARITY:
                library.define(_half_operator(operator, dtype, chip))
        elif chip.has("fp8") and dtype in (ir.FLOAT8_E4M3, ir.FLOAT8_E5M2):
            library.define(_ENCODE_FP8.replace("NAME", name))
    if chip.has("fp8"):
        library.define(_DECODE_E4M3)
    for operator in ir.FAST_MATH:
        name = operator.removeprefix("fast_")
        flush = "" if name == "tanh" else ".ftz"  # `tanh` has no such form
        text = f'"{_APPROXIMATIONS.get(name, name)}.approx{flush}.f32 %0, %1;"'
        library.define(f'INLINE float gt_{operator}(float x) {{ asm({text} : "=f"(x) : "f"(x)); return x; }}')
    return library


class Cuda(Dialect):
    thread_index = "threadIdx.x"
    block_indices = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
    vectors: ClassVar[dict[int, str]] = {2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}
    whole_stores: ClassVar[dict[int, str]] = {8: "gt_store_8", 16: "gt_store_16"}

    @cached_property
    def _vendor_types(self) -> dict[ir.DType, tuple[str, str]]:
        code = re.sub(r"//.*|/\*[\s\S]*?\*/", "", self.prelude)
        return {dtype: (name, header) for dtype, (name, header, sign) in _VENDOR_TYPES.items() if re.search(sign, code)}

    def preamble(self) -> str:
        return "\n".join(dict.fromkeys(f"#include <{header}>" for _, header in self._vendor_types.values()))

    def foreign_type(self, dtype: ir.DType) -> str | None:
        return self._vendor_types[dtype][0] if dtype in self._vendor_types else None

    def library(self) -> Library:
        return _library(self.chip)

    def attributes(self, kernel: ir.Kernel) -> str:
        cluster = f" __cluster_dims__({kernel.cluster}, 1, 1)" if kernel.cluster > 1 else ""
        blocks = "" if kernel.lean_registers and kernel.min_blocks == 1 else f", {kernel.min_blocks}"
        return f"__launch_bounds__({kernel.threads}{blocks}){cluster}"

    def function(self, operator: str, dtype: ir.DType) -> str | None:
        if dtype in SMALL_FLOATS:
            return f"gt_{operator}_{SMALL_FLOATS[dtype]}" if dtype.bits == 16 and operator in _HALF_ARITY else None
        return f"gt_{operator}" if operator in ir.FAST_MATH else libm_name(operator, dtype)

    def conversion(self, source: ir.DType, target: ir.DType) -> str | None:
        return _CONVERSIONS.get((source, target))

    def barrier(self, stmt: ir.Barrier, number: str, count: str, threads: int) -> str:
        if stmt.wait and stmt.count is None and number == "0":
            return "__syncthreads();"
        given = (number,) if stmt.wait and stmt.count is None else (number, count)
        places = ", ".join(f"%{each}" for each in range(len(given)))
        operands = ", ".join(f'"n"({each})' if each.isdigit() else f'"r"({each})' for each in given)
        return f'asm volatile("bar.{"sync" if stmt.wait else "arrive"} {places};" : : {operands} : "memory");'

    def atomic(self, stmt: ir.Atomic, dtype: ir.DType, pointer: str, values: Sequence[str], result: str) -> str:
        scope = stmt.buffer.scope
        if stmt.op == "cas" and dtype.bits == 8:
            kind = "sc" if stmt.order == "seq_cst" else "acq_rel"
            fence = f'asm volatile("fence.{kind}.{_reach(scope)};" : : : "memory");'
            swap = f"{result} = gt_compare_and_swap_byte({', '.join((pointer, *values))});"
            return " ".join((*[fence] * (stmt.order in RELEASING), swap, *[fence] * (stmt.order in ACQUIRING)))
        acquire, release = stmt.order in ACQUIRING and stmt.op != "store", stmt.order in RELEASING and stmt.op != "load"
        order = ("relaxed", "acquire", "release", "acq_rel")[acquire + 2 * release]
        if stmt.op in ("load", "store"):
            mnemonic = "ld" if stmt.op == "load" else "st"
        else:
            mnemonic = "atom" if result or acquire or stmt.op in ("exchange", "cas") else "red"
        register = {ir.FLOAT32: "f", ir.FLOAT64: "d"}.get(dtype, _REGISTERS[dtype.bits])
        field = ".bits" if dtype in SMALL_FLOATS else ""
        inputs = [f'"r"(gt_shared_address({pointer}))' if scope is ir.Scope.SHARED else f'"l"({pointer})']
        inputs += [f'"{register}"({"(unsigned)" * (dtype.bits == 8)}{value}{field})' for value in values]
        fence = f"fence.sc.{_reach(scope)}; " if stmt.order == "seq_cst" else ""
        text = f"{fence}{mnemonic}.{order}.{_reach(scope)}.{scope.value}.{_atomic_operation(stmt.op, dtype)}"
        if mnemonic in ("st", "red"):
            return f'asm volatile("{text} [%0], %1;" : : {", ".join(inputs)} : "memory");'
        carrier = {"h": "unsigned short", "r": "unsigned", "l": "unsigned long long", "f": "float", "d": "double"}
        places = ", ".join(("%0", "[%1]", *(f"%{2 + each}" for each in range(len(values)))))
        keep = f" {result}{field} = gt_old;" if result else ""
        asm = f'asm volatile("{text} {places};" : "={register}"(gt_old) : {", ".join(inputs)} : "memory");'
        return f"{{ {carrier[register]} gt_old; {asm}{keep} }}"


def _atomic_operation(operator: str, dtype: ir.DType) -> str:
    """The end of the mnemonic ("atom", "red", "ld" and "st")."""
    if operator in ("load", "store"):
        return f"b{dtype.bits}"
    if dtype.is_float:
        return f"add.noftz.{SMALL_FLOATS[dtype]}" if dtype in SMALL_FLOATS else f"add.f{dtype.bits}"
    if operator in ("min", "max"):
        return f"{operator}.{'s' if dtype.kind == 'int' else 'u'}{dtype.bits}"
    return f"add.u{dtype.bits}" if operator == "add" else f"{operator[:4]}.b{dtype.bits}"


_CONVERSIONS = {
    (ir.FLOAT64, ir.FLOAT16): "gt_f16_from_double",
    (ir.FLOAT32, ir.INT32): "__float2int_rz",
    (ir.FLOAT32, ir.UINT32): "__float2uint_rz",
}


def _reach(scope: ir.Scope) -> str:
    return "cta" if scope is ir.Scope.SHARED else "gpu"
