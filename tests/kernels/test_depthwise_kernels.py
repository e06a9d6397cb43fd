"""The depthwise kernels, in Triton's interpreter."""

from random import Random

import numpy as np
import pytest
from definitions import evaluate, solved
from kernel_cases import depthwise_case

import fe_tuner
from fe_tuner.candidates.depthwise import direct_programs

PASSES = ["conv", "conv_dgrad", "conv_wgrad", "conv_transpose"]


def layer(op, x, taps, **settings):
    return getattr(fe_tuner, op)(x, (x[1], 1, *taps), groups=x[1], layout="nhwc", **settings)


@pytest.mark.parametrize("seed", range(16))
def test_a_drawn_tiling(seed, assert_right):
    assert_right(*depthwise_case(Random(seed), ops=[PASSES[seed % 4]], groups=[3, 8, 12], sizes=[1, 2, 5, 9]))


@pytest.mark.parametrize("op", PASSES)
def test_the_tilings_of_a_huge_image(op, assert_right, wide_offsets, monkeypatch):
    monkeypatch.setattr("fe_tuner.candidates.depthwise.strips._LARGE_ELEMENTS", 0)
    assert_right(*depthwise_case(Random(op), ops=[op], groups=[16], sizes=[5, 19], ranks=[2]))


@pytest.mark.parametrize(("stride", "dilation"), [(2, 2), (3, 2), (4, 6), (2, 7)])
def test_taps_that_fall_between_the_inputs(stride, dilation, assert_right):
    graph = layer("conv_transpose", (1, 2, 4, 3), (4, 3), stride=stride, dilation=dilation, padding=3)
    assert_right(graph, next(direct_programs(graph)))


@pytest.mark.parametrize("op", PASSES)
def test_a_nan_reaches_only_the_outputs_that_depend_on_it(op, run):
    graph = layer(op, (1, 2, 5, 13), (3, 3), stride=(2, 1), dilation=(1, 2), dtype="float32")
    program, arrays = next(direct_programs(graph)), solved(graph).arrays
    data = arrays[graph.inputs[0].name]
    data[0, 0, -1, -1] = data[0, 1, 0, 0] = np.nan
    [wanted], [found] = evaluate(graph, arrays).values(), run(graph, program, arrays).values()
    assert np.isnan(wanted).any() and (np.isnan(found) == np.isnan(wanted)).all()
    assert not program.spreads_nonfinite


@pytest.mark.parametrize("op", PASSES)
@pytest.mark.parametrize(("taps", "stride", "dilation"), [(90, 1, 1), (31, 1, 3), (3, 40, 1), (3, 1, 40), (1, 1, 1)])
def test_a_long_or_sparse_filter_has_tilings(op, taps, stride, dilation):
    for length in (400, 40_000):
        graph = layer(op, (2, 64, length), (taps,), stride=stride, dilation=dilation)
        programs = list(direct_programs(graph))
        assert 1 <= len({program.choices for program in programs}) == len(programs) <= 12


def test_small_layers_share_a_compilation():
    graphs = (layer("conv", x, (3, 3), padding=1) for x in [(1, 32, 28, 28), (4, 96, 9, 21), (1, 24, 112, 35)])
    assert len({next(direct_programs(graph)).kernels[0].source for graph in graphs}) == 1


def test_a_constant_filter_is_turned_once():
    turning, kernel = next(direct_programs(layer("conv", (2, 8, 9, 9), (3, 3)), constant_weights=True)).kernels
    assert turning.weights_only and turning.operands == ("w", "w'") and "w'" in kernel.operands
