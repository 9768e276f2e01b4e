// One small kernel, to keep the container fixtures small.
#ifdef __HIP__
#define __global__ __attribute__((global))
#define THREAD __builtin_amdgcn_workitem_id_x()
struct dim3 { unsigned x, y, z; };
extern "C" int hipLaunchKernel(const void *, dim3, dim3, void **, unsigned long, void *);
#else
#define THREAD threadIdx.x
#endif

extern "C" __global__ void scale_and_add(float scale, const float *addend, float *sum) {
  sum[THREAD] = scale * sum[THREAD] + addend[THREAD];
}
