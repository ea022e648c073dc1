"""glasstile: a GPU kernel compiler that you can see through.

Importing it loads next to nothing: each public name brings its module on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from glasstile.diagnostics.version import __version__ as __version__

if TYPE_CHECKING:  # at run time `_HOMES` gives these
    from glasstile.api.compiler import compile
    from glasstile.api.decorator import jit
    from glasstile.api.kernel import JITKernel
    from glasstile.autotuner import AutoTuner, autotune, set_autotune_inputs
    from glasstile.compat import install as as_tilelang
    from glasstile.diagnostics import ArgumentError, CompileError, Error, KernelFault
    from glasstile.diagnostics.notices import set_log_level
    from glasstile.kernels.compile.dispatch import dispatch
    from glasstile.kernels.compile.hooks import (
        insert_pass,
        observe,
        register_cuda_postproc,
        register_hip_postproc,
        rewrite,
    )
    from glasstile.kernels.compile.options import PassConfigKey
    from glasstile.math import cdiv, next_power_of_2
    from glasstile.profiler import Profiler, TensorSupplyType, do_bench
    from glasstile.pytorch import torch_op
    from glasstile.runtime.cache import disable_cache, enable_cache
    from glasstile.runtime.prints.capture import capture
    from glasstile.sim import Settings as SimOptions
    from glasstile.tools.miscompile.search import find_miscompile

__all__ = [
    "ArgumentError",
    "AutoTuner",
    "CompileError",
    "Error",
    "JITKernel",
    "KernelFault",
    "PassConfigKey",
    "Profiler",
    "SimOptions",
    "TensorSupplyType",
    "as_tilelang",
    "autotune",
    "capture",
    "cdiv",
    "compile",
    "disable_cache",
    "dispatch",
    "do_bench",
    "enable_cache",
    "find_miscompile",
    "insert_pass",
    "jit",
    "next_power_of_2",
    "observe",
    "register_cuda_postproc",
    "register_hip_postproc",
    "rewrite",
    "set_autotune_inputs",
    "set_log_level",
    "torch_op",
]

_HOMES = {
    "autotuner": ("AutoTuner", "autotune", "set_autotune_inputs"),
    "compat": ("as_tilelang",),
    "runtime.prints.capture": ("capture",),
    "tools.miscompile.search": ("find_miscompile",),
    "diagnostics": ("ArgumentError", "CompileError", "Error", "KernelFault"),
    "api.compiler": ("compile",),
    "api.decorator": ("jit",),
    "kernels.compile.dispatch": ("dispatch",),
    "kernels.compile.hooks": ("insert_pass", "observe", "register_cuda_postproc", "register_hip_postproc", "rewrite"),
    "api.kernel": ("JITKernel",),
    "diagnostics.notices": ("set_log_level",),
    "kernels.compile.options": ("PassConfigKey",),
    "math": ("cdiv", "next_power_of_2"),
    "profiler": ("Profiler", "TensorSupplyType", "do_bench"),
    "pytorch": ("torch_op",),
    "runtime.cache": ("disable_cache", "enable_cache"),
    "sim": ("SimOptions",),
}
_NAMES_AT_HOME = {"as_tilelang": "install", "SimOptions": "Settings"}
_SUBMODULES = ("autotuner", "language", "layout", "math", "profiler", "testing")


def _load(module: str) -> Any:
    from glasstile.diagnostics import collector, forks

    with forks.postponed(), collector.paused():
        return import_module(f"glasstile.{module}")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return _load(name)
    for home, names in _HOMES.items():
        if name in names:
            value = globals()[name] = getattr(_load(home), _NAMES_AT_HOME.get(name, name))
            return value
    raise AttributeError(f"module 'glasstile' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
