"""The IR as text that reads like Python. It shows every field, so equal text means an equal program."""

from __future__ import annotations

from dataclasses import MISSING, fields
from enum import Enum
from typing import Any

from glasstile.diagnostics import NOWHERE, Location
from glasstile.ir.buffer import Buffer, Scope
from glasstile.ir.dtypes import BOOL, FLOAT32, INT32
from glasstile.ir.expr import Address, Bounded, Const, Expr, Load, Op, Registers, Var
from glasstile.ir.program import Kernel, Program
from glasstile.ir.stmt import Body, Call, For, If, Let, LoopKind, Stmt, Store, While
from glasstile.ir.tile import Parallel, Region
from glasstile.ir.visit import bodies

_INFIX = {
    **{"lt": ("<", 3), "le": ("<=", 3), "eq": ("==", 3), "ne": ("!=", 3)},
    **{"or": ("|", 4), "xor": ("^", 5), "and": ("&", 6), "shl": ("<<", 7), "shr": (">>", 7)},
    **{"add": ("+", 8), "sub": ("-", 8), "mul": ("*", 9), "div": ("/", 9), "floordiv": ("//", 9), "floormod": ("%", 9)},
}
_LOGICAL = {"or": ("or", 1), "and": ("and", 2)}


class _Printer:
    """Names clash only when their scopes overlap, so a change in one place renames nothing elsewhere."""

    def __init__(self) -> None:
        self.names: dict[Var | Buffer, str] = {}
        self.taken: set[str] = set()
        self.lines: list[tuple[str, Location]] = []

    def name(self, named: Var | Buffer) -> str:
        if named not in self.names:
            stem = named.name
            if isinstance(named, Buffer) and named.physical:
                stem += ".flat" if named.dtype == named.root.dtype else f".{named.dtype}"
            name, count = stem, 1
            while name in self.taken:
                count += 1
                name = f"{stem}'{count}"
            self.names[named] = name
            self.taken.add(name)
        return self.names[named]

    def expr(self, expr: Expr, outer: int = 0) -> str:
        match expr:
            case Const(value):
                return repr(value) if expr.dtype in (INT32, FLOAT32, BOOL) else f"{expr.dtype}({value!r})"
            case Var():
                return self.name(expr)
            case Load(buffer, indices) | Address(buffer, indices):
                return f"{'&' * isinstance(expr, Address)}{self.name(buffer)}[{self.items(indices)}]"
            case Registers(buffer, base, offsets):
                return f"{self.name(buffer)}[{self.expr(base, 8)} + {list(offsets)}]"
            case Bounded(index, buffer, dim):
                return f"bounded({self.expr(index)}, {buffer.shape[dim]})"
            case Op("cast", (value,)):
                return f"{expr.dtype}({self.expr(value)})"
            case Op("bitcast", (value,)):
                return f"bitcast({self.expr(value)}, {expr.dtype})"
            case Op(name, (a, b)) if name in _INFIX:
                symbol, level = _LOGICAL[name] if expr.dtype == BOOL and name in _LOGICAL else _INFIX[name]
                text = f"{self.expr(a, level + (level == 3))} {symbol} {self.expr(b, level + 1)}"
                return f"({text})" if level < outer else text
        assert isinstance(expr, Op)
        return f"{expr.name}({self.items(expr.args)})"

    def items(self, values: Any) -> str:
        return ", ".join(map(self.value, values))

    def value(self, value: Any) -> str:
        if isinstance(value, Expr):
            return self.expr(value)
        if isinstance(value, Buffer):
            return self.name(value)
        if isinstance(value, Region):
            if value.is_whole:
                return self.name(value.buffer)
            spans = (self.value(o) + (f" :+ {self.value(e)}" * (e != 1)) for o, e in zip(value.origin, value.extents))
            return f"{self.name(value.buffer)}[{', '.join(spans)}]"
        if type(value) is tuple:
            return f"({self.items(value)})"
        return repr(value) if type(value) is str else str(value.value if isinstance(value, Enum) else value)

    def arguments(self, node: Any, skip: tuple[str, ...] = ()) -> list[str]:
        """The fields without a default by position, and by name those that differ from theirs."""
        shown = []
        for each in fields(node):
            value = getattr(node, each.name)
            if each.name in ("loc", "body", *skip) or (each.default is not MISSING and value == each.default):
                continue
            shown.append(self.value(value) if each.default is MISSING else f"{each.name}={self.value(value)}")
        return shown

    def declaration(self, var: Var) -> str:
        return self.name(var) if var.dtype == INT32 else f"{self.name(var)}: {var.dtype}"

    def buffer(self, buffer: Buffer) -> str:
        details = "".join(f", {each}" for each in self.arguments(buffer, ("name", "dtype", "shape", "scope", "holds")))
        return f"{self.name(buffer)}: {buffer.scope.value}({buffer.dtype}[{self.items(buffer.shape)}]{details})"

    def header(self, stmt: Stmt) -> str:
        match stmt:
            case Let(var, value):
                return f"{self.declaration(var)} = {self.expr(value)}"
            case Store(buffer, indices, value):
                return f"{self.name(buffer)}[{self.items(indices)}] = {self.expr(value)}"
            case If(condition) | While(condition):
                return f"{type(stmt).__name__.lower()} {self.expr(condition)}"
            case For(var, extent, _, kind, stages):
                function = "range" if kind is LoopKind.SERIAL else kind.value
                function = "blocks" if stmt.over_blocks else function
                pins = [(each.stage, each.order, len(each.lines)) for each in stmt.pins]
                details = f", {stages=}" * (bool(stages) or stmt.asked) + f", {pins=}" * bool(pins)
                details += f", unroll={stmt.unroll}" * (stmt.unroll is not None)
                details += f", factor={stmt.factor}" * (stmt.factor > 1)
                return f"for {self.declaration(var)} in {function}({self.expr(extent)}{details})"
            case Parallel(variables, extents):
                details = "".join(f", {each}" for each in self.arguments(stmt, ("vars", "extents")))
                return f"for {', '.join(map(self.declaration, variables))} in parallel({self.items(extents)}{details})"
            case Call(instruction, inputs, outputs):
                results = ", ".join(self.declaration(o) if isinstance(o, Var) else self.expr(o) for o in outputs)
                return f"{results}{' = ' * bool(results)}{instruction}({self.items(inputs)})"
        function = "".join(f"_{c.lower()}" if c.isupper() else c for c in type(stmt).__name__)[1:]
        return f"{function}({', '.join(self.arguments(stmt))})"

    def emit(self, depth: int, text: str, loc: Location) -> None:
        self.lines.append(("  " * depth + text, loc))

    def body(self, body: Body, depth: int) -> None:
        for stmt in body:
            nested = bodies(stmt)
            known = len(self.names)
            self.emit(depth, self.header(stmt) + ":" * bool(nested), stmt.loc)
            for position, inner in enumerate(nested):
                if position and inner:
                    self.emit(depth, "else:", stmt.loc)
                self.body(inner, depth + 1)
            if nested:
                self.taken -= {name for named, name in list(self.names.items())[known:] if isinstance(named, Var)}

    def kernel(self, kernel: Kernel) -> None:
        outside = set(self.taken)
        details = self.arguments(kernel, ("name", "grid", "threads", "tensor_maps", "schedule"))
        details = [f"grid={self.value(kernel.grid)}", f"threads={kernel.threads}", *details]
        self.emit(1, f"kernel {kernel.name}({', '.join(details)}):", kernel.loc)
        for each in kernel.tensor_maps:
            self.emit(2, f"{self.name(each.var)} = tensor_map({', '.join(self.arguments(each, ('var',)))})", kernel.loc)
        for buffer in kernel.buffers:
            if (buffer.scope is not Scope.GLOBAL or buffer.base) and not buffer.physical:
                self.emit(2, self.buffer(buffer), buffer.loc)
        self.body(kernel.body, 2)
        self.taken = outside


def program_lines(program: Program) -> list[tuple[str, Location]]:
    """Each line of the text, with the Python line that it came from."""
    printer = _Printer()
    printer.emit(0, f"def {program.name}(", program.loc)
    for param in program.params:
        text = printer.buffer(param) if isinstance(param, Buffer) else f"{printer.name(param)}: {param.dtype}"
        printer.emit(2, f"{text},", program.loc)
    printer.emit(0, f"){f' -> {program.outputs}' * bool(program.outputs)}:", program.loc)
    for size in program.sizes:
        printer.emit(1, f"{printer.name(size)}: dynamic({size.dtype})", NOWHERE)
    for buffer in program.scratch:
        printer.emit(1, printer.buffer(buffer), buffer.loc)
    for kernel in program.kernels:
        printer.kernel(kernel)
    return printer.lines


def format_program(program: Program) -> str:
    return "".join(f"{text}\n" for text, _ in program_lines(program))


def format_body(body: Body) -> str:
    printer = _Printer()
    printer.body(body, 0)
    return "\n".join(text for text, _ in printer.lines)


def format_expr(expr: Expr) -> str:
    return _Printer().expr(expr)
