// The kernels behind random inputs, the checker and the timer.
#define EACH(i, count) \
    for (i64 i = blockIdx.x * (i64)blockDim.x + threadIdx.x; i < (count); i += gridDim.x * (i64)blockDim.x)

extern "C" __global__ void randomize(void* data, i64 dtype, i64 count, i64 seed, double mean, double deviation) {
    EACH(i, count) {
        u64 bits = (i + 1 + ((u64)seed << 44)) * 0x9e3779b97f4a7c15ull;  // SplitMix64
        bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
        bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
        bits ^= bits >> 31;
        const float radius = sqrtf(-2 * logf(((bits >> 41) + 0.5f) / (1 << 23)));  // Box-Muller
        store(data, dtype, i, (float)mean + (float)deviation * radius * cospif((bits & 0xffffff) / (float)(1 << 23)));
    }
}

// An element's offset is the sum of MAX_TERMS broadcast arrays, which lie in `table` after their description:
// where each starts, then per dimension, innermost first, its size and each array's stride.
__device__ inline i64 locate(const i64* table, int rank, unsigned element) {
    unsigned at[MAX_TERMS];
    for (int t = 0; t < MAX_TERMS; t++) at[t] = table[t];
    for (const i64* dimension = table + MAX_TERMS; rank--; dimension += MAX_TERMS + 1) {
        const unsigned size = dimension[0], index = element % size;
        element /= size;
        for (int t = 0; t < MAX_TERMS; t++) at[t] += index * (unsigned)dimension[1 + t];
    }
    i64 offset = 0;
    for (int t = 0; t < MAX_TERMS; t++) offset += table[at[t]];
    return offset;  // negative if an index was out of range
}

extern "C" __global__ void gather(const void* data, i64 dtype, const i64* table, i64 rank, double* values, i64 count) {
    EACH(i, count) {
        const i64 offset = locate(table, rank, i);
        values[i] = offset < 0 ? 0 : load(data, dtype, offset);
    }
}

extern "C" __global__ void scatter(void* data, i64 dtype, const i64* table, i64 rank, const double* values, i64 count) {
    EACH(i, count) {
        const i64 offset = locate(table, rank, i);
        if (offset >= 0) store(data, dtype, offset, values[i]);
    }
}

// Counts the changed bytes in the guard bands round a buffer, then its elements that are NaN or infinite.
extern "C" __global__ void scan(const unsigned char* data, i64 bytes, i64 dtype, i64 count, i64 minus_infinity_is_fine,
                                u64* counts) {
    u64 changed = 0, bad = 0;
    EACH(i, GUARD_BYTES) changed += (data[i - GUARD_BYTES] != GUARD_PATTERN) + (data[bytes + i] != GUARD_PATTERN);
    EACH(i, count) {
        const double value = load(data, dtype, i);
        bad += !isfinite(value) && !(minus_infinity_is_fine && value < 0);
    }
    if (changed) atomicAdd(counts, changed);
    if (bad) atomicAdd(counts + 1, bad);
}

// Reads a buffer that is larger than the L2 cache. Writing it would leave dirty lines for the next kernel to pay for.
extern "C" __global__ void evict(uint4* data, i64 count) {
    unsigned seen = 0;
    EACH(i, count) seen |= data[i].x;
    if (seen == 0x12345678) data[0].y = seen;  // keeps the reads from being optimized away
}

// Holds the stream until the host has queued what follows. The time limit frees a host that waits for the stream.
extern "C" __global__ void gate(const volatile i64* released, i64 ticket) {
    u64 start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do {
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    } while (*released < ticket && now - start < 20000000);
}

// Stands for a model's other layers: an ordinary kernel, which neither starts early nor lets the next one.
extern "C" __global__ void neighbour(i64* count) { ++*count; }
