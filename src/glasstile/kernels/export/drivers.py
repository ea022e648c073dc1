"""The C that talks to each vendor's driver. It declares what it needs, so an export includes no vendor's header.

`c_text.fill` expands its `[[feature:` blocks and `@WORD@`s.
"""

from __future__ import annotations

from glasstile.diagnostics.frozen import frozen


@frozen
class Platform:
    """`driver` defines `gt_device`, and `gt_enter`, `gt_leave`, `gt_allocate`, `gt_release` and `gt_start` on it."""

    suffix: str
    stream_type: str
    driver: str


_CUDA = """\
#include <pthread.h>

/* From the CUDA driver API. Each gives a CUresult, and handles are pointers. */
#ifdef __cplusplus
extern "C" {
#endif
int cuInit(unsigned flags);
int cuGetErrorName(int result, const char **name);
int cuDeviceGet(int *device, int ordinal);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxGetCurrent(void **context);
int cuCtxGetId(void *context, unsigned long long *id) __attribute__((weak)); /* only newer drivers have it */
int cuCtxPushCurrent_v2(void *context);
int cuCtxPopCurrent_v2(void **context);
int cuModuleLoadData(void **module, const void *image);
int cuModuleUnload(void *module);
int cuModuleGetFunction(void **function, void *module, const char *name);
int cuFuncSetAttribute(void *function, int attribute, int value);
int cuLaunchKernel(void *function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned shared_bytes,
                   void *stream, void **arguments, void **extra);
[[cooperative:
int cuLaunchCooperativeKernel(void *function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                              unsigned shared_bytes, void *stream, void **arguments);
]]
int cuDriverGetVersion(int *version);
[[dependent:
int cuLaunchKernelEx(const void *config, void *function, void **arguments, void **extra);
]]
int cuCtxGetDevice(int *device);
[[sm_count:
int cuDeviceGetAttribute(int *value, int attribute, int device);
]]
[[scratch:
int cuMemPoolCreate(void **pool, const void *properties);
int cuMemPoolSetAttribute(void *pool, int attribute, void *value);
int cuMemPoolDestroy(void *pool);
int cuMemAllocFromPoolAsync(unsigned long long *address, size_t bytes, void *pool, void *stream);
int cuMemFreeAsync(unsigned long long address, void *stream);
]]
[[maps:
int cuTensorMapEncodeTiled(void *map, int type, unsigned rank, void *address, const int64_t *extents,
                           const int64_t *strides_bytes, const uint32_t *box, const uint32_t *steps, int interleave,
                           int swizzle, int promotion, int fill);
]]
[[im2col:
int cuTensorMapEncodeIm2col(void *map, int type, unsigned rank, void *address, const int64_t *extents,
                            const int64_t *strides_bytes, const int *lower, const int *upper, uint32_t channels,
                            uint32_t pixels, const uint32_t *steps, int interleave, int swizzle, int promotion,
                            int fill);
]]
#ifdef __cplusplus
}
#endif

static int gt_driver(int result, const char *action) {
  const char *name = NULL;
  if (!result) return 0;
  cuGetErrorName(result, &name);
  return gt_fail(@NAME@_DRIVER_ERROR, "%s failed with %s (%d)", action, name ? name : "an unknown error", result);
}

static const void *gt_image(int index);

static const struct { int image; const char *name; int shared_bytes, carveout; } gt_kernels[] = {
@KERNELS@
};

/* The code, as loaded into one context. A record never changes once it is in the list. */
typedef struct gt_loaded {
  struct gt_loaded *next;
  void *context, *pool, *modules[@IMAGE_COUNT@], *functions[@KERNEL_COUNT@];
  unsigned long long id; /* tells a new context from a destroyed one at the same address */
  int sm_count, driver_version;
} gt_loaded;

typedef struct {
  const gt_loaded *loaded;
  int pushed, sm_count;
} gt_device;

static pthread_mutex_t gt_lock = PTHREAD_MUTEX_INITIALIZER;
static gt_loaded *gt_contexts;
static void *gt_home; /* the context of the first init, which serves the threads that have none */

static int gt_load(gt_loaded *loaded) {
  for (int i = 0; i < @IMAGE_COUNT@; ++i)
    GT_TRY(gt_driver(cuModuleLoadData(&loaded->modules[i], gt_image(i)), "loading the code for @CHIP@"));
  for (int i = 0; i < @KERNEL_COUNT@; ++i) {
    void *module = loaded->modules[gt_kernels[i].image], **function = &loaded->functions[i];
    GT_TRY(gt_driver(cuModuleGetFunction(function, module, gt_kernels[i].name), "finding a kernel"));
    int bytes = gt_kernels[i].shared_bytes;
    GT_TRY(gt_driver(cuFuncSetAttribute(*function, @SHARED_ATTRIBUTE@, bytes), "allowing its shared memory"));
[[carveout:
    int percent = gt_kernels[i].carveout;
    if (percent) GT_TRY(gt_driver(cuFuncSetAttribute(*function, @CARVEOUT_ATTRIBUTE@, percent), "leaving room for L1"));
]]
  }
  int device;
  GT_TRY(gt_driver(cuCtxGetDevice(&device), "finding the device"));
[[dependent:
  GT_TRY(gt_driver(cuDriverGetVersion(&loaded->driver_version), "finding the driver's version"));
]]
[[sm_count:
  GT_TRY(gt_driver(cuDeviceGetAttribute(&loaded->sm_count, @CUDA_SM_COUNT@, device), "counting multiprocessors"));
]]
[[scratch:
  /* The default pool gives its memory back at each synchronisation, so scratch has a pool that keeps it. */
  struct { int type, handle_types, location_type, location; uint64_t rest[9]; } on_device = {1, 0, 1, device, {0}};
  uint64_t kept_bytes = UINT64_MAX;
  GT_TRY(gt_driver(cuMemPoolCreate(&loaded->pool, &on_device), "making a memory pool"));
  GT_TRY(gt_driver(cuMemPoolSetAttribute(loaded->pool, 4, &kept_bytes), "setting the pool's release threshold"));
]]
  return 0;
}

static int gt_find_or_load(void *context, const gt_loaded **found) {
  unsigned long long id = 0;
  if (cuCtxGetId) GT_TRY(gt_driver(cuCtxGetId(context, &id), "identifying the context"));
  for (*found = gt_contexts; *found; *found = (*found)->next)
    if ((*found)->context == context && (*found)->id == id) return 0;
  gt_loaded *loaded = (gt_loaded *)calloc(1, sizeof *loaded);
  if (!loaded) return gt_fail(@NAME@_DRIVER_ERROR, "the host is out of memory");
  int status = gt_load(loaded);
  if (status) {
    for (int i = 0; i < @IMAGE_COUNT@; ++i)
      if (loaded->modules[i]) cuModuleUnload(loaded->modules[i]);
[[scratch:
    if (loaded->pool) cuMemPoolDestroy(loaded->pool);
]]
    free(loaded);
    return status;
  }
  loaded->context = context, loaded->id = id, loaded->next = gt_contexts;
  *found = gt_contexts = loaded;
  return 0;
}

static int gt_enter_locked(gt_device *device, int initializing) {
  void *context = NULL;
  if (initializing) GT_TRY(gt_driver(cuInit(0), "starting the driver"));
  else if (!gt_home) return gt_fail(@NAME@_NOT_INITIALIZED, "@name@_init has not been called, or it failed");
  GT_TRY(gt_driver(cuCtxGetCurrent(&context), "finding the context"));
  if (!context) {
    int first;
    if (!(context = gt_home)) {
      GT_TRY(gt_driver(cuDeviceGet(&first, 0), "finding a device"));
      GT_TRY(gt_driver(cuDevicePrimaryCtxRetain(&context, first), "making a context"));
    }
    GT_TRY(gt_driver(cuCtxPushCurrent_v2(context), "entering the context"));
    device->pushed = 1;
  }
  GT_TRY(gt_find_or_load(context, &device->loaded));
  device->sm_count = device->loaded->sm_count;
  if (!gt_home) gt_home = context;
  return 0;
}

static int gt_enter(gt_device *device, int initializing) {
  device->pushed = 0;
  pthread_mutex_lock(&gt_lock);
  int status = gt_enter_locked(device, initializing);
  pthread_mutex_unlock(&gt_lock);
  return status;
}

static int gt_leave(const gt_device *device, int status) {
  void *context;
  if (device->pushed) cuCtxPopCurrent_v2(&context);
  return status;
}

[[scratch:
static int gt_allocate(const gt_device *device, void **address, size_t bytes, void *stream) {
  unsigned long long number = 0;
  GT_TRY(gt_driver(cuMemAllocFromPoolAsync(&number, bytes, device->loaded->pool, stream), "allocating scratch memory"));
  *address = (void *)(uintptr_t)number;
  return 0;
}

static void gt_release(void *address, void *stream) { cuMemFreeAsync((uintptr_t)address, stream); }

]]
[[maps:
static int gt_encode(const gt_tensor_map *map) {
  static const uint32_t steps[] = {1, 1, 1, 1, 1};
  void *address;
  memcpy(&address, map->tensor, sizeof address);
]]
[[im2col:
  if (map->is_im2col)
    return gt_driver(cuTensorMapEncodeIm2col(map->encoded, map->type, map->rank, address, map->extents,
                                             map->strides_bytes, map->lower, map->upper, map->box[0], map->box[1],
                                             map->steps, 0, map->swizzle, @PROMOTION@, 0),
                     "making a tensor map");
]]
[[maps:
  return gt_driver(cuTensorMapEncodeTiled(map->encoded, map->type, map->rank, address, map->extents,
                                          map->strides_bytes, map->box, steps, 0, map->swizzle, @PROMOTION@, 0),
                   "making a tensor map");
}

]]
[[small_maps:
/* Some drivers set a bit that is wrong for a small tensor. */
static int gt_mend_if_small(const gt_tensor_map *map) {
  static const int item_bytes[] = {@MAP_ITEM_BYTES@};
  int64_t last_byte = (map->extents[0] - 1) * item_bytes[map->type];
  for (unsigned i = 1; i < map->rank; ++i) last_byte += (map->extents[i] - 1) * map->strides_bytes[i - 1];
  int version;
  GT_TRY(gt_driver(cuDriverGetVersion(&version), "finding the driver's version"));
  if (version <= @SMALL_MAP_VERSION@ && last_byte + 1 < @SMALL_MAP_BYTES@)
    map->encoded->bytes[@SMALL_MAP_BIT@ / 8] &= (unsigned char)~(1 << @SMALL_MAP_BIT@ % 8);
  return 0;
}

]]
static int gt_start(const gt_device *device, const gt_launch *launch, void *stream) {
  void *function = device->loaded->functions[launch->kernel];
  unsigned x = (unsigned)launch->grid[0], y = (unsigned)launch->grid[1], z = (unsigned)launch->grid[2];
[[cooperative:
  if (launch->cooperative)
    return gt_driver(cuLaunchCooperativeKernel(function, x, y, z, launch->threads, 1, 1, launch->shared_bytes, stream,
                                               launch->arguments), "a cooperative launch");
]]
[[dependent:
  if (launch->dependent && device->loaded->driver_version >= @EARLY_START_VERSION@) {
    /* It may start while the launch before it ends. These are a CUlaunchAttribute and a CUlaunchConfig. */
    uint64_t early_start[9] = {@EARLY_START@, 1};
    struct { unsigned grid[3], block[3], shared_bytes; void *stream, *attributes; unsigned count; } config = {
        {x, y, z}, {launch->threads, 1, 1}, launch->shared_bytes, stream, early_start, 1};
    return gt_driver(cuLaunchKernelEx(&config, function, launch->arguments, NULL), "a dependent launch");
  }
]]
  return gt_driver(cuLaunchKernel(function, x, y, z, launch->threads, 1, 1, launch->shared_bytes, stream,
                                  launch->arguments, NULL), "a launch");
}
"""

