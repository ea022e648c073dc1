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


def check(target):
    done = threading.Event()

    def compile_on():
        for c in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            gt.compile(make(c + 0.5), target=target)

    gt.compile(make(1.0), target=target)
    thread = threading.Thread(target=compile_on)
    thread.start()
    try:
        for attempt in range(100):
            time.sleep(0.003)
            if not (child := os.fork()):
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(30)
                    gt.compile(make(0.25), target=target)
                finally:
                    os._exit(0)
            assert os.waitpid(child, 0)[1] == 0, f"child {attempt} hung"
    finally:
        done.set()
        thread.join()
