"""What Gluon's versions spell in different ways."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

barrier = getattr(gl, "barrier", None) or gl.thread_barrier
start_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

_CHECKS_VIEWS = tl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))


@gluon.jit
def window(memory: gl.shared_memory_descriptor, FIRST: tl.constexpr, ROWS: tl.constexpr) -> gl.shared_memory_descriptor:
    """ROWS rows of a buffer of the shape (any, 8, row), from any row on.

    Gluon slices a matrix only at multiples of the slice's size, so this goes by way of a plain array of rows.
    """
    ALL: tl.constexpr = [memory.shape[0] * 8, memory.shape[2]]
    SOME: tl.constexpr = [ROWS, memory.shape[2]]
    PLAIN: tl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    if _CHECKS_VIEWS:
        view = memory.reinterpret(memory.dtype, ALL, PLAIN).slice(FIRST, ROWS)
        view = view.reinterpret(memory.dtype, SOME, memory.layout)
    else:
        view = memory._reinterpret(memory.dtype, ALL, PLAIN).index(FIRST)
        view = view._reinterpret(memory.dtype, SOME, memory.layout)
    return view
