/* Writes every member of each archive named to stdout, except those that were repacked. */
#include <stdio.h>
#include <stdlib.h>
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

#include <multidiff.h>

int main(int argc, char **argv) {
#ifdef _WIN32
  _setmode(_fileno(stdout), _O_BINARY);
#endif
  for (int argument = 1; argument < argc; argument++) {
    mdiff_archive *archive;
    size_t count;
    if (mdiff_open(argv[argument], &archive) || mdiff_member_count(archive, &count)) return 1;
    for (size_t index = 0; index < count; index++) {
      mdiff_member member;
      if (mdiff_get_member(archive, index, &member)) return 1;
      void *buffer = malloc(member.size + 1);
      mdiff_status status = mdiff_read(archive, index, buffer, member.size, 2);
      if (status && status != MDIFF_UNSUPPORTED) {
        char detail[256];
        mdiff_last_error(archive, detail, sizeof detail);
        return fprintf(stderr, "%s: %s (%s)\n", member.name, mdiff_message(status), detail);
      }
      if (!status) fwrite(buffer, 1, member.size, stdout);
      free(buffer);
    }
    mdiff_close(archive);
  }
  return 0;
}
