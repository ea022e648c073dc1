/* The stand-in for libcuda, with events. Its clock runs for a millisecond per thread that is launched, and for a
 * second in every fill or copy, so a time tells exactly what lay between two events.
 */
#define cuLaunchKernelEx untimed_launch
#include "driver.c"
#undef cuLaunchKernelEx

static double now_ms;
int stand_in_events, stand_in_restores;

int cuLaunchKernelEx(const Config *config, Function *function, void **parameters, void **extra) {
  now_ms += config->grid[0] * config->block[0];
  return untimed_launch(config, function, parameters, extra);
}

/* A child process finds the same GPU as its parent. */
__attribute__((constructor)) static void inherit(void) {
  if (getenv("STAND_IN_CAPABILITY")) stand_in_capability = atoi(getenv("STAND_IN_CAPABILITY"));
}

int cuDeviceGetName(char *name, int length, int device) { snprintf(name, length, "Stand-in"); return OK; }
int cuEventRecord(double *event, void *stream) { *event = now_ms; return OK; }
int cuEventElapsedTime(float *time_ms, const double *start, const double *end) { *time_ms = *end - *start; return OK; }
int cuEventDestroy_v2(double *event) { free(event); stand_in_events--; return OK; }

int cuEventCreate(double **event, unsigned flags) {
  *event = malloc(sizeof **event);
  stand_in_events++;
  return current < 0 ? INVALID_CONTEXT : OK;
}

int cuMemsetD8Async(void *address, unsigned char value, size_t size, void *stream) {
  now_ms += 1000;
  return current < 0 ? INVALID_CONTEXT : OK;
}

int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t size, void *stream) {
  now_ms += 1000;
  stand_in_restores++;
  return copy(to, from, size);
}
