"""Under fast math, a scale is applied where it is free, and not where it is written.

    score[i, j] = select(seen, score[i, j] * c, -inf)           score[i, j] = select(seen, score[i, j], -inf)
    reduce('max', score, peak)                        becomes   reduce('max', score, peak)
    score[i, j] = exp(score[i, j] - peak[i])                    score[i, j] = exp2((score[i, j] - peak[i]) * c')

A positive factor commutes with `select`, `max` and `min`. So the fragments that those connect may all hold their
values divided by `c`, which is then their *unit*. Whatever else reads one multiplies by the unit, and a multiplication
that is there already absorbs it. The change is kept if it leaves fewer multiplications.

The sign of a run-time factor is unknown. Its unit is the factor where that is positive, and otherwise 1, with the
multiplication left in place under a uniform condition.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from glasstile import ir
from glasstile.analysis.dependence import storage, writes
from glasstile.diagnostics import remark
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.normalize.elementwise import is_idle
from glasstile.passes.normalize.webs import Web, Webs

_ORDER_REDUCTIONS = ("max", "min", "absmax")
_BASES = {"exp": math.e, "exp10": 10.0}
_UNIT_RANGE = 2.0**40  # a unit and its inverse stay below this, so that products of units are normal numbers
_TRIPS = 8  # that a loop is taken to make


def times(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """The product of two factors, folded if both are constants."""
    return ir.Const(a.value * b.value, a.dtype) if isinstance(a, ir.Const) and isinstance(b, ir.Const) else a * b


def _is_moderate(factor: ir.Expr) -> bool:
    return not isinstance(factor, ir.Const) or 1 / _UNIT_RANGE < abs(factor.value) < _UNIT_RANGE


def _is_scale_free(expr: ir.Expr) -> bool:
    """Whether every value that it can take is zero or infinite, and so the same in any unit."""
    if isinstance(expr, ir.Op) and expr.name == "select":
        return all(map(_is_scale_free, expr.args[1:]))
    return isinstance(expr, ir.Const) and (expr.value == 0 or math.isinf(expr.value))


def _passed_through(expr: ir.Expr) -> tuple[int, ...]:
    """The operands through which a positive factor passes with no change in rounding."""
    match expr:
        case ir.Op("select"):
            return 1, 2
        case ir.Op("max" | "min" | "neg" | "abs", args):
            return tuple(range(len(args)))
        case ir.Op("add" | "sub", args) if any(map(_is_scale_free, args)):
            return 0, 1
    return ()


def _leaves(expr: ir.Expr) -> Iterator[ir.Expr]:
    if positions := _passed_through(expr):
        for position in positions:
            yield from _leaves(expr.args[position])
    else:
        yield expr


def _in_unit(constant: ir.Expr, unit: ir.Expr) -> ir.Expr | None:
    """A constant divided by `unit`, unless that takes arithmetic or leaves the range of float32."""
    if _is_scale_free(constant):
        return constant
    if not isinstance(constant, ir.Const) or not isinstance(unit, ir.Const):
        return None
    quotient = ir.Const(constant.value / unit.value, ir.FLOAT32)
    return quotient if math.isfinite(quotient.value) and abs(quotient.value) > 2.0**-126 else None


class _Factors:
    """Knows which values are the same for all of a block's work, and so can be factors."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.changing = writes(*kernel.body)
        self.vars = set(kernel.free_vars - {ir.THREAD})
        for stmt in kernel.body:
            if isinstance(stmt, ir.Let) and self.is_factor(stmt.value):
                self.vars.add(stmt.var)

    def is_factor(self, expr: ir.Expr) -> bool:
        fixed = all(each.scope is ir.Scope.GLOBAL and storage(each) not in self.changing for each in expr.buffers)
        return fixed and expr.vars <= self.vars and _is_moderate(expr)

    def split(self, expr: ir.Expr) -> tuple[ir.Expr, ir.Expr] | None:
        """`(x, c)` if `expr` is `x * c` for a factor `c`."""
        if isinstance(expr, ir.Op) and expr.name == "mul" and self.is_factor(expr.args[1]):
            return None if self.is_factor(expr.args[0]) else (expr.args[0], expr.args[1])
        return None

    def scaled(self, value: ir.Expr, factor: ir.Expr) -> ir.Expr:
        """`value * factor`, in one multiplication if `value` has a factor too."""
        if (inner := self.split(value)) and _is_moderate(product := times(inner[1], factor)):
            return inner[0] * product
        return value * factor

    def gathered(self, expr: ir.Expr) -> ir.Expr:
        """The rule that collects a product's factors on its right, and makes every exponential an `exp2`."""
        if not isinstance(expr, ir.Op) or expr.dtype != ir.FLOAT32 or self.is_factor(expr):
            return expr
        match expr:
            case ir.Op("mul", (a, b)) if self.is_factor(a) or self.is_factor(b):
                return self.scaled(a, b) if self.is_factor(b) else self.scaled(b, a)
            case ir.Op("div", (a, ir.Const(value) as b)) if self.is_factor(b):
                return self.scaled(a, ir.Const(1 / value, ir.FLOAT32))
            case ir.Op("div", (a, b)) if self.is_factor(b):
                return self.scaled(a, ir.op("div", 1.0, b))
            case ir.Op("exp" | "exp10" as name, (a,)):
                return ir.op("exp2", self.scaled(a, ir.Const(math.log2(_BASES[name]), ir.FLOAT32)))
        return expr

    def past_lets(self, stmt: ir.Stmt) -> ir.Stmt:
        """In a parallel loop, the factor of a named value moves to the one statement that uses the name."""
        if not isinstance(stmt, ir.Parallel):
            return stmt
        body = list(stmt.body)
        for position, each in enumerate(body):
            if isinstance(each, ir.Let) and (parts := self.split(self.gathered(each.value))):
                users = [at for at in range(position + 1, len(body)) if each.var in ir.free_vars((body[at],))]
                if len(users) == 1 and each.var.dtype == ir.FLOAT32:
                    body[position] = replace(each, value=parts[0])
                    body[users[0]] = ir.substitute(body[users[0]], {each.var: each.var * parts[1]})
        return replace(stmt, body=tuple(body)) if tuple(body) != stmt.body else stmt


