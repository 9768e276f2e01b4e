/* Mocks the CUDA and HIP runtimes: prints each container that is registered, after its size. */
#include "system.h"

static uint64_t read_word(const char *address) { return *(const __unaligned uint64_t *)address; }

static uint64_t get_container_size(const char *container) {
    if (*container == 'C') return read_word(container + 8);
    if (*container != '_') return 16 + read_word(container + 8);
    for (int n = 0; n < 4096; n++) (void)((const volatile char *)container)[n]; /* HIP reads this much of any bundle. */
    uint64_t row = 32, end = 0;
    for (uint64_t remaining = read_word(container + 24); remaining; remaining--, row += 24 + read_word(container + row + 16))
        if (read_word(container + row) + read_word(container + row + 8) > end) end = read_word(container + row) + read_word(container + row + 8);
    return end > row ? end : row;
}

EXPORTED void print_container(const char *container) {
    uint64_t size = get_container_size(container);
    uint32_t written;
    WriteFile(GetStdHandle(-11), &size, sizeof size, &written, 0);
    WriteFile(GetStdHandle(-11), container, size, &written, 0);
}

EXPORTED void **__hipRegisterFatBinary(const struct wrapper *wrapper) {
    static void *handle;
    print_container(wrapper->container);
    if (wrapper->version == 2)
        for (const char *const *slot = wrapper->prelinked; *slot; slot++) print_container(*slot);
    return &handle;
}

EXPORTED void **__cudaRegisterFatBinary(const struct wrapper *wrapper) { return __hipRegisterFatBinary(wrapper); }
