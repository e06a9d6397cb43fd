// Neighbouring elements of DTYPE, whose bits are ITEMs, to floats and back. Pairs of 16 bits take far fewer instructions.
// Elements that wait in registers should be Packed, or the compiler gives each a register of its own.
template <int COUNT>
struct Packed : Vector<unsigned, COUNT * sizeof(ITEM) / 4> {};
template <>
struct Packed<1> : Vector<ITEM, 1> {};

template <int COUNT>
__device__ inline Vector<float, COUNT> read_floats(const ITEM* from) {
    Vector<float, COUNT> floats;
    if constexpr (sizeof(ITEM) == 2 && COUNT > 1) {
        const Vector<unsigned, COUNT / 2> pairs = *(const Vector<unsigned, COUNT / 2>*)from;
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++) {
            float &low = floats.items[2 * i], &high = floats.items[2 * i + 1];
            if (DTYPE == BFLOAT16) low = __uint_as_float(pairs.items[i] << 16), high = __uint_as_float(pairs.items[i] & 0xffff0000);
            else asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}" : "=f"(low), "=f"(high) : "r"(pairs.items[i]));
        }
    } else {
        const Vector<ITEM, COUNT> items = *(const Vector<ITEM, COUNT>*)from;
#pragma unroll
        for (int i = 0; i < COUNT; i++) floats.items[i] = load(items.items, DTYPE, i);
    }
    return floats;
}

template <int COUNT>
__device__ inline Vector<float, COUNT> read_floats(const float* from) { return *(const Vector<float, COUNT>*)from; }

template <int COUNT>
__device__ inline Vector<float, COUNT> widened(const Packed<COUNT>& packed) { return read_floats<COUNT>((const ITEM*)packed.items); }

template <int COUNT>
__device__ inline void write_floats(ITEM* to, const Vector<float, COUNT>& floats) {
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(ITEM) == 2 && COUNT > 1) {
        Vector<unsigned, COUNT / 2> pairs;
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++) {
            const float low = floats.items[2 * i], high = floats.items[2 * i + 1];
            if (DTYPE == BFLOAT16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pairs.items[i]) : "f"(high), "f"(low));
            else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pairs.items[i]) : "f"(high), "f"(low));
        }
        *(Vector<unsigned, COUNT / 2>*)to = pairs;
        return;
    }
#endif
    Vector<ITEM, COUNT> items;
#pragma unroll
    for (int i = 0; i < COUNT; i++) store(items.items, DTYPE, i, floats.items[i]);
    *(Vector<ITEM, COUNT>*)to = items;
}
