"""Finds the kernel for a call's arguments, which under `torch.compile` have shapes but no memory."""

from __future__ import annotations

import contextvars
import inspect
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, NamedTuple

from glasstile.api import compiler
from glasstile.api.decorator import JITFunction
from glasstile.api.kernel import JITKernel
from glasstile.autotuner.digests import fingerprint
from glasstile.autotuner.interface import TunedFunction
from glasstile.diagnostics import ArgumentError, CompileError, Location
from glasstile.kernels.compile.dispatch import Family
from glasstile.kernels.guards import Guard, Guards
from glasstile.kernels.keys import value_key
from glasstile.kernels.memo import remember, surroundings
from glasstile.profiler.compare import as_list


def _hint(value: Any) -> Any:
    """What a symbol is in the call that is being traced. Asking leaves no guard."""
    return value.node.hint if _is_symbol(value) else value


def _is_symbol(value: Any) -> bool:
    torch = sys.modules["torch"]
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)


def _pinned(value: Any) -> Any:
    """A symbol's value, with a guard that has `torch.compile` trace again for another."""
    if isinstance(value, tuple | list) and any(map(_is_symbol, value)):
        return (list if isinstance(value, list) else tuple)(map(_pinned, value))
    return type(_hint(value))(value) if _is_symbol(value) else value


def _layout(tensor: Any) -> tuple[Any, ...]:
    return tuple(map(_hint, tensor.shape)), tuple(map(_hint, tensor.stride())), tensor.dtype, tensor.device


def text_of(kernel: JITKernel) -> str:
    """Return a text that is equal for kernels that compute the same."""
    return "".join(repr(variant.program) + str(kernel.out_idx) for _, variant in kernel.variants)


class _Origin(NamedTuple):
    """The last call that gave a kernel: its guard, the layouts of its tensors, and its other arguments."""

    guard: Guard
    layouts: Mapping[str, tuple[Any, ...]]
    others: Mapping[str, Any]


