// Runs after attention, one thread per output row, and settles what cuDNN leaves open: rows in the padding, a row with
// no keys, a length out of range, and an Inf or NaN that leaked in from the padding (0 x NaN).
#define WARP 0xffffffffu
#define IN_RANGE(b) (KV_LEN(b) >= 0 && KV_LEN(b) <= KEYS && Q_LEN(b) >= 0 && Q_LEN(b) <= QUERIES)
#if HAS_MADE_BIAS
#define BIAS_AT(b, h, s, j) (float)load(made_bias, DTYPE, MADE_BIAS_ROW(b, h, s) + (j))
#elif HAS_BIAS
#define BIAS_AT(b, h, s, j) (float)load(bias, DTYPE, BIAS_ROW(b, h, s) + (j))
#else
#define BIAS_AT(b, h, s, j) 0.0f
#endif

// With zeros, or with NaN.
__device__ inline void fill(void* data, i64 row, int size, bool zeros) {
    const unsigned bits = zeros ? 0 : ~0u;
    for (int i = 0; i < size * ITEM_BYTES / 16; i++)
        ((uint4*)((char*)data + row * ITEM_BYTES))[i] = make_uint4(bits, bits, bits, bits);
}

template <int COUNT>
__device__ inline bool all_finite(const void* data, i64 row) {
    float sum = 0;
#pragma unroll
    for (int first = 0; first < COUNT; first += 8) {
        const auto values = ((const Vector<BITS, 8>*)data)[(row + first) / 8];
#pragma unroll
        for (int i = 0; i < 8; i++) sum += 0 * (float)load(values.items, DTYPE, i);
    }
    return sum == 0;
}

// A row, and the keys from `first` to before `last` that its place lets it see.
struct Row {
    int b, h, s, first, last;
    __device__ Row(i64 at) : b(at / QUERIES / HEADS), h(at / QUERIES % HEADS), s(at % QUERIES) {}
    __device__ void look(int queries, int keys) {
        const i64 own = s + (BOTTOM_RIGHT ? keys - queries : 0);
        first = min(max(0LL, own - BEFORE), (i64)keys);
        last = s < queries ? max(0LL, min((i64)keys, own + AFTER + 1)) : 0;
    }
};

// The tokens of a ragged tensor that no sequence owns. After bad offsets, all of them.
#define SETTLE_TOKENS(data, offsets, tokens, heads, size)                     \
    if (at < (i64)tokens * heads && (!valid || at / heads >= offsets[BATCH])) \
    fill(data, at * size, size, valid)

__constant__ float slopes[] = {SLOPES};

