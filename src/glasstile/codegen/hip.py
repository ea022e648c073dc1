"""HIP for clang, with no headers and no device libraries."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import ClassVar

from glasstile import ir
from glasstile.codegen.dialect import ACQUIRING, RELEASING, Dialect
from glasstile.codegen.hip_maths import maths_definitions, maths_function
from glasstile.codegen.library import SMALL_FLOATS, TYPES, Library, portable_library
from glasstile.diagnostics import CompileError

# Each macro is left alone if HIP's own headers, which hipcc always includes, have defined it.
_MACROS = {
    "__global__": "__attribute__((global))",
    "__device__": "__attribute__((device))",
    "__host__": "__attribute__((host))",
    "__shared__": "__attribute__((shared))",
    "__forceinline__": "inline __attribute__((always_inline, nodebug))",
    "__align__(n)": "__attribute__((aligned(n)))",
}
PREAMBLE = "\n".join(f"#ifndef {name.split('(')[0]}\n#define {name} {text}\n#endif" for name, text in _MACROS.items())

_DEFINITIONS = (
    "using gt_uint2 = unsigned __attribute__((ext_vector_type(2)));",
    "using gt_uint4 = unsigned __attribute__((ext_vector_type(4)));",
    """
    INLINE unsigned gt_shared_address(const void *at) {
      return (unsigned)(unsigned long long)(const __attribute__((address_space(3))) void *)at;
    }""",
    *(
        f"""
    template <class T> INLINE T gt_fetch_{name}(T *at, decltype(T()) x) {{
      return __hip_atomic_fetch_{name}(at, x, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
    }}"""
        for name in ("add", "max")
    ),
    "INLINE void gt_trap() { __builtin_trap(); }",
    "INLINE int gt_popcount(unsigned x) { return __builtin_popcount(x); }",
    "INLINE int gt_popcount64(unsigned long long x) { return __builtin_popcountll(x); }",
    "INLINE int gt_clz(unsigned x) { return x ? __builtin_clz(x) : 32; }",
    "INLINE int gt_clz64(unsigned long long x) { return x ? __builtin_clzll(x) : 64; }",
    "INLINE float gt_decode_f16(unsigned short bits) { return gt_bitcast<_Float16>(bits); }",
    "INLINE unsigned short gt_encode_f16(float x) { return gt_bitcast<unsigned short>((_Float16)x); }",
    """
    INLINE unsigned short gt_encode_bf16(float x) {
      unsigned bits = gt_bitcast<unsigned>(x);
      return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }""",
    """
    INLINE void gt_barrier() {
      __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
      __builtin_amdgcn_s_barrier();
      __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
    }""",
    """
    INLINE void gt_wave_barrier() {
      __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
      __builtin_amdgcn_wave_barrier();
      __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
    }""",
    """
    // One counter serves all launches, since HIP runs a device's cooperative launches one after another.
    INLINE unsigned *gt_grid_counter() {
      static unsigned counter;
      return &counter;
    }""",
    """
    INLINE unsigned gt_grid_blocks() {
      unsigned blocks = __builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x();
      return blocks * __builtin_amdgcn_grid_size_y() * __builtin_amdgcn_grid_size_z();
    }""",
)
_HALF_OPERATOR = """
    INLINE gt_f16 gt_NAME_f16(gt_f16 a, gt_f16 b) {
      #pragma clang fp contract(off)
      return gt_bitcast<gt_f16>((_Float16)(gt_bitcast<_Float16>(a) SYMBOL gt_bitcast<_Float16>(b)));
    }"""
_HALF_SYMBOLS = {"add": "+", "sub": "-", "mul": "*"}
_MAY_ALIAS = " __attribute__((may_alias))"  # clang, unlike NVRTC, assumes that accesses of two types are apart
_SCOPES = {ir.Scope.SHARED: "workgroup", ir.Scope.GLOBAL: "agent"}


@cache
def _library() -> Library:
    library = portable_library("__builtin_memcpy", _MAY_ALIAS)
    for dtype, name in TYPES.items():
        library.define(f"typedef {name}{_MAY_ALIAS} gt_any_{dtype};")
    for text in (*_DEFINITIONS, *maths_definitions()):
        library.define(text)
    for name, symbol in _HALF_SYMBOLS.items():
        library.define(_HALF_OPERATOR.replace("NAME", name).replace("SYMBOL", symbol))
    return library


class Hip(Dialect):
    thread_index = "__builtin_amdgcn_workitem_id_x()"
    block_indices = tuple(f"__builtin_amdgcn_workgroup_id_{axis}()" for axis in "xyz")  # type: ignore[assignment]
    vectors: ClassVar[dict[int, str]] = {2: "unsigned short", 4: "unsigned", 8: "gt_uint2", 16: "gt_uint4"}

    def preamble(self) -> str:
        return PREAMBLE

    def library(self) -> Library:
        return _library()

    def attributes(self, kernel: ir.Kernel) -> str:
        if kernel.cluster > 1:
            raise CompileError(
                "unsupported", f"{self.chip} has no clusters", kernel.loc, fix="leave `cluster_dims` out"
            )
        return f"__attribute__((amdgpu_flat_work_group_size({kernel.threads}, {kernel.threads})))"

    def function(self, operator: str, dtype: ir.DType) -> str | None:
        if dtype in SMALL_FLOATS:
            return f"gt_{operator}_f16" if dtype == ir.FLOAT16 and operator in _HALF_SYMBOLS else None
        return maths_function(operator, dtype)

    def view_type(self, dtype: ir.DType) -> str:
        return f"gt_any_{dtype}"

    def conversion(self, source: ir.DType, target: ir.DType) -> str | None:
        return None

    def barrier(self, stmt: ir.Barrier, number: str, count: str, threads: int) -> str:
        waiting = ir.as_int(threads if stmt.count is None else stmt.count)
        if stmt.wait and waiting is not None and waiting >= threads:
            return "gt_barrier();"
        if stmt.wait and waiting is not None and waiting <= self.chip.warp_size:
            return "gt_wave_barrier();"
        message = f"{self.chip} has one barrier, and the whole block waits at it"
        raise CompileError(
            "unsupported", message, stmt.loc, fix="let every thread of the block reach `T.sync_threads()`"
        )

    def atomic(self, stmt: ir.Atomic, dtype: ir.DType, pointer: str, values: Sequence[str], result: str) -> str:
        def order(of: str) -> str:
            applies = {"load": ACQUIRING, "store": RELEASING}.get(of)
            if applies is None or stmt.order == "seq_cst":
                return f"__ATOMIC_{stmt.order.upper()}"
            return f"__ATOMIC_{'RELAXED' if stmt.order not in applies else 'ACQUIRE' if of == 'load' else 'RELEASE'}"

        scope = f"__HIP_MEMORY_SCOPE_{_SCOPES[stmt.buffer.scope].upper()}"
        if stmt.op == "cas":  # one that fails is a load
            operands = pointer, f"&{result}", values[1], order("cas"), order("load"), scope
            return f"{result} = {values[0]}; __hip_atomic_compare_exchange_strong({', '.join(operands)});"
        function = stmt.op if stmt.op in ("load", "store", "exchange") else f"fetch_{stmt.op}"
        call = f"__hip_atomic_{function}({', '.join((pointer, *values, order(stmt.op), scope))});"
        return f"{result} = {call}" if result else call
