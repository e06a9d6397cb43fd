"""A real Dask cluster on 127.0.0.1."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading

import faults
import pytest
from entries import cli, cli_json
from faults import logged, wait_until
from support import ROOT

import fe_tuner
from fe_tuner.batch.cluster import Cluster, connect
from fe_tuner.batch.local import tune_locally
from fe_tuner.batch.machines import gpu_machine, replay_machine
from fe_tuner.batch.work import jobs_for
from fe_tuner.cache import open_store

pytest.importorskip("distributed", reason="needs the dask extra")

LOCAL = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@contextlib.contextmanager
def dask(*arguments, folder, **environment):
    environment |= {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path]), "CUDA_VISIBLE_DEVICES": ""}
    # The workers' own cache must stay empty: results come back through the client.
    environment |= {"FE_TUNER_CACHE": str(folder / "remote"), "FAULT_LOG": str(folder / "log")}
    command = [sys.executable, "-m", "dask", *map(str, arguments), *LOCAL]
    with subprocess.Popen(command, env=os.environ | environment, cwd=folder, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def start(tmp_path):
    """Starts a scheduler and some workers, each with its own environment."""
    with contextlib.ExitStack() as stack:

        def start(*environments):
            file = tmp_path / "scheduler.json"
            stack.enter_context(dask("scheduler", "--port", 0, "--scheduler-file", file, folder=tmp_path))
            wait_until(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
            address = json.loads(file.read_text())["address"]
            arguments = ("worker", address, "--no-nanny", "--nthreads", 1)
            workers = [stack.enter_context(dask(*arguments, folder=tmp_path, **each)) for each in environments]
            client = stack.enter_context(connect(address))
            client.wait_for_workers(len(workers), timeout=100)
            return address, client, workers

        yield start


def in_one_process(items, folder):
    list(tune_locally(jobs_for(items), [replay_machine()], open_store(folder)))
    return faults.contents(open_store(folder))


def test_the_command_gives_the_same_cache_as_one_process(start, cache, tmp_path):
    address, client, _ = start({}, {})
    assert {row["source"] for row in cli_json("tune", "--replay", "--scheduler", address)} == {"tuned"}
    assert {row["source"] for row in cli_json("tune", "--replay", "--scheduler", address)} == {"cache"}
    cli("tune", "--replay", "--cache", tmp_path / "alone")
    assert faults.contents(open_store(cache)) == faults.contents(open_store(tmp_path / "alone"))
    assert not (tmp_path / "remote").exists()
    with pytest.raises(fe_tuner.SetupError, match="cannot tune: no usable GPU"):
        list(Cluster(client, jobs_for(faults.items()), gpu_machine, open_store(cache)).tune())


def test_a_worker_killed_midway_loses_nothing(start, cache, tmp_path):
    _, client, (stuck, _) = start({"SEARCH_SECONDS": "1000"}, {"SEARCH_SECONDS": "0.05"})
    rows = []
    for row in Cluster(client, jobs_for(faults.items(2)), faults.machine, open_store(cache)).tune():
        rows.append(row)
        if len(rows) == 3:
            wait_until(lambda: len({pid for pid, _ in logged(tmp_path / "log", "opened")}) == 2)
            stuck.kill()
    assert [row.failure for row in rows] == [None] * len(faults.items(2))
    assert len(logged(tmp_path / "log", "opened")) == len(rows) + 1
    assert faults.contents(open_store(cache)) == in_one_process(faults.items(2), tmp_path / "alone")


def test_a_mixed_cluster_tunes_once_per_model_and_says_when_a_model_is_gone(start, cache, tmp_path):
    _, client, (_, stuck) = start({"MODEL": "one"}, {"MODEL": "two", "SEARCH_SECONDS": "1000"})
    rows = []
    for row in Cluster(client, jobs_for(faults.items()), faults.machine, open_store(cache)).tune(patience_s=1):
        rows.append(row)
        if len(rows) == len(faults.items()):
            wait_until(lambda: len({pid for pid, _ in logged(tmp_path / "log", "opened")}) == 2)
            stuck.kill()
    outcomes = [(row.platform.gpu.model, row.failure) for row in rows]
    assert outcomes == [("one", None)] * 6 + [("two", "no worker with two is left")] * 6


@pytest.mark.parametrize("rows_before", [1, 3])
def test_losing_the_scheduler_is_our_error_and_keeps_what_was_finished(start, cache, rows_before):
    _, client, _ = start({"SEARCH_SECONDS": "0.2"})
    scheduler, rows = client.run_on_scheduler(os.getpid), []
    with pytest.raises(fe_tuner.SetupError, match="scheduler is gone"):
        for row in Cluster(client, jobs_for(faults.items(9)), faults.machine, open_store(cache)).tune():
            rows.append(row)
            if len(rows) == rows_before:  # at once, or while the client waits for a result
                threading.Timer(0.1 * (rows_before - 1), os.kill, (scheduler, signal.SIGKILL)).start()
    assert len(open_store(cache).entries()) == len(rows) >= rows_before


def test_a_cluster_searches_nothing_for_a_cache_that_cannot_be_written(start, tmp_path):
    _, client, _ = start({})
    store = open_store(tmp_path / "scheduler.json" / "cache")
    rows = list(Cluster(client, jobs_for(faults.items()), faults.machine, store).tune())
    assert rows and all("cannot write to the cache" in row.failure for row in rows)
    assert not logged(tmp_path / "log", "opened")
