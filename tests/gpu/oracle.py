"""PyTorch in float64, which shares no code with fe_tuner's own references."""

import math

try:
    import torch
except ImportError:  # the tests that need it are skipped
    torch = None

ROUNDING = {"float16": 2**-11, "bfloat16": 2**-8, "float32": 2**-11}  # float32 may use TF32


def empty(tensor):
    return torch.empty_strided(tensor.shape, tensor.strides, dtype=getattr(torch, tensor.dtype), device="cuda")


def random_inputs(graph, seed=0):
    generator = torch.Generator("cuda").manual_seed(seed)
    inputs = {t.name: empty(t).normal_(generator=generator) for t in graph.inputs if t.role != "lengths"}
    if graph.op == "sdpa_backward":
        o, stats = attention(graph.arguments, *(inputs[name].double() for name in "qkv"))
        inputs["o"].copy_(o)
        inputs["stats"].copy_(stats)
    return list(inputs.values())


def convolution(arguments, x, w, transposed=False):
    rank = x.ndim - 2
    pairs = [pair if isinstance(pair, list) else [pair, pair] for pair in arguments.get("padding", [0] * rank)]
    settings = {name: arguments.get(name, 1) for name in ("stride", "dilation", "groups")}
    functional = torch.nn.functional
    if not transposed:
        padded = functional.pad(x, [side for pair in reversed(pairs) for side in pair])
        return getattr(functional, f"conv{rank}d")(padded, w, **settings)
    extra = arguments.get("output_padding", 0)
    whole = getattr(functional, f"conv_transpose{rank}d")(x, w, output_padding=extra, **settings)
    return whole[(..., *(slice(before, size - after) for (before, after), size in zip(pairs, whole.shape[2:])))]


def attention(arguments, q, k, v):
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    scores = q @ k.mT * arguments.get("scale", 1 / math.sqrt(q.shape[3]))
    if causal := arguments.get("causal"):
        shift = k.shape[2] - q.shape[2] if causal == "bottom_right" else 0
        scores = scores.masked_fill(~torch.ones_like(scores, dtype=torch.bool).tril(shift), -math.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1, keepdim=True)


def expected(graph, inputs):
    arguments, inputs = graph.arguments, [tensor.detach().double().contiguous() for tensor in inputs]
    with torch.backends.cudnn.flags(enabled=False):
        if graph.op in ("conv", "conv_transpose"):
            return [convolution(arguments, *inputs, transposed=graph.op == "conv_transpose")]
        if graph.op == "sdpa":
            return list(attention(arguments, *inputs))[: len(graph.outputs)]
        if graph.op == "sdpa_backward":
            leaves = [tensor.requires_grad_() for tensor in inputs[:3]]
            return torch.autograd.grad(attention(arguments, *leaves)[0], leaves, inputs[4])
        leaf = torch.zeros(graph.outputs[0].shape, dtype=torch.float64, device="cuda", requires_grad=True)
        x, w, dy = (leaf, inputs[1], inputs[0]) if graph.op == "conv_dgrad" else (inputs[0], leaf, inputs[1])
        return torch.autograd.grad(convolution(arguments, x, w), leaf, dy)


def roundings(found, wanted, dtype):
    """The largest error, in roundings of the largest value. The inputs are standard normal, so that is at least 1."""
    assert found.shape == wanted.shape
    error = (found.double() - wanted).abs().max() / wanted.abs().max().clamp(min=1)
    return error.nan_to_num(nan=math.inf).item() / ROUNDING[dtype]


def error_of(graph, inputs, results):
    results = results if isinstance(results, tuple | list) else [results]
    pairs = zip(results, expected(graph, inputs), strict=True)
    return max(roundings(found, wanted, graph.dtype) for found, wanted in pairs)


def assert_right(plan, seed=0):
    inputs = random_inputs(plan.graph, seed)
    error = error_of(plan.graph, inputs, plan(*inputs))
    assert error < 8, f"{error:.1f} roundings off: {plan}"
