"""The search's rules, on searches recorded on a real GPU."""

import copy
import math
from statistics import median

import pytest
from recorded import GRAPHS, REPLAY

import fe_tuner
from fe_tuner.batch.replay import ReplayBench
from fe_tuner.cache import open_store
from fe_tuner.candidates import all_sources, knobs
from fe_tuner.plans import tuning
from fe_tuner.program import Choice, CudnnStep, Program
from fe_tuner.search.bench import Knob, Trial
from fe_tuner.search.options import Options
from fe_tuner.search.race import ranking
from fe_tuner.search.search import search


class Recorded:
    """A copy of a recording, in which a test may plant faults."""

    def __init__(self, name):
        self.graph = GRAPHS[name]
        self.recording = copy.deepcopy(REPLAY.recordings[self.graph])
        self.answers = self.recording["answers"]
        self.listed = self.bench(Options()).candidates()
        self.working = [program for program in self.listed if self.answers[f"check {program}"][0][0] == "ok"]

    def bench(self, options):
        return ReplayBench(self.recording, options.restrictions)

    def search(self, earlier=(), dangers=(), **settings):
        options = Options().updated(**settings).applied_to(self.graph)
        return search(self.bench(options), self.graph, options, all_sources(), "graph", earlier, dangers)

    def time_us(self, program):
        return median(self.answers[f"time {program}"][0])

    def fail(self, program, outcome, question="check"):
        self.answers[f"{question} {program}"][0] = [outcome, f"planted {outcome}"]


def timed(result):
    return [trial.candidate for trial in result.trials if trial.time_us]


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("limit", [1, 3, 10, 0])
def test_without_forms_the_winner_is_the_fastest_of_the_first_listed_plans_that_work(name, limit):
    recorded = Recorded(name)
    result, allowed = recorded.search(limit=limit, forms=False), recorded.working[: limit or None]
    assert timed(result) == list(map(str, allowed))
    assert recorded.time_us(result.program) <= 1.03 * min(map(recorded.time_us, allowed))
    assert result.default_time_us == pytest.approx(recorded.time_us(allowed[0]), rel=0.05)
    assert result.time_us <= result.default_time_us


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("limit", [1, 3, 10])
def test_the_limit_counts_candidates_of_every_source_and_always_has_the_first_guess(name, limit):
    recorded = Recorded(name)
    result, everything = recorded.search(limit=limit), timed(recorded.search(limit=0))
    assert timed(result) == everything[:limit] and everything[0] == result.first_guess == str(recorded.working[0])
    assert set(map(str, recorded.working)) <= set(everything)


def test_ten_candidates_get_most_of_a_stems_gain():
    recorded = Recorded("resnet_stem")
    listed, light, deep = (recorded.search(**more).time_us for more in ({"forms": False}, {}, {"search": "deep"}))
    assert listed - light > 0.8 * (listed - deep) > 0.2 * listed


@pytest.mark.parametrize("outcome", ["build", "memory", "run", "overrun", "wrong", "crash", "hang"])
def test_a_failure_is_recorded_and_uses_none_of_the_limit(outcome):
    recorded = Recorded("resnet_3x3")
    recorded.fail(recorded.working[0], outcome)
    result = recorded.search(limit=3, forms=False)
    assert result.trials[0].outcome == outcome
    assert timed(result) == list(map(str, recorded.working[1:4]))


def test_repeats_in_the_list_are_dropped():
    recorded = Recorded("resnet_3x3")
    recorded.answers["listed"][0] = [step for step in recorded.answers["listed"][0] for _ in range(2)]
    assert timed(recorded.search(limit=3, forms=False)) == list(map(str, recorded.working[:3]))


def test_a_plan_that_was_really_wrong_never_wins():
    result = Recorded("long_sum_wgrad").search(limit=0)
    wrong = [trial for trial in result.trials if trial.rejected]
    assert wrong and all(trial.time_us is None and trial.error > 3 * result.error for trial in wrong)


