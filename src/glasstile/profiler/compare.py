"""Compares what a kernel gives with what a reference gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glasstile import ir
from glasstile.diagnostics import ArgumentError
from glasstile.profiler.snapshot import copy_of, to_numpy
from glasstile.runtime.signature import Signature

_CHUNK = 2**18  # elements compared at a time, so that the temporaries stay in the cache
_SAMPLE = 2**14  # elements from which a tensor's typical magnitude is taken
_DEFAULT = 0.01
_ROUNDING_RTOLS = 5  # how far rounding may take an element, in `rtol` times its own magnitude and its row's
_NEVER_ROUNDING = 0.25  # of the same magnitudes
_BROAD = 32  # elements of like weight, from which a row's common factor can be told from chance


def _scales(wanted: NDArray[Any], width: int, typical: float, ceiling: float) -> NDArray[Any]:
    """For each element, the magnitude of its neighbours. The error of a sum follows that, and not its own value."""
    sizes = np.abs(wanted).reshape(-1, width)
    means = np.where(sizes < ceiling, sizes, 0).mean(1, dtype=np.float64)
    return np.repeat(np.maximum(means, typical), width)


def _magnitudes(values: NDArray[Any]) -> tuple[float, float]:
    """The median magnitude of the nonzero values, and the bound below which they count.

    The largest is left out if it occurs again and again, as the value that fills a mask does.
    """
    picked = values if values.size <= _SAMPLE else values[np.random.default_rng(0).integers(0, values.size, _SAMPLE)]
    sizes = np.abs(picked.astype(np.float64))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    if not sizes.size:
        return 0.0, np.inf
    rest = sizes[sizes < sizes.max()]
    is_filled = 0 < rest.size < sizes.size - 1
    return (float(np.median(rest)), float(sizes.max())) if is_filled else (float(np.median(sizes)), np.inf)


def _last_places(dtype: np.dtype[Any], wanted: NDArray[Any], scales: NDArray[Any]) -> Any:
    """How far rounding to `dtype` may move a value. Small integers are flags or counts, and are not rounded."""
    if dtype.kind in "iub":
        return scales >= 4
    limits = ir.float_limits(dtype)
    return float(limits.eps) * np.abs(wanted) + float(limits.smallest_subnormal)


def _scaled_rows(got: NDArray[Any], wanted: NDArray[Any], allowed: NDArray[Any], width: int) -> NDArray[np.bool_]:
    """A flat mask of the rows that are off by one factor, by more than is `allowed` for their elements on average.

    Rounding scatters, while a wrong normaliser moves a whole row, however small its values are.
    """
    counts = np.isfinite(got) & np.isfinite(wanted)
    rows, found = (np.where(counts, each, 0).reshape(-1, width).astype(np.float64) for each in (wanted, got))
    errors, weights = found - rows, rows * rows
    total = weights.sum(1)
    excess = (errors * rows).sum(1) / total
    is_broad = total * total >= _BROAD * (weights * weights).sum(1)
    explains_most = 2 * excess * excess * total > (errors * errors).sum(1)
    is_large = np.abs(excess) * np.abs(rows).sum(1) > allowed.reshape(-1, width).sum(1)
    return np.repeat(is_broad & explains_most & is_large, width)


@dataclass(frozen=True)
class Tolerance:
    """An element matches within `atol + rtol * abs(expected)`. A share of them may miss, but not by being NaN.

    Without a `max_mismatched_ratio`, `rounded_share` of them may miss, each by no more than rounding explains.
    Without an `atol` it is 0.01, but never so much that small values, such as a softmax's, could all be zero, or
    a row of them be off by one factor.
    """

    rtol: float = _DEFAULT
    atol: float | None = None
    max_mismatched_ratio: float | None = None
    rounded_share: float = _DEFAULT

    def _demands_equality(self, actual: NDArray[Any], expected: NDArray[Any]) -> bool:
        """Integers of 32 bits or more are indices, counts or exact sums. Narrower ones may be rounded floats."""
        are_integers = actual.dtype.kind in "iu" and expected.dtype.kind in "iu" and actual.itemsize >= 4
        return are_integers and (self.rtol, self.atol, self.max_mismatched_ratio) == (_DEFAULT, None, None)

    def misses(self, actual: NDArray[Any], expected: NDArray[Any]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Two flat masks: the elements that do not match, and those of them that fail however few they are."""
        mine, theirs = actual.reshape(-1), expected.reshape(-1)
        if self._demands_equality(actual, expected):
            return (mine != theirs,) * 2
        missed, fatal = np.zeros((2, mine.size), bool)
        wide = np.float32 if max(mine.itemsize, theirs.itemsize) < 4 else np.float64
        is_exact = mine.dtype.kind in "iu" and mine.dtype == theirs.dtype  # floats cannot hold every int64
        atol = _DEFAULT if self.atol is None else self.atol
        width = actual.shape[-1] if actual.ndim and 0 < actual.shape[-1] <= _CHUNK else _CHUNK
        step, (typical, ceiling) = _CHUNK // width * width, _magnitudes(theirs)
        for start in range(0, mine.size, step):
            part = slice(start, start + step)
            got: NDArray[Any] = mine[part].astype(wide)
            wanted: NDArray[Any] = theirs[part].astype(wide)
            with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
                if is_exact:
                    pair = mine[part], theirs[part]
                    gap = (np.maximum(*pair) - np.minimum(*pair)).view(f"u{mine.itemsize}").astype(wide)
                else:
                    gap = np.where((got == wanted) | (np.isnan(got) & np.isnan(wanted)), 0, np.abs(got - wanted))
                size = np.where(np.isfinite(wanted), np.abs(wanted), 0)
                missed[part] = ~(gap <= atol + self.rtol * size)
                fatal[part] = missed[part] & np.isnan(got)
                scales = _scales(size, min(width, size.size), typical, ceiling)
                rounding = _last_places(mine.dtype, size, scales) * (self.rtol > 0)
                if self.atol is None and typical:
                    share = max(_NEVER_ROUNDING, _ROUNDING_RTOLS * self.rtol)
                    missed[part] |= gap > share * (size + scales) + rounding
                    atol_here: Any = np.minimum(atol, share * (size + scales))
                else:
                    atol_here = atol
                if self.max_mismatched_ratio is None:
                    allowed = atol_here + _ROUNDING_RTOLS * self.rtol * (size + scales) + rounding
                    fatal[part] |= missed[part] & ~(gap <= allowed)
                    in_common = _ROUNDING_RTOLS * self.rtol * scales + rounding
                    if self.atol is None and (beyond := gap > in_common).any():
                        beyond &= _scaled_rows(got, wanted, in_common, min(width, size.size))
                        missed[part] |= beyond
                        fatal[part] |= beyond
        return missed, fatal

    def problem(
        self, name: str, actual: NDArray[Any], expected: NDArray[Any], other: str = "the reference"
    ) -> str | None:
        if actual.shape != expected.shape:
            return f"`{name}` has the shape {actual.shape}, but {other} gives {expected.shape}"
        missed, fatal = self.misses(actual, expected)
        count, ratio = np.count_nonzero(missed), self.max_mismatched_ratio
        if not fatal.any() and count <= (self.rounded_share if ratio is None else ratio) * actual.size:
            return None
        shown = np.unravel_index((fatal if fatal.any() else missed).argmax(), actual.shape)
        are_integers = actual.dtype.kind in "iu" and expected.dtype.kind in "iu"
        found, due = (str(x[shown]) if are_integers else f"{float(x[shown]):.6g}" for x in (actual, expected))
        atol = f"up to {_DEFAULT}" if self.atol is None else self.atol
        limits = "as integers" if self._demands_equality(actual, expected) else f"rtol={self.rtol}, atol={atol}"
        return (
            f"{count} of the {actual.size} elements of `{name}` differ from {other} ({limits}): "
            f"`{name}[{', '.join(map(str, shown))}]` is {found}, not {due}"
        )

    def first_problem(self, actual: Mapping[str, Any], expected: Mapping[str, Any]) -> str | None:
        problems = (self.problem(name, to_numpy(actual[name]), to_numpy(each)) for name, each in expected.items())
        return next(filter(None, problems), None)


