/* A stand-in for libcuda, or with -DHIP for libamdhip64. Device memory is host memory, and nothing runs.
 *
 * It refuses what the documentation says the real one refuses, and tells `stand_in_listener` of every launch.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK, INVALID_VALUE, NO_DEVICE = 100, INVALID_DEVICE, INVALID_IMAGE = 200, INVALID_CONTEXT, INVALID_HANDLE = 400 };
enum { MAX_DEVICES = 4, MAX_DEPTH = 16, DEFAULT_SHARED_BYTES = 48 * 1024, SM_COUNT = 6 };

typedef struct { int device; } Module;
typedef struct { int device; unsigned max_shared_bytes; char name[256]; } Function;
typedef struct {
  const char *name;
  int device, cooperative;
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
  void **parameters;
  int dependent;
} Launch;

/* The tests set and read these. */
int stand_in_devices = 1, stand_in_capability = 90, stand_in_version = 13000, stand_in_capturing, stand_in_failure;
int stand_in_modules, stand_in_allocations, stand_in_waits, stand_in_maps, stand_in_carveout;
void (*stand_in_listener)(const Launch *);

#ifdef HIP
#define API(name) hip##name
#define NO_CONTEXT 0 /* every thread starts on device 0 */
#else
#define API(name) cu##name
#define NO_CONTEXT (-1)
#endif

static _Thread_local int current = NO_CONTEXT;

static int load(Module **module, const void *image) {
  if (current < 0) return INVALID_CONTEXT;
  int is_elf = !memcmp(image, "\177ELF", 4), is_of_cuda_13 = is_elf && ((const char *)image)[8] > 7; /* EI_ABIVERSION */
  if (is_elf ? is_of_cuda_13 && stand_in_version < 13000 : !strstr(image, "\n.target sm_")) return INVALID_IMAGE;
  *module = malloc(sizeof **module);
  (*module)->device = current;
  stand_in_modules++;
  return OK;
}

static int allocate(void **address, size_t size) {
  if (current < 0) return INVALID_CONTEXT;
  if (!size || posix_memalign(address, 256, size)) return INVALID_VALUE;
  memset(*address, 0xA5, size);
  stand_in_allocations++;
  return OK;
}

static int release(void *address) {
  free(address);
  stand_in_allocations--;
  return OK;
}

static int copy(void *to, const void *from, size_t size) {
  if (current < 0) return INVALID_CONTEXT;
  memcpy(to, from, size);
  return OK;
}

static int launch(const Function *function, Launch described) {
  if (current < 0) return INVALID_CONTEXT;
  if (function->device != current) return INVALID_HANDLE;
  if (!described.grid[0] || !described.grid[1] || !described.grid[2]) return INVALID_VALUE;
  if (described.grid[1] > 65535 || described.grid[2] > 65535) return INVALID_VALUE;
  if (described.shared_bytes > function->max_shared_bytes) return INVALID_VALUE;
  if (stand_in_failure) return stand_in_failure;
  described.name = function->name;
  described.device = current;
  if (stand_in_listener) stand_in_listener(&described);
  return OK;
}

#define SHAPE unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared_bytes
#define LAUNCH(cooperative) \
  launch(function, (Launch){0, 0, cooperative, {gx, gy, gz}, {bx, by, bz}, shared_bytes, stream, parameters})

int API(Init)(unsigned flags) { return flags ? INVALID_VALUE : stand_in_devices ? OK : NO_DEVICE; }
int API(DriverGetVersion)(int *version) { *version = stand_in_version; return OK; }
int API(DeviceGet)(int *device, int ordinal) { *device = ordinal; return ordinal < stand_in_devices ? OK : INVALID_DEVICE; }
int API(ModuleLoadData)(Module **module, const void *image) { return load(module, image); }
int API(StreamSynchronize)(void *stream) { stand_in_waits++; return current < 0 ? INVALID_CONTEXT : OK; }
int API(StreamIsCapturing)(void *stream, int *status) { *status = stand_in_capturing; return OK; }

int API(ModuleGetFunction)(Function **function, const Module *module, const char *name) {
  *function = malloc(sizeof **function);
  (*function)->device = module->device;
  (*function)->max_shared_bytes = NO_CONTEXT ? DEFAULT_SHARED_BYTES : 64 * 1024;
  snprintf((*function)->name, sizeof(*function)->name, "%s", name);
  return OK;
}

#ifdef HIP

const char *hipGetErrorName(int status) { return status == NO_DEVICE ? "hipErrorNoDevice" : "hipErrorUnknown"; }
int hipGetDeviceCount(int *count) { *count = stand_in_devices; return OK; }
int hipGetDevice(int *device) { *device = current; return OK; }
int hipSetDevice(int device) { current = device; return OK; }
int hipDeviceGetAttribute(int *value, int attribute, int device) { *value = SM_COUNT; return attribute == 63 ? OK : INVALID_VALUE; }
int hipGetDevicePropertiesR0600(char *properties, int device) { strcpy(properties + 1160, "gfx942:sramecc+:xnack-"); return OK; }
int hipMalloc(void **address, size_t size) { return allocate(address, size); }
int hipFree(void *address) { return release(address); }
int hipMemcpyHtoD(void *to, const void *from, size_t size) { return copy(to, from, size); }
int hipMemcpyDtoH(void *to, const void *from, size_t size) { return copy(to, from, size); }
int hipModuleLaunchCooperativeKernel(Function *function, SHAPE, void *stream, void **parameters) { return LAUNCH(1); }

