"""What the kernels share."""

import triton
import triton.language as tl


@triton.jit
def await_previous_kernel(STARTS_EARLY: tl.constexpr) -> None:
    """Call it before touching memory. The next kernel may then start early in turn."""
    if STARTS_EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def is_finite(values: tl.tensor) -> tl.tensor:
    return tl.abs(values.to(tl.float32)) < float("inf")
