"""Turns the warp operations of `isa.warp` into a chip's own instructions, and refuses those that the chip lacks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cache

from glasstile import ir
from glasstile.diagnostics import CompileError
from glasstile.isa import warp
from glasstile.isa.amd import warp as amd
from glasstile.isa.chips import CHIPS, Chip
from glasstile.isa.extern import ExternCall
from glasstile.isa.machine import Asm
from glasstile.isa.nvidia.ptx import Ptx
from glasstile.passes.context import Context, kernel_pass

_ptx = cache(Ptx)


def _bits(value: ir.Expr) -> ir.Expr:
    """The value's bits as a uint32, or a uint64 if they need one."""
    if value.dtype != ir.BOOL:
        value = ir.bitcast(value, ir.unsigned(value.dtype.bits))
    return ir.cast(value, ir.unsigned(max(value.dtype.bits, 32)))


class _Expansion(ABC):
    """The statements that replace one call. A mask has one bit for each lane of the chip's warp."""

    def __init__(self, call: ir.Call, chip: Chip, threads: int) -> None:
        self.call, self.lanes, self.threads = call, chip.warp_size, threads
        self.whole_warp = ir.Const(-1, ir.unsigned(self.lanes))
        self.lane = ir.THREAD % self.lanes
        is_split = isinstance(call.instruction, warp.Shuffle | warp.WarpReduce)
        self.span = (is_split and call.instruction.lanes) or self.lanes  # type: ignore[attr-defined]
        self.body: list[ir.Stmt] = []

    @abstractmethod
    def shuffle_word(self, mode: str, width: int, word: ir.Expr, lane: ir.Expr, mask: ir.Expr) -> ir.Expr: ...

    @abstractmethod
    def vote(self, mode: str, holds: ir.Expr, mask: ir.Expr) -> ir.Expr: ...

    @abstractmethod
    def match(self, mode: str, bits: ir.Expr, mask: ir.Expr) -> ir.Expr: ...

    @abstractmethod
    def active_mask(self) -> ir.Expr: ...

    @abstractmethod
    def synchronize(self, mask: ir.Expr) -> None: ...

    @abstractmethod
    def dot_bytes(self, signed: tuple[bool, bool], a: ir.Expr, b: ir.Expr, total: ir.Expr) -> ir.Expr: ...

    def let(self, name: str, value: ir.Expr) -> ir.Expr:
        if not value.args:
            return value
        var = ir.Var(name, value.dtype)
        self.body.append(ir.Let(var, value, loc=self.call.loc))
        return var

    def emit(self, instruction: ir.Instruction, name: str, dtype: ir.DType, *inputs: ir.Expr) -> ir.Expr:
        var = ir.Var(name, dtype)
        self.body.append(ir.Call(instruction, inputs, (var,), loc=self.call.loc))
        return var

    def mask(self, position: int) -> ir.Expr:
        """The mask in that input, or the whole warp, without the lanes that a block's short last warp lacks."""
        given = self.call.inputs[position:]
        mask = ir.cast(given[0], self.whole_warp.dtype) if given else self.whole_warp
        if self.span < self.lanes:
            first = ir.cast(self.lane & -self.span, mask.dtype)
            each = mask << first if given and given[0].dtype.bits <= self.span else mask
            mask = each & ir.Const((1 << self.span) - 1, mask.dtype) << first
        whole_warps, rest = divmod(self.threads, self.lanes)
        if rest:
            short = ir.Const((1 << rest) - 1, mask.dtype)
            mask &= ir.select(whole_warps * self.lanes > ir.THREAD, self.whole_warp, short) if whole_warps else short
        return self.let("mask", mask)

    def shuffle(self, mode: str, width: int, value: ir.Expr, lane: ir.Expr, mask: ir.Expr) -> ir.Expr:
        """Lanes exchange 32 bits at a time."""
        bits, lane = _bits(value), ir.cast(lane, ir.INT32)
        if bits.dtype.bits == 64:
            low, high = (self.shuffle_word(mode, width, ir.cast(bits >> n, ir.UINT32), lane, mask) for n in (0, 32))
            moved = ir.cast(high, ir.UINT64) << 32 | low
        else:
            moved = self.shuffle_word(mode, width, bits, lane, mask)
        if value.dtype == ir.BOOL:
            return ir.ne(moved, 0)
        return ir.bitcast(ir.cast(moved, ir.unsigned(value.dtype.bits)), value.dtype)

    def reduce(self, op: str, value: ir.Expr, mask: ir.Expr) -> ir.Expr:
        """Runs of lanes that agree on their total double in length. Any member of the next run can speak for it."""
        value = self.let("total", value)
        for run in (1 << level for level in range(self.span.bit_length() - 1)):
            if len(self.call.inputs) == 1 and self.threads % self.span == 0:
                total = ir.op(op, value, self.shuffle("xor", self.lanes, value, ir.Const(run), mask))
            else:
                first = (self.lane ^ run) & -run
                neighbours = self.let("neighbours", mask & ir.Const((1 << run) - 1, mask.dtype) << first)
                highest = self.lanes - 1 - ir.cast(ir.op("clz", neighbours), ir.INT32)
                other = self.shuffle(
                    "index", self.lanes, value, ir.select(ir.ne(neighbours, 0), highest, self.lane), mask
                )
                total = ir.select(ir.ne(neighbours, 0), ir.op(op, value, other), value)
            value = self.let("total", total)
        return value

    def result(self) -> ir.Expr | None:
        inputs = self.call.inputs
        match self.call.instruction:
            case warp.Shuffle(mode, width):
                if width and width > self.lanes:
                    message = f"a shuffle cannot span {width} lanes: this chip's warp has {self.lanes}"
                    raise CompileError(
                        "shuffle_width", message, self.call.loc, fix="leave `width` out for a whole warp"
                    )
                return self.shuffle(mode, width or self.span, inputs[0], inputs[1], self.mask(2))
            case warp.Vote(mode):
                return self.vote(mode, inputs[0], self.mask(1))
            case warp.Match(mode):
                return self.match(mode, _bits(inputs[0]), self.mask(1))
            case warp.WarpReduce(op):
                return self.reduce(op, inputs[0], self.mask(1))
            case warp.ActiveMask():
                return self.active_mask()
            case warp.DotBytes(a_signed, b_signed):
                return self.dot_bytes((a_signed, b_signed), *inputs)
        self.synchronize(self.mask(0))
        return None

    def statements(self) -> list[ir.Stmt]:
        result = self.result()
        if result is not None:
            (var,) = self.call.defines()
            self.body.append(ir.Let(var, ir.cast(result, var.dtype), loc=self.call.loc))
        return self.body


