/* Linked in place of core/checks/comparison.py, so that damage gets past the checksums and reaches the decoders. */
#include <stdint.h>

struct result { _Bool matches; int64_t failure; };
struct result checksums_match(int64_t actual, int64_t expected) __asm__("checks.comparison.checksums_match");
struct result checksums_match(int64_t actual, int64_t expected) { return (struct result){1, 0}; }
