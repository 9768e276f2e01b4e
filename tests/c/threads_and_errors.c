/* Usage: threads_and_errors ARCHIVE. Prints each failed expectation, and exits 1 if there is one. */
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <multidiff.h>

#define EXPECT(condition) \
  if (!(condition)) failures += printf("line %d: %s\n", __LINE__, #condition) != 0
enum { READERS = 6, MAX_MEMBERS = 64 };

static _Atomic int failures;
static mdiff_archive *archive;
static size_t count;
static void *expected[MAX_MEMBERS];

static void *read_member(size_t index, unsigned threads, mdiff_member *member) {
  EXPECT(mdiff_get_member(archive, index, member) == MDIFF_OK);
  void *buffer = malloc(member->size);
  EXPECT(mdiff_read(archive, index, buffer, member->size, threads) == MDIFF_OK);
  return buffer;
}

static void *read_all(void *reader) {
  for (size_t step = 0; step < 3 * count; step++) {
    mdiff_member member;
    size_t index = (step * 5 + (size_t)reader) % count;
    void *buffer = read_member(index, step % 3, &member);
    EXPECT(!memcmp(buffer, expected[index], member.size));
    free(buffer);
  }
  return NULL;
}

static void check_invalid_arguments(void) {
  mdiff_archive *other = archive;
  mdiff_member member;
  size_t index;
  char byte;
  EXPECT(mdiff_open("/no/such/file", &other) == MDIFF_SYSTEM_ERROR && errno == ENOENT && !other);
  EXPECT(mdiff_open("/", &other) == MDIFF_SYSTEM_ERROR);
  EXPECT(mdiff_open(NULL, &other) == MDIFF_BAD_ARGUMENT && mdiff_open("/", NULL) == MDIFF_BAD_ARGUMENT);
  EXPECT(mdiff_open_memory("text", 4, &other) == MDIFF_NOT_AN_ARCHIVE);
  EXPECT(mdiff_open_memory(NULL, 0, &other) == MDIFF_NOT_AN_ARCHIVE);
  EXPECT(mdiff_open_memory(NULL, 4, &other) == MDIFF_BAD_ARGUMENT);
  EXPECT(mdiff_member_count(NULL, &index) == MDIFF_BAD_ARGUMENT);
  EXPECT(mdiff_get_member(archive, count, &member) == MDIFF_BAD_ARGUMENT);
  EXPECT(mdiff_get_member(archive, (size_t)-1, &member) == MDIFF_BAD_ARGUMENT);
  EXPECT(mdiff_find(archive, "no such member", &index) == MDIFF_NOT_FOUND);
  EXPECT(mdiff_read(archive, 0, &byte, 1, 1) == MDIFF_BAD_ARGUMENT);
  EXPECT(mdiff_read(archive, 0, NULL, (size_t)-1, 1) == MDIFF_BAD_ARGUMENT);
  EXPECT(strstr(mdiff_message(MDIFF_NEWER), "newer") && strstr(mdiff_message(MDIFF_WRONG_BASE), "base"));
  EXPECT(strstr(mdiff_message((mdiff_status)-5), "unknown") && strchr(mdiff_version(), '.'));
  mdiff_close(NULL);
}

static void check_last_error(void) {
  mdiff_archive *other;
  mdiff_member member;
  char actual[128] = "stale", expected_text[128];
  EXPECT(mdiff_last_error(archive, actual, sizeof actual) == 0 && !*actual);
  EXPECT(mdiff_get_member(archive, 1000, &member) == MDIFF_BAD_ARGUMENT);
  EXPECT(mdiff_open(NULL, &other) == MDIFF_BAD_ARGUMENT);
  snprintf(expected_text, sizeof expected_text, "member index 1000 is not below the count %zu", count);
  EXPECT(mdiff_last_error(archive, actual, sizeof actual) == strlen(expected_text) && !strcmp(actual, expected_text));
  EXPECT(mdiff_last_error(archive, actual, 7) == 6 && !strcmp(actual, "member"));
  EXPECT(mdiff_last_error(archive, NULL, 0) == 0);
  EXPECT(mdiff_last_error(NULL, actual, sizeof actual) && strstr(actual, "null"));
}

int main(int argc, char **argv) {
  if (argc != 2 || mdiff_open(argv[1], &archive) || mdiff_member_count(archive, &count) || count > MAX_MEMBERS) return 2;
  check_last_error();
  check_invalid_arguments();
  mdiff_member member;
  for (size_t index = 0; index < count; index++) expected[index] = read_member(index, 1, &member);
  /* The cache is so small that blocks are evicted while other threads use them. */
  mdiff_set_cache_size(archive, 1 << 20);
  pthread_t readers[READERS];
  for (size_t reader = 0; reader < READERS; reader++) pthread_create(&readers[reader], NULL, read_all, (void *)reader);
  for (size_t reader = 0; reader < READERS; reader++) pthread_join(readers[reader], NULL);
  mdiff_close(archive);
  for (size_t index = 0; index < count; index++) free(expected[index]);
  return failures != 0;
}