class _Nvidia(_Expansion):
    def shuffle_word(self, mode: str, width: int, word: ir.Expr, lane: ir.Expr, mask: ir.Expr) -> ir.Expr:
        # The third operand holds the bits that name a lane's group, and the farthest lane that may be read.
        limits = (self.lanes - width) << 8 | (0 if mode == "up" else self.lanes - 1)
        name = {"index": "idx", "xor": "bfly"}.get(mode, mode)
        instruction = _ptx(f"shfl.sync.{name}.b32 %0, %1, %2, {limits:#x}, %3;", "=r,r,r,r")
        return self.emit(instruction, "shuffled", ir.UINT32, word, lane, mask)

    def vote(self, mode: str, holds: ir.Expr, mask: ir.Expr) -> ir.Expr:
        vote = "ballot.b32 %0, p, %2;" if mode == "ballot" else f"{mode}.pred p, p, %2; selp.b32 %0, 1, 0, p;"
        instruction = _ptx(f"{{ .reg .pred p; setp.ne.b32 p, %1, 0; vote.sync.{vote} }}", "=r,r,r")
        return self.emit(instruction, "votes", ir.UINT32, _bits(holds), mask)

    def match(self, mode: str, bits: ir.Expr, mask: ir.Expr) -> ir.Expr:
        letter = "l" if bits.dtype.bits == 64 else "r"
        instruction = _ptx(f"match.{mode}.sync.b{bits.dtype.bits} %0, %1, %2;", f"=r,{letter},r")
        return self.emit(instruction, "alike", ir.UINT32, bits, mask)

    def reduce(self, op: str, value: ir.Expr, mask: ir.Expr) -> ir.Expr:
        if value.dtype not in (ir.INT32, ir.UINT32):
            return super().reduce(op, value, mask)
        kind = "b32" if op in ("and", "or", "xor") else "s32" if value.dtype == ir.INT32 else "u32"
        return self.emit(_ptx(f"redux.sync.{op}.{kind} %0, %1, %2;", "=r,r,r"), "total", value.dtype, value, mask)

    def active_mask(self) -> ir.Expr:
        return self.emit(_ptx("activemask.b32 %0;", "=r"), "active", ir.UINT32)

    def synchronize(self, mask: ir.Expr) -> None:
        self.body.append(ir.Call(_ptx("bar.warp.sync %0;", "r"), (mask,), loc=self.call.loc))

    def dot_bytes(self, signed: tuple[bool, bool], a: ir.Expr, b: ir.Expr, total: ir.Expr) -> ir.Expr:
        kinds = ".".join("s32" if each else "u32" for each in signed)
        return self.emit(_ptx(f"dp4a.{kinds} %0, %1, %2, %3;", "=r,r,r,r", True), "dot", ir.INT32, a, b, total)


