// Runs printed HIP on the host with a real thread for each of the grid's, so that blocks can wait for each other.
#include <pthread.h>

#define __global__
#define __device__
#define amdgpu_flat_work_group_size(...)
#define __HIP_MEMORY_SCOPE_WORKGROUP 3
#define __HIP_MEMORY_SCOPE_AGENT 4
#define __builtin_amdgcn_s_sleep(cycles) sched_yield()
#define __builtin_amdgcn_fence(...) __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define __builtin_amdgcn_workitem_id_x() (host::number % host::threads)
#define __builtin_amdgcn_workgroup_id_x() (host::number / host::threads)
#define __builtin_amdgcn_workgroup_size_x() host::threads
#define __builtin_amdgcn_grid_size_x() (host::blocks * host::threads)
#define __builtin_amdgcn_grid_size_y() 1
#define __builtin_amdgcn_grid_size_z() 1
#define __builtin_amdgcn_s_barrier() host::own().arrive(false)

namespace host {
int blocks, threads;
thread_local int number;
void (*kernel)();

// As in the hardware, its barrier does not wait for a thread that has ended.
struct Block {
  pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t passed = PTHREAD_COND_INITIALIZER;
  int live = 0, waiting = 0, phase = 0;
  alignas(16) unsigned char shared[16];

  void arrive(bool ends) {
    pthread_mutex_lock(&lock);
    const int before = phase;
    ends ? --live : ++waiting;
    if (waiting == live) waiting = 0, ++phase, pthread_cond_broadcast(&passed);
    while (!ends && phase == before) pthread_cond_wait(&passed, &lock);
    pthread_mutex_unlock(&lock);
  }
} all[16];

Block &own() { return all[number / threads]; }

void launch(void (*function)(), int x, int, int, int count) {
  pthread_t started[256];
  kernel = function, blocks = x, threads = count;
  for (Block &block : all) block.live = count;
  for (long each = 0; each < x * count; ++each)
    pthread_create(&started[each], nullptr, [](void *given) -> void * {
      number = (long)given, kernel(), own().arrive(true);
      return nullptr;
    }, (void *)each);
  for (int each = 0; each < x * count; ++each) pthread_join(started[each], nullptr);
}
}  // namespace host
