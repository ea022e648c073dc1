"""The decorators `T.prim_func` and `T.macro`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import update_wrapper
from types import MethodType
from typing import Any

from glasstile.diagnostics import CompileError, collect_remarks
from glasstile.language.frontend.control import Body
from glasstile.language.frontend.eager import traced_as_declared
from glasstile.language.frontend.program import PrimFunc, finish, parameter
from glasstile.language.frontend.traceable import Traceable, reporting, start
from glasstile.language.ops.tensors import Ref
from glasstile.language.tracer.absent import lacking
from glasstile.language.tracer.buffers import Element, Handle, Variable
from glasstile.language.tracer.tracing import (
    current,
    error,
    settled,
    tracing,
)


class macro:
    """A function whose statements are inlined. Buffers pass by reference, and scalars by value unless `T.Ref`."""

    is_macro = True

    __getattr__ = lacking({r"name|orig_func|source|annotations": "ask `.__wrapped__`, which is the function"})

    def __init__(self, func: Callable[..., Any]) -> None:
        self._traceable = Traceable(func)
        update_wrapper(self, self._traceable.function)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        current().count_expansion()
        return self._traceable.run(args, keywords, self._receive)

    def _receive(self, body: Body, name: str, value: Any) -> Any:
        annotation = self._traceable.annotations.get(name)
        postponed = isinstance(annotation, str) and annotation.partition("[")[0].rpartition(".")[2]
        kind = annotation.__name__ if isinstance(annotation, type) and issubclass(annotation, Ref) else postponed
        if not (kind == "Ref" or (kind == "Var" and isinstance(value, Element))) or isinstance(value, Handle):
            return body.define(name, value)
        if not isinstance(value, Element):
            raise error("type", f"`{name}` is a `T.Ref`, so it needs a variable or an element, not `{value!r}`")
        value.is_place = True
        return body.hold(name, Variable(value.buffer, tuple(settled(name, each) for each in value.indices), named=True))


@reporting
def prim_func(func: Any = None, *, private: bool = False, eager_jit: bool = False) -> Any:
    """Trace a function whose parameters are annotated with tensor and scalar types."""
    if eager_jit:
        raise error("unsupported", "`eager_jit` is not for a `T.prim_func`", "decorate the function with `jit`")
    if func is None:
        return prim_func
    traceable = Traceable(func)
    if (declared := traced_as_declared(traceable)) is not None:
        return declared
    tracer = start(traceable)
    given: dict[str, Any] = {}
    with tracing(tracer), collect_remarks() as remarks:
        for name in traceable.signature.parameters:
            given[name] = parameter(name, traceable.annotation(name, given), traceable.location_of(name))
        call = inspect.BoundArguments(traceable.signature, given)  # type: ignore[arg-type]
        if traceable.run(call.args, call.kwargs, Body.hold) is not None:
            fix = "write the results to tensor parameters, and name those in `out_idx`"
            raise CompileError("return", "a `T.prim_func` cannot return a value", traceable.loc, fix=fix)
    return PrimFunc(finish(tracer, given.values()), tuple(remarks), tracer.pass_configs, tuple(tracer.compile_flags))
