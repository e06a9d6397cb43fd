"""Checks the builders' arguments for sums and statistics."""

from collections.abc import Mapping
from typing import Any

from ... import arguments
from ...errors import ArgumentError
from ...fusion.epilogue import CORE, MOST_OPERANDS, Epilogue
from ..epilogue import checked_epilogue, checked_operands, checked_terms, read_by
from ..framed.builders import ARGUMENTS as FRAME_ARGUMENTS
from ..fused import operand_tensors
from ..graph import Graph
from ..norm.graph import DEFAULT_EPS, checked_eps
from ..product import Product
from ..tensor import dtype_name, is_fp8
from .graph import Summed

ARGUMENTS = ("sums", "stats", "eps")
MOST_SUMS = 2


def asks_for_sums(given: Mapping[str, Any]) -> bool:
    """Whether it asks for sums or statistics. `given` has all of a builder's arguments."""
    has_stats, has_sums = arguments.flag("stats", given.get("stats", False)), given.get("sums") is not None
    if not has_stats and checked_eps(given.get("eps", DEFAULT_EPS)) != DEFAULT_EPS:
        raise ArgumentError("eps needs stats=True")
    if has_stats and has_sums:
        raise ArgumentError("sums cannot be given with stats")
    return has_stats or has_sums


def checked_sums(given: Mapping[str, Any]) -> tuple[Epilogue, Epilogue]:
    """The sums, with every operand, and the epilogue, with its own."""
    name, dtype = "sums" if given["sums"] is not None else "stats", dtype_name(given["dtype"])
    if is_fp8(dtype):
        raise ArgumentError(f"dtype cannot be FP8 with {name}")
    if others := [each for each in FRAME_ARGUMENTS if given.get(each) is not None]:
        raise ArgumentError(f"{name} cannot be given with {others[0]}")
    listed = checked_operands(given["operands"], dtype)
    terms = checked_terms("sums", CORE if name == "stats" else given["sums"], CORE, listed, MOST_SUMS)
    after = () if given["epilogue"] is None else checked_terms("epilogue", given["epilogue"], CORE, listed)
    if unused := [each.name for each in listed if each not in read_by(terms + after, listed)]:
        raise ArgumentError(f"operands has {unused[0]!r}, which neither the epilogue nor the sums use")
    epilogue = checked_epilogue({**given, "operands": {each.name: each.words for each in read_by(after, listed)}})
    operands = listed if after else epilogue.operands + listed
    if len(operands) > MOST_OPERANDS:
        raise ArgumentError(f"operands and the flags give {len(operands)}, which is over the limit of {MOST_OPERANDS}")
    if any(each.kind == "sample" for each in operands):
        raise ArgumentError(f"operands cannot vary by sample with {name}")
    return Epilogue(terms, operands, None), epilogue


def with_its_sums(inner: Product, sums: Epilogue, given: Mapping[str, Any]) -> Graph:
    graph = Summed(inner, sums, checked_eps(given["eps"]) if given["sums"] is None else None)
    if inner.layout == "nchw":
        raise ArgumentError(f"layout must be 'nhwc' with {'stats' if graph.eps else 'sums'}")
    tensors = operand_tensors(sums.operands, inner.factors + graph.outputs, inner.result, inner.channel_axis)
    return graph.renamed([tensor.name for tensor in tensors])
