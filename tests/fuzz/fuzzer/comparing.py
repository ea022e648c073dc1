"""Run a program's source on several targets, and compare each with "sim"."""

import linecache
import re
import traceback
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

import glasstile as gt
from glasstile import ir
from glasstile.kernels.call import calls

# Hopper has the most paths of its own, so it gets every other program.
_OTHER_CHIPS = (*["sm_80"] * 5, *["gfx942"] * 3, "gfx90a", "sm_86", "sm_89", "sm_100a", "sm_120a")
_FILE = "generated.py"
_MARGIN = 64  # elements on either side of a tensor, which must stay as they are
_POISON = 77
_PATHS = {  # what a remark says where a tuned path was taken
    "wgmma": "runs as .*wgmma",
    "producer warp": "a producer warp loads",
    "persistent": "up tile after tile",
    "paired tiles": "in turn with short ones",
    "multicast": "share the loads",
    "pairs of blocks": "pairs of blocks share their products",
    "overlapped products": "runs beside the next",
    "turns": "take turns",
    "TMA store": "TMA makes this store",
    "staged result": "passes through shared memory",
    "early read": "is read one iteration early",
    "deferred sum": "once, after the loop",
    "conversion": "goes through shared memory",
}


class Failure(NamedTuple):
    """Failures of one `kind` are likely to have one cause. On the target "sim", the program itself may be invalid."""

    target: str
    kind: str
    detail: str


@dataclass
class Outcome:
    """`too_large` lists the targets that lack the shared memory, and `paths` the tuned paths that any target took."""

    failures: list = field(default_factory=list)
    agreeing: list = field(default_factory=list)
    too_large: list = field(default_factory=list)
    paths: set = field(default_factory=set)
    expected: dict | None = None


def chip_for(seed):
    return f"sim:{_OTHER_CHIPS[seed // 2 % len(_OTHER_CHIPS)] if seed % 2 else 'sm_90a'}"


def load(source):
    """The names that the source defines: `main`, and how to compile and call it."""
    linecache.cache[_FILE] = len(source), None, source.splitlines(keepends=True), _FILE
    names = {"SIZES": {}, "OFFSETS": {}, "OPTIONS": {}}
    exec(compile(source, _FILE, "exec"), names)
    return names


def _memory(name, dtype, count):
    """Outputs are poisoned; all else holds small random integers, the same for one name."""
    if name.startswith("Out"):
        return np.full(count, _POISON).astype(dtype.numpy)
    low, high = (0, 1) if dtype == ir.BOOL else (0, 4) if dtype.kind == "uint" else (-4, 4)
    return np.random.default_rng(zlib.crc32(name.encode())).integers(low, high + 1, count).astype(dtype.numpy)


def _on_gpu(memory, dtype):
    """A PyTorch tensor, and how to fetch it. Copies of NumPy arrays would all be aligned, and have no margins."""
    import torch

    on_gpu = torch.from_numpy(memory.view(np.uint8)).cuda()
    return on_gpu.view(getattr(torch, str(dtype))), lambda: on_gpu.cpu().numpy().view(memory.dtype)


def _arguments(program, names, on_gpu=False):
    """The arguments by position and by name, and for each tensor a function that gives all the memory around it."""
    values = {var: names["SIZES"][var.name] for var in program.scalars}
    args, fetchers, given = [], {}, set()
    for param in program.params:
        if isinstance(param, ir.Var):
            args.append(values[param])
            continue
        shape, steps = (
            [int(ir.evaluate(ir.as_expr(each), values)) for each in part] for part in (param.shape, param.steps)
        )
        given.update(each for each in (*param.shape, *(param.strides or ())) if isinstance(each, ir.Var))
        start = _MARGIN + names["OFFSETS"].get(param.name, 0)
        memory = _memory(param.name, param.dtype, start + int(np.dot(np.subtract(shape, 1), steps)) + 1 + _MARGIN)
        if on_gpu:
            tensor, fetchers[param.name] = _on_gpu(memory, param.dtype)
            args.append(tensor.as_strided(shape, steps, start))
        else:
            size, fetchers[param.name] = memory.itemsize, memory.view
            args.append(np.ndarray(shape, memory.dtype, memory, start * size, np.multiply(steps, size)))
    return args, {var.name: values[var] for var in program.sizes if var not in given}, fetchers


def run(kernel, names, on_gpu=False):
    args, named, fetchers = _arguments(kernel.program, names, on_gpu)
    kernel(*args, **named)
    return {name: fetch().astype(float) for name, fetch in fetchers.items()}


def _assemble(kernel, names):
    """Build what a call will need, which for odd sizes and addresses is more than `gt.compile` does."""
    args, named, _ = _arguments(kernel.program, names)
    call = calls.prepare(kernel.variants, args, named)
    unaligned = call.variant.signature.unaligned(call.irregular, [tensor.address for tensor in call.given])
    assert call.variant.build(unaligned).binary


def failure_of(target, error):
    if isinstance(error, gt.Error):
        words = re.sub(r"`[^`]*`|\d+", "_", error.message.splitlines()[0])[:70]
        return Failure(target, f"{error.kind}: {words}", str(error))
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return Failure(target, f"{type(error).__name__} in {frame.name}", "".join(traceback.format_exception(error)[-7:]))


def _difference(target, expected, found):
    for name, want in expected.items():
        (wrong,) = np.nonzero((want != found[name]) & ~(np.isnan(want) & np.isnan(found[name])))
        if len(wrong):
            first = wrong[0]
            where = f"{len(wrong)} elements of {name} differ, at the offsets {(wrong[:400] - _MARGIN).tolist()}"
            yield Failure(target, "wrong result", f"{found[name][first]} for {want[first]}; {where}")


def compare(source, targets, expected=None):
    """A target such as "cuda:sm_80" is only assembled, while "cuda" runs. `expected` is that of an earlier outcome."""
    try:
        names = load(source)
        expected = expected or run(gt.compile(names["main"], target="sim", pass_configs=names["OPTIONS"]), names)
    except Exception as error:
        return Outcome([failure_of("sim", error)])
    outcome = Outcome(expected=expected)
    for target in targets:
        try:
            kernel = gt.compile(names["main"], target=target, pass_configs=names["OPTIONS"])
            if target.startswith(("cuda:", "hip:")):
                _assemble(kernel, names)
            else:
                outcome.failures += list(_difference(target, expected, run(kernel, names, target == "cuda")))[:1]
            if target in ("sim:sm_90a", "cuda:sm_90a", "sim:sm_100a") and not names["OFFSETS"]:
                said = "\n".join(each.message for each in kernel.remarks)
                outcome.paths.update(path for path, words in _PATHS.items() if re.search(words, said))
        except Exception as error:
            if isinstance(error, gt.CompileError) and error.kind == "shared_memory":
                outcome.too_large.append(target)
            else:
                outcome.failures.append(failure_of(target, error))
    failed = {*outcome.too_large, *(each.target for each in outcome.failures)}
    outcome.agreeing = [target for target in targets if target not in failed]
    return outcome
