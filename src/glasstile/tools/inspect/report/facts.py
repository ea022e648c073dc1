"""All that the page shows, as plain data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from glasstile import ir
from glasstile.diagnostics import Error, Location
from glasstile.diagnostics.version import __version__
from glasstile.isa.nvidia.sync import SetMaxRegisters
from glasstile.kernels.call import calls
from glasstile.kernels.compile import diffs
from glasstile.kernels.compile.build import Build
from glasstile.kernels.compile.resources import assembler_remarks, resources_of
from glasstile.kernels.kernel import CompiledKernel
from glasstile.tools.inspect import listings, traffic
from glasstile.tools.inspect.barriers import waits
from glasstile.tools.inspect.report.device_code import device_listings
from glasstile.tools.inspect.report.places import Places
from glasstile.tools.inspect.report.shared_map import shared_map
from glasstile.tools.inspect.report.tiles import pictures
from glasstile.tools.inspect.report.times import Timings, schedule_facts, time_facts

Counts = Mapping[int, traffic.Counted]  # by variant


def sampled(kernel: CompiledKernel, sizes: Mapping[str, Any]) -> Counts:
    """Sample each variant's traffic, at its upper limits unless `sizes` says otherwise."""
    return {
        index: traffic.sample(variant.build(), {**limits, **sizes})
        for index, (limits, variant) in enumerate(kernel.variants)
    }


def measured(kernel: CompiledKernel, args: Sequence[Any], named: Mapping[str, Any]) -> Counts:
    """Return the traffic of the variant that these arguments launch, or without arguments a sample."""
    if not args and not named:
        return sampled(kernel, {})
    call = calls.prepare(kernel.variants, tuple(args), dict(named))
    index = next(index for index, (_, variant) in enumerate(kernel.variants) if variant is call.variant)
    return {index: traffic.measure_until_stopped(call)}


def _snapshots(build: Build) -> tuple[dict[str, ir.Program], str | None]:
    """Return the IR after each pass, and the error if the chip refuses a program that `"sim"` runs."""
    try:
        return build.snapshots, None
    except Error as problem:
        reached: dict[str, ir.Program] = {}
        with suppress(Error):
            build.watch(reached.__setitem__)
        return reached, str(problem)


def _stages(snapshots: Mapping[str, ir.Program], build: Build, places: Places) -> dict[str, Any]:
    """Return the stages, with each distinct line stored once in `lines`. A stage that changed nothing has no rows."""
    numbers: dict[tuple[str, int], int] = {}
    stages: list[dict[str, Any]] = []
    before: list[str] = []
    purposes = {each.name: " ".join((each.run.__doc__ or "").split("\n\n")[0].split()) for each in build.passes}
    for name, program in snapshots.items():
        lines = [(text, places.number(where)) for text, where in ir.program_lines(program)]
        after = [text for text, _ in lines]
        stage: dict[str, Any] = {
            "name": name,
            "purpose": purposes.get(name, "The program as written."),
            "milliseconds": 1000 * build.seconds.get(name, 0),
        }
        if after != before:
            rows = diffs.compare(before, after)
            stage["rows"] = [numbers.setdefault(line, len(numbers)) for line in lines]
            stage["diff"] = rows
            stage["hunks"] = [(each.start, each.stop) for each in diffs.hunks(rows)]
        stages.append(stage)
        before = after
    return {"lines": list(numbers), "stages": stages}


def _register_budgets(kernel: ir.Kernel) -> list[int]:
    """Return the registers that warpgroups take or keep after the launch, largest first."""
    instructions = (stmt.instruction for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Call))
    return sorted({each.count for each in instructions if isinstance(each, SetMaxRegisters)}, reverse=True)


def _launches(snapshots: Mapping[str, ir.Program], build: Build, places: Places) -> list[dict[str, Any]]:
    try:
        resources: list[Any] = [asdict(each) for each in resources_of(build)]
    except Error:  # the listings show why
        resources = []
    histories = zip(*(program.kernels for program in snapshots.values()))
    return [
        {
            "name": name,
            "place": places.number(history[0].loc),
            "grid": [str(extent) for extent in history[-1].grid],
            "threads": history[-1].threads,
            "resources": resources[index] if resources else None,
            "budgets": _register_budgets(history[-1]),
            "tiles": pictures(buffers, places),
            "memory": shared_map(history, places),
            "barriers": [
                {
                    "what": each.what,
                    "reason": each.reason,
                    "place": places.number(each.loc),
                    "after": places.numbers(each.after),
                    "before": places.numbers(each.before),
                }
                for each in waits(history[-1], build.traced)
            ],
        }
        for index, (history, (name, buffers)) in enumerate(zip(histories, listings.tiles(snapshots.values())))
    ]


def _stop(problem: BaseException, places: Places) -> dict[str, Any]:
    if not isinstance(problem, Error):
        return {"message": repr(problem), "text": repr(problem), "places": []}
    return {"message": problem.message, "text": str(problem), "places": places.numbers(problem.locations)}


def _variant(kernel: CompiledKernel, index: int, counts: Counts, timings: Timings) -> dict[str, Any]:
    (limits, variant), places = kernel.variants[index], Places()
    build = variant.build()
    snapshots, problem = _snapshots(build)
    stages = _stages(snapshots, build, places)  # first, so that the user's files are known when assembly cites them
    code = device_listings(build, places)
    remarks = [*kernel._own_remarks, *(() if problem else build.remarks)]
    with suppress(Error):
        remarks += assembler_remarks(build)
    counted = counts.get(index, traffic.Counted([], ""))
    return {
        "name": variant.program.name,
        "limits": ", ".join(f"{name} \N{LESS-THAN OR EQUAL TO} {limit}" for name, limit in limits.items()),
        "problem": problem,
        **stages,
        "listings": code,
        "launches": _launches(snapshots, build, places),
        "remarks": [
            {"topic": each.topic, "message": each.message, "slow": each.slow, "places": places.numbers(each.locations)}
            for each in dict.fromkeys(remarks)
        ],
        "traffic": [
            {**asdict(each), "place": places.number(Location(each.file, each.line))} for each in counted.records
        ],
        "trafficBasis": counted.basis or None,
        "trafficIsPartial": counted.is_partial,
        "stopped": counted.stopped and _stop(counted.stopped, places),
        "schedule": [] if problem else schedule_facts(build, places),
        "time": time_facts(timings[index], places) if index in timings else None,
        **places.facts(),
    }


def facts_of(kernel: CompiledKernel, counts: Counts, timings: Timings) -> dict[str, Any]:
    chip = kernel.chip
    return {
        "version": __version__,
        "target": str(kernel.target),
        "chip": {name: value for name, value in asdict(chip).items() if name != "features"},
        "variants": [_variant(kernel, index, counts, timings) for index in range(len(kernel.variants))],
    }
