"""The operations written out as loops in NumPy."""

import math

import numpy as np

from fe_tuner.ops.references import fill_inputs, reference


class NumpyMemory:
    xp = np

    def __init__(self, graph):
        self.arrays = {tensor.name: np.full(tensor.shape, np.nan) for tensor in graph.inputs + graph.outputs}
        self.random = np.random.default_rng(0)

    def read(self, tensor, *indices):
        indices = np.broadcast_arrays(*indices)
        inside = np.all([(index >= 0) & (index < size) for index, size in zip(indices, tensor.shape)], axis=0)
        return np.where(inside, self.arrays[tensor.name][tuple(index * inside for index in indices)], 0.0)

    def write(self, tensor, values, *indices):
        indices = np.broadcast_arrays(*indices)
        inside = np.all([index >= 0 for index in indices], axis=0)
        self.arrays[tensor.name][tuple(index[inside] for index in indices)] = values.reshape(inside.shape)[inside]

    def dropout_mask(self, dumping):
        kept = dumping.outputs[-1]
        self.arrays.setdefault(kept.name, (self.random.random(kept.shape) > dumping.dropout) * 1.0)
        return kept

    def randomize(self, tensor, mean=0.0, deviation=1.0):
        self.arrays[tensor.name][...] = self.random.normal(mean, deviation, tensor.shape)


def convolve_by_definition(graph, arrays):
    image, weights, response = (arrays[tensor.name] for tensor in graph.tensors)
    filters, channels = len(weights) // graph.groups, weights.shape[1]
    for position in np.ndindex(response.shape[2:]):
        for tap in np.ndindex(weights.shape[2:]):
            geometry = zip(position, tap, graph.stride, graph.padding, graph.dilation)
            pixel = [p * step - before + r * gap for p, r, step, (before, _), gap in geometry]
            if not all(0 <= index < size for index, size in zip(pixel, image.shape[2:])):
                continue
            for group in range(graph.groups):
                c, k = slice(group * channels, (group + 1) * channels), slice(group * filters, (group + 1) * filters)
                x, w, y = image[:, c, *pixel], weights[k, :, *tap], response[:, k, *position]
                if graph.op == "conv":
                    y += x @ w.T
                elif graph.op == "conv_wgrad":
                    w += y.T @ x
                else:
                    x += y @ w
    return {tensor.name: array for tensor, array in zip(graph.tensors, (image, weights, response))}


ACTIVATIONS = {
    None: lambda x, slope: x,
    "relu": lambda x, slope: np.maximum(x, 0),
    "relu6": lambda x, slope: np.clip(x, 0, 6),
    "leaky_relu": lambda x, slope: np.where(x > 0, x, slope * x),
    "gelu": lambda x, slope: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x, slope: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x, slope: x / (1 + np.exp(-x)),
    "sigmoid": lambda x, slope: 1 / (1 + np.exp(-x)),
    "tanh": lambda x, slope: np.tanh(x),
    "hardsigmoid": lambda x, slope: np.clip(x + 3, 0, 6) / 6,
    "hardswish": lambda x, slope: x * np.clip(x + 3, 0, 6) / 6,
    "elu": lambda x, slope: np.where(x > 0, x, np.expm1(-abs(x))),
    "mish": lambda x, slope: x * np.tanh(np.logaddexp(x, 0)),
}


FUNCTIONS = {
    **{name: lambda x, slope=0.01, f=f: f(x, slope) for name, f in ACTIVATIONS.items() if name},
    **{name: getattr(np, name) for name in ("abs", "cos", "exp", "log", "maximum", "minimum", "sin", "sqrt")},
    "erf": np.vectorize(math.erf),
    "softplus": lambda x: np.logaddexp(x, 0),
    "where": lambda x, a, b: np.where(np.greater(x, 0) | np.isnan(x), a, b),
}


@np.errstate(all="ignore")
def finish_by_definition(graph, y, arrays):
    """Each output, by name. Python itself evaluates an expression, and a short form is written out."""
    settings, pixels = graph.arguments, (..., *[None] * (0 if graph.op == "matmul" else y.ndim - 2))
    if graph.op == "layer_norm":
        pixels = (*pixels, slice(None))
    values = {
        operand.name: arrays[tensor.name] if operand.kind == "element" else arrays[tensor.name][pixels]
        for operand, tensor in zip(graph.epilogue.operands, graph.operands)
    }
    if "epilogue" in settings:
        outputs = eval(f"{settings['epilogue']},", FUNCTIONS | values | {"y": y})
    else:
        terms = {tensor.name: value for tensor, value in zip(graph.anonymous.operands, values.values())}
        y = y * terms.get("channel_scale", 1) + terms.get("bias", 0) + terms.get("sample_bias", 0)
        first, last = (0, terms["residual"]) if settings.get("residual_last") else (terms.get("residual", 0), 0)
        outputs = [ACTIVATIONS[settings.get("activation")](y + first, settings.get("negative_slope", 0.01)) + last]
    return {tensor.name: output for tensor, output in zip(graph.outputs, outputs)}


