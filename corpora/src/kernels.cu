// The sample's GPU kernels, for nvcc and for clang's HIP mode without a ROCm install.
#ifdef __HIP__
#define __global__ __attribute__((global))
#define DEVICE __attribute__((device)) static inline
#define THREAD int(__builtin_amdgcn_workgroup_id_x() * 256 + __builtin_amdgcn_workitem_id_x())
struct dim3 { unsigned x, y, z; };
extern "C" int hipLaunchKernel(const void *, dim3, dim3, void **, unsigned long, void *);
#else
#define DEVICE __device__ static inline
#define THREAD int(blockIdx.x * 256 + threadIdx.x)
#endif
#include "kernels.h"

template <class T, int Radius> __global__ void stencil(const T *grid, const T *weights, T *out, int width, int height) {
  if (THREAD < width * height)
    out[THREAD] = stencil_at<T, Radius>(grid, weights, THREAD % width, THREAD / width, width, height);
}

template <class T, int Tile> __global__ void multiply(const T *left, const T *right, T *product, int size) {
  int tiles = size / Tile;
  if (THREAD < tiles * tiles)
    multiply_tile<T, Tile>(left, right, product, THREAD / tiles * Tile, THREAD % tiles * Tile, size);
}

template <class T>
__global__ void sparse(const int *starts, const int *columns, const T *values, const T *vector, T *out, int rows) {
  if (THREAD < rows) out[THREAD] = sparse_row(starts, columns, values, vector, THREAD);
}

template <class T> __global__ void fractal(int *steps, T scale, int width, int limit) {
  steps[THREAD] = escape_time<T>(scale * (THREAD % width) - 2, scale * (THREAD / width) - 1, limit);
}

extern "C" __global__ void random_fill(unsigned *out, unsigned key) { out[THREAD] = scramble<12>(THREAD, key); }

#define INSTANTIATE(T)                                                                              \
  template __global__ void stencil<T, 1>(const T *, const T *, T *, int, int);                      \
  template __global__ void stencil<T, 2>(const T *, const T *, T *, int, int);                      \
  template __global__ void multiply<T, 2>(const T *, const T *, T *, int);                          \
  template __global__ void multiply<T, 4>(const T *, const T *, T *, int);                          \
  template __global__ void sparse<T>(const int *, const int *, const T *, const T *, T *, int);     \
  template __global__ void fractal<T>(int *, T, int, int);
INSTANTIATE(float)
INSTANTIATE(double)
