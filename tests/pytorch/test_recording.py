"""What is recorded is what would run, and every other call is listed with its reason."""

import contextlib

import pytest
from support import run_python

import fe_tuner
from fe_tuner import conv
from fe_tuner.workload.reader import read_workloads

torch = pytest.importorskip("torch")

from backend_cases import CASES, IMAGE, Attending, Net, randomized  # noqa: E402
from by_definition import ByDefinition  # noqa: E402
from torch import nn  # noqa: E402
from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch_cases import BETWEEN_LAYERS, Calling  # noqa: E402

from fe_tuner.pytorch import accelerate, recording, trace  # noqa: E402
from fe_tuner.pytorch.compile import backend  # noqa: E402


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Conv2d(3, 8, 3), nn.Sequential(nn.Conv2d(8, 8, 1), nn.Conv2d(8, 3, 3))

    def decode(self, z):
        return self.decoder(z)


def test_any_entry_point_and_several_sizes_go_into_one_file(tmp_path):
    model = Autoencoder()
    with recording() as recorded, torch.no_grad():
        for size in (8, 12, 8):
            y = model.decode(torch.ones(1, 8, size, size))
        functional.conv1d(torch.ones(1, 2, 5), torch.ones(2, 2, 3))
    first, second = "Autoencoder.decoder.0", "Autoencoder.decoder.1"
    assert recorded.counts == {first: 2, second: 2, f"{first}/2": 1, f"{second}/2": 1, "call": 1}
    assert recorded.graphs[f"{second}/2"] == conv((1, 8, 12, 12), (3, 8, 3, 3), bias=True, dtype="float32")
    recorded.save(tmp_path / "w.yaml")
    assert {item.name: item.graph for item in read_workloads([tmp_path / "w.yaml"])} == recorded.graphs
    assert y.equal(model.decode(torch.ones(1, 8, 8, 8))) and functional.conv2d is torch.conv2d


def test_a_training_loop_is_recorded_with_its_gradients_and_still_trains():
    model = accelerate(Autoencoder().decoder)
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model[0].weight.clone()
    with recording() as recorded:
        for _ in range(3):
            model(torch.ones(2, 8, 6, 6)).sum().backward()
            optimizer.step()
    assert [graph.op for graph in recorded.graphs.values()] == [
        "conv",
        "conv_wgrad",
        "conv",
        "conv_dgrad",
        "conv_wgrad",
    ]
    assert set(recorded.counts.values()) == {3} and not model[0].weight.equal(before)


def test_an_error_ends_the_recording():
    with pytest.raises(ZeroDivisionError), recording() as recorded:
        raise ZeroDivisionError
    functional.conv1d(torch.ones(1, 2, 5), torch.ones(2, 2, 3))
    assert not recorded.graphs and functional.conv1d is torch.conv1d


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)

    def forward(self, x):
        y = (self.norm(self.conv(x)) + x).relu().flatten(2).mT.contiguous()[:, None].bfloat16()
        return functional.scaled_dot_product_attention(y, y, y)


@torch.no_grad()
def test_a_model_under_the_backend_records_its_fused_graphs_each_time(cache):
    model, x, options = Block().eval(), torch.randn(2, 8, 4, 4), {"constant_weights": True}
    (session := ByDefinition(constant_weights=True)).compile(model)(x)
    fast = torch.compile(model, backend=backend, options=options, dynamic=False)
    for calls in (2, 1):
        with recording() as recorded:
            outputs = [fast(x) for _ in range(calls)]
        attention, layer = recorded.graphs.values()
        assert [layer] == session.graphs and layer.arguments["residual"] and attention.q == (2, 1, 16, 8)
        assert list(recorded.counts.values()) == [calls, calls] and not recorded.skipped
        assert '"constant_weights": true' in repr(recorded)
        torch.testing.assert_close(outputs[0], model(x), atol=0.02, rtol=0.02)
    torch.testing.assert_close(fast(x), model(x), atol=0.02, rtol=0.02)  # by code of its own, which records nothing
    assert recorded.counts.total() == 2 and not cache.exists()