def _group_means(graph, values):
    """Each element's group's mean, and then one for each group."""
    if not graph.groups:
        means = values.mean((0, *range(2, values.ndim)))
        return _by_channel(graph, means), means
    means = values.reshape(graph.x[0], graph.groups, -1).mean(-1)
    return _by_channel(graph, means.repeat(graph.group_channels, 1)), means


def _by_channel(graph, values):
    return np.asarray(values)[(..., *[None] * len(graph.x[2:]))]


def normalize_by_definition(graph, arrays):
    means, mean = _group_means(graph, arrays["x"])
    variances, variance = _group_means(graph, (arrays["x"] - means) ** 2)
    y = (arrays["x"] - means) / np.sqrt(variances + graph.eps)
    if graph.given_stats:
        y = (arrays["x"] - _by_channel(graph, arrays["mean"])) * _by_channel(graph, arrays["rstd"])
    y = y * _by_channel(graph, arrays["weight"]) + _by_channel(graph, arrays["bias"]) if graph.affine else y
    return finish_by_definition(graph, y, arrays) | {"mean": mean, "rstd": (variance + graph.eps) ** -0.5}


def differentiate_a_norm_by_definition(graph, arrays):
    mean, rstd = (_by_channel(graph, arrays[name].repeat(graph.group_channels, -1)) for name in ("mean", "rstd"))
    weight, bias = (_by_channel(graph, arrays[name]) for name in ("weight", "bias")) if graph.affine else (1, 0)
    normal, others = (arrays["x"] - mean) * rstd, (0, *range(2, len(graph.x)))
    values = {
        operand.name: arrays[tensor.name] if operand.kind == "element" else _by_channel(graph, arrays[tensor.name])
        for operand, tensor in zip(graph.gradient.operands, graph.operands)
    }
    g = eval(graph.arguments.get("gradient", "dy"), FUNCTIONS | values | {"y": normal * weight + bias})
    dx = rstd * (g * weight - _group_means(graph, g * weight)[0] - normal * _group_means(graph, g * weight * normal)[0])
    if graph.given_sums:
        slope, shift = (_by_channel(graph, arrays[name]) * graph.x[1] / g.size for name in ("dweight", "dbias"))
        dx = rstd * weight * (g - shift - normal * slope)
    dx = dx + arrays["residual"] if graph.residual else dx
    return {
        "dx": dx,
        "dweight": (g * normal).sum(others),
        "dbias": g.sum(others),
        "gradient": g,
        "dx_sum": dx.sum(others),
    }


def layer_norm_by_definition(graph, arrays):
    x, weight = arrays["x"], arrays["weight"] if graph.affine else 1
    rstd = ((x**2).mean(-1, keepdims=True) if graph.rms else x.var(-1, keepdims=True)) + graph.eps
    normal, rstd = (x - x.mean(-1, keepdims=True) * (not graph.rms)) * rstd**-0.5, rstd**-0.5
    if graph.op == "layer_norm":
        return finish_by_definition(graph, normal * weight + (arrays["bias"] if len(graph.weights) > 1 else 0), arrays)
    dy, rows, channels = arrays["dy"], tuple(range(x.ndim - 1)), x.shape[-1]
    jacobian = np.eye(channels) - ((not graph.rms) + normal[..., None] * normal[..., None, :]) / channels
    dx = (jacobian @ (dy * weight)[..., None])[..., 0] * rstd
    return {"dx": dx, "dweight": (dy * normal).sum(rows), "dbias": dy.sum(rows), "dx_sum": dx.sum(rows)}


def _length(graph, arrays, side, b):
    if f"{side}_offsets" in arrays:
        return int(arrays[f"{side}_offsets"][b + 1] - arrays[f"{side}_offsets"][b])
    return int(arrays[f"{side}_len"][b]) if f"{side}_len" in arrays else (graph.q if side == "q" else graph.k)[2]