class Source:
    """`fixed` is the kernel, if there is only one. In the `role` "backward", a compiled one ignores `options`."""

    def __init__(self, given: Any, options: Mapping[str, Any], role: str = "kernel") -> None:
        self._given, self._options, self._role = given, options, role
        self._torch = sys.modules["torch"]
        self._real_types = self._torch.Tensor, self._torch.nn.Parameter
        self._kernels: dict[Hashable, tuple[Guard, JITKernel]] = {}
        self._guards = Guards(given)
        self._origins: dict[JITKernel, _Origin] = {}
        self.is_eager = isinstance(given, JITFunction)
        is_function = callable(given) and not isinstance(given, Family) and not hasattr(given, "program")
        self.fixed = None if is_function else self._compiled(given)
        if self.is_eager:
            self._refuse_options(given)
            if not given.is_eager:
                message = f"`{given.__name__}` makes kernels, so it is not known how it takes tensors"
                fix = f"pass what it returns, or a function of the tensors: `lambda x: {given.__name__}(*x.shape)`"
                raise CompileError("not_a_kernel", message, given._traceable.loc, fix=fix)
        if is_function:
            self.name = getattr(given, "__name__", "kernel")
            self.signature: inspect.Signature = given.signature if self.is_eager else inspect.signature(given)
            for name, each in self.signature.parameters.items():
                if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                    message = f"the parameters of `{self.name}` are matched by name, so it cannot have `{each}`"
                    raise CompileError("option", message, fix=f"make `{name}` an ordinary parameter")

    def _refuse_options(self, made: Any) -> None:
        if self._options and self._role != "backward":
            option = next(iter(self._options))
            fix = f"give `{option}` to `gt.jit` or `gt.compile`"
            raise CompileError("option", f"`{option}` comes too late for {made!r}", fix=fix)

    def _compiled(self, func: Any) -> JITKernel:
        if not isinstance(func, JITKernel):
            return compiler.compile(func, **self._options)
        self._refuse_options(func)
        return func

    def fingerprint(self) -> Any:
        """Identify the function that makes the kernels."""
        return fingerprint((self._given, self._options))

    def resolve(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[JITKernel, dict[str, Any], dict[str, Any]]:
        """For a call of the function: the kernel, the arguments that it takes, and the compile-time ones."""
        parameters = self.signature.parameters
        constants = {name: each for name, each in keywords.items() if self.is_eager and name not in parameters}
        bind = self.signature.bind_partial if self.is_eager else self.signature.bind  # tuning supplies the rest
        try:
            bound = bind(*args, **{name: each for name, each in keywords.items() if name not in constants})
        except TypeError as problem:
            raise ArgumentError("count", f"`{self.name}`: {problem}") from None
        given = bound.arguments | constants
        kernel = self.kernel_for(given)
        bound.apply_defaults()
        tuned = (kernel.config or ()) if self.is_eager else ()
        arguments = {name: each for name, each in bound.arguments.items() if name not in tuned} | constants
        inputs = [param.name for param in kernel.variants[0][1].signature.inputs]
        names = [name for name in inputs if name in arguments] if self.is_eager else list(arguments)[: len(inputs)]
        if len(names) < len(inputs):
            message = (
                f"the kernel of `{self.name}` takes {len(inputs)} arguments ({', '.join(inputs)}), not {len(names)}"
            )
            raise ArgumentError("count", message, kernel.program.loc, fix="pass them, or name outputs with `out_idx`")
        taken = {name: arguments.pop(name) for name in names}
        return kernel, taken, {k: _pinned(v) for k, v in arguments.items() if not isinstance(v, self._torch.Tensor)}

    def kernel_for(self, arguments: Mapping[str, Any]) -> JITKernel:
        """`arguments` are the function's, by name."""
        if self.fixed:
            return self.fixed
        run_time = self._given._run_time if self.is_eager else ()
        tensors = {name: each for name, each in arguments.items() if isinstance(each, self._torch.Tensor)}
        others = {k: _hint(v) if k in run_time else _pinned(v) for k, v in arguments.items() if k not in tensors}
        layouts = {name: _layout(each) for name, each in tensors.items()}
        key = (
            surroundings(),
            *layouts.items(),
            *[(name, type(each) if name in run_time else value_key(each)) for name, each in others.items()],
        )
        found = self._kernels.get(key)
        if found is None or not found[0].holds():
            is_real = all(type(x) in self._real_types and not x.is_meta for x in tensors.values())
            guard = self._guard(others)
            with self._guards.excusing_own_changes():
                kernel = self._make(tensors, others) if is_real else self._make_from_stand_ins(layouts, others)
            found = remember(self._kernels, key, (guard, kernel))
            self._origins[kernel] = _Origin(guard, layouts, others)
        # The kernel's own declarations guard the rest, so only what the function has looked at is pinned.
        seen = {name for plan in self._given._plans.values() for name in plan.inspected} if self.is_eager else tensors
        for name in tensors.keys() & seen:
            _pinned(tensors[name].shape)
        return found[1]

    def _guard(self, others: Mapping[str, Any]) -> Guard:
        return self._given.guard(**others) if self.is_eager else self._guards.present(others)

    def check_current(self, kernel: JITKernel) -> None:
        """Raise if the function would now give another kernel. A compiled graph calls the old one without asking it."""
        origin = self._origins.get(kernel)
        if origin is None or origin.guard.holds():
            return
        guard = self._guard(origin.others)
        with self._guards.excusing_own_changes():
            present = self._make_from_stand_ins(origin.layouts, origin.others)
        if text_of(present) != text_of(kernel):
            message = f"something that `{self.name}` reads has changed since PyTorch compiled a graph that calls it"
            fix = "pass that value as an argument, or call `torch.compiler.reset()` after changing it"
            raise ArgumentError("stale", message, kernel.program.loc, fix=fix)
        self._origins[kernel] = origin._replace(guard=guard)

    def _make(self, tensors: Mapping[str, Any], others: Mapping[str, Any]) -> JITKernel:
        if self.is_eager:
            return self._given.compile(**tensors, **others)
        made = self._given(**tensors, **others)
        if any(isinstance(each, self._torch.Tensor) for each in as_list(made)):
            raise self._gives_tensors()
        return self._compiled(made)

    def _make_from_stand_ins(self, layouts: Mapping[str, tuple[Any, ...]], others: Mapping[str, Any]) -> JITKernel:
        gpu = next((device for *_, device in layouts.values() if device.type == "cuda"), None)

        def make() -> JITKernel:
            with self._torch.cuda.device(gpu) if gpu else nullcontext():
                return self._make({name: self._stand_in(*layout) for name, layout in layouts.items()}, others)

        return _untraced(make)

    def _gives_tensors(self) -> CompileError:
        code = getattr(inspect.unwrap(self._given), "__code__", None)
        where = [Location(code.co_filename, code.co_firstlineno)] if code else []
        message = f"`{self.name}`, the operator's `{self._role}`, returns a tensor, but it must return a kernel"
        fix = "for a pass that is written in PyTorch, call the kernel in a `torch.autograd.Function` of your own"
        return CompileError("not_a_kernel", message, *where, fix=fix)

    def _stand_in(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any, device: Any) -> Any:
        """Only tuning reads it. It then holds random floats, or integers that are safe as indices."""
        torch = self._torch
        device = "cpu" if device.type == "meta" else device
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        if isinstance(self._given, TunedFunction):
            storage = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1])
            noise = torch.rand(storage.shape, generator=torch.Generator(device).manual_seed(0), device=device)
            storage.copy_(noise * 2 - 1) if dtype.is_floating_point else storage.zero_()
        return tensor


def _untraced(function: Callable[[], JITKernel]) -> JITKernel:
    """PyTorch's tracing modes belong to a thread, so in another one tensors are real and nothing is recorded."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(contextvars.copy_context().run, function).result()
