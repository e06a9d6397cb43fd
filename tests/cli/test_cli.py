"""The commands, with no GPU."""

import contextlib
import json
import os
import pty
import re
import subprocess
import sys
import time

import pytest
from entries import (
    A100,
    GRAPH,
    H100,
    OLD_SOFTWARE,
    REPLAY,
    cli,
    cli_json,
    entry,
    installed_software,
    names,
    numbered,
    snapshot,
    stored,
    workload_of,
)
from support import command, command_json, run_python

import fe_tuner
from fe_tuner.cache import open_store
from fe_tuner.report.data import collect


@pytest.fixture
def workload(tmp_path):
    return workload_of(tmp_path / "workload.json", first=GRAPH, second=numbered(0))


def test_a_replay_is_labelled_and_a_second_run_searches_nothing(cache):
    text = command("tune", "--replay").stdout
    assert text.startswith("REPLAY") and "can never be served" in text and f"{len(REPLAY.recordings)} tuned" in text
    before = snapshot(cache)
    rows = command_json("tune", "--replay")
    assert [(row["source"], row["replay"]) for row in rows] == [("cache", True)] * len(REPLAY.recordings)
    assert snapshot(cache) == before
    assert {row["status"] for row in cli_json("cache", "list")} == {"replay"}
    assert "no plan to export" in cli("cache", "export", cache / "plans.zip", status=2).stderr


def test_flags_override_the_file_and_equal_graphs_are_tuned_once(tmp_path):
    path = tmp_path / "w.json"
    path.write_text(json.dumps([{"name": name, "op": "conv", "limit": 5, **GRAPH.arguments} for name in "ab"]))
    for _ in range(2):
        rows = cli_json("tune", path, "--replay", "--limit", 2, "--force")
        assert [row["source"] for row in rows] == ["tuned", "cache"]
    assert [each["effort"]["limit"] for each in cli_json("cache", "show", "a")] == [2, 2]
    assert cli_json("cache", "show", "b") == cli_json("cache", "show", "a")
    assert [row["names"] for row in collect(open_store(None))["rows"]] == [["a", "b"]]


def test_one_failure_exits_1_and_the_rest_is_stored(tmp_path, cache):
    rows = cli_json("tune", workload_of(tmp_path / "w.json", bad=numbered(0), good=GRAPH), "--replay", status=1)
    assert [row["source"] for row in rows] == ["failed", "tuned"] and "no recording" in rows[0]["error"]
    assert names(cache) == ["good"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tune", "give a workload file"),
        ("tune --replay --limit -1", "limit must be at least 0"),
        ("tune missing.yaml", "missing.yaml: the file cannot be read"),
        ("check .", "the file cannot be read"),
        ("check workload.json --cache cache", "--cache needs --gpu"),
        ("check workload.json --max-workspace lots", "max_workspace must be a size"),
        ("cache list --cache workload.json", "is not a bundle"),
        ("cache show lazer", "did you mean 'layer'"),
        ("cache verify --cache missing", "there is no cache or bundle"),
        (f"cache import {'n' * 300}", "there is no cache or bundle"),
        ("cache prune", "say what to remove"),
        ("cache prune --all --replayed", "say what to remove"),
        ("cache prune --older-than 30", "needs a unit"),
    ],
)
def test_bad_input_exits_2(workload, cache, monkeypatch, arguments, message):
    monkeypatch.chdir(workload.parent)
    stored(cache, entry())
    done = cli(*arguments.split(), status=2)
    assert message in done.stderr and not done.stdout
    assert message in cli_json(*arguments.split(), status=2)["error"]
    assert names(cache) == ["layer"]


def test_no_gpu_exits_3_with_one_message(workload):
    for arguments in (("tune", workload), ("retune",)):
        done = command(*arguments, "--json", status=3, CUDA_VISIBLE_DEVICES="")
        assert done.stderr == f"error: {json.loads(done.stdout)['error']}\n"
    assert command_json("doctor", status=3, CUDA_VISIBLE_DEVICES="")["ok"] is False


def test_check_lists_the_graphs(workload, cache):
    rows = command_json("check", workload, CUDA_VISIBLE_DEVICES="")
    assert [(row["name"], row["op"], row["key"]) for row in rows] == [
        ("first", "conv", GRAPH.key),
        ("second", "conv", numbered(0).key),
    ]
    assert "4 graphs, 2 distinct" in cli("check", workload, workload).stdout and not cache.exists()


def test_check_looks_in_a_bundle_for_the_installed_software(workload, cache, tmp_path):
    software, bundle = installed_software(), tmp_path / "plans.zip"
    stored(cache, *(entry(graph, software=software, needs={"max_workspace": 9}) for graph in (GRAPH, numbered(0))))
    stored(cache, entry(gpu=A100, software=software), entry(numbered(0), gpu=A100, software=OLD_SOFTWARE))
    cli("cache", "export", bundle)
    check = ("check", workload, "--cache", bundle, "--gpu")
    assert "2 of 2 graphs stored" in command(*check, "H100", CUDA_VISIBLE_DEVICES="").stdout
    first, second = cli_json(*check, "a100", status=1)
    assert first["stored"] and not second["stored"] and "stored for cuDNN 9.0.0" in second["reason"]
    assert "9 bytes of workspace" in cli(*check, H100.model, "--max-workspace", 8, status=1).stdout
    assert "nothing is stored for A10" in cli(*check, "A10", status=1).stdout
    assert "give one in full" in cli(*check, "80GB", status=2).stderr


