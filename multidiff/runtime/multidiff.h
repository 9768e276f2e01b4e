/* Reading multidiff archives from C. Link with libmultidiff.so, which is in this directory and needs only libc.
 * On Windows, link with libmultidiff.lib and ship libmultidiff.dll, which needs no C runtime. Paths are UTF-8 there.
 *
 * Every function may be called from many threads at once, and in a forked child, on the same archive. Only
 * mdiff_add_base and mdiff_close must wait until the others have returned. None aborts, prints or keeps a thread,
 * whatever the archive holds. Before glibc 2.34, link the program with -pthread, or reads use one thread.
 */
#ifndef MULTIDIFF_H
#define MULTIDIFF_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  MDIFF_OK = 0,
  MDIFF_DAMAGED = 1,        /* Members in undamaged blocks can still be read. */
  MDIFF_NOT_AN_ARCHIVE = 2,
  MDIFF_NEWER = 3,          /* The archive is valid, but needs a newer multidiff. */
  MDIFF_NO_MEMORY = 4,
  MDIFF_SYSTEM_ERROR = 5,   /* errno has the cause; on Windows, GetLastError. */
  MDIFF_BAD_ARGUMENT = 6,   /* A null pointer, an index out of range, or a buffer that is too small. */
  MDIFF_UNSUPPORTED = 7,    /* A library stored with --repack, or code whose vendor compression was invalid in the input. */
  MDIFF_NOT_FOUND = 8,
  MDIFF_WRONG_BASE = 9      /* An update, read without the archive that it was made against. */
} mdiff_status;

typedef struct mdiff_archive mdiff_archive;

/* A stored file or link, or one piece of device code inside a stored file. The strings are valid until mdiff_close. */
typedef struct {
  const char *name;      /* As `multidiff list` shows it. It comes from the archive: check it before using it as a path. */
  const char *target;    /* Such as "gfx90a:xnack-" or "sm_90a"; or NULL. */
  const char *link;      /* The target of a link; or NULL. */
  const char *container; /* The name of the file that contains it; or NULL if it is a file itself. */
  uint64_t size;         /* The number of bytes that mdiff_read writes. */
} mdiff_member;

/* Both read only the index. On failure, *archive is NULL. Memory is not copied, and must outlive the archive. */
mdiff_status mdiff_open(const char *path, mdiff_archive **archive);
mdiff_status mdiff_open_memory(const void *data, size_t size, mdiff_archive **archive);

/* Gives an update one of the archives that it was made against, or returns MDIFF_WRONG_BASE. Call it for each, in any
 * order, before reading or sharing the update. The caller still owns the base: close it after the update. */
mdiff_status mdiff_add_base(mdiff_archive *update, mdiff_archive *base);

/* NULL is allowed. */
void mdiff_close(mdiff_archive *archive);

mdiff_status mdiff_member_count(mdiff_archive *archive, size_t *count);
mdiff_status mdiff_get_member(mdiff_archive *archive, size_t index, mdiff_member *member);
mdiff_status mdiff_find(mdiff_archive *archive, const char *name, size_t *index);

/* Rebuilds a member into the first `size` bytes of `buffer`, and checks it. Device code comes without the vendor's
 * compression. `threads` includes the calling thread; 0 means one per core, up to 16. After a failure the buffer's
 * contents are unspecified. */
mdiff_status mdiff_read(mdiff_archive *archive, size_t index, void *buffer, size_t capacity, unsigned threads);

/* Limits the bytes of decoded blocks that are cached for later reads. The default is 128 MiB. */
mdiff_status mdiff_set_cache_size(mdiff_archive *archive, size_t size);

/* Describes the most recent failure on `archive` in detail, as in "block 3 fails its checksum". With NULL, describes
 * the most recent failure of a call that had no archive, such as mdiff_open. The failure may be another thread's.
 * Writes a NUL-terminated string, truncated to `capacity`, and returns its length: 0 if nothing has failed. */
size_t mdiff_last_error(mdiff_archive *archive, char *buffer, size_t capacity);

/* Both return constant strings. */
const char *mdiff_message(mdiff_status status);
const char *mdiff_version(void);

#ifdef __cplusplus
}
#endif

#endif
