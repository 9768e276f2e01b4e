/* Loads libraries on several threads, forks, and unloads them. Reports any leaked resource on stderr. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static int count_entries(const char *path) {
    int count = 0;
    DIR *directory = opendir(path);
    while (readdir(directory)) count++;
    closedir(directory);
    return count;
}

static int count_matching_lines(const char *path, const char *text, char *last) {
    int count = 0;
    char line[4096];
    FILE *file = fopen(path, "r");
    while (fgets(line, sizeof line, file))
        if (strstr(line, text)) count++, strcpy(last, line);
    fclose(file);
    return count;
}

static void describe_process(char *state) {
    char caught[4096], blocked[4096];
    count_matching_lines("/proc/self/status", "SigCgt", caught);
    count_matching_lines("/proc/self/status", "SigBlk", blocked);
    sprintf(state, "%d descriptors, %s%s", count_entries("/proc/self/fd"), caught, blocked);
}

static void *load_library(void *path) { return path ? dlopen(path, RTLD_NOW) : NULL; }

static void expect(int condition, const char *message) {
    if (!condition) fprintf(stderr, "%s\n", message);
}

int main(int count, char **paths) {
    char before[9000], after[9000], line[4096];
    pthread_t threads[16];
    void *libraries[16];
    int status;
    pthread_attr_t small_stack;
    pthread_attr_init(&small_stack);
    pthread_attr_setstacksize(&small_stack, 32 * 1024);
    unsetenv("UNWANTED");
    pthread_create(threads, NULL, load_library, NULL); /* glibc installs a handler of its own with the first thread. */
    pthread_join(threads[0], NULL);
    describe_process(before);
    for (int n = 1; n < count; n++) pthread_create(&threads[n], &small_stack, load_library, paths[n]);
    for (int n = 1; n < count; n++) pthread_join(threads[n], &libraries[n]);
    expect(!dlerror(), "an error of the dynamic loader is pending");
    describe_process(after);
    expect(!strcmp(before, after), after);
    for (int attempt = 0; attempt < 500 && count_entries("/proc/self/task") > 3; attempt++) usleep(2000);
    expect(count_entries("/proc/self/task") == 3, "a thread was leaked");
    expect(count_matching_lines("/proc/self/maps", "/code/", line) == count - 1,
           "the code is not mapped from the cache");
    expect(strstr(line, " r--p ") && !strstr(line, "deleted"), line);
    if (!fork()) _exit(((int (*)(void))dlsym(libraries[1], "answer"))());
    expect(wait(&status) > 0 && WEXITSTATUS(status) == 42, "the child failed");
    if (getenv("WHILE_LOADED")) expect(!system(getenv("WHILE_LOADED")), "the command failed");
    for (int n = 1; n < count; n++) dlclose(libraries[n]);
    expect(!count_matching_lines("/proc/self/maps", "/code/", line), "the code is still mapped");
    return 0;
}
