"""The builders' rules, and the keys of their graphs."""

import json
import pickle
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import random_attention, random_convolution, run_python

import fe_tuner
from fe_tuner import arguments, conv, conv_dgrad, conv_transpose, conv_wgrad, sdpa, sdpa_backward
from fe_tuner.ops import BUILDERS, rebuild

CONV = {"x": (2, 8, 10, 10), "w": (4, 8, 3, 3)}
TRANSPOSED = {"x": (2, 8, 10, 10), "w": (8, 4, 3, 3)}
SDPA = {"q": (2, 4, 16, 64)}
CONV_OPS = ("conv", "conv_dgrad", "conv_wgrad", "conv_transpose")


def random_graph(seed):
    rng = random.Random(seed)
    op = rng.choice([*CONV_OPS, "sdpa", "sdpa_backward"])
    if op in CONV_OPS:
        return random_convolution(rng, op, rng.choice(["float16", "bfloat16", "float32"]), rng.choice(["nchw", "nhwc"]))
    return random_attention(rng, op, rng.choice(["float16", "bfloat16"]), rng.choice(["bhsd", "bshd"]))


graphs = st.integers(0, 10**9).map(random_graph)


@pytest.mark.parametrize("builder", [conv, conv_dgrad, conv_wgrad])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": (8, 10)}, "x must be a shape .* has 2 dimensions"),
        ({"x": "2x8x10x10"}, "x must be a shape"),
        ({"x": np.zeros((2, 8, 10, 10))}, "x must be a shape .* pass x.shape"),
        ({"x": (0, 8, 10, 10)}, r"x\[0\] must be at least 1"),
        ({"x": (2.0, 8, 10, 10)}, r"x\[0\] must be an integer"),
        ({"x": (True, 8, 10, 10)}, r"x\[0\] must be an integer"),
        ({"x": (2**31, 8, 10, 10)}, r"x\[0\] must be at most"),
        ({"x": (10**5000, 8, 10, 10)}, r"x\[0\] must be at most"),
        ({"x": (2**30, 8, 2**10, 10)}, r"x would have shape .* limit of 2\^40"),
        ({"x": (2, 10, 10, 8), "layout": "nhwc"}, r"w\[1\] must equal the channels .* in every layout"),
        ({"w": (4, 8, 3)}, "w must be a shape .* like x"),
        ({"w": (4, 8, 11, 3)}, r"w\[2\] spans 11 .* exceeds x\[2\]"),
        ({"dilation": (1, 5)}, r"w\[3\] spans 11"),
        ({"dilation": 0}, "dilation must be at least 1"),
        ({"stride": (1, 1, 1)}, "stride must be one integer or one item per spatial dimension"),
        ({"stride": np.array(1.5)}, "stride must be an integer"),
        ({"padding": -1}, "padding must be at least 0"),
        ({"padding": [(1, 2, 3), 0]}, r"padding must be an integer or a \(before, after\) pair"),
        ({"padding": "sane"}, "padding.* did you mean 'same'"),
        ({"padding": "same", "stride": 2}, "padding 'same' needs a stride of 1"),
        ({"groups": 3}, r"groups \(3\) must divide the channels of x"),
        ({"groups": 2, "w": (3, 4, 3, 3)}, r"groups \(2\) must divide w\[0\]"),
        ({"dtype": "float61"}, "dtype must be one of .* did you mean 'float16'"),
        ({"dtype": float}, "dtype must be one of"),
        ({"dtype": np.float64}, "dtype must be one of"),
        ({"layout": "bhsd"}, "layout must be one of nchw, nhwc"),
    ],
)
def test_a_bad_convolution_is_refused(builder, change, message):
    with pytest.raises(fe_tuner.ArgumentError, match=message):
        builder(**CONV | change)


