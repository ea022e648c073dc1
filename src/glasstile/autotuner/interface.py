"""`gt.autotune`, and the two other ways in that TileLang has."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from glasstile.api.decorator import JITFunction
from glasstile.api.kernel import JITKernel
from glasstile.autotuner.results import Config, TunedKernel
from glasstile.autotuner.search import Search
from glasstile.autotuner.settings import Settings, list_configs
from glasstile.diagnostics import CompileError
from glasstile.kernels.compile.hooks import active_hooks
from glasstile.kernels.compile.options import nearest
from glasstile.language.frontend.program import PrimFunc
from glasstile.language.tracer.absent import lacking
from glasstile.runtime.tensors import describe, is_tensor

_inputs: ContextVar[Sequence[Any] | None] = ContextVar("autotune_inputs", default=None)


@contextmanager
def set_autotune_inputs(*args: Any) -> Iterator[None]:
    """Inside, tuning uses these arguments, or this list of them, in place of made-up ones. They are never changed."""
    token = _inputs.set(args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args)
    try:
        yield
    finally:
        _inputs.reset(token)


def _seen_by_a_trace(value: Any) -> Any:
    tensor = describe(value)
    return value if tensor is None else (tensor.dtype, tensor.shape, tensor.strides)


class TunedFunction(JITFunction):
    """A `gt.jit` function that finds the parameters which a call leaves out."""

    def __init__(self, function: JITFunction, configs: Any, settings: Settings) -> None:
        super().__init__(function.func, function.options)
        self.configs = configs if callable(configs) else list_configs(configs, (), {})
        self._settings = settings
        self._tuned: dict[Any, TunedKernel] = {}

    def _without_overridden(
        self, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A call's arguments, less those in `do_not_specialize` that every configuration sets."""
        if not self._settings.do_not_specialize:
            return args, keywords
        configs = list_configs(self.configs, args, keywords)
        overridden = {name for name in self._settings.do_not_specialize if all(name in each for each in configs)}
        positional = self._names(len(args), ())
        kept = next((at for at, name in enumerate(positional) if name in overridden), len(args))
        named = dict(zip(positional[kept:], args[kept:])) | keywords
        return args[:kept], {name: value for name, value in named.items() if name not in overridden}

    def _open_configs(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> list[Config] | None:
        """The configurations without what the call gives, or `None` if the call has made its own choice."""
        parameters = self.signature.parameters
        configs = list_configs(self.configs, args, keywords)
        tuned = {name for config in configs for name in config}
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            for name in sorted(tuned - {*parameters, "pass_configs"}):
                message = f"a configuration sets `{name}`, which is not a parameter of `{self._traceable.name}`"
                raise CompileError("option", message, self._traceable.loc, fix=nearest(name, parameters))
        positional = [name for name, each in parameters.items() if each.kind < each.VAR_POSITIONAL]
        passed = {*positional[: len(args)], *keywords} & tuned
        if not passed:
            return configs
        if all(parameters[name].default is not parameters[name].empty for name in parameters.keys() & tuned - passed):
            return None
        agreeing = [each for each in configs if all(each.get(name) == keywords.get(name) for name in passed)]
        rest = [{name: each[name] for name in each if name not in passed} for each in agreeing or configs]
        return list({repr(each): each for each in rest}.values())

    def _specialise(
        self, args: tuple[Any, ...], keywords: dict[str, Any], complete: bool
    ) -> tuple[JITKernel, tuple[str, ...]]:
        args, keywords = self._without_overridden(args, keywords)
        configs = self._open_configs(args, keywords)
        if configs is None:
            return super()._specialise(args, keywords, complete)
        given = _inputs.get()
        if given is None and self.is_eager:
            given = self._run_time_arguments(args, keywords)

        def trace(config: Config) -> PrimFunc:
            self._bind(args, keywords | config, complete)
            return JITFunction.get_tir(self, *args, **keywords, **config)

        def source() -> Any:
            values = [*enumerate(args), *sorted(keywords.items())]
            return self.func, *[(name, _seen_by_a_trace(value) if self.is_eager else value) for name, value in values]

        search = Search(self._traceable.name, configs, trace, source, self.options, self._settings, given)
        key = search.key(), active_hooks()
        kernel = self._tuned.get(key)
        if kernel is None or not search.would_give(kernel):
            kernel = self._tuned[key] = search.run()
        return kernel, tuple(param.name for param in kernel.variants[0][1].signature.inputs)

    def _run_time_arguments(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any] | None:
        """What an eager-style call will pass to its kernel, if it gives all of that."""
        parameters = self.signature.parameters
        values = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
        values |= dict(zip(parameters, args)) | keywords
        names = [name for name in parameters if name in self._run_time or is_tensor(values.get(name))]
        if any(name not in values for name in names):
            return None
        return [values[name] for name in names if values[name] is not None]

    def get_tir(self, /, *args: Any, **keywords: Any) -> PrimFunc:
        if self._open_configs(*self._without_overridden(args, keywords)) is None:
            return super().get_tir(*args, **keywords)
        return self.compile(*args, **keywords).prim_func


def autotune(func: Any = None, *, configs: Any, **options: Any) -> Any:
    """Decorate a `gt.jit` function, so that a call which leaves out the parameters in `configs` gets the fastest.

    configs   A list of keyword dicts, a dict of lists whose every combination is tried, or a function giving either.
    ref_prog  Takes the kernel's arguments and gives its results. A candidate that differs is dropped.
              Without it, the candidates are compared with each other.
    sizes     Representative values of dynamic sizes, as in `{"m": [16, 256]}`. Each is tuned, giving a family.
    keep      Time only this many, which are predicted fastest. With 1, take the predicted winner without timing it.
    executor  A `concurrent.futures` executor to run the candidates with.

    docs/tuning.md has the other options.
    """
    settings = Settings.of(options)
    if func is None:
        return partial(autotune, configs=configs, **options)
    if isinstance(func, PrimFunc | JITKernel):
        fix = "put `@gt.autotune` above `@gt.jit`, on a function whose parameters the configurations set"
        raise CompileError("option", "a kernel that is already traced has nothing to tune", func.program.loc, fix=fix)
    return TunedFunction(func if isinstance(func, JITFunction) else JITFunction(func, {}), configs, settings)


class AutoTuner:
    """`gt.autotune` step by step, for a function whose parameters are all tuned or have defaults."""

    __getattr__ = lacking(
        {r"\w+_args|\w*cache\w*|jit_\w+": "give options to `set_compile_args` and `set_profile_args`"}
    )

    def __init__(self, fn: Callable[..., Any], configs: Any) -> None:
        self._function = fn if isinstance(fn, JITFunction) else JITFunction(fn, {})
        self.fn, self.configs = self._function.func, configs
        self._compile_options: Mapping[str, Any] = self._function.options
        self._options: dict[str, Any] = {}
        self._inputs: Sequence[Any] | None = None

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: Any) -> AutoTuner:
        return cls(kernel, configs)

    def set_compile_args(self, out_idx: Any = None, target: Any = None, **options: Any) -> AutoTuner:
        """The options of `gt.compile`."""
        given = {"out_idx": out_idx, "target": target, **options}
        self._compile_options = {**self._compile_options, **{k: v for k, v in given.items() if v is not None}}
        return self

    def set_profile_args(self, **options: Any) -> AutoTuner:
        """The options of `gt.autotune`. Inputs from a surrounding `set_autotune_inputs` are kept for `run`."""
        Settings.of(options)
        self._options |= options
        self._inputs = _inputs.get()
        return self

    def run(self, *warmup_rep_timeout: float, **options: Any) -> TunedKernel:
        """Takes the options of `gt.autotune` too."""
        options = self._options | dict(zip(("warmup", "rep", "timeout"), warmup_rep_timeout)) | options
        tuned = autotune(JITFunction(self._function.func, self._compile_options), configs=self.configs, **options)
        if self._inputs is None or _inputs.get() is not None:
            return tuned.compile()
        with set_autotune_inputs(self._inputs):
            return tuned.compile()

    __call__ = run
