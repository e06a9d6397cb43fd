"""Candidates that take seconds to minutes, planted in a recorded search."""

import contextlib
import json
import logging
import math
import time
from collections import Counter

import faults
import pytest
from recorded import GRAPHS, REPLAY

import fe_tuner
from fe_tuner.batch.local import tune_locally
from fe_tuner.batch.replay import ReplayBench
from fe_tuner.batch.work import jobs_for
from fe_tuner.cache import open_store
from fe_tuner.cli.output import reporting
from fe_tuner.gpu.measure.watch import Watch
from fe_tuner.plans.tuning import stored_or_searched
from fe_tuner.search.bench import Trial
from fe_tuner.search.options import Options
from fe_tuner.search.patience import may_have_very_slow_plans
from fe_tuner.workers.bench import stop_idle_workers
from fe_tuner.workload.expand import Item

GRAPH = GRAPHS["resnet_stem"]
NEW_WORKER_S = 4


class SlowBench(ReplayBench):
    """`seconds` says how long a program's run takes, or None for its recorded time."""

    def __init__(self, seconds, can_stop=True):
        super().__init__(REPLAY.recordings[GRAPH], Options().restrictions)
        self._seconds, self._can_stop, self.runs = seconds, can_stop, Counter()

    def check(self, program, patience_s=math.inf):
        trial, seconds = super().check(program), self._seconds(program)
        if trial.outcome != "ok" or not seconds:
            return trial
        self.runs[program] += 1
        if self._can_stop and seconds > patience_s:
            self._clock += patience_s + NEW_WORKER_S
            return Trial(str(program), "slow")
        self._clock += seconds
        return trial._replace(time_us=1e6 * seconds, samples=1)

    def _time_one(self, program, rounds):
        if not (seconds := self._seconds(program)):
            return super()._time_one(program, rounds)
        self.runs[program] += rounds
        self._clock += rounds * seconds
        return [1e6 * seconds] * rounds


def tuned(bench, cache, **settings):
    options = Options().updated(**settings).applied_to(GRAPH)
    opened = contextlib.nullcontext(bench)
    return stored_or_searched(GRAPH, options, REPLAY.platform, lambda: opened, open_store(cache), "stem")


PLAIN = SlowBench(lambda program: None)
LISTED = [program for program in dict.fromkeys(PLAIN.candidates()) if PLAIN.check(program).outcome == "ok"]
FIRST, SECOND = LISTED[:2]


@pytest.mark.parametrize("search", [{}, {"search": "deep", "budget": 20}])
@pytest.mark.parametrize("can_stop", [True, False])
@pytest.mark.parametrize("seconds", [0.2, 1.5, 9])
@pytest.mark.parametrize("slow", [FIRST, SECOND])
def test_a_hopeless_candidate_runs_once(slow, seconds, can_stop, search, cache):
    bench = SlowBench({slow: seconds}.get, can_stop)
    result = tuned(bench, cache, forms=False, **search).entry.result
    assert bench.runs == {slow: 1} and result.time_us < 1000


def test_a_slow_first_guess_keeps_the_time_of_its_check(cache):
    result = tuned(SlowBench({FIRST: 1.5}.get), cache).entry.result
    assert (result.first_guess, result.default_time_us) == (str(FIRST), 1.5e6)


@pytest.mark.parametrize("limit", [1, 10])
def test_when_cudnns_whole_list_takes_minutes_a_form_wins_within_one(limit, cache):
    bench = SlowBench(lambda program: None if program.form else 300)
    result = tuned(bench, cache, limit=limit).entry.result
    assert result.program.form and result.effort.seconds < 60 and set(bench.runs.values()) == {1}


def test_the_wait_is_bound_by_the_best_so_far(cache):
    result = tuned(SlowBench({FIRST: 1.5, SECOND: 25}.get), cache, forms=False).entry.result
    assert result.trials[1][1:3] == ("slow", "its first run was stopped after 5.0 s")


