"""The deployment page and the example service, as far as they go with no GPU."""

import json
import re
import runpy
import shlex
import socket
import threading
from http.client import HTTPConnection

import pytest
from entries import A100, GRAPH, cli, cli_json, entry, installed_software, numbered, stored, workload_of
from faults import wait_until
from support import ROOT

from fe_tuner.search.options import Options
from fe_tuner.workload.misses import record_misses
from fe_tuner.workload.reader import read_workloads


def follow(heading):
    """Runs a section's commands as they are written. With no GPU, `tune` is done by storing a recorded search."""
    section = (ROOT / "docs/deployment.md").read_text().partition(f"{heading}\n")[2].partition("\n##")[0]
    commands = [shlex.split(line) for line in re.findall("^fe-tuner (.*)", section, re.MULTILINE)]
    assert commands
    for words in commands:
        if words[0] != "tune":
            assert not cli(*words).stderr
            continue
        items = read_workloads([word for word in words if word.endswith(".yaml")])
        stored(words[words.index("--cache") + 1], *(entry(i.graph, software=installed_software()) for i in items))


def test_the_page_turns_a_recorded_miss_into_a_hit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    workload_of(tmp_path / "service.yaml", layer=GRAPH)
    check = ("check", "service.yaml", "misses.yaml", "--gpu", "H100", "--cache", "plans.zip")
    follow("Tune in CI")
    record_misses(tmp_path / "misses.yaml", [(numbered(0), Options())])
    assert [row["stored"] for row in cli_json(*check, status=1)] == [True, False]
    follow("Tune what missed")
    assert [row["stored"] for row in cli_json(*check)] == [True, True]


def test_export_says_what_has_no_plan_and_what_it_left_out(tmp_path, cache):
    stored(cache, entry(), entry(gpu=A100), entry(numbered(0)), entry(numbered(3)))
    stored(cache, *(entry(numbered(2), needs={"constant_weights": True}, **gpu) for gpu in ({}, {"gpu": A100})))
    workload = workload_of(tmp_path / "w.json", a=GRAPH, b=numbered(0), c=numbered(1), d=numbered(2))
    export = ("cache", "export", tmp_path / "plans.zip", "--workload", workload)
    told = cli_json(*export)
    assert (told["entries"], told["left_out"], told["without_plan"]) == (5, 1, ["b", "c", "d"])
    done = cli(*export)
    assert f"b has no plan for {A100.model}\n" in done.stderr and "that its restrictions allow" in done.stderr
    assert "Left out 1 other tuned graph" in done.stdout


def test_check_takes_every_restriction_that_tune_does(tmp_path, cache):
    stored(cache, entry(software=installed_software(), needs={"constant_weights": True, "forms": True}))
    check = ("check", workload_of(tmp_path / "w.json", a=GRAPH), "--gpu", "H100")
    assert "constant weights" in cli(*check, status=1).stdout
    cli(*check, "--constant-weights")
    assert "an equivalent form" in cli(*check, "--constant-weights", "--no-forms", status=1).stdout


@pytest.fixture(scope="module")
def post():
    """Posts to the example's guards and request type, in front of a route that needs no GPU."""
    uvicorn = pytest.importorskip("uvicorn", reason="needs the example extra")
    example = runpy.run_path(str(ROOT / "examples/service.py"))
    app, example_request = example["guarded_app"](), example["Request"]

    @app.post("/edges")
    def count(request: example_request):
        return len(request.images)

    def post(body):
        connection = HTTPConnection(*listener.getsockname(), timeout=60)
        connection.request("POST", "/edges", body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read().decode()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        wait_until(lambda: server.started)
        yield post
        server.should_exit = True
        thread.join()


def images(pixel, count=1):
    return json.dumps({"images": [[[pixel] * 28] * 28] * count}).encode()


BODIES = {
    "the largest": (images(254.12345678901234, 256), 200, "256"),
    "NaN": (images(float("nan")), 422, "body.images.0.0.0: "),
    "infinity": (images(1).replace(b"1", b"1e999"), 422, "body.images.0.0.0: "),
    "every pixel wrong": (images(-1, 256), 422, "greater than or equal to 0"),
    "half a character": (b'{"images": "\\ud800"}', 422, "valid list"),
    "too many": (images(0, 257), 422, "at most 256"),
    "cut short": (b'{"images": [', 422, "JSON decode error"),
    "no text": (b"\xff\xfe\xfd", 400, "error parsing the body"),
    "too deep": (b"[" * 10**5, 400, "error parsing the body"),
    "too large": (b" " * (8 * 2**20 + 1), 413, "Too Large"),
    "too large, in chunks": ([b" " * 2**20] * 9, 413, "Too Large"),
}


@pytest.mark.parametrize("name", BODIES)
def test_the_service_answers_any_body_briefly(post, name):
    body, status, words = BODIES[name]
    found, answer = post(body)
    assert found == status and words in answer and len(answer) < 200
