"""Eager-style functions, whose bodies declare their tensors and read their constants from the arguments' shapes.

The body runs twice. The first run, with a guess for each constant, stops at the first kernel: it only finds out which
dimension or stride of which argument each constant is. The second run has the real numbers.
"""

from __future__ import annotations

import ast
import builtins
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from glasstile.diagnostics import ArgumentError, CompileError, Location, collect_remarks
from glasstile.diagnostics.frozen import frozen
from glasstile.language.frontend import source, syntax
from glasstile.language.frontend.control import Body
from glasstile.language.frontend.program import PrimFunc, finish, parameter
from glasstile.language.frontend.traceable import Traceable, reporting, start
from glasstile.language.ops.memory import TensorType, global_tensor, ptr, split_names
from glasstile.language.ops.tensors import Tensor
from glasstile.language.tracer import dtypes
from glasstile.language.tracer.buffers import Handle
from glasstile.language.tracer.tracing import Tracer, active, current, error, here, tracing
from glasstile.language.tracer.values import is_scalar

_GUESS = 1 << 13  # large and round, so that tile sizes divide it
_OF_EAGER = {"Kernel", "ClusterKernel", "CUDASourceCodeKernel", "const"}  # a factory's own body calls none of these


class _Guess(int):
    """A constant during the first run. Arithmetic on it gives plain ints, so it is recognised only on its own."""

    const_name: str


class _Probed(BaseException):
    """The first run has reached a kernel."""


class ConstantSource(NamedTuple):
    """Where a constant is read: `getattr(parameter, field)[axis]`, of a tensor of that rank."""

    parameter: str
    field: str
    axis: int
    rank: int
    scale: int = 1  # the elements in each one that the argument counts

    def read(self, description: Any) -> int:
        if len(description.shape) != self.rank:
            message = f"`{self.parameter}` must have {self.rank} dimensions, but has shape {tuple(description.shape)}"
            raise ArgumentError("rank", message)
        return int(getattr(description, self.field)[self.axis]) * self.scale


class Argument:
    """A run-time argument until its annotation is reached. `description` has its shape, strides and dtype, if any."""

    def __init__(self, name: str, description: Any) -> None:
        self.name = name
        self.description = description.description() if isinstance(description, TensorType) else description
        self.inspected = False

    def _inspect(self) -> Any:
        if self.description is None:
            raise error("parameter", f"nothing is known about `{self.name}` here", "pass a tensor for it")
        self.inspected = True
        return self.description

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._inspect().shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes.dtype(self._inspect().dtype)

    def __repr__(self) -> str:
        return f"{self.name} (a parameter whose type has not been declared)"


class EagerCall:
    """One run of the body. `constants` has the values that are known; the first run adds to `sources`."""

    def __init__(self, constants: Mapping[str, int], sources: dict[str, ConstantSource], probing: bool) -> None:
        self.constants, self.sources, self.probing = constants, sources, probing
        self.declared: dict[str, Location] = {}
        self.arguments: dict[str, Argument] = {}
        self.parameters: dict[str, Any] = {}
        self.outputs: list[Handle] = []

    def constant(self, name: str) -> int:
        self.declared[name] = here()
        if not self.probing:
            if name not in self.constants:
                raise error("parameter", f"the constant `{name}` must be declared before the first kernel")
            return self.constants[name]
        guess = _Guess(self.constants.get(name, _GUESS))
        guess.const_name = name
        return guess

    def declare(self, value: Any, annotation: Callable[[], Any], where: Location | None = None) -> Any:
        if not isinstance(value, Argument):
            return value
        self.arguments[value.name], kind = value, annotation()
        if kind is Tensor:
            kind = Tensor(value.shape, value.dtype)
        if isinstance(kind, TensorType):
            for field, written in zip(("shape", "strides"), kind.written):
                for axis, extent in enumerate(written):
                    if isinstance(extent, _Guess):
                        if kind.is_vector and field == "strides":
                            raise error("parameter", "a stride of a tensor of vectors is a number or a `T.dynamic`")
                        scale = 2 if kind.narrow and (axis == len(written) - 1) == (field == "shape") else 1
                        self._found(
                            extent.const_name, ConstantSource(value.name, field, axis, len(kind.shape), scale), value
                        )
        self.parameters[value.name] = parameter(value.name, kind, where or here())
        return self.parameters[value.name]

    def _found(self, name: str, found: ConstantSource, argument: Argument) -> None:
        """Note where a constant is read. A shape wins, as the stride of a dimension of size 1 says nothing."""
        known = self.sources.get(name)
        if argument.description is not None and (known is None or (known.field, found.field) == ("strides", "shape")):
            self.sources[name] = found

    def reached_kernel(self) -> None:
        if self.probing:
            raise _Probed


