"""Asynchronous copies: `cp.async`, and TMA (PTX ISA, "Data Movement and Conversion: Asynchronous copy")."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from glasstile import ir
from glasstile.diagnostics.frozen import frozen
from glasstile.isa.machine import Asm
from glasstile.isa.nvidia.sync import Ordering
from glasstile.layout import swizzle_address


class _Transfer(Asm):
    """Its first input is written and its second is read."""

    orders = True

    def modes(self, position: int) -> tuple[ir.Mode, ...]:
        return ((ir.Mode.WRITE,), (ir.Mode.READ,))[position] if position < 2 else ()


@frozen
class CpAsync(_Transfer):
    """`(shared, global, present_bytes)`: copy 4, 8 or 16 bytes in this thread's open group.

    Only `present_bytes` are read, and the rest are written as zeros. With none present the source may be any address.
    """

    size_bytes: int
    name, needs = "cp.async", "cp.async"
    constraints = ("r", "l", "r")

    @property
    def text(self) -> str:
        return f"cp.async.{'cg' if self.size_bytes == 16 else 'ca'}.shared.global [%0], [%1], {self.size_bytes}, %2;"

    def __str__(self) -> str:
        return f"cp.async.{self.size_bytes}"


@frozen
class CpAsyncCommit(Ordering):
    name, needs = "cp.async.commit_group", "cp.async"
    text = "cp.async.commit_group;"


@frozen
class CpAsyncWait(Ordering):
    """Wait until at most `pending` of this thread's committed groups are in flight."""

    pending: int
    name, needs = "cp.async.wait_group", "cp.async"

    @property
    def text(self) -> str:
        return f"cp.async.wait_group {self.pending};"

    def __str__(self) -> str:
        return f"{self.name}.{self.pending}"


@frozen
class CpAsyncArrive(Ordering):
    """`(barrier)`: arrive once, when all of this thread's earlier `cp.async`s have landed."""

    name, needs = "cp.async.mbarrier.arrive.noinc", "cp.async"
    text = "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
    constraints = ("r",)


def _placeholders(first: int, count: int) -> str:
    return ", ".join(f"%{first + each}" for each in range(count))


@frozen
class TmaLoad(_Transfer):
    """`(shared, tensor_map, barrier, *coordinates)`, fastest coordinate first: load one box, and count its bytes on
    the barrier. With a `multicast` mask of ranks, it lands and counts at the same addresses in each of those blocks.

    A load `within_block` names its addresses as the block's own, without which sm_120 calls a routine of the driver.
    In the `im2col` mode, a 16-bit offset for each spatial dimension comes before the coordinates: see `im2col_pixels`.
    With `evict_first`, what it reads is the first to leave L2.
    A `paired` one lands in its own block, and counts on the barrier of the first block of the cluster.
    """

    rank: int
    multicast: int = 0
    within_block: bool = False
    paired: bool = False
    im2col: bool = False
    evict_first: bool = False
    name, needs = "tma.load", "tma"

    @property
    def offsets(self) -> int:
        return self.rank - 2 if self.im2col else 0

    @property
    def text(self) -> str:
        mode, mask = (".multicast::cluster", f", {self.multicast}") if self.multicast else ("", "")
        hint, policy = (".L2::cache_hint", ", policy") if self.evict_first else ("", "")
        space = "cta" if self.within_block and not self.multicast else "cluster"
        shape, offsets = (".im2col", f", {{{_placeholders(3, self.offsets)}}}") if self.im2col else ("", "")
        load = f"cp.async.bulk.tensor.{self.rank}d.shared::{space}.global{shape}.mbarrier::complete_tx::bytes{mode}"
        box = f"[%0], [%1, {{{_placeholders(3 + self.offsets, self.rank)}}}]"
        if self.paired:
            return f"{{ .reg .b32 at; mapa.shared::cluster.u32 at, %2, 0; {load}.cta_group::2 {box}, [at]{offsets}; }}"
        whole = f"{load}{hint} {box}, [%2]{offsets}{mask}{policy};"
        made = ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
        return f"{{ {made} {whole} }}" if self.evict_first else whole

    @property
    def constraints(self) -> tuple[str, ...]:
        return ("r", "l", "r", *"h" * self.offsets, *"r" * self.rank)

    def __str__(self) -> str:
        multicast = f".multicast.{self.multicast:#b}" if self.multicast else ""
        return (
            self.name + ".im2col" * self.im2col + multicast + ".pair" * self.paired + ".evict_first" * self.evict_first
        )


