// The code under test. It is compiled with UNIT as 0 and 1, which gives two containers unless -rdc links them.
// VERSION changes both the host code and the device code. table.h makes the build large enough to pack.
#if defined(__HIP__)
#include <hip/hip_runtime.h>
#define GPU(name) hip##name
#else
#define GPU(name) cuda##name
#endif

#if defined(__CUDA__) && defined(__clang__) && !defined(__HIP__)
// clang's own CUDA headers include cuRAND's, which the test bed lacks.
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
extern "C" {
int __cudaPushCallConfiguration(dim3 grid, dim3 block, unsigned long shared_size = 0, void *stream = nullptr);
int cudaLaunchKernel(const void *, dim3 grid, dim3 block, void **arguments, unsigned long shared_size, void *stream);
int cudaMalloc(void **, unsigned long), cudaGetLastError(), cudaDeviceSynchronize();
}
#endif

#define CONCATENATE(prefix, suffix) prefix##suffix
#define NAME(prefix, suffix) CONCATENATE(prefix, suffix)
#define EXPORTED extern "C" __attribute__((visibility("default")))

static __device__ unsigned table[] = {
#include "table.h"
};
extern unsigned *device_buffer;

extern "C" __global__ void NAME(read_table_, UNIT)(unsigned *values) {
  // The test bed's hash ignores immediates that are moved into registers, so the instruction count differs instead.
#pragma unroll
  for (int index = 0; index < 2 * VERSION + UNIT; index++)
    values[index] = table[values[index + 1] % (sizeof table / sizeof *table)];
}

EXPORTED int NAME(launch_, UNIT)() {
  NAME(read_table_, UNIT)<<<1, 1>>>(device_buffer);
  int status = GPU(GetLastError)();
  return status ? status : GPU(DeviceSynchronize)();
}

#if UNIT == 0
unsigned *device_buffer;
EXPORTED int get_version() { return VERSION; }
EXPORTED int start_runtime() { return GPU(Malloc)((void **)&device_buffer, 1024); }

#ifdef TILE
#include <cuda_tile.h>
__tile_global__ void copy_tile(unsigned *source, unsigned *destination) {
  auto offsets = cuda::tiles::iota<cuda::tiles::tile<int, cuda::tiles::shape<8>>>();
  cuda::tiles::store(destination + offsets, cuda::tiles::load(source + offsets));
}
__tile__ char tile_padding[1 << 19] = {1};

// The test bed's driver accepts tile code but lacks the compiler that finalizes it. Missing code has another status.
EXPORTED int run_extra_check() {
  copy_tile<<<1, 1>>>(device_buffer, device_buffer + 8);
  return cudaGetLastError();
}
#endif
#endif