@pytest.mark.parametrize(
    ("builder", "settings", "message"),
    [
        (conv_transpose, CONV, r"w\[0\] must equal the channels of x"),
        (conv_transpose, TRANSPOSED | {"stride": 2, "output_padding": 2}, "output_padding .* must be smaller"),
        (conv_transpose, TRANSPOSED | {"padding": 6}, "padding is so large"),
        (conv_transpose, TRANSPOSED | {"padding": "same"}, "padding 'same' needs .* not transposed"),
        (sdpa, {"q": (4, 16, 64)}, r"q must be a shape \(B, H, S, D\)"),
        (sdpa, {"q": (2, 4, 16, 60)}, r"q\[3\], the head size, must be a multiple of 8"),
        (sdpa, SDPA | {"k": (1, 4, 16, 64)}, r"k\[0\], the batch, must equal"),
        (sdpa, SDPA | {"k": (2, 3, 16, 64)}, r"k\[1\], the heads \(3\), must divide"),
        (sdpa, SDPA | {"k": (2, 4, 16, 32)}, r"k\[3\], the head size, must equal"),
        (sdpa, SDPA | {"v": (2, 4, 17, 64)}, "v must have the batch and length of k"),
        (sdpa, SDPA | {"k": (2, 4, 32, 64), "causal": True}, "ambiguous .* 'top_left' .* 'bottom_right'"),
        (sdpa, SDPA | {"k": (2, 4, 8, 64), "causal": "bottom_right"}, "causal.* at least as many keys"),
        (sdpa, SDPA | {"causal": 1}, "causal.* must be one of"),
        (sdpa, SDPA | {"scale": 0}, "scale must lie between"),
        (sdpa, SDPA | {"scale": float("nan")}, "scale must be finite"),
        (sdpa, SDPA | {"scale": 10**5000}, "scale must be finite"),
        (sdpa, SDPA | {"scale": "0.1"}, "scale must be a number"),
        (sdpa, SDPA | {"scale": np.str_("a")}, "scale must be a number"),
        (sdpa, SDPA | {"stats": 1}, "stats must be True or False"),
        (sdpa, SDPA | {"dtype": "float32", "dropout": 0.1}, "dtype cannot be float32 with dropout"),
        (sdpa, SDPA | {"layout": "nhwc"}, "layout must be one of bhsd, bshd"),
        (sdpa_backward, {"q": (2, 4, 1, 64)}, r"q\[2\] and k\[2\] cannot both be 1"),
    ],
)
def test_other_bad_graphs_are_refused(builder, settings, message):
    with pytest.raises(fe_tuner.ArgumentError, match=message):
        builder(**settings)


def test_a_bad_argument_is_also_a_standard_error():
    with pytest.raises(fe_tuner.Error) as caught:
        conv((1,), (1,))
    assert isinstance(caught.value, ValueError) and isinstance(caught.value, TypeError)


@pytest.mark.parametrize(
    ("builder", "plain", "spelt"),
    [
        *((conv, {}, {"dtype": name}) for name in ("fp16", "HALF", "torch.float16", np.float16, np.dtype("f2"))),
        *((conv, {"dtype": "float32"}, {"dtype": name}) for name in ("fp32", "float", np.float32)),
        (conv, {"dtype": "bfloat16"}, {"dtype": "BF16"}),
        *((conv, {"layout": "nhwc"}, {"layout": name}) for name in ("NDHWC", "channels-last", "torch.channels_last")),
        (conv, {}, {"stride": [1, 1], "padding": "valid", "dilation": (1, 1), "groups": np.int8(1), "layout": "NCHW"}),
        (conv, {}, {"x": np.array([2, 8, 10, 10]), "w": [4, 8, 3, 3]}),
        *((conv, {"padding": 1}, {"padding": value}) for value in ("same", (1, 1), [(1, 1), 1], np.array([1, 1]))),
        (conv, {"w": (4, 8, 4, 1), "padding": [(1, 2), 0]}, {"w": (4, 8, 4, 1), "padding": "same"}),
        (sdpa, {}, {"k": SDPA["q"], "v": SDPA["q"], "scale": 0.125}),
        *((sdpa, {"causal": True}, {"causal": name}) for name in ("top_left", "Bottom-Right")),
    ],
)
def test_spellings_give_the_same_graph(builder, plain, spelt):
    first, second = (builder(**(CONV if builder is conv else SDPA) | change) for change in (plain, spelt))
    assert first == second and first.key == second.key


