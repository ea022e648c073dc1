"""One call, checked and assigned to a variant: the part that the simulator and the GPUs have in common."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glasstile import ir
from glasstile.diagnostics.frozen import frozen
from glasstile.kernels.compile.dispatch import Limits, choose
from glasstile.kernels.compile.variant import Variant
from glasstile.runtime.signature import Geometry, Sharing
from glasstile.runtime.tensors import HOST, Tensor, allocate, leader_of


@frozen
class Call:
    """`tensors` and `geometries` follow `Program.tensors`; outputs start as `None`, and scratch stays so.

    `irregular` holds the tensors that are unaligned at any address.
    """

    variant: Variant
    tensors: list[Tensor | None]
    values: dict[ir.Var, Any]
    geometries: tuple[Geometry, ...]
    irregular: frozenset[int]
    sharing: Sharing
    scalar_tensors: Sequence[Any] = ()  # PyTorch's tensors that were given for scalars
    stand_in: Tensor | None = None  # leads a call that has no tensor arguments

    @property
    def given(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor is not None]

    @property
    def leader(self) -> Tensor | None:
        return leader_of(self.given) or self.stand_in

    @property
    def mapped(self) -> dict[int, Tensor]:
        """PyTorch's host tensors that a GPU is to use in place, by position."""
        pairs = enumerate(zip(self.variant.signature.buffers, self.tensors))
        return {
            at: x for at, (buffer, x) in pairs if buffer.host_mapped and x and (x.library, x.place) == ("torch", HOST)
        }

    def allocate(self, position: int, like: Tensor | None) -> Tensor:
        buffer = self.variant.signature.buffers[position]
        tensor = self.tensors[position] = allocate(buffer.name, buffer.dtype, *self.geometries[position], like)
        return tensor

    @property
    def missing_outputs(self) -> list[int]:
        return [at for at in self.variant.signature.outputs if self.tensors[at] is None]

    def host_scratch(self, program: ir.Program, sm_count: int) -> list[NDArray[Any]]:
        """Zeros for the scratch of `program`, which is this call's at some stage, on a device of that size."""
        signature, values = self.variant.signature, {**self.values, ir.SM_COUNT: sm_count}
        return [np.zeros(signature.geometry(each, values)[0], each.dtype.numpy) for each in program.scratch]

    def result(self) -> Any:
        """One output comes back bare, and several as a list."""
        outputs = [tensor.owner for at in self.variant.signature.outputs if (tensor := self.tensors[at])]
        return None if not outputs else outputs[0] if len(outputs) == 1 else outputs


def prepare(variants: Sequence[tuple[Limits, Variant]], args: Sequence[Any], named: Mapping[str, Any]) -> Call:
    variant = variants[0][1]
    binding = variant.signature.bind(args, named)
    if len(variants) > 1:
        sizes = {var.name: value for var, value in binding.values.items()}
        if index := choose([limits for limits, _ in variants], sizes):
            # Variants may name their parameters differently. Callers use the names of the first.
            by_name = dict(zip((param.name for param in variant.signature.inputs), args)) | dict(named)
            args = [by_name.pop(param.name) for param in variant.signature.inputs]
            variant = variants[index][1]
            binding = variant.signature.bind(args, by_name)
    signature = variant.signature
    values = {**binding.values, ir.SM_COUNT: 1}  # only scratch depends on it, and is sized anew for its device
    geometries = tuple(signature.geometry(buffer, values) for buffer in signature.buffers)
    irregular = frozenset(at for at, geometry in enumerate(geometries) if signature.is_irregular(at, geometry))
    given = dict(zip((param.name for param in signature.inputs), args)) | dict(named)
    scalars = [given.get(param.name) for param in signature.inputs if isinstance(param, ir.Var)]
    sharing, scalar_tensors = signature.sharing(binding.tensors), [x for x in scalars if hasattr(x, "requires_grad")]
    return Call(variant, binding.tensors, binding.values, geometries, irregular, sharing, scalar_tensors)
