// Processes the GPU's command queues. Copies, uploads and semaphores are executed; launches are only logged.
#include "nvidia.h"
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { GET = 0x88 / 4, PUT = 0x8c / 4 }; // In a channel's user data: the ring positions of the GPU and the driver.
enum { COPY_SUBCHANNEL = 4, FIRST_ENGINE_METHOD = 0x100, METHOD_COUNT = 0x1000 };
enum increment_mode { INCREASING = 1, SAME = 3, IMMEDIATE = 4, INCREASING_ONCE = 5 };

// A method is a register of the channel or of one of its engines. Writing to some starts an operation.
enum channel_method { SEMAPHORE_ADDRESS = 0x5c, SEMAPHORE_PAYLOAD = 0x64, RUN_SEMAPHORE = 0x6c };
enum copy_method {
  DONE_ADDRESS = 0x240, DONE_PAYLOAD = 0x248, START_COPY = 0x300, SOURCE = 0x400, TARGET = 0x408, SOURCE_PITCH = 0x410,
  TARGET_PITCH = 0x414, LINE_LENGTH = 0x418, LINE_COUNT = 0x41c, FILL_PATTERN = 0x700, FILL_SHAPE = 0x708,
};
enum compute_method {
  UPLOAD_SIZE = 0x180, UPLOAD_ADDRESS = 0x188, START_UPLOAD = 0x1b0, UPLOAD_DATA = 0x1b4,
  DESCRIPTOR_ADDRESS = 0x2b4, TURING_SEND_DESCRIPTOR = 0x2bc, SEND_DESCRIPTOR = 0x2c0,
  INLINE_DESCRIPTOR_ADDRESS = 0x318, INLINE_DESCRIPTOR = 0x320, INLINE_DESCRIPTOR_END = 0x4a0,
  REPORT_ADDRESS = 0x1b00, REPORT_PAYLOAD = 0x1b08, REPORT = 0x1b0c,
};

struct channel {
  struct channel *next;
  int gpu;
  u64 ring_address;
  u32 ring_length;
  volatile u32 *user_data;
  u32 position;                                  // The index in the current push buffer, where a wait can suspend it.
  u32 method, subchannel, remaining, increment_mode;       // The state of the current run of methods.
  u64 upload_address, upload_size;               // The remainder of the current upload.
  u32 compute[METHOD_COUNT], copy[METHOD_COUNT]; // The last value of each method. Channel methods are in `compute`.
};
static struct channel *channels;

#define VALUE(methods, method) (methods)[(method) / 4]

// Addresses take two methods, the high half first.
static u64 read_address(const u32 *methods, u32 method) {
  return (u64)VALUE(methods, method) << 32 | VALUE(methods, method + 4);
}

static u64 extract_bits(const void *words, int first, int count) {
  unsigned __int128 window = 0;
  memcpy(&window, (const u8 *)words + first / 8, (first % 8 + count + 7) / 8);
  return window >> first % 8 & (((unsigned __int128)1 << count) - 1);
}

static void release_semaphore(u64 address, u64 payload, bool is_wide, bool has_time) {
  u64 *semaphore = translate_gpu_address(address);
  if (has_time) semaphore[1] = get_nanoseconds();
  if (is_wide) __atomic_store_n(semaphore, payload, __ATOMIC_RELEASE);
  else __atomic_store_n((u32 *)semaphore, payload, __ATOMIC_RELEASE);
}

// Returns false while the channel must wait.
static bool run_semaphore(const u32 *methods, u32 flags) {
  enum { AWAIT_EQUAL, RELEASE, AWAIT_AT_LEAST, AWAIT_AT_LEAST_WRAPPING, AWAIT_BITS };
  u64 address = extract_bits(&VALUE(methods, SEMAPHORE_ADDRESS), 0, 57);
  u64 payload = extract_bits(&VALUE(methods, SEMAPHORE_PAYLOAD), 0, 64);
  bool is_wide = flags >> 24 & 1, has_time = flags >> 25 & 1;
  int unused_bits = is_wide ? 0 : 32;
  u64 actual = extract_bits(translate_gpu_address(address), 0, 64 - unused_bits) << unused_bits,
      expected = payload << unused_bits;
  switch (flags & 7) {
  case RELEASE: return release_semaphore(address, payload, is_wide, has_time), true;
  case AWAIT_EQUAL: return actual == expected;
  case AWAIT_AT_LEAST: return actual >= expected;
  case AWAIT_AT_LEAST_WRAPPING: return (int64_t)(actual - expected) >= 0;
  case AWAIT_BITS: return actual & expected;
  default: abort_with_error("unknown semaphore operation %#x", flags);
  }
}

