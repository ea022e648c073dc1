"""Many threads keep their hooks and prints apart, and many compiles leave nothing behind."""

import gc
import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T
from glasstile import ir
from glasstile.diagnostics import collector
from glasstile.ir import expr
from glasstile.kernels.compile import hooks
from glasstile.language.frontend import source

THREADS = 6


def stamp(mark):
    @T.prim_func
    def kernel(Out: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((64,), "int32")
            T.fill(tile, mark)
            T.copy(tile, Out)
            T.print(tile)

    return kernel


def test_each_thread_has_its_own_hooks_and_capture():
    together = threading.Barrier(THREADS, timeout=120)

    def work(mark):
        with gt.rewrite("source", lambda text: f"{text}// of {mark}\n"), gt.capture() as prints:
            together.wait()
            kernel = gt.compile(stamp(mark), out_idx=0, target="sim:sm_80")
            together.wait()
            result = kernel()
            together.wait()
        return kernel.stages["source"].partition("// of ")[2], [set(each.values) for each in prints], set(result)

    with ThreadPoolExecutor(THREADS) as pool:
        assert list(pool.map(work, range(THREADS))) == [(f"{mark}\n", [{mark}], {mark}) for mark in range(THREADS)]


def test_a_kernel_and_its_arguments_are_freed():
    def used(target):
        program, out = stamp(1), np.zeros(64, np.int32)
        kernel = gt.compile(program, target=target)
        with gt.capture():
            kernel(out)
        return map(weakref.ref, (program, kernel, kernel.builds[0], kernel.builds[0].program, out))

    references = [*used("sim"), *used("sim:sm_90a")]
    gc.collect()
    assert [each() for each in references] == [None] * 10


def test_the_same_program_compiled_again_and_again_leaves_nothing():
    def objects_after(count):
        for _ in range(count):
            with gt.capture():
                gt.compile(stamp(1), out_idx=0, target="sim")()
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(20)
    assert objects_after(80) - before < 40


@pytest.mark.parametrize("enabled", [True, False])
def test_a_compile_leaves_the_collector_as_it_was(enabled):
    try:
        gc.enable() if enabled else gc.disable()
        gt.compile(stamp(1), target="sim:sm_80").get_kernel_source()
        assert gc.isenabled() == enabled
        with pytest.raises(KeyboardInterrupt), collector.paused():
            raise KeyboardInterrupt
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_compile_has_the_collector():
    with collector.paused():
        if not (child := os.fork()):
            os._exit(not gc.isenabled())
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_inherits_no_held_lock():
    locks = [expr._interning, source.PARSING, hooks._registering, getattr(ir.Kernel.buffers, "lock", nullcontext())]
    held, done = threading.Event(), threading.Event()

    def hold():
        with locks[0], locks[1], locks[2], locks[3]:
            held.set()
            done.wait()

    (thread := threading.Thread(target=hold)).start()
    held.wait()
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(5)
        with locks[0], locks[1], locks[2], getattr(ir.Kernel.buffers, "lock", nullcontext()):
            os._exit(0)
    done.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
