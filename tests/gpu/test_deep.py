"""Equivalent forms and deep search on a real GPU."""

import contextlib
import importlib
from random import Random

import pytest
from form_cases import CASES, depthwise
from support import run_python

import fe_tuner
from fe_tuner.cache import open_store
from fe_tuner.candidates.depthwise import direct_programs
from fe_tuner.candidates.forms.rules import all_forms
from fe_tuner.gpu.measure.bench import open_graph_bench
from fe_tuner.gpu.system.device import open_device
from fe_tuner.ops.kernel import Kernel
from fe_tuner.plans.tuning import stored_or_searched
from fe_tuner.program import Choice, Program
from fe_tuner.search.options import Options

from . import oracle
from .oracle import torch

pytestmark = pytest.mark.gpu

# Large enough for the kernels' wide stores and large tiles, which the random cases never reach.
LARGE = {
    "repack": [
        fe_tuner.conv((9, 70, 63, 65), (72, 70, 3, 3), padding=1),
        fe_tuner.conv_dgrad((8, 128, 48, 48), (128, 128, 3, 3), padding=1, dtype="float32"),
    ],
    "fold_width": [fe_tuner.conv_wgrad((4, 3, 97, 131), (16, 3, 5, 5), stride=2, padding=2, layout="nhwc")],
    "space_to_depth": [fe_tuner.conv_transpose((4, 64, 33, 31), (64, 16, 4, 4), stride=2, padding=1, dtype="bf16")],
    "unfold": [fe_tuner.conv_dgrad((4, 3, 97, 131), (32, 3, 5, 7), stride=2, padding=2, layout="nhwc")],
    "sum_taps": [fe_tuner.conv((2, 64, 97, 131), (3, 64, 3, 3), padding=1, layout="nhwc")],
    "merge_groups": [fe_tuner.conv((4, 128, 28, 28), (128, 4, 3, 3), padding=1, groups=32, layout="nhwc")],
    "split_keys": [fe_tuner.sdpa((2, 8, 4, 128), (2, 2, 4096, 128), layout="bshd", stats=True)],
}
PATCHES = fe_tuner.conv((16, 3, 224, 224), (256, 3, 14, 14), stride=14, layout="nhwc")


def cases(rule):
    seeded, forms = Random(rule), importlib.import_module(f"fe_tuner.candidates.forms.rules.{rule}").forms
    graphs = [CASES[rule](seeded) for _ in range(30)]
    small = [(graph, seeded.choice(found)) for graph in graphs if (found := list(forms(graph)))]
    large = [(graph, form) for graph in LARGE.get(rule, []) for form in forms(graph)]
    return small[: 3 if "sdpa" in graphs[0].op else 10] + large


def store_programs(graph, programs_for, cache, options):
    """The real search, on a bench that lists these programs only."""
    device = open_device()

    @contextlib.contextmanager
    def open_bench():
        with open_graph_bench(device, graph, options) as bench:
            programs = programs_for(bench)
            bench.candidates = lambda: programs
            yield bench

    options = options._replace(forms=False)  # so that no source adds to them
    return stored_or_searched(graph, options, device.platform, open_bench, open_store(cache)).entry


def rejected_on_finite_data(result):
    """Some of cuDNN's engines turn an Inf or NaN into a number, which says nothing against the form round them."""
    return [trial for trial in result.trials if trial.rejected and "leaves a number" not in trial.reason]


def store_as_winner(graph, form, cache, constant_weights=False):
    def programs_for(bench):
        return [form.program(constant_weights).with_plan(step) for step in bench.listed(form.inner)]

    return store_programs(graph, programs_for, cache, Options(limit=1, constant_weights=constant_weights))


@pytest.mark.parametrize("rule", sorted(CASES))
def test_each_forms_winner_agrees_with_pytorch_in_a_new_process(rule, cache):
    for number, (graph, form) in enumerate(cases(rule)):
        result = store_as_winner(graph, form, cache / str(number)).result
        assert all(result.built.blobs) and not rejected_on_finite_data(result)
    printed = run_python(
        """
        import fe_tuner, os
        from gpu import oracle, test_deep
        for number, (graph, form) in enumerate(test_deep.cases(sys.argv[1])):
            plan = fe_tuner.load(graph, on_miss="error", cache=f"{os.environ['FE_TUNER_CACHE']}/{number}")
            oracle.assert_right(plan)
            print(form.program(False).form in str(plan), ("Inf and NaN" in str(plan)) >= form.spreads_nonfinite)
        """,
        rule,
    )
    assert printed.split() == ["True", "True"] * len(cases(rule))


DEPTHWISE = [
    fe_tuner.conv((9, 96, 57, 55), (96, 1, 7, 7), padding=3, groups=96, bias=True, dtype="bf16", layout="nhwc"),
    fe_tuner.conv_dgrad((8, 72, 75, 75), (72, 1, 5, 5), stride=2, padding=2, groups=72),
    fe_tuner.conv_wgrad((16, 200, 1001), (200, 1, 15), padding=7, groups=200, dtype="float32", layout="nhwc"),
]


