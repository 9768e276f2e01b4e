/* Usage: read_update UPDATE MEMBER [BASE...]. Writes the member to stdout, or exits with the first status. */
#include <stdio.h>
#include <stdlib.h>

#include <multidiff.h>

enum { MAX_BASES = 8 };

int main(int argc, char **argv) {
  mdiff_archive *update = NULL, *bases[MAX_BASES] = {NULL};
  mdiff_member member = {NULL};
  size_t index = 0;
  mdiff_status status = mdiff_open(argv[1], &update);
  if (mdiff_add_base(update, NULL) != MDIFF_BAD_ARGUMENT || mdiff_add_base(update, update) != MDIFF_WRONG_BASE) abort();
  for (int base = 0; base < argc - 3 && base < MAX_BASES && !status; base++) {
    status = mdiff_open(argv[3 + base], &bases[base]);
    if (!status) status = mdiff_add_base(update, bases[base]);
  }
  if (!status) status = mdiff_find(update, argv[2], &index);
  if (!status) status = mdiff_get_member(update, index, &member);
  void *code = malloc(member.size + 1);
  if (!status) status = mdiff_read(update, index, code, member.size, 0);
  if (!status) fwrite(code, 1, member.size, stdout);
  free(code);
  mdiff_close(update);
  for (int base = 0; base < MAX_BASES; base++) mdiff_close(bases[base]);
  return status;
}