_HIP = """\
#if defined(__HIP_DEVICE_COMPILE__) && !defined(__@CHIP@__)
#error "this code is for @CHIP@: compile it with --offload-arch=@CHIP@, or export it for the other chip"
#endif

/* From the HIP runtime API. Each int that they give is a hipError_t. */
struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
typedef struct ihipStream_t *hipStream_t;
extern "C" {
const char *hipGetErrorName(int result);
int hipGetDevice(int *device);
int hipLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes, hipStream_t);
[[cooperative:
int hipLaunchCooperativeKernel(const void *kernel, dim3, dim3, void **arguments, unsigned shared_bytes, hipStream_t);
]]
[[sm_count:
int hipDeviceGetAttribute(int *value, int attribute, int device);
]]
[[scratch:
int hipMallocAsync(void **address, size_t bytes, hipStream_t);
int hipFreeAsync(void *address, hipStream_t);
]]
}

static int gt_driver(int result, const char *action) {
  return result ? gt_fail(@NAME@_DRIVER_ERROR, "%s failed with %s (%d)", action, hipGetErrorName(result), result) : 0;
}

static const void *gt_kernel(int index);

typedef struct {
  int sm_count;
} gt_device;

static int gt_initialized;

/* The runtime loads the code into each device by itself, and a block may always use all of its LDS. */
static int gt_enter(gt_device *device, int initializing) {
  int ordinal;
  if (!initializing && !__atomic_load_n(&gt_initialized, __ATOMIC_ACQUIRE))
    return gt_fail(@NAME@_NOT_INITIALIZED, "@name@_init has not been called, or it failed");
  GT_TRY(gt_driver(hipGetDevice(&ordinal), "finding the device"));
  device->sm_count = 0;
[[sm_count:
  GT_TRY(gt_driver(hipDeviceGetAttribute(&device->sm_count, @HIP_SM_COUNT@, ordinal), "counting compute units"));
]]
  if (initializing) __atomic_store_n(&gt_initialized, 1, __ATOMIC_RELEASE);
  return 0;
}

static int gt_leave(const gt_device *, int status) { return status; }

[[scratch:
static int gt_allocate(const gt_device *, void **address, size_t bytes, void *stream) {
  return gt_driver(hipMallocAsync(address, bytes, (hipStream_t)stream), "allocating scratch memory");
}

static void gt_release(void *address, void *stream) { hipFreeAsync(address, (hipStream_t)stream); }

]]
static int gt_start(const gt_device *, const gt_launch *launch, void *stream) {
  const void *kernel = gt_kernel(launch->kernel);
  dim3 grid((unsigned)launch->grid[0], (unsigned)launch->grid[1], (unsigned)launch->grid[2]), block(launch->threads);
[[cooperative:
  if (launch->cooperative)
    return gt_driver(hipLaunchCooperativeKernel(kernel, grid, block, launch->arguments, launch->shared_bytes,
                                                (hipStream_t)stream), "a cooperative launch");
]]
  return gt_driver(hipLaunchKernel(kernel, grid, block, launch->arguments, launch->shared_bytes, (hipStream_t)stream),
                   "a launch");
}
"""

PLATFORMS = {"nvidia": Platform("c", "CUstream or cudaStream_t", _CUDA), "amd": Platform("hip", "hipStream_t", _HIP)}
