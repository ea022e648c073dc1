"""The rules that every program obeys between passes. Breaking one is a fault of the compiler or of a user's pass."""

from __future__ import annotations

from glasstile.diagnostics import CompileError
from glasstile.ir.buffer import Scope
from glasstile.ir.dtypes import BOOL
from glasstile.ir.expr import BLOCK, GRID_BLOCKS, SM_COUNT, THREAD, WARP_SIZE, Var
from glasstile.ir.program import Kernel, Program
from glasstile.ir.stmt import Body, Break, Continue, For, If, Let, Move, Stmt, Store, While
from glasstile.ir.tile import Copy, Fill, Gemm, Parallel, Role, TileOp
from glasstile.ir.visit import bodies, expressions, loop_vars, own_effects


class InvalidIR(CompileError):
    def __init__(self, problem: str, stmt: Stmt) -> None:
        super().__init__("invalid_ir", problem, stmt.loc, notes=[repr(stmt).partition("\n")[0]])

    def __reduce__(self) -> tuple[object, ...]:
        return CompileError, (self.kind, self.message), self.__dict__


def _problem(stmt: Stmt) -> str | None:
    for effect in own_effects(stmt):
        if effect.origin is not None:
            if len(effect.origin) != len(effect.buffer.shape):
                return f"`{effect.buffer.name}` is indexed with the wrong rank"
            if not all(index.dtype.is_integer for index in effect.origin):
                return f"an index of `{effect.buffer.name}` is not an integer"
    match stmt:
        case Let(var, value) if var.dtype != value.dtype:
            return f"a {value.dtype} is bound to a {var.dtype} variable"
        case Store(buffer, _, value) if buffer.dtype != value.dtype:
            return f"a {value.dtype} is stored to a {buffer.dtype} buffer"
        case Fill(dst, value) if dst.buffer.dtype != value.dtype:
            return f"a {value.dtype} fills a {dst.buffer.dtype} buffer"
        case If(condition) | While(condition) if condition.dtype != BOOL:
            return "a condition is not a bool"
        case Copy(src, dst) if src.shape != dst.shape and not stmt.unpacks:
            return "the two sides of a copy differ in shape"
        case Move(dst, src, count) if dst.buffer.dtype != src.buffer.dtype or count * dst.buffer.dtype.bytes not in (
            2,
            4,
            8,
            16,
        ):
            return "a vector access has mixed types or an impossible size"
        case Gemm(b=b) if b.extents[-2:][:: 1 if stmt.transpose_b else -1] != (stmt.mnk[1] // stmt.blocks, stmt.mnk[2]):
            return "the operands of a product do not fit"
    return None


def _verify_body(body: Body, kernel: Kernel, visible: set[Var], in_loop: bool, in_parallel: bool) -> None:
    visible = set(visible)
    for stmt in body:
        binds = {*stmt.defines(), *loop_vars(stmt)}
        if binds & visible:
            raise InvalidIR("a variable is bound again inside its own scope", stmt)
        for expr in expressions(stmt):
            if expr not in binds and not expr.vars <= visible:
                raise InvalidIR(f"`{next(iter(expr.vars - visible)).name}` is used outside its scope", stmt)
        if isinstance(stmt, TileOp | Role) and (in_parallel or kernel.per_thread):
            raise InvalidIR("a tile operation stands in per-thread code", stmt)
        if kernel.per_thread and any(effect.buffer.scope is Scope.FRAGMENT for effect in own_effects(stmt)):
            raise InvalidIR("a fragment is left in per-thread code", stmt)
        if isinstance(stmt, Break | Continue) and not in_loop:
            raise InvalidIR("there is no loop to leave", stmt)
        if problem := _problem(stmt):
            raise InvalidIR(problem, stmt)
        is_parallel = isinstance(stmt, Parallel)
        for nested in bodies(stmt):
            looping = isinstance(stmt, For | While) or (in_loop and not is_parallel)
            _verify_body(nested, kernel, visible | binds, looping, in_parallel or is_parallel)
        visible.update(stmt.defines())


def verify(program: Program) -> None:
    given = {param for param in program.params if isinstance(param, Var)}
    given |= {*program.sizes, *BLOCK, GRID_BLOCKS, THREAD, WARP_SIZE, SM_COUNT}
    for kernel in program.kernels:
        _verify_body(kernel.body, kernel, given | {each.var for each in kernel.tensor_maps}, False, False)
