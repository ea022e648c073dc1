"""What a pass is, and what it is told."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from glasstile import ir
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.chips import Chip

VECTOR_BYTES = 16  # the widest access of one thread, and so the alignment that launches specialise on


@frozen
class Options:
    """What `pass_configs` can change. Each field `x` has the key `"gt.x"`. Only `fast_math` changes precision."""

    fast_math: bool = False
    implicit_barriers: bool = True
    vectorize: bool = True  # accesses of up to 16 bytes
    stream_fragments: bool = True  # fragments too large for registers are computed in chunks
    cluster_rows: bool = True  # a streamed row that shared memory cannot hold is spread over a cluster
    evict_first: bool = True  # a tensor larger than L2 that is read once does not push other data out
    evict_tiles_first: bool = True  # the same for a tensor that TMA loads
    async_copy: bool = True  # cp.async in pipelined loops
    read_ahead: bool = True  # scales and the like are read an iteration early
    scales_by_tma: bool = True  # in a short loop of products, the producer loads them instead
    tma: bool = True
    tma_im2col: bool = True  # TMA gathers the patches of a convolution
    wgmma: bool = True
    tcgen05: bool = True
    pair_blocks: bool = True  # two neighbouring blocks share their tcgen05 products, and each loads half of B
    swap_operands: bool = True  # a product of few rows, or with B in registers, is transposed to suit wgmma
    whole_scores: bool = True  # one warpgroup computes scores that are too narrow to divide
    stagger_outputs: bool = True  # the other warpgroup then adds its half of the output beside the next softmax
    warp_specialize: bool = True  # a producer warp that runs the TMA loads ahead
    persistent: bool = True  # one block per multiprocessor, looping over tiles
    next_tile_early: bool = True  # a persistent block loads what its next tile's loop holds, such as queries, ahead
    multicast: bool = True  # pairs of blocks that share a load
    multicast_small_grids: bool = True  # also where each block has only one tile, if its loop is long
    alternate_tiles: bool = True  # two warpgroups take a persistent block's tiles in turn, to hide a heavy epilogue
    always_alternate_tiles: bool = False  # the same for any kernel that can have it
    multicast_copies: bool = False  # one block loads for all that a `T.copy_cluster` names
    split_k: bool = True  # a cluster shares a long loop of products, where the grid leaves multiprocessors idle
    split_k_blocks: int = 0  # 2 or 4 to split among that many blocks, whatever the grid
    stream_k: bool = True  # the blocks that a last wave would leave idle take the ends of its tiles' sums
    always_stream_k: bool = False  # the same, however little it saves
    deepen_rings: bool = True  # a loop of products gets more stages than it asks for, where the room is free
    stage_results: bool = True  # an accumulator leaves through shared memory and TMA, in pieces if room is short
    warpgroup_stores: bool = True  # each warpgroup stages its own part of a result, and waits for no other
    share_fences: bool = True  # a slot that the threads read is released behind a fence that they need anyway
    overlap_products: bool = True  # products stay in flight past independent work and into the next iteration
    slice_operands: bool = True  # an operand in registers is computed in slices, each beside the last one's product
    merge_arms: bool = True  # products that both arms of a loop's branch have in common run outside it
    take_turns: bool = True  # consumer warpgroups alternate at the tensor cores
    short_turns: bool = True  # long arithmetic, such as the rescaling of a wide output, runs ahead of such a turn
    fold_clear: bool = True  # a zero fill becomes the product's own overwrite, where a mask is off too
    skip_rows: bool = True  # a warp skips the rows of a fragment that an update leaves as they are
    skip_rescales: bool = True  # so it does where a running softmax rescales its output by exactly 1
    fold_factors: bool = True  # under fast math, a constant factor of a sum joins the sum's own constants
    defer_reductions: bool = True  # a running sum crosses lanes once, after its loop
    balance_tiles: bool = True  # long tiles run first, or paired with short ones
    fill_last_round: bool = True  # the last of those go unpaired and longest first, so that all blocks end together
    add_threads: bool = True  # a second warpgroup, where the products of one would spill
    halve_products: bool = True  # a product that is used once runs in two halves, where the whole would spill
    unroll_products: bool = True  # a short loop that scales or dequantises between its products is unrolled
    dependent_launch: bool = True  # a launch starts while the one before it ends, and waits before it touches memory
    prefetch_early: bool = True  # in a chain of launches, a brief block asks L2 for what it will load behind that wait
    stmatrix: bool = True
    pack_pairs: bool = True  # 16-bit arithmetic and conversions two at a time


@frozen
class Context:
    """`unaligned` holds the positions in `Program.tensors` of the tensors that this variant assumes nothing about.

    Each of the others is *aligned*: it is not empty; its address, and each run-time stride but the last, is a positive
    multiple of `VECTOR_BYTES`; and its last stride, if a run-time value, is 1. A stride here is an entry of
    `Buffer.steps`, so a contiguous tensor with a dynamic last size has run-time strides.

    `overlapping` says that a tensor that the program writes may share memory with another argument.
    """

    chip: Chip
    options: Options = Options()
    unaligned: frozenset[int] = frozenset()
    overlapping: bool = False

    def __post_init__(self) -> None:
        if self.chip.has("tma") and not self.chip.has("wgmma"):
            # Multicast and turns at the tensor cores are known to pay only on Hopper, and sm_120 emulates the first.
            tma = self.options.tma and self.chip.has("setmaxnreg")
            object.__setattr__(self, "options", replace(self.options, tma=tma, multicast=False, take_turns=False))


@frozen
class Pass:
    """A pure function on programs, with a contract.

    `needs` names the passes that must have run, and `before` those that must not have run yet.
    """

    name: str
    run: Callable[[ir.Program, Context], ir.Program]
    needs: frozenset[str] = frozenset()
    before: frozenset[str] = frozenset()


def program_pass(
    needs: Iterable[str] = (), before: Iterable[str] = ()
) -> Callable[[Callable[[ir.Program, Context], ir.Program]], Pass]:
    return lambda function: Pass(function.__name__, function, frozenset(needs), frozenset(before))


def kernel_pass(
    needs: Iterable[str] = (), before: Iterable[str] = ()
) -> Callable[[Callable[[ir.Kernel, Context], ir.Kernel]], Pass]:
    """A pass that looks at one launch at a time."""

    def define(function: Callable[[ir.Kernel, Context], ir.Kernel]) -> Pass:
        def run(program: ir.Program, context: Context) -> ir.Program:
            return replace(program, kernels=tuple(function(kernel, context) for kernel in program.kernels))

        run.__doc__ = function.__doc__
        return Pass(function.__name__, run, frozenset(needs), frozenset(before))

    return define
