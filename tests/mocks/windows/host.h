/* A library or program that registers containers as nvcc's and clang's do, from its entry point. */
#include "system.h"

IMPORTED void **__hipRegisterFatBinary(const struct wrapper *), print_container(const char *);

#define CONTAINER(name, section, alignment) \
    extern const char name[]; \
    __asm__(".section " section ",\"dr\"; .balign " #alignment "; " #name ": .incbin \"" #name "\"; .text");
#define WRAPPER(name, section_name, ...) \
    static const struct wrapper name##_wrapper __attribute__((section(section_name), used)) = {__VA_ARGS__}; \
    __attribute__((constructor)) static void name##_start(void) { __hipRegisterFatBinary(&name##_wrapper); }
#define FATBIN(name) CONTAINER(name, ".nv_fatbin", 16) WRAPPER(name, ".nvFatBinSegment", 0x466243B1, 1, name)
#define BUNDLE(name) CONTAINER(name, ".hip_fatbin", 4096) WRAPPER(name, ".hipFatBinSegment", 0x48495046, 1, name)

typedef void (*constructor)(void);
__attribute__((section(".CRT$XCA"))) const constructor first_constructor = 0;
__attribute__((section(".CRT$XCZ"))) const constructor last_constructor = 0;
char zeros[5000];
static int has_started;

#ifdef TLS
/* Two TLS callbacks that print their name and the reason to standard error, and read the container of unit0. */
static const struct wrapper unit0_wrapper;
static void log_callback(char name, int reason) {
    char event[] = {name, '0' + reason, ' '};
    uint32_t written;
    WriteFile(GetStdHandle(-12), event, sizeof event, &written, 0);
    print_container(*(const char *const volatile *)&unit0_wrapper.container);
}
static void first_callback(void *module, int reason, void *reserved) { log_callback('a', reason); }
static void second_callback(void *module, int reason, void *reserved) { log_callback('b', reason); }
static const void *const callbacks[] = {first_callback, second_callback, 0};
int _tls_index;
static const char tls_template[8];
const struct { const void *start, *end, *index, *callbacks; int rest[2]; }
    _tls_used = {tls_template, tls_template + sizeof tls_template, &_tls_index, callbacks};

static int exit_thread(void *argument) { return 0; }
static void run_thread(void) { WaitForSingleObject(CreateThread(0, 0, exit_thread, 0, 0, 0), -1); }
#else
static void run_thread(void) {}
#endif

/* A load configuration with GuardCFFunctionTable, GuardCFFunctionCount and GuardFlags at offset 128. */
#define LOAD_CONFIG(table, count, flags) \
    __asm__(".section .rdata,\"dr\"; .balign 8; .globl _load_config_used; _load_config_used: .long 192; .zero 124;" \
            ".quad " #table ", " #count "; .long " #flags "; .zero 44; .text");

EXPORTED int answer(void) {
    run_thread();
    return 41 + has_started + zeros[4999];
}

int start_library(void *self, int reason, void *reserved) {
    for (const constructor *volatile slot = &first_constructor; reason == 1 && slot < &last_constructor; slot++)
        if (*slot) (*slot)();
    return has_started = 1;
}

void start_program(void) {
    start_library(0, 1, 0);
    ExitProcess(answer() - 42);
}
