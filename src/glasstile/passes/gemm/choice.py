"""Which instruction each product gets, and how its group is spread over the result."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from glasstile import ir
from glasstile.analysis.groups import Group, Place, walk_places
from glasstile.analysis.resources import free_shared_bytes
from glasstile.diagnostics import remark
from glasstile.isa.chips import WARPGROUP, Chip
from glasstile.isa.nvidia import wgmma
from glasstile.passes.context import Context
from glasstile.passes.gemm.operands import Operand
from glasstile.passes.gemm.plan import Tiling, has_tensor_core_form, warp_atom, warpgroup_atom
from glasstile.passes.gemm.scales import scaled_warp_atom
from glasstile.passes.layouts.swizzle import Candidates, layout_through

_MOST_REPLICAS = 2  # with more warpgroups repeating each other's work, `mma.sync` is faster

Grid = tuple[int, int]


def _grids(units: int) -> Iterator[Grid]:
    """Every grid whose size divides `units`."""
    for down in range(1, units + 1):
        yield from ((down, across) for across in range(1, units // down + 1) if units % (down * across) == 0)


def _least_work(tilings: list[Tiling]) -> list[Tiling]:
    """Return the tilings that give a unit the least work. Where units must idle, replicas are preferred to padding."""

    def work(tiling: Tiling) -> tuple[int, int]:
        return tiling.share[0] * tiling.share[1], tiling.grid[0] * tiling.grid[1]

    least = min(map(work, tilings))
    return [each for each in tilings if work(each) == least]


def _most_columns(kernel: ir.Kernel, chip: Chip) -> int:
    """The widest wgmma that the registers at launch allow, also after a pipelined loop has been given a producer."""
    producer = WARPGROUP * any(isinstance(stmt, ir.For) and stmt.stages for stmt in ir.walk(kernel.body))
    registers = chip.register_limit(min(kernel.threads + producer, chip.threads_per_block), kernel.min_blocks)
    return max(2 * (registers - wgmma.WORKING_REGISTERS), 8)


def _mnk(gemm: ir.Gemm, swapped: bool) -> tuple[int, int, int]:
    m, n, k = gemm.mnk
    return (n, m, k) if swapped else (m, n, k)


def _warpgroup_tilings(gemm: ir.Gemm, group: Group, kernel: ir.Kernel, chip: Chip, swapped: bool) -> list[Tiling]:
    (m, n, k), (a, b) = _mnk(gemm, swapped), (each.dtype for each in Operand.both(gemm, swapped))
    most = _most_columns(kernel, chip)
    tilings = []
    for down, across in _grids(group.count // WARPGROUP):
        widths = [each for each in wgmma.column_counts(a) if each <= most and n % (each * across) == 0]
        if widths and m % (wgmma.ROWS * down) == 0:
            tilings.append(Tiling(warpgroup_atom(a, b, max(widths)), (m, n, k), (down, across), group, swapped))
    return _least_work(tilings)


def reads_in_place(operand: Operand, span: int, candidates: Candidates, place: Place) -> bool:
    """Whether wgmma can read an operand where it is, under some layout that its buffer may take."""
    return operand.buffer.scope is ir.Scope.SHARED and any(
        operand.fits_descriptor(layout_through(operand.buffer, each), span, place.facts)
        for each in candidates.of(operand.buffer.root)
    )


def _why_not_wgmma(
    gemm: ir.Gemm, place: Place, kernel: ir.Kernel, candidates: Candidates, chip: Chip, swapped: bool = False
) -> str | None:
    (m, n, k), (a, b), group = _mnk(gemm, swapped), Operand.both(gemm, swapped), place.group
    if not has_tensor_core_form(a.dtype, b.dtype):
        return f"it does not multiply {a.dtype} by {b.dtype}"
    if group.first % WARPGROUP or group.count % WARPGROUP:
        return f"threads {group.first} to {group.first + group.count - 1} are not whole warpgroups of {WARPGROUP}"
    for name, extent, unit in (("M", m, wgmma.ROWS), ("N", n, 8), ("K", k, wgmma.DEPTH_BYTES // a.dtype.bytes)):
        if extent % unit:
            return f"{name} = {extent} is not a multiple of {unit}"
    result = _warpgroup_tilings(gemm, group, kernel, chip, swapped)[0].result
    if result.slots > chip.registers_per_thread:
        return (
            f"each thread's share of the result needs {result.slots} registers, and it has {chip.registers_per_thread}"
        )
    if gemm.wait and result.copies > _MOST_REPLICAS:
        return f"{m} x {n} does not divide among {group.count // WARPGROUP} warpgroups"
    restaged_bytes = sum(
        operand.shape[0] * k * operand.dtype.bytes
        for operand in ((b,) if a.buffer.scope is ir.Scope.FRAGMENT else (a, b))
        if not reads_in_place(operand, operand.shape[0], candidates, place)
    )
    if restaged_bytes > max(free_shared_bytes(kernel, chip), 0):
        return "shared memory has no room to lay an operand out for it"
    return None


def _gains_from_swapping(
    gemm: ir.Gemm, place: Place, kernel: ir.Kernel, candidates: Candidates, context: Context
) -> bool:
    """wgmma takes 64 rows at a time, and only its first operand from registers. So a product of few rows, or with B in
    a fragment, is better transposed, if A is in shared memory and nothing then has to be copied."""
    chip, (b, a) = context.chip, Operand.both(gemm, swapped=True)
    if not (chip.has("wgmma") and context.options.wgmma and context.options.swap_operands):
        return False
    held = b.buffer.scope is ir.Scope.FRAGMENT
    if not gemm.wait or gemm.c.buffer.root.layout is not None or not (held or gemm.mnk[0] % wgmma.ROWS):
        return False
    if _why_not_wgmma(gemm, place, kernel, candidates, chip, swapped=True) is not None:
        return False
    (tiling, *_) = _warpgroup_tilings(gemm, place.group, kernel, chip, swapped=True)
    in_place = held or reads_in_place(b, wgmma.ROWS, candidates, place)
    return tiling.result.copies == 1 and in_place and reads_in_place(a, tiling.atom.mnk[1], candidates, place)


def _options(gemm: ir.Gemm, place: Place, kernel: ir.Kernel, candidates: Candidates, context: Context) -> list[Tiling]:
    """The tilings that are equally good for one product alone. There are none if it needs the scalar loop."""
    chip, group, a, b = context.chip, place.group, gemm.a.buffer.dtype, gemm.b.buffer.dtype
    no_wgmma = None
    if chip.has("wgmma") and context.options.wgmma:
        no_wgmma = _why_not_wgmma(gemm, place, kernel, candidates, chip)
        if no_wgmma is None:
            return _warpgroup_tilings(gemm, group, kernel, chip, False)
    atom = scaled_warp_atom(gemm) if gemm.scales else warp_atom(a, b, chip)
    if atom is None or group.first % atom.threads or group.count % atom.threads:
        reason = (
            f"{chip} has no matrix instruction for {a} by {b}"
            if atom is None
            else f"threads {group.first} to {group.first + group.count - 1} are not whole warps of {atom.threads}"
        )
        remark(
            "gemm", "no-tensor-cores", f"the product is a loop of scalar multiplications: {reason}", gemm.loc, slow=True
        )
        return []
    if no_wgmma:
        remark("gemm", "no-wgmma", f"the product uses mma.sync, not wgmma: {no_wgmma}", gemm.loc, slow=True)
    return _least_work([Tiling(atom, gemm.mnk, grid, group) for grid in _grids(group.count // atom.threads)])


def _families(kernel: ir.Kernel) -> dict[ir.Buffer, frozenset[ir.Buffer]]:
    """For each fragment, those that tile operations tie it to. A layout passes between them, or is converted."""
    families: dict[ir.Buffer, frozenset[ir.Buffer]] = {}
    for stmt in ir.walk(kernel.body):
        if isinstance(stmt, ir.TileOp):
            met = {each.root for each in ir.buffers_in((stmt,)) if each.scope is ir.Scope.FRAGMENT}
            joined = frozenset(met.union(*(families.get(each, ()) for each in met)))
            families.update(dict.fromkeys(joined, joined))
    return families


def _cost(gemm: ir.Gemm, tiling: Tiling, reduced: Mapping[ir.Buffer, int]) -> tuple[int, int, int]:
    """In order of weight: copies of the fragment operands, splits that go against the grain, and operand reads."""
    down, across = tiling.grid
    if tiling.swapped:  # the policy is about the user's rows, of which there are few; B is best not read twice
        return 0, across, sum(tiling.share) * gemm.mnk[2]
    a_held, b_held = (each.buffer.scope is ir.Scope.FRAGMENT for each in (gemm.a, gemm.b))
    is_wgmma = tiling.atom.kind == "wgmma"
    along = reduced.get(gemm.c.buffer.root)
    if gemm.policy is ir.WarpPolicy.FULL_COL:
        against = down
    elif gemm.policy is ir.WarpPolicy.FULL_ROW or is_wgmma or along == 1:
        against = across
    else:
        against = down if along == 0 else 0
    return across * a_held + down * (b_held and not is_wgmma), against, sum(tiling.share) * gemm.mnk[2]


def _agree(options: dict[ir.Gemm, list[Tiling]], reduced: Mapping[ir.Buffer, int]) -> dict[ir.Gemm, Tiling]:
    """Give as many products of one family as possible the same grid of warps."""

    def warps(tiling: Tiling) -> Grid:
        return tiling.grid[0] * tiling.atom.threads, tiling.grid[1]

    left = {gemm: {warps(each): each for each in tilings} for gemm, tilings in options.items()}
    chosen: dict[ir.Gemm, Tiling] = {}

    def rank(grid: Grid) -> tuple[int, ...]:
        costs = [_cost(gemm, tilings[grid], reduced) for gemm, tilings in left.items() if grid in tilings]
        return -len(costs), *map(sum, zip(*costs)), grid[1]

    while left:
        best = min((grid for tilings in left.values() for grid in tilings), key=rank)
        chosen |= {gemm: left.pop(gemm)[best] for gemm in list(left) if best in left[gemm]}
    return chosen


def choose_tilings(kernel: ir.Kernel, candidates: Candidates, context: Context) -> dict[tuple[ir.Gemm, Group], Tiling]:
    """A tiling for each product that a matrix instruction can do."""
    families = _families(kernel)
    reduced = {
        stmt.src.buffer.root: int(stmt.dim == len(stmt.src.extents) - 1)
        for stmt in ir.walk(kernel.body)
        if isinstance(stmt, ir.Reduce)
    }
    members: dict[tuple[frozenset[ir.Buffer] | None, Group], list[tuple[ir.Gemm, Place]]] = {}
    for stmt, place in walk_places(kernel.body, Place.of(kernel)):
        if isinstance(stmt, ir.Gemm):
            members.setdefault((families.get(stmt.c.buffer.root), place.group), []).append((stmt, place))
    grouped: dict[tuple[frozenset[ir.Buffer] | None, Group], dict[ir.Gemm, list[Tiling]]] = {}
    for key, products in members.items():
        # A family is transposed as a whole or not at all, and not if it is reduced along its rows, as in a softmax.
        by_rows = any(reduced.get(each) for each in key[0] or ())
        swaps = not by_rows and all(_gains_from_swapping(*each, kernel, candidates, context) for each in products)
        for gemm, place in products:
            if swaps:
                grouped.setdefault(key, {})[gemm] = _warpgroup_tilings(gemm, place.group, kernel, context.chip, True)
            elif options := _options(gemm, place, kernel, candidates, context):
                grouped.setdefault(key, {})[gemm] = options
    return {
        (gemm, group): tiling
        for (_, group), options in grouped.items()
        for gemm, tiling in _agree(options, reduced).items()
    }
