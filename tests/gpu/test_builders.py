"""Every builder agrees with PyTorch in float64, freshly tuned and loaded in a new process."""

import itertools
import random

import pytest
from support import random_attention, random_convolution, run_python

import fe_tuner
from fe_tuner.gpu.runtime.planner import GraphPlanner
from fe_tuner.gpu.system.device import open_device
from fe_tuner.plans.plan import GraphPlan
from fe_tuner.search.options import Restrictions

from . import oracle

pytestmark = pytest.mark.gpu

SHARDS = 12


def random_graphs():
    seeded = random.Random(2)
    convolutions = itertools.product(
        ["conv", "conv_dgrad", "conv_wgrad", "conv_transpose"], ["float16", "bfloat16", "float32"], ["nchw", "nhwc"]
    )
    attentions = itertools.product(["sdpa", "sdpa_backward"], ["float16", "bfloat16"], ["bhsd", "bshd"])
    graphs = [random_convolution(seeded, *kind, large=True) for kind in convolutions for _ in range(7)]
    return graphs + [random_attention(seeded, *kind, large=True) for kind in attentions for _ in range(5)]


def loses_missing_data(plan):
    for share, value in ((0, "nan"), (0.55, "inf"), (1, "nan")):
        inputs = oracle.random_inputs(plan.graph)
        inputs[0][tuple(int(share * (size - 1)) for size in inputs[0].shape)] = float(value)
        if (plan(*inputs).isfinite() & ~oracle.expected(plan.graph, inputs)[0].isfinite()).any():
            return True
    return False


def assert_rejected_plans_are_off(plan):
    """A good plan rounds once or twice. PyTorch must find each plan that the checker threw out to be worse."""
    rejected = {trial.candidate: trial for trial in plan.trials if trial.rejected and "negative" not in trial.reason}
    if not rejected:
        return
    graph, planner = plan.graph, GraphPlanner(plan.graph, open_device(), Restrictions())
    inputs = oracle.random_inputs(graph)
    for program in planner.listed():
        if trial := rejected.get(str(program)):
            out = [oracle.empty(tensor).fill_(float("nan")) for tensor in graph.outputs]
            assert trial.outcome == "wrong", f"{graph}: {trial}"
            suspect = GraphPlan(graph, program, planner.build(program), "heuristic", None, None)
            if "leaves a number" in trial.reason:
                assert loses_missing_data(suspect), f"a good plan was rejected: {graph}: {trial}"
                continue
            suspect(*inputs, out=out)
            error = oracle.error_of(graph, inputs, out)
            print(f"rejected, and {error:.1f} roundings from PyTorch: {graph}: {trial}")
            assert error > 2, f"a good plan was rejected: {graph}: {trial}"


@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_graphs_agree_with_pytorch(shard):
    failures = []
    for graph in random_graphs()[shard::SHARDS]:
        try:
            plan = fe_tuner.tune(graph)
            assert (plan.source, plan.check) == ("tuned", "reference")
            oracle.assert_right(plan)
            assert_rejected_plans_are_off(plan)
        except (fe_tuner.NoPlanError, AssertionError) as error:
            failures.append(str(error)[:1500])
    assert not failures, "\n".join(failures)
    loaded = run_python(
        """
        import logging
        import fe_tuner
        from gpu import oracle, test_builders
        logging.basicConfig(stream=sys.stdout)
        for graph in test_builders.random_graphs()[int(sys.argv[1]) :: test_builders.SHARDS]:
            plan = fe_tuner.load(graph, on_miss="error")
            oracle.assert_right(plan, seed=1)
            print(plan.source)
        """,
        shard,
    )
    assert loaded.split() == ["cache"] * len(random_graphs()[shard::SHARDS])
