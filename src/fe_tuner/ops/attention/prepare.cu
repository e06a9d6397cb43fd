// Runs before attention, and makes those of cuDNN's inputs that the caller gives in another form, or not at all.
__device__ inline int clamp(int value, int most) { return max(0, min(value, most)); }

// One sequence's length, cut so that cuDNN stays inside the tensor. Returns whether it needed no cut.
__device__ inline bool measure(const int* offsets, int b, int tokens, int longest, int* lengths) {
    const int start = clamp(offsets[b], tokens), end = clamp(offsets[b + 1], tokens);
    lengths[b] = clamp(end - start, longest);
    return offsets[0] == 0 && start == offsets[b] && offsets[b + 1] == start + lengths[b];
}

extern "C" __global__ void prepare_inputs(PARAMETERS) {
    await_previous_kernel();
    const i64 at = blockIdx.x * (i64)blockDim.x + threadIdx.x;
#if HAS_Q_OFFSETS
    if (blockIdx.x == 0) {
        bool valid = true;
        for (int b = threadIdx.x; b <= BATCH; b += blockDim.x) {
            WRITE_STARTS(b)
            if (b == BATCH) break;
            valid &= measure(q_offsets, b, Q_TOKENS, QUERIES, made_q_len);
#if HAS_KV_OFFSETS
            valid &= measure(kv_offsets, b, KV_TOKENS, KEYS, made_kv_len);
#endif
        }
        *made_offsets_valid = __syncthreads_and(valid);
    }
#endif
#if HAS_MADE_BIAS
    if (at < (i64)MASK_BATCH * MASK_HEADS * MASK_QUERIES * (KEYS / RUN)) {
        typedef Vector<unsigned short, RUN> Biases;
        const i64 row = at / (KEYS / RUN), j = at % (KEYS / RUN) * RUN;
        const int s = row % MASK_QUERIES, h = row / MASK_QUERIES % MASK_HEADS, b = row / MASK_QUERIES / MASK_HEADS;
        Biases values = {};
#if HAS_BIAS
        values = ((const Biases*)bias)[(BIAS_ROW(b, h, s) + j) / RUN];
#endif
#if HAS_MASK
        const auto allowed = ((const Vector<unsigned char, RUN>*)mask)[(MASK_ROW(b, h, s) + j) / RUN];
#pragma unroll
        for (int i = 0; i < RUN; i++)
            if (!allowed.items[i]) store(values.items, DTYPE, i, MINUS_INFINITY);
#endif
        ((Biases*)made_bias)[at] = values;
    }
#endif
#if HAS_MADE_STATS
    // A row that sees no key has statistics of -inf, which would make its probabilities NaN. These make them 0.
    if (at < (i64)BATCH * HEADS * QUERIES) made_stats[at] = stats[at] == MINUS_INFINITY ? 1e30f : stats[at];
#endif
#if HAS_MADE_SCALE_P
    if (at == 0) *made_scale_p = PROBABILITY_SCALE, *made_descale_p = 1 / PROBABILITY_SCALE;
#endif
#if HAS_MADE_DESCALE_DS
    if (at == 0) *made_descale_ds = 1 / *scale_ds;
#endif
}
