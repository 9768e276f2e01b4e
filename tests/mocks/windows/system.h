/* The Windows declarations that the mocks use. The mocks link no C library, so they need only clang and lld. */
#include <stdint.h>

#define IMPORTED __declspec(dllimport)
#define EXPORTED __declspec(dllexport)

struct wrapper { uint32_t magic, version; const char *container; const char *const *prelinked; };

IMPORTED void *GetStdHandle(int), *LoadLibraryExW(const uint16_t *, void *, int), *GetProcAddress(void *, const char *);
IMPORTED int WriteFile(void *, const void *, uint32_t, uint32_t *, void *), FreeLibrary(void *), GetLastError(void);
IMPORTED uint16_t *GetCommandLineW(void);
IMPORTED void ExitProcess(int), *CreateThread(void *, uint64_t, int (*)(void *), void *, int, void *);
IMPORTED int WaitForSingleObject(void *, int);
IMPORTED int VirtualQuery(const void *, uint64_t region[6], uint64_t);
