// An LD_AUDIT module. It intercepts registration, or with PLT_ENTER only observes every call through a PLT.
#define _GNU_SOURCE
#include "containers.h"
#include <link.h>

static int is_registration(const char *name) {
  return !strcmp(name, "__cudaRegisterFatBinary") || !strcmp(name, "__hipRegisterFatBinary");
}

unsigned la_version(unsigned version) { return version; }
unsigned la_objopen(struct link_map *object, Lmid_t namespace, uintptr_t *cookie) {
  return LA_FLG_BINDTO | LA_FLG_BINDFROM;
}

#ifdef PLT_ENTER
Elf64_Addr la_x86_64_gnu_pltenter(Elf64_Sym *symbol, unsigned index, uintptr_t *from, uintptr_t *to,
                                  La_x86_64_regs *registers, unsigned *flags, const char *name, long *frame_size) {
  if (is_registration(name)) report_container((struct wrapper *)registers->lr_rdi);
  return symbol->st_value;
}
#else
static void **(*real_register)(struct wrapper *);

static void **intercept_registration(struct wrapper *wrapper) {
  report_container(wrapper);
  return real_register(wrapper);
}

uintptr_t la_symbind64(Elf64_Sym *symbol, unsigned index, uintptr_t *from, uintptr_t *to, unsigned *flags,
                       const char *name) {
  if (!is_registration(name)) return symbol->st_value;
  real_register = (void *)symbol->st_value;
  return (uintptr_t)intercept_registration;
}
#endif
