"""Rewrites a function's syntax so that assignment, control flow and the boolean operators can be intercepted.

The new function takes a `control.Body` as its first argument, and calls it for each of those. Lines are kept:

    if x < n:                   branch = body.branch(body.read("x") < n)
        y = A[x]         ->     if branch.then(): y = body.assign("y", A[body.read("x")])
                                branch.close()
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Sequence
from types import CodeType
from typing import Any

from glasstile.diagnostics import CompileError, Location
from glasstile.language.frontend.source import own_nodes

BODY = "<body>"  # no program can spell these names
_INTERCEPTED = frozenset({"range", "min", "max", "print", "breakpoint", "int", "float", "bool", "any", "all", "round"})


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _method(owner: str, name: str, *args: Any) -> ast.Call:
    arguments = [each if isinstance(each, ast.AST) else ast.Constant(each) for each in args]
    return ast.Call(ast.Attribute(_load(owner), name, ast.Load()), arguments, [])  # type: ignore[arg-type]


def _set(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _arguments(names: Iterable[str]) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _later(value: ast.expr) -> ast.Lambda:
    return ast.Lambda(_arguments(()), value)


def _stored(node: ast.AST) -> list[str]:
    return [each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)]


def parameter_names(arguments: ast.arguments) -> list[str]:
    listed = (*arguments.posonlyargs, *arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg)
    return [each.arg for each in listed if each is not None]


def _tracked_names(function: ast.FunctionDef) -> frozenset[str]:
    """The local names that are only ever bound in ways that are intercepted."""
    bound, unseen = set(parameter_names(function.args)), set()
    private: set[ast.AST] = set()
    for node in own_nodes(function):
        match node:
            case ast.comprehension(target):
                private.update(ast.walk(target))
            case ast.Name(name, ast.Store()) if node not in private:
                bound.add(name)
            case ast.Name(name, ast.Del()):
                unseen.add(name)
            case ast.alias(name, other):
                unseen.add(other or name.partition(".")[0])
            case ast.Global(names) | ast.Nonlocal(names):
                unseen.update(names)
            case ast.FunctionDef(name) | ast.ClassDef(name):
                unseen.add(name)
                unseen.update(*(each.names for each in ast.walk(node) if isinstance(each, ast.Nonlocal)))
            case ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)):
                unseen.add(name)
    return frozenset(bound - unseen)


class _Rewriter:
    """Each `visit_` method returns new nodes, and leaves the one it is given as it is."""

    def __init__(self, function: ast.FunctionDef, file: str) -> None:
        self.file, self.tracked = file, _tracked_names(function)
        self.parameters = parameter_names(function.args)
        self.loops: list[str] = []
        self.serials = itertools.count()

    def temporary(self) -> str:
        return f"<{next(self.serials)}>"

    def visit(self, node: Any) -> Any:
        if isinstance(node, list):
            results = [self.visit(each) for each in node]
            return [new for each in results for new in (each if isinstance(each, list) else [each])]
        if not isinstance(node, ast.AST):
            return node
        result = getattr(self, f"visit_{type(node).__name__}", self.copy)(node)
        if hasattr(node, "lineno"):
            for each in result if isinstance(result, list) else [result]:
                _place(each, node)
        return result

    def copy(self, node: ast.AST) -> ast.AST:
        return type(node)(**{name: self.visit(value) for name, value in ast.iter_fields(node)})

    def shadowing(self, node: ast.AST, names: Iterable[str]) -> ast.AST:
        outer, self.tracked = self.tracked, self.tracked.difference(names)
        result = self.copy(node)
        self.tracked = outer
        return result

    def keep(self, node: ast.AST) -> ast.AST:
        return node

    def refuse(self, node: ast.expr) -> None:
        raise CompileError("unsupported", "a kernel cannot yield or await", Location(self.file, node.lineno))

    def comprehension(self, node: Any) -> ast.AST:
        result: Any = self.shadowing(node, [name for each in node.generators for name in _stored(each.target)])
        result.generators[0].iter = self.visit(node.generators[0].iter)
        for each in result.generators:
            each.iter = _method(BODY, "expand", each.iter)
        return result

    visit_FunctionDef = visit_AsyncFunctionDef = visit_ClassDef = visit_Constant = keep
    visit_Yield = visit_YieldFrom = visit_Await = refuse
    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = comprehension

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        return self.shadowing(node, parameter_names(node.args))

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return _method(BODY, "read", node.id) if node.id in self.tracked and isinstance(node.ctx, ast.Load) else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        called = node.func.attr if isinstance(node.func, ast.Attribute) else getattr(node.func, "id", "")
        simple = not node.keywords and not any(isinstance(each, ast.Starred) for each in node.args)
        if called == "if_then_else" and simple and len(node.args) == 3:
            function, condition, then, otherwise = self.visit([node.func, *node.args])
            return _method(BODY, "call_lazily", function, condition, _later(then), _later(otherwise))
        result: Any = self.copy(node)
        if called == "super" and isinstance(node.func, ast.Name) and not node.args:  # the first argument is ours now
            result.args = [_load(name) for name in ("__class__", *self.parameters[:1])]
        if called == "append" and simple and len(node.args) == 1:
            result.args = [_method(BODY, "keep", "item", *result.args)]
        if isinstance(node.func, ast.Name) and called in _INTERCEPTED:
            result.func = _method(BODY, "builtin", result.func)
        return result

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        parts: list[ast.expr] = []
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                spec = self.visit(part.format_spec) if part.format_spec else ""
                part = _method(BODY, "field", self.visit(part.value), part.conversion, spec)
            parts.append(part)
        return _method(BODY, "text", *parts)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return _method(BODY, "logical", isinstance(node.op, ast.And), *map(_later, self.visit(node.values)))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        return _method(BODY, "negate", self.visit(node.operand)) if isinstance(node.op, ast.Not) else self.copy(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        """Long sums lean left, so that side is walked in a loop."""
        spine = [node]
        while isinstance(spine[-1].left, ast.BinOp):
            spine.append(spine[-1].left)
        if len(spine) < 32:
            return self.copy(node)  # type: ignore[return-value]
        steps = [(ast.Constant(type(each.op).__name__), _later(self.visit(each.right))) for each in reversed(spine)]
        return _method(BODY, "chain", self.visit(spine[-1].left), *itertools.chain(*steps))

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return _method(BODY, "choose", self.visit(node.test), *map(_later, self.visit([node.body, node.orelse])))

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1 and not isinstance(node.ops[0], ast.In | ast.NotIn):
            return self.copy(node)
        names = tuple(type(each).__name__ for each in node.ops)
        return _method(BODY, "compare", names, self.visit(node.left), *map(_later, self.visit(node.comparators)))

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        return ast.NamedExpr(node.target, _method(BODY, "assign", node.target.id, self.visit(node.value)))

    def store(self, target: ast.expr, value: ast.expr, how: str = "assign") -> list[ast.stmt]:
        """Statements that put `value`, which is rewritten already, in `target`."""
        if isinstance(target, ast.Name):
            return [_set(target.id, _method(BODY, how, target.id, value))]
        if isinstance(target, ast.Subscript):
            return [ast.Expr(_method(BODY, "set_item", value, self.visit(target.value), self.key(target)))]
        if isinstance(target, ast.Attribute):
            old = _later(ast.Attribute(self.visit(target.value), target.attr, ast.Load()))
            return [ast.Assign([self.visit(target)], _method(BODY, "attribute", target.attr, old, value))]
        assert isinstance(target, ast.Tuple | ast.List)
        parts: list[ast.expr] = []
        stores: list[ast.stmt] = []
        for each in target.elts:
            name = self.temporary()
            part = ast.Name(name, ast.Store())
            parts.append(ast.Starred(part, ast.Store()) if isinstance(each, ast.Starred) else part)
            stores += self.store(each.value if isinstance(each, ast.Starred) else each, _load(name), how)
        names = tuple(getattr(each, "id", "value") for each in target.elts)
        return [ast.Assign([ast.Tuple(parts, ast.Store())], _method(BODY, "unpack", names, value)), *stores]

    def key(self, target: ast.Subscript) -> ast.expr:
        return ast.Subscript(ast.Attribute(_load(BODY), "key", ast.Load()), self.visit(target.slice), ast.Load())

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        if len(node.targets) == 1:
            return self.store(node.targets[0], self.visit(node.value))
        name = self.temporary()
        first = _set(name, _method(BODY, "snapshot", "value", self.visit(node.value)))
        return [first, *(stmt for target in node.targets for stmt in self.store(target, _load(name)))]

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        target, how, value = node.target, type(node.op).__name__, self.visit(node.value)
        if isinstance(target, ast.Name):
            return self.store(target, _method(BODY, "update", how, self.visit(_load(target.id)), value))
        if isinstance(target, ast.Subscript):
            return [ast.Expr(_method(BODY, "update_item", how, self.visit(target.value), self.key(target), value))]
        old = ast.Attribute(self.visit(target.value), target.attr, ast.Load())
        return self.store(target, _method(BODY, "update", how, old, value))

    def visit_Nonlocal(self, node: ast.Nonlocal | ast.Global) -> list[ast.stmt]:
        return [node, *(ast.Expr(_method(BODY, "adopt", name, _later(_load(name)))) for name in node.names)]

    visit_Global = visit_Nonlocal

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        annotation = _later(self.visit(node.annotation))
        if node.value is not None:
            return self.store(node.target, _method(BODY, "annotated", annotation, self.visit(node.value)))
        if isinstance(node.target, ast.Name):
            return [_set(node.target.id, _method(BODY, "declare", node.target.id, annotation))]
        return [ast.Pass()]

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        name = self.temporary()
        result: list[ast.stmt] = [_set(name, _method(BODY, "branch", self.visit(node.test)))]
        result.append(ast.If(_method(name, "then"), self.visit(node.body), []))
        if node.orelse:
            result.append(ast.If(_method(name, "otherwise"), self.visit(node.orelse), []))
        return [*result, ast.Expr(_method(name, "close"))]

    def loop(self, node: ast.For | ast.While, opening: ast.expr) -> list[ast.stmt]:
        name, item = self.temporary(), self.temporary()
        self.loops.append(name)
        body = self.store(node.target, _load(item), "define") if isinstance(node, ast.For) else []
        body += self.visit(node.body)
        self.loops.pop()
        orelse = [ast.Expr(_method(name, "otherwise")), *self.visit(node.orelse)] if node.orelse else []
        loop = ast.For(ast.Name(item, ast.Store()), _load(name), body, orelse)
        return [_set(name, opening), loop, ast.Expr(_method(name, "close"))]

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        return self.loop(node, _method(BODY, "loop", self.visit(node.iter), tuple(_stored(node.target))))

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        endless = isinstance(node.test, ast.Constant) and bool(node.test.value)
        return self.loop(node, _method(BODY, "loop_while", _later(self.visit(node.test)), endless))

    def visit_Break(self, node: ast.Break) -> ast.stmt:
        return ast.If(_method(self.loops[-1], "leave", True), [ast.Break()], [])

    def visit_Continue(self, node: ast.Continue) -> ast.stmt:
        return ast.If(_method(self.loops[-1], "leave", False), [ast.Continue()], [])

    def visit_With(self, node: ast.With) -> list[ast.stmt]:
        body = self.visit(node.body)
        for item in reversed(node.items):
            name = self.temporary()
            stores = self.store(item.optional_vars, _load(name), "define") if item.optional_vars else []
            body = [ast.With([ast.withitem(self.visit(item.context_expr), ast.Name(name, ast.Store()))], stores + body)]
        return body

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        return ast.Return(_method(BODY, "returning", self.visit(node.value)))

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        message = _later(self.visit(node.msg) if node.msg else ast.Constant(ast.unparse(node.test)))
        return ast.Expr(_method(BODY, "check", self.visit(node.test), message))


def _place(node: ast.AST, model: Any) -> None:
    """Put the nodes that have no position yet on the first line of `model`."""
    pending = [node]
    while pending:
        each: Any = pending.pop()
        if "lineno" in each._attributes:
            if hasattr(each, "lineno"):
                continue
            each.lineno = each.end_lineno = model.lineno
            each.col_offset = each.end_col_offset = 0
        pending += ast.iter_child_nodes(each)


def _function(name: str, parameters: Iterable[str], body: list[ast.stmt]) -> ast.stmt:
    template: Any = ast.parse("def f(): pass").body[0]  # its fields differ between versions of Python
    fields: dict[str, Any] = dict(ast.iter_fields(template), name=name, args=_arguments(parameters), body=body)
    return ast.FunctionDef(**fields)


def rewrite(function: ast.FunctionDef, owner: str | None, file: str, outer_names: Sequence[str]) -> CodeType:
    """The code of the rewritten function. After the `Body` it takes each parameter by position.

    It finds `outer_names` in its closure, and it mangles private names as the class `owner` does.
    """
    body = _Rewriter(function, file).visit(function.body)
    inner = _function("<traced>", [BODY, *parameter_names(function.args)], body)
    tree = _function("<outer>", outer_names, [inner])
    _place(tree, function)
    if owner is not None:
        template: Any = ast.parse("class C: pass").body[0]
        template.name, template.body, tree = owner, [tree], template
    code = compile(ast.Module([tree], []), file, "exec", dont_inherit=True)
    while code.co_name != "<traced>":
        code = next(each for each in code.co_consts if isinstance(each, CodeType))
    return code.replace(co_name=function.name)
