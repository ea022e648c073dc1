"""The last step for prints and assertions: the log becomes an argument, and a thread whose assertion fails stops.

A trap would end the device's context, and with it the log. So a thread that fails returns where no other can be left
waiting for it, and otherwise goes on to the end.
"""

from __future__ import annotations

from dataclasses import replace

from glasstile import ir
from glasstile.analysis.blocks import depends_on_block_order
from glasstile.diagnostics import remark
from glasstile.isa.records import LOG, LogFormat, record_of
from glasstile.passes.context import Context, program_pass


def _fails(stmt: ir.Stmt) -> bool:
    return (record := record_of(stmt)) is not None and record.site.is_assertion


def _needs_company(stmt: ir.Stmt) -> bool:
    """Whether others would wait here for a thread that has returned."""
    if isinstance(stmt, ir.Call):
        return stmt.instruction.warp_wide or stmt.instruction.orders
    return isinstance(stmt, ir.GridBarrier) or (isinstance(stmt, ir.Barrier) and stmt.count is not None)


def _kept_inside(body: ir.Body, is_sound: ir.Expr) -> ir.Body:
    """An assertion often stands guard over an index, which threads that go on must not use to leave their memory.

    The simulator still checks the indices of a thread that has not failed.
    """

    def rule(expr: ir.Expr) -> ir.Expr:
        if not isinstance(expr, ir.Bounded) or not isinstance(extent := expr.buffer.shape[expr.dim], int):
            return expr
        return ir.select((ir.select(is_sound, expr, expr.index) >= 0) & (expr.index < extent), expr.index, 0)

    return ir.map_exprs(body, rule)


def _with_sequels(kernel: ir.Kernel) -> ir.Body:
    if not depends_on_block_order(kernel) and not any(map(_needs_company, ir.walk(kernel.body))):
        body = _kept_inside(kernel.body, ir.TRUE)
        return ir.rewrite(body, lambda stmt: (stmt, ir.Return(loc=stmt.loc)) if _fails(stmt) else stmt)
    sound = ir.Buffer("sound", ir.BOOL, (), ir.Scope.LOCAL, loc=kernel.loc)
    body = _kept_inside(kernel.body, ir.Load(sound))

    def rule(stmt: ir.Stmt) -> ir.Stmt:
        if _fails(stmt):
            return ir.If(ir.Load(sound), (stmt, ir.Store(sound, (), ir.FALSE, loc=stmt.loc)), loc=stmt.loc)
        if isinstance(stmt, ir.For) and stmt.over_blocks:
            return replace(stmt, body=(ir.Store(sound, (), ir.TRUE, loc=stmt.loc), *stmt.body))
        if isinstance(stmt, ir.While) and not any(
            _needs_company(each) or isinstance(each, ir.Barrier | ir.Atomic) for each in ir.walk(stmt.body)
        ):
            return replace(stmt, condition=ir.Load(sound) & stmt.condition)
        return stmt

    return ir.Store(sound, (), ir.TRUE, loc=kernel.loc), *ir.rewrite(body, rule)


@program_pass(needs={"lower_prints", "clean_up"})
def attach_log(program: ir.Program, context: Context) -> ir.Program:
    """Pass the log of prints and assertions as an argument, and stop a thread whose assertion fails."""
    if (found := LogFormat.of(program)) is None:
        return program
    width = found.width
    message = "on a GPU each call waits for the kernel to end, to read what it printed or asserted"
    remark("log", "print-log", message, found.sites[0].loc, slow=True)
    log = ir.Address(replace(LOG, base=LOG, physical=True), (ir.ZERO,))

    def attach(stmt: ir.Stmt) -> ir.Stmt:
        if (record := record_of(stmt)) is None:
            return stmt
        assert isinstance(stmt, ir.Call)
        return replace(stmt, instruction=replace(record, width=width), inputs=(log, *stmt.inputs))

    def attached(kernel: ir.Kernel) -> ir.Kernel:
        body = _with_sequels(kernel) if any(map(_fails, ir.walk(kernel.body))) else kernel.body
        return replace(kernel, body=ir.rewrite(body, attach))

    return replace(program, kernels=tuple(map(attached, program.kernels)), scratch=(*program.scratch, LOG))
