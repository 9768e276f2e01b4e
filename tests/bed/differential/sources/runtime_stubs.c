// Reaches a shared cudart through dlopen, as JAX does. functions.h lists the functions that the kernels call.
// The strings of a static cudart occur here too, although there is none. Without RUNTIME_PATH, the stubs do nothing.
#include <dlfcn.h>

#define PARAMETERS long a, long b, long c, long d, long e, long f, long g, long h, long i, long j
#ifdef RUNTIME_PATH
#define FORWARD(library, name) \
  ((long (*)(PARAMETERS))dlsym(dlopen(library, RTLD_NOW), #name))(a, b, c, d, e, f, g, h, i, j)
#else
#define FORWARD(library, name) 0
#endif
#define LIBRARY_STUB(library, name) \
  __attribute__((visibility("hidden"))) long name(PARAMETERS) { return FORWARD(library, name); }
#define STUB(name) LIBRARY_STUB(RUNTIME_PATH, name)

#include "functions.h"
LIBRARY_STUB("libcuda.so.1", cuGetProcAddress)

const char *get_error_name(int status) { return status == 4 ? "cudaErrorCudartUnloading" : "unknown"; }
