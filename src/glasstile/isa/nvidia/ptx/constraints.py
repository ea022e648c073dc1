"""The letters that say what kind of register each operand of an inline assembly statement is. They are LLVM's."""

from __future__ import annotations

import re
from collections.abc import Sequence

from glasstile.diagnostics import CompileError
from glasstile.isa.nvidia.ptx.syntax import OPERAND

CONSTRAINT_BITS = {"h": 16, "r": 32, "l": 64, "f": 32, "d": 64, "n": 64}


def parse_constraints(given: str | Sequence[str], allow_ties: bool = False) -> tuple[str, ...]:
    """Return the constraints, with `i` as `n`. A tie is the number of the output that starts from that input.

    `&` and `~{memory}` are dropped: no output shares a register with an input, and side effects are never reordered.
    """
    words = [each.strip() for each in (given.split(",") if isinstance(given, str) else given)]
    words = [] if words == [""] else [word for word in words if word != "~{memory}"]
    result = tuple("n" if word == "i" else word.replace("=&", "=") for word in words)
    ties = [str(number) for number, each in enumerate(result) if allow_ties and each.startswith("=")]
    for word, constraint in zip(words, result):
        if not re.fullmatch(r"[=+]?[hrlfd]|n", constraint) and constraint not in ties:
            fix = "use h, r or l (16, 32, 64 bits), f or d (floats), or i (a constant); put = or + before an output"
            raise CompileError("asm_constraint", f'"{word}" is not a constraint', fix=fix)
    if sorted(result, key=lambda each: each[0] not in "=+") != list(result):
        raise CompileError("asm_constraint", "an output's constraint follows an input's", fix="list the outputs first")
    return result


def check_operand_numbers(text: str, count: int) -> None:
    highest = max((int(number) for number in OPERAND.findall(text) if number), default=-1)
    if highest >= count:
        message = f"the PTX uses operand {highest}, and there are only {count} constraints"
        raise CompileError("asm_operands", message, fix="operands count from 0, outputs first")
