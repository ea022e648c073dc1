"""A call with PyTorch tensors, in little more time than the driver takes, and with every check made.

No check is skipped; its verdict is remembered. The function generated here for each signature looks up two tables:

    shapes, strides, dtypes and devices    ->  the route of an earlier call that passed every check
    route, stream, addresses and scalars   ->  the driver calls, with their parameters packed

Arguments that are not in the first take the checked path, which raises or adds them. Most calls are like the last,
and PyTorch's own compiled guard tells so in a third of the time of the first lookup.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from glasstile import ir
from glasstile.kernels.call import autograd, dynamo
from glasstile.kernels.call.route import Route
from glasstile.kernels.compile.dispatch import Limits
from glasstile.kernels.compile.variant import Variant
from glasstile.runtime.driver import Driver, Invocation
from glasstile.runtime.launches import invoke
from glasstile.runtime.signature import UNSHARED, Geometry, Signature, is_address, scalar_value
from glasstile.runtime.tensors import describe, held_bytes

_REMEMBERED = 1024  # entries in each table; a full one is emptied

_TEMPLATE = """
def layouts({names}):
    return ({tensor_layout}), ({scalar_layout})

def call({parameters}, /, *extra, **named):
    global recent
    known = recent
    if extra or named or not known.matches({given}){scalars_differ}:
        try:
            known = recent = table[({tensor_layout}), ({scalar_layout})]
        except Exception:
            known = None
        if known is None or extra or named or is_being_recorded():
            return checked(*[each for each in ({names}) if each is not absent], *extra, **named)
    if forward_ad._current_level >= 0 or (dispatch_modes() and is_being_recorded()):
        return checked({names})
    if known.record and is_grad_enabled():
        recorded = known.record({names})
{recorded}
{allocations}
{bump}
    try:
        invocations = packed[known, raw_stream(known.ordinal), {addresses}{scalars}]
    except Exception:
        invocations = None
    if invocations is None:
        return slowly(known, ({names}), ({tensors}), {result})
    if {elsewhere}:
        invoke(known.route.device, invocations, name)
        return {result}
    for function, args in invocations:
        if function(*args):  # such as in a thread where the device's context is not current
            invoke(known.route.device, invocations[invocations.index((function, args)):], name)
            break
    return {result}
"""


@dataclass(frozen=True, eq=False, slots=True)
class _Known:
    """A route, with what the generated function reads of it. `matches` takes the tensors of a call."""

    route: Route
    ordinal: int
    allocate: list[Callable[[], Any]]  # for each output
    matches: Callable[..., bool]
    scalar_layout: tuple[Any, ...]
    record: Callable[..., Sequence[Any]] | None  # gives the outputs in place of those, if a gradient is required


def _listed(items: Any) -> str:
    return "".join(f"{item}, " for item in items)


def _source(signature: Signature, limited: Collection[str], written: Collection[int], may_be_elsewhere: bool) -> str:
    """Only our own names go into the text."""
    names = {param: f"a{index}" for index, param in enumerate(signature.inputs)}
    outputs = {signature.buffers[position]: f"out{index}" for index, position in enumerate(signature.outputs)}
    given, tensor_layout, scalar_layout, scalars = [], [], [], []
    for param, name in names.items():
        if param in signature.optional:
            scalar_layout.append(f"{name} is None or any_layout({name})")
        elif isinstance(param, ir.Buffer):
            # A negated view, such as the imaginary part of a conjugate, is never contiguous.
            strides = [f"{name}.stride()", f"{name}.is_neg()"] if param.strides else [f"{name}.is_contiguous()"]
            tensor_layout += [f"{name}.shape", *strides, f"{name}.dtype", f"{name}.get_device()"]
            tensor_layout.append(f"{name}.requires_grad")
            given.append(name)
        else:
            picks_route = param in signature.shape_vars or param.name in limited
            scalar_layout += [f"type({name})", *[name] * picks_route]
            scalars.append(f"{name} or str({name})" if param.dtype.is_float else name)  # 0.0 equals -0.0
    tensors = {(names | outputs)[buffer]: buffer for buffer in signature.buffers[: signature.parameter_count]}
    addresses = [
        f"0 if {x} is None else " * (each in signature.optional) + f"{x}.data_ptr()" for x, each in tensors.items()
    ]
    allocations = [f"        {name} = known.allocate[{index}]()" for index, name in enumerate(outputs.values())]
    updated = [
        name for param, name in names.items() if param in signature.buffers and signature.positions[param] in written
    ]
    return _TEMPLATE.format(
        bump=f"    bump_versions(({_listed(updated)}))" if updated else "",
        names=_listed(names.values()),
        parameters=", ".join(f"{name}=absent" for name in names.values()),
        given=_listed(given),
        tensor_layout=_listed(tensor_layout),
        scalar_layout=_listed(scalar_layout),
        scalars_differ=f" or known.scalar_layout != ({_listed(scalar_layout)})" if scalar_layout else "",
        recorded="\n".join(f"        {name} = recorded[{index}]" for index, name in enumerate(outputs.values())),
        allocations="\n".join(["    else:", *allocations]) if allocations else "",
        tensors=_listed(tensors),
        addresses=_listed(addresses),
        scalars=_listed(scalars),
        elsewhere="current_ordinal() != known.ordinal" if may_be_elsewhere else "False",
        result=f"[{_listed(outputs.values())}]" if len(outputs) > 1 else next(iter(outputs.values()), "None"),
    )


def _any_layout(tensor: Any) -> Any:
    """Describe an optional tensor, which PyTorch's guard cannot check. Anything but a dense tensor equals nothing."""
    try:
        return tensor.shape, tensor.stride(), tensor.is_neg(), tensor.dtype, tensor.get_device(), tensor.requires_grad
    except (AttributeError, RuntimeError):
        return object()


