"""Lets a launch start while the one before it ends, and places the wait that makes that safe.

Every thread waits before its first access to global memory, but for loads of constant tensors. It also waits before it
ends: the next launch waits only for this one, which must therefore outlast all earlier ones.
"""

from __future__ import annotations

import math
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.blocks import block_count
from glasstile.analysis.launch_overlap import ahead_of_wait, tensors_touched
from glasstile.diagnostics import remark
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.chips import Chip
from glasstile.isa.extern import ExternCall
from glasstile.isa.nvidia.copies import PrefetchToL2
from glasstile.isa.nvidia.dependent_launch import TriggerLaunch, WaitForLaunch, is_dependent, waits
from glasstile.isa.nvidia.ptx import Ptx
from glasstile.isa.nvidia.tcgen05 import Allocate
from glasstile.passes.context import VECTOR_BYTES, Context, program_pass

_EARLY_BYTES = 256  # of each thread's registers, for loads that are moved ahead of the wait
_EARLY_SHARE = 2  # and at most this fraction of the registers that it may have
# A smaller tensor is likely to be in L2 already. Prefetches of larger ones cost a model of 1B weights 2% on an H200.
_PREFETCHED_BYTES = range(128 << 10, 4 << 20)
_SPARSE_GRID = 0.75  # blocks for each multiprocessor of the chip, so that its smaller cards have one each too
_SMALL_SHARED_BYTES = 16 << 10


@frozen
class _Launch:
    kernel: ir.Kernel
    constants: frozenset[ir.Buffer]
    in_chain: bool  # its function has other launches

    def must_wait(self, stmt: ir.Stmt) -> bool:
        """Whether the statement itself, without those nested in it, may run only after the wait."""
        is_unseen = ir.is_call(stmt, Ptx, ExternCall) and not stmt.instruction.pure
        if is_unseen or isinstance(stmt, ir.Return) or ir.is_call(stmt, Allocate):
            return True
        return not self.constants.issuperset(tensors_touched(stmt, self.kernel))

    def is_early(self, stmt: ir.Stmt) -> bool:
        return not any(map(self.must_wait, ir.walk((stmt,))))

    def with_wait(self, body: ir.Body) -> ir.Body:
        """Return `body` such that every path through it waits in time. The user's own waits stay."""
        wait = ir.Call(WaitForLaunch(), loc=self.kernel.loc)
        for at, stmt in enumerate(body):
            if ir.is_call(stmt, WaitForLaunch):
                return body
            if self.is_early(stmt):
                continue
            if isinstance(stmt, ir.If) and waits(stmt) and not self.must_wait(stmt):
                return (*body[:at], ir.map_bodies(stmt, self.with_wait), *body[at + 1 :])
            if waits(*body[at:]) and any(tensors_touched(each, self.kernel) for each in ir.walk((stmt,))):
                message = "the launch waits here, ahead of its `T.pdl_sync()`; only constant tensors are read earlier"
                remark("launch", "earlier-wait", message, stmt.loc, slow=True)
            return (*body[:at], wait, *body[at:])
        return (*body, wait)

    def with_loads_first(self, body: ir.Body, room_bytes: int) -> ir.Body:
        """Move loads of constants into registers, with the names that they need, ahead of all that must wait."""
        first = next((at for at, stmt in enumerate(body) if not self.is_early(stmt)), len(body))
        moved: list[ir.Stmt] = []
        passed: list[ir.Stmt] = []
        for stmt in body[first:]:
            if not self.constants.isdisjoint(ir.roots_read(stmt)) and (group := self._movable(stmt, passed)):
                size_bytes = sum(root.size_bytes for root in ir.roots_written(*group))
                if size_bytes <= room_bytes:
                    room_bytes -= size_bytes
                    moved += group
                    passed = [each for each in passed if each not in group]
                    continue
            passed.append(stmt)
        if moved:
            names = ", ".join(sorted(f"`{each.name}`" for each in self.constants & ir.roots_read(*moved)))
            remark("launch", "early-loads", f"loads of {names} start before the launch waits", moved[-1].loc)
        return (*body[:first], *moved, *passed)

    def _movable(self, load: ir.Stmt, passed: list[ir.Stmt]) -> list[ir.Stmt]:
        """Return `load` after the `Let`s that it needs, if they may all run ahead of `passed`."""
        group, needed = [load], ir.free_vars((load,))
        for stmt in reversed(passed):
            if not needed.isdisjoint(stmt.defines()):
                group.insert(0, stmt)
                needed |= ir.free_vars((stmt,))
        others = [each for each in passed if each not in group]
        read, written = ir.roots_read(*group), ir.roots_written(*group)
        is_free = (
            all(isinstance(each, ir.Let | ir.Store | ir.Move | ir.If | ir.For) for each in ir.walk(group))
            and all(root.scope is ir.Scope.LOCAL for root in (read - self.constants) | written)
            and all(map(self.is_early, group))
            and written.isdisjoint(ir.buffers_in(others))
            and read.isdisjoint(ir.roots_written(*others))
            and not any(isinstance(each, ir.Return | ir.Assert | ir.Assume) for each in ir.walk(others))
        )
        return group if is_free else []

    def obstacle(self) -> str | None:
        """Say why the compiler leaves this launch in turn, if it does. The user's waits overrule only its speed."""
        if any(map(_may_pass_a_wait, ir.walk(self.kernel.body))):
            return "the loads in its own C or PTX could be moved ahead of a wait"
        if waits(*self.kernel.body):
            return None
        streamed = {
            each.src.buffer.root for each in ir.walk(self.kernel.body) if isinstance(each, ir.Move) and each.evict_first
        }
        read_only = set(self.kernel.read_only)
        if not self.constants and (streamed or _loads_after_stores(self.kernel.body, read_only)):
            return "it gains more from loading its inputs as read-only, which they are not while another launch runs"
        return None


