/* Lists an archive's members or, given a name, writes that member to stdout:
 *
 *     runtime=$(python -c 'import multidiff.runtime as r; print(r.__path__[0])')
 *     cc read_member.c -I"$runtime" -L"$runtime" -Wl,-rpath,"$runtime" -lmultidiff -pthread -o read_member
 *     ./read_member kernels.mdiff kernels/gemm_gfx90a.hsaco > gemm.hsaco
 *
 * On Windows, link with libmultidiff.lib from the same directory, and put libmultidiff.dll beside the program.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

#include <multidiff.h>

static mdiff_status list_members(mdiff_archive *archive) {
  size_t count = 0;
  mdiff_status status = mdiff_member_count(archive, &count);
  for (size_t index = 0; index < count && !status; index++) {
    mdiff_member member;
    status = mdiff_get_member(archive, index, &member);
    if (!status) printf("%s\t%s\t%" PRIu64 "\n", member.name, member.target ? member.target : "-", member.size);
  }
  return status;
}

static mdiff_status write_member(mdiff_archive *archive, const char *name) {
  size_t index;
  mdiff_member member;
  mdiff_status status = mdiff_find(archive, name, &index);
  if (!status) status = mdiff_get_member(archive, index, &member);
  if (status) return status;
  void *code = malloc(member.size + 1);
  status = code ? mdiff_read(archive, index, code, member.size, 0) : MDIFF_NO_MEMORY;
#ifdef _WIN32
  _setmode(_fileno(stdout), _O_BINARY);
#endif
  if (!status) fwrite(code, 1, member.size, stdout);
  free(code);
  return status;
}

int main(int argc, char **argv) {
  if (argc < 2 || argc > 3) {
    fprintf(stderr, "usage: %s ARCHIVE [MEMBER]\n", argv[0]);
    return 2;
  }
  mdiff_archive *archive;
  mdiff_status status = mdiff_open(argv[1], &archive);
  if (!status) status = argc == 2 ? list_members(archive) : write_member(archive, argv[2]);
  if (status) {
    char detail[256];
    mdiff_last_error(archive, detail, sizeof detail);
    fprintf(stderr, "%s: %s (%s)\n", argv[1], mdiff_message(status), detail);
  }
  mdiff_close(archive);
  return status || fflush(stdout) || ferror(stdout);
}
