"""The instructions that each statement becomes, allowing for what the device compiler hoists, shares and folds."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from glasstile import ir
from glasstile.analysis.cost import instructions
from glasstile.isa.amd.mfma import Mfma
from glasstile.isa.nvidia import block_scale, scaled_tcgen05, tcgen05, wgmma
from glasstile.isa.nvidia.cluster import SumAcrossCluster
from glasstile.isa.nvidia.ptx import Ptx
from glasstile.isa.nvidia.ptx.syntax import parse
from glasstile.isa.nvidia.sparse_mma import SparseMma
from glasstile.tools.predict.values import Dependences, Name

_MMA = re.compile(r"\bmma\.sync\S*?\.m(\d+)n(\d+)k(\d+)\.row\.col\.\w+\.([a-z]+\d+)")
_SPECIAL_OPCODES = ("ex2", "lg2", "rcp", "rsqrt", "sqrt", "sin", "cos", "tanh")
_HALF_RATE = (
    "min",
    "max",
    "select",
    "lt",
    "le",
    "eq",
    "ne",
    "and",
    "or",
    "xor",
    "shl",
    "shr",
    "cast",
    "cvt",
    "prmt",
    "lop3",
)
TCGEN05_SPEEDUP = 2
_SCATTERED_PASSES = 16  # of an access to local memory whose lanes have different indices, and so different lines
_ITEM_BYTES = {"f64": 32, "tf32": 4, "f16": 2, "bf16": 2}  # float64 runs at a sixteenth of the rate of 16 bits


@dataclass
class Count:
    """Of one execution by one thread.

    half_rate   Those of the `issued` that take two cycles of their pipe: comparisons, choices, bits and conversions.
    excess      The instructions that accurate functions, float64 and integer division take beyond one each.
    multiplies  Multiply-adds on the tensor cores, by its whole warp, as if of 16-bit operands.
    local       The passes over L1 of its warp's accesses to local arrays.

    `remote_bytes` go to or from the shared memory of other blocks.
    """

    issued: float = 0
    special: float = 0
    excess: float = 0
    multiplies: float = 0
    local: float = 0
    half_rate: float = 0
    remote_bytes: float = 0


def _of_call(call: ir.Call) -> Count:
    match instruction := call.instruction:
        case scaled_tcgen05.ScaledMma(n=n):
            return Count(2, multiplies=tcgen05.LANES * n * wgmma.DEPTH_BYTES / 2 / TCGEN05_SPEEDUP)
        case tcgen05.Mma(kind, _, paired) if shape := tcgen05.Product.decode(
            kind, ir.as_int(call.inputs[3]) or 0, paired
        ):
            return Count(2, multiplies=min(shape.m, tcgen05.LANES) * shape.n * wgmma.DEPTH_BYTES / 2 / TCGEN05_SPEEDUP)
        case wgmma.Wgmma():
            return Count(2, multiplies=wgmma.ROWS // 4 * instruction.columns * wgmma.DEPTH_BYTES / 2)
        case SparseMma() | block_scale.ScaledMma():
            return Count(1, multiplies=16 * 8 * 16)
        case Mfma():
            return Count(1, multiplies=16 * 16 * instruction.depth * instruction.dtype.bytes / 2)
        case Ptx() if form := _MMA.search(instruction.text):
            return Count(1, multiplies=math.prod(map(int, form.groups()[:3])) * _ITEM_BYTES.get(form[4], 1) / 2)
        case Ptx():
            opcodes = [each.opcode.partition(".")[0] for each in parse(instruction.text).statements]
            issued, special = sum(each != "mov" for each in opcodes), sum(each in _SPECIAL_OPCODES for each in opcodes)
            return Count(issued, special, half_rate=sum(each in _HALF_RATE for each in opcodes))
        case SumAcrossCluster(blocks=blocks, count=count):
            return Count(count * (5 * blocks - 3), remote_bytes=16 * count * blocks)
    return Count(not isinstance(instruction, wgmma.PinRegisters))


def _is_in_registers(node: ir.Expr) -> bool:
    return isinstance(node, ir.Element | ir.Registers) and node.buffer.scope is ir.Scope.LOCAL


def _computed(stmt: ir.Stmt, seen: set[ir.Expr]) -> list[ir.Expr]:
    """Return the nodes that a statement computes. The indices of registers are not among them."""
    roots = [] if isinstance(stmt, ir.Assume) else ir.expressions(stmt)
    if isinstance(stmt, ir.Store):
        roots = [ir.Address(stmt.buffer, stmt.indices), stmt.value]
    return ir.subexpressions(*roots, within=lambda node: node not in seen and not _is_in_registers(node))


class Counts(dict[ir.Stmt, Count]):
    """The count of each statement of a kernel, without those nested in it.

    `in_memory` has the local arrays that cannot be registers, each with the first statement that is the cause.
    """

    def __init__(self, kernel: ir.Kernel, dependences: Dependences, has_local_memory: bool) -> None:
        self._dependences = dependences
        self._unrolled = {stmt.var for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.For) and stmt.unroll}
        self.in_memory: dict[ir.Buffer, ir.Stmt] = {}
        for stmt in ir.walk(kernel.body) if has_local_memory else ():
            for effect in ir.own_effects(stmt):
                if effect.buffer.scope is ir.Scope.LOCAL and not all(map(self._is_constant, effect.origin or ())):
                    self.in_memory.setdefault(effect.buffer.root, stmt)
        self._count(kernel.body, (), set())

    def _is_constant(self, expr: ir.Expr) -> bool:
        """Whether unrolling makes it so."""
        return all(name in self._unrolled for name in self._dependences.inputs(expr))

    def _count(self, body: ir.Body, loops: tuple[tuple[ir.For, set[Name]], ...], seen: set[ir.Expr]) -> None:
        for stmt in body:
            count = self[stmt] = _of_call(stmt) if isinstance(stmt, ir.Call) else Count()
            nodes = _computed(stmt, seen)
            factors = {arg for node in nodes if getattr(node, "name", "") in ("add", "sub") for arg in node.args[:2]}
            for node in nodes:
                if isinstance(node, ir.Op) and not (node.name == "mul" and node in factors):
                    issued, special = instructions(node)
                    share = self._share(node, loops) if issued else 0
                    count.issued += share * issued
                    count.special += share * special
                    count.half_rate += share * (node.name in _HALF_RATE)
                    count.excess += share * (issued - 1) * (issued > 3 or node.dtype == ir.FLOAT64)
            seen = seen | {node for node in nodes if not node.buffers}
            for effect in (each for each in ir.own_effects(stmt) if each.buffer.root in self.in_memory):
                is_scattered = any(self._dependences.varies(x) or x.buffers for x in effect.origin or ())
                count.local += _SCATTERED_PASSES if is_scattered else 1
                count.issued += 1
            inner = loops
            if isinstance(stmt, ir.For):
                inner += ((stmt, {stmt.var, *ir.roots_written(stmt)}),)
            for nested in ir.bodies(stmt):
                self._count(nested, inner, seen)

    def _share(self, node: ir.Op, loops: Sequence[tuple[ir.For, set[Name]]]) -> float:
        """Return how often `node` is computed for each execution of its statement."""
        if self._is_constant(node):
            return 0
        names, share = self._dependences.of(node), 1.0
        is_offset = node.name in ir.POLYNOMIAL and not node.dtype.is_float and not node.buffers
        for loop, changing in loops:
            if names.isdisjoint(changing) or (is_offset and loop.unroll):  # such an offset is an immediate
                share /= max(ir.as_int(loop.extent) or 16, 1)
        return share
