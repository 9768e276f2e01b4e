// A mock libcuda with one GPU, 9.0. It crashes on, or rejects, any fatbin of less than MIN_SIZE bytes.
#include <stdlib.h>

int cuInit(void) { return 0; }
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDeviceGetAttribute(int *value, int attribute) { return *value = attribute == 75 ? 9 : 0, 0; }
int cuDevicePrimaryCtxRetain(void) { return 0; }
int cuCtxSetCurrent(void) { return 0; }
int cuModuleGetFunction(void) { return 0; }
int cuFuncGetAttribute(int *value) { return *value = 1, 0; }
int cuModuleUnload(void) { return 0; }

int cuModuleLoadData(void **module, const long *fatbin) {
    if (fatbin[1] >= atol(getenv("MIN_SIZE")))
        return 0;
    if (getenv("CRASH"))
        abort();
    return 209;
}
