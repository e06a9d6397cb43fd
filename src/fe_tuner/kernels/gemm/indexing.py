"""The index arithmetic that both products share. `candidates/implicit_gemm/layer.py` gives its arguments.

Channels and filters are counted in pieces of 16 bytes, from which Triton can tell that a piece moves at once.
A block works on one set of groups. A set of several is taken as one group, whose filters are zero outside their own.
"""

import triton
import triton.language as tl

from ..common import divide, is_within
from ..epilogue import read_coefficients, read_elements


@triton.jit
def in_own_group(member: tl.tensor, piece: tl.tensor, group: tl.tuple) -> tl.tuple:
    """A piece of a set's channels as the set's filter `member` counts it, and whether that filter has such a piece."""
    pieces, filters = group
    piece -= divide(member, filters)[0] * pieces
    return piece, is_within(piece, pieces)


@triton.jit
def fetch(
    tensors: tl.tuple,
    row: tl.tensor,
    is_output: tl.tensor,
    member: tl.tensor,
    own_set: tl.tensor,
    result: tl.tuple,
    KINDS: tl.constexpr,
    PIECE: tl.constexpr,
) -> tl.tuple:
    """The operands, offsets and mask with which to write a set's filters `member`, at the result's pixels `row`."""
    member_pieces, pixel_pieces, sample_rows = result
    channel = (own_set * member_pieces + tl.minimum(member // PIECE, member_pieces - 1)) * PIECE + member % PIECE
    channels, wanted = pixel_pieces * PIECE, is_output & (member // PIECE < member_pieces)
    at, sample_start = row * channels + channel, divide(row * is_output, sample_rows)[0] * channels
    coefficients = read_coefficients(tensors, sample_start, channel, KINDS)
    return read_elements(coefficients, tensors, at, wanted, KINDS), at, wanted
