"""The kernels in Triton pass the check that a search makes, and agree in full with PyTorch in float64."""

from random import Random

import pytest
from port_cases import RULES, depthwise_case, epilogue_case, form_case, norm_case

import fe_tuner
from fe_tuner.candidates.depthwise import port as depthwise
from fe_tuner.candidates.forms.port import remap_kernel
from fe_tuner.candidates.forms.rules import all_forms
from fe_tuner.candidates.norms import port as norms
from fe_tuner.candidates.norms.tiling import tilings
from fe_tuner.gpu.measure.bench import open_graph_bench
from fe_tuner.gpu.system.device import open_device
from fe_tuner.search.options import Options

from .test_own_kernels import assert_program_is_right

pytestmark = pytest.mark.gpu


def passing(graph, programs):
    """Checks the programs, and returns them with their engines. One is left out if cuDNN cannot build its part."""
    passed = []
    with open_graph_bench(open_device(), graph, Options()) as bench:
        for program in programs:
            if program.uses_cudnn:
                plans = bench.listed(program.cudnn_step.graph)
                ways = [program.with_plan(plan) for plan in plans[:3]]
            else:
                ways = [program]
            trials = []
            for way in ways:
                trials.append(bench.check(way))
                if trials[-1].outcome == "ok":
                    passed.append(way)
                    break
            else:
                assert not trials, f"{graph}: {trials}"
    return passed


def assert_cases_are_right(cases):
    checked = 0
    for graph, program in cases:
        for passed in passing(graph, [program]):
            if graph.op != "group_norm" or graph.product_sizes[2] > 1:  # PyTorch refuses groups of one element
                assert_program_is_right(graph, passed)
            checked += 1
    assert checked


@pytest.mark.parametrize("op", ["conv", "conv_dgrad", "conv_wgrad", "conv_transpose"])
def test_depthwise(op):
    random = Random(op)
    assert_cases_are_right(depthwise_case(random, ops=[op], groups=[3, 8, 72, 134]) for _ in range(8))


@pytest.mark.parametrize("op", ["conv", "conv_dgrad", "conv_wgrad"])
def test_every_depthwise_tiling_of_a_large_image(op):
    graph = getattr(fe_tuner, op)((5, 120, 61, 59), (120, 1, 5, 3), groups=120, stride=(1, 2), padding=1, layout="nhwc")
    programs = list(depthwise.direct_programs(graph))
    assert passing(graph, programs) == programs


@pytest.mark.parametrize("seed", range(2))
def test_group_norm(seed):
    random, gpu = Random(seed), open_device().platform.gpu
    assert_cases_are_right(norm_case(random, gpu, large=True) for _ in range(10))


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_every_tiling_of_a_large_norm(layout):
    graph = fe_tuner.group_norm((2, 320, 96, 100), groups=32, activation="silu", layout=layout)
    programs = [norms.program(graph, tiling) for tiling in tilings(graph, open_device().platform.gpu)]
    assert passing(graph, programs) == programs


@pytest.mark.parametrize("rule", RULES)
def test_copies(rule):
    random = Random(rule)
    assert_cases_are_right(form_case(random, rule) for _ in range(5))


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize(("channels", "filters", "stride"), [(3, 64, 2), (64, 3, 1), (68, 72, 1)])
def test_the_copies_of_a_large_layer(channels, filters, stride, layout):
    graph = fe_tuner.conv((8, channels, 120, 122), (filters, channels, 3, 3), stride=stride, bias=True, layout=layout)
    assert passing(graph, [form.program(False, remap_kernel) for form in all_forms(graph)[:3]])


def test_a_separate_epilogue():
    random = Random(0)
    assert_cases_are_right(epilogue_case(random) for _ in range(10))
