"""The layout of a loop that nothing else constrains: whatever makes its memory accesses wide and adjacent."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

from glasstile import ir
from glasstile.analysis.dependence import in_memory
from glasstile.analysis.groups import Group
from glasstile.arith import Facts, Poly
from glasstile.layout import Digit, Layout, blocked, slot
from glasstile.layout.memory import LINE_BYTES
from glasstile.passes.context import VECTOR_BYTES, Context
from glasstile.passes.layouts.alignment import aligned_elements, offset_of
from glasstile.passes.layouts.taps import halo_axes, tap_count

_LEAST_LANES, _LEAST_ADJACENT = 8, 64  # threads and elements along a row, for accesses that fill a cache line
_MIN_BUSY = 0.75  # of the threads; with no more than that at work, each takes a narrower vector
_MOST_ALONG_ROW = 32  # elements in one thread; it loads as many of each operand that all rows share

Stream = tuple[ir.Effect, int]  # an access to memory, and the loop's axis along which it is contiguous


def _contiguous_index(effect: ir.Effect) -> ir.Expr:
    steps = effect.buffer.steps
    assert effect.origin
    return effect.origin[steps.index(1) if 1 in steps[:-1] and steps[-1] != 1 else -1]


def _sources(loop: ir.Parallel) -> dict[ir.Var, set[ir.Var]]:
    """Return, for each of the loop's variables and named values, the variables of the loop that it depends on."""
    sources = {var: {var} for var, extent in zip(loop.vars, loop.extents) if extent != 1}
    for stmt in ir.walk(loop.body):
        if isinstance(stmt, ir.Let):
            sources[stmt.var] = {each for var in stmt.value.vars for each in sources.get(var, ())}
    return sources


def _streams(loop: ir.Parallel) -> list[Stream]:
    """Return the loop's accesses to memory, each with its contiguous axis, those that matter most first.

    An access that moves with more variables touches more, so the rows of a gather come before their numbers.

    After that, global comes before shared, and stores before loads.
    """
    facts, found, sources = Facts(), [], _sources(loop)

    def rank(effect: ir.Effect) -> tuple[int, bool, bool]:
        moving = {each for index in effect.origin or () for var in index.vars for each in sources.get(var, ())}
        return -len(moving), effect.buffer.scope is not ir.Scope.GLOBAL, effect.mode is ir.Mode.READ

    for effect in ir.all_effects(loop):
        if in_memory(effect.buffer) and effect.origin:
            last = _contiguous_index(effect)
            terms = facts.poly(last).terms
            moving = [axis for axis, var in enumerate(loop.vars) if var in last.vars and loop.extents[axis] != 1]
            moving.sort(key=lambda axis: ((loop.vars[axis],) in terms, abs(terms.get((loop.vars[axis],), 0)) <= 1))
            found += [(effect, axis) for axis in moving[-1:]]
    return sorted(found, key=lambda each: rank(each[0]))


def memory_rank(loop: ir.Parallel) -> int:
    """Return how much the loop's layout matters to memory: 2 if it walks a tensor, 1 if a shared tile, and else 0."""
    return max((1 + (effect.buffer.scope is ir.Scope.GLOBAL) for effect, _ in _streams(loop)), default=0)


def _sees_threads(loop: ir.Parallel) -> bool:
    return ir.THREAD in ir.free_vars(loop.body) or any(
        isinstance(stmt, ir.Call) and stmt.instruction.warp_wide for stmt in ir.walk(loop.body)
    )