def _call() -> EagerCall:
    tracer = active()
    if tracer is None or not isinstance(tracer.eager, EagerCall):
        raise error("outside_kernel", "this only works in the body of an eager-style `gt.jit` function")
    return tracer.eager


def const(name: str, dtype: Any = "int32") -> Any:
    """One Python int for each name, read from the shapes and strides of the arguments."""
    values = [_call().constant(each) for each in split_names(name)]
    return values[0] if len(values) == 1 else tuple(values)


def empty(*shape: Any, dtype: Any = "float32") -> Handle:
    """An output of an eager-style function, which must return it."""
    if len(shape) > 1 and not is_scalar(shape[-1]):
        shape, dtype = shape[:-1], shape[-1]
    _call().outputs.append(global_tensor("output", shape[0] if len(shape) == 1 else shape, dtype))
    current().parameters.append(_call().outputs[-1])
    return _call().outputs[-1]


def match_buffer(param: Any, shape: Any, dtype: Any = "float32", *, strides: Any = None, align: Any = None) -> Handle:
    """Give a `T.ptr` parameter its type, which calls are then checked against."""
    if not isinstance(param, ptr) or param.buffer is not None:
        raise error("parameter", "`T.match_buffer` takes a `T.ptr` parameter that has no type yet", "use `T.view`")
    kind: Any = Tensor(shape, dtype, strides=strides)
    if current().eager is None:
        handle = kind.parameter(param.name, here())
    else:
        handle = _call().declare(_call().arguments[param.name], lambda: kind)
        current().parameters.pop()  # `param` stands for it already
    param.buffer = handle.buffer
    return handle


def _last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _is_run_time_type(annotation: Any) -> bool:
    return isinstance(annotation, TensorType | dtypes.dtype) or annotation is Tensor or annotation is ptr


@frozen
class Probe:
    """What the first run found: each constant's source, and the tensors whose shape or type the body looked at."""

    sources: dict[str, ConstantSource]
    constants: tuple[str, ...]
    inspected: tuple[str, ...]


