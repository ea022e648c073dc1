"""The object that `gt.compile` returns. Each tool is imported when its method is first called."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from glasstile.kernels.call import calls, dynamo
from glasstile.kernels.compile.stages import Stages
from glasstile.kernels.kernel import CompiledKernel
from glasstile.language.frontend.program import PrimFunc
from glasstile.language.tracer.absent import lacking

if TYPE_CHECKING:
    from glasstile.tools.inspect.traffic import Traffic
    from glasstile.tools.predict.findings import Explanation
    from glasstile.tools.predict.prediction import Prediction
    from glasstile.tools.timeline.events import Timeline


_Path = str | os.PathLike[str]
# From a pattern of what a kernel has in TileLang to what replaces it.
_TILELANG = {
    r"artifact": "`kernel.stages` has the text of every stage, and `kernel.params` the parameters",
    r"export_library": "`kernel.export` writes a header and a source file for C",
    r"print_source_code": "use `kernel.show_source` or `kernel.export_sources`",
    r"resource_usage|n_regs|n_spills|n_max_threads": "`kernel.resources` has a record for each launch",
    r"\w*backend\w*|target_host|verbose": "there is one way to launch; `kernel.target` and `kernel.chip` say where",
    r"pass_configs|compile_flags": "keep what you give to `compile`",
    r"from_\w+|(load_from|save_to)_disk": "`compile` and `autotune` cache by themselves",
    r"func|libcode": "see `kernel.stages` and `kernel.get_kernel_source()`",
    r"update_tuner_result": "set `kernel.latency`, `kernel.config` and `kernel.ref_latency`",
}


def _save(text: str, path: _Path) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, "utf-8")


class _Adapter:
    """What TileLang's libraries reach for under `kernel.adapter`. `func` launches, whatever `torch_function` is."""

    __slots__ = ("_kernel",)
    __getattr__ = lacking({r"\w+": "call the kernel itself, or write it out for C with `kernel.export`"}, "adapter")

    def __init__(self, kernel: JITKernel) -> None:
        self._kernel = kernel

    @dynamo.opaque
    def func(self, /, *args: Any, **named: Any) -> Any:
        return self._kernel._launch(*args, **named)

    __call__ = func
    params = property(attrgetter("_kernel.params"))
    result_idx = property(attrgetter("_kernel.out_idx"))
    prim_func = property(attrgetter("_kernel.prim_func"))
    get_kernel_source = property(attrgetter("_kernel.get_kernel_source"))
    get_host_source = property(attrgetter("_kernel.get_host_source"))


