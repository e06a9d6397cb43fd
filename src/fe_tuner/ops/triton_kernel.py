"""Describes a launch of a Triton kernel as plain data, with no import of Triton."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .kernel import Kernel
from .tensor import Tensor

_ELEMENTS = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "int32": "i32", "uint8": "u8", "uint16": "u16"}
_WARPS = 4


class Wide(int):
    """An argument of 64 bits. Other integers have 32."""


class Constant(NamedTuple):
    """An argument that is compiled in."""

    value: Any


def triton_kernel(function: str, blocks: int, arguments: Mapping[str, Any], registers: int | None = None) -> Kernel:
    """A step that runs `function`, which is named as "module:function" within `fe_tuner.kernels`.

    `arguments` are in the function's order: tensors or None, then integers and tuples of them, or constants. Integers
    are passed at run time, so one compilation serves all sizes. `registers` is the most that a thread may have.
    """
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    constants = {name: value and value.value for name, value in arguments.items() if isinstance(value, Constant | None)}
    sizes = {name: value for name, value in arguments.items() if name not in tensors and name not in constants}
    types = {name: f"*{_ELEMENTS[tensor.dtype]}" for name, tensor in tensors.items()}
    types |= {name: _type_of(value) for name, value in sizes.items()}
    source = {"function": function, "types": types, "constants": constants, "warps": _WARPS, "registers": registers}
    return Kernel(
        function.partition(":")[2],
        json.dumps(source),
        tuple(tensor.name for tensor in tensors.values()),
        blocks,
        32 * _WARPS,
        may_start_early=True,
        language="triton",
        arguments=tuple(_flat(tuple(sizes.values()))),
    )


def _type_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_type_of, value))
    return "i64" if isinstance(value, Wide) else "i32"


def _flat(value: Any) -> Iterator[int]:
    if isinstance(value, tuple):
        for item in value:
            yield from _flat(item)
    else:
        yield int(value)
