"""What PyTorch's autograd learns of a call: that tensors were written, and that their values have no derivative.

Without it a backward pass would use a saved tensor that was overwritten, or take a kernel's result for a constant.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from functools import cache
from itertools import compress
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


def is_being_recorded() -> bool:
    """Whether `torch.jit.trace` or `make_fx` is making a graph, from which a plain kernel's launch would be missing.

    The first records a `torch.autograd.Function` whole. Inside one, forward-mode derivatives are off.
    """
    core = sys.modules["torch"]._C
    if core._is_tracing():
        return core._is_fwd_grad_enabled() or sys.modules["torch"].is_inference_mode_enabled()
    return core._get_dispatch_mode(core._TorchDispatchModeKey.PROXY) is not None


def _no_backward_kernel(program: ir.Program) -> str:
    return f"a gradient is asked for through `{program.name}`, which has no backward kernel: {_GIVE_A_BACKWARD}"


@cache
def _without_derivative() -> Callable[..., Any]:
    """Return what gives a tensor, in place, a history that ends in an error."""
    torch = sys.modules["torch"]

    def forward(context: Any, result: Any, program: ir.Program, *sources: Any) -> Any:
        context.program = program
        context.mark_dirty(result)
        return result

    def backward(context: Any, gradient: Any) -> Any:
        raise RuntimeError(_no_backward_kernel(context.program))

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type("KernelWithoutDerivative", (torch.autograd.Function,), members)
    direct: Any = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    is_transformed = torch._C._are_functorch_transforms_active  # only then is the Python around `apply` needed
    return lambda *args: function.apply(*args) if is_transformed() else direct(*args)


def _is_parameter(tensor: Any) -> bool:
    """Whether a tensor that requires a gradient is a leaf, or a view of one. Autograd gives neither a history."""
    return tensor.is_leaf or ((base := tensor._base) is not None and base.requires_grad and base.is_leaf)


def sources(program: ir.Program, read: Sequence[Any], written: Sequence[Any]) -> list[Any]:
    """Before a launch: the tensors whose gradients its results would feed. Raises for what autograd cannot record.

    A parameter may be updated from itself and from constants, as by an optimiser. It stays a leaf with a new value.
    """
    refuse_tangents(program, [*read, *written])
    if not sys.modules["torch"].is_grad_enabled():
        return []
    found = [each for each in (*read, *written) if each.requires_grad]
    _refuse_written_leaves(program, written, found)
    return found


def _refuse_written_leaves(program: ir.Program, written: Sequence[Any], found: Sequence[Any]) -> None:
    updated = [each for each in written if each.requires_grad and _is_parameter(each)]
    if updated and any(all(each is not other for other in updated) for each in found):
        message = f"`{program.name}` writes to a leaf that requires a gradient, from another tensor that requires one"
        raise ArgumentError("backward", message, program.loc, fix="call it under `torch.no_grad()`")


def cut_off(program: ir.Program, results: Sequence[Any], found: Sequence[Any]) -> None:
    """After a launch: have a backward pass raise if it reaches `results`. `found` is what `sources` gave."""
    for result in results if found else ():
        if not result.requires_grad:
            if result.is_floating_point() and not result.is_inference():
                _without_derivative()(result, program, *found)
        elif not _is_parameter(result):
            _without_derivative()(result, program, *[each for each in found if each is not result])


def recorder(
    program: ir.Program, allocate: Sequence[Callable[[], Any]], is_source: Sequence[bool], is_written: Sequence[bool]
) -> Callable[..., Sequence[Any]]:
    """Return what takes the arguments of a repeated call, before its launch, and gives its new outputs first.

    It does the work of `sources` and `cut_off`. An argument `is_source` if it is used and requires a gradient.
    """
    if allocate and not any(is_written) and all(program.params[at].dtype.is_float for at in program.outputs):
        # PyTorch's own node for a missing derivative is quicker than one in Python, but cannot be put on in place.
        makers, names = (
            {f"make{at}": each for at, each in enumerate(allocate)},
            [f"a{at}" for at in range(len(is_source))],
        )
        operands = [*(f"{each}()" for each in makers), *compress(names, is_source)]
        fail = sys.modules["torch"]._C._functions.DelayedError(_no_backward_kernel(program), len(operands))
        return eval(f"lambda {', '.join(names)}: fail({', '.join(operands)})", {"fail": fail, **makers})
    may_be_leaf = any(map(operator.and_, is_source, is_written))

    def record(*args: Any) -> Sequence[Any]:
        found, results = [*compress(args, is_source)], [*compress(args, is_written)]
        if may_be_leaf:
            _refuse_written_leaves(program, results, found)
        outputs = [make() for make in allocate] if allocate else []
        cut_off(program, results + outputs, found)
        return outputs

    return record


class Recording:
    """Make it before a call's launch, and `finish` it afterwards. It ignores the tensors of other libraries."""

    def __init__(self, call: Call) -> None:
        self._call, signature = call, call.variant.signature
        used = [*self._owners(signature.used), *call.scalar_tensors]
        if used and is_being_recorded():
            message = f"PyTorch is tracing a graph, which would leave out the launch of `{signature.program.name}`"
            raise ArgumentError("trace", message, signature.program.loc, fix="make it an operator with `gt.torch_op`")
        self._sources = sources(signature.program, used, self._owners(signature.written)) if used else []
        if self._sources:
            self._refuse_other_libraries()

    def _refuse_other_libraries(self) -> None:
        """Raise if a result that should carry a gradient goes to an array that cannot, as `tensor.numpy()` does."""
        call, signature = self._call, self._call.variant.signature
        for at in sorted(signature.written):
            buffer, tensor = signature.buffers[at], call.tensors[at]
            if tensor is None and at not in signature.outputs:  # scratch
                continue
            like = tensor or call.leader
            if buffer.dtype.is_float and (like is None or like.library != "torch"):
                message = (
                    f"`{signature.program.name}` takes a tensor that requires a gradient, and would lose it in"
                    f" `{buffer.name}`, which is no PyTorch tensor"
                )
                fix = "pass `tensor.detach()`, or call it under `torch.no_grad()`"
                raise ArgumentError("backward", message, signature.program.loc, fix=fix)

    def _owners(self, positions: Any) -> list[Any]:
        tensors = (self._call.tensors[at] for at in positions)
        return [each.owner for each in tensors if each and each.library == "torch"]

    def finish(self) -> None:
        signature = self._call.variant.signature
        if updated := self._owners(signature.written.difference(signature.outputs)):
            version_bumper()(tuple(updated))
        cut_off(signature.program, self._owners(signature.written), self._sources)
