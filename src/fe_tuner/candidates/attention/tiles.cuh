// The products of attention, on tiles in shared memory.
//
// A team of warps holds OWN rows, and streams other rows past them, STEP at a time. A warp takes ROW_TILES times 16 of
// the own rows, and one of PARTS slices of each row. A thread has two rows of each 16, and two columns of each 8.
constexpr unsigned WARP = 0xffffffffu;
constexpr int TEAM_THREADS = 32 * ROW_WARPS * PARTS, OWN = 16 * ROW_WARPS * ROW_TILES, THREAD_ROWS = 2 * ROW_TILES;

// Rows of LENGTH elements. In shared memory, zeros fill up their slices, and an odd pitch spreads them over all banks.
template <int LENGTH_>
struct Width {
    static constexpr int LENGTH = LENGTH_, BYTES = LENGTH * ITEM_BYTES;
    static constexpr int SLICE = (BYTES + 32 * PARTS - 1) / (32 * PARTS) * 32, PITCH = PARTS * SLICE + 16;
    static constexpr int TILES = SLICE / ITEM_BYTES / 8;
    typedef float Sums[ROW_TILES][TILES][4];
};
typedef float Scores[ROW_TILES][STEP / 8][4];

// The element in a thread's row i and column j.
template <int TILES>
__device__ inline float& at(float (&tiles)[ROW_TILES][TILES][4], int i, int j) { return tiles[i / 2][j / 2][i % 2 * 2 + j % 2]; }

__device__ inline unsigned team_thread() { return threadIdx.x % TEAM_THREADS; }
__device__ inline unsigned lane() { return threadIdx.x % 32; }
__device__ inline unsigned warp_row() { return team_thread() / 32 % ROW_WARPS * ROW_TILES * 16; }
__device__ inline unsigned warp_part() { return team_thread() / 32 / ROW_WARPS; }
__device__ inline int thread_row(int i) { return warp_row() + 8 * i + lane() / 4; }
__device__ inline int thread_column(int j) { return j / 2 * 8 + lane() % 4 * 2 + j % 2; }

__device__ inline void meet() {
    if (TEAM_THREADS == 32) __syncwarp();
    else __syncthreads();
}

// Over the four threads that share a row.
__device__ inline float row_sum(float value) {
    value += __shfl_xor_sync(WARP, value, 1);
    return value + __shfl_xor_sync(WARP, value, 2);
}
__device__ inline float row_max(float value) {
    value = fmaxf(value, __shfl_xor_sync(WARP, value, 1));
    return fmaxf(value, __shfl_xor_sync(WARP, value, 2));
}

// Starts to copy COUNT rows from `first` on. Those from `real` on become zeros. `row_at` gives where a row starts.
template <typename W, int COUNT, typename RowAt>
__device__ inline void copy_rows(unsigned to, const void* tensor, int first, int real, RowAt row_at) {
    constexpr int PIECES = W::PITCH / 16 - 1, TURNS = (COUNT * PIECES + TEAM_THREADS - 1) / TEAM_THREADS;
    const auto row = [](int turn) { return (turn * TEAM_THREADS + team_thread()) / PIECES; };
    const auto piece = [](int turn) { return (TEAM_THREADS % PIECES * turn + team_thread()) % PIECES * 16; };
    const auto is_mine = [&](int turn) { return (turn + 1) * TEAM_THREADS <= COUNT * PIECES || row(turn) < COUNT; };
    const auto is_real = [&](int turn) { return is_mine(turn) && first + (int)row(turn) < real && piece(turn) < W::BYTES; };
    i64 from[TURNS];  // all are found first, since each may need a load from the page table
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) from[turn] = is_real(turn) ? row_at(first + row(turn)) * ITEM_BYTES + piece(turn) : 0;
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++)
        if (is_mine(turn)) start_copy(to + row(turn) * W::PITCH + piece(turn), (const char*)tensor + from[turn], is_real(turn));
}

// Adds up the partial scores of the warps that share rows. `exchange` must not be in use.
__device__ inline void add_parts(Scores& scores, unsigned exchange) {
    constexpr int TILES = ROW_TILES * STEP / 8;
    Vector<float, 4>* all = (Vector<float, 4>*)(shared_memory + exchange);
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
        const float* own = scores[tile / (STEP / 8)][tile % (STEP / 8)];
        all[tile * TEAM_THREADS + team_thread()] = {own[0], own[1], own[2], own[3]};
    }
    meet();
