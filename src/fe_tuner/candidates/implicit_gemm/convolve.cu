// The convolution by warps that each multiply on their own. A block takes one box. A stage has a patch, then its filters.
constexpr int FILTER_PITCH = 16 * (TAPS * SPLIT * PIECES | 1);
constexpr int FILTERS_AT = PATCH * PIXEL_PITCH, STAGE = FILTERS_AT + SIDE * COLUMNS * FILTER_PITCH;

__device__ constexpr int term_in_filter(int term) { return (term / PIECES * SPLIT * PIECES + term % PIECES) * 16; }

__device__ inline void copy_filters(const Block& block, const ITEM* filters, unsigned stage, unsigned first_channel) {
    constexpr int ACROSS = TAPS * SPLIT * PIECES;
#pragma unroll
    for (int first = 0; first < SIDE * COLUMNS * ACROSS; first += THREADS) {
        const unsigned own = first + threadIdx.x, row = own / ACROSS, across = own % ACROSS;
        if (first + THREADS > SIDE * COLUMNS * ACROSS && own >= SIDE * COLUMNS * ACROSS) continue;
        const unsigned filter = block.first_filter + filter_of(row % COLUMNS), channel = across % (SPLIT * PIECES) * 8;
        const unsigned tap = ((block.first_group + row / COLUMNS) * FILTERS + filter) * TAPS + across / (SPLIT * PIECES);
        bool real = FILTERS % COLUMNS == 0 || filter < FILTERS;
        real &= INPUT_CHANNELS % CHUNK == 0 || first_channel + channel < INPUT_CHANNELS;
        const unsigned at = tap * INPUT_CHANNELS + channel + first_channel;
        start_copy(stage + FILTERS_AT + row * FILTER_PITCH + across * 16, filters + (real ? at : 0), real);
    }
}

// `rows` and `columns` are this lane's addresses for the first term.
__device__ inline void add_chunk(Sums& sums, const unsigned (&rows)[ROW_TILES], unsigned columns, unsigned stage) {
    const unsigned lane = threadIdx.x % 32;
#pragma unroll
    for (int term = 0; term < TAPS * PIECES; term += 2) {
        const int next = term + 1 < TAPS * PIECES ? term + 1 : term;
        const unsigned to_row = term_in_patch(term) + lane / 16 * (term_in_patch(next) - term_in_patch(term));
        const unsigned to_column = term_in_filter(term) + lane / 8 % 2 * (term_in_filter(next) - term_in_filter(term));
        unsigned a[ROW_TILES][4], b[4];
#pragma unroll
        for (int i = 0; i < ROW_TILES; i++) load_matrices(a[i], stage + rows[i] + to_row);
#pragma unroll
        for (int j = 0; j < COLUMN_TILES; j++) {
            const unsigned tile = j + (j + 1 < COLUMN_TILES ? lane / 16 : 0);
            if (j % 2 == 0) load_matrices(b, stage + columns + tile * 8 * FILTER_PITCH + to_column);
#pragma unroll
            for (int i = 0; i < ROW_TILES; i++) {
                if (next > term) multiply(sums[i][j], a[i], b[j % 2 * 2], b[j % 2 * 2 + 1]);
                else multiply_half(sums[i][j], a[i], b[j % 2 * 2]);
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) implicit_gemm(
    const ITEM* image, const ITEM* filters, EPILOGUE_PARAMETERS
) {
    const Block block(blockIdx.x);
    const Thread thread(threadIdx.x);
    const unsigned column = thread.side * COLUMNS + thread.first_column + thread.lane % 8;
    const unsigned columns = FILTERS_AT + column * FILTER_PITCH + (thread.slice - thread.side) * PIECES * 16;
    const auto copy_chunk = [&](int chunk) {
        if (chunk < CHUNKS) {
            block.copy_patch(threadIdx.x, image, chunk % STAGES * STAGE, chunk * CHUNK);
            copy_filters(block, filters, chunk % STAGES * STAGE, chunk * CHUNK);
        }
        end_batch_of_copies();
    };
    await_previous_kernel();
#pragma unroll 1
    for (int chunk = 0; chunk < AHEAD; chunk++) copy_chunk(chunk);

    const Outputs outputs(block, thread, EPILOGUE);
    Sums sums = {};
#pragma unroll 1
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
        await_batches_but<AHEAD - 1>();
        __syncthreads();
        if (AHEAD < CHUNKS) copy_chunk(chunk + AHEAD);
        else end_batch_of_copies();
        add_chunk(sums, thread.rows, columns, chunk % STAGES * STAGE);
    }
    if (SPLIT > 1) add_slices<ROW_TILES, COLUMN_TILES, THREADS / SLICES, SPLIT>(sums, thread.slice);
    outputs.write(sums);
}
