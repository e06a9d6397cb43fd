// A forward pass or, TRANSPOSED, a data gradient. A block takes LANES vectors of channels, and keeps their filters.
// Promising few blocks on an SM lets the compiler spend registers on loads in flight.
extern "C" __global__ void __launch_bounds__(LANES * SLOTS, ALL_ROWS_AT_ONCE ? 2 : 0) depthwise(
    const Items* input, const ITEM* filter,
#if BIAS
    const Items* bias,
#endif
#if RESIDUAL
    const Items* residual,
#endif
    Items* output
) {
    __shared__ Floats weights[TAPS][LANES + 1];  // one more, to spread the writes over the banks
    const int lane = threadIdx.x % LANES, first = blockIdx.x % GROUPS * LANES, vector = first + lane;
    await_previous_kernel();
#pragma unroll 16
    for (unsigned at = threadIdx.x; at < LANES * WIDTH * TAPS; at += LANES * SLOTS)
        weights[at % TAPS][at / TAPS / WIDTH].items[at / TAPS % WIDTH] = load(filter, DTYPE, (i64)first * WIDTH * TAPS + at);
#if BIAS
    const Floats start = widened(bias[vector]);
#else
    const Floats start{};
#endif
    __syncthreads();

#pragma unroll 1
    for (int turn = 0; turn < TURNS; turn++) {
        const unsigned number = (blockIdx.x / GROUPS * TURNS + turn) * SLOTS + threadIdx.x / LANES;
        if (number >= STRIPS) return;
        const Strip strip(number);
        Floats sums[LENGTH];
#pragma unroll
        for (int i = 0; i < LENGTH; i++) sums[i] = start;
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
            if (!strip.has(i)) break;
            const i64 at = strip.start() + vector + (i64)i * VECTORS;
#if RESIDUAL
            const Floats added = widened(residual[at]);
#pragma unroll
            for (int c = 0; c < WIDTH; c++) sums[i].items[c] += added.items[c];
#endif
#pragma unroll
            for (int c = 0; c < WIDTH; c++) sums[i].items[c] = ACTIVATION(sums[i].items[c]);
            output[at] = narrowed(sums[i]);
        }
    }
}
