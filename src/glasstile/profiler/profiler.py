"""What `kernel.get_profiler()` returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from glasstile.kernels.call import calls
from glasstile.kernels.kernel import CompiledKernel
from glasstile.language.tracer.absent import lacking
from glasstile.profiler import compare, timing
from glasstile.profiler.inputs import TensorSupplyType, make_inputs, sizes_by_name
from glasstile.profiler.resident import resident_times
from glasstile.profiler.snapshot import copy_of
from glasstile.runtime import devices
from glasstile.runtime.tensors import HOST, torch_stand_in


class Profiler:
    """Checks and times a kernel, on `input_tensors` or on made-up ones. Those given are never changed.

    Made-up inputs are PyTorch tensors if PyTorch is in use, and otherwise NumPy arrays. `sizes` gives the values of
    dynamic sizes for them.
    """

    __getattr__ = lacking({r"\w*adapter|params|result_idx": "ask the kernel, which has `.params` and `.out_idx`"})

    def __init__(
        self,
        kernel: CompiledKernel,
        supply_type: TensorSupplyType = TensorSupplyType.Auto,
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        self.func, self.supply_type, self.sizes = kernel, supply_type, dict(sizes or {})
        self._signature = kernel.variants[0][1].signature

    def __call__(self, *args: Any, **named: Any) -> Any:
        return self.func(*args, **named)

    def _get_inputs(self, dynamic_symbolic_constraints: Mapping[str, int] | None = None) -> list[Any]:
        sizes = {**self.sizes, **(dynamic_symbolic_constraints or {})}
        like = torch_stand_in()
        is_usable = like and (like.place != HOST or not self.func.target.is_gpu)
        return make_inputs(self._signature, self.supply_type, sizes, like if is_usable else None)

    def _inputs(self, given: Sequence[Any] | None, sizes: Mapping[str, int] | None = None) -> list[Any]:
        if given is None:
            return self._get_inputs(sizes)
        updated = compare.updated_arguments(self._signature).values()
        copies = {id(each): copy_of(each, keep_strides=True) for at, each in enumerate(given) if at in updated}
        return [copies.get(id(each), each) for each in given]

    def _named(self, sizes: Mapping[str, int] | None) -> dict[str, int]:
        """The sizes that no tensor gives."""
        return sizes_by_name(self._signature, {**self.sizes, **(sizes or {})})

    def _bound(self, sizes: Mapping[str, int] | None = None) -> Callable[..., Any]:
        return partial(self.func, **self._named(sizes))

    def _results(self, args: Sequence[Any]) -> dict[str, Any]:
        return compare.results(self._signature, args, self._bound()(*args))

    def _resident(self, args: list[Any], sizes: Mapping[str, int] | None, is_made_up: bool) -> timing.TimedOnGpu | None:
        """For NumPy arrays that are meant for a GPU, since timing whole calls would time their copies."""
        target = self.func.target
        if not (target.is_gpu or (target.kind == "auto" and is_made_up)):
            return None
        call = calls.prepare(self.func.variants, args, self._named(sizes))
        is_on_host = all(tensor.library == "numpy" for tensor in call.given)
        device = devices.current(target.kind if target.is_gpu else None) if is_on_host else None
        return timing.TimedOnGpu(partial(resident_times, self.func, call, device)) if device else None

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        return (func or self._bound())(*self._get_inputs())

    def assert_allclose(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        atol: float | None = None,
        rtol: float = 0.01,
        max_mismatched_ratio: float | None = None,
    ) -> None:
        """The reference takes the kernel's arguments, and returns its results or updates the arguments as it does."""
        args = self._inputs(input_tensors)
        expected = compare.expected_results(self._signature, reference_program, args)
        if problem := compare.Tolerance(rtol, atol, max_mismatched_ratio).first_problem(self._results(args), expected):
            raise AssertionError(problem)

    def manual_assert_close(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        manual_check_prog: Callable[[list[Any], list[Any]], Any] | None = None,
    ) -> None:
        """Calls `manual_check_prog` with the list of the kernel's results and that of the reference's."""
        if manual_check_prog is None:
            return self.assert_allclose(reference_program, input_tensors)
        args = self._inputs(input_tensors)
        expected = compare.expected_results(self._signature, reference_program, args)
        actual = self._results(args)
        if manual_check_prog([actual[name] for name in expected], list(expected.values())) is False:
            raise AssertionError("`manual_check_prog` returned False")

    def assert_consistent(self, repeat: int = 10) -> None:
        """Runs on the same inputs again and again, and requires the same results, up to the order of atomic sums."""
        args = self._get_inputs()
        first = self._results(self._inputs(args))
        for run in range(repeat):
            if problem := compare.Tolerance(1e-3, 1e-5, 0).first_problem(self._results(self._inputs(args)), first):
                raise AssertionError(f"run {run + 2} differs from the first: {problem}")

    def do_bench(
        self,
        func: Callable[..., Any] | None = None,
        warmup: float = 25,
        rep: float = 100,
        n_warmup: int = 0,
        n_repeat: int = 0,
        input_tensors: Sequence[Any] | None = None,
        backend: str = "event",
        quantiles: Sequence[float] | None = None,
        return_mode: str = "mean",
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
        **options: Any,
    ) -> Any:
        """The milliseconds that the kernel takes, or `func` with the kernel's arguments. See `do_bench`."""
        sizes = dynamic_symbolic_constraints
        args = self._inputs(input_tensors, sizes)
        resident = None if func else self._resident(args, sizes, is_made_up=input_tensors is None)
        run = resident or partial(func or self._bound(sizes), *args)
        options |= {"quantiles": quantiles, "backend": backend, "return_mode": return_mode}
        return timing.do_bench(run, warmup, rep, n_warmup, n_repeat, **options)
