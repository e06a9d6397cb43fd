// Copies a block's filters, tap by tap. A thread stays with one tap, so that its addresses need no division.
__device__ inline void keep_filters(float* weights, const ITEM* filters) {
    constexpr int THREADS = LANES * SLOTS, TEAM = TAPS < THREADS ? TAPS : THREADS, TEAMS = THREADS / TEAM, OWN = LANES * WIDTH;
    const unsigned team = threadIdx.x / TEAM;
    for (unsigned tap = threadIdx.x % TEAM; tap < TAPS && team < TEAMS; tap += TEAM) {
        const ITEM* from = filters + team * TAPS + tap;
        float* to = weights + tap * (OWN + WIDTH) + team;
#pragma unroll 32
        for (int first = 0; first < OWN; first += TEAMS)
            if (first + TEAMS <= OWN || first + team < OWN) to[first] = load(from, DTYPE, first * TAPS);
    }
}

// A forward pass or, TRANSPOSED, a data gradient. A block takes LANES vectors of channels, and keeps their filters.
// Promising only RESIDENT blocks on an SM lets the compiler spend registers on loads in flight.
extern "C" __global__ void __launch_bounds__(LANES * SLOTS, RESIDENT) depthwise(
    const Items* input, const ITEM* filter, EPILOGUE_PARAMETERS
) {
    __shared__ Floats weights[TAPS][LANES + 1];  // one more, to spread the writes over the banks
    const int lane = threadIdx.x % LANES, first = blockIdx.x % GROUPS * LANES, vector = first + lane;
    await_previous_kernel();
    keep_filters(weights[0][0].items, filter + (i64)first * WIDTH * TAPS);
    const Epilogue epilogue = EPILOGUE;
    const Coefficients<WIDTH> of_channels = epilogue.of_channels<WIDTH>(vector * WIDTH);
    __syncthreads();

#pragma unroll 1
    for (int turn = 0; turn < TURNS; turn++) {
        const unsigned number = (blockIdx.x / GROUPS * TURNS + turn) * SLOTS + threadIdx.x / LANES;
        if (number >= STRIPS) return;
        const Strip strip(number);
        const Coefficients<WIDTH> coefficients = epilogue.in_sample(of_channels, strip.sample, vector * WIDTH);
        Floats sums[LENGTH] = {};
#pragma unroll(ALL_ROWS_AT_ONCE ? TAP_ROWS : 1)
        for (int tap_row = 0; tap_row < TAP_ROWS; tap_row++) {
            const bool live = strip.reads(tap_row);
            if (!live && !ALL_ROWS_AT_ONCE) continue;
            for_each_product(input + vector, strip, tap_row, live, [&](int i, int tap, const Floats& value) {
                add_product(sums[i], value, weights[tap_row * W::TAPS + tap][lane]);
            });
        }
#pragma unroll
        for (int i = 0; i < LENGTH; i++) {
            if (!strip.has(i)) continue;
            const i64 at = (strip.start() + vector + (i64)i * VECTORS) * WIDTH;
            epilogue.write(sums[i], coefficients, epilogue.elements<WIDTH>(at), at);
        }
    }
}
