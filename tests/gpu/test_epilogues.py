"""Epilogues that are expressions, on a GPU: every source's plans for them, and how a plan takes their operands."""

from random import Random

import pytest
from feature_cases import random_expression

import fe_tuner

from .oracle import assert_right, error_of, expected, random_inputs, torch

pytestmark = pytest.mark.gpu

LAYER = {"x": (4, 96, 800), "w": (96, 96, 7), "padding": 3, "layout": "nhwc"}
CORES = [
    ("conv", LAYER),
    ("conv", {"x": (2, 3, 30, 30), "w": (24, 3, 5, 5), "stride": 2, "dtype": "float32"}),
    ("conv", {"x": (2, 24, 30, 30), "w": (24, 1, 9, 9), "groups": 24, "dtype": "bfloat16"}),
    ("conv_transpose", {"x": (2, 32, 9, 9), "w": (32, 16, 4, 4), "stride": 2, "layout": "nhwc"}),
    ("matmul", {"a": (3, 50, 96), "b": (96, 80), "layout": "nt"}),
    ("group_norm", {"x": (3, 32, 9, 10), "groups": 4, "layout": "nhwc"}),
    ("group_norm", {"x": (3, 32, 9, 10), "groups": 4}),
]


def snake(a="a", skip="skip"):
    epilogue = f"y + sin({a} * y)**2 / {a} + {skip}"
    return fe_tuner.conv(**LAYER, epilogue=epilogue, operands={a: "channel", skip: "element"})


def test_a_plan_takes_its_operands_by_the_names_of_the_graph_that_asked():
    plan = fe_tuner.tune(snake(), inputs={"a": torch.full((96,), 0.5, dtype=torch.half, device="cuda")})
    assert_right(plan)
    other = fe_tuner.load(snake("alpha", "r"), on_miss="error")
    x, w, alpha, r = random_inputs(plan.graph)
    assert torch.equal(other(x, w, r=r, alpha=alpha), plan(x, w, alpha, r))
    assert list(other.example_inputs().keys()) == ["x", "w", "alpha", "r"]
    with pytest.raises(fe_tuner.ArgumentError, match="alpha"):
        other(x, w, r, alpha)


def test_snake_from_a_workload_file(tmp_path):
    lines = ["name: snake", "op: conv", *(f"{key}: {value}" for key, value in snake().arguments.items())]
    (tmp_path / "w.yaml").write_text("\n".join(lines))
    assert_right(fe_tuner.preload(tmp_path / "w.yaml", on_miss="tune")["snake"])


def test_a_scalar_may_be_a_number_and_several_outputs_come_as_a_tuple():
    plan = fe_tuner.tune(fe_tuner.conv(**LAYER, epilogue="y * s, relu(y)", operands={"s": "scalar"}), limit=4)
    x, w, s = random_inputs(plan.graph)
    results = plan(x, w, -1.5)
    assert len(results) == 2 and error_of(plan.graph, [x, w, s.fill_(-1.5)], results) < 8


@pytest.mark.parametrize("seed", range(2 * len(CORES)))
def test_a_random_expression(seed):
    (op, settings), kinds = CORES[seed % len(CORES)], ["scalar", "channel", "float32 channel", "element", "sample"]
    graph = getattr(fe_tuner, op)(**settings, **random_expression(Random(seed), kinds[: 5 - (op == "matmul")]))
    plan = fe_tuner.tune(graph, limit=6)
    assert_right(plan)
    assert all("engine" in trial.candidate for trial in plan.trials if trial.outcome == "wrong"), plan.trials


@pytest.mark.parametrize("source", ["log(y)", "1 / y", "exp(9 * y)"])
def test_a_function_whose_results_are_not_all_finite(source):
    plan = fe_tuner.tune(fe_tuner.conv(**LAYER, epilogue=source), limit=4)
    inputs = random_inputs(plan.graph)
    [product], [wanted] = expected(plan.graph.bare, inputs[:2]), expected(plan.graph, inputs)
    is_clear = (product.abs() > 0.1) & ((product - 1.232).abs() > 0.1)  # of the pole, and of float16's end
    torch.testing.assert_close(plan(*inputs)[is_clear], wanted.half()[is_clear], rtol=0.05, atol=0.02, equal_nan=True)
