"""The object that `gt.compile` returns. Each tool is imported when its method is first called."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glasstile.kernels.call import calls
from glasstile.kernels.compile.stages import Stages
from glasstile.kernels.kernel import CompiledKernel

if TYPE_CHECKING:
    from glasstile.tools.inspect.traffic import Traffic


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

    def report(self, path: str | os.PathLike[str], /, *args: Any, **named: Any) -> Path:
        """Write one self-contained HTML page. Its traffic is that of `args`, or else of block 0 on zeros."""
        from glasstile.tools.inspect import report

        return report.write(self, path, report.measured(self, args, named))

    def _repr_html_(self) -> str:
        from glasstile.tools.inspect import report

        return report.embedded(self)

    def export(self, folder: str | os.PathLike[str], name: str | None = None) -> Any:
        """Write a header and a source file that call this kernel from C, without Python."""
        from glasstile.kernels import export

        return export.export(self, folder, self.program.name if name is None else name)

    def get_profiler(self, tensor_supply_type: Any = None, sizes: Mapping[str, int] | None = None) -> Any:
        """A `glasstile.profiler.Profiler`, which checks and times this kernel on inputs that it makes up."""
        from glasstile.profiler import Profiler, TensorSupplyType

        return Profiler(self, tensor_supply_type or TensorSupplyType.Auto, sizes)

    def _device_text(self, nvidia_stage: str) -> str:
        stage = nvidia_stage if self.chip.vendor == "nvidia" or nvidia_stage == "source" else "amdgcn"
        return Stages([variant.build() for _, variant in self.variants])[stage]

    def _save(self, stage: str, path: str | os.PathLike[str]) -> None:
        text = self._device_text(stage)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text, "utf-8")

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

    def show_source(self) -> None:
        print(self.get_kernel_source())

    def show_ptx(self) -> None:
        print(self._device_text("ptx"))

    def show_sass(self) -> None:
        print(self._device_text("sass"))

    def export_ptx(self, path: str | os.PathLike[str]) -> None:
        self._save("ptx", path)

    def export_sass(self, path: str | os.PathLike[str]) -> None:
        self._save("sass", path)
