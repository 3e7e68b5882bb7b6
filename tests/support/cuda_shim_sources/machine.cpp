// Runs a CUDA grid on one processor thread, with a fiber for each thread of a block.
//
// A warp runs as far as it can before the next one starts, and so does a lane within it. Whatever depends on a missing
// barrier therefore goes wrong in one of the two orders. Faults come back as CUDA's statuses.
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

#include "builtins.h"
#include "ptx.cuh"

uint3 threadIdx, blockIdx;

namespace {

enum Status { SUCCESS = 0, ILLEGAL_ADDRESS = 700, MISALIGNED_ADDRESS = 716, LAUNCH_FAILURE = 719 };
constexpr int MOST_THREADS = 1024, STACK = 256 << 10;
constexpr uint32_t POISON = 0x7fff7fff;  // NaN as a float, a half and a bfloat16, and far out of range as an index.

// What a lane gives to an instruction of the whole warp, and what it gets.
struct Lane {
    int a[4], b[2], integers[4];
    float floats[4];
    const int *row;
};
typedef void Instruction(Lane *warp);

// An asynchronous copy. Its target holds poison from its start until the thread waits for its group.
struct Copy {
    char *target, bytes[16];
    int size, group;
};

struct Fiber {
    Copy copies[256];
    int started_copies, finished_copies, groups;
    void *context[5];
    bool started, finished;
    Instruction *awaits;  // Null at a barrier, and at the end.
};

Fiber fibers[MOST_THREADS];
Lane lanes[MOST_THREADS];
alignas(16) char stacks[MOST_THREADS][STACK + 64];  // Askew, so that their tops do not share a set of the cache.
void *scheduler[5];
sigjmp_buf escape;
const Entry *kernel;
void **arguments;

[[noreturn]] void fail(Status status) { siglongjmp(escape, status); }
void on_signal(int number) { fail(number == SIGSEGV || number == SIGBUS ? ILLEGAL_ADDRESS : LAUNCH_FAILURE); }

// Unlike swapcontext, these make no system call.
[[gnu::noipa]] void jump(void **to) { __builtin_longjmp(to, 1); }
[[gnu::noipa]] void transfer(void **from, void **to) {
    if (!__builtin_setjmp(from)) jump(to);
}

void wait_for(Instruction *instruction) {
    fibers[threadIdx.x].awaits = instruction;
    transfer(fibers[threadIdx.x].context, scheduler);
}

void live() {
    for (;;) {
        fibers[threadIdx.x].finished_copies = fibers[threadIdx.x].started_copies;
        kernel->run(arguments);
        fibers[threadIdx.x].finished = true;
        wait_for(nullptr);
    }
}

[[gnu::noipa]] void start(int thread) {
    static ucontext_t context;
    fibers[thread].started = true;
    getcontext(&context);
    context.uc_stack = {.ss_sp = stacks[thread], .ss_flags = 0, .ss_size = STACK};
    makecontext(&context, live, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Up to the next barrier, or the end.
void run_warp(int first, int width, bool backward) {
    for (;;) {
        for (int n = 0; n < width; n++) {
            const int thread = threadIdx.x = first + (backward ? width - 1 - n : n);
            fibers[thread].started ? transfer(scheduler, fibers[thread].context) : start(thread);
        }
        Instruction *instruction = fibers[first].awaits;
        for (int n = 0; n < width; n++)
            if (fibers[first + n].awaits != instruction) fail(LAUNCH_FAILURE);
        if (!instruction) return;
        if (width < 32) fail(LAUNCH_FAILURE);
        instruction(lanes + first);
    }
}

void run_block(int threads, bool backward) {
    for (char *word = kernel->shared; word < kernel->shared_end; word += 4) memcpy(word, &POISON, 4);
    for (int n = 0; n < threads; n++) fibers[n].finished = false;
    const int warps = (threads + 31) / 32;
    while (!fibers[0].finished) {
        for (int n = 0; n < warps; n++) {
            const int first = 32 * (backward ? warps - 1 - n : n);
            run_warp(first, min(32, threads - first), backward);
        }
        for (int n = 0; n < threads; n++)
            if (fibers[n].finished != fibers[0].finished) fail(LAUNCH_FAILURE);  // Some never reach the barrier.
    }
}

Lane &give(int4 a, int2 b) {
    Lane &lane = lanes[threadIdx.x];
    memcpy(lane.a, &a, sizeof a);
    memcpy(lane.b, &b, sizeof b);
    return lane;
}

int4 integers_from(Instruction *instruction) {
    wait_for(instruction);
    const int *got = lanes[threadIdx.x].integers;
    return {got[0], got[1], got[2], got[3]};
}

void shuffle(Lane *warp) {
    for (int lane = 0; lane < 32; lane++) warp[lane].integers[0] = warp[(lane ^ warp[lane].b[0]) % 32].a[0];
}

template <int matrices, bool transposed = false> void ldmatrix(Lane *warp) {
    for (int lane = 0; lane < 32; lane++) {
        const char *row = (const char *)warp[lane].row;
        if ((uintptr_t)row % 16) fail(MISALIGNED_ADDRESS);
        if (row < kernel->shared || row + 16 > kernel->shared_end) fail(ILLEGAL_ADDRESS);
    }
    for (int lane = 0; lane < 32; lane++)
        for (int m = 0; m < matrices; m++) {
            auto half = [&](int row, int column) -> unsigned { return ((const uint16_t *)warp[8 * m + row].row)[column]; };
            const int line = lane / 4, pair = lane % 4 * 2;
            warp[lane].integers[m] = transposed ? half(pair, line) | half(pair + 1, line) << 16
                                                : half(line, pair) | half(line, pair + 1) << 16;
        }
}

float half_at(const int *registers, int i) { return from_half(registers[i / 2] >> i % 2 * 16); }
float bfloat_at(const int *registers, int i) { return __int_as_float((unsigned)registers[i / 2] >> i % 2 * 16 << 16); }
int byte_at(const int *registers, int i) { return (int8_t)(registers[i / 4] >> i % 4 * 8); }

// A is [16, K] and B is [K, 8]. Elements are numbered through a lane's registers, which hold P each.
template <int K, int P, typename T, T at(const int *, int), T (Lane::*sum)[4]> void mma(Lane *warp) {
    T a[16][K], b[K][8], product[16][8] = {};
    for (int lane = 0; lane < 32; lane++) {
        const int group = lane >> 2, in_group = lane % 4;
#pragma GCC unroll 16
        for (int i = 0; i < K / 2; i++)
            a[group + i / P % 2 * 8][in_group * P + i % P + i / (2 * P) * 4 * P] = at(warp[lane].a, i);
#pragma GCC unroll 16
        for (int i = 0; i < K / 4; i++) b[in_group * P + i % P + i / P * 4 * P][group] = at(warp[lane].b, i);
    }
    for (int row = 0; row < 16; row++)
        for (int k = 0; k < K; k++)
            for (int column = 0; column < 8; column++) product[row][column] += a[row][k] * b[k][column];
    for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < 4; i++) (warp[lane].*sum)[i] += product[(lane >> 2) + i / 2 * 8][lane % 4 * 2 + i % 2];
}

template <float at(const int *, int)> void multiply_floats(float4 &sum, int4 a, int2 b) {
    Lane &lane = give(a, b);
    memcpy(lane.floats, &sum, sizeof sum);
    wait_for(mma<16, 2, float, at, &Lane::floats>);
    memcpy(&sum, lane.floats, sizeof sum);
}

template <int K> int4 multiply_bytes(int start, int4 a, int2 b) {
    for (int &sum : give(a, b).integers) sum = start;
    return integers_from(mma<K, 4, int, byte_at, &Lane::integers>);
}

}  // namespace

void __syncthreads() { wait_for(nullptr); }

int shuffle_word(int value, int bits) {
    give({value}, {bits});
    return integers_from(shuffle).x;
}

int __float2int_rn(float value) {
    if (value != value) return 0;
    return value >= 0x1p31f ? INT32_MAX : value <= -0x1p31f ? INT32_MIN : (int)rintf(value);
}

int __dp4a(int a, int b, int sum) {
    for (int i = 0; i < 4; i++) sum += byte_at(&a, i) * byte_at(&b, i);
    return sum;
}

float from_half(int bits) { return __builtin_bit_cast(_Float16, (uint16_t)bits); }

int pack_halves(float low, float high) {
    return __builtin_bit_cast(uint16_t, (_Float16)low) | (unsigned)__builtin_bit_cast(uint16_t, (_Float16)high) << 16;
}

int permute_bytes(int low, int high, int selectors) {
    const int words[] = {low, high};
    unsigned word = 0;
    for (int n = 0; n < 4; n++) {
        const int selector = selectors >> 4 * n, byte = byte_at(words, selector & 7);
        word |= (unsigned)((selector & 8 ? byte >> 7 : byte) & 255) << 8 * n;
    }
    return word;
}

float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }

