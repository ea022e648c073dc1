"""What a piece of PTX does, in the terms of `ir.Instruction`. It is read from the parsed text."""

from __future__ import annotations

import re
from typing import NamedTuple

from glasstile import ir
from glasstile.isa.nvidia.ptx.syntax import parse
from glasstile.isa.nvidia.ptx.table import forms_of, memory_order

_BRANCHES = ("bra", "bra.uni")
_PROTOCOLS = ("bar", "barrier", "mbarrier", "cp", "wgmma", "tcgen05", "setmaxnreg", "griddepcontrol")
_FENCES = ("membar", "fence")
_MATRIX_MOVES = ("ldmatrix", "stmatrix")
_PRODUCTS = ("mma", "wmma", "wgmma")
_CLUSTER_REGISTERS = re.compile(r"%(n?cluster|is_explicit_cluster)")


class Traits(NamedTuple):
    """The attributes of `ir.Instruction` with the same names, and its `modes` for every operand."""

    pure: bool
    warp_wide: bool
    lane_exchange: bool
    warp_access: bool
    orders: bool
    synchronizes: bool
    memory_fence: bool
    signals: bool
    weak_access: bool
    inexact: bool
    sees_cluster: bool
    memory_modes: tuple[ir.Mode, ...]


def _is_weak_or_in_registers(opcode: str) -> bool:
    name, *words = opcode.split(".")
    is_weak = name in ("ld", "st") and memory_order(opcode) is None and "volatile" not in words
    return is_weak or not any(form.modes for form in forms_of(opcode)[:1])


def _may_signal(opcode: str) -> bool:
    name, *words = opcode.split(".")
    is_strong = name == "atom" or (name in ("ld", "st", "red") and memory_order(opcode) is not None)
    return is_strong and not any(word.startswith("shared") for word in words)


def traits_of(text: str, pure: bool, ordered: bool) -> Traits:
    """Return the traits of some PTX.

    `pure` and `ordered` are the author's word. An opcode that the table lacks may do whatever they leave open.
    """
    opcodes = [each.opcode for each in parse(text).statements if each.opcode not in _BRANCHES]
    parts = [(name, set(modifiers)) for name, *modifiers in (each.split(".") for each in opcodes)]
    known = [form for each in opcodes for form in forms_of(each)[:1]]
    unknown = [part for each, part in zip(opcodes, parts) if not forms_of(each)]

    modes = [mode for form in known for mode in form.modes]
    modes += ([ir.Mode.READ] if pure else [ir.Mode.READ, ir.Mode.WRITE]) * bool(unknown)
    warp_wide = any(form.warp_wide for form in known) or any(words & {"sync", "aligned"} for _, words in unknown)
    synchronizes = any(name in _PROTOCOLS and "warp" not in words for name, words in parts)
    orders = ordered or synchronizes or any(form.orders for form in known) or (bool(unknown) and not pure)
    orders = orders or any(memory_order(each) not in (None, "relaxed") for each in opcodes)
    names = {name for name, _ in parts}
    orders = orders or not names.isdisjoint(_FENCES)
    in_registers = pure and not (orders or "trap" in names or any(form.modes for form in known))
    memory_fence = any(name in _FENCES and not words & {"proxy", "mbarrier_init"} for name, words in parts)
    return Traits(
        pure=in_registers and not warp_wide,
        warp_wide=warp_wide,
        lane_exchange=in_registers and warp_wide and not unknown and "activemask" not in names,
        warp_access=not names.isdisjoint(_MATRIX_MOVES),
        orders=orders,
        synchronizes=synchronizes,
        memory_fence=memory_fence,
        signals=memory_fence or any(map(_may_signal, opcodes)),
        weak_access=bool(modes) and not unknown and all(map(_is_weak_or_in_registers, opcodes)),
        inexact=any(name in _PRODUCTS or words & {"approx", "full"} for name, words in parts),
        sees_cluster=_CLUSTER_REGISTERS.search(text) is not None,
        memory_modes=tuple(dict.fromkeys(modes)),
    )
