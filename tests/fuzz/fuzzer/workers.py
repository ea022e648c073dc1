"""Processes that run one job at a time, and can be replaced when a kernel crashes them or hangs."""

import contextlib
import gc
import multiprocessing
import signal
import time

_START_SECONDS = 600


def _serve(pipe, prepare, arguments):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    run = prepare(*arguments)
    gc.freeze()
    gc.set_threshold(50_000)
    pipe.send(None)
    with contextlib.suppress(EOFError):  # the run is over
        while True:
            pipe.send(run(pipe.recv()))


class Worker:
    """In the new process, `prepare(*arguments)` gives the function that runs a job. The first answer is None."""

    def __init__(self, prepare, *arguments):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, prepare, arguments), daemon=True)
        self.process.start()
        theirs.close()
        self.job, self.deadline = None, time.monotonic() + _START_SECONDS

    def give(self, job, seconds):
        self.job, self.deadline = job, time.monotonic() + seconds
        self.pipe.send(job)

    def is_due(self, ready):
        """Whether it has an answer among the `ready` pipes, or is out of time."""
        return bool(self.deadline) and (self.pipe in ready or self.deadline < time.monotonic())

    def answer(self):
        """What it sent, or how it was lost: "hang" or "crash". It is idle afterwards, and so has no deadline."""
        self.deadline = None
        try:
            return self.pipe.recv() if self.pipe.poll() else "hang"
        except (EOFError, OSError):
            return "crash"
