"""Wrong kernels. Each must be reported with the right kind, at every line that ends in `# here`."""

import inspect

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T

TILE, CHIPS, HOPPER = ("sim",), ("sim", "sim:sm_80", "sim:sm_90a"), ("sim", "sim:sm_90a")
NO_BARRIERS = {"tl.disable_thread_storage_sync": True}


def planted(kind, says, targets=CHIPS, blocks=1, threads=128, configs=None):
    """Make a test of the body of a kernel over `A` and `B`, float32 vectors, and `H`, a float16 matrix."""

    def as_test(body):
        @pytest.mark.parametrize("simulator", targets)
        def test(simulator):
            error = error_of(body, simulator, blocks, threads, configs)
            assert error.kind == kind, error
            assert marked_lines(body) and marked_lines(body) <= set(error.locations), error
            assert says in str(error), error

        test.body, test.launch = body, (blocks, threads, configs) if "sim" in targets else None
        return test

    return as_test


def marked_lines(function):
    (lines, first), path = inspect.getsourcelines(function), inspect.getfile(function)
    return {(path, first + offset) for offset, line in enumerate(lines) if line.rstrip().endswith("# here")}


def kernel_of(body, blocks, threads):
    macro = T.macro(body)

    @T.prim_func
    def kernel(A: T.Tensor(4096, "float32"), B: T.Tensor(4096, "float32"), H: T.Tensor((64, 256), "float16")):
        with T.Kernel(blocks, threads=threads) as bx:
            macro(A, B, H, bx, T.get_thread_binding())

    return kernel


def arguments():
    a, b = np.arange(4096, dtype=np.float32), np.full(4096, np.nan, np.float32)
    h = np.random.default_rng(0).integers(-3, 4, (64, 256)).astype(np.float16)
    return a, b, h


def error_of(body, target, blocks, threads, configs):
    with pytest.raises(gt.Error) as caught:
        kernel = kernel_of(body, blocks, threads)
        gt.compile(kernel, target=target, pass_configs=configs, sim=gt.SimOptions(step_limit=1000))(*arguments())
    return caught.value
