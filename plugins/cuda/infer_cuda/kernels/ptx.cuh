// Single PTX instructions that CUDA C has no name for without the toolkit's headers.
//
// The matrix instructions are executed by a whole warp. They see memory as tiles of 8 rows of four words, of which
// lane l holds word l % 4 of row l / 4. With rows of 8 words (16 halves, or 32 bytes), the registers of
//
//     a, 16 rows:   rows 0-7 words 0-3,   rows 8-15 words 0-3,   rows 0-7 words 4-7,   rows 8-15 words 4-7
//     b, 8 rows:    words 0-3,   words 4-7
//
// give a · bᵀ, of which lane l holds columns 2 (l % 4) and the next, first of row l / 4, then of row l / 4 + 8.
#pragma once

__device__ __forceinline__ float from_half(int bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
    return value;
}

__device__ __forceinline__ int pack_halves(float low, float high) {
    int word;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
#else
    asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(word)
        : "f"(low), "f"(high));
#endif
    return word;
}

// Only the low three bits of each selector may be set: the fourth would ask for a byte's sign.
__device__ __forceinline__ int permute_bytes(int low, int high, int selectors) {
    int word;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(selectors));
    return word;
}

__device__ __forceinline__ float fast_exp2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

__device__ __forceinline__ void prefetch(const void *place) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(place)));
}

// Wait until the kernel before this one has ended and its writes can be seen, and let the next one start. A launch that
// does not overlap never waits here.
//
// The result is always true, which the compiler cannot know. The caller branches on it, because a load through a
// restricted pointer may be moved up past the wait, but not past a branch.
__device__ __forceinline__ bool wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    unsigned long long clock;
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u64 %0, %%clock64;" : "=l"(clock)::"memory");
    return clock != ~0ull;
#else
    return true;
#endif
}

// An array in the workgroup memory that the launch has asked for.
extern __shared__ __align__(16) char dynamic_shared[];
#define DYNAMIC_SHARED(type, name, length, offset) type *const name = (type *)(dynamic_shared + offset)

#if __CUDA_ARCH__ >= 800

__device__ __forceinline__ int fma_halves(int a, int b, int c) {
    int word;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(word) : "r"(a), "r"(b), "r"(c));
    return word;
}

__device__ __forceinline__ int shared_address(const void *place) { return (int)__cvta_generic_to_shared(place); }

// Sixteen bytes from a buffer to shared memory, past the registers and the first cache.
__device__ __forceinline__ void copy_async(const void *source, int target, bool wanted) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(target), "l"(__cvta_generic_to_global(source)), "r"(wanted ? 16 : 0)
                 : "memory");
}

__device__ __forceinline__ void copy_word_async(const void *source, int target) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(__cvta_generic_to_global(source)) : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int pending> __device__ __forceinline__ void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

// Tiles from shared memory. Lane l points to row l % 8 of tile l / 8, which is aligned to 16 bytes.
__device__ __forceinline__ int4 ldmatrix_x4(const int *row) {
    int4 tiles;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(tiles.x), "=r"(tiles.y), "=r"(tiles.z), "=r"(tiles.w)
                 : "r"((unsigned)__cvta_generic_to_shared(row))
                 : "memory");
    return tiles;
}

// The same, with each tile transposed as 8 × 8 halves.
__device__ __forceinline__ int4 ldmatrix_x4_transposed(const int *row) {
    int4 tiles;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(tiles.x), "=r"(tiles.y), "=r"(tiles.z), "=r"(tiles.w)
                 : "r"((unsigned)__cvta_generic_to_shared(row))
                 : "memory");
    return tiles;
}

__device__ __forceinline__ int2 ldmatrix_x2(const int *row) {
    int2 tiles;
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(tiles.x), "=r"(tiles.y)
                 : "r"((unsigned)__cvta_generic_to_shared(row))
                 : "memory");
    return tiles;
}

__device__ __forceinline__ void mma_f16(float4 &sum, int4 a, int2 b) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

__device__ __forceinline__ void mma_bf16(float4 &sum, int4 a, int2 b) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// Products of signed bytes, each added to `start`.
__device__ __forceinline__ int4 mma_s8_k32(int start, int a0, int a1, int a2, int a3, int b0, int b1) {
    int4 sum;
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %10, %10, %10};"
                 : "=r"(sum.x), "=r"(sum.y), "=r"(sum.z), "=r"(sum.w)
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1), "r"(start));
    return sum;
}

// The same for rows of four words.
__device__ __forceinline__ int4 mma_s8_k16(int start, int a0, int a1, int b0) {
    int4 sum;
    asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32"
                 " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %7, %7, %7};"
                 : "=r"(sum.x), "=r"(sum.y), "=r"(sum.z), "=r"(sum.w)
                 : "r"(a0), "r"(a1), "r"(b0), "r"(start));
    return sum;
}

#endif
