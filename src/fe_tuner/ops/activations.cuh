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

// ACTIVATION names one of these, or is empty. Each keeps a NaN, which fmaxf would not.
__device__ inline float relu(float x) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(x) : "f"(x));
    return x;
#else
    return x < 0 ? 0 : x;
#endif
}
__device__ inline float relu6(float x) { return x > 6 ? 6 : relu(x); }
__device__ inline float leaky_relu(float x) { return x < 0 ? x * NEGATIVE_SLOPE : x; }
__device__ inline float sigmoid(float x) { return quick_inverse(1 + quick_exp(-x)); }
__device__ inline float silu(float x) { return x * sigmoid(x); }
__device__ inline float gelu_tanh(float x) { return x * sigmoid(1.59576912f * x * (1 + 0.044715f * x * x)); }
__device__ inline float hardsigmoid(float x) { return relu6(x + 3) * (1.0f / 6); }
__device__ inline float hardswish(float x) { return x * hardsigmoid(x); }
__device__ inline float elu(float x) { return x < 0 ? expm1f(x) : x; }

__device__ inline float mish(float x) {
    const float grown = quick_exp(x), squared = grown * (grown + 2);
    return x > 20 ? x : x * squared * quick_inverse(squared + 2);
}

// The polynomial is a minimax fit to log2 of the normal law's tail, which it gives within 2e-7, in few instructions.
__device__ inline float gelu(float x) {
    const float a = fminf(fabsf(x), 12);
    const float higher = -0.0530955278f + a * (0.0078875388f + a * (-0.000717747161f + a * 2.85097485e-05f));
    const float kept = x * (x > 0 ? 1.f : 0.f);  // NaN for -Inf, as in the definition
    return kept - a * quick_exp2(-0.999999537f + a * (-1.1511296f + a * (-0.459006453f + a * higher)));
}
