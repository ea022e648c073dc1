"""The order of the passes."""

from __future__ import annotations

from glasstile import ir
from glasstile.isa.chips import Chip
from glasstile.isa.nvidia.stamps import Sampling
from glasstile.passes import printing
from glasstile.passes.block_scales import order_scales, prepare_block_scales
from glasstile.passes.context import Context, Pass
from glasstile.passes.epilogue.by_warpgroups import store_by_warpgroups
from glasstile.passes.epilogue.outputs import split_outputs
from glasstile.passes.epilogue.tma_stores import store_with_tma
from glasstile.passes.gemm import plan_products
from glasstile.passes.gemm.halves import halve_products
from glasstile.passes.gemm.more_threads import add_threads
from glasstile.passes.gemm.one_warpgroup import gather_warpgroup_steps
from glasstile.passes.gemm.sparse import use_sparse_tensor_cores
from glasstile.passes.gemm.tcgen05_by_hand import lower_tensor_memory
from glasstile.passes.gemm.tcgen05_scheduled import schedule_tensor_memory
from glasstile.passes.grid.cluster_copies import multicast_copies
from glasstile.passes.grid.dependent_launch import overlap_launches
from glasstile.passes.grid.order import order_blocks
from glasstile.passes.layouts import infer_layouts
from glasstile.passes.layouts.odd_tiles import stage_odd_tiles
from glasstile.passes.layouts.round_robin import assign_round_robin
from glasstile.passes.layouts.swizzle import swizzle_shared
from glasstile.passes.layouts.taps import fuse_taps
from glasstile.passes.legalize.atomics import expand_atomics
from glasstile.passes.legalize.fast_math import fast_math
from glasstile.passes.legalize.flatten import clean_up, flatten
from glasstile.passes.legalize.grid_barriers import expand_grid_barriers
from glasstile.passes.legalize.integers import legalize_integers
from glasstile.passes.legalize.overflow import exact_loop_counts, mark_wrapping
from glasstile.passes.legalize.pairs import pack_pairs
from glasstile.passes.legalize.read_only import find_read_only
from glasstile.passes.legalize.uniform_warps import mark_uniform_warps
from glasstile.passes.legalize.unrolling import choose_unrolling
from glasstile.passes.legalize.warp_ops import lower_warp_ops
from glasstile.passes.lower import lower_to_threads
from glasstile.passes.lower.copies import expand_copies
from glasstile.passes.lower.rescales import skip_rescales
from glasstile.passes.lower.selects import select_per_element
from glasstile.passes.lower.unpack import widen_bfloat16
from glasstile.passes.memory.allocate import allocate_shared
from glasstile.passes.memory.barriers import place_barriers, place_fences
from glasstile.passes.memory.eviction import evict_streams_first, evict_tiles_first
from glasstile.passes.normalize.control import structure_control
from glasstile.passes.normalize.copies import recognize_copies
from glasstile.passes.normalize.counters import replace_counters
from glasstile.passes.normalize.elementwise import merge_stores
from glasstile.passes.normalize.exponentials import expand_powers, fuse_exponentials
from glasstile.passes.normalize.forwarding import forward_stores
from glasstile.passes.normalize.live_ranges import split_live_ranges
from glasstile.passes.normalize.masks import elide_masks
from glasstile.passes.normalize.overruns import check_fragment_indices
from glasstile.passes.normalize.pairs import find_pairs
from glasstile.passes.normalize.products.common_arms import merge_arms
from glasstile.passes.normalize.products.decoding import decode_by_element
from glasstile.passes.normalize.products.index_tiles import expose_masks
from glasstile.passes.normalize.products.relays import keep_operands_in_registers
from glasstile.passes.normalize.products.scaled_steps import join_scaled_steps
from glasstile.passes.normalize.products.scores import keep_scores_in_place
from glasstile.passes.normalize.roles import find_roles
from glasstile.passes.normalize.scales import move_scales
from glasstile.passes.normalize.simplify import simplify
from glasstile.passes.normalize.single_updates import update_once
from glasstile.passes.normalize.target import bind_chip, specialize
from glasstile.passes.normalize.unroll import unroll_inner_loops
from glasstile.passes.schedule.loads.im2col import load_patches_by_tma
from glasstile.passes.schedule.loads.row_tables import read_tables_from_tensors
from glasstile.passes.schedule.loads.scale_tiles import load_scales_by_tma
from glasstile.passes.schedule.loads.through_shared import load_through_shared
from glasstile.passes.schedule.ordering.pins import check_pinned_schedules
from glasstile.passes.schedule.planner import schedule_loops
from glasstile.passes.schedule.roles.user_budgets import check_register_budgets
from glasstile.passes.schedule.stages import choose_pipelined_loops
from glasstile.passes.tile_opts.deferred_sums import defer_sums
from glasstile.passes.tile_opts.factoring import fold_factors
from glasstile.passes.tile_opts.fold_clear import fold_clear
from glasstile.passes.tile_opts.long_rows import stream_fragments
from glasstile.passes.tile_opts.packed import keep_tiles_packed
from glasstile.passes.tile_opts.reductions import expand_reductions
from glasstile.passes.tile_opts.scans import expand_scans
from glasstile.passes.tile_opts.selection import expand_selections
from glasstile.passes.tile_opts.tiles import demote_fragments, expand_tiles
from glasstile.passes.timing.anchors import anchor_stamps
from glasstile.passes.timing.stamps import stamp_time

