"""Launches a cuDNN plan's kernels without cuDNN, which costs the host a third as much, on any addresses.

The plan is captured on several sets of addresses. If the captures differ only in words that are an operand's address
plus a constant, those words are all that a call has to fill in. Any other plan stays with cuDNN.
"""

import ctypes
import functools
import operator
from collections.abc import Callable, Sequence

from . import driver
from .device import Device
from .executor import capture, pretend_addresses
from .graph_nodes import Node, Unknown, read_nodes
from .step_kernels import Launch, Shape, shaped_launch

# Allocators give this much. Below it, cuDNN and cuBLASLt may choose other kernels.
_ALIGNMENT = 256

Patch = tuple[int, int, int]  # a word, the operand whose address it holds, and what is added to that


def direct_launch(device: Device, launch: Launch, addresses: Sequence[int], workspace: int) -> Launch:
    """Raises Unknown or RuntimeError if it cannot stand in for `launch`."""
    real = [*addresses, workspace]
    if functools.reduce(operator.or_, real) % _ALIGNMENT:
        raise Unknown("its operands are not aligned")
    first, second = (_probe(real, odd) for odd in (0x1234567, 0x2FEDCB9))
    # A capture's first kernel does not show whether it may start early, so one call goes ahead.
    _, *captures = _captures(device, launch, [real, real, first, second])
    direct = _patched(launch, captures[0], _patches(captures[0], captures[1], real, first))
    if _captures(device, direct, [real, real, first, second])[1:] != captures:
        raise Unknown("it differs in more than its addresses")
    return direct


def _probe(real: list[int], odd: int) -> list[int]:
    """Each moves by another distance, in its low and its high bits. No workspace stays none."""
    pretended = enumerate(pretend_addresses(len(real)), 1)
    return [address and base + number * odd * _ALIGNMENT for address, (number, base) in zip(real, pretended)]


def _captures(device: Device, launch: Launch, calls: list[list[int]]) -> list[list[Node]]:
    def work(stream: int) -> None:
        for *addresses, workspace in calls:
            launch(addresses, workspace, stream)

    with capture(device, work) as graph:
        nodes = read_nodes(graph)
    length = -(-len(nodes) // len(calls))
    return [nodes[start : start + length] for start in range(0, length * len(calls), length or 1)]


def _words(nodes: list[Node]) -> "ctypes.Array[ctypes.c_int64]":
    data = b"".join(node.data for node in nodes)
    return (ctypes.c_int64 * (len(data) // 8)).from_buffer_copy(data)


def _patches(nodes: list[Node], moved: list[Node], before: list[int], after: list[int]) -> list[Patch]:
    operands = {new - old: operand for operand, (old, new) in enumerate(zip(before, after)) if old}
    changes = (
        (word, old, operands.get(new - old)) for word, (old, new) in enumerate(zip(_words(nodes), _words(moved)))
    )
    return [(word, operand, old - before[operand]) for word, old, operand in changes if operand is not None]


def _patched(launch: Launch, nodes: list[Node], patches: list[Patch]) -> Launch:
    words, sends = _words(nodes), []
    start = ctypes.addressof(words)
    for shape, offsets, data in nodes:
        sends.append(
            shaped_launch(shape, [start + offset for offset in offsets])
            if isinstance(shape, Shape)
            else _memset(ctypes.c_uint64.from_address(start), *shape)
        )
        start += len(data)

    def direct(addresses: Sequence[int], workspace: int, stream: int) -> None:
        values, low_bits = (*addresses, workspace), 0
        for value in values:
            low_bits |= value
        if low_bits % _ALIGNMENT:
            return launch(addresses, workspace, stream)
        for word, operand, added in patches:
            words[word] = values[operand] + added
        for send in sends:
            send(stream)

    return direct


def _memset(address: ctypes.c_uint64, element_bytes: int, value: int, count: int) -> Callable[[int], None]:
    memset = getattr(driver.library(), f"cuMemsetD{8 * element_bytes}Async")
    arguments = (address, ctypes.c_uint(value), ctypes.c_size_t(count))

    def send(stream: int) -> None:
        if status := memset(*arguments, ctypes.c_void_p(stream)):
            raise RuntimeError(f"a memset failed with CUDA error {status}")

    return send