def test_slow_candidates_end_a_search_which_is_then_not_repeated(cache):
    def search(**settings):
        return tuned(SlowBench(lambda program: None if program == FIRST else 300), cache, **settings)

    effort = search().entry.result.effort
    assert effort.gave_up and effort.timed == 1 and 30 <= effort.seconds < 40
    assert not search().fresh and not search(limit=20).fresh and not search(budget=20).fresh
    assert search(budget=100).fresh and not search(limit=0).entry.result.effort.gave_up


def test_time_that_is_spent_on_builds_ends_no_search(cache):
    class SlowToBuild(SlowBench):
        def check(self, program, patience_s=math.inf):
            self._clock += 10
            return super().check(program, patience_s)

    assert tuned(SlowToBuild({}.get), cache).entry.result.effort.timed == 10


def test_a_candidate_that_was_stopped_too_soon_gets_another_run(cache):
    bench = SlowBench(lambda program: 5 if program == FIRST else 7)
    result = tuned(bench, cache, limit=1, forms=False).entry.result
    assert (result.program, result.time_us) == (FIRST, 5e6)


def test_where_every_plan_is_stopped_one_still_wins(cache):
    bench = SlowBench({FIRST: 20}.get)
    bench.candidates = lambda: [FIRST]
    assert tuned(bench, cache, forms=False).entry.result.time_us == 20e6


def test_a_later_search_leaves_a_stopped_candidate_out_unless_it_is_forced(cache):
    benches = [SlowBench({SECOND: 300}.get) for _ in range(3)]
    for bench, settings in zip(benches, [{"limit": 3}, {"limit": 5}, {"force": True}]):
        assert tuned(bench, cache, forms=False, **settings).fresh
    assert [bench.runs[SECOND] for bench in benches] == [1, 0, 1]


def test_the_command_shows_a_long_searchs_progress(cache, capsys):
    with reporting(as_json=False):
        tuned(SlowBench(dict.fromkeys(LISTED[1:3], 300).get), cache, forms=False)
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == f"stem: {SECOND} is too slow: its first run was stopped after 2.0 s"
    assert lines[2:] == ["stem: 3 candidate(s) tried in 12 s"]
    assert not logging.getLogger("fe_tuner.progress").isEnabledFor(logging.INFO)


def test_a_worker_really_stops_a_slow_run(cache, monkeypatch):
    monkeypatch.setenv("FAULTS", json.dumps({f"wait {faults.LISTED[1]}": "hang"}))
    jobs = jobs_for([Item("graph", faults.GRAPH, Options(limit=3, forms=False))])
    try:
        [row] = tune_locally(jobs, [faults.machine()], open_store(cache))
    finally:
        stop_idle_workers()
    assert [trial.outcome for trial in row.entry.result.trials] == ["ok", "slow", "ok", "ok"]


@pytest.mark.parametrize(
    ("launch_s", "times_us", "slow_us"),
    [(0, [50.0], None), (0, [9e6], 9e6), (0.05, [2e5, 50.0], None), (0.05, [2e5, 1.5e5], 1.5e5)],
    ids=["quick", "slow", "slow to load", "many kernels"],
)
def test_only_a_slow_run_is_timed_and_loading_does_not_count(launch_s, times_us, slow_us):
    watch, left = Watch(patience_s=1e-6), iter(times_us)  # an alarm would end this process
    watch.run(lambda: time.sleep(launch_s), lambda: next(left))
    assert watch.slow_us == slow_us and not list(left)


@pytest.mark.parametrize(
    ("graph", "in_a_worker"),
    [
        (fe_tuner.conv((2, 256, 16, 16), (1, 256, 151, 151), padding=150), True),
        (fe_tuner.conv_transpose((1, 8, 160, 160, 160), (8, 1, 7, 7, 7), stride=2), True),
        (fe_tuner.conv((4, 256, 512, 512), (256, 256, 3, 3)), False),
        (fe_tuner.conv((64, 256, 56, 56), (256, 1, 31, 31), padding=15, groups=256), False),
        (fe_tuner.sdpa((8, 32, 32768, 128)), False),
    ],
)
def test_only_a_huge_convolution_takes_a_light_search_into_a_worker(graph, in_a_worker):
    assert may_have_very_slow_plans(graph) == in_a_worker
