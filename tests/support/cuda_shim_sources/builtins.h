// What CUDA C has built in, for g++. It includes no system header, so that a kernel compiles quickly.
#pragma once

#define __global__
#define __device__ static
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static __attribute__((section("shared_memory")))

typedef __SIZE_TYPE__ size_t;
struct uint3 { unsigned x, y, z; };
struct __align__(8) int2 { int x, y; };
struct __align__(16) int4 { int x, y, z, w; };
struct __align__(8) float2 { float x, y; };
struct __align__(16) float4 { float x, y, z, w; };

extern "C" {
extern uint3 threadIdx, blockIdx;
void __syncthreads();
int shuffle_word(int value, int bits);
float expf(float), sqrtf(float), sinf(float), cosf(float), tanhf(float), fabsf(float), rintf(float), exp2f(float);
float fmaf(float, float, float);
}

#define __int_as_float(bits) __builtin_bit_cast(float, (int)(bits))
#define __float_as_int(value) __builtin_bit_cast(int, (float)(value))

int __float2int_rn(float value);
int __dp4a(int a, int b, int sum);
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float min(float a, float b) { return a < b || b != b ? a : b; }
inline float max(float a, float b) { return a > b || b != b ? a : b; }
inline int __shfl_xor_sync(unsigned, int value, int bits) { return shuffle_word(value, bits); }
inline float __shfl_xor_sync(unsigned, float value, int bits) {
    return __int_as_float(shuffle_word(__float_as_int(value), bits));
}

// What the launcher knows of a kernel.
struct Entry {
    void (*run)(void **arguments);
    char *shared, *shared_end;
    int parameters, threads;
};