@dataclass
class _Flow:
    """How values get into each web. A web in `fixed` is used in some way that only takes the true values."""

    leaves: dict[Web, list[ir.Expr]] = field(default_factory=dict)  # what is stored, other than from a web
    sources: dict[Web, set[Web]] = field(default_factory=dict)  # the webs that must have the same unit
    fixed: set[Web] = field(default_factory=set)

    def add(self, stmt: ir.Stmt, webs: Webs, fragments: set[ir.Buffer]) -> None:
        if isinstance(stmt, ir.Store) and stmt.buffer in fragments:
            web = webs.written(stmt, stmt.buffer)
            sources, leaves = self.sources.setdefault(web, set()), self.leaves.setdefault(web, [])
            for leaf in _leaves(stmt.value):
                if isinstance(leaf, ir.Load) and leaf.buffer in fragments:
                    sources.add(webs.read(stmt, leaf.buffer))
                else:
                    leaves.append(leaf)
        elif (
            isinstance(stmt, ir.Reduce)
            and stmt.op in _ORDER_REDUCTIONS
            and {stmt.src.buffer, stmt.dst.buffer} <= fragments
        ):
            terms, result = webs.read(stmt, stmt.src.buffer), webs.written(stmt, stmt.dst.buffer)
            self.sources.setdefault(terms, set()).add(result)
            self.sources.setdefault(result, set()).add(terms)
        else:
            for effect in stmt.effects():
                self.fixed.add((webs.read if effect.mode is ir.Mode.READ else webs.written)(stmt, effect.buffer))

    def sharing(self, seed: Web, factor: ir.Expr, factors: _Factors) -> set[Web]:
        """The largest set of webs connected to `seed` that can have the unit `factor` with no new multiplication."""

        def fits(leaf: ir.Expr) -> bool:
            return _in_unit(leaf, factor) is not None or (factors.split(leaf) or (leaf, None))[1] is factor

        able = {web for web in self.sources.keys() - self.fixed if all(map(fits, self.leaves.get(web, ())))}
        while unable := {web for web in able if not self.sources[web] <= able}:
            able -= unable
        found = {seed} & able
        while more := {web for web in able - found if self.sources[web] & found}.union(
            *(self.sources[web] - found for web in found)
        ):
            found |= more
        return found


