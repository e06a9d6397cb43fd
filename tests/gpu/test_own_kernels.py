"""Seeded random graphs on every kind of kernel of our own, compared in full with PyTorch in float64."""

import itertools
from random import Random

import pytest
from feature_cases import NORMS, for_own_attention, random_layer_norm
from form_cases import large_filter, narrow_weight_gradient
from kernel_cases import RULES, depthwise_case, epilogue_case, form_case, norm_case, training_norm_case

import fe_tuner
from fe_tuner.candidates import attention, banded, depthwise, norms, weight_gradient
from fe_tuner.candidates.forms.rules import all_forms
from fe_tuner.gpu.measure.bench import open_graph_bench
from fe_tuner.gpu.runtime.planner import GraphPlanner
from fe_tuner.gpu.system.device import open_device
from fe_tuner.plans.plan import GraphPlan
from fe_tuner.search.options import Options, Restrictions

from .oracle import assert_right, error_of, random_inputs

pytestmark = pytest.mark.gpu


def assert_program_is_right(graph, program):
    executable = GraphPlanner(graph, open_device(), Restrictions()).build(program)
    assert_right(GraphPlan(graph, program, executable, "heuristic", None, None))


def passing(graph, programs):
    """Checks the programs, and returns them with their engines. One is left out if cuDNN lists no plan for its part."""
    passed = []
    with open_graph_bench(open_device(), graph, Options()) as bench:
        for program in programs:
            ways, trials = [program], []
            if program.uses_cudnn:  # an engine can be wrong in all its settings
                plans = bench.listed(program.cudnn_step.graph)
                ways = [program.with_plan(next(p for p in plans if p.engine == engine)) for engine in engines(plans)]
            for way in ways:
                trials.append(bench.check(way))
                if trials[-1].outcome == "ok":
                    passed.append(way)
                    break
            else:
                assert not trials, f"{graph}: {trials}"
    return passed


def engines(plans):
    return dict.fromkeys(plan.engine for plan in plans)


def assert_cases_are_right(cases):
    checked = 0
    for graph, program in cases:
        for passed in passing(graph, [program]):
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
    assert_program_is_right(graph, programs[0])


@pytest.mark.parametrize("rule", RULES)
def test_copies(rule):
    random = Random(rule)
    assert_cases_are_right(form_case(random, rule) for _ in range(5))


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize(("channels", "filters", "stride"), [(3, 64, 2), (64, 3, 1), (68, 72, 1)])
def test_the_copies_of_a_large_layer(channels, filters, stride, layout):
    graph = fe_tuner.conv((8, channels, 120, 122), (filters, channels, 3, 3), stride=stride, bias=True, layout=layout)
    assert passing(graph, [form.program(False) for form in all_forms(graph)[:3]])


def test_a_separate_epilogue():
    random = Random(0)
    assert_cases_are_right(epilogue_case(random) for _ in range(10))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("source", "draw"),
    [
        (attention, lambda random: for_own_attention(random, "sdpa", large=True)),
        (attention, lambda random: for_own_attention(random, "sdpa_backward", large=True)),
        (banded, lambda random: large_filter(random, sizes=(9, 20, 33, 150))),
        (weight_gradient, lambda random: narrow_weight_gradient(random, sizes=(3, 18, 61))),
    ],
    ids=["attention", "attention's gradients", "banded", "weight gradient"],
)
def test_a_drawn_tiling(source, draw, seed):
    random, gpu, checked = Random(seed), open_device().platform.gpu, 0
    while checked < 12 and float(gpu.capability) >= 8:
        graph = draw(random)
        if found := list(itertools.islice(source.programs(graph, gpu), 30)):
            assert_program_is_right(graph, random.choice(found))
            checked += 1


@pytest.mark.parametrize(
    "graph",
    [
        fe_tuner.sdpa((2, 3, 137, 64), causal=True, stats=True, dtype="float32"),
        fe_tuner.sdpa_backward((2, 3, 137, 64), dtype="float32"),
        fe_tuner.matmul((70, 90), (90, 50), dtype="float32", bias=True, activation="gelu"),
        fe_tuner.matmul((70, 90), (90, 50), dtype="float32", layout="nt"),
        fe_tuner.matmul((3, 70, 90), (3, 90, 50), dtype="float32", layout="nt"),
    ],
    ids=lambda graph: graph.op,
)
def test_without_tf32_a_plan_has_float32s_digits(graph):
    inputs = random_inputs(graph)
    assert_right(fe_tuner.tune(graph, limit=2))
    plans = [fe_tuner.load(graph, tf32=False), fe_tuner.tune(graph, limit=2, tf32=False)]
    for plan in (*plans, fe_tuner.load(graph, tf32=False, on_miss="error")):
        assert error_of(graph, inputs, plan(*inputs)) < 0.02  # of TF32's rounding


