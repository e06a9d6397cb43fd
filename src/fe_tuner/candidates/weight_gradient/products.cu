// A convolution's weight gradient on the tensor cores, in either layout and with any number of channels.
//
// One tensor is SHIFTED by each tap, and multiplied with the STILL one, pixel by pixel. A block takes CHUNK channels of
// the first, COLUMNS of the second, and every PARTS-th box of pixels. In shared memory both are channels last.
// The result's rows are the taps and the chunk's channels. Warps divide those rows, and SLICES of a box's pixels.
constexpr int TAPS = D::TAPS * H::TAPS * W::TAPS, THREADS = 32 * ROW_WARPS * SLICES, COLUMNS = 8 * COLUMN_TILES;
constexpr int BOX = N::BOX * D::BOX * H::BOX * W::BOX, PATCH = N::PATCH * D::PATCH * H::PATCH * W::PATCH;
constexpr int BOXES = N::BOXES * D::BOXES * H::BOXES * W::BOXES, PIXELS = (BOX + 15) / 16 * 16;
constexpr int IN_PIECE = 16 / sizeof(ITEM), DEPTH = 2 * IN_PIECE;  // pixels in one product
// In bytes. An odd number of pieces from pixel to pixel spreads a matrix over all banks.
constexpr int PATCH_PITCH = CHUNK < IN_PIECE ? CHUNK * sizeof(ITEM) : 16 * (CHUNK / IN_PIECE | 1);
constexpr int STILL_PITCH = 16 * (COLUMNS / IN_PIECE | 1), STILL_AT = (PATCH * PATCH_PITCH + 15) / 16 * 16;
constexpr int STAGE = STILL_AT + PIXELS * STILL_PITCH, PLACES_AT = STAGES * STAGE;

__device__ inline unsigned in_patch(unsigned n, unsigned d, unsigned h, unsigned w) {
    return (((n * D::PATCH + d) * H::PATCH + h) * W::PATCH + w) * PATCH_PITCH;
}

__device__ inline unsigned place_of_pixel(unsigned pixel) {
    const unsigned line = pixel / W::BOX, plane = line / H::BOX;
    return pixel < BOX ? in_patch(plane / D::BOX, plane % D::BOX * D::HOP, line % H::BOX * H::HOP, pixel % W::BOX * W::HOP) : 0;
}

__device__ inline unsigned place_of_row(unsigned row) {
    const unsigned tap = row < TAPS * CHUNK ? row / CHUNK : 0, d = tap / W::TAPS / H::TAPS, h = tap / W::TAPS % H::TAPS;
    return in_patch(0, d * D::DILATION, h * H::DILATION, tap % W::TAPS * W::DILATION) + row % CHUNK * sizeof(ITEM);
}

