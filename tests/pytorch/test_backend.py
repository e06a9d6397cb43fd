"""The compiler backend on the CPU, where each graph's float64 definition takes the place of its plan."""

import copy
import re

import pytest

torch = pytest.importorskip("torch")

from backend_cases import (  # noqa: E402
    CASES,
    IMAGE,
    Net,
    assert_has_layers,
    assert_like_eager,
    conv,
    example_inputs,
    flat,
    preactivated,
    randomized,
)
from by_definition import ByDefinition  # noqa: E402
from gpu import oracle  # noqa: E402
from torch import nn  # noqa: E402
from torch._dynamo.utils import counters  # noqa: E402
from torch._inductor.utils import run_and_get_code  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

import fe_tuner.pytorch  # noqa: E402
from fe_tuner.fusion.functions import FUNCTIONS, Function  # noqa: E402
from fe_tuner.pytorch import native  # noqa: E402
from fe_tuner.pytorch.compile.options import session_for  # noqa: E402
from fe_tuner.pytorch.tensors import copied  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_rewrite_keeps_the_result_and_the_weights(name, constant):
    case, session = CASES[name], ByDefinition(constant)
    before = copy.deepcopy((model := randomized(case.build())).state_dict())
    assert_like_eager(session.compile(model), model, *example_inputs(case))
    assert_has_layers(session.graphs, case.layers)
    assert session.calls == len(case.layers) and session.expected == session.graphs
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_a_rewrite_that_loses_leaves_the_model_to_inductor(name, without_inductor):
    session, model = ByDefinition(wins=lambda graph: False), randomized(CASES[name].build())
    assert_like_eager(session.compile(model), model, *example_inputs(CASES[name]))
    assert not session.calls


@pytest.mark.parametrize("name", CASES)
def test_pytorchs_own_way_to_run_a_layer_is_its_definition(name, without_inductor):
    session = ByDefinition()
    session.compile(randomized(CASES[name].build()))(*example_inputs(CASES[name]))
    for graph in session.graphs:
        inputs = [copied(torch.randn(tensor.shape), tensor) for tensor in graph.inputs]
        wanted = [each.float() for each in oracle.expected(graph, inputs)]
        torch.testing.assert_close(flat(native.layer(graph, *inputs)), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("residual after the activation", [["convolution", "add_"]]),
        ("what the next kernel does anyway stays", [["convolution"]]),
        ("instance norm in 3-D", [["convolution", "relu_"], ["var_mean", "relu"]]),
        (
            "a gate is the next layer's prologue",
            [["convolution"], ["convolution"], ["relu", "convolution", "relu_"]],
        ),
        (
            "ConvNeXt block",
            [["convolution"], ["convolution", "relu_"], ["mm", "relu_"], ["mm", "add_"], ["native_layer_norm"]],
        ),
    ],
)
def test_a_plan_is_timed_against_the_passes_that_inductor_would_make(name, operators, without_inductor):
    session = ByDefinition()
    session.compile(randomized(CASES[name].build()))(*example_inputs(CASES[name]))
    for graph, peer, wanted in zip(session.graphs, session.peers, operators, strict=True):
        call = peer.call(graph, [copied(torch.randn(tensor.shape), tensor) for tensor in graph.inputs])
        found = [node.name for node in make_fx(call)().graph.nodes if node.op == "call_function"]
        assert [name for name in found if not name.startswith("getitem")] == wanted


def test_a_transposed_convolution_is_timed_against_the_upsampling_that_it_replaces(without_inductor):
    (session := ByDefinition()).compile(randomized(CASES["upsampling"].build()))(torch.randn(IMAGE))
    [graph], [peer] = session.graphs, session.peers
    assert peer.product(graph) == fe_tuner.conv(
        (2, 8, 18, 14), (16, 8, 3, 3), padding=1, dtype="float32", layout="nhwc"
    )
    traced = make_fx(peer.call(graph, [copied(torch.randn(tensor.shape), tensor) for tensor in graph.inputs]))().graph
    [convolution] = traced.find_nodes(op="call_function", target=torch.ops.aten.convolution.default)
    assert convolution.args[0].op == "call_function" and convolution.next.name == "relu_"


@pytest.mark.parametrize(("constant", "layout"), [(False, "nn"), (True, "nt")])
def test_only_a_constant_matrix_is_transposed(constant, layout):
    model = Net(lambda net, x: (x @ net.weight).relu(), weight=nn.Parameter(torch.randn(8, 16)))
    assert_like_eager((session := ByDefinition(constant)).compile(model), model, torch.randn(5, 8))
    assert_has_layers(session.graphs, [("matmul", {"layout": layout})])


@pytest.mark.parametrize("constant", [False, True])
def test_a_second_compilation_comes_from_inductors_cache(constant):
    session, model, x = ByDefinition(constant), randomized(CASES["bottleneck"].build()), torch.randn(IMAGE)
    session.compile(model)(x)
    torch.compiler.reset()
    counters.clear()
    assert_like_eager(session.compile(model), model, x)
    assert counters["inductor"]["fxgraph_cache_hit"] == 1