@torch.no_grad()
@pytest.mark.parametrize("method", [False, True])
def test_a_trace_for_the_backend_has_the_graphs_that_it_runs(method):
    model, x = randomized(Attending()), torch.randn(IMAGE)
    with torch.no_grad():
        (session := ByDefinition(constant_weights=True)).compile(model)(x)
    found = trace(model.forward if method else model, x, backend_options={"constant_weights": True})
    graphs = set(found.graphs.values())
    assert {graph for graph in graphs if graph.op != "sdpa"} == set(session.graphs) and len(graphs) == 4
    assert "constant_weights" in repr(found) and set(trace(model, x).graphs.values()).isdisjoint(session.graphs)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@torch.no_grad()
def test_a_trace_for_the_backend_has_its_slices_and_prologues(device):
    model, x = randomized(CASES["a dense block"].build()), torch.randn(IMAGE)
    (session := ByDefinition()).compile(model)(x)
    assert set(trace(model.to(device), x.to(device), backend_options={}).graphs.values()) == set(session.graphs)


@pytest.mark.parametrize("method", [lambda y: y.unflatten(1, (2, -1)), lambda y: y.permute(y.dim_order())])
@torch.no_grad()
def test_a_recording_breaks_no_graph_that_is_whole_outside_it(method):
    model = Net(lambda net, x: method(net.conv(x).relu()).sum(), conv=nn.Conv2d(8, 8, 3))
    with recording() as recorded:
        torch.compile(model, backend=backend, fullgraph=True)(torch.randn(IMAGE))
    assert [graph.arguments["activation"] for graph in recorded.graphs.values()] == ["relu"]


@torch.no_grad()
def test_a_norm_that_no_graph_can_express_may_be_flattened():
    def model(x, weight):
        return functional.group_norm(x, 2, weight).flatten(1).sin()

    x, weight = torch.randn(IMAGE).contiguous(memory_format=torch.channels_last), torch.randn(IMAGE[1])
    with recording():
        found = torch.compile(model, backend=backend)(x, weight)
    torch.testing.assert_close(found, model(x, weight))


def test_a_trace_for_the_backend_leaves_a_training_model_alone_and_checks_its_options():
    model, x = Attending(), torch.randn(IMAGE)
    assert "conv_wgrad" in {graph.op for graph in trace(model, x, backend_options={}).graphs.values()}
    assert model.norm.num_batches_tracked == 0
    for options, words in (({"serach": "deep"}, "search"), (True, "must be a dict")):
        with pytest.raises(fe_tuner.ArgumentError, match=words):
            trace(model, x, backend_options=options)


def test_a_recording_without_no_grad_has_the_graphs_that_would_run():
    model, x = randomized(Attending()), torch.randn(IMAGE)
    with recording() as found:
        assert torch.compile(model, backend=backend)(x).requires_grad
    assert set(found.graphs.values()) == set(trace(model, x, backend_options={}).graphs.values())


def test_the_backends_symbolic_sizes_are_recorded_as_they_would_run():
    fast = torch.compile(Block().eval(), backend=backend)
    with recording() as recorded:
        for batch in (2, 3, 4):
            fast(torch.randn(batch, 8, 4, 4))
    assert [graph.inputs[0].shape[0] for graph in recorded.graphs.values() if graph.op == "conv"] == [2, 3, 4]
    assert [graph.q[0] for graph in recorded.graphs.values() if graph.op == "sdpa"] == [2, 3, 4]
    assert not recorded.skipped


@pytest.mark.parametrize("compiler", [backend, "aot_eager", "eager"])
def test_compiled_training_records_what_a_trace_does(compiler):
    model, x = Block(), torch.randn(2, 8, 4, 4)
    with recording() as recorded:
        torch.compile(model, backend=compiler)(x).sum().backward()
    traced = trace(model, x, backend_options={} if compiler is backend else None)
    assert list(recorded.graphs.values()) == list(traced.graphs.values()) and model.conv.weight.grad.any()
    assert ("batch_norm_backward" in {graph.op for graph in recorded.graphs.values()}) == (compiler is backend)
    assert set(recorded.counts.values()) == {1}