// Copies WIDTH channels of COUNT pixels, from channel `first` of a group that has IN_GROUP. The rest are zeros.
// `locate` gives where a pixel's channels start, and whether it lies inside. PLANE is a channel's size.
template <int COUNT, int WIDTH, int PITCH, int IN_GROUP, int PLANE, typename Locate>
__device__ inline void copy(unsigned to, const ITEM* tensor, unsigned group, unsigned first, Locate locate) {
    constexpr int RUN = WIDTH < IN_PIECE ? WIDTH : IN_PIECE, PIECES = WIDTH / RUN, STRIDE = CHANNELS_LAST ? 1 : PLANE;
    constexpr bool WHOLE = CHANNELS_LAST && IN_GROUP % IN_PIECE == 0, DIRECT = WHOLE && sizeof(ITEM) == 2;
    constexpr int TURNS = (COUNT * PIECES + THREADS - 1) / THREADS, MOST = DIRECT ? TURNS : 32 / IN_PIECE;
    constexpr int BATCH = TURNS < MOST ? TURNS : MOST;  // of pieces in flight
    tensor += (group * IN_GROUP + first) * STRIDE;
#pragma unroll 1
    for (int turn = 0; turn < TURNS; turn += BATCH) {
        Vector<ITEM, IN_PIECE> pieces[BATCH] = {};
        unsigned targets[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const unsigned own = (turn + i) * THREADS + threadIdx.x;
            const unsigned pixel = CHANNELS_LAST ? own / PIECES : own % COUNT, channel = (CHANNELS_LAST ? own % PIECES : own / COUNT) * RUN;
            unsigned at;
            const bool mine = own < COUNT * PIECES, real = locate(pixel, at) && mine && first + channel < IN_GROUP;
            const ITEM* from = tensor + (real ? at + channel * STRIDE : 0);
            targets[i] = to + pixel * PITCH + channel * sizeof(ITEM);
            if (DIRECT && mine) start_copy(targets[i], from, real);
            if (WHOLE && !DIRECT && real) pieces[i] = *(const Vector<ITEM, IN_PIECE>*)from;
#pragma unroll
            for (int k = 0; k < RUN * !WHOLE; k++)
                if (real && (IN_GROUP % RUN == 0 || first + channel + k < IN_GROUP)) pieces[i].items[k] = from[k * STRIDE];
        }
#pragma unroll
        for (int i = 0; i < BATCH * !DIRECT; i++) {
            if ((turn + i) * THREADS + threadIdx.x >= COUNT * PIECES) break;
#pragma unroll
            for (int k = 0; k < RUN * (DTYPE == FLOAT32); k++) pieces[i].items[k] = round_to_tf32(pieces[i].items[k]);
            if (RUN == IN_PIECE) *(Vector<ITEM, IN_PIECE>*)(shared_memory + targets[i]) = pieces[i];
#pragma unroll
            for (int k = 0; k < RUN * (RUN < IN_PIECE); k++) ((ITEM*)(shared_memory + targets[i]))[k] = pieces[i].items[k];
        }
    }
}

struct Box {
    W w;
    H h;
    D d;
    N n;

    __device__ Box(unsigned number) : w(number), h(number), d(number), n(number) {}

    __device__ bool locate_shifted(unsigned pixel, unsigned& at) const {
        unsigned unit = CHANNELS_LAST ? GROUPS * SHIFTED : 1;
        at = 0;
        bool real = w.input(pixel, at, unit);
        real &= h.input(pixel, at, unit), real &= d.input(pixel, at, unit);
        unit *= CHANNELS_LAST ? 1 : GROUPS * SHIFTED;
        return n.input(pixel, at, unit) && real;
    }

    __device__ bool locate_still(unsigned pixel, unsigned& at) const {
        unsigned unit = CHANNELS_LAST ? GROUPS * STILL : 1;
        bool real = BOX == PIXELS || pixel < BOX;
        at = 0;
        real &= w.output(pixel, at, unit), real &= h.output(pixel, at, unit), real &= d.output(pixel, at, unit);
        unit *= CHANNELS_LAST ? 1 : GROUPS * STILL;
        return n.output(pixel, at, unit) && real;
    }
};

typedef float Sums[ROW_TILES][COLUMN_TILES][4];

__device__ inline unsigned word(unsigned at) { return *(const unsigned*)(shared_memory + at); }

