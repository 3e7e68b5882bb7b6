/* Asks the processor, and the operating system, which instructions may be used. The names are those of `isa.py`. */
#include <string.h>

#include "kernel.h"

#define IS(feature) (strcmp(name, feature) == 0)

#if defined(__x86_64__)
#include <cpuid.h>

#define ALL(word, bits) (((word) & (bits)) == (bits))

EXPORT bool has_feature(const char *name) {
    unsigned a, b, c, d, basic, extended, more, later = 0, saved = 0;
    if (!__get_cpuid(1, &a, &b, &basic, &d) || !__get_cpuid_count(7, 0, &a, &extended, &more, &d)) return false;
    if (a >= 1) __get_cpuid_count(7, 1, &later, &b, &c, &d);
    if (basic >> 27 & 1) __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0)); /* The registers that the system saves. */
    const bool avx2 = ALL(saved, 0x06) && ALL(basic, 1u << 12 | 1u << 28 | 1u << 29) && ALL(extended, 1u << 5);
    if (IS("avx2")) return avx2;
    if (IS("avx-vnni")) return avx2 && ALL(later, 1u << 4);
    const unsigned f_dq_cd_bw_vl = 1u << 16 | 1u << 17 | 1u << 28 | 1u << 30 | 1u << 31;
    return IS("avx512-vnni") && avx2 && ALL(saved, 0xe0) && ALL(extended, f_dq_cd_bw_vl) && ALL(more, 1u << 11);
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

EXPORT bool has_feature(const char *name) { return IS("neon") || (IS("neon-dot") && getauxval(AT_HWCAP) >> 20 & 1); }

#elif defined(__aarch64__) && defined(__APPLE__)
EXPORT bool has_feature(const char *name) { return IS("neon") || IS("neon-dot"); /* Every Arm Mac has both. */ }

#elif defined(__aarch64__)
EXPORT bool has_feature(const char *name) { return IS("neon"); }

#else
EXPORT bool has_feature(const char *name) { return false; }
#endif
