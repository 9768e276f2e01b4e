/* Preloaded: an allocator and a tracer that take the dynamic loader's lock on each thread's first call, as some do. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

void *__libc_malloc(size_t), __libc_free(void *);
static __thread int is_registered __attribute__((tls_model("initial-exec")));

static void register_thread(void) {
    Dl_info description;
    if (!is_registered++) dladdr(register_thread, &description);
    is_registered = 1;
}

void *malloc(size_t size) { return register_thread(), __libc_malloc(size); }
void free(void *memory) { register_thread(), __libc_free(memory); }
void *memcpy(void *to, const void *from, size_t size) { return register_thread(), memmove(to, from, size); }
int munmap(void *memory, size_t size) { return register_thread(), syscall(SYS_munmap, memory, size); }
