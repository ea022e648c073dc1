"""Registers a kernel with PyTorch's dispatcher: its schema, how to run it, and the shapes that it gives."""

from __future__ import annotations

import re
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from contextvars import ContextVar
from importlib import import_module
from typing import Any

from glasstile import ir
from glasstile.api.kernel import JITKernel
from glasstile.autotuner.digests import digest
from glasstile.diagnostics import ArgumentError, CompileError
from glasstile.kernels.call import autograd
from glasstile.kernels.keys import value_key
from glasstile.profiler.compare import as_list
from glasstile.pytorch import shapes
from glasstile.pytorch.sources import Source, text_of

_LIBRARY = "glasstile"
_WORD = r"[A-Za-z_][A-Za-z0-9_]*"
_uses = Counter[str]()
_versions: dict[str, str] = {}  # by the names that users gave
_is_chosen = ContextVar("is_chosen", default=False)


def call_chosen(op: Any, *args: Any) -> Any:
    """Call an operator whose kernel was chosen for this very call, and not when a graph was compiled."""
    token = _is_chosen.set(True)
    try:
        return op(*args)
    finally:
        _is_chosen.reset(token)


def check_name(name: Any) -> None:
    if name is not None and not (isinstance(name, str) and re.fullmatch(f"({_WORD}::)?{_WORD}", name)):
        raise CompileError("option", f"{name!r} cannot name an operator", fix='write it as "library::name"')


def qualified(name: str) -> str:
    return name if "::" in name else f"{_LIBRARY}::{name}"


def _digest(kernels: Sequence[JITKernel]) -> str:
    return f"{zlib.crc32(''.join(map(text_of, kernels)).encode()):08x}"


def claim_name(name: str, kernels: Sequence[JITKernel], further: Any) -> str:
    """The user's own name for an operator. PyTorch finds compiled graphs by it, so it is told what the name now means.

    `further` stands for the backward kernels that are yet to be made.
    """
    torch, name, version = sys.modules["torch"], qualified(name), digest(_digest(kernels), further)
    if _versions.setdefault(name, version) != version:
        _versions[name] = version
        torch.compiler.reset()  # the graphs in memory
    config: Any = import_module("torch._inductor.config")
    if hasattr(config, "unsafe_marked_cacheable_functions"):  # its values are versions, and go into each graph's key
        config.unsafe_marked_cacheable_functions = {**config.unsafe_marked_cacheable_functions, name: version}
    else:
        config.force_disable_caches = True
    return name


def unique_name(stem: str | None, *kernels: JITKernel) -> str:
    """PyTorch lets a later operator replace one of the same name, and keeps compiled graphs on disk by name."""
    stem = stem or (kernels[0].program.name if re.fullmatch(_WORD, kernels[0].program.name) else "kernel")
    name = qualified(f"{stem}_{_digest(kernels)}")
    _uses[name] += 1
    return name + f"_{_uses[name]}" * (_uses[name] > 1)


