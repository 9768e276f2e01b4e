// Rewrites the GOT slots of loaded objects, as profilers such as GOTCHA and memray do.
#include "driver.h"
#include <link.h>
#include <stdint.h>
#include <sys/mman.h>

enum { MAX_SLOTS = 1024, TRAMPOLINE_SIZE = 16, PAGE_SIZE = 4096 };
static struct patch { void **slot, *previous, *trampoline; } patches[MAX_SLOTS];
static size_t patch_count;
struct request { const char *symbol; void *target; };

// Returns a function at a new address that jumps to `target`.
static void *make_trampoline(void *target) {
  static char *page;
  int protection = PROT_READ | PROT_WRITE | PROT_EXEC;
  page = page ?: mmap(NULL, MAX_SLOTS * TRAMPOLINE_SIZE, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  REQUIRE(page != MAP_FAILED && patch_count < MAX_SLOTS);
  char *code = page + patch_count * TRAMPOLINE_SIZE;
  memcpy(code, "\xff\x25\0\0\0\0", 6); // jmp *0(%rip)
  memcpy(code + 6, &target, sizeof target);
  return code;
}

// The page stays writable afterwards, even if it is part of RELRO.
static void write_slot(void **slot, void *value) {
  REQUIRE(!mprotect((void *)((uintptr_t)slot & -PAGE_SIZE), PAGE_SIZE, PROT_READ | PROT_WRITE));
  *slot = value;
}

static void patch_table(uintptr_t base, const Elf64_Addr *tags, int table_tag, int size_tag, struct request *request) {
  const Elf64_Rela *relocations = (void *)tags[table_tag];
  for (size_t index = 0; index < tags[size_tag] / sizeof *relocations; index++) {
    int type = ELF64_R_TYPE(relocations[index].r_info);
    const Elf64_Sym *symbol = (Elf64_Sym *)tags[DT_SYMTAB] + ELF64_R_SYM(relocations[index].r_info);
    if (type != R_X86_64_JUMP_SLOT && type != R_X86_64_GLOB_DAT) continue;
    if (strcmp((char *)tags[DT_STRTAB] + symbol->st_name, request->symbol)) continue;
    void **slot = (void **)(base + relocations[index].r_offset);
    struct patch patch = {slot, *slot, make_trampoline(request->target ?: *slot)};
    patches[patch_count++] = patch;
    write_slot(slot, patch.trampoline);
  }
}

static int patch_object(struct dl_phdr_info *object, size_t size, void *request) {
  if (strstr(object->dlpi_name, "vdso")) return 0;
  Elf64_Addr tags[DT_NUM] = {0};
  for (const Elf64_Phdr *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; segment++)
    if (segment->p_type == PT_DYNAMIC)
      for (Elf64_Dyn *entry = (void *)(object->dlpi_addr + segment->p_vaddr); entry->d_tag; entry++)
        if (entry->d_tag < DT_NUM) tags[entry->d_tag] = entry->d_un.d_ptr;
  patch_table(object->dlpi_addr, tags, DT_JMPREL, DT_PLTRELSZ, request);
  patch_table(object->dlpi_addr, tags, DT_RELA, DT_RELASZ, request);
  return 0;
}

void patch_and_chain(const char *symbol) { dl_iterate_phdr(patch_object, &(struct request){symbol, NULL}); }

void patch_and_bypass(const char *symbol) {
  void *rocr = dlopen("libhsa-runtime64.so.1", RTLD_LAZY | RTLD_NOLOAD);
  void *definition = dlsym(RTLD_DEFAULT, symbol) ?: rocr ? dlsym(rocr, symbol) : NULL;
  if (definition) dl_iterate_phdr(patch_object, &(struct request){symbol, definition});
}

void restore_slots(const char *unused) {
  for (size_t index = patch_count; index--;) write_slot(patches[index].slot, patches[index].previous);
}

// Relies on the pages being as writable as write_slot left them.
void rewrite_slots(const char *unused) {
  for (size_t index = 0; index < patch_count; index++) *patches[index].slot = patches[index].trampoline;
}
