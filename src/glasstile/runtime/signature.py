"""Checks a call's arguments against a program's parameters, and finds the dynamic sizes."""

from __future__ import annotations

import ctypes
import itertools
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from glasstile import ir
from glasstile.diagnostics import NOWHERE, ArgumentError, CompileError
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.chips import TMA_STRIDE_LIMIT_BYTES
from glasstile.passes.context import VECTOR_BYTES
from glasstile.runtime.tensors import Tensor, describe, leader_of, nothing, same_strides, span

SIZE_HEADROOM = 2**22  # an index into the last tile runs past the size, and must fit the size's type too

Geometry = tuple[tuple[int, ...], tuple[int, ...]]  # a shape and its strides


class Sharing(NamedTuple):
    """How a call's written tensors share memory with others.

    aliases      `(position, earlier position)` in `Program.tensors` for each that is passed twice.
    overlapping  Two are the same bytes under different shapes or types.
    """

    aliases: tuple[tuple[int, int], ...] = ()
    overlapping: bool = False


UNSHARED = Sharing()


@frozen
class Binding:
    """`tensors` follows `Program.tensors`, with `None` for each that is still to be allocated."""

    tensors: list[Tensor | None]
    values: dict[ir.Var, Any]


def scalar_value(var: ir.Var, value: Any) -> bool | int | float:
    """`value` as the parameter `var` takes it. Floats are rounded to its type; integers must fit."""
    if type(value) is float and var.dtype is ir.FLOAT32:  # the usual case, which a launch waits for
        return ctypes.c_float(value).value
    number: Any = value
    if isinstance(value, np.generic) or getattr(value, "shape", None) == ():
        with suppress(RuntimeError):  # a tensor that has no memory
            number = value.item()
    dtype = var.dtype
    if not issubclass(type(number), numbers.Real if dtype.is_float else numbers.Integral):
        message = f"`{var.name}` must be {'a number' if dtype.is_float else 'an integer'} ({dtype})"
        raise ArgumentError("type", f"{message}, not {type(value).__name__}")
    low, high = ir.finite_range(ir.FLOAT64 if dtype.is_float else dtype)
    if not isinstance(number, float) and not low <= number <= high:
        shown = number if abs(number) < 10**40 else "a number of over 40 digits"
        raise ArgumentError("range", f"`{var.name}` is {shown}, which does not fit {dtype}")
    return ir.representable(float(number) if dtype.is_float else int(number), dtype)


def is_address(param: ir.Buffer | ir.Var, value: Any) -> bool:
    """Whether `value` is an integer for a `T.ptr`."""
    is_pointer = isinstance(param, ir.Buffer) and param.any_shape
    return is_pointer and isinstance(value, numbers.Integral) and not isinstance(value, bool)


def largest_size(dtype: ir.DType) -> int:
    return int(ir.finite_range(dtype)[1]) - SIZE_HEADROOM * (dtype.bits == 32)


def _widen(size: ir.Var) -> str:
    return f'declare `{size.name}` as int64, as in `T.dynamic("{size.name}", "int64")`'


def _is_dynamic(extent: int | ir.Expr) -> bool:
    return isinstance(extent, ir.Expr) and bool(extent.vars)


def _is_half(extent: int | ir.Expr) -> TypeGuard[ir.Op]:
    return isinstance(extent, ir.Op) and extent.name == "floordiv" and ir.as_int(extent.args[1]) == 2


def _extents(buffers: Iterable[ir.Buffer]) -> list[int | ir.Expr]:
    """Their shapes, and the strides that are declared."""
    return [extent for buffer in buffers for extent in (*buffer.shape, *(buffer.strides or ()))]


def _vars(extents: Iterable[int | ir.Expr]) -> frozenset[ir.Var]:
    return frozenset(var for each in extents if isinstance(each, ir.Expr) for var in each.vars)


