/* Loads each library named on the command line. The argument "launch" makes the runtime read every registered container. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

int main(int count, char **arguments) {
    void *library = NULL;
    for (int n = 1; n < count; n++)
        if (!strcmp(arguments[n], "launch")) {
            fputs("launch\n", stderr);
            ((void (*)(void))dlsym(library, "launch"))();
        } else if (!(library = dlopen(arguments[n], RTLD_LAZY))) {
            return fprintf(stderr, "%s\n", dlerror());
        }
    return 0;
}
