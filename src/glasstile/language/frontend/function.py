"""Kernel functions and macros: running a rewritten body, and making a program of what it emitted."""

from __future__ import annotations

import ast
import inspect
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, update_wrapper, wraps
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, TypeVar

from glasstile import ir
from glasstile.diagnostics import CompileError, Error, Location, Remark, collect_remarks
from glasstile.language.frontend import late_annotations, rewriter, source, syntax
from glasstile.language.frontend.control import Body
from glasstile.language.ops.memory import Ref, TensorType, ptr
from glasstile.language.tracer import limits
from glasstile.language.tracer.buffers import Element, Handle, Variable
from glasstile.language.tracer.dtypes import as_dtype
from glasstile.language.tracer.objects import BODY, closure_of, note_kernel
from glasstile.language.tracer.state import PythonState
from glasstile.language.tracer.tracing import (
    Tracer,
    active,
    check_limit,
    current,
    error,
    here,
    is_dynamic_size,
    is_users,
    settled,
    tracing,
)
from glasstile.language.tracer.values import Value
from glasstile.language.tracer.variables import VariableRead

_Function = TypeVar("_Function", bound=Callable[..., Any])

# By the identity of the original code, which a factory's closures all share, and then by the outer names.
_rewritten: dict[int, dict[tuple[str, ...], CodeType]] = {}


def as_compile_error(failure: Exception, fallback: Location) -> Error:
    """Whatever went wrong while tracing, at the user's lines, innermost first."""
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(failure.__traceback__) if is_users(frame)]
    traced = {code.co_filename for code, _ in frames if code.co_varnames[:1] == (BODY,)}
    installed = (sys.prefix, sys.base_prefix, "<frozen")
    own = (Location(code.co_filename, line) for code, line in reversed(frames))
    chain = list(dict.fromkeys(each for each in own if each.file in traced or not each.file.startswith(installed)))
    if isinstance(failure, Error):
        result = failure.at(chain[0] if chain else fallback)
    elif isinstance(failure, RecursionError):
        result = CompileError("limit", "this nests too deeply for Python's stack", *chain[:1] or [fallback])
    else:
        kind = "assertion" if isinstance(failure, AssertionError) else "python"
        result = CompileError(kind, f"{type(failure).__name__}: {failure}", *chain[:1] or [fallback])
    for caller in [each for each in chain[1:] if each not in result.locations][:3]:
        result.locations.append(caller)
        result.labels.append("called from here")
    result.__context__ = None
    return result.with_traceback(None)


def reporting(function: _Function) -> _Function:
    """An entry point: every failure inside it leaves as a located error, without the compiler's frames."""

    @wraps(function)
    def guarded(*args: Any, **keywords: Any) -> Any:
        try:
            return function(*args, **keywords)
        except Exception as failure:
            problem = as_compile_error(failure, here())
        raise problem

    return guarded  # type: ignore[return-value]


