"""The part of `race.py` that runs in a contender's own processes, where `import glasstile` gives that compiler."""

import ast
import functools
import importlib
import re
import runpy
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
SUITE_FILES = HERE / "workloads"
FAST_MATH = {"tl.enable_fast_math": True}
SUITES = {  # the files under SUITE_FILES, and the relative error that a result may have
    "examples": (["examples.py"], 1e-2),
    "everyday": (["everyday/attentions.py", "everyday/products.py", "everyday/streams.py"], 2e-2),
    "specialists": (["specialists.py"], 2e-2),
}


def options_in(name):
    """The `pass_configs` in a contender's name such as "gt.stream_k=True,gt.multicast=False"."""
    return {key: ast.literal_eval(value) for key, value in re.findall(r"(gt\.\w+)=(\w+)", name)}


class Contender:
    """`name` is "glasstile" or its options, "tilelang", "triton", or another checkout, which brings its examples."""

    def __init__(self, name, target, also):
        self.name, self.target, self.suites = name, target, {}
        self.options = options_in(name)
        checkout = HERE.parent if self.options or name in ("glasstile", "tilelang", "triton") else Path(name).resolve()
        folders = (
            checkout / "src",
            checkout / "examples",
            HERE.parent / "examples",
            SUITE_FILES,
            SUITE_FILES / "everyday",
        )
        sys.path[:0] = map(str, folders)
        if name == "tilelang":
            importlib.import_module("on_tilelang")
        self.compiler = importlib.import_module(name if name in ("tilelang", "triton") else "glasstile")
        if self.compiler.__name__ == "glasstile":
            assert checkout in Path(self.compiler.__file__).resolve().parents, f"{self.compiler} is not in {checkout}"
        self.harness = importlib.import_module("harness")
        for suite, (files, _) in SUITES.items():
            self._register(suite, [SUITE_FILES / each for each in files])
        self._register("everyday", also)
        self.calls, self.peers = [], {}

    def _register(self, suite, paths):
        for path in paths:
            runpy.run_path(str(path))
        self.suites = dict.fromkeys(self.harness.WORKLOADS, suite) | self.suites

    def rows(self):
        """Each workload's suite and number of tilings."""
        return {row: (suite, len(self.harness.WORKLOADS[row]().programs)) for row, suite in self.suites.items()}

    def describe(self):
        import torch

        return {"card": self.harness.card(), "torch": torch.__version__, "version": self.compiler.__version__}

    def _compile(self, program):
        return self.compiler.compile(program(), target=self.target, pass_configs=FAST_MATH | self.options)

    def fill_cache(self, row, tiling):
        """The seconds that it took, or why the compiler refused."""
        started = time.perf_counter()
        try:
            self._compile(self.harness.WORKLOADS[row]().programs[tiling])
        except Exception as error:
            return repr(error)[:200]
        return round(time.perf_counter() - started, 2)

    def prepare(self, row, tilings):
        """Make the data, and check each of those tilings on it. Return how many there are, and the peers' names."""
        import torch

        self.calls, self.peers, case = [], {}, self.harness.WORKLOADS[row]()
        if self.name == "triton":
            kernels = importlib.import_module("on_triton").candidates(row)
        else:
            kernels = [self._compile(case.programs[each]) for each in tilings]
        torch.manual_seed(0)
        torch.backends.cuda.matmul.allow_tf32 = False  # a case that allows it leaves it so
        args, peers = case.data()
        self.peers = dict(_usable(peers))
        expected = next(iter(self.peers.values()))().float()
        for position, kernel in enumerate(kernels):
            args[-1].fill_(float("nan") if args[-1].is_floating_point() else torch.iinfo(args[-1].dtype).max)
            kernel(*args)
            error = ((args[-1].float() - expected).norm() / expected.norm()).item()
            assert error < SUITES[self.suites[row]][1], f"wrong result of tiling {position}: relative error {error}"
        self.peers.pop(self.harness.REFERENCE, None)
        if case.bound_by_memory:
            source, sink = torch.ones(2, sum(arg.nbytes for arg in args) // 32 * 4, device=expected.device)
            self.peers["copy"] = lambda: torch.neg(source, out=sink)
        self.calls = [functools.partial(kernel, *args) for kernel in kernels]
        return len(kernels), list(self.peers)

    def time(self, which, milliseconds):
        """The microseconds of the tiling at that position, or of the peer with that name."""
        return self.harness.microseconds((self.peers if isinstance(which, str) else self.calls)[which], milliseconds)


def _usable(peers):
    """The peers that this build of PyTorch has for these shapes. With none, the last one's error is raised."""
    found = False
    for position, (name, call) in enumerate(peers.items(), 1):
        try:
            call()
        except (RuntimeError, ValueError):
            if position == len(peers) and not found:
                raise
            continue
        found = True
        yield name, call


_contender = functools.cache(Contender)


def ask(settings, method, *args):
    """Call a method of this process's `Contender(*settings)`."""
    return getattr(_contender(*settings), method)(*args)
