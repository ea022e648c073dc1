"""The host's part of a lowered program, as data that outlives its IR: grids, tensor maps, arguments and scratch.

Tensors are named by position in `Program.tensors`, and scalars by position in `Plan.variables`.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import cached_property
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.analysis.products import blocks_by_tensor_memory
from glasstile.diagnostics import ArgumentError, Location
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.chips import Chip
from glasstile.isa.nvidia.dependent_launch import is_dependent
from glasstile.isa.records import KEYS, LOG, Field, LogFormat, Precondition, Site, Tile, failure


@frozen
class MapPlan:
    """See `ir.TensorMap`."""

    tensor: int
    dtype: ir.DType
    extents: tuple[ir.Expr, ...]
    strides_bytes: tuple[ir.Expr, ...]
    box: tuple[int, ...]
    swizzle_bytes: int
    pixels: ir.PixelBox | None


@frozen
class Check:
    """An assertion that the host makes. `scalars` are the fields of its message."""

    site: Site
    condition: ir.Expr
    scalars: tuple[ir.Expr, ...]

    def make(self, values: Mapping[ir.Var, Any]) -> None:
        if ir.evaluate(self.condition, values):
            return
        found = (ir.evaluate(each, values) for each in self.scalars)
        parts = (each if isinstance(each, str) else format(next(found), each.spec) for each in self.site.parts)
        raise failure(self.site, np.zeros(KEYS, np.uint32), "".join(parts) or self.site.message)


@frozen
class LaunchPlan:
    """The kernel's parameters are `maps`, then `pointers`, then `scalars`. A `dependent` one may start early.

    Tensor memory holds `most_resident` of its blocks on a multiprocessor.
    """

    name: str
    grid: tuple[ir.Expr, ...]
    threads: int
    shared_bytes: int
    cooperative: bool
    maps: tuple[MapPlan, ...]
    pointers: tuple[int, ...]
    scalars: tuple[int, ...]
    loc: Location
    checks: tuple[Check, ...] = ()
    cluster: int = 1
    dependent: bool = False
    most_resident: int = sys.maxsize
    carveout: int | None = None

    def blocks(self, values: Mapping[ir.Var, Any], chip: Chip) -> tuple[int, ...] | None:
        """The grid, or `None` if it is empty. Raises if an assertion on the sizes fails."""
        try:
            grid = tuple(int(ir.evaluate(extent, values)) for extent in self.grid)
        except ZeroDivisionError:
            raise ArgumentError("grid", f"the grid {self.grid} of `{self.name}` divides by zero", self.loc) from None
        if min(grid) <= 0:
            return None
        for check in self.checks:
            check.make(values)
        if grid[0] % self.cluster:
            message = f"`{self.name}` has {grid[0]} blocks along x, which do not divide into clusters of {self.cluster}"
            notes = [f"`{var.name}` is {values[var]}" for var in self.grid[0].vars]
            raise ArgumentError("grid", message, self.loc, notes=notes, fix="round the grid up to whole clusters")
        limits = chip.grid_limits(self.threads)
        for axis, extent, declared, limit in zip("xyz", grid, self.grid, limits):
            if extent > limit:
                message = f"`{self.name}` needs {extent} blocks along {axis}, and {chip} allows {limit}"
                notes = [f"`{var.name}` is {values[var]}" for var in declared.vars]
                fix = "put the longest axis first in `T.Kernel`, or give each block more work"
                raise ArgumentError("grid", message, self.loc, notes=notes, fix=fix)
        return grid


@frozen
class Plan:
    """`scratch_bytes` has the size of each scratch buffer. A `log` is the tensor after those."""

    variables: tuple[ir.Var, ...]
    launches: tuple[LaunchPlan, ...]
    scratch_bytes: tuple[ir.Expr, ...]
    log: LogFormat | None = None

    @staticmethod
    def of(program: ir.Program) -> Plan:
        variables = (*program.scalars, ir.SM_COUNT)
        launches = tuple(_launch(program, kernel, variables) for kernel in program.kernels)
        scratch_bytes = tuple(_size_bytes(each) for each in program.scratch if each is not LOG)
        return Plan(variables, launches, scratch_bytes, LogFormat.of(program))

    @cached_property
    def host_variables(self) -> tuple[int, ...]:
        """The scalars that a grid, a check, a tensor map or the size of a scratch buffer depends on."""
        exprs = [*self.scratch_bytes]
        for launch in self.launches:
            exprs += [*launch.grid, *(expr for each in launch.maps for expr in (*each.extents, *each.strides_bytes))]
            exprs += [expr for each in launch.checks for expr in (each.condition, *each.scalars)]
        return tuple(index for index, var in enumerate(self.variables) if any(var in expr.vars for expr in exprs))

    def to_json(self) -> Any:
        return _encode((self.launches, self.scratch_bytes, self.log), self.variables)

    @staticmethod
    def from_json(stored: Any, traced: ir.Program) -> Plan:
        variables = (*traced.scalars, ir.SM_COUNT)
        return Plan(variables, *_decode(stored, variables))


def _launch(program: ir.Program, kernel: ir.Kernel, variables: Sequence[ir.Var]) -> LaunchPlan:
    arguments, position = program.arguments(kernel), program.tensors.index
    maps = tuple(
        MapPlan(position(m.buffer.root), m.buffer.dtype, m.extents, m.strides_bytes, m.box, m.swizzle_bytes, m.pixels)
        for m in kernel.tensor_maps
    )
    return LaunchPlan(
        kernel.name,
        tuple(map(ir.as_expr, kernel.grid)),
        kernel.threads,
        kernel.shared_bytes or 0,
        kernel.cooperative,
        maps,
        tuple(position(each) for each in arguments if isinstance(each, ir.Buffer)),
        tuple(variables.index(each) for each in arguments if isinstance(each, ir.Var)),
        kernel.loc,
        tuple(
            Check(stmt.instruction.site, stmt.inputs[0], stmt.inputs[1:])
            for stmt in ir.walk(kernel.body)
            if isinstance(stmt, ir.Call) and isinstance(stmt.instruction, Precondition)
        ),
        kernel.cluster,
        is_dependent(kernel),
        blocks_by_tensor_memory(kernel),
        kernel.carveout,
    )


def _size_bytes(buffer: ir.Buffer) -> ir.Expr:
    size: ir.Expr = ir.Const(buffer.dtype.bytes, ir.INT64)
    for extent in buffer.shape:
        size = size * ir.cast(ir.as_expr(extent), ir.INT64)
    return size


_RECORDS: dict[str, Any] = {
    each.__name__: each for each in (MapPlan, ir.PixelBox, Check, LaunchPlan, Location, LogFormat, Site, Tile, Field)
}


def _encode(value: Any, variables: Sequence[ir.Var]) -> Any:
    """Tuples become lists, and everything else that JSON lacks becomes `{its kind: its parts}`."""
    if isinstance(value, ir.Expr):
        nodes = {node: index for index, node in enumerate(ir.subexpressions(value))}
        return {"Expr": [_encode_node(node, nodes, variables) for node in nodes]}
    if isinstance(value, ir.DType):
        return {"DType": str(value)}
    if isinstance(value, Location):
        return {"Location": list(value)}
    if is_dataclass(value):
        return {type(value).__name__: [_encode(getattr(value, each.name), variables) for each in fields(value)]}
    return [_encode(each, variables) for each in value] if isinstance(value, tuple) else value


def _encode_node(node: ir.Expr, nodes: Mapping[ir.Expr, int], variables: Sequence[ir.Var]) -> list[Any]:
    if isinstance(node, ir.Var):
        return ["var", node.dtype, variables.index(node)]
    if isinstance(node, ir.Const):
        return ["const", node.dtype, node.value]
    return [node.name if isinstance(node, ir.Op) else "cast", node.dtype, *(nodes[arg] for arg in node.args)]


def _decode(stored: Any, variables: Sequence[ir.Var]) -> Any:
    if isinstance(stored, list):
        return tuple(_decode(each, variables) for each in stored)
    if not isinstance(stored, dict):
        return stored
    ((kind, parts),) = stored.items()
    if kind == "DType":
        return ir.DTYPES[parts]
    if kind != "Expr":
        return _RECORDS[kind](*_decode(parts, variables))
    nodes: list[ir.Expr] = []
    for name, dtype, *rest in parts:
        if name in ("var", "const"):
            nodes.append(variables[rest[0]] if name == "var" else ir.Const(rest[0], ir.DTYPES[dtype]))
        else:
            nodes.append(ir.Op(name, tuple(nodes[index] for index in rest), ir.DTYPES[dtype]))
    return nodes[-1]
