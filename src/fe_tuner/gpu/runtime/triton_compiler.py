"""Compiles a Triton kernel to a cubin, which needs neither a GPU nor PyTorch."""

import functools
import json
import linecache
import pkgutil
from collections.abc import Iterator
from typing import Any

from ...fusion import to_source
from ...fusion.epilogue import CORE, Epilogue, Operand
from ...fusion.syntax import parse
from ...ops.graph import digest


def compile_triton(text: str, capability: str) -> tuple[bytes, int]:
    """The cubin of a source from `triton_kernel`, and the bytes of shared memory that a block needs."""
    compiled = compiled_by_triton(text, capability)
    return compiled.asm["cubin"], compiled.metadata.shared


def compiled_by_triton(text: str, capability: str) -> Any:
    try:
        import triton
        from triton.backends.compiler import GPUTarget
    except ImportError as error:
        raise RuntimeError(f"Triton is needed to compile a kernel ({error}). Run: pip install triton") from None
    source = json.loads(text)
    function, constants = function_and_constants(source)
    types = {name: _as_tuples(source["types"].get(name, "constexpr")) for name in function.arg_names}
    hints = {path: [["tt.divisibility", 16]] for path in _pointers(tuple(types.values()))}
    options = {"num_warps": source["warps"], "maxnreg": source["registers"], "enable_fp_fusion": True}
    options["sanitize_overflow"] = False  # or Triton writes a check of each integer operation, only to drop it
    options["ptx_options"] = "-suppress-debug-info"  # which holds this machine's paths, and is most of a cubin
    return triton.compile(
        _source_class(function)(function, types, constants | {"STARTS_EARLY": float(capability) >= 9}, hints),
        GPUTarget("cuda", int(capability.replace(".", "")), 32),
        options | ({"num_stages": source["stages"]} if "stages" in source else {}),
    )


def _source_class(function: Any) -> Any:
    if function.is_gluon():
        return pkgutil.resolve_name("triton.experimental.gluon._runtime:GluonASTSource")
    return pkgutil.resolve_name("triton.compiler:ASTSource")


def function_and_constants(source: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The kernel that a source names, and the arguments that are compiled into it. Any that it lacks is None."""
    constants = {
        name: _jitted(value["expression"], *value["operands"]) if isinstance(value, dict) else _as_tuples(value)
        for name, value in source["constants"].items()
    }
    function = pkgutil.resolve_name(f"fe_tuner.kernels.{source['function']}")
    left_out = (name for name in function.arg_names if name not in (*source["types"], "STARTS_EARLY"))
    return function, dict.fromkeys(left_out) | constants


@functools.cache
def _jitted(expression: str, *names: str) -> Any:
    """An epilogue as a Triton function. What Python runs here is the emitter's text, and none of the user's."""
    import triton

    epilogue = Epilogue(parse(expression, [CORE, *names]), tuple(Operand(name, "element") for name in names))
    name = f"compute_{digest(to_source.triton(epilogue))[:16]}"  # Triton's cache may know it only by its name
    code, path, scope = to_source.triton(epilogue, name), f"<{name}>", {"__name__": __name__, "tl": triton.language}
    linecache.cache[path] = len(code), None, code.splitlines(keepends=True), path  # where Triton reads its source
    exec(compile(code, path, "exec"), scope)
    return triton.jit(scope[name])


def _pointers(types: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[int, ...]]:
    if isinstance(types, tuple):
        for place, each in enumerate(types):
            yield from _pointers(each, (*path, place))
    elif types.startswith("*"):
        yield path


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
