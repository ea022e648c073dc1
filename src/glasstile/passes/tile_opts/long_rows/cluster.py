"""A row that one block's shared memory cannot hold is shared out among the blocks of a cluster.

Each block keeps and sweeps its own stretch. The results of a reduction meet in every block's shared memory, so all have
the same small fragments and variables, and all run the lines that compute those. Only the first stores them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce

from glasstile import ir
from glasstile.analysis.blocks import observes_blocks
from glasstile.analysis.dependence import is_pinned, reads, writes
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.nvidia.cluster import StoreRemote
from glasstile.isa.nvidia.sync import ClusterBarrier
from glasstile.passes.context import VECTOR_BYTES, Context
from glasstile.passes.tile_opts.long_rows.cut import CannotStream
from glasstile.passes.tile_opts.reductions import combine
from glasstile.passes.tile_opts.tiles import parallel, temporary

CLUSTER_SIZES = (2, 4, 8)


def _tensors(roots: set[ir.Buffer]) -> set[ir.Buffer]:
    return {each for each in roots if each.scope is ir.Scope.GLOBAL}


def can_spread(kernel: ir.Kernel, body: ir.Body, parents: Sequence[ir.Stmt], context: Context) -> bool:
    """Whether several blocks could run `body`, within `parents`, while each runs the rest of the kernel as it is."""
    if not (context.chip.has("cluster") and context.options.cluster_rows) or kernel.cluster > 1 or kernel.block_order:
        return False
    if not kernel.implicit_barriers or not all(isinstance(each, ir.If) for each in parents):
        return False
    inside, stmts = set(ir.walk(body)), list(ir.walk(kernel.body))
    if observes_blocks(kernel) or any(isinstance(each, ir.Gemm | ir.Scan) or _is_ordering(each) for each in stmts):
        return False
    outside = [ir.with_bodies(each, [()] * len(ir.bodies(each))) for each in stmts if each not in inside]
    return _tensors(reads(*outside) | writes(*outside)).isdisjoint(writes(*kernel.body))


def _is_ordering(stmt: ir.Stmt) -> bool:
    """Whether the statement itself waits, signals, jumps or prints."""
    return not ir.bodies(stmt) and not isinstance(stmt, ir.Assume) and is_pinned(stmt)


@frozen
class Share:
    """Block `rank` of `blocks` takes `length` positions from `start` on. The first also takes the few left over."""

    blocks: int
    length: int
    slack: int  # the positions by which the stretches may be moved, to where a misaligned row has a boundary
    rank: ir.Var

    @staticmethod
    def of(blocks: int, positions: int, is_misaligned: bool) -> Share:
        slack = VECTOR_BYTES * is_misaligned
        return Share(blocks, (positions - slack) // (blocks * VECTOR_BYTES) * VECTOR_BYTES, slack, ir.Var("rank"))

    @property
    def start(self) -> ir.Expr:
        return self.rank * self.length

    def by_first(self, body: ir.Body) -> ir.Body:
        return (ir.If(ir.eq(self.rank, 0), body, loc=body[0].loc),)

    def stored_once(self, stmt: ir.Stmt) -> ir.Body:
        """Return a statement that all blocks reach, so that it changes a tensor only in the first."""
        if not _tensors(written := writes(stmt)):
            return (stmt,)
        if written != _tensors(written) or stmt.defines():
            raise CannotStream("this line both stores and computes", stmt.loc)
        return self.by_first((stmt,))

    def reduced(self, stmt: ir.Reduce) -> ir.Body:
        """Return a reduction whose terms are spread over the cluster. Every block combines them in the same order."""
        dst, loc = stmt.dst.buffer, stmt.loc
        if dst.dtype == ir.BOOL:
            raise CannotStream("truth values are not exchanged between blocks", loc)
        own = temporary(dst, "own", ir.Scope.FRAGMENT, dst.shape)
        slots = replace(temporary(dst, "by_block", ir.Scope.SHARED, (self.blocks, *dst.shape)), by_hand=True)

        def send(at: tuple[ir.Var, ...]) -> ir.Body:
            bits = ir.bitcast(ir.Load(own, at), ir.unsigned(dst.dtype.bits))
            word, place = ir.cast(bits, ir.unsigned(max(dst.dtype.bits, 32))), ir.Address(slots, (self.rank, *at))
            store = StoreRemote(dst.dtype.bytes)
            return tuple(ir.Call(store, (place, ir.Const(peer), word), loc=loc) for peer in range(self.blocks))

        def receive(at: tuple[ir.Var, ...]) -> ir.Stmt:
            terms = [ir.Load(slots, (peer, *at)) for peer in range(self.blocks)]
            total = reduce(partial(combine, stmt), terms if stmt.clear else [ir.Load(dst, at), *terms])
            return ir.Store(dst, at, total, loc=loc)

        return (
            replace(stmt, dst=ir.Region.whole(own), clear=True),
            parallel(dst.shape, send, loc),
            ir.Call(ClusterBarrier(), loc=loc),
            parallel(dst.shape, receive, loc),
        )

    def launched(self, kernel: ir.Kernel) -> ir.Kernel:
        """Return the kernel with a cluster in place of each block."""
        block, (width, height, depth) = ir.BLOCK[0], kernel.grid
        body = ir.substitute(kernel.body, {block: block // self.blocks, self.rank: block % self.blocks})
        return replace(kernel, grid=(width * self.blocks, height, depth), cluster=self.blocks, body=body)


def in_order(steps: Sequence[ir.Body]) -> Iterator[ir.Stmt]:
    """Yield the steps, with a cluster barrier wherever one block might overtake another's access to a tensor.

    One also comes before the first exchange, as a block's shared memory exists only once it has started.
    """
    read: set[ir.Buffer] = set()
    written: set[ir.Buffer] = set()
    has_met = False
    for step in steps:
        exchanges = any(ir.is_call(each, ClusterBarrier) for each in step)
        now_read, now_written = _tensors(reads(*step)), _tensors(writes(*step))
        if (exchanges and not has_met) or now_written & (read | written) or now_read & written:
            yield ir.Call(ClusterBarrier(), loc=step[0].loc)
            read, written, has_met = set(), set(), True
        yield from step
        read, written = (set(), set()) if exchanges else (read | now_read, written | now_written)
