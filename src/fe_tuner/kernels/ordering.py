"""Kernels that only decide when the next one may start, on GPUs where it can start before the last has ended."""

import triton
import triton.language as tl

from .common import await_previous_kernel


@triton.jit
def fence(unused: tl.tensor, STARTS_EARLY: tl.constexpr) -> None:
    """The next kernel cannot start until the one before this has ended."""
    await_previous_kernel(STARTS_EARLY)


@triton.jit
def write_late(words: tl.tuple, MICROSECONDS: tl.constexpr, STARTS_EARLY: tl.constexpr) -> None:
    """Lets the next kernel start while these words hold NaN, and puts their values back at its own end."""
    tl.extra.cuda.gdc_wait()
    values = ()  # type: tl.tuple
    for place in tl.static_range(len(words)):
        values += (tl.load(words[place], volatile=True),)
    tl.debug_barrier()
    for place in tl.static_range(len(words)):
        tl.atomic_xchg(words[place], -1)
    tl.debug_barrier()
    tl.extra.cuda.gdc_launch_dependents()
    for _ in range(MICROSECONDS):  # a clock would run on while another process has the GPU
        tl.inline_asm_elementwise("nanosleep.u32 1000; mov.u32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)
    for place in tl.static_range(len(words)):
        tl.store(words[place], values[place])
