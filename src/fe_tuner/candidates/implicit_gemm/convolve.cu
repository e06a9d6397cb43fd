// A channels-last forward convolution on the tensor cores, with its whole epilogue.
//
// A block takes a box of outputs and COLUMNS filters. It copies the patch of the image under the box to shared memory
// once, some channels at a time, so that a tap is only another address. Channels move in pieces of 8.
// Its warps divide the rows, the columns, and slices of the channels: SIDE groups, or SPLIT parts of one sum.
constexpr int FILTERS = CHANNELS / GROUPS, TAPS = D::TAPS * H::TAPS * W::TAPS;  // CHANNELS are the result's
constexpr int BOX = N::BOX * D::BOX * H::BOX * W::BOX, PATCH = N::PATCH * D::PATCH * H::PATCH * W::PATCH;
constexpr int COLUMNS = COLUMN_WARPS * COLUMN_TILES * 8, COLUMN_BLOCKS = (FILTERS + COLUMNS - 1) / COLUMNS;
constexpr int SLICES = SIDE * SPLIT, THREADS = 32 * ROW_WARPS * COLUMN_WARPS * SLICES;
constexpr int CHUNK = SPLIT * PIECES * 8, CHUNKS = (INPUT_CHANNELS + CHUNK - 1) / CHUNK;  // of one group's channels
// In bytes. An odd number of pieces from row to row spreads a matrix over all banks.
constexpr int PIXEL_PITCH = 16 * (SLICES * PIECES | 1), FILTER_PITCH = 16 * (TAPS * SPLIT * PIECES | 1);
constexpr int FILTERS_AT = PATCH * PIXEL_PITCH, STAGE = FILTERS_AT + SIDE * COLUMNS * FILTER_PITCH;
// Filters are dealt to the columns so that a thread ends up with RUN neighbouring ones, and stores them at once.
constexpr int RUN = COLUMN_TILES % 4 == 0 ? 8 : COLUMN_TILES % 2 == 0 ? 4 : 2, RUNS = 2 * COLUMN_TILES / RUN;

__device__ constexpr unsigned filter_of(unsigned column) {
    return column / (4 * RUN) * (4 * RUN) + column % 8 / 2 * RUN + column % (4 * RUN) / 8 * 2 + column % 2;
}

__device__ constexpr unsigned in_patch(unsigned n, unsigned d, unsigned h, unsigned w) {
    return (((n * D::PATCH + d) * H::PATCH + h) * W::PATCH + w) * PIXEL_PITCH;
}

// A warp's sum runs over terms: each of its pieces at each tap.
__device__ constexpr int term_in_patch(int term) {
    const int tap = term / PIECES, d = tap / W::TAPS / H::TAPS, h = tap / W::TAPS % H::TAPS, w = tap % W::TAPS;
    return in_patch(0, d * D::DILATION, h * H::DILATION, w * W::DILATION) + term % PIECES * 16;
}
__device__ constexpr int term_in_filter(int term) { return (term / PIECES * SPLIT * PIECES + term % PIECES) * 16; }

struct Block {
    unsigned number, first_filter, first_group;
    W w;
    H h;
    D d;
    N n;

    __device__ Block(unsigned index)
        : number(index / COLUMN_BLOCKS / (GROUPS / SIDE)), first_filter(index % COLUMN_BLOCKS * COLUMNS),
          first_group(index / COLUMN_BLOCKS % (GROUPS / SIDE) * SIDE), w(number), h(number), d(number), n(number) {}

    __device__ void copy_patch(const ITEM* image, unsigned stage, unsigned first_channel) const {
        constexpr int ACROSS = SLICES * PIECES;
#pragma unroll
        for (int first = 0; first < PATCH * ACROSS; first += THREADS) {
            const unsigned own = first + threadIdx.x, piece = THREADS % ACROSS ? own % ACROSS : threadIdx.x % ACROSS;
            if (first + THREADS > PATCH * ACROSS && own >= PATCH * ACROSS) break;
            unsigned pixel = own / ACROSS, at = first_group * INPUT_CHANNELS + piece * 8, unit = GROUPS * INPUT_CHANNELS;
            bool real = INPUT_CHANNELS % CHUNK == 0 || first_channel + piece * 8 < INPUT_CHANNELS;
            real &= w.input(pixel, at, unit), real &= h.input(pixel, at, unit);
            real &= d.input(pixel, at, unit), real &= n.input(pixel, at, unit);
            start_copy(stage + own / ACROSS * PIXEL_PITCH + piece * 16, image + (real ? at + first_channel : 0), real);
        }
    }

    __device__ void copy_filters(const ITEM* filters, unsigned stage, unsigned first_channel) const {
        constexpr int ACROSS = TAPS * SPLIT * PIECES;
#pragma unroll
        for (int first = 0; first < SIDE * COLUMNS * ACROSS; first += THREADS) {
            const unsigned own = first + threadIdx.x, row = own / ACROSS, across = own % ACROSS;
            if (first + THREADS > SIDE * COLUMNS * ACROSS && own >= SIDE * COLUMNS * ACROSS) break;
            const unsigned filter = first_filter + filter_of(row % COLUMNS), channel = across % (SPLIT * PIECES) * 8;
            const unsigned tap = ((first_group + row / COLUMNS) * FILTERS + filter) * TAPS + across / (SPLIT * PIECES);
            bool real = FILTERS % COLUMNS == 0 || filter < FILTERS;
            real &= INPUT_CHANNELS % CHUNK == 0 || first_channel + channel < INPUT_CHANNELS;
            const unsigned at = tap * INPUT_CHANNELS + channel + first_channel;
            start_copy(stage + FILTERS_AT + row * FILTER_PITCH + across * 16, filters + (real ? at : 0), real);
        }
    }

