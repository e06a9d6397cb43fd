"""Batches on replays, with workers that are really killed and hung."""

import csv
import functools
import json
import os
import random
import signal
import subprocess
import time

import faults
import pytest
from entries import cli, cli_json
from faults import GRAPH, LISTED, logged, running, wait_until
from support import command, python_command

import fe_tuner
from fe_tuner.batch.local import tune_locally
from fe_tuner.batch.machines import device_numbers, replay_machine
from fe_tuner.batch.work import jobs_for
from fe_tuner.cache import open_store
from fe_tuner.search.options import Options
from fe_tuner.workers.bench import stop_idle_workers
from fe_tuner.workers.pool import ProcessPool
from fe_tuner.workload.expand import Item

BATCH = """
    import signal
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit it as ignored
    import faults
    from fe_tuner.batch.local import tune_locally
    from fe_tuner.batch.work import jobs_for
    from fe_tuner.cache import open_store
    for row in tune_locally(jobs_for(faults.items(4)), [faults.machine()], open_store(None)):
        print(row.item.name, row.fresh, flush=True)
"""


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT_LOG", str(tmp_path / "log"))
    yield tmp_path / "log"
    stop_idle_workers()


def tune(items, cache, *machines):
    return list(tune_locally(jobs_for(items), machines or [faults.machine()], open_store(cache)))


def test_workers_give_the_same_cache_as_one_process_and_are_reused(cache, tmp_path, log):
    tune(faults.items(), cache)
    tune(faults.items(), tmp_path / "here", replay_machine())
    assert faults.contents(open_store(cache)) == faults.contents(open_store(tmp_path / "here"))
    [worker] = {pid for pid, _ in logged(log, "opened")}
    assert worker != os.getpid()


@pytest.mark.parametrize(
    ("when", "fault", "outcome", "reason"),
    [
        ("check", "segfault", "crash", "Segmentation fault"),
        ("check", "context", "crash", "illegal memory access"),
        ("check", "memory", "crash", "Killed"),
        ("check", "hang", "hang", "no answer"),
        ("time", "segfault", "crash", "while it was timed"),
    ],
)
def test_a_fault_costs_one_candidate_which_is_never_run_again(when, fault, outcome, reason, cache, log, monkeypatch):
    monkeypatch.setenv("FAULTS", json.dumps({f"{when} {LISTED[1]}": fault}))
    monkeypatch.setenv("DEADLINE_SECONDS", "3" if fault == "hang" else "30")
    [row] = tune([Item("graph", GRAPH, Options())], cache)
    [lost] = [trial for trial in row.entry.result.trials if trial.outcome not in ("ok", "build")]
    assert (lost.candidate, lost.outcome) == (LISTED[1], outcome) and reason in lost.reason
    assert sum(trial.outcome == "ok" for trial in row.entry.result.trials) >= 9
    struck = logged(log, "struck")
    assert struck and not any(running(pid) for pid, _ in struck)
    [again] = tune([Item("graph", GRAPH, Options(force=True))], cache)
    assert again.fresh and logged(log, "struck") == struck


def test_a_graph_that_kills_the_listing_does_not_stop_the_others(cache, monkeypatch):
    monkeypatch.setenv("FAULTS", json.dumps({"open resnet_3x3": "segfault"}))
    rows = tune(faults.items(), cache)
    [failed] = [row for row in rows if row.failure]
    assert failed.item.graph == GRAPH and "listing the plans" in failed.failure and "Segmentation" in failed.failure
    assert len(open_store(cache).entries()) == len(rows) - 1


def start_batch(**environment):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    return subprocess.Popen(python_command(BATCH), env=os.environ | environment, **pipes)


def test_killed_at_random_moments_a_batch_loses_nothing_and_does_only_the_rest(cache, log, tmp_path):
    seeded, store, reported = random.Random(0), open_store(cache), set()
    for way in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGKILL, None):
        stored, opened = {entry.name for entry in store.entries()}, len(logged(log, "opened"))
        assert reported <= stored
        with start_batch(SEARCH_SECONDS="0.05" if way else "0") as batch:
            if way:
                wait_until(lambda opened=opened: len(logged(log, "opened")) > opened + 1)
                time.sleep(seeded.uniform(0, 0.1))
                batch.send_signal(way)
            fresh = dict(line.split() for line in batch.stdout)
        reported |= set(fresh)
        assert all((was_fresh == "False") == (name in stored) for name, was_fresh in fresh.items())
        wait_until(lambda: not any(running(pid) for pid, _ in logged(log, "opened")))
    assert len(logged(log, "opened")) - opened == len(faults.items(4)) - len(stored) > 0
    tune(faults.items(4), tmp_path / "whole", replay_machine())
    assert faults.contents(store) == faults.contents(open_store(tmp_path / "whole"))


