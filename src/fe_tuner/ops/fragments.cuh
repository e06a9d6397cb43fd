// Operands of the tensor cores in any DTYPE. float32 is rounded to TF32; if EXACT, what that loses is multiplied too.
template <int COUNT>
struct Fragment {
    unsigned high[COUNT], low[COUNT];

    __device__ void set(int i, unsigned bits) {
        high[i] = DTYPE == FLOAT32 ? round_to_tf32(bits) : bits;
        low[i] = __float_as_uint(__uint_as_float(bits) - __uint_as_float(high[i]));
    }
};
typedef Fragment<4> Left;   // 16 rows of 32 bytes
typedef Fragment<2> Right;  // 8 columns of 32 bytes

__device__ inline Left left_of(const unsigned (&bits)[4]) {
    Left left;
#pragma unroll
    for (int i = 0; i < 4; i++) left.set(i, bits[i]);
    return left;
}

__device__ inline Right right_of(unsigned first, unsigned second) {
    Right right;
    right.set(0, first), right.set(1, second);
    return right;
}

__device__ inline void multiply(float (&sums)[4], const Left& a, const Right& b) {
    if (!EXACT) return multiply(sums, a.high, b.high[0], b.high[1]);
    float fresh[4] = {};  // tensor cores round towards zero, which would shrink a long sum
    multiply(fresh, a.low, b.high[0], b.high[1]);
    multiply(fresh, a.high, b.low[0], b.low[1]);
    multiply(fresh, a.high, b.high[0], b.high[1]);
#pragma unroll
    for (int i = 0; i < 4; i++) sums[i] += fresh[i];
}

__device__ inline unsigned shared_word(unsigned at) { return *(const unsigned*)(shared_memory + at); }

// Two numbers as the 16-bit DTYPE.
__device__ inline unsigned packed_pair(float low, float high) {
    unsigned bits;
    write_floats((ITEM*)&bits, Vector<float, 2>{low, high});
    return bits;
}