class EagerFunction:
    """The arguments of its methods are by name: an `Argument` for each run-time one, and Python values."""

    def __init__(self, traceable: Traceable) -> None:
        self.traceable = traceable
        self.annotations = {name: self._annotation(name) for name in traceable.signature.parameters}
        nodes = syntax.nodes_of(traceable.definition.node)
        self.run_time = {name for name, annotation in self.annotations.items() if _is_run_time_type(annotation)}
        for node in nodes:
            if isinstance(node, ast.AnnAssign) and node.value is None and _last_name(node.target) in self.annotations:
                kind = _last_name(node.annotation)
                if kind != "dtype" and not (isinstance(node.annotation, ast.Name) and hasattr(builtins, kind)):
                    self.run_time.add(_last_name(node.target))
        decorators = [each for node in nodes if isinstance(node, ast.FunctionDef) for each in node.decorator_list]
        called = {_last_name(node.func) for node in nodes if isinstance(node, ast.Call)}
        is_factory = "prim_func" in called or any(_last_name(each) == "prim_func" for each in decorators)
        self.is_eager = not is_factory and bool(self.run_time or called & _OF_EAGER)

    @staticmethod
    @reporting
    def of(traceable: Traceable) -> EagerFunction | None:
        """Return the function in the eager style, or `None` for a factory, which needs no source."""
        if not source.has_source(traceable.function) and "Kernel" not in traceable.function.__code__.co_names:
            return None
        function = EagerFunction(traceable)
        return function if function.is_eager else None

    def _annotation(self, name: str) -> Any:
        try:
            return self.traceable.annotation(name)
        except (NameError, SyntaxError):  # an annotation for readers, such as one imported under TYPE_CHECKING
            return None

    def _run(self, arguments: Mapping[str, Any], call: EagerCall) -> tuple[Tracer, Any]:
        traceable = self.traceable
        tracer = start(traceable, call)

        def receive(body: Body, name: str, value: Any) -> Any:
            annotation = self.annotations.get(name)
            if isinstance(value, Argument) and (_is_run_time_type(annotation) or name not in self.run_time):
                kind = annotation if _is_run_time_type(annotation) else Tensor
                value = call.declare(value, lambda: kind, traceable.location_of(name))
            return body.hold(name, value)

        bound = inspect.BoundArguments(traceable.signature, dict(arguments))  # type: ignore[arg-type]
        with tracing(tracer):
            return tracer, traceable.run(bound.args, bound.kwargs, receive)

    @reporting
    def plan(self, arguments: Mapping[str, Any], given: Mapping[str, int]) -> Probe:
        """Make the first run. If a guess breaks the body, start again with the constants found so far."""
        sources: dict[str, ConstantSource] = {}
        while True:
            known = {name: each.read(arguments[each.parameter].description) for name, each in sources.items()}
            call = EagerCall({**known, **given}, sources, probing=True)
            try:
                self._run(arguments, call)
            except _Probed:
                break
            except Exception:
                if len(sources) == len(known):
                    raise
            else:
                break
        for name, where in call.declared.items():
            if name not in sources and name not in given:
                message = (
                    f"the constant `{name}` is not, on its own, a dimension or a stride of a tensor that was passed"
                )
                raise CompileError("parameter", message, where, fix=f"use it in an annotation, or pass `{name}=...`")
        inspected = tuple(name for name, each in arguments.items() if isinstance(each, Argument) and each.inspected)
        return Probe(sources, tuple(call.declared), inspected)

    @reporting
    def trace(self, arguments: Mapping[str, Any], constants: Mapping[str, int]) -> tuple[PrimFunc, tuple[str, ...]]:
        """Make the second run. Return the function, and the names of the arguments that its kernel takes."""
        call = EagerCall(constants, {}, probing=False)
        with collect_remarks() as remarks:
            tracer, result = self._run(arguments, call)
        returned = [] if result is None else list(result) if isinstance(result, tuple | list) else [result]
        if sorted(map(id, returned)) != sorted(map(id, call.outputs)):
            returns = [node for node in syntax.nodes_of(self.traceable.definition.node) if isinstance(node, ast.Return)]
            where = Location(self.traceable.loc.file, returns[0].lineno) if returns else call.outputs[0].buffer.loc
            message = f"`{self.traceable.name}` must return each of its `T.empty` tensors once, and nothing else"
            raise CompileError("return", message, where)
        names = tuple(name for name in arguments if name in call.parameters)
        outputs = tuple(len(names) + call.outputs.index(each) for each in returned)
        program = finish(tracer, [*(call.parameters[name] for name in names), *call.outputs], outputs)
        return PrimFunc(program, tuple(remarks), tracer.pass_configs, tuple(tracer.compile_flags)), names


def traced_as_declared(traceable: Traceable) -> PrimFunc | None:
    """Trace a `T.prim_func` whose body declares its parameters or outputs. Return `None` for any other."""
    names = list(traceable.signature.parameters)
    if all(name in traceable.annotations for name in names) and "empty" not in traceable.function.__code__.co_names:
        return None
    function = EagerFunction(traceable)
    if function.run_time != set(names):
        return None
    return function.trace({name: Argument(name, None) for name in names}, {})[0]
