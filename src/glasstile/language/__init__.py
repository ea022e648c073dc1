"""The kernel language. Import it as `import glasstile.language as T`; docs/language.md describes every name."""

# ruff: noqa: F401
import builtins as _builtins
from types import ModuleType as _ModuleType

from glasstile.language.frontend.eager import const, empty, match_buffer
from glasstile.language.frontend.function import macro, prim_func
from glasstile.language.frontend.program import PrimFunc
from glasstile.language.library.bindings import launch_thread, thread_binding
from glasstile.language.library.block_scaled import (
    gemm_blockscaled,
    make_blockscaled_gemm_layout,
    tcgen05_cp_warpx4,
    tcgen05_gemm_blockscaled,
    tcgen05_sf_warp_transpose,
)
from glasstile.language.library.classes import BaseTileScheduler, PersistentTileScheduler, meta_class
from glasstile.language.library.clusters import (
    clc_get_first_ctaid_x,
    clc_get_first_ctaid_y,
    clc_get_first_ctaid_z,
    clc_is_canceled,
    clc_try_cancel,
    clc_try_cancel_multicast,
    copy_cluster,
    tma_copy,
)
from glasstile.language.library.descriptors import (
    create_tma_descriptor,
    tma_gather4,
    tma_gather4_bytes,
    tma_load,
    tma_scatter4,
)
from glasstile.language.library.extern import call_extern, call_pure_extern, import_source
from glasstile.language.library.matrix_instructions import ptx_ldmatrix, ptx_mma
from glasstile.language.library.rng import rng_init, rng_rand, rng_rand_float
from glasstile.language.library.rounding import (
    fast_rcp,
    fmul,
    ieee_add,
    ieee_fdiv,
    ieee_fmaf,
    ieee_frcp,
    ieee_fsqrt,
    ieee_mul,
    ieee_sub,
)
from glasstile.language.library.scalars import clamp_symmetric, hypot, ieee_frsqrt, ldexp, nextafter
from glasstile.language.library.scalars import find_nth_set as __fns
from glasstile.language.library.source_kernels import CUDASourceCodeKernel
from glasstile.language.library.sparse import gemm_sp
from glasstile.language.library.tensor_memory import (
    alloc_tmem,
    deallocate_tmem,
    tcgen05_after_thread_sync,
    tcgen05_before_thread_sync,
    tcgen05_gemm,
    tcgen05_mma_arrive,
)
from glasstile.language.library.tvm_intrinsics import (
    attr,
    comm_reducer,
    evaluate,
    tvm_storage_sync,
    tvm_thread_allreduce,
)
from glasstile.language.library.tvm_intrinsics import read_only_load as __ldg
from glasstile.language.library.tvm_script import (
    EQ,
    GE,
    GT,
    LE,
    LT,
    NE,
    Add,
    Assert,
    BufferLoad,
    Div,
    FloatImm,
    IntImm,
    Mod,
    Mul,
    Sub,
    Var,
    While,
    allocate,
    bind,
    buffer_store,
    decl_buffer,
    handle_add_byte_offset,
    let,
    tvm_access_ptr,
    type_annotation,
    undef,
    var,
)
from glasstile.language.library.tvm_script import ignored_frame as _ignored_frame
from glasstile.language.library.tvm_script import itself as _itself
from glasstile.language.library.ws_schedules import (
    WSID,
    WSOpRef,
    WSPipeline,
    WSRole,
    WSSchedule,
    WSScope,
    WSSync,
    WSSyncKind,
    annotate_ws_schedule,
)
from glasstile.language.ops.assembly import inline_asm
from glasstile.language.ops.atomics import (
    atomic_add,
    atomic_addx2,
    atomic_addx4,
    atomic_and,
    atomic_exchange,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_store,
    atomic_xor,
)
from glasstile.language.ops.branches import And, Else, If, Not, Or, Then, if_then_else
from glasstile.language.ops.copies import async_copy, clear, copy, fill, im2col, transpose
from glasstile.language.ops.debugging import assume, breakpoint, device_assert, print, print_layout
from glasstile.language.ops.hints import (
    Fragment,
    Layout,
    PartialFragment,
    annotate_compile_flags,
    annotate_constant,
    annotate_host_mapped_buffers,
    annotate_layout,
    annotate_min_blocks_per_sm,
    annotate_pass_configs,
    annotate_safe_value,
    use_swizzle,
)
from glasstile.language.ops.hints import ignored_hint as _ignored_hint
from glasstile.language.ops.kernel import (
    Kernel,
    block_rank_in_cluster,
    get_block_binding,
    get_block_bindings,
    get_block_extent,
    get_block_extents,
    get_cluster_dims,
    get_cluster_extent,
    get_cluster_extents,
    get_cluster_id,
    get_cluster_ids,
    get_cluster_size,
    get_sm_count,
    get_thread_binding,
    get_thread_bindings,
    get_thread_extent,
    get_thread_extents,
    thread_return,
)
from glasstile.language.ops.loops import (
    Parallel,
    Persistent,
    Pipelined,
    continue_loop,
    grid,
    loop_break,
    serial,
    unroll,
    vectorized,
)
from glasstile.language.ops.maths import APPROXIMATIONS as _APPROXIMATIONS
from glasstile.language.ops.maths import (
    abs,
    acos,
    acosh,
    align_up,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    ceil,
    ceildiv,
    clamp,
    clz,
    copysign,
    cos,
    cosh,
    erf,
    exp,
    exp2,
    exp10,
    expm1,
    floor,
    floordiv,
    floormod,
    fma,
    fmod,
    index_to_coordinates,
    infinity,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    log10,
    max,
    max_value,
    min,
    min_value,
    popcount,
    pow,
    round,
    rsqrt,
    shift_left,
    shift_right,
    sigmoid,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    trunc,
    truncdiv,
    truncmod,
)
from glasstile.language.ops.maths import find_first_set as __ffs
from glasstile.language.ops.memory import (
    access_ptr,
    address_of,
    alloc_barrier,
    alloc_buffer,
    alloc_cluster_barrier,
    alloc_fragment,
    alloc_global,
    alloc_local,
    alloc_shared,
    alloc_var,
    dynamic,
    ptr,
    reshape,
    view,
)
from glasstile.language.ops.selection import reduce_argmax, reduce_argmin, sort, topk
from glasstile.language.ops.sync import (
    cluster_arrive,
    cluster_sync,
    cluster_wait,
    cp_async_barrier_noinc,
    dec_max_nreg,
    fence_proxy_async,
    inc_max_nreg,
    mbarrier_arrive,
    mbarrier_arrive_expect_tx,
    mbarrier_expect_tx,
    mbarrier_wait_parity,
    pdl_sync,
    pdl_trigger,
    ptx_commit_group,
    ptx_cp_async,
    ptx_wait_group,
    set_max_nreg,
    sync_grid,
    sync_threads,
    tma_store_arrive,
    tma_store_wait,
    ws,
)
from glasstile.language.ops.tensors import Ref, StridedTensor, Tensor, make_tensor
from glasstile.language.ops.tiles import (
    GemmWarpPolicy,
    all_of,
    alloc_reducer,
    any_of,
    cummax,
    cumsum,
    finalize_reducer,
    gemm,
    reduce,
    reduce_absmax,
    reduce_abssum,
    reduce_bitand,
    reduce_bitor,
    reduce_bitxor,
    reduce_max,
    reduce_min,
    reduce_sum,
    reducer_init,
    reducer_update,
    wait_wgmma,
    warpgroup_wait,
    wgmma_gemm,
)
from glasstile.language.ops.vectors import (
    Broadcast,
    Cast,
    Shuffle,
    abs2,
    add2,
    cast,
    extract_lane,
    fma2,
    ldg32,
    ldg64,
    ldg128,
    ldg256,
    lds32,
    lds64,
    lds128,
    max2,
    min2,
    mul2,
    reinterpret,
    stg32,
    stg64,
    stg128,
    stg256,
    sts32,
    sts64,
    sts128,
    sub2,
)
from glasstile.language.ops.warp import (
    activemask,
    all_sync,
    any_sync,
    ballot,
    ballot_sync,
    dp4a,
    get_lane_idx,
    get_warp_group_idx,
    get_warp_idx,
    get_warp_size,
    match_all_sync,
    match_any_sync,
    named_barrier_arrive,
    shfl_down,
    shfl_sync,
    shfl_up,
    shfl_xor,
    shuffle_elect,
    sync_warp,
    syncthreads_and,
    syncthreads_count,
    syncthreads_or,
    tvm_warp_shuffle,
    tvm_warp_shuffle_down,
    tvm_warp_shuffle_up,
    uni_sync,
    warp_reduce_bitand,
    warp_reduce_bitor,
    warp_reduce_bitxor,
    warp_reduce_max,
    warp_reduce_min,
    warp_reduce_sum,
)
from glasstile.language.tracer.absent import unknown_name as _unknown_name
from glasstile.language.tracer.dtypes import TFLOAT32 as tfloat32
from glasstile.language.tracer.dtypes import dtype
from glasstile.language.tracer.dtypes import vector_type as _vector_type
from glasstile.language.tracer.values import Value as PrimExpr
from glasstile.language.tracer.vectors import Ramp
from glasstile.language.tracer.vectors import lanewise as _lanewise
from glasstile.layout import make_linear_layout, make_swizzled_layout

