// The microbenchmarks of measure_card.py. A kernel that takes `cycles` writes there what its block 0 took.

typedef unsigned long long u64;
extern __shared__ __align__(1024) unsigned char pool[];
#define KERNEL extern "C" __global__ void
#define TIMED(...) { long long began = clock64(); __VA_ARGS__; \
    if (blockIdx.x == 0 && threadIdx.x == 0) *cycles = clock64() - began; }

__device__ unsigned shared(const void *pointer) { return __cvta_generic_to_shared(pointer); }

__device__ void wait(u64 *barrier, int parity) {
    asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }"
                 :: "r"(shared(barrier)), "r"(parity) : "memory");
}

__device__ void initialise(u64 *barriers, int count, int arrivals = 1) {
    for (int i = 0; i < count; i++) asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared(barriers + i)), "r"(arrivals));
    asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async;" ::: "memory");
}

__device__ void copy(unsigned into, const char *from, int size, unsigned barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :: "r"(into), "l"(from), "r"(size), "r"(barrier) : "memory");
}

__device__ void fetch(void *into, const char *from, int size, u64 *barrier) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(shared(barrier)), "r"(size));
    copy(shared(into), from, size, shared(barrier));
}

KERNEL nothing() {}
KERNEL dependent() { asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;"); }

// Each block stays for `length` cycles. The rest of the time goes between one block's end and the next one's start.
KERNEL linger(int length) { for (long long began = clock64(); clock64() - began < length;) {} }

// How many blocks run at once, in clusters of `size`: those that have started half way through the first one's stay.
#define RESIDENT(size) KERNEL __cluster_dims__(size) resident_##size(u64 *count) { \
    __shared__ u64 seen; long long began = clock64(); atomicAdd(count + 1, 1); \
    while (clock64() - began < 50000) {} seen = atomicAdd(count + 1, 0); \
    while (clock64() - began < 100000) {} if (blockIdx.x == 0) *count = seen; \
    if (atomicAdd(count + 2, 1) == gridDim.x - 1) count[1] = count[2] = 0; }
RESIDENT(2) RESIDENT(4) RESIDENT(8)

// ---- Latencies: chains in which each step needs the last one's result.

KERNEL chase(const unsigned *next, int steps, int rounds, unsigned *sink, u64 *cycles) {
    unsigned at = 0;
    for (int round = 0; round < rounds; round++) {
        at &= 1;
        TIMED(for (int i = 0; i < steps; i++) at = __ldcg(next + at); *sink = at);
    }
}

#define CHAIN(name, step) KERNEL chain_##name(unsigned *sink, u64 *cycles) { \
    volatile unsigned *words = (unsigned *)pool; unsigned x = words[threadIdx.x] = *sink; \
    __shared__ u64 full; if (threadIdx.x == 0) initialise(&full, 1); __syncthreads(); \
    TIMED(_Pragma("unroll 16") for (int i = 0; i < 1024; i++) { step; } *sink = x); }
CHAIN(shared, x = words[x])
CHAIN(shuffle, x = __shfl_xor_sync(~0u, x + threadIdx.x, 1))
CHAIN(barrier, __syncthreads())
CHAIN(mbarrier, wait(&full, 1))
CHAIN(fence, asm volatile("st.global.u32 [%0], 0; fence.acq_rel.gpu;" :: "l"(sink + 1) : "memory"))
CHAIN(atomic, x = atomicAnd(sink + x + threadIdx.x, 0))
CHAIN(arithmetic, x = __float_as_uint(fmaf(__uint_as_float(x), 1.5f, 0.5f)))

// Each thread reads 16 bytes of the next block's shared memory `loads` times, and then the cluster meets.
KERNEL __cluster_dims__(2) neighbour(int loads, unsigned *sink, u64 *cycles) {
    unsigned at, total = 0;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(at) : "r"(shared(pool) + threadIdx.x * 16), "r"(~blockIdx.x & 1));
    TIMED(for (int i = 0; i < 64; i++) {
        _Pragma("unroll 8") for (int j = 0; j < loads; j++) {
            uint4 v;
            asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(at + j * 4096));
            total += v.x ^ v.y ^ v.z ^ v.w;
        }
        asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    });
    sink[threadIdx.x] = total;
}

// ---- Throughputs of arithmetic: eight independent chains in each thread.

