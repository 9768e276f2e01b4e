// Processes the GPU's queues of HSA packets. Barriers and the runtime's copies are executed; launches are only logged.
#include "kfd.h"
#include <elf.h>
#include <string.h>

enum { VENDOR_SPECIFIC, INVALID, DISPATCH, BARRIER };
struct signal { int64_t kind, value, unused[2], start_time, end_time; };
struct packet {
  u8 type;
  union {
    struct { u8 unused[24]; u64 kernel, arguments; } dispatch;
    struct signal *dependencies[5];
  };
  u64 unused;
  struct signal *completion;
};
static struct queue queues[256];

// A code object is loaded with its headers, a whole number of pages before its kernels.
static const Elf64_Ehdr *find_code_object(u64 address) {
  for (address &= -4096; memcmp((void *)address, ELFMAG, SELFMAG); address -= 4096) continue;
  return (void *)address;
}

// Emulates HIP's built-in copy kernel. Logs any other kernel with a hash of its code and its code object's target.
static void launch_kernel(int gpu, u64 entry, u64 arguments) {
  const Elf64_Ehdr *header = find_code_object(entry);
  const u8 *image = (void *)header;
  const Elf64_Phdr *segment = (void *)(image + header->e_phoff);
  while (segment->p_type != PT_DYNAMIC) segment++;
  const u8 *tables[DT_SYMTAB + 1] = {};
  for (const Elf64_Dyn *tag = (void *)(image + segment->p_vaddr); tag->d_tag; tag++)
    if (tag->d_tag <= DT_SYMTAB) tables[tag->d_tag] = image + tag->d_un.d_ptr;
  const Elf64_Sym *symbol = (void *)tables[DT_SYMTAB];
  while ((u64)image + symbol->st_value != entry || ELF64_ST_TYPE(symbol->st_info) != STT_FUNC) symbol++;
  const char *name = (char *)tables[DT_STRTAB] + symbol->st_name;
  if (strcmp(name, "__amd_rocclr_copyBuffer"))
    return log_launch(gpu, hash_bytes(header->e_flags, (void *)entry, symbol->st_size), name);
  const struct { u64 source, target, size; } *copy = translate_gpu_address(arguments);
  copy_gpu_memory(copy->target, copy->source, copy->size);
}

// ROCr copies code objects and buffers with two built-in kernels. Only their code directly follows their descriptor.
static void run_dispatch(int gpu, const struct packet *packet) {
  enum { SOURCE, TARGET, UNALIGNED_SOURCE_END = 4, ALIGNED_SOURCE_END = 8, BUILTIN_DESCRIPTOR_SIZE = 256 };
  const struct { u32 sizes[4]; int64_t entry_offset; } *descriptor = translate_gpu_address(packet->dispatch.kernel);
  if (descriptor->entry_offset != BUILTIN_DESCRIPTOR_SIZE)
    return launch_kernel(gpu, packet->dispatch.kernel + descriptor->entry_offset, packet->dispatch.arguments);
  const u64 *copy = translate_gpu_address(packet->dispatch.arguments);
  u64 end = copy[(copy[SOURCE] - copy[TARGET]) % 4 ? UNALIGNED_SOURCE_END : ALIGNED_SOURCE_END];
  copy_gpu_memory(copy[TARGET], copy[SOURCE], end - copy[SOURCE]);
}

static bool run_packet(struct queue *queue) {
  struct packet *packet = (void *)(queue->ring + *queue->read_index * sizeof *packet % queue->ring_size);
  u8 type = __atomic_load_n(&packet->type, __ATOMIC_ACQUIRE);
  if (type == INVALID || *queue->read_index >= __atomic_load_n(queue->write_index, __ATOMIC_ACQUIRE)) return false;
  for (size_t i = 0; type == BARRIER && i < LENGTH(packet->dependencies); i++)
    if (packet->dependencies[i] && __atomic_load_n(&packet->dependencies[i]->value, __ATOMIC_ACQUIRE)) return false;
  log_trace("packet of type %u", type);
  if (type == DISPATCH) run_dispatch(queue->gpu, packet);
  struct signal *completion = packet->completion;
  packet->type = INVALID;
  __atomic_add_fetch(queue->read_index, 1, __ATOMIC_SEQ_CST);
  if (!completion) return true;
  completion->start_time = completion->end_time = get_nanoseconds();
  __atomic_sub_fetch(&completion->value, 1, __ATOMIC_SEQ_CST);
  return true;
}

static bool run_queues(void) {
  bool has_progress = false;
  for (struct queue *queue = queues; queue < queues + LENGTH(queues); queue++)
    while (queue->ring && run_packet(queue)) has_progress = true;
  return has_progress;
}

u32 open_queue(struct queue queue) {
  static bool is_polling;
  if (!is_polling) start_polling(run_queues);
  is_polling = true;
  for (u32 id = 0; id < LENGTH(queues); id++)
    if (!queues[id].ring) return queues[id] = queue, id;
  abort_with_error("cannot create a queue: the limit is %zu", LENGTH(queues));
}

void close_queue(u32 id) { queues[id].ring = NULL; }
