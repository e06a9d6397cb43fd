"""Small graphs with each fused or attention feature, alone and in random combinations."""

import re
from random import Random

import fe_tuner
from fe_tuner.fusion.epilogue import Epilogue

ACTIVATIONS = ("relu", "relu6", "leaky_relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")
ACTIVATIONS += ("hardswish", "hardsigmoid", "elu", "mish")
DTYPES = ("float16", "bfloat16", "float32", "float8_e4m3fn", "float8_e5m2")

PRODUCTS = {
    "conv": {"x": (3, 32, 13, 11), "w": (48, 32, 3, 3), "padding": 1, "layout": "nhwc"},
    "conv_transpose": {"x": (3, 32, 7, 6), "w": (32, 24, 4, 4), "stride": 2, "padding": 1, "layout": "nhwc"},
    "matmul": {"a": (3, 50, 96), "b": (96, 80), "layout": "nt"},
}
SNAKES_OPERANDS = {"a": "channel", "r": "element", "s": "scalar"}
PRODUCT_FEATURES = {
    "alone": {},
    "bias": {"bias": True},
    "residual": {"bias": True, "residual": True, "activation": "relu"},
    **{name: {"bias": True, "activation": name} for name in ACTIVATIONS},
    "residual_last": {"bias": True, "residual": True, "activation": "silu", "residual_last": True},
    "channel_scale": {"bias": True, "channel_scale": True, "activation": "relu"},
    "bias_dtype": {"bias": True, "bias_dtype": "float32", "channel_scale": True},
    "sample_bias": {"bias": True, "sample_bias": True},
    "epilogue": {"epilogue": "y + sin(a * y)**2 / (abs(a) + s * s + 0.1) + r", "operands": SNAKES_OPERANDS},
    "several outputs": {"epilogue": "y + r, leaky_relu(y + r, 0.1)", "operands": {"r": "element"}},
    "causal padding": {"padding": ["causal", 1]},
}

ATTENTIONS = dict.fromkeys(("sdpa", "sdpa_backward"), {"q": (3, 6, 150, 128), "k": (3, 2, 200, 128)})  # noqa: RUF024
ATTENTION_FEATURES = {
    "alone": {},
    "causal": {"causal": "top_left"},
    "bottom right": {"causal": "bottom_right"},
    "lengths": {"lengths": True},
    "ragged": {"ragged": (400, 500), "causal": "top_left"},
    "paged": {"page_size": 16, "pages": 50},
    "window": {"causal": "top_left", "window": 70},
    "mask": {"mask": (3, 1, 150, 200)},
    "bias": {"bias": (1, 6, 150, 200)},
    "bias_grad": {"bias": (1, 6, 150, 200), "bias_grad": True},
    "alibi": {"causal": "top_left", "alibi": True},
    "dropout": {"dropout": 0.25},
    "packed_qkv": {"packed_qkv": True, "k": (3, 2, 150, 128)},
    "value heads": {"v": (3, 3, 200, 128), "lengths": True},
    "strides": {"q_strides": (768, 128, 2304, 1), "v_strides": (60000, 128, 288, 1)},
}


def with_feature(op, feature, dtype):
    """Raises TypeError, ours or Python's, where the builder has no such graph."""
    settings = (
        PRODUCTS[op] | PRODUCT_FEATURES[feature] if op in PRODUCTS else ATTENTIONS[op] | ATTENTION_FEATURES[feature]
    )
    if op == "sdpa":
        settings["stats"] = True
    if op == "sdpa_backward" and dtype.startswith("float8"):  # which takes whole tiles of queries only
        settings |= {name: tuple(160 if size == 150 else size for size in settings[name]) for name in "qk"}
    if op != "conv_transpose" and settings.get("residual") and dtype.startswith("float8"):
        settings["out_dtype"] = "bfloat16"
    return getattr(fe_tuner, op)(**settings, dtype=dtype)


def random_activation(random):
    activation = random.choice([None, None, "relu", "relu", "relu", *ACTIVATIONS])
    return {"activation": activation} | ({"negative_slope": 0.2} if activation == "leaky_relu" else {})


