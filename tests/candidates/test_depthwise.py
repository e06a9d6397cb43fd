"""The depthwise kernels themselves, compiled for the CPU, give the convolution and stay inside their operands."""

import json
import math
from pathlib import Path
from random import Random

import numpy as np
import pytest
from definitions import solved
from form_cases import depthwise
from on_the_cpu import needs_compiler, run_on_the_cpu

import fe_tuner
from fe_tuner.batch.replay import Replay
from fe_tuner.candidates import all_sources
from fe_tuner.candidates.depthwise import direct_programs, kernels, strips
from fe_tuner.gpu.runtime.compiler import compile_cubin
from fe_tuner.program import Program
from fe_tuner.search.options import Options
from fe_tuner.search.search import search


@needs_compiler
@pytest.mark.parametrize("seed", range(12))
def test_a_kernel_gives_the_convolution(seed, tmp_path, monkeypatch):
    seeded = Random(seed)
    graph = depthwise(seeded, dtype="float32", layout="nhwc")
    if seed % 2:  # as for a large image
        monkeypatch.setattr(strips, "_LARGE_ELEMENTS", 0)
        monkeypatch.setattr(kernels, "_WGRAD_THREADS", (16, 64))
        monkeypatch.setattr(kernels, "_CONVOLVE_THREADS", 16)
    program, arrays = seeded.choice(list(direct_programs(graph))), solved(graph).arrays
    for name, found in run_on_the_cpu(program, graph, arrays, tmp_path).items():
        np.testing.assert_allclose(found, arrays[name], atol=1e-4, err_msg=f"{program}: {graph}")


@needs_compiler
@pytest.mark.filterwarnings("ignore:invalid value")
def test_gelu_has_float32s_digits_and_keeps_what_is_not_finite(tmp_path):
    x = np.array([*np.linspace(-15, 15, 3995), -1e30, 1e30, -np.inf, np.inf, np.nan], np.float32).reshape(1, 2, -1)
    graph = fe_tuner.conv(x.shape, (2, 1, 1), groups=2, activation="gelu", dtype="float32", layout="nhwc")
    [found] = run_on_the_cpu(next(direct_programs(graph)), graph, {"x": x, "w": 1}, tmp_path).values()
    wanted = x * np.vectorize(math.erfc)(-x.astype(np.float64) / math.sqrt(2)) / 2
    np.testing.assert_allclose(found, wanted, rtol=3e-7, atol=5e-7)


def test_every_depthwise_graph_has_programs_that_compile_and_survive_storage():
    seeded = Random(0)
    for number in range(60):
        graph = depthwise(seeded)
        programs = list(direct_programs(graph, constant_weights=True))
        assert programs and len(set(map(str, programs))) == len(programs), graph
        for program in programs:
            assert program.form and not program.uses_cudnn
            assert Program.from_json(json.loads(json.dumps(program.to_json()))) == program
        for kernel in programs[-1].steps if number < 6 else ():
            assert compile_cubin(kernel.source, seeded.choice(["7.5", "9.0"]))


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
        fe_tuner.conv((1, 8, 4096), (8, 1, 3), groups=8, dilation=512, layout="nhwc"),
        fe_tuner.sdpa((1, 2, 8, 8)),
    ],
)
def test_other_graphs_have_none(graph):
    assert not list(direct_programs(graph))
