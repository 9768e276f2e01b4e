// Runs the steps on its command line, each written NAME or NAME=ARGUMENT, and prints the status of every GPU call.
// The code under test is current/libkernels.so, or with LINKED the program itself.
#include "driver.h"
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <ucontext.h>

#define LIBRARY_PATH "current/libkernels.so"
enum { THREAD_COUNT = 4 };
int output_descriptor;
static void *library;

static void *open_library(const char *path, int flags) {
  void *handle = dlopen(path, flags);
  if (!handle) dprintf(output_descriptor, "%s\n", dlerror()), _exit(2);
  return handle;
}

static void load_library(const char *flags) {
#ifdef LINKED
  library = open_library(NULL, RTLD_LAZY);
#else
  library = open_library(LIBRARY_PATH, *flags ? atoi(flags) : RTLD_LAZY);
#endif
}

static void load_other_library(const char *path) { open_library(path, RTLD_LAZY); }

// RUNTIME_PATH is empty if the runtime is linked statically.
static void load_runtime(const char *flags) {
  if (*getenv("RUNTIME_PATH")) open_library(getenv("RUNTIME_PATH"), *flags ? atoi(flags) : RTLD_LAZY);
}

// The mock driver is loaded first, so that it interposes in the new namespace too.
static void load_in_namespace(const char *unused) {
  Lmid_t namespace;
  void *mock_driver = dlmopen(LM_ID_NEWLM, getenv("LD_PRELOAD"), RTLD_LAZY);
  REQUIRE(mock_driver && !dlinfo(mock_driver, RTLD_DI_LMID, &namespace));
  REQUIRE(library = dlmopen(namespace, LIBRARY_PATH, RTLD_LAZY));
}

static void unload_library(const char *unused) { REQUIRE(!dlclose(library)); }

static void set_flag(void *stream, int status, void *flag) { __atomic_store_n((int *)flag, 1, __ATOMIC_RELEASE); }

// The first callback on HIP's event thread takes the dynamic loader's lock. If that happens while dlclose waits for
// the thread, HIP 6.3 deadlocks, with an unpacked library too. This step runs a callback beforehand.
static void wait_for_hip_callback(const char *unused) {
  int has_run = 0;
  int (*add_callback)(void *, void *, void *, unsigned) = dlsym(library, "hipStreamAddCallback");
  if (!add_callback) return;
  REQUIRE(!add_callback(NULL, set_flag, &has_run, 0));
  while (!__atomic_load_n(&has_run, __ATOMIC_ACQUIRE)) usleep(100);
}

static void replace_files(const char *unused) { REQUIRE(!rename("current", "previous") && !rename("next", "current")); }

static void delete_files(const char *unused) { REQUIRE(!system("rm -r current") && !chdir("/")); }

static void delete_cache(const char *unused) { REQUIRE(!system("rm -rf \"$MULTIDIFF_CACHE_DIR\"")); }

// Returns -1 for a function that this kind of build does not define.
static int call_function(const char *name) {
  int (*function)(void) = dlsym(library, name);
  return function ? function() : -1;
}

static void call_and_report(const char *name) { dprintf(output_descriptor, "%s: %d\n", name, call_function(name)); }

static void call_quietly(const char *name) { call_function(name); }

static void start_runtime(const char *unused) {
  call_and_report("get_version");
  call_and_report("start_runtime");
}

static void launch_kernels(const char *unused) {
  call_and_report("launch_0");
  call_and_report("launch_1");
  call_and_report("run_extra_check");
}

static void start_and_launch(void) { start_runtime(""), launch_kernels(""); }

static void launch_at_exit(const char *unused) { atexit((void (*)(void))launch_kernels); }

// Returns in the child at once, and in the parent after the child has exited.
static void fork_and_wait(const char *unused) {
  int status;
  pid_t child = fork();
  if (!child) return;
  REQUIRE(waitpid(child, &status, 0) == child);
  dprintf(output_descriptor, "child: %d\n", status);
}

static void launch_in_child(const char *unused) {
  pid_t parent = getpid();
  fork_and_wait("");
  if (getpid() != parent) start_and_launch(), _exit(0);
}

static void *launch_after_barrier(void *barrier) {
  pthread_barrier_wait(barrier);
  return (void *)(long)(call_function("launch_0") | call_function("launch_1"));
}

static void launch_in_threads(const char *unused) {
  pthread_t threads[THREAD_COUNT];
  pthread_barrier_t barrier;
  pthread_barrier_init(&barrier, NULL, THREAD_COUNT);
  for (int index = 0; index < THREAD_COUNT; index++)
    REQUIRE(!pthread_create(&threads[index], NULL, launch_after_barrier, &barrier));
  for (int index = 0; index < THREAD_COUNT; index++) {
    void *status;
    REQUIRE(!pthread_join(threads[index], &status));
    dprintf(output_descriptor, "thread: %ld\n", (long)status);
  }
}

