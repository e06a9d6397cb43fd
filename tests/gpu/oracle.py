"""PyTorch in float64, which shares no code with fe_tuner's own references."""

import itertools
import math
from random import Random

import fe_tuner

try:
    import torch
except ImportError:  # the tests that need it are skipped
    torch = None

# float32 may use TF32. FP8's are a quarter of a rounding, since eight whole ones would let anything pass.
ROUNDING = {"float16": 2**-11, "bfloat16": 2**-8, "float32": 2**-11, "float8_e4m3fn": 2**-6, "float8_e5m2": 2**-5}


def empty(tensor):
    """A slice starts 16 bytes into a buffer of NaN."""
    if tensor.is_slice:
        buffer = torch.full((tensor.span + 16,), math.nan, dtype=getattr(torch, tensor.dtype), device="cuda")
        return buffer.as_strided(tensor.shape, tensor.strides, 16 // tensor.itemsize)
    return torch.empty_strided(tensor.shape, tensor.strides, dtype=getattr(torch, tensor.dtype), device="cuda")


def _random_values(tensor, random, generator, is_attention):
    if tensor.role == "lengths":
        [longest] = tensor.limits
        others = [random.choice([0, 1, longest, *[random.randint(1, longest)] * 3]) for _ in range(tensor.shape[0] - 1)]
        return [random.randint(longest // 2 + 1, longest), *others]
    if tensor.role == "offsets":
        total, longest = tensor.limits
        lengths = [random.choice([0, longest, random.randint(1, longest)]) for _ in range(tensor.shape[0] - 2)]
        return [min(total, end) for end in itertools.accumulate([0, random.randint(1, longest), *lengths])]
    if tensor.role == "pages":
        return torch.randint(tensor.limits[0] + 1, tensor.shape, generator=generator, device="cuda")
    if tensor.role == "seed":
        return [random.randrange(2**62)]
    if tensor.role == "scale":  # FP8 data has a deviation of 8
        usual = {"scale_y": 2, "scale_c": 2, "scale_ds": 64}.get(tensor.name, 8 if tensor.name[0] == "s" else 1 / 8)
        return [usual * random.uniform(0.8, 1.2)]
    values = torch.randn(tensor.shape, generator=generator, device="cuda")
    if is_attention and tensor.name in ("mask", "bias"):
        values[0, 0, 2:3] = values[-1, -1, -1, : tensor.shape[3] * 2 // 3] = -math.inf
    return values > -1 if tensor.dtype == "bool" else values * (8 if "float8" in tensor.dtype else 1)


def random_inputs(graph, seed=0, exact_in_tf32=False):
    random, generator = Random(seed), torch.Generator("cuda").manual_seed(seed)
    drawn = {t: _random_values(t, random, generator, graph.op.startswith("sdpa")) for t in graph.inputs}
    inputs = {t.name: empty(t).copy_(torch.as_tensor(values)) for t, values in drawn.items()}
    if "norm" not in graph.op and {"activation", "epilogue"} & graph.arguments.keys():
        # Sums of about 2, where activations differ from each other.
        second = f"descale_{graph.inputs[1].name}"
        inputs.get(second, inputs[graph.inputs[1].name]).mul_(2 / math.sqrt(graph.plain.sum_length))
    if "rstd" in inputs and "norm" in graph.op:
        for name, values in zip(("mean", "rstd"), statistics(graph, inputs["x"].double(), 1e-5)):
            inputs[name].copy_(values)
    if exact_in_tf32:
        for name in ("q", "k", "v", "do"):
            inputs[name].copy_(inputs[name].half())  # which has as many digits
    if graph.op == "sdpa_backward":
        o, stats = attention_of(graph, _real(inputs))
        inputs["o"].copy_(o / inputs.get("descale_o", 1))
        inputs["stats"].copy_(stats)
    return list(inputs.values())


def _real(inputs):
    """In float64, with FP8's scales applied."""
    return {
        name: tensor.detach().double().contiguous() * inputs.get(f"descale_{name}", 1)
        if tensor.is_floating_point()
        else tensor
        for name, tensor in inputs.items()
    }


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


def activated(arguments, y):
    functional, name = torch.nn.functional, arguments.get("activation")
    if name == "gelu_tanh":
        return functional.gelu(y, approximate="tanh")
    if name == "leaky_relu":
        return functional.leaky_relu(y, arguments.get("negative_slope", 0.01))
    return getattr(functional, name)(y) if name else y


def evaluated(expression, values, like):
    """Each output. Python itself evaluates the expression."""
    own = {
        "gelu_tanh": lambda x: activated({"activation": "gelu_tanh"}, x),
        "leaky_relu": lambda x, slope: torch.where(x < 0, x * slope, x),
        "where": lambda x, a, b: torch.where(like.new_zeros(()) + x <= 0, like.new_zeros(()) + b, a),
        "minimum": lambda *both: torch.minimum(*(like.new_zeros(()) + each for each in both)),
        "maximum": lambda *both: torch.maximum(*(like.new_zeros(()) + each for each in both)),
    }
    return list(eval(f"{expression},", vars(torch) | vars(torch.nn.functional) | values | own))


def prologue(graph, inputs):
    """What the convolution reads, before any padding."""
    x = inputs["x"]
    if "prologue" not in graph.arguments:
        return x
    values = {name: each[(..., *[None] * (x.ndim - 2) * (each.ndim < 3))] for name, each in inputs.items()}
    return evaluated(graph.arguments["prologue"], values, x)[0].to(getattr(torch, graph.dtype)).double()


def epilogue(graph, y, inputs):
    """Each output."""
    arguments, pixels = graph.arguments, (..., *[None] * (0 if graph.op == "matmul" else y.ndim - 2))
    if graph.op == "layer_norm":
        pixels = (*pixels, slice(None))
    values = [
        inputs[t.name] if o.kind == "element" else inputs[t.name][pixels]
        for o, t in zip(graph.epilogue.operands, graph.operands)
    ]
    if "epilogue" in arguments:
        return evaluated(arguments["epilogue"], dict(zip(arguments.get("operands", ()), values)) | {"y": y}, y)
    terms = {tensor.name: value for tensor, value in zip(graph.anonymous.operands, values)}
    y = y * terms.get("channel_scale", 1) + terms.get("bias", 0) + terms.get("sample_bias", 0)
    if arguments.get("residual_last"):
        return [activated(arguments, y) + terms["residual"]]
    return [activated(arguments, y + terms.get("residual", 0))]


def statistics(graph, x, eps):
    groups = x.reshape(len(x), graph.groups, -1) if graph.groups else x.transpose(0, 1).flatten(1)
    return groups.mean(-1), (groups.var(-1, correction=0) + eps) ** -0.5


def _by_channel(graph, values):
    return values.repeat_interleave(graph.x[1] // values.shape[-1], -1)[(..., *[None] * len(graph.x[2:]))]


def normalized(graph, inputs, mean, rstd):
    y = (inputs["x"] - _by_channel(graph, mean)) * _by_channel(graph, rstd)
    return y * _by_channel(graph, inputs["weight"]) + _by_channel(graph, inputs["bias"]) if graph.affine else y


def norm_gradients(graph, inputs):
    """By autograd, with the epsilon for each group that gives the rstd of the inputs."""
    with torch.enable_grad():
        leaves = [inputs[name].requires_grad_() for name in ("x", "weight", "bias") if name in inputs][
            : 1 + 2 * graph.affine
        ]
        eps = inputs["rstd"] ** -2 - statistics(graph, leaves[0].detach(), 0)[1] ** -2
        y = normalized(graph, inputs, *statistics(graph, leaves[0], eps))
    pixels = (..., *[None] * (y.ndim - 2))
    values = {
        operand.name: inputs[tensor.name].detach()[... if operand.kind == "element" else pixels]
        for operand, tensor in zip(graph.gradient.operands, graph.operands)
    }
    as_given = normalized(graph, inputs, inputs["mean"], inputs["rstd"]).detach()
    [gradient] = evaluated(graph.arguments.get("gradient", "dy"), values | {"y": as_given}, as_given)
    dx, *others = torch.autograd.grad(y, leaves, gradient)
    if graph.given_sums:
        mean, rstd, slope, shift = (_by_channel(graph, inputs[name]) for name in ("mean", "rstd", "dweight", "dbias"))
        taken = ((inputs["x"].detach() - mean) * rstd * slope + shift) * graph.x[1] / dx.numel()
        dx, others = (gradient - taken) * rstd * (_by_channel(graph, leaves[1].detach()) if graph.affine else 1), []
    dx = dx + inputs["residual"] if graph.residual else dx
    total = dx.to(getattr(torch, graph.dtype)).double().transpose(0, 1).flatten(1).sum(1)
    return [dx, *others, *[gradient] * graph.keep_gradient, *[total] * graph.dx_sum]


def layer_norm(graph, inputs):
    """Either pass."""
    leaves = [inputs[name].requires_grad_() for name in ("x", "weight")[: 1 + graph.affine]]
    if len(graph.weights) > 1:
        leaves.append(inputs.get("bias", torch.zeros_like(leaves[1])).requires_grad_())
    norm = torch.nn.functional.rms_norm if graph.rms else torch.nn.functional.layer_norm
    y = norm(leaves[0], leaves[0].shape[-1:], *leaves[1:], eps=graph.eps)
    if graph.op == "layer_norm":
        return epilogue(graph, y.detach(), inputs)
    dx, *others = torch.autograd.grad(y, leaves, inputs["dy"])
    return [dx, *others, *[dx.flatten(0, -2).sum(0)] * graph.dx_sum]


def with_sums(graph, outputs, inputs):
    """The outputs, and any sums or statistics of the first as it is stored."""
    arguments, axis = graph.arguments, -1 if graph.op == "matmul" else 1
    if not {"sums", "stats"} & arguments.keys():
        return outputs
    values = {name: inputs[name] for name in arguments.get("operands", ())}
    values["y"] = outputs[0].to(getattr(torch, graph.dtype)).double()
    rows = {name: each.movedim(axis, -1).flatten(0, -2) if each.ndim > 1 else each for name, each in values.items()}
    if "stats" in arguments:
        return [*outputs, rows["y"].mean(0), (rows["y"].var(0, correction=0) + arguments.get("eps", 1e-5)) ** -0.5]
    return outputs + [each.sum(0) for each in evaluated(arguments["sums"], rows, rows["y"])]


def alibi_slopes(heads):
    whole = 2 ** int(math.log2(heads))
    slopes = [2 ** (-8 * (head + 1) / whole) for head in range(whole)]
    return slopes if whole == heads else slopes + alibi_slopes(2 * whole)[::2][: heads - whole]


def attention(arguments, q, k, v, bias=0, kept=1):
    k, v = (tensor.repeat_interleave(q.shape[1] // tensor.shape[1], dim=1) for tensor in (k, v))
    scores = q @ k.mT * arguments.get("scale", 1 / math.sqrt(q.shape[3])) + bias
    causal, (queries, keys) = arguments.get("causal"), scores.shape[2:]
    own = torch.arange(queries, device=q.device)[:, None] + (keys - queries) * (causal == "bottom_right")
    ahead = torch.arange(keys, device=q.device) - own
    if arguments.get("alibi"):
        scores = scores + scores.new_tensor(alibi_slopes(q.shape[1]))[:, None, None] * ahead
    before, after = arguments.get("window", (math.inf, 0 if causal else math.inf))
    scores = scores.masked_fill((ahead > after) | (ahead < -before), -math.inf)
    blind = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1) * ~blind
    return weights * kept / (1 - arguments.get("dropout", 0)) @ v, scores.detach().logsumexp(-1, keepdim=True)


def dropout_mask(graph, seed):
    """Seen from outside: with equal scores and one-hot values, an output is zero where its key was dropped."""
    (batch, heads, queries, _), (_, kv_heads, keys, _) = graph.q, graph.k
    plan = fe_tuner.tune(
        fe_tuner.sdpa((batch, heads, queries, 128), (batch, kv_heads, keys, 128), dropout=graph.dropout), 1
    )
    q, k, v = (empty(tensor).zero_() for tensor in plan.graph.inputs[:3])
    one_hot = torch.eye(keys, keys + 128, device="cuda")
    parts = [plan(q, k, v.copy_(one_hot[:, first : first + 128]), seed) for first in range(0, keys, 128)]
    return torch.cat(parts, dim=3)[..., :keys] > 0


def attention_of(graph, inputs):
    """One sequence at a time, cut out of the padded, ragged or paged tensors."""
    arguments, scores = graph.arguments, (*graph.q[:3], graph.k[2])
    q = inputs["q"]
    o, stats = q.new_zeros(*q.shape[:-1], graph.v[3]), q.new_full((*scores[:3], 1), -math.inf)
    bias = inputs.get("bias", q.new_zeros(())).expand(scores)
    if "mask" in inputs:
        bias = bias.masked_fill(~inputs["mask"], -math.inf)
    kept = dropout_mask(graph, inputs["seed"]) if "seed" in inputs else q.new_ones(()).expand(scores)

    def sequence(tensor, side, b):
        if f"{side}_offsets" in inputs:
            return tensor[slice(*inputs[f"{side}_offsets"][b : b + 2].tolist())].transpose(0, 1)[None]
        paged = side == "kv" and "page_table" in inputs
        whole = tensor[inputs["page_table"][b].long()].transpose(0, 1).flatten(1, 2) if paged else tensor[b]
        return whole[None, :, : int(inputs[f"{side}_len"][b]) if f"{side}_len" in inputs else None]

    for b in range(scores[0]):
        own = [sequence(inputs[name], "q" if name == "q" else "kv", b) for name in "qkv"]
        part = (slice(b, b + 1), slice(None), slice(own[0].shape[2]), slice(own[1].shape[2]))
        result, stats[part[:3]] = attention(arguments, *own, bias[part], kept[part])
        sequence(o, "q", b).copy_(result)
    return o, stats


def expected(graph, inputs, rounds_first=False):
    """With `rounds_first`, a product is rounded before its epilogue, as it is where that is a kernel of its own."""
    arguments, real = graph.arguments, _real({tensor.name: value for tensor, value in zip(graph.inputs, inputs)})

    def rounded(y):
        return y.to(getattr(torch, graph.dtype)).double() if rounds_first and "float8" not in graph.dtype else y

    # Autograd's own thread can abort a process that ends just after it has run (pytorch/pytorch#190489).
    with (
        torch.backends.cudnn.flags(enabled=False),
        torch.autograd.set_multithreading_enabled(False),
        torch.enable_grad(),
    ):
        if graph.op in ("conv", "conv_transpose"):
            y = convolution(arguments, prologue(graph, real), real["w"], graph.op != "conv")
            return with_sums(graph, epilogue(graph.plain, rounded(y), real), real)
        if graph.op == "matmul":
            return with_sums(graph, epilogue(graph.plain, rounded(real["a"] @ real["b"]), real), real)
        if graph.op.startswith("layer_norm"):
            return layer_norm(graph, real)
        if graph.op.endswith("norm"):
            found = (real["mean"], real["rstd"]) if graph.given_stats else statistics(graph, real["x"], graph.eps)
            return epilogue(graph, normalized(graph, real, *found), real) + list(found) * graph.stats
        if graph.op.endswith("norm_backward"):
            return norm_gradients(graph, real)
        if graph.op == "sdpa":
            return list(attention_of(graph, real))[: len(graph.outputs)]
        if graph.op == "sdpa_backward":
            leaves = [real[tensor.name[1:]].requires_grad_() for tensor in graph.outputs]
            return torch.autograd.grad(attention_of(graph, real)[0], leaves, real["do"])
        leaf = torch.zeros(graph.outputs[0].shape, dtype=torch.float64, device=inputs[0].device, requires_grad=True)
        return torch.autograd.grad(convolution(arguments, real.get("x", leaf), real.get("w", leaf)), leaf, real["dy"])


def roundings(found, wanted, dtype):
    """The largest error, in roundings of the largest value. The inputs are standard normal, so that is at least 1."""
    assert found.shape == wanted.shape
    difference = torch.where(found.double() == wanted, 0, found.double() - wanted)
    error = difference.abs().max() / wanted.nan_to_num(neginf=0).abs().max().clamp(min=1)
    return error.nan_to_num(nan=math.inf).item() / ROUNDING[dtype]


def error_of(graph, inputs, results):
    """Against the closer of the two definitions, since a steep epilogue magnifies a rounding of its product."""
    results = results if isinstance(results, tuple | list) else [results]
    ways = (False, True) if "epilogue" in graph.arguments and "norm" not in graph.op else (False,)
    return min(_error(graph, inputs, results, expected(graph, inputs, rounds_first)) for rounds_first in ways)


def _error(graph, inputs, results, references):
    named, errors = {tensor.name: value for tensor, value in zip(graph.inputs, inputs)}, []
    for tensor, found, wanted in zip(graph.outputs, results, references, strict=True):
        dtype = graph.dtype
        if f"scale_{tensor.name}" in named:
            wanted = (wanted * named[f"scale_{tensor.name}"]).clamp(
                *(sign * torch.finfo(found.dtype).max for sign in (-1, 1))
            )
        elif "float8" in dtype:
            dtype = "bfloat16"
        errors.append(roundings(found, wanted, dtype))
    return max(errors)


def assert_right(plan, seed=0):
    # Where a query sees one key, dq is a difference of equal sums. TF32's rounding of the inputs leaves 10 to 30
    # roundings of that at a head size of 264, in any kernel. Inputs of 16 bits have no such rounding.
    inputs = random_inputs(plan.graph, seed, (plan.graph.op, plan.graph.dtype) == ("sdpa_backward", "float32"))
    out = [empty(tensor).fill_(5) for tensor in plan.graph.outputs]
    plan(*inputs, out=out)
    error = error_of(plan.graph, inputs, out)
    assert error < 8, f"{error:.1f} roundings off, {sum(int(t.float().isnan().sum()) for t in out)} NaN: {plan}"
    for tensor, found in zip(plan.graph.outputs, out):
        if tensor.is_slice:
            found.fill_(math.nan)
            assert found.as_strided((tensor.span + 16,), (1,), 0).isnan().all(), f"it wrote in the gaps: {plan}"