def _may_pass_a_wait(stmt: ir.Stmt) -> bool:
    """Whether it is the user's code, and may hold a load that NVIDIA's compiler is free to move."""
    if not (isinstance(stmt, ir.Call) and isinstance(ptx := stmt.instruction, Ptx)):
        return ir.is_call(stmt, ExternCall)
    may_load = bool(ptx.modes(0)) and "l" in ptx.constraints
    return ".nc" in ptx.text or "ldu." in ptx.text or (ptx.pure and may_load)


def _loads_after_stores(body: ir.Body, tensors: set[ir.Buffer]) -> bool:
    """Return whether a thread may load from `tensors` after a store to global memory."""
    stored = False
    for stmt in body:
        stores = any(root.scope is ir.Scope.GLOBAL for root in ir.roots_written(stmt))
        if stored or (stores and isinstance(stmt, ir.For | ir.While)):
            if not tensors.isdisjoint(ir.roots_read(stmt)):
                return True
        elif stores and any(_loads_after_stores(inner, tensors) for inner in ir.bodies(stmt)):
            return True
        stored = stored or stores
    return False


def _is_brief(kernel: ir.Kernel) -> bool:
    """Whether a block runs no real loop. Beside a long one, the next launch would crowd onto the idle processors."""
    loops = (stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.For | ir.While))
    return all(isinstance(loop, ir.For) and loop.unroll for loop in loops)


def _with_trigger(kernel: ir.Kernel, body: ir.Body, chip: Chip) -> ir.Body:
    """It follows the wait, so the next launch overlaps this one alone. Without it, a block's end is its trigger."""
    if not _is_brief(kernel) or any(ir.is_call(stmt, TriggerLaunch, Allocate) for stmt in ir.walk(body)):
        return body
    at = next((at + 1 for at, stmt in enumerate(body) if waits(stmt)), len(body))
    trigger: ir.Body = (ir.Call(TriggerLaunch(), loc=kernel.loc),)
    blocks, most = block_count(kernel), chip.sm_count * chip.blocks_per_sm
    if (count := ir.as_int(blocks)) is None:
        trigger = (ir.If(blocks <= most, trigger, loc=kernel.loc),)
    elif count > most:  # in a grid of many waves it would only slow the start of new blocks
        return body
    return (*body[:at], *trigger, *body[at:])


