"""When a load happens: where Python evaluated it, however long the value is kept before a statement uses it.

`A[i]` emits nothing, so that it can also be the target of a store or the origin of a copy. It only notes the moment.
If memory may have changed by the time that its value is used, the load is put back at that moment:

    old = {"first": v[0]}           first = v[0]        <- inserted when the last line is traced
    T.clear(v)                ->    v[:] = 0
    B[t] = old["first"]             B[t] = first
"""

from __future__ import annotations

from collections.abc import Callable

from glasstile import ir
from glasstile.diagnostics import CompileError
from glasstile.language.tracer.tracing import Block, Kind, Tracer, active, here, storage_of


class Moment:
    """A place between two statements of the function that is being traced: now, or just `before` an open block."""

    __slots__ = ("block", "clock", "launches", "position", "saved", "tracer")

    def __init__(self, tracer: Tracer, before: Block | None = None) -> None:
        self.tracer, self.launches = tracer, len(tracer.kernels)
        self.clock = tracer.clock if before is None else before.opened - 1
        self.block = (before and before.parent) or tracer.block
        self.position = len(self.block.body)
        self.saved: dict[ir.Expr, ir.Var] = {}

    def is_overwritten(self, expr: ir.Expr) -> bool:
        """Whether a statement since this moment may have changed what `expr` reads."""
        return any(self.tracer.written.get(storage_of(buffer), -1) > self.clock for buffer in expr.buffers)

    def _is_outside_a_loop(self) -> bool:
        """Whether a loop has been opened since. The rest of its body is not traced yet, and may write anything."""
        return any(block.opened > self.clock and block.is_loop for block in self.tracer.block.outwards())

    def value_of(self, expr: ir.Expr) -> ir.Expr:
        """Return an expression that has, in the next statement, the value that `expr` had at this moment."""
        tracer = self.tracer
        if not expr.buffers or tracer.clock == self.clock or tracer.launch is None:
            return expr
        if isinstance(expr, ir.Address):  # instructions need to see which buffer it points into
            return expr.with_args(tuple(map(self.value_of, expr.args)))
        if expr in self.saved and self.saved[expr] in tracer.visible:
            return self.saved[expr]
        if not (self.is_overwritten(expr) or self._is_outside_a_loop()) or not ir.loads(expr):
            return expr
        var = self.saved[expr] = ir.Var(ir.loads(expr)[-1].buffer.name + "_before", expr.dtype)
        tracer.insert(*self._place(expr), ir.Let(var, expr, loc=here()))
        return var

    def _place(self, expr: ir.Expr | None) -> tuple[Block, int]:
        """Return the block and position of this moment. For one outside any kernel, that is the open one's start."""
        tracer = self.tracer
        kernel = next(block for block in tracer.block.outwards() if block.kind is Kind.KERNEL)
        if not any(block.kind is Kind.KERNEL for block in self.block.outwards()):
            written = {root for each in tracer.kernels[self.launches :] for root in ir.roots_written(*each.body)}
            if expr is not None and written.isdisjoint(buffer.root for buffer in expr.buffers):
                return kernel, 0
            message = "this value was read before an earlier launch that overwrites it"
            raise CompileError("scope", message, here(), fix="copy it to a `T.alloc_global` first")
        if not self.block.is_open:
            message = f"this value was read in a {self.block.kind.value}, and is used outside the block that read it"
            raise CompileError("scope", message, here(), self.block.loc, fix="keep the value in a `T.alloc_var`")
        return self.block, self.position

    def emitting(self, load: Callable[[], ir.Expr]) -> ir.Expr:
        """Call `load`, whose statements read memory at an unknown address, and put those at this moment."""
        tracer = self.tracer
        start, moves = len(tracer.block.body), tracer.clock != self.clock
        result = load()
        if moves and any(block.kind is Kind.KERNEL for block in self.block.outwards()):
            place, moved = self._place(None), tracer.block.body[start:]
            if place != (tracer.block, start):
                del tracer.block.body[start:]
                for stmt in moved:
                    tracer.block.bound = [var for var in tracer.block.bound if var not in stmt.defines()]
                    tracer.insert(*place, stmt)
        return result


def now() -> Moment | None:
    """Return the present moment, or `None` if no function is being traced."""
    tracer = active()
    return None if tracer is None else Moment(tracer)


def at(moment: Moment | None, expr: ir.Expr) -> ir.Expr:
    """Return the value that `expr` had at `moment`."""
    return expr if moment is None else moment.value_of(expr)
