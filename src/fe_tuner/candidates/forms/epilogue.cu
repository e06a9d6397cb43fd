// Finishes neighbouring elements of a result on their way to memory. `first` is the place of the first.
__device__ inline float relu(float x) { return x < 0 ? 0 : x; }  // unlike fmaxf, this keeps a NaN
__device__ inline float relu6(float x) { return x > 6 ? 6 : relu(x); }
__device__ inline float leaky_relu(float x) { return x < 0 ? x * NEGATIVE_SLOPE : x; }
__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
__device__ inline float silu(float x) { return x * sigmoid(x); }
__device__ inline float gelu(float x) { return 0.5f * x * (1 + erff(x * 0.70710678f)); }
__device__ inline float gelu_tanh(float x) { return x * sigmoid(1.59576912f * x * (1 + 0.044715f * x * x)); }

struct Epilogue {
    const void *bias, *residual;

    template <typename V, typename U>
    __device__ void operator()(V& vector, U position) const {
        const int COUNT = sizeof(V) / sizeof(ITEM);
        typedef Vector<ITEM, COUNT> Items;
        const U first = position * COUNT;
        Items values, biases, residuals;
        memcpy(&values, &vector, sizeof(V));
        if (RESIDUAL) residuals = ((const Items*)residual)[position];
        if (BIAS && CHANNEL_STRIDE == 1 && CHANNELS % COUNT == 0) {
            biases = ((const Items*)bias)[position % ((CHANNELS + COUNT - 1) / COUNT)];
        } else if (BIAS) {
#pragma unroll
            for (int i = 0; i < COUNT; i++)
                biases.items[i] = ((const ITEM*)bias)[(first + (CHANNEL_STRIDE % COUNT ? i : 0)) / CHANNEL_STRIDE % CHANNELS];
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            float value = load(values.items, DTYPE, i);
            if (RESIDUAL) value += (float)load(residuals.items, DTYPE, i);
            if (BIAS) value += (float)load(biases.items, DTYPE, i);
            store(values.items, DTYPE, i, ACTIVATION(value));
        }
        memcpy(&vector, &values, sizeof(V));
    }
};
