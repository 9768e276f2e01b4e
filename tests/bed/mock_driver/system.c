// Interposes libc, and redirects the GPU drivers' files to the directory that BED_MACHINE names.
// The variable is read at every call, so a process can change machines until its runtime starts.
#include "bed.h"
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

enum device { NO_DEVICE, NVIDIA, UVM, KFD };
enum { NVIDIA_MAJOR = 195, UVM_MAJOR = 240 }; // As in the machine's /proc/devices.
typedef char path_buffer[512];
static u8 devices[MAX_DESCRIPTORS];
static int log_descriptor = -1;

static bool starts_with(const char *text, const char *prefix) { return !strncmp(text, prefix, strlen(prefix)); }

static bool is_driver_path(const char *path) {
  static const char *const roots[] = {
      "/dev/nvidia", "/dev/char/", "/proc/devices", "/proc/modules", "/proc/driver/nvidia", "/usr/bin/nvidia-modprobe",
      "/sbin/modprobe", "/dev/kfd", "/dev/dri", "/sys/class/kfd", "/sys/devices/virtual/kfd", "/sys/module/amdgpu"};
  for (size_t i = 0; path && i < LENGTH(roots); i++)
    if (starts_with(path, roots[i])) return true;
  return false;
}

static const char *redirect_path(const char *path, path_buffer buffer) {
  if (!is_driver_path(path)) return path;
  snprintf(buffer, sizeof(path_buffer), "%s%s", getenv("BED_MACHINE") ?: "/dev/null", path);
  return buffer;
}

static enum device get_path_device(const char *path) {
  if (!is_driver_path(path)) return NO_DEVICE;
  if (starts_with(path, "/dev/nvidia")) return starts_with(path, "/dev/nvidia-uvm") ? UVM : NVIDIA;
  return starts_with(path, "/dev/kfd") || starts_with(path, "/dev/dri/") ? KFD : NO_DEVICE;
}

static enum device get_descriptor_device(int descriptor) {
  return 0 <= descriptor && descriptor < MAX_DESCRIPTORS ? devices[descriptor] : NO_DEVICE;
}

EXPORTED int open(const char *path, int flags, ...) {
  va_list variadic;
  va_start(variadic, flags);
  int mode = va_arg(variadic, int);
  va_end(variadic);
  path_buffer buffer;
  enum device device = get_path_device(path);
  int descriptor = syscall(SYS_openat, AT_FDCWD, redirect_path(path, buffer), device ? O_RDONLY : flags, mode);
  if (descriptor < 0 || !device) return descriptor;
  close(descriptor);
  descriptor = eventfd(0, EFD_CLOEXEC); // libcuda polls its devices, and a file would always be ready.
  if (descriptor < 0 || descriptor >= MAX_DESCRIPTORS)
    abort_with_error("eventfd returned %d, expected 0 to %d", descriptor, MAX_DESCRIPTORS - 1);
  devices[descriptor] = device;
  return descriptor;
}
EXPORTED int open64(const char *, int, ...) __attribute__((alias("open")));

EXPORTED int close(int descriptor) {
  if (get_descriptor_device(descriptor)) devices[descriptor] = NO_DEVICE;
  return syscall(SYS_close, descriptor);
}

#define NEXT(name) ({ static __typeof__(name) *next; next ?: (next = dlsym(RTLD_NEXT, #name)); })

EXPORTED FILE *fopen(const char *path, const char *mode) {
  path_buffer buffer;
  return NEXT(fopen)(redirect_path(path, buffer), mode);
}
EXPORTED FILE *fopen64(const char *, const char *) __attribute__((alias("fopen")));

EXPORTED DIR *opendir(const char *path) {
  path_buffer buffer;
  return NEXT(opendir)(redirect_path(path, buffer));
}

EXPORTED int access(const char *path, int mode) {
  path_buffer buffer;
  return syscall(SYS_faccessat, AT_FDCWD, redirect_path(path, buffer), mode);
}

