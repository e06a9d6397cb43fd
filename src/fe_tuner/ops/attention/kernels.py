"""The kernels round cuDNN's attention: one puts inputs as cuDNN takes them, one settles what it leaves open."""

import math
from collections.abc import Iterable
from pathlib import Path

from ..kernel import Kernel, cuda_source, dtype_code
from ..tensor import Tensor, packed, scale_tensor
from .spec import AttentionSpec

PROBABILITY_SCALE = 256.0  # for FP8: the largest power of two by which 1 still fits
_THREADS = 128
_C_TYPES = {"int32": "int", "int64": "i64", "float32": "float"}


def _ragged(graph: AttentionSpec) -> list[Tensor]:
    return [tensor for tensor in graph.inputs + graph.outputs if len(tensor.shape) == 3]


def temporaries(graph: AttentionSpec) -> tuple[Tensor, ...]:
    tensors = []
    if graph.ragged:
        tensors.append(packed("offsets_valid'", (1,), "int32"))
        tensors += [packed(f"{side}_len'", graph.q[:1], "int32") for side in ("q", "kv")[: 1 if graph.page_size else 2]]
        tensors += [packed(f"{tensor.name}_starts'", (graph.q[0] + 1,), "int64") for tensor in _ragged(graph)]
    if given := [shape for shape in (graph.mask, graph.bias) if shape]:
        batch, heads, queries, keys = map(max, zip(*given))
        # cuDNN's backward pass gives wrong gradients when the queries share one row.
        shape = (batch, heads, graph.q[2] if graph.backward else queries, keys)
        if graph.mask or shape != graph.bias:
            tensors.append(packed("bias'", shape, graph.dtype))
    if graph.backward and (graph.lengths or graph.ragged):
        tensors.append(graph.tensors["stats"]._replace(name="stats'"))
    if graph.fp8:
        tensors += map(scale_tensor, ["scale_p'", "descale_p'"] + (["descale_ds'"] if graph.backward else []))
    return tuple(tensors)


def row_macro(strides: Iterable[int], indices: str = "bhs") -> str:
    """The body of a macro of these indices that gives where a row starts. Further dimensions are ignored."""
    return "(" + " + ".join(f"({index}) * {stride}LL" for index, stride in zip(indices, strides)) + ")"


def _row(graph: AttentionSpec, tensor: Tensor) -> str:
    first, head, *rest = (stride * (size > 1) for size, stride in zip(tensor.shape, tensor.strides))
    if len(tensor.shape) == 3:
        return f"(({graph.offsets_of(tensor.name)}[b] + (s)) * {first}LL + (h) * {head}LL)"
    if graph.page_size and tensor.name in ("k", "v"):
        return f"(PAGE(b, s) * {first}LL + (h) * {head}LL + (s) % PAGE_SIZE * {rest[0]}LL)"
    return row_macro([first, head, *rest])


def variable(tensor: Tensor) -> str:
    """A buffer's name in C. A temporary's has `made_` in front."""
    if tensor.name.endswith("'"):
        return f"made_{tensor.name[:-1]}"
    return "upstream" if tensor.name == "do" else tensor.name


def constants_for(graph: AttentionSpec, buffers: Iterable[Tensor]) -> dict[str, object]:
    """What a kernel knows of the graph, if it takes these buffers as parameters."""
    tensors = {variable(tensor): tensor for tensor in buffers}
    constants: dict[str, object] = {f"HAS_{name.upper()}": 1 for name in tensors}
    constants |= {f"{v.upper()}_ROW(b, h, s)": _row(graph, t) for v, t in tensors.items() if len(t.shape) > 2}
    for side, longest in (("q", graph.q[2]), ("kv", graph.k[2])):
        arrays = (f"{name}[b]" for name in (f"made_{side}_len", f"{side}_len") if name in tensors)
        constants[f"{side.upper()}_LEN(b)"] = next(arrays, longest)
    sizes = (*graph.q, graph.k[1], *graph.v[1:], *(graph.ragged or (0, 0)))
    names = ("BATCH", "HEADS", "QUERIES", "SIZE", "K_HEADS", "V_HEADS", "KEYS", "VALUE_SIZE", "Q_TOKENS", "KV_TOKENS")
    endless = graph.q[2] + graph.k[2]
    before, after = (endless if bound is None else min(bound, endless) for bound in graph.band)
    constants |= dict(zip(names, sizes))
    return constants | {
        "PARAMETERS": ", ".join(f"{_C_TYPES.get(t.dtype, 'void')}* {name}" for name, t in tensors.items()),
        "DTYPE": dtype_code(graph.dtype),
        "ITEM_BYTES": graph.inputs[0].itemsize,
        "BEFORE": before,
        "AFTER": after,
        "BOTTOM_RIGHT": int(graph.causal == "bottom_right"),
        "SCALE": f"(float){graph.score_scale!r}",
        "SLOPES": str(graph.alibi_slopes)[1:-1] if graph.alibi else 0,
        "ALIBI": int(graph.alibi),
        "PAGE_SIZE": graph.page_size or 1,
        "PAGES": graph.pages or 0,
        "PAGE(b, s)": "max(0, min(page_table[(b) * (i64)((KEYS - 1) / PAGE_SIZE + 1) + (s) / PAGE_SIZE], PAGES - 1))",
    }


def _kernel(graph: AttentionSpec, file: str, name: str, threads: int, **constants: object) -> tuple[Kernel, ...]:
    tensors = graph.inputs + graph.outputs + graph.temporaries
    source = cuda_source(Path(__file__).with_name(file), **constants_for(graph, tensors) | constants)
    operands = tuple(tensor.name for tensor in tensors)
    return (Kernel(name, source, operands, -(-threads // _THREADS), _THREADS, may_start_early=True),)


def prepare(graph: AttentionSpec) -> tuple[Kernel, ...]:
    made = {tensor.name: tensor for tensor in graph.temporaries}
    if not made:
        return ()
    run, threads = math.gcd(8, graph.k[2]), made["stats'"].span if "stats'" in made else 1
    constants: dict[str, object] = {"RUN": run, "PROBABILITY_SCALE": PROBABILITY_SCALE}
    constants["WRITE_STARTS(b)"] = " ".join(
        f"made_{t.name}_starts[b] = clamp({graph.offsets_of(t.name)}[b], {t.shape[0]}) * {t.strides[0]}LL;"
        for t in _ragged(graph)
    )
    if bias := made.get("bias'"):
        constants |= dict(zip(("MASK_BATCH", "MASK_HEADS", "MASK_QUERIES"), bias.shape))
        threads = max(threads, bias.span // run)
    return _kernel(graph, "prepare.cu", "prepare_inputs", threads, **constants)


def settle(graph: AttentionSpec, recomputes: bool = True) -> tuple[Kernel, ...]:
    """`recomputes` is for a kernel that reads the padding, as cuDNN's do."""
    if not (graph.lengths or graph.ragged):
        return ()
    rows = max(math.prod(graph.q[:3]), *(math.prod(tensor.shape[:-1]) for tensor in graph.outputs))
    recomputes = recomputes and not (graph.backward or graph.dropout)
    constants = {"RECOMPUTES": int(recomputes), "BITS": f"unsigned {'char' if graph.fp8 else 'short'}"}
    constants["SCORE_SCALE"] = "(SCALE * *descale_q * *descale_k)" if graph.fp8 else "SCALE"
    constants["VALUE_SCALE"] = "(*descale_v * *scale_o)" if graph.fp8 else "1"
    return _kernel(graph, "settle.cu", "settle_padding", rows, **constants)
