// What the kernels for a channels-last forward convolution on the tensor cores share.
//
// THREADS threads take a box of outputs and COLUMNS filters. They copy the patch of the image under the box to shared
// memory once, some channels at a time, so that a tap is only another address. Channels move in pieces of 8.
// Their warps divide the rows, the columns, and slices of the channels: SIDE groups, or SPLIT parts of one sum.
constexpr int FILTERS = CHANNELS / GROUPS, TAPS = D::TAPS * H::TAPS * W::TAPS;  // CHANNELS are the result's
constexpr int BOX = N::BOX * D::BOX * H::BOX * W::BOX, PATCH = N::PATCH * D::PATCH * H::PATCH * W::PATCH;
constexpr int COLUMNS = COLUMN_WARPS * COLUMN_TILES * 8, COLUMN_BLOCKS = (FILTERS + COLUMNS - 1) / COLUMNS;
constexpr int SLICES = SIDE * SPLIT, THREADS = 32 * ROW_WARPS * COLUMN_WARPS * SLICES;
constexpr int CHUNK = SPLIT * PIECES * 8, CHUNKS = (INPUT_CHANNELS + CHUNK - 1) / CHUNK;  // of one group's channels
constexpr int AHEAD = CHUNKS <= STAGES ? CHUNKS : STAGES - 1;  // chunks that are on their way
// In bytes. An odd number of pieces from row to row spreads a matrix over all banks.
constexpr int PIXEL_PITCH = 16 * (SLICES * PIECES | 1);
// Filters are dealt to the columns so that a thread ends up with RUN neighbouring ones, and stores them at once.
constexpr int RUN = COLUMN_TILES % 4 == 0 ? 8 : COLUMN_TILES % 2 == 0 ? 4 : 2, RUNS = 2 * COLUMN_TILES / RUN;

typedef float Sums[ROW_TILES][COLUMN_TILES][4];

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

// A thread's place among the THREADS.
struct Thread {
    unsigned number, lane, slice, side, first_row, first_column;
    unsigned rows[ROW_TILES];  // its addresses in the patch, for the first term

    __device__ Thread(unsigned number) : number(number), lane(number % 32) {
        const unsigned warp = number / 32;
        slice = warp / (ROW_WARPS * COLUMN_WARPS), side = SIDE > 1 ? slice : 0;
        first_row = warp % ROW_WARPS * ROW_TILES * 16, first_column = warp / ROW_WARPS % COLUMN_WARPS * COLUMN_TILES * 8;
#pragma unroll
        for (int i = 0; i < ROW_TILES; i++) {
            const unsigned wanted = first_row + 16 * i + lane % 16, row = wanted < BOX ? wanted : 0;
            const unsigned line = row / W::BOX, plane = line / H::BOX;
            rows[i] = in_patch(plane / D::BOX, plane % D::BOX * D::HOP, line % H::BOX * H::HOP, row % W::BOX * W::HOP);
            rows[i] += slice * PIECES * 16;
        }
    }
};

struct Block {
    unsigned number, first_filter, first_group;
    W w;
    H h;
    D d;
    N n;

    __device__ Block(unsigned index)
        : number(index / COLUMN_BLOCKS / (GROUPS / SIDE)), first_filter(index % COLUMN_BLOCKS * COLUMNS),
          first_group(index / COLUMN_BLOCKS % (GROUPS / SIDE) * SIDE), w(number), h(number), d(number), n(number) {}

    __device__ void copy_patch(unsigned thread, const ITEM* image, unsigned to, unsigned first_channel) const {
        constexpr int ACROSS = SLICES * PIECES;
#pragma unroll
        for (int first = 0; first < PATCH * ACROSS; first += THREADS) {
            const unsigned own = first + thread, piece = THREADS % ACROSS ? own % ACROSS : thread % ACROSS;
            if (first + THREADS > PATCH * ACROSS && own >= PATCH * ACROSS) continue;
            unsigned pixel = own / ACROSS, at = first_group * INPUT_CHANNELS + piece * 8, unit = GROUPS * INPUT_CHANNELS;
            bool real = INPUT_CHANNELS % CHUNK == 0 || first_channel + piece * 8 < INPUT_CHANNELS;
            real &= w.input(pixel, at, unit), real &= h.input(pixel, at, unit);
            real &= d.input(pixel, at, unit), real &= n.input(pixel, at, unit);
            start_copy(to + own / ACROSS * PIXEL_PITCH + piece * 16, image + (real ? at + first_channel : 0), real);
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

// A thread's outputs: two rows of each row tile, in RUNS runs. Operands by element are fetched first, while it waits.
// The loops `continue`: with `break`, a long epilogue can stop them unrolling, which puts the sums in local memory.
struct Outputs {
    const Block& block;
    const Thread& thread;
    const Epilogue epilogue;
    unsigned filter, channel;
    Elements<RUN> elements[2 * ROW_TILES][RUNS] = {};

    __device__ bool has_run(int run) const { return FILTERS % COLUMNS == 0 || filter + run * 4 * RUN < FILTERS; }
    __device__ bool locate(int i, unsigned& at) const { return block.locate(thread.first_row + 8 * i + thread.lane / 4, at); }

    __device__ Outputs(const Block& block, const Thread& thread, const Epilogue& epilogue) : block(block), thread(thread), epilogue(epilogue) {
        filter = block.first_filter + thread.first_column + thread.lane % 4 * RUN;
        channel = (block.first_group + thread.side) * FILTERS + filter;
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES * (ELEMENT_OPERANDS > 0); i++) {
            unsigned at;
            if (!locate(i, at) || thread.slice != thread.side) continue;
#pragma unroll
            for (int run = 0; run < RUNS; run++)
                if (has_run(run)) elements[i][run] = epilogue.elements<RUN>((u64)at + channel + run * 4 * RUN);
        }
    }

    __device__ void write(const Sums& sums) const {
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            if (thread.slice != thread.side || !has_run(run)) continue;
            const unsigned first = channel + run * 4 * RUN;
            const Coefficients<RUN> coefficients = epilogue.of_channels<RUN>(first);
#pragma unroll
            for (int i = 0; i < 2 * ROW_TILES; i++) {
                unsigned at;
                if (!locate(i, at)) continue;
                Vector<float, RUN> values;
#pragma unroll
                for (int k = 0; k < RUN; k++) values.items[k] = sums[i / 2][run * RUN / 2 + k / 2][i % 2 * 2 + k % 2];
                epilogue.write(values, epilogue.in_sample(coefficients, at / SAMPLE, first), elements[i][run], (u64)at + first);
            }
        }
    }
};
