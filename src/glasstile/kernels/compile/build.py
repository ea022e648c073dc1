"""One program compiled for one chip and one kind of arguments. Each product is made when it is first asked for.

The cache has two kinds of entries: the plan and the source, by all that the passes see; and the binary, by its text.
Rewrites run between the two on every compile, so it is their effect that is in the key.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import field, replace
from typing import TYPE_CHECKING, Any

from glasstile import ir
from glasstile.diagnostics import Location, Remark, collect_remarks, collector, forks
from glasstile.diagnostics.frozen import frozen
from glasstile.diagnostics.internal import our_fault
from glasstile.diagnostics.notices import notice
from glasstile.isa.chips import Chip
from glasstile.kernels.compile import edits
from glasstile.kernels.compile.hooks import Hooks
from glasstile.kernels.compile.lazy import lazy
from glasstile.passes.context import Context, Options, Pass
from glasstile.runtime import binaries, cache
from glasstile.runtime.binaries import Text
from glasstile.runtime.plan import Plan
from glasstile.runtime.signature import UNSHARED, Sharing
from glasstile.runtime.toolchains import Binary

if TYPE_CHECKING:
    from glasstile.isa.nvidia.stamps import Sampling
    from glasstile.pipeline import Observer


@frozen
class Config:
    """What the user chose for a whole kernel. `sim` is a `SimOptions` or `None`."""

    options: Options = field(default_factory=Options)
    flags: tuple[str, ...] = ()
    hooks: Hooks = field(default_factory=Hooks)
    dump: tuple[str, ...] = ()
    check: bool = True
    sim: Any = None


@frozen
class Case:
    """Which of a program's builds. `tile_level` stops at what `"sim"` runs. `assemble_for` names a newer GPU.

    A `timed` build reads the clock as it goes, for `kernel.timeline`. One that is not `pooled` is for calls that have
    no allocator in their stream's order, so the passes add no scratch to it.
    """

    chip: Chip
    unaligned: frozenset[int] = frozenset()
    sharing: Sharing = UNSHARED
    tile_level: bool = False
    assemble_for: str | None = None
    timed: Sampling | None = None
    pooled: bool = True


@frozen
class Lowered:
    """All that a launch needs of the passes and the printer."""

    plan: Plan
    remarks: tuple[Remark, ...]
    text: str
    entries: tuple[str, ...]

    def to_json(self) -> Any:
        remarks = [(each.topic, each.code, each.message, each.locations, each.slow) for each in self.remarks]
        return self.plan.to_json(), remarks, self.text, self.entries

    @staticmethod
    def from_json(stored: Any, traced: ir.Program) -> Lowered:
        plan, said, text, entries = stored
        remarks = (
            Remark(topic, code, what, tuple(map(Location._make, at)), slow) for topic, code, what, at, slow in said
        )
        return Lowered(Plan.from_json(plan, traced), tuple(remarks), text, tuple(entries))


def _merge_aliases(program: ir.Program, aliases: Sequence[tuple[int, int]]) -> ir.Program:
    """Make one buffer of those that are one tensor, so that the passes and the simulator see their dependences."""
    if not aliases:
        return program
    merged = {program.tensors[position]: program.tensors[first] for position, first in aliases}
    kernels = (replace(kernel, body=ir.replace_buffers(kernel.body, merged)) for kernel in program.kernels)
    return replace(program, kernels=tuple(kernels))


class Build:
    def __init__(self, traced: ir.Program, config: Config, case: Case) -> None:
        self.traced = _merge_aliases(traced, case.sharing.aliases)
        self.config, self.case, self.chip = config, case, case.chip
        self.options = config.options if case.pooled else replace(config.options, stream_k=False, always_stream_k=False)
        self.seconds: dict[str, float] = {}  # for each step that was not found in the cache

    @contextmanager
    def _timed(self, step: str) -> Iterator[None]:
        start = time.perf_counter()
        with forks.postponed(), our_fault(f"the step `{step}` for {self.chip}", self.traced.loc):
            yield
        self.seconds[step] = time.perf_counter() - start

    @lazy
    def passes(self) -> Sequence[Pass]:
        from glasstile import pipeline

        hooks = self.config.hooks
        if all(kernel.per_thread for kernel in self.traced.kernels):
            return ()
        lowering = hooks.with_insertions(pipeline.passes_for(self.chip, self.case.timed))
        if not self.case.tile_level:
            return lowering
        pipeline.check_order(lowering)
        return hooks.within(pipeline.TILE_PASSES).with_insertions(pipeline.TILE_PASSES)

    @collector.paused()
    def _run_passes(self, observers: Sequence[Observer] = ()) -> tuple[ir.Program, tuple[Remark, ...]]:
        from glasstile import pipeline

        def timed(each: Pass) -> Pass:
            return replace(each, run=self._timed(each.name)(each.run))

        context = Context(self.chip, self.options, self.case.unaligned, self.case.sharing.overlapping)
        with collect_remarks() as remarks:
            program = pipeline.run_passes(self.traced, context, [timed(each) for each in self.passes], observers)
        return program, tuple(remarks)

    @lazy
    def _result(self) -> tuple[ir.Program, tuple[Remark, ...]]:
        return self._run_passes()

    @property
    def program(self) -> ir.Program:
        """The final IR."""
        return self._result[0]

    def watch(self, observer: Observer) -> None:
        """Run the passes now, showing `observer` each result as it comes."""
        self.__dict__.setdefault("_result", self._run_passes([observer]))

    @lazy
    def snapshots(self) -> dict[str, ir.Program]:
        """The IR as traced, and after each pass."""
        snapshots: dict[str, ir.Program] = {}
        self.watch(snapshots.__setitem__)
        return snapshots

    @lazy
    def _lines(self) -> list[tuple[str, Location]]:
        return ir.program_lines(self.traced)

    @lazy
    def identity(self) -> str:
        """A digest of all that decides the code, wherever in its file the function stands."""
        calls = (stmt for kernel in self.traced.kernels for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Call))
        instructions = [re.sub(r" at 0x[0-9a-fA-F]+>", ">", repr(call.instruction)) for call in calls]
        case = self.chip.name, sorted(self.chip.features), sorted(self.case.unaligned), self.case.sharing
        return cache.key([text for text, _ in self._lines], instructions, self.options, case, self.case.timed)

    @lazy
    def lowered(self) -> Lowered:
        if self.config.hooks.insertions:  # what a user's pass will do is not known until it has run
            return self._lower()
        key = cache.key("lowered", self.identity, [where for _, where in self._lines])
        if entry := cache.read(key):
            return Lowered.from_json(entry[0], self.traced)
        made = self._lower()
        cache.write(key, made.to_json())
        return made

    def _lower(self) -> Lowered:
        program, remarks = self._result  # first, so that the passes are imported while the collector is paused
        from glasstile import codegen, pipeline

        with self._timed("source"):
            program = program if self.passes else pipeline.legalize(program, self.chip)
            source = codegen.device_source(program, self.chip)
        return Lowered(Plan.of(program), remarks, source.text, tuple(source.entries))

    @property
    def remarks(self) -> tuple[Remark, ...]:
        return self.lowered.remarks if "lowered" in self.__dict__ else self._result[1]

    def _rewritten(self, stage: str, text: str) -> Text:
        result = self.config.hooks.rewritten(stage, text, self.chip)
        if edited := edits.find(self.traced.name, self.identity, stage):
            notice(f"building {edited.origin} in place of the {stage} of `{self.traced.name}`")
            return edited
        return Text(result)

    @lazy
    def _source(self) -> Text:
        return self._rewritten("source", self.lowered.text)

    @property
    def source(self) -> str:
        """What is given to the device compiler."""
        return self._source.text

    @lazy
    def binary(self) -> Binary:
        source, recipe = self._source, (self.chip, self.lowered.entries, self.case.assemble_for, self.config.flags)
        with self._timed("binary"):
            binary = binaries.build(source, None, *recipe)
            if (
                self.chip.vendor == "nvidia"
                and (ptx := self._rewritten("ptx", binary.assembly)).text != binary.assembly
            ):
                binary = binaries.build(source, ptx, *recipe)
        return binary

    @lazy
    def sass(self) -> str:
        image = self.binary.image
        with self._timed("sass"):
            return binaries.disassemble(image)

    @lazy
    @forks.postponed()
    @collector.paused()
    def simulator(self) -> Any:
        from glasstile import sim

        settings = self.config.sim or sim.Settings()
        program = self.program
        with our_fault("preparing the simulator", self.traced.loc):
            settings = settings if self.config.check else replace(settings, check=False)
            return sim.Simulator(program, self.chip, settings, as_written=self.case.tile_level and bool(self.passes))

    @lazy
    def plan(self) -> Plan:
        return self.lowered.plan if "lowered" in self.__dict__ else Plan.of(self.program)