class Operator:
    """It takes `parameters`, and returns `results`: the kernel's outputs, then the `zeroed`, which it allocates.

    `source` is what gave the kernel.
    """

    def __init__(self, kernel: JITKernel, source: Source, zeroed: Collection[ir.Buffer] = ()) -> None:
        self.kernel, self._source, self._zeroed = kernel, source, list(zeroed)
        signature = self.signature = kernel.variants[0][1].signature
        given = [param for param in signature.inputs if param not in self._zeroed]
        self._named = shapes.unseen_sizes(signature, given)
        self.parameters = [*given, *self._named]
        self.results = [*(signature.buffers[position] for position in signature.outputs), *self._zeroed]
        self._tensors = [(at, param) for at, param in enumerate(given) if isinstance(param, ir.Buffer)]
        written = {position for _, variant in kernel.variants for position in variant.signature.written}
        self.updated = [at for at, buffer in self._tensors if signature.positions[buffer] in written]
        if not self._tensors:
            message = f"`{kernel.program.name}` takes no tensor, so PyTorch cannot tell its device"
            raise CompileError("option", message, kernel.program.loc, fix="pass an output in, without `out_idx`")

    def _conforming(self, args: Sequence[Any]) -> list[Any]:
        fitted = list(args)
        for at, buffer in self._tensors:
            fitted[at] = shapes.conforming(buffer, args[at])
        return fitted

    def sizes(self, args: Sequence[Any]) -> dict[ir.Var, Any]:
        return shapes.find_sizes(self.signature, dict(zip(self.parameters, self._conforming(args))))

    def _allocate(self, buffers: Sequence[ir.Buffer], args: Sequence[Any]) -> list[Any]:
        sizes = self.sizes(args)
        return [shapes.empty(buffer, sizes, args[self._tensors[0][0]]) for buffer in buffers]

    def _run(self, *args: Any) -> Any:
        if not _is_chosen.get():
            self._source.check_current(self.kernel)
        fitted = self._conforming(args)
        if self._zeroed or self._named:
            zeros = [each.zero_() for each in self._allocate(self._zeroed, fitted)]
            values = dict(zip([*self.parameters, *self._zeroed], [*fitted, *zeros]))
            named = {size.name: values[size] for size in self._named if size not in self.signature.inputs}
            outputs = self.kernel(*[values[param] for param in self.signature.inputs], **named)
        else:
            zeros, outputs = [], self.kernel(*fitted)
        for at in self.updated:
            if fitted[at] is not args[at]:
                args[at].copy_(fitted[at])
        return _returned([*as_list(outputs), *zeros])

    def _describe(self, *args: Any) -> Any:
        return _returned(self._allocate(self.results, args))

    def register(self, name: str) -> Any:
        """The `CustomOpDef`."""
        names = [param.name for param in self.parameters]
        if len(set(names)) < len(names) or not all(re.fullmatch(_WORD, each) for each in names):
            names = [f"argument{at}" for at in range(len(names))]
        kinds = [f"Tensor(a{at}!)" if at in self.updated else _kind(each) for at, each in enumerate(self.parameters)]
        taken = ", ".join(map(" ".join, zip(kinds, names)))
        given = "Tensor" if len(self.results) == 1 else f"({', '.join(['Tensor'] * len(self.results))})"
        define = sys.modules["torch"].library.custom_op
        op = define(name, self._run, mutates_args=[names[at] for at in self.updated], schema=f"({taken}) -> {given}")
        op.register_fake(self._describe)
        op.__deepcopy__ = lambda memo: op  # so that a model which holds it can be copied
        self._watch_derivatives(op)
        if any(_kind(each) == "float" for each in self.parameters):
            self._refuse_differentiable_scalars(op, names)
        return op

    def _refuse_differentiable_scalars(self, op: Any, names: Sequence[str]) -> None:
        """PyTorch turns a tensor that is given for a float into a number before autograd sees the call."""
        torch, program, overload = sys.modules["torch"], self.kernel.program, op._opoverload
        floats = [(at, names[at]) for at, each in enumerate(self.parameters) if _kind(each) == "float"]

        def call(_: Any, *args: Any, **keywords: Any) -> Any:
            for at, name in floats:
                given = args[at] if at < len(args) else keywords.get(name)
                if isinstance(given, torch.Tensor) and given.requires_grad and torch.is_grad_enabled():
                    message = f"`{name}` requires a gradient, but `{program.name}` takes it as a number"
                    fix = f"declare it as a tensor, or pass `{name}.detach()`"
                    raise ArgumentError("backward", message, program.loc, fix=fix)
            return overload(*args, **keywords)

        op.__class__ = type(type(op).__name__, (type(op),), {"__call__": call})

    def _watch_derivatives(self, op: Any) -> None:
        """PyTorch's own autograd kernel drops tangents, and takes an argument that was written for a constant.

        It is registered for all devices at once, so one for a single device comes first, and can call it.
        """
        torch, program = sys.modules["torch"], self.kernel.program
        usual = torch._library.autograd.make_autograd_impl(op._opoverload, op)

        def watched(keys: Any, *args: Any) -> Any:
            tensors = [args[at] for at, _ in self._tensors]
            if not self.updated:
                autograd.refuse_tangents(program, tensors)
                return usual(keys, *args)
            updated = [args[at] for at in self.updated]
            sources = autograd.sources(program, tensors, updated)
            results = usual(keys, *args)
            autograd.cut_off(program, updated, sources)
            return results

        for key in ("AutogradCPU", "AutogradCUDA"):
            op._lib.impl(op._name, watched, key, with_keyset=True)


def _kind(param: shapes.Parameter) -> str:
    if isinstance(param, ir.Buffer):
        return "Tensor"
    return "bool" if param.dtype == ir.BOOL else "float" if param.dtype.is_float else "SymInt"


def _returned(tensors: Sequence[Any]) -> Any:
    return tuple(tensors) if len(tensors) > 1 else tensors[0] if tensors else None


def choosing(source: Source, register: Callable[[JITKernel, Sequence[str], dict[str, Any]], Any]) -> Any:
    """A function that calls the operator for its arguments' shapes. `torch.compile` runs it as it traces.

    `register` is given a kernel, the names of the arguments that it takes, and the other arguments.
    """
    operators: dict[Hashable, Any] = {}

    def call(*args: Any, **keywords: Any) -> Any:
        kernel, taken, rest = source.resolve(args, keywords)
        key = kernel, value_key(rest)
        if key not in operators:
            operators[key] = register(kernel, list(taken), rest)
        return call_chosen(operators[key], *taken.values())

    return traced_through(call, source.name)


def traced_through(call: Any, name: str) -> Any:
    """`call` as a function that `torch.compile` runs in every process, in place of finding its graphs on disk."""
    # `torch.compile` tells functions apart by their code objects, which closures would share.
    call.__name__ = call.__qualname__ = name if re.fullmatch(_WORD, name) else "kernel"
    call.__code__ = call.__code__.replace(co_name=call.__name__)
    return sys.modules["torch"].compiler.allow_in_graph(call)
