"""`gt.find_miscompile`: run the IR after each pass, and name the first that changes what the program does."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from numbers import Real
from typing import Any

from glasstile import ir, pipeline
from glasstile.diagnostics import CompileError, Error, KernelFault, Location, collect_remarks
from glasstile.diagnostics.notices import notice
from glasstile.isa.chips import Chip
from glasstile.isa.machine import Array
from glasstile.kernels.call import calls
from glasstile.kernels.call.as_written import with_blocks_in_place
from glasstile.kernels.compile.build import Build, Case, Config
from glasstile.kernels.compile.dispatch import Family, Limits, program_of
from glasstile.kernels.compile.hooks import active_hooks
from glasstile.kernels.compile.options import parse_pass_configs
from glasstile.kernels.compile.variant import Variant
from glasstile.kernels.kernel import CompiledKernel
from glasstile.passes.context import Context, Pass
from glasstile.runtime import devices, staging
from glasstile.runtime.devices import Device
from glasstile.runtime.targets import PLATFORMS, Target, parse_target
from glasstile.runtime.tensors import HOST, Tensor, describe
from glasstile.sim import Access, Settings, Simulator
from glasstile.sim.checks.jitter import Jitter
from glasstile.sim.state.storage import POISON, address_of
from glasstile.tools.miscompile.agreement import Agreement, Difference, Sample

LAUNCH = "launch"
_SAMPLES = 16
_SHOWN_DIFF_LINES = 60


@dataclass(frozen=True)
class Miscompile:
    """The first `stage` that is wrong, the `previous` one, and the `diff` of their texts.

    Either it adds a `fault`, or `count` elements of `tensor` are wrong, and the first, at `index`, is `found` in place
    of `expected`. `locations` are the fault's lines, or the line that wrote that element.
    """

    stage: str
    previous: str = ""
    diff: str = field(default="", repr=False)
    fault: Error | None = field(default=None, repr=False)
    tensor: str | None = None
    index: tuple[int, ...] | None = None
    expected: Any = None
    found: Any = None
    count: int = 0
    locations: tuple[Location, ...] = ()
    notes: tuple[str, ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        subject = "the launch on the GPU" if self.stage == LAUNCH else f"the stage `{self.stage}`"
        if self.fault is not None:
            lines = [f"miscompile: {subject} adds a fault", *str(self.fault).splitlines()]
        else:
            element = f"{self.tensor}[{', '.join(map(str, self.index or ()))}]"
            lines = [
                f"miscompile: {subject} changes the result",
                f'first wrong element: {element} is {self.found}, and "sim" gives {self.expected}',
                *(f"{where}   {where.text}    writes it" for where in self.locations),
            ]
        diff = self.diff.splitlines()
        if len(diff) > _SHOWN_DIFF_LINES:
            diff[_SHOWN_DIFF_LINES:] = [f"... and {len(diff) - _SHOWN_DIFF_LINES} more lines in `.diff`"]
        return "\n  ".join([*lines, *self.notes, *diff])


def _diff(before: str, after: str, names: tuple[str, str]) -> str:
    return "\n".join(difflib.unified_diff(before.splitlines(), after.splitlines(), *names, lineterm="", n=2))


def _same(a: Any, b: Any) -> bool:
    """Return whether two programs or kernels are equal. Statements and buffers compare by identity."""
    if isinstance(a, ir.Program):
        return len(a.kernels) == len(b.kernels) and all(map(_same, a.kernels, b.kernels)) and a.tensors == b.tensors
    return all(getattr(a, each.name) == getattr(b, each.name) for each in fields(a))


def _silenced(program: ir.Program) -> ir.Program:
    def quiet(stmt: ir.Stmt) -> Any:
        return () if isinstance(stmt, ir.Print | ir.Breakpoint) else stmt

    return replace(program, kernels=tuple(replace(each, body=ir.rewrite(each.body, quiet)) for each in program.kernels))


def _depends_on_order(program: ir.Program) -> bool:
    """Whether an atomic may tell a thread when it came, or leave the value of the last to come."""
    return any(
        (isinstance(stmt, ir.Atomic) and (stmt.result is not None or stmt.op in ("exchange", "store")))
        or (isinstance(stmt, ir.Call) and ir.Mode.ATOMIC in stmt.instruction.modes(0))
        for kernel in program.kernels
        for stmt in ir.walk(kernel.body)
    )


class _Search:
    """One call, which can be run at any stage on fresh copies of its tensors."""

    def __init__(self, call: calls.Call, device: Device | None, target: Target, rtol: float, atol: float) -> None:
        variant, signature = call.variant, call.variant.signature
        for position in call.missing_outputs:
            array = call.allocate(position, None).array()
            array.view(f"u{array.itemsize}")[...] = int.from_bytes(bytes([POISON] * array.itemsize), "little")
        self.call, self.tensors = call, [_described(each) for each in staging.detached(call.given)]
        chip = self.chip = target.chip or (device and device.chip) or target.default_chip
        unaligned = signature.unaligned(call.irregular, [each.address for each in self.tensors])
        self.build = Build(variant.program, variant.config, Case(chip, unaligned, call.sharing))
        self.context = Context(chip, variant.config.options, unaligned, call.sharing.overlapping)
        self.settings: Settings = variant.config.sim or (Settings(sm_count=device.sm_count) if device else Settings())
        self.settings = replace(self.settings, check=self.settings.check and variant.config.check, report_edges=False)
        self.meaning = self.runnable(self.build.traced, ())
        expected = self.run(self.meaning)[: signature.parameter_count]
        self.in_simulator, self.on_gpu = (
            Agreement(expected, partial(self.samples, hardware), rtol, atol) for hardware in (False, True)
        )

    def runnable(self, program: ir.Program, done: Sequence[Pass]) -> ir.Program:
        """Return the program after those passes that settle its meaning and are not yet `done`."""
        names, program = {each.name for each in done}, _silenced(program)
        for each in pipeline.TILE_PASSES if self.build.passes else ():
            program = program if each.name in names else each.run(program, self.context)
        return program

    def arrays(self, program: ir.Program) -> list[Array]:
        return staging.detached(self.tensors) + self.call.host_scratch(program, self.settings.sm_count)

    def run(self, program: ir.Program, jitter: Jitter | None = None, **changes: Any) -> list[Array]:
        arrays = self.arrays(program)
        settings, as_written = replace(self.settings, **changes), program is self.meaning and bool(self.build.passes)
        Simulator(program, self.chip, settings, jitter, as_written).run(arrays, self.call.values)
        return arrays

    def samples(self, hardware: bool) -> Iterator[Sample]:
        """Other runs of the program as written: with other roundings, and in other orders."""
        floats = any(each.dtype.is_float for kernel in self.meaning.kernels for each in kernel.buffers)
        reorders = _depends_on_order(self.meaning)
        for number in range(_SAMPLES):
            for jitter in [Jitter(number, hardware)] * (floats or not number) + [None] * reorders:
                try:
                    yield Sample(self.run(self.meaning, jitter, check=False, find_nan=False, seed=number), not jitter)
                except KernelFault:  # as when an assertion holds only for exact values
                    continue

    def wrong_element(self, difference: Difference, found: Sequence[Array], stage: str) -> Miscompile:
        number, at = difference.number, difference.at
        expected = self.in_simulator.expected[number]
        name = self.build.traced.tensors[number].name
        notes = [f"{difference.wrong} of the {expected.size} elements of `{name}` are wrong"]
        notes += [f"rounding could move this one by {difference.allowed:.2g}"] * (difference.allowed > 0)
        return Miscompile(
            stage, tensor=name, index=at, expected=expected[at].item(), found=found[number][at].item(),
            count=difference.wrong, notes=tuple(notes),
        )  # fmt: skip

    def writer(self, difference: Difference, *programs: ir.Program) -> tuple[Location, ...]:
        """The last line to write the element, in the first of `programs` in which one does."""
        lines: list[Location] = []

        def observe(address: int, access: Access) -> None:
            if access.mode is not ir.Mode.READ and access.buffer.scope is ir.Scope.GLOBAL:
                distances = address - access.addresses[access.active]
                lines.extend([access.loc] * bool(((distances >= 0) & (distances < access.width_bytes)).any()))

        for program in programs:
            if not lines:
                arrays = self.arrays(program)
                address = address_of(arrays[difference.number], difference.number, difference.at)
                settings = replace(self.settings, check=False, observer=partial(observe, address))
                Simulator(program, self.chip, settings).run(arrays, self.call.values)
        return tuple(lines[-1:])

    def judge(self, program: ir.Program, done: Sequence[Pass]) -> Miscompile | None:
        stage, program = done[-1].name, self.runnable(program, done)
        try:
            found = self.run(program)
        except KernelFault as fault:
            return Miscompile(stage, fault=fault, locations=tuple(fault.locations))
        if difference := self.in_simulator.difference(found):
            report = self.wrong_element(difference, found, stage)
            return replace(report, locations=self.writer(difference, program, self.meaning))
        return None

    def lowers_well(self, program: ir.Program, passes: Sequence[Pass], done: Sequence[Pass]) -> bool:
        try:
            for each in passes:
                program = each.run(program, self.context)
            return self.judge(program, done) is None
        except Error:
            return False

    def blame(self, report: Miscompile, programs: list[ir.Program], done: Sequence[Pass]) -> Miscompile:
        """A wrong layout or a lost barrier shows only in later stages, so try those without the user's passes."""
        added = {each.added.name for each in self.build.config.hooks.insertions}
        culprit = len(done) - 1
        if report.stage not in added:
            for position in reversed([at for at, each in enumerate(done) if each.name in added]):
                own = [each for each in done[position:] if each.name not in added]
                if self.lowers_well(programs[position], own, done):
                    note = f"it shows after `{report.stage}`, which is right without `{done[position].name}`"
                    culprit, report = position, replace(report, notes=(*report.notes, note))
                    break
            else:
                if report.fault and report.fault.kind == "race" and _became_per_thread(*programs[-2:]):
                    note = "barriers and fences are first put to the test here, so an earlier pass may have missed one"
                    report = replace(report, notes=(*report.notes, note))
        names = done[culprit - 1].name if culprit else "traced", done[culprit].name
        before, after = map(ir.format_program, programs[culprit : culprit + 2])
        return replace(report, stage=names[1], previous=names[0], diff=_diff(before, after, names))

    def through_passes(self) -> Miscompile | None:
        passes, programs = self.build.passes, [self.build.traced]
        pipeline.check_order(passes)
        for position, each in enumerate(passes):
            done, before = passes[: position + 1], programs[-1]
            programs.append(before)
            try:
                programs[-1] = each.run(before, self.context)
                ir.verify(programs[-1])
            except ir.InvalidIR as error:
                report: Miscompile | None = Miscompile(each.name, fault=error, locations=tuple(error.locations))
            except Error as error:
                raise error.at(before.loc) from None
            else:
                report = None if _same(before, programs[-1]) else self.judge(programs[-1], done)
            if report:
                return self.blame(report, programs, done)
        return None

    def launch(self, target: Target, config: Config) -> Miscompile | None:
        """Outputs are passed in, so that what no thread writes is the same as in the simulator."""
        program = replace(self.call.variant.program, outputs=())
        kernel = CompiledKernel([({}, Variant(program, None, config, self.chip))], target)
        found = staging.detached(self.tensors)
        tensors = iter(found)
        try:
            kernel(
                *(next(tensors) if isinstance(each, ir.Buffer) else self.call.values[each] for each in program.params)
            )
        except KernelFault as fault:
            return Miscompile(LAUNCH, fault=fault, locations=tuple(fault.locations))
        if difference := self.on_gpu.difference(found):
            return replace(
                self.wrong_element(difference, found, LAUNCH), locations=self.writer(difference, self.meaning)
            )
        return None

    def on_device(self, target: Target) -> Miscompile | None:
        """Check the real launch. If it is wrong only with the user's rewrites, blame the stage that was rewritten."""
        config = self.build.config
        report = self.launch(target, config)
        if report is None:
            return None
        for stage, without in (("ptx", ("ptx",)), ("source", ("source", "ptx"))):
            if config.hooks.rewrites_for(stage, self.chip):
                kept = tuple(each for each in config.hooks.rewrites if each.stage not in without)
                plain = replace(config, hooks=replace(config.hooks, rewrites=kept))
                if self.launch(target, plain) is None:
                    builds = (Build(self.call.variant.program, each, self.build.case) for each in (plain, config))
                    before, after = (each.source if stage == "source" else each.binary.assembly for each in builds)
                    diff = _diff(before, after, (stage, f"{stage}, rewritten"))
                    return replace(report, stage=stage, previous=stage, diff=diff)
        note = "every stage of the IR is right: the cause is the printed source, the device compiler or the simulator"
        last = self.build.passes[-1].name if self.build.passes else "traced"
        return replace(report, previous=last, notes=(*report.notes, note))


