// Mocks /dev/nvidiactl, /dev/nvidiaN and /dev/nvidia-uvm. Unlisted requests succeed as no-ops.
#include "nvidia.h"
#include <linux/ioctl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

enum {
  ALLOC_MEMORY = 0x27, FREE = 0x29, CONTROL = 0x2a, ALLOC = 0x2b, DUP_OBJECT = 0x34, HEAP_CONTROL = 0x4a,
  MAP_MEMORY = 0x4e, CARD_INFO = 0xc8, CHECK_VERSION = 0xd2,
};
enum {
  SYSTEM_MEMORY_CLASS = 0x3e, VIDEO_MEMORY_CLASS = 0x40, USER_MEMORY_CLASS = 0x71, DEVICE_CLASS = 0x80,
  SHARED_DATA_CLASS = 0xde, VIRTUAL_MEMORY_CLASS = 0x50a0, ADDRESS_SPACE_CLASS = 0x90f1,
};

struct chip chips[MAX_GPUS];
int chip_count;
static struct object objects[1 << 14];
static size_t object_count;
static u8 *next_mapping[MAX_DESCRIPTORS];

struct object *find_object(u32 client, u32 handle) {
  for (struct object *object = objects + object_count; object-- > objects;)
    if (object->client == client && object->handle == handle) return object;
  return NULL;
}

// A `*handle` of 0 requests a new handle, and a `client` of 0 requests a new client.
static struct object *add_object(u32 client, u32 parent, u32 *handle, u32 class) {
  static u32 last_handle = 0xc1d00000;
  if (object_count == LENGTH(objects))
    abort_with_error("cannot add an object of class %#x: the limit is %zu", class, LENGTH(objects));
  if (!*handle) *handle = ++last_handle;
  struct object *parent_object = find_object(client, parent);
  objects[object_count] = (struct object){.client = client ?: *handle,
                                          .handle = *handle,
                                          .parent = parent,
                                          .class = class,
                                          .gpu = parent_object ? parent_object->gpu : 0};
  return &objects[object_count++];
}

static void allocate_memory(struct object *object, enum address_space space, u64 size) {
  object->space = space;
  object->size = size;
  object->memory = map_anonymous(NULL, size, MAP_SHARED);
  object->owns_memory = true;
  if (object->memory == MAP_FAILED) abort_with_error("cannot map %lu bytes", size);
}

// Maps the pages of a shared mapping a second time.
static void *duplicate_mapping(u8 *memory, size_t size, void *address) {
  return mremap(memory, 0, size, MREMAP_MAYMOVE | (address ? MREMAP_FIXED : 0), address);
}

static void free_object(u32 client, u32 handle) {
  struct object *object = find_object(client, handle);
  if (!object) return;
  if (object->channel) close_channel(object->channel);
  if (object->owns_memory) munmap(object->memory, object->size);
  *object = objects[--object_count];
  for (size_t i = object_count; i--;)
    if (i < object_count && objects[i].client == client && objects[i].parent == handle)
      free_object(client, objects[i].handle);
}

static void initialize_object(struct object *object, void *parameters) {
  const struct chip *chip = &chips[object->gpu];
  u32 class = object->class;
  if (class == DEVICE_CLASS) {
    object->gpu = *(u32 *)parameters;
  } else if (class == SYSTEM_MEMORY_CLASS || class == VIDEO_MEMORY_CLASS || class == VIRTUAL_MEMORY_CLASS) {
    struct { u8 unused[64]; u64 size, alignment, offset, limit; } *memory = parameters;
    allocate_memory(object, class == SYSTEM_MEMORY_CLASS ? SYSTEM_MEMORY : VIDEO_MEMORY, memory->size);
    memory->limit = memory->size - 1;
  } else if (class == SHARED_DATA_CLASS) {
    allocate_memory(object, SYSTEM_MEMORY, 1 << 16);
  } else if (class == chip->user_mode_class) {
    allocate_memory(object, REGISTERS, 1 << 16);
  } else if (class == ADDRESS_SPACE_CLASS) {
    struct { u32 index, flags; u64 size; } *space = parameters;
    space->size = space->size ?: 1ull << 49;
  } else if (class == chip->channel_class) {
    struct { u64 unused, ring; u32 ring_length, unused2[3], user_memory[8]; u64 user_offset[8]; } *args = parameters;
    // The channel keeps a separate mapping, because it is polled even if that memory is freed first.
    u64 offset = args->user_offset[0];
    u8 *page =
        duplicate_mapping(find_object(object->client, args->user_memory[0])->memory + (offset & -4096), 4096, NULL);
    object->channel = open_channel(object->gpu, args->ring, args->ring_length, page + offset % 4096);
  }
}

static void control_heap(void *arguments) {
  enum { ALLOCATE_SIZE = 2, FREE_MEMORY = 3, WRAP_POINTER = 27 };
  struct {
    u32 client, parent, function, unused[2], status;
    u64 total, free;
    union {
      struct { u32 owner, handle, type, flags, attributes, unused[7]; u64 size, alignment, offset, limit; } sized;
      struct { u32 handle, unused[5]; u8 *pointer; u64 limit; } wrapped;
    };
  } *args = arguments;
  log_trace("heap function %u", args->function);
  args->status = 0;
  if (args->function == ALLOCATE_SIZE) {
    enum address_space space = args->sized.attributes >> 25 & 3 ? SYSTEM_MEMORY : VIDEO_MEMORY;
    allocate_memory(add_object(args->client, args->parent, &args->sized.handle, 0), space, args->sized.size);
    args->sized.limit = args->sized.size - 1;
  } else if (args->function == WRAP_POINTER) {
    struct object *object = add_object(args->client, args->parent, &args->wrapped.handle, USER_MEMORY_CLASS);
    object->space = SYSTEM_MEMORY;
    object->memory = args->wrapped.pointer;
  } else if (args->function == FREE_MEMORY) {
    free_object(args->client, args->sized.handle);
  }
}

