"""Opens Python's debugger on a kernel's line, in a frame whose variables are the kernel's."""

from __future__ import annotations

import ast
import os
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from glasstile.sim.state import threadsets

if TYPE_CHECKING:
    from glasstile.sim.instructions.printing import Stop

# The second trip gives the debugger a line to stop at, after the first has started it.
_STOP = "for __trip__ in (True, False): __trip__ and __breakpoint__()"


def _read_only(value: Any) -> Any:
    """The kernel would not see a change."""
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def open_debugger(stop: Stop) -> None:
    """Through `sys.breakpointhook`, so `PYTHONBREAKPOINT` chooses the debugger or turns breakpoints off."""
    if os.environ.get("PYTHONBREAKPOINT") == "0" and sys.breakpointhook is sys.__breakpointhook__:
        return
    tree = ast.increment_lineno(ast.parse(_STOP), max(stop.loc.line - 1, 0))
    code = compile(tree, stop.loc.file, "exec").replace(co_name=stop.kernel)
    names = {"np": np, **{name: _read_only(value) for name, value in stop.values.items()}}
    who = threadsets.describe(sum(1 << thread for thread in stop.threads.tolist()))
    print(f"breakpoint in block {stop.block}, {who}")
    exec(code, names | {"__breakpoint__": sys.breakpointhook, "__name__": stop.kernel})
