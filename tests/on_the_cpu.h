// Enough of CUDA to run our own kernels on the CPU: a thread for each of a block's, and one block at a time.
#include <barrier>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <thread>
#include <vector>

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define __uint_as_float std::bit_cast<float, unsigned>
#define __int_as_float std::bit_cast<float, int>
#define __float_as_uint std::bit_cast<unsigned, float>
#define __fdividef(a, b) ((a) / (b))
#define __expf expf
#define asm(...)  // only conversions of other dtypes than float32 use it

thread_local struct { unsigned x; } threadIdx, blockIdx;
std::barrier<>* block_barrier;
void __syncthreads() { block_barrier->arrive_and_wait(); }

// Each operand is a file, read into an allocation of just its size, so that the sanitizer sees any stray access.
struct Operand {
    FILE* file;
    std::vector<char> bytes;
    Operand(const char* path, size_t size) : file(fopen(path, "r+")), bytes(size) { fread(bytes.data(), 1, size, file); }
    ~Operand() { rewind(file), fwrite(bytes.data(), 1, bytes.size(), file), fclose(file); }
    template <typename T>
    operator T*() { return (T*)bytes.data(); }
};

template <typename Kernel>
void launch(unsigned blocks, unsigned count, Kernel kernel) {
    std::barrier<> barrier(count);
    block_barrier = &barrier;
    std::vector<std::jthread> threads;
    for (unsigned thread = 0; thread < count; thread++)
        threads.emplace_back([=] {
            for (threadIdx.x = thread, blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) kernel(), __syncthreads();
        });
}
