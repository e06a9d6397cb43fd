"""The backend keeps a program's meaning, and follows PyTorch's switches and habits."""

from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

from backend_cases import CASES, IMAGE, Net, assert_has_layers, assert_like_eager, conv, randomized  # noqa: E402
from by_definition import ByDefinition  # noqa: E402
from entries import PLATFORM, entry, stored  # noqa: E402
from torch import nn  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import fe_tuner.pytorch  # noqa: E402
from fe_tuner.cache import open_store  # noqa: E402
from fe_tuner.cache.entry import Comparison  # noqa: E402
from fe_tuner.pytorch.choose import Chooser  # noqa: E402
from fe_tuner.pytorch.compile import backend  # noqa: E402
from fe_tuner.pytorch.compile.nodes import is_layer  # noqa: E402
from fe_tuner.pytorch.compile.options import session_for  # noqa: E402
from fe_tuner.pytorch.eager import compiled  # noqa: E402
from fe_tuner.pytorch.switches import restricted  # noqa: E402
from fe_tuner.search.options import Options  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def upsampled(net, x):
    return net.conv(x + F.interpolate(x[..., ::2, ::2], scale_factor=2))


def with_duals(net, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(upsampled(net, forward_ad.make_dual(x, x.cos()))).tangent


@pytest.mark.parametrize(
    "forward",
    [
        lambda net, x: torch.func.jvp(lambda x: upsampled(net, x), (x,), (x.cos(),))[1],
        lambda net, x: torch.func.vmap(lambda x: upsampled(net, x))(torch.stack([x, x.cos()])),
        lambda net, x: torch.func.grad(lambda x: upsampled(net, x).square().sum())(x),
        with_duals,
    ],
)
def test_transforms_pass_through_upsampling(forward, without_inductor):
    model, x = Net(forward, conv=conv()), torch.randn(2, 8, 6, 6)
    torch.testing.assert_close(ByDefinition().compile(model, fullgraph=True)(x), model(x), atol=1e-3, rtol=1e-3)


def test_a_symbolic_number_keeps_its_alpha(without_inductor):
    model, x = Net(lambda net, x: net.conv(x).sub(net.step, alpha=3), conv=conv(), step=0.5), torch.randn(IMAGE)
    fast = ByDefinition().compile(model, dynamic=True)
    for model.step in (0.5, -2.0):
        assert_like_eager(fast, model, x)


def test_integers_times_their_sigmoid_are_no_silu():
    model = Net(lambda net, x, n: net.conv(x) + n * n.sigmoid(), conv=conv())
    assert_like_eager(ByDefinition().compile(model), model, torch.randn(IMAGE), torch.arange(-3, 4))


def test_a_later_size_that_no_graph_can_express_runs_on_pytorch(without_inductor, monkeypatch):
    model = nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU())
    fast = (session := ByDefinition()).compile(model, dynamic=True)
    assert_like_eager(fast, model, torch.randn(IMAGE))
    monkeypatch.setattr("fe_tuner.ops.tensor.MOST_ELEMENTS", 2000)
    assert_like_eager(fast, model, torch.randn(3, 8, 20, 7))
    assert session.calls == 1 and "over the limit" in fe_tuner.pytorch.summary(model)[-1].reason


def test_fallback_random_gives_eagers_random_numbers():
    model, x = (
        Net(lambda net, x: F.dropout(net.conv(x), 0.5) + torch.randn_like(x), conv=conv(8, 8)),
        torch.randn(IMAGE),
    )
    results, session = [], ByDefinition()
    for side in (session.compile(model, options={"fallback_random": True}), model):
        torch.manual_seed(0)
        results.append(side(x))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert session.calls == 1


def test_fallback_random_takes_slices_and_expanded_tensors(without_inductor):
    def forward(net, x):
        y = net.conv(x)
        return torch.poisson(y.exp()[:, 2:3]) + torch.poisson(y[:1].exp().expand_as(y))

    model, x, results = Net(forward, conv=conv(8, 8)), torch.randn(IMAGE), []
    for side in (ByDefinition().compile(model, options={"fallback_random": True}), model):
        torch.manual_seed(0)
        results.append(side(x))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("trains", [False, True])
def test_cudnn_may_be_switched_off_after_compiling(trains):
    model, session = randomized(CASES["diffusion block"].build()), ByDefinition()
    fast, inputs, counts = session.compile(model), (torch.randn(IMAGE), torch.randn(2, 5)), []
    for enabled in (True, False, True):
        with torch.set_grad_enabled(trains), torch.backends.cudnn.flags(enabled=enabled, allow_tf32=True):
            assert_like_eager(fast, model, *inputs)
        counts.append(session.calls + session.passes)
    assert 0 < counts[0] == counts[1] < counts[2]


