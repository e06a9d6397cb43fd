"""The source of a CUDA kernel that ends with a graph's epilogue."""

import functools
from pathlib import Path

from ..fusion import to_source
from .fused import Fused
from .kernel import HEADERS, QUICK_MATH, cuda_source, element_constants

_compute = functools.lru_cache(maxsize=256)(to_source.cuda)


def fused_source(graph: Fused, *parts: Path | str, **constants: object) -> str:
    """Like `cuda_source`, after vectors.cuh and epilogue.cuh.

    The kernel's last parameters are EPILOGUE_PARAMETERS, which are the operands and the outputs. EPILOGUE holds them.
    """
    operands, result, axis = graph.epilogue.operands, graph.result, graph.channel_axis
    names = [f"tensor{place}" for place in range(len(graph.operands + graph.outputs))]
    own = element_constants(result.dtype) | {
        "EPILOGUE_PARAMETERS": ", ".join(f"void* {name}" for name in names),
        "EPILOGUE": f"Epilogue{{{{{', '.join(names)}}}}}",
        "OPERAND_COUNT": len(operands),
        "OUTPUT_COUNT": len(graph.outputs),
        "ELEMENT_OPERANDS": graph.epilogue.count("element"),
        "IN_FLOAT32": sum(operand.is_float32 << place for place, operand in enumerate(operands)),
        "CHANNELS": result.shape[axis],
        "SAMPLE": result.strides[0],
    }
    for kind in ("channel", "sample", "element"):
        own[f"BY_{kind.upper()}"] = sum((operand.kind == kind) << place for place, operand in enumerate(operands))
    headers = QUICK_MATH, HEADERS / "vectors.cuh", _compute(graph.epilogue), HEADERS / "epilogue.cuh"
    return cuda_source(*headers, *parts, **own | constants)
