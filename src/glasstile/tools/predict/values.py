"""The integers that steer a kernel: trip counts, conditions and addresses. No other value is computed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from glasstile import ir
from glasstile.arith import Poly
from glasstile.isa.machine import Array
from glasstile.isa.nvidia.ptx import Ptx

Name: TypeAlias = "ir.Var | ir.Buffer"
Data: TypeAlias = Callable[[ir.Buffer], "Array | None"]  # a tensor's storage as a flat array, if it was given

_MADE_UP_RANGE = 4093  # a value that is not known is scattered below this, as the indices of a gather would be
_OPAQUE = ("bitcast", "popcount", "clz")  # `ir.evaluate` lacks them


def _is_counter(root: ir.Buffer) -> bool:
    return root.scope is ir.Scope.LOCAL and not root.dtype.is_float and math.prod(root.dims) == 1


def names_in(expr: ir.Expr) -> set[Name]:
    return {*expr.vars, *(buffer.root for buffer in expr.buffers)}


def _opcode(stmt: ir.Call) -> str:
    return stmt.instruction.text if isinstance(stmt.instruction, Ptx) else ""


def assigns(stmt: ir.Stmt, needed: frozenset[Name]) -> bool:
    """Whether `stmt` gives a value to one of those names."""
    if isinstance(stmt, ir.Store):
        return stmt.buffer.root in needed and _is_counter(stmt.buffer.root)
    return any(var in needed and not var.dtype.is_float for var in stmt.defines())


def held_copies(kernel: ir.Kernel) -> dict[ir.Buffer, tuple[ir.Buffer, ir.Expr]]:
    """Return the local integer arrays that only hold a run of an unchanged tensor, with the tensor and their start."""
    writes: dict[ir.Buffer, list[ir.Stmt]] = {}
    statements = list(ir.walk(kernel.body))
    for stmt in statements:
        for effect in ir.own_effects(stmt):
            if effect.mode is not ir.Mode.READ:
                writes.setdefault(effect.buffer.root, []).append(stmt)
    unrolled, found = {stmt.var for stmt in statements if isinstance(stmt, ir.For) and stmt.unroll}, {}
    unchanged = {root for root in ir.roots_read(*kernel.body) if root.scope is ir.Scope.GLOBAL} - writes.keys()
    for root, stmts in writes.items():
        match stmts:
            case [ir.Move(dst, src)] if (
                root.scope is ir.Scope.LOCAL and root.dtype.is_integer and src.buffer.root in unchanged
            ):
                start = Poly.of(src.indices[0]) - Poly.of(dst.indices[0])
                if src.buffer.dtype == root.dtype == dst.buffer.dtype and unrolled.isdisjoint(start.vars):
                    found[root] = src.buffer, start.to_expr(src.indices[0].dtype)
    return found


class Dependences:
    """What each variable and each local scalar of a kernel is computed from."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.held = held_copies(kernel)
        self._sources: dict[Name, set[Name]] = {
            root: {tensor.root, *names_in(start)} for root, (tensor, start) in self.held.items()
        }
        self._controls: dict[Name, set[Name]] = {}  # the conditions under which a local scalar is written
        self._closures: dict[ir.Expr, frozenset[Name]] = {}
        self._note(kernel.body, set())

    def _note(self, body: ir.Body, control: set[Name]) -> None:
        for stmt in body:
            read = {name for expr in ir.expressions(stmt) for name in names_in(expr)} - set(stmt.defines())
            if isinstance(stmt, ir.Store) and _is_counter(stmt.buffer.root):
                self._sources.setdefault(stmt.buffer.root, set()).update(read)
                self._controls.setdefault(stmt.buffer.root, set()).update(control)
            for var in stmt.defines():
                self._sources.setdefault(var, set()).update(read if isinstance(stmt, ir.Let) else read | {ir.THREAD})
            for nested in ir.bodies(stmt):
                self._note(nested, control | read)

    def _closure(self, names: Iterable[Name], *tables: Mapping[Name, set[Name]]) -> frozenset[Name]:
        found, fresh = set[Name](), set(names)
        while fresh:
            found |= fresh
            fresh = {source for name in fresh for table in tables for source in table.get(name, ())} - found
        return frozenset(found)

    def of(self, expr: ir.Expr) -> frozenset[Name]:
        """Return the variables and the roots whose values reach `expr`."""
        if expr not in self._closures:
            self._closures[expr] = self._closure(names_in(expr), self._sources)
        return self._closures[expr]

    def inputs(self, expr: ir.Expr) -> set[Name]:
        """Return those of them that no statement computes: indices, scalars and memory."""
        return {name for name in self.of(expr) if isinstance(name, ir.Buffer) or name not in self._sources}

    def needed_for(self, exprs: Iterable[ir.Expr]) -> frozenset[Name]:
        return self._closure((name for expr in exprs for name in names_in(expr)), self._sources, self._controls)

    def varies(self, expr: ir.Expr) -> bool:
        """Whether it may differ between the threads of a block."""
        return any(name is ir.THREAD or self._is_private(name) for name in self.of(expr))

    def is_of_threads(self, expr: ir.Expr) -> bool:
        """Whether the thread's index alone decides it."""
        return self.inputs(expr) == {ir.THREAD}

    def _is_private(self, name: Name) -> bool:
        is_local = isinstance(name, ir.Buffer) and name.scope is ir.Scope.LOCAL and not _is_counter(name)
        return is_local and name not in self.held


