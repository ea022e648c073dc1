"""Where a TileLang program's kernels and tensors go, whatever it asks for."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from glasstile.diagnostics.notices import notice
from glasstile.isa.chips import Chip
from glasstile.runtime import devices
from glasstile.runtime.targets import Target, parse_target
from glasstile.runtime.toolchains.nvidia_libraries import nvrtc_version

_VARIABLE = "GLASSTILE_TARGET"
_preferred: list[Target] = []
_hosting: list[bool] = []


@contextmanager
def preferring(target: Target | None) -> Iterator[None]:
    """Make `target` that of every kernel. The variable carries it to `gt.compile` and to child processes."""
    if target is None:
        yield
        return
    before = os.environ.get(_VARIABLE)
    os.environ[_VARIABLE] = str(target)
    _preferred.append(target)
    try:
        yield
    finally:
        _preferred.remove(target)
        if before is None:
            os.environ.pop(_VARIABLE, None)
        else:
            os.environ[_VARIABLE] = before


@contextmanager
def on_host() -> Iterator[None]:
    """While PyTorch's "cuda" tensors live on the CPU."""
    target = parse_target("auto")
    reason = f"the target is {target}" if target.kind == "sim" else "PyTorch finds no GPU"
    outcome = f"kernels are built for {target}" if target.is_gpu else "kernels run in the simulator"
    notice(f'{reason}, so "cuda" tensors live on the CPU and {outcome}')
    _hosting.append(True)
    try:
        with preferring(Target("sim") if target.kind == "auto" else None):
            yield
    finally:
        _hosting.pop()


def tensors_on_host() -> bool:
    return bool(_hosting)


@cache
def _mention_simulator() -> None:
    notice("there is no GPU, so kernels run in the simulator")


@cache
def mention_simulated_time() -> None:
    notice("times from `torch.cuda.Event` are those of the simulator on the CPU, and say nothing about a GPU")


def target_for(asked: Any) -> Any:
    """The target of a kernel that asks for `asked`. Scripts name "cuda" out of habit, so that needs no GPU."""
    named = parse_target(asked)
    if not named.is_gpu:
        return "auto" if _preferred else asked
    chosen = parse_target("auto")
    if chosen.kind != "auto":
        return Target("sim", named.chip) if chosen == Target("sim") else "auto"
    if devices.current(named.kind):
        return named
    _mention_simulator()
    return Target("sim", named.chip)


def device() -> devices.Device | None:
    """The GPU that kernels run on, unless they are simulated."""
    return None if parse_target("auto").kind == "sim" else devices.current()


def chip() -> Chip:
    target = parse_target("auto")
    gpu = None if target.chip else device()
    return (gpu and gpu.chip) or target.default_chip


def cuda_version() -> str | None:
    """Return the device compiler's version, spelt as `torch.version.cuda` is."""
    return "{}.{}".format(*nvrtc_version()) if chip().vendor == "nvidia" else None


def capability(architecture: str = "") -> tuple[int, int]:
    """A chip's major and minor version, as PyTorch reports them. By default, those of the chip in use."""
    name = architecture or chip().name
    if name.startswith("gfx"):
        return int(name[3:-2]), int(name[-2])
    return divmod(int(name.removeprefix("sm_").rstrip("af")), 10)


def sm_count() -> int:
    if gpu := device():
        return gpu.sm_count
    from glasstile.sim import Settings

    return Settings().sm_count
