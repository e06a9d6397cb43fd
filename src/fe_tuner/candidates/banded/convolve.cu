// A depthwise convolution of stride 1 on the tensor cores: each row of the filter is a banded matrix.
//
// A block takes ROWS x COLUMNS outputs of one channel of one sample, and copies the patch under them to shared memory.
// Sixteen rows of the patch, times a filter row's band, add to sixteen rows of outputs. The band is the same for every
// eight columns, so a thread keeps its few words of it in registers. A 1-D signal is FOLDED into rows of COLUMNS.
// The patch starts LEAD pixels early, at a whole vector, and the band has as many more zeros.
constexpr int ROWS = 16 * ROW_WARPS, COLUMNS = 8 * COLUMN_WARPS * COLUMN_TILES, THREADS = 32 * ROW_WARPS * COLUMN_WARPS;
constexpr int IN_WORD = 4 / sizeof(ITEM), IN_PIECE = 4 * IN_WORD;  // elements in 4 bytes, and in 16
constexpr int PATCH_ROWS = ROWS + (TAP_ROWS - 1) * ROW_DILATION, PITCH = 16 * (PATCH_PIECES | 1);
constexpr int TAPS = TAP_ROWS * TAP_COLUMNS, BAND_WORDS = BAND_PIECES * IN_PIECE + 8, BANDS_AT = PATCH_ROWS * PITCH;

// Fills COUNT rows of LENGTH elements in shared memory, RUN at a time. `find` gives where a run starts, or -1 for zeros.
template <int COUNT, int LENGTH, int RUN, typename Find>
__device__ inline void fill(unsigned to, unsigned pitch, const ITEM* tensor, Find find) {
    constexpr int RUNS = LENGTH / RUN, TURNS = (COUNT * RUNS + THREADS - 1) / THREADS;
    constexpr int MOST = RUN > 2 ? 8 : 16, BATCH = TURNS < MOST ? TURNS : MOST;  // loads in flight
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < COUNT * RUNS; first += BATCH * THREADS) {
        Vector<ITEM, RUN> runs[BATCH];
        int from[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const unsigned own = first + i * THREADS;
            from[i] = own < COUNT * RUNS ? find(own / RUNS, own % RUNS * RUN) : -1;
            runs[i] = *(const Vector<ITEM, RUN>*)(tensor + max(from[i], 0));  // with no branch, which would wait for it
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const unsigned own = first + i * THREADS;
            if (from[i] < 0) runs[i] = {};
#pragma unroll
            for (int k = 0; k < RUN * (DTYPE == FLOAT32); k++) runs[i].items[k] = round_to_tf32(runs[i].items[k]);
            if (own < COUNT * RUNS) ((Vector<ITEM, RUN>*)(shared_memory + to + own / RUNS * pitch))[own % RUNS] = runs[i];
        }
    }
}

