// The convolution by Hopper's warpgroups. Filters lie tap by tap, in swizzled rows of one chunk's channels.
//
// With one team, a block takes one box, and a chunk's filters come with its patch. With several, the block keeps all
// its filters, and each team takes box after box. While one team copies or writes, another multiplies.
constexpr bool KEEPS_FILTERS = TEAMS > 1;
constexpr int TAP_ROW = 16 * PIECES, FILTER_STAGE = TAPS * COLUMNS * TAP_ROW, PATCH_STAGE = PATCH * PIXEL_PITCH;
constexpr int FILTER_STAGES = KEEPS_FILTERS ? CHUNKS : STAGES, STEPS = TAPS * PIECES / 2;
constexpr unsigned WORK = (unsigned)N::BOXES * D::BOXES * H::BOXES * W::BOXES * COLUMN_BLOCKS * GROUPS;

__device__ inline void copy_filters(const Block& block, unsigned thread, const ITEM* filters, int chunk) {
    const unsigned channel = chunk * CHUNK + thread % PIECES * 8;
    const unsigned to = chunk % FILTER_STAGES * FILTER_STAGE + 16 * (thread ^ thread / 8 % PIECES);
#pragma unroll
    for (int first = 0; first < COLUMNS * PIECES; first += THREADS) {
        if (first + THREADS > COLUMNS * PIECES && first + thread >= COLUMNS * PIECES) continue;
        const unsigned filter = block.first_filter + filter_of(first / PIECES + thread / PIECES);
        const bool real = (FILTERS % COLUMNS == 0 || filter < FILTERS) && (INPUT_CHANNELS % CHUNK == 0 || channel < INPUT_CHANNELS);
        const ITEM* from = filters + (real ? (block.first_group * FILTERS + filter) * TAPS * INPUT_CHANNELS + channel : 0);
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++) start_copy(to + tap * COLUMNS * TAP_ROW + 16 * first, from + tap * INPUT_CHANNELS, real);
    }
}

// A step is two terms. The rows for AT_ONCE steps are loaded while the steps before them multiply.
__device__ inline void add_chunk(Sums& sums, const Thread& thread, unsigned patch, unsigned columns) {
    pin(sums);
#pragma unroll
    for (int first = 0; first < STEPS; first += AT_ONCE) {
        unsigned a[AT_ONCE * ROW_TILES][4];
#pragma unroll
        for (int i = 0; i < AT_ONCE * ROW_TILES; i++) {
            const int step = first + i / ROW_TILES;
            if (step < STEPS) load_matrices(a[i], patch + thread.rows[i % ROW_TILES] + thread.lane / 16 * 16 + term_in_patch(2 * step));
        }
        begin_batch_of_products();
#pragma unroll
        for (int i = 0; i < AT_ONCE * ROW_TILES; i++) {
            const int step = first + i / ROW_TILES, tap = 2 * step / PIECES;
            if (step < STEPS) start_product<TAP_ROW>(sums[i % ROW_TILES], a[i], columns + tap * COLUMNS * TAP_ROW + 2 * step % PIECES * 16);
        }
        end_batch_of_products();
        await_products_but<1>();
    }
    await_products_but<0>();
    pin(sums);
}

extern "C" __global__ void __launch_bounds__(TEAMS * THREADS, RESIDENT) warpgroup_gemm(
    const ITEM* image, const ITEM* filters, EPILOGUE_PARAMETERS
) {
    const Thread thread(threadIdx.x % THREADS);
    const unsigned team = threadIdx.x / THREADS, patches = FILTER_STAGES * FILTER_STAGE + team * STAGES * PATCH_STAGE;
    const auto copy_chunk = [&](const Block& block, int chunk) {
        if (chunk < CHUNKS) {
            block.copy_patch(thread.number, image, patches + chunk % STAGES * PATCH_STAGE, chunk * CHUNK);
            if (!KEEPS_FILTERS) copy_filters(block, thread.number, filters, chunk);
        }
        end_batch_of_copies();
    };
    const auto copy_first_chunks = [&](unsigned index) {
#pragma unroll 1
        for (int chunk = 0; chunk < AHEAD; chunk++) copy_chunk(Block(index), index < WORK ? chunk : CHUNKS);
    };
    // The number of blocks is a multiple of the number of sets of filters, so a block's boxes all want the same set.
    unsigned index = blockIdx.x + team * gridDim.x;
    await_previous_kernel();
    if (KEEPS_FILTERS) {
        for (int chunk = team; chunk < CHUNKS; chunk += TEAMS) copy_filters(Block(blockIdx.x), thread.number, filters, chunk);
        end_batch_of_copies();
    }
    copy_first_chunks(index);
    if (KEEPS_FILTERS) {
        await_batches_but<AHEAD>();
        show_copies_to_products();
        __syncthreads();
    }

#pragma unroll 1
    while (index < WORK) {
        const Block block(index);
        const Outputs outputs(block, thread, EPILOGUE);
        Sums sums = {};
#pragma unroll 1
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            await_batches_but<AHEAD - 1>();
            if (!KEEPS_FILTERS) show_copies_to_products();
            await_team<THREADS>(team);
            if (AHEAD < CHUNKS) copy_chunk(block, chunk + AHEAD);
            else end_batch_of_copies();
            const unsigned columns = chunk % FILTER_STAGES * FILTER_STAGE;
            add_chunk(sums, thread, patches + chunk % STAGES * PATCH_STAGE, columns);
        }
        index = KEEPS_FILTERS ? index + TEAMS * gridDim.x : WORK;
        if (KEEPS_FILTERS) {
            await_team<THREADS>(team);
            copy_first_chunks(index);
        }
        outputs.write(sums);
    }
}
