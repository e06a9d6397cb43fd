// From PARTS x TAPS x CHANNELS to CHANNELS x TAPS, in a fixed order. SLICES threads share each sum.
extern "C" __global__ void __launch_bounds__(THREADS) sum_parts(const float* parts, void* dw) {
    constexpr int COLUMNS = THREADS / SLICES;
    __shared__ float sums[THREADS];
    const unsigned at = blockIdx.x * COLUMNS + threadIdx.x % COLUMNS, slice = threadIdx.x / COLUMNS;
    const bool inside = at < TAPS * CHANNELS;
    await_previous_kernel();
    float sum = 0;
#pragma unroll 8
    for (unsigned part = slice; inside && part < PARTS; part += SLICES) sum += parts[(i64)part * TAPS * CHANNELS + at];
    for (unsigned half = SLICES / 2; half; half /= 2) {
        if (slice >= half && slice < 2 * half) sums[threadIdx.x] = sum;
        __syncthreads();
        if (slice < half) sum += sums[threadIdx.x + half * COLUMNS];
    }
    if (inside && !slice) store(dw, DTYPE, at % CHANNELS * TAPS + at / CHANNELS, sum);
}
