"""Tuned neighbours, and timings that cannot be trusted."""

import re

import pytest
from support import command, run_python

import fe_tuner
from fe_tuner.cache import open_store
from fe_tuner.program import Recipe

from . import oracle
from .oracle import torch
from .test_tune import rewrite_entries

pytestmark = pytest.mark.gpu


def patches(size):
    return fe_tuner.conv((4, 3, size, size), (128, 3, 14, 14), stride=14, layout="nhwc")


def test_a_bundles_winner_is_tried_and_checked_at_another_size(cache, tmp_path, caplog):
    won = fe_tuner.tune(patches(224))
    command("cache", "export", tmp_path / "plans.zip")
    plan = fe_tuner.load(patches(336), on_miss="nearest", cache=tmp_path / "plans.zip")
    assert (plan.source, plan.check) == ("tuned", "reference") and not caplog.text
    tried, wanted = (re.sub(r"\d", "", words) for words in (plan.trials[-1].candidate, won._program.form))
    assert len(plan.trials) <= 2 and tried.startswith(wanted)
    oracle.assert_right(plan)
    assert [fe_tuner.load(patches(336), on_miss="nearest").source for _ in range(2)] == ["tuned", "cache"]
    assert fe_tuner.tune(patches(336)).source == "tuned"


def test_an_unlisted_setting_is_tried_in_a_worker_and_a_bad_one_costs_only_itself(cache):
    fe_tuner.tune(patches(224), limit=1)
    bad = Recipe("listed", 1, (), 9999, {}, listed=False)
    rewrite_entries(cache, lambda entry: entry._replace(result=entry.result._replace(recipe=bad)))
    printed = run_python(
        """
        import fe_tuner
        from fe_tuner.workers.process import running_workers
        graph = fe_tuner.conv((4, 3, 280, 280), (128, 3, 14, 14), stride=14, layout="nhwc")
        plan = fe_tuner.load(graph, on_miss="nearest")
        print(running_workers(), *(trial.outcome == "ok" for trial in plan.trials))
        """
    )
    assert printed.split() == ["1", "True", "False"]


def test_preload_and_accelerate_take_nearest(cache, tmp_path):
    from fe_tuner.pytorch import accelerate, summary

    (tmp_path / "w.yaml").write_text("- {name: a, op: conv, x: [2, 16, 9, 9], w: [16, 16, 3, 3]}")
    assert fe_tuner.preload(tmp_path / "w.yaml", on_miss="nearest")["a"].check == "reference"
    model = torch.nn.Sequential(torch.nn.Conv2d(16, 16, 3, bias=False)).to("cuda", torch.half)
    with torch.no_grad():
        accelerate(model, on_miss="nearest")(torch.ones(3, 16, 9, 9, device="cuda", dtype=torch.half))
    assert "the plan takes" in summary(model)[0].reason and len(open_store(cache).problem_keys()) == 2


def test_blocking_launches_are_warned_of_and_spoil_nothing_that_is_stored(cache):
    printed = run_python(
        """
        import logging, fe_tuner, pygraphs
        from fe_tuner.workers.process import running_workers
        logging.basicConfig(stream=sys.stdout)
        fe_tuner.tune(fe_tuner.conv((2, 16, 9, 9), (16, 16, 3, 3)), limit=1)
        fe_tuner.tune(pygraphs.conv_plus_residual()[0], limit=1)
        print(running_workers(), "worker")
        """,
        CUDA_LAUNCH_BLOCKING="1",
    )
    assert "tuned in a worker without it" in printed and "is not stored" in printed and "1 worker" in printed
    assert [entry.problem["op"] for entry in open_store(cache).entries()] == ["conv"]


def test_tune_warns_once_of_other_processes():
    torch.zeros(1, device="cuda")  # this process is the other user
    printed = run_python(
        """
        import logging, fe_tuner
        logging.basicConfig(stream=sys.stdout)
        for batch in (1, 2):
            fe_tuner.tune(fe_tuner.conv((batch, 16, 9, 9), (16, 16, 3, 3)), limit=1)
        """
    )
    assert printed.count("other process(es)") == 1
