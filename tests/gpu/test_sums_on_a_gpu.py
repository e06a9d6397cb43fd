"""A product's sums and statistics pass the check that a search makes, and agree with PyTorch in float64."""

from random import Random

import pytest
from feature_cases import SUMS
from gemm_cases import KERNELS_AND_TYPES, drawn_with_sums

import fe_tuner
from fe_tuner.candidates.forms.fusion import split_program
from fe_tuner.candidates.implicit_gemm import candidates_with_sums
from fe_tuner.gpu.runtime.planner import GraphPlanner
from fe_tuner.gpu.system.device import open_device
from fe_tuner.plans.plan import GraphPlan
from fe_tuner.search.options import Restrictions

from . import oracle
from .test_implicit_gemm import gpu_for
from .test_own_kernels import assert_cases_are_right, passing

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("kernel", "dtype"), KERNELS_AND_TYPES)
def test_drawn_tilings_with_sums(kernel, dtype):
    random, gpu = Random(dtype), gpu_for(kernel)
    assert_cases_are_right(drawn_with_sums(random, kernel, dtype, gpu, sizes=[1, 3, 7, 14, 33]) for _ in range(6))


@pytest.mark.parametrize(
    "graph",
    [
        fe_tuner.conv((16, 64, 56, 56), (256, 64, 1, 1), layout="nhwc", dtype="bfloat16", **SUMS[0]),
        fe_tuner.conv((3, 6, 17, 9), (10, 3, 3, 3), groups=2, layout="nhwc", dtype="float32", **SUMS[1]),
        fe_tuner.conv_transpose((16, 64, 56, 56), (64, 256, 1, 1), layout="nhwc", dtype="bfloat16", **SUMS[4]),
        fe_tuner.conv_transpose((4, 32, 500), (32, 24, 4), stride=2, layout="nhwc", **SUMS[5]),
        fe_tuner.matmul((3, 1000, 96), (96, 384), layout="nt", **SUMS[3]),
    ],
    ids=lambda graph: f"{graph.op} {graph.dtype}",
)
def test_a_search_stores_a_plan_with_sums(graph):
    fe_tuner.tune(graph, limit=4)
    oracle.assert_right(fe_tuner.load(graph, on_miss="error"))


def test_every_kernel_keeps_the_statistics_digits_when_the_mean_is_large():
    graph = fe_tuner.conv((16, 64, 56, 56), (64, 64, 1, 1), layout="nhwc", bias=True, stats=True)
    offered = [each.program for each in candidates_with_sums(graph, gpu_for("gathering_gemm"), most=500)]
    programs = [*{each.kernels[0].name: each for each in reversed(offered)}.values(), split_program(graph)]
    (x, w, bias), passed = oracle.random_inputs(graph), passing(graph, programs)
    assert len(passed) == len(programs) > 1
    for program in passed:
        executable = GraphPlanner(graph, open_device(), Restrictions()).build(program)
        y, mean, rstd = GraphPlan(graph, program, executable, "heuristic", None, None)(x, w, bias * 1000)
        wanted = oracle.with_sums(graph, [y], {"bias": bias})
        assert (mean - wanted[1]).abs().max() < 1e-3 and (rstd / wanted[2] - 1).abs().max() < 1e-4, program
