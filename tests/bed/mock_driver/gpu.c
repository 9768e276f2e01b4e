// The state that the mock GPUs of both vendors share: an address space, a lock, and a thread that polls the queues.
#include "bed.h"
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct range { u64 address, size; u8 *memory; } ranges[1 << 14];
static size_t range_count;

void lock_gpus(void) { pthread_mutex_lock(&lock); }
void unlock_gpus(void) { pthread_mutex_unlock(&lock); }

void map_gpu_range(u64 address, u64 size, void *memory) {
  unmap_gpu_ranges(address, size);
  if (range_count == LENGTH(ranges))
    abort_with_error("cannot map GPU address %#lx: the limit is %zu ranges", address, LENGTH(ranges));
  ranges[range_count++] = (struct range){address, size, memory};
}

void unmap_gpu_ranges(u64 address, u64 size) {
  for (size_t i = range_count; i--;)
    if (ranges[i].address - address < size) ranges[i] = ranges[--range_count];
}

// Returns the memory from `address` to the end of its range. An unmapped address is treated as a CPU address.
static struct range get_remaining_range(u64 address) {
  for (struct range *range = ranges; range < ranges + range_count; range++) {
    u64 offset = address - range->address;
    if (offset < range->size) return (struct range){address, range->size - offset, range->memory + offset};
  }
  return (struct range){address, UINT64_MAX, (u8 *)address};
}

void *translate_gpu_address(u64 address) { return get_remaining_range(address).memory; }

void copy_gpu_memory(u64 destination, u64 source, u64 size) {
  for (u64 copied_size = 0, chunk_size; copied_size < size; copied_size += chunk_size) {
    struct range destination_range = get_remaining_range(destination + copied_size);
    struct range source_range = get_remaining_range(source + copied_size);
    chunk_size = MIN(size - copied_size, MIN(destination_range.size, source_range.size));
    memmove(destination_range.memory, source_range.memory, chunk_size);
  }
}

// A doorbell write is a plain store here and wakes no thread. Polling backs off, so that it barely affects benchmarks.
static void *poll_queues(void *run_queues) {
  for (int sleep_microseconds = 0;; usleep(sleep_microseconds)) {
    lock_gpus();
    sleep_microseconds = ((bool (*)(void))run_queues)() ? 0 : MIN(sleep_microseconds + 20, 2000);
    unlock_gpus();
  }
  return NULL;
}

void start_polling(bool (*run_queues)(void)) {
  pthread_t thread;
  sigset_t all_signals, previous_mask;
  sigfillset(&all_signals);
  pthread_sigmask(SIG_SETMASK, &all_signals, &previous_mask);
  if (pthread_create(&thread, NULL, poll_queues, run_queues))
    abort_with_error("pthread_create failed for the polling thread");
  pthread_sigmask(SIG_SETMASK, &previous_mask, NULL);
}

// Continues an FNV-1a hash from the state `hash`.
u64 hash_bytes(u64 hash, const void *bytes, size_t size) {
  for (size_t i = 0; i < size; i++) hash = (hash ^ ((const u8 *)bytes)[i]) * 0x100000001b3;
  return hash;
}

u64 get_nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ull + now.tv_nsec;
}
