// The queues of AMD's kernel driver.
#pragma once
#include "bed.h"

struct queue {
  int gpu;
  u8 *ring;
  u32 ring_size;
  u64 *write_index, *read_index; // The write and read indices, in packets.
};

// kfd_queues.c. Both functions require the lock.
u32 open_queue(struct queue queue);
void close_queue(u32 id);
