"""A stored graph's shapes, settings and epilogue, in few enough characters for a table."""

from typing import Any

from ..ops.tensor import DTYPES

_SHAPE_ARGUMENTS = ("x", "w", "a", "b", "q", "k", "v")
_EPILOGUE_ARGUMENTS = ("epilogue", "operands")
_DTYPE_NAMES = {dtype.cudnn_name: name for name, dtype in DTYPES.items() if name != "bool"}


def split_epilogue(problem: dict[str, Any]) -> tuple[dict[str, Any], str, list[str]]:
    """The problem without its epilogue, that expression, and words for its operands, such as "a1: channel"."""
    arguments = problem.get("arguments", {})
    if "epilogue" not in arguments:
        return problem, "", []
    rest = {name: value for name, value in arguments.items() if name not in _EPILOGUE_ARGUMENTS}
    operands = [f"{name}: {kind}" for name, kind in arguments.get("operands", {}).items()]
    return problem | {"arguments": rest}, arguments["epilogue"], operands


def shapes_and_settings(problem: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Words for the tensors' shapes, such as "x=8x3x32x32", and for the rest, such as "groups=2" or "nhwc"."""
    if "arguments" not in problem:  # a user's pygraph, whose tensors are stored without names
        tensors = [tensor for tensor in problem["tensors"] if not tensor.get("is_virtual")]
        dtypes = [_DTYPE_NAMES[tensor["dtype"]] for tensor in tensors if tensor.get("dtype") in _DTYPE_NAMES]
        return [_text(tensor["dim"]) for tensor in tensors if tensor.get("dim")], list(dict.fromkeys(dtypes))
    shapes, settings = [], []
    for name, value in problem["arguments"].items():
        if name in _SHAPE_ARGUMENTS:
            shapes.append(f"{name}={_text(value)}")
        elif name in ("dtype", "layout"):
            settings.append(value)
        elif value is True:
            settings.append(name)
        else:
            settings.append(f"{name}={_text(value)}")
    return shapes, settings


def _text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(size, int) for size in value):
        return "\N{MULTIPLICATION SIGN}".join(map(str, value))
    return str(value)