// libcuda repairs a device node whose attributes are unexpected, so stat must report the expected device numbers.
EXPORTED int stat(const char *path, struct stat *status) {
  path_buffer buffer;
  if (syscall(SYS_newfstatat, AT_FDCWD, redirect_path(path, buffer), status, 0)) return -1;
  enum device device = get_path_device(path);
  if (device != NVIDIA && device != UVM) return 0;
  const char *name = path + strlen("/dev/nvidia");
  status->st_mode = S_IFCHR | 0666;
  status->st_uid = status->st_gid = 0;
  status->st_rdev = device == UVM ? makedev(UVM_MAJOR, !strcmp(name, "-uvm-tools"))
                                  : makedev(NVIDIA_MAJOR, strcmp(name, "ctl") ? atoi(name) : 255);
  return 0;
}
EXPORTED int stat64(const char *path, struct stat64 *status) { return stat(path, (struct stat *)status); }

EXPORTED int __xstat(int version, const char *path, struct stat *status) { return (void)version, stat(path, status); }
EXPORTED int __xstat64(int, const char *, struct stat *) __attribute__((alias("__xstat")));

// As root, libcuda would make nodes and links in the real /dev. It would also look for NVIDIA's daemons.
EXPORTED int __xmknod(void) { return errno = EPERM, -1; }
EXPORTED int connect(void) { return errno = ECONNREFUSED, -1; }

EXPORTED int symlink(const char *target, const char *path) {
  return is_driver_path(path) ? (errno = EPERM, -1) : syscall(SYS_symlinkat, target, AT_FDCWD, path);
}

EXPORTED int remove(const char *path) { return is_driver_path(path) ? (errno = EPERM, -1) : NEXT(remove)(path); }

EXPORTED int ioctl(int descriptor, unsigned long request, void *arguments) {
  static int (*const drivers[])(unsigned long, void *) = {
      [NVIDIA] = nvidia_ioctl, [UVM] = uvm_ioctl, [KFD] = kfd_ioctl};
  if (!get_descriptor_device(descriptor)) return syscall(SYS_ioctl, descriptor, request, arguments);
  int error = drivers[get_descriptor_device(descriptor)](request, arguments);
  return error ? (errno = error, -1) : 0;
}

void *map_anonymous(void *address, size_t size, int flags) {
  flags |= MAP_ANONYMOUS | MAP_NORESERVE;
  return (void *)syscall(SYS_mmap, address, size, PROT_READ | PROT_WRITE, flags, -1, 0);
}

EXPORTED void *mmap(void *address, size_t size, int protection, int flags, int descriptor, off_t offset) {
  switch (flags & MAP_ANONYMOUS ? NO_DEVICE : get_descriptor_device(descriptor)) {
  case NVIDIA: return nvidia_mmap(address, size, flags, descriptor);
  case UVM: return map_anonymous(address, size, flags);
  case KFD: return flags & MAP_FIXED ? address : map_anonymous(NULL, size, MAP_PRIVATE); // Already mapped.
  default: return (void *)syscall(SYS_mmap, address, size, protection, flags, descriptor, offset);
  }
}
EXPORTED void *mmap64(void *, size_t, int, int, int, off_t) __attribute__((alias("mmap")));

bool read_machine_file(char *text, size_t size, const char *path_format, int index) {
  path_buffer path, buffer;
  snprintf(path, sizeof path, path_format, index);
  int descriptor = syscall(SYS_openat, AT_FDCWD, redirect_path(path, buffer), O_RDONLY);
  if (descriptor < 0) return false;
  ssize_t length = read(descriptor, text, size - 1);
  text[length < 0 ? 0 : length] = 0;
  close(descriptor);
  return true;
}

// The log is opened at load, because the process may drop its privileges before its first launch.
__attribute__((constructor)) static void open_log(void) {
  if (getenv("BED_LOG")) log_descriptor = open(getenv("BED_LOG"), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
}

void log_launch(int gpu, u64 hash, const char *name) {
  if (log_descriptor >= 0) dprintf(log_descriptor, "%d %016lx %s\n", gpu, hash, name);
}

static void print_message(const char *format, va_list values) {
  char line[256];
  vsnprintf(line, sizeof line, format, values);
  dprintf(STDERR_FILENO, "mock driver: %s\n", line);
}

void log_trace(const char *format, ...) {
  static int is_enabled = -1;
  if (is_enabled < 0) is_enabled = !!getenv("BED_TRACE");
  va_list values;
  va_start(values, format);
  if (is_enabled) print_message(format, values);
  va_end(values);
}

void abort_with_error(const char *format, ...) {
  va_list values;
  va_start(values, format);
  print_message(format, values);
  abort();
}
