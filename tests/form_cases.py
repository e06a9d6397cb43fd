"""For each rule, a maker of small random graphs, with odd sizes and sizes of 1, to which it usually applies."""

import functools

from feature_cases import fused
from support import small_convolution

import fe_tuner


def depthwise(random, **settings):
    graph = small_convolution(random, channels=[1], filters=[1], groups=[3, 8, 12, 72, 134], taps=[1, 2, 3, 5, 7])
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
    "flatten_depth": functools.partial(
        small_convolution, ranks=[3], groups=[1, 2], depth=[(3, 1, 0), (4, 1, 1), (1, 3, 1)]
    ),
    "fold_heads": functools.partial(attention, keys=[1, 7, 64]),
    "fold_width": small_convolution,
    "merge_groups": functools.partial(small_convolution, channels=[2, 3, 4], filters=[1, 2, 4], groups=[2, 4, 6, 8]),
    "repack": functools.partial(small_convolution, groups=[1, 1, 3]),
    "space_to_depth": functools.partial(small_convolution, groups=[1, 1, 2]),
    "split_keys": functools.partial(attention, keys=[256, 387, 645]),
    "sum_taps": functools.partial(small_convolution, channels=[8, 9], filters=[1, 2, 3]),
    "unfold": small_convolution,
}


def for_tensor_cores(random, **settings):
    """A graph that the implicit GEMM kernel runs as it is, or after a form."""
    kind = {"dtypes": ["bfloat16"], "layouts": ["nhwc"] * 5 + ["nchw"]} | settings
    if random.random() < 0.15:
        rows, depth, columns = random.choice([1, 50, 130]), random.choice([8, 40, 264]), random.choice([8, 72])
        return fused(random, fe_tuner.matmul((rows, depth), (depth, columns), layout="nt", dtype=kind["dtypes"][-1]))
    groups, ops = random.choice([1, 1, 1, 2, 6]), ["conv"] * 6 + ["conv_dgrad", "conv_transpose"]
    channels, filters = ([3, 8, 16, 24, 40, 136], [8, 16, 24, 48, 72]) if groups == 1 else ([4, 8, 24], [8, 16])
    return fused(random, small_convolution(random, channels, filters, [groups], ops=ops, taps=[1, 1, 2, 3], **kind))


def _built(random, make):
    """`make` draws a graph, and is asked again if the builder refuses it."""
    while True:
        try:
            return make(random.choice(["nchw", "nhwc"]))
        except fe_tuner.ArgumentError:
            continue


def large_filter(random, dtypes=("float16", "bfloat16", "float32"), sizes=(9, 20, 33)):
    """One channel in each group, and a filter that is wide enough for a banded matrix."""

    def make(layout):
        op, groups = random.choice(["conv", "conv", "conv_dgrad", "conv_transpose"]), random.choice([1, 3])
        taps = [random.choice([1, 2, 9, 11]), random.choice([5, 8, 9, 13, 27])][random.random() < 0.25 :]
        image = [random.choice(sizes) * (30 if len(taps) == 1 else 1) for _ in taps]
        settings = {"padding": [[random.randint(0, size), random.randint(0, size)] for size in taps]}
        settings |= {"dilation": [random.choice([1, 1, 2, 3]) for _ in taps], "dtype": random.choice(dtypes)}
        shapes = (random.choice([1, 2]), groups, *image), (groups, 1, *taps)
        graph = getattr(fe_tuner, op)(*shapes, groups=groups, layout=layout, **settings)
        return fused(random, graph) if random.random() < 0.5 else graph

    return _built(random, make)


def narrow_weight_gradient(random, dtypes=("float16", "bfloat16", "float32"), sizes=(3, 7, 18)):
    def make(layout):
        groups, rank = random.choice([1, 1, 2, 4]), random.choice([1, 2, 2, 3])
        channels, filters = (random.choice([1, 2, 3, 4, 8, 12, 21, 24, 40]) for _ in range(2))
        settings = {name: [random.choice([1, 1, 1, 2]) for _ in range(rank)] for name in ("stride", "dilation")}
        settings |= {"padding": [[random.randint(0, 2), random.randint(0, 1)] for _ in range(rank)]}
        x = (random.choice([1, 3]), groups * channels, *(random.choice(sizes[: 5 - rank]) for _ in range(rank)))
        w = (groups * filters, channels, *(random.choice([1, 2, 3]) for _ in range(rank)))
        return fe_tuner.conv_wgrad(x, w, groups=groups, layout=layout, dtype=random.choice(dtypes), **settings)

    return _built(random, make)
