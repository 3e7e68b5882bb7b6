/* The intrinsics up to AVX2 and AVX-VNNI. <immintrin.h> also defines those of AVX-512, which takes longer than
   compiling most kernels, so only its parts that are needed are read. */
#pragma once

#ifdef __AVX512F__
#include <immintrin.h>
#else
#include <smmintrin.h>

/* The parts refuse to be included without the guard of <immintrin.h>: GCC's, or Clang's. */
#define _IMMINTRIN_H_INCLUDED
#define __IMMINTRIN_H
#include <avxintrin.h>

#include <avx2intrin.h>
#include <f16cintrin.h>
#include <fmaintrin.h>
#ifdef __AVXVNNI__
#include <avxvnniintrin.h>
#endif
#endif
