"""Rewrites a function's syntax so that names, assignment, calls, control flow and boolean operators are intercepted.

The new function takes a `control.Body` as its first argument, and calls it for each of those. Lines are kept:

    if x < n:                   branch = body.branch(body.read("x") < body.outer(n))
        y = x + 1        ->     if branch.then(): y = body.assign("y", body.read("x") + 1)
                                branch.close()

A function that is defined inside it is rewritten too, and gets a `control.HelperBody` for each call.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType
from typing import Any

from glasstile.diagnostics import CompileError, Location
from glasstile.language.frontend import early_returns, syntax
from glasstile.language.frontend.syntax import assign, changed, later, load, method
from glasstile.language.tracer.objects import BODY

_GROWING = frozenset({"append", "extend", "add", "write"})  # methods that add to a container, and read nothing of it
_HANDLERS = {
    "ZeroDivisionError": ("ZeroDivisionError", "ArithmeticError", "Exception", "BaseException"),
    "IndexError": ("IndexError", "LookupError"),
    "AssertionError": ("AssertionError",),
    "absence": ("KeyError", "LookupError", "AttributeError", "NameError", "UnboundLocalError", "Exception"),
}
_Statements = list[ast.stmt]


class _Expressions:
    """Each `visit_` method returns new nodes, and leaves the one it is given as it is.

    own        The function's local names.
    enclosing  Those of the functions around it.
    shadowed   The names of the lambdas and comprehensions around the present node, which Python alone keeps.
    owner      The class whose private names are mangled here.
    """

    def __init__(self, function: ast.FunctionDef, file: str, owner: str | None, enclosing: Iterable[str], depth: int):
        self.file, self.owner, self.depth = file, owner, depth
        self.body = f"{BODY[:-1]}{depth}>" if depth else BODY
        self.own, self.parameters = syntax.local_names(function), syntax.parameter_names(function.args)
        self.is_generator = early_returns.is_generator(function)
        self.declared = syntax.declarations(function)
        globals_ = {name for node in self.declared if isinstance(node, ast.Global) for name in node.names}
        self.enclosing = frozenset(enclosing) - globals_
        self.shadowed: frozenset[str] = frozenset()
        self.handled: frozenset[str] = frozenset()  # the exceptions that a `try` around the present node names
        self.controls: list[str] = []  # the branches and loops around the present node
        self.serials = itertools.count()

    def temporary(self) -> str:
        return f"<{self.depth}.{next(self.serials)}>"

    def call(self, name: str, *args: Any) -> ast.Call:
        return method(self.body, name, *args)

    def visit(self, node: Any) -> Any:
        if isinstance(node, list):
            results = [self.visit(each) for each in node]
            return [new for each in results for new in (each if isinstance(each, list) else [each])]
        if not isinstance(node, ast.AST):
            return node
        result = getattr(self, f"visit_{type(node).__name__}", self.copy)(node)
        if hasattr(node, "lineno"):
            for each in result if isinstance(result, list) else [result]:
                syntax.place(each, node)
        return result

    def copy(self, node: ast.AST) -> ast.AST:
        return type(node)(**{name: self.visit(value) for name, value in ast.iter_fields(node)})

    @contextmanager
    def shadowing(self, names: Iterable[str]) -> Iterator[None]:
        outer, self.shadowed = self.shadowed, self.shadowed.union(names)
        yield
        self.shadowed = outer

    def mangled(self, name: str) -> str:
        is_private = name.startswith("__") and not name.endswith("__") and (self.owner or "").strip("_")
        return f"_{(self.owner or '').lstrip('_')}{name}" if is_private else name

    def visit_Constant(self, node: ast.AST) -> ast.AST:
        return node

    def visit_Await(self, node: ast.expr) -> Any:
        raise CompileError("unsupported", "a kernel cannot yield or await", Location(self.file, node.lineno))

    def visit_Yield(self, node: ast.Yield | ast.YieldFrom) -> ast.expr:
        if not self.depth:
            self.visit_Await(node)
        return type(node)(self.call("yielding", self.visit(node.value), *map(load, self.controls)))

    visit_YieldFrom = visit_Yield

    def comprehension(self, node: Any) -> ast.AST:
        with self.shadowing(name for each in node.generators for name in syntax.names_bound_in(each.target)):
            result: Any = self.copy(node)
        result.generators[0].iter = self.visit(node.generators[0].iter)
        for each in result.generators:
            each.iter = self.call("expand", each.iter)
        return result

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = comprehension

    def defaults(self, listed: ast.arguments) -> ast.arguments:
        return changed(listed, defaults=self.visit(listed.defaults), kw_defaults=self.visit(listed.kw_defaults))

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        listed = self.defaults(node.args)
        with self.shadowing(syntax.parameter_names(node.args)):
            return ast.Lambda(listed, self.visit(node.body))

    def reference(self, node: ast.expr) -> ast.expr:
        """An expression whose value is only handed on or looked into, so that this alone reads none of its parts."""
        match node:
            case ast.Name(early_returns.RUNNING):
                result = self.call("is_running")
            case ast.Name(name) if name in self.shadowed or name.startswith("<"):
                result = self.call("private", load(name))
            case ast.Name(name) if name in self.own:
                result = self.call("read", name)
            case ast.Name(name) if name in self.enclosing:
                result = self.call("enclosing", name, later(load(name)))
            case ast.Name(name):
                result = self.call("outer", name, load(name))
            case ast.Attribute(holder, name):
                result = self.call("attribute", self.reference(holder), self.mangled(name))
            case ast.Subscript(holder):
                result = self.call("item", self.reference(holder), self.key(node))
            case _:
                return self.visit(node)
        if not self.handled.isdisjoint(_HANDLERS["absence"]):
            result = self.call("surely_present", later(result))
        if hasattr(node, "lineno"):
            syntax.place(result, node)
        return result

    def key(self, target: ast.Subscript) -> ast.expr:
        key = ast.Subscript(ast.Attribute(load(self.body), "key", ast.Load()), self.visit(target.slice), ast.Load())
        return self.raising(key, "IndexError")

    def raising(self, operand: ast.expr, exception: str) -> ast.expr:
        """An operand for whose value Python may raise that exception."""
        return operand if self.handled.isdisjoint(_HANDLERS[exception]) else self.call("raises", operand, exception)

    def right_operand(self, op: ast.operator, node: ast.expr) -> ast.expr:
        divides = isinstance(op, ast.FloorDiv | ast.Mod | ast.Div)
        return self.raising(self.visit(node), "ZeroDivisionError") if divides else self.visit(node)

    def visit_Name(self, node: ast.Name | ast.Attribute | ast.Subscript) -> ast.AST:
        return self.call("use", self.reference(node)) if isinstance(node.ctx, ast.Load) else self.copy(node)

    visit_Attribute = visit_Subscript = visit_Name

    def visit_Starred(self, node: ast.Starred) -> ast.AST:
        if not isinstance(node.ctx, ast.Load):
            return self.copy(node)
        return ast.Starred(self.call("spread", self.visit(node.value)), ast.Load())

    def argument(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            return self.call("argument", self.reference(node))
        return self.visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        called = node.func.attr if isinstance(node.func, ast.Attribute) else getattr(node.func, "id", "")
        simple = not node.keywords and not any(isinstance(each, ast.Starred) for each in node.args)
        if called == "if_then_else" and simple and len(node.args) == 3:
            function, then, otherwise = self.visit([node.func, *node.args[1:]])
            return self.call("call_lazily", function, self.test(node.args[0]), later(then), later(otherwise))
        if called == "super" and isinstance(node.func, ast.Name) and not node.args:  # the first argument may be ours
            return ast.Call(node.func, [load(name) for name in ("__class__", *self.parameters[:1])], [])
        args = [self.argument(each) for each in node.args]
        keywords = [ast.keyword(each.arg, self.argument(each.value)) for each in node.keywords]
        if called == "append" and simple and len(node.args) == 1:
            args = [self.call("keep", "item", *args)]
        function = self.call("callee", self.reference(node.func), called in _GROWING)
        return self.call("called", ast.Call(function, args, keywords))

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        parts: list[ast.expr] = []
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                spec = self.visit(part.format_spec) if part.format_spec else ""
                part = self.call("field", self.visit(part.value), part.conversion, spec)
            parts.append(part)
        return self.call("text", *parts)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return self.call("logical", isinstance(node.op, ast.And), *map(later, self.visit(node.values)))

    def test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth is needed."""
        if not isinstance(node, ast.BoolOp):
            return self.visit(node)
        result = self.call("logical_test", isinstance(node.op, ast.And), *map(later, map(self.test, node.values)))
        syntax.place(result, node)
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return self.call("negate", self.test(node.operand))
        if isinstance(node.operand, ast.Constant):
            return self.copy(node)
        return self.call("unary", type(node.op).__name__, self.visit(node.operand))

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        """Long sums lean left, so that side is walked in a loop."""
        spine = [node]
        while isinstance(spine[-1].left, ast.BinOp):
            spine.append(spine[-1].left)
        if len(spine) < 32:
            left, right = self.visit(node.left), self.right_operand(node.op, node.right)
            return self.call("binary", type(node.op).__name__, left, right)
        steps = [(type(each.op).__name__, later(self.right_operand(each.op, each.right))) for each in reversed(spine)]
        return self.call("chain", self.visit(spine[-1].left), *itertools.chain(*steps))

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return self.call("choose", self.test(node.test), *map(later, self.visit([node.body, node.orelse])))

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1 and not isinstance(node.ops[0], ast.In | ast.NotIn | ast.Is | ast.IsNot):
            return self.call("binary", type(node.ops[0]).__name__, *self.visit([node.left, *node.comparators]))
        names = tuple(type(each).__name__ for each in node.ops)
        return self.call("compare", names, self.visit(node.left), *map(later, self.visit(node.comparators)))

    def bound(self, name: str, value: ast.expr, how: str = "assign") -> ast.expr:
        """What Python's own variable `name` is to hold, once the `Body` has been told of `value`."""
        if name in self.own:
            return self.call(how, name, value)
        return self.call("assign_outer", name, value, later(load(name)), name in self.enclosing)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        return self.call("given", ast.NamedExpr(node.target, self.bound(node.target.id, self.visit(node.value))))


