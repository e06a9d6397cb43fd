"""The report's data and its command."""

import base64
import json
import re
import zlib

import pytest
from entries import (
    A100,
    GRAPH,
    OLD_SOFTWARE,
    cli,
    cli_json,
    entry,
    numbered,
    searched,
    snapshot,
    stored,
    workload_of,
)
from report_entries import ODD_NAMES, WINNER, changed
from support import run_python

from fe_tuner.gpu.measure.checker import _judge
from fe_tuner.gpu.runtime.planner import Failure
from fe_tuner.ops.kernel import Kernel
from fe_tuner.report.data import collect
from fe_tuner.report.details import details
from fe_tuner.report.reasons import failures
from fe_tuner.search.bench import Trial
from fe_tuner.search.options import Restrictions


def marked(shown, role):
    return [(candidate["name"], candidate["time_us"]) for candidate in shown["candidates"] if candidate[role]]


# The data


def test_each_graph_platform_and_restrictions_gets_its_best_search(cache):
    store = stored(
        cache,
        entry(name="older", created=1.0),
        entry(name="best", created=2.0),
        entry(name="newest but hasty", limit=2, created=3.0),
        entry(name="restricted", restrictions=Restrictions(deterministic=True, max_workspace=0)),
        entry(name="other GPU", gpu=A100),
        entry(name="older cuDNN", software=OLD_SOFTWARE),
        entry(name="replayed", kind="replay"),
    )
    data = collect(store)
    rows = {row["names"][0]: row for row in data["rows"]}
    assert set(rows) == {"best", "restricted", "other GPU", "older cuDNN", "replayed"}
    assert rows["restricted"]["restrictions"] == "max_workspace=0, deterministic=True"
    assert [name for name, row in rows.items() if data["platforms"][row["platform"]]["replay"]] == ["replayed"]
    assert len(data["platforms"]) == 4


def test_a_deep_search_shows_its_true_count_and_its_final_times(cache):
    deep = searched(search="deep", budget=3.0)
    result, shown = deep.result, details(deep)
    (row,) = collect(stored(cache, deep))["rows"]
    assert row["tried"] == result.effort.tried > shown["kept"]
    failed = sum(len(group["candidates"]) for group in shown["failures"])
    assert len(shown["candidates"]) + failed + len(shown["unrecorded"]) == shown["kept"]
    assert marked(shown, "winner") == [(str(result.program), row["time_us"])]
    assert marked(shown, "first_guess") == [(result.first_guess, row["default_time_us"])]


def test_the_first_guess_is_marked_even_after_an_earlier_winner_of_its_speed():
    trials = (
        Trial("earlier", "ok", time_us=20.1),
        Trial("guess", "ok", time_us=20.5),
        Trial(WINNER, "ok", time_us=10.1),
    )
    shown = details(changed(entry(), trials=trials, time_us=10.0, default_time_us=20.0, first_guess="guess"))
    assert marked(shown, "first_guess") == [("guess", 20.0)]
    assert marked(shown, "winner") == [(WINNER, 10.0)]


def test_failures_are_grouped_by_reason_and_never_charted():
    trials = (
        Trial("a", "build", "status 3000"),
        Trial("b", "build", "status 3000"),
        Trial("c", "build", "status 4000"),
        Trial("d", "wrong", "y differs from the float64 reference by 0.25"),
        Trial("e", "wrong", "y differs from the float64 reference by 1e+03", time_us=1.0),
    )
    shown = details(changed(entry(), trials=trials))
    assert [(group["reason"], [name for name, _ in group["candidates"]]) for group in shown["failures"]] == [
        ("y differs from the float64 reference by 0.25 to 1e+03", ["d", "e"]),
        ("status 3000", ["a", "b"]),
        ("status 4000", ["c"]),
    ]
    assert "e" not in [candidate["name"] for candidate in shown["candidates"]]


@pytest.mark.parametrize(
    ("reasons", "heading"),
    [
        (["it wrote 900 bytes outside y", "it wrote 1000 bytes outside y"], "it wrote 900 to 1000 bytes outside y"),
        (["7 of the 64 elements", "12 of the 64 elements"], "7 to 12 of the 64 elements"),
        (["off by 1 of its scale", "off by 2e-05 of its scale"], "off by 2e-05 to 1 of its scale"),
        (["It failed with message: , and code: CUDNN_STATUS_BAD_PARAM"], "It failed (CUDNN_STATUS_BAD_PARAM)"),
        (["It failed with message: why, and code: 3"], "It failed with message: why, and code: 3"),
        (
            ["by 0.02 of its scale, where rounding explains 0.024"],
            "by 0.02 of its scale, where rounding explains 0.024",
        ),
    ],
)
def test_a_heading_keeps_every_figure_and_message(reasons, heading):
    (group,) = failures(Trial(str(number), "wrong", reason) for number, reason in enumerate(reasons))
    assert group["reason"] == heading


def test_a_new_rejection_has_the_digits_that_tell_error_from_bound():
    with pytest.raises(Failure, match="by 0.02441 of its scale, where rounding explains 0.02439"):
        _judge("y", 0.02441, 0.02439, "the reference")


# The command


