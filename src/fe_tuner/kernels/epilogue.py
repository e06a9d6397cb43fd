"""A product's epilogue, in float32. Every activation keeps a NaN."""

import triton
import triton.language as tl


@triton.jit
def _clipped(x: tl.tensor, most: tl.constexpr) -> tl.tensor:
    return tl.where(x < 0, 0.0, tl.where(x > most, most, x))


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < 0.02, x - x * x * x / 3, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def activated(x: tl.tensor, NAME: tl.constexpr, NEGATIVE_SLOPE: tl.constexpr) -> tl.tensor:
    if NAME == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif NAME == "relu6":
        x = _clipped(x, 6.0)
    elif NAME == "leaky_relu":
        x = tl.where(x < 0, x * NEGATIVE_SLOPE, x)
    elif NAME == "elu":
        x = tl.where(x < 0, tl.where(x > -0.01, x + x * x * (0.5 + x / 6), tl.exp(x) - 1), x)
    elif NAME == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.70710678))
    elif NAME == "gelu_tanh":
        x = x * tl.sigmoid(1.59576912 * x * (1 + 0.044715 * x * x))
    elif NAME == "silu":
        x = x * tl.sigmoid(x)
    elif NAME == "mish":
        squared = tl.exp(x) * (tl.exp(x) + 2)
        x = tl.where(x > 20, x, x * squared / (squared + 2))
    elif NAME == "sigmoid":
        x = tl.sigmoid(x)
    elif NAME == "tanh":
        x = _tanh(x)
    elif NAME == "hardsigmoid":
        x = _clipped(x + 3, 6.0) / 6
    elif NAME == "hardswish":
        x = x * _clipped(x + 3, 6.0) / 6
    else:
        tl.static_assert(NAME == "")
    return x
