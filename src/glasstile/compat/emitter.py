"""TileLang's helper for writing a product out as `mma.sync` instructions, in per-thread code.

A warp works on 16 x 16 tiles of the result. Each tile is two instructions, side by side, and a thread's array holds
the tiles one after another, each in the order of the instruction's registers (PTX ISA, "Matrix Fragments for
mma.m16n8k16" and its neighbours).
"""

from __future__ import annotations

from typing import Any

import glasstile.language as T
from glasstile.diagnostics import remark
from glasstile.language.tracer.absent import lacking
from glasstile.language.tracer.tracing import error, here

_WARP, _TILE, _HALF_TILE, _REGISTER_BITS = 32, 16, 8, 32
_TYPES = {"float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8", "uint8", "float32", "int32"}


class TensorCoreIntrinEmitter:
    M_DIM = n_dim = micro_size_x = micro_size_y = _TILE
    WARP_SIZE = _WARP
    local_size_out = _TILE * _TILE // _WARP
    __getattr__ = lacking({r"\w*mma\w*|\w*tcgen0?5\w*|\w+_(binding|index_map)": "use `T.gemm` on fragments"})

    def __init__(
        self,
        a_dtype: Any = "float16",
        b_dtype: Any = "float16",
        accum_dtype: Any = "float16",
        a_transposed: bool = False,
        b_transposed: bool = False,
        block_row_warps: int = 2,
        block_col_warps: int = 2,
        warp_row_tiles: int = _TILE,
        warp_col_tiles: int = _TILE,
        chunk: int = _TILE,
        reduce_k: int = 1,
        num_elems_per_byte: int = 1,
        is_m_first: bool = False,
        thread_var: Any = None,
    ) -> None:
        self.a_dtype, self.b_dtype, self.accum_dtype = map(T.dtype, (a_dtype, b_dtype, accum_dtype))
        if not {self.a_dtype, self.b_dtype, self.accum_dtype} <= _TYPES or num_elems_per_byte != 1:
            raise error("unsupported", f"no `mma.sync` multiplies {a_dtype} by {b_dtype} here", "use `T.gemm`")
        if warp_row_tiles % _TILE or warp_col_tiles % _TILE:
            raise error("shape", f"a warp's tile of {warp_row_tiles} x {warp_col_tiles} is not made of 16 x 16 tiles")
        self.a_transposed, self.b_transposed, self.is_m_first = a_transposed, b_transposed, is_m_first
        self.thread_var = thread_var
        self.block_row_warps, self.block_col_warps = block_row_warps, block_col_warps
        self.warp_row_tiles, self.warp_col_tiles, self.chunk = warp_row_tiles, warp_col_tiles, chunk
        self.warp_rows, self.warp_cols = warp_row_tiles // _TILE, warp_col_tiles // _TILE
        self.mma_num_inst_m, self.mma_num_inst_n = self.warp_rows, self.warp_cols
        self.threads = _WARP * block_row_warps * block_col_warps * reduce_k
        self._per_register = _REGISTER_BITS // self.a_dtype.bits
        self.micro_size_k = self.k_dim = 8 * self._per_register
        self.mma_prefix, self.reduce_k, self.num_elems_per_byte = f"m16n8k{self.k_dim}", reduce_k, num_elems_per_byte
        self.local_size_a = self.local_size_b = 4 * self._per_register

    def get_thread_binding(self) -> Any:
        """The thread's number among those that share the product."""
        return T.get_thread_binding() if self.thread_var is None else self.thread_var

    def _lane_place(self) -> tuple[Any, Any]:
        """A lane's row within eight, and its position among the four lanes that share that row."""
        return divmod(self.get_thread_binding() % _WARP, 4)

    def _warp_place(self) -> tuple[Any, Any]:
        warp, rows, columns = self.get_thread_binding() // _WARP, self.block_row_warps, self.block_col_warps
        return (warp // columns % rows, warp % columns) if self.is_m_first else (warp % rows, warp // rows % columns)

    @T.macro
    def _load(self, array: Any, matrix: Any, is_a: bool, k_first: bool, ki: Any, rk: Any) -> None:
        """A thread's part of A or B, four registers for each tile. `line` is a row of A or a column of B."""
        tiles, each = self.warp_rows if is_a else self.warp_cols, self._per_register
        group, quarter = self._lane_place()
        for register in T.unroll(4 * tiles):
            lower, later = (register % 2, register // 2 % 2)[:: 1 if is_a else -1]
            line = (self._warp_place()[not is_a] * tiles + register // 4) * _TILE + lower * _HALF_TILE + group
            k = rk * self.chunk + ki * self.micro_size_k + (later * 4 + quarter) * each
            for part in T.vectorized(each):
                array[register * each + part] = matrix[k + part, line] if k_first else matrix[line, k + part]

    def ldmatrix_a(self, A_local_buf: Any, A_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        self._load(A_local_buf, A_shared_buf, True, self.a_transposed, ki, rk)

    def ldmatrix_b(self, B_local_buf: Any, B_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        self._load(B_local_buf, B_shared_buf, False, not self.b_transposed, ki, rk)

    def _multiply(self, a_array: Any, b_array: Any, c_array: Any, row: Any, half: Any) -> None:
        """One instruction: a row of tiles, and a column of half tiles."""
        a, b = row * self.local_size_a, half * (self.local_size_b // 2)
        c, types = row * self.warp_cols * self.local_size_out + half * 4, (self.a_dtype, self.b_dtype, self.accum_dtype)
        T.ptx_mma(self.accum_dtype, self.mma_prefix, "row", "col", *types, a_array, a, b_array, b, c_array, c)

    def mma_atom(
        self, A_local_buf: Any, B_local_buf: Any, C_local_buf: Any, inst_m_idx: Any, inst_n_idx: Any, k_inner: Any = 0
    ) -> None:
        """One 16 x 16 tile of the result. The arrays hold one step along k, so `k_inner` chooses nothing."""
        message = "these operands are loaded without `ldmatrix`; `T.gemm` is faster"
        remark("gemm", "no-ldmatrix", message, here(), slow=True)
        for half in range(2):
            self._multiply(A_local_buf, B_local_buf, C_local_buf, inst_m_idx, 2 * inst_n_idx + half)

    @T.macro
    def mma(self, A_local_buf: Any, B_local_buf: Any, C_local_buf: Any, k_inner: Any = 0) -> None:
        for row in T.unroll(self.warp_rows):
            for column in T.unroll(self.warp_cols):
                self.mma_atom(A_local_buf, B_local_buf, C_local_buf, row, column)

    @T.macro
    def stmatrix(self, C_local_buf: Any, C_buf: Any, pid_m: Any = None, pid_n: Any = None) -> None:
        """Into a matrix, or into a buffer of 16 x 16 tiles. `pid_m` and `pid_n` place the block in a whole tensor."""
        (warp_m, warp_n), (group, quarter) = self._warp_place(), self._lane_place()
        if pid_m is not None and pid_n is not None:
            warp_m, warp_n = pid_m * self.block_row_warps + warp_m, pid_n * self.block_col_warps + warp_n
        for pair in T.unroll(self.warp_rows * self.warp_cols * 4):
            row, column, right, lower = T.index_to_coordinates(pair, (self.warp_rows, self.warp_cols, 2, 2))
            m, n = warp_m * self.warp_rows + row, warp_n * self.warp_cols + column
            for part in T.vectorized(2):
                i, j = lower * _HALF_TILE + group, right * _HALF_TILE + quarter * 2 + part
                place = (m * _TILE + i, n * _TILE + j) if len(C_buf.shape) == 2 else (m, n, i, j)
                C_buf[place] = C_local_buf[pair * 2 + part]
