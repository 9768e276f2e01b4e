/* Interposes dlsym, as GPU-sharing tools do. LOAD_AT_LOOK_UP names a library to load just when cudart
   looks up the driver's first function. GPU_NAME and GPU_MAJOR replace the driver's results. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

typedef int (*GetAddress)(const char *, void **, int, long, void *);
static GetAddress get_address;
static int (*get_attribute)(int *, int, int);

static int get_fake_name(char *name, int size, int device) { return strcpy(name, getenv("GPU_NAME")), 0; }

static int get_fake_attribute(int *value, int attribute, int device) {
    int error = get_attribute(value, attribute, device);
    if (attribute == 75) *value = atoi(getenv("GPU_MAJOR"));
    return error;
}

/* Only the loader requests the oldest versions of these functions. */
static int get_fake_address(const char *name, void **function, int version, long flags, void *status) {
    int error = get_address(name, function, version, flags, status);
    if (!strcmp(name, "cuGetProcAddress") && version >= 12000) *function = get_fake_address;
    if (version != 11030) return error;
    if (getenv("GPU_NAME") && !strcmp(name, "cuDeviceGetName")) *function = get_fake_name;
    if (getenv("GPU_MAJOR") && !strcmp(name, "cuDeviceGetAttribute")) get_attribute = *function, *function = get_fake_attribute;
    return error;
}

void *dlsym(void *library, const char *name) {
    void *(*real_dlsym)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
    if (library == RTLD_NEXT) return real_dlsym(RTLD_NEXT, name);
    char *late_library = getenv("LOAD_AT_LOOK_UP");
    if (late_library && !strncmp(name, "cuGetProcAddress", 16)) {
        unsetenv("LOAD_AT_LOOK_UP");
        if (!dlopen(late_library, RTLD_NOW)) abort();
    }
    if (!late_library && !strcmp(name, "cuGetProcAddress_v2")) return get_address = real_dlsym(library, name), get_fake_address;
    return real_dlsym(library, name);
}