class _Rewriter(_Expressions):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # For each loop around the present node: its name, and the `with` and `finally` clauses inside it.
        self.loops: list[tuple[str, list[ast.expr]]] = []
        self.cleanups: list[ast.expr] = []  # all such clauses around it

    def function_body(self, function: ast.FunctionDef) -> _Statements:
        body = early_returns.with_guards(function)
        if body is function.body:
            return self.visit(body)
        end = ast.Return(self.call("result"))
        syntax.place(end, function.body[-1])
        return [*self.visit(body), end]

    def store(self, target: ast.expr, value: ast.expr, how: str = "assign") -> _Statements:
        """Statements that put `value`, which is rewritten already, in `target`."""
        if isinstance(target, ast.Name):
            return [assign(target.id, self.bound(target.id, value, how))]
        if isinstance(target, ast.Subscript):
            return [ast.Expr(self.call("set_item", value, self.reference(target.value), self.key(target)))]
        if isinstance(target, ast.Attribute):
            holder = self.reference(target.value)
            return [ast.Expr(self.call("set_attribute", value, holder, self.mangled(target.attr)))]
        assert isinstance(target, ast.Tuple | ast.List)
        parts: list[ast.expr] = []
        stores: _Statements = []
        for each in target.elts:
            name = self.temporary()
            part = ast.Name(name, ast.Store())
            parts.append(ast.Starred(part, ast.Store()) if isinstance(each, ast.Starred) else part)
            stores += self.store(each.value if isinstance(each, ast.Starred) else each, load(name), how)
        names = tuple(getattr(each, "id", "value") for each in target.elts)
        return [ast.Assign([ast.Tuple(parts, ast.Store())], self.call("unpack", names, value)), *stores]

    def rebound(self, names: Iterable[str], how: str = "hold") -> _Statements:
        """Statements that tell the `Body` of names which Python has just bound itself."""
        return [assign(name, self.bound(name, load(name), how)) for name in names if name in self.own]

    def visit_Assign(self, node: ast.Assign) -> _Statements:
        if len(node.targets) == 1:
            is_alias = isinstance(node.targets[0], ast.Name)
            return self.store(node.targets[0], self.reference(node.value) if is_alias else self.visit(node.value))
        name = self.temporary()
        first = assign(name, self.call("snapshot", "value", self.visit(node.value)))
        return [first, *(stmt for target in node.targets for stmt in self.store(target, load(name)))]

    def visit_AugAssign(self, node: ast.AugAssign) -> _Statements:
        target, how, value = node.target, type(node.op).__name__, self.right_operand(node.op, node.value)
        if isinstance(target, ast.Name):
            return self.store(target, self.call("update", how, self.visit(load(target.id)), value))
        holder, key = self.temporary(), self.temporary()
        if isinstance(target, ast.Subscript):
            kind, first = "item", self.key(target)
        else:
            kind, first = "attribute", ast.Constant(self.mangled(target.attr))
        old = self.call("use", self.call(kind, load(holder), load(key)))
        update = self.call(f"set_{kind}", self.call("update", how, old, value), load(holder), load(key))
        return [assign(holder, self.reference(target.value)), assign(key, first), ast.Expr(update)]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> _Statements:
        annotation = later(self.visit(node.annotation))
        if node.value is not None:
            return self.store(node.target, self.call("annotated", annotation, self.visit(node.value)))
        if isinstance(node.target, ast.Name) and not self.depth:
            return [assign(node.target.id, self.call("declare", node.target.id, annotation))]
        return [ast.Pass()]

    def visit_Delete(self, node: ast.Delete) -> _Statements:
        result: _Statements = []
        for target in node.targets:
            if isinstance(target, ast.Tuple | ast.List):
                result += self.visit_Delete(ast.Delete(target.elts))
            elif isinstance(target, ast.Name):
                result.append(
                    ast.Expr(self.call("forget", target.id)) if target.id in self.own else ast.Delete([target])
                )
            else:
                result += [ast.Delete([self.visit(target)]), ast.Expr(self.call("deleted"))]
        return result

    def visit_Global(self, node: ast.stmt) -> ast.stmt:
        return ast.Pass()  # `declared` has it, for the start of the function

    visit_Nonlocal = visit_Global

    def visit_Import(self, node: ast.stmt) -> _Statements:
        return [node, *self.rebound(syntax.names_bound_in(node))]

    visit_ImportFrom = visit_Import

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> _Statements:
        return [node, *self.rebound([node.name])]

    def helper(self, node: ast.FunctionDef, owner: str | None) -> ast.FunctionDef:
        """A nested function. When it is called after tracing, as a layout or a model is, it runs as it was written."""
        inner = _Rewriter(node, self.file, owner, self.own | self.enclosing, self.depth + 1)
        start = assign(inner.body, self.call("helper", tuple(inner.own)))
        traced = [start, *inner.rebound(inner.parameters, "define"), *inner.function_body(node)]
        choice = ast.If(self.call("is_tracing"), traced, syntax.without_declarations(node.body))
        syntax.place(choice, node)
        docstring = node.body[:1] if ast.get_docstring(node) is not None else []
        return changed(node, body=[*docstring, *inner.declared, choice])

    def visit_FunctionDef(self, node: ast.FunctionDef) -> _Statements:
        decorators, listed = self.visit(node.decorator_list), self.defaults(node.args)
        definition = changed(self.helper(node, self.owner), decorator_list=decorators, args=listed)
        return [definition, *self.rebound([node.name])]

    def visit_ClassDef(self, node: ast.ClassDef) -> _Statements:
        """Python runs a class's body itself, and only reads the names of the function through the `Body`."""
        inner = {name for each in syntax.own_nodes(node.body) if (name := syntax.bound_by(each))}
        names = (self.own | self.enclosing) - inner
        body = [
            self.helper(each, node.name) if isinstance(each, ast.FunctionDef) else self.with_reads(each, names)
            for each in node.body
        ]
        return [changed(node, body=body), *self.rebound([node.name])]

    def with_reads(self, node: Any, names: frozenset[str]) -> Any:
        if isinstance(node, list):
            return [self.with_reads(each, names) for each in node]
        if isinstance(node, ast.Name) and node.id in names:
            return self.visit(node)
        if not isinstance(node, ast.AST) or isinstance(node, ast.Lambda | ast.ClassDef | ast.AsyncFunctionDef):
            return node
        fields = {name: self.with_reads(value, names) for name, value in ast.iter_fields(node) if name != "annotation"}
        return changed(node, **fields)

    def under(self, control: str, body: _Statements) -> _Statements:
        self.controls.append(control)
        result = self.visit(body)
        self.controls.pop()
        return result

    def visit_If(self, node: ast.If) -> _Statements:
        return self.branches(self.test(node.test), node.body, node.orelse)

    def branches(self, test: ast.expr, then: _Statements, otherwise: _Statements) -> _Statements:
        name = self.temporary()
        result: _Statements = [assign(name, self.call("branch", test))]
        result.append(ast.If(method(name, "then"), self.under(name, then), []))
        if otherwise:
            result.append(ast.If(method(name, "otherwise"), self.under(name, otherwise), []))
        return [*result, ast.Expr(method(name, "close"))]

    def visit_Match(self, node: ast.Match) -> _Statements:
        name = self.temporary()
        branches = syntax.match_as_branches(name, node.cases)
        if branches is not None:
            return [assign(name, self.visit(node.subject)), *self.visit(branches)]
        cases = []
        for case in node.cases:
            captures = [self.bound(each, load(each), "define") for each in syntax.names_bound_in(case.pattern)]
            told = ast.List([*captures, ast.Constant(True)], ast.Load())  # true, and evaluated before the guard
            guard = ast.BoolOp(ast.And(), [told, self.visit(case.guard)]) if case.guard else told
            cases.append(ast.match_case(case.pattern, guard, self.visit(case.body)))
        patterns = [part for case in node.cases for part in ast.walk(case.pattern)]
        kinds = [getattr(each.cls, "id", "") for each in patterns if isinstance(each, ast.MatchClass)]
        constants = [each.value for each in patterns if isinstance(each, ast.MatchSingleton)]
        by_type = not {"int", "float", "bool"}.isdisjoint(kinds) or any(each is not None for each in constants)
        return [ast.Match(self.call("subject", self.visit(node.subject), by_type), cases)]

    def loop(self, node: ast.For | ast.While, opening: ast.expr) -> _Statements:
        name, item = self.temporary(), self.temporary()
        self.loops.append((name, []))
        body = self.store(node.target, load(item), "define") if isinstance(node, ast.For) else []
        body += self.under(name, node.body)
        self.loops.pop()
        result = [ast.For(ast.Name(item, ast.Store()), load(name), body, []), ast.Expr(method(name, "close"))]
        if node.orelse:
            otherwise = self.branches(method(name, "is_unbroken"), node.orelse, [])
            result = [ast.Expr(method(name, "note_breaks")), *result, *otherwise]
        return [assign(name, opening), *result]

    def visit_For(self, node: ast.For) -> _Statements:
        return self.loop(node, self.call("loop", self.visit(node.iter), tuple(syntax.names_bound_in(node.target))))

    def visit_While(self, node: ast.While) -> _Statements:
        if not (isinstance(node.test, ast.Constant) and node.test.value) or self.depth:
            return self.loop(node, self.call("loop_while", later(self.test(node.test))))
        has_exit = any(isinstance(each, ast.Break | ast.Return) for each in syntax.own_nodes(node.body))
        return self.loop(node, self.call("loop_forever", has_exit))

    def visit_Break(self, node: ast.Break | ast.Continue) -> ast.stmt:
        name, cleanups = self.loops[-1]
        return ast.If(method(name, "leave", isinstance(node, ast.Break), *cleanups), [type(node)()], [])

    visit_Continue = visit_Break

    @contextmanager
    def cleaning_up(self, *cleanups: ast.expr) -> Iterator[None]:
        lists = [self.cleanups, *(inside for _, inside in self.loops[-1:])]
        for each in lists:
            each += cleanups
        yield
        for each in lists:
            del each[len(each) - len(cleanups) :]

    def visit_With(self, node: ast.With) -> _Statements:
        managers = [self.temporary() for _ in node.items]
        with self.cleaning_up(*map(load, managers)):
            body = self.visit(node.body)
        for item, manager in zip(reversed(node.items), reversed(managers)):
            name = self.temporary()
            stores = self.store(item.optional_vars, load(name), "define") if item.optional_vars else []
            entered = ast.With([ast.withitem(load(manager), ast.Name(name, ast.Store()))], stores + body)
            body = [assign(manager, self.call("manager", self.visit(item.context_expr))), entered]
        return body

    def visit_Try(self, node: ast.Try) -> ast.stmt:
        recovering = (each for each in node.handlers if not isinstance(each.body[-1], ast.Raise))
        kinds = (part for each in recovering for part in ast.walk(each.type or load("Exception")))
        outer, self.handled = self.handled, self.handled.union(getattr(each, "id", "") for each in kinds)
        with self.cleaning_up(*[ast.Constant("finally")] * bool(node.finalbody)):
            body, self.handled = self.visit(node.body), outer
            orelse, handlers = self.visit(node.orelse), []
            for each in node.handlers:
                start = [ast.Expr(self.call("caught", each.type)), *self.rebound([each.name] if each.name else [])]
                handlers.append(changed(each, body=[*start, *self.visit(each.body)]))
                for stmt in start:
                    syntax.place(stmt, each)
        return type(node)(body, handlers, orelse, self.visit(node.finalbody))

    visit_TryStar = visit_Try

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        controls = [load(name) for name in self.controls]
        if self.is_generator:
            return ast.Return(self.call("yielding", self.visit(node.value), *controls))
        around = (ast.List(list(each), ast.Load()) for each in (controls, self.cleanups))
        return ast.If(self.call("returns", self.visit(node.value), *around), [ast.Return(self.call("result"))], [])

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        message = later(self.visit(node.msg) if node.msg else ast.Constant(ast.unparse(node.test)))
        return ast.Expr(self.call("check", self.raising(self.test(node.test), "AssertionError"), message))


