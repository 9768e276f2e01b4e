/* Calls the kernels of test_call_stacks.py, and prints what their callees see. */
#include <execinfo.h>
#include <stdint.h>
#include <stdio.h>

int64_t forward(int64_t successor, int narrow, int64_t wide);
int64_t visit_on(int64_t top, int64_t visitor);

static char other_stack[1 << 18];
static void *callers_of_main;

static int64_t successor(int64_t self, int narrow, int64_t wide) {
  void *frames[8];
  backtrace(frames, 8);
  printf("arguments %d %d %ld\n", self == (int64_t)successor, narrow, (long)wide);
  printf("called by main %d\n", frames[2] == callers_of_main);
  return 42;
}

static int64_t visitor(void) {
  void *frames[16];
  int count = backtrace(frames, 16), reaches_main = 0;
  for (int frame = 0; frame < count; frame++) reaches_main |= frames[frame] == callers_of_main;
  printf("on the other stack %d\n", (uintptr_t)((char *)frames - other_stack) < sizeof other_stack);
  printf("unwinds to main %d\n", reaches_main);
  return 100;
}

int main(void) {
  callers_of_main = __builtin_return_address(0);
  printf("returned %ld\n", (long)forward(0, -3, 5));
  printf("returned %ld\n", (long)forward((int64_t)successor, -3, 5));
  printf("returned %ld\n", (long)visit_on((int64_t)other_stack + sizeof other_stack - 3, (int64_t)visitor));
  return 0;
}
