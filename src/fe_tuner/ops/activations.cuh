// With no care for denormal numbers, these two are one instruction each.
__device__ inline float quick_exp(float x, float factor = 1) {
#ifdef __CUDA_ARCH__
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * (factor * 1.44269504f)));
    return x;
#else
    return expf(x * factor);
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

// ACTIVATION names one of these, or is empty. Each keeps a NaN, which fmaxf would not.
__device__ inline float relu(float x) { return x < 0 ? 0 : x; }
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

// By formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7 of erf, at half the instructions of erff.
__device__ inline float gelu(float x) {
    const float t = quick_inverse(1 + 0.231641888f * fabsf(x));
    const float series = t * (0.127414796f + t * (-0.142248368f + t * (0.710706871f + t * (-0.726576014f + t * 0.530702715f))));
    const float tail = series * quick_exp(-0.5f * x * x);
    return x * (x < 0 ? tail : 1 - tail);
}
