"""On real plans, results are finite exactly where the definition's are."""

import itertools
import math
from random import Random

import pytest
from feature_cases import ACTIVATIONS, fused
from form_cases import CASES, large_filter, narrow_weight_gradient
from support import ROOT

import fe_tuner
from fe_tuner.candidates import banded, weight_gradient
from fe_tuner.candidates.forms.rules import all_forms
from fe_tuner.gpu.runtime.planner import GraphPlanner
from fe_tuner.gpu.system.device import open_device
from fe_tuner.ops.conv.graph import Convolution
from fe_tuner.plans.plan import GraphPlan
from fe_tuner.search.options import Restrictions
from fe_tuner.workload.reader import read_workloads

from . import oracle

pytestmark = pytest.mark.gpu


def assert_contains(plan, seed=0, values=(math.nan, math.inf, math.nan)):
    graph, random = plan.graph, Random(seed)
    for value in values:
        inputs = oracle.random_inputs(graph, seed)
        inputs[0][tuple(random.choice([0, size - 1, random.randrange(size)]) for size in inputs[0].shape)] = value
        plan(*inputs, out=(results := [*map(oracle.empty, graph.outputs)]))
        for found, wanted in zip(results, oracle.expected(graph, inputs), strict=True):
            assert found.isfinite().equal(finite := wanted.isfinite()), f"{value}: {plan}"
            assert oracle.roundings(found.where(finite, 0), wanted.where(finite, 0), graph.dtype) < 8, plan


def plan_of(graph, program):
    """As the search leaves it, if only the program's own word decides on its mending."""
    program = program.mended(graph) if program.spreads_nonfinite else program
    executable = GraphPlanner(graph, open_device(), Restrictions()).build(program)
    return GraphPlan(graph, program, executable, "heuristic", None, None)


@pytest.mark.parametrize("rule", ["fold_width", "merge_groups", "space_to_depth", "sum_taps", "unfold"])
def test_a_form_that_spreads_is_mended(rule):
    random, checked = Random(rule), 0
    while checked < 6:
        graph = CASES[rule](random)
        graph = fused(random, graph) if checked == 5 else graph
        if forms := [form for form in all_forms(graph) if form.spreads_nonfinite]:
            form = random.choice(forms)
            step = GraphPlanner(graph, open_device(), Restrictions()).catalog(form.inner).listed()[0]
            assert_contains(plan_of(graph, form.program(False).with_plan(step)), checked, [math.nan] * 3)
            checked += 1


@pytest.mark.parametrize(("source", "draw"), [(banded, large_filter), (weight_gradient, narrow_weight_gradient)])
def test_a_kernel_of_our_own_is_mended_where_it_spreads(source, draw):
    random, gpu, checked = Random(0), open_device().platform.gpu, 0
    while checked < 10 and float(gpu.capability) >= 8:
        if found := list(itertools.islice(source.programs(graph := draw(random), gpu), 12)):
            assert_contains(plan_of(graph, random.choice(found)), checked)
            checked += 1


@pytest.mark.parametrize("forms", [False, True])
@pytest.mark.parametrize("op", ["conv", "conv_dgrad", "conv_wgrad"])
def test_winners_keep_missing_data_in_its_place(op, forms):
    layers = [
        {"x": (8, 128, 28, 28), "w": (128, 4, 3, 3), "padding": 1, "groups": 32, "layout": "nhwc"},
        {"x": (8, 3, 96, 96), "w": (64, 3, 7, 7), "padding": 3, "stride": 2},
        {"x": (4, 8, 4000), "w": (8, 8, 5), "padding": "causal", "layout": "nhwc"},
    ]
    for layer in layers:
        assert_contains(fe_tuner.tune(getattr(fe_tuner, op)(**layer), limit=4, forms=forms))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_keeps_a_nan(activation):
    graph = fe_tuner.conv((4, 64, 14, 14), (64, 64, 3, 3), padding=1, bias=True, activation=activation, layout="nhwc")
    x, *others = oracle.random_inputs(graph)
    x[1, 5, 7, 7] = math.nan
    assert fe_tuner.load(graph)(x, *others).isnan().sum() == 9 * 64


@pytest.mark.parametrize("release", ["format_1", "release_fd2df08"])
def test_a_releases_bundle_runs_and_is_put_right(release):
    workload, bundle = (ROOT / "tests" / release / name for name in ("workload.yaml", "bundle.zip"))
    plans = fe_tuner.preload(workload, cache=bundle, on_miss="nearest")
    if plans.misses + plans.stale == len(read_workloads([workload])):
        pytest.skip("needs the GPU and the software that made the bundle")
    for plan in plans.values():
        assert plan.source == "cache"
        oracle.assert_right(plan)
        if isinstance(plan.graph, Convolution):
            assert_contains(plan, values=[math.nan] * 3)  # only a new search finds an engine that loses Inf