# What the program means on this chip.
_MEANING = (
    bind_chip,
    check_pinned_schedules,
    printing.number_prints,
    find_roles,
    find_pairs,
    update_once,
    exact_loop_counts,
)

# One form for programs that mean the same. The rules that need single elements or layouts follow further down.
_NORMAL_FORM = (
    prepare_block_scales,
    mark_wrapping,
    use_sparse_tensor_cores,
    specialize,
    schedule_tensor_memory,
    lower_tensor_memory,
    assign_round_robin,
    simplify,
    check_fragment_indices,
    check_register_budgets,
    replace_counters,
    structure_control,
    expand_powers,
    expose_masks,
    merge_stores,
    forward_stores,
    decode_by_element,
    keep_tiles_packed,
    recognize_copies,
    merge_arms,
    unroll_inner_loops,
    keep_operands_in_registers,
    join_scaled_steps,
    keep_scores_in_place,
)

# Which thread holds each element, and where it lies in shared memory.
_LAYOUTS = (
    expand_selections,
    demote_fragments,
    add_threads,
    stream_fragments,
    read_tables_from_tensors,
    choose_pipelined_loops,
    load_through_shared,
    expand_scans,
    order_scales,
    plan_products,
    swizzle_shared,
    expand_tiles,
    move_scales,
    split_live_ranges,
    fuse_taps,
    stage_odd_tiles,
    printing.detach_prints,
    infer_layouts,
)

# What follows from those layouts.
_ON_LAYOUTS = (
    printing.lower_prints,
    fuse_exponentials,
    elide_masks,
    fold_factors,
    fold_clear,
    defer_sums,
    expand_reductions,
    halve_products,
    gather_warpgroup_steps,
)

# When each tile operation runs, and on which engine.
_SCHEDULE = (
    load_patches_by_tma,
    split_outputs,
    load_scales_by_tma,
    evict_tiles_first,
    schedule_loops,
    multicast_copies,
    store_with_tma,
    store_by_warpgroups,
    order_blocks,
    skip_rescales,
)

# Where shared buffers lie, and what orders the accesses to them.
_MEMORY = (
    expand_copies,
    allocate_shared,
    place_barriers,
    place_fences,
)

# The code of one thread.
_THREADS = (
    lower_to_threads,
    fast_math,
    pack_pairs,
    select_per_element,
    widen_bfloat16,
    lower_warp_ops,
    flatten,
    clean_up,
    mark_uniform_warps,
    printing.attach_log,
)

# What the printers only have to spell.
_LEGALIZING = (
    choose_unrolling,
    expand_atomics,
    expand_grid_barriers,
    legalize_integers,
    find_read_only,
    evict_streams_first,
)

# What "sim" runs first. These settle what a program means, and choose nothing.
TILE_PASSES: tuple[Pass, ...] = (*_MEANING, printing.lower_prints_of_tiles((*_NORMAL_FORM, *_LAYOUTS)), lower_warp_ops)


def passes_for(chip: Chip, timed: Sampling | None = None) -> tuple[Pass, ...]:
    """From the traced program to per-thread code. Each pass asks the chip what it has, so all chips share one list."""
    threads = _THREADS if timed is None else (stamp_time(timed), _THREADS[0], anchor_stamps, *_THREADS[1:])
    return (
        *_MEANING,
        *_NORMAL_FORM,
        *_LAYOUTS,
        *_ON_LAYOUTS,
        *_SCHEDULE,
        *_MEMORY,
        *threads,
        *_LEGALIZING,
        overlap_launches,
    )


def legalize(program: ir.Program, chip: Chip) -> ir.Program:
    """Prepare per-thread code that was built by hand, and so has met no pass, for the printers."""
    for each in _LEGALIZING:
        program = each.run(program, Context(chip))
    return program