@pytest.mark.parametrize("trains", [False, True])
def test_inductors_cpp_wrapper_calls_plans_through_the_dispatcher(trains):
    session, model = ByDefinition(), nn.Sequential(conv(), nn.ReLU(), conv(16, 8))
    with torch.set_grad_enabled(trains):
        assert_like_eager(session.compile(model, options={"cpp_wrapper": True}), model, torch.randn(IMAGE))
    assert session.calls + session.passes == 2


def test_a_new_function_takes_one_row(monkeypatch):
    monkeypatch.setitem(FUNCTIONS, "log1p", Function("log(1 + x)", aten="log1p", is_steep=True))
    model = Net(lambda net, x: net.conv(x).abs().log1p(), conv=conv(bias=False))
    assert_like_eager((session := ByDefinition()).compile(model), model, torch.randn(IMAGE))
    assert_has_layers(session.graphs, [("conv", {"epilogue": "log1p(abs(y))"})])


def test_a_long_fusion_that_loses_is_tried_as_a_short_form_and_then_bare(without_inductor):
    model, asked = Net(lambda net, x: net.conv(x).relu().sin(), conv=conv()), []
    session = ByDefinition(wins=lambda graph: asked.append(graph.epilogue.text))
    assert_like_eager(session.compile(model), model, torch.randn(IMAGE))
    assert list(dict.fromkeys(asked)) == ["sin(relu(y + a1))", "relu(y + bias)", "y + bias"]


def test_a_rounding_to_fp8_is_not_skipped(without_inductor):
    def rounded(tensor):
        return tensor.to(torch.float8_e4m3fn).float()

    def forward(net, x):
        return net.norm(torch.conv2d(x, rounded(net.conv.weight))), net.group_norm(rounded(x))

    model = randomized(Net(forward, conv=conv(), norm=nn.BatchNorm2d(16), group_norm=nn.GroupNorm(2, 8)))
    assert_like_eager((session := ByDefinition()).compile(model), model, torch.randn(IMAGE))
    assert session.calls == 2


def test_the_grad_mode_inside_the_model_decides(without_inductor):
    model = randomized(CASES["upsampling"].build())
    with torch.enable_grad():
        (session := ByDefinition()).compile(torch.no_grad()(model))(torch.randn(IMAGE))
    assert session.calls == 1
    x = torch.randn(IMAGE, requires_grad=True)
    results = [session.compile(torch.enable_grad()(model))(x), torch.enable_grad()(model)(x)]
    torch.testing.assert_close(*(torch.autograd.grad(y, x, torch.ones_like(y)) for y in results))
    assert [graph.op for graph in session.graphs] == ["conv_transpose", "conv_wgrad", "conv", "conv_transpose"]


def test_a_second_output_that_loses_leaves_the_layer_its_frame(without_inductor):
    session = ByDefinition(wins=lambda graph: len(graph.outputs) == 1)
    model = randomized(CASES["a norm is a second output of a layer that reads a slice"].build())
    assert_like_eager(session.compile(model), model, torch.randn(IMAGE))
    assert session.graphs[1].inputs[0].is_slice and session.calls == 4


def test_an_activation_too_long_for_a_second_output_leaves_the_layer_its_epilogue(without_inductor):
    first = nn.Sequential(conv(), *[nn.Tanh()] * 60)
    session, model = ByDefinition(), preactivated(nn.ReLU(), first)
    assert_like_eager(session.compile(model), model, torch.randn(IMAGE))
    assert repr(session.graphs[0]).count("tanh") == 60 and session.calls == 3


def test_repeated_activations_that_are_returned_stay_apart(without_inductor):
    model = Net(lambda net, x: (net.conv(x.relu()), x.relu(), x.relu()), conv=conv())
    _, first, second = ByDefinition().compile(model)(torch.randn(IMAGE))
    assert first.data_ptr() != second.data_ptr()


def test_a_fusion_that_loses_is_tried_bare(without_inductor):
    session = ByDefinition(wins=lambda graph: "activation" not in graph.arguments)
    model = randomized(nn.Sequential(conv(bias=False), nn.BatchNorm2d(16), nn.SiLU()))
    assert_like_eager(session.compile(model), model, torch.randn(IMAGE))
    assert_has_layers(session.graphs, [("conv", {"bias": None})])
    lost, won = fe_tuner.pytorch.summary(model)
    assert (lost.runs_on, lost.reason) == ("PyTorch", "fused: scale, shift, silu (its result leaves the graph)")
    assert (won.runs_on, won.reason) == ("plan", "fused: nothing (no epilogue takes the sub that follows)")


def test_a_constant_weight_that_stays_with_inductor_is_transposed_once(without_inductor):
    class Watching(ByDefinition):
        def compile_rest(self, module, inputs, **settings):
            targets.extend(node.target for node in module.graph.nodes if node.op == "call_function")
            return super().compile_rest(module, inputs, **settings)

    session, targets = Watching(constant_weights=True), []
    for _ in range(2):  # the second model shares the first's code
        model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 4, bias=False))
        assert_like_eager(session.compile(model), model, torch.randn(5, 8))
    assert targets == [torch.ops.aten.addmm.default, torch.ops.aten.mm.default]