#define RATE(name, type, step) KERNEL rate_##name(type *data, u64 *cycles) { \
    type v[8], y = data[8]; for (int j = 0; j < 8; j++) v[j] = data[j] + threadIdx.x % 2; __syncthreads(); \
    TIMED(_Pragma("unroll 4") for (int i = 0; i < 256; i++) _Pragma("unroll") for (int j = 0; j < 8; j++) \
          { type x = v[j]; v[j] = step; } __syncthreads()); \
    for (int j = 0; j < 8; j++) data[16 + threadIdx.x * 8 + j] = v[j]; }
__device__ float fast_exp2(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
RATE(fma, float, fmaf(x, y, y))
RATE(fast_exp2, float, fast_exp2(-x))
RATE(div, float, y / x)
RATE(sqrt, float, sqrtf(x))
RATE(exp, float, expf(-x))
RATE(exp2, float, exp2f(-x))
RATE(log, float, logf(x + 2))
RATE(tanh, float, tanhf(x))
RATE(erf, float, erff(x))
RATE(sin, float, sinf(x))
RATE(pow, float, powf(x, y))
RATE(float64, double, fma(x, y, y))
RATE(integer_division, int, (x + 1000 * i) / y)

// ---- Global memory. `mask` wraps the index, so that a small range stays in L2.

template <bool EvictFirst> __device__ void move(const uint4 *from, uint4 *into, u64 mask, int reads, int writes) {
    uint4 v[4] = {};
    u64 first = blockIdx.x * 1024ull + threadIdx.x;
    for (int j = 0; j < 4; j++) {
        const uint4 *at = from + (first + 256 * j & mask);
        v[j] = !reads ? make_uint4(first, j, mask, 1) : EvictFirst ? __ldcs(at) : __ldcg(at);
    }
    for (int j = 0; j < 4; j++)
        if (writes || (v[j].x ^ v[j].y ^ v[j].z ^ v[j].w) == 0x12345678 && v[j].x == 7) into[first + 256 * j & mask] = v[j];
    if (writes > 1) for (int j = 0; j < 4; j++) into[first + 256 * j + gridDim.x * 1024ull] = v[j];
}

KERNEL stream(const uint4 *from, uint4 *into, u64 mask, int reads, int writes) { move<false>(from, into, mask, reads, writes); }
KERNEL evict_first(const uint4 *from, uint4 *into, u64 mask) { move<true>(from, into, mask, 1, 0); }

// One word in every `stride`. The modes are load, store and atomic sum.
KERNEL scatter(float *data, u64 mask, int stride, int mode) {
    float total = 0;
    for (int j = 0; j < 8; j++) {
        float *at = data + ((blockIdx.x * 2048ull + 256 * j + threadIdx.x) * stride & mask);
        if (mode == 0) total += __ldcg(at); else if (mode == 1) *at = j; else atomicAdd(at, 1.f + threadIdx.x);
    }
    if (total == 0.12345f) *data = total;
}

// Loads that hit in L1. The lanes are in groups of `together`, `stride` words apart, and each group has its own lines.
KERNEL hits(const unsigned *data, int stride, int together, int zero, unsigned *sink, u64 *cycles) {
    unsigned total = 0, lane = threadIdx.x % 32;
    const unsigned *own = data + lane % together * stride + lane / together * 1057;
    TIMED(for (int i = 0; i < 256; i++) _Pragma("unroll") for (int j = 0; j < 8; j++) {
        unsigned x; asm volatile("ld.global.ca.u32 %0, [%1];" : "=r"(x) : "l"(own + 32 * j + i * zero)); total += x;
    } __syncthreads());
    sink[threadIdx.x] = total;
}

// The copy engine keeps `slots` loads of `size` bytes in flight. Each group of `sharing` blocks reads the same.
KERNEL ring(const char *from, u64 mask, int size, int slots, int trips, int sharing, u64 *cycles) {
    __shared__ u64 full[16];
    int own = blockIdx.x % (gridDim.x / sharing);
    initialise(full, slots);
    TIMED(for (int trip = 0, slot = 0, phase = 1; trip < trips + slots; trip++) {
        wait(full + slot, phase);
        if (trip < trips)
            fetch(pool + slot * size, from + (((u64)trip * gridDim.x + own) * size & mask), size, full + slot);
        if (++slot == slots) slot = 0, phase ^= 1;
    });
}

// Likewise, but the blocks form rows of `wide`. In each trip, those of a row share one load and those of a column another.
// In a `Cluster` of two, each block fetches half of the row's load for both.
template <int Cluster> __device__ void crossed(const char *from, u64 mask, int row, int column, int wide, u64 *cycles) {
    __shared__ u64 full[8], empty[8];
    const int slots = 192 * 1024 / (row + column), part = row / Cluster, own = blockIdx.x % Cluster * part;
    auto meet = [] { __syncthreads(); if (Cluster > 1) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); };
    const int rows = gridDim.x / wide, y = blockIdx.x / wide, x = blockIdx.x % wide;
    if (threadIdx.x == 0) initialise(full, slots), initialise(empty, slots, Cluster);
    meet();
    TIMED(if (threadIdx.x % 32 == 0) for (int trip = 0, slot = 0, phase = 0; trip < 256; trip++) {
        unsigned into = shared(pool) + slot * (row + column), barrier = shared(full + slot);
        if (threadIdx.x) {
            wait(empty + slot, phase ^ 1);
            const char *of_row = from + (((u64)trip * rows + y) * row & mask) + own;
            const char *of_column = from + mask + 1 + (((u64)trip * wide + x) * column & mask);
            asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(row + column));
            if (Cluster == 1) copy(into, of_row, row, barrier);
            else asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], %4;"
                              :: "r"(into + own), "l"(of_row), "r"(part), "r"(barrier), "h"((unsigned short)3) : "memory");
            copy(into + row, of_column, column, barrier);
        } else {
            wait(full + slot, phase);
            if (Cluster == 1) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared(empty + slot)) : "memory");
            else for (int rank = 0; rank < Cluster; rank++)
                asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at]; }"
                             :: "r"(shared(empty + slot)), "r"(rank) : "memory");
        }
        if (++slot == slots) slot = 0, phase ^= 1;
    });
    meet();
}

