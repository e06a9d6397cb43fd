// Reads and writes elements by dtype code. No header is used, so NVRTC needs no include path.
typedef long long i64;
typedef unsigned long long u64;
#define NOT_A_NUMBER __int_as_float(0x7fffffff)
#define MINUS_INFINITY __int_as_float(0xff800000)

__device__ inline float from_half(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ inline double load(const void* data, int dtype, i64 at) {
    const unsigned char* bytes = (const unsigned char*)data;
    switch (dtype) {
        case FLOAT16: return from_half(((const unsigned short*)data)[at]);
        case BFLOAT16: return __uint_as_float((unsigned)((const unsigned short*)data)[at] << 16);
        case FLOAT32: return ((const float*)data)[at];
        case INT32: return ((const int*)data)[at];
        case FLOAT64: return ((const double*)data)[at];
        case FLOAT8_E4M3FN:  // as a half with the same exponent bits, whose bias is 8 more
            if ((bytes[at] & 0x7f) == 0x7f) return NOT_A_NUMBER;
            return 256.0f * from_half((bytes[at] & 0x80) << 8 | (bytes[at] & 0x7f) << 7);
        case FLOAT8_E5M2: return from_half(bytes[at] << 8);
        case INT64: return (double)((const i64*)data)[at];
        case INT8: return ((const signed char*)data)[at];
        default: return bytes[at];
    }
}

__device__ inline void store(void* data, int dtype, i64 at, double exact) {
    const float value = exact;
    const unsigned bits = __float_as_uint(value);
    unsigned short half;
    switch (dtype) {
        case FLOAT16:
            asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
            ((unsigned short*)data)[at] = half;
            break;
        case BFLOAT16:  // to nearest, ties to even
            ((unsigned short*)data)[at] = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
            break;
#if __CUDA_ARCH__ >= 890
        case FLOAT8_E4M3FN:
            asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(half) : "f"(value));
            ((unsigned char*)data)[at] = half;
            break;
        case FLOAT8_E5M2:
            asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(half) : "f"(value));
            ((unsigned char*)data)[at] = half;
            break;
#endif
        case FLOAT32: ((float*)data)[at] = value; break;
        case INT32: ((int*)data)[at] = (int)exact; break;
        case INT64: ((i64*)data)[at] = (i64)exact; break;
        case FLOAT64: ((double*)data)[at] = exact; break;
        case BOOL: ((unsigned char*)data)[at] = value > 0; break;
    }
}

template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
    T items[N];
};

// Where vector `number` of a row starts. With its offset counted in elements, the compiler may store it word by word.
template <int N, typename T>
__device__ inline T* vector_at(T* row, unsigned number) { return (T*)((Vector<T, N>*)row + number); }

// A kernel with may_start_early is launched before the previous one has ended, which hides about a microsecond. It must
// call this before it touches memory, and have no __restrict__ pointers, whose loads the compiler may move above it.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");  // the next may start early in turn, and waits likewise
#endif
}
