"""Adds an epilogue to a cuDNN pygraph."""

from collections.abc import Callable, Mapping
from typing import Any

from .epilogue import CORE, Epilogue
from .evaluation import applied
from .expression import Call, fold, parts
from .functions import FUNCTIONS, cudnn_constant


def is_safe(epilogue: Epilogue) -> bool:
    """Whether cuDNN's fused plans for it may be tried.

    With an operand by sample, those of cuDNN 9.19 end in a misaligned access, which breaks the context. And no check
    would see them go wrong only at a whole exponent, or at a NaN in one of two tensors that are compared, or that
    `where` chooses between.
    """
    calls = [part for output in epilogue.outputs for part in parts(output) if isinstance(part, Call)]
    arguments = (call.arguments for call in calls if call.function in ("**", "minimum", "maximum"))
    is_known = all(call.function != "where" for call in calls)
    return is_known and not epilogue.count("sample") and all(float in map(type, pair) for pair in arguments)


def lower(epilogue: Epilogue, pygraph: Any, values: Mapping[str, Any], shaped: Callable[[Any], Any]) -> list[Any]:
    """The outputs. `values` has the product and the operands. `shaped` gives a tensor the result's shape."""

    def target(function: str, arguments: list[Any]) -> Any:
        row = FUNCTIONS[function]
        settings = [value for name, value in zip(row.parameters, arguments) if name == "slope"]
        if not row.cudnn or not all(isinstance(value, float) for value in settings):
            return None
        tensors = [
            cudnn_constant(pygraph, values[CORE], value) if isinstance(value, float) else value
            for value in arguments[: len(arguments) - len(settings)]
        ]
        if isinstance(row.cudnn, str):
            return getattr(pygraph, row.cudnn)(*tensors)
        return row.cudnn(pygraph, *tensors, *settings)

    def step(call: Call, arguments: list[Any]) -> Any:
        result = applied(call.function, arguments, target)
        return shaped(result) if CORE in parts(call) else result

    shaped(values[CORE])
    found = fold(epilogue.outputs, lambda term: values[term] if isinstance(term, str) else term, step)
    if len(found) == 1:
        return found
    # An output is rounded, and what is computed from it must not be.
    return [pygraph.identity(each) for each in found]
