/* Mocks the parts of cudart that the loader's hook depends on. DRIVER is the path of its libcuda. */
#include <dlfcn.h>
#include <stdlib.h>

static const void *wrappers[64];
static int count, launched_count;
static int (*init_driver)(int), (*load_data)(long, const void *, long, long, long, long, long, long);

void *__cudaRegisterFatBinary(const void *wrapper) { return wrappers[count] = wrapper, &wrappers[count++]; }

void launch(void) {
    if (!load_data) {
        int (*get_address)(const char *, void *, int, long) = dlsym(dlopen(DRIVER, RTLD_NOW), "cuGetProcAddress");
        if (get_address("cuInit", &init_driver, 2000, 0) || get_address("cuLibraryLoadData", &load_data, 12000, 0) || init_driver(0)) abort();
        if (getenv("CUDA_MODULE_LOADING")) abort();
    }
    while (launched_count < count) load_data(1, wrappers[launched_count++], 3, 4, 5, 6, 7, 8);
}