def random_epilogue(random, rare=()):
    epilogue = random_activation(random) | {"bias": random.random() < 0.75, "residual": random.random() < 0.4}
    epilogue["residual_last"] = bool(epilogue["residual"] and epilogue["activation"] and random.random() < 0.3)
    epilogue |= {name: random.random() < 0.2 for name in rare}
    is_wide = epilogue["bias"] and (
        epilogue.get("channel_scale") or ("channel_scale" in rare and random.random() < 0.3)
    )
    return epilogue | ({"bias_dtype": "float32"} if is_wide else {})


def random_expression(random, kinds=("scalar", "channel", "float32 channel", "sample", "element"), outputs=2):
    """An epilogue of one or two outputs, with results that are finite and not far from 1."""
    operands = {}

    def operand():
        name = random.choice(["a", "b", "skip", "w", "bias"])
        operands.setdefault(name, random.choice(kinds))
        return name

    steps = [
        *[lambda t: f"{random.choice([*ACTIVATIONS, 'abs', 'cos', 'erf', 'sin', 'softplus'])}({t})"] * 2,
        *[lambda t: f"({t} {random.choice('+-*')} {operand()})"] * 3,
        lambda t: f"({operand()} - {t} / 2)",
        lambda t: f"({t} / (1 + {operand()}**2))",
        lambda t: f"({t} + sin({operand()} * {t})**2)",
        lambda t: f"{random.choice(['minimum', 'maximum', 'leaky_relu'])}({t}, {operand()})",
        lambda t: f"{random.choice(['log', 'sqrt'])}(abs({t}) + 0.5)",
        lambda t: f"(exp(-{t}**2) + 1)**{operand()}",
    ]
    terms = ["y"]
    for _ in range(random.randint(2, 4)):
        terms.append(random.choice(steps)(terms[-1]))
    chosen = [terms[-1], *random.sample(terms, random.random() < 0.35)]
    return {"epilogue": ", ".join(chosen[:outputs]), "operands": operands}


def at_times_an_expression(graph, settings):
    """The graph or, one time in three, one with these settings and a random expression."""
    random, kinds = Random(graph.key), ["scalar", "channel", "float32 channel", "element", "element"]
    if random.random() < 2 / 3 or "float8" in graph.dtype:
        return graph
    return getattr(fe_tuner, graph.op)(
        **settings, **random_expression(random, kinds + ["sample"] * (graph.op != "matmul"))
    )


NORMS = ["group_norm", "group_norm_backward", "batch_norm", "batch_norm_backward"]


def random_norm(random, large=False, **settings):
    groups, channels = random.choice([1, 2, 3, 8, 32]), random.choice([1, 1, 2, 4, 5, 8, 10, 24])
    sizes = [random.choice([1, 2, 3, 8, 13] + [32, 56] * large) for _ in range(random.choice([1, 2, 2, 3]))]
    drawn = {"dtype": random.choice(DTYPES[:3]), "layout": random.choice(["nchw", "nhwc", "nhwc"])}
    drawn |= {"affine": random.random() < 0.8, "eps": random.choice([1e-5, 1e-6, 0.1]), **random_activation(random)}
    drawn |= {"affine_dtype": "float32"} if settings.get("affine", drawn["affine"]) and groups % 2 else {}
    x = (random.choice([1, 2, 3]), groups * channels, *sizes)
    graph = fe_tuner.group_norm(x, groups=groups, **drawn | settings)
    return at_times_an_expression(graph, graph.with_epilogue(Epilogue()).arguments)


GRADIENTS = [
    ("dy", {}),
    ("where(y, dy, 0)", {}),
    ("dy * sigmoid(y) * (1 + y * (1 - sigmoid(y)))", {}),
    ("where(out, dy + skip, 0)", {"out": "element", "skip": "element"}),
    ("(dy * gate + x) * where(y + 3, 1, 0.5)", {"gate": "sample", "x": "float32 sample"}),
    ("dy * weight - a", {"weight": "channel", "a": "scalar"}),
]