static void *load_and_launch(void *unused) { return load_library(""), start_and_launch(), NULL; }

static void run_in_thread(const char *stack_size) {
  pthread_t thread;
  pthread_attr_t attributes;
  REQUIRE(!pthread_attr_init(&attributes) && !pthread_attr_setstacksize(&attributes, atoi(stack_size)));
  REQUIRE(!pthread_create(&thread, &attributes, load_and_launch, NULL) && !pthread_join(thread, NULL));
}

static void run_in_coroutine(const char *stack_size) {
  ucontext_t caller, coroutine;
  REQUIRE(!getcontext(&coroutine));
  coroutine.uc_stack = (stack_t){.ss_sp = malloc(atoi(stack_size)), .ss_size = atoi(stack_size)};
  coroutine.uc_link = &caller;
  makecontext(&coroutine, (void (*)(void))load_and_launch, 0);
  REQUIRE(!swapcontext(&caller, &coroutine));
}

static struct timespec get_cache_time(void) {
  char path[PATH_MAX];
  struct stat status = {0};
  snprintf(path, sizeof path, "%s/code", getenv("MULTIDIFF_CACHE_DIR"));
  stat(path, &status);
  return status.st_mtim;
}

static void *launch_and_pause(void *has_launched) {
  call_function("launch_0");
  __atomic_store_n((int *)has_launched, 1, __ATOMIC_RELEASE);
  for (;;) pause();
}

// Returns as soon as another thread's first launch changes the cache, which begins a rebuild, or has finished.
static void wait_for_rebuild(const char *unused) {
  static int has_launched;
  pthread_t thread;
  struct timespec before = get_cache_time();
  REQUIRE(!pthread_create(&thread, NULL, launch_and_pause, &has_launched));
  while (!__atomic_load_n(&has_launched, __ATOMIC_ACQUIRE) && get_cache_time().tv_nsec == before.tv_nsec) usleep(20);
}

// The child skips exit handlers, because the runtime's would wait for locks that the parent's threads held.
static void fork_idle_child(const char *unused) {
  pid_t parent = getpid();
  fork_and_wait("");
  if (getpid() != parent) _exit(0);
}

static long count_mappings(void) {
  long line_count = 0;
  FILE *maps = fopen("/proc/self/maps", "r");
  for (int character; (character = getc(maps)) != EOF;) line_count += character == '\n';
  fclose(maps);
  return line_count;
}

// Reports a leak if the later half of `cycles` loads and unloads leaves one mapping per cycle behind.
static void cycle_library(const char *cycles) {
  long cycle_count = atoi(cycles) / 2, mapping_counts[2];
  for (int half = 0; half < 2; half++) {
    for (int index = 0; index < cycle_count; index++) load_library(""), unload_library("");
    mapping_counts[half] = count_mappings();
  }
  dprintf(output_descriptor, "leaks mappings: %d\n", mapping_counts[1] - mapping_counts[0] >= cycle_count);
}

#define STEP(function) {#function, function}
static const struct step { const char *name; step_function *function; } steps[] = {
    {"load", load_library}, {"unload", unload_library}, {"start", start_runtime}, {"launch", launch_kernels},
    STEP(load_other_library), STEP(load_runtime), STEP(load_in_namespace), STEP(cycle_library),
    STEP(wait_for_hip_callback), STEP(replace_files), STEP(delete_files), STEP(delete_cache),
    STEP(call_and_report), STEP(call_quietly), STEP(launch_at_exit), STEP(launch_in_child), STEP(launch_in_threads),
    STEP(run_in_thread), STEP(run_in_coroutine), STEP(wait_for_rebuild), STEP(fork_idle_child),
    STEP(patch_and_chain), STEP(patch_and_bypass), STEP(restore_slots), STEP(rewrite_slots),
    STEP(limit_resource), STEP(lift_limits), STEP(drop_privileges), STEP(deny_system_call), STEP(deny_write_execute),
    STEP(pin_to_one_cpu), STEP(close_descriptors), STEP(report_descriptors), STEP(start_timer), STEP(block_signals),
    STEP(report_signals), STEP(clear_environment), STEP(set_variable), {NULL},
};

int main(int argument_count, char **arguments) {
  output_descriptor = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 3);
  for (int index = 1; index < argument_count; index++) {
    char *argument = arguments[index], *name = strsep(&argument, "=");
    const struct step *step = steps;
    while (step->name && strcmp(step->name, name)) step++;
    REQUIRE(step->name);
    step->function(argument ?: "");
  }
  return 0;
}
