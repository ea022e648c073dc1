"""Runs passes in order. Dumps, diffs, timing and simulation all watch from outside, as observers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from glasstile import ir
from glasstile.arith import remembering
from glasstile.diagnostics import CompileError, Error
from glasstile.passes.context import Context, Pass

Observer = Callable[[str, ir.Program], None]


def check_order(passes: Sequence[Pass]) -> None:
    """Refuse a list in which a pass runs before one that it needs, or after one that it must precede."""
    done: set[str] = set()
    for each in passes:
        if missing := sorted(each.needs - done):
            message = f"the pass `{each.name}` needs `{missing[0]}`, which has not run by then"
            raise CompileError("pass_order", message, fix=f"place it after `{missing[0]}`")
        if early := sorted(each.before & done):
            message = f"the pass `{each.name}` must run before `{early[0]}`, which has run by then"
            raise CompileError("pass_order", message, fix=f"place it before `{early[0]}`")
        if each.name in done:
            raise CompileError("pass_order", f"two passes are named `{each.name}`", fix="rename one of them")
        done.add(each.name)


@remembering()
def run_passes(
    program: ir.Program, context: Context, passes: Sequence[Pass], observers: Sequence[Observer] = ()
) -> ir.Program:
    """Observers see `"traced"` and then each pass's result. The IR is verified wherever anyone can see it."""
    check_order(passes)
    for observer in observers:
        observer("traced", program)
    for each in passes:
        try:
            program = each.run(program, context)
            if observers or each is passes[-1]:
                ir.verify(program)
        except ir.InvalidIR as error:
            error.notes.append(f"found after the pass `{each.name}`")
            raise
        except Error as error:
            raise error.at(program.loc) from None
        for observer in observers:
            observer(each.name, program)
    return program
