// Libraries for LD_PRELOAD. A macro selects the functions that each one interposes.
#define _GNU_SOURCE
#include "containers.h"
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

// RTLD_NEXT would not find a runtime that was loaded with RTLD_LOCAL.
#define FIND_IN_RUNTIME(name) ((__typeof__(name) *)dlsym(dlopen(getenv("RUNTIME_PATH"), RTLD_LAZY), #name))

#ifdef REGISTRATION
void **__cudaRegisterFatBinary(struct wrapper *wrapper) {
  report_container(wrapper);
  return FIND_IN_RUNTIME(__cudaRegisterFatBinary)(wrapper);
}

void **__hipRegisterFatBinary(struct wrapper *wrapper) {
  report_container(wrapper);
  return FIND_IN_RUNTIME(__hipRegisterFatBinary)(wrapper);
}
#endif

#ifdef FUNCTION_REGISTRATION
// cudart's handle points to the address of the wrapper.
void __cudaRegisterFunction(struct wrapper **handle, long b, long c, long d, long e, long f, long g, long h, long i,
                            long j) {
  report_container(*handle);
  FIND_IN_RUNTIME(__cudaRegisterFunction)(handle, b, c, d, e, f, g, h, i, j);
}
#endif

#ifdef DLSYM
// The call must compile to a jump, because RTLD_NEXT depends on the return address.
void *dlsym(void *handle, const char *name) {
  static void *(*real_dlsym)(void *, const char *);
  if (!real_dlsym) real_dlsym = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
  return real_dlsym(handle, name);
}
#endif

#ifdef AGENT_ITERATION
int hsa_iterate_agents(void *callback, void *data) { return FIND_IN_RUNTIME(hsa_iterate_agents)(callback, data); }
#endif

#ifdef ALLOCATOR
// A heap profiler's allocator: it holds a lock that is not recursive, and uses thread-local storage.
void *__libc_malloc(size_t);
static pthread_mutex_t allocator_mutex = PTHREAD_MUTEX_INITIALIZER;
static __thread __attribute__((tls_model("initial-exec"))) volatile size_t allocated_size;

void *malloc(size_t size) {
  pthread_mutex_lock(&allocator_mutex);
  allocated_size += size;
  void *memory = __libc_malloc(size);
  pthread_mutex_unlock(&allocator_mutex);
  return memory;
}
#endif
