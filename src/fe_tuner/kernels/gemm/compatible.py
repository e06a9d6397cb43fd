"""What Gluon's versions spell in different ways.

Above all, a matrix that starts at any row of a buffer. Gluon slices a matrix only at multiples of the slice's size, so
that goes by way of a plain array of rows.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

barrier = getattr(gl, "barrier", None) or gl.thread_barrier
start_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

_SLICES_ROWS = tl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))  # from 3.9 on
_LONGEST_WINDOW = tl.constexpr(512)  # rows


@gluon.constexpr_function
def swizzled(depth: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(2 * depth, 16)


@gluon.constexpr_function
def _repeating_rows(depth: int, repeats: int) -> gl.SharedLinearLayout:
    """Each row counts as `repeats`, but takes the room of one. Version 3.8 lets no view change its size."""
    steps = [[2**bit] for bit in range(depth.bit_length() - 1)] + [[0]] * (repeats.bit_length() - 1)
    return gl.SharedLinearLayout(steps, [], 16 * depth)


@gluon.jit
def allocate_rows(like: tl.tensor, ROWS: tl.constexpr, DEPTH: tl.constexpr) -> gl.shared_memory_descriptor:
    """A buffer for `window`, which is aligned as a swizzled one is."""
    if _SLICES_ROWS:
        memory = gl.allocate_shared_memory(like.dtype.element_ty, [ROWS // 8, 8, DEPTH], swizzled(DEPTH))
        memory = memory.reinterpret(memory.dtype, [ROWS, DEPTH], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    else:
        memory = gl.allocate_shared_memory(
            like.dtype.element_ty, [ROWS, DEPTH], _repeating_rows(DEPTH, _LONGEST_WINDOW)
        )
    return memory


@gluon.jit
def window(memory: gl.shared_memory_descriptor, FIRST: tl.constexpr, ROWS: tl.constexpr) -> gl.shared_memory_descriptor:
    """A swizzled matrix of ROWS rows, from any row on."""
    DEPTH: tl.constexpr = memory.shape[1]
    if _SLICES_ROWS:
        view = memory.slice(FIRST, ROWS).reinterpret(memory.dtype, [ROWS, DEPTH], swizzled(DEPTH))
    else:
        views = memory.index(FIRST)._reinterpret(memory.dtype, [_LONGEST_WINDOW // ROWS, ROWS, DEPTH], swizzled(DEPTH))
        view = views.index(0)
    return view
