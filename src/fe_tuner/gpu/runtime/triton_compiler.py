"""Compiles a Triton kernel to a cubin, which needs neither a GPU nor PyTorch."""

import json
import pkgutil
from typing import Any


def compile_triton(text: str, capability: str) -> tuple[bytes, int]:
    """The cubin of a source from `triton_kernel`, and the bytes of shared memory that a block needs."""
    try:
        import triton
        from triton.backends.compiler import GPUTarget
    except ImportError as error:
        raise RuntimeError(f"Triton is needed to compile a kernel ({error}). Run: pip install triton") from None
    source = json.loads(text)
    function = pkgutil.resolve_name(f"fe_tuner.kernels.{source['function']}")
    constants = source["constants"] | {"STARTS_EARLY": float(capability) >= 9}
    types = {name: _as_tuples(source["types"].get(name, "constexpr")) for name in function.arg_names}
    hints = {(n,): [["tt.divisibility", 16]] for n, kind in enumerate(types.values()) if kind[0] == "*"}
    compiled = triton.compile(
        triton.compiler.ASTSource(function, types, constants, hints),
        GPUTarget("cuda", int(capability.replace(".", "")), 32),
        {"num_warps": source["warps"], "maxnreg": source["registers"], "enable_fp_fusion": True},
    )
    return compiled.asm["cubin"], compiled.metadata.shared


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
