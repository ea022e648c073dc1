"""Binds parsed PTX to the table of forms, once, and then executes it for many lanes at a time.

Every register holds unsigned bits, or bools for a predicate.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from glasstile.diagnostics import CompileError
from glasstile.isa.machine import Array, Machine
from glasstile.isa.nvidia.ptx.collectives import SPECIAL_REGISTERS
from glasstile.isa.nvidia.ptx.constraints import CONSTRAINT_BITS
from glasstile.isa.nvidia.ptx.form import JUNK, LANES, Form, Lanes, Slot, storage, width
from glasstile.isa.nvidia.ptx.rounding import FORMATS
from glasstile.isa.nvidia.ptx.syntax import (
    Literal,
    Memory,
    Name,
    Opaque,
    Operand,
    Pair,
    Statement,
    Vector,
    parse,
    shown,
)
from glasstile.isa.nvidia.ptx.table import forms_of, memory_order, relatives

MAX_STEPS = 100_000  # of a snippet with branches
_REGISTER = re.compile(r"\.reg\.(pred|[bsu](?:8|16|32|64)|f(?:16|32|64)|f16x2)")
_UNREPEATABLE = re.compile(r"%(warpid|smid|gridid|clock(64|_hi)?|globaltimer(_lo|_hi)?)")
# No model can stand in for these, which block or stay in flight.
_BUILT_IN = {
    "bar": "`T.sync_threads` or `T.named_barrier_arrive`",
    "mbarrier": "`T.barrier_arrive` and `T.barrier_wait`",
    "cp.async": "`T.ptx_cp_async`, `T.async_copy` or `T.tma_copy`",
    "wgmma": "`T.wgmma_gemm`",
}
_CARRY, _SINK = Name("carry flag"), Name("_")


def unwritten(machine: Machine, dtype: np.dtype[Any]) -> Array:
    return machine.undefined(np.array([JUNK]).astype(dtype), "PTX that leaves a register unwritten")


class _State:
    """`mask` is the lanes of the current instruction; `partial` says that they may be fewer than the active ones."""

    def __init__(self, machine: Machine, registers: dict[str, Array]) -> None:
        self.machine, self.registers = machine, registers
        self.mask, self.partial = machine.active, False

    def get(self, key: str) -> Array:
        if key not in self.registers:
            self.machine.fault("uninitialized", f"the PTX reads `{key.partition('@')[0]}` before it writes it")
        return self.registers[key]

    def put(self, key: str, value: Array) -> None:
        if self.partial:
            old = self.registers.get(key)
            if old is None:
                old = unwritten(self.machine, value.dtype) if (self.machine.active & ~self.mask).any() else value
            value = np.where(self.mask, value, old)
        self.registers[key] = value


Reader = Callable[[_State], Any]
Writer = Callable[[_State, Any], None]


class _Step(NamedTuple):
    guard: Reader | None
    run: Callable[[_State], None] | None
    target: int | None = None  # of a branch


class _Mismatch(Exception):
    """An operand does not fit a form."""


def _key(name: Name) -> str:
    return shown(name.text) + (f"@{name.scope}" if name.scope else "")


def _constant(literal: Literal, kind: str) -> Array:
    bits = width(kind)
    if literal.bits and literal.bits[0] == bits and kind[0] in "bf":
        return np.array([literal.bits[1]], storage(kind))
    if kind in ("f32", "f64") and isinstance(literal.value, float):
        with np.errstate(over="ignore"):
            return FORMATS[kind].encode(np.array([literal.value]))
    if isinstance(literal.value, float) or not re.fullmatch(r"pred|[bsu]\d+", kind):
        raise _Mismatch(f"the constant {literal.value} cannot be a .{kind}")
    return np.array([literal.value % 2**64], np.uint64).astype(storage(kind))


class _Binder:
    def __init__(self, text: str, constraints: tuple[str, ...]) -> None:
        self.snippet = parse(text)
        self.letters = {Name(f"%{n}"): each[-1] for n, each in enumerate(constraints)}

    def bits_of(self, name: Operand, slot: Slot) -> int:
        """Return the width of a register, which must suit the slot."""
        if not isinstance(name, Name):
            raise _Mismatch(
                f"`{shown(name.text)}` is not understood" if isinstance(name, Opaque) else "one is misplaced"
            )
        if declared := _REGISTER.fullmatch(self.snippet.declared.get(name, "")):
            bits = width(declared[1])
        elif name in self.letters:
            bits = CONSTRAINT_BITS[self.letters[name]]
        elif name == _CARRY or _key(name) in SPECIAL_REGISTERS:
            bits = 1 if name == _CARRY else 32
        elif _UNREPEATABLE.fullmatch(_key(name)):
            raise CompileError(
                "needs_model",
                f"the simulator has no value for `{_key(name)}`, which differs from run to run on a GPU",
                fix="pass `model=` to choose one; for a warp's index in its block, use `T.get_warp_idx()`",
            )
        else:
            raise _Mismatch(f"`{shown(name.text)}` is not a register that the simulator knows")
        wanted = bits if slot.kind == "address" and bits >= (32 if slot.type == "shared" else 64) else None
        wanted = wanted or (64 if slot.kind == "address" else width(slot.type))
        if bits != wanted and not (slot.widens and bits > wanted) and self.letters.get(name) != "n":
            have, want = (f"{each} bits wide" if each > 1 else "a predicate" for each in (bits, wanted))
            raise _Mismatch(f"`{shown(name.text)}` is {have}, and must be {want}")
        if name.negated and bits > 1:
            raise _Mismatch("only a predicate can be negated")
        return bits

    def items(self, operand: Operand, slot: Slot) -> tuple[Operand, ...]:
        if slot.kind == "pair":
            return operand.items if isinstance(operand, Pair) else (operand,)
        if not isinstance(operand, Vector) or len(operand.items) != slot.length:
            raise _Mismatch(f"a vector of {slot.length} in braces is expected")
        return operand.items

    def reader(self, operand: Operand, slot: Slot) -> Reader:
        if slot.kind == "vector":
            readers = [self.reader(each, slot._replace(kind="value")) for each in self.items(operand, slot)]
            return lambda state: [read(state) for read in readers]
        if slot.kind == "address":
            if not isinstance(operand, Memory):
                raise _Mismatch("an address in square brackets is expected")
            base = self.reader(operand.base, Slot(f"u{self.bits_of(operand.base, slot)}"))
            offset = self.reader(operand.offset, Slot("u64", "constant"))
            dtype = np.uint32 if slot.type == "shared" else np.uint64
            return lambda state: base(state).astype(dtype, copy=False) + offset(state).astype(dtype)
        if isinstance(operand, Literal):
            constant = _constant(operand, slot.type)
            return lambda state: constant
        if slot.kind == "constant" and not (isinstance(operand, Name) and self.letters.get(operand) == "n"):
            raise _Mismatch("a constant is expected")
        self.bits_of(operand, slot)
        assert isinstance(operand, Name)
        key, kind = _key(operand), storage(slot.type)
        if key in SPECIAL_REGISTERS:
            return lambda state: SPECIAL_REGISTERS[key][state.machine.threads % LANES].astype(kind)
        if operand.negated:
            return lambda state: ~state.get(key).astype(kind, copy=False)
        return lambda state: state.get(key).astype(kind, copy=False)

    def writer(self, operand: Operand, slot: Slot) -> Writer:
        if slot.kind in ("vector", "pair"):
            element = slot._replace(kind="value")
            slots = [element, Slot("pred")] if slot.kind == "pair" else [element] * slot.length
            writers = [self.writer(each, kind) for each, kind in zip(self.items(operand, slot), slots)]

            def write_all(state: _State, values: Sequence[Array]) -> None:
                for write, value in zip(writers, values):
                    write(state, value)

            return write_all
        if operand == _SINK:
            return lambda state, value: None
        bits = self.bits_of(operand, slot)
        assert isinstance(operand, Name)
        key, kind, held = _key(operand), storage(slot.type), storage("pred" if bits == 1 else f"b{bits}")
        if operand.negated or key in SPECIAL_REGISTERS or self.letters.get(operand) == "n":
            raise _Mismatch(f"`{shown(operand.text)}` cannot be written")
        return lambda state, value: state.put(key, value.astype(kind, copy=False).astype(held, copy=False))

    def call(self, statement: Statement, form: Form) -> Callable[[_State], None]:
        expected = sum(slot.kind != "carry" for slot in (*form.results, *form.operands))
        if len(statement.operands) != expected:
            raise _Mismatch(f"it takes {expected} operands, not {len(statement.operands)}")
        given = iter(statement.operands)
        writers = [self.writer(_CARRY if slot.kind == "carry" else next(given), slot) for slot in form.results]
        readers = [self.reader(_CARRY if slot.kind == "carry" else next(given), slot) for slot in form.operands]
        meaning, order, takes_lanes = form.meaning, memory_order(statement.opcode), form.warp_wide or form.modes

        def run(state: _State) -> None:
            args = [read(state) for read in readers]
            results = meaning(Lanes(state.machine, state.mask, order), *args) if takes_lanes else meaning(*args)
            for write, result in zip(writers, results if len(writers) > 1 else (results,)):
                write(state, result)

        return run

    def action(self, statement: Statement) -> _Step:
        guard = self.reader(statement.guard, Slot("pred")) if statement.guard else None
        if statement.opcode in ("bra", "bra.uni"):
            if len(statement.operands) != 1 or statement.operands[0] not in self.snippet.labels:
                raise _Mismatch("it takes one label of the same text")
            return _Step(guard, None, self.snippet.labels[statement.operands[0]])  # type: ignore[index]
        if statement.opcode == "trap":
            return _Step(guard, lambda state: state.machine.fault("assertion", "the PTX executes `trap`"))
        problems = []
        for form in forms_of(statement.opcode):
            try:
                return _Step(guard, self.call(statement, form))
            except _Mismatch as problem:
                problems.append(problem)
        if problems:
            raise problems[0]
        nearest = difflib.get_close_matches(statement.opcode, relatives(statement.opcode), 3)
        raise CompileError(
            "needs_model",
            f"the simulator does not know the PTX instruction `{statement.opcode}`",
            notes=[f"it knows {', '.join(nearest)}"] * bool(nearest),
            fix=next(
                (f"use {way}" for prefix, way in _BUILT_IN.items() if statement.opcode.startswith(prefix)),
                "pass `model=`, a NumPy function of the inputs, or compile for a GPU",
            ),
        )

    def step(self, statement: Statement) -> _Step:
        try:
            return self.action(statement)
        except _Mismatch as problem:
            raise CompileError(
                "ptx_operand",
                f"the operands of `{statement.opcode}` do not fit: {problem}",
                notes=[f"at: {statement.text}"],
                fix="check them and their constraints; if the PTX is right, pass `model=` for the simulator",
            ) from None


@lru_cache(maxsize=4096)
def bind(text: str, constraints: tuple[str, ...]) -> tuple[_Step, ...]:
    """Raises a `CompileError` if the simulator cannot execute the text."""
    binder = _Binder(text, constraints)
    return tuple(map(binder.step, binder.snippet.statements))


def _perform(step: _Step, state: _State, mask: Array, partial: bool) -> Array:
    """Gives the lanes whose guard holds."""
    if step.guard:
        mask, partial = mask & step.guard(state), True
    if step.run and (not partial or mask.any()):
        state.mask, state.partial = mask, partial
        step.run(state)
    return mask


def _run_with_branches(steps: Sequence[_Step], state: _State) -> None:
    """Run PTX that branches. The lanes that are furthest behind go first, so that they meet where their paths join."""
    position = np.where(state.machine.active, 0, len(steps))
    for _ in range(MAX_STEPS):
        current = int(position.min())
        if current == len(steps):
            return
        here, target = position == current, steps[current].target
        taken = _perform(steps[current], state, here, True)
        position = position + here if target is None else np.where(taken, target, position + here)
    message = f"the PTX still loops after {MAX_STEPS} instructions; no other warp runs meanwhile"
    state.machine.fault("deadlock", message, "to wait for other threads, put a Python `while` around the PTX")


def run(steps: Sequence[_Step], machine: Machine, registers: dict[str, Array]) -> None:
    """Update `registers`, in which the operands are `"%0"`, `"%1"`, ..."""
    state = _State(machine, registers)
    with np.errstate(all="ignore"):
        if any(step.target is not None for step in steps):
            _run_with_branches(steps, state)
        else:
            for step in steps:
                _perform(step, state, machine.active, False)
