"""`kernel.explain`: what slows a kernel. Each suspect is taken out of the model in turn, to see what it costs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from glasstile import ir
from glasstile.diagnostics import NOWHERE, Error, Location, Remark
from glasstile.kernels.compile.build import Build
from glasstile.kernels.compile.resources import SPILLS, assembler_remarks
from glasstile.kernels.kernel import CompiledKernel
from glasstile.tools.inspect.sass import sass_rows
from glasstile.tools.predict.accesses import Access
from glasstile.tools.predict.estimate import LaunchPrediction, Relief, estimate
from glasstile.tools.predict.launch import Launch
from glasstile.tools.predict.prediction import Model, Prediction, shown

_WORTH_SAYING = 0.03  # of a launch's time
_MOST_LINES = 4  # of one kind, that are tried
_WASTEFUL = 1.25  # times the ideal sectors or passes
_SAME_COST = 0.75  # a cause that saves this share of what its symptom does is listed before it
# The remarks that say why loads come late, or why accesses are narrow. The model shows what those cost.
_LATE_LOADS = ("not-pipelined", "fewer-stages", "schedule-check-failed", "narrow-access")
_NARROW = ("narrow-access", "misaligned-rows", "unstaged-result", "no-tma-store", "no-tma-copy", "slow-copy")
_FIXES = {  # for the remarks whose message may hold none
    "no-tensor-cores": "give the product 16-bit operands and tiles that are multiples of 16",
    "no-producer": "load whole tiles by `T.copy`, from rows that start on 16 bytes",
    "no-wgmma": "use 64 rows for each 128 threads, with B in shared memory",
    "padded-product": "choose tiles that are multiples of the instruction's shape",
}


@dataclass(frozen=True)
class Finding:
    """`microseconds` is what the model predicts to be saved without it. `launch` counts from 0."""

    code: str
    message: str
    locations: tuple[Location, ...]
    fix: str
    microseconds: float = 0
    launch: int = 0

    def __str__(self) -> str:
        cost = f"costs about {shown(self.microseconds)}" if self.microseconds else "its cost is not predicted"
        places = (f"  {where}   {where.text}".rstrip() for where in self.locations)
        return "\n".join([f"slow[{self.code}]: {self.message} ({cost})", *places, f"  fix: {self.fix}"])


class Explanation(tuple[Finding, ...]):
    """The findings, the dearest first. `str()` begins with their `prediction`."""

    prediction: Prediction

    def __str__(self) -> str:
        nothing = f"nothing was found that costs {_WORTH_SAYING:.0%} of the time"
        return "\n\n".join([str(self.prediction), *(map(str, self) if self else [nothing])])

    __repr__ = __str__


class _Suspect(NamedTuple):
    finding: Finding
    relief: Relief


def _places(locations: Iterable[Location]) -> tuple[Location, ...]:
    return tuple(dict.fromkeys(each for each in locations if each != NOWHERE))[:_MOST_LINES]


def _names(accesses: Iterable[Access]) -> str:
    return ", ".join(dict.fromkeys(f"`{each.root.name}`" for each in accesses))


def _dearest(accesses: Iterable[Access], predicted: LaunchPrediction) -> list[Access]:
    return sorted(accesses, key=lambda each: (-predicted.lines.get(each.stmt.loc, 0), -each.passes))


def _of_accesses(launch: Launch, predicted: LaunchPrediction) -> Iterator[_Suspect]:
    """The accesses of one kind are relieved together, since with any one left the others may seem to cost nothing."""
    accesses = _dearest(launch.accesses, predicted)
    if wasting := [each for each in accesses if each.sectors > _WASTEFUL * each.ideal_sectors]:
        worst = max(wasting, key=lambda each: each.sectors / each.ideal_sectors)
        counts = (
            f"{worst.sectors:.3g} sectors of `{worst.root.name}` where {worst.ideal_sectors:.3g} would hold its bytes"
        )
        fix = "give neighbouring threads neighbouring elements, as `T.Parallel` does, in rows that start on 16 bytes"
        places = _places(each.stmt.loc for each in wasting)
        yield _Suspect(Finding("wasted-sectors", f"a warp touches {counts}", places, fix), Relief(ideal=wasting))
    if clashing := [each for each in accesses if not each.is_global and each.passes > _WASTEFUL * each.ideal_passes]:
        ways = max(each.passes / each.ideal_passes for each in clashing)
        message = f"accesses to {_names(clashing)} have {ways:.3g}-way bank conflicts"
        fix = "pad the rows, so that a warp's lanes fall in different banks, or let the lanes run along a row"
        places = _places(each.stmt.loc for each in clashing)
        yield _Suspect(Finding("bank-conflicts", message, places, fix), Relief(ideal=clashing))
    if atomics := [each for each in accesses if each.is_global and each.mode is ir.Mode.ATOMIC and each not in wasting]:
        message = f"many threads update the same words of {_names(atomics)}, and L2 takes them one at a time"
        fix = "reduce within the block first, as `T.reduce_sum` does, and let one thread add the result"
        places = _places(each.stmt.loc for each in atomics)
        yield _Suspect(Finding("contended-atomics", message, places, fix), Relief(ideal=atomics))


def _spill_lines(build: Build, launch: Launch) -> tuple[Location, ...]:
    """Return the lines with the most accesses to local memory, or none without a disassembler."""
    try:
        rows = sass_rows(build.binary.image, build.binary.assembly) if build.chip.vendor == "nvidia" else []
    except Error:
        return ()
    own = {stmt.loc.line: stmt.loc for stmt in ir.walk(launch.kernel.body)}
    counts = Counter(row.loc.line for row in rows if row.loc and row.text.startswith(("LDL", "STL")))
    return _places(own[line] for line, _ in counts.most_common() if line in own)


def _of_threads(launch: Launch, predicted: LaunchPrediction, build: Build) -> Iterator[_Suspect]:
    usage, kernel = launch.usage, launch.kernel
    if arrays := launch.counts.in_memory:
        names = " and ".join(f"`{root.name}`" for root in arrays)
        message = f"{names} is indexed at run time, so {usage.stack_bytes} bytes of each thread are in local memory"
        fix = "index it by constants, in a `T.unroll` loop, or keep it in shared memory"
        places = _places(stmt.loc for stmt in arrays.values())
        yield _Suspect(Finding("local-memory", message, places, fix), Relief(local=True))
    elif usage.stack_bytes:
        message = f"the registers are too few, so {usage.stack_bytes} bytes of each thread are in local memory"
        fix = "use smaller tiles or more threads" + ", or ask for fewer resident blocks" * (kernel.min_blocks > 1)
        places = _spill_lines(build, launch) or (kernel.loc,)
        yield _Suspect(Finding(SPILLS, message, places, fix), Relief(local=True))
    if dear := [stmt for stmt, count in launch.counts.items() if count.excess >= 2]:
        dear.sort(key=lambda stmt: -predicted.lines.get(stmt.loc, 0))
        message = "accurate functions, divisions or float64 take many instructions each"
        fix = 'compute in float32 with "tl.enable_fast_math" or `T.__exp` and such, and divide integers by constants'
        yield _Suspect(Finding("slow-math", message, _places(stmt.loc for stmt in dear), fix), Relief(cheap=set(dear)))


def _of_grid(launch: Launch, predicted: LaunchPrediction) -> Iterator[_Suspect]:
    sms, where = launch.sm_count, (launch.kernel.loc,)
    tiles, slots = round(predicted.tiles), sms * (predicted.blocks_per_sm if predicted.blocks > sms else 1)
    if tiles < sms:
        message = f"the grid has {tiles} block{'s' * (tiles > 1)} for {sms} multiprocessors"
        fix = "give each block less: use smaller tiles, or split the longest loop over the grid and add the parts"
        yield _Suspect(Finding("too-few-blocks", message, where, fix), Relief(balanced=True))
    elif predicted.busy < (1 - _WORTH_SAYING) * sms:
        message = f"{tiles:,} blocks make {tiles / slots:.2f} waves, which keep {predicted.busy:.0f} of {sms} SMs busy"
        fix = f"use smaller tiles, or ones that make the number of blocks just under a multiple of {sms}"
        yield _Suspect(Finding("ragged-wave", message, where, fix), Relief(balanced=True))


def _of_loads(launch: Launch, predicted: LaunchPrediction) -> Iterator[_Suspect]:
    loads = [each for each in launch.accesses if each.is_global and each.mode is ir.Mode.READ]
    loads.sort(key=lambda each: -predicted.waits.get(each.stmt.loc, 0))
    lines = {each.stmt.loc for each in loads}
    loops = [loop for loop in launch.kernel.schedule if any(step.location in lines for step in loop.steps)]
    if loops:
        staged = {step.location for loop in loops for step in loop.steps} & lines
        fix = "raise `num_stages`; if shared memory is full, make the tiles shallower to have room for more of them"
        places = _places([*(loop.location for loop in loops), *(x.stmt.loc for x in loads if x.stmt.loc in staged)])
        finding = Finding("too-few-stages", "the loop waits for its tiles, since too few are in flight", places, fix)
        yield _Suspect(finding, Relief(early=staged))
        loads = [each for each in loads if each.stmt.loc not in staged]
    if loads:
        message = f"the threads wait for {_names(loads)}, with too few bytes in flight to hide the latency"
        fix = "load more at once in each thread, load ahead in a `T.Pipelined` loop, or make more blocks resident"
        finding = Finding("exposed-latency", message, _places(each.stmt.loc for each in loads), fix)
        yield _Suspect(finding, Relief(hidden={each.stmt.loc for each in loads}))
    if (times := predicted.l2_bytes / max(predicted.unique_bytes, 1)) > 2:
        again = [each for each in launch.accesses if each.is_global and each.mode is ir.Mode.READ]
        again = [each for each in again if each.wave_share < 1] or again
        message = (
            f"the blocks fetch {_names(again)} again and again: {times:.0f} bytes from L2 for each byte of the tensors"
        )
        fix = "use larger tiles, so that each load serves more of the result"
        yield _Suspect(
            Finding("small-tiles", message, _places(each.stmt.loc for each in again), fix),
            Relief(shared=again, hidden={each.stmt.loc for each in again}),
        )


def _lost(remark: Remark) -> Finding:
    """Most messages end in their fix."""
    message, _, fix = remark.message.rpartition("; ")
    fix = fix if message else _FIXES.get(remark.code, "change these lines so that this no longer holds")
    return Finding(remark.code, message or remark.message, remark.locations, fix)


def _of_remarks(
    remarks: Sequence[Remark], launch: Launch, predicted: LaunchPrediction, saving: Callable[[Relief], float]
) -> Iterator[Finding]:
    """A lost optimisation costs what the model shows of its symptom, or else half of the work of its lines."""
    lines = {stmt.loc for stmt in ir.walk(launch.kernel.body)} | {launch.kernel.loc}
    for code in dict.fromkeys(each.code for each in remarks):
        alike = [each for each in remarks if each.code == code and not lines.isdisjoint(each.locations)]
        if not alike:
            continue
        places = {where for each in alike for where in each.locations}
        for loop in ir.walk(launch.kernel.body) if code in _LATE_LOADS else ():
            places |= (
                {each.loc for each in ir.walk((loop,))} if isinstance(loop, ir.For) and loop.loc in places else set()
            )
        if code in _LATE_LOADS + _NARROW:
            narrow = [
                each for each in launch.accesses if each.stmt.loc in places and each.is_global and code in _NARROW
            ]
            cost = saving(Relief(ideal=narrow, hidden=places if code in _LATE_LOADS else ()))
        elif alike[0].topic in ("producer", "overlap", "persistent", "assembler"):
            cost = 0.0
        else:
            share = min(sum(predicted.lines.get(where, 0) for where in places), 1)
            cost = share / 2 * (predicted.microseconds - launch.card.launch_microseconds)
        locations = _places(where for each in alike for where in each.locations)
        if not cost or cost >= _WORTH_SAYING * predicted.microseconds:
            yield replace(_lost(alike[0]), locations=locations, microseconds=cost)


def _ranked(findings: list[Finding]) -> list[Finding]:
    """The dearest first, but a cause goes before a symptom that costs about the same."""
    symptoms = ("exposed-latency", "too-few-stages", "small-tiles", "wasted-sectors")
    rank = {code: _SAME_COST ** (1 + (code in symptoms[:2])) for code in symptoms}
    return sorted(findings, key=lambda each: -each.microseconds * rank.get(each.code, 1))


def _of_launch(launch: Launch, predicted: LaunchPrediction, build: Build, remarks: Sequence[Remark]) -> list[Finding]:
    def saving(relief: Relief) -> float:
        return max(predicted.microseconds - estimate(launch, relief).microseconds, 1e-9)

    suspects = [
        *_of_accesses(launch, predicted),
        *_of_threads(launch, predicted, build),
        *_of_grid(launch, predicted),
        *_of_loads(launch, predicted),
    ]
    priced = (replace(finding, microseconds=saving(relief)) for finding, relief in suspects)
    found = [each for each in priced if each.microseconds >= _WORTH_SAYING * predicted.microseconds]
    tried = {each.finding.code for each in suspects} | {SPILLS}  # `local-memory` prices spills too
    return found + list(_of_remarks([each for each in remarks if each.code not in tried], launch, predicted, saving))


def explain(kernel: CompiledKernel, args: Sequence[Any], named: Mapping[str, Any], device: Any = None) -> Explanation:
    model = Model(kernel, args, named, device)
    prediction, build, found = model.predict(), model.build, list[Finding]()
    remarks = [each for each in (*kernel._own_remarks, *build.remarks, *assembler_remarks(build)) if each.slow]
    for at, (launch, predicted) in enumerate(zip(model.launches, prediction.launches)):
        touched = {each.root.name for each in launch.accesses}
        if not touched or not touched.issubset(launch.setting.scratch):  # else it is the compiler's, to clear flags
            found += [replace(each, launch=at) for each in _of_launch(launch, predicted, build, remarks)]
    explanation = Explanation(_ranked(found))
    explanation.prediction = prediction
    return explanation