@pytest.mark.parametrize(
    ("settings", "max_workspace"),
    [
        ({"q": (2, 1, 4001, 512), "stats": True, "dtype": "bfloat16"}, 100_000_000),
        ({"q": (1, 2, 1000, 384), "k": (1, 2, 1003, 384), "layout": "bshd"}, None),
        ({"q": (2, 1, 1024, 512), "packed_qkv": True}, None),
    ],
)
def test_wide_heads_as_two_products(settings, max_workspace, cache, monkeypatch):
    monkeypatch.setattr(attention, "_MOST_CANDIDATES", 0)
    graph = fe_tuner.sdpa(**settings)
    monkeypatch.setattr("fe_tuner.search.search.ranking", lambda times, *_: sorted(times, key=lambda p: not p.form))
    tuned = fe_tuner.tune(graph, limit=3, max_workspace=max_workspace)
    assert "two matrix products" in str(tuned), tuned.trials
    loaded = fe_tuner.load(graph, on_miss="error", max_workspace=max_workspace)
    for seed in range(12):  # later calls launch the captured kernels directly
        assert_right(loaded, seed)


@pytest.mark.parametrize("settings", [{"q": (1, 1, 300, 512)}, {"q": (2, 4, 77, 264), "k": (2, 2, 131, 264)}])
def test_the_gradients_of_heads_that_are_too_wide_for_cudnn(settings):
    graph = fe_tuner.sdpa_backward(**settings)
    assert_right(fe_tuner.load(graph))
    assert_right(fe_tuner.tune(graph, limit=3))
    assert_right(fe_tuner.load(graph, on_miss="error"))


def test_a_plan_that_is_right_on_very_negative_scores_wins():
    plan = fe_tuner.tune(fe_tuner.sdpa_backward((1, 2, 1, 64), (1, 2, 65536, 64)), limit=4)
    assert "no plan is right" not in str(plan)
    assert_right(plan)


@pytest.mark.parametrize("seed", range(2))
def test_group_norm(seed):
    random, gpu = Random(seed), open_device().platform.gpu
    assert_cases_are_right(norm_case(random, gpu, large=True) for _ in range(10))


@pytest.mark.parametrize("op", NORMS)
def test_a_norm_of_training(op):
    random, gpu = Random(op), open_device().platform.gpu
    assert_cases_are_right(training_norm_case(random, op, gpu, large=True) for _ in range(12))


@pytest.mark.parametrize(
    "graph",
    [
        *(fe_tuner.group_norm((2, 320, 96, 100), groups=32, activation="silu", layout=own) for own in ("nchw", "nhwc")),
        fe_tuner.batch_norm((33, 72, 56, 50), activation="relu", dtype="bfloat16"),
        fe_tuner.batch_norm_backward((33, 72, 56, 50), gradient="where(y, dy, 0)", keep_gradient=True),
        fe_tuner.group_norm_backward((3, 320, 96, 100), groups=32, residual=True, dtype="float32"),
    ],
    ids=lambda graph: f"{graph.op} {graph.layout}",
)
def test_every_tiling_of_a_large_norm(graph):
    programs = norms.programs(graph, open_device().platform.gpu)
    assert passing(graph, programs) == programs and fe_tuner.tune(graph).check == "reference"


@pytest.mark.parametrize("settings", [{"groups": 4, "activation": "silu", "layout": "nhwc"}, {"groups": 48}])
def test_a_norm_is_tuned_stored_and_loaded_like_any_graph(settings):
    graph = fe_tuner.group_norm((2, 48, 40, 40), **settings)
    assert_right(fe_tuner.load(graph))
    tuned = fe_tuner.tune(graph, limit=0)
    assert not any(trial.rejected for trial in tuned.trials if trial.candidate.startswith("norm kernel"))
    assert any(trial.candidate.startswith("engine") for trial in tuned.trials) == graph.is_in_cudnn
    loaded = fe_tuner.load(graph, on_miss="error", forms=False)
    assert loaded.check == "reference"
    assert_right(loaded)


@pytest.mark.parametrize("op", ["layer_norm", "layer_norm_backward"])
def test_drawn_tilings_of_layer_norms(op):
    random, gpu = Random(op), open_device().platform.gpu
    graphs = [random_layer_norm(random, op, large=True) for _ in range(16)]
    assert_cases_are_right((graph, random.choice(norms.programs(graph, gpu))) for graph in graphs if graph.x[-1] > 3)
