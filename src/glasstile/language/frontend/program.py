"""From what a trace has emitted to a program, with its parameters and its dynamic sizes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import field, replace
from functools import cached_property
from typing import Any

from glasstile import ir
from glasstile.diagnostics import CompileError, Location, Remark
from glasstile.diagnostics.frozen import frozen_by_identity
from glasstile.language.ops.memory import TensorType, ptr
from glasstile.language.tracer.absent import Missing, lacking
from glasstile.language.tracer.buffers import Handle
from glasstile.language.tracer.dtypes import as_dtype
from glasstile.language.tracer.tracing import (
    Tracer,
    current,
    error,
    is_dynamic_size,
    tracing,
)
from glasstile.language.tracer.values import Value


class _Scalar(Value):
    __getattr__ = lacking({}, "Var")

    @property
    def name(self) -> str:
        return repr(self)


@frozen_by_identity
class PrimFunc:
    """A traced function, ready for `gt.compile`. `traced_remarks` are those that tracing left.

    `pass_configs` and `compile_flags` are what the body asked for. Those given to `gt.compile` win.
    """

    program: ir.Program
    traced_remarks: tuple[Remark, ...] = ()
    pass_configs: dict[Any, Any] = field(default_factory=dict)
    compile_flags: tuple[str, ...] = ()

    __getattr__ = lacking({r"body|span|ret_type|with_body|specialize": "there is no TVM IR; `.script()` prints ours"})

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

    @property
    def attrs(self) -> dict[str, Any]:
        """The name, and what the body asked for, under TileLang's keys."""
        asked = {"out_idx": list(self.program.outputs), "pass_configs": self.pass_configs}
        given = {**asked, "compile_flags": list(self.compile_flags)}
        return {"global_symbol": self.program.name, **{f"tilelang_{key}": each for key, each in given.items() if each}}

    def with_attr(self, attr_key_or_dict: Any, attr_value: Any = None) -> PrimFunc:
        """Set some of `attrs`. TVM's other attributes have no effect."""
        given = attr_key_or_dict if isinstance(attr_key_or_dict, dict) else {attr_key_or_dict: attr_value}
        attrs, count = self.attrs | given, len(self.program.params)
        outputs = tuple(int(each) + count * (each < 0) for each in attrs.get("tilelang_out_idx", ()))
        if not all(0 <= each < count and isinstance(self.program.params[each], ir.Buffer) for each in outputs):
            raise error("out_idx", f"{attrs['tilelang_out_idx']} are not all positions of tensor parameters")
        program = replace(self.program, name=attrs["global_symbol"], outputs=outputs)
        configs, flags = dict(attrs.get("tilelang_pass_configs", {})), tuple(attrs.get("tilelang_compile_flags", ()))
        return replace(self, program=program, pass_configs=configs, compile_flags=flags)

    with_attrs = with_attr

    def script(self) -> str:
        return repr(self.program)

    def show(self) -> None:
        print(self.script())

    __repr__ = script

    def __call__(self, *args: Any, **keywords: Any) -> None:
        fix = "compile it first, with `gt.compile(func)`; to inline a function in a kernel, make it a `T.macro`"
        raise error("type", f"`{self.program.name}` is a `T.prim_func`, which cannot be called", fix)


def parameter(name: str, annotation: Any, where: Location) -> Handle | Value | ptr:
    """Return what stands for a run-time parameter while the body is traced."""
    current().parameters.append(made := _stand_in(name, annotation, where))
    return made


def _stand_in(name: str, annotation: Any, where: Location) -> Handle | Value | ptr:
    if isinstance(annotation, TensorType):
        return annotation.parameter(name, where)
    if annotation is ptr or isinstance(annotation, ptr):
        return ptr(name=name)
    if isinstance(annotation, Value) and isinstance(annotation.expr, ir.Var):
        if is_dynamic_size(annotation.expr):
            return annotation
        annotation = annotation.dtype
    if isinstance(annotation, Missing):
        annotation()
    if not isinstance(annotation, str) and annotation not in (int, float, bool):
        fix = f"annotate it, as in `{name}: T.Tensor(shape, dtype)` or `{name}: T.int32`"
        raise CompileError("parameter", f"`{name}` has no tensor or scalar type", where, fix=fix)
    scalar = ir.Var(name, as_dtype(annotation))
    current().visible.add(scalar)
    current().host.bound.append(scalar)
    return Value(scalar)


def finish(tracer: Tracer, given: Iterable[Handle | Value | ptr], outputs: tuple[int, ...] = ()) -> ir.Program:
    where = tracer.host.loc
    if tracer.launch and tracer.launch.of_bindings:  # `T.launch_thread` as a statement lasts to the function's end
        with tracing(tracer):
            tracer.launch.of_bindings.end()
    if tracer.block is not tracer.host:
        tracer.close(tracer.host)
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
    program = with_sizes(program)
    ir.verify(program)
    return program


def _amended(program: ir.Program, tracer: Tracer) -> ir.Program:
    """Return the program with the fields that annotations have given to its buffers."""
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


def with_sizes(program: ir.Program) -> ir.Program:
    """Fill in the dynamic sizes in order of first appearance. One that is in no shape is passed by name."""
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
    return replace(program, sizes=tuple(sizes))