static void list_cards(void *arguments) {
  struct {
    u32 is_valid, domain;
    u8 bus, slot, function;
    u16 vendor, device;
    u32 id, unused[9], minor, unused2[3];
  } *cards = arguments;
  char text[128];
  int gpu = 0;
  for (; gpu < MAX_GPUS && read_machine_file(text, sizeof text, "/dev/nvidia%d", gpu); gpu++) {
    struct chip *chip = &chips[gpu];
    sscanf(text, "%x %x %x %x %x %x %x", &chip->architecture, &chip->implementation, &chip->sm_version,
           &chip->user_mode_class, &chip->channel_class, &chip->copy_class, &chip->compute_class);
    cards[gpu] =
        (__typeof__(*cards)){.is_valid = 1, .bus = gpu + 1, .vendor = 0x10de, .id = get_gpu_id(gpu), .minor = gpu};
  }
  chip_count = gpu;
}

static void handle_escape(u32 escape, void *arguments) {
  switch (escape) {
  case CHECK_VERSION: {
    struct { u32 command, is_accepted; char version[64]; } *args = arguments;
    args->is_accepted = 1;
    strcpy(args->version, DRIVER_VERSION);
    break;
  }
  case CARD_INFO: list_cards(arguments); break;
  case HEAP_CONTROL: control_heap(arguments); break;
  case ALLOC: {
    struct { u32 client, parent, handle, class; void *parameters; } *args = arguments;
    initialize_object(add_object(args->client, args->parent, &args->handle, args->class), args->parameters);
    log_trace("object %#x of class %#x", args->handle, args->class);
    break;
  }
  case ALLOC_MEMORY: {
    struct {
      u32 client, parent, handle, class, flags;
      u8 *pointer;
      u64 limit, status;
      int descriptor;
    } *args = arguments;
    struct object *object = add_object(args->client, args->parent, &args->handle, args->class);
    log_trace("memory %#x of class %#x", args->handle, args->class);
    if (args->class == USER_MEMORY_CLASS) {
      object->space = SYSTEM_MEMORY;
      object->memory = args->pointer;
    } else {
      allocate_memory(object, SYSTEM_MEMORY, args->limit + 1);
      if (args->descriptor >= 0) next_mapping[args->descriptor] = object->memory;
    }
    break;
  }
  case MAP_MEMORY: {
    struct { u32 client, device, handle; u64 offset, size, address, unused; int descriptor; } *args = arguments;
    struct object *object = find_object(args->client, args->handle);
    if (!object || !object->memory) abort_with_error("object %#x has no memory to map", args->handle);
    next_mapping[args->descriptor] = object->memory + (args->offset & -4096);
    args->address = args->offset;
    break;
  }
  case DUP_OBJECT: {
    struct { u32 client, parent, handle, source_client, source; } *args = arguments;
    struct object source = *find_object(args->source_client, args->source);
    struct object *copy = add_object(args->client, args->parent, &args->handle, source.class);
    copy->space = source.space;
    copy->size = source.size;
    copy->owns_memory = source.owns_memory;
    copy->memory = source.owns_memory ? duplicate_mapping(source.memory, source.size, NULL) : source.memory;
    break;
  }
  case FREE: {
    struct { u32 client, parent, handle; } *args = arguments;
    free_object(args->client, args->handle);
    break;
  }
  case CONTROL: {
    struct { u32 client, handle, command, flags; void *parameters; u32 size, status; } *args = arguments;
    args->status = handle_control(find_object(args->client, args->handle), args->command, args->parameters);
    log_trace("control %#x of %u bytes: %#x", args->command, args->size, args->status);
    break;
  }
  default: log_trace("escape %#x", escape);
  }
}

int nvidia_ioctl(unsigned long request, void *arguments) {
  lock_gpus();
  handle_escape(_IOC_NR(request), arguments);
  unlock_gpus();
  return 0;
}

void *nvidia_mmap(void *address, size_t size, int flags, int descriptor) {
  return duplicate_mapping(next_mapping[descriptor], size, flags & MAP_FIXED ? address : NULL);
}

// The GPU's addresses are reserved in ranges, into which objects are then mapped.
int uvm_ioctl(unsigned long request, void *arguments) {
  enum { MAP_OBJECT = 0x21, FREE_RANGE = 0x22, UNMAP_OBJECT = 0x42, RESERVE_RANGE = 0x49 };
  static struct reserved { u64 address, size; } reserved[1 << 14];
  static size_t reserved_count;
  struct { u64 address, size, offset; u8 unused[9228]; u32 client, handle; } *args = arguments;
  log_trace("UVM request %#lx", request);
  lock_gpus();
  if (request == RESERVE_RANGE) {
    if (reserved_count == LENGTH(reserved))
      abort_with_error("cannot reserve %#lx: the limit is %zu ranges", args->address, LENGTH(reserved));
    reserved[reserved_count++] = (struct reserved){args->address, args->size};
  } else if (request == MAP_OBJECT) {
    map_gpu_range(args->address, args->size, find_object(args->client, args->handle)->memory + args->offset);
  } else if (request == UNMAP_OBJECT) {
    unmap_gpu_ranges(args->address, args->size);
  } else if (request == FREE_RANGE) {
    for (size_t i = reserved_count; i--;)
      if (reserved[i].address == args->address) {
        unmap_gpu_ranges(args->address, reserved[i].size);
        reserved[i] = reserved[--reserved_count];
      }
  }
  unlock_gpus();
  return 0;
}