def _width(loop: ir.Parallel, stream: Stream, context: Context) -> int:
    """Return how many adjacent iterations fill one access. Those that take every second element need half as many."""
    effect, axis = stream
    if effect.mode is ir.Mode.ATOMIC and not context.chip.has("vector_atomics"):
        return 1
    stride = Facts().poly(_contiguous_index(effect)).terms.get((loop.vars[axis],), 1)
    return max(VECTOR_BYTES // effect.buffer.dtype.bytes // (stride if stride in (2, 4, 8) else 1), 1)


def row_start(loop: ir.Parallel, stream: Stream, facts: Facts) -> Poly:
    """Return the offset at which a stream starts along its axis, as far as that limits the width of its accesses.

    A load at a constant distance from an aligned address is taken out of aligned loads, so its constant and its
    taps are left out. So is the inner loop of a store that takes several elements in each iteration.
    """
    effect, axis = stream
    assert effect.origin
    var, offset = loop.vars[axis], offset_of(effect.buffer, effect.origin, facts)
    taps = {each.var for each in ir.walk(loop.body) if isinstance(each, ir.For) and tap_count(each)}
    stride = abs(offset.terms.get((var,), 0))
    moving = {var, *(taps if effect.mode is ir.Mode.READ or stride > 1 else ())}
    start, _ = offset.split(lambda monomial, _: all(moving.isdisjoint(atom.vars) for atom in monomial))
    return start - (start.constant if effect.mode is ir.Mode.READ or not stride else start.constant % stride)


def dense_streams(loop: ir.Parallel, axis: int, facts: Facts, scope: ir.Scope = ir.Scope.GLOBAL) -> list[Stream]:
    """Return the accesses in `scope` that move to the next element as `axis` advances, or to the next but a few."""

    def is_dense(effect: ir.Effect) -> bool:
        offset = offset_of(effect.buffer, effect.origin or (), facts)
        return effect.buffer.root.layout is None and offset.terms.get((loop.vars[axis],)) in (1, 2, 4, 8)

    along = (each for each in _streams(loop) if each[1] == axis and each[0].buffer.scope is scope)
    return [each for each in along if is_dense(each[0])]


def misaligned_streams(
    loop: ir.Parallel, axis: int, facts: Facts, scope: ir.Scope = ir.Scope.GLOBAL
) -> list[tuple[ir.Effect, int]]:
    """Return the accesses in `scope` whose rows may start off a 16-byte boundary, each with its widest access."""
    found = []
    for stream in dense_streams(loop, axis, facts, scope):
        buffer = stream[0].buffer
        width = aligned_elements(buffer, row_start(loop, stream, facts), facts)
        if width * buffer.dtype.bytes < VECTOR_BYTES:
            found.append((stream[0], width))
    return found


def widest_run(
    loops: Sequence[ir.Parallel], context: Context, facts: Mapping[ir.Parallel, Facts] | None = None
) -> tuple[int, int] | None:
    """Return the axis along which a thread should take neighbours, and how many, or `None` for one at a time.

    With the `facts` at each loop, it takes no more than one access to a misaligned tensor can move. Otherwise each of
    a warp's narrow accesses would be spread over many sectors.
    """
    streams = [(each, stream) for each in loops for stream in _streams(each)]
    if any(map(_sees_threads, loops)) or not streams or not context.options.vectorize:
        return None
    axis = streams[0][1][1]
    wanted = max(_width(each, stream, context) for each, stream in streams if stream[1] == axis)
    known = [(each, facts[each].inside(each)) for each in loops if facts and not each.asynchronous]
    limits = [width for each, inside in known for _, width in misaligned_streams(each, axis, inside)]
    if max(map(memory_rank, loops)) == 1:
        limits += [
            width for each, inside in known for _, width in misaligned_streams(each, axis, inside, ir.Scope.SHARED)
        ]
    return axis, loops[0].vector or min([wanted, *limits])


def _transposed(loop: ir.Parallel, axis: int, spare_slots: int, context: Context) -> dict[int, int]:
    """Return a second axis along which a thread should take neighbours, and how many, if an access runs across `axis`.

    A thread then has a small block, and both accesses can be wide.
    """
    for effect, along in _streams(loop):
        crosses = along != axis and any(loop.vars[axis] in index.vars for index in effect.origin or ())
        if crosses and not loop.asynchronous and not ir.loads(*effect.origin or ()):
            return {along: math.gcd(_width(loop, (effect, along), context), loop.dims[along], spare_slots)}
    return {}


def _for_reduction(layout: Layout, axis: int, vector: int) -> Layout:
    """Return the layout with fewer threads along a row and more rows side by side, since each row that a thread holds
    costs shuffles of its own.
    """
    while True:
        along = math.prod(digit.extent for digit in layout.dims[axis] if digit.step) // 2
        if along < _LEAST_LANES or along * vector < _LEAST_ADJACENT:
            return layout
        fewer = blocked(layout.shape, layout.threads, vector, layout.first, axis, along)
        if fewer.slots > layout.slots or fewer.slot_shape[axis] > _MOST_ALONG_ROW:
            return layout
        layout = fewer


def _slots_adjacent(digits: Sequence[Digit]) -> list[Digit]:
    """Return a dimension's digits with the slots fastest, so that a thread's iterations share their halo."""
    return sorted(digits, key=lambda digit: digit.step is None)


def coalesced(
    loop: ir.Parallel,
    group: Group,
    context: Context,
    peers: Sequence[ir.Parallel] = (),
    together: Mapping[int, int] | None = None,
    reduced: Collection[int] = (),
    facts: Mapping[ir.Parallel, Facts] | None = None,
) -> Layout:
    """Return the layout that makes a loop's accesses wide and adjacent.

    `peers` are loops that are likely to inherit it, so their accesses count too.

    `together` gives, for some axes, a number of adjacent iterations that one thread must take. Tiles of the loop's
    shape are reduced along the axes `reduced`.
    """
    together = dict(together or {})
    extents: list[int] = [extent // together.get(axis, 1) for axis, extent in enumerate(loop.dims)]
    axis, vector = widest_run((loop, *peers), context, facts) or (-1, 1)
    if extents:
        vector = math.gcd(vector, extents[axis])
    while vector > 1 and not loop.asynchronous and math.prod(extents) <= vector * group.count * _MIN_BUSY:
        vector //= min(factor for factor in range(2, vector + 1) if vector % factor == 0)
    if vector > 1 and not together:
        together = _transposed(loop, axis, max(math.prod(extents) // (vector * group.count), 1), context)
        extents = [extent // together.get(each, 1) for each, extent in enumerate(extents)]
    sizes = [
        effect.buffer.dtype.bytes
        for each in (loop, *peers)
        for effect, _ in _streams(each)
        if effect.buffer.scope is ir.Scope.GLOBAL
    ]
    lanes = min(ir.ceildiv(LINE_BYTES, vector * min(sizes, default=LINE_BYTES)), context.chip.warp_size)
    layout = blocked(extents, group.count, vector, group.first, axis, least=1 if facts is None else lanes)
    if set(reduced) == {axis}:
        layout = _for_reduction(layout, axis, vector)
    dims = [(*digits, slot(together.get(each, 1))) for each, digits in enumerate(layout.dims)]
    for each in set().union(*map(halo_axes, (loop, *peers))) - {axis % max(len(dims), 1)}:
        dims[each] = tuple(_slots_adjacent(dims[each]))
    return Layout(loop.dims, dims, group.count, group.first)
