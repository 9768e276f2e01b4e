// Steps that change or report the state of the process.
#include "driver.h"
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>

static void set_soft_limit(int resource, rlim_t value) {
  struct rlimit limit;
  REQUIRE(!getrlimit(resource, &limit));
  limit.rlim_cur = value < limit.rlim_max ? value : limit.rlim_max;
  REQUIRE(!setrlimit(resource, &limit));
}

// The argument is "RESOURCE,VALUE". For RLIMIT_AS, VALUE is added to the current size of the address space.
void limit_resource(const char *argument) {
  int resource;
  unsigned long value, page_count = 0;
  REQUIRE(sscanf(argument, "%d,%lu", &resource, &value) == 2);
  if (resource == RLIMIT_AS) {
    FILE *statistics = fopen("/proc/self/statm", "r");
    REQUIRE(fscanf(statistics, "%lu", &page_count) == 1);
    fclose(statistics);
  }
  set_soft_limit(resource, value + page_count * getpagesize());
}

void lift_limits(const char *unused) { set_soft_limit(RLIMIT_AS, RLIM_INFINITY); }

void drop_privileges(const char *unused) {
  enum { NOBODY = 65534 };
  REQUIRE(getuid() || !setuid(NOBODY));
}

void deny_system_call(const char *number) {
  struct sock_filter filter[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, atoi(number), 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
  REQUIRE(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program));
}

// Kernels before 6.3 lack PR_SET_MDWE, and the step then has no effect.
void deny_write_execute(const char *unused) {
  enum { SET_MDWE = 65, REFUSE_EXEC_GAIN = 1 };
  REQUIRE(!prctl(SET_MDWE, REFUSE_EXEC_GAIN, 0, 0, 0) || errno == EINVAL);
}

void pin_to_one_cpu(const char *unused) {
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  CPU_SET(sched_getcpu(), &cpus);
  REQUIRE(!sched_setaffinity(0, sizeof cpus, &cpus));
}

void close_descriptors(const char *unused) {
  for (int descriptor = 0; descriptor <= STDERR_FILENO; descriptor++) close(descriptor);
}

// Prints the number of descriptors that a child would inherit across exec.
void report_descriptors(const char *unused) {
  int inheritable_count = 0;
  for (int descriptor = 0; descriptor < 256; descriptor++) inheritable_count += !fcntl(descriptor, F_GETFD);
  dprintf(output_descriptor, "inheritable descriptors: %d\n", inheritable_count);
}

static void handle_timer(int signal_number) {
  static __thread volatile int signal_count;
  signal_count++;
}

// Interrupts system calls every `microseconds`, as a sampling profiler does.
void start_timer(const char *microseconds) {
  struct timeval interval = {0, atoi(microseconds)};
  REQUIRE(!sigaction(SIGALRM, &(struct sigaction){.sa_handler = handle_timer}, NULL));
  REQUIRE(!setitimer(ITIMER_REAL, &(struct itimerval){interval, interval}, NULL));
}

void block_signals(const char *unused) {
  sigset_t signals;
  sigfillset(&signals);
  sigdelset(&signals, SIGUSR1);
  REQUIRE(!sigprocmask(SIG_SETMASK, &signals, NULL));
}

// Prints the signal mask, and the signals whose action is not the default.
void report_signals(const char *unused) {
  sigset_t blocked;
  unsigned blocked_bits = 0, handled_bits = 0;
  REQUIRE(!sigprocmask(SIG_SETMASK, NULL, &blocked));
  for (int number = 1; number < 32; number++) {
    struct sigaction action;
    REQUIRE(!sigaction(number, NULL, &action));
    blocked_bits |= (unsigned)sigismember(&blocked, number) << number;
    handled_bits |= (unsigned)(action.sa_handler != SIG_DFL) << number;
  }
  dprintf(output_descriptor, "blocked signals: %x, handled signals: %x\n", blocked_bits, handled_bits);
}

// Keeps only the variables that the test bed and the driver program read.
void clear_environment(const char *unused) {
  char *machine = getenv("BED_MACHINE"), *runtime_path = getenv("RUNTIME_PATH");
  REQUIRE(!clearenv() && !setenv("BED_MACHINE", machine, 1) && !setenv("RUNTIME_PATH", runtime_path, 1));
}

void set_variable(const char *assignment) { REQUIRE(!putenv((char *)assignment)); }
