"""The rewrite of both passes, with each graph's definition in the place of its plan."""

import copy
from random import Random

import pytest

torch = pytest.importorskip("torch")

from backend_cases import Net, conv  # noqa: E402
from by_definition import ByDefinition  # noqa: E402
from gpu import oracle  # noqa: E402
from model_checks import Side, faults_of, own_faults  # noqa: E402
from random_models import draw  # noqa: E402
from torch import nn  # noqa: E402
from torch._dynamo.utils import counters  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from training_cases import CASES, WITH_SUMS, Case, has_layers, normed  # noqa: E402

from fe_tuner.pytorch import summary  # noqa: E402
from fe_tuner.pytorch.compile.rehearsal import interpreted  # noqa: E402
from fe_tuner.pytorch.op import Layer, by_pytorch  # noqa: E402
from fe_tuner.pytorch.tensors import copied  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def graphs_if_right(drawn, **settings):
    session = ByDefinition(**settings)
    assert not faults_of(drawn, "cpu", lambda model: session.compile(model, dynamic=False))
    return session.graphs


@pytest.mark.parametrize("name", CASES)
def test_a_case_is_fused_and_right(name, without_inductor):
    assert has_layers(graphs := graphs_if_right(CASES[name].drawn()), CASES[name].layers), graphs


@pytest.mark.parametrize("name", ["residual blocks", "a diffusion block", "a vocoder", "linear layers round GELU"])
def test_a_case_under_autocast_through_inductor(name):
    graphs = graphs_if_right(CASES[name].drawn(autocast=torch.bfloat16))
    assert has_layers(graphs, CASES[name].layers) and {graph.dtype for graph in graphs} == {"bfloat16"}


@pytest.mark.parametrize("name", WITH_SUMS)
def test_products_make_the_sums(name, small_layers_make_sums, without_inductor):
    assert has_layers(graphs := graphs_if_right(WITH_SUMS[name].drawn()), WITH_SUMS[name].layers), graphs


@pytest.fixture
def sums_as_under_cudas_autocast():
    def in_float32(x, dim, keepdim=False, dtype=None):
        with torch.autocast("cpu", enabled=False):
            return x.sum(dim, keepdim, dtype=dtype or (torch.float32 if x.itemsize == 2 else None))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("sum.dim_IntList", in_float32, "AutocastCPU")
        yield


@pytest.mark.parametrize("name", ["bottlenecks", "linear layers round GELU"])
def test_sums_under_autocast_through_inductor(name, small_layers_make_sums, sums_as_under_cudas_autocast):
    assert has_layers(graphs_if_right(WITH_SUMS[name].drawn(autocast=torch.bfloat16)), WITH_SUMS[name].layers)


@pytest.mark.parametrize("losers", ["stats sums", "given_stats given_sums"])
@pytest.mark.parametrize("name", ["bottlenecks", "a vocoder"])
def test_a_graph_that_makes_or_takes_sums_may_lose(name, losers, small_layers_make_sums, without_inductor):
    graphs = graphs_if_right(WITH_SUMS[name].drawn(), wins=lambda graph: not graph.arguments.keys() & losers.split())
    assert any("where" in repr(graph) for graph in graphs)


@pytest.mark.parametrize(
    "case", [*WITH_SUMS.values(), *map(CASES.get, ["a diffusion block", "a layer norm", "an RMS norm"])]
)
def test_pytorch_can_run_each_graph_and_its_peer(case, small_layers_make_sums, without_inductor):
    session, drawn = ByDefinition(), case.drawn()
    session.compile(drawn.model)(drawn.inputs[0])
    assert session.graphs
    Side(drawn, "cpu", session.compile).step(drawn.inputs[0])
    assert has_layers(session.graphs, case.layers)
    for graph, peer in dict(zip(session.graphs, session.peers)).items():
        inputs = [copied(torch.randn(tensor.shape), tensor) for tensor in graph.inputs]
        if "rstd" in (named := dict(zip(graph.tensor_names, inputs))):
            for name, values in zip(("mean", "rstd"), oracle.statistics(graph, named["x"], 1e-5)):
                named[name].copy_(values)
        found = tree_leaves(by_pytorch(graph, *inputs))
        torch.testing.assert_close(
            found, [each.float() for each in oracle.expected(graph, inputs)], atol=3e-3, rtol=1e-3
        )
        peer.call(graph, inputs)()


