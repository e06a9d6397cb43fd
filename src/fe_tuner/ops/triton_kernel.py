"""Describes a launch of a Triton kernel as plain data, with no import of Triton."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..fusion.epilogue import Epilogue
from .kernel import Kernel
from .tensor import Tensor

_ELEMENTS = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float64": "fp64",
    "int32": "i32",
    "uint8": "u8",
    "uint16": "u16",
    "int64": "i64",
}
_FEWEST_WIDE = 2**30  # elements, from which on offsets have 64 bits


class Wide(int):
    """An argument of 64 bits. Other integers have 32."""


class Constant(NamedTuple):
    """An argument that is compiled in."""

    value: Any


def divisor(number: int, integer: type[int] = int) -> tuple[int, int, int]:
    """What `kernels.common.divide` needs: the number, a multiplier and a shift. With `Wide`, it divides 64 bits."""
    shift = 31 + (number - 1).bit_length()
    return integer(number), -(-(2**shift) // number) - 2**32, shift  # the multiplier's 32 bits, signed


def integer_for(*sizes: int) -> type[int]:
    """The type of argument that can count up to these sizes, and somewhat past them."""
    return Wide if max(sizes) >= _FEWEST_WIDE else int


def power_of_two(least: int) -> int:
    """The first that is large enough. Each side of a Triton tensor must be one."""
    return 1 << (least - 1).bit_length()


def epilogue_constants(epilogue: Epilogue) -> dict[str, Constant]:
    """What `kernels.epilogue.finish` needs. The compiler turns the expression into a function."""
    epilogue = epilogue.renamed(names := [f"a{place}" for place in range(len(epilogue.operands))])
    kinds = tuple(operand.kind for operand in epilogue.operands)
    return {"KINDS": Constant(kinds), "COMPUTE": Constant({"expression": epilogue.text, "operands": names})}


def triton_kernel(
    function: str,
    blocks: int,
    arguments: Mapping[str, Any],
    registers: int | None = None,
    *,
    warps: int = 4,
    stages: int | None = None,
    weights_only: bool = False,
    tf32: bool = False,
) -> Kernel:
    """A step that runs `function`, which is named as "module:function" within `fe_tuner.kernels`.

    `arguments` are in the function's order: tensors, tuples of them or None, then integers and tuples of them, or
    constants. Integers are passed at run time, so one compilation serves all sizes.
    `registers` is the most that a thread may have, and `stages` is how deep Triton pipelines its loops.
    """
    constants = {name: value and value.value for name, value in arguments.items() if isinstance(value, Constant | None)}
    passed = {name: value for name, value in arguments.items() if name not in constants}
    types, words = {name: _type_of(value) for name, value in passed.items()}, list(_flat(tuple(passed.values())))
    source = {"function": function, "types": types, "constants": constants, "warps": warps, "registers": registers}
    if stages is not None:
        source["stages"] = stages
    return Kernel(
        function.partition(":")[2],
        json.dumps(source),
        tuple(word.name for word in words if isinstance(word, Tensor)),
        blocks,
        32 * warps,
        weights_only=weights_only,
        tf32=tf32,
        may_start_early=True,
        language="triton",
        arguments=tuple(int(word) for word in words if not isinstance(word, Tensor)),
    )


def _type_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return f"*{_ELEMENTS[value.dtype]}"
    if isinstance(value, tuple):
        return list(map(_type_of, value))
    return "i64" if isinstance(value, Wide) else "i32"


def _flat(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple) and not isinstance(value, Tensor):
        for item in value:
            yield from _flat(item)
    else:
        yield value
