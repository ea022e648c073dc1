"""A child that is forked while another thread compiles can compile too."""

import itertools
import os
import signal
import threading
import time

import glasstile as gt
import glasstile.language as T


def make(c):
    @T.prim_func
    def kernel(A: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                A[i] = A[i] + c

    return kernel


def fork_and_compile(target):
    time.sleep(0.003)
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            gt.compile(make(0.25), target=target)
        finally:
            os._exit(0)
    return child


def check(target):
    done, forking = threading.Event(), threading.Event()

    def compile_on():
        for c in itertools.takewhile(lambda _: forking.wait() and not done.is_set(), itertools.count()):
            gt.compile(make(c + 0.5), target=target)

    gt.compile(make(1.0), target=target)
    thread = threading.Thread(target=compile_on)
    thread.start()
    try:
        for _ in range(10):
            forking.set()
            children = [fork_and_compile(target) for _ in range(10)]
            forking.clear()  # the thread need not compile while the children are waited for
            assert not any([os.waitpid(child, 0)[1] for child in children]), "a child hung"
    finally:
        done.set()
        forking.set()
        thread.join()