def test_sizes_and_times():
    sizes = ["2GiB", "2 gb", "1.5KiB", "1e3", 1e3, str(2**63 - 1)]
    assert [arguments.byte_count("size", size) for size in sizes] == [2**31, 2 * 10**9, 1536, 1000, 1000, 2**63 - 1]
    times = ["30s", "500ms", "2 minutes", "1d", "1e-3", 3]
    assert [arguments.seconds("time", time) for time in times] == [30, 0.5, 120, 86400, 0.001, 3]


@pytest.mark.parametrize("check", [arguments.byte_count, arguments.seconds])
@pytest.mark.parametrize("value", ["-1", -1, "2G", "", "9" * 400, float("inf"), True, None])
def test_bad_sizes_and_times(check, value):
    with pytest.raises(fe_tuner.ArgumentError, match=r"^amount must be"):
        check("amount", value)


def geometry(tensors):
    return [(tensor.name, tensor.shape, tensor.strides) for tensor in tensors]


def test_shapes_and_strides_of_convolutions():
    settings = {"x": (2, 6, 9, 8), "w": (4, 3, 3, 2), "stride": (2, 1), "padding": [1, (0, 2)], "dilation": (1, 3)}
    settings |= {"groups": 2, "layout": "nhwc"}
    x, w, y = ((2, 6, 9, 8), (432, 1, 48, 6)), ((4, 3, 3, 2), (18, 1, 6, 3)), ((2, 4, 5, 7), (140, 1, 28, 4))
    for builder, inputs, output in (
        (conv, [("x", *x), ("w", *w)], ("y", *y)),
        (conv_dgrad, [("dy", *y), ("w", *w)], ("dx", *x)),
        (conv_wgrad, [("x", *x), ("dy", *y)], ("dw", *w)),
    ):
        graph = builder(**settings)
        assert (geometry(graph.inputs), geometry(graph.outputs)) == (inputs, [output])
    upsampling = conv_transpose((1, 4, 5), (4, 3, 4), stride=2, padding=1, output_padding=1, groups=2)
    assert geometry(upsampling.outputs) == [("y", (1, 6, 11), (66, 11, 1))]
    volume = conv((1, 2, 4, 5, 6), (3, 2, 1, 2, 3), layout="ndhwc")
    assert geometry(volume.outputs) == [("y", (1, 3, 4, 4, 4), (192, 1, 48, 12, 3))]


def test_shapes_and_strides_of_attention():
    shapes = (2, 4, 5, 16), (2, 2, 7, 16), (2, 2, 7, 8)
    forward, backward = sdpa(*shapes, stats=True, layout="bshd"), sdpa_backward(*shapes)
    assert geometry(forward.outputs) == [("o", (2, 4, 5, 8), (160, 8, 32, 1)), ("stats", (2, 4, 5, 1), (20, 5, 1, 1))]
    assert [tensor.dtype for tensor in forward.outputs] == ["float16", "float32"]
    assert [tensor.name for tensor in backward.inputs] == ["q", "k", "v", "o", "do", "stats"]
    assert geometry(backward.outputs) == [
        ("dq", shapes[0], (320, 80, 16, 1)),
        ("dk", shapes[1], (224, 112, 16, 1)),
        ("dv", shapes[2], (112, 56, 8, 1)),
    ]