int hipModuleLaunchKernel(Function *function, SHAPE, void *stream, void **parameters, void **extra) {
  return extra ? INVALID_VALUE : LAUNCH(0);
}

/* What clang's output and exported code call. A kernel is known by the address of its stub on the host. */
typedef struct { unsigned x, y, z; } Dim3;
static struct { const void *stub; Function function; } registered[256];
static int registered_count;

void **__hipRegisterFatBinary(const void *image) { static void *handle; return &handle; }
void __hipUnregisterFatBinary(void **handle) {}
void __hipRegisterVar(void **handle, ...) {}
int __hipPopCallConfiguration(Dim3 *grid, ...) { return INVALID_VALUE; }

void __hipRegisterFunction(void **handle, const void *stub, const char *name, ...) {
  registered[registered_count].stub = stub;
  snprintf(registered[registered_count++].function.name, sizeof registered->function.name, "%s", name);
}

static int launch_stub(const void *stub, int cooperative, Dim3 grid, Dim3 block, void **parameters,
                       unsigned shared_bytes, void *stream) {
  unsigned gx = grid.x, gy = grid.y, gz = grid.z, bx = block.x, by = block.y, bz = block.z;
  for (int each = 0; each < registered_count; each++) {
    Function function[] = {registered[each].function};
    function->device = current, function->max_shared_bytes = 64 * 1024;
    if (registered[each].stub == stub) return LAUNCH(cooperative);
  }
  return INVALID_HANDLE;
}

int hipLaunchKernel(const void *stub, Dim3 grid, Dim3 block, void **parameters, size_t shared_bytes, void *stream) {
  return launch_stub(stub, 0, grid, block, parameters, shared_bytes, stream);
}

int hipLaunchCooperativeKernel(const void *stub, Dim3 grid, Dim3 block, void **parameters, unsigned bytes, void *stream) {
  return launch_stub(stub, 1, grid, block, parameters, bytes, stream);
}

int hipMallocAsync(void **address, size_t size, void *stream) { return allocate(address, size); }
int hipFreeAsync(void *address, void *stream) { return release(address); }

#else

typedef struct { unsigned grid[3], block[3], shared_bytes; void *stream, *attributes; unsigned attribute_count; } Config;
typedef struct { uint64_t address, extents[5], strides[4]; uint32_t box[5], type, rank, swizzle; int8_t steps[3], lower[3], upper[3]; } TensorMap;

static int contexts[MAX_DEVICES] = {0, 1, 2, 3};
static _Thread_local int pushed[MAX_DEPTH], depth;

int cuDeviceGetCount(int *count) { *count = stand_in_devices; return OK; }
int cuDevicePrimaryCtxRetain(int **context, int device) { *context = &contexts[device]; return OK; }
int cuCtxGetCurrent(int **context) { *context = current < 0 ? NULL : &contexts[current]; return OK; }
int cuCtxSetCurrent(int *context) { current = context ? *context : -1; return OK; }
int cuCtxGetDevice(int *device) { *device = current; return current < 0 ? INVALID_CONTEXT : OK; }
int cuCtxPushCurrent_v2(int *context) { pushed[depth++] = current; current = *context; return OK; }
int cuCtxPopCurrent_v2(int **context) { cuCtxGetCurrent(context); current = pushed[--depth]; return OK; }
int cuPointerGetAttribute(int *value, int attribute, void *address) { *value = 0; return attribute == 9 ? OK : INVALID_VALUE; }
/* Only page-aligned memory counts as pinned, and the GPU sees it a page further on. */
int cuMemHostGetDevicePointer_v2(char **seen, char *host, unsigned flags) { *seen = host + 4096; return flags || (size_t)host % 4096 ? INVALID_VALUE : OK; }
int cuMemAlloc_v2(void **address, size_t size) { return allocate(address, size); }
int cuMemFree_v2(void *address) { return release(address); }
int cuMemcpyHtoD_v2(void *to, const void *from, size_t size) { return copy(to, from, size); }
int cuMemcpyDtoH_v2(void *to, const void *from, size_t size) { return copy(to, from, size); }
int cuLaunchCooperativeKernel(Function *function, SHAPE, void *stream, void **parameters) { return LAUNCH(1); }

