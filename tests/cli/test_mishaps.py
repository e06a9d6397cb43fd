"""Slips on the command line, and disks that fail: nothing is lost, and nothing passes for a success."""

import os
import subprocess
import sys
import time

import faults
import pytest
from entries import GRAPH, PLATFORM, cli, cli_json, entry, names, numbered, snapshot, stored, workload_of
from support import python_command

from fe_tuner import ArgumentError, arguments, files, sdpa
from fe_tuner.batch.local import tune_locally
from fe_tuner.batch.work import jobs_for
from fe_tuner.cache import open_store
from fe_tuner.cache.choose import covering, look_up
from fe_tuner.candidates import all_sources
from fe_tuner.program import CudnnStep, Program
from fe_tuner.search.options import Options

DAY = 86400


@pytest.mark.parametrize(
    "command",
    ["tune --replay --csv a.yaml b.yaml", "report a.yaml", "report --output a.yaml", "cache export a.yaml"],
)
def test_no_output_replaces_a_file_of_another_kind(tmp_path, cache, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    stored(cache, entry())
    for name in ("a.yaml", "b.yaml"):
        workload_of(tmp_path / name, layer=GRAPH)
    before = snapshot(tmp_path)
    assert "a.yaml" in cli(*command.split(), status=2).stderr
    assert snapshot(tmp_path) == before


def test_results_replace_a_csv_file_whatever_its_name(tmp_path):
    workload = workload_of(tmp_path / "w.json", layer=GRAPH)
    (tmp_path / "old.csv").write_text("a,b\n")
    (tmp_path / "empty").touch()
    for name in ("old.csv", "empty", "results.txt", "results.txt"):
        cli("tune", workload, "--replay", "--csv", tmp_path / name)
        assert "layer" in (tmp_path / name).read_text()


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("2w", 14 * DAY), ("6mo", 180 * DAY), ("1 year", 365 * DAY), ("6min", 360), ("90m", 5400), ("12H", DAY / 2)],
)
def test_an_age_with_one_meaning(text, seconds):
    assert arguments.age("--older-than", text) == seconds


@pytest.mark.parametrize("text", ["6M", "6m", "36M", "1 m", "0.5M "])
def test_minutes_or_months_removes_nothing(cache, text):
    stored(cache, entry(created=time.time() - DAY))
    assert "ambiguous" in cli("cache", "prune", "--older-than", text, status=2).stderr
    assert names(cache) == ["layer"]


@pytest.mark.parametrize("text", ["", "m", " M", "-1d", "1x"])
def test_what_is_no_age_is_refused(text):
    with pytest.raises(ArgumentError, match="--older-than"):
        arguments.age("--older-than", text)


@pytest.mark.parametrize(
    "command", ["tune --replay --cache", "cache prune --all --cache", "report --cache", "cache import"]
)
def test_an_empty_path_is_not_the_current_folder(tmp_path, monkeypatch, command):
    monkeypatch.chdir(stored(tmp_path / "here", entry()).location)
    before = snapshot(tmp_path)
    assert "not ''" in cli(*command.split(), "", status=2).stderr
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_a_part_that_cannot_be_read_fails_verify_import_and_export(tmp_path, cache, depth):
    store = stored(tmp_path / "source", entry(), entry(numbered(0)))
    part = "/".join(store.paths(GRAPH.key)[0].split("/")[:depth])
    (store.location / part).rename(tmp_path / "elsewhere")
    (store.location / part).symlink_to(store.location / part)  # which even root cannot read
    report = cli_json("cache", "verify", "--cache", store.location, status=1)
    assert report["sound"] == 1 and [fault["path"] for fault in report["faults"]] == [part]
    assert part in cli_json("cache", "import", store.location, status=2)["error"]
    assert part in cli_json("cache", "export", tmp_path / "plans.zip", "--cache", store.location, status=2)["error"]
    assert not cache.exists() and not (tmp_path / "plans.zip").exists()


def test_a_folder_of_caches_is_not_taken_for_an_empty_cache(tmp_path):
    stored(tmp_path / "shards/1", entry())
    (tmp_path / "shards/2/locks").mkdir(parents=True)
    for command in ("import", "verify --cache"):
        assert "shards/*" in cli("cache", *command.split(), tmp_path / "shards", status=2).stderr
    assert cli_json("cache", "import", *(tmp_path / "shards").iterdir())["added"] == 1


def test_shards_named_with_two_digits_are_a_folder_of_caches_too(tmp_path):
    stored(tmp_path / "shards/10", entry())
    assert "shards/*" in cli("cache", "import", tmp_path / "shards", status=2).stderr


def test_prune_leaves_no_empty_folder(cache):
    stored(cache, entry(kind="replay"), entry(numbered(0)))
    (cache / "mine").mkdir()
    cli("cache", "prune", "--replayed")
    assert [path.name for path in cache.rglob("*") if path.is_dir() and not os.listdir(path)] == ["mine"]
    assert len(names(cache)) == 1


def test_a_prune_between_a_writers_folder_and_its_file_loses_nothing(cache, monkeypatch):
    def open_after_a_prune(*arguments):
        monkeypatch.delattr(files, "open")
        open_store(cache).remove_empty_folders()
        return open(*arguments)

    monkeypatch.setattr(files, "open", open_after_a_prune, raising=False)
    stored(cache, entry())
    assert names(cache) == ["layer"]


def test_a_batch_searches_nothing_that_it_could_not_store(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT_LOG", str(tmp_path / "log"))
    (tmp_path / "file").touch()
    rows = list(tune_locally(jobs_for(faults.items()), [faults.machine()], open_store(tmp_path / "file/cache")))
    assert rows and all("not searched: cannot write to the cache" in row.failure for row in rows)
    assert not faults.logged(tmp_path / "log", "opened")


def test_a_disk_with_no_room_is_found_before_the_search(cache):
    code = """
        import resource
        from fe_tuner.cli import main
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        main()
    """
    done = subprocess.run(python_command(code, "tune", "--replay"), capture_output=True, text=True)
    assert done.returncode == 1 and "not searched: cannot write to the cache" in done.stderr


@pytest.mark.parametrize("command", ["--version", "cache list --json", "tune --replay"])
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_output_to_a_full_disk_is_one_message(command, unbuffered):
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [sys.executable, "-m", "fe_tuner", *command.split()],
            stdout=full,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
        )
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert done.stderr.endswith("error: cannot write the output: No space left on device\n")


@pytest.mark.parametrize(("capability", "served"), [("9.0", True), ("12.0", False)])
def test_a_stored_plan_on_an_engine_that_crashes_is_stale_and_searched_again(cache, capability, served):
    graph = sdpa((2, 2, 64, 64), layout="bshd", ragged=True)
    old = entry(graph, gpu=PLATFORM.gpu._replace(capability=capability))
    sources = {source.name: source.version for source in all_sources()}
    old = old._replace(result=old.result._replace(program=Program.plain(graph, CudnnStep(4)), sources=sources))
    found = look_up(stored(cache, old), graph, old.platform, old.restrictions)
    assert found == old if served else found.stale and "crashes on a ragged sequence" in found.reason
    assert bool(covering([old], graph, old.platform, Options(limit=1))) == served