// Adds DEPTH pixels from `first` on. `rows` are this lane's places in the patch.
__device__ inline void add_pixels(Sums& sums, const unsigned (&rows)[ROW_TILES][2], unsigned stage, unsigned first) {
    const unsigned lane = threadIdx.x % 32;
    unsigned a[ROW_TILES][4], b[4];
    if constexpr (DTYPE == FLOAT32) {
        const unsigned pixel = first + lane % 4 * 2;
        const Vector<unsigned, 2> places = *(const Vector<unsigned, 2>*)(shared_memory + PLACES_AT + 4 * pixel);
#pragma unroll
        for (int i = 0; i < 4 * ROW_TILES; i++) a[i / 4][i % 4] = word(stage + places.items[i % 4 / 2] + rows[i / 4][i % 2]);
#pragma unroll
        for (int j = 0; j < COLUMN_TILES; j++) {
            const unsigned at = stage + STILL_AT + pixel * STILL_PITCH + (8 * j + lane / 4) * 4;
            b[0] = word(at), b[1] = word(at + STILL_PITCH);
#pragma unroll
            for (int i = 0; i < ROW_TILES; i++) multiply(sums[i][j], a[i], b[0], b[1]);
        }
    } else {
        const unsigned place = word(PLACES_AT + 4 * (first + lane / 16 * 8 + lane % 8));
#pragma unroll
        for (int i = 0; i < ROW_TILES; i++) load_transposed(a[i], stage + place + rows[i][0]);
#pragma unroll
        for (int j = 0; j < COLUMN_TILES; j++) {
            const unsigned tile = j + (j + 1 < COLUMN_TILES ? lane / 16 : 0);
            if (j % 2 == 0) load_transposed(b, stage + STILL_AT + (first + lane % 16) * STILL_PITCH + 16 * tile);
#pragma unroll
            for (int i = 0; i < ROW_TILES; i++) multiply(sums[i][j], a[i], b[j % 2 * 2], b[j % 2 * 2 + 1]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) weight_gradient_parts(const ITEM* shifted, const ITEM* still, Vector<float, 4>* parts) {
    constexpr int SHARES = GROUPS * CHUNKS * COLUMN_BLOCKS;
    const unsigned share = blockIdx.x % SHARES, part = blockIdx.x / SHARES, group = share / COLUMN_BLOCKS / CHUNKS;
    const unsigned lane = threadIdx.x % 32, first_tile = threadIdx.x / 32 % ROW_WARPS * ROW_TILES, slice = threadIdx.x / 32 / ROW_WARPS;
    const auto copy_box = [&](unsigned number, unsigned stage) {
        const Box box(number);
        copy<PATCH, CHUNK, PATCH_PITCH, SHIFTED, D::INPUTS * H::INPUTS * W::INPUTS>(
            stage, shifted, group, share / COLUMN_BLOCKS % CHUNKS * CHUNK, [&](unsigned pixel, unsigned& at) { return box.locate_shifted(pixel, at); });
        copy<PIXELS, COLUMNS, STILL_PITCH, STILL, D::OUTPUTS * H::OUTPUTS * W::OUTPUTS>(
            stage + STILL_AT, still, group, share % COLUMN_BLOCKS * COLUMNS, [&](unsigned pixel, unsigned& at) { return box.locate_still(pixel, at); });
        end_batch_of_copies();
    };
    for (unsigned pixel = threadIdx.x; pixel < PIXELS; pixel += THREADS) ((unsigned*)(shared_memory + PLACES_AT))[pixel] = place_of_pixel(pixel);
    unsigned rows[ROW_TILES][2];
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; i++)
        rows[i / 2][i % 2] = place_of_row(16 * (first_tile + i / 2) + (DTYPE == FLOAT32 ? i % 2 * 8 + lane / 4 : lane / 8 % 2 * 8));
    await_previous_kernel();

    Sums sums = {};
    if (STAGES > 1) copy_box(part, 0);
#pragma unroll 1
    for (unsigned number = part, stage = 0; number < BOXES; number += PARTS, stage = (STAGES - 1) * STAGE - stage) {
        if (STAGES == 1) __syncthreads(), copy_box(number, 0);
        await_batches_but<0>();
        __syncthreads();
        if (STAGES > 1 && number + PARTS < BOXES) copy_box(number + PARTS, STAGE - stage);
#pragma unroll 2
        for (unsigned first = slice * DEPTH; first < PIXELS; first += SLICES * DEPTH) add_pixels(sums, rows, stage, first);
    }
    if (SLICES > 1) add_slices<ROW_TILES, COLUMN_TILES, THREADS / SLICES, SLICES>(sums, slice);
    if (slice) return;
    parts += ((i64)blockIdx.x * ALL_ROW_TILES + first_tile) * COLUMN_TILES * 32 + lane;
#pragma unroll
    for (int tile = 0; tile < ROW_TILES * COLUMN_TILES; tile++) {
        const float* own = sums[tile / COLUMN_TILES][tile % COLUMN_TILES];
        if (first_tile + tile / COLUMN_TILES < ALL_ROW_TILES) parts[32 * tile] = {own[0], own[1], own[2], own[3]};
    }
}
