"""What `torch.cuda` answers while its tensors live on the CPU. It describes the chip that kernels are compiled for."""

from __future__ import annotations

import time
from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, NoReturn
from uuid import UUID

from glasstile.compat import placement
from glasstile.language.tracer.tracing import error

_WITHOUT_EFFECT = (
    *("init", "_lazy_init", "synchronize", "empty_cache", "set_device", "set_stream", "ipc_collect", "_sleep"),
    *("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"),
    *("reset_accumulated_memory_stats", "set_per_process_memory_fraction", "set_sync_debug_mode"),
)
_ZERO = (
    *("current_device", "memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
    *("memory_cached", "max_memory_cached", "get_sync_debug_mode", "utilization", "memory_usage"),
)
_TRUE = ("is_available", "is_initialized", "is_bf16_supported", "is_tf32_supported")
_MEMORY_BYTES, _L2_BYTES = 80 * 2**30, 50 * 2**20


def nothing(*args: Any, **keywords: Any) -> None:
    """On the CPU everything is finished when its call returns."""


def constantly(value: Any) -> Any:
    return lambda *args, **keywords: value


class Event:
    """Reads the host's clock, so what it times is the simulator."""

    cuda_event = 0
    synchronize = wait = nothing

    def __init__(self, *args: Any, **keywords: Any) -> None:
        self._seconds = time.perf_counter()

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: Event) -> float:
        placement.mention_simulated_time()
        return (end._seconds - self._seconds) * 1e3


class Stream(nullcontext):  # type: ignore[type-arg]
    """There is only one, since the CPU does everything in order."""

    cuda_stream = stream_id = device_index = priority = 0
    device = "cuda:0"
    synchronize = wait_event = wait_stream = nothing

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream)

    def __hash__(self) -> int:
        return self.cuda_stream

    def query(self) -> bool:
        return True

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event


def _no_graphs(*args: Any, **keywords: Any) -> NoReturn:
    raise error("unsupported", "a CUDA graph cannot be captured without a GPU", "call the kernels directly")


class CUDAGraph:
    """It can be made and named in annotations. Capturing is an error."""

    __init__ = reset = nothing
    capture_begin = capture_end = replay = pool = _no_graphs


def properties(device: Any = None) -> SimpleNamespace:
    """What `torch.cuda.get_device_properties` would say."""
    chip, (major, minor) = placement.chip(), placement.capability()
    return SimpleNamespace(
        name=f"glasstile simulator ({chip})",
        major=major,
        minor=minor,
        gcnArchName=chip.name,
        multi_processor_count=placement.sm_count(),
        total_memory=_MEMORY_BYTES,
        L2_cache_size=_L2_BYTES,
        warp_size=chip.warp_size,
        max_threads_per_block=chip.threads_per_block,
        max_threads_per_multi_processor=chip.threads_per_sm,
        regs_per_multiprocessor=chip.registers_per_sm,
        shared_memory_per_block=min(chip.shared_bytes_per_block, 48 * 1024),
        shared_memory_per_block_optin=chip.shared_bytes_per_block,
        shared_memory_per_multiprocessor=chip.shared_bytes_per_sm,
        uuid=UUID(int=0),
        **dict.fromkeys(("is_integrated", "is_multi_gpu_board", "pci_bus_id", "pci_device_id", "pci_domain_id"), 0),
    )


def functions(torch: Any) -> dict[str, Any]:
    """For scripts only. Most of the names are also those of `torch.accelerator`."""
    generator = torch.default_generator

    def seed(value: int) -> None:
        generator.manual_seed(int(value))

    return {
        **dict.fromkeys((*_WITHOUT_EFFECT, "set_device_index", "set_device_idx"), nothing),
        **dict.fromkeys((*_ZERO, "current_device_index", "current_device_idx"), constantly(0)),
        **dict.fromkeys(_TRUE, constantly(True)),
        **dict.fromkeys(("is_current_stream_capturing", "can_device_access_peer"), constantly(False)),
        **dict.fromkeys(("current_stream", "default_stream", "stream", "device_of", "device_index"), Stream),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), seed),
        **dict.fromkeys(("seed", "seed_all"), generator.seed),
        **dict.fromkeys(("graph", "graph_pool_handle", "make_graphed_callables"), _no_graphs),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), constantly((_MEMORY_BYTES, _MEMORY_BYTES))),
        "initial_seed": generator.initial_seed,
        "get_rng_state_all": lambda: [torch.get_rng_state()],
        "set_rng_state_all": lambda new_states: torch.set_rng_state(new_states[0]),
        "device_count": constantly(1),
        "current_accelerator": constantly(torch.device("cuda")),
        "get_device_properties": properties,
        "get_device_name": lambda device=None: properties().name,
        "get_device_capability": lambda device=None: placement.capability(),
        "get_arch_list": lambda: [placement.chip().name.removesuffix("a")],
        "memory_stats": lambda device=None: defaultdict(int),
        "memory_summary": constantly("the tensors live on the CPU"),
    }


def shared_with_pytorch(torch: Any) -> dict[str, Any]:
    """The classes, and the generator's state, which PyTorch's `fork_rng` asks of each device that the script names."""
    return {
        **{"Event": Event, "Stream": Stream, "ExternalStream": Stream, "device": Stream, "CUDAGraph": CUDAGraph},
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
    }
