/* Loads each library on the command line, calls its `answer` if it has one, and unloads it. Paths have no spaces.
 *
 * With -DDEEP=N it first uses all but N bytes of its stack. With -DFOLLOW it prints each wrapper's container,
 * as a statically linked runtime would receive it, and fails if that memory outlives the library.
 */
#include "system.h"

enum { ALTERED_SEARCH_PATH = 8, FREE = 0x10000 };

#ifdef FOLLOW
IMPORTED void print_container(const char *);

struct section { uint64_t name; uint32_t size, address, rest[6]; };

static const char *print_wrapped_containers(const char *library) {
    const char *headers = library + *(const uint32_t *)(library + 60), *last = 0;
    const struct section *section = (const void *)(headers + 24 + *(const uint16_t *)(headers + 20));
    for (int remaining = *(const uint16_t *)(headers + 6); remaining; remaining--, section++) {
        if (section->name != *(const uint64_t *)".nvFatBi" && section->name != *(const uint64_t *)".hipFatB") continue;
        for (uint32_t offset = 0; offset + sizeof(struct wrapper) <= section->size; offset += 8) {
            const struct wrapper *wrapper = (const void *)(library + section->address + offset);
            if (wrapper->magic == 0x466243B1 || wrapper->magic == 0x48495046) print_container(last = wrapper->container);
        }
    }
    return last;
}
#endif

static void load_all(void) {
    uint16_t *cursor = GetCommandLineW();
    while (*cursor && *cursor != ' ') cursor++;
    for (int is_last = !*cursor; !is_last;) {
        const uint16_t *path = ++cursor;
        while (*cursor && *cursor != ' ') cursor++;
        is_last = !*cursor;
        *cursor = 0;
        void *library = LoadLibraryExW(path, 0, ALTERED_SEARCH_PATH);
        if (!library) ExitProcess(GetLastError());
        int (*answer)(void) = GetProcAddress(library, "answer");
        if (answer && answer() != 42) ExitProcess(1);
#ifdef FOLLOW
        uint64_t region[6];
        const char *code = print_wrapped_containers(library);
        FreeLibrary(library);
        if (VirtualQuery(code, region, sizeof region) && (uint32_t)region[4] != FREE) ExitProcess(2);
#else
        FreeLibrary(library);
#endif
    }
    ExitProcess(0);
}

#ifdef DEEP
static void consume_stack(void) {
    volatile char page[2048];
    uint64_t region[6];
    VirtualQuery((const void *)page, region, sizeof region);
    page[0] = 0;
    if ((uint64_t)page - region[1] > DEEP) consume_stack(); else load_all();
    page[1] = 0;
}
#define load_all consume_stack
#endif

void start(void) { load_all(); }
