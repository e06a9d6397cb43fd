// Adds up the parts that products.cu leaves, which lie as its threads held them, and puts each sum in its place.
// LANES threads take neighbouring vectors, and the others of a block other parts.
constexpr int VECTORS = GROUPS * CHUNKS * COLUMN_BLOCKS * ALL_ROW_TILES * COLUMN_TILES * 32, TURNS = SUM_THREADS / LANES;

extern "C" __global__ void __launch_bounds__(SUM_THREADS) weight_gradient_sum(const Vector<float, 4>* parts, ITEM* gradient) {
    __shared__ Vector<float, 4> of_threads[SUM_THREADS];
    const unsigned vector = blockIdx.x * LANES + threadIdx.x % LANES;
    await_previous_kernel();
    Vector<float, 4> sums = {};
#pragma unroll 8
    for (unsigned part = threadIdx.x / LANES; part < PARTS; part += TURNS) {
        const Vector<float, 4> terms = parts[(i64)part * VECTORS + vector];
#pragma unroll
        for (int k = 0; k < 4; k++) sums.items[k] += terms.items[k];
    }
    of_threads[threadIdx.x] = sums;
    __syncthreads();
    for (unsigned k = threadIdx.x / LANES; k < 4; k += TURNS) {
        float sum = 0;
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++) sum += of_threads[turn * LANES + threadIdx.x % LANES].items[k];
        const unsigned lane = vector % 32, tile = vector / 32, share = tile / COLUMN_TILES / ALL_ROW_TILES;
        const unsigned row = tile / COLUMN_TILES % ALL_ROW_TILES * 16 + k / 2 * 8 + lane / 4, tap = row / CHUNK;
        const unsigned shifted = share / COLUMN_BLOCKS % CHUNKS * CHUNK + row % CHUNK, group = share / COLUMN_BLOCKS / CHUNKS;
        const unsigned still = (share % COLUMN_BLOCKS * COLUMN_TILES + tile % COLUMN_TILES) * 8 + lane % 4 * 2 + k % 2;
        // A group here is MERGED of the graph's, whose products with each other are dropped.
        const unsigned filter = SWAPPED ? shifted : still, channel = SWAPPED ? still : shifted;
        if (tap >= TAP_COUNT || shifted >= SHIFTED || still >= STILL || filter / FILTERS != channel / CHANNELS) continue;
        const unsigned own_tap = SWAPPED ? TAP_COUNT - 1 - tap : tap, own_channel = channel % CHANNELS;
        const unsigned within = CHANNELS_LAST ? own_tap * CHANNELS + own_channel : own_channel * TAP_COUNT + own_tap;
        store(gradient, DTYPE, (group * MERGED * FILTERS + filter) * TAP_COUNT * CHANNELS + within, sum);
    }
}
