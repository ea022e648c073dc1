"""Shared memory over time: the statements that touch it, in program order, and the bytes that each buffer holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from glasstile import ir
from glasstile.tools.inspect.report.places import Places

_LETTERS = {ir.Mode.READ: "r", ir.Mode.WRITE: "w", ir.Mode.ATOMIC: "rw"}


class _Accesses:
    def __init__(self, kernel: ir.Kernel, places: Places) -> None:
        self._places = places
        self._uses: dict[ir.Buffer, dict[int, str]] = {}  # by step
        self._last: dict[ir.Buffer, int] = {}
        self._may_join = False  # neighbouring statements of one Python line are one step
        self.steps: list[dict[str, Any]] = []
        self.spans: list[dict[str, Any]] = []
        self._body(kernel.body)

    def _body(self, body: ir.Body) -> None:
        for stmt in body:
            if isinstance(stmt, ir.Barrier) and stmt.wait and (stmt.between or not stmt.reason):
                self.steps.append({"place": self._places.number(stmt.loc), "barrier": stmt.reason or "a barrier"})
                self._may_join = False
            elif isinstance(stmt, ir.Parallel) or (isinstance(stmt, ir.For) and stmt.kind is not ir.LoopKind.SERIAL):
                for inner in ir.walk((stmt,)):
                    self._touch(inner)
            else:
                self._touch(stmt)
                self._nested(stmt)

    def _touch(self, stmt: ir.Stmt) -> None:
        for effect in ir.own_effects(stmt):
            root, place = effect.buffer.root, self._places.number(stmt.loc)
            if root.scope is not ir.Scope.SHARED or root.arrivals:
                continue
            if isinstance(stmt, ir.WaitGemm):  # the product's read lasts until here, and is drawn where it began
                self._last[root] = len(self.steps) - 1
                continue
            if not self._may_join or self.steps[-1]["place"] != place:
                self.steps.append({"place": place})
            self._may_join = True
            step = self._last[root] = len(self.steps) - 1
            uses = self._uses.setdefault(root, {})
            uses[step] = "".join(sorted({*uses.get(step, ""), *_LETTERS[effect.mode]}))

    def _nested(self, stmt: ir.Stmt) -> None:
        is_span = isinstance(stmt, ir.Role | ir.For | ir.While)
        first = len(self.steps)
        self._may_join &= not is_span
        for inner in ir.bodies(stmt):
            self._body(inner)
        last = len(self.steps) - 1
        if not is_span or last < first:
            return
        self._may_join = False
        if isinstance(stmt, ir.Role):
            threads = (
                f"thread {stmt.first}" if stmt.count == 1 else f"threads {stmt.first}-{stmt.first + stmt.count - 1}"
            )
            kind, label = "role", "producer, " * stmt.producer + threads
        else:
            kind, label = "loop", f"loop over {stmt.var.name}" if isinstance(stmt, ir.For) else "while"
            for root, uses in self._uses.items():  # what a loop finds there, it needs to its end
                if min(uses) < first <= self._last[root]:
                    self._last[root] = last
        span = {"kind": kind, "label": label, "first": first, "last": last, "place": self._places.number(stmt.loc)}
        if not any(
            (each["kind"], each["first"], each["last"]) == (kind, first, last) == ("role", first, last)
            for each in self.spans
        ):
            self.spans.append(span)

    def buffer(self, root: ir.Buffer) -> dict[str, Any]:
        """Describe a buffer's bytes and uses.

        An mbarrier, or a buffer that is known only by its address, is drawn from the first step to the last.
        """
        uses = self._uses.get(root, {})
        return {
            "name": root.name,
            "type": f"{root.dtype}{list(root.shape)}",
            "startBytes": root.offset_bytes,
            "bytes": root.size_bytes,
            "mbarrier": bool(root.arrivals),
            "first": min(uses, default=0),
            "last": self._last.get(root, max(len(self.steps) - 1, 0)),
            "uses": list(uses.items()),
            "place": self._places.number(root.loc),
        }


def shared_map(history: Sequence[ir.Kernel], places: Places) -> dict[str, Any] | None:
    """Return one launch's map, from the last stage at which buffers are placed and statements are still the user's."""
    placed = [each for each in history if each.shared_bytes is not None]
    if not placed:
        return None
    kernel = ([each for each in placed if not each.per_thread] or placed)[-1]
    accesses = _Accesses(kernel, places)
    roots = [each for each in kernel.buffers if each.offset_bytes is not None and each.base is None]
    buffers = [accesses.buffer(root) for root in sorted(roots, key=lambda each: each.offset_bytes or 0)]
    return {"bytes": kernel.shared_bytes, "steps": accesses.steps, "spans": accesses.spans, "buffers": buffers}
