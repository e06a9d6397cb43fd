"""Prologues and slices: the builders' arguments, their keys, and the float64 reference."""

import json
from random import Random

import numpy as np
import pytest
from definitions import begin_by_definition, evaluate, solved
from feature_cases import fused, in_a_frame
from support import small_convolution

import fe_tuner
from fe_tuner.ops import rebuild
from fe_tuner.ops.differences import disputed
from fe_tuner.ops.family import family_of
from fe_tuner.ops.references import gaps, reference

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

LAYER = {"x": (2, 8, 5, 6), "w": (8, 8, 3, 3), "padding": 1, "layout": "nhwc"}
SLICE = (720, 1, 144, 24)  # of 24 channels
AFFINE = {"prologue": "silu(x * s + t)", "operands": {"s": "channel", "t": "sample"}}


def layer(**settings):
    return fe_tuner.conv(**LAYER | settings)


def drawn(seed):
    random = Random(seed)
    graph = small_convolution(random, groups=(1, 1, 2), ops=["conv", "conv", "conv_transpose"], sizes=(1, 2, 3, 4))
    return in_a_frame(random, fused(random, graph))


def names(graph):
    return [tensor.name for tensor in graph.inputs]


def test_a_prologues_operands_follow_the_input():
    kinds = {"a": "scalar", "b": "channel", "c": "float32 sample", "d": "element"}
    graph = layer(w=(4, 8, 3, 3), stride=2, prologue="x * a + b + c + d", operands=kinds)
    assert [(tensor.shape, tensor.dtype) for tensor in graph.inputs[2:]] == [
        ((1,), "float32"),
        ((8,), "float16"),
        ((2, 8), "float32"),
        ((2, 8, 5, 6), "float16"),
    ]


def test_a_plan_takes_the_operands_in_the_mappings_order_and_then_those_of_the_flags():
    both = {"prologue": "x * s", "epilogue": "relu(y + b + r)"}
    graphs = [
        layer(**both, operands={name: "element" if name == "r" else "channel" for name in order})
        for order in ("sbr", "bsr", "rbs")
    ]
    assert ["".join(names(graph)[2:]) for graph in graphs] == ["sbr", "bsr", "rbs"]
    assert len({graph.key for graph in graphs}) == 3
    flags = layer(prologue="x * s", operands={"s": "channel"}, bias=True, residual=True, activation="relu")
    assert names(flags) == ["x", "w", "s", "bias", "residual"] and flags.key == graphs[0].key


def test_names_and_spacing_are_no_part_of_a_key():
    one = layer(prologue="silu(x*s+e)", operands={"s": "channel", "e": "element"}, other_strides={"e": SLICE})
    kinds = {"gain": "channel", "a1": "element"}
    other = layer(prologue=" swish( (x * gain) + a1 )", operands=kinds, other_strides={"a1": SLICE})
    assert one.key == other.key and one != other and one.anonymous == other.anonymous
    skip = layer(epilogue="skip + y", operands={"skip": "element"}, other_strides={"skip": SLICE})
    assert skip.key == layer(residual=True, other_strides={"residual": SLICE}).key != layer(residual=True).key


def test_keys_are_pinned():
    assert layer(**AFFINE, bias=True, y_strides=SLICE).problem["arguments"] == {
        **layer().arguments,
        "prologue": "silu(x * a1 + a2)",
        "epilogue": "y + a3",
        "operands": {"a1": "channel", "a2": "sample", "a3": "channel"},
        "y_strides": list(SLICE),
    }
    assert layer(**AFFINE, bias=True, y_strides=SLICE).key[:16] == "89e35b7e523040d3"
    assert layer(residual=True, x_strides=SLICE, other_strides={"residual": SLICE}).key[:16] == "8ae03e3a03245875"


def test_what_changes_nothing_gives_the_plain_graph():
    assert layer(prologue="x", x_strides=(240, 1, 48, 8), y_strides=None, other_strides={}) == layer()
    one_sample = {"x": (1, 8, 5, 6), "layout": "nchw"}
    assert layer(**one_sample, x_strides=(720, 30, 6, 1)) == layer(**one_sample)
    assert layer(x=(1, 8, 5, 6), x_strides=SLICE) == layer(x=(1, 8, 5, 6), x_strides=(0, *SLICE[1:]))


