// The parameters of a kernel that applies an epilogue, in the order of a graph's inputs, each with its comma.
#define IF_0(...)
#define IF_1(...) __VA_ARGS__,
#define JOINED(flag, ...) IF_##flag(__VA_ARGS__)
#define IF(flag, ...) JOINED(flag, __VA_ARGS__)
#define EPILOGUE_PARAMETERS \
    IF(BIAS, const BIAS_ITEM* bias) IF(RESIDUAL, const ITEM* residual) IF(CHANNEL_SCALE, const float* channel_scale) \
    IF(SAMPLE_BIAS, const ITEM* sample_bias)
// A term that is switched off is no parameter, so its name means one of these.
constexpr const BIAS_ITEM* bias = nullptr;
constexpr const ITEM *residual = nullptr, *sample_bias = nullptr;
constexpr const float* channel_scale = nullptr;

__device__ inline float finished(float sum, float scale, float shift, float added) {
    if (CHANNEL_SCALE) sum *= scale;
    if (BIAS || SAMPLE_BIAS) sum += shift;
    if (RESIDUAL && !RESIDUAL_LAST) sum += added;
    sum = ACTIVATION(sum);
    return RESIDUAL_LAST ? sum + added : sum;
}

// Finishes neighbouring elements of a result on their way to memory.
struct Epilogue {
    const void *bias, *residual, *channel_scale, *sample_bias;

    // The values for the channels of COUNT elements, the first of which is at `first`.
    template <typename T, int COUNT, typename U>
    static __device__ Vector<T, COUNT> by_channel(const void* values, U first, bool for_each_sample) {
        if (CHANNEL_STRIDE == 1 && CHANNELS % COUNT == 0)
            return *(const Vector<T, COUNT>*)((const T*)values + first % CHANNELS + for_each_sample * (first / SAMPLE) * CHANNELS);
        Vector<T, COUNT> found;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const U at = first + (CHANNEL_STRIDE % COUNT ? i : 0);
            found.items[i] = ((const T*)values)[at / CHANNEL_STRIDE % CHANNELS + for_each_sample * (at / SAMPLE) * CHANNELS];
        }
        return found;
    }

    template <typename V, typename U>
    __device__ void operator()(V& vector, U position) const {
        const int COUNT = sizeof(V) / sizeof(ITEM);
        Vector<ITEM, COUNT> values, own_biases{}, residuals{};
        Vector<BIAS_ITEM, COUNT> biases{};
        Vector<float, COUNT> scales{};
        memcpy(&values, &vector, sizeof(V));
        if (RESIDUAL) residuals = ((const Vector<ITEM, COUNT>*)residual)[position];
        if (BIAS) biases = by_channel<BIAS_ITEM, COUNT>(bias, position * COUNT, false);
        if (SAMPLE_BIAS) own_biases = by_channel<ITEM, COUNT>(sample_bias, position * COUNT, true);
        if (CHANNEL_SCALE) scales = by_channel<float, COUNT>(channel_scale, position * COUNT, false);
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            float shift = load(biases.items, BIAS_DTYPE, i);
            if (SAMPLE_BIAS) shift += (float)load(own_biases.items, DTYPE, i);
            const float sum = load(values.items, DTYPE, i), added = load(residuals.items, DTYPE, i);
            store(values.items, DTYPE, i, finished(sum, scales.items[i], shift, added));
        }
        memcpy(&vector, &values, sizeof(V));
    }
};
