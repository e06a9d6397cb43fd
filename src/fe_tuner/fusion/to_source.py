"""Writes an epilogue as the function `compute(y, operands)`, in CUDA C++ or in Triton.

Only the table's text and numbers reach the source. The operands go by their places, never by their names.
"""

import re
from collections.abc import Callable
from typing import Any

from .epilogue import CORE, Epilogue
from .evaluation import evaluate
from .functions import FUNCTIONS, Function

Step = tuple[dict[str, str], list[str]]  # the value of each parameter, and the function's statements


def _steps(
    epilogue: Epilogue, code_of: Callable[[Function], str], number: Callable[[float], str]
) -> tuple[list[Step], list[str]]:
    """The steps, the nth of which computes the variable `vn`, and each output's variable."""
    steps: list[Step] = []

    def target(function: str, arguments: list[Any]) -> str | None:
        row = FUNCTIONS[function]
        if not (code := code_of(row)):
            return None
        values = (number(value) if isinstance(value, float) else value for value in arguments)
        steps.append((dict(zip(row.parameters, values)), [statement.strip() for statement in code.split(";")]))
        return f"v{len(steps) - 1}"

    names = {operand.name: f"operands[{place}]" for place, operand in enumerate(epilogue.operands)}
    return steps, evaluate(epilogue.outputs, names | {CORE: "y"}, target)


def _in_cuda(row: Function) -> str:
    """Every fraction gains an f, since C++ would compute with it in float64."""
    return re.sub(r"\d\.\d+(e-?\d+)?", r"\g<0>f", row.cuda or row.triton.replace("tl.", "tl::"))


def cuda(epilogue: Epilogue) -> str:
    steps, outputs = _steps(epilogue, _in_cuda, lambda value: f"(float){value!r}")
    lines = []
    for number, (values, (*first, last)) in enumerate(steps):
        statements = [f"const float {each}" for each in (*map(" = ".join, values.items()), *first)]
        lines.append(f"float v{number}; {{ {'; '.join(statements)}; v{number} = {last}; }}")
    lines += [f"outputs[{place}] = {name};" for place, name in enumerate(outputs)]
    body = "".join(f"    {line}\n" for line in lines)
    return f"__device__ inline void compute(float y, const float* operands, float* outputs) {{\n{body}}}\n"


def triton(epilogue: Epilogue, name: str = "compute") -> str:
    """The function returns a tuple of the outputs."""
    steps, outputs = _steps(epilogue, lambda row: row.triton, lambda value: f"tl.cast({value!r}, tl.float32)")
    lines = []
    for number, (values, (*first, last)) in enumerate(steps):
        lines += [*(f"{name} = {value}" for name, value in values.items()), *first, f"v{number} = {last}"]
    lines.append(f"return ({', '.join(outputs)},)")
    return f"def {name}(y, operands):\n" + "".join(f"    {line}\n" for line in lines)
