"""For each rule, a maker of small random graphs, with odd sizes and sizes of 1, to which it usually applies."""

import functools

from feature_cases import fused

import fe_tuner


def convolution(
    random, channels=(1, 2, 3, 8), filters=(1, 4, 5, 16), groups=(1,), ranks=(1, 2, 2, 3), taps=(1, 2, 3, 5), depth=None
):
    while True:
        op = random.choice(["conv", "conv_dgrad", "conv_wgrad", "conv_transpose"])
        rank, c, k, g = (random.choice(values) for values in (ranks, channels, filters, groups))
        sizes = [random.choice([1, 2, 4, 5, 8, 11, 16][: 9 - 2 * rank + 2 * (d == rank - 1)]) for d in range(rank)]
        filter = [random.choice(taps) for _ in range(rank)]
        stride = [random.choice([1, 1, 2, 2, 3]) for _ in range(rank)]
        padding = [random.choice([0, 0, 1, 1, 2, (0, 1), (3, 1)]) for _ in range(rank)]
        if random.random() < 0.15:
            stride = filter
        if depth:
            sizes[0], filter[0], padding[0] = random.choice(depth)
        settings = {
            "stride": stride,
            "padding": padding,
            "dilation": [random.choice([1] * 7 + [2]) for _ in range(rank)],
            "dtype": random.choice(["float16", "bfloat16", "float32"]),
            "layout": random.choice(["nchw", "nhwc"]),
        }
        x = (random.choice([1, 2, 3]), g * (k if op == "conv_transpose" else c), *sizes)
        if op == "conv_transpose":
            settings["output_padding"] = [random.randrange(step) for step in stride]
        try:
            return getattr(fe_tuner, op)(x, (g * k, c, *filter), groups=g, **settings)
        except fe_tuner.ArgumentError:
            continue


def depthwise(random, **settings):
    graph = convolution(random, channels=[1], filters=[1], groups=[3, 8, 12, 72, 134], taps=[1, 2, 3, 5, 7])
    return fused(random, getattr(fe_tuner, graph.op)(**graph.arguments | settings))


def attention(random, keys):
    batch, kv_heads, queries = random.choice([1, 2]), random.choice([1, 3]), random.choice([1, 1, 2, 5])
    k = (batch, kv_heads, random.choice(keys), 16)
    return fe_tuner.sdpa(
        (batch, kv_heads * random.choice([1, 2, 3]), queries, 16),
        k,
        (*k[:3], random.choice([8, 16])),
        causal=random.choice([False, "bottom_right"]) if queries == 1 else False,
        scale=random.choice([None, 0.3]),
        stats=random.random() < 0.5,
        dtype=random.choice(["float16", "bfloat16"]),
        layout=random.choice(["bhsd", "bshd"]),
    )


CASES = {
    "flatten_depth": functools.partial(convolution, ranks=[3], groups=[1, 2], depth=[(3, 1, 0), (4, 1, 1), (1, 3, 1)]),
    "fold_heads": functools.partial(attention, keys=[1, 7, 64]),
    "fold_width": convolution,
    "merge_groups": functools.partial(convolution, channels=[2, 3, 4], filters=[1, 2, 4], groups=[2, 4, 6, 8]),
    "repack": functools.partial(convolution, groups=[1, 1, 3]),
    "space_to_depth": functools.partial(convolution, groups=[1, 1, 2]),
    "split_keys": functools.partial(attention, keys=[256, 387, 645]),
    "sum_taps": functools.partial(convolution, channels=[8, 9], filters=[1, 2, 3]),
    "unfold": convolution,
}
