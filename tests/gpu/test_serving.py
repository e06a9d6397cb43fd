"""preload, buckets, recorded misses and bundles."""

import importlib.util
import json
import logging
import os
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
from support import ROOT, command, command_json

import fe_tuner

from . import oracle
from .oracle import torch
from .test_tune import rewrite_entries

pytestmark = pytest.mark.gpu

WORKLOAD = """
defaults: {op: conv, layout: nhwc, limit: 2}
graphs:
  - {name: first, x: [2, 16, 8, 8], w: [16, 16, 3, 3]}
  - {name: again, x: [2, 16, 8, 8], w: [16, 16, 3, 3]}
  - {name: batched, x: [1, 16, 8, 8], w: [32, 16, 1, 1], deterministic: true, buckets: {batch: [1, 4]}}
"""


@pytest.fixture
def workload(tmp_path):
    (tmp_path / "workload.yaml").write_text(WORKLOAD)
    return tmp_path / "workload.yaml"


def counts(plans):
    return plans.hits, plans.misses, plans.stale


def test_preload_counts_and_names_what_is_missing(workload, cache, caplog):
    caplog.set_level(logging.INFO, "fe_tuner")
    with pytest.raises(fe_tuner.CacheMiss, match=r"(?s)first: .*again: .*batched\[batch=1\]: .*batched\[batch=4\]: "):
        fe_tuner.preload(workload, on_miss="error")
    assert {plan.source for plan in fe_tuner.preload(workload).values()} == {"heuristic"}
    assert [record.levelname for record in caplog.records] == ["WARNING"] and not cache.exists()
    assert counts(fe_tuner.preload(workload, on_miss="tune")) == (0, 4, 0)

    caplog.clear()
    plans = fe_tuner.preload(workload, on_miss="error")
    assert counts(plans) == (4, 0, 0) and caplog.messages == [f"{workload}: 4 hits, 0 misses, 0 stale"]
    assert plans["first"] is plans["again"] is plans.select("first")
    assert [plans.select("batched", batch=n).graph.inputs[0].shape[0] for n in (1, 2, 4)] == [1, 4, 4]
    with pytest.raises(fe_tuner.CacheMiss, match=r"batched\[batch=8\]"):
        plans.select("batched", batch=5)
    with pytest.raises(KeyError, match="use select"):
        plans["batched"]

    def aged(entry):
        software = entry.platform.software._replace(frontend="1.0")
        return entry._replace(platform=entry.platform._replace(software=software)) if entry.name == "first" else entry

    rewrite_entries(cache, aged)
    plans = fe_tuner.preload(workload)
    assert counts(plans) == (2, 0, 2) and "stored for frontend 1.0, running frontend" in plans.missing["again"]


def test_the_round_trip(workload, tmp_path):
    misses, bundle, fresh = tmp_path / "misses.yaml", tmp_path / "plans.zip", tmp_path / "fresh"
    stray = fe_tuner.conv_dgrad((2, 16, 8, 8), (16, 16, 3, 3))

    def serve(**settings):
        plans = fe_tuner.preload(workload, **settings)
        served = [*plans.values(), plans.select("batched", batch=7), fe_tuner.load(stray, **settings)]
        for plan in served:
            oracle.assert_right(plan)
        return {plan.source for plan in served}

    assert serve(record_misses=misses) == serve(record_misses=misses) == {"heuristic"}
    assert [row["source"] for row in command_json("tune", misses, "--limit", 2)] == ["tuned"] * 5
    command("cache", "export", bundle)
    command("cache", "import", bundle, "--cache", fresh)
    command(
        "check", workload, misses, "--cache", bundle, "--gpu", torch.cuda.get_device_name(), CUDA_VISIBLE_DEVICES=""
    )
    assert serve(on_miss="error", cache=fresh) == serve(on_miss="error", cache=bundle) == {"cache"}


def padded(tensor, lengths, filler):
    result = tensor.clone()
    for sequence, length in zip(result, lengths):
        sequence[:, length:] = filler
    return result


def assert_equals_exact_attention(plan, kv_len, q_len):
    graph = plan.graph
    q, k, v, *_ = oracle.random_inputs(graph)
    for filler in (0.0, 60000.0, float("inf"), float("nan")):
        inputs = padded(q, q_len, filler), padded(k, kv_len, filler), padded(v, kv_len, filler)
        out = [oracle.empty(tensor).fill_(5) for tensor in graph.outputs]
        plan(*inputs, kv_len=kv_len, q_len=q_len, out=out)
        for b, (keys, queries) in enumerate(zip(kv_len, q_len)):
            # At the bottom right, queries from before the first key see nothing.
            first = max(0, queries - keys) if graph.causal == "bottom_right" or not keys else 0
            o = out[0][b : b + 1]
            assert not o[:, :, :first].any() and not o[:, :, queries:].any()
            if graph.stats:
                assert out[1][b, :, :first].isneginf().all() and out[1][b, :, queries:].isneginf().all()
            if first < queries:
                exact = q[b : b + 1, :, first:queries], k[b : b + 1, :, :keys], v[b : b + 1, :, :keys]
                for found, wanted in zip(out, oracle.attention(graph.arguments, *(t.double() for t in exact))):
                    error = oracle.roundings(found[b : b + 1, :, first:queries], wanted, graph.dtype)
                    assert error < 8, f"{keys} keys, {queries} queries, padding {filler}: {plan}"


