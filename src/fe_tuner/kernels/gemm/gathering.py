"""A product that gathers each tap's pixels from global memory. `candidates/implicit_gemm/gathering.py` sets it up."""

import triton
import triton.language as tl

from ..common import await_previous_kernel, divide, is_within
from ..epilogue import computed, read_coefficients, read_elements, write_outputs
from ..strided import starts_of
from ..sums import no_sums, store_part, with_tile
from .indexing import fetch, in_own_group


@triton.jit
def _elements(pieces: tl.tensor, PIECE: tl.constexpr) -> tl.tensor:
    """The offsets of the elements. `pieces` repeats each of its columns PIECE times."""
    return pieces * PIECE + tl.arange(0, pieces.shape[1])[None, :] % PIECE


@triton.jit
def _for_tensor_cores(values: tl.tensor) -> tl.tensor:
    if values.dtype == tl.float32:  # the tensor cores would cut digits off, which shrinks every sum
        rounded = (values.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True)
        values = tl.where(values == values, rounded, float("nan"))
    return values


@triton.jit
def _all_at_once(values: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    return values[:, None, :]


@triton.jit
def gathering_gemm(
    image: tl.tensor,
    filters: tl.tensor,
    tensors: tl.tuple,
    prologue_operands: tl.tuple,
    partials: tl.tensor,
    sets: tl.tuple,
    column_blocks: tl.tuple,
    pixel_pieces: tl.tensor,
    set_pieces: tl.tuple,
    group: tl.tuple,
    result: tl.tuple,
    rows: tl.tensor,
    taps: tl.tensor,
    axes: tl.tuple,
    pixel_gaps: tl.tuple,
    MERGES: tl.constexpr,
    KINDS: tl.constexpr,
    COMPUTE: tl.constexpr,
    PROLOGUE_KINDS: tl.constexpr,
    PROLOGUE: tl.constexpr,
    TERMS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """A block takes ROWS pixels of the result and COLUMNS filters.

    Its sum runs over the channels of all taps in a row, so that few channels still fill DEPTH.
    `axes` start with the width. A layer that takes each pixel as it is has none.
    `pixel_gaps` has the pieces that follow each pixel in each of `tensors`. It may be None, and so may the prologue,
    whose operands by element have the image's strides. With `partials`, each block of rows is a part of the sums.
    """
    PIECE: tl.constexpr = 128 // image.dtype.element_ty.primitive_bitwidth
    rest, column_block = divide(tl.program_id(0), column_blocks)
    row_block, own_set = divide(rest, sets)
    all_rows, columns = row_block * ROWS + tl.arange(0, ROWS)[:, None], column_block * COLUMNS + tl.arange(0, COLUMNS)
    members, terms = result[0] * PIECE, taps * set_pieces[0]

    row, member = tl.minimum(all_rows, rows - 1), columns[:, None]
    rest, corner, unit = row, own_set * set_pieces[0], pixel_pieces
    firsts = ()  # type: tl.tuple
    for axis in tl.static_range(len(axes)):
        inputs, _, outputs, stride, padding, _ = axes[axis]
        rest, place = divide(rest, outputs)
        firsts += (place * stride - padding,)
        corner, unit = corner + firsts[axis] * unit, unit * inputs
    corner += rest * unit
    filter_start = (own_set * members + member) * taps * group[0]

    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    steps = tl.maximum(1, tl.cdiv(terms, DEPTH // PIECE))  # if the loop might not run, ptxas can serialize its products
    await_previous_kernel(STARTS_EARLY)
    for step in range(steps):
        term = step * (DEPTH // PIECE) + tl.arange(0, DEPTH)[None, :] // PIECE
        tap, piece = divide(term, set_pieces) if len(axes) else (0, term)
        in_image, is_inside, later, step_unit = piece, (term < terms) & (all_rows < rows), tap, pixel_pieces
        for axis in tl.static_range(len(axes)):
            later, own_tap = divide(later, axes[axis][1]) if axis + 1 < len(axes) else (later, later)
            reach = own_tap * axes[axis][5]
            is_inside &= is_within(firsts[axis] + reach, axes[axis][0])
            in_image, step_unit = in_image + reach * step_unit, step_unit * axes[axis][0]
        in_filter, has_weight = term, (term < terms) & (member < members)
        if MERGES:
            own_piece, is_own = in_own_group(member, piece, group)
            in_filter, has_weight = tap * group[0] + own_piece, has_weight & is_own
        at = _elements(corner + in_image, PIECE)
        pixels = tl.load(image + at, is_inside, 0.0)
        if PROLOGUE is not None:
            sample_start = divide(row, result[2])[0] * sets[0] * set_pieces[0] * PIECE
            channel = _elements(own_set * set_pieces[0] + tl.minimum(piece, set_pieces[0] - 1), PIECE)
            operands = read_coefficients(prologue_operands, sample_start, channel, PROLOGUE_KINDS)
            operands = read_elements(operands, prologue_operands, at, is_inside, PROLOGUE_KINDS)
            pixels = tl.where(is_inside, computed(pixels.to(tl.float32), operands, PROLOGUE)[0], 0.0).to(pixels.dtype)
        pixels = _for_tensor_cores(pixels)
        weights = _for_tensor_cores(tl.load(filters + _elements(filter_start + in_filter, PIECE), has_weight, 0.0))
        sums = tl.dot(pixels, weights.T, sums, input_precision="tf32")

    if pixel_gaps is not None:
        tensors = starts_of(tensors, (all_rows,), pixel_gaps, PIECE)
    own, to, wanted = fetch(tensors, all_rows, all_rows < rows, columns[None, :], own_set, result, KINDS, PIECE)
    y = write_outputs(sums, own, tensors, to, wanted, COMPUTE)
    if partials is not None:
        totals = no_sums(tl.zeros_like(sums), all_rows < rows, _all_at_once)
        totals = with_tile(totals, y, own, all_rows < rows, _all_at_once, TERMS)
        part = row_block, tl.cdiv(rows, ROWS)
        store_part(totals, partials, own_set * members + columns, columns < members, part, TERMS)
