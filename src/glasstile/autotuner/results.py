"""What tuning gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from glasstile.api.kernel import JITKernel
from glasstile.kernels.compile.dispatch import Family, Limits
from glasstile.profiler.timing import Milliseconds

if TYPE_CHECKING:
    from glasstile.tools.predict.prediction import Prediction

Config = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    """How one configuration fared at one set of `sizes`. Unless `status` is `"ok"`, it was dropped for `reason`.

    pruned   Others were predicted to be faster, and `keep` had no room for it.
    unfit    It does not compile, or does not take the inputs.
    wrong    Its results differ from the reference's, or without one from the other configurations'.
    fault    The simulator or the GPU stopped it.
    crashed  It took its process down.
    timeout  It had not finished in time.
    lost     The executor failed to run it on the search's model of GPU. Such a search is not stored.

    `prediction` is the model's, where the search asked for one. It is never in `latency`.
    """

    config: Config
    status: str = "ok"
    reason: str = ""
    latency: Milliseconds | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    prediction: Prediction | None = None

    def __str__(self) -> str:
        if self.status != "ok":
            return f"{show(self.config)}: {self.status}: {self.reason.strip().splitlines()[0]}"
        timed = "not timed" if self.latency is None else self.latency.labelled()
        return f"{show(self.config)}: {timed}" + (f", {self.prediction.labelled()}" if self.prediction else "")


def show(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items()) or "the defaults"


class TunedKernel(JITKernel):
    """The kernel that won, or with several sizes the family of those that did.

    family       The winners as `gt.dispatch` gives them, for `gt.compile` with another target.
    best         The winning `Trial` for each set of sizes. `config` and `latency` are those of the last.
    trials       Every `Trial` that was made. There is none for a result that was stored.
    ref_latency  The time of `ref_prog`, if there is one.
    """

    def __init__(
        self,
        family: Family,
        members: Sequence[tuple[Limits, JITKernel]],
        best: Sequence[Trial],
        trials: Sequence[Trial],
        ref_latency: Milliseconds | None,
    ) -> None:
        variants = [(limits, kernel.variants[0][1]) for limits, kernel in members]
        remarks = [remark for _, kernel in members for remark in kernel._own_remarks]
        super().__init__(variants, members[0][1].target, remarks)
        self.family, self.best, self.trials, self.ref_latency = family, list(best), list(trials), ref_latency
        self.config, self.latency = self.best[-1].config, self.best[-1].latency

    @property
    def kernel(self) -> TunedKernel:
        """Itself. In TileLang, `AutoTuner.run` gives a record that holds the kernel."""
        return self
