// In place of the plugin's inline PTX. machine.cpp does what the PTX manual says of each instruction.
#pragma once

float from_half(int bits);
int pack_halves(float low, float high);
int permute_bytes(int low, int high, int selectors);
float fast_exp2(float x);
inline void prefetch(const void *place) { *(const volatile char *)place; }
inline bool wait_for_previous_kernel() { return true; }
#define DYNAMIC_SHARED(type, name, length, offset) __shared__ __align__(16) type name[length]

#if __CUDA_ARCH__ >= 800
int4 ldmatrix_x4(const int *row);
int4 ldmatrix_x4_transposed(const int *row);
int fma_halves(int a, int b, int c);
int shared_address(const void *place);
void copy_async(const void *source, int target, bool wanted);
void copy_word_async(const void *source, int target);
void commit_copies();
void finish_copies(int pending);
template <int pending> void wait_for_copies() { finish_copies(pending); }
int2 ldmatrix_x2(const int *row);
void mma_f16(float4 &sum, int4 a, int2 b);
void mma_bf16(float4 &sum, int4 a, int2 b);
int4 mma_s8_k32(int start, int a0, int a1, int a2, int a3, int b0, int b1);
int4 mma_s8_k16(int start, int a0, int a1, int b0);
#endif