@pytest.mark.parametrize("way", [signal.SIGKILL, signal.SIGINT])
def test_a_hung_worker_does_not_outlive_its_parent(way, log):
    with start_batch(FAULTS=json.dumps({f"check {LISTED[0]}": "hang"})) as batch:
        wait_until(lambda: logged(log, "struck"))
        [(worker, _)] = logged(log, "struck")
        assert running(worker)
        batch.send_signal(way)
    wait_until(lambda: not running(worker), seconds=10)


def test_a_mixed_fleet_tunes_each_graph_once_per_model(cache, log, monkeypatch):
    monkeypatch.setenv("SEARCH_SECONDS", "0.1")
    items = faults.items(2)
    rows = tune(items, cache, faults.machine(0, "one"), faults.machine(1, "one"), faults.machine(2, "two"))
    pairs = sorted((row.platform.gpu.model, row.item.name) for row in rows if row.fresh)
    assert pairs == sorted((model, item.name) for model in ("one", "two") for item in items)
    assert len(logged(log, "opened")) == len(pairs) and len({pid for pid, _ in logged(log, "opened")}) == 3


def test_equal_graphs_are_tuned_once_even_when_forced(cache):
    rows = tune([Item(name, GRAPH, Options(force=True)) for name in "abc"], cache, replay_machine())
    assert [(row.item.name, row.fresh) for row in rows] == [("a", True), ("b", False), ("c", False)]


@pytest.mark.parametrize("first", [0, 1])
def test_shards_cover_every_graph_once_and_merge(first, tmp_path, cache):
    folders = [tmp_path / f"shard{index}" for index in range(first, first + 3)]
    shards = [cli_json("tune", "--replay", "--shard", f"{f.name[-1]}/3", "--cache", f) for f in folders]
    everything = sorted(recording["name"] for recording in faults.REPLAY.recordings.values())
    assert sorted(row["name"] for rows in shards for row in rows) == everything and max(map(len, shards)) < 6
    cli("cache", "import", *(folder for folder in folders if folder.exists()))
    assert {row["source"] for row in cli_json("tune", "--replay")} == {"cache"}


@pytest.mark.parametrize(
    "flag", [("--shard", "4/3"), ("--shard", "0/0"), ("--shard", "2"), ("--csv", "/no/such/x.csv")]
)
def test_a_bad_flag_is_refused_before_any_work(flag, cache):
    assert flag[0] in cli("tune", "--replay", *flag, status=2).stderr and not cache.exists()


def test_devices_are_numbers_or_all(tmp_path):
    assert device_numbers("2, 0,2") == [2, 0]
    with pytest.raises(fe_tuner.ArgumentError, match="--devices"):
        device_numbers("gpu0")
    (tmp_path / "w.json").write_text(json.dumps([{"op": "conv", **GRAPH.arguments}]))
    assert (
        "no usable GPU"
        in command("tune", tmp_path / "w.json", "--devices", "all", status=3, CUDA_VISIBLE_DEVICES="").stderr
    )


def test_results_as_csv_keep_names_as_text(tmp_path):
    names = ["=1+1", "[red]x", "../x"]
    (tmp_path / "w.json").write_text(json.dumps([{"name": name, "op": "conv", **GRAPH.arguments} for name in names]))
    shown = cli("tune", tmp_path / "w.json", "--replay", "--csv", tmp_path / "out.csv").stdout
    with open(tmp_path / "out.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["name"] for row in rows] == ["'=1+1", "[red]x", "../x"] and all(name in shown for name in names)
    assert float(rows[0]["speedup"]) >= 1 and not list(tmp_path.parent.glob("x*"))


def test_a_compiling_process_that_dies_costs_one_job():
    farm = ProcessPool(1, os.getpid)
    results = [farm.submit(job).result() for job in (os.getpid, os.abort, functools.partial(abs, -3), os.getpid)]
    assert results[1:3] == [None, 3] and results[0] != results[3]


def test_idle_compiling_processes_can_be_stopped_and_the_pool_still_works():
    pool = ProcessPool(1, os.getpid)
    first = pool.submit(os.getpid).result()
    pool.stop_idle()
    with pytest.raises(ProcessLookupError):
        os.kill(first, 0)
    assert pool.submit(os.getpid).result() not in (None, first)
