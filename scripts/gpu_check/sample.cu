// CUDA or HIP kernels for the GPU check and the test bed. The file is compiled three times, with UNIT as 0, 1 and 2,
// which gives three containers unless -rdc links them into one. The last unit is never used.
// RANDOM_WORDS is incompressible data, which makes even a compressed build large enough to pack.
#ifdef __HIP__
#include <hip/hip_runtime.h>
#define GPU(name) hip##name
#else
#define GPU(name) cuda##name
#endif
#include <stdio.h>

enum { THREAD_COUNT = 256 };
static __device__ unsigned table[] = {RANDOM_WORDS};
static __constant__ unsigned seed = 12345 + UNIT;

// SALT differs between NVIDIA's targets, whose machine code might otherwise be identical.
#ifdef __CUDA_ARCH__
#define SALT __CUDA_ARCH__
#else
#define SALT 0
#endif

#if !defined(RELOCATABLE)
static __device__ unsigned advance_state(unsigned state) { return state * 69069u + 1; }
#elif UNIT == 1
__device__ unsigned advance_state(unsigned state) { return state * 69069u + 1; }
#else
__device__ unsigned advance_state(unsigned state);
#endif

template <int unit> __global__ void scramble(unsigned *values) {
  __shared__ unsigned shared[THREAD_COUNT];
  unsigned state = advance_state(values[threadIdx.x] + seed);
  shared[threadIdx.x] = table[state % (sizeof table / sizeof *table)];
  __syncthreads();
  values[threadIdx.x] = (state ^ shared[(threadIdx.x + unit + 1) % THREAD_COUNT]) + 7919 * SALT;
}

typedef decltype(GPU(GetLastError)()) Status;
#define CHECK(call) \
  if (Status status = (call)) return status

static Status print_digest(const char *name, const void *address, int count) {
  unsigned words[THREAD_COUNT];
  CHECK(GPU(Memcpy)(words, address, count * sizeof *words, GPU(MemcpyDeviceToHost)));
  unsigned digest = 0;
  for (int i = 0; i < count; i++) digest = digest * 31 + words[i];
  printf("unit %d %s: %u\n", UNIT, name, digest);
  return GPU(Success);
}

template <int unit> Status run_unit(unsigned *values);

template <> Status run_unit<UNIT>(unsigned *values) {
  scramble<UNIT><<<1, THREAD_COUNT>>>(values);
  CHECK(GPU(GetLastError)());
  CHECK(print_digest("results", values, THREAD_COUNT));
  void *address;
  CHECK(GPU(GetSymbolAddress)(&address, (const void *)&table));
  CHECK(print_digest("device variable", address, THREAD_COUNT));
  CHECK(GPU(GetSymbolAddress)(&address, (const void *)&seed));
  return print_digest("constant", address, 1);
}

#if UNIT == 0
template <> Status run_unit<1>(unsigned *values);
#ifdef MANAGED
__managed__ unsigned managed = 54321;
#endif

static Status run_on_device(int device) {
  unsigned *values, zeros[THREAD_COUNT] = {};
  CHECK(GPU(SetDevice)(device));
  CHECK(GPU(Malloc)((void **)&values, sizeof zeros));
  CHECK(GPU(Memcpy)(values, zeros, sizeof zeros, GPU(MemcpyHostToDevice)));
  CHECK(run_unit<0>(values));
  CHECK(run_unit<1>(values));
#ifdef MANAGED
  printf("managed: %u\n", managed);
#endif
  return GPU(Free)(values);
}

// Launches two kernels on each GPU. Prints their results and the device variables, or the runtime's error.
extern "C" int run_kernels() {
  int count = 0;
  Status status = GPU(GetDeviceCount)(&count);
  for (int device = 0; !status && device < count; device++) status = run_on_device(device);
  if (status) fprintf(stderr, "%s\n", GPU(GetErrorName)(status));
  return fflush(stdout) || status;
}

int main() { return run_kernels(); }
#endif
