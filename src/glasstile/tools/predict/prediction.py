"""`kernel.predict`: from a call's arguments or sizes, and a card, to the time of all its launches."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar

import numpy as np

from glasstile import ir
from glasstile.diagnostics import ArgumentError
from glasstile.isa import cards
from glasstile.isa.cards import Card
from glasstile.isa.machine import Array
from glasstile.kernels.call import calls
from glasstile.kernels.compile.build import Build, Case
from glasstile.kernels.kernel import CompiledKernel
from glasstile.runtime import devices, staging
from glasstile.runtime.signature import Signature
from glasstile.runtime.tensors import HOST, span
from glasstile.tools.predict.estimate import LaunchPrediction, estimate
from glasstile.tools.predict.launch import Launch, Setting
from glasstile.tools.predict.values import Evaluator


@dataclass(frozen=True)
class Prediction:
    """A time that a model gives, from a cold L2 cache. `bound` and `share_of_peak` are those of the longest launch.

    bound    "memory", "tensor", "math", "shared", or "latency" if none of those is busy most of the time.
    caveats  What the model had to assume.
    """

    card: Card
    launches: tuple[LaunchPrediction, ...]
    caveats: tuple[str, ...]
    measured: ClassVar[bool] = False

    @property
    def microseconds(self) -> float:
        """Later launches are queued while the first runs, and so start sooner than it did."""
        card = self.card
        gaps = (
            card.dependent_launch_microseconds if each.is_dependent else card.next_launch_microseconds
            for each in self.launches[1:]
        )
        saved = sum(card.launch_microseconds - gap for gap in gaps)
        return sum(each.microseconds for each in self.launches) - saved

    @property
    def _longest(self) -> LaunchPrediction | None:
        return max(self.launches, key=lambda each: each.microseconds, default=None)

    @property
    def bound(self) -> str:
        return self._longest.bound if self._longest else "latency"

    @property
    def share_of_peak(self) -> float:
        return self._longest.share_of_peak if self._longest else 0.0

    @property
    def calibrated(self) -> bool:
        return self.card.calibrated

    def labelled(self) -> str:
        return f"{shown(self.microseconds)} predicted for the {self.card}"

    def __str__(self) -> str:
        lines = [f"predicted for the {self.card}, not measured: {shown(self.microseconds)}, bound by {self.bound}"]
        for each in self.launches:
            seconds, shares = each.microseconds * 1e-6, each.shares
            waves = f"{each.tiles:,.0f} blocks, {each.blocks_per_sm} on each multiprocessor, {each.waves:.3g} waves"
            lines.append(f"  {each.name}: {shown(each.microseconds)}, {waves}" if self.launches[1:] else f"  {waves}")
            rates = {
                "memory": f"{each.memory_bytes / seconds / 1e12:.2f} TB/s, {each.memory_bytes / 1e6:,.1f} MB",
                "L2": f"{each.l2_bytes / seconds / 1e12:.2f} TB/s, {each.l2_bytes / 1e6:,.1f} MB",
                "tensor": f"{each.tensor_flops / seconds / 1e12:,.0f} TFLOP/s at 16 bits",
            }
            lines += [
                f"    {name:7}{share:5.0%} of peak  {rates.get(name, '')}".rstrip() for name, share in shares.items()
            ]
        return "\n".join([*lines, *(f"  note: {each}" for each in self.caveats)])


def shown(microseconds: float) -> str:
    value, unit = (microseconds, "us") if microseconds < 1000 else (microseconds / 1000, "ms")
    return f"{value:.3g} {unit}" if value < 1000 else f"{value:,.0f} {unit}"


def card_for(kernel: CompiledKernel, device: Any) -> Card:
    """Return the card that is named, or else the one in use, or else the usual one of the kernel's chip."""
    if device is not None:
        return device if isinstance(device, Card) else cards.card_named(device)
    target = kernel.target
    gpu = None if target.kind == "sim" else devices.current(target.kind if target.is_gpu else None)
    if gpu and gpu.chip and gpu.chip.name == kernel.chip.name:
        return cards.card_in_use(gpu.driver.device_name(gpu.ordinal), gpu.sm_count, gpu.chip)
    return cards.usual_card(kernel.chip)


