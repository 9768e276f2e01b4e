// Handles libcuda's control commands, which query the GPUs. Unlisted commands succeed and leave their outputs zero.
#include "nvidia.h"
#include <stdio.h>
#include <string.h>

enum { TPC_COUNT = 2, SM_COUNT = 2 * TPC_COUNT, MEMORY_KIB = 16 << 20 };
enum { SERVES_GRAPHICS = 0x21, READS_SYSTEM_MEMORY = 0x24, WRITES_SYSTEM_MEMORY = 0x28 };
struct info_entry { u32 index, value; };

static void fill_info(struct info_entry *entries, u32 count, const u32 *values, size_t value_count) {
  for (u32 i = 0; i < count; i++) entries[i].value = entries[i].index < value_count ? values[entries[i].index] : 0;
}

static void describe_graphics(const struct chip *chip, struct info_entry *entries, u32 count) {
  const u32 values[] = {
      [0x07] = 1,                // GPCs
      [0x09] = TPC_COUNT,        // TPCs
      [0x0a] = 4,                // register banks
      [0x0b] = 512,              // registers per bank
      [0x0c] = chip->sm_version,
      [0x0d] = 64,               // warps in an SM
      [0x0e] = 32,               // threads in a warp
      [0x14] = 1,                // maximum GPCs
      [0x17] = TPC_COUNT,        // maximum TPCs per GPC
      [0x20] = 2,                // SMs in a TPC
      [0x2c] = 64,               // subcontexts
  };
  fill_info(entries, count, values, LENGTH(values));
}

static void describe_memory(struct info_entry *entries, u32 count) {
  const u32 values[] = {
      [0x05] = 256 << 10,  // BAR1, in KiB
      [0x07] = MEMORY_KIB, [0x08] = MEMORY_KIB, [0x09] = MEMORY_KIB, [0x16] = MEMORY_KIB, [0x20] = MEMORY_KIB,
      [0x0b] = 512,        // bus width
      [0x1b] = 32 << 20,   // L2 cache
  };
  fill_info(entries, count, values, LENGTH(values));
}

static void write_list(u32 *count, u32 *list, const u32 *values, size_t size) {
  *count = size / sizeof *values;
  if (list) memcpy(list, values, size);
}

u32 handle_control(struct object *object, u32 command, void *parameters) {
  int gpu = object ? object->gpu : 0;
  const struct chip *chip = &chips[gpu];
  u32 *words = parameters;
  void **pointers = parameters;
  const u32 engines[] = {1, 9, 10, 11, 12}; // One graphics engine and four copy engines.
  const u32 classes[] = {0x3e, 0x40, 0x71, 0xde, 0x2080, 0x50a0, 0x9067, 0x90f1, 0xa06c,
                         chip->user_mode_class, chip->channel_class, chip->copy_class, chip->compute_class};
  switch (command) {
  case 0x101: // The build's version.
    words[0] = sizeof DRIVER_VERSION;
    for (int i = 1; i < 4; i++)
      if (pointers[i]) strcpy(pointers[i], DRIVER_VERSION);
    break;
  case 0x201: // Attached GPUs.
  case 0x214: // Probed GPUs.
    for (int i = 0; i < 32; i++) words[i] = i < chip_count ? get_gpu_id(i) : UINT32_MAX;
    break;
  case 0x202: // A GPU's device number, from its ID.
  case 0x205: words[2] = (words[0] >> 8) - 1; break;
  case 0x288: // Active devices, with no MIG instances.
    words[0] = chip_count;
    for (int i = 0; i < chip_count; i++) memcpy(words + 1 + 3 * i, (u32[]){get_gpu_id(i), UINT32_MAX, UINT32_MAX}, 12);
    break;
  case 0xd01: words[2] = find_object(object->client, words[0])->space; break; // An object's address space.
  case 0x800280: words[0] = 1; break; // Subdevices.
  case 0x800292: write_list(words, words + 1, classes, sizeof classes); break;
  case 0x20800110: sprintf((char *)(words + 1), "Mock GPU"); break;
  case 0x2080014a: // The UUID.
    words[2] = 16;
    memset(words + 3, gpu + 1, 16);
    break;
  case 0x20800170: write_list(words, words + 1, engines, sizeof engines); break;
  case 0x20801201: describe_graphics(chip, pointers[1], words[0]); break;
  case 0x2080121b: { // The location of each SM.
    struct sm_location { u16 gpc, tpc, sm, global_tpc, unused[5]; };
    struct { struct sm_location sms[512]; u16 sm_count, tpc_count; } *order = parameters;
    for (int i = 0; i < SM_COUNT; i++)
      order->sms[i] = (struct sm_location){.tpc = i / 2, .sm = i % 2, .global_tpc = i / 2};
    order->sm_count = SM_COUNT;
    order->tpc_count = TPC_COUNT;
    break;
  }
  case 0x2080122a: words[4] = 1; break;                    // The mask of GPCs.
  case 0x2080122b: words[5] = (1 << TPC_COUNT) - 1; break; // The mask of a GPC's TPCs.
  case 0x20801303: describe_memory((struct info_entry *)(words + 1), words[0]); break;
  case 0x20801701:
    words[0] = chip->architecture;
    words[1] = chip->implementation;
    break;
  case 0x20802a0a: // The copy engines' capabilities. Without them, libcuda copies with kernels.
    memcpy(parameters, (u16[]){SERVES_GRAPHICS, SERVES_GRAPHICS, READS_SYSTEM_MEMORY, WRITES_SYSTEM_MEMORY}, 8);
    words[32] = 0xf; // The mask of present engines.
    break;
  case 0x20809001: // The mask of clock domains.
  case 0x20809009: words[0] = words[1] = UINT32_MAX; break;
  case 0x20809064: // The clock rates in kHz.
    for (u32 i = 0; i < words[1]; i++) words[3 + 4 * i] = words[4 + 4 * i] = words[5 + 4 * i] = 1000000;
    break;
  case 0x2080012f: // ECC.
  case 0x208001a3: // The fabric.
  case 0x20803002: // NVLink.
    return NOT_SUPPORTED;
  }
  return 0;
}
