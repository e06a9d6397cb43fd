"""Sums and statistics: the builders' arguments, and their keys."""

import json

import numpy as np
import pytest
from definitions import solved
from feature_cases import SUMS

import fe_tuner
from fe_tuner.ops import rebuild
from fe_tuner.ops.differences import disputed
from fe_tuner.ops.references import gaps, reference
from fe_tuner.workload.reader import read_workloads


def layer(**settings):
    return fe_tuner.conv(**{"x": (2, 8, 5, 6), "w": (16, 8, 3, 3), "layout": "nhwc"} | settings)


def test_a_plan_takes_the_flags_operands_first_and_returns_the_sums_last():
    graph = layer(residual=True, sums="y * t, y * x", operands={"x": "scalar", "t": "float32 channel"})
    assert graph.tensor_names == ("x", "w", "residual", "x_", "t", "y", "sum", "sum2")
    assert {(tensor.shape, tensor.dtype) for tensor in graph.outputs[1:]} == {((16,), "float32")}
    assert layer(epilogue="y, relu(y)", stats=True).tensor_names == ("x", "w", "y", "y2", "mean", "rstd")


def test_a_key_has_the_operands_order_and_not_their_names():
    def key(order, b="b"):
        operands = {name.replace("b", b): "channel" for name in order}
        return layer(epilogue=f"y + {b}", sums="y * t", operands=operands).key

    assert key("bt") == key("bt", "shift") == layer(bias=True, sums="y * t", operands={"t": "channel"}).key != key("tb")
    assert len({layer(**each).key for each in ({}, {"sums": "y"}, {"stats": True}, {"stats": True, "eps": 0.1})}) == 4


@pytest.mark.parametrize("settings", SUMS, ids=str)
def test_a_stored_problem_gives_the_same_graph(settings):
    graph = layer(**settings)
    again = rebuild(json.loads(json.dumps(graph.problem)))
    assert again.key == graph.key and again.inputs == graph.anonymous.inputs and again.outputs == graph.outputs


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"sums": "y", "stats": True}, "sums cannot be given with stats"),
        ({"eps": 0.1}, "eps needs stats=True"),
        ({"stats": True, "eps": 0}, "eps must be above 0"),
        ({"stats": "yes please"}, "stats must be"),
        ({"sums": "y, y, y"}, "sums must have 1 to 2 outputs"),
        ({"sums": "t", "operands": {"t": "channel"}}, "sums must use y"),
        ({"sums": "__import__('os')"}, "sums "),
        ({"sums": True}, "sums must be text"),
        ({"sums": "y", "operands": {"t": "channel"}}, "neither the epilogue nor the sums use"),
        ({"stats": True, "sample_bias": True}, "cannot vary by sample with stats"),
        ({"stats": True, "layout": "nchw"}, "layout must be 'nhwc' with stats"),
        ({"sums": "y", "prologue": "relu(x)"}, "sums cannot be given with prologue"),
        ({"sums": "y", "dtype": "float8_e4m3fn"}, "cannot be FP8 with sums"),
    ],
    ids=str,
)
def test_bad_arguments_are_refused_with_the_reason(settings, reason):
    with pytest.raises(fe_tuner.ArgumentError, match=reason):
        layer(**settings)


def test_a_norm_that_is_given_its_sums_returns_none():
    forward = fe_tuner.batch_norm((2, 8, 5), given_stats=True)
    backward = fe_tuner.batch_norm_backward((2, 8, 5), given_sums=True, affine=False)
    assert forward.tensor_names == ("x", "mean", "rstd", "weight", "bias", "y")
    assert backward.tensor_names == ("dy", "x", "mean", "rstd", "dweight", "dbias", "dx")
    with pytest.raises(fe_tuner.ArgumentError, match="eps cannot be given with given_stats"):
        fe_tuner.batch_norm((2, 8, 5), given_stats=True, eps=0.1)


@pytest.mark.parametrize(
    "graph", [layer(groups=2, w=(16, 4, 3, 3), stats=True), fe_tuner.matmul((3, 5, 4), (4, 6), sums="y")]
)
def test_a_nan_reaches_the_sums_of_its_channels(graph):
    gap = next(iter(gaps(graph, clean := solved(graph))))
    inputs = {tensor.name: clean.arrays[tensor.name] for tensor in graph.inputs}
    inputs[gap.tensor.name][np.ix_(*gap.axes)] = gap.value
    for output in graph.outputs:
        wanted = np.zeros(output.shape, bool)
        wanted[np.ix_(*gap.reached_in(output))] = True
        assert (np.isnan(solved(graph, **inputs).arrays[output.name]) == wanted).all()


def test_the_full_check_finds_a_wrong_element_beside_sums():
    memory = solved(graph := layer(stats=True))
    sample = reference(graph, memory, False)
    memory.arrays["y"][1, 3, 2, 1] += 1
    wrong = [each for each in disputed(graph, sample, memory, None, False) if each.error(memory) > each.tolerance]
    assert [each.tensor.name for each in wrong] == ["y", "mean", "rstd"]


def test_a_workloads_defaults_give_no_convolution_statistics(tmp_path):
    (path := tmp_path / "layers.yaml").write_text("""
defaults: {stats: true, eps: 0.001, layout: nhwc}
graphs:
  - {op: group_norm, x: [2, 8, 5, 6], groups: 2}
  - {op: conv, x: [2, 8, 5, 6], w: [16, 8, 3, 3]}
  - {op: conv, x: [2, 8, 5, 6], w: [16, 8, 3, 3], stats: true, sweep: {pass: [forward, wgrad]}}
  - {op: conv, x: [2, 8, 5, 6], w: [16, 8, 3, 3], sums: "y, y * y"}
""")
    norm, plain, with_stats, gradient, with_sums = (item.graph for item in read_workloads([path]))
    assert norm.stats and gradient.op == "conv_wgrad"
    assert (plain, with_stats, with_sums) == (layer(), layer(stats=True), layer(sums="y, y * y"))
