"""Searching, storing and loading on a real GPU."""

import json
import subprocess

import pytest
from support import ROOT, command, command_json, python_command, run_python

import fe_tuner
from fe_tuner.cache import open_store
from fe_tuner.gpu.runtime.planner import GraphPlanner
from fe_tuner.gpu.system import loader

from . import oracle
from .oracle import torch

pytestmark = pytest.mark.gpu

CONV = fe_tuner.conv((4, 32, 14, 14), (32, 32, 3, 3), padding=1, layout="nhwc")
WGRAD = fe_tuner.conv_wgrad((16, 32, 28, 28), (32, 32, 3, 3), padding=1, dtype="float32")


def rewrite_entries(cache, change):
    store = open_store(cache)
    for file, entry in list(store.sound_files()):
        store.remove(file.path)
        store.add(entry.key, change(entry).encode())


def timed(plan):
    return [trial for trial in plan.trials if trial.time_us]


def test_a_search_is_repeated_only_to_look_harder():
    first = fe_tuner.tune(CONV, limit=3)
    assert (first.source, len(timed(first))) == ("tuned", 3)
    assert first.time_us <= first.default_time_us
    assert [fe_tuner.tune(CONV, limit=limit).source for limit in (3, 2, 4)] == ["cache", "cache", "tuned"]
    assert fe_tuner.tune(CONV, limit=1, force=True).source == "tuned"
    assert "cuDNN's first guess; 3 tried" in str(first)


def test_misses(caplog):
    with pytest.raises(fe_tuner.CacheMiss, match="no entry"):
        fe_tuner.load(CONV, on_miss="error")
    guess = fe_tuner.load(CONV)
    assert (guess.source, guess.check, guess.time_us) == ("heuristic", "reference", None)
    assert "first guess" in caplog.text
    oracle.assert_right(guess)
    assert [fe_tuner.load(CONV, on_miss="tune").source for _ in range(2)] == ["tuned", "cache"]


def test_a_miss_is_not_served_a_first_guess_that_is_wrong(monkeypatch):
    def unwritten(planner, program, *blobs):
        executable = build(planner, program, *blobs)
        if program == planner.listed()[0]:
            spoilt.append(str(program))
            executable.run = lambda *arguments, **others: None
        return executable

    build, spoilt = GraphPlanner.build, []
    monkeypatch.setattr(GraphPlanner, "build", unwritten)
    guess = fe_tuner.load(CONV)
    assert spoilt and f"  {spoilt[0]}" not in str(guess).splitlines()
    oracle.assert_right(guess)


def test_nvidias_override_leaves_out_our_kernels_that_use_tf32():
    code = """
        import fe_tuner
        from gpu import oracle
        plan = fe_tuner.tune(fe_tuner.conv((2, 8, 64, 64), (8, 1, 15, 15), groups=8, dtype="float32"))
        inputs = oracle.random_inputs(plan.graph)
        print(oracle.error_of(plan.graph, inputs, plan(*inputs)) < 0.02)  # in roundings of TF32
    """
    assert run_python(code, NVIDIA_TF32_OVERRIDE="0").split() == ["True"]


def test_max_workspace():
    plan = fe_tuner.tune(WGRAD, max_workspace=0)
    assert plan.workspace_bytes == 0
    assert any(trial.outcome == "excluded" for trial in plan.trials)
    oracle.assert_right(plan)
    assert fe_tuner.load(WGRAD, on_miss="error").workspace_bytes == 0


@pytest.mark.parametrize("graph", [WGRAD, fe_tuner.sdpa_backward((2, 4, 512, 64), causal=True)], ids=["conv", "sdpa"])
def test_deterministic_gives_equal_bits(graph):
    plan = fe_tuner.tune(graph, deterministic=True)
    oracle.assert_right(plan)
    inputs = oracle.random_inputs(graph)
    runs = [plan(*inputs) for _ in range(20)]
    assert all(torch.equal(a, b) for run in runs for a, b in zip(run, runs[0]))