class JITKernel(CompiledKernel):
    """A compiled kernel. Call it with the function's parameters, less those that `out_idx` names."""

    # What tuning found. A script reads them from an `autotune` function's kernel even where tuning was skipped.
    config: dict[str, Any] | None = None
    latency: float | None = None
    ref_latency: float | None = None

    def traffic(self, /, *args: Any, **named: Any) -> list[Traffic]:
        """Bank conflicts and global sectors by source line, from simulating the chip's code on copies of `args`."""
        from glasstile.tools.inspect import traffic

        return traffic.measure(calls.prepare(self.variants, args, named))

    def timeline(
        self,
        /,
        *args: Any,
        blocks: int = 4,
        events: int = 16384,
        each_line: bool = False,
        device: str | None = None,
        **named: Any,
    ) -> Timeline:
        """What each role does when, by source line. On a GPU it is one measured call, and otherwise it is predicted.

        blocks     How many blocks of each launch are measured.
        events     The room for the events of each of their roles.
        each_line  Measure adjacent lines of arithmetic apart, which keeps the assembler from interleaving them.
        device     A card to predict for, whatever the target.
        """
        from glasstile.tools.timeline import sources

        return sources.timeline(self, args, named, device, sources.sampling(blocks, events, each_line))

    def predict(self, /, *args: Any, device: str | None = None, **named: Any) -> Prediction:
        """The time on a card, its bound and its share of the peak, by a model. Give arguments, or sizes by name."""
        from glasstile.tools.predict import prediction

        return prediction.predict(self, args, named, device)

    def explain(self, /, *args: Any, device: str | None = None, **named: Any) -> Explanation:
        """What slows the kernel, the costliest first, each with its lines and a fix. It takes what `predict` takes."""
        from glasstile.tools.predict import findings

        return findings.explain(self, args, named, device)

    def report(self, path: _Path, /, *args: Any, timeline: Timeline | None = None, **named: Any) -> Path:
        """Write one self-contained HTML page. Its traffic is that of `args`, or else of block 0 on zeros.

        It shows `timeline`, or else a predicted one.
        """
        from glasstile.tools.inspect import report

        return report.write(self, path, report.measured(self, args, named), report.timing(self, args, named, timeline))

    def _repr_html_(self) -> str:
        from glasstile.tools.inspect import report

        return report.embedded(self)

    def export(self, folder: _Path, name: str | None = None) -> Any:
        """Write a header and a source file that call this kernel from C, without Python."""
        from glasstile.kernels import export

        return export.export(self, folder, self.program.name if name is None else name)

    def get_profiler(self, tensor_supply_type: Any = None, sizes: Mapping[str, int] | None = None) -> Any:
        """A `glasstile.profiler.Profiler`, which checks and times this kernel on inputs that it makes up."""
        from glasstile.profiler import Profiler, TensorSupplyType

        return Profiler(self, tensor_supply_type or TensorSupplyType.Auto, sizes)

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        """Call this kernel, or `func`, on made-up inputs."""
        return self.get_profiler().run_once(func)

    @property
    def prim_func(self) -> PrimFunc:
        """The traced function. Of a family, it is that of the last member."""
        return PrimFunc(self.variants[-1][1].program)

    @property
    def adapter(self) -> _Adapter:
        return _Adapter(self)

    @property
    def torch_function(self) -> Callable[..., Any]:
        """What a call of this kernel runs. Assign a function to wrap the calls, as in TileLang."""
        return self.adapter.func if self._call is self._launch else self._call

    @torch_function.setter
    def torch_function(self, function: Callable[..., Any]) -> None:
        self._call = function

    def get_tuner_result(self) -> dict[str, Any]:
        if self.latency is None:
            raise ValueError(f"`{self.program.name}` has not been tuned; `gt.autotune` does that")
        return {"latency": self.latency, "config": self.config, "ref_latency": self.ref_latency}

    __getattr__ = lacking(_TILELANG)

    def _device_text(self, nvidia_stage: str) -> str:
        stage = nvidia_stage if self.chip.vendor == "nvidia" or nvidia_stage == "source" else "amdgcn"
        return Stages([variant.build() for _, variant in self.variants])[stage]

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        return self._device_text("source") + ("" if kernel_only else f"\n{self.get_host_source()}")

    def get_host_source(self) -> str:
        """The C wrapper that `export` writes."""
        from glasstile.kernels import export

        return export.host_source(self)

    @property
    def kernel_source(self) -> str:
        return self.get_kernel_source()

    @property
    def host_source(self) -> str:
        return self.get_host_source()

    def show_source(self, which: Literal["kernel", "host", "both"] = "kernel") -> None:
        print(self.get_host_source() if which == "host" else self.get_kernel_source(kernel_only=which != "both"))

    def export_sources(self, kernel_path: _Path | None = None, host_path: _Path | None = None) -> None:
        for path, source in ((kernel_path, self.get_kernel_source), (host_path, self.get_host_source)):
            if path is not None:
                _save(source(), path)

    def show_ptx(self) -> None:
        print(self._device_text("ptx"))

    def show_sass(self) -> None:
        print(self._device_text("sass"))

    def export_ptx(self, path: _Path) -> None:
        _save(self._device_text("ptx"), path)

    def export_sass(self, path: _Path) -> None:
        _save(self._device_text("sass"), path)
