// What the 32 lanes of a warp do together. All of them must take part. Fragments are laid out as ptx.cuh says.
#pragma once
#include "ptx.cuh"

template <typename T> __device__ __forceinline__ T shuffle_xor(T value, int bits) {
    return __shfl_xor_sync(0xffffffff, value, bits);
}

template <typename T> __device__ __forceinline__ T subgroup_add(T value) {
    for (int bit = 1; bit < 32; bit *= 2) value += shuffle_xor(value, bit);
    return value;
}

template <typename T> __device__ __forceinline__ T subgroup_max(T value) {
    for (int bit = 1; bit < 32; bit *= 2) value = max(value, shuffle_xor(value, bit));
    return value;
}

#if __CUDA_ARCH__ >= 800

__device__ __forceinline__ int4 load_a(const int *rows, int stride) {
    const int lane = threadIdx.x % 32;
    return ldmatrix_x4(rows + lane % 16 * stride + lane / 16 * 4);
}

__device__ __forceinline__ int2 load_b(const int *rows, int stride) {
    const int lane = threadIdx.x % 32;
    return ldmatrix_x2(rows + lane % 8 * stride + lane / 8 % 2 * 4);
}

// A product that is added to four floats of an array in registers.
#define MMA_INTO_ARRAY(mma)                                                                            \
    __device__ __forceinline__ void mma(float *sums, int a0, int a1, int a2, int a3, int b0, int b1) { \
        float4 sum{sums[0], sums[1], sums[2], sums[3]};                                                \
        mma(sum, int4{a0, a1, a2, a3}, int2{b0, b1});                                                  \
        sums[0] = sum.x, sums[1] = sum.y, sums[2] = sum.z, sums[3] = sum.w;                            \
    }
MMA_INTO_ARRAY(mma_f16)
MMA_INTO_ARRAY(mma_bf16)

__device__ __forceinline__ void store_sum(float *rows, int stride, float4 sum) {
    const int lane = threadIdx.x % 32;
    float *upper = rows + lane / 4 * stride + lane % 4 * 2;
    *(float2 *)upper = float2{sum.x, sum.y};
    *(float2 *)(upper + 8 * stride) = float2{sum.z, sum.w};
}

#endif