def test_the_page_holds_no_plans_or_sources_or_paths(cache, tmp_path):
    base, blob = entry(), b"native code " * 3
    kernel = Kernel("copy", "void secret_source()", ("y",), 1, 32)
    program = base.result.program._replace(steps=(*base.result.program.steps, kernel))
    stored(cache, changed(base, program=program, built=base.result.built._replace(blobs=(blob,))))
    cli("report", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text("utf-8")
    (row,) = json.loads(re.search('type="application/json">(.*?)</script>', page)[1])["rows"]
    everything = page + zlib.decompress(base64.b64decode(row["details"])).decode()
    assert WINNER in everything
    for private in ("native code", base64.b64encode(blob).decode(), "secret_source", str(tmp_path)):
        assert private not in everything


@pytest.mark.parametrize(
    ("arguments", "path"),
    [([], "report.html"), (["a.html"], "a.html"), (["-o", "b.html"], "b.html"), (["--output", "c/d.html"], "c/d.html")],
)
def test_the_command_writes_one_file_and_may_replace_it(cache, tmp_path, monkeypatch, arguments, path):
    stored(cache, *(entry(numbered(i), name=name) for i, name in enumerate(ODD_NAMES)), entry(kind="replay"))
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    before = snapshot(tmp_path)
    assert "REPLAY: 1 of 7" in cli("report", *arguments).stdout
    counts = {"graphs": 7, "results": 7, "platforms": 2, "replayed": 1}
    assert cli_json("report", *arguments) == {"report": path, **counts, "without_plan": []}
    assert [new for new in snapshot(tmp_path) if new not in before and new.is_file()] == [tmp_path / "here" / path]


def test_a_bundle_is_reported_without_gpu_libraries(cache, tmp_path):
    stored(cache, entry(name="bundled"))
    cli("cache", "export", tmp_path / "plans.zip")
    code = """
        from fe_tuner.cli import app
        app(["report", sys.argv[1], "--cache", sys.argv[2]], standalone_mode=False)
        print({"cudnn", "cupy"} & set(sys.modules))
    """
    assert run_python(code, tmp_path / "r.html", tmp_path / "plans.zip").endswith("set()\n")
    assert '"names":["bundled"]' in (tmp_path / "r.html").read_text("utf-8")


@pytest.mark.parametrize("name", ["plans.zip", "plans.bundle", "folder"])
def test_a_bare_bundle_or_folder_is_read_and_left_as_it_is(cache, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    stored(cache, entry(numbered(0)), entry(numbered(1)))
    stored(tmp_path / "folder", entry())
    for bundle in ("plans.zip", "plans.bundle"):
        cli("cache", "export", bundle, "--cache", "folder")
    before = snapshot(tmp_path)
    assert cli("report", name).stdout.startswith("Wrote report.html: 1 graph on")
    assert cli("report", name, "-o", "a.html").stdout.startswith("Wrote a.html: 1 graph on")
    assert {path: data for path, data in snapshot(tmp_path).items() if path.suffix != ".html"} == before


def test_a_workloads_untuned_graphs_are_named(cache, tmp_path):
    stored(cache, entry())
    untuned = {f"g{number}": numbered(number) for number in range(12)}
    done = cli(
        "report", tmp_path / "r.html", "--workload", workload_of(tmp_path / "w.json", a=GRAPH, **untuned), "--json"
    )
    assert re.fullmatch(r"warning: no plan is stored for 12 of .*: g0, g1, .*, g9 and 2 more\n", done.stderr)
    assert json.loads(done.stdout)["without_plan"] == list(untuned)
    assert cli("report", tmp_path / "r.html", "--workload", workload_of(tmp_path / "w.json", a=GRAPH)).stderr == ""


def test_a_missing_or_empty_cache_is_an_error(cache, tmp_path):
    assert f"no cache or bundle at {cache}" in cli("report", tmp_path / "r.html", status=2).stderr
    cache.mkdir()
    assert f"no plan in {cache}" in cli_json("report", tmp_path / "r.html", status=2)["error"]
    assert not (tmp_path / "r.html").exists()


def test_a_missing_bundle_or_an_untuned_workload_gets_its_own_advice(cache, tmp_path):
    assert "fe-tuner cache export" in cli("report", "--cache", tmp_path / "plans.zip", status=2).stderr
    stored(cache, entry())
    error = cli("report", "--workload", workload_of(tmp_path / "w.json", other=numbered(0)), status=2).stderr
    assert "for the workload's graphs. Run `fe-tuner tune FILE`" in error


def test_a_damaged_entry_costs_only_itself(cache, tmp_path):
    store = stored(cache, entry(), entry(numbered(0)))
    (cache / store.paths(GRAPH.key)[0]).write_bytes(b"torn")
    done = cli("report", tmp_path / "r.html")
    assert "1 graph on" in done.stdout
    assert "damaged" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.yaml"], "model.yaml exists and is not an HTML page"),
        (["notes.html"], "notes.html exists and is not an HTML page"),
        (["-o", "cache"], "cache names a bundle or a folder"),
        (["-o", "new.zip"], "new.zip names a bundle or a folder"),
        (["new.zip"], "there is no cache or bundle at"),
        (["new.zip", "--cache", "cache"], "name the cache once"),
        (["model.yaml/r.html"], "cannot write model.yaml/r.html"),
        (["a.html", "-o", "b.html"], "name the output once"),
    ],
)
def test_a_bad_output_is_refused_and_nothing_changes(cache, tmp_path, monkeypatch, arguments, message):
    stored(cache, entry())
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.yaml").write_text("graphs: []")
    (tmp_path / "notes.html").write_text("remember the <html> tag")
    before = snapshot(tmp_path)
    assert message in cli("report", *arguments, status=2).stderr
    assert snapshot(tmp_path) == before