def _show(extents: Sequence[Any]) -> str:
    return f"({', '.join(map(str, extents))}{',' * (len(extents) == 1)})"


def output_positions(program: ir.Program, out_idx: Any) -> tuple[int, ...]:
    """The parameters that a call allocates and returns."""
    if out_idx is None:
        return program.outputs
    count = len(program.params)
    positions = []
    for index in out_idx if isinstance(out_idx, Sequence) and not isinstance(out_idx, str) else [out_idx]:
        if isinstance(index, bool) or not isinstance(index, numbers.Integral) or not -count <= int(index) < count:
            problem = f"{index!r} is not the position of one of the {count} parameters"
        elif not isinstance(param := program.params[int(index)], ir.Buffer):
            problem = f"`{param.name}` is a scalar"
        elif int(index) % count in positions:
            problem = f"`{param.name}` is named twice"
        else:
            positions.append(int(index) % count)
            continue
        raise CompileError("out_idx", f"out_idx={out_idx!r}: {problem}", program.loc)
    if positions and (left := [program.params[at].name for at in program.outputs if at not in positions]):
        message = f"out_idx={out_idx!r} leaves out `{left[0]}`, which the function declares as an output"
        raise CompileError("out_idx", message, program.loc, fix="leave `out_idx` out")
    return tuple(positions) or program.outputs


