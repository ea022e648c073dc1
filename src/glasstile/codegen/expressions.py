"""Whole expressions, and the lines of C that they are written into."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from glasstile import ir
from glasstile.codegen.dialect import Dialect
from glasstile.codegen.library import TYPES
from glasstile.codegen.names import Names
from glasstile.codegen.operators import PREFIX, SUM, Code, Operators, c_cast, constant, infix, polynomial
from glasstile.diagnostics import NOWHERE, Location
from glasstile.diagnostics.line_directives import file_literal

# An expression is a graph. Beyond this size as a tree its parts get names, so that neither the text nor any stack
# grows out of bounds.
INLINE_NODES = 96


def _lazy_operands(expr: ir.Expr) -> tuple[ir.Expr, ...]:
    """The operands that are evaluated only for some values of the first."""
    if isinstance(expr, ir.Op) and (expr.name == "select" or (expr.name in ("and", "or") and expr.dtype == ir.BOOL)):
        return expr.args[1:]
    return ()


def _may_fault(expr: ir.Expr) -> bool:
    if isinstance(expr, ir.Load):
        return bool(expr.indices)
    return isinstance(expr, ir.Op) and expr.name in ("udiv", "urem") and not isinstance(expr.args[1], ir.Const)


def _is_polynomial(expr: ir.Expr) -> bool:
    return isinstance(expr, ir.Op) and expr.name in ir.POLYNOMIAL


def _wrapped_throughout(expr: ir.Expr) -> ir.Expr:
    """Each step of a `wrapped` sum of products with its own mark, so that any may be given a name."""
    return ir.wrapped(expr.with_args(tuple(map(_wrapped_throughout, expr.args)))) if _is_polynomial(expr) else expr


class ExpressionPrinter:
    """`code` may first write statements, so call it before writing the line that holds its result."""

    def __init__(self, dialect: Dialect, names: Names) -> None:
        self.dialect = dialect
        self.names = names
        self.operators = Operators(dialect)
        self.lines: list[str] = []
        self.loc: Location = NOWHERE
        self.storage: dict[ir.Buffer, str] = {}  # the name of each root
        self.variables: dict[ir.Var, str] = {}
        self._indent = ""
        self._file: str | None = None
        self._printed: dict[ir.Expr, Code] = {}

    def line(self, text: str) -> None:
        """Each line has its own directive, since the count runs on."""
        if self.loc != NOWHERE:
            file = "" if self.loc.file == self._file else f" {file_literal(self.loc.file)}"
            self.lines.append(f"#line {max(self.loc.line, 1)}{file}")
            self._file = self.loc.file
        self.lines.append(self._indent + text)

    def unlocated(self, text: str) -> None:
        self.lines.append(self._indent + text)

    @contextmanager
    def indented(self) -> Iterator[None]:
        outer = self._indent
        self._indent += "  "
        self.names.open_block()
        yield
        self.names.close_block()
        self._indent = outer

    def bind(self, var: ir.Var) -> str:
        """Name a variable until the end of the current block."""
        name = self.names.claim(var.name)
        if self.variables.get(var, name) != name:
            self._printed.clear()
        self.variables[var] = name
        return name

    def temporary(self, dtype: ir.DType, value: str | None = None) -> ir.Var:
        var = ir.Var("gt_t", dtype)
        name = self.variables[var] = self.names.claim_own(var.name)
        self.line(f"{TYPES[dtype]} {name};" if value is None else f"{TYPES[dtype]} {name} = {value};")
        return var

    def text(self, expr: ir.Expr | int) -> str:
        return self.code(ir.as_expr(expr)).text

    def code(self, expr: ir.Expr) -> Code:
        return self._code(self.shortened(expr))

    def shortened(self, expr: ir.Expr) -> ir.Expr:
        """An expression of the same value that is small enough to print, over temporaries that this declares."""
        if expr.size <= INLINE_NODES:
            return expr

        def spread(node: ir.Expr) -> ir.Expr:
            return _wrapped_throughout(node.args[0]) if isinstance(node, ir.Op) and node.name == "wrapped" else node

        return self._shorten(ir.rewrite_expr(expr, spread), {})

    def _shorten(self, root: ir.Expr, done: dict[ir.Expr, ir.Expr]) -> ir.Expr:
        risky: set[ir.Expr] = set()
        nodes = ir.subexpressions(root, within=lambda each: each not in done)
        for node in nodes:
            if _may_fault(node) or not risky.isdisjoint(node.args):
                risky.add(node)
        marked = {node.args[0] for node in nodes if isinstance(node, ir.Op) and node.name == "wrapped"}
        stack = [root]
        while stack:
            node = stack[-1]
            if node in done or node.size <= INLINE_NODES // 2:
                stack.pop()
                continue
            guarded = not risky.isdisjoint(_lazy_operands(node))
            eager = node.args[:1] if guarded else node.args
            if waiting := [arg for arg in eager if arg.size > INLINE_NODES // 2 and arg not in done]:
                stack.extend(reversed(waiting))
            elif guarded:
                done[node] = self._branch(node, done)
            else:
                short = node.with_args(tuple(done.get(arg, arg) for arg in node.args))
                keep = (
                    node is root or short.size <= INLINE_NODES // 2 or isinstance(node, ir.Registers) or node in marked
                )
                done[node] = short if keep else self.temporary(node.dtype, self._code(short).text)
        return done.get(root, root)

    def _branch(self, node: ir.Expr, done: dict[ir.Expr, ir.Expr]) -> ir.Var:
        """A lazy operator as an `if`, so that the temporaries of the side not chosen are not computed."""
        assert isinstance(node, ir.Op)
        sides = {"select": node.args[1:], "and": (node.args[1], ir.FALSE), "or": (ir.TRUE, node.args[1])}[node.name]
        result = self.temporary(node.dtype)
        self.line(f"if ({self._code(done.get(node.args[0], node.args[0])).text}) {{")
        for side, closing in zip(sides, ("} else {", "}")):
            with self.indented():
                self.line(f"{self.variables[result]} = {self._code(self._shorten(side, dict(done))).text};")
            self.unlocated(closing)
        return result

    def _code(self, expr: ir.Expr) -> Code:
        code = self._printed.get(expr)
        if code is None:
            code = self._printed[expr] = self._print(expr)
        return code

    def _unsigned(self, expr: ir.Expr) -> Code:
        """A signed sum of products in the unsigned type, where overflow is defined. One such operand is enough."""
        if isinstance(expr, ir.Op) and expr.name == "wrapped":
            return self._unsigned(expr.args[0])
        if not isinstance(expr, ir.Op) or expr.name not in ir.POLYNOMIAL:
            return c_cast(self._code(expr), ir.unsigned(expr.dtype.bits))
        first, *rest = expr.args
        others = (self._unsigned(arg) if _is_polynomial(arg) else self._code(arg) for arg in rest)
        return polynomial(expr.name, [self._unsigned(first), *others])

    def _print(self, expr: ir.Expr) -> Code:
        if isinstance(expr, ir.Op) and expr.name == "wrapped":
            return c_cast(self._unsigned(expr), expr.dtype)
        if isinstance(expr, ir.Op):
            return self.operators.apply(expr, [self._code(arg) for arg in expr.args])
        if isinstance(expr, ir.Var):
            return Code(self.variables[expr])
        if isinstance(expr, ir.Const):
            return constant(expr.value, expr.dtype)
        if isinstance(expr, ir.Bounded):
            return self._code(expr.index)
        if isinstance(expr, ir.Load):
            return Code(self._element(expr.buffer, self._code(_offset(expr)).text))
        assert isinstance(expr, ir.Address), f"{expr!r} has no value of its own"
        buffer = expr.buffer
        if buffer.scope is not ir.Scope.SHARED:
            return c_cast(Code(f"&{self._code(ir.Load(buffer, expr.indices)).text}", PREFIX), ir.UINT64)
        assert buffer.root.offset_bytes is not None, f"{buffer.name} has no place in shared memory"
        offset_bytes = ir.cast(_offset(expr), ir.INT32) * buffer.dtype.bytes + buffer.root.offset_bytes
        base = Code("gt_shared_base")
        return base if offset_bytes is ir.ZERO else infix("add", base, self._code(offset_bytes))

    def _element(self, buffer: ir.Buffer, offset: str | int) -> str:
        root = buffer.root
        name = self.storage[root]
        if buffer.dtype == root.dtype:
            return name if is_scalar(root) else f"{name}[{offset}]"
        return f"(({self.dialect.view_type(buffer.dtype)} *){'&' * is_scalar(root)}{name})[{offset}]"

    def element(self, access: ir.Element) -> str:
        """The element as something to assign to, or to take the address of."""
        return self._element(access.buffer, self._code(self.shortened(_offset(access))).text)

    def registers(self, group: ir.Registers) -> list[Code]:
        first = ir.as_int(group.base)
        base = self._code(self.shortened(group.base)).within(SUM)
        indices = (f"{base} + {offset}" if first is None else first + offset for offset in group.offsets)
        return [Code(self._element(group.buffer, index)) for index in indices]


def is_scalar(root: ir.Buffer) -> bool:
    """Whether it is declared as a plain variable."""
    return root.scope is ir.Scope.LOCAL and not root.shape


def _offset(access: ir.Element) -> ir.Expr:
    return access.indices[0] if access.buffer.physical else ir.as_expr(access.buffer.offset(access.indices))
