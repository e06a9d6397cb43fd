// Fills a ROWS x COLUMNS target with M::value(source, row, column). M describes one remap.
// `finish` stores each vector at its position in the target.
struct Store {
    template <typename V, typename U>
    __device__ void operator()(const V& vector, V* target, U position) const { target[position] = vector; }
};

template <typename M, typename Last>
__device__ inline void remap(const void* from, void* to, unsigned block, Last finish) {
    typedef typename M::T T;
    typedef typename M::Unsigned U;
    typedef Vector<T, M::VECTOR> V;
    const T* source = (const T*)from;
    const U VECTORS = M::COLUMNS / M::VECTOR;  // in a row
    V vector;
    if constexpr (M::TILE == 0) {
        const U at = (U)block * THREADS + threadIdx.x;
        if (at >= M::ROWS * VECTORS) return;
#pragma unroll
        for (int i = 0; i < M::VECTOR; i++)
            vector.items[i] = M::value(source, at / VECTORS, at % VECTORS * M::VECTOR + i).items[0];
        finish(vector, (V*)to, at);
    } else {
        // The source is contiguous from row to row, so read down the tile, RUN rows at once, and write across it.
        const int TILE = M::TILE, DOWN = TILE / M::RUN, ACROSS = TILE / M::VECTOR;
        __shared__ T tile[TILE][TILE + (sizeof(T) < 4 ? 2 : 1)];
        const U TILES = (M::COLUMNS + TILE - 1) / TILE, top = block / TILES * TILE, left = block % TILES * TILE;
#pragma unroll
        for (int first = 0; first < TILE * DOWN; first += THREADS) {
            const unsigned row = threadIdx.x % DOWN * M::RUN, column = (first + threadIdx.x) / DOWN;
            if (column >= TILE || top + row >= M::ROWS || left + column >= M::COLUMNS) continue;
            const Vector<T, M::RUN> run = M::value(source, top + row, left + column);
#pragma unroll
            for (int i = 0; i < M::RUN; i++) tile[row + i][column] = run.items[i];
        }
        __syncthreads();
#pragma unroll
        for (int first = 0; first < TILE * ACROSS; first += THREADS) {
            const unsigned row = (first + threadIdx.x) / ACROSS, column = threadIdx.x % ACROSS * M::VECTOR;
            if (row >= TILE || top + row >= M::ROWS || left + column >= M::COLUMNS) continue;
#pragma unroll
            for (int i = 0; i < M::VECTOR; i++) vector.items[i] = tile[row][column + i];
            const U at = (top + row) * VECTORS + (left + column) / M::VECTOR;
            finish(vector, (V*)to, at);
        }
    }
}
