"""Rewrites PTX that some assemblers translate wrongly. That is done for all, since a driver may assemble it too.

The C compiler makes these instructions out of many spellings, so they are looked for in the PTX. ptxas 13.5 has
none of these faults.

- On sm_90, ptxas 12.9 and 13.0 fuse `max(min(x, bound), 0)` into one `VIMNMX.RELU`, and take a test of the result for
  equality from that instruction's predicate, which tells something else.
- ptxas 13.0 computes `neg.s16` and `abs.s16` in 32 bits and does not cut the result down, so -32768 gives 32768.
- ptxas 12.9 and 13.0 drop a test of the sign of `abs.s32` and `abs.s64`, though the lowest integer stays negative.
"""

from __future__ import annotations

import re

FIRST_SOUND_VERSION = (13, 5)  # from which NVRTC's own machine code is kept
_KERNEL = re.compile(r"(?=^\.visible \.entry)", re.MULTILINE)
_MOVE = re.compile(r"\bmov\.[bsu](?:16|32)\s+(%\w+), (%\w+);")
_EXTREME = re.compile(r"\b(?:min|max)\.s(?:16|32)\s+(%\w+),")
_EQUALITY = re.compile(r"\bsetp\.(?:eq|ne)\.[bsu](?:16|32)\s+%\w+, ([^;]*);")
_RELU = re.compile(r"\bmax\.s(16|32)\s+(%\w+), (%\w+), 0;")
_SHORT_NEGATION = re.compile(r"\b(?:(neg|abs)\.s16\s+(%\w+),|sub\.s16\s+(%\w+), 0,) (%\w+);")
_MAGNITUDE = re.compile(r"\babs\.s(32|64)\s+(%\w+), (%\w+);")
_AS_MAXIMUM = r"{ .reg .b\1 negated; neg.s\1 negated, \3; max.s\1 \2, \3, negated; }"


def _in_32_bits(negation: re.Match[str]) -> str:
    name, result, operand = negation[1] or "neg", negation[2] or negation[3], negation[4]
    return f"{{ .reg .b32 wide; cvt.s32.s16 wide, {operand}; {name}.s32 wide, wide; cvt.u16.u32 {result}, wide; }}"


def _repair_clamps(ptx: str) -> str:
    if not _RELU.search(ptx):
        return ptx
    moves = _MOVE.findall(ptx)

    def with_copies(registers: set[str]) -> set[str]:
        while more := {each for move in moves if not registers.isdisjoint(move) for each in move} - registers:
            registers = registers | more
        return registers

    extremes = with_copies(set(_EXTREME.findall(ptx)))
    tested = with_copies({each for operands in _EQUALITY.findall(ptx) for each in operands.split(", ")})

    def repair(relu: re.Match[str]) -> str:
        bits, result, operand = relu.groups()
        if operand not in extremes or tested.isdisjoint((result, operand)):
            return relu[0]
        steps = f"shr.s{bits} sign, {operand}, {int(bits) - 1}; not.b{bits} sign, sign;"
        return f"{{ .reg .b{bits} sign; {steps} and.b{bits} {result}, {operand}, sign; }}"

    return _RELU.sub(repair, ptx)


def repair(ptx: str) -> str:
    """Return PTX of the same meaning and the same line numbers. Most is unchanged."""
    ptx = "".join(map(_repair_clamps, _KERNEL.split(_MAGNITUDE.sub(_AS_MAXIMUM, ptx))))
    return _SHORT_NEGATION.sub(_in_32_bits, ptx)