#pragma unroll
    for (int other = 1; other < PARTS; other++)
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            const Vector<float, 4> part = all[tile * TEAM_THREADS + (team_thread() + other * 32 * ROW_WARPS) % TEAM_THREADS];
#pragma unroll
            for (int k = 0; k < 4; k++) scores[tile / (STEP / 8)][tile % (STEP / 8)][k] += part.items[k];
        }
}

// The dot product of each own row with each streamed row.
template <typename W>
__device__ inline void dots(Scores& scores, unsigned own, unsigned streamed, unsigned exchange) {
    own += (warp_row() + lane() % 16) * W::PITCH + warp_part() * W::SLICE + lane() / 16 * 16;
    streamed += (lane() / 16 * 8 + lane() % 8) * W::PITCH + warp_part() * W::SLICE + lane() / 8 % 2 * 16;
#pragma unroll
    for (int byte = 0; byte < W::SLICE; byte += 32) {
        unsigned bits[4];
        Left a[ROW_TILES];
#pragma unroll
        for (int i = 0; i < ROW_TILES; i++) load_matrices(bits, own + 16 * i * W::PITCH + byte), a[i] = left_of(bits);
#pragma unroll
        for (int j = 0; j < STEP / 8; j++) {
            if (j % 2 == 0) load_matrices(bits, streamed + 8 * j * W::PITCH + byte);
            const Right b = right_of(bits[j % 2 * 2], bits[j % 2 * 2 + 1]);
#pragma unroll
            for (int i = 0; i < ROW_TILES; i++) multiply(scores[i][j], a[i], b);
        }
    }
    if (PARTS > 1) add_parts(scores, exchange);
}

// Adds the streamed rows, by their weights, to each own row's sums.
template <typename W>
__device__ inline void add_weighted(typename W::Sums& sums, const Scores& weights, unsigned streamed) {
    streamed += warp_part() * W::SLICE;
#pragma unroll
    for (int row = 0; row < STEP; row += 32 / ITEM_BYTES) {
        Left a[ROW_TILES];
#pragma unroll
        for (int i = 0; i < ROW_TILES; i++)
#pragma unroll
            for (int k = 0; k < 4; k++) {
                // In float32 the eight terms are taken in the order in which threads hold them: even ones first.
                if constexpr (DTYPE == FLOAT32) a[i].set(k, __float_as_uint(weights[i][row / 8][k % 2 * 2 + k / 2]));
                else a[i].set(k, packed_pair(weights[i][row / 8 + k / 2][k % 2 * 2], weights[i][row / 8 + k / 2][k % 2 * 2 + 1]));
            }
        unsigned bits[4];
#pragma unroll
        for (int j = 0; j < W::TILES; j++) {
            Right b;
            if constexpr (DTYPE == FLOAT32) {
                const unsigned first = streamed + (row + lane() % 4 * 2) * W::PITCH + (8 * j + lane() / 4) * 4;
                b = right_of(shared_word(first), shared_word(first + W::PITCH));
            } else {
                if (j % 2 == 0) load_transposed(bits, streamed + (row + lane() % 16) * W::PITCH + (j + lane() / 16) * 16);
                b = right_of(bits[j % 2 * 2], bits[j % 2 * 2 + 1]);
            }
#pragma unroll
            for (int i = 0; i < ROW_TILES; i++) multiply(sums[i][j], a[i], b);
        }
    }
}

// Writes this thread's share of its row i, times `factor`, if `to` is not null. A factor of 0 hides a NaN too.
template <typename W, typename T>
__device__ inline void write_row(T* to, typename W::Sums& sums, int i, float factor) {
    const auto value = [&](int j) { return factor == 0 ? 0.0f : at(sums, i, j) * factor; };
    const int first = warp_part() * 8 * W::TILES;
#pragma unroll
    for (int j = 0; j < 2 * W::TILES; j += 8 / sizeof(T)) {
        if constexpr (sizeof(T) == 4) {
            const int column = first + thread_column(j);
            if (to && column < W::LENGTH) *(Vector<float, 2>*)vector_at<2>(to, column / 2u) = {value(j), value(j + 1)};
        } else {  // neighbours swap a pair, so that a row's four threads fill 32 bytes at once
            const bool odd = lane() % 2;
            const unsigned left = packed_pair(value(j), value(j + 1)), right = packed_pair(value(j + 2), value(j + 3));
            const unsigned got = __shfl_xor_sync(WARP, odd ? left : right, 1);
            const int column = first + thread_column(j) + 6 * odd;
            if (to && column < W::LENGTH) *(Vector<unsigned, 2>*)vector_at<4>(to, column / 4u) = {odd ? got : left, odd ? right : got};
        }
    }
}
