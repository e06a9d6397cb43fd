"""What the products need to do a frame's work themselves: on slices of channels, and with a prologue."""

from typing import Any

from ...ops.framed.graph import Framed
from ...ops.tensor import Tensor, channels_last_strides, pitch_of
from ...ops.triton_kernel import epilogue_constants
from .layer import PIECE_BYTES
from .offers import as_convolution


def _pixel_pieces(tensor: Tensor) -> int | None:
    """The pieces from one pixel to the next, if the tensor has only gaps of whole pieces after each pixel."""
    pitch = pitch_of(tensor)
    pieces, rest = divmod(pitch * tensor.itemsize, PIECE_BYTES)
    is_even = tensor.has_strides(channels_last_strides(tensor.shape, pitch))
    return pieces if is_even and not rest and tensor.span < 2**31 else None


def fits_in_place(graph: Framed) -> bool:
    x = graph.inputs[0]
    return (
        as_convolution(graph.inner) is not None
        and all(_pixel_pieces(tensor) for tensor in graph.tensors.values() if tensor.is_slice)
        and all(tensor.strides == x.strides for tensor in graph.prologue_operands if tensor.shape == x.shape)
    )


def with_the_frame(arguments: dict[str, Any], graph: Framed) -> dict[str, Any]:
    """The kernel's arguments for the whole graph, from those for its plain graph."""
    inner = graph.inner
    tensors, usual = graph.own(inner.operands + inner.outputs), _pixel_pieces(inner.result) or 0
    gaps = tuple(((_pixel_pieces(each) or 0) - usual,) if each.is_slice else () for each in tensors)
    added: dict[str, Any] = {"pixel_pieces": _pixel_pieces(graph.inputs[0]), "pixel_gaps": gaps}
    addresses = {name: arguments[name] for name in ("image", "filters", "tensors")}
    if not graph.prologue.is_empty:
        addresses["prologue_operands"] = graph.prologue_operands
        added["PROLOGUE_KINDS"], added["PROLOGUE"] = epilogue_constants(graph.prologue).values()
    return addresses | arguments | added  # in the kernel's order