def _guard(torch: Any, *tensors: Any) -> Callable[..., bool]:
    """Tells whether other tensors have the same class, dtype, device, shape, strides and `requires_grad`."""
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@cache
def _guards_work(torch: Any) -> bool:
    """They are no public part of PyTorch, so they are used only where they are seen to behave."""
    try:
        plain = torch.empty(2, 2, dtype=torch.float32, device="cpu")
        matches = _guard(torch, plain)
        others = plain[:1], plain.T, plain.int(), plain.to("meta"), plain.clone().requires_grad_(), None
        return matches(plain) and not any(map(matches, others))
    except (AttributeError, TypeError, RuntimeError):
        return False


def _allocator(torch: Any, like: Any, is_only_gpu: bool, geometry: Geometry, dtype: ir.DType) -> Callable[[], Any]:
    """What PyTorch's own compiler calls skips its dispatcher, but is not public, and uses the current GPU."""
    element = getattr(torch, dtype)
    if is_only_gpu:
        with suppress(AttributeError, TypeError, RuntimeError):
            direct = torch._C._dynamo.guards._empty_strided_cuda
            made = direct((2, 1), (3, 1), element)
            if (made.device, made.shape, made.stride(), made.dtype) == (like.device, (2, 1), (3, 1), element):
                return partial(direct, *geometry, element)
    return partial(torch.empty_strided, *geometry, dtype=element, device=like.device)


def _recorder(signature: Signature, args: Sequence[Any], allocate: Sequence[Callable[[], Any]]) -> Any:
    """Return the `_Known.record` for calls like this one."""
    positions = [signature.positions[each] if isinstance(each, ir.Buffer) else None for each in signature.inputs]
    is_written = [at in signature.written for at in positions]
    is_source = [at in signature.used and x.requires_grad for at, x in zip(positions, args)]
    return autograd.recorder(signature.program, allocate, is_source, is_written) if any(is_source) else None


def _store(table: dict[Any, Any], key: Any, value: Any) -> None:
    if len(table) >= _REMEMBERED:
        table.clear()
    table[key] = value