def test_what_a_plan_is_said_to_need_matches_cudnns_filters():
    from fe_tuner.gpu.runtime.planner import Failure, GraphPlanner
    from fe_tuner.gpu.system.device import open_device
    from fe_tuner.search.options import Restrictions

    def builds(planner, program):
        try:
            return bool(planner.build(program))
        except Failure:
            return False

    for note, restrictions in (("NONDETERMINISTIC", {"deterministic": True}), ("TENSOR_CORE", {"tf32": False})):
        free, strict = (GraphPlanner(WGRAD, open_device(), Restrictions(**given)) for given in ({}, restrictions))
        programs = [program for program in free.listed() if builds(free, program)]
        verdicts = [free.catalog(None).lacks_note(program.cudnn_step, note) for program in programs]
        assert verdicts == [builds(strict, program) for program in programs]
        assert set(verdicts) == {True, False}


def test_without_tf32_float32_is_exact(caplog):
    graph = fe_tuner.conv((8, 64, 28, 28), (64, 64, 3, 3), padding=1, dtype="float32", layout="nhwc")
    inputs = oracle.random_inputs(graph)
    assert oracle.error_of(graph, inputs, fe_tuner.tune(graph)(*inputs)) > 0.1
    with pytest.raises(fe_tuner.CacheMiss, match="TF32"):
        fe_tuner.load(graph, tf32=False, on_miss="error")
    assert oracle.error_of(graph, inputs, fe_tuner.tune(graph, tf32=False)(*inputs)) < 0.05
    assert not caplog.text
    fe_tuner.tune(CONV, limit=1, tf32=False)
    assert "no effect" in caplog.text


def test_the_users_inputs_are_used_and_not_written():
    graph = fe_tuner.sdpa_backward((1, 2, 96, 64))
    inputs = dict(zip("qkv", oracle.random_inputs(graph)))
    copies = {name: tensor.clone() for name, tensor in inputs.items()}
    oracle.assert_right(fe_tuner.tune(graph, limit=1, inputs=inputs))
    assert all(torch.equal(inputs[name], copies[name]) for name in inputs)
    x, w = oracle.random_inputs(CONV)
    oracle.assert_right(fe_tuner.tune(CONV, limit=1, inputs={"x": x.zero_(), "w": w}))
    with pytest.raises(fe_tuner.NoPlanError, match=r"(?s)Tried.*not finite.*engine"):
        fe_tuner.tune(CONV, inputs={"x": x.fill_(float("nan"))})
    with pytest.raises(fe_tuner.ArgumentError, match="inputs has 'y'"):
        fe_tuner.tune(CONV, inputs={"y": x})


def test_a_workspace_that_does_not_fit_costs_one_candidate():
    from fe_tuner.candidates import all_sources
    from fe_tuner.gpu.measure.bench import open_graph_bench
    from fe_tuner.gpu.system.device import open_device
    from fe_tuner.search.options import Options
    from fe_tuner.search.search import search

    cupy, pool = loader.cupy(), loader.cupy().cuda.MemoryPool()
    graph = fe_tuner.conv((32, 64, 56, 56), (64, 64, 3, 3), padding=1, dtype="float32")
    with open_graph_bench(open_device(), graph, Options()) as bench, cupy.cuda.using_allocator(pool.malloc):
        pool.set_limit(size=40 * 2**20)
        finish = bench.finish
        bench.finish = lambda program: pool.set_limit(size=0) or finish(program)  # the last check needs room itself
        result = search(bench, graph, Options(limit=0), all_sources())
    assert {"ok", "memory"} <= {trial.outcome for trial in result.trials}


