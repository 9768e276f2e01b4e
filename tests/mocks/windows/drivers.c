/* Mocks NVML and HIP in one library. Each has one GPU while MOCK_GPUS is set, and none otherwise. */
#include <stdlib.h>
#include <string.h>

static int count_gpus(int *count) {
  *count = getenv("MOCK_GPUS") != NULL;
  return 0;
}

int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(int *count) { return count_gpus(count); }
int nvmlDeviceGetHandleByIndex_v2(int index, void **device) { return 0; }

int nvmlDeviceGetCudaComputeCapability(void *device, int *major, int *minor) {
  *major = 8, *minor = 6;
  return 0;
}

int hipGetDeviceCount(int *count) { return count_gpus(count); }

int hipGetDeviceProperties(char *properties, int index) {
  strcpy(properties, "AMD Radeon RX 7900 XTX");
  strcpy(properties + 396, "gfx1100");
  return 0;
}
