// A group norm over SAMPLES matrices of ROWS x WIDTH. Channels last, a row is a pixel. Otherwise a matrix is one group.
// A block takes LANES vectors of whole groups, in one of PARTS runs of rows. With one part, one kernel does it all.
// Otherwise one ADDS up each part, and a later one NORMALIZES. Sums are of doubles, so a large mean cancels exactly.
constexpr int UNITS = VECTOR / UNIT;  // a unit of a vector lies in one group
constexpr int SPANS = WIDTH / (LANES * VECTOR), OWN_GROUPS = LANES * VECTOR / GROUP_WIDTH, GROUPS = WIDTH / GROUP_WIDTH;
constexpr int SLOTS = THREADS / LANES, PART_ROWS = (ROWS + PARTS - 1) / PARTS, AT_ONCE = 4;
constexpr int TEAM = THREADS >= 32 * OWN_GROUPS ? 32 : THREADS >= 8 * OWN_GROUPS ? 8 : 1;  // threads for a group
typedef Vector<float, VECTOR> Floats;

struct alignas(16) Sums {
    double values, squares;
};
struct alignas(8) Statistics {
    float mean, inverse_deviation;
};

__device__ inline Statistics statistics_of(Sums sums) {
    constexpr double SHARE = 1.0 / ((double)ROWS * GROUP_WIDTH);
    const double mean = sums.values * SHARE;
    const float variance = sums.squares * SHARE - mean * mean;
    return {(float)mean, 1 / sqrtf(at_least_zero(variance) + EPS)};
}

// The total of `count` terms, for each of LENGTH neighbouring threads. The whole warp must call it.
template <int LENGTH, typename Term>
__device__ inline Sums total_of(int count, Term term) {
    Sums total{};
#pragma unroll 4
    for (int i = threadIdx.x % LENGTH; i < count; i += LENGTH) {
        const Sums sums = term(i);
        total.values += sums.values, total.squares += sums.squares;
    }
#pragma unroll
    for (int gap = LENGTH / 2; gap; gap /= 2) {
        total.values += __shfl_xor_sync(~0u, total.values, gap);
        total.squares += __shfl_xor_sync(~0u, total.squares, gap);
    }
    return total;
}

// Calls `use(group, total)` once for each of the block's groups, with the total of `term(group, i)`.
template <typename Term, typename Use>
__device__ inline void total_by_group(int count, Term term, Use use) {
    for (int first = 0; first < OWN_GROUPS; first += THREADS / TEAM) {
        const int group = first + threadIdx.x / TEAM;
        const Sums total = total_of<TEAM>(group < OWN_GROUPS ? count : 0, [&](int i) { return term(group, i); });
        if (group < OWN_GROUPS && threadIdx.x % TEAM == 0) use(group, total);
    }
}

struct Place {
    unsigned span, part, sample, lane, first_row, end_row;

    __device__ Place(unsigned block) : span(block % SPANS), part(block / SPANS % PARTS), sample(block / SPANS / PARTS) {
        lane = threadIdx.x % LANES, first_row = part * PART_ROWS + threadIdx.x / LANES;
        end_row = (part + 1) * PART_ROWS < ROWS ? (part + 1) * PART_ROWS : ROWS;
        if (threadIdx.x >= SLOTS * LANES) end_row = 0;
    }
    __device__ unsigned column() const { return (span * LANES + lane) * VECTOR; }
    __device__ i64 start() const { return (i64)sample * ROWS * WIDTH + column(); }
    __device__ unsigned first_group() const { return sample * GROUPS + span * OWN_GROUPS; }

    // Calls `use(row, values, ends_batch)` for each of this thread's rows, with a batch of loads in flight.
    template <typename Use>
    __device__ void for_each_row(const ITEM* x, Use use) const {
        for (unsigned row = first_row; row < end_row; row += AT_ONCE * SLOTS) {
            Packed<VECTOR> items[AT_ONCE] = {};
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                if (row + i * SLOTS < end_row) items[i] = *(const Packed<VECTOR>*)(x + start() + (row + i * SLOTS) * WIDTH);
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                if (row + i * SLOTS < end_row) use(row + i * SLOTS, widened(items[i]), i == AT_ONCE - 1);
        }
    }
};

