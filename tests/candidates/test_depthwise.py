"""What the depthwise source offers, and what a search makes of it."""

import json
from pathlib import Path
from random import Random

import pytest
from form_cases import depthwise

import fe_tuner
from fe_tuner.batch.replay import Replay
from fe_tuner.candidates import all_sources
from fe_tuner.candidates.depthwise import direct_programs
from fe_tuner.program import Program
from fe_tuner.search.options import Options
from fe_tuner.search.search import search


def test_every_depthwise_graph_has_programs_that_survive_storage():
    seeded = Random(0)
    for _ in range(60):
        graph = depthwise(seeded)
        programs = list(direct_programs(graph, constant_weights=True))
        assert programs and len(set(map(str, programs))) == len(programs), graph
        for program in programs:
            assert program.form and not program.uses_cudnn
            assert Program.from_json(json.loads(json.dumps(program.to_json()))) == program


def test_a_recorded_deep_search_takes_a_kernel_unless_forms_are_off():
    replay = Replay(Path(__file__).with_name("recordings"))
    [graph] = replay.recordings

    def searched(**settings):
        options = Options().updated(**settings).applied_to(graph)
        with replay.open_bench(graph, options) as bench:
            return search(bench, graph, options, all_sources())

    listed, deep = searched(forms=False), searched(search="deep")
    assert searched().program.form.startswith("depthwise kernel")
    assert listed.first_guess.endswith("then epilogue") and deep.first_guess == listed.first_guess
    assert not deep.program.uses_cudnn and deep.built.needs.forms and deep.time_us < 0.6 * listed.time_us
    assert searched(search="deep", budget=0.1).program.form.startswith("depthwise kernel")
    assert all(trial.candidate.startswith("engine") for trial in searched(search="deep", forms=False).trials)


@pytest.mark.parametrize(
    "graph",
    [
        fe_tuner.conv((1, 8, 9, 9), (8, 2, 3, 3), groups=4, layout="nhwc"),
        fe_tuner.conv((1, 8, 9, 9), (16, 1, 3, 3), groups=8, layout="nhwc"),
        fe_tuner.conv((1, 8, 4096), (8, 1, 127), groups=8, layout="nhwc"),
        fe_tuner.sdpa((1, 2, 8, 8)),
    ],
)
def test_other_graphs_have_none(graph):
    assert not list(direct_programs(graph))
