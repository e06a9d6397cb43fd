"""Prologues and slices on a GPU: the plans, the calls, and the check of the gaps."""

import math
from random import Random

import pytest
from feature_cases import fused, in_a_frame

import fe_tuner
from fe_tuner.gpu.system.device import open_device
from fe_tuner.ops.framed.kernels import kernels_after, kernels_before
from fe_tuner.program import CudnnStep, Program, framed
from fe_tuner.search.options import Options

from .oracle import assert_right, error_of, random_inputs, torch

pytestmark = pytest.mark.gpu

SLICE = (30 * 30 * 96, 1, 30 * 96, 96)
LAYER = {"x": (2, 64, 30, 30), "w": (32, 64, 3, 3), "padding": 1, "layout": "nhwc"}
CORES = [
    ("conv", LAYER),
    ("conv", LAYER | {"w": (32, 64, 1, 1), "padding": 0}),
    ("conv", LAYER | {"w": (64, 2, 3, 3), "groups": 32}),
    ("conv", {"x": (2, 3, 30, 30), "w": (24, 3, 5, 5), "stride": 2, "dtype": "float32"}),
    ("conv", {"x": (2, 24, 30, 30), "w": (24, 1, 9, 9), "padding": 4, "groups": 24, "dtype": "bfloat16"}),
    ("conv_transpose", {"x": (2, 32, 90), "w": (32, 16, 4), "stride": 2, "layout": "nhwc"}),
]


@pytest.mark.parametrize("seed", range(3 * len(CORES)))
def test_a_random_frame(seed):
    random, (op, settings) = Random(seed), CORES[seed % len(CORES)]
    graph = in_a_frame(random, fused(random, getattr(fe_tuner, op)(**settings)), random.choice([1, 8, 8]))
    plan = fe_tuner.tune(graph, limit=6, constant_weights=bool(seed % 2))
    assert_right(plan)
    assert_right(fe_tuner.load(graph, on_miss="error", constant_weights=bool(seed % 2)))
    assert all("engine" in trial.candidate for trial in plan.trials if trial.rejected), plan.trials


def test_a_layer_writes_beside_its_input_and_never_over_it():
    plan = fe_tuner.tune(fe_tuner.conv(**LAYER, x_strides=SLICE, y_strides=SLICE), limit=6)
    x, w = random_inputs(plan.graph)
    buffer = torch.full((2, 30, 30, 96), math.nan, dtype=torch.half, device="cuda").permute(0, 3, 1, 2)
    plan(buffer[:, :64].copy_(x), w, out=buffer[:, 64:])
    assert torch.equal(buffer[:, :64], x) and error_of(plan.graph, [x, w], buffer[:, 64:]) < 8
    with pytest.raises(fe_tuner.ArgumentError, match="shares memory with x"):
        plan(buffer[:, :64], w, out=buffer[:, 56:88])
    with pytest.raises(fe_tuner.ArgumentError, match="aligned"):
        plan(buffer[:, 4:68], w)


def test_a_nan_stays_in_its_own_group():
    graph = fe_tuner.conv(**CORES[2][1], prologue="x * 2 + 1", x_strides=SLICE, y_strides=SLICE)
    x, w = random_inputs(graph)
    x[1, 5, 9, 9] = math.nan
    is_nan = fe_tuner.tune(graph)(x, w).isnan()
    assert is_nan[1, 4:6, 8:11, 8:11].all() and is_nan.sum() == 18


def test_the_check_throws_out_a_program_that_touches_the_gaps():
    from fe_tuner.gpu.measure.bench import open_graph_bench

    graph = fe_tuner.conv(**LAYER, x_strides=SLICE, y_strides=SLICE)
    dense, copies = fe_tuner.conv(**LAYER, prologue="x * 1"), graph.copies_for(graph.plain)
    with open_graph_bench(open_device(), graph, Options()) as bench:
        ways = map(framed(graph, Program.plain(graph.plain, CudnnStep(0))).with_plan, bench.listed(graph.plain))
        right = next(way for way in ways if bench.check(way).outcome == "ok")  # some of cuDNN's lose an Inf
        gather, product, scatter = right.steps
        [reads_gaps], [writes_gaps] = kernels_before(dense, copies), kernels_after(dense, copies)
        assert "not finite" in bench.check(right._replace(steps=(reads_gaps, product, scatter))).reason
        assert "gaps of y" in bench.check(right._replace(steps=(gather, product, writes_gaps, scatter))).reason
