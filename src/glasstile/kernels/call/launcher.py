"""Runs a call on a GPU.

`Launcher.run` takes any call that has been checked. What it finds out depends only on the arguments' shapes, strides,
types and devices, and is kept as a `Route`; `fast_call` then takes later PyTorch calls straight to their route.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Protocol

from glasstile import ir
from glasstile.diagnostics import ArgumentError
from glasstile.diagnostics.notices import notice
from glasstile.isa.records import LogFormat
from glasstile.kernels.call.calls import Call
from glasstile.kernels.call.fast_call import FastCall
from glasstile.kernels.call.route import Route
from glasstile.kernels.compile import dumps
from glasstile.kernels.compile.build import Build, Case
from glasstile.kernels.compile.dispatch import Limits
from glasstile.kernels.compile.variant import Variant
from glasstile.runtime import devices, dlpack, staging
from glasstile.runtime.addresses import mapped
from glasstile.runtime.devices import Device
from glasstile.runtime.driver import USE_SIMULATOR, Invocation
from glasstile.runtime.launches import LoadedPlan, check_fits, invoke
from glasstile.runtime.log import device_log
from glasstile.runtime.signature import Sharing
from glasstile.runtime.targets import Target
from glasstile.runtime.tensors import HOST, Tensor, allocate, current_stream

_HAVE_STREAMS = ("torch", "cupy")  # their allocators and their later work are ordered by the stream that we launch on
_CAPTURED_SCRATCH: list[Tensor] = []  # CuPy's pool knows no graphs, and would hand out what each replay still writes


class Timer(Protocol):
    """Chooses a timed build, and reads what its launches leave in their scratch buffers."""

    def build(self, variant: Variant, case: Case) -> Build:
        """What to launch in place of the build for `case`."""

    def around(self, device: Device, stream: int, scratch: Sequence[int]) -> AbstractContextManager[None]:
        """The launches are made inside it. `scratch` has the address of each scratch buffer."""


class Launcher:
    def __init__(
        self, target: Target, variants: Sequence[tuple[Limits, Variant]], checked_call: Callable[..., Any]
    ) -> None:
        self._target, self._variants, self._checked_call = target, variants, checked_call
        self._loaded: dict[tuple[Build, Device], LoadedPlan] = {}
        self._fast: FastCall | None = None
        self._mentioned_capture = False

    def _device(self, call: Call) -> Device:
        target, signature, leader = self._target, call.variant.signature, call.leader
        current = devices.current_device(target.kind) if target.is_gpu else None
        place = leader.place if leader and leader.place != HOST else current and current.place
        assert place is not None
        for buffer, tensor in zip(signature.buffers, call.tensors):
            if tensor is None or (tensor.library == "numpy" and target.is_gpu):
                continue
            if target.is_gpu and tensor.place.platform != target.kind:
                problem = f"is on {tensor.place}, but the target is {target}"
                raise signature.error("device", buffer, problem, f"move it to the GPU, {USE_SIMULATOR}")
            if tensor.place != place:
                other = signature.buffers[call.tensors.index(leader)].name
                problem = f"is on {tensor.place}, but `{other}` is on {place}"
                raise signature.error("device", buffer, problem, "move the tensors to one device")
        return devices.device(place)

    def _route(self, call: Call, device: Device, timer: Timer | None = None, pooled: bool = True) -> Route:
        chip = self._target.chip or device.chip
        if chip is None:
            fix = f"use sm_80 or newer, gfx90a or gfx942, {USE_SIMULATOR}"
            raise ArgumentError("device", f"glasstile has no back end for {device}", fix=fix)
        case = Case(assemble_for=check_fits(chip, device), chip=device.trusted(chip))
        variant = call.variant

        def load(unaligned: frozenset[int], sharing: Sharing) -> LoadedPlan:
            wanted = replace(case, unaligned=unaligned, sharing=sharing)
            if not pooled and len(variant.build_for(wanted).lowered.plan.scratch_bytes) > len(variant.program.scratch):
                wanted = replace(wanted, pooled=False)
            return self._load(timer.build(variant, wanted) if timer else variant.build_for(wanted), device)

        return Route(call, device, load)

    def _load(self, build: Build, device: Device) -> LoadedPlan:
        if (build, device) not in self._loaded:
            dumps.watch_late(build)
            lowered, image = build.lowered, build.binary.loadable
            limit_bytes = (device.chip or build.chip).shared_bytes_per_block
            for launch in lowered.plan.launches:
                if launch.shared_bytes > limit_bytes:
                    message = f"it needs {launch.shared_bytes} bytes of shared memory, and {device} has {limit_bytes}"
                    raise ArgumentError("device", f"the kernel is compiled for {build.chip}: {message}", launch.loc)
            self._loaded[build, device] = LoadedPlan(lowered.plan, lowered.entries, image, build.chip, device)
        return self._loaded[build, device]

    def run(self, call: Call, stream: Any = None, timer: Timer | None = None) -> Route:
        """Launch, and leave the outputs in `call`. Whoever names a `stream` answers for the order of work on it."""
        if not (on_host := call.mapped):
            return self._launch(call, stream, timer)
        places = (each.place for each in call.given if each.place != HOST)
        platform = self._target.kind if self._target.is_gpu else "hip" if sys.modules["torch"].version.hip else "cuda"
        device = devices.device(next(places, None) or devices.current_device(platform).place)
        try:
            for position, tensor in on_host.items():
                call.tensors[position] = mapped(tensor, call.variant.signature.buffers[position].name, device)
            return self._launch(call, stream, timer)
        finally:  # autograd is told of writes to the caller's own tensors
            for position, tensor in on_host.items():
                call.tensors[position] = tensor

    def _launch(self, call: Call, stream: Any, timer: Timer | None) -> Route:
        device, leader, signature = self._device(call), call.leader, call.variant.signature
        own_stream = current_stream(leader.library if leader else "numpy", device.place)
        named = None if stream is None else _stream_handle(stream)
        for position in signature.outputs:
            if named is None or named == own_stream:
                call.allocate(position, leader)
            else:
                _allocate_for(named, call, position)
        on_gpu = [each for each in call.given if each.place != HOST]
        ours_to_order = [each for each in on_gpu if stream is None or each.library not in _HAVE_STREAMS]
        stream = own_stream if named is None else named
        elsewhere = [each for each in ours_to_order if _stream_of(each) != stream]
        pool = leader if leader and leader.library in _HAVE_STREAMS else None
        # Only PyTorch's allocator also serves a graph. A call of host arrays is waited for anyway.
        pooled = not on_gpu or (pool is not None and pool.library == "torch" and stream == own_stream)
        route = self._route(call, device, timer, pooled)
        with device.using(), ExitStack() as temporaries:
            capturing = device.driver.is_capturing(stream)
            if capturing and len(on_gpu) < len(call.given):
                message = "NumPy arrays cannot be copied to the GPU while a graph is being captured"
                raise ArgumentError("device", message, fix="pass tensors that are on the GPU")
            for tensor in elsewhere:
                _order_before(tensor, stream, device)
            addresses = self._addresses(call, device, temporaries)
            loaded = route.load(addresses, call.sharing)
            scratch_bytes = loaded.sizes(route.scalars).scratch_bytes
            if scratch_bytes and capturing and not (pool and stream == own_stream):
                message = "scratch buffers can be captured in a graph only from PyTorch or CuPy, on the current stream"
                fix = "pass a tensor in place of `T.alloc_global`"
                raise ArgumentError("stream", message, fix=fix)
            with _allocating_on(pool if scratch_bytes and stream != own_stream else None, stream):
                scratch = [allocate("scratch", ir.UINT8, (size,), (1,), pool) for size in scratch_bytes if pool]
            if capturing:
                _CAPTURED_SCRATCH.extend(each for each in scratch if each.library == "cupy")
            owned = [temporaries.enter_context(device.memory(size)) for size in scratch_bytes if not pool]
            addresses += owned or [each.address for each in scratch]
            if timer:
                temporaries.enter_context(timer.around(device, stream, addresses[signature.parameter_count :]))
            if loaded.plan.log and not capturing:
                _run_with_log(loaded, addresses, route, stream)
                return route
            if loaded.plan.log:
                self._mention_capture(loaded.plan.log)
            invoke(device, loaded.invocations(addresses, route.scalars, stream), signature.program.name)
            # Nothing else orders the launch before our copies and frees, or before what another library does next.
            unordered = owned or elsewhere or any(each.library not in _HAVE_STREAMS for each in call.given)
            if unordered and not capturing:
                device.wait(stream)
        return route

    def _mention_capture(self, log: LogFormat) -> None:
        if log.has_prints and not self._mentioned_capture:
            self._mentioned_capture = True
            notice(f"`{self._variants[0][1].program.name}` prints nothing from a captured graph; call it outside one")

    @contextmanager
    def resident(self, call: Call, device: Device) -> Iterator[tuple[list[int], Sequence[Invocation]]]:
        """For repeating a call of host arrays on the null stream: its tensors' addresses, and its launches.

        Use it inside `device.using()`. The outputs must be allocated. What was written is copied back at the end,
        where a failed assertion is raised too. Prints are dropped.
        """
        from glasstile.runtime.prints.records import Reading

        route = self._route(call, device)
        with ExitStack() as temporaries:
            addresses = self._addresses(call, device, temporaries)
            loaded = route.load(addresses, call.sharing)
            sizes_bytes = loaded.sizes(route.scalars).scratch_bytes
            addresses += [temporaries.enter_context(device.memory(size)) for size in sizes_bytes]
            log_format = loaded.plan.log
            log = log_format and temporaries.enter_context(device_log(device, log_format.width, 0))
            if log:
                log.clear()
            yield addresses, loaded.invocations(addresses, route.scalars, 0, log.address if log else 0)
            device.wait(0)
            if log_format and log and (fault := Reading(log_format.sites, log.read()).fault):
                raise fault

    @staticmethod
    def _addresses(call: Call, device: Device, temporaries: ExitStack) -> list[int]:
        """Return each tensor's address on `device`.

        Host tensors are copied there, and back when `temporaries` closes.
        """
        signature = call.variant.signature
        on_host = {at: each for at, each in enumerate(call.tensors) if each and each.place == HOST}
        used = {at: each for at, each in on_host.items() if at in signature.used}
        copies = temporaries.enter_context(staging.on_device(used, signature.written, device))
        return [copies.get(position, tensor.address) for position, tensor in enumerate(call.given)]

    def shortcut(self, call: Call, args: Sequence[Any], route: Route) -> Callable[..., Any] | None:
        """After a call with only PyTorch tensors, a function that repeats calls like it at the least cost."""
        if route.has_log or call.stand_in or not call.given or any(tensor.library != "torch" for tensor in call.given):
            return None
        if call.mapped:  # whether a tensor is pinned is not among what is remembered
            return None
        if self._fast is None:
            self._fast = FastCall(self._variants, sys.modules["torch"], route.device.driver, self._checked_call)
        fast = self._fast
        return fast.function if fast.remember(args, route) else None


def _run_with_log(loaded: LoadedPlan, addresses: Sequence[int], route: Route, stream: int) -> None:
    """One launch at a time, so that none starts after a failed assertion."""
    from glasstile.runtime.prints.capture import Output

    device, log_format = loaded.device, loaded.plan.log
    assert log_format is not None
    with Output(log_format) as output, device_log(device, log_format.width, output.room) as log:
        for invocation in loaded.invocations(addresses, route.scalars, stream, log.address):
            log.clear()
            invoke(device, [invocation], route.signature.program.name)
            device.wait(stream)
            output.deliver(log.read())


def _stream_of(tensor: Tensor) -> int | None:
    return tensor.stream if tensor.library == "interface" else current_stream(tensor.library, tensor.place)


def _allocating_on(like: Tensor | None, stream: int) -> AbstractContextManager[Any]:
    """An allocator hands out memory that earlier work on its current stream may still use, so that must be `stream`."""
    if like and like.library == "cupy":
        return sys.modules["cupy"].cuda.ExternalStream(stream, like.place.ordinal)
    if like and like.library == "torch" and (device := like.owner.device).type == "cuda":
        cuda = sys.modules["torch"].cuda
        return cuda.stream(cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device))
    return nullcontext()


def _allocate_for(stream: int, call: Call, position: int) -> None:
    """An output that is written on `stream`, and that the caller will probably read on the current one."""
    with _allocating_on(call.leader, stream):
        output = call.allocate(position, call.leader)
    if output.library == "torch" and (device := output.owner.device).type == "cuda":
        output.owner.record_stream(sys.modules["torch"].cuda.current_stream(device))


def _stream_handle(stream: Any) -> int:
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, bool) or not isinstance(handle, int) or not 0 <= handle < 2**64:
        raise ArgumentError("stream", f"`stream` must be a stream of PyTorch or CuPy, or its handle, not {stream!r}")
    return handle


def _order_before(tensor: Tensor, stream: int, device: Device) -> None:
    """Have `stream` wait for the work that the tensor's own library has queued, which DLPack does as it exports."""
    if tensor.library == "interface":
        if tensor.stream is not None:
            device.wait(tensor.stream)
        return
    owner = tensor.owner.detach() if tensor.library == "torch" else tensor.owner
    try:
        dlpack.export(owner, tensor.place.platform, stream)
    except (BufferError, RuntimeError):  # not every dtype can be exported; PyTorch up to 2.7 raises the second for fp8
        device.wait(current_stream(tensor.library, tensor.place))
