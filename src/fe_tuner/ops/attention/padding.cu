// Runs after attention with per-sequence lengths, one warp per output row, and settles what cuDNN leaves open:
// a row with no keys, a length out of range, and an Inf or NaN that leaked in from the padding (0 x NaN).
#define WARP 0xffffffffu

__device__ inline bool all_finite(const void* data, i64 row, int size, int lane) {
    bool good = true;
    for (int d = lane; d < size; d += 32) good &= isfinite((float)load(data, DTYPE, row + d));
    return __all_sync(WARP, good);
}

extern "C" __global__ void settle_padding(const void* q, const void* k, const void* v, const int* kv_len,
                                          const int* q_len, void* o
#if STATS
                                          , float* stats
#endif
) {
    await_previous_kernel();
    const i64 row = (blockIdx.x * (i64)blockDim.x + threadIdx.x) / 32;
    if (row >= (i64)BATCH * HEADS * QUERIES) return;
    const int lane = threadIdx.x % 32, s = row % QUERIES, h = row / QUERIES % HEADS, b = row / QUERIES / HEADS;
    const int kv_head = h / (HEADS / KV_HEADS), keys = kv_len[b], queries = q_len[b];
    const bool in_range = keys >= 0 && keys <= KEYS && queries >= 0 && queries <= QUERIES;
    int seen = keys;
    if (TOP_LEFT) seen = min(keys, s + 1);
    if (BOTTOM_RIGHT) seen = keys - queries + s + 1;

    if (!in_range || s >= queries || seen <= 0) {
        for (int d = lane; d < VALUE_SIZE; d += 32) store(o, DTYPE, O_ROW(b, h, s) + d, in_range ? 0 : NOT_A_NUMBER);
#if STATS
        stats[row] = in_range ? MINUS_INFINITY : NOT_A_NUMBER;
#endif
        return;
    }
    if (all_finite(o, O_ROW(b, h, s), VALUE_SIZE, lane)) return;

    // Only bad padding is an excuse. Mending any other NaN would hide a faulty plan from the checker.
    bool clean = true;
    for (int j = keys; j < KEYS && clean; j++)
        clean = all_finite(v, V_ROW(b, kv_head, j), VALUE_SIZE, lane) && all_finite(k, K_ROW(b, kv_head, j), SIZE, lane);
    if (clean) return;

    const int PER_LANE = (VALUE_SIZE + 31) / 32;
    float top = MINUS_INFINITY, total = 0, sums[PER_LANE] = {};
    for (int j = 0; j < seen; j++) {
        float score = 0;
        for (int d = lane; d < SIZE; d += 32)
            score += (float)load(q, DTYPE, Q_ROW(b, h, s) + d) * (float)load(k, DTYPE, K_ROW(b, kv_head, j) + d);
        for (int gap = 16; gap; gap /= 2) score += __shfl_xor_sync(WARP, score, gap);
        score *= SCALE;
        const float new_top = fmaxf(top, score), decay = expf(top - new_top), weight = expf(score - new_top);
        top = new_top;
        total = total * decay + weight;
        for (int i = 0, d = lane; i < PER_LANE; i++, d += 32)
            if (d < VALUE_SIZE) sums[i] = sums[i] * decay + weight * (float)load(v, DTYPE, V_ROW(b, kv_head, j) + d);
    }
    for (int i = 0, d = lane; i < PER_LANE; i++, d += 32)
        if (d < VALUE_SIZE) store(o, DTYPE, O_ROW(b, h, s) + d, sums[i] / total);
#if STATS
    stats[row] = top + logf(total);
#endif
}
