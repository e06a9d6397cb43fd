// A team's place among the sequences, what its rows may see, and its stream.
//
// Query heads that share their keys and values make a group. Its queries are folded into rows, token by token.
constexpr int SHARING = HEADS / GROUPS, ROWS = QUERIES * SHARING;
#if HAS_BIAS || HAS_MASK || ALIBI
constexpr bool HAS_TERMS = true;
#else
constexpr bool HAS_TERMS = false;
#endif
constexpr float UNIT = HAS_TERMS ? 1 : SCALE;  // of scores in registers
typedef Width<SIZE> Keys;
typedef Width<VALUE_SIZE> Values;

// A team's shared memory: its own rows, the stages of the stream, and where its parts exchange scores.
constexpr int SECOND_OWN = OWN * Keys::PITCH, STREAM = SECOND_OWN + BACKWARD * OWN * Values::PITCH;
constexpr int SECOND_STREAMED = STEP * Keys::PITCH, ROW_TERMS = SECOND_STREAMED + STEP * Values::PITCH;
constexpr int STAGE = ROW_TERMS + BACKWARD * STEP * 8, EXCHANGE = STREAM + STAGES * STAGE;
constexpr int SECOND_EXCHANGE = EXCHANGE + TEAM_THREADS * sizeof(Scores);

#if ALIBI
__constant__ float slopes[] = {SLOPES};
#endif

struct Range {
    int first, last;  // the last is left out
};

struct Buffers {
    MEMBERS;
};

struct Team : Buffers {
    unsigned memory;
    int first_row, group, split, b;
    int queries = 0, keys = 0;
    bool idle, sound = false;  // whether the lengths are in range

    __device__ Team(const Buffers& buffers) : Buffers(buffers) {
        const unsigned place = TEAMS > 1 ? threadIdx.x / TEAM_THREADS : 0, number = blockIdx.x * TEAMS + place;
        memory = place * TEAM_BYTES, first_row = number % TILE_COUNT * OWN, group = number / TILE_COUNT % GROUPS;
        split = number / TILE_COUNT / GROUPS % SPLITS, b = number / TILE_COUNT / GROUPS / SPLITS;
        await_previous_kernel();
        idle = TEAMS > 1 && b >= BATCH;
#if HAS_Q_OFFSETS
        idle = idle || !*made_offsets_valid;  // the last kernel then writes NaN
#endif
        if (idle) return;
        sound = (unsigned)Q_LEN(b) <= QUERIES && (unsigned)KV_LEN(b) <= KEYS;
        if (sound) queries = Q_LEN(b), keys = KV_LEN(b);
    }

    __device__ int rows() const { return queries * SHARING; }
    __device__ int head(unsigned row) const { return group * SHARING + row % SHARING; }
    __device__ int k_head() const { return group / (GROUPS / K_HEADS); }
    __device__ int v_head() const { return group / (GROUPS / V_HEADS); }
    __device__ int shift() const { return BOTTOM_RIGHT ? keys - queries : 0; }
    __device__ i64 folded(int row, int pitch) const { return ((i64)b * GROUPS + group) * pitch + row; }
    __device__ i64 o_row(unsigned row) const { return O_ROW(b, head(row), row / SHARING); }
    __device__ i64 statistic(unsigned row) const { return ((i64)b * HEADS + head(row)) * QUERIES + row / SHARING; }

    __device__ Range keys_seen_by(int row) const {
        const int own = row / SHARING + shift();
        if (row >= rows()) return {0, 0};
        return {BEFORE >= QUERIES + KEYS ? 0 : max(0, own - BEFORE), AFTER >= QUERIES + KEYS ? keys : min(keys, own + AFTER + 1)};
    }

    __device__ Range rows_that_see(int key) const {
        const int own = key - shift();
        if (key >= keys) return {0, 0};
        return {max(0, own - AFTER) * SHARING, min(queries, own + BEFORE + 1) * SHARING};
    }

    __device__ float score(float product, unsigned row, int key) const {
        const int h = head(row), s = row / SHARING;
        float value = HAS_TERMS ? product * SCALE : product;
#if HAS_BIAS
        value += (float)load(bias, DTYPE, BIAS_ROW(b, h, s) + key);
#endif
#if ALIBI
        value += slopes[h] * (key - s);
#endif
#if HAS_MASK
        if (!((const char*)mask)[MASK_ROW(b, h, s) + key]) value = MINUS_INFINITY;
#endif
        return value;
    }

    template <int COUNT>
    __device__ void copy_keys_and_values(unsigned to, int first) const {
        copy_rows<Keys, COUNT>(to, k, first, keys, [&](unsigned s) { return K_ROW(b, k_head(), s); });
        copy_rows<Values, COUNT>(to + COUNT * Keys::PITCH, v, first, keys, [&](unsigned s) { return V_ROW(b, v_head(), s); });
    }

