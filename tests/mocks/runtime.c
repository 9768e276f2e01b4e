/* Mocks the CUDA and HIP runtimes: prints each container that is registered, after its size. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

struct wrapper { uint32_t magic, version; const char *container; const char **prelinked; };

static uint64_t read_word(const char *address) {
    uint64_t value;
    memcpy(&value, address, sizeof value);
    return value;
}

static uint64_t get_container_size(const char *container) {
    if (!memcmp(container, "CCOB", 4)) return container[4] == 3 ? read_word(container + 8) : 20;
    if (memcmp(container, "__CLANG", 7)) return 16 + read_word(container + 8);
    static volatile char first_page[4096]; /* HIP reads this much of any bundle. */
    for (size_t n = 0; n < sizeof first_page; n++) first_page[n] = container[n];
    uint64_t row = 32, end = 0;
    for (uint64_t remaining = read_word(container + 24); remaining; remaining--, row += 24 + read_word(container + row + 16))
        if (read_word(container + row) + read_word(container + row + 8) > end) end = read_word(container + row) + read_word(container + row + 8);
    return end > row ? end : row;
}

void print_container(const char *container) {
    uint64_t size = get_container_size(container);
    flockfile(stdout);
    fwrite(&size, sizeof size, 1, stdout);
    fwrite(container, 1, size, stdout);
    fflush(stdout);
    funlockfile(stdout);
}

void **__hipRegisterFatBinary(const struct wrapper *wrapper) {
    static void *handle;
    print_container(wrapper->container);
    if (wrapper->version == 2)
        for (const char **slot = wrapper->prelinked; *slot; slot++) print_container(*slot);
    return &handle;
}

void **__cudaRegisterFatBinary(const struct wrapper *wrapper) { return __hipRegisterFatBinary(wrapper); }
void __cudaRegisterFatBinaryEnd(void) {}
void __cudaRegisterFunction(void) {}
void __cudaUnregisterFatBinary(void) {}
void __hipRegisterFunction(void) {}
void __hipUnregisterFatBinary(void) {}