def test_constant_weights_need_no_check_of_their_strides_in_each_call():
    model = Net(lambda net, x: net.conv(x) * net.scale, conv=conv(size=1), scale=nn.Parameter(torch.randn(IMAGE[2:])))
    compiled, x = ByDefinition(constant_weights=True).compile(model), torch.randn(IMAGE)
    _, [code] = run_and_get_code(compiled, x)
    assert "extern_kernels.fe_tuner(" in code and "assert_size_stride(" not in code
    model.scale.data = model.scale.t().contiguous().t()  # the same numbers, as after `to(memory_format=...)`
    assert_like_eager(compiled, model, x)


def test_the_other_inputs_are_still_checked_beside_constant_weights():
    model, x = Net(lambda net, x: x * net.scale, scale=nn.Parameter(torch.randn(6, 8))), torch.randn(6, 8)
    compiled = ByDefinition(constant_weights=True).compile(model, options={"guard_filter_fn": no_guards})
    assert_like_eager(compiled, model, x)
    with pytest.raises(AssertionError, match="stride"):
        compiled(x.t().contiguous().t())


def no_guards(guards):
    return [False] * len(guards)


def test_the_result_of_a_kernel_of_pytorchs_is_still_checked_beside_constant_weights():
    model = randomized(nn.Sequential(conv(), nn.BatchNorm2d(16)))
    compiled = ByDefinition(constant_weights=True, wins=lambda graph: False).compile(model)
    _, [code] = run_and_get_code(compiled, torch.randn(IMAGE))
    assert re.search(r"assert_\w+\(buf", code)


@pytest.mark.parametrize("name", ["bottleneck", "diffusion block", "upsampling", "ConvNeXt block"])
def test_autocast_is_followed(name, without_inductor):
    session, model, inputs = ByDefinition(True), randomized(CASES[name].build()), example_inputs(CASES[name])
    exact = model(*inputs)
    with torch.autocast("cpu", torch.bfloat16):
        found, eager = session.compile(model)(*inputs), model(*inputs)
    assert found.dtype == eager.dtype and (found - exact).norm() < 1.5 * (eager - exact).norm()
    assert {graph.dtype for graph in session.graphs if graph.op != "group_norm"} == {"bfloat16"}


@pytest.mark.parametrize(
    "name", ["bottleneck", "diffusion block", "upsampling", "ConvNeXt block", "Snake is a second output"]
)
def test_sizes_that_vary_need_one_compilation(name):
    case, session = CASES[name], ByDefinition(constant_weights=True)
    compiled = session.compile(model := randomized(case.build()), dynamic=True)
    for batch, height in ((3, 11), (4, 6), (2, 13)):
        assert_like_eager(
            compiled, model, torch.randn(batch, 8, height, 7), *[torch.randn(batch, 5)][: len(case.shapes) - 1]
        )
    assert_has_layers(session.graphs, case.layers)
    assert session.calls == 3 * len(case.layers)


def test_a_size_that_has_no_plan_runs_on_pytorch(without_inductor):
    session, model = (
        ByDefinition(wins=lambda graph: graph.inputs[0].shape[0] < 4),
        randomized(CASES["bottleneck"].build()),
    )
    compiled = session.compile(model)
    for batch in (2, 3, 4, 0):
        assert_like_eager(compiled, model, torch.randn(batch, *IMAGE[1:]))
    assert session.calls == 6


def test_each_side_of_a_graph_break_is_rewritten(without_inductor):
    def forward(net, x):
        y = net.first(x).relu()
        torch._dynamo.graph_break()
        return net.second(y).relu()

    session, model = ByDefinition(True), Net(forward, first=conv(), second=conv(16, 8))
    with torch.inference_mode():
        assert_like_eager(session.compile(model), model, torch.randn(IMAGE))
    assert session.calls == 2


def test_a_model_on_the_cpu_runs_as_under_inductor():
    model, x = randomized(nn.Sequential(conv(), nn.BatchNorm2d(16))), torch.randn(IMAGE)
    found = torch.compile(model, backend="fe_tuner", options={"search": "deep", "max-fusion-size": 32})(x)
    assert torch.equal(found, torch.compile(model)(x))


def test_options_are_ours_or_inductors():
    session, config = session_for({"limit": 3, "mode": "reduce-overhead", "shape_padding": False}, None)
    assert config == {"triton.cudagraphs": True, "shape_padding": False} and not session.constant_weights
    assert session_for({"freezing": True}, None)[0].constant_weights
    for options, cause in ({"constant_weight": True}, "did you mean 'constant_weights'"), ({"limit": -1}, "limit must"):
        with pytest.raises(fe_tuner.ArgumentError, match=cause):
            session_for(options, None)