static void fill_line(const u32 *methods, u64 destination) {
  u32 shape = VALUE(methods, FILL_SHAPE);
  u64 size = (shape >> 16 & 3) + 1, total = size * ((shape >> 24 & 3) + 1) * VALUE(methods, LINE_LENGTH);
  copy_gpu_memory(destination, (u64)&VALUE(methods, FILL_PATTERN), MIN(size, total));
  for (; size < total; size *= 2) copy_gpu_memory(destination + size, destination, MIN(size, total - size));
}

static void run_copy(const u32 *methods, u32 flags) {
  enum { NO_REPORT, PLAIN_REPORT, TIMED_REPORT } report = flags >> 3 & 3;
  bool moves_data = flags & 3, has_lines = flags >> 9 & 1, is_fill = flags >> 10 & 1, is_wide = flags >> 27 & 1;
  for (u64 line = 0; moves_data && line < (has_lines ? VALUE(methods, LINE_COUNT) : 1); line++) {
    u64 source = read_address(methods, SOURCE) + line * VALUE(methods, SOURCE_PITCH);
    u64 destination = read_address(methods, TARGET) + line * VALUE(methods, TARGET_PITCH);
    if (is_fill) fill_line(methods, destination);
    else copy_gpu_memory(destination, source, VALUE(methods, LINE_LENGTH));
  }
  u64 payload = extract_bits(&VALUE(methods, DONE_PAYLOAD), 0, 64);
  if (report) release_semaphore(read_address(methods, DONE_ADDRESS), payload, is_wide, report == TIMED_REPORT);
}

// A kernel ends in a branch to itself. Constants that may be addresses vary between runs, so they are excluded.
static u64 hash_kernel(u64 address) {
  enum { MOV = 0x802, UMOV = 0x882, CALL_ABSOLUTE = 0x943 };
  const u64 end_before_hopper = 0xfffffff000007947, end = 0xfffffffc00fc7947;
  for (u64 hash = 0;; address += 16) {
    u64 instruction[2];
    copy_gpu_memory((u64)instruction, address, 16);
    u32 opcode = instruction[0] & 0xfff;
    if (!instruction[0] || instruction[0] == end_before_hopper || instruction[0] == end) return hash;
    if (opcode == MOV || opcode == UMOV) instruction[0] &= UINT32_MAX;
    if (opcode == CALL_ABSOLUTE) instruction[0] &= UINT16_MAX, instruction[1] &= -1ull << 18;
    hash = hash_bytes(hash, instruction, 16);
  }
}

// The bit offsets of the fields in each version of the launch descriptor (QMD). Version 2 has no wide releases.
static const struct layout {
  int version, version_offset, program, program_bits, program_shift, release_address_bits;
  struct release_layout { int is_enabled, size, is_wide, address, payload; } releases[2];
} layouts[] = {
    {5, 468, 1024, 53, 4, 57, {{288, 289, 300, 480, 544}, {304, 305, 316, 768, 832}}},
    {4, 580, 1216, 57, 0, 57, {{320, 321, 332, 640, 704}, {336, 337, 348, 768, 832}}},
    {3, 580, 1536, 49, 0, 40, {{823, 830, 829, 768, 832}, {951, 958, 957, 896, 960}}},
    {2, 580, 1536, 49, 0, 40, {{138, 799, 0, 736, 800}, {139, 895, 0, 832, 896}}},
};

static void launch_kernel(struct channel *channel, u64 address) {
  const u8 *descriptor = translate_gpu_address(address);
  const struct layout *layout = &layouts[chips[channel->gpu].architecture < BLACKWELL];
  while (extract_bits(descriptor, layout->version_offset, 4) != (u64)layout->version)
    if (++layout == layouts + LENGTH(layouts))
      abort_with_error("the launch descriptor at %#lx has an unknown version", address);
  u64 program = extract_bits(descriptor, layout->program, layout->program_bits) << layout->program_shift;
  if (program) log_launch(channel->gpu, hash_kernel(program), "");
  for (const struct release_layout *release = layout->releases; release < layout->releases + 2; release++)
    if (extract_bits(descriptor, release->is_enabled, 1))
      release_semaphore(extract_bits(descriptor, release->address, layout->release_address_bits),
                        extract_bits(descriptor, release->payload, 64),
                        release->is_wide && extract_bits(descriptor, release->is_wide, 1),
                        !extract_bits(descriptor, release->size, release->is_wide ? 2 : 1));
}

