"""A product as warp-wide instructions, `mma.sync` or MFMA, which take all their operands from registers."""

from __future__ import annotations

from typing import Any

from glasstile import ir
from glasstile.analysis.groups import Place
from glasstile.diagnostics import remark
from glasstile.isa.chips import Chip
from glasstile.isa.nvidia.block_scale import kind_of, scale_row
from glasstile.isa.nvidia.mma import load_matrices
from glasstile.layout import Layout
from glasstile.layout.memory import CHUNK_BYTES
from glasstile.passes.gemm.operands import CORE_ROWS, Operand
from glasstile.passes.gemm.plan import Piece, Tiling, tf32_bits
from glasstile.passes.gemm.registers import Held, loop, padding_zeroed, words_of, zeroed
from glasstile.passes.gemm.scales import scale_word

_MOST_MATRICES = 4  # in one ldmatrix


class _Feed:
    """Brings one operand into registers, a step of k at a time. A fragment is there already."""

    def __init__(self, gemm: ir.Gemm, axis: int, registers: Held, place: Place, chip: Chip) -> None:
        self.tiling: Tiling = gemm.plan.tiling
        self.axis, self.facts, self.chip = axis, place.facts, chip
        self.operand = Operand.both(gemm)[axis]
        self.piece: Piece = (self.tiling.atom.a, self.tiling.atom.b)[axis]
        self.depth = self.tiling.atom.mnk[2]
        fragment: Layout | None = (gemm.plan.a, gemm.plan.b)[axis]
        self.is_fragment = fragment is not None
        self.layout = fragment or self.tiling.operand(axis, self.depth)
        self.slots = registers[self.operand.buffer] if fragment else self._local("step", self.piece.dtype)
        self.words = words_of(self.slots)
        if not self.is_fragment and (reason := self._why_single_elements()):
            message = f"{self.operand.name} (`{self.operand.buffer.name}`) is read one element at a time: {reason}"
            remark("gemm", "no-ldmatrix", message, gemm.loc, slow=True)

    def _local(self, suffix: str, dtype: ir.DType) -> ir.Buffer:
        return ir.Buffer(f"{self.operand.buffer.name}_{suffix}", dtype, (self.layout.slots,), ir.Scope.LOCAL)

    @property
    def _run(self) -> int:
        """How many neighbours along k a thread holds."""
        last = self.piece.layout.dims[1][-1]
        return last.extent if last.step is None else 1

    @property
    def _uses_ldmatrix(self) -> bool:
        operand, item_bytes = self.operand, self.operand.dtype.bytes
        return (
            self.chip.has("ldmatrix")
            and operand.dtype == self.piece.dtype
            and (item_bytes <= 4 if operand.k_major else item_bytes == 2 and operand.shape[0] % CORE_ROWS == 0)
            and operand.has_aligned_runs(CHUNK_BYTES, self.facts)
        )

    @property
    def _uses_vectors(self) -> bool:
        run_bytes = self._run * self.operand.dtype.bytes
        return self._run > 1 and self.operand.k_major and self.operand.has_aligned_runs(run_bytes, self.facts)

    def _why_single_elements(self) -> str | None:
        if self._uses_ldmatrix or self._uses_vectors:
            return None
        if not self.operand.k_major and not (self.chip.has("ldmatrix") and self.operand.dtype.bytes == 2):
            return f"k is not its last dimension, and {self.chip} has no load that transposes {self.operand.dtype}"
        return None if self._run == 1 and self.operand.dtype.bytes >= 4 else "its rows are not aligned runs of 16 bytes"

    def _clamped(self, across: Any, width: int = 1) -> ir.Expr:
        """Padding along m or n reads the last real rows again. It only reaches the result's padding."""
        extent = self.layout.shape[0]
        return ir.minimum(across, extent - width) if self.layout.padded_shape[0] > extent else across

    def _by_matrices(self, k: ir.Expr) -> ir.Body:
        """Matrices are loaded in the order in which the instruction takes them, so no register has to move."""
        order, packed = self.piece.order, 4 // self.piece.dtype.bytes
        lanes, size = self.tiling.atom.threads, len(order)
        matrix, row = ir.THREAD % lanes // CORE_ROWS, ir.THREAD % CORE_ROWS

        def load(first: Any, pieces: int) -> ir.Body:
            # `order` permutes the bits of a word's index.
            within = sum(matrix // (1 << bit) % 2 * order[1 << bit] for bit in range(size.bit_length() - 1))
            word = (first + matrix // size % pieces) * size + within
            across, along = self.layout.coordinates(ir.THREAD // lanes * lanes, word * packed)
            if self.operand.k_major:
                indices = self.operand.at(self._clamped(across + row), k + along)
            else:
                indices = self.operand.at(self._clamped(across, CORE_ROWS), k + along + row)
            words = ir.Registers(self.words, first * size, [each * size + at for each in range(pieces) for at in order])
            instruction = load_matrices(pieces * size, not self.operand.k_major)
            return (ir.Call(instruction, (ir.Address(self.operand.buffer, indices),), (words,)),)

        together = _MOST_MATRICES // size
        whole, rest = divmod(self.tiling.repeats[self.axis], together)
        return *loop("piece", whole, lambda at: load(at * together, together)), *(
            load(whole * together, rest) if rest else ()
        )

    def _by_vectors(self, k: ir.Expr) -> ir.Body:
        run, operand = self._run, self.operand
        raw = self.slots if operand.dtype == self.piece.dtype else self._local("raw", operand.dtype)

        def move(index: ir.Expr) -> ir.Body:
            across, along = self.layout.coordinates(ir.THREAD, index * run)
            source = ir.Address(operand.buffer, operand.at(self._clamped(across), k + along))
            return (ir.Move(ir.Address(raw, (index * run,)), source, run),)

        def convert(slot: ir.Expr) -> ir.Body:
            return (ir.Store(self.slots, (slot,), ir.cast(ir.Load(raw, (slot,)), self.piece.dtype)),)

        moves = loop("run", self.layout.slots // run, move)
        return moves if raw is self.slots else (*moves, *loop("slot", self.layout.slots, convert))

    def _by_elements(self, k: ir.Expr, depth: int) -> ir.Body:
        def load(slot: ir.Expr) -> ir.Body:
            across, along = self.layout.coordinates(ir.THREAD, slot)
            element = ir.Load(self.operand.buffer, self.operand.at(self._clamped(across), k + along))
            present = along < depth if depth < self.depth else ir.TRUE
            value = ir.select(present, ir.cast(element, self.piece.dtype), ir.Const(0, self.piece.dtype))
            return (ir.Store(self.slots, (slot,), value),)

        return loop("slot", self.layout.slots, load)

    def prepare(self) -> ir.Body:
        return padding_zeroed(self.slots, self.layout) if self.is_fragment else ()

    def load(self, step: ir.Expr, depth: int) -> ir.Body:
        """One step, of which `depth` columns exist. The rest are zeros."""
        k = step * self.depth
        if self.is_fragment:
            return ()
        if depth == self.depth and self._uses_ldmatrix:
            return self._by_matrices(k)
        return self._by_vectors(k) if depth == self.depth and self._uses_vectors else self._by_elements(k, depth)

    def inputs(self, index: ir.Expr, step: ir.Expr) -> tuple[ir.Expr, ...]:
        words = self.piece.registers(self.words, self.layout, index, step if self.is_fragment else 0)
        if self.tiling.atom.kind == "mfma" and self.piece.dtype == ir.FLOAT32:  # which would use all the bits
            return tuple(tf32_bits(ir.Load(self.words, (words.base + offset,))) for offset in words.offsets)
        return (words,)

    def scales(self, gemm: ir.Gemm, index: ir.Expr, step: ir.Expr) -> ir.Expr:
        """The register with this lane's scales for one instruction."""
        kind, lanes, layout = kind_of(gemm), self.tiling.atom.threads, self.tiling.operand(self.axis, self.depth)
        first, _ = layout.coordinates(ir.THREAD // lanes * lanes, index * self.piece.layout.slots)
        row, scales = self._clamped(first + scale_row(self.axis, ir.THREAD % lanes)), gemm.operand_scales[self.axis]
        return scale_word(scales, kind.block, kind.scales, layout.shape[0], row, step * kind.depth)


def warp_product(gemm: ir.Gemm, registers: Held, place: Place, chip: Chip) -> ir.Body:
    tiling: Tiling = gemm.plan.tiling
    atom, sums = tiling.atom, registers[gemm.c.buffer]
    a, b = (_Feed(gemm, axis, registers, place, chip) for axis in range(2))

    def multiply(step: ir.Expr, depth: int) -> ir.Body:
        def call(row: ir.Expr, column: ir.Expr) -> ir.Body:
            assert atom.instruction is not None
            left, right = a.inputs(row, step), b.inputs(column, step)
            inputs = right + left if atom.kind == "mfma" else left + right
            if gemm.scales:
                inputs += a.scales(gemm, row, step), b.scales(gemm, column, step)
            return (ir.Call(atom.instruction, inputs, (atom.c.registers(sums, gemm.plan.c, row, column),)),)

        down, across = tiling.repeats
        calls = loop("n", across, lambda column: loop("m", down, lambda row: call(row, column)))
        return *a.load(step, depth), *b.load(step, depth), *calls

    steps, rest = divmod(gemm.mnk[2], atom.mnk[2])
    return (
        *zeroed(sums, gemm.clear),
        *(() if gemm.clear is ir.TRUE else padding_zeroed(sums, gemm.plan.c)),
        *a.prepare(),
        *b.prepare(),
        *loop("k", steps, lambda step: multiply(step, atom.mnk[2]), ir.LoopKind.UNROLLED),
        *(multiply(ir.Const(steps), rest) if rest else ()),
    )
