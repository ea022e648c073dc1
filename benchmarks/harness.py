"""What a workload is, and how one call is timed. `race.py` runs them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

WORKLOADS = {}
REFERENCE = "reference"  # the name of a peer that only gives the expected result, and is not timed


@dataclass
class Case:
    """`programs` build the tilings. `data` gives their arguments, the result last, and the peers' calls by name.

    The first peer gives the expected result. A case that is `bound_by_memory` also races a copy of as many bytes.
    """

    programs: list[Callable]
    data: Callable
    bound_by_memory: bool = False


def workload(name):
    """Register a function that gives a `Case`."""
    return lambda make: WORKLOADS.setdefault(name, make)


def normal(*shape, dtype="bfloat16"):
    return torch.randn(shape, device="cuda").to(getattr(torch, dtype))


def microseconds(call, milliseconds):
    """The median of as many launches as fit in `milliseconds`, with L2 flushed before each."""
    from triton.testing import do_bench

    return 1e3 * do_bench(call, warmup=milliseconds / 5, rep=milliseconds, return_mode="median")


def card():
    return torch.cuda.get_device_name()
