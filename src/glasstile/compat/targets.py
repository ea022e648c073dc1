"""TVM's target objects, and the questions that TileLang's helpers answer about a target or the GPU."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from glasstile.compat import placement
from glasstile.compat.torch_cuda import properties
from glasstile.isa.chips import Chip
from glasstile.language.tracer.absent import UnknownName, lacking
from glasstile.language.tracer.tracing import here
from glasstile.runtime.targets import chip_named, parse_target

_UNIT_BYTES = {"bytes": 1, "kb": 2**10, "mb": 2**20}
_entered: ContextVar[tuple[Target, ...]] = ContextVar("targets", default=())


class Target(str):
    """A target in a spelling that `gt.compile` takes. Inside its `with` block, it is what "auto" means."""

    def __new__(cls, target: Any, host: Any = None) -> Target:
        return super().__new__(cls, json.dumps(dict(target)) if isinstance(target, Mapping) else target)

    @staticmethod
    def current(allow_none: bool = True) -> Target | None:
        return next(reversed(_entered.get()), None)

    def __enter__(self) -> Target:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *problem: object) -> None:
        _entered.set(_entered.get()[:-1])

    @property
    def kind(self) -> SimpleNamespace:
        word = json.loads(self)["kind"] if self.startswith("{") else self.replace(":", " ").split()[0]
        return SimpleNamespace(name=_platform(chip_of(self)) if word in ("auto", "sim") else word)

    @property
    def keys(self) -> list[str]:
        return [self.kind.name, "gpu" if self.kind.name in ("cuda", "hip") else "cpu"]

    @property
    def attrs(self) -> dict[str, Any]:
        name, chip = architecture_of(self), chip_named(architecture_of(self))
        found: dict[str, Any] = {"mcpu" if name.startswith("gfx") else "arch": name}
        if chip:
            found["thread_warp_size"], found["max_num_threads"] = chip.warp_size, chip.threads_per_block
            found["max_shared_memory_per_block"] = chip.shared_bytes_per_block
        return found

    def with_host(self, host: Any = None) -> Target:
        return self

    def export(self) -> dict[str, Any]:
        return {"kind": self.kind.name, **self.attrs}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self.attrs:
            raise UnknownName(
                "unsupported", f"the target {self} has no `{name}`", here(), fix=f"it has {', '.join(self.attrs)}"
            )
        return self.attrs[name]


def _platform(chip: Chip) -> str:
    return "cuda" if chip.vendor == "nvidia" else "hip"


def determine_target(target: Any = "auto", return_object: bool = False) -> Target:
    if target is None or target == "auto":
        return Target.current() or Target(_platform(placement.chip()))
    return Target(target)


def chip_of(target: Any = None) -> Chip:
    """The chip that a target names, or else the one in use, if that is of the target's vendor."""
    named, in_use = parse_target(determine_target(target)), placement.chip()
    return named.chip or (named.default_chip if named.is_gpu and named.kind != _platform(in_use) else in_use)


def architecture_of(target: Any = None) -> str:
    """As the target spells it, which may be one that glasstile does not compile for."""
    spelt = re.search(r"\b(sm_|gfx)\d\w+", determine_target(target))
    return spelt[0] if spelt else chip_of(target).name


def is_kind(kind: str, target: Any = None) -> bool:
    return bool(determine_target(target).kind.name == kind)


def is_chip(prefixes: tuple[str, ...], target: Any = None) -> bool:
    """For a target, or for one of carver's architectures."""
    target = getattr(target, "target", target)
    return (is_kind("cuda", target) or is_kind("hip", target)) and architecture_of(target).startswith(prefixes)


def has_feature(feature: str, target: Any = None, is_m16n8: bool = False) -> bool:
    return is_kind("cuda", target) and bool((chip := chip_named(architecture_of(target))) and chip.has(feature))


def compute_version(target: Any = None) -> str:
    return "{}.{}".format(*placement.capability(architecture_of(target)))


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    major, minor = compute_version.split(".")[:2]
    return int(major), int(minor.rstrip("af"))


def is_at_least(least: tuple[int, int], compute_version: str | None = None, target: Any = None) -> bool:
    found = parse_compute_version(compute_version) if compute_version else placement.capability(architecture_of(target))
    return found >= least


def architecture_suffix(compute_version: Any) -> str:
    """What follows `sm_`. From Hopper on, that is the variant with the chip's own instructions."""
    major, minor = parse_compute_version(compute_version) if isinstance(compute_version, str) else compute_version
    return f"{major}{minor}{'a' * (major >= 9)}"


def sm_count(device_id: int = 0) -> int:
    return placement.sm_count()


def device_name(device_id: int = 0) -> str:
    gpu = placement.device()
    return gpu.architecture if gpu else properties().name


def shared_bytes(device_id: int = 0, format: str = "bytes") -> int:
    """Without asking for more."""
    return properties().shared_memory_per_block // _UNIT_BYTES[format]


def most_shared_bytes(device_id: int = 0, format: str = "bytes") -> int:
    return placement.chip().shared_bytes_per_sm // _UNIT_BYTES[format]


def registers(device_id: int = 0) -> int:
    return placement.chip().registers_per_sm


class Architecture:
    """The limits of a chip, under the names that carver gives them."""

    __getattr__ = lacking({r"\w*tensor\w+|bandwidth|sm_partition|transaction_size": "give `autotune` the candidates"})

    def __init__(self, target: Any = "auto") -> None:
        self.target = determine_target(target)
        chip = chip_of(self.target)
        self.name, self.platform = chip.name, "CUDA" if chip.vendor == "nvidia" else "CDNA"
        self.compute_capability = compute_version(self.target).replace(".", "")
        self.sm_version, self.compute_max_core = int(self.compute_capability), sm_count()
        self.warp_size, self.reg_cap = chip.warp_size, chip.registers_per_sm
        self.smem_cap, self.max_smem_usage = shared_bytes(), chip.shared_bytes_per_block
        self.l2_cache_size_bytes = properties().L2_cache_size

    def __repr__(self) -> str:
        return f"{self.platform}({self.target})"


class CUDA(Architecture):
    """An NVIDIA chip."""


class CDNA(Architecture):
    """An AMD chip."""


def architecture(target: Any = "auto") -> Architecture:
    return (CUDA if is_kind("cuda", target) else CDNA)(target)


def tvm_device(platform: str, index: int = 0) -> SimpleNamespace:
    """What `tvm.cuda(0)` tells."""
    chip = placement.chip()
    return SimpleNamespace(
        exist=_platform(chip) == platform,
        compute_version=compute_version(),
        device_name=device_name(),
        multi_processor_count=sm_count(),
        warp_size=chip.warp_size,
        max_threads_per_block=chip.threads_per_block,
        max_shared_memory_per_block=shared_bytes(),
    )
