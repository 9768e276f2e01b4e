/* Preloaded, on x86-64. Before 6.17, Linux refuses to move a range that spans several mappings. The loader calls glibc's
   own mremap, so that function is overwritten with a jump. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static long emulate_mremap(unsigned long from, size_t size, size_t new_size, int flags, void *to) {
    unsigned long start, end;
    int is_split = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fscanf(maps, "%lx-%lx%*[^\n]", &start, &end) == 2) is_split |= start <= from && from < end && from + size > end;
    fclose(maps);
    return is_split ? (errno = EFAULT, -1) : syscall(SYS_mremap, from, size, new_size, flags, to);
}

__attribute__((constructor)) static void patch_mremap(void) {
    struct __attribute__((packed)) { char load[2]; void *target; char jump[2]; } code = {"\x48\xb8", emulate_mremap, "\xff\xe0"};
    char *function = dlsym(RTLD_NEXT, "mremap");
    mprotect((void *)((long)function & -4096), 8192, PROT_READ | PROT_WRITE | PROT_EXEC);
    memcpy(function, &code, sizeof code);
}
