/* Preloaded fault injector. The loader bypasses interposers, so a seccomp filter fails the calls. FAULT is one of:
   "full" and "kill" for a large write to a file, "no-locks", "no-removing" and "no-threads". */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))

/* Applies `action` to each `call` whose first and third arguments are at least `min_first` and `min_third`. */
static void fail_system_call(int call, unsigned min_first, unsigned min_third, unsigned action) {
    struct sock_filter instructions[] = {
        LOAD(nr),      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 5),
        LOAD(args[0]), BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, min_first, 0, 3),
        LOAD(args[2]), BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, min_third, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, action), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof instructions / sizeof *instructions, instructions};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program)) abort();
}

__attribute__((constructor)) static void install_filter(void) {
    const char *fault = getenv("FAULT");
    if (!strcmp(fault, "full")) fail_system_call(SYS_write, 3, 4096, SECCOMP_RET_ERRNO | ENOSPC);
    if (!strcmp(fault, "kill")) fail_system_call(SYS_write, 3, 4096, SECCOMP_RET_KILL_PROCESS);
    if (!strcmp(fault, "no-locks")) fail_system_call(SYS_flock, 0, 0, SECCOMP_RET_ERRNO | ENOSYS);
    if (!strcmp(fault, "no-removing")) fail_system_call(SYS_unlink, 0, 0, SECCOMP_RET_ERRNO | EROFS);
    if (!strcmp(fault, "no-threads")) fail_system_call(SYS_clone, 0, 0, SECCOMP_RET_ERRNO | EAGAIN);
}