def test_a_family_keeps_the_prologue_and_which_tensors_are_slices():
    def family(**settings):
        return family_of(layer(residual=True, **settings).problem)[0]

    def slices(strides):
        return {"x_strides": strides, "other_strides": {"residual": strides}}

    assert family(**slices(SLICE)) == family(x=(3, 8, 9, 9), **slices((1944, 1, 216, 24)))
    assert len({family(), family(x_strides=SLICE), family(**slices(SLICE)), family(**AFFINE)}) == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prologue": 3}, r"prologue must be text such as 'relu\(x \+ b\)'"),
        ({"prologue": "relu(y)"}, "prologue has the unknown name 'y'; it knows x"),
        ({"prologue": "relu"}, r"write relu\(x\)"),
        ({"prologue": "x, relu(x)"}, "prologue must have one output, not 2"),
        ({"prologue": "s", "operands": {"s": "channel"}}, "prologue must use x"),
        ({"prologue": "__import__('os').getcwd()"}, "prologue cannot have"),
        ({"prologue": "relu(x)", "operands": {"s": "channel"}}, "'s', which the prologue does not use"),
        ({"prologue": "relu(x)", "epilogue": "y * 2", "operands": {"s": "channel"}}, "epilogue does not use"),
        ({"prologue": "x * s", "epilogue": "y * s", "operands": {"s": "channel"}}, "both use 's'"),
        ({"prologue": "relu(x)", "epilogue": "y + x"}, "epilogue has the unknown name 'x'"),
        ({"prologue": "relu(x)", "epilogue": "y + x", "operands": {"x": "element"}}, "cannot have 'x'"),
        ({"prologue": "x * w", "operands": {"w": "channel"}}, "cannot have 'w' in a prologue"),
        ({"prologue": "x + bias", "operands": {"bias": "channel"}, "bias": True}, "cannot have 'bias'"),
        ({"prologue": "x+a+b+c+d+e+f+g+h", "operands": dict.fromkeys("abcdefgh", "scalar"), "bias": True}, "give 9"),
        ({"prologue": "relu(x)", "dtype": "fp8"}, "cannot be FP8 with prologue"),
        ({"y_strides": SLICE, "dtype": "fp8"}, "cannot be FP8 with y_strides"),
        ({"x_strides": (1, 144, 24)}, "x_strides must be 4 strides"),
        ({"x_strides": (720, 1, 144, 24.0)}, r"x_strides\[3\] must be an integer"),
        ({"x_strides": (-720, 1, 144, 24)}, r"x_strides\[0\] must be at least 0"),
        ({"y_strides": (720, 1, 144, 7)}, r"y_strides\[3\] must be at least 8, not 7: elements would overlap"),
        ({"y_strides": (0, 1, 144, 24)}, r"y_strides\[0\] must be at least 704"),
        ({"x_strides": (720, 30, 6, 1)}, r"another order than the layout's. .* \(240, 1, 48, 8\)"),
        ({"x_strides": (2**40, 1, 144, 24)}, r"more than 2\^40"),
        ({"other_strides": SLICE}, "other_strides must map"),
        ({"other_strides": {"w": SLICE}}, "other_strides has 'w'.* has none"),
        ({"other_strides": {"bias": (1,)}, "bias": True, "residual": True}, "has 'bias'.* has residual"),
        ({"other_strides": {"y2": (1, 1, 1, 1)}, "epilogue": "y, relu(y)"}, r"other_strides\['y2'\]\[3\]"),
    ],
)
def test_a_mistake_is_named(settings, message):
    with pytest.raises(fe_tuner.ArgumentError, match=message):
        layer(**settings)


