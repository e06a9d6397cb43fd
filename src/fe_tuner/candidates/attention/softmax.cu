// One row of float32 scores to probabilities, for each block. Rows have PITCH elements, and a thread keeps its own.
constexpr int TURNS = (PITCH / 8 + THREADS - 1) / THREADS;

template <typename Combine>
__device__ inline float over_the_block(float value, float (&of_warps)[THREADS / 32], Combine combine) {
    for (int gap = 16; gap; gap /= 2) value = combine(value, __shfl_xor_sync(0xffffffffu, value, gap));
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warps[0];
    for (int warp = 1; warp < THREADS / 32; warp++) value = combine(value, of_warps[warp]);
    return value;
}

extern "C" __global__ void __launch_bounds__(THREADS) attention_softmax(
    const float* scores, ITEM* probabilities
#if STATS
    , float* stats
#endif
) {
    __shared__ float tops[THREADS / 32], totals[THREADS / 32];
    const i64 start = (i64)blockIdx.x * PITCH;
    const auto column = [](int turn) { return 8 * (turn * THREADS + (int)threadIdx.x); };
    Vector<float, 8> own[TURNS] = {};
    await_previous_kernel();
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++)
        if (column(turn) < PITCH) own[turn] = *(const Vector<float, 8>*)(scores + start + column(turn));
    float top = MINUS_INFINITY, total = 0;
#pragma unroll
    for (int i = 0; i < 8 * TURNS; i++) {
        if (column(i / 8) + i % 8 >= KEYS) own[i / 8].items[i % 8] = MINUS_INFINITY;
        top = fmaxf(top, own[i / 8].items[i % 8]);
    }
    top = over_the_block(top, tops, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
    for (int i = 0; i < 8 * TURNS; i++) total += own[i / 8].items[i % 8] = quick_exp(own[i / 8].items[i % 8] - top, SCALE);
    total = over_the_block(total, totals, [](float a, float b) { return a + b; });
    const float factor = 1 / total;
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
#pragma unroll
        for (int k = 0; k < 8; k++) own[turn].items[k] *= factor;
        if (column(turn) < PITCH) write_floats(probabilities + start + column(turn), own[turn]);
    }
#if STATS
    if (threadIdx.x == 0) stats[blockIdx.x / ROWS * (i64)STATS_STRIDE + blockIdx.x % ROWS] = top * SCALE + logf(total);
#endif
}