@pytest.mark.parametrize(
    "settings",
    [
        "q: [4, 4, 1, 64], layout: bshd, dtype: bfloat16",
        "q: [4, 4, 1, 128], causal: bottom_right",
        "q: [4, 4, 80, 64], stats: true",
        "q: [4, 4, 80, 64], causal: top_left, layout: bshd",
        "q: [4, 4, 80, 128], causal: bottom_right, dtype: bfloat16, stats: true",
    ],
)
def test_a_bucket_serves_every_length_whatever_the_padding_holds(settings, tmp_path):
    size = 128 if "128" in settings else 64
    path = tmp_path / "buckets.yaml"
    path.write_text(f"- {{name: a, op: sdpa, {settings}, k: [4, 2, 1, {size}], buckets: {{kv_len: [128, 300]}}}}")
    plans = fe_tuner.preload(path, on_miss="tune")
    for keys, bucket in {127: 128, 128: 128, 129: 300, 299: 300, 300: 300, 301: 600}.items():
        plan = plans.select("a", kv_len=keys)
        assert plan.graph.k[2] == bucket
        queries = plan.graph.q[2]
        assert_equals_exact_attention(plan, [keys, 0, 1, 70], [queries, queries, queries, queries - 1])


def test_lengths_in_every_form():
    plan = fe_tuner.load(fe_tuner.sdpa((3, 2, 1, 64), (3, 2, 128, 64), lengths=True))
    q, k, v, *_ = oracle.random_inputs(plan.graph)
    exact = fe_tuner.load(fe_tuner.sdpa((3, 2, 1, 64), (3, 2, 90, 64)))
    wanted = exact(q, k[:, :, :90].contiguous(), v[:, :, :90].contiguous()).double()
    on_gpu = torch.full((3,), 90, dtype=torch.int32, device="cuda")
    for kv_len in (90, [90] * 3, on_gpu):
        assert oracle.roundings(plan(q, k, v, kv_len=kv_len), wanted, "float16") < 4
    assert not plan(q, k, v, [90, 90])[2].any()
    for message, kv_len in {
        "at most 128": 129,
        "at least 0": -1,
        "has 4": [1] * 4,
        "dtype int64": on_gpu.long(),
    }.items():
        with pytest.raises(fe_tuner.ArgumentError, match=f"kv_len .*{message}"):
            plan(q, k, v, kv_len=kv_len)

    graph, lengths = torch.cuda.CUDAGraph(), on_gpu - 50
    with torch.cuda.graph(graph):
        o = plan(q, k, v, kv_len=lengths)
    lengths += 50
    graph.replay()
    assert oracle.roundings(o, wanted, "float16") < 4
    lengths[0] = 129
    graph.replay()
    assert o[0].isnan().all() and o[1:].isfinite().all()


@pytest.mark.skipif(not importlib.util.find_spec("fastapi"), reason="needs the example extra")
def test_the_example_service(tmp_path):
    command("tune", ROOT / "examples" / "service.yaml", "--limit", 2)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(route, body=None):
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{port}{route}", data, {"Content-Type": "application/json"})
        with opener.open(request, timeout=60) as response:
            return json.load(response)

    service = subprocess.Popen([sys.executable, ROOT / "examples" / "service.py", "--port", str(port)], env=os.environ)
    try:
        for _ in range(600):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0 or service.poll() is not None:
                    break
            time.sleep(0.1)
        assert ask("/health") == {"hits": 3, "misses": 0, "stale": 0, "missing": {}}
        upright_edge = [[0.0] * 14 + [1.0] * 14] * 28
        flat_edge = [[0.0] * 28] * 14 + [[1.0] * 28] * 14
        upright, flat = ask("/edges", {"images": [upright_edge, flat_edge]})["edges"]
        # A step of 1 gives 4 in two of the 26 columns.
        assert upright["vertical"] == flat["horizontal"] == pytest.approx(8 / 26, rel=1e-3)
        assert upright["horizontal"] == flat["vertical"] == 0
        assert len(ask("/edges", {"images": [flat_edge] * 40})["edges"]) == 40
        assert list(ask("/health")["missing"]) == ["edges[batch=64]"]
    finally:
        service.kill()
        service.wait()