def test_depthwise_kernels_pass_the_check_without_tf32():
    seeded = Random(0)
    for graph in [depthwise(seeded) for _ in range(8)]:
        with open_graph_bench(open_device(), graph, Options(tf32=False)) as bench:
            programs = list(direct_programs(graph))[::3]
            assert {bench.check(program).outcome for program in programs} == {"ok"}, graph


def test_a_depthwise_winner_is_deterministic_and_agrees_with_pytorch_in_a_new_process(cache):
    for graph in DEPTHWISE:
        result = store_programs(
            graph, lambda _, graph=graph: list(direct_programs(graph)), cache, Options(limit=3)
        ).result
        assert all(result.built.blobs) and [trial.outcome for trial in result.trials] == ["ok"] * 3
    printed = run_python(
        """
        import fe_tuner
        from gpu import oracle, test_deep
        for graph in test_deep.DEPTHWISE:
            plan = fe_tuner.load(graph, on_miss="error", deterministic=True, tf32=False)
            oracle.assert_right(plan)
            inputs = oracle.random_inputs(graph)
            print("depthwise kernel" in str(plan), all(plan(*inputs).equal(plan(*inputs)) for _ in range(20)))
        """
    )
    assert printed.split() == ["True", "True"] * len(DEPTHWISE)
    with pytest.raises(fe_tuner.CacheMiss, match="an equivalent form"):
        fe_tuner.load(DEPTHWISE[0], on_miss="error", forms=False)


def test_constant_weights_are_prepared_by_bind_and_only_by_bind(cache):
    graph = fe_tuner.conv((2, 64, 14, 14), (64, 64, 3, 3), padding=1)
    store_as_winner(graph, all_forms(graph)[0], cache, constant_weights=True)
    with pytest.raises(fe_tuner.CacheMiss, match="constant weights"):
        fe_tuner.load(graph, on_miss="error")
    plan = fe_tuner.load(graph, on_miss="error", constant_weights=True)
    x, w = oracle.random_inputs(graph)
    first, bound = w.clone(), plan.bind(x, w)
    x.normal_(), w.normal_()
    assert oracle.error_of(graph, [x, w], plan(x, w)) < 8
    assert oracle.error_of(graph, [x, first], bound()) < 8
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert oracle.error_of(graph, [x, first], bound()) < 8


def test_deep_search_finds_a_form_and_honours_the_restrictions():
    x, _ = oracle.random_inputs(PATCHES)
    plan = fe_tuner.tune(PATCHES, search="deep", budget=10, inputs={"x": x})
    oracle.assert_right(plan)
    assert any(not trial.candidate.startswith("engine") and trial.outcome == "ok" for trial in plan.trials)
    assert [fe_tuner.tune(PATCHES, **more).source for more in ({"search": "deep"}, {})] == ["cache", "cache"]

    plain = fe_tuner.tune(PATCHES, search="deep", budget=1, forms=False)
    assert all(trial.candidate.startswith("engine") for trial in plain.trials)
    assert str(fe_tuner.load(PATCHES, forms=False, on_miss="error")).splitlines()[1].startswith("  engine")
    lean = fe_tuner.tune(PATCHES, search="deep", budget=2, max_workspace=0, deterministic=True)
    assert lean.workspace_bytes == 0
    oracle.assert_right(lean)


def test_a_form_does_not_bring_in_tf32(cache):
    graph = fe_tuner.conv((4, 3, 64, 64), (32, 3, 5, 5), stride=2, dtype="float32")
    plan, inputs = fe_tuner.tune(graph, search="deep", tf32=False), oracle.random_inputs(graph)
    assert oracle.error_of(graph, inputs, plan(*inputs)) < 0.05


def test_a_cold_l2_is_recorded_and_is_another_search(cache):
    graph = fe_tuner.conv((8, 64, 56, 56), (64, 64, 1, 1), layout="nhwc")
    sources = [fe_tuner.tune(graph, limit=2, cold_l2=cold).source for cold in (False, True, True, False)]
    assert sources == ["tuned", "tuned", "cache", "cache"]
    assert sorted(entry.result.effort.cold_l2 for entry in open_store(cache).entries()) == [False, True]


THROUGH_SHARED_MEMORY = """
extern "C" __global__ void toy(const float* x, const float* w, float* y) {
    extern __shared__ float shared[];
    shared[16000 + threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    y[31 - threadIdx.x] = shared[16031 - threadIdx.x] * w[0];
}
"""


def test_a_kernel_gets_the_dynamic_shared_memory_that_it_asks_for(cache):
    graph = fe_tuner.conv((1, 1, 32), (1, 1, 1), dtype="float32")
    kernel = Kernel("toy", THROUGH_SHARED_MEMORY, ("x", "w", "y"), blocks=1, threads=32, shared_bytes=2**16)
    store_programs(graph, lambda _: [Program((kernel,), choices=(Choice.of("toy", "toy"),))], cache, Options())
    plan = fe_tuner.load(graph, on_miss="error")
    assert "toy" in str(plan)
    oracle.assert_right(plan)