def _prefetches(body: ir.Body, known: frozenset[ir.Var], names: dict[ir.Var, ir.Expr]) -> ir.Body:
    """Return the loops and branches of `body`, with a prefetch for each vector that a block loads from its own part of
    a tensor. Whatever depends on memory, or on a variable that is neither `known` nor in `names`, is left out.
    """
    names, found = dict(names), list[ir.Stmt]()

    def is_known(*values: ir.Expr) -> bool:
        return not ir.loads(*values) and all(each.vars <= known for each in values)

    for stmt in body:
        if any(isinstance(each, ir.Return | ir.Assert | ir.Break | ir.Continue) for each in ir.walk((stmt,))):
            break  # it may be what keeps the later addresses in bounds
        match stmt:
            case ir.Let(var, value):
                names[var] = ir.substitute(value, names)
            case ir.Move() if stmt.src.buffer.scope is ir.Scope.GLOBAL:
                address, tensor = ir.substitute(stmt.src, names), stmt.src.buffer.root
                pays = all(isinstance(each, int) for each in tensor.shape) and tensor.size_bytes in _PREFETCHED_BYTES
                is_wide = stmt.count * stmt.src.buffer.dtype.bytes == VECTOR_BYTES
                if pays and is_wide and is_known(address) and not address.vars.isdisjoint(ir.BLOCK):
                    found.append(ir.Call(PrefetchToL2(), (address,), loc=stmt.loc))
            case ir.For() if is_known(extent := ir.substitute(stmt.extent, names)):
                if inner := _prefetches(stmt.body, known | {stmt.var}, names):
                    found.append(replace(stmt, extent=extent, body=inner))
            case ir.If() if is_known(condition := ir.substitute(stmt.condition, names)):
                then, otherwise = (_prefetches(arm, known, names) for arm in ir.bodies(stmt))
                if then or otherwise:
                    found.append(replace(stmt, condition=condition, then=then, otherwise=otherwise))
    return tuple(found)


def _with_prefetches(kernel: ir.Kernel, body: ir.Body, context: Context) -> ir.Body:
    """Ask L2, ahead of the wait, for what is loaded behind it. That is safe even where the launch before writes it."""
    blocks = [extent for each in kernel.grid if (extent := ir.as_int(each)) is not None]
    wave = context.chip.sm_count * context.chip.occupancy(kernel.threads)  # later blocks start when the wait is over
    if not _is_brief(kernel) or len(blocks) < len(kernel.grid) or math.prod(blocks) > wave:
        return body
    at = next(at for at, stmt in enumerate(body) if waits(stmt))
    known = kernel.free_vars.union(*(stmt.defines() for stmt in body[:at]))
    if found := _prefetches(body[at:], known, {}):
        names = ", ".join(sorted({f"`{each.root.name}`" for each in ir.buffers_in(found)}))
        remark("launch", "early-prefetch", f"L2 is asked for {names} before the launch waits", found[0].loc)
    return (*body[:at], *ir.with_fresh_vars(found), *body[at:])


