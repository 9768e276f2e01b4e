// Declarations that the parts of the driver program share.
#pragma once
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// A duplicate of the standard output, which stays open when a step closes the standard streams.
extern int output_descriptor;
#define REQUIRE(condition) \
  ((condition) ? 0         \
               : (dprintf(output_descriptor, "%s:%d: %s failed\n", __FILE_NAME__, __LINE__, #condition), _exit(2), 0))

// Each step takes the text after its "=" sign.
typedef void step_function(const char *argument);
step_function patch_and_chain, patch_and_bypass, restore_slots, rewrite_slots; // got_patcher.c
step_function limit_resource, lift_limits, drop_privileges, deny_system_call, deny_write_execute, pin_to_one_cpu,
    close_descriptors, report_descriptors, start_timer, block_signals, report_signals, clear_environment,
    set_variable; // process_state.c