def _by_sizes(kernel: CompiledKernel, named: Mapping[str, Any]) -> calls.Call:
    """Return a call without tensors. A stride that is not given is that of a row-major tensor."""
    variant = kernel.variants[kernel.variant_for(**named)][1]
    program, signature = variant.program, variant.signature
    values = {var: named[var.name] for var in program.scalars if var.name in named}
    extents = {var for each in program.tensors for extent in each.shape for var in ir.as_expr(extent).vars}
    for var, value in values.items():
        is_number = isinstance(value, numbers.Real if var.dtype.is_float else numbers.Integral)
        if not is_number or (var in extents and not 0 <= value <= ir.finite_range(var.dtype)[1]):
            raise ArgumentError(
                "size",
                f"`{var.name}` cannot be {value!r}: it is a {'size' if var in extents else 'scalar'} of {var.dtype}",
            )
        values[var] = value if var.dtype.is_float else int(value)
    wanted = extents | {var for each in program.kernels for extent in each.grid for var in extent.vars}
    if missing := [var.name for var in program.scalars if var in wanted and var not in values]:
        fix = f"pass the arguments, or the sizes by name, as in {', '.join(f'{name}=4096' for name in missing)}"
        raise ArgumentError("size", f"the time depends on `{missing[0]}`, which is not given", program.loc, fix=fix)
    for buffer in program.tensors:
        for stride, dense in zip(buffer.strides or (), ir.row_major(buffer.shape)):
            if isinstance(stride, ir.Var):
                values.setdefault(stride, int(ir.evaluate(dense, values)))
    geometries = tuple(signature.geometry(each, {**values, ir.SM_COUNT: 1}) for each in signature.buffers)
    irregular = frozenset(at for at, each in enumerate(geometries) if signature.is_irregular(at, each))
    tensors: list[Any] = [None] * len(geometries)
    return calls.Call(variant, tensors, values, geometries, irregular, signature.sharing(tensors))


def _evaluator(call: calls.Call) -> Evaluator:
    """A tensor is read only if the kernel's control or addresses depend on it, and no launch writes it."""
    signature = call.variant.signature
    pairs = enumerate(zip(signature.buffers, call.tensors))
    given = {buffer.name: tensor for at, (buffer, tensor) in pairs if tensor and at not in signature.written}

    @cache
    def storage(root: ir.Buffer) -> Array | None:
        if (tensor := given.get(root.name)) is None or not tensor.span_bytes:
            return None
        array = tensor.array() if tensor.place == HOST else staging.detached([tensor])[0]
        return np.lib.stride_tricks.as_strided(array, (tensor.span_bytes // array.itemsize,), (array.itemsize,))

    return Evaluator(storage)


class Model:
    """The launches of one call on one card."""

    def __init__(self, kernel: CompiledKernel, args: Sequence[Any], named: Mapping[str, Any], device: Any) -> None:
        self.card = card = card_for(kernel, device)
        tensors = {param.name for param in kernel.program.params if isinstance(param, ir.Buffer)}
        has_tensors = args or tensors & named.keys()
        call = calls.prepare(kernel.variants, args, named) if has_tensors else _by_sizes(kernel, named)
        chip = kernel.chip if cards.is_chip_of(card, kernel.chip) else card.chip
        unaligned = call.variant.signature.unaligned(
            call.irregular, [each.address if each else 0 for each in call.tensors]
        )
        self.build: Build = call.variant.build_for(Case(chip, unaligned, call.sharing))
        program, values = self.build.program, {**call.values, ir.SM_COUNT: card.sm_count}
        geometry = Signature(program).geometry
        sizes = {each.name: span(*geometry(each, values)) * each.dtype.bytes for each in program.tensors}
        added = {each.name for each in program.scratch} - {each.name for each in call.variant.program.scratch}
        setting, self.launches = Setting(card, values, _evaluator(call), sizes, (), added), list[Launch]()
        for each, plan, entry in zip(program.kernels, self.build.lowered.plan.launches, self.build.lowered.entries):
            if grid := plan.blocks(values, chip):
                self.launches.append(Launch(each, grid, self.build.binary.usage[entry], setting))
                touched = {buffer.root.name for buffer in each.buffers if buffer.scope is ir.Scope.GLOBAL}
                touched |= {tensor_map.buffer.root.name for tensor_map in each.tensor_maps}
                fits = sum(sizes.get(name, 0) for name in touched) <= card.l2_bytes / 2
                setting = replace(setting, warm=touched if fits else ())

    def predict(self) -> Prediction:
        launches = tuple(map(estimate, self.launches))
        caveats = [caveat for each in launches for caveat in each.caveats]
        if not self.card.calibrated:
            caveats.append(f"the {self.card} was never measured, so its rates are scaled from its data sheet")
        return Prediction(self.card, launches, tuple(dict.fromkeys(caveats)))


def predict(kernel: CompiledKernel, args: Sequence[Any], named: Mapping[str, Any], device: Any = None) -> Prediction:
    return Model(kernel, args, named, device).predict()
