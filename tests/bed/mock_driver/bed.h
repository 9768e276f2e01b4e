// Declarations that the parts of the mock driver share. docs/test-bed.md has the overview.
#pragma once
#define _GNU_SOURCE
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;

#define EXPORTED __attribute__((visibility("default")))
#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define MIN(args, b) ((args) < (b) ? (args) : (b))
enum { MAX_GPUS = 4, MAX_DESCRIPTORS = 1 << 16 };

// system.c
bool read_machine_file(char *text, size_t size, const char *path_format, int index);
void *map_anonymous(void *address, size_t size, int flags);
void log_launch(int gpu, u64 hash, const char *name);
__attribute__((format(printf, 1, 2))) void log_trace(const char *format, ...);
__attribute__((format(printf, 1, 2), noreturn)) void abort_with_error(const char *format, ...);

// gpu.c: vendor-independent GPU functions. Those that use the address space require the lock.
void lock_gpus(void), unlock_gpus(void);
void map_gpu_range(u64 address, u64 size, void *memory);
void unmap_gpu_ranges(u64 address, u64 size);
void *translate_gpu_address(u64 address);
void copy_gpu_memory(u64 destination, u64 source, u64 size);
void start_polling(bool (*run_queues)(void));
u64 hash_bytes(u64 hash, const void *bytes, size_t size);
u64 get_nanoseconds(void);

// The drivers. Each ioctl handler returns 0 or an errno value.
int nvidia_ioctl(unsigned long request, void *arguments);
int uvm_ioctl(unsigned long request, void *arguments);
void *nvidia_mmap(void *address, size_t size, int flags, int descriptor);
int kfd_ioctl(unsigned long request, void *arguments);
