// Applies the epilogue to each vector of a remap, in the place of storing it.
struct Finish {
    Epilogue epilogue;

    template <typename V, typename U>
    __device__ void operator()(const V& vector, V*, U position) const {
        constexpr int N = sizeof(V) / sizeof(ITEM);
        const U first = position * N;
        Packed<N> sums;
        memcpy(&sums, &vector, sizeof(V));
        const Elements<N> elements = epilogue.elements<N>(first);
        if constexpr (CHANNEL_STRIDE == 1 && CHANNELS % N == 0) {
            epilogue.write(widened(sums), epilogue.coefficients<N>(first / SAMPLE, first % CHANNELS), elements, first);
        } else {
            constexpr int M = CHANNEL_STRIDE % N ? N : 1;  // whether the vector may cross into another channel
            Coefficients<M> coefficients = {};
#pragma unroll
            for (int i = 0; i < M; i++) {
                const Coefficients<1> own = epilogue.coefficients<1>((first + i) / SAMPLE, (first + i) / CHANNEL_STRIDE % CHANNELS);
#pragma unroll
                for (int j = 0; j < OPERAND_COUNT; j++) coefficients.of[j].items[i] = own.of[j].items[0];
            }
            epilogue.write(widened(sums), coefficients, elements, first);
        }
    }
};