@frozen
class TmaStore(_Transfer):
    """`(tensor_map, shared, *coordinates)`: store one box, in this thread's open bulk group.

    If it `adds`, each element is added atomically, in the type that the map names.
    """

    rank: int
    adds: bool = False
    name, needs = "tma.store", "tma"

    @property
    def text(self) -> str:
        coordinates = _placeholders(2, self.rank)
        verb, mode = ("cp.reduce", ".add.tile") if self.adds else ("cp", "")
        return (
            f"{verb}.async.bulk.tensor.{self.rank}d.global.shared::cta{mode}.bulk_group [%0, {{{coordinates}}}], [%1];"
        )

    @property
    def constraints(self) -> tuple[str, ...]:
        return ("l", "r", *"r" * self.rank)

    def modes(self, position: int) -> tuple[ir.Mode, ...]:
        return (ir.Mode.ATOMIC,) if self.adds and position == 0 else super().modes(position)

    def __str__(self) -> str:
        return self.name + ".add" * self.adds


@frozen
class BulkCommit(Ordering):
    name, needs = "tma.commit_group", "tma"
    text = "cp.async.bulk.commit_group;"


@frozen
class BulkWait(Ordering):
    """Wait until at most `pending` of this thread's bulk groups are in flight, or with `read` are still reading.

    An `implicit` wait is the compiler's, for stores that it has handed to TMA.
    """

    pending: int = 0
    read: bool = True
    implicit: bool = False
    name, needs = "tma.wait_group", "tma"

    @property
    def text(self) -> str:
        return f"cp.async.bulk.wait_group{'.read' * self.read} {self.pending};"

    def __str__(self) -> str:
        return f"{self.name}{'.read' * self.read}.{self.pending}"


@frozen
class PrefetchTensorMap(Ordering):
    """`(tensor_map)`. It changes nothing but speed."""

    name, needs = "prefetch.tensormap", "tma"
    text = "prefetch.tensormap [%0];"
    constraints = ("l",)


@frozen
class PrefetchToL2(Ordering):
    """`(global)`: bring that address into L2, which all stores reach too. So it changes nothing but speed."""

    name, needs = "prefetch.global.L2", "ptx"
    text = "prefetch.global.L2 [%0];"
    constraints = ("l",)
    synchronizes = False


@frozen
class TmaPrefetch(Ordering):
    """`(tensor_map, *coordinates)`: start to bring one box into L2. It changes nothing but speed."""

    rank: int
    name, needs = "tma.prefetch", "tma"

    @property
    def text(self) -> str:
        return f"cp.async.bulk.prefetch.tensor.{self.rank}d.L2.global.tile [%0, {{{_placeholders(1, self.rank)}}}];"

    @property
    def constraints(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("l", *"r" * self.rank)


TMA_ALIGNMENT_BYTES = 128  # of the box in shared memory


def box_addresses(tensor_map: ir.TensorMap, shared_address: int) -> NDArray[np.int64]:
    """Return the shared address of each element of a box. The array's last axis is the box's fastest dimension."""
    dense = np.arange(math.prod(tensor_map.box), dtype=np.int64) * tensor_map.buffer.dtype.bytes + shared_address
    return swizzle_address(dense, tensor_map.swizzle_bytes).reshape(tensor_map.box[::-1])


IM2COL_BITS = {3: 16, 4: 8, 5: 5}  # by the tensor's rank: of each signed corner, and of each unsigned offset
IM2COL_MOST_STRIDE = 8


def im2col_pixels(
    box: ir.PixelBox, extents: Sequence[int], start: Sequence[int], offsets: Sequence[int], count: int
) -> NDArray[np.int64]:
    """Return `[pixel, index]`: the pixels that one load reads (PTX ISA, "im2col mode"), with the slowest index first.

    The arguments are fastest first, and leave out the channels. The load steps from `start` through the box, row after
    row and image after image, and reads at `offsets` from each position.
    """
    place, pixels = list(start), []
    for _ in range(count):
        pixels.append([index + offset for index, offset in zip(place, (*offsets, 0))][::-1])
        for axis, (lower, upper, stride) in enumerate(zip(box.lower, box.upper, box.strides)):
            place[axis] += stride
            if place[axis] < extents[axis] + upper:
                break
            place[axis] = lower
        else:
            place[-1] += 1
    return np.array(pixels, np.int64)
