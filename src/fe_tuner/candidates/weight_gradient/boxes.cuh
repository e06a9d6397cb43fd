// A box of outputs, and the patch of inputs under it.
template <int INPUTS_, int TAPS_, int OUTPUTS_, int STRIDE, int PADDING, int DILATION_, int BOX_>
struct Axis {
    static constexpr int INPUTS = INPUTS_, TAPS = TAPS_, OUTPUTS = OUTPUTS_, DILATION = DILATION_, BOX = BOX_;
    static constexpr int HOP = TAPS == 1 ? 1 : STRIDE;  // with one tap, the patch leaves out the pixels between
    static constexpr int PATCH = (BOX - 1) * HOP + (TAPS - 1) * DILATION + 1, BOXES = (OUTPUTS + BOX - 1) / BOX;
    static constexpr bool PADDED = PADDING > 0 || (BOXES * BOX - 1) * STRIDE + (TAPS - 1) * DILATION >= INPUTS;
    unsigned first;  // of the box's outputs

    // Each of these takes its own digit off `number`, and adds its share to `at`, whose next unit is `unit`.
    __device__ Axis(unsigned& number) : first(number % BOXES * BOX) { number /= BOXES; }
    __device__ bool input(unsigned& number, unsigned& at, unsigned& unit) const {
        const unsigned pixel = first * STRIDE - PADDING + number % PATCH * (STRIDE / HOP);
        number /= PATCH, at += pixel * unit, unit *= INPUTS;
        return !PADDED || pixel < INPUTS;
    }
    __device__ bool output(unsigned& number, unsigned& at, unsigned& unit) const {
        const unsigned pixel = first + number % BOX;
        number /= BOX, at += pixel * unit, unit *= OUTPUTS;
        return OUTPUTS % BOX == 0 || pixel < OUTPUTS;
    }
};
typedef Axis<BATCH_AXIS> N;
typedef Axis<DEPTH_AXIS> D;
typedef Axis<HEIGHT_AXIS> H;
typedef Axis<WIDTH_AXIS> W;

// Leaves the total of COUNT slices' sums with the first slice. Each has IN_SLICE threads.
template <int HIGH, int WIDE, int IN_SLICE, int COUNT>
__device__ inline void add_slices(float (&sums)[HIGH][WIDE][4], unsigned slice) {
    constexpr int TILES = HIGH * WIDE;
    Vector<float, 4>* own = (Vector<float, 4>*)shared_memory + threadIdx.x % IN_SLICE;
    __syncthreads();
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
        const float* part = sums[tile / WIDE][tile % WIDE];
        if (slice) own[((slice - 1) * TILES + tile) * IN_SLICE] = {part[0], part[1], part[2], part[3]};
    }
    __syncthreads();
    if (slice) return;
#pragma unroll
    for (int tile = 0; tile < (COUNT - 1) * TILES; tile++) {
        const Vector<float, 4> part = own[tile * IN_SLICE];
#pragma unroll
        for (int k = 0; k < 4; k++) sums[tile % TILES / WIDE][tile % WIDE][k] += part.items[k];
    }
}