def test_the_summary_names_the_sums_after_the_whole_expression(small_layers_make_sums, without_inductor):
    session, drawn, notes = ByDefinition(), WITH_SUMS["linear layers round GELU"].drawn(), {}
    session.note = lambda subject, words, on_plan=False: notes.update({subject: words})
    Side(drawn, "cpu", session.compile).step(drawn.inputs[0])
    [words] = (words for subject, words in notes.items() if "sums=" in subject)
    assert words.startswith("fused: y * (0.5 + ") and words.endswith("), with a bias's gradient")


def test_only_a_large_layer_makes_sums(monkeypatch, without_inductor):
    monkeypatch.setattr("fe_tuner.pytorch.compile.fusing.sums.FEWEST_BYTES", 3 * 32 * 9 * 7 * 4)
    graphs = graphs_if_right(WITH_SUMS["bottlenecks"].drawn())
    assert {graph.outputs[0].shape[1] for graph in graphs if graph.plain != graph} == {32}


def test_both_passes_of_a_second_compilation_come_from_inductors_cache():
    drawn, session = Case(lambda: nn.Sequential(normed(), nn.ReLU()), []).drawn(), ByDefinition()
    for _ in range(2):
        counters.clear()
        assert not faults_of(drawn, "cpu", session.compile)
    assert counters["inductor"]["fxgraph_cache_hit"] == 2


@pytest.mark.parametrize("loser", ["batch_norm", "batch_norm_backward", "conv_wgrad", "conv_dgrad", "conv", ""])
def test_any_kind_of_graph_may_lose(loser, without_inductor):
    graphs = graphs_if_right(CASES["residual blocks"].drawn(), wins=lambda graph: loser and graph.op != loser)
    assert loser not in {graph.op for graph in graphs} and bool(graphs) == bool(loser)


@pytest.mark.parametrize(
    "activation",
    [
        *(nn.ReLU(), nn.ReLU6(), nn.Hardtanh(-1, 0.5), nn.LeakyReLU(0.2), nn.LeakyReLU(0.2, True), nn.Hardswish()),
        *(nn.Hardsigmoid(), nn.Sigmoid(), nn.Tanh(), nn.SiLU(True), nn.Mish(), nn.GELU()),
    ],
    ids=str,
)
def test_an_activations_gradient_is_computed_from_the_norms_input(activation, without_inductor):
    def build():
        (model := nn.Sequential(normed(), activation, conv(8, 8)))[0][1].weight.data.mul_(3)
        return model

    graphs = graphs_if_right(Case(build, []).drawn())
    [forward], [backward] = ([each for each in graphs if each.op == op] for op in ("batch_norm", "batch_norm_backward"))
    assert not forward.epilogue.is_empty and "y" in backward.gradient.text.replace("dy", "")
    reads_ones = torch.__version__ < "2.10" and isinstance(activation, nn.SiLU | nn.Mish)  # a tensor, in its formula
    assert len(backward.operands) == 1 + reads_ones


def saved_bytes(model, x):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.enable_grad():
        model(x)
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            model(x)
    return sum(storages.values())


@pytest.mark.parametrize("name", ["residual blocks", "a diffusion block", "a vocoder", "a checkpoint"])
def test_no_more_is_saved_than_eager_saves(name, without_inductor):
    model, [x, _], *_ = CASES[name].drawn()
    assert saved_bytes(ByDefinition().compile(model.train()), x) <= 1.05 * saved_bytes(model, x)


POOLS = [
    *(nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2), nn.MaxPool2d(3, 2, ceil_mode=True), nn.MaxPool2d(2, 3, 1)),
    *(nn.MaxPool2d((3, 2), (1, 2), (1, 0)), nn.MaxPool2d(5, 1, 2), nn.MaxPool2d(4, 3, 2, ceil_mode=True)),
    *(nn.MaxPool1d(3, 2, 1), nn.MaxPool3d(2), nn.MaxPool3d((2, 3, 3), (1, 2, 2), 1), nn.MaxPool2d(2, dilation=2)),
]


