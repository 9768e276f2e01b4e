// NVIDIA's kernel driver, as libcuda 595 sees it. The layouts are those of NVIDIA's open kernel modules.
#pragma once
#include "bed.h"

#define DRIVER_VERSION "595.45.04"
enum { NOT_SUPPORTED = 0x56, BLACKWELL = 0x1a0 };

// The machine's /dev/nvidiaN contains these fields.
struct chip {
  u32 architecture, implementation, sm_version;
  u32 user_mode_class, channel_class, copy_class, compute_class;
};
extern struct chip chips[MAX_GPUS];
extern int chip_count;
static inline u32 get_gpu_id(int gpu) { return (gpu + 1) << 8; }

enum address_space { NO_MEMORY, SYSTEM_MEMORY, VIDEO_MEMORY, REGISTERS };
struct object {
  u32 client, handle, parent, class;
  int gpu;
  enum address_space space;
  u8 *memory;
  u64 size;
  bool owns_memory;
  struct channel *channel;
};
struct object *find_object(u32 client, u32 handle);

// nvidia_controls.c. Returns the driver's status code.
u32 handle_control(struct object *object, u32 command, void *parameters);

// nvidia_channels.c
struct channel *open_channel(int gpu, u64 ring_address, u32 ring_length, u8 *user_data);
void close_channel(struct channel *channel);
