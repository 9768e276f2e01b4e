/* Drives every entry point of multidiff.h over one input. libFuzzer supplies main. */
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <multidiff.h>

enum { MAX_MEMBERS = 8, MAX_MEMBER_SIZE = 1 << 20, ACCEPTED = 0, REJECTED = -1 };

static void expect(int condition) {
  if (!condition) abort();
}

static void read_member(mdiff_archive *archive, size_t index) {
  mdiff_member member;
  size_t found_index;
  expect(mdiff_get_member(archive, index, &member) == MDIFF_OK);
  expect(mdiff_find(archive, member.name, &found_index) == MDIFF_OK && found_index <= index);
  if (member.size > MAX_MEMBER_SIZE) return;
  void *buffer = malloc(member.size);
  mdiff_status status = mdiff_read(archive, index, buffer, member.size, 1);
  expect(status != MDIFF_BAD_ARGUMENT && status != MDIFF_SYSTEM_ERROR && strlen(mdiff_message(status)));
  free(buffer);
}

/* A few slow inputs take most of a run's time. With SLOWEST_MS, slower ones are still run, but never mutated further. */
static int classify_input(clock_t start) {
  const char *limit = getenv("SLOWEST_MS");
  return limit && (clock() - start) * 1000.0 / CLOCKS_PER_SEC > atof(limit) ? REJECTED : ACCEPTED;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  mdiff_archive *archive;
  size_t count = 0;
  clock_t start = clock();
  if (mdiff_open_memory(data, size, &archive)) {
    expect(!archive);
    return ACCEPTED;
  }
  if (size % 4 == 0) mdiff_set_cache_size(archive, size * 8);
  mdiff_member_count(archive, &count);
  for (size_t index = 0; index < count && index < MAX_MEMBERS; index++) read_member(archive, count - 1 - index);
  mdiff_close(archive);
  return classify_input(start);
}
