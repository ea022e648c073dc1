"""The dumps that describe a build."""

from __future__ import annotations

from collections.abc import Iterable

from glasstile import ir
from glasstile.diagnostics import Location
from glasstile.kernels.compile.build import Build
from glasstile.kernels.compile.resources import resources_of


def _quote(where: Location) -> str:
    return f"{where}   {where.text}".rstrip()


def _layout_line(buffer: ir.Buffer) -> str:
    line = f"  {buffer.name}: {buffer.scope.value} {buffer.dtype}{list(buffer.shape)}, {buffer.layout or 'row-major'}"
    if buffer.offset_bytes is not None:
        line += f", bytes {buffer.offset_bytes} to {buffer.offset_bytes + buffer.size_bytes}"
    return line + f"  ({buffer.loc})" * bool(buffer.loc.line)


def tiles(snapshots: Iterable[ir.Program]) -> list[tuple[str, list[ir.Buffer]]]:
    """Return each launch's fragments, as they were before they became registers, and its final shared buffers."""
    launches = []
    for history in zip(*(program.kernels for program in snapshots)):
        buffers = []
        for scope in (ir.Scope.FRAGMENT, ir.Scope.SHARED):
            roots = ([each for each in one.buffers if each.scope is scope and not each.base] for one in history[::-1])
            buffers += next(filter(None, roots), [])
        launches.append((history[-1].name, buffers))
    return launches


def layouts(build: Build) -> str:
    lines = []
    for name, buffers in tiles(build.snapshots.values()):
        lines += [f"kernel {name}:", *(map(_layout_line, buffers) if buffers else ["  no tiles"])]
    return "\n".join(lines)


def sync_map(build: Build) -> str:
    """List each barrier, and for one that the compiler placed, the two accesses that need it."""
    from glasstile.tools.inspect.barriers import waits

    lines = []
    for kernel in build.program.kernels:
        found = waits(kernel, build.traced)
        lines += [f"kernel {kernel.name}:", *["  no barriers"] * (not found)]
        for each in found:
            lines.append(f"  {each.what}{f' at {each.loc}' * bool(each.loc.line)}: {each.reason}")
            lines += [f"    after   {_quote(where)}" for where in each.after]
            lines += [f"    before  {_quote(where)}" for where in each.before]
    return "\n".join(lines)


def bank_conflict(build: Build) -> str:
    from glasstile.tools.inspect import traffic

    return traffic.listing(build)


def resources(build: Build) -> str:
    return "\n".join(map(str, resources_of(build)))


def remarks(build: Build) -> str:
    return "\n".join(map(str, build.remarks)) or "no remarks"


def timing(build: Build) -> str:
    """List the time of each step of the compile. Steps that the cache made needless are absent."""
    rows = [*build.seconds.items(), ("total", sum(build.seconds.values()))]
    width = max(len(step) for step, _ in rows)
    return "\n".join(f"{step:{width}} {seconds * 1000:9.1f} ms" for step, seconds in rows)
