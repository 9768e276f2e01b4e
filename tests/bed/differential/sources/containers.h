// Inspects a container at registration, as a tool that intercepts the registration functions would.
#pragma once
#include <stdint.h>
#include <string.h>
#include <unistd.h>

struct wrapper { uint32_t magic, version; const char *container; };

// Returns the size of the code that the header of a fatbin or an offload bundle declares.
static uint64_t get_code_size(const char *container) {
  const uint64_t *words = (const uint64_t *)container;
  if (!memcmp(container, "\x50\xed\x55\xba", 4)) return words[1];
  if (!memcmp(container, "CCOB", 4)) return (uint32_t)words[1];
  if (memcmp(container, "__CLANG_OFFLOAD_BUNDLE__", 24)) return 0;
  uint64_t total_size = 0;
  const char *cursor = container + 32;
  for (uint64_t index = 0; index < words[3]; index++) {
    struct { uint64_t offset, size, name_size; } entry;
    memcpy(&entry, cursor, sizeof entry);
    total_size += entry.size;
    cursor += sizeof entry + entry.name_size;
  }
  return total_size;
}

static void report_container(const struct wrapper *wrapper) {
  enum { MIN_TABLE_SIZE = 100000 };
  const char *line =
      get_code_size(wrapper->container) > MIN_TABLE_SIZE ? "container has a table\n" : "container is small\n";
  write(STDOUT_FILENO, line, strlen(line));
}
