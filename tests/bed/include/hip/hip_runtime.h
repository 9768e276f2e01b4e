// The subset of HIP's API that the tests use, so that clang compiles them without ROCm for any runtime version.
#pragma once
#include <stddef.h>

#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __constant__ __attribute__((constant))
#define __managed__ __attribute__((managed))
#define __shared__ __attribute__((shared))
#define __noinline__ __attribute__((noinline))
#define __syncthreads __builtin_amdgcn_s_barrier
#define threadIdx (dim3(__builtin_amdgcn_workitem_id_x()))

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
enum hipError_t : int { hipSuccess };
enum hipMemcpyKind { hipMemcpyHostToDevice = 1, hipMemcpyDeviceToHost };
typedef struct ihipStream_t *hipStream_t;

extern "C" {
hipError_t __hipPushCallConfiguration(dim3 grid, dim3 block, size_t shared_size = 0, hipStream_t = nullptr);
hipError_t hipLaunchKernel(const void *, dim3 grid, dim3 block, void **arguments, size_t shared_size, hipStream_t);
hipError_t hipGetDeviceCount(int *), hipSetDevice(int), hipDeviceSynchronize(), hipDeviceReset(), hipGetLastError();
hipError_t hipMalloc(void **, size_t), hipFree(void *), hipMemset(void *, int, size_t);
hipError_t hipMemcpy(void *destination, const void *source, size_t, hipMemcpyKind);
hipError_t hipGetSymbolAddress(void **address, const void *symbol);
const char *hipGetErrorName(hipError_t);
}
