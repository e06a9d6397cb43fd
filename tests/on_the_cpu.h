// Enough of CUDA to run our own kernels on the CPU: a thread for each of a block's, and one block at a time.
#include <algorithm>
#include <barrier>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <deque>
#include <thread>
#include <vector>

#define __device__
#define __global__
#define __constant__
#define __shared__ static
#define __launch_bounds__(...)
#define __uint_as_float std::bit_cast<float, unsigned>
#define __int_as_float std::bit_cast<float, int>
#define __float_as_uint std::bit_cast<unsigned, float>
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
using std::max, std::min;
#define asm(...)  // only conversions of float16 and FP8 use it

thread_local struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;
std::barrier<>* block_barrier;
void __syncthreads() { block_barrier->arrive_and_wait(); }
bool __syncthreads_and(bool own) {
    static bool of_threads[1024];
    of_threads[threadIdx.x] = own;
    __syncthreads();
    return std::count(of_threads, of_threads + blockDim.x, false) == 0;
}

// A warp's threads lay out their values side by side, and each reads what it needs.
std::deque<std::barrier<>> warp_barriers;
void __syncwarp() { warp_barriers[threadIdx.x / 32].arrive_and_wait(); }
template <typename T, typename Read>
void exchange(T own, Read read) {
    static T of_threads[1024];
    of_threads[threadIdx.x] = own;
    warp_barriers[threadIdx.x / 32].arrive_and_wait();
    read(of_threads + threadIdx.x / 32 * 32, threadIdx.x % 32);
    warp_barriers[threadIdx.x / 32].arrive_and_wait();
}

template <typename T>
T __shfl_xor_sync(unsigned, T value, int gap) {
    exchange(value, [&](T* lanes, int lane) { value = lanes[lane ^ gap]; });
    return value;
}

// What warps.cuh has, for bfloat16 and float32. A copy lands only when it is awaited, and until then its target holds NaN.
char* shared_memory;
struct Copy {
    unsigned to;
    const void* from;
};
thread_local std::deque<std::vector<Copy>> batches(1);
void start_copy(unsigned to, const void* from, bool real) {
    static const char zeros[16] = {};
    memset(shared_memory + to, 0xff, 16);
    batches.back().push_back({to, real ? from : zeros});
}
void end_batch_of_copies() { batches.emplace_back(); }
template <int LEFT>
void await_batches_but() {
    for (; batches.size() > LEFT + 1; batches.pop_front())
        for (Copy copy : batches.front()) memcpy(shared_memory + copy.to, copy.from, 16);
}

void load_matrices(unsigned (&to)[4], unsigned row) {
    if (row % 16) abort();
    exchange(row, [&](unsigned* rows, int lane) {
        for (int i = 0; i < 4; i++) memcpy(&to[i], shared_memory + rows[8 * i + lane / 4] + lane % 4 * 4, 4);
    });
}

void load_transposed(unsigned (&to)[4], unsigned row) {
    if (row % 16) abort();
    exchange(row, [&](unsigned* rows, int lane) {
        for (int i = 0; i < 8; i++) memcpy((char*)to + 2 * i, shared_memory + rows[i / 2 * 8 + lane % 4 * 2 + i % 2] + lane / 4 * 2, 2);
    });
}

unsigned round_to_tf32(unsigned bits) { return std::isfinite(__uint_as_float(bits)) ? (bits + 0x1000) & 0xffffe000 : bits; }

// A register holds two elements of bfloat16, or one of float32, of which the tensor cores read 19 bits.
extern const int PER_REGISTER;
void multiply(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1, int registers = 8) {
    struct Fragments {
        unsigned a[4], b[2];
    };
    const auto element = [](unsigned bits, int which) {
        return __uint_as_float(PER_REGISTER == 1 ? bits & 0xffffe000 : which ? bits & 0xffff0000 : bits << 16);
    };
    exchange(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}}, [&](Fragments* lanes, int lane) {
        for (int i = 0; i < 4; i++)
            for (int k = 0; k < registers; k++)
                for (int which = 0; which < PER_REGISTER; which++)
                    sums[i] += element(lanes[lane / 4 * 4 + k % 4].a[i / 2 + k / 4 * 2], which) *
                               element(lanes[(lane % 4 * 2 + i % 2) * 4 + k % 4].b[k / 4], which);
    });
}
void multiply_half(float (&sums)[4], const unsigned (&a)[4], unsigned b) { multiply(sums, a, b, 0, 4); }

// Each operand is a file, read into an allocation of just its size, so that the sanitizer sees any stray access.
struct Operand {
    FILE* file;
    std::vector<char> bytes;
    size_t offset;
    Operand(const char* path, size_t size, size_t offset) : file(fopen(path, "r+")), bytes(size), offset(offset) { fread(bytes.data(), 1, size, file); }
    ~Operand() { rewind(file), fwrite(bytes.data(), 1, bytes.size(), file), fclose(file); }
    template <typename T>
    operator T*() { return (T*)(bytes.data() + offset); }
};

template <typename Kernel>
void launch(unsigned blocks, unsigned count, unsigned shared_bytes, Kernel kernel) {
    shared_memory = new char[shared_bytes];
    for (unsigned first = 0; first < count; first += 32) warp_barriers.emplace_back(32);
    std::barrier<> barrier(count);
    block_barrier = &barrier;
    std::vector<std::jthread> threads;
    for (unsigned thread = 0; thread < count; thread++)
        threads.emplace_back([=] {
            blockDim.x = count, gridDim.x = blocks;
            for (threadIdx.x = thread, blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) kernel(), __syncthreads();
        });
}