def test_when_nothing_works_the_error_lists_every_plan_and_why():
    recorded = Recorded("attention_backward")
    for program, outcome in zip(recorded.listed, ["build", "wrong", "run"] * 3):
        recorded.fail(program, outcome)
    with pytest.raises(fe_tuner.NoPlanError) as caught:
        recorded.search()
    assert all(str(text) in str(caught.value) for text in (*recorded.listed, "planted build", "planted wrong"))


def test_clear_losers_get_few_runs_and_close_ones_many():
    result = Recorded("resnet_3x3").search(limit=0)
    trials = sorted((trial for trial in result.trials if trial.time_us), key=lambda trial: trial.time_us)
    assert trials[-1].samples == 2 and trials[0].samples == trials[1].samples > 5


def test_a_lucky_figure_is_not_what_is_reported():
    recorded = Recorded("resnet_3x3")
    first, lucky = recorded.working[:2]
    honest = recorded.time_us(first)
    recorded.answers[f"time {lucky}"][0] = [honest / 3] + [honest * 1.2] * 30
    result = recorded.search(limit=2, forms=False)
    assert result.program == first and result.time_us == pytest.approx(honest, rel=0.05)


def test_a_tie_goes_to_the_first_guess_then_to_no_form_then_to_the_smaller_workspace():
    first, big, small, form, slow = (
        Program((CudnnStep(n),), choices=(Choice.of("fold", "folded"),) * (n == 3)) for n in range(5)
    )
    workspace = {first: 9, big: 5, small: 1, form: 0, slow: 0}
    times = {first: 100.9, big: 100.0, small: 100.5, form: 100.0, slow: 102.0}
    assert ranking(times, workspace, first) == [first, small, big, form, slow]
    assert ranking(times | {first: 101.5}, workspace, first)[0] == small


def test_max_workspace_excludes_plans():
    result = Recorded("resnet_stem").search(max_workspace=0)
    assert result.built.needs.max_workspace == 0
    assert any(trial.outcome == "excluded" and "max_workspace" in trial.reason for trial in result.trials)


def test_a_budget_ends_the_search_once_one_plan_works():
    result = Recorded("resnet_3x3").search(limit=0, budget=1e-9)
    assert (len(timed(result)), result.effort.exhausted) == (1, False)


def test_an_earlier_winner_is_tried_first_and_is_not_lost():
    recorded = Recorded("resnet_stem")
    best = recorded.search(search="deep").program
    again = recorded.search([best], limit=1)
    assert (again.program, again.trials[0].candidate) == (best, str(best))
    assert recorded.search([best], limit=1, forms=False).program == recorded.working[0]


def test_attentions_winner_must_survive_very_negative_scores(caplog):
    recorded = Recorded("attention_backward")
    for program in recorded.working:
        recorded.answers[f"stress {program}"][0] = ["ok"]
    fastest = recorded.search().program
    recorded.fail(fastest, "wrong", "stress")
    result = recorded.search()
    assert result.program != fastest and "1 faster plan" in result.caveats[0] and not caplog.text
    assert "very negative" in next(trial.reason for trial in result.trials if trial.candidate == str(fastest))
    for program in recorded.working:
        recorded.fail(program, "wrong", "stress")
    with pytest.raises(fe_tuner.NoPlanError, match="on very negative scores"):
        recorded.search()
    recorded.answers[f"stress {recorded.working[-1]}"][0] = ["ok"]
    assert recorded.search(limit=1).program == recorded.working[-1]  # past the limit, since nothing else is right


