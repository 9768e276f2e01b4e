/* Preloaded. FAKE_KFD is a directory that replaces the AMD driver's topology nodes in sysfs. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static const char nodes[] = "/sys/class/kfd/kfd/topology/nodes";

static const char *redirect_path(const char *path, char *buffer) {
    if (!getenv("FAKE_KFD") || strncmp(path, nodes, strlen(nodes))) return path;
    sprintf(buffer, "%s%s", getenv("FAKE_KFD"), path + strlen(nodes));
    return buffer;
}

DIR *opendir(const char *path) {
    char buffer[4096];
    return ((DIR * (*)(const char *)) dlsym(RTLD_NEXT, "opendir"))(redirect_path(path, buffer));
}

int open(const char *path, int flags, int mode) {
    char buffer[4096];
    return syscall(SYS_openat, -100, redirect_path(path, buffer), flags, mode);
}