X, W, Q = torch.ones(1, 2, 6, 6), torch.ones(2, 2, 3, 3, requires_grad=True), torch.ones(1, 2, 8, 8).bfloat16()
LEFT_ALONE = {
    "linear": (lambda: functional.linear(X, X[0, 0]), "leaves linear layers"),
    "torch.conv2d": (lambda: torch.conv2d(X, W), "only torch.nn.functional's"),
    "torch.convolution": (lambda: torch.convolution(X, W, None, [1], [0], [1], False, [0], 1), "only torch.nn"),
    "an operator": (lambda: torch.ops.aten.conv2d.default(X, W), "exported"),
    "dropout": (lambda: functional.scaled_dot_product_attention(Q, Q, Q, dropout_p=0.1), "dropout"),
    "checkpoint": (lambda: checkpoint(functional.conv2d, X, W, use_reentrant=False), "checkpoint"),
    "vmap": (lambda: torch.vmap(functional.conv2d, (0, None))(X[None], W), "transform"),
    "no cuDNN": (lambda: torch.backends.cudnn.flags(enabled=False)(functional.conv2d)(X, W), "switched off"),
    "a subclass": (lambda: functional.conv2d(X.as_subclass(type("Image", (torch.Tensor,), {})), W), "subclass"),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_a_call_that_accelerate_leaves_alone_is_listed_and_has_no_graph(name):
    call, reason = LEFT_ALONE[name]
    traced = trace(Calling(call))
    [skipped] = traced.skipped
    assert not traced.graphs and skipped.module == "Calling" and reason in skipped.reason


def test_exported_and_scripted_parts_are_listed():
    exported = torch.export.export(Block().eval(), (x := torch.randn(2, 8, 4, 4),)).module()
    assert [each.function for each in trace(exported, x).skipped] == ["conv2d", "scaled_dot_product_attention"]
    [skipped] = trace(nn.Sequential(torch.jit.trace(nn.Conv2d(8, 8, 1), x)), x).skipped
    assert skipped.module == "0" and "TorchScript" in skipped.reason


@pytest.mark.parametrize("obstacle", [None, "training", "autocast", "switch"])
def test_multihead_attention_is_recorded_where_its_fast_path_would_not_hide_it(obstacle, request):
    layer = nn.TransformerEncoderLayer(32, 2, dropout=0.0, batch_first=True).bfloat16().train(obstacle == "training")
    request.addfinalizer(lambda: torch.backends.mha.set_fastpath_enabled(True))
    torch.backends.mha.set_fastpath_enabled(obstacle != "switch")
    with torch.autocast("cpu") if obstacle == "autocast" else contextlib.nullcontext():
        traced = trace(layer, torch.zeros(3, 5, 32).bfloat16())
    assert {graph.q for graph in traced.graphs.values()} == ({(3, 2, 5, 16)} if obstacle else set())
    assert any("fast path" in skipped.reason for skipped in traced.skipped) == (obstacle is None)


@pytest.mark.parametrize("name", BETWEEN_LAYERS)
def test_layouts_on_the_cpu_are_those_that_pytorch_declares_for_a_gpu(name):
    x = torch.zeros(2, 8, 8, 16).permute(0, 3, 1, 2)
    with FakeTensorMode():
        on_a_gpu = BETWEEN_LAYERS[name](torch.empty_strided(x.shape, x.stride(), device="cuda"))
    with recording():
        assert BETWEEN_LAYERS[name](x).stride() == on_a_gpu.stride()


def test_a_convolution_after_a_group_norm_is_channels_first():
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3)).eval()
    x = torch.zeros(2, 9, 9, 8).permute(0, 3, 1, 2)
    assert [graph.layout for graph in trace(model, x).graphs.values()] == ["nhwc", "nchw"]


def test_a_first_compilation_inside_a_recording_spoils_no_later_one():
    code = """
        import torch
        from by_definition import ByDefinition
        from fe_tuner.pytorch import recording
        from fe_tuner.pytorch.compile import backend
        from pytorch.test_recording import Block
        model, x, session = Block().eval(), torch.randn(2, 8, 4, 4), ByDefinition()
        with torch.no_grad():
            with recording() as recorded:
                torch.compile(model, backend=backend, fullgraph=True)(x)
            session.compile(model, fullgraph=True)(x)
        print(len(recorded.graphs), session.calls)
    """
    assert run_python(code).split() == ["2", "1"]


def test_a_checkpoints_second_run_leaves_no_code_that_needs_the_recording():
    part = torch.compile(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), backend=backend)

    def gradient():
        checkpoint(part, x := torch.ones(2, 4, requires_grad=True), use_reentrant=True).sum().backward()
        return x.grad

    with recording():
        inside = gradient()
    torch.testing.assert_close(gradient(), inside)