def test_keys_never_change():
    """A new key would turn every user's stored plans into misses."""
    pinned = [
        conv((32, 64, 56, 56), (64, 64, 3, 3), padding=1, layout="nhwc"),
        conv_dgrad((2, 8, 9), (4, 4, 3), stride=2, padding=[(1, 2)], groups=2, dtype="float32"),
        conv_wgrad((1, 3, 8, 8, 8), (4, 3, 3, 3, 3), dilation=2, dtype="bfloat16"),
        conv_transpose((1, 8, 7, 7), (8, 4, 3, 3), stride=2, output_padding=1),
        sdpa(
            (1, 32, 1, 128), (1, 8, 512, 128), causal="bottom_right", scale=0.1, stats=True, lengths=True, layout="bshd"
        ),
        sdpa_backward((8, 12, 197, 64), causal=True, dtype="bfloat16"),
    ]
    assert [graph.key for graph in pinned] == [
        "3b72ad59854a855b1af0fb6126c36c884f9b2ae57c8358f8d30efccfdbf3f693",
        "a8dd0dfa02b1bf15d277853a6b6b82989f258c3ac232726eefbf78eb279dfd2a",
        "26f40dac21928d68ceee6fbf5205c97418898a27d805e0726dea15ecdebc1f12",
        "038a63adcc3cd9de13222569140f3a0edc03299390bdc5d0a741d4aebf47577c",
        "cfe5c9cd2f9f85151cf7027de2576da89b74e645b590c41b4c06a01d0cdce06a",
        "83b079b6c55956e5eb2488491215ae785855060322f6ea2f1b97ad48df5c80d4",
    ]


@given(graphs)
def test_equal_problems_share_a_key(graph):
    copies = [rebuild(json.loads(json.dumps(graph.problem))), pickle.loads(pickle.dumps(graph))]
    copies.append(eval(repr(graph), dict(BUILDERS)))
    assert {graph, *copies} == {graph} and {copy.key for copy in copies} == {graph.key}


def raised(sizes, axis, by=1):
    return [size + by * (position == axis) for position, size in enumerate(sizes)]


def changes(graph):
    """Each differs from the graph in one respect. Some are not valid."""
    yield from ({"dtype": dtype} for dtype in {"float16", "bfloat16", "float32"} - {graph.dtype})
    yield from ({"layout": layout} for layout in {"nchw", "nhwc", "bhsd", "bshd"} - {graph.layout})
    if graph.op in CONV_OPS:
        for name in ("x", "w", "stride", "dilation", "output_padding")[: 4 + (graph.op == "conv_transpose")]:
            sizes = graph.arguments.get(name) or getattr(graph, name)
            yield from ({name: raised(sizes, axis)} for axis in range(len(sizes)))
        first, *others = graph.padding
        yield from ({"padding": [raised(first, side), *others]} for side in (0, 1))
        return
    for names, axis, by in (("qkv", 0, 1), ("q", 1, graph.k[1]), ("q", 2, 1), ("kv", 2, 1), ("qk", 3, 8), ("v", 3, 8)):
        yield {name: raised(getattr(graph, name), axis, by * (name in names)) for name in "qkv"}
    yield from ({"scale": 0.3}, {"causal": False if graph.causal else "top_left"})
    if graph.op == "sdpa":
        yield from ({"stats": not graph.stats}, {"lengths": True})


@given(graphs)
def test_any_change_makes_another_key(graph):
    requests = [(graph.op, change) for change in changes(graph)] + [(op, {}) for op in BUILDERS if op != graph.op]
    keys = [graph.key]
    for op, change in requests:
        try:
            keys.append(BUILDERS[op](**graph.arguments | change).key)
        except TypeError:  # ours, or an argument that this builder lacks
            continue
    assert len(set(keys)) == len(keys) > 5


def test_another_process_computes_the_same_keys():
    problems = [random_graph(seed) for seed in range(50)]
    code = "from fe_tuner import *\nfor text in sys.argv[1:]: print(eval(text).key)"
    assert run_python(code, *map(repr, problems), PYTHONHASHSEED="123").split() == [graph.key for graph in problems]


@given(graphs)
def test_a_graph_is_immutable(graph):
    before = repr(graph)
    for name in ("dtype", "key", "anything"):
        with pytest.raises(AttributeError):
            setattr(graph, name, "other")
    next(iter(graph.arguments.values())).append(1)
    assert repr(graph) == before


def test_a_graph_does_not_follow_the_callers_list():
    x = [2, 8, 10, 10]
    graph = conv(x, CONV["w"])
    x[0] = 3
    assert graph == conv(**CONV)