class Traceable:
    """A Python function whose body can run under the tracer. Decorators between it and us still apply."""

    def __init__(self, given: Any) -> None:
        given = given.__func__ if isinstance(given, staticmethod) else given
        self.given, self.function = given, inspect.unwrap(getattr(given, "__func__", given))
        if not isinstance(self.function, FunctionType):
            raise error("type", f"expected a function, not {given!r}")
        self.name, self.loc = self.function.__name__, source.location_of(self.function)
        note_kernel(self.function)
        self.annotations, self.closure = late_annotations.as_defined(self.function), closure_of(self.function)
        self.parent: Body | None = next((x for name, x in self.closure.items() if name.startswith(BODY[:-1])), None)
        tracer = active()
        self._home = tracer and (weakref.ref(tracer), tracer.block)
        # What late annotations mention: of the functions around this one, and of its module.
        self.outer: dict[str, Any] = {}
        self._globals: dict[str, Any] = {}
        if source.has_source(self.function) and late_annotations.are_late(self.function):
            with suppress(CompileError):  # it is raised again if the source is needed
                self.outer = late_annotations.enclosing_variables(self.function, self.definition)
                names = late_annotations.mentioned(self.definition.node.args) & self.function.__globals__.keys()
                self._globals = {name: self.function.__globals__[name] for name in names}

    @cached_property
    def signature(self) -> inspect.Signature:
        return late_annotations.signature(self.given)

    @cached_property
    def definition(self) -> source.Definition:
        nested = self.parent and self.parent.source.definition_of(self.function.__code__)
        return nested or source.definition(self.function)

    def _check_annotations_can_see(self, node: ast.AST, known: Iterable[str] = ()) -> None:
        """A variable of a function that has returned is lost if only annotations mention it."""
        used = late_annotations.mentioned(node) & late_annotations.enclosing_names(self.definition)
        for name in sorted(used.difference(self.outer, self.function.__code__.co_freevars, known)):
            message = f"this annotation is evaluated late, and Python has not kept `{name}` for it"
            fix = f"mention `{name}` in the function's body too, or remove `from __future__ import annotations`"
            raise CompileError("scope", message, Location(self.loc.file, node.lineno), fix=fix)  # type: ignore[attr-defined]

    def _cells(self) -> dict[str, CellType]:
        code = self.function.__code__
        cells = {name: CellType(value) for name, value in self.outer.items()}
        cells |= zip(code.co_freevars, self.function.__closure__ or ())
        return {name: cell for name, cell in cells.items() if not name.startswith("<")}

    def _parameter(self, name: str) -> ast.arg | None:
        listed = ast.walk(self.definition.node.args)
        return next((each for each in listed if isinstance(each, ast.arg) and each.arg == name), None)

    def location_of(self, parameter: str) -> Location:
        return Location(self.loc.file, getattr(self._parameter(parameter), "lineno", self.loc.line))

    def annotation(self, name: str, known: dict[str, Any] | None = None) -> Any:
        """A parameter's annotation, evaluated if it was postponed. It may mention the parameters in `known`."""
        given = self.annotations.get(name, inspect.Parameter.empty)
        if type(given) is not str or given in ir.DTYPES:
            return given
        if (node := self._parameter(name)) is not None:
            self._check_annotations_can_see(node, known or ())
        variables = {**self._globals, **closure_of(self.function), **self.closure, **self.outer, **(known or {})}
        code = compile(given.strip(), self.loc.file, "eval").replace(co_firstlineno=self.location_of(name).line)
        return eval(code, {**self.function.__globals__, **variables})

    @cached_property
    def _body(self) -> FunctionType:
        original, cells = self.function.__code__, self._cells()
        if id(original) not in _rewritten:
            weakref.finalize(original, _rewritten.pop, id(original), None)
        versions, names = _rewritten.setdefault(id(original), {}), tuple(sorted(cells))
        if names not in versions:
            node = self.definition.node
            for each in syntax.own_nodes(node):
                if isinstance(each, ast.AnnAssign) and each.value is None:
                    self._check_annotations_can_see(each, syntax.local_names(node))
            try:
                with source.PARSING:
                    versions[names] = rewriter.rewrite(node, self.definition.owner, original, names)
            except RecursionError:
                raise CompileError("limit", f"`{self.name}` nests too deeply for Python's stack", self.loc) from None
        code = versions[names]
        return FunctionType(code, self.function.__globals__, closure=tuple(cells[name] for name in code.co_freevars))

    @cached_property
    def _inner_signature(self) -> inspect.Signature:
        return late_annotations.signature(self.function)

    def run(self, args: Sequence[Any], keywords: dict[str, Any], receive: Callable[[Body, str, Any], Any]) -> Any:
        """Trace one call. `receive` binds each parameter."""

        def traced(*args: Any, **keywords: Any) -> Any:
            bound = self._inner_signature.bind(*args, **keywords)
            bound.apply_defaults()
            tracer = current()
            check_limit(len(tracer.calls), limits.MACRO_DEPTH, "macros that call one another", "end the recursion")
            home = self._home[1] if self._home and self._home[0]() is tracer else None
            parent = self.parent if self.parent and self.parent.tracer is tracer else None
            body = Body(tracer, self.definition.text, parent, home)
            tracer.calls.append(body)
            try:
                return self._body(body, *(receive(body, name, value) for name, value in bound.arguments.items()))
            finally:
                tracer.calls.pop()

        return _rewrapped(self.given, traced)(*args, **keywords)