def test_nvidias_override_forbids_tf32(monkeypatch):
    graphs = [fe_tuner.conv(IMAGE, (8, 8, 3, 3), dtype="float32"), fe_tuner.matmul((8, 8), (8, 8), dtype="float32")]
    for setting, allowed in (("1", True), ("0", False)):
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", setting)
        assert {restricted(Options(), graph).tf32 for graph in graphs} == {allowed}


def test_a_layer_keeps_its_stream_and_takes_in_nothing_from_another(without_inductor):
    class Watching(ByDefinition):
        def compile_rest(self, module, inputs, **settings):
            nodes.extend(node for node in module.graph.nodes if node.op == "call_function")
            return super().compile_rest(module, inputs, **settings)

    def forward(net, x):
        with torch.fx.traceback.annotate({"stream": 1}):
            y = net.norm(net.first(x)).relu()
        with torch.fx.traceback.annotate({"stream": 2}):
            y = net.second(F.pad(y, (1, 0)))
        with torch.fx.traceback.annotate({"stream": 3}):
            y = F.pad(y.relu(), (1, 0))
        return net.third(y)

    if not hasattr(torch.fx.traceback, "annotate"):
        pytest.skip("this PyTorch has no annotations")
    model, nodes = Net(forward, first=conv(), norm=nn.BatchNorm2d(16), second=conv(16, 8), third=conv()), []
    assert_like_eager((session := Watching()).compile(randomized(model)), model, torch.randn(IMAGE))
    streams = [node.meta.get("custom", {}).get("stream") for node in nodes]
    assert [stream for node, stream in zip(nodes, streams) if is_layer(node)] == [1, 2, None]
    assert None not in streams[:-2]  # what folds the weights too
    wanted = [{"activation": "relu"}, {"activation": None, "padding": [1, [2, 1]]}, {"padding": [1, 1]}]
    assert_has_layers(session.graphs, [("conv", each) for each in wanted])


@pytest.mark.parametrize("constant", [False, True])
def test_attention_on_a_plan_is_no_fused_layer_and_moves_no_norm_to_channels_last(constant):
    def forward(net, x):
        y = F.silu(net.norm(x))
        return F.scaled_dot_product_attention(y, y, y, net.bias.expand(2, 8, 16, 16))

    model = Net(forward, norm=nn.GroupNorm(2, 8), bias=nn.Parameter(torch.randn(16, 16))).half()
    session = ByDefinition(constant)
    assert_like_eager(session.compile(model), model, torch.randn(2, 8, 16, 16).half(), atol=1e-2, rtol=1e-2)
    assert_has_layers(session.graphs, [("group_norm", {"layout": "nchw"})])
    assert session.passes == 1


@pytest.mark.parametrize("constant", [False, True])
def test_weights_are_recognised_in_ddps_buckets(constant, process_group, without_inductor):
    class Counting(ByDefinition):
        def __call__(self, module, inputs):
            parts.append(module)
            return super().__call__(module, inputs)

    blocks = (nn.Sequential(conv(64, 64, 5), nn.BatchNorm2d(64), nn.ReLU()) for _ in range(6))
    model, parts = randomized(Net(lambda net, x: net.blocks(x), blocks=nn.Sequential(*blocks))), []
    with torch.enable_grad():
        wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    fast = (session := Counting(constant)).compile(wrapped)
    assert_like_eager(fast, model, torch.randn(2, 64, 5, 5), atol=1e-3, rtol=1e-3)
    assert len(parts) > 1 and len(session.graphs) == 6
    # A bucket may end between a convolution and its norm.
    assert sum("activation" in graph.arguments for graph in session.graphs) >= 7 - len(parts) > 0
    assert fe_tuner.pytorch.summary(model) == fe_tuner.pytorch.summary(fast) != ()


def test_both_passes_of_a_reentrant_checkpoint_run_alike():
    model, session = randomized(CASES["bottleneck"].build()), ByDefinition(constant_weights=True)
    fast, x, results = session.compile(model), torch.randn(IMAGE, requires_grad=True), []
    with torch.enable_grad():
        checkpoint(lambda x: results.append(fast(x)) or results[-1], x, use_reentrant=True).sum().backward()
    torch.testing.assert_close(*results)
    model.first.weight.data.neg_()  # which a folded copy would miss
    with torch.enable_grad():
        torch.testing.assert_close(checkpoint(fast, x, use_reentrant=True), model(x))
    assert session.calls == 3 * 5


@pytest.mark.parametrize("constant", [False, True])
def test_a_model_on_the_meta_device_is_recorded_as_on_the_cpu(constant):
    traces = []
    for device in ("cpu", "meta"):
        torch.compiler.reset()
        model = nn.Sequential(CASES["bottleneck"].build(), nn.Upsample(scale_factor=2), conv(24, 8)).eval().to(device)
        fast = torch.compile(model.half(), backend=backend, options={"constant_weights": constant})
        with fe_tuner.pytorch.recording() as trace:
            assert fast(torch.zeros(IMAGE, device=device).half()).shape == (2, 8, 18, 14)
        traces.append(repr(trace))
    assert traces[0] == traces[1] and len(trace.graphs) == 4