def rewrite(function: ast.FunctionDef, owner: str | None, original: CodeType, outer_names: Sequence[str]) -> CodeType:
    """The code of the rewritten function. After the `Body` it takes each parameter by position.

    It finds `outer_names` in its closure, and it mangles private names as the class `owner` does.
    """
    rewriter = _Rewriter(function, original.co_filename, owner, outer_names, 0)
    body = [
        *rewriter.declared,
        ast.Expr(rewriter.call("enter", tuple(rewriter.own))),
        *rewriter.function_body(function),
    ]
    traced = syntax.function("<traced>", [BODY, *rewriter.parameters], body)
    return _compiled(traced, function, owner, original, outer_names)


def rewrite_as_helper(function: ast.FunctionDef, owner: str | None, original: CodeType) -> CodeType:
    """Return the code of a plain function as if it were defined in a traced one. Its closure also holds the `Body`."""
    around = _Rewriter(syntax.function("<outer>", (), []), original.co_filename, owner, original.co_freevars, 0)
    traced = changed(around.helper(function, owner), name="<traced>", decorator_list=[])
    return _compiled(traced, function, owner, original, (BODY, *original.co_freevars))


def _compiled(
    traced: ast.stmt, function: ast.FunctionDef, owner: str | None, original: CodeType, outer_names: Sequence[str]
) -> CodeType:
    tree: ast.stmt = syntax.function("<outer>", outer_names, [traced])
    syntax.place(tree, function)
    if owner is not None:
        tree = changed(ast.parse("class C: pass").body[0], name=owner, body=[tree])
    flags = original.co_flags & syntax.POSTPONED_ANNOTATIONS
    code = compile(ast.Module([tree], []), original.co_filename, "exec", flags, dont_inherit=True)
    while code.co_name != "<traced>":
        code = next(each for each in code.co_consts if isinstance(each, CodeType))
    return code.replace(co_name=function.name)
