"""The `order`, `stage` and `group` of `T.Pipelined`, which pin each statement of a loop to its place in a schedule."""

from __future__ import annotations

from typing import Any

from glasstile import ir
from glasstile.diagnostics import CompileError, Location
from glasstile.language.tracer.tracing import error
from glasstile.language.tracer.values import to_int


def _numbers(values: Any, what: str, least: int) -> list[int]:
    try:
        return [to_int(each, f"an entry of `{what}`", least=least) for each in values]
    except CompileError:
        raise
    except TypeError:
        raise error("type", f"`{what}` must be a list of integers") from None


class PinnedSchedule:
    """Entry `i` of `order` and of `stage` is for statement `i`, or with `group` for the statements `group[i]`."""

    def __init__(self, order: Any, stage: Any, group: Any) -> None:
        self.order, self.stage = _numbers(order or (), "order", -1), _numbers(stage or (), "stage", -1)
        self.groups = [_numbers(each, "group", 0) for each in group or ()]
        self.order = self.order or list(range(len(self.stage)))
        self.stage = self.stage or [0] * len(self.order)
        if len({len(self.order), len(self.stage), len(self.groups or self.order)}) > 1:
            raise error(
                "value", "`order`, `stage` and `group` differ in length", "give each the same number of entries"
            )

    @property
    def stages(self) -> int:
        """The stages that the pins span. A load whose stage is left open needs two to start early."""
        return max(max(self.stage) + 1, 1 + (-1 in self.stage))

    def pins(self, body: ir.Body, loop: Location) -> tuple[ir.Pin, ...]:
        """Named values, such as `row = k * 64`, need no entry. They may have one, if all of them do.

        Groups that do not fit the loop give a pin without lines, which the scheduler declines with a remark: their
        numbers count what TileLang makes of the statements, and that differs between its releases.
        """
        groups = self.groups or [[position] for position in range(len(self.order))]
        count = max((position + 1 for group in groups for position in group), default=0)
        statements = [stmt for stmt in body if not isinstance(stmt, ir.Let)]
        statements = list(body) if len(body) == count else statements
        if sorted(position for group in groups for position in group) != list(range(len(statements))):
            if self.groups:
                return (ir.Pin(-1, -1, (), 0),)
            lines = ", ".join(str(stmt.loc.line) for stmt in statements)
            message = f"the schedule is for {count} statements, and the loop has {len(statements)}, on lines {lines}"
            fix = "give each statement one entry, or leave out `order` and `stage`"
            raise CompileError("schedule", message, loop, fix=fix)
        pins = []
        for group, stage, order in zip(groups, self.stage, self.order):
            inside = list(ir.walk(statements[position] for position in group))
            operations = sum(isinstance(stmt, ir.Copy | ir.Gemm) for stmt in inside)
            pins.append((min(group, default=0), ir.Pin(stage, order, tuple(stmt.loc for stmt in inside), operations)))
        return tuple(pin for _, pin in sorted(pins, key=lambda each: each[0]))
