"""Sources of candidates, recipes, and what their versions do to stored searches."""

import contextlib
import importlib
import sys
from types import SimpleNamespace

import pytest
from entries import PLATFORM
from recorded import GRAPH, GRAPHS, REPLAY
from support import ROOT

import fe_tuner
from fe_tuner import candidates
from fe_tuner.batch.replay import ReplayBench
from fe_tuner.batch.stale import stale_work
from fe_tuner.cache import open_store
from fe_tuner.cache.choose import look_up
from fe_tuner.candidates import compiled_engines, forms
from fe_tuner.errors import SetupError
from fe_tuner.ops import rebuild
from fe_tuner.plans.tuning import stored_or_searched
from fe_tuner.program import Choice, Recipe
from fe_tuner.search.bench import Trial
from fe_tuner.search.options import Options, Restrictions

TOY = """
from fe_tuner.ops.kernel import Kernel
from fe_tuner.program import Choice, Program
from fe_tuner.search.source import Candidate, Source


class Toy(Source):
    name, version = "toy", 1
    text = "first text"

    def candidates(self, context):
        kernel = Kernel("toy", self.text, ("x", "w", "y"), blocks=1, threads=32, shared_bytes=512)
        return [Candidate(Program((kernel,), choices=(Choice.of("toy", "a toy kernel"),)), promise=5.0)]


SOURCE = Toy()
"""
STEM = GRAPHS["resnet_stem"]
DEEP = Options(search="deep", budget=3.0)


@pytest.fixture
def add_toy(tmp_path, monkeypatch):
    def add():
        (tmp_path / "toy.py").write_text(TOY)
        monkeypatch.setattr(candidates, "__path__", [*candidates.__path__, str(tmp_path)])
        candidates.all_sources.cache_clear()
        return importlib.import_module("fe_tuner.candidates.toy").SOURCE

    yield add
    sys.modules.pop("fe_tuner.candidates.toy", None)
    candidates.all_sources.cache_clear()


class AnswersAll(ReplayBench):
    """What was never recorded works, and is the fastest, if it has a kernel of ours."""

    def _is_new(self, program):
        is_unrecorded = program.kernels and f"check {program}" not in self._answers
        return is_unrecorded and program.source != "implicit GEMM"

    def check(self, program, patience_s=None):
        return Trial(str(program), "ok") if self._is_new(program) else super().check(program)

    def _time_one(self, program, rounds):
        return [1.0] * rounds if self._is_new(program) else super()._time_one(program, rounds)


def tuned(cache, graph=GRAPH, options=None, platform=PLATFORM, kind=AnswersAll):
    options = options or Options()
    bench = contextlib.nullcontext(kind(REPLAY.recordings[graph], options.restrictions))
    return stored_or_searched(graph, options, platform, lambda: bench, open_store(cache))


def served(cache, graph=GRAPH):
    return look_up(open_store(cache), graph, PLATFORM, Restrictions())


def to_retune(cache, platform=PLATFORM):
    return [item.graph for _, item in stale_work(open_store(cache), platform)]


def test_a_source_in_one_new_file_is_timed_stored_and_loaded(add_toy, cache):
    add_toy()
    searched = tuned(cache).entry.result
    assert [trial.samples > 0 for trial in searched.trials if trial.candidate == "a toy kernel"] == [True]
    loaded = served(cache).result
    assert loaded.program == searched.program and loaded.program.kernels[0].shared_bytes == 512
    assert (
        loaded.recipe == Recipe("toy", 1, (Choice.of("toy", "a toy kernel"),), None, {}, True)
        and loaded.sources["toy"] == 1
    )


def test_a_new_source_reaches_a_cache_that_is_served_meanwhile(add_toy, cache):
    before = tuned(cache).entry
    assert not tuned(cache).fresh and not to_retune(cache)
    add_toy()
    assert served(cache) == before and to_retune(cache) == [GRAPH]
    assert tuned(cache).fresh and served(cache).result.recipe.source == "toy"
    assert not tuned(cache).fresh and not to_retune(cache)


def test_a_new_version_can_withdraw_a_kernel_and_the_mended_one_takes_its_place(add_toy, cache):
    toy = add_toy()
    tuned(cache)
    toy.version, toy.text = 2, "mended text"
    assert served(cache).result.program.kernels[0].source == "first text"
    toy.mended = {"toy": 2}
    assert served(cache).stale and "withdrawn" in served(cache).reason and to_retune(cache) == [GRAPH]
    assert tuned(cache).fresh and served(cache).result.program.kernels[0].source == "mended text"


def test_a_withdrawn_kernel_is_not_tried_as_an_earlier_winner(add_toy, cache):
    toy = add_toy()
    tuned(cache)
    toy.version, toy.mended, toy.candidates = 2, {"toy": 2}, lambda context: []
    assert "a toy kernel" not in [trial.candidate for trial in tuned(cache).entry.result.trials]


def test_only_the_sources_that_a_search_asks_can_outdate_it(cache, monkeypatch):
    for options in (DEEP, DEEP._replace(forms=False)):
        tuned(cache, STEM, options, kind=ReplayBench)
    monkeypatch.setattr(forms.SOURCE, "version", forms.SOURCE.version + 1)
    assert [item.options for _, item in stale_work(open_store(cache), PLATFORM)] == [DEEP]


def test_an_entry_without_a_recipe_is_served_listed_and_searched_again_with_its_winner(cache):
    for old in open_store(ROOT / "tests" / "format_1" / "bundle.zip").sound_files():
        open_store(cache).add(old[1].key, old[0].data)
    store, entries = open_store(cache), open_store(cache).entries()
    platform = entries[0].platform
    assert {e.name: e.result.recipe[:2] for e in entries} == {
        "plain": ("listed", 0),
        "form": ("forms", 0),
        "lengths": ("listed", 0),
    }
    assert sorted(graph.key for graph in to_retune(cache, platform)) == sorted(entry.key for entry in entries)
    for old in entries:
        graph, checked = rebuild(old.problem), []

        class Listening(AnswersAll):
            def check(self, program, patience_s=None, checked=checked):
                checked.append(program)
                return super().check(program)

        assert look_up(store, graph, platform, old.restrictions) == old
        assert all(kernel.may_start_early for kernel in old.result.program.kernels)
        bench = contextlib.nullcontext(Listening(REPLAY.recordings[GRAPH] | old.problem, old.restrictions))
        assert stored_or_searched(graph, Options(), platform, lambda bench=bench: bench, store).fresh
        assert Recipe.of(checked[0], 0).is_like(old.result.recipe)


def test_sources_that_cannot_be_listed_are_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(candidates, "__path__", [str(tmp_path / "gone")])
    with pytest.raises(SetupError, match="cannot list its own files in .*gone"):
        candidates.all_sources.__wrapped__()


@pytest.mark.parametrize(("kind", "asks"), [("channel", True), ("sample", False)])
def test_a_deep_search_keeps_cudnns_engines_from_an_epilogue_that_is_not_safe(kind, asks):
    graph, asked = fe_tuner.conv((2, 8, 8, 8), (8, 8, 1, 1), epilogue="sin(y * b)", operands={"b": kind}), []
    history = SimpleNamespace(timed=[], fastest=lambda count, programs: [])
    bench = SimpleNamespace(engines=lambda inner: asked.append(inner) or [])
    list(compiled_engines.SOURCE.refinements(SimpleNamespace(graph=graph, history=history, bench=bench)))
    assert bool(asked) == asks
