/* Mocks ROCr with one gfx90a. */
#include <string.h>

static const char isa[] = "amdgcn-amd-amdhsa--gfx90a:sramecc+:xnack-";
static int is_started;

int hsa_init(void) { return is_started = 1, 0; }
int hsa_iterate_agents(int (*visit)(long, void *), void *data) { return is_started ? visit(1, data) : 0x100b; }
int hsa_agent_get_info(long agent, int attribute, int *kind) { return *kind = 1, 0; }
int hsa_agent_iterate_isas(long agent, int (*visit)(const char *, void *), void *data) { return visit(isa, data); }

int hsa_isa_get_info_alt(const char *name, int is_name_query, void *value) {
    if (is_name_query) strcpy(value, name);
    else *(int *)value = strlen(name);
    return 0;
}