@pytest.mark.parametrize(
    ("first", "second", "searches_again"),
    [
        ({"limit": 5}, {"limit": 5}, False),
        ({"limit": 5}, {"limit": 3}, False),
        ({"limit": 5}, {"limit": 6}, True),
        ({"limit": 5}, {"limit": 0}, True),
        ({"limit": 999}, {"limit": 0}, False),
        ({}, {"force": True}, True),
        ({}, {"max_workspace": 2**40}, True),
        ({"budget": 1e-9}, {"budget": 1e-9}, False),
        ({"budget": 1e-9}, {}, True),
        ({"limit": 0}, {"search": "deep", "budget": 3.0}, True),
        ({"search": "deep", "budget": 0.5}, {}, False),
        ({"search": "deep", "budget": 0.5}, {"search": "deep", "budget": 0.5}, False),
        ({"search": "deep", "budget": 0.5}, {"search": "deep", "budget": 3.0}, True),
    ],
)
def test_a_search_is_repeated_only_to_look_harder(first, second, searches_again, cache):
    graph = GRAPHS["resnet_3x3"]

    def fresh(options):
        bench = REPLAY.open_bench(graph, options)
        return tuning.stored_or_searched(graph, options, REPLAY.platform, lambda: bench, open_store(cache)).fresh

    assert [fresh(Options(**settings)) for settings in (first, second)] == [True, searches_again]


@pytest.mark.parametrize("limit", [-1, 1.0, "3", True, None])
def test_a_bad_limit_is_refused_before_any_gpu_is_needed(limit):
    with pytest.raises(fe_tuner.ArgumentError, match="limit"):
        fe_tuner.tune(GRAPHS["resnet_3x3"], limit=limit)


def test_a_setting_that_cannot_apply_gives_a_warning(caplog):
    options = Options(tf32=False, constant_weights=True).applied_to(GRAPHS["attention_backward"])
    assert options == Options() and [text.split("=")[0] for text in caplog.messages] == ["tf32", "constant_weights"]


@pytest.mark.parametrize("name", GRAPHS)
def test_deep_search_keeps_its_budget_and_never_loses_to_the_list(name):
    recorded = Recorded(name)
    deep = recorded.search(search="deep")
    assert deep.effort.seconds < 3.3 and deep.effort.tried > 10 and len(deep.trials) < 300
    assert recorded.time_us(deep.program) <= 1.03 * recorded.time_us(recorded.search().program)


def test_deep_search_finds_a_form_for_a_stem_unless_forms_are_off():
    recorded = Recorded("resnet_stem")
    result = recorded.search(search="deep")
    assert result.program.form and result.built.needs.forms
    assert result.time_us < 0.75 * recorded.search(limit=0, forms=False).time_us
    assert all(trial.candidate.startswith("engine") for trial in recorded.search(search="deep", forms=False).trials)


def test_listed_plans_that_are_slow_to_check_leave_time_for_forms():
    recorded = Recorded("resnet_stem")
    for program in recorded.listed:
        recorded.answers[f"check {program}"][1] = 0.5
    assert recorded.search(search="deep").program.form


def test_deep_search_finds_settings_that_no_list_has():
    recorded = Recorded("resnet_3x3")
    result = recorded.search(search="deep", forms=False)
    assert (
        result.program not in recorded.listed and result.time_us < 0.97 * recorded.search(limit=0, forms=False).time_us
    )


def test_what_crashed_before_is_not_run_again_and_stays_remembered():
    recorded = Recorded("resnet_3x3")
    dangers = [Trial(str(recorded.working[0]), "crash", "earlier"), Trial("engine 999", "hang", "earlier")]
    result = recorded.search(dangers=dangers)
    assert [trial.candidate for trial in result.trials if trial.dangerous] == [trial.candidate for trial in dangers]
    assert str(recorded.working[0]) not in timed(result)


def test_a_wide_count_is_sampled_and_any_other_knob_is_tried_in_full():
    splits = knobs.values(Knob("SPLIT_K_SLC", 1, 2048, 1), 20)
    assert splits[0] == 20 and {1, 19, 21, 2048} <= set(splits) and len(splits) < 4 * math.log2(2048)
    assert sorted(knobs.values(Knob("KERNEL_CFG", 0, 55, 1), None)) == list(range(56))


def test_a_winner_that_fails_its_last_check_is_replaced():
    recorded, options = Recorded("resnet_3x3"), Options()
    fastest, bench = recorded.search().program, recorded.bench(options)
    finish = bench.finish
    bench.finish = lambda program: Trial(str(program), "wrong", "planted") if program == fastest else finish(program)
    result = search(bench, recorded.graph, options, all_sources())
    assert result.program != fastest and result.effort.rejected == 1