class Signature:
    """`inputs` are the parameters that a caller passes. `outputs` and `written` are positions in `Program.tensors`."""

    def __init__(self, program: ir.Program) -> None:
        self.program = program
        self.buffers = program.tensors
        self.parameter_count = len(self.buffers) - len(program.scratch)  # of tensors; the rest are scratch
        self.positions = {buffer: position for position, buffer in enumerate(self.buffers)}
        self.inputs = tuple(param for index, param in enumerate(program.params) if index not in program.outputs)
        self.outputs = tuple(self.buffers.index(program.params[index]) for index in program.outputs)
        stores = ir.roots_written(*(stmt for kernel in program.kernels for stmt in kernel.body))
        mapped = {each.buffer for kernel in program.kernels for each in kernel.tensor_maps}
        stores |= mapped  # a program that comes with its own tensor maps may store through any of them
        mentioned = {buffer for kernel in program.kernels for buffer in kernel.buffers} | mapped
        self.written = frozenset(self.positions[buffer] for buffer in self.buffers if buffer in stores)
        self.used = frozenset(self.positions[buffer] for buffer in self.buffers if buffer in mentioned)
        self.optional: dict[Any, int] = {  # the inputs that no launch touches, which may be `None`, by position
            each: at for each, at in self.positions.items() if at not in self.used and each in self.inputs
        }
        self.shape_vars = _vars(_extents(self.buffers))
        for buffer in (self.buffers[at] for at in self.outputs if self.buffers[at].host_mapped):
            message = f"`{buffer.name}` is in mapped host memory, which a call does not allocate"
            raise CompileError("out_idx", message, buffer.loc, fix="pass it in, and take it out of `out_idx`")

    def error(self, kind: str, buffer: ir.Buffer, problem: str, fix: str = "") -> ArgumentError:
        where = self.program.loc if buffer.loc == NOWHERE else buffer.loc
        return ArgumentError(kind, f"`{buffer.name}` {problem}", where, fix=fix)

    def bind(self, args: Sequence[Any], named: Mapping[str, Any]) -> Binding:
        """Keywords name parameters, or sizes that no tensor gives."""
        try:
            return self._bind(args, dict(named))
        except ArgumentError as error:
            error.at(self.program.loc)
            raise

    def _bind(self, args: Sequence[Any], named: dict[str, Any]) -> Binding:
        binding = Binding([None] * len(self.buffers), {})
        origins: dict[ir.Var, str] = {}
        given: list[tuple[ir.Buffer, Tensor]] = []
        absent: list[int] = []
        addresses: dict[ir.Buffer, int] = {}
        for param, value in zip(self.inputs, self._in_order(args, named)):
            if param in self.optional and (value is None or is_address(param, value)):
                absent.append(self.optional[param])
            elif isinstance(param, ir.Buffer) and is_address(param, value):
                addresses[param] = int(value)
            elif isinstance(param, ir.Buffer):
                tensor = binding.tensors[self.positions[param]] = self._tensor(param, value)
                given.append((param, tensor))
            else:
                binding.values[param], origins[param] = scalar_value(param, value), "as passed"
        for size in self.program.sizes:
            if size.name in named:
                binding.values[size], origins[size] = scalar_value(size, named.pop(size.name)), "as passed"
        if named:
            name = next(iter(named))
            problem = "two values for" if any(each.name == name for each in self.inputs) else "the unexpected argument"
            raise ArgumentError("count", f"`{self.program.name}` got {problem} `{name}`")
        unneeded = self._unneeded_sizes(absent) if absent else frozenset()
        self._find_sizes(given, binding.values, origins, unneeded | _vars(_extents(addresses)))
        self._check_sizes(binding.values, origins)
        for buffer, address in addresses.items():
            found = binding.tensors[self.positions[buffer]] = self._at_address(buffer, address, binding.values)
            binding.values.update(dict.fromkeys(_vars(buffer.shape), found.shape[0] if found else 0))
            if found:
                given.append((buffer, found))
            else:
                absent.append(self.positions[buffer])
        for buffer, tensor in given:
            self._check_geometry(buffer, tensor, binding.values, origins)
        like = leader_of(tensor for _, tensor in given)
        for position in absent:
            binding.tensors[position] = nothing(self.buffers[position].dtype, like)
        return binding

    def _in_order(self, args: Sequence[Any], named: dict[str, Any]) -> list[Any]:
        names = [param.name for param in self.inputs]
        missing = [name for name in names[len(args) :] if name not in named]
        if missing or len(args) > len(names):
            count = f"takes {len(names)} argument{'s' * (len(names) != 1)} ({', '.join(names)}) but got {len(args)}"
            notes = [f"missing: {', '.join(f'`{name}`' for name in missing)}"] if missing else []
            notes += [f"`{self.buffers[each].name}` is allocated and returned by the call" for each in self.outputs]
            raise ArgumentError("count", f"`{self.program.name}` {count}", notes=notes)
        return [*args, *(named.pop(name) for name in names[len(args) :])]

    def _tensor(self, buffer: ir.Buffer, value: Any) -> Tensor:
        try:
            tensor = describe(value, buffer.name)
        except ArgumentError as error:
            error.at(buffer.loc)
            raise
        if tensor is None:
            fix = "pass a PyTorch tensor, a NumPy array or anything with DLPack or the CUDA Array Interface"
            raise self.error("type", buffer, f"must be a tensor, not {type(value).__name__}", fix)
        if buffer.packed and tensor.dtype in (ir.INT8, ir.UINT8):
            tensor = replace(tensor, dtype=buffer.dtype)
        if tensor.dtype != buffer.dtype:
            raise self.error("dtype", buffer, f"has dtype {tensor.dtype}, but {buffer.dtype} is declared")
        if buffer.any_shape and same_strides(tensor.shape, tensor.strides, ir.row_major(tensor.shape)):
            tensor = tensor.flattened()
        if len(tensor.shape) != len(buffer.shape):
            declared = f"rank {len(buffer.shape)} and shape {_show(buffer.shape)} are declared"
            raise self.error("rank", buffer, f"has rank {len(tensor.shape)} and shape {tensor.shape}, but {declared}")
        if tensor.is_empty:
            return tensor
        if any(stride < 0 and extent > 1 for stride, extent in zip(tensor.strides, tensor.shape)):
            raise self.error("stride", buffer, f"has negative strides {tensor.strides}", "pass a contiguous copy")
        self.check_address(buffer, tensor.address)
        if self.positions[buffer] in self.written:
            if not tensor.writable:
                fix = "pass a writable array, or let `out_idx` allocate it"
                raise self.error("read_only", buffer, "is read-only, but the kernel writes to it", fix)
            if _repeats_elements(tensor):
                problem = f"is written, but its strides {tensor.strides} make several indices one element (a broadcast)"
                raise self.error("stride", buffer, problem, "pass a contiguous copy")
        return tensor

    def _at_address(self, buffer: ir.Buffer, address: int, values: Mapping[ir.Var, Any]) -> Tensor | None:
        """Return what an integer for a `T.ptr` points to: as much as the program's views reach, if that is anything."""
        from glasstile.runtime.addresses import at_address

        views = self._accessed.get(buffer, ())
        if not _vars(_extents(views)).isdisjoint(_vars(buffer.shape)):
            fix = "pass the tensor itself, or use it only through `T.make_tensor`"
            raise self.error("type", buffer, "is an address, and the kernel does not say how much lies there", fix)
        size_bytes = max((span(*self.geometry(each, values)) * each.dtype.bytes for each in views), default=0)
        if not size_bytes:
            return None
        if not 0 <= address < 2**63:
            raise self.error("range", buffer, "is an integer that is no address")
        self.check_address(buffer, address)
        return at_address(buffer.name, buffer.dtype, address, -(-size_bytes // buffer.dtype.bytes))

    @cached_property
    def _accessed(self) -> dict[ir.Buffer, set[ir.Buffer]]:
        """For each root, the buffers through which the launches use it."""
        found: dict[ir.Buffer, set[ir.Buffer]] = {}
        for stmt in (each for kernel in self.program.kernels for each in kernel.body):
            for effect in ir.all_effects(stmt):
                found.setdefault(effect.buffer.root, set()).add(effect.buffer)
        return found

    def check_address(self, buffer: ir.Buffer, address: int) -> None:
        if not address:
            raise self.error("device", buffer, "has no memory: its address is null")
        if address % buffer.dtype.bytes:
            raise self.error("alignment", buffer, f"is not aligned to its {buffer.dtype} elements", "pass a copy")

    def _unneeded_sizes(self, absent: Collection[int]) -> frozenset[ir.Var]:
        """Return the sizes that occur only in the tensors at these positions."""
        kernels, present = self.program.kernels, (each for at, each in enumerate(self.buffers) if at not in absent)
        needed = _vars([*_extents(present), *(extent for kernel in kernels for extent in kernel.grid)])
        return self.shape_vars.difference(needed, *(kernel.free_vars for kernel in kernels))

    def _find_sizes(
        self,
        given: list[tuple[ir.Buffer, Tensor]],
        values: dict[ir.Var, Any],
        origins: dict[ir.Var, str],
        unneeded: Collection[ir.Var],
    ) -> None:
        # Each entry is (expression, its value, where that was seen). A stride that no index is multiplied by is
        # arbitrary, so it comes last.
        known: list[tuple[int | ir.Expr, int, str]] = []
        arbitrary: list[tuple[int | ir.Expr, int, str]] = []
        for buffer, tensor in given:
            known += [(*pair, f"from the shape of `{buffer.name}`") for pair in zip(buffer.shape, tensor.shape)]
            for declared, stride, extent in zip(buffer.strides or (), tensor.strides, tensor.shape):
                entry = (declared, max(stride, 0), f"from the strides of `{buffer.name}`")
                (arbitrary if extent == 1 or tensor.is_empty else known).append(entry)
            if buffer.packed:  # half of a count of elements gives that count, unless something else gives an odd one
                halves = zip((buffer.shape[-1], *(buffer.strides or ())), (tensor.shape[-1], *tensor.strides))
                origin = f"from the 4-bit elements of `{buffer.name}`"
                arbitrary[:0] = [(half.args[0], 2 * count, origin) for half, count in halves if _is_half(half)]
        known.sort(key=lambda entry: not isinstance(entry[0], ir.Var))
        for equations in (known, known + arbitrary):
            count = -1
            while count != len(values):
                count = len(values)
                for declared, actual, origin in equations:
                    if isinstance(declared, ir.Expr) and (solved := _solve(declared, actual, values)):
                        values[solved[0]], origins[solved[0]] = solved[1], origin
        for size in self.program.sizes:
            if size not in values and size in unneeded:
                values[size], origins[size] = 1, "by default"
            elif size not in values:
                message = f"the size `{size.name}` cannot be found from the shapes and strides of the arguments"
                raise ArgumentError("size", message, fix=f"pass it by name: `{size.name}=...`")

    @cached_property
    def _size_terms(self) -> tuple[ir.Expr, ...]:
        """The arithmetic in shapes, strides and grids. The host does it exactly, and a kernel in the sizes' types.

        Tiles that are counted by `ceildiv(n, tile)` reach up to `n + tile - 1`.
        """
        extents = [*_extents(self.buffers), *(extent for kernel in self.program.kernels for extent in kernel.grid)]
        nodes = ir.subexpressions(*map(ir.as_expr, extents))
        nodes += [x.args[0] + (x.args[1] - 1) for x in nodes if isinstance(x, ir.Op) and x.name == "ceildiv"]
        return tuple(dict.fromkeys(x for x in nodes if isinstance(x, ir.Op) and x.name in ("add", "mul", "shl")))

    def _check_sizes(self, values: Mapping[ir.Var, Any], origins: Mapping[ir.Var, str]) -> None:
        for var in (*self.program.sizes, *(self.shape_vars & values.keys())):
            if values[var] < 0:
                raise ArgumentError("size", f"the size `{var.name}` is {values[var]} {origins[var]}, which is negative")
            if values[var] > (most := largest_size(var.dtype)):
                message = f"the size `{var.name}` is {values[var]} {origins[var]}, which does not fit {var.dtype}"
                notes = [f"the largest is {most}, which leaves room for the indices of the last tile"]
                raise ArgumentError("size", message, notes=notes, fix=_widen(var))
        for term in self._size_terms:
            with suppress(ir.NotAnIndex, ZeroDivisionError):  # the grid and the shapes have their own errors for these
                if (value := ir.evaluate(term, values)) > ir.finite_range(term.dtype)[1]:
                    used = sorted(term.vars, key=lambda var: var.name)
                    notes = [f"`{var.name}` is {values[var]} {origins[var]}" for var in used]
                    message = f"the size `{term}` is {value}, which does not fit {term.dtype}"
                    raise ArgumentError("size", message, notes=notes, fix=_widen(used[0]))

    def _check_geometry(
        self, buffer: ir.Buffer, tensor: Tensor, values: Mapping[ir.Var, Any], origins: Mapping[ir.Var, str]
    ) -> None:
        shape, strides = self.geometry(buffer, values)
        if shape != tensor.shape:
            declared = buffer.shape
            error = self.error("shape", buffer, f"has shape {tensor.shape}, but {shape} is declared")
        elif not same_strides(shape, strides, tensor.strides):
            declared = buffer.strides or ()
            wanted = f"{strides} are declared" if declared else f"must be contiguous, with strides {strides}"
            fix = "pass a contiguous copy, or declare it as a `T.StridedTensor` with dynamic strides"
            error = self.error("stride", buffer, f"has strides {tensor.strides}, but {wanted}", fix)
        else:
            return
        sizes = dict.fromkeys(var for each in declared if isinstance(each, ir.Expr) for var in each.vars)
        error.notes += [f"`{var.name}` is {values[var]} {origins[var]}" for var in sizes]
        raise error

    def geometry(self, buffer: ir.Buffer, values: Mapping[ir.Var, Any]) -> Geometry:
        try:
            shape = tuple(_value(extent, values) for extent in buffer.shape)
            strides = tuple(_value(each, values) for each in buffer.strides) if buffer.strides else ir.row_major(shape)
        except ZeroDivisionError:
            raise self.error("shape", buffer, f"has the shape {_show(buffer.shape)}, which divides by zero") from None
        if min(shape, default=0) < 0:
            raise self.error("shape", buffer, f"would have the negative shape {shape}")
        return shape, strides

    def is_irregular(self, position: int, geometry: Geometry) -> bool:
        """Whether a tensor is unaligned at any address, in the sense of `passes.context.Context`."""
        buffer, (shape, strides) = self.buffers[position], geometry
        dynamic = [_is_dynamic(step) for step in buffer.steps]
        if 0 in shape or (dynamic and dynamic[-1] and strides[-1] != 1):
            return True
        if any(ir.SM_COUNT in ir.as_expr(step).vars for step in buffer.steps):
            return True
        outer = (stride for stride, is_dynamic in zip(strides[:-1], dynamic) if is_dynamic)
        strides_bytes = (stride * buffer.dtype.bytes for stride in outer)
        return any(not 0 < each < TMA_STRIDE_LIMIT_BYTES or each % VECTOR_BYTES for each in strides_bytes)

    def unaligned(self, irregular: frozenset[int], addresses: Sequence[int]) -> frozenset[int]:
        odd = [position for position, address in enumerate(addresses) if address % VECTOR_BYTES]
        return irregular.union(odd) & self.used

    def sharing(self, tensors: Sequence[Tensor | None]) -> Sharing:
        """A written tensor may be passed twice, or reshaped. Any other overlap with it has no meaning to keep."""
        present = [(position, each) for position, each in enumerate(tensors) if each and position in self.used]
        aliases: dict[int, int] = {}
        overlapping = False
        for (earlier, first), (later, second) in itertools.combinations(present, 2):
            if not {earlier, later} & self.written or not first.overlaps(second):
                continue
            one, other = self.buffers[earlier], self.buffers[later]
            if first.is_same_view(second) and (one.safe_value, one.layout) == (other.safe_value, other.layout):
                aliases.setdefault(later, aliases.get(earlier, earlier))
            elif first.is_same_view(second) or first.is_reshape_of(second):
                overlapping = True
            else:
                problem = f"overlaps `{one.name}` in memory without being the same view, and one of them is written"
                raise self.error("overlap", other, problem, "pass a copy of the one that is only read")
        return Sharing(tuple(aliases.items()), overlapping)


def _value(extent: int | ir.Expr, values: Mapping[ir.Var, Any]) -> int:
    return int(values[extent] if isinstance(extent, ir.Var) else ir.evaluate(extent, values))


def _solve(declared: ir.Expr, actual: int, values: Mapping[ir.Var, Any]) -> tuple[ir.Var, int] | None:
    """The value of the one unknown in `declared` that makes it `actual`, where that is linear, as in `2 * n + 1`."""
    unknown = [var for var in declared.vars if var not in values]
    if len(unknown) != 1:
        return None
    if declared is unknown[0]:
        return unknown[0], actual
    for node in ir.subexpressions(declared, within=lambda expr: unknown[0] in expr.vars):
        if isinstance(node, ir.Op) and node.name not in ("add", "sub", "mul", "neg", "cast"):
            return None
    at_0, at_1, at_2 = (ir.evaluate(declared, {**values, unknown[0]: guess}) for guess in range(3))
    if at_1 == at_0 or at_2 - at_1 != at_1 - at_0:
        return None
    return unknown[0], (actual - at_0) // (at_1 - at_0)


def _repeats_elements(tensor: Tensor) -> bool:
    """True unless each axis steps over all the faster ones, as every view by slicing and transposing does."""
    reach = 1
    for stride, extent in sorted(zip(tensor.strides, tensor.shape)):
        if extent > 1:
            if stride < reach:
                return True
            reach += (extent - 1) * stride
    return False
