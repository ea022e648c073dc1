"""The GPUs of this process."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from ctypes import c_int, c_size_t, c_void_p
from dataclasses import replace
from functools import cache, cached_property

from glasstile.diagnostics import ArgumentError, Error
from glasstile.isa.chips import CHIPS, OPTIONAL_FEATURES, Chip
from glasstile.runtime import probes, toolchains
from glasstile.runtime.cache import key as cache_key
from glasstile.runtime.driver import Cuda, Driver, Hip
from glasstile.runtime.plan import LaunchPlan
from glasstile.runtime.targets import chip_named
from glasstile.runtime.tensors import MemoryPlace

_DRIVERS: dict[str, type[Driver]] = {"cuda": Cuda, "hip": Hip}
_DEVICE_ORDINAL = 9  # CUpointer_attribute


class Device:
    """`chip` is what we compile for to serve `architecture`, or `None` for a GPU that we cannot serve.

    Memory and stream methods are called inside `using()`.
    """

    def __init__(self, driver: Driver, ordinal: int) -> None:
        self.driver, self.ordinal, self.place = driver, ordinal, MemoryPlace(driver.PLATFORM, ordinal)
        self.architecture = driver.architecture(ordinal)
        self.sm_count = driver.attribute(driver.SM_COUNT_ATTRIBUTE, ordinal)
        self.chip = chip_named(f"{self.architecture}a") or chip_named(self.architecture)
        if self.chip and self.chip.name not in CHIPS and isinstance(driver, Cuda):
            self.chip = replace(self.chip, sm_count=self.sm_count, **driver.limits(ordinal))
        self._modules: dict[bytes, int] = {}
        self._entries: dict[tuple[int, str], tuple[c_void_p, int]] = {}  # with the most shared memory it was given
        self._loading = threading.Lock()

    def __str__(self) -> str:
        return f"{self.place} ({self.architecture})"

    def trusted(self, chip: Chip) -> Chip:
        """Return `chip` without the features that this GPU lacks or fails the probes of. Asking may run the probes."""
        lacking = OPTIONAL_FEATURES - self.chip.features if self.chip else frozenset()
        probed = any(chip.has(each.feature) for each in probes.PROBES)
        return replace(chip, features=chip.features - self.failed_features - lacking) if probed else chip

    @cached_property
    def failed_features(self) -> frozenset[str]:
        if self.chip is None or self.chip.capability < probes.FIRST_UNPROVEN:
            return frozenset()
        return probes.failed_features(self.chip, self.ordinal, self.probes_key)

    @property
    def probes_key(self) -> str:
        assert self.chip is not None
        model, version = self.driver.device_name(self.ordinal), self.driver.query("DriverGetVersion", c_int)
        return cache_key("probes", model, self.architecture, version, toolchains.version(self.chip))

    def using(self) -> AbstractContextManager[None]:
        return self.driver.using(self.ordinal)

    def entry(self, image: bytes, name: str, launch: LaunchPlan) -> c_void_p:
        """Each distinct image is loaded once and never unloaded, since a captured graph may launch it at any time."""
        with self._loading, self.using():
            if image not in self._modules:
                self._modules[image] = self.driver.query("ModuleLoadData", c_void_p, image)
            key = self._modules[image], name
            if key not in self._entries or self._entries[key][1] < launch.shared_bytes:
                self._entries[key] = self.driver.entry(*key, launch), launch.shared_bytes
            return self._entries[key][0]

    @contextmanager
    def memory(self, size_bytes: int) -> Iterator[int]:
        """An allocation's address. The caller lets all work on it finish before the `with` block ends."""
        address = self.driver.query("MemAlloc", c_void_p, c_size_t(max(size_bytes, 1)))
        try:
            yield address
        finally:
            self.driver.function("MemFree")(c_void_p(address))

    def upload(self, address: int, host_address: int, size_bytes: int) -> None:
        if size_bytes:
            self.driver.call("MemcpyHtoD", c_void_p(address), c_void_p(host_address), c_size_t(size_bytes))
            self.wait(0)  # from pageable memory the call returns once the data is staged, and it may still be in flight

    def download(self, host_address: int, address: int, size_bytes: int) -> None:
        if size_bytes:
            self.driver.call("MemcpyDtoH", c_void_p(host_address), c_void_p(address), c_size_t(size_bytes))

    def wait(self, stream: int) -> None:
        self.driver.call("StreamSynchronize", c_void_p(stream))


@cache
def driver(platform: str) -> Driver:
    """Raises an error that says what to install if there is none."""
    return _DRIVERS[platform]()


@cache
def device(place: MemoryPlace) -> Device:
    return Device(driver(place.platform), place.ordinal)


def place_of(address: int, argument: str) -> MemoryPlace:
    """The CUDA device whose memory holds `address`."""
    try:
        return MemoryPlace(
            "cuda", driver("cuda").query("PointerGetAttribute", c_int, _DEVICE_ORDINAL, c_void_p(address))
        )
    except Error as error:
        raise ArgumentError("device", f"`{argument}` is in no GPU's memory: {error.message}") from None


def current_device(platform: str) -> Device:
    """PyTorch's current device if that is in use, else the driver's, else the first."""
    ordinal = driver(platform).current_ordinal()
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        ordinal = torch.cuda.current_device()
    return device(MemoryPlace(platform, ordinal or 0))


def current(platform: str | None = None) -> Device | None:
    """The current GPU of `platform`, or of whichever has one."""
    for each in [platform] if platform else _DRIVERS:
        try:
            return current_device(each)
        except Error:
            continue
    return None
