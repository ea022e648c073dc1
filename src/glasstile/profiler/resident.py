"""Times a kernel on a GPU when its arguments are NumPy arrays. They are copied there once, outside the time."""

from __future__ import annotations

from contextlib import ExitStack
from ctypes import c_size_t, c_void_p

from glasstile.kernels.call.calls import Call
from glasstile.kernels.call.launcher import Launcher
from glasstile.kernels.kernel import CompiledKernel
from glasstile.profiler import timing
from glasstile.runtime.devices import Device
from glasstile.runtime.launches import invoke
from glasstile.runtime.targets import Target


def resident_times(kernel: CompiledKernel, call: Call, device: Device, effort: timing.Effort) -> list[float]:
    """Every run starts from the arguments as they were given, and the last leaves its results in `call`."""
    signature = call.variant.signature
    for position in call.missing_outputs:
        call.allocate(position, None)
    launcher = Launcher(Target(device.place.platform, kernel.target.chip), kernel.variants, kernel)
    with device.using(), launcher.resident(call, device) as (addresses, invocations), ExitStack() as owned:
        copies = []
        for position in signature.written.difference(signature.outputs):
            if position < signature.parameter_count and not (tensor := call.given[position]).is_empty:
                original = owned.enter_context(device.memory(tensor.span_bytes))
                device.upload(original, tensor.address, tensor.span_bytes)
                copies.append((c_void_p(addresses[position]), c_void_p(original), c_size_t(tensor.span_bytes)))

        def restore() -> None:
            for copy in copies:
                device.driver.call("MemcpyDtoDAsync", *copy, None)

        def launch() -> None:
            invoke(device, invocations, signature.program.name)

        return timing.device_times(launch, device, 0, effort, restore)
