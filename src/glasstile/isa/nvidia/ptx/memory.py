"""Loads, stores and atomics (PTX ISA, `ld`, `st`, `atom` and `red`). A generic address is taken for a global one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.isa.machine import Array, compare_and_swap, exchange
from glasstile.isa.nvidia.ptx.bits import BITS, LOGIC
from glasstile.isa.nvidia.ptx.floats import float_meaning
from glasstile.isa.nvidia.ptx.form import SINCE_HOPPER, Form, Lanes, opcode, storage, times, variants, width
from glasstile.isa.nvidia.ptx.integers import INTEGERS
from glasstile.isa.nvidia.ptx.rounding import sticky_sum

Update = Callable[..., Any]

_UPDATES: dict[str, tuple[str, Update]] = {
    "add": ("u32 s32 u64", np.add),
    "min": ("u32 s32 u64 s64", np.minimum),
    "max": ("u32 s32 u64 s64", np.maximum),
    "inc": ("u32", lambda old, top: np.where(old >= top, 0, old + 1)),
    "dec": ("u32", lambda old, top: np.where((old == 0) | (old > top), top, old - 1)),
    **{name: ("b32 b64", function) for name, function in LOGIC.items()},
    "exch": ("b32 b64", exchange),
    "cas": (BITS, compare_and_swap),
}


def _atomic(space: str, kind: str, update: Update | None, lanes: Lanes, address: Array, *operands: Array) -> Array:
    order = lanes.order or "relaxed"
    return lanes.machine.atomic(space, address, storage(kind), update, *operands, mask=lanes.mask, order=order)


def _each_atomic(
    space: str, kind: str, update: Update | None, lanes: Lanes, address: Array, values: list[Array]
) -> Any:
    """Make a vector's atomics, element by element. It must be aligned as a whole."""
    size_bytes = width(kind) // 8
    if (lanes.mask & (address % (size_bytes * len(values)) != 0)).any():
        lanes.machine.fault(
            "misaligned", f"a vector atomic needs an address aligned to {size_bytes * len(values)} bytes"
        )
    return [_atomic(space, kind, update, lanes, address + n * size_bytes, each) for n, each in enumerate(values)]


def _load(space: str, kind: str, count: int, lanes: Lanes, address: Array) -> Any:
    if lanes.order:  # a strong access, which may meet others without a race
        values = _each_atomic(space, kind, None, lanes, address, [np.zeros(1, storage(kind))] * count)
    else:
        data = lanes.machine.load(space, address, count * width(kind) // 8, lanes.mask)
        values = list(np.moveaxis(np.ascontiguousarray(data).view(storage(kind)), -1, 0))
    return values if count > 1 else values[0]


def _store(space: str, kind: str, lanes: Lanes, address: Array, value: Array | list[Array]) -> None:
    values = value if isinstance(value, list) else [value]
    if lanes.order:
        _each_atomic(space, kind, exchange, lanes, address, values)
    else:
        data = np.stack([np.broadcast_to(each, lanes.mask.shape) for each in values], -1)
        lanes.machine.store(space, address, np.ascontiguousarray(data).view(np.uint8), lanes.mask)


def _atomics(
    space: str, name: str, kind: str, update: Update, needs: str | None = None, count: int = 1
) -> Iterator[Form]:
    vector, value = (f"v{count}", f"{{{count}}}{kind}") if count > 1 else ("", kind)
    meaning = partial(_each_atomic if vector else _atomic, space, kind, update)
    operands = f"[{space}] {times(2 if name == 'cas' else 1, value)}"
    for prefix, result in (("atom", value), ("red", ""))[: 1 if name in ("exch", "cas") else 2]:
        text = opcode(prefix, space, name, vector, kind)
        yield Form(text, result, operands, meaning, needs, (ir.Mode.ATOMIC,), any_nan=kind == "f64")


def _float_atomics(space: str) -> Iterator[Form]:
    yield from _atomics(space, "add", "f64", float_meaning(np.add, "f64"))
    for kind in ("f32", "f16", "f16x2", "bf16", "bf16x2"):
        name = "add" if kind == "f32" else "add.noftz"
        add = float_meaning(sticky_sum, kind, flush=kind == "f32" and space == "global")
        yield from _atomics(space, name, kind, add, SINCE_HOPPER if kind.startswith("bf") else None)
        for count in (2, 4, 8) if space == "global" else ():
            if count * width(kind) <= 128:
                yield from _atomics(space, name, kind, add, "vector_atomics", count)


def forms() -> Iterator[Form]:
    for space in ("global", "shared"):
        for vector, kind in variants("- v2 v4", f"b8 u8 s8 {BITS} {INTEGERS} f32 f64"):
            count = int(vector[1:] or 1)
            if count * width(kind) <= 128:
                value = f"{{{count}}}" * bool(vector) + "~" * (kind[0] != "f") + kind
                load, store = partial(_load, space, kind, count), partial(_store, space, kind)
                yield Form(opcode("ld", space, vector, kind), value, f"[{space}]", load, modes=(ir.Mode.READ,))
                yield Form(opcode("st", space, vector, kind), "", f"[{space}] {value}", store, modes=(ir.Mode.WRITE,))
        for name, (kinds, update) in _UPDATES.items():
            for kind in kinds.split():
                yield from _atomics(space, name, kind, update)
        yield from _float_atomics(space)
    for name in ("cvta.global.u64", "cvta.to.global.u64"):
        yield Form(name, "u64", "u64", lambda address: address)
    # The simulator's memory is sequentially consistent and has no caches, so only its race checks see these.
    for name in ("membar.cta", "membar.gl", "membar.sys", "fence.sc.gpu", "fence.acq_rel.gpu"):
        yield Form(name, "", "", lambda: None, orders=True)
    for name in ("prefetch.global.L1", "prefetch.global.L2"):
        yield Form(name, "", "[global]", lambda address: None)
    yield Form("nanosleep.u32", "", "u32", lambda duration: None)