def assert_has_eagers_gradient(fast, eager, x):
    def gradient(model):
        with torch.enable_grad():
            y = model(leaf := x.clone().requires_grad_())
        dy = torch.arange(y.numel()).view(y.shape).float()
        dy[1, 1, ..., 0] = torch.inf
        return torch.autograd.grad(y, leaf, dy)

    torch.testing.assert_close(gradient(fast), gradient(eager), rtol=0, atol=0)


@pytest.mark.parametrize("pool", POOLS, ids=str)
def test_max_poolings_gradient_is_eagers_and_needs_no_input(pool, without_inductor):
    x = torch.randn(2, 3, *[7, 10, 9][-int(type(pool).__name__[-2]) :]).round()  # with ties
    assert_has_eagers_gradient(fast := ByDefinition().compile(pool), pool, x)
    assert pool.dilation != 1 or saved_bytes(fast, x.requires_grad_()) == pool(x).numel()


@pytest.mark.parametrize(
    "padding", [(1, 1), (0, 0), (8, 7), (-1, 2), (2, 0, 1, 3), (3, 3, 3, 3), (8, 8, 9, 9), (1, 2, 2, 0, 1, 1)], ids=str
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_reflected_paddings_gradient_is_eagers(padding, dynamic, without_inductor):
    def pad(x):
        return nn.functional.pad(x.flatten().view(x.shape), padding, "reflect")

    x = torch.randn(2, 3, *[7, 10, 9][-len(padding) // 2 :])
    assert_has_eagers_gradient(ByDefinition().compile(pad, dynamic=dynamic), pad, x)


@pytest.mark.parametrize("name", ["residual blocks", "a vocoder", "one norm twice", "upsampling"])
def test_a_weight_gradient_may_read_its_operands_until_its_end(name, monkeypatch):
    def begin(layer, *tensors):
        return layer, tensors, session.calls

    def end(layer, begun, *tensors):
        meanwhile.append(session.calls - begun[2])
        return begun[0](*begun[1])

    monkeypatch.setattr(Layer, "begin", begin)
    monkeypatch.setattr(Layer, "end", end)
    session, meanwhile = ByDefinition(), []
    assert not faults_of(CASES[name].drawn(), "cpu", lambda model: session.compile(model, dynamic=False))
    assert sum(meanwhile) >= len(meanwhile) / 2 > 0


def compiling_to_modules(monkeypatch):
    """A session, and the list of the modules that it would give to Inductor."""
    session, modules = ByDefinition(), []
    monkeypatch.setattr(session, "compile_rest", lambda module, *_, **__: modules.append(module) or interpreted(module))
    return session, modules


def test_reflected_paddings_gradient_needs_no_masked_load(monkeypatch):
    session, modules = compiling_to_modules(monkeypatch)
    with torch.enable_grad():
        session.compile(nn.ReflectionPad2d(2))(torch.randn(2, 3, 7, 9, requires_grad=True)).sum().backward()
    assert "where" in modules[1].code and "masked_index" not in modules[1].code


def test_a_filter_may_be_a_layers_result():
    def forward(net, x):
        return net.last(nn.functional.conv2d(net.first(x), net.maker(net.code)))

    parts = {"first": conv(8, 8), "maker": conv(8, 8), "last": conv(8, 8)}
    assert graphs_if_right(Case(lambda: Net(forward, code=nn.Parameter(torch.randn(8, 8, 3, 3)), **parts), []).drawn())


def test_autocast_casts_the_weights_of_linear_layers_in_one_kernel(monkeypatch):
    session, modules = compiling_to_modules(monkeypatch)
    model = nn.Sequential(*(part for _ in range(3) for part in (nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))))
    with torch.enable_grad(), torch.autocast("cpu"):
        session.compile(model)(torch.randn(5, 8))
    [batch] = modules[0].graph.find_nodes(op="call_function", target=torch.ops.aten._foreach_mul.Scalar)
    assert len(batch.args[0]) == 12 and all([*cast.users] == [batch] for cast in batch.args[0])


def operands_of_layers(model, x, monkeypatch):
    """The tensors that a step's layers have read, and those that they have written."""
    read, written, call = [], [], Layer.__call__

    def watched(layer, *tensors):
        read.append((layer.graph.op, tensors))
        results = call(layer, *tensors)
        written.append(results[0] if isinstance(results, tuple) else results)
        return results

    monkeypatch.setattr(Layer, "__call__", watched)
    # Inductor must not write into a buffer again, as it does once it is done with one.
    with torch._inductor.config.patch(allow_buffer_reuse=False, inplace_buffers=False), torch.enable_grad():
        ByDefinition().compile(model)(x).square().sum().backward()
    return read, written


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_channels_first_model_saves_the_layers_own_buffers(rank, monkeypatch):
    Conv, Norm = getattr(nn, f"Conv{rank}d"), getattr(nn, f"BatchNorm{rank}d")
    model = nn.Sequential(Conv(4, 6, 2), Norm(6), nn.ReLU(), Conv(6, 8, 2), Norm(8), nn.ReLU(), Conv(8, 2, 2))
    read, written = operands_of_layers(model, torch.randn(2, 4, *[7] * rank), monkeypatch)
    inner = [each for _, tensors in read for each in tensors if each.shape[:2] in ((2, 6), (2, 8))]
    inner = [each for each in inner if each.shape[2:] != (2,) * rank]  # and no filter
    assert len(inner) == 13 and {each.data_ptr() for each in inner} <= {each.data_ptr() for each in written}


def test_both_gradients_of_a_layer_share_one_copy_of_a_slice(monkeypatch):
    model = Net(
        lambda net, x: net.last(torch.cat([net.first(x * net.scale), x], 1)), first=conv(8, 6), last=conv(14, 4)
    )
    model.scale = nn.Parameter(torch.ones(1))
    read, _ = operands_of_layers(model, torch.randn(3, 8, 9, 7), monkeypatch)
    slices = [each for _, tensors in read for each in tensors if each.shape == (3, 6, 9, 7)]
    assert len(slices) == 2 and slices[0].data_ptr() == slices[1].data_ptr()


@pytest.mark.parametrize("loser", ["", "conv_wgrad"])
def test_a_backward_pass_reads_a_saved_tensor_by_its_traced_strides(loser):
    def windows(y, scale):
        return (y.sin().as_strided((3, 8, 60, 4), (504, 63, 1, 1)) * scale).cos()

    def forward(net, x):
        y = net.first(x)
        return net.last(y).sum() + checkpoint(windows, y, net.scale, use_reentrant=False)

    def build():
        return Net(forward, first=conv(8, 8), last=conv(8, 8), scale=nn.Parameter(torch.ones(1)))

    assert graphs_if_right(Case(build, []).drawn(), wins=lambda graph: graph.op != loser)


def test_a_kernel_that_inductor_only_calls_gets_saved_tensors_as_in_eager():
    def forward(net, x):
        y = net.first(x)
        pooled = nn.functional.adaptive_max_pool2d(y, (4, 3))
        return net.last(y).sum() + net.padded(y).sum() + net.last(pooled)

    parts = {"first": conv(8, 8), "last": conv(8, 8), "padded": conv(8, 8, padding_mode="replicate")}
    assert graphs_if_right(Case(lambda: Net(forward, **parts), []).drawn())


@pytest.mark.parametrize(
    ("after", "is_zero"),
    [
        (lambda net, y: net.batch(y), True),
        (lambda net, y: nn.functional.instance_norm(y), True),
        (lambda net, y: nn.functional.group_norm(y, 4), False),
        (lambda net, y: net.batch(y) + y, False),
        (lambda net, y: net.batch(y.relu()), False),
        (lambda net, y: nn.functional.batch_norm(y, y.new_zeros(8), y.new_ones(8)), False),
    ],
)
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_a_bias_that_a_norm_takes_away_has_a_gradient_of_zero(after, is_zero, autocast, without_inductor):
    def build():
        return Net(lambda net, x: after(net, net.conv(x)).sin(), conv=conv(8, 8), batch=nn.BatchNorm2d(8))

    drawn = Case(build, []).drawn(autocast=autocast)
    assert graphs_if_right(drawn)
    seen = Side(drawn, "cpu", ByDefinition().compile).step(drawn.inputs[0])
    assert bool(seen["gradient of part.conv.bias"].any()) != is_zero


def test_an_overflow_reaches_the_weights_gradients(without_inductor):
    model, [x, _], *_ = CASES["residual blocks"].drawn()
    with torch.enable_grad():
        with torch.autocast("cpu", torch.float16):
            [y] = ByDefinition().compile(model.train())(x)
        (y.float().square().sum() * 1e4).backward()
    assert not any(weight.grad.isfinite().all() for weight in model.part[0].parameters())


def test_sizes_that_vary_stay_with_inductor(without_inductor):
    model, session = nn.Sequential(normed(), nn.ReLU()), ByDefinition()
    twin, fast = copy.deepcopy(model), session.compile(model, dynamic=True)
    with torch.enable_grad():
        for x in (torch.randn(2, 8, 5, 5), torch.randn(3, 8, 6, 7)):
            for side in (fast, twin):
                side(x).square().sum().backward()
    results = ([*each.state_dict().values(), each[0][0].weight.grad] for each in (model, twin))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    assert not session.graphs and all("symbolic" in row.reason for row in summary(model)) and summary(model)


@pytest.mark.parametrize("bounds", [{}, {"min": 2, "max": 9}])
def test_the_first_size_stays_fused_after_a_shorter_batch(bounds, without_inductor):
    session, fused = ByDefinition(), []
    fast = session.compile(nn.Sequential(normed(), nn.ReLU()))
    counters.clear()
    for batch in (8, 3, 8, 5, 8):
        x, session.calls = torch.randn(batch, 8, 5, 5), 0
        if bounds and batch != 8:
            torch._dynamo.mark_dynamic(x, 0, **bounds)
        with torch.enable_grad():
            fast(x).square().sum().backward()
        fused.append(bool(session.calls))
    assert counters["stats"]["unique_graphs"] == 2 + bool(bounds) and fused == [True, False, True, False, True]


def test_upsampling_is_merged_only_where_that_is_the_same(without_inductor):
    def forward(net, x):
        first = nn.functional.interpolate(x := x * 2, scale_factor=2)
        x.mul_(-1)
        shared, same = net.up(x), net.same(net.up(x))
        return net.conv(first) + net.conv(shared) + shared + same + net.up(net.strided(net.up(x)))

    parts = {"conv": conv(8, 8), "strided": conv(8, 8, stride=2), "same": nn.Conv2d(8, 8, 2, padding="same")}
    graphs = graphs_if_right(Case(lambda: Net(forward, up=nn.Upsample(scale_factor=2), **parts), []).drawn())
    assert graphs and not has_layers(graphs, [("conv_wgrad", {"w": [8, 8, 4, 4]})])


@pytest.mark.parametrize("seed", [seed for seed in range(12, 110) if draw(seed).mode != "inference"])
def test_the_rewrite_of_a_random_model_is_right(seed, without_inductor, monkeypatch):
    # On some CPUs, oneDNN leaves a dilated depthwise layer's weight gradient unwritten in bfloat16.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    # As on a GPU. On the CPU, PyTorch 2.14 traces a group norm with other strides than it then gives.
    monkeypatch.setattr(torch, "group_norm", lambda *given, own=torch.group_norm: own(*given).contiguous())
    if seed % 3:
        monkeypatch.setattr("fe_tuner.pytorch.compile.fusing.sums.FEWEST_BYTES", 0)
    drawn, share_won = draw(seed), (1, 0.6)[seed % 2]
    session = ByDefinition(wins=lambda graph: Random(graph.key).random() < share_won)
    assert not own_faults(drawn, "cpu", lambda model: session.compile(model, dynamic=drawn.dynamic))[0], drawn
