// For --wrap=REGISTER: saves each container's address at registration and later loads a module from it, as XLA does.
#include "containers.h"
#include <dlfcn.h>
#include <stdlib.h>

#define CONCATENATE(prefix, suffix) prefix##suffix
#define NAME(prefix, suffix) CONCATENATE(prefix, suffix)

static const void *saved_container;
void **NAME(__real_, REGISTER)(struct wrapper *);

void **NAME(__wrap_, REGISTER)(struct wrapper *wrapper) {
  report_container(wrapper);
  saved_container = wrapper->container;
  return NAME(__real_, REGISTER)(wrapper);
}

int run_extra_check(void) {
  void *module, *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  int (*load_module)(void **, const void *) =
      driver ? dlsym(driver, "cuModuleLoadData")
             : dlsym(dlopen(getenv("RUNTIME_PATH"), RTLD_LAZY), "hipModuleLoadData");
  return load_module(&module, saved_container);
}
