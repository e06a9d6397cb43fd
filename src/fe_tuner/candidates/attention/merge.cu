// Merges the splits of one row: by their softmax weights, or in the backward pass as a plain sum.
// LANES threads lie along the row, and each of SLICES such sets takes some of the splits.
constexpr int SHARING = HEADS / GROUPS, ROWS = QUERIES * SHARING, LANES = (BACKWARD ? SIZE : VALUE_SIZE) / 4;

struct Part {
    Vector<float, 2> weights;  // the highest score, and the total weight
    Vector<float, 4> sums;
};

// `part_at` gives COUNT parts.
template <int COUNT, typename PartAt>
__device__ inline Part merged(PartAt part_at) {
    Part parts[COUNT], all = {{MINUS_INFINITY, 0}, {}};
#pragma unroll
    for (int i = 0; i < COUNT; i++) parts[i] = part_at(i), all.weights.items[0] = fmaxf(all.weights.items[0], parts[i].weights.items[0]);
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        const float top = parts[i].weights.items[0], share = top == MINUS_INFINITY ? 0 : quick_exp(top - all.weights.items[0]);
        all.weights.items[1] += share * parts[i].weights.items[1];
#pragma unroll
        for (int k = 0; k < 4; k++) all.sums.items[k] += share * parts[i].sums.items[k];
    }
    return all;
}

extern "C" __global__ void __launch_bounds__(LANES * SLICES * BLOCK_ROWS) attention_merge(PARAMETERS) {
    const unsigned lane = threadIdx.x % LANES, slice = threadIdx.x / LANES % SLICES;
    const unsigned place = blockIdx.x * BLOCK_ROWS + threadIdx.x / LANES / SLICES;
    const int b = place / ROWS / GROUPS, h = place / ROWS % GROUPS * SHARING + place % SHARING, s = place % ROWS / SHARING;
    await_previous_kernel();
    if (b >= BATCH) return;
#if HAS_Q_OFFSETS
    if (!*made_offsets_valid || s >= Q_LEN(b)) return;
#endif
    Part all = merged<(SPLITS + SLICES - 1) / SLICES>([&](int turn) -> Part {
        const unsigned split = turn * SLICES + slice;
        if (SPLITS % SLICES && split >= SPLITS) return {{MINUS_INFINITY, 0}, {}};
        const i64 at = (i64)place * SPLITS + split;
        return {((const Vector<float, 2>*)made_split_weights)[at], ((const Vector<float, 4>*)made_split_sums)[at * LANES + lane]};
    });
#if SLICES > 1  // then a block has one row
    __shared__ Part of_threads[SLICES * LANES];
    of_threads[threadIdx.x] = all;
    __syncthreads();
    if (slice) return;
    all = merged<SLICES>([&](int other) { return of_threads[other * LANES + lane]; });
#endif
    const float total = all.weights.items[1], factor = BACKWARD ? SCALE + 0 * total : total == 0 ? 0 : 1 / total;
#pragma unroll
    for (int k = 0; k < 4; k++) all.sums.items[k] *= factor;
#if BACKWARD
    write_floats(vector_at<4>((ITEM*)dq + DQ_ROW(b, h, s), lane), all.sums);
#else
    write_floats(vector_at<4>((ITEM*)o + O_ROW(b, h, s), lane), all.sums);
#if HAS_STATS
    if (lane == 0) stats[((i64)b * HEADS + h) * QUERIES + s] = all.weights.items[0] + logf(total);
#endif
#endif
}
