"""Lets the cases of one test function share the results of the passes.

Many tests run a program on each target, and each time ask what the compiler does with it for Hopper. The passes are
pure, so they run once for each program, chip and set of options. Every case still traces, simulates and asserts.
"""

from dataclasses import replace

from glasstile import ir
from glasstile.api import compiler
from glasstile.isa.chips import CHIPS
from glasstile.kernels.compile.build import Build, Case, Config

_program_of, _run_passes = compiler.program_of, Build._run_passes


class SharedCompiles:
    def __init__(self):
        self._programs, self._runs = {}, {}

    def install(self, monkeypatch):
        monkeypatch.setattr(compiler, "program_of", lambda func: self._first_like(_program_of(func)))
        monkeypatch.setattr(Build, "_run_passes", lambda build, observers=(): self._run(build, observers))

    def _first_like(self, program):
        """A result names the variables of the program that it was made from, so equal programs must be one object."""
        probe = Build(program, Config(), Case(CHIPS["sm_90a"]))
        params = [vars(each) if isinstance(each, ir.Buffer) else (each, each.dtype) for each in program.params]
        return self._programs.setdefault((probe.identity, tuple(probe._lines), repr(params)), program)

    def _run(self, build, observers):
        if build.config.hooks.insertions or build.config.hooks.observers or build.config.dump:
            return _run_passes(build, observers)
        key = id(build.traced), build.options, build.case
        if key not in self._runs:
            self._runs[key] = _run_and_record(build)
        result, stages = self._runs[key]
        for name, program in stages.items() if observers else ():
            ir.verify(program)  # as the passes do wherever they are watched
            for observer in observers:
                observer(name, program)
        return result


def _run_and_record(build):
    stages = {"traced": build.traced}

    def recorded(each):
        return replace(each, run=lambda *args: stages.setdefault(each.name, each.run(*args)))

    passes = build.passes
    build.passes = [recorded(each) for each in passes]
    try:
        return _run_passes(build), stages
    finally:
        build.passes = passes