    // Where the channels of a row of the box start in the result. False if the row lies outside.
    __device__ bool locate(unsigned row, unsigned& at) const {
        unsigned unit = CHANNELS;
        bool real = BOX == ROW_WARPS * ROW_TILES * 16 || row < BOX;
        at = 0;
        real &= w.output(row, at, unit), real &= h.output(row, at, unit);
        real &= d.output(row, at, unit), real &= n.output(row, at, unit);
        return real;
    }
};

typedef float Sums[ROW_TILES][COLUMN_TILES][4];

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
    const ITEM* image, const ITEM* filters, EPILOGUE_PARAMETERS ITEM* result
) {
    const Block block(blockIdx.x);
    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32, slice = warp / (ROW_WARPS * COLUMN_WARPS);
    const unsigned first_row = warp % ROW_WARPS * ROW_TILES * 16, side = SIDE > 1 ? slice : 0;
    const unsigned first_column = warp / ROW_WARPS % COLUMN_WARPS * COLUMN_TILES * 8;
    unsigned rows[ROW_TILES];
#pragma unroll
    for (int i = 0; i < ROW_TILES; i++) {
        const unsigned wanted = first_row + 16 * i + lane % 16, row = wanted < BOX ? wanted : 0;
        const unsigned line = row / W::BOX, plane = line / H::BOX;
        rows[i] = in_patch(plane / D::BOX, plane % D::BOX * D::HOP, line % H::BOX * H::HOP, row % W::BOX * W::HOP);
        rows[i] += slice * PIECES * 16;
    }
    const unsigned columns = FILTERS_AT + (side * COLUMNS + first_column + lane % 8) * FILTER_PITCH + (slice - side) * PIECES * 16;
    const auto copy_chunk = [&](int chunk) {
        if (chunk < CHUNKS) {
            block.copy_patch(image, chunk % STAGES * STAGE, chunk * CHUNK);
            block.copy_filters(filters, chunk % STAGES * STAGE, chunk * CHUNK);
        }
        end_batch_of_copies();
    };
    constexpr int AHEAD = CHUNKS <= STAGES ? CHUNKS : STAGES - 1;
    await_previous_kernel();
#pragma unroll 1
    for (int chunk = 0; chunk < AHEAD; chunk++) copy_chunk(chunk);

    // This thread's outputs are two rows of each row tile, in RUNS runs. Their residual is fetched while it waits.
    const unsigned own_filter = block.first_filter + first_column + lane % 4 * RUN;
    const unsigned own_channel = (block.first_group + side) * FILTERS + own_filter;
    const auto has_run = [&](int run) { return FILTERS % COLUMNS == 0 || own_filter + run * 4 * RUN < FILTERS; };
    const auto locate = [&](int i, unsigned& at) { return block.locate(first_row + 8 * i + lane / 4, at) && slice == side; };
    Vector<unsigned, RUN / 2> residuals[2 * ROW_TILES][RUNS] = {};
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES * RESIDUAL; i++) {
        unsigned at;
        if (!locate(i, at)) continue;
#pragma unroll
        for (int run = 0; run < RUNS; run++)
            if (has_run(run)) residuals[i][run] = *(const Vector<unsigned, RUN / 2>*)(residual + at + own_channel + run * 4 * RUN);
    }

    Sums sums = {};
#pragma unroll 1
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
        await_batches_but<AHEAD - 1>();
        __syncthreads();
        if (AHEAD < CHUNKS) copy_chunk(chunk + AHEAD);
        else end_batch_of_copies();
        add_chunk(sums, rows, columns, chunk % STAGES * STAGE);
    }
    if (SPLIT > 1) add_slices<ROW_TILES, COLUMN_TILES, THREADS / SLICES, SPLIT>(sums, slice);

#pragma unroll
    for (int run = 0; run < RUNS; run++) {
        if (slice != side || !has_run(run)) break;
        const unsigned channel = own_channel + run * 4 * RUN;
        Vector<float, RUN> scales{}, biases{};
        if (CHANNEL_SCALE) scales = *(const Vector<float, RUN>*)(channel_scale + channel);
        if (BIAS) biases = read_floats<RUN>(bias + channel);
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; i++) {
            unsigned at;
            if (!locate(i, at)) continue;
            Vector<float, RUN> values, own{}, added = read_floats<RUN>((const ITEM*)&residuals[i][run]);
            if (SAMPLE_BIAS) own = read_floats<RUN>(sample_bias + at / SAMPLE * CHANNELS + channel);
#pragma unroll
            for (int k = 0; k < RUN; k++) {
                const float sum = sums[i / 2][run * RUN / 2 + k / 2][i % 2 * 2 + k % 2];
                const float shift = SAMPLE_BIAS ? biases.items[k] + own.items[k] : biases.items[k];
                values.items[k] = finished(sum, scales.items[k], shift, added.items[k]);
            }
            write_floats(result + at + channel, values);
        }
    }
}