class _Amd(_Expansion):
    def shuffle_word(self, mode: str, width: int, word: ir.Expr, lane: ir.Expr, mask: ir.Expr) -> ir.Expr:
        """As on NVIDIA, a lane reads itself where its source lies past its group; `xor` may reach an earlier one."""
        own, amount = self.lane, lane & self.span - 1
        first = own & -width
        source = {"index": first + (lane & width - 1), "up": own - amount, "down": own + amount, "xor": own ^ amount}[
            mode
        ]
        if mode != "index" and (mode != "xor" or width < self.lanes):
            source = ir.select(source >= first if mode == "up" else source < first + width, source, own)
        return self.emit(amd.Permute(), "shuffled", ir.UINT32, word, source, mask)

    def ballot(self, holds: ir.Expr, mask: ir.Expr) -> ir.Expr:
        return self.emit(amd.Ballot(), "votes", ir.UINT64, holds, mask)

    def vote(self, mode: str, holds: ir.Expr, mask: ir.Expr) -> ir.Expr:
        if mode == "all":
            return ir.eq(self.ballot(~holds, mask), 0)
        votes = self.ballot(holds, mask)
        if mode == "uni":
            return ir.eq(votes, 0) | ir.eq(votes, self.ballot(ir.TRUE, mask))
        return votes if mode == "ballot" else ir.ne(votes, 0)

    def match(self, mode: str, bits: ir.Expr, mask: ir.Expr) -> ir.Expr:
        fix = "compare with `T.shfl_sync` and gather with `T.ballot_sync`, or compile for an NVIDIA chip"
        raise CompileError("unsupported", f"AMD chips have no `match_{mode}_sync`", self.call.loc, fix=fix)

    def active_mask(self) -> ir.Expr:
        return self.emit(amd.ReadExec(), "active", ir.UINT64)

    def synchronize(self, mask: ir.Expr) -> None:
        self.body.append(ir.Call(amd.WaveBarrier(), (mask,), loc=self.call.loc))

    def dot_bytes(self, signed: tuple[bool, bool], a: ir.Expr, b: ir.Expr, total: ir.Expr) -> ir.Expr:
        words = [(self.let("word", word), ir.INT8 if sign else ir.UINT8) for word, sign in zip((a, b), signed)]
        for shift in range(0, 32, 8):
            x, y = (ir.cast(ir.cast(word >> shift, dtype), ir.INT32) for word, dtype in words)
            total += x * y
        return total


_PORTABLE = (warp.Shuffle, warp.Vote, warp.Match, warp.WarpReduce, warp.ActiveMask, warp.SyncWarp, warp.DotBytes)


def _check_supported(call: ir.Call, chip: Chip) -> None:
    instruction = call.instruction
    if isinstance(instruction, Asm) and not chip.has("ptx"):
        what = "inline PTX" if isinstance(instruction, Ptx) else f"`{instruction.name}`, a PTX instruction,"
        fix = "use the language's own operations here, or compile for an NVIDIA chip"
        if any(each.dtype.bits == 64 and instruction.modes(at) for at, each in enumerate(call.inputs)):
            fix += "; a table of pointers needs PTX, and a table of offsets into one tensor does not"
        raise CompileError("unsupported", f"{what} cannot be compiled for {chip}", call.loc, fix=fix)
    needs = getattr(instruction, "needs", None)
    if needs and not chip.has(needs):
        name = instruction.demanding if isinstance(instruction, Ptx) else instruction.name
        chips = ", ".join(each.name for each in CHIPS.values() if each.has(needs))
        raise CompileError(
            "unsupported", f"{chip} lacks the instruction `{name}`", call.loc, fix=f"compile for {chips}"
        )


def _without_unused_result(call: ir.Call, kernel: ir.Kernel) -> ir.Call:
    """Programs name a type for a C function that returns nothing too, and C would refuse to assign its result."""
    assert isinstance(call.instruction, ExternCall)
    others = (expr for stmt in ir.walk(kernel.body) if stmt is not call for expr in ir.expressions(stmt))
    if any(var in expr.vars for expr in others for var in call.defines()):
        return call
    return replace(call, instruction=replace(call.instruction, returns=False), outputs=())


@kernel_pass()
def lower_warp_ops(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Give each warp operation the chip's instructions. It works on tile IR and on per-thread IR alike."""
    expansion = _Nvidia if context.chip.vendor == "nvidia" else _Amd

    def lower(stmt: ir.Stmt) -> ir.Stmt | list[ir.Stmt]:
        if not isinstance(stmt, ir.Call):
            return stmt
        if isinstance(stmt.instruction, _PORTABLE):
            return expansion(stmt, context.chip, kernel.threads).statements()
        _check_supported(stmt, context.chip)
        return _without_unused_result(stmt, kernel) if isinstance(stmt.instruction, ExternCall) else stmt

    return replace(kernel, body=ir.rewrite(kernel.body, lower))
