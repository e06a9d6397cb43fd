// A thread sums one row of the filter's gradient over one part of the strips. `sum_parts` adds the parts up.
extern "C" __global__ void __launch_bounds__(THREADS) depthwise_wgrad(const Items* image, const Items* dy, Floats* parts) {
    const unsigned thread = blockIdx.x * THREADS + threadIdx.x, part = thread / (VECTORS * TAP_ROWS);
    const int tap_row = thread / LANES % TAP_ROWS, vector = thread / LANES / TAP_ROWS % GROUPS * LANES + thread % LANES;
    await_previous_kernel();
    if (part >= PARTS) return;
    Floats sums[W::TAPS] = {};
#pragma unroll 1
    for (unsigned number = part * TURNS; number < (part + 1) * TURNS && number < STRIPS; number++) {
        const Strip strip(number);
        if (!strip.reads(tap_row)) continue;
        Floats gradients[LENGTH];
#pragma unroll
        for (int i = 0; i < LENGTH; i++) {
            Items items{};
            if (strip.has(i)) items = dy[strip.start() + vector + (i64)i * VECTORS];
            gradients[i] = widened(items);
        }
        for_each_product(image + vector, strip, tap_row, true, [&](int i, int tap, const Floats& value) {
            add_product(sums[tap], value, gradients[i]);
        });
    }
#pragma unroll
    for (int tap = 0; tap < W::TAPS; tap++) parts[((i64)part * TAPS + tap_row * W::TAPS + tap) * VECTORS + vector] = sums[tap];
}
