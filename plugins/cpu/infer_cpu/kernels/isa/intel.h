/* Intel's intrinsics. <immintrin.h> defines those of every extension, which takes longer than compiling most kernels,
   so only its parts that are needed are read. GFNI's part needs most others, so kernels call its builtins, which GCC
   and Clang name alike. */
#pragma once

#ifdef __AMX_TILE__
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
#ifdef __AVX512VNNI__
#include <avx512fintrin.h>

typedef unsigned int __mmask32; /* GCC 12 has it in the long header of AVX-512 VL. */
#include <avx512bwintrin.h>
#include <avx512vnniintrin.h>
#endif
#endif
