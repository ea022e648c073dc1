"""Builds `driver.c`, and records the launches that reach it."""

import ctypes
import subprocess
from ctypes import POINTER, c_char_p, c_int, c_uint, c_uint32, c_uint64, c_void_p
from pathlib import Path
from types import SimpleNamespace

SM_COUNT = 6


class Launch(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("device", c_int),
        ("cooperative", c_int),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("parameters", POINTER(c_void_p)),
        ("dependent", c_int),
    )


class TensorMap(ctypes.Structure):
    _fields_ = (
        ("address", c_uint64),
        ("extents", c_uint64 * 5),
        ("strides", c_uint64 * 4),
        ("box", c_uint32 * 5),
        ("type", c_uint32),
        ("rank", c_uint32),
        ("swizzle", c_uint32),
        ("steps", ctypes.c_int8 * 3),
        ("lower", ctypes.c_int8 * 3),
        ("upper", ctypes.c_int8 * 3),
    )


def build(platform, path):
    flags = ["-shared", "-fPIC", "-O1", "-Wall", "-Werror", *["-DHIP"] * (platform == "hip")]
    subprocess.run(["gcc", *flags, Path(__file__).with_name("driver.c"), "-o", path], check=True)


class Recorder:
    """Set `parameters` to the ctypes of a launch's parameters to have them read, and `effect` to act as the kernel.

    `recorder["name"]` is the stand-in's variable `stand_in_name`.
    """

    def __init__(self, platform, path):
        self.platform, self.library = platform, ctypes.CDLL(str(path))
        self.launches, self.parameters, self.effect = [], (), None
        self._listener = ctypes.CFUNCTYPE(None, POINTER(Launch))(self._record)
        self.listen(True)

    def listen(self, on):
        c_void_p.in_dll(self.library, "stand_in_listener").value = ctypes.cast(self._listener, c_void_p).value * on

    def __getitem__(self, name):
        return c_int.in_dll(self.library, f"stand_in_{name}").value

    def __setitem__(self, name, value):
        c_int.in_dll(self.library, f"stand_in_{name}").value = value

    def _record(self, pointer):
        launch = pointer.contents
        addresses = launch.parameters[: len(self.parameters)]
        copies = [kind.from_buffer_copy(kind.from_address(at)) for kind, at in zip(self.parameters, addresses)]
        record = SimpleNamespace(
            name=launch.name.decode(),
            device=launch.device,
            cooperative=bool(launch.cooperative),
            dependent=bool(launch.dependent),
            grid=tuple(launch.grid),
            block=tuple(launch.block),
            shared_bytes=launch.shared_bytes,
            stream=launch.stream or 0,
            arguments=[getattr(each, "value", each) for each in copies],
            addresses=addresses,
        )
        self.launches.append(record)
        if self.effect:
            self.effect(*record.arguments)
