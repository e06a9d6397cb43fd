// A thread works on WIDTH neighbouring channels, along a strip of LENGTH outputs in one row. Sums are in float32.
typedef Packed<WIDTH> Items;
typedef Vector<float, WIDTH> Floats;
constexpr int VECTORS = CHANNELS / WIDTH, GROUPS = VECTORS / LANES;

template <int INPUTS_, int TAPS_, int OUTPUTS_, int STRIDE, int PADDING, int DILATION>
struct Axis {
    static constexpr int INPUTS = INPUTS_, TAPS = TAPS_, OUTPUTS = OUTPUTS_;
    static __device__ constexpr int reach(int output, int tap) {
        return TRANSPOSED ? output + PADDING - tap * DILATION : output * STRIDE - PADDING + tap * DILATION;
    }
    // A transposed convolution's tap may fall between two inputs.
    static __device__ constexpr bool hits(int output, int tap) { return !TRANSPOSED || reach(output, tap) % STRIDE == 0; }
    static __device__ constexpr int input(int output, int tap) { return reach(output, tap) / (TRANSPOSED ? STRIDE : 1); }
    static __device__ constexpr bool reads(int output, int tap) {
        return hits(output, tap) && (unsigned)input(output, tap) < INPUTS;
    }
};
typedef Axis<DEPTH_AXIS> D;
typedef Axis<HEIGHT_AXIS> H;
typedef Axis<WIDTH_AXIS> W;

constexpr int TAP_ROWS = D::TAPS * H::TAPS, TAPS = TAP_ROWS * W::TAPS;
constexpr int ACROSS = (W::OUTPUTS + LENGTH - 1) / LENGTH;
constexpr unsigned STRIPS = (unsigned)BATCH * D::OUTPUTS * ACROSS * H::OUTPUTS;
// Each strip reads the inputs from FIRST to LAST, counted from an origin that moves on by STEP.
constexpr int FIRST = W::input(0, TRANSPOSED ? W::TAPS - 1 : 0), LAST = W::input(LENGTH - 1, TRANSPOSED ? 0 : W::TAPS - 1);
constexpr int LAST_ORIGIN = (ACROSS - 1) * STEP;

// Strips are numbered down the image, so that neighbours share their inputs in the L1 cache.
struct Strip {
    int sample, depth, row, column;
    __device__ Strip(unsigned number)
        : sample(number / H::OUTPUTS / ACROSS / D::OUTPUTS), depth(number / H::OUTPUTS / ACROSS % D::OUTPUTS),
          row(number % H::OUTPUTS), column(number / H::OUTPUTS % ACROSS) {}
    __device__ bool has(int i) const { return (ACROSS - 1) * LENGTH + i < W::OUTPUTS || column < ACROSS - 1; }
    __device__ i64 start() const {
        return ((((i64)sample * D::OUTPUTS + depth) * H::OUTPUTS + row) * W::OUTPUTS + column * LENGTH) * VECTORS;
    }
    __device__ bool reads(int tap_row) const { return D::reads(depth, tap_row / H::TAPS) && H::reads(row, tap_row % H::TAPS); }
};

// Calls `use(i, tap, input)` for each output of the strip and each tap in a row of the filter. Every input is loaded
// once, or is zero unless `live`. All that depends on `i`, `tap` and `x` is settled when the loops are unrolled.
template <typename Use>
__device__ inline void for_each_product(const Items* input, Strip strip, int tap_row, bool live, Use use) {
    const int depth = D::input(strip.depth, tap_row / H::TAPS), row = H::input(strip.row, tap_row % H::TAPS);
    const int origin = strip.column * STEP;
    input += ((((i64)strip.sample * D::INPUTS + depth) * H::INPUTS + row) * W::INPUTS + origin) * VECTORS;
    Floats values[LAST - FIRST + 1];
#pragma unroll
    for (int x = FIRST; x <= LAST; x++) {
        const bool inside = (x >= 0 || origin + x >= 0) && (LAST_ORIGIN + x < W::INPUTS || origin + x < W::INPUTS);
        Items items{};
        if (live && inside) items = input[(i64)x * VECTORS];
        values[x - FIRST] = widened(items);
    }
#pragma unroll
    for (int i = 0; i < LENGTH; i++)
#pragma unroll
        for (int tap = 0; tap < W::TAPS; tap++) {
            const int x = W::input(i, tap);
            if (W::hits(i, tap) && LAST_ORIGIN + x >= 0 && x < W::INPUTS) use(i, tap, values[x - FIRST]);
        }
}

__device__ inline void add_product(Floats& sum, const Floats& a, const Floats& b) {
#pragma unroll
    for (int c = 0; c < WIDTH; c++) sum.items[c] += a.items[c] * b.items[c];
}