def test_check_does_not_count_a_replay(tmp_path, cache):
    stored(cache, entry(kind="replay", software=installed_software()))
    [row] = cli_json("check", workload_of(tmp_path / "w.json", a=GRAPH), "--gpu", "H100", status=1)
    assert not row["stored"]


def test_list_and_show(cache):
    assert cli_json("cache", "list") == [] and not cache.exists()
    stored(cache, entry(name="a", software=installed_software()), entry(numbered(0), name="b", software=OLD_SOFTWARE))
    assert [(row["name"], row["status"]) for row in cli_json("cache", "list")] == [("a", "current"), ("b", "stale")]
    assert "2 entries" in cli("cache", "list").stdout
    [shown] = cli_json("cache", "show", GRAPH.key[:8])
    assert shown["name"] == "a" and shown["problem"] == GRAPH.problem
    text = cli("cache", "show", "a").stdout
    assert GRAPH.key in text and all(trial.candidate in text for trial in entry().result.trials)


@pytest.fixture
def mixed(cache):
    software = installed_software()
    kinds = {
        "new": {},
        "old": {"created": time.time() - 40 * 86400},
        "a100": {"gpu": A100},
        "replay": {"kind": "replay"},
    }
    kinds |= {"stale": {"software": OLD_SOFTWARE}, "stale a100": {"software": OLD_SOFTWARE, "gpu": A100}}
    store = stored(cache, *(entry(name=name, **{"software": software} | fields) for name, fields in kinds.items()))
    store.add(GRAPH.key, b"damaged")
    store.add(GRAPH.key, b'{"format": 99}\n')
    (cache / "notes.txt").write_text("mine")
    return cache


def test_verify_names_what_cannot_be_used(mixed):
    report = cli_json("cache", "verify", status=1)
    assert report["sound"] == 6 and len(report["faults"]) == 2
    assert all((mixed / fault["path"]).exists() for fault in report["faults"])
    assert "6 of 8 entries sound" in cli("cache", "verify", status=1).stdout
    listing = cli("cache", "list", "--json")
    assert len(json.loads(listing.stdout)) == 6 and listing.stderr.count("warning: ignoring") == 2


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--stale", ["stale", "stale a100"]),
        ("--gpu A100", ["a100", "stale a100"]),
        ("--stale --gpu A100", ["stale a100"]),
        ("--older-than 30d", ["old"]),
        ("--replayed", ["replay"]),
        ("--damaged", ["(damaged)"]),
        ("--damaged --replayed", ["(damaged)", "replay"]),
        ("--all", ["(damaged)", "a100", "new", "old", "replay", "stale", "stale a100"]),
    ],
)
def test_prune_removes_what_its_dry_run_says(mixed, flags, expected):
    before = snapshot(mixed)
    planned = cli_json("cache", "prune", *flags.split(), "--dry-run")["removed"]
    assert sorted(row["name"] for row in planned) == expected and snapshot(mixed) == before
    assert cli_json("cache", "prune", *flags.split())["removed"] == planned
    assert before.keys() - snapshot(mixed).keys() == {mixed / row["path"] for row in planned}


ODD_NAMES = {"[red]x": "[red]x", "[/x]": "[/x]", "../x": "../x", ":smile:": ":smile:", "a\x1b[2J\nb": r"a\x1b[2J\nb"}


@pytest.mark.parametrize("name", ODD_NAMES)
def test_a_name_stays_text_and_never_becomes_a_path(tmp_path, cache, name):
    workload = workload_of(tmp_path / "w.json", **{name: GRAPH})
    for arguments in (
        ("check", workload),
        ("tune", workload, "--replay"),
        ("cache", "list"),
        ("cache", "show", name),
        ("cache", "prune", "--all", "--dry-run"),
    ):
        done = cli(*arguments)
        assert ODD_NAMES[name] in done.stdout and "\x1b" not in done.stdout + done.stderr
    assert cli_json("cache", "list")[0]["name"] == name
    assert set(tmp_path.iterdir()) == {workload, cache}
    assert all(re.fullmatch(r"locks|[0-9a-f]+(\.entry)?", path.name) for path in cache.rglob("*"))


def test_names_stay_text_on_a_terminal(tmp_path):
    workload = workload_of(tmp_path / "w.json", **dict.fromkeys(ODD_NAMES, GRAPH))
    ours, theirs = pty.openpty()
    arguments = [sys.executable, "-m", "fe_tuner", "tune", "--replay", workload]
    environment = os.environ | {"COLUMNS": "200", "TERM": "xterm"}
    with subprocess.Popen(arguments, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # how a terminal says that its other end is closed
            while piece := os.read(ours, 4096):
                shown += piece
    os.close(ours)
    assert process.returncode == 0 and b"\x1b[2J" not in shown
    assert all(text.encode() in shown for text in ODD_NAMES.values())


def test_a_name_need_not_fit_the_terminals_encoding(tmp_path):
    workload = workload_of(tmp_path / "w.json", **{"\u5377": GRAPH})
    assert r"\u5377" in command("check", workload, PYTHONIOENCODING="ascii").stdout


def test_version():
    assert cli("--version").stdout == f"{fe_tuner.__version__}\n"


def test_importing_the_package_loads_nothing_heavy():
    modules = run_python("import fe_tuner; print(*sys.modules)").split()
    assert "fe_tuner" in modules and not {"typer", "rich", "pydantic", "yaml", "numpy", "cupy", "cudnn"} & set(modules)
