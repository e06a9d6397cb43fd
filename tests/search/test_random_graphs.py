"""The GPU's run over random graphs reaches every operation, and lets every kind of candidate win."""

from gpu.random_graphs import Lottery, case
from recorded import GRAPHS, REPLAY

from fe_tuner.batch.replay import ReplayBench
from fe_tuner.candidates import all_sources
from fe_tuner.ops import BUILDERS
from fe_tuner.search.options import Options
from fe_tuner.search.search import search


def test_the_graphs_are_seeded_and_cover_every_operation_and_search():
    drawn = [case(seed) for seed in range(300)]
    assert drawn[:30] == [case(seed) for seed in range(30)] and len(set(drawn)) > 290
    assert {graph.op for graph, _ in drawn} == set(BUILDERS)
    assert {kind for _, kind in drawn} == {"light", "deep", "nearest"}
    assert {"prologue", "x_strides", "y_strides", "other_strides"} <= {
        name for graph, _ in drawn for name in graph.arguments
    }


def winners(options, share_left_out):
    graph = GRAPHS["resnet_stem"]
    for seed in range(12):
        bench = Lottery(ReplayBench(REPLAY.recordings[graph], options.restrictions), seed, share_left_out)
        yield search(bench, graph, options, all_sources()).recipe


def test_listed_plans_forms_and_unlisted_settings_all_win_the_lottery():
    assert {recipe.source for recipe in winners(Options(limit=1), 0.6)} == {"listed", "forms"}
    assert not all(recipe.listed for recipe in winners(Options(search="deep", limit=2, budget=3.0), 0))
