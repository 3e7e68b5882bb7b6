/* Asks the processor, and the operating system, which instructions may be used. The names are those of `isa.py`. */
#include <string.h>

#include "kernel.h"

#define IS(feature) (strcmp(name, feature) == 0)

#if defined(__x86_64__)
#include <cpuid.h>

#define ALL(word, bits) (((word) & (bits)) == (bits))

#ifdef __linux__
#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };

/* Linux kills a process that uses AMX's registers without asking. The answer, 0 or an errno, holds for all threads. */
EXPORT int request_amx(void) { return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) ? errno : 0; }
#endif

EXPORT bool has_feature(const char *name) {
    unsigned a, b, c, d, basic, extended, more, matrix, later = 0, saved = 0;
    if (!__get_cpuid(1, &a, &b, &basic, &d) || !__get_cpuid_count(7, 0, &a, &extended, &more, &matrix)) return false;
    if (a >= 1) __get_cpuid_count(7, 1, &later, &b, &c, &d);
    if (basic >> 27 & 1) __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0)); /* The registers that the system saves. */
    const bool avx2 = ALL(saved, 0x06) && ALL(basic, 1u << 12 | 1u << 28 | 1u << 29) && ALL(extended, 1u << 5);
    const bool avx_vnni = avx2 && ALL(later, 1u << 4), gfni = ALL(more, 1u << 8);
    const unsigned f_dq_cd_bw_vl = 1u << 16 | 1u << 17 | 1u << 28 | 1u << 30 | 1u << 31;
    const bool avx512 = avx2 && ALL(saved, 0xe0) && ALL(extended, f_dq_cd_bw_vl) && ALL(more, 1u << 11);
    if (IS("avx2")) return avx2;
    if (IS("avx-vnni")) return avx_vnni;
    if (IS("avx-vnni-gfni")) return avx_vnni && gfni;
    if (IS("avx512-vnni")) return avx512;
    if (IS("avx512-gfni")) return avx512 && gfni;
#ifdef __linux__
    const bool amx = avx512 && gfni && ALL(saved, 3u << 17) && ALL(matrix, 1u << 24 | 1u << 25);
    if (IS("amx")) return amx;
    if (IS("amx-bf16")) return amx && ALL(matrix, 1u << 22);
#endif
    return false;
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

EXPORT bool has_feature(const char *name) {
    const bool dot = getauxval(AT_HWCAP) >> 20 & 1, i8mm = getauxval(AT_HWCAP2) >> 13 & 1;
    return IS("neon") || (IS("neon-dot") && dot) || (IS("neon-i8mm") && dot && i8mm);
}

#elif defined(__aarch64__) && defined(__APPLE__)
EXPORT bool has_feature(const char *name) { return IS("neon") || IS("neon-dot"); /* Every Arm Mac has both. */ }

#elif defined(__aarch64__)
EXPORT bool has_feature(const char *name) { return IS("neon"); }

#else
EXPORT bool has_feature(const char *name) { return false; }
#endif