int fma_halves(int a, int b, int c) {
    auto half = [&](int i) { return (_Float16)((double)half_at(&a, i) * half_at(&b, i) + half_at(&c, i)); };
    return __builtin_bit_cast(uint16_t, half(0)) | (unsigned)__builtin_bit_cast(uint16_t, half(1)) << 16;
}

int shared_address(const void *place) { return (const char *)place - kernel->shared; }

static void start_copy(const void *source, int target, int size, bool wanted) {
    Fiber &fiber = fibers[threadIdx.x];
    if (((uintptr_t)source | target) % size) fail(MISALIGNED_ADDRESS);
    if (target < 0 || kernel->shared + target + size > kernel->shared_end) fail(ILLEGAL_ADDRESS);
    if (fiber.started_copies - fiber.finished_copies == 256) fail(LAUNCH_FAILURE);
    Copy &copy = fiber.copies[fiber.started_copies++ & 255] = {kernel->shared + target, {}, size, fiber.groups};
    if (wanted) memcpy(copy.bytes, source, size);
    for (int at = 0; at < size; at += 4) memcpy(copy.target + at, &POISON, 4);
}

void copy_async(const void *source, int target, bool wanted) { start_copy(source, target, 16, wanted); }
void copy_word_async(const void *source, int target) { start_copy(source, target, 4, true); }
void commit_copies() { fibers[threadIdx.x].groups++; }

