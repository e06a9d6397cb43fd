"""Reads the kernels and memsets of a captured CUDA graph back from the driver."""

import ctypes
import itertools
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

from . import driver
from .step_kernels import MAY_START_EARLY, Shape

_KERNEL, _MEMSET = 0, 2
# Cooperative, and a cluster's size, scheduling and preferred size. No other attribute changes what a kernel does.
_ATTRIBUTES = (2, 4, 5, 11)
_ORDINARY_EDGE, _EARLY_START_EDGE = 0, 0x010001  # a port, another port and a type, of one byte each


class Unknown(Exception):
    """The graph holds something that cannot be repeated outside it."""


class Node(NamedTuple):
    """A kernel's `data` are its parameters, which start at `offsets`. A memset's are its address."""

    shape: Shape | tuple[int, int, int]  # for a memset: an element's bytes, its value, and their number
    offsets: tuple[int, ...]
    data: bytes


class _KernelParameters(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("parameters", ctypes.POINTER(c_void_p)),
        ("extra", ctypes.POINTER(c_void_p)),
        ("unused", c_void_p * 2),
    )


class _MemsetParameters(ctypes.Structure):
    _fields_ = (
        ("address", c_uint64),
        ("pitch", c_size_t),
        ("value", c_uint),
        ("element_bytes", c_uint),
        ("width", c_size_t),
        ("height", c_size_t),
    )


def _ask(name: str, handle: int, *arguments: Any) -> None:
    function = getattr(driver.library(), name, None)
    if status := function(c_void_p(handle), *arguments) if function else "unknown":
        raise Unknown(f"{name} gave the error {status}")


def read_nodes(graph: int) -> list[Node]:
    """In the order in which they run, one after another."""
    count = c_size_t()
    _ask("cuGraphGetNodes", graph, None, byref(count))
    nodes, sources, targets, kinds = ((c_uint64 * count.value)() for _ in range(4))
    _ask("cuGraphGetNodes", graph, nodes, byref(count))
    _ask("cuGraphGetEdges_v2", graph, sources, targets, kinds, byref(count))
    edges = dict(zip(zip(sources[: count.value], targets), kinds))
    if edges.keys() != set(itertools.pairwise(nodes)) or not {*edges.values()} <= {_ORDINARY_EDGE, _EARLY_START_EDGE}:
        raise Unknown(f"its nodes are no simple chain: {set(edges.values())}")
    early = {target for (_, target), kind in edges.items() if kind == _EARLY_START_EDGE}
    return [_node(node, node in early) for node in nodes]


def _node(node: int, early: bool) -> Node:
    kind = c_int()
    _ask("cuGraphNodeGetType", node, byref(kind))
    if kind.value == _KERNEL:
        return _kernel(node, early)
    if kind.value == _MEMSET:
        _ask("cuGraphMemsetNodeGetParams", node, byref(found := _MemsetParameters()))
        if found.height == 1:
            return Node((found.element_bytes, found.value, found.width), (), bytes(c_uint64(found.address)))
    raise Unknown(f"it has a node of type {kind.value}")


def _kernel(node: int, early: bool) -> Node:
    _ask("cuGraphKernelNodeGetParams_v2", node, byref(found := _KernelParameters()))
    if not found.function or not (found.parameters or (found.extra and found.extra[0] == 1)):
        raise Unknown("a kernel has no function or no parameters")
    data, offset, size = b"", c_size_t(), c_size_t()
    offsets: list[int] = []
    describe = getattr(driver.library(), "cuFuncGetParamInfo", None)
    while describe and not describe(c_void_p(found.function), c_size_t(len(offsets)), byref(offset), byref(size)):
        address = found.parameters[len(offsets)] if found.parameters else found.extra[1] + offset.value
        data = data.ljust(offset.value, b"\0") + ctypes.string_at(address, size.value)
        offsets.append(offset.value)
    if not offsets:
        raise Unknown("the driver does not describe a kernel's parameters")
    attributes = [(MAY_START_EARLY, b"\1")] * early
    for attribute in _ATTRIBUTES:
        value = ctypes.create_string_buffer(64)
        if not driver.library().cuGraphKernelNodeGetAttribute(c_void_p(node), attribute, value) and any(value.raw):
            attributes.append((attribute, value.raw))
    shape = Shape(found.function, tuple(found.grid), tuple(found.block), found.shared_bytes, tuple(attributes))
    return Node(shape, tuple(offsets), data + bytes(-len(data) % 8))
