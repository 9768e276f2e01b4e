/* Loads each library named on the command line. */
#include <dlfcn.h>
#include <stdio.h>

int main(int count, char **paths) {
    for (int n = 1; n < count; n++)
        if (!dlopen(paths[n], RTLD_LAZY)) return fprintf(stderr, "%s\n", dlerror());
    return 0;
}