static void run_compute(struct channel *channel, u32 method, u32 value) {
  enum { SCHEDULE = 2, ACTIONS_THAT_SCHEDULE = 1 << 2 | 1 << 3 | 1 << 9 | 1 << 10 | 1 << 11 };
  const u32 *methods = channel->compute;
  if (method == START_UPLOAD) {
    channel->upload_address = read_address(methods, UPLOAD_ADDRESS);
    channel->upload_size = VALUE(methods, UPLOAD_SIZE);
  } else if (method == UPLOAD_DATA) {
    u64 size = MIN(4, channel->upload_size);
    copy_gpu_memory(channel->upload_address, (u64)&value, size);
    channel->upload_address += size;
    channel->upload_size -= size;
  } else if ((method == TURING_SEND_DESCRIPTOR && value & SCHEDULE) ||
             (method == SEND_DESCRIPTOR && ACTIONS_THAT_SCHEDULE >> (value & 15) & 1)) {
    launch_kernel(channel, (u64)VALUE(methods, DESCRIPTOR_ADDRESS) << 8);
  } else if (INLINE_DESCRIPTOR <= method && method < INLINE_DESCRIPTOR_END) {
    u64 address = (read_address(methods, INLINE_DESCRIPTOR_ADDRESS) & ((1ull << 49) - 1)) << 8;
    *(u32 *)translate_gpu_address(address + method - INLINE_DESCRIPTOR) = value;
    if (channel->remaining == 1) launch_kernel(channel, address);
  } else if (method == REPORT && !(value & 3)) {
    release_semaphore(read_address(methods, REPORT_ADDRESS), VALUE(methods, REPORT_PAYLOAD), false, !(value >> 28 & 1));
  }
}

static bool run_method(struct channel *channel, u32 value) {
  u32 method = channel->method;
  bool is_copy = channel->subchannel == COPY_SUBCHANNEL && method >= FIRST_ENGINE_METHOD;
  if (method != UPLOAD_DATA) log_trace("subchannel %u, method %#x: %#x", channel->subchannel, method, value);
  VALUE(is_copy ? channel->copy : channel->compute, method) = value;
  if (method == RUN_SEMAPHORE) return run_semaphore(channel->compute, value);
  if (!is_copy) run_compute(channel, method, value);
  else if (method == START_COPY) run_copy(channel->copy, value);
  return true;
}

// A push buffer holds runs of method values, each after a header. Returns false while the channel must wait.
static bool run_word(struct channel *channel, u32 word) {
  if (channel->remaining) {
    if (!run_method(channel, word)) return false;
    channel->remaining--;
    if (channel->increment_mode != SAME) channel->method += 4;
    if (channel->increment_mode == INCREASING_ONCE) channel->increment_mode = SAME;
    return true;
  }
  u32 count = word >> 16 & 0x1fff;
  channel->increment_mode = word >> 29;
  channel->subchannel = word >> 13 & 7;
  channel->method = (word & 0xfff) * 4;
  if (channel->increment_mode == IMMEDIATE) return run_method(channel, count);
  channel->remaining = channel->increment_mode ? count : 0;
  return true;
}

static bool run_channels(void) {
  bool has_progress = false;
  for (struct channel *channel = channels; channel; channel = channel->next)
    for (u32 get; (get = channel->user_data[GET]) != channel->user_data[PUT];) {
      u64 entry = *(volatile u64 *)translate_gpu_address(channel->ring_address + 8 * get);
      u32 length = entry >> 42 & 0x1fffff;
      const u32 *words = translate_gpu_address(entry & 0xfffffffffc);
      for (; channel->position < length && run_word(channel, words[channel->position]); channel->position++)
        has_progress = true;
      if (channel->position < length) break;
      channel->position = 0;
      channel->user_data[GET] = (get + 1) % channel->ring_length;
    }
  return has_progress;
}

struct channel *open_channel(int gpu, u64 ring_address, u32 ring_length, u8 *user_data) {
  static bool is_polling;
  if (!is_polling) start_polling(run_channels);
  is_polling = true;
  struct channel *channel = calloc(1, sizeof *channel);
  channel->gpu = gpu;
  channel->ring_address = ring_address;
  channel->ring_length = ring_length;
  channel->user_data = (u32 *)user_data;
  channel->user_data[GET] = channel->user_data[PUT] = 0;
  channel->next = channels;
  return channels = channel;
}

void close_channel(struct channel *channel) {
  struct channel **link = &channels;
  while (*link != channel) link = &(*link)->next;
  *link = channel->next;
  munmap((void *)((u64)channel->user_data & -4096), 4096);
  free(channel);
}