// Calls `use(group, sums)` with the sums of the block's rows.
template <typename Use>
__device__ inline void add_up(const Place& place, const ITEM* x, Use use) {
    __shared__ Sums of_threads[THREADS * UNITS];
    // Floats keep their digits by adding up distances from an origin, which moves to the mean after each batch.
    float origins[UNITS] = {}, values[UNITS] = {}, squares[UNITS] = {};
    int count = 0;
    place.for_each_row(x, [&](unsigned, const Floats& row, bool ends_batch) {
#pragma unroll
        for (int i = 0; i < VECTOR; i++) {
            if (i % UNIT == 0 && !count) origins[i / UNIT] = row.items[i];
            const float distance = row.items[i] - origins[i / UNIT];
            values[i / UNIT] += distance, squares[i / UNIT] += distance * distance;
        }
        count += UNIT;
#pragma unroll
        for (int unit = 0; unit < UNITS; unit++) {
            if (!ends_batch) break;
            const float mean = origins[unit] + values[unit] * quick_inverse(count), step = mean - origins[unit];
            squares[unit] += step * (count * step - 2 * values[unit]);
            values[unit] -= count * step, origins[unit] = mean;
        }
    });
#pragma unroll
    for (int unit = 0; unit < UNITS; unit++) {
        const double origin = origins[unit], sum = values[unit] + count * origin;
        of_threads[threadIdx.x * UNITS + unit] = {sum, squares[unit] + origin * (sum + values[unit])};
    }
    __syncthreads();
    constexpr int IN_GROUP = GROUP_WIDTH / UNIT;
    const auto term = [&](int group, int i) { return of_threads[i / IN_GROUP * LANES * UNITS + group * IN_GROUP + i % IN_GROUP]; };
    total_by_group(SLOTS * IN_GROUP, term, use);
}

__device__ inline void normalize(
    const Place& place, const Statistics* statistics, const ITEM* x, const AFFINE_ITEM* weight, const AFFINE_ITEM* bias, const Epilogue& epilogue
) {
    Floats weights, biases{};
    Statistics own[UNITS];
#pragma unroll
    for (int unit = 0; unit < UNITS; unit++) own[unit] = statistics[(place.lane * VECTOR + unit * UNIT) / GROUP_WIDTH];
    if (AFFINE && CHANNELS_LAST) weights = read_floats<VECTOR>(weight + place.column()), biases = read_floats<VECTOR>(bias + place.column());
    Coefficients<CHANNELS_LAST ? VECTOR : 1> coefficients;
#if CHANNELS_LAST
    coefficients = epilogue.coefficients<VECTOR>(place.sample, place.column());
#endif
    place.for_each_row(x, [&](unsigned row, Floats values, bool) {
#if !CHANNELS_LAST
        const unsigned channel = place.sample % NORM_GROUPS * GROUP_CHANNELS + row / (ROWS / GROUP_CHANNELS);
        coefficients = epilogue.coefficients<1>(place.sample / NORM_GROUPS, channel);
#pragma unroll
        for (int i = 0; i < VECTOR * AFFINE; i++)
            weights.items[i] = read_floats<1>(weight + channel).items[0], biases.items[i] = read_floats<1>(bias + channel).items[0];
#endif
#pragma unroll
        for (int i = 0; i < VECTOR; i++) {
            const float factor = own[i / UNIT].inverse_deviation * (AFFINE ? weights.items[i] : 1);
            values.items[i] = (values.items[i] - own[i / UNIT].mean) * factor + biases.items[i];
        }
        const unsigned number = row * (WIDTH / VECTOR);
        epilogue.write(values, coefficients, epilogue.elements<VECTOR>(place.start(), number), place.start(), number);
    });
}

#if STEP == ADDS
extern "C" __global__ void __launch_bounds__(THREADS) norm_sums(const ITEM* x, Sums* parts) {
    const Place place(blockIdx.x);
    await_previous_kernel();
    add_up(place, x, [&](int group, Sums sums) { parts[(i64)(place.first_group() + group) * PARTS + place.part] = sums; });
}
#elif STEP == MERGES
// A warp for each group.
extern "C" __global__ void norm_statistics(const Sums* parts, Statistics* statistics) {
    await_previous_kernel();
    const Sums total = total_of<32>(PARTS, [&](int part) { return parts[(i64)blockIdx.x * PARTS + part]; });
    if (!threadIdx.x) statistics[blockIdx.x] = statistics_of(total);
}
#else
extern "C" __global__ void __launch_bounds__(THREADS) group_norm(
    const ITEM* x,
#if AFFINE
    const AFFINE_ITEM* weight, const AFFINE_ITEM* bias,
#endif
#if PARTS > 1
    const void* earlier,  // what the kernel before has left
#endif
    EPILOGUE_PARAMETERS
) {
    __shared__ Statistics statistics[OWN_GROUPS];
    const Place place(SAMPLES * SPANS * PARTS - 1 - blockIdx.x);  // backwards, since the last rows are still in the cache
    const auto keep = [&](int group, Sums sums) { statistics[group] = statistics_of(sums); };
    await_previous_kernel();
#if PARTS == 1
    add_up(place, x, keep);
#elif MERGED
    for (int group = threadIdx.x; group < OWN_GROUPS; group += THREADS)
        statistics[group] = ((const Statistics*)earlier)[place.first_group() + group];
#else
    total_by_group(PARTS, [&](int group, int part) { return ((const Sums*)earlier)[(i64)(place.first_group() + group) * PARTS + part]; }, keep);
#endif
    __syncthreads();
#if AFFINE
    normalize(place, statistics, x, weight, bias, EPILOGUE);
#else
    normalize(place, statistics, x, nullptr, nullptr, EPILOGUE);
#endif
}
#endif