def random_norm_of_training(random, op, large=False):
    """A forward pass with its statistics, or a backward pass."""
    given = random_norm(random, large, layout="nhwc").arguments
    given["x"][0] = random.choice([1, 2, 3, 5])
    groups = {"groups": given.pop("groups")} if op.startswith("group") else given.pop("groups") and {}
    if op == "batch_norm":
        given["operands"] = {
            name: kind.replace("sample", "channel") for name, kind in given.get("operands", {}).items()
        }
    is_given = not groups and given["x"][1] % 3 == 0  # no draw, so that a seed's other graphs stay
    if not op.endswith("backward"):
        given |= {"given_stats": True, "eps": 1e-5} if is_given else {}
        return getattr(fe_tuner, op)(**given, **groups, **{"stats": True} if groups else {})
    given = {name: given[name] for name in ("x", "affine", "affine_dtype", "dtype") if name in given}
    flags = {name: random.random() < 0.3 for name in ("keep_gradient", "residual")}
    flags |= {"given_sums": True} if is_given else {}
    flags |= {"dx_sum": True} if groups and flags["residual"] else {}  # without, it is rounding noise in some graphs
    return getattr(fe_tuner, op)(
        **given, **groups, **flags, **dict(zip(("gradient", "operands"), random.choice(GRADIENTS)))
    )


def random_layer_norm(random, op, large=False):
    x = [random.choice([1, 2, 3, 7] + [29] * large) for _ in range(random.choice([1, 2, 3]))]
    x.append(random.choice([2, 3, 8, 20, 96, 129, 384] + [768, 2048, 5001, 8192] * large))
    given = {"rms": random.random() < 0.4, "eps": random.choice([1e-5, 0.1]), "dtype": random.choice(DTYPES[:3])}
    given |= random.choice([{}, {"affine_dtype": "float32"}, {"affine": False}])
    if op == "layer_norm_backward":
        return fe_tuner.layer_norm_backward(x, **given, dx_sum=random.random() < 0.5)
    return at_times_an_expression(fe_tuner.layer_norm(x, **given, **random_activation(random)), given | {"x": x})


def fused(random, graph):
    """With a random epilogue, if the pass can have one."""
    if graph.op not in PRODUCTS:
        return graph
    rare = () if "float8" in graph.dtype else ("channel_scale", "sample_bias")[: 1 if graph.op == "matmul" else 2]
    short = getattr(fe_tuner, graph.op)(**graph.arguments | random_epilogue(random, rare))
    return at_times_an_expression(short, graph.arguments)


SUMS = [
    {"stats": True},
    {"stats": True, "eps": 0.01, "bias": True, "activation": "relu"},
    {"sums": "y"},
    {"sums": "y * t", "residual": True, "operands": {"t": "channel"}},
    {
        "epilogue": "where(out, y + skip, 0)",
        "sums": "y * ((t - m) * r), y",
        "operands": {"t": "element", "skip": "element", "m": "float32 channel", "out": "element", "r": "channel"},
    },
    {"epilogue": "y * s, silu(y + t)", "sums": "y * y, y * t", "operands": {"s": "scalar", "t": "element"}},
]


def summed(random, graph):
    """A forward product that is channels last, with random sums or statistics in the place of any epilogue."""
    choices = [each for each in SUMS if graph.op != "matmul" or "sums" in each]
    return getattr(fe_tuner, graph.op)(**(graph.bare or graph).arguments | random.choice(choices))


def random_slice(random, tensor, layout, step=1):
    """The strides of a slice of a larger buffer: mostly of its channels, and at times of its pixels too."""
    spatial = range(2, len(tensor.shape))
    strides, extent = [0] * len(tensor.shape), random.choice([1] * 9 + [2]) if step == 1 else 1
    for axis in reversed((0, *spatial, 1) if layout == "nhwc" else (0, 1, *spatial)):
        extra = random.choice([1, 3, 8, 8, 16]) if axis == 1 else random.choice([0] * 6 + [1, 8])
        strides[axis], extent = extent, extent * (tensor.shape[axis] + extra * step)
    return strides


def in_a_frame(random, graph, step=1):
    """A forward convolution with a random prologue, random slices or both. Gaps are multiples of `step`."""
    build, settings = getattr(fe_tuner, graph.op), graph.arguments
    if random.random() < 0.7:
        drawn = random_expression(random, outputs=1)
        operands = [(f"in_{name}", kind) for name, kind in drawn["operands"].items()]
        operands += settings.get("operands", {}).items()
        prologue = re.sub(r"\b(a|b|skip|w|bias)\b", r"in_\1", re.sub(r"\by\b", "x", drawn["epilogue"]))
        settings |= {"prologue": prologue, "operands": dict(random.sample(operands, len(operands)))}
    dense = build(**settings)
    whole = [tensor for tensor in dense.inputs + dense.outputs if len(tensor.shape) > 2 and tensor.name != "w"]
    slices = {each.name: random_slice(random, each, graph.layout, step) for each in whole if random.random() < 0.6}
    own = {f"{name}_strides": slices.pop(name, None) for name in "xy"}
    found = build(**settings, **own, other_strides=slices)
    return found if found.plain != found else in_a_frame(random, graph, step)