KERNEL crossed_1(const char *from, u64 mask, int row, int column, int wide, u64 *cycles) { crossed<1>(from, mask, row, column, wide, cycles); }
KERNEL __cluster_dims__(2) crossed_2(const char *from, u64 mask, int row, int column, int wide, u64 *cycles) { crossed<2>(from, mask, row, column, wide, cycles); }

// ---- Tensor cores, on random operands: zeros draw less power, and so run at a higher clock.

__device__ void fill(const uint4 *random, int size) {
    for (int i = threadIdx.x; i < size / 16; i += blockDim.x) ((uint4 *)pool)[i] = random[i];
    asm volatile("fence.proxy.async;" ::: "memory");
    __syncthreads();
}

KERNEL warp_products(const uint4 *random, int trips, float *sink, u64 *cycles) {
    uint4 a = random[threadIdx.x], b = random[1024 + threadIdx.x];
    float d[8][4] = {};
    TIMED(for (int trip = 0; trip < trips; trip++) _Pragma("unroll") for (int j = 0; j < 8; j++)
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                     : "+f"(d[j][0]), "+f"(d[j][1]), "+f"(d[j][2]), "+f"(d[j][3])
                     : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(j & 1 ? b.x : b.z), "r"(j & 1 ? b.y : b.w));
          __syncthreads());
    for (int j = 0; j < 8; j++) sink[threadIdx.x] += d[j][0] + d[j][1] + d[j][2] + d[j][3];
}

// In each trip a warpgroup issues four products of 64 x N x 16, and then either leaves them in flight or waits and
// pauses. Meanwhile the copy engine loads `size` bytes from L2 over the operands. measure_card.py defines `wgmma` for each N.
template <int N, bool InRegisters> __device__ void wgmma(float (&d)[N / 2], uint4 a, u64 a_tile, u64 b_tile);

template <int N, bool InRegisters>
__device__ void products(const uint4 *random, int trips, int drains, int pause, int size, float *sink, u64 *cycles) {
    __shared__ u64 full[4];
    if (threadIdx.x == 0) initialise(full, 4);
    fill(random, 96 * 1024);
    const u64 swizzled = 1ull << 62 | 64ull << 32 | 1ull << 16;
    uint4 a = random[threadIdx.x];
    float d[N / 2];
    _Pragma("unroll") for (int j = 0; j < N / 2; j++) d[j] = 0;
    __builtin_assume(trips > 0);
    _Pragma("unroll") for (int j = 0; j < N / 2; j++) asm volatile("" : "+f"(d[j]) :: "memory");
    TIMED(_Pragma("unroll 1") for (int trip = 0; trip < trips; trip++) {
        unsigned base = (shared(pool) + 1023 & ~1023) + (size ? 48 + trip % 4 * 32 : trip % 2 * 40) * 1024;
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        _Pragma("unroll") for (int k = 0; k < 4; k++)
            wgmma<N, InRegisters>(d, a, swizzled | (base + threadIdx.x / 128 * 8192 + 32 * k) >> 4,
                                  swizzled | (base + 16384 + 32 * k) >> 4);
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        if (size && threadIdx.x == 0) {
            wait(full + trip % 4, trip / 4 % 2 ^ 1);
            u64 offset = ((u64)trip * gridDim.x + blockIdx.x) * size & (16 << 20) - 1;
            fetch(pool + 96 * 1024 + trip % 4 * size, (const char *)random + offset, size, full + trip % 4);
        }
        __syncwarp();
        asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
        if (drains) asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
        if (pause) for (long long paused = clock64(); clock64() - paused < pause;) {}
    } asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); __syncthreads());
    if (size && threadIdx.x == 0) for (int trip = trips; trip < trips + 4; trip++) wait(full + trip % 4, trip / 4 % 2 ^ 1);
    float total = 0;
    _Pragma("unroll") for (int j = 0; j < N / 2; j++) { asm volatile("" : "+f"(d[j]) :: "memory"); total += d[j]; }
    sink[threadIdx.x] = total;
}

