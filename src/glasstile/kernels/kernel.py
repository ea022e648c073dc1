"""A program compiled for a target: its variants, their builds, and the way of a call to the GPU or the simulator."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from operator import attrgetter
from pickle import PicklingError
from typing import TYPE_CHECKING, Any, NoReturn

from glasstile import ir
from glasstile.diagnostics import ArgumentError, CompileError, Remark, forks
from glasstile.diagnostics.notices import notice
from glasstile.isa.chips import Chip
from glasstile.kernels.call import autograd, calls, dynamo
from glasstile.kernels.compile import edits
from glasstile.kernels.compile.build import Build, Case
from glasstile.kernels.compile.dispatch import Limits, choose
from glasstile.kernels.compile.resources import Resources, assembler_remarks, written_resources
from glasstile.kernels.compile.stages import Stages
from glasstile.kernels.compile.variant import Variant
from glasstile.kernels.parameters import describe
from glasstile.runtime.targets import Target
from glasstile.runtime.tensors import HOST, torch_stand_in

if TYPE_CHECKING:
    from glasstile.kernels.call.launcher import Launcher

_UNSEEN_REWRITE = Remark(
    "rewrite", "unseen-rewrite", "the simulator runs the IR, so it cannot see a rewrite of the source or the PTX"
)


@cache
def _mention_simulator() -> None:
    notice('the arrays are on the host, so kernels run in the simulator; set target="sim" or "cuda" to choose')


class CompiledKernel:
    """All that the tools need of a kernel. Users get a `JITKernel`, which adds the tools as methods."""

    def __init__(
        self, variants: Sequence[tuple[Limits, Variant]], target: Target, traced_remarks: Sequence[Remark] = ()
    ) -> None:
        dynamo.mark()
        self.variants = list(variants)
        self.target = target
        self._own_remarks = list(traced_remarks)
        self._launch: Callable[..., Any] = self._checked_call  # until there is a quicker way
        self._call = self._launch  # unless the user has put a function in its place
        if target.kind == "sim":
            self._mention_unseen_rewrite()

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **named: Any) -> Any: ...

    else:
        # Reaches the launcher that was generated for this signature without a Python frame in between.
        __call__ = property(attrgetter("_call"))

    @dynamo.opaque
    def _checked_call(self, /, *args: Any, **named: Any) -> Any:
        takes_stream = "stream" in named and all(each.name != "stream" for each in self.program.params)
        stream = named.pop("stream") if takes_stream else None
        call = calls.prepare(self.variants, args, named)
        if not call.given and (self.target.kind == "auto" or "tilelang" in sys.modules):  # its scripts expect PyTorch's
            call = replace(call, stand_in=torch_stand_in())
        leader, recording = call.leader, autograd.Recording(call)
        is_for_gpu = leader and (leader.place != HOST or any(each.owner.is_pinned() for each in call.mapped.values()))
        if self.target.is_gpu or (self.target.kind == "auto" and is_for_gpu):
            route = self.launcher.run(call, stream)
            if not named and (shortcut := self.launcher.shortcut(call, args, route)):
                self._call, self._launch = shortcut if self._call is self._launch else self._call, shortcut
        else:
            self._simulate(call)
        recording.finish()
        return call.result()

    def _simulate(self, call: calls.Call) -> None:
        with forks.postponed():
            from glasstile.kernels.call import simulated

        if self.target.kind == "auto":
            _mention_simulator()
            self._mention_unseen_rewrite()
        simulated.run(call, self.target.chip)

    def _mention_unseen_rewrite(self) -> None:
        """Called when this kernel is known to be simulated. Says so once, if that ignores a rewrite or an edit."""
        hooks = self.variants[0][1].config.hooks
        is_rewritten = any(hooks.rewrites_for(stage, self.chip) for stage in ("source", "ptx")) or edits.folder()
        if is_rewritten and _UNSEEN_REWRITE not in self._own_remarks:
            self._own_remarks.append(_UNSEEN_REWRITE)
            notice(_UNSEEN_REWRITE.message)

    @cached_property
    def launcher(self) -> Launcher:
        from glasstile.kernels.call.launcher import Launcher

        return Launcher(self.target, self.variants, self._checked_call)

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledKernel:
        """A kernel does not change, so copies of a model that holds one can share it."""
        return self

    def __copy__(self) -> CompiledKernel:
        return self

    def __reduce__(self) -> NoReturn:
        """A pickle would hold the IR, which no later release could read, and so take a saved model down with it."""
        fix = "save a model's `state_dict`, and compile the kernel in each process; the disk cache makes that quick"
        raise PicklingError(f"the compiled kernel `{self.program.name}` cannot be pickled: {fix}")

    def __repr__(self) -> str:
        inputs = ", ".join(param.name for param in self.variants[0][1].signature.inputs)
        return f"<kernel {self.program.name}({inputs}) for {self.target}>"

    @property
    def program(self) -> ir.Program:
        """The traced IR; with several variants, that of the first."""
        return self.variants[0][1].program

    @property
    def chip(self) -> Chip:
        """The chip whose code `stages`, `resources` and `export` show."""
        return self.variants[0][1].chip

    @property
    def out_idx(self) -> list[int]:
        """The positions of the parameters that a call allocates and returns."""
        return list(self.program.outputs)

    @property
    def params(self) -> list[Any]:
        """Each parameter's `.name`, `.dtype` and `.shape`, outputs included. A scalar has the shape `()`."""
        return [describe(each) for each in self.program.params]

    def variant_for(self, **sizes: int) -> int:
        """The index of the variant that a call with these sizes launches."""
        limits = [each for each, _ in self.variants]
        known = [var.name for var in self.program.scalars]
        if unknown := [name for name in sizes if name not in known]:
            raise ArgumentError("size", f"there is no size `{unknown[0]}`", notes=[f"sizes: {', '.join(known)}"])
        if missing := [name for each in limits[:-1] for name in each if name not in sizes]:
            raise ArgumentError("size", f"the choice of a variant depends on `{missing[0]}`, which is not given")
        return choose(limits, sizes)

    @property
    def builds(self) -> list[Build]:
        """For each variant, the build that this target uses for aligned arguments."""
        case = Case(self.chip, tile_level=self.target == Target("sim"))
        return [variant.build_for(case) for _, variant in self.variants]

    @property
    def stages(self) -> Mapping[str, str]:
        """From each stage's name to its text, in order: `"traced"`, every pass, `"source"`, then the assembly."""
        return Stages(self.builds)

    @property
    def resources(self) -> list[Resources]:
        """One record per `T.Kernel`, for each variant in turn."""
        return [record for _, variant in self.variants for record in written_resources(variant.build())]

    @property
    def schedule(self) -> ir.Schedule:
        """The role, stage and order of each line of each pipelined loop. `str()` draws it."""
        kernels = (kernel for _, variant in self.variants for kernel in variant.build().program.kernels)
        return ir.Schedule(loop for kernel in kernels for loop in kernel.schedule)

    @property
    def remarks(self) -> list[Remark]:
        """What the compiler chose or gave up on, and why. Under `"sim"` that is for `chip`, if the program suits it."""
        remarks = self._own_remarks + [each for build in self.builds for each in build.remarks]
        for _, variant in self.variants:
            with suppress(CompileError):
                remarks += variant.build().remarks
        if self.target.is_gpu:
            remarks += [each for build in self.builds for each in assembler_remarks(build)]
        return list(dict.fromkeys(remarks))
