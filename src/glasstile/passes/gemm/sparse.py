"""`T.gemm_sp` on the sparse tensor cores.

It is traced as a loop that expands A, and a dense product that remembers where A came from. Where `mma.sp` fits, both
give way to parallel loops with fixed layouts, for each step along k:

    a[i, k] = kept[i, k];  b[j, k] = B[k, j];  where[i, q] = bits of E      these become ldmatrix, like any such loop
    for each lane of each 16 x 8 tile:  C[four elements] = mma.sp(a, b, C, where)
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_

from glasstile import ir
from glasstile.analysis.groups import Group, Place, rewrite_kernel
from glasstile.diagnostics import remark
from glasstile.isa.chips import Chip
from glasstile.isa.nvidia.sparse_mma import COLUMNS, ROWS, WORDS, SparseMma
from glasstile.layout import Digit, Layout, slot, thread
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.gemm.plan import FP8, has_tensor_core_form
from glasstile.passes.tile_opts.tiles import parallel

_WARP = 32
_GROUP, _QUARTER = thread(8, step=4), thread(4, step=1)  # `g` and `q` of isa/nvidia/sparse_mma.py


def _element(region: ir.Region, transposed: bool, row: ir.Expr, column: ir.Expr) -> ir.Expr:
    *outer, first_row, first_column = region.origin
    down, across = (column, row) if transposed else (row, column)
    return ir.Load(region.buffer, (*outer, first_row + down, first_column + across))


def _word(parts: Sequence[ir.Expr]) -> ir.Expr:
    """Elements in a uint32, the first lowest."""
    bits = parts[0].dtype.bits
    return reduce(
        or_, (ir.cast(ir.bitcast(x, ir.unsigned(bits)), ir.UINT32) << at * bits for at, x in enumerate(parts))
    )


def _warp_grid(gemm: ir.Gemm, group: Group) -> tuple[int, int] | None:
    """The warps along m and along n, such that each has whole tiles."""
    (m, n, _), warps = gemm.mnk, group.count // _WARP
    grids = [(down, warps // down) for down in range(1, warps + 1) if warps % down == 0]
    grids = [(down, across) for down, across in grids if m % (ROWS * down) == 0 and n % (COLUMNS * across) == 0]
    if gemm.policy is not ir.WarpPolicy.SQUARE:
        return max(grids, key=lambda grid: grid[gemm.policy is ir.WarpPolicy.FULL_COL], default=None)
    return min(grids, key=lambda grid: m // grid[0] + 2 * n // grid[1], default=None)  # the elements that a warp loads


def _why_dense(gemm: ir.Gemm, group: Group, chip: Chip) -> str | None:
    a, b = gemm.a.buffer.dtype, gemm.b.buffer.dtype
    if not chip.has("mma") or not has_tensor_core_form(a, b) or (a in FP8 and not chip.has("fp8")):
        return f"{chip} has no sparse product of {a} and {b}"
    if gemm.mnk[2] % (depth := SparseMma(a, b).depth):
        return f"its k is no multiple of {depth}"
    if group.first % _WARP or group.count % _WARP or _warp_grid(gemm, group) is None:
        return f"its result does not divide among the warps in tiles of {ROWS} x {COLUMNS}"
    return None


class _Expansion:
    def __init__(self, gemm: ir.Gemm, group: Group) -> None:
        grid = _warp_grid(gemm, group)
        assert gemm.sparse is not None and grid is not None
        self.gemm, self.group, (self.m, self.n, self.k) = gemm, group, gemm.mnk
        self.kept, self.positions, self.kept_transposed, self.positions_transposed = gemm.sparse
        self.mma = SparseMma(gemm.a.buffer.dtype, gemm.b.buffer.dtype)
        down = [thread(grid[0], step=_WARP), slot(self.m // ROWS // grid[0])]
        across = [thread(grid[1], step=_WARP * grid[0]), slot(self.n // COLUMNS // grid[1])]
        depth, run = self.mma.depth, slot(self.mma.per_word)
        self.a = self._fragment(
            "a", self.mma.a_dtype, (self.m, depth // 2), [*down, slot(2), _GROUP], [slot(2), _QUARTER, run]
        )
        self.b = self._fragment("b", self.mma.b_dtype, (self.n, depth), [*across, _GROUP], [slot(WORDS), _QUARTER, run])
        self.where = self._fragment("positions", ir.UINT32, (self.m // 2, 4), [*down, _GROUP], [_QUARTER])
        self.lanes = self._layout((self.m // 2, self.n // 2), [*down, _GROUP], [*across, _QUARTER])
        self.result = self._layout((self.m, self.n), [*down, slot(2), _GROUP], [*across, _QUARTER, slot(2)])

    def _layout(self, shape: tuple[int, int], *dims: list[Digit]) -> Layout:
        return Layout(shape, dims, self.group.count, self.group.first)

    def _fragment(self, name: str, dtype: ir.DType, shape: tuple[int, int], *dims: list[Digit]) -> ir.Buffer:
        name, layout = f"{self.gemm.c.buffer.name}_{name}", self._layout(shape, *dims)
        return ir.Buffer(name, dtype, shape, ir.Scope.FRAGMENT, layout=layout, loc=self.gemm.loc)

    def _fill(self, fragment: ir.Buffer, value: Callable[[ir.Expr, ir.Expr], ir.Expr]) -> ir.Stmt:
        return parallel(fragment.shape, lambda at: ir.Store(fragment, at, value(*at)), self.gemm.loc, fragment.layout)

    def _position_bits(self, row: ir.Expr, first: ir.Expr, count: int) -> ir.Expr:
        """`count` bits of a row of E, from a multiple of `count` on."""
        width = self.positions.buffer.dtype.bits
        at = (first // width + part for part in range(max(count // width, 1)))
        words = [_element(self.positions, self.positions_transposed, row, each) for each in at]
        if width <= count:
            return _word(words)
        return ir.cast(words[0] >> ir.cast(first % width, words[0].dtype), ir.UINT32) & ir.Const(
            (1 << count) - 1, ir.UINT32
        )

    def _positions_of_lane(self, step: ir.Expr, pair: ir.Expr, quarter: ir.Expr) -> ir.Expr:
        row = pair // 8 * ROWS + pair % 8
        if self.mma.a_dtype.bits == 8:
            return self._position_bits(row + quarter % 2 * 8, step * 64 + quarter // 2 * 32, 32)
        upper, lower = (self._position_bits(row + each, step * 32 + quarter % 2 * 16, 16) for each in (0, 8))
        return upper | lower << 16

    def _multiply(self, at: tuple[ir.Var, ...]) -> ir.Body:
        (i, j), c, each = at, self.gemm.c, self.mma.per_word
        row, quarter = i // 8 * ROWS + i % 8, j % 4

        def word(fragment: ir.Buffer, line: ir.Expr, number: int) -> ir.Expr:
            return _word([ir.Load(fragment, (line, (number * 4 + quarter) * each + part)) for part in range(each)])

        a = [word(self.a, row + number % 2 * 8, number // 2) for number in range(WORDS)]
        b = [word(self.b, j // 4 * COLUMNS + i % 8, number) for number in range(WORDS)]
        old = [_element(c, False, row + number // 2 * 8, j * 2 + number % 2) for number in range(WORDS)]
        new = tuple(ir.Var("sum", self.mma.accumulator) for _ in old)
        inputs = (*a, *b, *(ir.cast(x, self.mma.accumulator) for x in old), ir.Load(self.where, (i, quarter)))
        stores = (ir.Store(c.buffer, x.args, ir.cast(total, c.buffer.dtype)) for x, total in zip(old, new))
        return ir.Call(self.mma, inputs, new), *stores

    def statements(self) -> ir.Body:
        gemm, step, depth = self.gemm, ir.Var("step"), self.mma.depth
        one_step = (
            self._fill(self.a, lambda i, k: _element(self.kept, self.kept_transposed, i, step * (depth // 2) + k)),
            self._fill(self.b, lambda j, k: _element(gemm.b, not gemm.transpose_b, j, step * depth + k)),
            self._fill(self.where, lambda pair, quarter: self._positions_of_lane(step, pair, quarter)),
            parallel(self.lanes.shape, self._multiply, gemm.loc, self.lanes),
        )
        clear = ir.Fill(gemm.c, ir.Const(0, gemm.c.buffer.dtype))
        start = () if gemm.clear is ir.FALSE else (clear if gemm.clear is ir.TRUE else ir.If(gemm.clear, (clear,)),)
        body = (*start, ir.For(step, ir.Const(self.k // depth), one_step, ir.LoopKind.UNROLLED))
        return ir.rewrite(body, lambda each: replace(each, loc=gemm.loc))


@kernel_pass(before={"simplify", "plan_products"})
def use_sparse_tensor_cores(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Multiply the kept half of each sparse operand with `mma.sp`, and drop the loop that would have expanded it."""
    unused: set[ir.Buffer] = set()
    results: dict[ir.Buffer, ir.Buffer] = {}

    def expand(stmt: ir.Stmt, place: Place) -> ir.Body | None:
        if not isinstance(stmt, ir.Gemm) or stmt.sparse is None:
            return None
        if reason := _why_dense(stmt, place.group, context.chip):
            message = f"the sparse operand is expanded, and multiplied as a dense one: {reason}"
            remark("gemm", "dense-for-sparse", message, stmt.loc, slow=True)
            return (replace(stmt, sparse=None),)
        remark("gemm", "sparse-mma", "this product runs on the sparse tensor cores, as `mma.sp`", stmt.loc)
        expansion, c = _Expansion(stmt, place.group), stmt.c.buffer
        unused.add(stmt.a.buffer)
        if c.shape == expansion.result.shape and c.layout is None and c.base is None:
            results.setdefault(c, replace(c, layout=expansion.result))
        return expansion.statements()

    def drop(stmt: ir.Stmt) -> ir.Body:
        return () if isinstance(stmt, ir.Parallel) and ir.roots_written(stmt) & unused else (stmt,)

    if not any(isinstance(stmt, ir.Gemm) and stmt.sparse for stmt in ir.walk(kernel.body)):
        return kernel
    body = rewrite_kernel(kernel, expand).body
    return replace(kernel, body=ir.replace_buffers(ir.rewrite(body, drop), results))
