"""Checks the builders' arguments for a prologue and for slices."""

import reprlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...errors import ArgumentError
from ...fusion.epilogue import CORE, MOST_OPERANDS, Epilogue
from ...fusion.expression import substituted
from ..conv.graph import Convolution
from ..epilogue import checked_epilogue, checked_operands, checked_terms, read_by
from ..fused import KEYWORDS_OF_A_CALL
from ..graph import Graph
from ..tensor import dtype_name, is_fp8
from .graph import INPUT, Framed
from .slices import Strides, checked_strides

ARGUMENTS = ("prologue", "x_strides", "y_strides", "other_strides")


def checked_expressions(given: Mapping[str, Any]) -> tuple[Epilogue, Epilogue]:
    """The prologue and the epilogue for all of a builder's arguments. Each has its own share of the operands."""
    dtype = dtype_name(given["dtype"])
    if is_fp8(dtype) and (used := [name for name in ARGUMENTS if given[name] is not None]):
        raise ArgumentError(f"dtype cannot be FP8 with {used[0]}")
    if given["prologue"] is None:
        return Epilogue(), checked_epilogue(given)
    operands = checked_operands(given["operands"], dtype)
    if any(operand.name == INPUT for operand in operands):
        raise ArgumentError(f"operands cannot have {INPUT!r}, which names the input that the prologue starts from")
    terms = checked_terms("prologue", given["prologue"], INPUT, operands, most=1)
    own = read_by(terms, operands)
    if given["epilogue"] is None:
        if unused := [operand.name for operand in operands if operand not in own]:
            raise ArgumentError(f"operands has {unused[0]!r}, which the prologue does not use")
    elif shared := read_by(checked_terms("epilogue", given["epilogue"], CORE, operands), own):
        raise ArgumentError(f"the prologue and the epilogue both use {shared[0].name!r}; give each a name of its own")
    rest = {operand.name: given["operands"][operand.name] for operand in operands if operand not in own}
    term = substituted(terms[0], {INPUT: CORE})
    return Epilogue() if term == CORE else Epilogue((term,), own, None), checked_epilogue({**given, "operands": rest})


def in_its_frame(inner: Convolution, prologue: Epilogue, given: Mapping[str, Any]) -> Graph:
    """The convolution with its prologue and its slices, if it has any."""
    if prologue.is_empty and all(given.get(name) is None for name in ARGUMENTS):
        return inner
    taken = {*KEYWORDS_OF_A_CALL, *inner.tensor_names}
    for operand in prologue.operands:
        if operand.name in taken:
            raise ArgumentError(f"operands cannot have {operand.name!r} in a prologue: a call already has that name")
    names = [operand.name for operand in prologue.operands + inner.epilogue.operands]
    if len(names) > MOST_OPERANDS:
        raise ArgumentError(
            f"operands and the flags give {len(names)} operands, which is over the limit of {MOST_OPERANDS}"
        )
    listed = names if prologue.is_empty else dict.fromkeys([*(given["operands"] or ()), *names])
    graph = Framed(inner, prologue, tuple(map(names.index, listed)), ())
    graph = replace(graph, strides=_checked_slices(graph, given))
    return graph if any(graph.strides) or not prologue.is_empty else inner


def _checked_slices(graph: Framed, given: Mapping[str, Any]) -> tuple[Strides | None, ...]:
    (x, w), y = graph.inner.factors, graph.inner.result
    others = {} if given["other_strides"] is None else given["other_strides"]
    if not isinstance(others, Mapping):
        raise ArgumentError(f"other_strides must map tensors' names to their strides, not be {reprlib.repr(others)}")
    known = [each.name for each in graph.packed_tensors if len(each.shape) > 2 and each not in (x, w, y)]
    for name in others:
        if name not in known:
            raise ArgumentError(
                f"other_strides has {reprlib.repr(name)}, and is only for operands by element and further outputs. "
                f"This graph has {', '.join(known) or 'none'}"
            )
    values = {name: (f"other_strides[{name!r}]", value) for name, value in others.items()}
    values |= {each.name: (f"{each.name}_strides", given[f"{each.name}_strides"]) for each in (x, y)}
    return tuple(
        checked_strides(*values[each.name], each, graph.inner.memory_order) if each.name in values else None
        for each in graph.packed_tensors
    )
