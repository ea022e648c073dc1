"""A process that tries candidates, so that one which faults, crashes or hangs takes nothing else with it.

A fault on a GPU ruins its process for good, and a kernel that hangs can only be stopped by ending the process. It is
started afresh, not forked, since CUDA does not survive a fork, and it does not run the user's script again.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from glasstile.autotuner.trial import Bench, Job, Outcome, attempt

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_SHOWN_BYTES = 2000  # of what a process wrote before it died
_READY = b"\n"


class Worker:
    """Starts its process when first needed, and again after each failure. One thread at a time may `ask`."""

    def __init__(self, variables: Mapping[str, str] | None = None) -> None:
        self._variables = {"OPENBLAS_NUM_THREADS": "1", "GLASSTILE_DUMP": "", **(variables or {})}
        self._process: subprocess.Popen[bytes] | None = None
        self._owned = ExitStack()
        self._held_bench = ""
        self._is_retired = False

    def _start(self) -> subprocess.Popen[bytes]:
        self._log = self._owned.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | self._variables,
            start_new_session=True,
        )
        assert self._process.stdout
        self._process.stdout.read(len(_READY))  # so that starting is not held against a candidate's time
        return self._owned.enter_context(self._process)

    def ask(self, job: Job, bench: Bench | None, timeout_s: float) -> Outcome:
        process = self._process or self._start()
        assert process.stdin and process.stdout
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            _kill(process)

        timer = threading.Timer(0 if self._is_retired else timeout_s, expire)
        timer.start()
        try:
            sent = bench.token if bench and bench.token == self._held_bench else bench
            pickle.dump((job, sent), process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            self._held_bench = bench.token if bench else self._held_bench
            outcome = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            outcome = self._death(process)
            if expired.is_set():
                outcome = Outcome("timeout", f"it was stopped after {timeout_s:g} s")
        finally:
            timer.cancel()
        if expired.is_set() or outcome.status == "crashed" or (outcome.status == "fault" and not job.site.is_simulator):
            self.close()
        return outcome

    def _death(self, process: subprocess.Popen[bytes]) -> Outcome:
        code = process.wait()
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - _SHOWN_BYTES, 0))
        how = f"was ended by a signal: {signal.strsignal(-code)}" if code < 0 else f"exited with the status {code}"
        return Outcome("crashed", f"its process {how}\n{self._log.read().decode(errors='replace')}".strip())

    def retire(self) -> None:
        """From any thread: have the present `ask`, and every later one, return at once."""
        self._is_retired = True
        if process := self._process:
            _kill(process)

    def close(self) -> None:
        if self._process:
            _kill(self._process)
            with suppress(OSError):  # what was left unsent
                self._owned.close()
            self._process, self._held_bench = None, ""


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Kill a worker, and the processes that the simulator forked from it."""
    if process.returncode is None:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()


def _end_with_parent(parent: int) -> None:
    if sys.platform == "win32":  # there a process keeps its parent's number for ever
        import _winapi

        _winapi.WaitForSingleObject(_winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent), _winapi.INFINITE)
    else:
        while os.getppid() == parent:
            time.sleep(0.5)
    os._exit(1)


def serve() -> None:
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a candidate prints must stay out of the replies
    replies.write(_READY)
    held: Any = None
    while True:
        replies.flush()
        try:
            job, bench = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        held = bench if isinstance(bench, Bench) else held
        pickle.dump(attempt(job, held if bench else None), replies, pickle.HIGHEST_PROTOCOL)