def as_list(returned: Any) -> list[Any]:
    return [] if returned is None else list(returned) if isinstance(returned, list | tuple) else [returned]


def output_names(signature: Signature) -> list[str]:
    return [signature.buffers[position].name for position in signature.outputs]


def updated_arguments(signature: Signature) -> dict[str, int]:
    """The name of each argument that the kernel writes to, and its position in a call."""
    tensors = ((at, param) for at, param in enumerate(signature.inputs) if isinstance(param, ir.Buffer))
    return {param.name: at for at, param in tensors if signature.positions[param] in signature.written}


def results(signature: Signature, args: Sequence[Any], returned: Any) -> dict[str, Any]:
    """All that a finished call gave, by name: its outputs, then the arguments that it wrote to."""
    updated = {name: args[at] for name, at in updated_arguments(signature).items()}
    return dict(zip(output_names(signature), as_list(returned))) | updated


def expected_results(signature: Signature, reference: Callable[..., Any], args: Sequence[Any]) -> dict[str, Any]:
    """Runs `reference` on copies of `args`, and pairs what it gives with the names of the kernel's results.

    What it returns stands for the outputs, or for the last updated arguments if there are none, or for both in turn.
    An argument that it changes in place stands for itself. It may return `None` for a result that it does not give.
    """
    copies = [copy_of(each) for each in args]
    returned = as_list(reference(*copies))
    outputs, updated = output_names(signature), updated_arguments(signature)
    if len(returned) > len(outputs) + len(updated):
        message = f"the reference returns {len(returned)} values, but the kernel gives {len(outputs) + len(updated)}"
        raise ArgumentError("reference", message, signature.program.loc)
    names = [*outputs, *updated] if outputs else list(updated)[len(updated) - len(returned) :]
    changed = {name: copies[at] for name, at in updated.items() if not same_bits(copies[at], args[at])}
    expected = changed | {name: value for name, value in zip(names, returned) if value is not None}
    if not expected:
        message = "the reference returns nothing and changes no argument that the kernel writes to"
        raise ArgumentError("reference", message, signature.program.loc, fix="have it return the expected results")
    arrays = (to_numpy(each) for each in expected.values())
    if all(each.size and (each != each).all() for each in arrays):
        message = "the reference gives only NaN for these inputs, as a kernel that writes nothing does"
        raise ArgumentError("reference", message, signature.program.loc, fix="supply inputs that suit the kernel")
    return expected


def same_bits(one: Any, other: Any) -> bool:
    return to_numpy(one).tobytes() == to_numpy(other).tobytes()