def _became_per_thread(before: ir.Program, after: ir.Program) -> bool:
    return any(new.per_thread and not old.per_thread for old, new in zip(before.kernels, after.kernels))


def _described(array: Array) -> Tensor:
    tensor = describe(array)
    assert tensor is not None
    return tensor


def _variants(
    func: Any, out_idx: Any, pass_configs: Any, settings: Settings | None, chip: Chip
) -> list[tuple[Limits, Variant]]:
    """Unlike `gt.compile`, it lowers nothing yet: a pass that fails may have been given a wrong program."""
    if hasattr(func, "get_tir"):  # a `gt.jit` function
        fix = "pass the kernel that it returns, or that its `.compile(...)` does, and then the kernel's arguments"
        raise CompileError("not_a_kernel", f"{func!r} is not compiled yet", fix=fix)
    if not isinstance(settings, Settings | None):
        raise CompileError("option", f"`sim` must be a `gt.SimOptions`, not {type(settings).__name__}")
    if isinstance(func, CompiledKernel):
        members, config = [(limits, each.program) for limits, each in func.variants], func.variants[0][1].config
    else:
        members, config = list(func.members) if isinstance(func, Family) else [({}, program_of(func))], Config()
    options, flags = (config.options, config.flags) if pass_configs is None else parse_pass_configs(pass_configs)
    hooks = config.hooks if config.hooks.insertions or config.hooks.rewrites else active_hooks()
    config = replace(config, options=options, flags=flags, hooks=hooks, dump=(), sim=settings or config.sim)
    placed = [(limits, *with_blocks_in_place(program, config)) for limits, program in members]
    return [(limits, Variant(program, out_idx, own, chip)) for limits, program, own in placed]