extern "C" __global__ void settle_padding(PARAMETERS) {
    await_previous_kernel();
    const i64 at = blockIdx.x * (i64)blockDim.x + threadIdx.x;
#if HAS_Q_OFFSETS
    const bool ragged = true, valid = *made_offsets_valid;
#else
    const bool ragged = false, valid = true;
#endif

#if HAS_DQ && HAS_Q_OFFSETS
    SETTLE_TOKENS(dq, q_offsets, Q_TOKENS, HEADS, SIZE);
    SETTLE_TOKENS(dk, kv_offsets, KV_TOKENS, K_HEADS, SIZE);
    SETTLE_TOKENS(dv, kv_offsets, KV_TOKENS, V_HEADS, VALUE_SIZE);
#elif HAS_Q_OFFSETS
    SETTLE_TOKENS(o, q_offsets, Q_TOKENS, HEADS, VALUE_SIZE);
#endif
#if HAS_DQ
    constexpr int KV_HEADS = K_HEADS > V_HEADS ? K_HEADS : V_HEADS;
    for (i64 key = at; key < (i64)BATCH * KV_HEADS * KEYS && valid; key += gridDim.x * (i64)blockDim.x) {
        const int j = key % KEYS, h = key / KEYS % KV_HEADS, b = key / KEYS / KV_HEADS;
        if (j < KV_LEN(b) ? Q_LEN(b) == 0 || !IN_RANGE(b) : !ragged) {
            if (h < K_HEADS) fill(dk, DK_ROW(b, h, j), SIZE, IN_RANGE(b));
            if (h < V_HEADS) fill(dv, DV_ROW(b, h, j), VALUE_SIZE, IN_RANGE(b));
        }
    }
#endif

    bool spoilt = false;
    if (at < (i64)BATCH * HEADS * QUERIES) {
        Row row(at);
        const int b = row.b, h = row.h, s = row.s;
        const bool sound = valid && IN_RANGE(b), stored = !ragged || (valid && s < Q_LEN(b));
        row.look(Q_LEN(b), KV_LEN(b));
        const bool empty = !sound || row.last <= row.first;
#if HAS_DQ
        if (empty && stored) fill(dq, DQ_ROW(b, h, s), SIZE, sound);
#else
        if (RECOMPUTES && !empty) spoilt = !all_finite<VALUE_SIZE>(o, O_ROW(b, h, s));
        if (empty && stored) fill(o, O_ROW(b, h, s), VALUE_SIZE, sound);
#if HAS_STATS
        if (empty) stats[at] = sound ? MINUS_INFINITY : NOT_A_NUMBER;
#endif
#endif
    }

#if RECOMPUTES
    // The warp computes its spoilt rows again, one after another.
    const int lane = threadIdx.x % 32, PER_LANE = (VALUE_SIZE + 31) / 32;
    for (unsigned waiting = __ballot_sync(WARP, spoilt); waiting; waiting &= waiting - 1) {
        const i64 turn = at - lane + __ffs(waiting) - 1;
        Row row(turn);
        const int b = row.b, h = row.h, s = row.s, k_head = h / (HEADS / K_HEADS), v_head = h / (HEADS / V_HEADS);
        row.look(Q_LEN(b), KV_LEN(b));

        // Only bad padding is an excuse. Mending any other NaN would hide a faulty plan from the checker.
        bool clean = true;
        for (int j = KV_LEN(b) + lane; j < KEYS && clean; j += 32) {
#if HAS_KV_OFFSETS
            if (kv_offsets[b] + j >= KV_TOKENS) break;
#endif
            clean = all_finite<VALUE_SIZE>(v, V_ROW(b, v_head, j)) && all_finite<SIZE>(k, K_ROW(b, k_head, j));
            clean &= BIAS_AT(b, h, s, j) < -MINUS_INFINITY;
        }
        if (__all_sync(WARP, clean)) continue;

        float top = MINUS_INFINITY, total = 0, sums[PER_LANE] = {};
        for (int j = row.first; j < row.last; j++) {
            float score = 0;
            for (int d = lane; d < SIZE; d += 32)
                score += (float)load(q, DTYPE, Q_ROW(b, h, s) + d) * (float)load(k, DTYPE, K_ROW(b, k_head, j) + d);
            for (int gap = 16; gap; gap /= 2) score += __shfl_xor_sync(WARP, score, gap);
            score = score * SCORE_SCALE + BIAS_AT(b, h, s, j) + (ALIBI ? slopes[h] * (j - s) : 0);
            if (score == MINUS_INFINITY) continue;
            const float new_top = fmaxf(top, score), decay = expf(top - new_top), weight = expf(score - new_top);
            top = new_top;
            total = total * decay + weight;
            for (int i = 0, d = lane; i < PER_LANE; i++, d += 32)
                if (d < VALUE_SIZE) sums[i] = sums[i] * decay + weight * (float)load(v, DTYPE, V_ROW(b, v_head, j) + d);
        }
        for (int i = 0, d = lane; i < PER_LANE; i++, d += 32)
            if (d < VALUE_SIZE) store(o, DTYPE, O_ROW(b, h, s) + d, total == 0 ? 0 : sums[i] / total * VALUE_SCALE);
#if HAS_STATS
        stats[turn] = top + logf(total);
#endif
    }
#endif
}
