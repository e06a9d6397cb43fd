"""`benchmark` with no GPU: its contest on the CPU, its check of outputs, and its conclusions."""

import copy
import math
import re
import shutil
from dataclasses import replace

import pytest

import fe_tuner

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from fe_tuner.pytorch import benchmark, benchmarking  # noqa: E402
from fe_tuner.pytorch.benchmarking.verdict import LayerGain, Times, Verdict  # noqa: E402
from fe_tuner.pytorch.models import model_of  # noqa: E402


def test_a_model_on_the_cpu_is_refused_at_once():
    with pytest.raises(fe_tuner.ArgumentError, match="must be on an NVIDIA GPU"):
        benchmark(nn.Conv2d(2, 2, 3), torch.zeros(1, 2, 4, 4))


@pytest.mark.parametrize(
    ("options", "message"), [({"serach": "deep"}, "search"), ({"mode": "reduce-overhead"}, "mode")]
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(fe_tuner.ArgumentError, match=message):
        benchmarking.contest(model_of(nn.Conv2d(2, 2, 3)), (torch.zeros(1, 2, 4, 4),), options)


@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
@pytest.mark.parametrize("training", [False, True])
def test_a_contest_leaves_the_model_and_pytorch_as_they_were(training):
    torch.compiler.reset()
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)).train(training)
    x = torch.randn(2, 8, 6, 6)
    before, random = copy.deepcopy((model.state_dict(), x)), torch.get_rng_state()
    verdict = benchmarking.contest(model_of(torch.compile(model)), (x,), {"constant_weights": not training})
    torch.testing.assert_close((model.state_dict(), x), before, atol=0, rtol=0)
    assert torch.get_rng_state().equal(random) and not torch.backends.cudnn.benchmark and model[1].weight.grad is None
    assert verdict.outputs_agree and max(verdict.errors.values()) < 1e-5 and min(verdict.called) > 0
    assert ("forward and backward" if training else "freezing") in verdict.setting
    assert verdict.setting.startswith("Sequential")
    assert verdict.code is None and "There is no gain" in str(verdict)


class Codec(nn.Conv2d):
    def decode(self, z, *, scale, **others):
        return {"posterior": Posterior(self(z) * scale + others["shift"])}


class Posterior:
    def __init__(self, mean):
        self.mean = mean


@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
def test_a_method_takes_its_keywords_beside_the_options_and_its_structured_outputs_are_compared():
    model, z = nn.utils.weight_norm(Codec(8, 8, 3)).eval(), torch.randn(2, 8, 6, 6)
    keywords = {"scale": 2, "limit": 3, "shift": torch.ones(1)}
    verdict = benchmarking.contest(model_of(model.decode), (z,), keywords)
    assert verdict.options == {"limit": 3} and verdict.setting.startswith("Codec.decode") and verdict.outputs_agree
    with pytest.raises(fe_tuner.ArgumentError, match="constant_weights"):
        benchmarking.contest(model_of(model.decode), (z,), keywords | {"constant_weight": True})


WANTED = {"y": torch.tensor([1.0, 2.0, -math.inf]), "more": [torch.tensor([3])]}


@pytest.mark.parametrize(
    ("y", "more", "agree"),
    [
        ([1.001, 2.0, -math.inf], [3], True),
        ([1.1, 2.0, -math.inf], [3], False),
        ([math.nan, 2.0, -math.inf], [3], False),
        ([1.0, 2.0, 0.0], [3], False),
        ([1.0, 2.0, -math.inf], [4], False),
        ([1.0, 2.0, -math.inf], [3, 3], False),
    ],
)
def test_every_output_is_compared(y, more, agree):
    ours = {"y": torch.tensor(y), "more": [torch.tensor(more)]}
    assert benchmarking._compare(lambda: WANTED, lambda: WANTED, lambda: ours)[1] is agree


def test_random_outputs_are_not_compared():
    assert benchmarking._compare(*[lambda: torch.rand(3)] * 3) == (None, None)


def verdict(called, in_graph, agree=True, error=0.002):
    times = [each and Times(*each, each[1] / each[2], error) for each in (called, in_graph)]
    layers = (LayerGain("conv(a)", 3, 400.0, 200.0), LayerGain("conv(b)", 1, 99.0, 100.0))
    errors = {"torch.compile": 1e-3, "fe_tuner": 2e-3}
    return Verdict("Net", {"search": "deep"}, *times, errors, agree, layers, "it waits for the GPU")


def test_a_gain_comes_with_its_layers_and_its_line_of_code():
    found = verdict((3.0, 2.0, 1.05), (2.9, 1.9, 1.0))
    assert found.code == """model = torch.compile(model, backend="fe_tuner", options={'search': 'deep'})"""
    assert replace(found, method="decode").code.startswith("model.decode = torch.compile(model.decode, ")
    assert found.untouched == pytest.approx(0.3) and not found.host_bound
    text = str(found)
    assert "1.90x" in text and "About 30%" in text and "conv(a)" in text and "conv(b)" not in text
    assert "varied" not in text and text.endswith(f"Use: {found.code}")


def test_reduce_overhead_has_a_column_and_the_memory_a_row():
    peaks = {"eager": 1e8, "torch.compile": 2e8, "fe_tuner": 4e8, "reduce-overhead": 3e8}
    lines = str(replace(verdict((3.0, 2.0, 1.0), None), reduce_overhead_ms=1.5, peak_bytes=peaks)).splitlines()
    assert lines[2].split() == ["eager", "torch.compile", "reduce-overhead", "fe_tuner", "gain"]
    assert lines[3].split()[2:] == ["3.000", "2.000", "1.500", "1.000", "2.00x"]
    assert lines[5].split()[3:] == ["100", "200", "300", "400"]


@pytest.mark.parametrize(
    ("found", "words", "has_code"),
    [
        (verdict((3.0, 2.0, 2.0), (2.9, 1.9, 1.0)), "The host is the bottleneck.*no gain", False),
        (replace(verdict((3.0, 2.0, 1.0), None), layers=()), "no gain", False),
        (replace(verdict((3.0, 2.0, 1.0), None), layers=(), is_replayed=True), "Use: ", True),
        (verdict((1.0, 2.0, 1.0), None), "cannot run in a CUDA graph: it waits.*no gain", False),
        (verdict((3.0, 2.0, 1.0), None, error=0.04), "may be off by about 8%", True),
        (verdict((3.0, 2.0, 1.0), None, agree=False), "THE OUTPUTS DISAGREE", False),
    ],
)
def test_what_stands_in_the_way_is_said(found, words, has_code):
    assert re.search(words, str(found), re.DOTALL) and bool(found.code) == has_code
