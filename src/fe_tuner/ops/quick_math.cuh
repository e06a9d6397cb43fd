// With no care for denormal numbers, these two are one instruction each.
__device__ inline float quick_exp2(float x) {
#ifdef __CUDA_ARCH__
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
    return x;
#else
    return exp2f(x);
#endif
}
__device__ inline float quick_inverse(float x) {
#ifdef __CUDA_ARCH__
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
    return x;
#else
    return 1 / x;
#endif
}
__device__ inline float quick_exp(float x, float factor = 1) { return quick_exp2(x * (factor * 1.44269504f)); }

// Within two roundings over the whole range, and with no branch.
__device__ inline float quick_quotient(float a, float b) {
#ifdef __CUDA_ARCH__
    asm("div.full.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
    return a;
#else
    return a / b;
#endif
}

// It keeps a NaN, which fmaxf would not.
__device__ inline float at_least_zero(float x) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(x) : "f"(x));
    return x;
#else
    return x < 0 ? 0 : x;
#endif
}

// What the table of pointwise functions uses of Triton's language, where it has no text for CUDA.
namespace tl {
__device__ inline float where(bool condition, float a, float b) { return condition ? a : b; }
__device__ inline float abs(float x) { return fabsf(x); }
__device__ inline float minimum(float a, float b) { return fminf(a, b); }
__device__ inline float exp2(float x) { return quick_exp2(x); }
}