bool = dtype("bool")
int8, int16, int32, int64 = map(dtype, ("int8", "int16", "int32", "int64"))
uint8, uint16, uint32, uint64 = map(dtype, ("uint8", "uint16", "uint32", "uint64"))
float16, bfloat16, float32, float64 = map(dtype, ("float16", "bfloat16", "float32", "float64"))
float8_e4m3fn, float8_e5m2 = map(dtype, ("float8_e4m3fn", "float8_e5m2"))
float8_e4m3fnuz, float8_e5m2fnuz, float8_e8m0fnu = map(dtype, ("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"))
int4, uint4, float4_e2m1fn = map(dtype, ("int4", "uint4", "float4_e2m1fn"))

_ON_VECTORS = ("abs", "min", "max", "clamp", "clamp_symmetric", "fma", "fmul", "exp", "exp2", "log", "log2", "sqrt")
globals().update({name: _lanewise(globals()[name]) for name in (*_ON_VECTORS, "rsqrt", "tanh", "sigmoid")})

# Other spellings.
ramp, broadcast = Ramp, Broadcast
short, int, long, uint = int16, int32, int64, uint32
float4_e2m1_unpacked, mma_gemm_blockscaled = dtype("float4_e2m1_unpacked"), gemm_blockscaled
half, float, double, float8_e4m3 = float16, float32, float64, float8_e4m3fn
Buffer = SharedBuffer = FragmentBuffer = LocalBuffer = Tensor
symbolic, handle = dynamic, ptr
Serial, Unroll, Vectorized, parallel = serial, unroll, vectorized, serial
Select, FloorDiv, FloorMod, Min, Max = if_then_else, floordiv, floormod, min, max
cdiv, fabs, nearbyint, c2d_im2col = ceildiv, abs, round, im2col
barrier_arrive, barrier_wait = mbarrier_arrive, mbarrier_wait_parity
get_warp_idx_sync, sync_global = get_warp_idx, sync_grid
ClusterKernel, WarpSpecialize = Kernel, ws
cluster_arrive_relaxed = cluster_arrive
inline, make_tensor_from_addr, wgmma_gemm_sp = macro, make_tensor, gemm_sp
buffer, buffer_decl, boolean, Ptr, SizeVar, break_loop = Tensor, Tensor, bool, ptr, Var, loop_break
CommReducer, tvm_warp_activemask, StringImm = comm_reducer, activemask, _builtins.str
ptx_arrive_barrier = ptx_arrive_cluster_barrier = mbarrier_arrive
ptx_arrive_barrier_expect_tx = mbarrier_arrive_expect_tx
likely = meta_var = tvm_thread_invariant = ignore_loop_partition = _itself
globals().update(_APPROXIMATIONS)

no_set_max_nreg = disable_warp_group_reg_alloc = warpgroup_fence_operand = _ignored_hint
annotate_producer_reg_dealloc = annotate_consumer_reg_alloc = annotate_l2_hit_ratio = _ignored_hint
annotate_restrict_buffers = _ignored_hint
warpgroup_arrive = warpgroup_commit_batch = ptx_fence_barrier_init = _ignored_hint  # products and barriers do these
prefetch_l1 = prefetchu_l1 = prefetch_l2 = annotate_ws_pipeline_depth = _ignored_hint
func_attr = reads = writes = sblock_attr = _ignored_hint
block = sblock = ws_op = _ignored_frame

__all__ = [name for name, value in globals().items() if name[0] != "_" and not isinstance(value, _ModuleType)]


def __getattr__(name: str) -> _builtins.object:
    if vector := _vector_type(name):
        return vector
    raise _unknown_name(name, __all__)
