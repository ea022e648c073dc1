"""Programmatic dependent launch (PTX ISA, "griddepcontrol"): a launch starts before the one ahead of it has ended."""

from __future__ import annotations

from glasstile import ir
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.machine import Asm


class LaunchControl(Asm):
    """Either does nothing where launches do not overlap."""

    needs = "sm_90"
    orders = True
    constraints: tuple[str, ...] = ()


@frozen
class WaitForLaunch(LaunchControl):
    """This thread waits until the launch before has ended, and its stores are visible."""

    name = "griddepcontrol.wait"
    text = "griddepcontrol.wait;"


@frozen
class TriggerLaunch(LaunchControl):
    """The next launch may start once every block has come here or ended. That says nothing of this one's stores."""

    name = "griddepcontrol.launch_dependents"
    text = "griddepcontrol.launch_dependents;"


def waits(*body: ir.Stmt) -> bool:
    return any(ir.is_call(stmt, WaitForLaunch) for stmt in ir.walk(body))


def is_dependent(kernel: ir.Kernel) -> bool:
    """Whether it is launched with the attribute that lets it start early. A cooperative launch never is."""
    return waits(*kernel.body) and not kernel.cooperative
