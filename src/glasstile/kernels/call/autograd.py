"""What PyTorch's autograd learns of a call: that tensors were written, and that their values have no derivative.

Without it a backward pass would use a saved tensor that was overwritten, or take a kernel's result for a constant.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from glasstile import ir
from glasstile.diagnostics import ArgumentError
from glasstile.kernels.call.calls import Call

_GIVE_A_BACKWARD = "make it an operator with `gt.torch_op(kernel, backward=...)`, or pass detached tensors"


@cache
def version_bumper() -> Callable[[tuple[Any, ...]], None]:
    """`torch.autograd.graph.increment_version` for a tuple of tensors, less its Python frame where that can be."""
    torch = sys.modules["torch"]
    try:
        torch._C._increment_version(())
    except (
        AttributeError,
        RuntimeError,
        TypeError,
    ):  # before PyTorch 2.5 it takes one tensor, which must have a version

        def bump(tensors: tuple[Any, ...]) -> None:
            for each in tensors:
                if not each.is_inference():
                    torch.autograd.graph.increment_version(each)

        return bump
    return torch._C._increment_version


def refuse_tangents(program: ir.Program, tensors: Sequence[Any]) -> None:
    """Raise if forward-mode differentiation follows one of `tensors`."""
    torch = sys.modules["torch"]
    forward = torch.autograd.forward_ad
    if forward._current_level < 0 or not torch._C._is_fwd_grad_enabled():
        return
    if any(forward.unpack_dual(each).tangent is not None for each in tensors):
        fix = "call it in a `torch.autograd.Function` that has a `jvp`, or pass detached tensors"
        raise ArgumentError("backward", f"`{program.name}` has no forward-mode derivative", program.loc, fix=fix)


@cache
def _without_derivative() -> Any:
    torch = sys.modules["torch"]

    def forward(context: Any, result: Any, program: ir.Program, *sources: Any) -> Any:
        context.program = program
        context.mark_dirty(result)
        return result

    def backward(context: Any, gradient: Any) -> Any:
        message = f"a gradient is asked for through `{context.program.name}`, which has no backward kernel"
        raise ArgumentError("backward", message, context.program.loc, fix=_GIVE_A_BACKWARD)

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("KernelWithoutDerivative", (torch.autograd.Function,), members)


def _is_parameter(tensor: Any) -> bool:
    """Whether it is a leaf that requires a gradient, or a view of one. Autograd gives neither a history."""
    base = tensor._base
    return (tensor.requires_grad and tensor.is_leaf) or (base is not None and base.requires_grad and base.is_leaf)


def sources(program: ir.Program, read: Sequence[Any], written: Sequence[Any]) -> list[Any]:
    """Before a launch: the tensors whose gradients its results would feed. Raises for what autograd cannot record.

    A parameter may be updated from itself and from constants, as by an optimiser. It stays a leaf with a new value.
    """
    refuse_tangents(program, [*read, *written])
    if not sys.modules["torch"].is_grad_enabled():
        return []
    found = [each for each in (*read, *written) if each.requires_grad]
    updated = [each for each in written if _is_parameter(each)]
    if updated and any(all(each is not other for other in updated) for each in found):
        message = f"`{program.name}` writes to a leaf that requires a gradient, from another tensor that requires one"
        raise ArgumentError("backward", message, program.loc, fix="call it under `torch.no_grad()`")
    return found


def cut_off(program: ir.Program, results: Sequence[Any], found: Sequence[Any]) -> None:
    """After a launch: have a backward pass raise if it reaches `results`. `found` is what `sources` gave."""
    for result in results if found else ():
        if result.is_floating_point() and not result.is_inference() and not _is_parameter(result):
            _without_derivative().apply(result, program, *[each for each in found if each is not result])


class Recording:
    """Make it before a call's launch, and `finish` it afterwards. It ignores the tensors of other libraries."""

    def __init__(self, call: Call) -> None:
        self._call, signature = call, call.variant.signature
        used = [*self._owners(signature.used), *call.scalar_tensors]
        self._sources = sources(signature.program, used, self._owners(signature.written)) if used else []

    def _owners(self, positions: Any) -> list[Any]:
        tensors = (self._call.tensors[at] for at in positions)
        return [each.owner for each in tensors if each and each.library == "torch"]

    def finish(self) -> None:
        signature = self._call.variant.signature
        if updated := self._owners(signature.written.difference(signature.outputs)):
            version_bumper()(tuple(updated))
        cut_off(signature.program, self._owners(signature.written), self._sources)
