"""A small kernel of our own that runs as one step of a plan."""

import functools
from pathlib import Path
from typing import Literal, NamedTuple

from .tensor import DTYPES

HEADERS = Path(__file__).parent
QUICK_MATH = HEADERS / "quick_math.cuh"
BITS = {2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}  # a type for each size in bytes


class Kernel(NamedTuple):
    """A kernel as text: CUDA C++ with its sizes compiled in, or what `triton_kernel` writes."""

    name: str
    source: str
    operands: tuple[str, ...]
    blocks: int
    threads: int
    weights_only: bool = False  # with constant weights, it need only run once
    shared_bytes: int = 0  # of dynamic shared memory, for each block
    may_start_early: bool = False  # it calls await_previous_kernel() before it touches memory
    tf32: bool = False  # it rounds float32 operands to TF32
    language: Literal["cuda", "triton"] = "cuda"
    arguments: tuple[int, ...] = ()  # its parameters after the operands' addresses

    def __str__(self) -> str:
        return self.name.replace("_", " ")


def cuda_source(*parts: Path | str, **constants: object) -> str:
    """The files' text and the other parts, after the constants and the element accessors that they may use."""
    codes = {name.upper(): code for code, name in enumerate(DTYPES)}
    defines = "".join(f"#define {name} {value}\n" for name, value in (codes | constants).items())
    return defines + "".join(
        part if isinstance(part, str) else _text(part) for part in (HEADERS / "elements.cuh", *parts)
    )


_text = functools.cache(Path.read_text)


def dtype_code(dtype: str) -> int:
    return list(DTYPES).index(dtype)


def element_constants(dtype: str) -> dict[str, object]:
    """What vectors.cuh needs."""
    return {"DTYPE": dtype_code(dtype), "ITEM": BITS[DTYPES[dtype].itemsize]}
