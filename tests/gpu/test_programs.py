"""From a recording to a bundle, and `benchmark`, on a real GPU."""

import copy
import importlib.util
import subprocess
import sys

import pytest
from support import ROOT, command

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch_cases import BETWEEN_LAYERS  # noqa: E402

from benchmarks.pytorch import zoo  # noqa: E402
from fe_tuner.pytorch import accelerate, benchmark, recording, summary, trace  # noqa: E402
from fe_tuner.pytorch.compile import backend  # noqa: E402
from fe_tuner.workload.reader import read_workloads  # noqa: E402

pytestmark = pytest.mark.gpu


def needs(*libraries):
    return pytest.mark.skipif(not all(map(importlib.util.find_spec, libraries)), reason=f"needs {', '.join(libraries)}")


@pytest.mark.parametrize(
    "program",
    [
        pytest.param("detector", marks=needs("torchvision")),
        pytest.param("diffusion", marks=needs("diffusers")),
        pytest.param("generate", marks=needs("transformers")),
    ],
)
def test_an_example_is_served_from_its_bundle_with_no_miss(program, tmp_path):
    example = [sys.executable, ROOT / "examples/programs.py", program]
    workload, bundle = tmp_path / "w.yaml", tmp_path / "plans.zip"
    subprocess.run([*example, "--record", workload], check=True)
    command("tune", workload, "--limit", 2)
    assert "no plan" not in command("cache", "export", bundle, "--workload", workload).stderr
    served = subprocess.run([*example, "--serve", bundle], capture_output=True, text=True)
    assert served.returncode == 0 and "the plan takes" in served.stdout, served.stderr[-3000:]
    assert "nanobind" not in served.stderr


@needs("diffusers", "peft")
def test_the_pipelines_example_swaps_loras_with_no_compilation(tmp_path):
    example = [sys.executable, ROOT / "examples/lora_pipeline.py"]
    subprocess.run([*example, "save", tmp_path], check=True)
    served = subprocess.run([*example, "serve", tmp_path], capture_output=True, text=True)
    assert served.returncode == 0 and "compil" not in served.stderr, served.stderr[-3000:]
    assert [float(line.split()[-3]) < 0.05 for line in served.stdout.splitlines()] == [True] * 3


@needs("torchvision", "timm", "transformers")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", zoo.MODELS)
def test_a_trace_with_no_gpu_has_the_graphs_that_the_gpu_asks_for(name, training, tmp_path):
    job = zoo.Job(name, training, 2)
    model, x = job.make()
    with job.autocast("cpu"):
        traced = trace(copy.deepcopy(model).to("meta"), x.to("meta"))
    with job.autocast(), torch.set_grad_enabled(training):
        accelerate(model, record_misses=tmp_path / "asked.yaml")(x)
    assert {item.graph for item in read_workloads([tmp_path / "asked.yaml"])} == set(traced.graphs.values())


@pytest.mark.parametrize("name", BETWEEN_LAYERS)
def test_a_recording_on_the_cpu_has_the_gpus_layouts(name):
    x = torch.zeros(2, 8, 8, 16).permute(0, 3, 1, 2)
    wanted = BETWEEN_LAYERS[name](x.cuda()).stride()
    with recording():
        assert BETWEEN_LAYERS[name](x).stride() == wanted


def network():
    layers = (nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 128, 1), nn.SiLU())
    return nn.Sequential(*layers).cuda().half().eval(), torch.randn(8, 64, 56, 56).cuda().half()


@torch.no_grad()
def test_the_deployment_page_closes_its_loop_for_a_model(tmp_path, cache):
    (model, x), options = network(), {"constant_weights": True}
    fast = torch.compile(model, backend=backend, options=options)
    with recording() as recorded:
        fast(x)
    recorded.save(tmp_path / "model.yaml")
    command("tune", tmp_path / "model.yaml")
    fast(x)
    command("cache", "export", tmp_path / "plans.zip")
    served = torch.compile(
        model, backend=backend, options=options | {"cache": tmp_path / "plans.zip", "on_miss": "error"}
    )
    torch.testing.assert_close(served(x), model(x), atol=0.02, rtol=0.02)
    assert any(row.runs_on == "plan" for row in summary(model))


@pytest.mark.parametrize("training", [False, True])
def test_benchmark_checks_and_times_every_side(training):
    model, x = network()
    verdict = benchmark(model.train(training), x)
    assert verdict.outputs_agree and verdict.in_cuda_graph, verdict
    assert min(*verdict.called, *verdict.in_cuda_graph) > 0 and 0 <= verdict.untouched <= 1
    assert verdict.layers and torch.cuda.get_device_name() in str(verdict)