class _Rescaling:
    """Rewrites statements for the webs `scaled` to hold their values divided by `unit`."""

    def __init__(self, webs: Webs, scaled: set[Web], factor: ir.Expr, factors: _Factors) -> None:
        self.webs, self.scaled, self.factors = webs, scaled, factors
        self.names: dict[ir.Var, ir.Expr] = {}  # what is computed once from a run-time factor
        self.positive: ir.Expr = ir.TRUE
        self.scale = self.unit = factor
        if not isinstance(factor, ir.Const):
            scale, unit = ir.Var("scale", ir.FLOAT32), ir.Var("unit", ir.FLOAT32)
            moderate = (scale > 1 / _UNIT_RANGE) & (scale < _UNIT_RANGE)
            self.names = {scale: factor, unit: ir.select(moderate, scale, 1.0)}
            self.scale, self.unit, self.positive = scale, unit, ir.eq(scale, unit)
            factors.vars.update(self.names)

    def statement(self, stmt: ir.Stmt) -> ir.Stmt:
        held = {each.buffer for each in ir.own_effects(stmt) if self.webs.read(stmt, each.buffer) in self.scaled}
        divided: dict[ir.Expr, ir.Expr] = {}  # for a node, the same divided by the unit

        def rule(expr: ir.Expr) -> ir.Expr:
            quotient: ir.Expr | None = expr if isinstance(expr, ir.Load) and expr.buffer in held else None
            if isinstance(expr, ir.Op) and any(arg in divided for arg in expr.args):
                compares = expr.name in ir.COMPARISONS
                positions = (0, 1) if compares or expr.name == "sub" else _passed_through(expr)
                args = [
                    (divided[arg] if arg in divided else _in_unit(arg, self.unit)) if at in positions else arg
                    for at, arg in enumerate(expr.args)
                ]
                if positions and None not in args:
                    lifted = expr.with_args(tuple(arg for arg in args if arg is not None))
                    if compares:
                        return lifted
                    quotient = lifted
            if quotient is None:
                return self.factors.gathered(expr)
            divided[quotient * self.unit] = quotient
            return quotient * self.unit

        def true_value(expr: ir.Expr) -> ir.Expr:
            return ir.rewrite_expr(expr, rule, lambda each: not held.isdisjoint(each.buffers))

        def stored(expr: ir.Expr) -> ir.Expr:
            if positions := _passed_through(expr):
                return expr.with_args(
                    tuple((stored if at in positions else true_value)(arg) for at, arg in enumerate(expr.args))
                )
            if isinstance(expr, ir.Load):
                return expr.with_args(tuple(map(true_value, expr.args)))
            if parts := self.factors.split(expr):
                value = true_value(parts[0])
                return ir.select(self.positive, value, value * self.scale)
            constant = _in_unit(expr, self.unit)
            assert constant is not None
            return constant

        if isinstance(stmt, ir.Store) and self.webs.written(stmt, stmt.buffer) in self.scaled:
            return replace(stmt, indices=tuple(map(true_value, stmt.indices)), value=stored(stmt.value))
        return ir.map_operands(stmt, true_value) if held else stmt

    def body(self, body: ir.Body) -> ir.Body:
        result = []
        for stmt in body:
            new = ir.with_bodies(self.statement(stmt), map(self.body, ir.bodies(stmt)))
            if not is_idle(new):
                result.append(new)
        return tuple(result)

    def multiplications(self, body: ir.Body, extents: dict[ir.Var, int]) -> int:
        """An estimate for the whole block, where the factor is positive."""
        total = 0
        named: dict[ir.Expr, ir.Expr] = {self.positive: ir.TRUE}
        for stmt in body:
            usual = ir.map_exprs(tuple(ir.expressions(stmt)), lambda each: named.get(each, each))
            if isinstance(stmt, ir.Let) and extents:  # a stand-in that varies as the value does, and costs nothing
                varying = sum((var for var in extents if var in usual[-1].vars), ir.ZERO)
                named[stmt.var] = ir.cast(varying, stmt.var.dtype)
            for expr in ir.subexpressions(*usual):
                if isinstance(expr, ir.Op) and expr.name == "mul" and expr.dtype == ir.FLOAT32:
                    total += math.prod(extents.get(var, 1) for var in expr.vars)
            inside = extents
            if isinstance(stmt, ir.Parallel):
                inside = {var: ir.as_int(extent) or _TRIPS for var, extent in zip(stmt.vars, stmt.extents)}
            trips = _TRIPS if isinstance(stmt, ir.For | ir.While) else 1
            total += trips * sum(self.multiplications(inner, inside) for inner in ir.bodies(stmt))
        return total