def random_matmul(random, dtype, large=False):
    batch = random.choice([(), (1,), (3,)])
    rows, depth, columns = (random.choice([1, 2, 7, 16] + [64, 129, 200] * large) for _ in range(3))
    settings = random_epilogue(random) | {"dtype": dtype, "layout": random.choice(["nn", "nt"])}
    if dtype.startswith("float8"):
        settings["out_dtype"] = random.choice(["float16", "float32", *[dtype] * (not settings["residual"])])
    return fe_tuner.matmul((*batch, rows, depth), (*random.choice([(), batch]), depth, columns), **settings)


def random_attention_settings(random, op, large=False):
    """Some of them are combinations that cuDNN refuses."""
    batch, kv_heads, sharing = random.choice([1, 2, 3]), random.choice([1, 2, 3]), random.choice([1, 2])
    queries, keys = sorted(random.choice([1, 2, 7, 12] + [64, 65, 127, 136, 256] * large) for _ in range(2))
    size, scores = random.choice([64, 128, 80] if large else [16]), (batch, kv_heads * sharing, queries, keys)

    def shared():
        return (*(random.choice([1, full]) for full in scores[:3]), keys)

    choices = {
        "causal": random.choice(["top_left", "top_left", "bottom_right"]),
        random.choice(["lengths", "ragged"]): True,
        "mask": shared(),
        "bias": shared(),
        "dropout": 0.3,
        "scale": 0.2,
    }
    settings = {name: value for name, value in choices.items() if random.random() < 0.4}
    extras = {
        "window": random.choice([1, 5, 70])
        if "causal" in settings
        else (random.choice([0, 70]), random.choice([0, 3])),
        "alibi": "causal" in settings,
        "packed_qkv": queries == keys,
        **({"stats": True, "page_size": random.choice([1, 4, 16, 64])} if op == "sdpa" else {}),
    }
    settings |= {name: value for name, value in extras.items() if random.random() < 0.3}
    if op == "sdpa_backward" and "bias" in settings and random.random() < 0.5:
        settings["bias_grad"] = True
    if settings.get("ragged") and random.random() < 0.5:
        settings["ragged"] = (batch * queries * 2 // 3 + 1, batch * keys * 2 // 3 + 1)
    shapes = {"q": (*scores[:3], size), "k": (batch, kv_heads, keys, size)}
    kind = {"dtype": random.choice(["float16", "bfloat16"]), "layout": random.choice(["bhsd", "bshd"])}
    return shapes | settings | kind


def for_own_attention(random, op, dtypes=DTYPES[:3], large=False):
    """With any feature that our own attention kernels have, and odd sizes."""
    while True:
        settings = random_attention_settings(random, op, large) | {"dtype": random.choice(dtypes)}
        settings = {name: value for name, value in settings.items() if name not in ("dropout", "bias_grad")}
        size, value_size = (random.choice([8, 16, 24, 64] + [128, 136, 264, 512] * large) for _ in range(2))
        (batch, heads, queries, _), (_, kv_heads, keys, _) = settings["q"], settings["k"]
        if not {"mask", "bias", "packed_qkv"} & settings.keys() and settings.get("ragged") in (None, True):
            queries, keys = random.choice([queries, 19]), random.choice([keys, 37, 150, *[1111] * large])
        value_heads = random.choice([kv_heads, kv_heads, 1, heads]) if op == "sdpa" else kv_heads
        settings |= {"q": (batch, heads, queries, size), "k": (batch, kv_heads, keys, size)}
        try:
            return getattr(fe_tuner, op)(**settings, v=(batch, value_heads, keys, random.choice([size, value_size])))
        except fe_tuner.ArgumentError:
            continue


def random_attention_features(random, op, large=False):
    while True:
        try:
            return getattr(fe_tuner, op)(**random_attention_settings(random, op, large))
        except fe_tuner.ArgumentError:
            continue
