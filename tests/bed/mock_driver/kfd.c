// Mocks /dev/kfd, AMD's kernel driver, and the libdrm functions that ROCr calls. Unlisted requests succeed as no-ops.
#include "kfd.h"
#include <errno.h>
#include <fcntl.h>
#include <linux/ioctl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

// The numbers and layouts are those of Linux's kfd_ioctl.h.
enum {
  GET_VERSION = 0x01, CREATE_QUEUE = 0x02, DESTROY_QUEUE = 0x03, GET_CLOCK_COUNTERS = 0x05, CREATE_EVENT = 0x08,
  WAIT_EVENTS = 0x0c, GET_APERTURES = 0x14, ALLOCATE_MEMORY = 0x16, FREE_MEMORY = 0x17, MAP_MEMORY = 0x18,
  UNMAP_MEMORY = 0x19, SHARED_VIRTUAL_MEMORY = 0x20, SET_XNACK_MODE = 0x21, AVAILABLE_MEMORY = 0x23,
};
enum { FIRST_GPU_ID = 1000 }; // As in the machine's topology.

static void list_apertures(void *arguments) {
  struct { struct { u64 lds[2], scratch[2], memory[2]; u32 gpu_id; } *list; u32 count; } *args = arguments;
  char id[16];
  u32 gpu = 0;
  for (; read_machine_file(id, sizeof id, "/sys/class/kfd/kfd/topology/nodes/%d/gpu_id", gpu + 1); gpu++)
    if (gpu < args->count)
      args->list[gpu] = (__typeof__(*args->list)){
          {1ull << 48, (1ull << 48) + UINT32_MAX}, {2ull << 48, (2ull << 48) + UINT32_MAX}, {1 << 16, (1ull << 47) - 1},
          FIRST_GPU_ID + gpu};
  args->count = gpu;
}

static void allocate_memory(void *arguments) {
  enum { USER_POINTER = 1 << 2 };
  struct { u64 address, size, handle, offset_or_pointer; u32 gpu_id, flags; } *args = arguments;
  args->handle = args->address;
  if (args->flags & USER_POINTER) return map_gpu_range(args->address, args->size, (void *)args->offset_or_pointer);
  map_anonymous((void *)args->address, args->size, MAP_FIXED | MAP_PRIVATE);
  args->offset_or_pointer = 4096;
}

static int handle_request(u32 request, void *arguments) {
  static u32 event_count;
  u32 *words = arguments;
  u64 *longs = arguments;
  log_trace("KFD request %#x", request);
  switch (request) {
  case GET_VERSION: words[0] = 1, words[1] = 11; break;
  case GET_APERTURES: list_apertures(arguments); break;
  case GET_CLOCK_COUNTERS: longs[0] = longs[1] = longs[2] = get_nanoseconds(), longs[3] = 1000000000; break;
  case SET_XNACK_MODE: words[0] = (int)words[0] > 0; break; // A negative mode is a query.
  case AVAILABLE_MEMORY: longs[0] = 1ull << 32; break;
  case SHARED_VIRTUAL_MEMORY: return EPERM;
  case ALLOCATE_MEMORY: allocate_memory(arguments); break;
  case FREE_MEMORY: unmap_gpu_ranges(longs[0], 1); break;
  case MAP_MEMORY:
  case UNMAP_MEMORY: {
    struct { u64 handle, gpu_ids; u32 gpu_count, done_count; } *args = arguments;
    args->done_count = args->gpu_count;
    break;
  }
  case CREATE_EVENT: {
    struct { u64 page_offset; u32 trigger, type, resets, node, id, slot; } *args = arguments;
    args->id = args->slot = args->trigger = ++event_count % 4096;
    args->page_offset = 4096;
    break;
  }
  case CREATE_QUEUE: {
    enum { AQL = 2 };
    struct {
      u8 *ring;
      u64 *write_index, *read_index, doorbell;
      u32 ring_size, gpu_id, type, unused[2], id;
    } *args = arguments;
    if (args->type != AQL) return EINVAL;
    args->id = open_queue(
        (struct queue){args->gpu_id - FIRST_GPU_ID, args->ring, args->ring_size, args->write_index, args->read_index});
    args->doorbell = 3ull << 62 | 8 * args->id;
    break;
  }
  case DESTROY_QUEUE: close_queue(words[0]); break;
  }
  return 0;
}

int kfd_ioctl(unsigned long request, void *arguments) {
  if (_IOC_TYPE(request) != 'K') return ENOTTY;
  if (_IOC_NR(request) == WAIT_EVENTS) { // No event ever fires. ROCr checks the signal after each timeout.
    struct { u64 events; u32 count, waits_for_all, timeout, has_timed_out; } *args = arguments;
    usleep(1000);
    args->has_timed_out = 1;
    return 0;
  }
  lock_gpus();
  int error = handle_request(_IOC_NR(request), arguments);
  unlock_gpus();
  return error;
}

// A libdrm device gets a new descriptor, because ROCr closes the one that it passes.
EXPORTED int amdgpu_device_initialize(int descriptor, u32 *major, u32 *minor, intptr_t *device) {
  (void)descriptor;
  *major = 3, *minor = 57, *device = open("/dev/kfd", O_RDWR);
  return 0;
}
EXPORTED int amdgpu_device_get_fd(intptr_t device) { return device; }
EXPORTED int amdgpu_device_deinitialize(intptr_t device) { return close(device); }
EXPORTED const char *amdgpu_get_marketing_name(void) { return "Mock GPU"; }
EXPORTED int drmOpenRender(void) { return open("/dev/kfd", O_RDWR); }
EXPORTED int drmClose(int descriptor) { return close(descriptor); }

EXPORTED int amdgpu_query_gpu_info(intptr_t device, u32 *info) {
  enum { FAMILY = 3, VEGA = 141 };
  (void)device;
  memset(info, 0, 64);
  info[FAMILY] = VEGA;
  return 0;
}
