/* Mocks libcuda with one 9.0 GPU. It prints each container that it is asked to load. */
#include <stdlib.h>
#include <string.h>

void print_container(const char *);
static int is_started;

int cuInit(int flags) { return is_started = 1, 0; }
int cuDeviceGetCount(int *count) { return *count = is_started, is_started ? 0 : 3; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return *value = attribute == 75 ? 9 : 0, 0; }
int cuDeviceGetName(char *name, int size, int device) { return strcpy(name, "Mock GPU"), 0; }

int cuLibraryLoadData(long first, const char **wrapper, long a, long b, long c, long d, long e, long f) {
    if (first != 1 || a != 3 || b != 4 || c != 5 || d != 6 || e != 7 || f != 8) abort();
    return print_container(wrapper[1]), 0;
}

#define RESOLVE(function) if (!strcmp(name, #function)) return *address = function, 0
int cuGetProcAddress(const char *name, void **address) {
    RESOLVE(cuInit); RESOLVE(cuDeviceGetCount); RESOLVE(cuDeviceGet);
    RESOLVE(cuDeviceGetAttribute); RESOLVE(cuDeviceGetName); RESOLVE(cuLibraryLoadData);
    return *address = NULL, 500;
}