def _place(graph, arrays, side, b, h, s):
    if f"{side}_offsets" in arrays:
        return int(arrays[f"{side}_offsets"][b]) + s, h
    if side == "kv" and graph.page_size:
        return arrays["page_table"][b, s // graph.page_size].astype(int), h, s % graph.page_size
    return b, h, s


def attend_by_definition(graph, arrays):
    names = ("o", "dq", "dk", "dv", *["dbias"] * bool(graph.bias))
    results = {name: np.zeros(graph.tensors[name].shape) for name in names}
    results["stats"] = np.full(graph.tensors["stats"].shape, -np.inf)
    before, after = graph.window or (math.inf, 0 if graph.causal else math.inf)
    for b, h, s in np.ndindex(graph.q[:3]):
        queries, keys = (_length(graph, arrays, side, b) for side in ("q", "kv"))
        own = s + (keys - queries) * (graph.causal == "bottom_right")
        seen = np.array([j for j in range(keys) if own - before <= j <= own + after and s < queries], dtype=int)
        bias_row = graph.bias and (b % graph.bias[0], h % graph.bias[1], s % graph.bias[2])
        if graph.mask:
            seen = seen[arrays["mask"][b % graph.mask[0], h % graph.mask[1], s % graph.mask[2], seen] > 0]
        if graph.bias:
            seen = seen[arrays["bias"][*bias_row, seen] > -np.inf]
        if not len(seen):
            continue
        row = _place(graph, arrays, "q", b, h, s)
        k_rows, v_rows = (_place(graph, arrays, "kv", b, h * kv[1] // graph.q[1], seen) for kv in (graph.k, graph.v))
        q, k, v = arrays["q"][row], arrays["k"][k_rows], arrays["v"][v_rows]
        scores = k @ q * graph.score_scale + (arrays["bias"][*bias_row, seen] if graph.bias else 0)
        weights = np.exp(scores + graph.alibi * graph.alibi_slopes[h] * (seen - own))
        p, kept = weights / weights.sum(), arrays["kept"][b, h, s, seen] / (1 - graph.dropout) if graph.dropout else 1
        results["o"][row], results["stats"][b, h, s] = p * kept @ v, np.log(weights.sum())
        if graph.op == "sdpa_backward":
            do = arrays["do"][row]
            ds = (np.diag(p) - np.outer(p, p)) @ (kept * (v @ do))
            results["dq"][row] = ds @ k * graph.score_scale
            results["dk"][k_rows] += np.outer(ds, q) * graph.score_scale
            results["dv"][v_rows] += np.outer(p * kept, do)
            if graph.bias:
                results["dbias"][*bias_row, seen] += ds
    return results


@np.errstate(all="ignore")
def begin_by_definition(graph, arrays):
    """What the convolution reads, before any padding. Python itself evaluates a prologue."""
    settings, x = graph.arguments, arrays["x"]
    if "prologue" not in settings:
        return x
    values = {name: each[(..., *[None] * (x.ndim - 2) * (each.ndim < 3))] for name, each in arrays.items()}
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16; the backend's tests run without it)

    return eval(settings["prologue"], values | FUNCTIONS).astype(graph.dtype).astype(float)


@np.errstate(all="ignore")
def add_up_by_definition(graph, y, inputs):
    """The sums, or the statistics, of this first output."""
    settings, axis = graph.arguments, -1 if graph.op == "matmul" else 1

    def in_rows(values):
        return np.moveaxis(values, axis, -1).reshape(-1, y.shape[axis]) if values.ndim > 1 else values

    values = {name: in_rows(inputs[name]) for name in settings.get("operands", ())} | {"y": in_rows(y)}
    if "stats" in settings:
        return {"mean": values["y"].mean(0), "rstd": (values["y"].var(0) + settings.get("eps", 1e-5)) ** -0.5}
    return dict(zip(("sum", "sum2"), (each.sum(0) for each in eval(f"{settings['sums']},", FUNCTIONS | values))))


def has_sums(graph):
    return graph.plain != graph and {"sums", "stats"} & graph.arguments.keys()


def evaluate(graph, inputs):
    if has_sums(graph):
        results = evaluate(graph.plain, inputs)
        return results | add_up_by_definition(graph, results[graph.outputs[0].name], inputs)
    if graph.plain != graph:
        return evaluate(graph.plain, inputs | {"x": begin_by_definition(graph, inputs)})
    arrays = {name: array * inputs.get(f"descale_{name}", 1) for name, array in inputs.items()}
    arrays |= {tensor.name: np.zeros(tensor.shape) for tensor in graph.outputs}
    if "sdpa" in graph.op:
        results = attend_by_definition(graph, arrays)
    elif graph.op.startswith("layer_norm"):
        results = layer_norm_by_definition(graph, arrays)
    elif graph.op.endswith("norm"):
        results = normalize_by_definition(graph, arrays)
    elif graph.op.endswith("norm_backward"):
        results = differentiate_a_norm_by_definition(graph, arrays)
    else:
        name = graph.outputs[0].name
        sums = arrays["a"] @ arrays["b"] if graph.op == "matmul" else convolve_by_definition(graph, arrays)[name]
        results = finish_by_definition(graph, sums, arrays)
    largest = {"float8_e4m3fn": 448, "float8_e5m2": 57344}
    return {
        t.name: np.clip(results[t.name] * inputs[f"scale_{t.name}"], -largest[t.dtype], largest[t.dtype])
        if t.dtype in largest
        else results[t.name]
        for t in graph.outputs
    }


def solved(graph, hard=False, **inputs):
    memory = NumpyMemory(graph)
    fill_inputs(graph, memory, hard)
    if graph.op == "sdpa" and graph.dropout:
        reference(graph, memory, True)  # draws the mask
    memory.arrays |= {name: np.array(value, dtype=float) for name, value in inputs.items()}
    memory.arrays |= evaluate(graph, memory.arrays)
    return memory
