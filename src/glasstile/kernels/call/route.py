"""What is settled once a call's shapes, strides, types and device are known, whatever its addresses."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from glasstile.kernels.call.calls import Call
from glasstile.passes.context import VECTOR_BYTES
from glasstile.runtime.devices import Device
from glasstile.runtime.launches import LoadedPlan
from glasstile.runtime.signature import Sharing
from glasstile.runtime.tensors import span


class Route:
    """Holds none of the call's tensors, so remembering it keeps no memory alive."""

    def __init__(self, call: Call, device: Device, load: Callable[[frozenset[int], Sharing], LoadedPlan]) -> None:
        signature = self.signature = call.variant.signature
        self.device = device
        self.scalars = [call.values[var] for var in signature.program.scalars]
        self.outputs = [call.geometries[position] for position in signature.outputs]
        self.has_log = False  # whether a build that was loaded prints or asserts
        self._irregular = call.irregular
        self._load = load
        self._loaded: dict[Hashable, LoadedPlan] = {}
        buffers = signature.buffers[: signature.parameter_count]
        self.spans_bytes = [span(*each) * buffer.dtype.bytes for buffer, each in zip(buffers, call.geometries)]
        given = [at for at, size in enumerate(self.spans_bytes) if size and at not in signature.outputs]
        self._elements_bytes = [(at, buffers[at].dtype.bytes) for at in given]
        self._may_clash = [(a, b) for a in given for b in given if a < b and {a, b} & signature.written]

    def load(self, addresses: Sequence[int], sharing: Sharing) -> LoadedPlan:
        """The build for tensor parameters at these addresses."""
        case = (*[not address % VECTOR_BYTES for address in addresses], sharing)
        if case not in self._loaded:
            self._loaded[case] = self._load(self.signature.unaligned(self._irregular, addresses), sharing)
            self.has_log |= self._loaded[case].plan.log is not None
        return self._loaded[case]

    def is_plain(self, addresses: Sequence[int]) -> bool:
        """Whether these addresses need no closer look: none is null or misaligned, and no written range is shared."""
        sizes = self.spans_bytes
        for position, element_bytes in self._elements_bytes:
            if not addresses[position] or addresses[position] % element_bytes:
                return False
        return not any(-sizes[a] < addresses[a] - addresses[b] < sizes[b] for a, b in self._may_clash)
