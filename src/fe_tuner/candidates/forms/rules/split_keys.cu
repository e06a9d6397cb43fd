// Weighs each split's result by its share of the softmax's sum. One thread per output element.
extern "C" __global__ void merge_splits(const void* partial_o, const float* partial_stats, void* o
#if STATS
                                        , float* stats
#endif
) {
    await_previous_kernel();
    const i64 at = blockIdx.x * (i64)blockDim.x + threadIdx.x, row = at / VALUE_SIZE;
    if (row >= (i64)BATCH * HEADS * QUERIES) return;
    const int d = at % VALUE_SIZE, s = row % QUERIES, h = row / QUERIES % HEADS, b = row / QUERIES / HEADS;
    const int kv_head = h / SHARING, folded_row = h % SHARING * QUERIES + s;
    float top = MINUS_INFINITY, total = 0, sum = 0;
#pragma unroll 16
    for (int i = 0; i < SPLITS; i++) top = fmaxf(top, partial_stats[PARTIAL_STATS(b, kv_head, i, folded_row)]);
#pragma unroll 16
    for (int i = 0; i < SPLITS; i++) {
        const float weight = expf(partial_stats[PARTIAL_STATS(b, kv_head, i, folded_row)] - top);
        total += weight;
        sum += weight * (float)load(partial_o, DTYPE, PARTIAL_O(b, kv_head, i, folded_row) + d);
    }
    store(o, DTYPE, O_ROW(b, h, s) + d, sum / total);
#if STATS
    if (d == 0) stats[row] = top + logf(total);
#endif
}
