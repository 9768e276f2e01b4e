/* Mocks HIP for the loader's hook. With OPENS_ROCR it resolves ROCr's functions with dlsym instead of importing them. */
#include <dlfcn.h>
#include <stdlib.h>

int hsa_init(void), hsa_iterate_agents(int (*)(long, int *), int *), hsa_agent_get_info(long, int, int *);
void print_container(const char *);
#ifdef OPENS_ROCR
#define ROCR(name) ((__typeof__(name) *)dlsym(RTLD_DEFAULT, #name))
#else
#define ROCR(name) name
#endif

static const char *bundles[64];
static int count, launched_count, has_gpu;

void *__hipRegisterFatBinary(const char **wrapper) { return bundles[count] = wrapper[1], &bundles[count++]; }

static int record_device_type(long agent, int *kind) { return ROCR(hsa_agent_get_info)(agent, 17, kind); }

void launch(void) {
    if (!has_gpu && (ROCR(hsa_init)() || ROCR(hsa_iterate_agents)(record_device_type, &has_gpu) || !has_gpu)) abort();
    while (launched_count < count) print_container(bundles[launched_count++]);
}