void finish_copies(int pending) {
    for (Fiber &fiber = fibers[threadIdx.x]; fiber.finished_copies != fiber.started_copies; fiber.finished_copies++) {
        const Copy &copy = fiber.copies[fiber.finished_copies & 255];
        if (copy.group >= fiber.groups - pending) return;
        memcpy(copy.target, copy.bytes, copy.size);
    }
}

int4 ldmatrix_x4_transposed(const int *row) {
    lanes[threadIdx.x].row = row;
    return integers_from(ldmatrix<4, true>);
}

int4 ldmatrix_x4(const int *row) {
    lanes[threadIdx.x].row = row;
    return integers_from(ldmatrix<4>);
}

int2 ldmatrix_x2(const int *row) {
    lanes[threadIdx.x].row = row;
    const int4 tiles = integers_from(ldmatrix<2>);
    return {tiles.x, tiles.y};
}

void mma_f16(float4 &sum, int4 a, int2 b) { multiply_floats<half_at>(sum, a, b); }
void mma_bf16(float4 &sum, int4 a, int2 b) { multiply_floats<bfloat_at>(sum, a, b); }

int4 mma_s8_k32(int start, int a0, int a1, int a2, int a3, int b0, int b1) {
    return multiply_bytes<32>(start, {a0, a1, a2, a3}, {b0, b1});
}

int4 mma_s8_k16(int start, int a0, int a1, int b0) { return multiply_bytes<16>(start, {a0, a1}, {b0}); }

// Neighbouring blocks take their threads in opposite orders, and `backward` is that of the first.
extern "C" int run_grid(const Entry *entry, void **values, unsigned x, unsigned y, unsigned z, int threads,
                        int backward) {
    const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE};
    struct sigaction handler = {}, before[5];
    handler.sa_handler = on_signal;
    for (int n = 0; n < 5; n++) sigaction(signals[n], &handler, &before[n]);
    kernel = entry, arguments = values;
    const int status = sigsetjmp(escape, 1);
    if (status == SUCCESS) {
        for (size_t n = 0, count = (size_t)x * y * z; n < count; n++) {
            const size_t block = backward ? count - 1 - n : n;
            blockIdx = {unsigned(block % x), unsigned(block / x % y), unsigned(block / x / y)};
            run_block(threads, (n + backward) % 2);
        }
    } else {
        for (Fiber &fiber : fibers) fiber.started = false;
    }
    for (int n = 0; n < 5; n++) sigaction(signals[n], &before[n], nullptr);
    return status;
}
