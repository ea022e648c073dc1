"""Most tile operations are parallel loops. Only products, reductions and copies that an engine may take are not."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from glasstile import ir
from glasstile.analysis.dependence import is_pinned, load_conditions
from glasstile.analysis.groups import Group, Place, rewrite_kernel, walk_places
from glasstile.diagnostics import Location, remark
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.normalize.target import replace_kernel_buffers

_INDEX_NAMES = "ijklmn"


def parallel(
    shape: Sequence[Any], body: Callable[[tuple[ir.Var, ...]], Any], loc: Location, layout: Any = None
) -> ir.Parallel:
    """Return aloop over `shape`; `body` makes one statement or several from its variables."""
    variables = tuple(ir.Var(_INDEX_NAMES[axis % len(_INDEX_NAMES)]) for axis in range(len(shape)))
    return ir.Parallel(variables, tuple(shape), ir.as_body(body(variables)), layout, loc=loc)


def copy_whole(src: ir.Buffer, dst: ir.Buffer, loc: Location, layout: Any = None) -> ir.Parallel:
    """Return a loop that copies one buffer to another of its shape."""
    return parallel(src.shape, lambda at: ir.Store(dst, at, ir.Load(src, at), loc=loc), loc, layout)


def copy_loop(copy: ir.Copy) -> ir.Parallel:
    """Return a copy as a parallel loop."""

    def element(at: tuple[ir.Var, ...]) -> ir.Stmt:
        indices = copy.window.source(copy.src.at(at)) if copy.window else copy.src.at(at)
        value = ir.cast(ir.Load(copy.src.buffer, indices), copy.dst.buffer.dtype)
        if copy.adds:
            return ir.Atomic("add", copy.dst.buffer, copy.dst.at(at), value, loc=copy.loc)
        return ir.Store(copy.dst.buffer, copy.dst.at(at), value, loc=copy.loc)

    return replace(parallel(copy.dst.shape, element, copy.loc), asynchronous=copy.engine is ir.Engine.ASYNC)


def temporary(like: ir.Buffer, suffix: str, scope: ir.Scope, shape: Sequence[Any], layout: Any = None) -> ir.Buffer:
    """Return a new buffer with the element type and the line of `like`, named after it."""
    return ir.Buffer(f"{like.name}_{suffix}", like.dtype, tuple(shape), scope, layout=layout, loc=like.loc)


def _is_whole_fragment(region: ir.Region) -> bool:
    return region.buffer.scope is ir.Scope.FRAGMENT and region.is_whole and region.buffer.base is None


def _between_fragments(stmt: ir.Reduce) -> ir.Body:
    """Return the same reduction from one whole fragment into another."""
    src, dst, dim, loc = stmt.src, stmt.dst, stmt.dim, stmt.loc
    before: list[ir.Stmt] = []
    after: list[ir.Stmt] = []
    if not _is_whole_fragment(src):
        src = ir.Region.whole(temporary(src.buffer, "terms", ir.Scope.FRAGMENT, src.extents))
        before.append(copy_loop(ir.Copy(stmt.src, src, loc=loc)))
    if not _is_whole_fragment(dst):
        dst = ir.Region.whole(temporary(dst.buffer, "reduced", ir.Scope.FRAGMENT, dst.shape))
        before += [] if stmt.clear else [copy_loop(ir.Copy(stmt.dst, dst, loc=loc))]
        after.append(copy_loop(ir.Copy(dst, stmt.dst, loc=loc)))
    return (*before, replace(stmt, src=src, dst=dst, dim=dim), *after)


def _as_loops(stmt: ir.Stmt) -> ir.Body:
    match stmt:
        case ir.Fill(dst, value):
            once = ir.Var("value", value.dtype)
            bind = (ir.Let(once, value, loc=stmt.loc),) if value.buffers else ()
            value = once if bind else value
            return (
                *bind,
                parallel(dst.shape, lambda at: ir.Store(dst.buffer, dst.at(at), value, loc=stmt.loc), stmt.loc),
            )
        case ir.Copy(src, dst) if src.buffer.root is dst.buffer.root and all(
            isinstance(each, int) for each in src.shape
        ):
            held = ir.Region.whole(
                temporary(src.buffer, "moved", ir.Scope.FRAGMENT, src.shape)
            )  # the sides may overlap
            return copy_loop(replace(stmt, dst=held)), copy_loop(replace(stmt, src=held))
        case ir.Copy(src, dst) if {src.buffer.scope, dst.buffer.scope} != {ir.Scope.GLOBAL, ir.Scope.SHARED}:
            return (copy_loop(stmt),)
        case ir.Reduce():
            return _between_fragments(stmt)
    return (stmt,)


def as_element_loops(kernel: ir.Kernel, also: ir.Buffer) -> ir.Kernel:
    """Expand the tile operations on fragments, and on `also`, ahead of the others. Those beside products are left."""
    operands = ir.buffers_in(stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Gemm))

    def rule(stmt: ir.Stmt) -> ir.Body:
        roots = {
            each.buffer.root for each in stmt.effects() if each.buffer.scope is ir.Scope.FRAGMENT or each.buffer is also
        }
        if not roots or not roots.isdisjoint(operands):
            return (stmt,)
        if isinstance(stmt, ir.Scan) and not (_is_whole_fragment(stmt.src) and _is_whole_fragment(stmt.dst)):
            whole = ir.Region.whole(temporary(stmt.dst.buffer, "scanned", ir.Scope.FRAGMENT, stmt.src.extents))
            before, after = ir.Copy(stmt.src, whole, loc=stmt.loc), ir.Copy(whole, stmt.dst, loc=stmt.loc)
            return copy_loop(before), replace(stmt, src=whole, dst=whole), copy_loop(after)
        return _as_loops(stmt)

    return rewrite_kernel(replace(kernel, body=ir.rewrite(kernel.body, rule)), _with_static_extents)


def _on_root(buffer: ir.Buffer, indices: tuple[ir.Expr, ...], place: Place) -> tuple[ir.Expr, ...]:
    return tuple(
        place.facts.simplify(ir.as_expr(each)) for each in ir.unravel(buffer.offset(indices), buffer.root.shape)
    )


def _without_fragment_views(stmt: ir.Stmt, place: Place) -> ir.Stmt | None:
    def is_view(buffer: ir.Buffer) -> bool:
        return buffer.scope is ir.Scope.FRAGMENT and buffer.base is not None

    def load(expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Load) and is_view(expr.buffer):
            return ir.bitcast(ir.Load(expr.buffer.root, _on_root(expr.buffer, expr.indices, place)), expr.dtype)
        return expr

    if not any(is_view(effect.buffer) for effect in ir.own_effects(stmt)):
        return None
    stmt = ir.map_operands(stmt, lambda expr: ir.rewrite_expr(expr, load))
    if isinstance(stmt, ir.Store) and is_view(stmt.buffer):
        root = stmt.buffer.root
        return ir.Store(
            root, _on_root(stmt.buffer, stmt.indices, place), ir.bitcast(stmt.value, root.dtype), loc=stmt.loc
        )
    return stmt


def _ends_with_fragments(loop: ir.Parallel, var: ir.Var) -> bool:
    """Whether an iteration in which `var` is past the end of every fragment could only overrun one, or do nothing."""

    def follows(effect: ir.Effect) -> bool:
        return effect.buffer.scope is ir.Scope.FRAGMENT and var in (effect.origin or ())

    certain = [effect for stmt in loop.body for effect in stmt.effects()]
    loads = (load for load, when in load_conditions(loop.body).items() if when is ir.TRUE)
    certain += [ir.Effect(ir.Mode.READ, load.buffer, load.indices) for load in loads]
    written = (effect for effect in ir.all_effects(loop) if effect.mode is not ir.Mode.READ)
    return any(map(follows, certain)) or (not is_pinned(loop) and all(map(follows, written)))


def _with_static_extents(stmt: ir.Stmt, place: Place) -> ir.Stmt | None:
    """Let a loop over a fragment run to its largest extent, under a guard: registers are counted at compile time."""
    if not isinstance(stmt, ir.Parallel):
        return None
    extents = [extent if (number := ir.as_int(extent)) is None else number for extent in stmt.extents]
    guards = []
    for axis, (var, extent) in enumerate(zip(stmt.vars, extents)):
        sizes = [
            size
            for effect in ir.all_effects(stmt)
            if effect.buffer.scope is ir.Scope.FRAGMENT
            for index, size in zip(effect.origin or (), effect.buffer.dims)
            if index is var
        ]
        if sizes and not isinstance(extent, int):
            most = place.facts.bounds(extent)[1]
            if most <= max(sizes) or _ends_with_fragments(stmt, var):
                extents[axis] = max(min(most, max(sizes)), 1)
                guards.append(var < extent)
    if any(isinstance(extent, int) and extent <= 0 for extent in extents):
        return ir.If(ir.FALSE, (), loc=stmt.loc)
    body = (ir.If(ir.all_of(guards), stmt.body, loc=stmt.loc),) if guards else stmt.body
    return replace(stmt, extents=tuple(extents), body=body)


def _bind_conditions(stmt: ir.Stmt) -> ir.Body:
    """Name what a branch or loop reads from a fragment or from memory, so that the read is a statement of its own."""

    def reads_shared_state(expr: ir.Expr) -> bool:
        return any(buffer.scope in (ir.Scope.FRAGMENT, ir.Scope.SHARED) for buffer in expr.buffers)

    match stmt:
        case ir.If(condition) if reads_shared_state(condition) and _holds_tile_op(stmt):
            taken = ir.Var("taken", ir.BOOL)
            return ir.Let(taken, condition, loc=stmt.loc), replace(stmt, condition=taken)
        case ir.For(extent=extent) if extent.buffers:
            trips = ir.Var("trips", extent.dtype)
            return ir.Let(trips, extent, loc=stmt.loc), replace(stmt, extent=trips)
        case ir.While(condition, body) if any(buffer.scope is not ir.Scope.LOCAL for buffer in condition.buffers):
            done = ir.Var("done", ir.BOOL)
            test = ir.Let(done, ~condition, loc=stmt.loc), ir.If(done, (ir.Break(loc=stmt.loc),), loc=stmt.loc)
            return (ir.While(ir.TRUE, (*test, *body), loc=stmt.loc),)
    return (stmt,)


def _holds_tile_op(stmt: ir.Stmt) -> bool:
    return any(isinstance(each, ir.TileOp) for each in ir.walk((stmt,)))


def reading_before_writing(body: ir.Body, roots: Collection[ir.Buffer]) -> ir.Body:
    """Split each update of these roots into a read and a write.

    All threads of `f[0] += 1` read the old value, so once `f` is in shared memory a barrier must fit between.
    """
    result: list[ir.Stmt] = []
    for stmt in body:
        if isinstance(stmt, ir.Store) and stmt.buffer.root in roots and stmt.buffer.root in ir.roots_read(stmt):
            value = ir.Var("value", stmt.value.dtype)
            result += ir.Let(value, stmt.value, loc=stmt.loc), replace(stmt, value=value)
        elif isinstance(stmt, ir.Parallel):
            result.append(stmt)
        else:
            result.append(ir.map_bodies(stmt, lambda inner: reading_before_writing(inner, roots)))
    return tuple(result)


def _read_by_several_roles(kernel: ir.Kernel) -> Iterator[ir.Buffer]:
    if not any(isinstance(stmt, ir.Role) for stmt in ir.walk(kernel.body)):
        return
    uses: dict[ir.Buffer, set[tuple[Group, ir.Mode]]] = {}
    for stmt, place in walk_places(kernel.body, Place.of(kernel)):
        for effect in ir.own_effects(stmt):
            if effect.buffer.scope is ir.Scope.FRAGMENT:
                uses.setdefault(effect.buffer.root, set()).add((place.group, effect.mode))
    for root, found in uses.items():
        apart = any(not a.contains(b) and not b.contains(a) for a, _ in found for b, _ in found)
        if apart and all(a.contains(b) for a, mode in found if mode is not ir.Mode.READ for b, _ in found):
            yield root


@kernel_pass(needs={"simplify"}, before={"plan_products"})
def demote_fragments(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Move to shared memory each fragment that is used as memory: by address, atomically, or in another width.

    So is one that several roles only read.
    """
    demoted: dict[ir.Buffer, ir.Buffer] = {}
    for root in _read_by_several_roles(kernel):
        demoted[root] = replace(root, scope=ir.Scope.SHARED, layout=None)
        remark(
            "layout",
            "fragment-in-shared",
            f"`{root.name}` lives in shared memory, since several roles read it; give each role its own",
            root.loc,
            slow=True,
        )
    for stmt in ir.walk(kernel.body):
        for effect in ir.own_effects(stmt):
            root = effect.buffer.root
            as_memory = isinstance(stmt, ir.Atomic | ir.Call) and effect in stmt.effects()
            if root.scope is ir.Scope.FRAGMENT and (as_memory or effect.buffer.dtype.bits != root.dtype.bits):
                demoted.setdefault(root, replace(root, scope=ir.Scope.SHARED, layout=None))
                message = f"`{root.name}` lives in shared memory, since this line treats it as memory"
                message += "; use a shared tile for this line, or `T.reduce_sum` or its kin in place of atomics"
                remark("layout", "fragment-in-shared", message, stmt.loc, slow=True)
    if not demoted:
        return kernel
    return replace_kernel_buffers(replace(kernel, body=reading_before_writing(kernel.body, demoted)), demoted)


@kernel_pass(needs={"demote_fragments", "plan_products", "expand_scans"})
def expand_tiles(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Turn fills, and the copies that no engine can make, into parallel loops, and resolve views of fragments.

    Afterwards a fragment is touched only by loops of static extent, by single elements, and whole.
    """
    kernel = replace(kernel, body=ir.rewrite(ir.rewrite(kernel.body, _as_loops), _bind_conditions))
    while any(buffer.scope is ir.Scope.FRAGMENT and buffer.base for buffer in kernel.buffers):
        previous, kernel = kernel, rewrite_kernel(kernel, _without_fragment_views)
        if kernel.body == previous.body:
            break
    return rewrite_kernel(kernel, _with_static_extents)
