"""Ties a backward kernel to an operator, by the names of their parameters."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from glasstile import ir
from glasstile.api.kernel import JITKernel
from glasstile.diagnostics import ArgumentError, CompileError
from glasstile.kernels.compile.options import nearest
from glasstile.profiler.compare import as_list
from glasstile.pytorch.operators import Operator, call_chosen, claim_name, qualified, unique_name
from glasstile.pytorch.sources import Source

_PREFIXES = ("d", "grad_")


def _by_gradient_name(params: Sequence[Any]) -> dict[str, int]:
    tensors = [(at, each) for at, each in enumerate(params) if isinstance(each, ir.Buffer)]
    return {prefix + each.name: at for at, each in tensors for prefix in _PREFIXES}


@cache
def _unless_nonzero() -> Any:
    """Return an operator that copies its first tensor, and raises unless its second is zero.

    A compiled graph gives zeros for each output that the loss does not use, so only the values tell. While a CUDA graph
    is captured they cannot be read, and the copy becomes NaN in place of an error.
    """
    torch = sys.modules["torch"]

    def run(passed: Any, gradient: Any, message: str) -> Any:
        is_used = (gradient != 0).any()
        if not (gradient.is_cuda and torch.cuda.is_current_stream_capturing()) and is_used:
            raise ArgumentError(
                "backward", message, fix="give the backward kernel that parameter, or detach the result"
            )
        return torch.where(is_used, torch.nan, passed).contiguous()

    schema = "(Tensor passed, Tensor gradient, str message) -> Tensor"
    op = torch.library.custom_op(qualified("unless_nonzero"), run, mutates_args=(), schema=schema)
    op.register_fake(lambda passed, gradient, message: passed.new_empty(passed.shape))
    return op


class _Backward:
    """One backward kernel as an operator, with where each of its arguments comes from and each result goes."""

    def __init__(self, forward: Operator, kernel: JITKernel, source: Source) -> None:
        self.forward, signature = forward, kernel.variants[0][1].signature
        known = {each.name for each in (*forward.parameters, *forward.results, *forward.kernel.program.sizes)}
        self.incoming = {name: at for name, at in _by_gradient_name(forward.results).items() if name not in known}
        known |= self.incoming.keys()
        others = [each for each in signature.inputs if each.name not in known]
        zeroed = [each for each in others if isinstance(each, ir.Buffer)]
        zeroed = [each for each in zeroed if signature.positions[each] in signature.written]
        self.operator = Operator(kernel, source, zeroed)
        self.names = [each.name for each in self.operator.parameters]
        for name in self.names:
            if name not in known:
                notes = [
                    f"it can be given: {', '.join(sorted(each for each in known if not each.startswith('grad_')))}"
                ]
                raise self._error(
                    f"reads `{name}`, which the forward kernel does not have", notes, nearest(name, known)
                )
        self.incoming = {name: at for name, at in self.incoming.items() if name in self.names}
        # What the forward kernel gives only for this one to read, as PyTorch's own layer norm does with its mean.
        read = (at for at, each in enumerate(forward.results) if each.name in self.names)
        self.statistics = [at for at in read if at not in self.incoming.values()]
        outgoing = _by_gradient_name(forward.parameters)
        self.outgoing = {outgoing[x.name]: at for at, x in enumerate(self.operator.results) if x.name in outgoing}
        if not self.incoming or not self.outgoing:
            problem = "gives the gradient of no input" if self.incoming else "takes the gradient of no output"
            raise self._error(problem, [], "name the gradient of `X` as `dX` or `grad_X`")
        self.op = self.operator.register(unique_name(None, kernel))
        self._unless_nonzero = _unless_nonzero()  # defined now, since a stored graph may name it

    def _error(self, problem: str, notes: list[str], fix: str) -> CompileError:
        mine, theirs = self.operator.kernel.program, self.forward.kernel.program
        message, labels = f"the backward kernel `{mine.name}` {problem}", ["backward", "forward"]
        return CompileError("backward", message, mine.loc, theirs.loc, labels=labels, notes=notes, fix=fix)

    def save(self, context: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        forward = self.forward
        params = dict(zip([*forward.parameters, *forward.results], [*inputs, *outputs]))
        if set(self.names) - {each.name for each in params} - self.incoming.keys():
            params |= forward.sizes(inputs).items()
        wanted = {param: value for param, value in params.items() if param.name in self.names}
        tensors = {param.name: value for param, value in wanted.items() if isinstance(param, ir.Buffer)}
        context.save_for_backward(*tensors.values())
        context.plan, context.tensor_names = self, list(tensors)
        context.scalars = {param.name: value for param, value in wanted.items() if isinstance(param, ir.Var)}
        context.mark_non_differentiable(*[outputs[at] for at in self.statistics])
        context.set_materialize_grads(False)  # so that an output which the loss does not use shows as `None`
        context.layouts = [(each.shape, each.dtype) for each in outputs]

    def apply(self, context: Any, incoming: Sequence[Any]) -> tuple[Any, ...]:
        for at, param in enumerate(self.forward.parameters):
            if context.needs_input_grad[at] and at not in self.outgoing:
                program = self.operator.kernel.program
                message = f"`{param.name}` requires a gradient, but `{program.name}` gives no `d{param.name}`"
                raise ArgumentError("backward", message, program.loc, fix=f"pass `{param.name}.detach()`")
        values = dict(zip(context.tensor_names, context.saved_tensors)) | context.scalars
        given = next((each for each in incoming if each is not None), None)
        if given is None:
            return (None,) * len(self.forward.parameters)
        for name, at in self.incoming.items():
            shape, dtype = context.layouts[at]
            values[name] = given.new_zeros(shape, dtype=dtype) if incoming[at] is None else incoming[at]
        for at, gradient in enumerate(incoming):
            if gradient is not None and at not in (*self.incoming.values(), *self.statistics):
                name, output = next(iter(self.incoming)), self.forward.results[at].name
                message = f"the result `{output}` has a gradient, but `{self.operator.kernel.program.name}` takes no"
                values[name] = self._unless_nonzero(values[name], gradient, f"{message} `d{output}`")
        args = [values[name] for name in self.names]
        for at in self.operator.updated:  # autograd may hand the same tensor to others
            args[at] = args[at].clone()
        results = as_list(call_chosen(self.op, *args))
        return tuple(
            results[self.outgoing[at]] if at in self.outgoing else None for at in range(len(self.forward.parameters))
        )


def differentiable(
    forward_source: Source,
    source: Source | None,
    name: str | None,
    is_exact_name: bool,
    kernel: JITKernel,
    aliases: Sequence[str],
    constants: Mapping[str, Any],
) -> Any:
    """The operator for `kernel`, with the backward kernel that `source` gives, if any.

    A function that chose `kernel` calls its inputs by the `aliases`, and was also given the `constants`.
    """
    forward = Operator(kernel, forward_source)
    if source and forward.updated:
        updated = forward.parameters[forward.updated[0]].name
        message = f"`{kernel.program.name}` writes to its argument `{updated}`, so autograd cannot differentiate it"
        raise CompileError("backward", message, kernel.program.loc, fix="name its outputs with `out_idx`")
    plans = {source.fixed: _Backward(forward, source.fixed, source)} if source and source.fixed else {}
    if name and is_exact_name:
        op = forward.register(claim_name(name, [kernel, *plans], source and not source.fixed and source.fingerprint()))
    else:
        op = forward.register(unique_name(name, kernel, *plans))
    if source is None:
        return op

    def backward_kernel(inputs: Sequence[Any], outputs: Sequence[Any]) -> JITKernel:
        known = {name: outputs[at] for name, at in _by_gradient_name(forward.results).items()}  # for their shapes
        known |= {**constants, **dict(zip(aliases, inputs))}
        known |= {each.name: x for each, x in zip([*forward.parameters, *forward.results], [*inputs, *outputs])}
        for wanted, each in source.signature.parameters.items():
            if wanted not in known and each.default is each.empty and not source.is_eager:
                message = f"`{source.name}` takes `{wanted}`, which the forward kernel does not have"
                raise CompileError("backward", message, kernel.program.loc, fix=nearest(wanted, known))
        return source.kernel_for({name: known[name] for name in source.signature.parameters if name in known})

    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:  # PyTorch passes these by name
        chosen = source.fixed or backward_kernel(inputs, as_list(output))
        if chosen not in plans:
            plans[chosen] = _Backward(forward, chosen, source)
        plans[chosen].save(ctx, inputs, as_list(output))

    op.register_autograd(lambda context, *incoming: context.plan.apply(context, incoming), setup_context=save)
    return op