def _overlapped(launch: _Launch, context: Context) -> ir.Kernel:
    kernel, chooses = launch.kernel, context.options.dependent_launch
    by_hand, body = waits(*kernel.body), kernel.body
    if any(ir.is_call(stmt, Allocate) for stmt in ir.walk(body)):
        # A block of the next launch could take the tensor memory first, and hold it while it waits for this one.
        body = ir.rewrite(body, lambda stmt: () if ir.is_call(stmt, TriggerLaunch) else stmt)
        kernel = replace(kernel, body=body)
    if kernel.cooperative or not (by_hand or chooses):
        return kernel
    if obstacle := launch.obstacle():
        remark("launch", "launch-in-turn", f"`{kernel.name}` does not start early: {obstacle}", kernel.loc)
        return replace(kernel, body=ir.rewrite(body, lambda stmt: () if ir.is_call(stmt, WaitForLaunch) else stmt))
    if launch.constants and not by_hand:
        registers = context.chip.register_limit(kernel.threads, kernel.min_blocks)
        body = launch.with_loads_first(body, min(_EARLY_BYTES, 4 * registers // _EARLY_SHARE))
    body = launch.with_wait(body)
    if context.options.prefetch_early and launch.in_chain and not by_hand:
        body = _with_prefetches(kernel, body, context)

    def coherent(stmt: ir.Stmt) -> ir.Stmt:
        if isinstance(stmt, ir.Move) and stmt.evict_first and stmt.src.buffer.root not in launch.constants:
            return replace(stmt, evict_first=False)
        return stmt

    # ptxas moves a read-only load across the wait in either direction: too early for an input, too late for a weight.
    early = {tensor for stmt in ahead_of_wait(body) for tensor in tensors_touched(stmt, kernel)}
    read_only = tuple(each for each in kernel.read_only if each in launch.constants - early)
    body = ir.rewrite(_with_trigger(kernel, body, context.chip) if chooses else body, coherent)
    return replace(kernel, body=body, read_only=read_only)


def _with_carveout(kernel: ir.Kernel, chain: tuple[ir.Kernel, ...], chip: Chip) -> ir.Kernel:
    """Ask for the shared memory of one block and of a neighbour, where the driver would make room for all that fit.

    Only an idle multiprocessor changes how much of its memory is L1, and launches that overlap never leave it idle.
    L1 holds the loads in flight, so the later launches would stream more slowly: by 12% in a decode step on an H200.
    """
    own_bytes, blocks = kernel.shared_bytes or 0, ir.as_int(block_count(kernel))
    others = [each.shared_bytes or 0 for each in chain if each is not kernel]
    is_sparse = blocks is not None and blocks <= chip.sm_count * _SPARSE_GRID and kernel.cluster == 1
    if not (others and is_sparse and own_bytes > max(*others, _SMALL_SHARED_BYTES) and is_dependent(kernel)):
        return kernel
    if not all(map(_is_brief, chain)):
        return kernel
    percent = math.ceil(100 * (own_bytes + max(others) + 2 * chip.reserved_shared_bytes) / chip.shared_bytes_per_sm)
    message = f"`{kernel.name}` has one block on a multiprocessor, and leaves the rest of the shared memory to L1"
    remark("launch", "small-carveout", message, kernel.loc)
    return replace(kernel, carveout=min(percent, 100))


@program_pass(needs={"evict_streams_first"})
def overlap_launches(program: ir.Program, context: Context) -> ir.Program:
    """Place the waits and triggers of dependent launch, and complete those that the user has placed."""
    if not context.chip.has(WaitForLaunch.needs):
        return program
    promised = [each for each in program.tensors if each.constant]
    touches = (tensors_touched(stmt, kernel) for kernel in program.kernels for stmt in ir.walk(kernel.body))
    written = {tensor for each in touches for tensor, writes in each.items() if writes} if promised else set()
    for tensor in (each for each in promised if each in written):
        message = f"`{tensor.name}` is annotated constant, but this function writes it, so its loads wait"
        remark("launch", "not-constant", message, tensor.loc, slow=True)
    constants = frozenset(each for each in promised if each not in written and not each.may_overlap)

    def overlapped(kernel: ir.Kernel) -> ir.Kernel:
        used = (*kernel.buffers, *(each.buffer.root for each in kernel.tensor_maps))
        return _overlapped(_Launch(kernel, constants.intersection(used), len(program.kernels) > 1), context)

    chain = tuple(map(overlapped, program.kernels))
    return replace(program, kernels=tuple(_with_carveout(each, chain, context.chip) for each in chain))
