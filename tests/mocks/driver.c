/* Mocks NVML and libcuda. FAKE_GPUS lists capabilities, as in "8.0 9.0"; "x" is a GPU whose query fails. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int init_count, count, major[8], minor[8];

int nvmlInit_v2(void) {
    char list[64];
    if (!getenv("FAKE_GPUS")) return 9;
    strcpy(list, getenv("FAKE_GPUS"));
    count = 0;
    for (char *word = strtok(list, " "); word; word = strtok(NULL, " "), count++)
        if (sscanf(word, "%d.%d", &major[count], &minor[count]) != 2) major[count] = 0;
    init_count++;
    return 0;
}

int nvmlShutdown(void) { return init_count--, 0; }
int nvmlDeviceGetCount_v2(unsigned *result) { return *result = count, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, int **device) { return *device = &major[index], 0; }

int nvmlDeviceGetCudaComputeCapability(int *device, int *major_out, int *minor_out) {
    *major_out = *device, *minor_out = minor[device - major];
    return *device ? 0 : 15;
}

int cuDriverGetVersion(int *version) { return *version = 13000, getenv("FAKE_GPUS") ? 0 : 34; }
int cuInit(void) { return fputs("CUDA was started\n", stderr), 100; }

__attribute__((destructor)) static void check_shut_down(void) {
    if (init_count) fputs("NVML was left running\n", stderr);
}