// How long a warpgroup takes to issue 16 products, and so how far it can run ahead of the tensor cores. Each of the
// `trips` adds 64 multiply-adds beside them.
template <int N, bool InRegisters> __device__ void issue(const uint4 *random, int trips, float *sink, u64 *cycles) {
    fill(random, 64 * 1024);
    const u64 swizzled = 1ull << 62 | 64ull << 32 | 1ull << 16;
    uint4 a = random[threadIdx.x];
    float d[N / 2] = {}, v[8];
    for (int j = 0; j < 8; j++) v[j] = sink[j];
    _Pragma("unroll 1") for (int round = 0; round < 4; round++) {
        _Pragma("unroll") for (int j = 0; j < N / 2; j++) asm volatile("" : "+f"(d[j]) :: "memory");
        unsigned base = shared(pool) + 1023 & ~1023;
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        TIMED(_Pragma("unroll") for (int k = 0; k < 16; k++)
                  wgmma<N, InRegisters>(d, a, swizzled | (base + k % 4 * 32) >> 4, swizzled | (base + 16384 + k % 4 * 32) >> 4);
              asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
              _Pragma("unroll 1") for (int trip = 0; trip < trips; trip++)
                  _Pragma("unroll") for (int j = 0; j < 64; j++) v[j % 8] = fmaf(v[j % 8], v[(j + 4) % 8], 0.5f));
        asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    }
    float total = v[0] + v[1] + v[2] + v[3] + v[4] + v[5] + v[6] + v[7];
    _Pragma("unroll") for (int j = 0; j < N / 2; j++) { asm volatile("" : "+f"(d[j]) :: "memory"); total += d[j]; }
    sink[threadIdx.x] = total;
}

// The first warpgroup runs `step` on each of 64 registers, while two others keep the tensor cores busy for `trips`.
template <class Step> __device__ void beside(const uint4 *random, int trips, float *sink, u64 *cycles, Step step) {
    fill(random, 64 * 1024);
    float total = 0;
    if (__shfl_sync(~0u, threadIdx.x / 128, 0)) {
        const u64 swizzled = 1ull << 62 | 64ull << 32 | 1ull << 16;
        unsigned base = shared(pool) + 1023 & ~1023;
        float d[64] = {};
        _Pragma("unroll") for (int j = 0; j < 64; j++) asm volatile("" : "+f"(d[j]) :: "memory");
        _Pragma("unroll 1") for (int trip = 0; trip < trips; trip++) {
            asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
            _Pragma("unroll") for (int k = 0; k < 8; k++)
                wgmma<128, false>(d, {}, swizzled | (base + k % 4 * 32) >> 4, swizzled | (base + 16384 + k % 4 * 32) >> 4);
            asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
        }
        _Pragma("unroll") for (int j = 0; j < 64; j++) { asm volatile("" : "+f"(d[j]) :: "memory"); total += d[j]; }
    } else {
        float v[64], y = sink[0], z = sink[1];
        _Pragma("unroll") for (int j = 0; j < 64; j++) v[j] = sink[j];
        TIMED(_Pragma("unroll 4") for (int i = 0; i < 256; i++)
                  _Pragma("unroll") for (int j = 0; j < 64; j++) v[j] = step(v[j], v[(j + 17) % 64], y, z));
        _Pragma("unroll") for (int j = 0; j < 64; j++) total += v[j];
    }
    sink[64 + threadIdx.x] = total;
}
__device__ float packed(float x, float y) { unsigned p; asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(p) : "f"(x), "f"(y)); return __uint_as_float(p); }
#define BESIDE(name, step) KERNEL __launch_bounds__(384) beside_##name(const uint4 *random, int trips, float *sink, u64 *cycles) { \
    beside(random, trips, sink, cycles, [](float x, float other, float y, float z) { return step; }); }