static uint64_t kept_bytes; /* of the one pool */
int cuMemPoolCreate(void **pool, const int *properties) {
  *pool = &kept_bytes;
  return properties[0] == 1 && properties[2] == 1 && properties[3] == current ? OK : INVALID_VALUE;
}
int cuMemPoolSetAttribute(uint64_t *pool, int attribute, uint64_t *value) { *pool = *value; return attribute == 4 ? OK : INVALID_VALUE; }
int cuMemPoolDestroy(void *pool) { return OK; }
int cuMemAllocFromPoolAsync(void **address, size_t size, uint64_t *pool, void *stream) {
  return *pool >= size ? allocate(address, size) : INVALID_VALUE;
}
int cuMemFreeAsync(void *address, void *stream) { return release(address); }
int cuModuleUnload(Module *module) { free(module); stand_in_modules--; return OK; }

int cuLaunchKernel(Function *function, SHAPE, void *stream, void **parameters, void **extra) {
  return extra ? INVALID_VALUE : LAUNCH(0);
}

int cuGetErrorName(int status, const char **name) {
  *name = status == NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : status == INVALID_IMAGE ? "CUDA_ERROR_INVALID_IMAGE" : NULL;
  return *name ? OK : INVALID_VALUE;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  if (attribute == 13) return *value = 1000000, OK;
  if (attribute == 97 || attribute == 81) return *value = (attribute == 97 ? 200 : 201) * 1024, OK;
  *value = attribute == 75 ? stand_in_capability / 10 : attribute == 76 ? stand_in_capability % 10 : SM_COUNT;
  return attribute == 16 || attribute == 75 || attribute == 76 ? OK : INVALID_VALUE;
}

int cuFuncSetAttribute(Function *function, int attribute, int value) {
  if (attribute == 9 && value >= 0 && value <= 100) return stand_in_carveout = value, OK;
  if (attribute != 8 || value > 227 * 1024) return INVALID_VALUE;
  function->max_shared_bytes = value;
  return OK;
}

int cuLaunchKernelEx(const Config *config, Function *function, void **parameters, void **extra) {
  unsigned gx = config->grid[0], gy = config->grid[1], gz = config->grid[2], shared_bytes = config->shared_bytes;
  unsigned bx = config->block[0], by = config->block[1], bz = config->block[2];
  void *stream = config->stream;
  const int *attribute = config->attributes; /* an id, padding, and a value */
  int dependent = config->attribute_count == 1 && attribute[0] == 6 && attribute[2] == 1;
  if (extra || config->attribute_count != dependent) return INVALID_VALUE;
  return launch(function, (Launch){0, 0, 0, {gx, gy, gz}, {bx, by, bz}, shared_bytes, stream, parameters, dependent});
}

int cuTensorMapEncodeTiled(TensorMap *map, int type, uint32_t rank, void *address, const uint64_t *extents,
                           const uint64_t *strides, const uint32_t *box, const uint32_t *steps, int interleave,
                           int swizzle, int promotion, int fill) {
  if (current < 0) return INVALID_CONTEXT;
  if ((uintptr_t)map % 64 || (uintptr_t)address % 16 || rank < 1 || rank > 5 || interleave || fill) return INVALID_VALUE;
  static const unsigned element_bytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2};
  unsigned row_bytes = box[0] * element_bytes[type];
  if (row_bytes % 16 || (swizzle && row_bytes > 16u << swizzle)) return INVALID_VALUE;
  *map = (TensorMap){.address = (uintptr_t)address, .type = type, .rank = rank, .swizzle = swizzle};
  for (uint32_t axis = 0; axis < rank; axis++) {
    if (!extents[axis] || !box[axis] || box[axis] > 256 || steps[axis] != 1) return INVALID_VALUE;
    if (axis && (map->strides[axis - 1] = strides[axis - 1]) % 16) return INVALID_VALUE;
    if (extents[axis] > 1ull << 32 || (axis && strides[axis - 1] >= 1ull << 40)) return INVALID_VALUE;
    map->extents[axis] = extents[axis];
    map->box[axis] = box[axis];
  }
  if (stand_in_capability >= 100) map->extents[0] |= 1 << 21; /* the bit that is wrong for a small tensor */
  stand_in_maps++;
  return OK;
}

int cuTensorMapEncodeIm2col(TensorMap *map, int type, uint32_t rank, void *address, const uint64_t *extents,
                            const uint64_t *strides, const int *lower, const int *upper, uint32_t channels,
                            uint32_t pixels, const uint32_t *steps, int interleave, int swizzle, int promotion, int fill) {
  const uint32_t box[] = {channels, pixels, 1, 1, 1}, ones[] = {1, 1, 1, 1, 1};
  if (rank < 3) return INVALID_VALUE;
  int status = cuTensorMapEncodeTiled(map, type, rank, address, extents, strides, box, ones, interleave, swizzle, promotion, fill);
  for (uint32_t axis = 0; !status && axis < rank - 2; axis++) {
    if (steps[axis + 1] < 1 || steps[axis + 1] > 8) return INVALID_VALUE;
    map->lower[axis] = lower[axis], map->upper[axis] = upper[axis], map->steps[axis] = steps[axis + 1];
  }
  return status;
}

#endif
