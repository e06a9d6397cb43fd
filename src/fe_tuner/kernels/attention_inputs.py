"""Copies of attention's inputs that cuDNN can be trusted with. `ops/attention/safe_inputs.py` sets them up."""

import triton
import triton.language as tl

from .common import await_previous_kernel


@triton.jit
def _clamped(source: tl.tensor, target: tl.tensor, bounds: tl.tuple, BLOCK: tl.constexpr) -> None:
    if source is not None:
        count, most = bounds
        at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        tl.store(target + at, tl.minimum(tl.maximum(tl.load(source + at, at < count), 0), most), at < count)


@triton.jit
def clamp_indices(
    kv_len: tl.tensor,
    safe_kv_len: tl.tensor,
    q_len: tl.tensor,
    safe_q_len: tl.tensor,
    page_table: tl.tensor,
    safe_page_table: tl.tensor,
    bounds: tl.tuple,
    BLOCK: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """`bounds` has the length and the largest value of each array."""
    await_previous_kernel(STARTS_EARLY)
    _clamped(kv_len, safe_kv_len, bounds[0], BLOCK)
    _clamped(q_len, safe_q_len, bounds[1], BLOCK)
    _clamped(page_table, safe_page_table, bounds[2], BLOCK)


@triton.jit
def clean_padding(
    source: tl.tensor,
    target: tl.tensor,
    lengths: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    strides: tl.tuple,
    SIZE: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    LARGEST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """Copies a tensor's bits. Past a sequence's length, zeros replace those whose MAGNITUDE bits exceed LARGEST.

    The rest of the padding is kept, since sequences may share their rows. The strides count groups of 8 elements.
    """
    tiles, columns = tl.cdiv(rows, ROWS), tl.arange(0, COLUMNS)[None, :]
    sequence, head = tl.program_id(0) // tiles // heads, tl.program_id(0) // tiles % heads
    row = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)[:, None]
    at = 8 * (sequence * strides[0] + head * strides[1] + row * strides[2]) + columns
    exists = (row < rows) & (columns < SIZE)
    await_previous_kernel(STARTS_EARLY)
    bits = tl.load(source + at, exists)
    is_kept = (row < tl.load(lengths + sequence)) | ((bits & MAGNITUDE) <= LARGEST)
    tl.store(target + at, tl.where(is_kept, bits, 0), exists)