class Evaluator:
    """Evaluates index expressions that may read memory. `Values` share one, with what it remembers."""

    def __init__(self, data: Data) -> None:
        self.data = data
        self.held: dict[ir.Buffer, tuple[ir.Buffer, ir.Expr]] = {}  # as `held_copies` gives them
        self._forms: dict[ir.Expr, tuple[ir.Expr, tuple[ir.Var, ...], dict[ir.Var, ir.Expr]]] = {}
        self.results: dict[tuple[Any, ...], Any] = {}

    def form(self, expr: ir.Expr) -> tuple[ir.Expr, tuple[ir.Var, ...], dict[ir.Var, ir.Expr]]:
        """Return `expr` with a variable for each part that is no index arithmetic, its variables, and those parts."""
        if expr not in self._forms:
            done: dict[ir.Expr, ir.Expr] = {}

            def is_plain(node: ir.Expr) -> bool:
                opaque = isinstance(node, ir.Element | ir.Registers) or getattr(node, "name", "") in _OPAQUE
                if (opaque and not isinstance(node, ir.Var)) or any(each.dtype.is_float for each in node.args):
                    done.setdefault(node, ir.Var("part", node.dtype))
                return node not in done

            ir.subexpressions(expr, within=is_plain)
            parts = {var: node for node, var in done.items() if isinstance(var, ir.Var)}
            plain = ir.rewrite_expr(expr, lambda node: node, done=done)
            self._forms[expr] = plain, tuple(plain.vars), parts
        return self._forms[expr]