def _rewrapped(outer: Any, core: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of a decorated function in which `core` stands for the innermost one."""
    if isinstance(outer, MethodType):
        return MethodType(_rewrapped(outer.__func__, core), outer.__self__)
    if not hasattr(outer, "__wrapped__"):
        return core
    inner, old = _rewrapped(outer.__wrapped__, core), getattr(outer, "__closure__", None) or ()
    if not any(cell.cell_contents is outer.__wrapped__ for cell in old):
        return inner
    cells = tuple(CellType(inner) if cell.cell_contents is outer.__wrapped__ else cell for cell in old)
    copy = FunctionType(outer.__code__, outer.__globals__, outer.__name__, outer.__defaults__, cells)
    copy.__kwdefaults__ = outer.__kwdefaults__
    return copy


class macro:
    """A function whose statements are inlined. Buffers pass by reference, and scalars by value unless `T.Ref`."""

    is_macro = True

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
        if isinstance(value, VariableRead):
            value.moment = None  # a plain function that passes its parameter on reads the variable through it
        return body.hold(name, Variable(value.buffer, tuple(settled(name, each) for each in value.indices), named=True))


class _Scalar(Value):
    @property
    def name(self) -> str:
        return repr(self)


@dataclass(frozen=True, eq=False, repr=False)
class PrimFunc:
    """A traced function, ready for `gt.compile`. `traced_remarks` are those that tracing left.

    `pass_configs` and `compile_flags` are what the body asked for. Those given to `gt.compile` win.
    """

    program: ir.Program
    traced_remarks: tuple[Remark, ...] = ()
    pass_configs: dict[Any, Any] = field(default_factory=dict)
    compile_flags: tuple[str, ...] = ()

    @property
    def __name__(self) -> str:
        return self.program.name

    @cached_property
    def params(self) -> list[Any]:
        """A buffer or a scalar for each parameter, with its `.name` and `.dtype`."""
        given = self.program.params
        return [Handle(each, named=True) if isinstance(each, ir.Buffer) else _Scalar(each) for each in given]

    @property
    def buffer_map(self) -> dict[Any, Handle]:
        """From those `params` that are tensors to their buffers, which here are the same objects."""
        return {each: each for each in self.params if isinstance(each, Handle)}

    def with_attr(self, attr_key_or_dict: Any, attr_value: Any = None) -> PrimFunc:
        """TVM's attributes. "global_symbol" is the function's name, and the others have no effect."""
        given = attr_key_or_dict if isinstance(attr_key_or_dict, dict) else {attr_key_or_dict: attr_value}
        return replace(self, program=replace(self.program, name=given.get("global_symbol", self.program.name)))

    def script(self) -> str:
        return repr(self.program)

    def show(self) -> None:
        print(self.script())

    __repr__ = script

    def __call__(self, *args: Any, **keywords: Any) -> None:
        fix = "compile it first, with `gt.compile(func)`; to inline a function in a kernel, make it a `T.macro`"
        raise error("type", f"`{self.program.name}` is a `T.prim_func`, which cannot be called", fix)


def start(traceable: Traceable, eager: Any = None) -> Tracer:
    """Return a tracer for one run of a kernel function."""
    tracer = Tracer(traceable.name, traceable.loc, eager)
    tracer.state = PythonState(tracer)
    return tracer


def parameter(name: str, annotation: Any, where: Location) -> Handle | Value | ptr:
    """What stands for a run-time parameter while the body is traced."""
    if isinstance(annotation, TensorType):
        return annotation.parameter(name, where)
    if annotation is ptr or isinstance(annotation, ptr):
        return ptr(name)
    if isinstance(annotation, Value) and isinstance(annotation.expr, ir.Var):
        return annotation
    if not isinstance(annotation, str) and annotation not in (int, float, bool):
        fix = f"annotate it, as in `{name}: T.Tensor(shape, dtype)` or `{name}: T.int32`"
        raise CompileError("parameter", f"`{name}` has no tensor or scalar type", where, fix=fix)
    scalar = ir.Var(name, as_dtype(annotation))
    current().visible.add(scalar)
    current().host.bound.append(scalar)
    return Value(scalar)


@reporting
def prim_func(func: Any = None, *, private: bool = False) -> Any:
    """Trace a function whose parameters are annotated with tensor and scalar types."""
    if func is None:
        return prim_func
    traceable = Traceable(func)
    from glasstile.language.frontend.eager import traced_as_declared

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


def finish(tracer: Tracer, given: Iterable[Handle | Value | ptr], outputs: tuple[int, ...] = ()) -> ir.Program:
    where = tracer.host.loc
    if tracer.block is not tracer.host:
        tracer.close(tracer.host)
    if not tracer.kernels:
        raise CompileError("launch", f"`{tracer.name}` launches nothing", where, fix="open a `with T.Kernel(...):`")
    params: tuple[Any, ...] = tuple(
        each.expr if isinstance(each, Value) else each.typed(ir.UINT8) if isinstance(each, ptr) else each.buffer
        for each in given
    )
    program = _amended(
        ir.Program(tracer.name, params, tuple(tracer.kernels), (), tuple(tracer.scratch), outputs, where), tracer
    )
    for buffer in (each for kernel in program.kernels for each in kernel.buffers):
        if buffer.scope is ir.Scope.GLOBAL and buffer.root not in program.tensors:
            raise CompileError("scope", f"`{buffer.name}` belongs to another function", where, buffer.loc)
    program = replace(program, sizes=_sizes(program))
    ir.verify(program)
    return program


def _amended(program: ir.Program, tracer: Tracer) -> ir.Program:
    """With what annotations said about buffers."""
    if not tracer.amendments:
        return program
    changes = tracer.amendments
    new = {old: replace(old, **fields) for old, fields in changes.items() if old.base is None}
    for old in (each for each in changes if each.base is not None):
        new[old] = replace(old, base=new.get(old.root, old.root), **changes[old])
    return replace(
        program,
        params=tuple(new.get(each, each) if isinstance(each, ir.Buffer) else each for each in program.params),
        scratch=tuple(new.get(each, each) for each in program.scratch),
        kernels=tuple(replace(kernel, body=ir.replace_buffers(kernel.body, new)) for kernel in program.kernels),
    )


def _sizes(program: ir.Program) -> tuple[ir.Var, ...]:
    """The dynamic sizes in order of first appearance. One that is in no shape is passed to a call by name."""
    extents = (each for buffer in program.tensors for each in (*buffer.shape, *(buffer.strides or ())))
    grids = (extent for kernel in program.kernels for extent in kernel.grid)
    used = [var for kernel in program.kernels for var in sorted(kernel.free_vars, key=lambda var: var.name)]
    parts = ir.subexpressions(*(each for each in (*extents, *grids, *used) if isinstance(each, ir.Expr)))
    sizes = [
        each for each in parts if isinstance(each, ir.Var) and is_dynamic_size(each) and each not in program.params
    ]
    for earlier, size in enumerate(sizes):
        if any(other.name == size.name for other in sizes[:earlier]):
            raise CompileError("parameter", f"the size `{size.name}` is declared with two types", program.loc)
    return tuple(sizes)