    // In the backward pass, their upstream gradients follow them.
    template <int COUNT>
    __device__ void copy_queries(unsigned to, int first) const {
        copy_rows<Keys, COUNT>(to, q, first, rows(), [&](unsigned row) { return Q_ROW(b, head(row), row / SHARING); });
#if BACKWARD
        copy_rows<Values, COUNT>(to + COUNT * Keys::PITCH, upstream, first, rows(), [&](unsigned row) { return o_row(row); });
#endif
    }
};

// A team's split of the steps that its own rows can see.
template <bool OWNS_KEYS>
struct Stream {
    const Team& team;
    Range seen[THREAD_ROWS];
    int first, steps;

    __device__ Range seen_by(int own) const { return OWNS_KEYS ? team.rows_that_see(own) : team.keys_seen_by(own); }

    // Starts the first copies. The own rows' must have been started.
    __device__ Stream(const Team& team) : team(team) {
        const int end = min(team.first_row + OWN, OWNS_KEYS ? team.keys : team.rows());
        const int lowest = seen_by(team.first_row).first / STEP;
        const int count = end > team.first_row ? max(0, (seen_by(end - 1).last + STEP - 1) / STEP - lowest) : 0;
        const int skipped = (i64)count * team.split / SPLITS;
        first = (lowest + skipped) * STEP, steps = (i64)count * (team.split + 1) / SPLITS - skipped;
#pragma unroll 1
        for (int step = 0; step < STAGES - 1 + (STAGES == 1); step++) copy(step);
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++) seen[i] = seen_by(team.first_row + thread_row(i));
    }

    __device__ unsigned stage(unsigned step) const { return team.memory + STREAM + step % STAGES * STAGE; }

    __device__ void copy(int step) const {
        if (step < steps) {
            const int start = first + step * STEP;
            if constexpr (!OWNS_KEYS) team.copy_keys_and_values<STEP>(stage(step), start);
#if BACKWARD
            if constexpr (OWNS_KEYS) {
                team.copy_queries<STEP>(stage(step), start);
                for (int row = 2 * team_thread(); row < STEP; row += 2 * TEAM_THREADS) {
                    const bool real = start + row < team.rows();
                    const float* from = team.made_row_terms + (real ? 2 * team.folded(start + row, TERM_ROWS) : 0);
                    start_copy(stage(step) + ROW_TERMS + 8 * row, from, real);
                }
            }
#endif
        }
        end_batch_of_copies();
    }

    // Calls use(scores, stage) for each step. What a row may not see has a score of -inf.
    template <typename Use>
    __device__ void for_each_step(Use use) const {
#pragma unroll 1
        for (int step = 0; step < MOST_STEPS && step < steps; step++) {
            if (STAGES == 1 && step > 0) meet(), copy(step);
            await_batches_but<(STAGES > 1 ? STAGES - 2 : 0)>();
            meet();
            if (STAGES > 1) copy(step + STAGES - 1);
            Scores scores = {};
            dots<Keys>(scores, team.memory, stage(step), team.memory + EXCHANGE);
            restrict(scores, first + step * STEP);
            use(scores, stage(step));
        }
        await_batches_but<0>();  // with no step, the own rows are still on their way
    }

    __device__ void restrict(Scores& scores, int start) const {
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++) {
            if (!HAS_TERMS && seen[i].first <= start && start + STEP <= seen[i].last) continue;
#pragma unroll
            for (int j = 0; j < STEP / 4; j++) {
                const int own = team.first_row + thread_row(i), other = start + thread_column(j);
                float& score = at(scores, i, j);
                if (other < seen[i].first || other >= seen[i].last) score = MINUS_INFINITY;
                else score = OWNS_KEYS ? team.score(score, other, own) : team.score(score, own, other);
            }
        }
    }
};

// A split's sums for a row are left as they are, with the highest score and the total weight that they go with.
#if SPLITS > 1
template <typename W>
__device__ inline void write_split(const Team& team, typename W::Sums& sums, int i, float top, float total) {
    const int row = team.first_row + thread_row(i);
    const i64 place = team.folded(row, ROWS) * SPLITS + team.split;
    write_row<W>(row < ROWS ? team.made_split_sums + place * W::LENGTH : nullptr, sums, i, total == 0 ? 0 : 1);
    if (row < ROWS && lane() % 4 == 0 && warp_part() == 0)
        ((Vector<float, 2>*)team.made_split_weights)[place] = {top, team.sound ? total : NOT_A_NUMBER};
}
#endif