def find_miscompile(
    func: Any,
    *args: Any,
    target: Any = None,
    out_idx: Any = None,
    pass_configs: Any = None,
    sim: Any = None,
    rtol: float = 0.0,
    atol: float = 0.0,
) -> Miscompile | None:
    """Run a call after each pass, and report the first stage that differs from `"sim"`. The arguments are not changed.

    func        What `gt.compile` takes, as are the next options; or a compiled kernel, which keeps its own.
    target      Whose passes to run: by default the kernel's own, else `"auto"`. A GPU's launch is the last stage.
    rtol, atol  A tolerance on top of what the program's own rounding and order of atomics allow.

    A fault that the program has as written is raised.
    """
    for name, value in (("rtol", rtol), ("atol", atol)):
        if not isinstance(value, Real) or not value >= 0:
            raise CompileError("option", f"`{name}` must be a number from 0 up, not {value!r}")
    where = func.target if target is None and isinstance(func, CompiledKernel) else parse_target(target)
    call = calls.prepare(_variants(func, out_idx, pass_configs, sim, where.default_chip), args, {})
    leader, device = call.leader, None
    if where.kind != "sim" and leader and leader.place != HOST:
        device = devices.device(leader.place)
    elif where.is_gpu and (device := devices.current(where.kind)) is None:
        notice(f"there is no GPU for `{where}`, so only the stages of the IR are compared, and not the launch")
    with collect_remarks():
        search = _Search(call, device, where, rtol, atol)
        report = search.through_passes()
    if report or device is None:
        if not report and any(search.build.config.hooks.rewrites_for(each, search.chip) for each in ("source", "ptx")):
            notice("only a launch on a GPU shows what a rewrite of the source or the PTX does")
        return report
    if search.settings.blocks is not None:
        notice("only some blocks were simulated, so the launch is not compared")
        return None
    with device.using():
        return search.on_device(Target(PLATFORMS[search.chip.vendor], where.chip))