class FastCall:
    """`function` may be called once a route is remembered."""

    def __init__(
        self, variants: Sequence[tuple[Limits, Variant]], torch: Any, driver: Driver, checked: Callable[..., Any]
    ) -> None:
        signature, limited = variants[0][1].signature, {name for each, _ in variants for name in each}
        written = {position for _, variant in variants for position in variant.signature.written}
        self._torch, self._checked = torch, checked
        self._raw_stream = torch._C._cuda_getCurrentRawStream
        self._table: dict[Any, _Known] = {}
        self._packed: dict[Any, tuple[Invocation, ...]] = {}
        self._scalar_inputs = [at for at, param in enumerate(signature.inputs) if isinstance(param, ir.Var)]
        tensor_inputs = [at for at, param in enumerate(signature.inputs) if isinstance(param, ir.Buffer)]
        self._guarded = [at for at in tensor_inputs if signature.inputs[at] not in signature.optional]
        self._scope: dict[str, Any] = {
            **{"table": self._table, "packed": self._packed, "checked": checked, "slowly": self._slowly},
            **{"raw_stream": self._raw_stream, "current_ordinal": driver.current_ordinal, "invoke": invoke},
            **{"name": signature.program.name, "absent": object(), "any_layout": _any_layout},
            **{"is_grad_enabled": torch.is_grad_enabled, "forward_ad": torch.autograd.forward_ad},
            "dispatch_modes": torch._C._len_torch_dispatch_stack,
            **{"bump_versions": autograd.version_bumper(), "is_being_recorded": autograd.is_being_recorded},
        }
        source = _source(signature, limited, written, driver.device_count > 1)
        exec(compile(source, f"<launcher of {signature.program.name}>", "exec"), self._scope)
        self.function: Callable[..., Any] = dynamo.opaque(self._scope["call"])

    def remember(self, args: Sequence[Any], route: Route) -> bool:
        """`args` have passed every check, and took `route`. False if their scalars are arrays, which can change."""
        if not all(isinstance(args[index], int | float | np.generic) for index in self._scalar_inputs):
            return False
        if any(map(is_address, route.signature.inputs, args)):
            return False
        if not self._guarded:  # outputs are allocated like one of these
            return False
        layouts = self._scope["layouts"](*args)
        if layouts not in self._table:
            tensors = [args[index] for index in self._guarded]
            matches = _guard(self._torch, *tensors) if _guards_work(self._torch) else lambda *_: False
            is_only_gpu, signature = route.device.driver.device_count == 1, route.signature
            allocate = [
                _allocator(self._torch, tensors[0], is_only_gpu, geometry, signature.buffers[position].dtype)
                for position, geometry in zip(signature.outputs, route.outputs)
            ]
            record = _recorder(signature, args, allocate)
            known = _Known(route, route.device.ordinal, allocate, matches, layouts[1], record)
            self._scope["recent"] = known
            _store(self._table, layouts, known)
        return True

    def _slowly(self, known: _Known, args: Sequence[Any], tensors: Sequence[Any], result: Any) -> Any:
        """A known route, but new addresses or scalars, or scratch buffers to allocate."""
        route, signature = known.route, known.route.signature
        try:
            addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        except RuntimeError:
            return self._checked(*args)
        sharing = UNSHARED
        if not route.is_plain(addresses):
            described = [describe(tensor, buffer.name) for tensor, buffer in zip(tensors, signature.buffers)]
            for tensor, buffer in zip(described, signature.buffers):
                if tensor and not tensor.is_empty:
                    signature.check_address(buffer, tensor.address)
            sharing = signature.sharing(described)
        loaded, stream = route.load(addresses, sharing), self._raw_stream(known.ordinal)
        key, scalars = [known, stream, *addresses], list(route.scalars)
        for position, index in enumerate(self._scalar_inputs):
            var, value = loaded.plan.variables[position], args[index]
            scalars[position] = scalar_value(var, value)
            key.append(value or str(value) if var.dtype.is_float else value)
        sizes = loaded.sizes(scalars).scratch_bytes if loaded.plan.scratch_bytes else ()
        if not any(sizes):
            addresses += [0] * len(sizes)
        else:
            # The allocator hands this memory on only to later work on this stream, so it need not outlive the call.
            scratch = [args[self._guarded[0]].new_empty(size, dtype=self._torch.uint8) for size in sizes]
            addresses += [each.data_ptr() for each in scratch]
            key += addresses
        invocations = self._packed.get(tuple(key))
        if invocations is None:
            # A view of storage that was freed, as a sharded parameter's is between its uses, keeps its offset.
            for tensor, size_bytes in zip(tensors, route.spans_bytes):
                if tensor is not None and size_bytes and held_bytes(tensor) < size_bytes:
                    return self._checked(*args)
            invocations = loaded.invocations(addresses, scalars, stream)
            _store(self._packed, tuple(key), invocations)
        invoke(route.device, invocations, signature.program.name)
        return result