@pytest.mark.parametrize("graph", [CONV, fe_tuner.sdpa((1, 2, 64, 64), causal=True)], ids=["conv", "sdpa"])
def test_a_blob_that_does_not_load_is_rebuilt(graph, cache, caplog):
    fe_tuner.tune(graph, limit=2, forms=False)

    def truncated(entry):
        built = entry.result.built
        return entry._replace(result=entry.result._replace(built=built._replace(blobs=(built.blobs[0][:100],))))

    rewrite_entries(cache, truncated)
    plan = fe_tuner.load(graph, on_miss="error")
    assert plan.source == "cache" and "rebuilding" in caplog.text
    oracle.assert_right(plan)


def test_an_unwritable_cache_still_gives_the_plan(tmp_path, caplog):
    (tmp_path / "file").touch()
    oracle.assert_right(fe_tuner.tune(CONV, limit=2, cache=tmp_path / "file" / "cache"))
    assert "not stored" in caplog.text


def test_of_eight_ranks_one_tunes():
    code = "import fe_tuner; print(fe_tuner.tune(fe_tuner.conv((4, 32, 14, 14), (32, 32, 3, 3), layout='nhwc')).source)"
    ranks = [subprocess.Popen(python_command(code), stdout=subprocess.PIPE, text=True) for _ in range(8)]
    assert sorted(rank.communicate()[0].strip() for rank in ranks) == ["cache"] * 7 + ["tuned"]


@pytest.mark.parametrize("config", sorted(path.name for path in (ROOT / "configs").glob("*.yaml")))
def test_a_config_tunes_and_a_second_run_times_nothing(config):
    first, second = (command_json("tune", ROOT / "configs" / config) for _ in range(2))
    assert {(row["source"], row["check"]) for row in first} == {("tuned", "reference")}
    assert {row["source"] for row in second} == {"cache"}


def test_an_upgrade_makes_plans_stale_and_retune_renews_them(cache):
    old = fe_tuner.tune(CONV, limit=3, max_workspace="1GiB")

    def aged(entry):
        software = entry.platform.software._replace(cudnn="9.0.0")
        slower = entry.result._replace(time_us=entry.result.time_us * 100, error=entry.result.error * 10)
        return entry._replace(platform=entry.platform._replace(software=software), result=slower)

    rewrite_entries(cache, aged)
    with pytest.raises(fe_tuner.CacheMiss, match=r"stored for cuDNN 9\.0\.0, running cuDNN 9\."):
        fe_tuner.load(CONV, on_miss="error")
    [change] = command_json("retune")
    assert (change["speed"], change["error_changed"]) == ("faster", True)
    new = fe_tuner.load(CONV, on_miss="error")
    assert new.trials[0].candidate == change["before"]["plan"] and change["before"]["plan"] in str(old)
    assert sorted(row["status"] for row in command_json("cache", "list")) == ["current", "stale"]
    assert "Nothing is stale" in command("retune").stdout


def test_replayed_results_are_never_served():
    from fe_tuner.batch.replay import Replay

    command("tune", "--replay")
    with pytest.raises(fe_tuner.CacheMiss, match="replay"):
        fe_tuner.load(next(iter(Replay().recordings)), on_miss="error")


@pytest.mark.parametrize("torch_comes", ["first", "last", "never"])
def test_one_cudnn_is_loaded_whenever_pytorch_is_imported(torch_comes):
    printed = run_python(
        """
        import json
        if sys.argv[1] == "first":
            import torch
        import fe_tuner
        from fe_tuner.gpu import doctor
        fe_tuner.tune(fe_tuner.conv((1, 8, 8, 8), (8, 8, 3, 3)), limit=1)
        assert ("torch" in sys.modules) == (sys.argv[1] == "first")
        if sys.argv[1] != "never":
            import torch
            ones = torch.ones(1, 8, 8, 8, device="cuda")
            assert torch.nn.functional.conv2d(ones, ones).item() == 512
        print(json.dumps([finding for finding in doctor.examine() if not finding.ok]))
        """,
        torch_comes,
    )
    assert json.loads(printed) == []
