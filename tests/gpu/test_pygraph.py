"""The user's own cudnn.pygraph."""

import pygraphs
import pytest
from support import run_python

import fe_tuner
from fe_tuner.gpu.system import loader

from . import oracle
from .oracle import torch

pytestmark = pytest.mark.gpu


def arrays_for(tensors):
    return {
        name: torch.empty_strided(tensor.get_dim(), tensor.get_stride(), dtype=torch.half, device="cuda").normal_()
        for name, tensor in tensors.items()
    }


def assert_runs_rightly(graph, tensors, plan):
    """Through the graph's own execute, and through the plan."""
    a = arrays_for(tensors)
    convolved = oracle.convolution({"padding": [1, 1]}, a["x"].double(), a["w"].double())
    wanted = torch.nn.functional.leaky_relu(convolved + a["r"], 0.1)
    pack = {tensors[name]: array for name, array in a.items()}
    assert graph.get_workspace_size() == plan.workspace_bytes
    graph.execute(pack, torch.empty(graph.get_workspace_size(), dtype=torch.uint8, device="cuda"))
    assert oracle.roundings(a["y"], wanted, "float16") < 8
    a["y"].zero_()
    plan(pack)
    assert oracle.roundings(a["y"], wanted, "float16") < 8


def test_another_process_with_another_order_gets_a_hit():
    graph, tensors = pygraphs.conv_plus_residual("xwr")
    plan = fe_tuner.tune(graph, limit=3)
    assert (plan.source, plan.check) == ("tuned", "agreement")
    assert_runs_rightly(graph, tensors, plan)
    plan(plan.example_inputs())
    with pytest.raises(fe_tuner.ArgumentError, match="no array for w of xwr"):
        plan({tensors[name]: array for name, array in arrays_for(tensors).items() if name != "w"})
    printed = run_python(
        """
        import fe_tuner, pygraphs
        from gpu.test_pygraph import assert_runs_rightly
        for built in (False, True):
            graph, tensors = pygraphs.conv_plus_residual("rwx")
            if built:
                graph.build()
            plan = fe_tuner.load(graph, on_miss="error")
            assert_runs_rightly(graph, tensors, plan)
            print(plan.source, str(plan).splitlines()[1])
        """
    )
    assert printed.splitlines() == [f"cache {str(plan).splitlines()[1]}"] * 2
    with pytest.raises(fe_tuner.CacheMiss):
        fe_tuner.load(pygraphs.conv_plus_residual(slope=0.2)[0], on_miss="error")


def test_the_graphs_filters_are_honoured_and_ours_are_not_keyed():
    graph, tensors = pygraphs.conv_plus_residual()
    winner = fe_tuner.tune(graph, limit=1, deterministic=True)
    assert fe_tuner.tune(graph, limit=1, deterministic=True).source == "cache"
    assert fe_tuner.load(pygraphs.conv_plus_residual()[0], on_miss="error").source == "cache"
    engine = int(winner.trials[-1].candidate.split()[1])
    graph, tensors = pygraphs.conv_plus_residual()
    graph.deselect_engines([f"eng{engine}_"])
    plan = fe_tuner.tune(graph, limit=1)
    assert plan.source == "tuned" and f"engine {engine} " not in str(plan)
    assert_runs_rightly(graph, tensors, plan)


def test_integer_inputs_must_be_given():
    graph, tensors = pygraphs.attention(lengths=True)
    with pytest.raises(fe_tuner.ArgumentError, match="must give seq_len_kv, seq_len_q"):
        fe_tuner.tune(graph)
    lengths = torch.tensor([128, 100], dtype=torch.int32, device="cuda")
    plan = fe_tuner.tune(graph, inputs={tensors["seq_len_q"]: lengths, "seq_len_kv": lengths})
    a = arrays_for({name: tensors[name] for name in "qkvo"})
    plan({tensors[name]: array for name, array in a.items()} | {"seq_len_q": lengths, "seq_len_kv": lengths})
    wanted, _ = oracle.attention({}, *(a[name][1:, :, :100].double() for name in "qkv"))
    assert oracle.roundings(a["o"][1:, :, :100], wanted, "float16") < 8


def test_a_graph_with_a_callback_is_tuned_and_not_stored(cache, caplog):
    graph, _ = pygraphs.attention(score_mod=lambda graph, scores: graph.tanh(scores))
    assert fe_tuner.tune(graph, limit=1).source == "tuned"
    assert "cannot be keyed" in caplog.text and not list(cache.rglob("*.entry"))


def test_to_cudnn_gives_a_graph_that_runs():
    cudnn, graph = loader.frontend(), fe_tuner.conv((2, 8, 9, 9), (8, 8, 3, 3))
    handle = cudnn.create_handle()
    pygraph = graph.to_cudnn(handle)
    assert fe_tuner.tune(pygraph, limit=2).check == "agreement"
    (x, w), y = oracle.random_inputs(graph), oracle.empty(graph.outputs[0])
    workspace = torch.empty(pygraph.get_workspace_size(), dtype=torch.uint8, device="cuda")
    pygraph.execute({"x": x, "w": w, "y": y}, workspace, handle)
    assert oracle.error_of(graph, [x, w], y) < 8