// `rows` and `band` are this lane's addresses for one row of the filter.
__device__ inline void add_filter_row(float (&sums)[COLUMN_TILES][4], unsigned rows, unsigned band) {
    constexpr int TILE_PIECES = 8 / IN_PIECE;
    unsigned b[BAND_PIECES + 2] = {};  // with a piece of zeros at each end
#pragma unroll
    for (int piece = 0; piece < BAND_PIECES; piece++) b[1 + piece] = *(const unsigned*)(shared_memory + band + 4 * IN_PIECE * piece);
#pragma unroll
    for (int piece = 0; piece < (COLUMN_TILES - 1) * TILE_PIECES + BAND_PIECES; piece += 2) {
        unsigned a[4];
        load_matrices(a, rows + 16 * piece);
        const unsigned second_half[4] = {a[2], a[3]};
#pragma unroll
        for (int j = 0; j < COLUMN_TILES; j++) {
            const int met = piece - j * TILE_PIECES;  // the piece of the band that meets this one
            if (met < -1 || met >= BAND_PIECES) continue;
            if (IN_WORD == 2 && met == -1) multiply_half(sums[j], second_half, b[1]);
            else if (IN_WORD == 2 && met == BAND_PIECES - 1) multiply_half(sums[j], a, b[1 + met]);
            else multiply(sums[j], a, b[1 + met], b[2 + met]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) banded_filter(const ITEM* image, const ITEM* filters, EPILOGUE_PARAMETERS) {
    // Neighbouring channels share sectors of memory if they are last, so then they go to neighbouring blocks.
    constexpr int BOXES = ROW_BLOCKS * COLUMN_BLOCKS, PIXEL = CHANNELS_LAST ? CHANNELS : 1;
    const unsigned channel = blockIdx.x / (CHANNELS_LAST ? 1 : BOXES) % CHANNELS, sample = blockIdx.x / BOXES / CHANNELS;
    const unsigned box = blockIdx.x / PIXEL % BOXES, top = box / COLUMN_BLOCKS * ROWS, left = box % COLUMN_BLOCKS * COLUMNS;
    const auto plane = [&](i64 pixels) { return sample * pixels * CHANNELS + channel * (CHANNELS_LAST ? 1 : pixels); };
    image += plane(INPUT_HEIGHT * INPUT_WIDTH);
    await_previous_kernel();
    fill<PATCH_ROWS, IN_PIECE * PATCH_PIECES, READ_AT_ONCE>(0, PITCH, image, [&](unsigned row, unsigned column) -> int {
        const unsigned h = FOLDED ? 0 : top + row - ABOVE, w = (FOLDED ? (top + row) * COLUMNS : left) + column - BEFORE - LEAD;
        return h < INPUT_HEIGHT && w < INPUT_WIDTH ? (h * INPUT_WIDTH + w) * PIXEL : -1;
    });
    fill<TAP_ROWS, IN_WORD * BAND_WORDS, 1>(BANDS_AT, 4 * BAND_WORDS, filters + channel * TAPS, [&](unsigned row, unsigned item) -> int {
        const unsigned reach = item / IN_WORD + item % IN_WORD - 7 - LEAD, tap = row * TAP_COLUMNS + reach / DILATION;
        return reach % DILATION == 0 && reach / DILATION < TAP_COLUMNS ? (FLIPPED ? TAPS - 1 - tap : tap) : -1;
    });
    __syncthreads();

    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const unsigned first_row = warp % ROW_WARPS * 16, first_column = warp / ROW_WARPS * COLUMN_TILES * 8;
    const unsigned rows = (first_row + lane % 16) * PITCH + first_column * sizeof(ITEM) + lane / 16 * 16;
    const unsigned band = BANDS_AT + 4 * (7 + lane % 4 * IN_WORD - lane / 4);
    float sums[COLUMN_TILES][4] = {};
#pragma unroll 2
    for (int row = 0; row < TAP_ROWS; row++) add_filter_row(sums, rows + row * ROW_DILATION * PITCH, band + row * 4 * BAND_WORDS);

    constexpr int RUN = PIXEL == 1 && OUTPUT_WIDTH % 2 == 0 ? 2 : 1;
    const Epilogue epilogue = EPILOGUE;
    const Coefficients<1> coefficients = epilogue.coefficients<1>(sample, channel);
#pragma unroll
    for (int i = 0; i < 2; i++)
#pragma unroll
        for (int j = 0; j < 2 * COLUMN_TILES; j += RUN) {
            const unsigned row = top + first_row + 8 * i + lane / 4, column = first_column + j / 2 * 8 + lane % 4 * 2 + j % 2;
            const unsigned h = FOLDED ? 0 : row, w = (FOLDED ? row * COLUMNS : left) + column;
            if (h >= OUTPUT_HEIGHT || w >= OUTPUT_WIDTH) continue;
            const i64 start = plane(OUTPUT_HEIGHT * OUTPUT_WIDTH);
            const unsigned run = (h * OUTPUT_WIDTH + w) * PIXEL / RUN;
            Vector<float, RUN> values;
#pragma unroll
            for (int k = 0; k < RUN; k++) values.items[k] = sums[j / 2][2 * i + j % 2 + k];
            epilogue.write(values, coefficients, epilogue.elements<RUN>(start, run), start, run);
        }
}
