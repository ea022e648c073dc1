"""The text of each stage of a compile."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from glasstile import ir
from glasstile.kernels.compile.build import Build

DEVICE_STAGES = {"nvidia": ("source", "ptx", "sass"), "amd": ("source", "amdgcn")}
_COMMENTS = {"source": "//", "ptx": "//", "sass": "//", "amdgcn": ";"}


def stage_names(build: Build) -> list[str]:
    device = () if build.case.tile_level else DEVICE_STAGES[build.chip.vendor]
    return ["traced", *(each.name for each in build.passes), *device]


def stage_text(build: Build, stage: str) -> str:
    if stage == "source":
        return build.source
    if stage in DEVICE_STAGES[build.chip.vendor]:
        return build.sass if stage == "sass" else build.binary.assembly
    return ir.format_program(build.traced if stage == "traced" else build.snapshots[stage])


class Stages(Mapping[str, str]):
    """Ordered and lazy. With several variants, a stage holds the text of each in turn."""

    def __init__(self, builds: Sequence[Build]) -> None:
        self._builds = builds

    def _names(self) -> list[str]:
        return max(map(stage_names, self._builds), key=len)

    def __getitem__(self, stage: str) -> str:
        first = self._builds[0]
        is_device_stage = not first.case.tile_level and stage in DEVICE_STAGES[first.chip.vendor]
        if not is_device_stage and stage not in self:
            hint = '; for device code, name a chip as in target="sim:sm_90a"' * first.case.tile_level
            raise KeyError(f"there is no stage {stage!r}; the stages are {', '.join(self)}{hint}")
        if len(self._builds) == 1:
            return stage_text(first, stage)
        return "\n".join(
            f"{_COMMENTS.get(stage, '#')} variant {index}\n{stage_text(build, stage)}"
            for index, build in enumerate(self._builds)
            if stage in stage_names(build)
        )

    def __contains__(self, stage: object) -> bool:
        return stage in self._names()

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())

    def __repr__(self) -> str:
        return f"<stages {', '.join(self)}>"
