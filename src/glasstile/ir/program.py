"""A whole function: its parameters and its launches. Launchers, the simulator and exported C all read this."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from glasstile.diagnostics import NOWHERE, Location
from glasstile.diagnostics.frozen import frozen, frozen_by_identity
from glasstile.ir.buffer import Buffer
from glasstile.ir.expr import SM_COUNT, Expr, Var
from glasstile.ir.schedule import ScheduledLoop
from glasstile.ir.stmt import Body, GridBarrier
from glasstile.ir.visit import buffers_in, free_vars, walk

MAX_GRID = (2**31 - 1, 65535, 65535)  # blocks along each axis of a launch
MAX_THREADS = 1024  # in a block


@frozen
class PixelBox:
    """The positions that TMA's im2col mode visits in each image, for each spatial dimension, fastest first.

    They are `strides` apart, from the index `lower` up to the last index plus `upper`.
    """

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    strides: tuple[int, ...]


@frozen_by_identity
class TensorMap:
    """A TMA descriptor over a global tensor, built by the host for each call. In the kernel, `var` is its address.

    Dimensions are listed fastest first, as the driver takes them. `strides_bytes` omits the first, whose elements are
    adjacent. The expressions use the program's scalars and sizes only. Reads past the edge give zero.
    A map with `pixels` is for the im2col mode. Its `box` holds the channels and the pixels of one load, and then ones.
    """

    var: Var
    buffer: Buffer
    extents: tuple[Expr, ...]
    strides_bytes: tuple[Expr, ...]
    box: tuple[int, ...]
    swizzle_bytes: int  # 0, 32, 64 or 128
    pixels: PixelBox | None = None


@frozen_by_identity
class Kernel:
    """One launch. Its shared, fragment and local buffers are those that its body mentions; they start undefined.

    grid               Three extents over the program's scalars, its sizes and `SM_COUNT`.
    implicit_barriers  The statements of a group are ordered among its threads with no `Barrier` between them.
    per_thread         No tile operation, role or fragment is left, and the body initialises its own mbarriers.
    cluster            Blocks per cluster, along x.
    paired             The two blocks of each cluster share their `tcgen05` products.
    block_order        From `T.use_swizzle`: the panel size and "row" or "column".
    layout_hints       `(buffer, layout)` from `T.annotate_layout` on shared buffers; they affect speed only.
    shared_bytes       The size of the block's one dynamic shared array, 1024-byte aligned, once allocated.
    carveout           The percentage of a multiprocessor's most shared memory to ask for; the rest serves as L1.
    min_blocks         The blocks per multiprocessor that registers must leave room for.
    read_only          The tensors that nothing writes during the launch, under any name.
    lean_registers     Where `min_blocks` is 1, the device compiler is left to trade registers for resident blocks.
    bounds_thread      The device compiler is told the range of the thread index, and drops the guards of padding.
    prelude            C source that goes before the kernel.
    schedule           What the scheduler chose for each pipelined loop. No pass reads it.
    """

    name: str
    grid: tuple[Expr, Expr, Expr]
    threads: int
    body: Body
    implicit_barriers: bool = True
    per_thread: bool = False
    cluster: int = 1
    paired: bool = False
    block_order: tuple[int, str] | None = None
    layout_hints: tuple[tuple[Buffer, Any], ...] = ()
    tensor_maps: tuple[TensorMap, ...] = ()
    shared_bytes: int | None = None
    carveout: int | None = None
    min_blocks: int = 1
    lean_registers: bool = False
    bounds_thread: bool = False
    read_only: tuple[Buffer, ...] = ()
    prelude: str = ""
    schedule: tuple[ScheduledLoop, ...] = ()
    loc: Location = NOWHERE

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        """Every buffer that the body mentions, and the root of each, in order of first appearance."""
        return tuple(buffers_in(self.body))

    @cached_property
    def free_vars(self) -> frozenset[Var]:
        """What the body takes from outside: scalars, sizes, tensor maps and the built-in variables."""
        return frozenset(free_vars(self.body))

    @cached_property
    def cooperative(self) -> bool:
        return any(isinstance(stmt, GridBarrier) for stmt in walk(self.body))


@frozen_by_identity
class Program:
    """Launches in sequence.

    params   Global root buffers and scalars, in the order of the function's signature.
    sizes    The dynamic sizes and strides that are not parameters themselves, in order of first appearance.
    scratch  Global buffers that the runtime allocates for each call.
    outputs  The positions in `params` that an eager-style function declared with `T.empty`, in order of return.

    Passes keep the order and the names of `params`, `sizes` and `scratch`, though they may replace the buffers.
    """

    name: str
    params: tuple[Buffer | Var, ...]
    kernels: tuple[Kernel, ...]
    sizes: tuple[Var, ...] = ()
    scratch: tuple[Buffer, ...] = ()
    outputs: tuple[int, ...] = ()
    loc: Location = NOWHERE

    @property
    def tensors(self) -> tuple[Buffer, ...]:
        """The global roots: parameters, then scratch."""
        return (*(param for param in self.params if isinstance(param, Buffer)), *self.scratch)

    @property
    def scalars(self) -> tuple[Var, ...]:
        """The scalar parameters, then the sizes."""
        return (*(param for param in self.params if isinstance(param, Var)), *self.sizes)

    def arguments(self, kernel: Kernel) -> tuple[TensorMap | Buffer | Var, ...]:
        """What one launch is passed, in order: tensor maps by value, pointers, then scalars. Only what it uses."""
        pointers = (tensor for tensor in self.tensors if tensor in kernel.buffers)
        scalars = (var for var in (*self.scalars, SM_COUNT) if var in kernel.free_vars)
        return (*kernel.tensor_maps, *pointers, *scalars)

    def __repr__(self) -> str:
        from glasstile.ir.printer import format_program

        return format_program(self)
