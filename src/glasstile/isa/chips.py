"""The chips that we compile for: their limits, their usual number of multiprocessors, and their occupancy."""

from __future__ import annotations

from dataclasses import replace

from glasstile.diagnostics.frozen import frozen
from glasstile.ir import MAX_GRID, MAX_THREADS

KIB = 1024
MIB = 1024 * KIB
REGISTER_STEP = 8  # a thread's registers are allocated in multiples of this
_REGISTER_FILES = 4  # a multiprocessor has one for each scheduler, and all the registers of a warp lie in one


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step


@frozen
class Rates:
    """What one multiprocessor does in a cycle at its published peak, and roughly how long a load from L2 takes."""

    multiplies: int  # multiply-adds of 16-bit operands into float32, on the tensor cores
    operations: int = 128  # float32
    special_functions: int = 16
    shared_bytes: int = 128
    load_bytes: int = 64
    load_latency: int = 700  # cycles


@frozen
class Chip:
    """`features` names what the passes may use:

    ptx                         inline PTX, and all else that is printed as it
    cp.async, ldmatrix, mma     Ampere's asynchronous copy, matrix load and warp-wide product
    mbarrier                    barriers in shared memory
    fp8                         products of, and conversions to, e4m3 and e5m2
    bf16_arithmetic             bfloat16 sums and products, and its atomic sum; before Hopper there is only its fma
    stmatrix, vector_atomics    Hopper's matrix store and its two- and four-wide float atomics
    sm_90                       the other register-level instructions that came with Hopper and stayed
    tma, cluster                the copy engine and block clusters, of Hopper and later chips
    setmaxnreg                  register budgets. Only with them does the compiler choose TMA and a producer by itself
    wgmma                       Hopper's own warpgroup product
    tcgen05                     the products of sm_100a, which accumulate in tensor memory
    scaled_mma, scaled_tcgen05  the block-scaled products of sm_120a and of sm_100a
    tcgen05_int8, tcgen05_pairs those of 8-bit integers, and those that two blocks share
    launch_control              a running cluster can cancel one that has not started, and do its work
    mfma                        CDNA's wave-wide product

    `sm_count` is that of the chip's usual card. It is for choices that affect speed only: a launch asks the device.
    """

    name: str
    vendor: str  # "nvidia" or "amd"
    warp_size: int
    shared_bytes_per_block: int
    shared_bytes_per_sm: int
    threads_per_sm: int
    features: frozenset[str]
    sm_count: int
    threads_per_block: int = MAX_THREADS
    registers_per_sm: int = 64 * KIB
    registers_per_thread: int = 255
    reserved_shared_bytes: int = KIB  # what the driver takes from a multiprocessor for each block
    shared_step_bytes: int = 128  # a block's shared memory is allocated in multiples of this
    barriers: int = 16
    blocks_per_sm: int = 32
    l2_bytes: int = 128 * MIB  # that of the largest card with this chip, or more
    rates: Rates = Rates(1024, operations=64)

    def has(self, feature: str) -> bool:
        return feature in self.features

    @property
    def capability(self) -> int:
        """An NVIDIA chip's compute capability, as 90 for 9.0."""
        return int(self.name.removeprefix("sm_").rstrip("a"))

    def grid_limits(self, threads: int) -> tuple[int, int, int]:
        """Return the most blocks along each axis. Along x, CUDA limits the blocks and HIP the threads."""
        return MAX_GRID if self.vendor == "nvidia" else ((2**32 - 1) // threads, *MAX_GRID[1:])

    def occupancy(self, threads: int, registers: int = 0, shared_bytes: int = 0) -> int:
        """Return how many blocks are resident on one multiprocessor, by the rules of `cuda_occupancy.h`.

        `registers` are those of each thread, and `shared_bytes` those of each block. With either left out, the result
        is an upper bound.
        """
        warps = -(-threads // self.warp_size)
        registers_per_warp = _round_up(max(registers, 1), REGISTER_STEP) * self.warp_size
        block_bytes = _round_up(shared_bytes + self.reserved_shared_bytes, self.shared_step_bytes)
        return min(
            self.blocks_per_sm,
            self.threads_per_sm // self.warp_size // warps,
            self.registers_per_sm // _REGISTER_FILES // registers_per_warp * _REGISTER_FILES // warps,
            self.shared_bytes_per_sm // max(block_bytes, 1),
        )

    def register_limit(self, threads: int, blocks: int = 1) -> int:
        """Return the most registers for each thread at which `blocks` are resident: what `__launch_bounds__` allows."""
        warps = _round_up(blocks * -(-threads // self.warp_size), _REGISTER_FILES)
        share = self.registers_per_sm // (warps * self.warp_size)
        return min(share // REGISTER_STEP * REGISTER_STEP, self.registers_per_thread)

    def shared_limit_bytes(self, blocks: int = 1) -> int:
        """Return the most shared memory for each block at which `blocks` are resident."""
        share = self.shared_bytes_per_sm // blocks // self.shared_step_bytes * self.shared_step_bytes
        return min(share - self.reserved_shared_bytes, self.shared_bytes_per_block)

    def __str__(self) -> str:
        return self.name


_AMPERE = frozenset({"ptx", "cp.async", "ldmatrix", "mma", "mbarrier"})
_SM_80 = Chip("sm_80", "nvidia", 32, 163 * KIB, 164 * KIB, 2048, _AMPERE, sm_count=108, l2_bytes=40 * MIB)  # A100
_SM_86 = Chip(
    "sm_86", "nvidia", 32, 99 * KIB, 100 * KIB, 1536, _AMPERE, sm_count=82, blocks_per_sm=16, rates=Rates(256)
)  # RTX 3090
_SM_89 = replace(_SM_86, name="sm_89", features=_AMPERE | {"fp8"}, sm_count=128, blocks_per_sm=24)  # RTX 4090
_SINCE_HOPPER = _SM_89.features | {"bf16_arithmetic", "stmatrix", "vector_atomics", "sm_90", "tma", "cluster"}
_SM_100 = Chip(
    "sm_100", "nvidia", 32, 227 * KIB, 228 * KIB, 2048, _SINCE_HOPPER, sm_count=148, rates=Rates(2048)
)  # B200
_SM_90A = replace(
    _SM_100, name="sm_90a", features=_SINCE_HOPPER | {"setmaxnreg", "wgmma"}, sm_count=132, l2_bytes=60 * MIB
)  # H100 SXM
_SM_120 = replace(_SM_89, name="sm_120", features=_SINCE_HOPPER, sm_count=170)  # RTX 5090
_GFX90A = Chip(
    "gfx90a", "amd", 64, 64 * KIB, 64 * KIB, 2048, frozenset({"mfma"}), sm_count=110,  # one die of an MI250X
    registers_per_sm=128 * KIB, registers_per_thread=512, reserved_shared_bytes=0, shared_step_bytes=512, barriers=1,
)  # fmt: skip
_GFX942 = replace(_GFX90A, name="gfx942", sm_count=304)  # MI300X


def _with_own_instructions(chip: Chip) -> tuple[Chip, Chip]:
    """Return a Blackwell chip, and its `a` variant, whose code runs on no other."""
    own = {"scaled_mma"}
    if chip.capability < _SM_120.capability:
        own = {"tcgen05", "scaled_tcgen05", "tcgen05_pairs"} | ({"tcgen05_int8"} if chip.name != "sm_103" else set())
    return chip, replace(chip, name=f"{chip.name}a", features=chip.features | own | {"setmaxnreg", "launch_control"})


_BLACKWELL = (*_with_own_instructions(_SM_100), *_with_own_instructions(_SM_120))
_THOR = replace(_SM_100, threads_per_sm=1536, blocks_per_sm=24, sm_count=20)

CHIPS = {chip.name: chip for chip in (_SM_80, _SM_86, _SM_89, _SM_90A, *_BLACKWELL, _GFX90A, _GFX942)}
RELATIVES = {  # they take the source of a chip above, but have machine code and limits of their own
    chip.name: chip
    for chip in (
        replace(_SM_80, name="sm_87", threads_per_sm=1536, blocks_per_sm=16, sm_count=16),  # Jetson AGX Orin
        replace(_SM_86, name="sm_88"),
        *_with_own_instructions(replace(_THOR, name="sm_101")),
        *_with_own_instructions(replace(_SM_100, name="sm_103")),  # B300
        *_with_own_instructions(replace(_THOR, name="sm_110")),
        *_with_own_instructions(replace(_SM_120, name="sm_121", sm_count=48)),  # DGX Spark
    )
}
OPTIONAL_FEATURES = frozenset({"scaled_mma", "launch_control"})  # a GPU that lacks these runs the lowering without them
ALLOCATION_ALIGNMENT_BYTES = 256  # of global memory. A copy of a tensor keeps its address modulo this
TMA_STRIDE_LIMIT_BYTES = 1 << 40  # of cuTensorMapEncodeTiled
WARPGROUP = 128  # the threads that execute a wgmma together
