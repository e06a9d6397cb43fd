// Reads an epilogue's operands and writes its outputs, for N neighbouring elements at a time.
// `compute`, and a bit for each operand in BY_CHANNEL, BY_SAMPLE, BY_ELEMENT and IN_FLOAT32, come from its expression.

// The operands that are not by element. With N = 1, they serve any number of elements.
template <int N>
struct Coefficients {
    Vector<float, N> of[OPERAND_COUNT ? OPERAND_COUNT : 1];
};
// The others, as bits, since a kernel may hold many while it waits.
template <int N>
struct Elements {
    Packed<N> of[ELEMENT_OPERANDS ? ELEMENT_OPERANDS : 1];
};

struct Epilogue {
    void* tensors[OPERAND_COUNT + OUTPUT_COUNT];

    template <int N>
    __device__ Vector<float, N> read(int operand, unsigned at) const {
        if (IN_FLOAT32 >> operand & 1) return read_floats<N>((const float*)tensors[operand] + at);
        return read_floats<N>((const ITEM*)tensors[operand] + at);
    }

    // Those that are the same in every sample, for N channels.
    template <int N>
    __device__ Coefficients<N> of_channels(unsigned channel) const {
        Coefficients<N> found = {};
#pragma unroll
        for (int j = 0; j < OPERAND_COUNT; j++) {
            if (BY_CHANNEL >> j & 1) found.of[j] = read<N>(j, channel);
            if ((BY_CHANNEL | BY_SAMPLE | BY_ELEMENT) >> j & 1) continue;
#pragma unroll
            for (int i = 0; i < N; i++) found.of[j].items[i] = *(const float*)tensors[j];
        }
        return found;
    }

    // All of them, given the first kind.
    template <int N>
    __device__ Coefficients<N> in_sample(Coefficients<N> found, unsigned sample, unsigned channel) const {
#pragma unroll
        for (int j = 0; j < OPERAND_COUNT; j++)
            if (BY_SAMPLE >> j & 1) found.of[j] = read<N>(j, sample * CHANNELS + channel);
        return found;
    }

    template <int N>
    __device__ Coefficients<N> coefficients(unsigned sample, unsigned channel) const {
        return in_sample(of_channels<N>(channel), sample, channel);
    }

    // Here and in `write`, the elements are vector `number` from `start` on.
    template <int N, typename I>
    __device__ Elements<N> elements(I start, unsigned number = 0) const {
        Elements<N> found = {};
#pragma unroll
        for (int j = 0, e = 0; j < OPERAND_COUNT; j++)
            if (BY_ELEMENT >> j & 1) found.of[e++] = *(const Packed<N>*)vector_at<N>((const ITEM*)tensors[j] + start, number);
        return found;
    }

    template <int N, int M, typename I>
    __device__ void write(const Vector<float, N>& y, const Coefficients<M>& coefficients, const Elements<N>& elements, I start, unsigned number = 0) const {
        Vector<float, N> wide[OPERAND_COUNT + 1] = {}, results[OUTPUT_COUNT];
#pragma unroll
        for (int j = 0, e = 0; j < OPERAND_COUNT; j++)
            if (BY_ELEMENT >> j & 1) wide[j] = widened(elements.of[e++]);
#pragma unroll
        for (int i = 0; i < N; i++) {
            float operands[OPERAND_COUNT + 1], outputs[OUTPUT_COUNT];
#pragma unroll
            for (int j = 0; j < OPERAND_COUNT; j++) operands[j] = BY_ELEMENT >> j & 1 ? wide[j].items[i] : coefficients.of[j].items[i % M];
            compute(y.items[i], operands, outputs);
#pragma unroll
            for (int j = 0; j < OUTPUT_COUNT; j++) results[j].items[i] = outputs[j];
        }
#pragma unroll
        for (int j = 0; j < OUTPUT_COUNT; j++) write_floats(vector_at<N>((ITEM*)tensors[OPERAND_COUNT + j] + start, number), results[j]);
    }
};