def test_strides_are_accepted_only_if_no_two_elements_meet():
    random, accepted = Random(0), 0
    for _ in range(1500):
        shape, strides = [random.randint(1, 3) for _ in range(3)], [random.randint(0, most) for most in (24, 8, 3)]
        try:
            [y] = fe_tuner.conv(shape, (shape[1], shape[1], 1), y_strides=strides).outputs
        except fe_tuner.ArgumentError:
            continue
        offsets = [np.dot(place, y.strides) for place in np.ndindex(y.shape)]
        assert offsets == [np.dot(place, strides) for place in np.ndindex(y.shape)] == sorted(set(offsets))
        accepted += y.is_slice
    assert accepted > 300


def test_the_arguments_and_the_stored_problem_give_the_same_graph_again():
    for graph in map(drawn, range(300)):
        again = getattr(fe_tuner, graph.op)(**json.loads(json.dumps(graph.arguments)))
        stored = rebuild(json.loads(json.dumps(graph.problem, sort_keys=True)))
        assert again.key == graph.key == stored.key and again.anonymous == graph.anonymous == stored.anonymous, graph
        assert [tensor[1:] for tensor in again.inputs] == [tensor[1:] for tensor in graph.inputs], graph


@pytest.mark.parametrize("seed", range(60))
def test_the_reference_equals_the_definition(seed):
    memory = solved(graph := drawn(seed))
    expected = reference(graph, memory, True)
    assert [sample.tensor for sample in expected] == list(graph.outputs)
    assert max(sample.error(memory) for sample in [*expected, *disputed(graph, expected, memory, None, True)]) < 1e-9


@pytest.mark.parametrize("seed", range(30))
def test_a_planted_value_reaches_the_outputs_that_depend_on_it(seed):
    memory = solved(graph := drawn(seed))
    for gap in gaps(graph, memory):
        assert gap.tensor == graph.inputs[0]
        spoilt = memory.arrays["x"].copy()
        spoilt[np.ix_(*gap.axes)] = gap.value
        is_bad = ~np.isfinite(evaluate(graph, memory.arrays | {"x": spoilt})["y"])
        assert gap.fewest <= is_bad[np.ix_(*gap.reached)].sum() == is_bad.sum(), graph


def test_an_inf_is_planted_only_where_the_prologue_passes_it_on():
    graphs = [layer(x_strides=SLICE), layer(prologue="relu(x)"), layer(prologue="tanh(x)")]
    assert [any(np.isinf(gap.value) for gap in gaps(each, solved(each))) for each in graphs] == [True, True, False]


def is_caught(graph, memory, y):
    [expected] = reference(graph, memory, True)
    assert expected.error(memory) < 1e-9 and (expected.is_checked is None or expected.is_checked.all())
    memory.arrays["y"] = y
    return expected.error(memory) > expected.tolerance


def test_the_check_sees_a_prologue_that_is_applied_to_the_padding():
    memory = solved(graph := layer(**AFFINE))
    padded = memory.arrays | {"x": np.pad(memory.arrays["x"], [(0, 0), (0, 0), (1, 1), (1, 1)])}
    assert is_caught(graph, memory, evaluate(layer(**AFFINE, x=(2, 8, 7, 8), padding=0), padded)["y"])


@pytest.mark.parametrize("epilogue", [None, "sin(y)"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "prologue",
    [
        *("log(x) * s", "sqrt(-x) + s", "s / x", "x / s", "s / (x - 0.37)", "x**s", "exp(9 * x * s)"),
        *("relu(x - 100) * s", "x + s + 300", "x * s / 3000", "x * s * 30000", "x + sin(s * x)**2 / s"),
    ],
)
def test_errors_in_x_show_through_a_prologue_that_is_not_tame(prologue, dtype, epilogue):
    graph = layer(prologue=prologue, operands={"s": "channel"}, dtype=dtype, epilogue=epilogue)
    memory = solved(graph)
    assert np.isfinite(begin_by_definition(graph, memory.arrays)).all() and 0.3 < memory.arrays["y"].std() < 3
    assert is_caught(graph, memory, evaluate(graph, memory.arrays | {"x": memory.arrays["x"][::-1]})["y"])


def test_a_prologue_that_is_never_finite_has_no_plan():
    with pytest.raises(fe_tuner.NoPlanError, match="cannot be checked: its prologue"):
        solved(layer(prologue="log(-1 - x * x)"))