class Values:
    """The value of each name, as an int or as an array over samples. Those in `guessed` are made up."""

    def __init__(self, evaluator: Evaluator, known: Mapping[ir.Var, Any], needed: frozenset[Name]) -> None:
        self._evaluator, self._needed = evaluator, needed
        self.known: dict[Name, Any] = dict(known.items())
        self.guessed: set[Name] = set()

    def __call__(self, expr: ir.Expr | int) -> tuple[Any, bool]:
        """Return the value, and whether it is a guess."""
        if isinstance(expr, int):
            return expr, False
        if isinstance(expr, ir.Const):
            return expr.value, False
        plain, variables, parts = self._evaluator.form(expr)
        operands, is_guess = [], False
        for var in variables:
            if var in parts:
                value, guessed = self._part(parts[var])
            else:
                value, guessed = self.known.get(var, 0), var in self.guessed or var not in self.known
            operands.append(value)
            is_guess |= guessed
        if any(isinstance(each, np.ndarray) for each in operands):
            with np.errstate(all="ignore"):
                return self._evaluated(plain, variables, operands), is_guess
        results, key = self._evaluator.results, (plain, *operands)
        if key not in results:
            results[key] = self._evaluated(plain, variables, operands)
        return results[key], is_guess

    @staticmethod
    def _evaluated(plain: ir.Expr, variables: tuple[ir.Var, ...], operands: list[Any]) -> Any:
        try:
            return ir.evaluate(plain, dict(zip(variables, operands)))
        except (ir.NotAnIndex, ZeroDivisionError, OverflowError):
            return 0

    def _part(self, node: ir.Expr) -> tuple[Any, bool]:
        if not isinstance(node, ir.Load):
            return self._made_up(self.known.get(ir.THREAD, 0), node), True
        root = node.buffer.root
        if root in self.known:
            return self.known[root], root in self.guessed
        if (held := self._evaluator.held.get(root)) and node.dtype == root.dtype:
            return self._part(ir.Load(held[0], (held[1] + ir.cast(node.indices[0], held[1].dtype),)))
        index, is_guess = self.offset(node)
        storage = self._evaluator.data(root) if root.scope is ir.Scope.GLOBAL else None
        if storage is None or not storage.size or node.dtype != root.dtype:
            private = self.known.get(ir.THREAD, 0) * 8191 if root.scope is ir.Scope.LOCAL else 0
            own = self.known.get(ir.BLOCK[0], 0) * 131071 if root.scope is not ir.Scope.GLOBAL else 0
            return self._made_up(index + private + own, node), True
        value = storage[np.clip(index, 0, storage.size - 1)]
        return (value if node.dtype == ir.BOOL else value.astype(np.int64)) if value.ndim else value.item(), is_guess

    @staticmethod
    def _made_up(seed: Any, node: ir.Expr) -> Any:
        value = (seed % 65521 + 1) * 40503 % _MADE_UP_RANGE
        return value % 2 == 0 if node.dtype == ir.BOOL else value

    def offset(self, element: ir.Element) -> tuple[Any, bool]:
        """Return where an element lies in its root's storage, counted in its own type."""
        buffer = element.buffer
        if not buffer.physical and buffer.scope is ir.Scope.GLOBAL:
            return self(ir.as_expr(buffer.offset(element.indices)))
        indices = [self(each) for each in element.indices]
        return buffer.offset([value for value, _ in indices]), any(is_guess for _, is_guess in indices)

    def assigns(self, stmt: ir.Stmt) -> bool:
        return assigns(stmt, self._needed)

    def assign(self, stmt: ir.Stmt, active: Any = True) -> None:
        """Execute a statement that `assigns`. A local scalar changes only in the samples that are `active`."""
        name: Name
        if isinstance(stmt, ir.Store):
            name, (value, is_guess) = stmt.buffer.root, self(stmt.value)
            if not np.all(active):
                value, is_guess = np.where(active, value, self.known.get(name, 0)), is_guess or name in self.guessed
            self.set(name, value, is_guess)
        elif isinstance(stmt, ir.Let):
            self.set(stmt.var, *self(stmt.value))
        elif isinstance(stmt, ir.Call) and "elect.sync" in _opcode(stmt):
            self.set(stmt.defines()[0], (self.known[ir.THREAD] % 32 == 0) * 1, False)
        elif (
            isinstance(stmt, ir.Call) and _opcode(stmt).startswith("shfl.sync.idx") and stmt.inputs[0].dtype.is_integer
        ):
            self.set(stmt.defines()[0], *self(stmt.inputs[0]))  # a broadcast of what all the lanes have
        else:
            for var in stmt.defines():
                self.set(var, self._made_up(self.known[ir.THREAD], var), True)

    def set(self, name: Name, value: Any, is_guess: bool = False) -> None:
        self.known[name] = value
        (self.guessed.add if is_guess else self.guessed.discard)(name)
