"""A short plan's own ways to launch, directly and as a CUDA graph, against its launch through cuDNN."""

import contextlib

import pytest

import fe_tuner
from fe_tuner.candidates.forms.rules import all_forms
from fe_tuner.gpu.runtime.planner import Failure, GraphPlanner
from fe_tuner.gpu.system.device import open_device
from fe_tuner.plans.plan import GraphPlan
from fe_tuner.search.options import Restrictions

from . import oracle
from .oracle import torch

pytestmark = pytest.mark.gpu

GRAPHS = {
    "3x3": fe_tuner.conv((2, 64, 14, 14), (64, 64, 3, 3), padding=1, layout="nhwc"),
    "1x1": fe_tuner.conv((2, 256, 14, 14), (64, 256, 1, 1), layout="nhwc"),
    "nchw": fe_tuner.conv((2, 3, 32, 32), (64, 3, 7, 7), stride=2, padding=3),
    "strided dgrad": fe_tuner.conv_dgrad((2, 64, 28, 28), (128, 64, 3, 3), stride=2, padding=1, layout="nhwc"),
    "wgrad": fe_tuner.conv_wgrad((16, 256, 14, 14), (256, 256, 1, 1), layout="nhwc"),
    "attention": fe_tuner.sdpa((2, 4, 128, 64), causal=True, stats=True),
}


def plans_of(graph):
    """One for each of a few engines, and a form."""
    planner = GraphPlanner(graph, open_device(), Restrictions())
    programs = list({program.cudnn_step.engine: program for program in planner.listed()[11::-1]}.values())
    for form in all_forms(graph)[:1]:
        programs.append(form.program(False).with_plan(planner.catalog(form.inner).listed()[0]))
    for program in programs:
        with contextlib.suppress(Failure):
            yield GraphPlan(graph, program, planner.build(program), "heuristic", None, None)


def shifted(tensor, elements):
    memory = torch.empty(tensor.numel() + elements, dtype=tensor.dtype, device="cuda")
    return memory[elements:].as_strided(tensor.shape, tensor.stride()).copy_(tensor)


@pytest.mark.parametrize("name", GRAPHS)
def test_calls_on_ever_new_addresses_are_launched_directly_and_are_right(name):
    graph, direct, kept = GRAPHS[name], [], []
    for plan in plans_of(graph):
        for call in range(20):
            inputs = [shifted(tensor, 8 * (call + 1)) for tensor in oracle.random_inputs(graph, call)]
            out = [shifted(oracle.empty(tensor).fill_(float("nan")), 8 * call) for tensor in graph.outputs]
            plan(*inputs, out=out)
            kept += inputs + out
            assert call < 16 or oracle.error_of(graph, inputs, out) < 8, plan
        direct.append(plan._callers[0].launcher._direct is not None)
    assert sum(direct) > len(direct) / 2, direct


def test_direct_launches_follow_the_callers_stream():
    graph = GRAPHS["1x1"]
    plan, inputs, kept = fe_tuner.load(graph), oracle.random_inputs(graph), []
    for _ in range(20):
        kept.append(plan(*inputs))
    assert plan._callers[0].launcher._direct
    for stream in (torch.cuda.Stream(), torch.cuda.default_stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
            inputs[0].normal_()
            kept.append(plan(*inputs))
            assert oracle.error_of(graph, inputs, kept[-1]) < 8


@pytest.mark.parametrize("busy", [True, False])
@pytest.mark.parametrize("bound", [True, False])
def test_a_cuda_graph_is_launched_only_while_the_gpu_waits(busy, bound, monkeypatch):
    monkeypatch.setattr("fe_tuner.gpu.runtime.launcher._TRUSTED_S", 0.0)
    graph = GRAPHS["3x3"]
    plan, inputs, out = fe_tuner.load(graph), oracle.random_inputs(graph), oracle.empty(graph.outputs[0])
    call = plan.bind(*inputs, out=out) if bound else lambda: plan(*inputs, out=out)
    for _ in range(20):
        call()
    launcher, launches = call.__self__._launcher if bound else plan._callers[0].launcher, []
    [(own, _)] = launcher._graphs.values()
    launch = own.launch
    own.launch, own.saves_gpu_time = lambda stream: (launches.append(stream), launch(stream))[1], False
    out.fill_(float("nan"))
    torch.cuda.synchronize()
    if busy:
        torch.cuda._sleep(10**9)
    call()
    assert len(launches) == (0 if busy else 1) and oracle.error_of(graph, inputs, out) < 8