def _attends_under_autocast(net, x):
    with torch.autocast("cpu", torch.bfloat16):
        y = net.block(x)
        y = net.last(y + torch.arange(y.shape[-1], device=y.device, dtype=y.dtype))
        rows = net.mlp(y.flatten(2).transpose(1, 2).contiguous())
        return F.scaled_dot_product_attention(*[rows[:, None]] * 3)


@pytest.mark.parametrize("mode", ["training", "inference", "sizes that vary", "the model's own autocast"])
def test_the_meta_device_follows_autocast_in_a_recording(mode):
    traces = []
    for device in ("cpu", "meta"):
        torch.compiler.reset()
        mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
        model = Net(_attends_under_autocast, block=CASES["bottleneck"].build(), last=conv(24, 16), mlp=mlp)
        fast = torch.compile(model.train(mode == "training").to(device), backend=backend)
        with (
            fe_tuner.pytorch.recording() as trace,
            torch.set_grad_enabled(mode == "training"),
            torch.autocast("cpu", torch.bfloat16, enabled=mode != "the model's own autocast"),
        ):
            for batch in (2, 3, 4) if mode == "sizes that vary" else (2,):
                assert fast(torch.zeros(batch, *IMAGE[1:], device=device)).device.type == device
        traces.append(repr(trace))
    assert traces[0] == traces[1] and len(trace.graphs) >= 5 and "matmul" in traces[1]
    assert {graph.dtype for graph in trace.graphs.values()} == {"bfloat16"}


def _reshapes_a_padded_buffer(convolve, x, weight):
    """Inductor pads the buffer of `y` to decide how to view it, and then lays it out with no padding."""
    y = torch.ops._inductor_test.realize(x.view(3, 3, 1, 440).sin()).view(3, 3, 22, 20)
    return convolve((y * 2).contiguous(memory_format=torch.channels_last), weight)


@pytest.mark.parametrize("way", ["the backend", "the backend, with no pattern matcher", "accelerate"])
def test_inductor_pads_no_strides_beside_a_plan(way):
    import torch._inductor.test_operators
    from torch._inductor import metrics

    session, x, weight = ByDefinition(), torch.randn(3, 3, 22, 20), torch.randn(3, 3, 1, 1)

    def routed(x, weight):
        return compiled.call(session.router.name, "conv2d", x, weight)

    fast = (torch.compile if way == "accelerate" else session.compile)(_reshapes_a_padded_buffer)
    settings = {"disable_padding_cpu": False, "fx_graph_cache": False, "pattern_matcher": "matcher" not in way}
    metrics.reset()
    with torch._inductor.config.patch(settings):
        found = fast(routed if way == "accelerate" else F.conv2d, x, weight)
    torch.testing.assert_close(found, F.conv2d(x.sin() * 2, weight))
    assert session.calls + session.passes == 1 and not metrics.num_comprehensive_padding


def test_a_slice_of_a_layers_result_has_eagers_strides_at_every_size():
    model = Net(lambda net, x: net.conv(x)[:, 1:], conv=conv(2, 2, groups=2))
    compiled = (session := ByDefinition()).compile(model, dynamic=True)
    for shape in [(1, 2, 22, 7), (2, 2, 25, 10), (3, 2, 28, 13)]:
        assert_like_eager(compiled, model, torch.randn(shape))
    assert session.calls == 3


def test_a_later_size_waits_for_no_search_unless_the_options_ask_for_one():
    def on_miss(**options):
        session, _ = session_for(options, None)
        return session.chooser._on_miss, session._at_run_time._on_miss

    assert on_miss() == ("tune", "nearest")
    assert on_miss(on_miss="tune") == on_miss(search="deep") == ("tune", "tune")
    assert on_miss(on_miss="pytorch") == ("pytorch", "pytorch")


@pytest.mark.parametrize(("peer_us", "calls"), [(20.0, 2), (5.0, 1)])
def test_an_untuned_size_takes_no_plan_from_a_tuned_one(peer_us, calls, cache, monkeypatch):
    monkeypatch.setattr("fe_tuner.pytorch.choose.open_device", lambda ordinal: SimpleNamespace(platform=PLATFORM))
    tuned, model = torch.randn(2, 8, 6, 6), nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU())
    chooser = Chooser(Options(), open_store(cache), "pytorch")
    compiled = (session := ByDefinition(wins=lambda graph: graph.inputs[0].shape[0] == 2, chooser=chooser)).compile(
        model
    )
    compiled(tuned)
    stored(cache, entry(session.graphs[0], comparisons=(Comparison("PyTorch", 10.0, peer_us),)))
    for x in (torch.randn(3, 8, 6, 6), tuned):  # Dynamo compiles the first for any batch, and then uses that for both
        assert_like_eager(compiled, model, x)
    assert session.calls == calls