def _with_names(body: ir.Body, names: dict[ir.Var, ir.Expr], at: ir.Stmt) -> ir.Body | None:
    """A kernel's body, with `names` defined before the first use of any, if their values are known by then."""
    uses = (position for position, stmt in enumerate(body) if not ir.free_vars((stmt,)).isdisjoint(names))
    first, lets = next(uses, len(body)), tuple(ir.Let(name, value, loc=at.loc) for name, value in names.items())
    if not ir.free_vars(lets).isdisjoint(var for stmt in body[first:] for var in stmt.defines()):
        return None
    return (*body[:first], *lets, *body[first:])


def _with_one_scale_moved(body: ir.Body, fragments: set[ir.Buffer], factors: _Factors) -> ir.Body | None:
    seeds = [
        (stmt, parts[1])
        for stmt in ir.walk(body)
        if isinstance(stmt, ir.Store) and stmt.buffer in fragments
        for parts in map(factors.split, _leaves(stmt.value))
        if parts and not (isinstance(parts[1], ir.Const) and parts[1].value < 0)
    ]
    if not seeds:
        return None
    webs, flow = Webs(body, fragments), _Flow()
    for stmt in ir.walk(body):
        flow.add(stmt, webs, fragments)
    for store, factor in seeds:
        if scaled := flow.sharing(webs.written(store, store.buffer), factor, factors):
            rescaling = _Rescaling(webs, scaled, factor, factors)
            new = rescaling.body(body)
            saves = rescaling.multiplications(new, {}) < rescaling.multiplications(body, {})
            if saves and (named := _with_names(new, rescaling.names, store)) is not None:
                message = f"this scale of `{store.buffer.name}` joins a later multiplication"
                remark("fast_math", "scale-moved", message, store.loc)
                return named
    return None


def _explain_remaining(body: ir.Body, fragments: set[ir.Buffer], factors: _Factors) -> None:
    """Leave a remark where only a mask's finite value has kept a scale in its place."""
    for stmt in ir.walk(body):
        if isinstance(stmt, ir.Store) and stmt.buffer in fragments:
            leaves = list(_leaves(stmt.value))
            scales = [parts[1] for parts in map(factors.split, leaves) if parts]
            constants = (each for each in leaves if isinstance(each, ir.Const))
            if scales and any(_in_unit(each, scales[0]) is None for each in constants):
                message = "this scale stays, since the mask's value cannot be divided by it; mask with `-T.infinity`"
                remark("fast_math", "scale-not-moved", message, stmt.loc, slow=True)


@kernel_pass(needs={"expand_tiles"}, before={"infer_layouts"})
def move_scales(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Under fast math, move positive factors through masks and maxima into multiplications that are made anyway."""
    fragments = {each for each in kernel.buffers if each.scope is ir.Scope.FRAGMENT and each.dtype == ir.FLOAT32}
    fragments -= {buffer for each in kernel.buffers if each.base for buffer in (each, each.root)}
    if not context.options.fast_math or not fragments:
        return kernel
    factors = _Factors(kernel)
    body = ir.map_exprs(ir.rewrite(ir.map_exprs(kernel.body, factors.gathered), factors.past_lets), factors.gathered)
    while (moved := _with_one_scale_moved(body, fragments, factors)) is not None:
        body = moved
    if any(isinstance(stmt, ir.Gemm) for stmt in ir.walk(body)):  # other kernels wait for memory anyway
        _explain_remaining(body, fragments, factors)
    return replace(kernel, body=body)
