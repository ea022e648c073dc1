"""`gt.jit`: a factory that gives compiled kernels, or an eager-style function that compiles and runs when called."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from functools import cached_property, partial, update_wrapper
from types import MethodType
from typing import Any

from glasstile.api import compiler
from glasstile.api.kernel import JITKernel
from glasstile.diagnostics import ArgumentError, CompileError, Error
from glasstile.kernels.call import dynamo
from glasstile.kernels.compile.options import nearest
from glasstile.kernels.guards import Guard, Guards
from glasstile.kernels.keys import argument_key, tensor_or_value_key, value_key
from glasstile.kernels.memo import remember, surroundings
from glasstile.language.frontend.eager import Argument, EagerFunction, Probe
from glasstile.language.frontend.late_annotations import inheriting
from glasstile.language.frontend.program import PrimFunc
from glasstile.language.frontend.traceable import Traceable
from glasstile.language.ops.memory import TensorType
from glasstile.language.tracer.absent import lacking
from glasstile.runtime.tensors import describe

# From a pattern of what such a function has in TileLang to what replaces it.
_TILELANG = {
    r"out_idx|target\w*|pass_configs|compile_flags|execution_backend|verbose|debug_root_path": "see `.options`",
    r"mode|is_lazy_mode|initialize_jit_mode": "see `.is_eager`",
    r"func_source": "use `inspect.getsource` on `.func`",
    r"jit_impl|get_tunner": "a tuned function has `.compile` and `.get_tir` itself",
}


class JITFunction:
    """`options` go to `gt.compile`. Kernels are remembered by their compile-time values, and by a `Guard`."""

    __test__ = False  # so that pytest does not take a kernel named `test_...` for a test
    __getattr__ = lacking(_TILELANG)

    def __init__(self, func: Callable[..., Any], options: Mapping[str, Any]) -> None:
        dynamo.mark()
        self._traceable = Traceable(func)
        update_wrapper(self, func, updated=())
        self.func, self.options = func, dict(options)
        self._plans: dict[Hashable, Probe] = {}
        self._kernels: dict[Hashable, tuple[JITKernel, tuple[str, ...]]] = {}
        self._guards = Guards(func, self._traceable.outer.values())
        self._forms: dict[Hashable, Callable[[tuple[Any, ...]], Hashable]] = {}
        self._calls: dict[Hashable, tuple[Guard, Callable[[tuple[Any, ...]], Any]]] = {}

    @property
    def signature(self) -> inspect.Signature:
        return self._traceable.signature

    @cached_property
    def _eager(self) -> EagerFunction | None:
        return EagerFunction.of(self._traceable)

    @property
    def is_eager(self) -> bool:
        return self._eager is not None

    @cached_property
    def _run_time(self) -> frozenset[str]:
        """The parameters that are declared to be tensors or run-time scalars."""
        return frozenset(self._eager.run_time if self._eager else ())

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _BoundFunction(self, instance)

    def __reduce__(self) -> str:
        """By name, as the function itself would be."""
        return self.func.__qualname__

    def __repr__(self) -> str:
        return f"<gt.jit {self._traceable.name}{self.signature}>"

    @dynamo.opaque
    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        form, values = ((len(args), *keywords), (*args, *keywords.values())) if keywords else (len(args), args)
        key_of = self._forms.get(form) or remember(self._forms, form, self._key_function(len(args), keywords))
        key = key_of(values)
        found = self._calls.get(key)
        if found is None or not found[0].holds():
            guard = self.guard(*args, **keywords)
            kernel, names = self._specialise(args, keywords, complete=True)
            runner = self._runner(kernel, names, self._names(len(args), keywords))
            found = remember(self._calls, key, (guard, runner))
        return found[1](values)

    def guard(self, /, *args: Any, **keywords: Any) -> Guard:
        """Return the guard that tells whether the kernel for these arguments is still current."""
        parameters = self.signature.parameters
        given = {**dict(zip(self._names(len(args), ()), args)), **keywords}
        if any(each.kind is each.VAR_POSITIONAL for each in parameters.values()):
            given[""] = args
        return self._guards.present({name: value for name, value in given.items() if name not in self._run_time})

    def _names(self, positional: int, keywords: Iterable[str]) -> list[str]:
        """The parameter that each value of a call is for. Those that `*args` collects have none."""
        listed = [name for name, each in self.signature.parameters.items() if each.kind < each.VAR_POSITIONAL]
        return [*(listed + [""] * positional)[:positional], *keywords]

    def _key_function(self, positional: int, keywords: Iterable[str]) -> Callable[[tuple[Any, ...]], Hashable]:
        """Return what makes the key of a call of one form from its values. It is compiled, as every call runs it.

        An eager function sees no more of a tensor than its shape, strides and type.
        """
        names = self._names(positional, keywords)
        parts = (f"{'tensor' if name in self._run_time else 'other'}(values[{at}])" for at, name in enumerate(names))
        scope = {"tensor": argument_key, "other": tensor_or_value_key if self._eager else value_key}
        scope |= {"surroundings": surroundings, "form": (positional, *keywords)}  # type: ignore[dict-item]
        return eval(f"lambda values: (form, surroundings(), {', '.join(parts)})", scope)

    def _runner(self, kernel: JITKernel, taken: tuple[str, ...], given: list[str]) -> Callable[[tuple[Any, ...]], Any]:
        """What answers a call of one form, from its values."""
        if self._eager is None:
            return lambda values: kernel
        absent = [name for name in taken if name not in given]
        defaults = tuple(self.signature.parameters[name].default for name in absent)
        places = [(given + absent).index(name) for name in taken]
        if places == list(range(len(taken))) and not absent:
            return lambda values: kernel(*values[: len(places)])
        return lambda values: kernel(*map((values + defaults).__getitem__, places))

    def _bind(
        self, args: tuple[Any, ...], keywords: dict[str, Any], complete: bool
    ) -> tuple[dict[str, Any], dict[str, int]]:
        """The arguments by name, and the keywords that give the values of constants."""
        parameters = self.signature.parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        constants = {} if takes_any or not self._eager else {k: v for k, v in keywords.items() if k not in parameters}
        try:
            bound = self.signature.bind_partial(*args, **{k: v for k, v in keywords.items() if k not in constants})
        except TypeError as problem:
            raise ArgumentError("count", f"`{self._traceable.name}`: {problem}", self._traceable.loc) from None
        bound.apply_defaults()
        arguments = {}
        for name in parameters:
            if name not in bound.arguments and (complete or name not in self._run_time):
                raise ArgumentError(
                    "count", f"`{self._traceable.name}` needs a value for `{name}`", self._traceable.loc
                )
            value = bound.arguments.get(name, ...)
            is_type = (
                isinstance(value, TensorType) and not complete
            )  # it stands in for a tensor, to compile without one
            described = None if self._eager is None else value if is_type else describe(value, name)
            if described is None and name in self._run_time and isinstance(value, list | tuple | str):
                raise ArgumentError("type", f"`{name}` must be a tensor or a number, not a {type(value).__name__}")
            is_run_time = described is not None or (name in self._run_time and value is not None)
            arguments[name] = Argument(name, described) if is_run_time else value
        return arguments, constants

    def _identify(self, arguments: dict[str, Any], given: dict[str, int]) -> tuple[Hashable, Probe, dict[str, int]]:
        """The key of the compile-time values, the plan for them, and the value of each constant."""
        values = (x.description is None if isinstance(x, Argument) else value_key(x) for x in arguments.values())
        compile_time = {name: each for name, each in arguments.items() if not isinstance(each, Argument)}
        key = (self._guards.present(compile_time), *values, *sorted(given))
        if self._eager is None:
            return key, Probe({}, (), ()), {}
        if (plan := self._plans.get(key)) is None:
            with self._guards.excusing_own_changes():
                plan = remember(self._plans, key, self._eager.plan(arguments, given))
        for name in given.keys() - plan.constants:
            fix = nearest(name, [*self.signature.parameters, *plan.constants])
            raise ArgumentError("count", f"`{self._traceable.name}` has no parameter or constant `{name}`", fix=fix)
        found = {name: each.read(arguments[each.parameter].description) for name, each in plan.sources.items()}
        return key, plan, {**found, **given}

    def _trace(self, arguments: dict[str, Any], constants: dict[str, int]) -> tuple[Any, tuple[str, ...]]:
        with self._guards.excusing_own_changes(), inheriting(self._traceable.function, self._traceable.outer):
            if self._eager is not None:
                return self._eager.trace(arguments, constants)
            bound = inspect.BoundArguments(self.signature, arguments)  # type: ignore[arg-type]
            return self.func(*bound.args, **bound.kwargs), ()

    def _specialise(
        self, args: tuple[Any, ...], keywords: dict[str, Any], complete: bool
    ) -> tuple[JITKernel, tuple[str, ...]]:
        arguments, given = self._bind(args, keywords, complete)
        values, plan, constants = self._identify(arguments, given)

        def key(inspected: tuple[str, ...]) -> Hashable:
            seen = [(name, arguments[name].shape, arguments[name].dtype) for name in inspected]
            return surroundings(), values, value_key(constants), *seen

        found = self._kernels.get(key(plan.inspected))
        if found is not None:
            return found
        func, names = self._trace(arguments, constants)
        looked_at = [name for name, each in arguments.items() if isinstance(each, Argument) and each.inspected]
        plan = remember(self._plans, values, replace(plan, inspected=tuple(sorted({*plan.inspected, *looked_at}))))
        try:
            kernel = compiler.compile(func, **self.options)
        except CompileError as problem:
            raise problem.at(self._traceable.loc) from problem.__cause__
        return remember(self._kernels, key(plan.inspected), (kernel, names))

    @dynamo.opaque
    def compile(self, /, *args: Any, **keywords: Any) -> JITKernel:
        """The kernel for these arguments, without running it. Constants, by name, may stand in for tensors."""
        return self._specialise(args, keywords, complete=False)[0]

    def par_compile(
        self, configs: Iterable[Any], num_workers: int | None = None, ignore_error: bool = False, executor: Any = None
    ) -> list[JITKernel | None]:
        """`compile` in threads, for each mapping of keywords or tuple of arguments. An ignored failure gives `None`."""
        from concurrent.futures import ThreadPoolExecutor

        def one(config: Any) -> JITKernel | None:
            with suppress(*[Error] * ignore_error):
                return self.compile(**config) if isinstance(config, Mapping) else self.compile(*config)
            return None

        with ThreadPoolExecutor(num_workers) as pool:
            pending = [pool.submit(copy_context().run, one, config) for config in configs]  # with this thread's hooks
            return [each.result() for each in pending]

    def get_tir(self, /, *args: Any, **keywords: Any) -> PrimFunc:
        """The traced function for these arguments, not compiled."""
        arguments, given = self._bind(args, keywords, complete=False)
        return self._trace(arguments, self._identify(arguments, given)[2])[0]

    def get_kernel_source(self, /, *args: Any, **keywords: Any) -> str:
        return self.compile(*args, **keywords).get_kernel_source()


class _BoundFunction:
    """A `JITFunction` that is a method, with its object."""

    def __init__(self, function: JITFunction, instance: Any) -> None:
        self.function, self.instance = function, instance

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return self.function(self.instance, *args, **keywords)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.function, name)
        return partial(found, self.instance) if isinstance(found, MethodType) else found


def jit(func: Any = None, **options: Any) -> Any:
    """Decorate a function that returns a `T.prim_func`, or one in the eager style. `options` are `gt.compile`'s."""
    if func is None:
        return partial(jit, **options)
    return compiler.compile(func, **options) if isinstance(func, PrimFunc) else JITFunction(func, options)
