"""Tracing and accelerating need no GPU: the one gives exact graphs, and the other changes nothing."""

import copy
import inspect
import io
import itertools
import shutil
import threading

import pytest
from support import command_json, run_python

import fe_tuner
from fe_tuner import conv, conv_dgrad, conv_transpose, conv_wgrad, sdpa, sdpa_backward
from fe_tuner.cache.entry import Comparison
from fe_tuner.workload.reader import read_workloads

torch = pytest.importorskip("torch")

from functorch.compile import aot_function, make_boxed_func  # noqa: E402
from gpu import oracle  # noqa: E402
from torch import nn  # noqa: E402
from torch._inductor.utils import run_and_get_code  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.nn.functional import conv1d as imported_by_name  # noqa: E402
from torch_cases import CALLS, Calling, StandInPlan, gradients, with_stand_in_plans  # noqa: E402

from fe_tuner.pytorch import accelerate, aten, op, summary, trace, undo  # noqa: E402
from fe_tuner.pytorch.choose import Choice, pays_for_autograd, plans_win  # noqa: E402
from fe_tuner.pytorch.eager.router import Router  # noqa: E402
from fe_tuner.pytorch.peers import Peer  # noqa: E402
from fe_tuner.pytorch.tensors import copied, empty  # noqa: E402


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, tokens):
        q, k, v = self.qkv(tokens).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.Dropout(0.1))
        self.grouped = nn.Conv2d(8, 8, 3, padding="same", groups=4)
        self.up = nn.ConvTranspose2d(8, 16, 3, stride=2, padding=1, output_padding=1, bias=False)
        self.mixer = Mixer()
        self.filter = nn.Parameter(torch.randn(4, 16, 5))

    def forward(self, images, scale=1.0):
        x = self.up(self.grouped(self.grouped(self.stem(images))))
        return imported_by_name(self.mixer(x.flatten(2).mT).mT, weight=self.filter, dilation=2) * scale


def expected_graphs(dtype, layout, backward):
    kind = {"dtype": dtype, "layout": layout}
    stem = {"x": (2, 3, 8, 8), "w": (8, 3, 3, 3), "stride": 2, "padding": 1, **kind}
    grouped = {"x": (2, 8, 4, 4), "w": (8, 2, 3, 3), "padding": 1, "groups": 4, **kind}
    up = {"w": (8, 16, 3, 3), "stride": 2, "padding": 1, **kind}
    last = {"x": (2, 16, 64), "w": (4, 16, 5), "dilation": 2, "dtype": dtype}
    mixer = {"q": (2, 2, 64, 8), "causal": True, "dtype": dtype, "layout": "bshd"}
    mixer |= {f"{name}_strides": (3072, 8, 48, 1) for name in "qkv"}
    forward = {
        "stem.0": conv(**stem),
        "grouped": conv(**grouped, bias=True),
        "up": conv_transpose((2, 8, 4, 4), output_padding=1, **up),
        "mixer": sdpa(**mixer, stats=backward),
        "Small": conv(**last),
    }
    gradients = {
        "stem.0[pass=wgrad]": conv_wgrad(**stem),  # the images need no gradient
        "grouped[pass=dgrad]": conv_dgrad(**grouped),
        "grouped[pass=wgrad]": conv_wgrad(**grouped),
        "up[pass=dgrad]": conv((2, 16, 8, 8), **up),
        "up[pass=wgrad]": conv_wgrad((2, 16, 8, 8), **up),
        "mixer[pass=backward]": sdpa_backward(**mixer),
        "Small[pass=dgrad]": conv_dgrad(**last),
        "Small[pass=wgrad]": conv_wgrad(**last),
    }
    return forward | (gradients if backward else {})


@pytest.mark.parametrize(
    ("device", "layout", "autocast", "training"),
    list(itertools.product(["cpu", "meta"], ["nchw", "nhwc"], [False, True], [False, True])),
)
def test_a_trace_has_exactly_the_models_graphs(device, layout, autocast, training):
    dtype = torch.float32 if autocast else torch.bfloat16
    model = Small().to(device, dtype).train(training)
    model.stem.to(memory_format=torch.channels_last if layout == "nhwc" else torch.contiguous_format)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        traced = trace(model, torch.randn(2, 3, 8, 8, device=device, dtype=dtype), scale=2.0)
    assert traced.graphs == expected_graphs("bfloat16", layout, training)
    assert traced.counts == {name: 2 if name.startswith("grouped") else 1 for name in traced.graphs}
    assert [skipped[:2] for skipped in traced.skipped] == [("mixer.qkv", "linear")]


def test_a_saved_trace_is_a_workload_with_pytorchs_switches_and_what_was_skipped(tmp_path):
    model, path = nn.ModuleDict({'a "b"\n- c: #': Small()}).eval(), tmp_path / "model.yaml"
    model.forward = lambda x: [part(x) for part in model.values()]
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        traced = trace(model, torch.randn(2, 3, 8, 8), backward=True)
    traced.save(path)
    assert {row["name"]: row["key"] for row in command_json("check", path)} == {
        name: graph.key for name, graph in traced.graphs.items()
    }
    switches = {(item.graph.op, item.options.deterministic, item.options.tf32) for item in read_workloads([path])}
    assert {found[1:] for found in switches if found[0].startswith("conv")} == {(True, False)}
    assert {found[1:] for found in switches if found[0].startswith("sdpa")} == {(False, False)}  # not cuDNN's switch
    [skipped] = traced.skipped
    assert skipped.module.endswith(".mixer.qkv")
    assert "# calls: 2" in path.read_text() and skipped.reason in path.read_text()
    with pytest.raises(fe_tuner.ArgumentError, match="not a file"):
        traced.save(tmp_path)


def test_tracing_leaves_the_model_and_the_random_numbers_alone():
    model, x = Small(), torch.randn(2, 3, 8, 8)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    trace(model, x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.get_rng_state().equal(state) and functional.conv2d is torch.conv2d
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_an_accelerated_model_on_the_cpu_runs_unchanged():
    model, x = Small(), torch.randn(2, 3, 8, 8)
    ours = accelerate(copy.deepcopy(model), on_miss="error")
    seen = []
    ours.grouped.register_forward_hook(lambda *_: seen.append(1))
    results = []
    for each in (model, ours):
        torch.manual_seed(0)
        y = each(x, scale=2.0)
        results.append((y, torch.autograd.grad(y.sum(), list(each.parameters())), each.state_dict()))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert len(seen) == 2 and inspect.signature(ours.forward) == inspect.signature(model.forward)
    rows = summary(ours)
    assert [(row.runs_on, row.calls) for row in rows] == [("PyTorch", calls) for calls in (1, 2, 1, 1, 1)]
    assert rows[0].reason == "it is not on an NVIDIA GPU" and "0 of 5 graphs" in str(rows)


def test_calls_are_told_apart_by_all_that_decides_their_route():
    model = accelerate(Calling(lambda *args, **kwargs: functional.conv2d(*args, **kwargs)))
    router, x, w, stride = model.forward.router, torch.zeros(2, 2, 4, 4), torch.zeros(2, 2, 3, 3), [1, 1]

    def under(context):
        with context:
            model(x, w)

    variations = [
        lambda: model(x, w),
        lambda: model(x, x),
        lambda: model(x, w, torch.zeros(2)),
        lambda: model(x, w, None, stride),
        lambda: model(x, w, padding=1),
        lambda: model(x.view(1, 2, 8, 4), w),
        lambda: model(x.mT, w),
        lambda: model(x.double(), w.double()),
        lambda: model(x, nn.Parameter(w)),
        lambda: under(torch.no_grad()),
        lambda: under(torch.autocast("cpu")),
        lambda: under(torch.backends.cudnn.flags(enabled=False)),
        lambda: under(torch.backends.cudnn.flags(enabled=True, deterministic=True)),
        lambda: under(torch.backends.cudnn.flags(enabled=True, allow_tf32=False)),
        lambda: under(torch.autograd.forward_ad.dual_level()),
        lambda: under(torch.autograd.graph.save_on_cpu()),
        lambda: torch.vmap(model, (0, None))(x[None], w),
    ]
    for variation in variations * 2:
        variation()
    model(x, w, None, stride)
    stride[0] = 2
    model(x, w, None, stride)
    assert sorted(calls for _, calls in router.counts()) == [1] + [2] * (len(variations) - 1) + [3]


def test_a_call_is_not_taken_for_the_one_that_came_in_its_place_before():
    x, w, q = torch.zeros(2, 2, 4, 4), torch.zeros(2, 2, 3, 3), torch.zeros(2, 2, 4, 8)
    spellings = [
        lambda: functional.conv2d(x, w),
        lambda: functional.conv2d(x, x),
        lambda: functional.conv2d(x, x, x[0, :, 0, 0]),
        lambda: functional.conv2d(x, w, bias=x[0, 0, :2, 0]),
        lambda: functional.conv2d(x, w, None, 2),
        lambda: functional.conv_transpose2d(x, w),
        lambda: functional.scaled_dot_product_attention(q, q, q, attn_mask=None),
        lambda: functional.scaled_dot_product_attention(q, q, q, attn_mask=x),
        torch.no_grad()(lambda: functional.conv2d(x, w)),
    ]
    model = accelerate(Calling(lambda spelling: spelling()))
    for first, second in itertools.product(spellings, repeat=2):
        model(first), model(second)
    assert [calls for _, calls in model.forward.router.counts()] == [2 * len(spellings)] * len(spellings)


def test_only_the_first_call_of_a_repeated_forward_is_looked_up(monkeypatch):
    def counted(*arguments):
        lookups.append(arguments)
        return look_up(*arguments)

    look_up, lookups, same = Router._signature_of, [], nn.Conv2d(2, 2, 1)
    model = accelerate(nn.Sequential(nn.Conv2d(1, 2, 1), same, same, nn.Conv2d(2, 3, 1)))
    inputs = [torch.zeros(batch, 1, 2, 2) for batch in (1, 2)]
    list(map(model, inputs))
    monkeypatch.setattr(Router, "_signature_of", counted)
    list(map(model, inputs * 10))
    assert len(lookups) == 20 and [row.calls for row in summary(model)] == [11, 22, 11] * 2


def test_a_saved_tensor_is_checked_again_in_the_backward_pass(conv2d_has_plans):
    layer, x = nn.Conv2d(2, 4, 3), torch.randn(1, 2, 5, 5, requires_grad=True)
    wanted, y = torch.autograd.grad(layer(x).sum(), x), accelerate(layer)(x)
    layer.to(memory_format=torch.channels_last)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), wanted)
    assert "conv_dgrad" in [graph.op for graph in conv2d_has_plans]


def test_a_training_step_keeps_its_plans_whatever_the_host_does(conv2d_has_plans):
    model = accelerate(nn.Sequential(nn.Conv2d(2, 2, 3)))
    assert all("Differentiable" in type(model(torch.zeros(1, 2, 4, 4)).grad_fn).__name__ for _ in range(40))
    assert [row[1::2] for row in summary(model)] == [("plan", 40)]


def test_copies_use_their_own_weights_and_undo_restores_everything():
    model, x = accelerate(Small().eval()), torch.randn(2, 3, 8, 8)
    twin, file = copy.deepcopy(model), io.BytesIO()
    twin.filter.data.zero_()
    assert model(x).any() and not twin(x).any() and summary(twin)
    torch.save(model, file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x).equal(model(x))

    own = model.mixer.forward = lambda tokens: tokens
    assert undo(accelerate(accelerate(model))).mixer.forward is own
    assert [name for name, module in model.named_modules() if "forward" in vars(module)] == ["mixer"]
    with pytest.raises(fe_tuner.ArgumentError, match="not accelerated"):
        summary(model)


def test_the_parts_that_another_method_calls_are_accelerated_too():
    model = nn.ModuleDict(
        {"conv": nn.Conv1d(2, 2, 3), "norm": nn.LayerNorm(4), "block": nn.Sequential(nn.Conv1d(2, 4, 1))}
    )
    accelerate(model)
    model.block(model.norm(model.conv(torch.zeros(1, 2, 6))))
    assert len(summary(model)) == 2 and "forward" not in vars(model.norm)


def test_other_threads_and_errors_leave_pytorch_as_it_was():
    def forward(x, w):
        other = threading.Thread(target=lambda: functional.conv2d(x, w))
        other.start()
        other.join()
        return functional.conv2d(x, w[:, :1])

    model = accelerate(Calling(forward))
    with pytest.raises(RuntimeError, match="channels"):
        model(torch.zeros(1, 2, 9, 9), torch.zeros(2, 2, 3, 3))
    assert len(summary(model)) == 1 and functional.conv2d is torch.conv2d and imported_by_name is torch.conv1d


@pytest.mark.parametrize("arguments", [{"on_miss": "heuristic"}, {"search": "wide"}, {"cache": 3}])
def test_bad_arguments_are_named(arguments):
    with pytest.raises(fe_tuner.ArgumentError, match=next(iter(arguments))):
        accelerate(Small(), **arguments)
    with pytest.raises(fe_tuner.ArgumentError, match="torch.nn.Module"):
        trace(torch.relu)


@pytest.mark.parametrize(
    ("version", "refused"), [("2.8.1+cu128", True), ("2.9.0a0+145a3a7.nv25.10", False), ("2.10.0a0+git1234", False)]
)
def test_an_old_pytorch_is_named(version, refused):
    code = """
        import fe_tuner, torch
        torch.__version__ = type(torch.__version__)(sys.argv[1])
        try:
            import fe_tuner.pytorch
        except fe_tuner.SetupError as error:
            print(error)
        """
    assert (f"2.9 or later, not {version}" in run_python(code, version)) == refused


@pytest.mark.parametrize("part", ["", "stem.0"])
def test_an_accelerated_model_compiles_with_no_graph_break(part):
    model, x = Small().eval(), torch.randn(2, 3, 8, 8)
    wanted = model(x)
    accelerate(model).get_submodule(part).compile(backend="aot_eager", fullgraph=True)
    assert model(x).equal(wanted) and len(summary(model)) == 5
    with torch.compiler.set_stance("fail_on_recompile"):
        assert model(x).equal(wanted) and functional.conv2d is torch.conv2d


def test_a_models_own_graph_break_loses_no_call():
    def forward(x, w):
        x = functional.conv2d(x, w, None, [1, 1])
        torch._dynamo.graph_break()
        return functional.conv2d(x, w)

    model, operands = accelerate(Calling(forward)), (torch.randn(1, 2, 9, 9), torch.randn(2, 2, 3, 3))
    fast, wanted = torch.compile(model, backend="aot_eager"), forward(*operands)
    assert fast(*operands).equal(wanted)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert all(fast(*operands).equal(wanted) for _ in range(20))
    assert len(summary(model)) == 2 and functional.conv2d is torch.conv2d


@pytest.mark.parametrize("name", [name for name in CALLS if "conv" in CALLS[name].function])
@pytest.mark.parametrize("way", ["eager", "traced"])
def test_a_routes_passes_add_up_to_the_calls_gradients(name, way):
    """Every pass is PyTorch's here, run on the graph that a plan would have."""
    case = CALLS[name]
    function, (tensors, settings) = aten.FUNCTIONS[case.function], case.arguments("cpu", torch.float32)
    call = aten.describe(function, tensors, ((), settings), None)
    known = set(op.layers)
    route = with_stand_in_plans(call, tensors, call.graphs if way == "traced" else (), eager=way == "eager")
    for layer in op.layers.keys() - known:
        assert_is_a_sound_operator(layer)
    result = route.apply(*tensors)
    wanted = function.original(*tensors, **settings)
    torch.testing.assert_close(gradients(result, tensors), gradients(wanted, tensors), atol=1e-3, rtol=1e-4)


def assert_is_a_sound_operator(name):
    inputs = [empty(wanted, "cpu").normal_() for wanted in op.layers[name].graph.inputs]
    torch.library.opcheck(op.RUN, (name, inputs, []))


def test_the_operator_takes_any_strides_and_gives_each_output_the_order_that_is_asked(monkeypatch):
    graph = sdpa((2, 3, 8, 16), stats=True)
    plan = StandInPlan(graph, lambda graph, *tensors: oracle.expected(graph, tensors))
    monkeypatch.setitem(op.layers, "two", op.Layer(graph, lambda shape, device: (op.quick_call(plan), True)))
    inputs, orders = [torch.randn(16, 8, 3, 2).half().permute(3, 2, 1, 0) for _ in "qkv"], [0, 2, 1, 3, 1, 0, 2, 3]
    o, stats = op.RUN("two", inputs, orders)
    assert o.permute(orders[:4]).is_contiguous() and stats.permute(orders[4:]).is_contiguous()
    torch.testing.assert_close((o, stats), plan(*map(copied, inputs, graph.inputs)))
    torch.library.opcheck(op.RUN, ("two", inputs, orders))


@pytest.mark.parametrize("passes", [("forward", "dgrad", "wgrad"), ("wgrad",), ("forward",)])
def test_only_the_passes_on_plans_are_hidden_from_the_compiler(passes):
    tensors = [torch.randn(shape, requires_grad=True) for shape in ((2, 4, 6, 6), (8, 4, 3, 3), (8,))]
    call, nodes = aten.describe(aten.FUNCTIONS["conv2d"], tensors, ((), {}), None), []
    route = with_stand_in_plans(call, tensors, passes, eager=False)
    traced = aot_function(route.apply, lambda module, _: nodes.extend(module.graph.nodes) or make_boxed_func(module))
    torch.testing.assert_close(gradients(traced(*tensors), tensors), gradients(functional.conv2d(*tensors), tensors))
    names = [node.args[0] for node in nodes if node.target is op.RUN]
    assert [op.layers[name].graph for name in names] == [call.graphs[name] for name in passes]
    assert sum("convolution" in str(node.target) for node in nodes) == 3 - len(passes)
    for name in names:
        assert_is_a_sound_operator(name)


@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
def test_inductor_calls_plans_directly_on_their_own_strides_until_a_switch_changes(conv2d_has_plans):
    def forward(x, w, bias):
        y = functional.conv2d(x.permute(0, 3, 1, 2)[:, :, ::2], w, bias).relu()
        return functional.conv2d(y.mT.contiguous(), w.flip(0)).sin()

    tensors = [torch.randn(shape, requires_grad=True) for shape in ((2, 12, 7, 4), (4, 4, 3, 3), (4,))]
    wanted = gradients(forward(*tensors), tensors)
    fast = torch.compile(accelerate(Calling(forward)), fullgraph=True, options={"fx_graph_cache": False})
    found, code = run_and_get_code(lambda: gradients(fast(*tensors), tensors))
    torch.testing.assert_close(found, wanted, atol=1e-2, rtol=1e-3)
    assert len(conv2d_has_plans) == 6 and "= torch.ops.fe_tuner" not in "".join(code)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        torch.testing.assert_close(gradients(fast(*tensors), tensors), wanted, atol=1e-2, rtol=1e-3)
    assert len(conv2d_has_plans) == 6


@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
@pytest.mark.parametrize("name", ["packed heads", "repeated mask", "learned bias", "three dimensions"])
def test_inductor_calls_attentions_plans_directly_and_takes_each_of_their_results(name, monkeypatch):
    def by_definition(graph, *tensors):
        passes.append(graph.op)
        with torch.enable_grad():
            return oracle.expected(graph, [tensor.detach() for tensor in tensors])

    def route(self, function, operands, settings, eager):
        call = aten.describe(function, operands, settings, None)
        return call, with_stand_in_plans(call, operands, call.graphs, eager, by_definition), ()

    def forward(*tensors):
        return functional.scaled_dot_product_attention(*tensors, **settings).sin()

    monkeypatch.setattr(Router, "_route", route)
    (tensors, settings), passes = CALLS[name].arguments("cpu", torch.float16), []
    wanted = gradients(forward(*tensors), tensors)
    torch.compiler.reset()
    fast = torch.compile(accelerate(Calling(forward)), fullgraph=True, options={"fx_graph_cache": False})
    found, code = run_and_get_code(lambda: gradients(fast(*tensors), tensors))
    torch.testing.assert_close(found, wanted, atol=1e-2, rtol=1e-2)
    assert passes == ["sdpa", "sdpa_backward"] and "= torch.ops.fe_tuner" not in "".join(code)


def test_compiled_plans_are_measured_against_what_the_compiler_would_run():
    image, line = {"x": (2, 4, 6, 6), "w": (8, 4, 3, 3)}, {"x": (2, 4, 6), "w": (4, 4, 3)}
    assert Peer(compiled=True).product(conv(**image, bias=True)) == conv(**image, layout="nhwc")
    assert Peer(compiled=True).product(conv_wgrad(**image)) == conv_wgrad(**image, layout="nhwc")
    assert Peer(compiled=True).product(conv_transpose(**line, bias=True)) == conv_transpose(**line)
    assert Peer(compiled=True).product(attention := sdpa((1, 2, 8, 8), bias=(1, 1, 8, 8))) == attention


@pytest.mark.parametrize(
    ("time_us", "saved_us", "pays"), [(20, 5, False), (20, 60, True), (200, 5, True), (200, 1, False), (200, -1, False)]
)
def test_eager_training_takes_plans_that_save_much_or_hide_the_host(time_us, saved_us, pays):
    assert pays_for_autograd([Choice(None, "", time_us, saved_us)] * 2) == pays


@pytest.mark.parametrize(
    "shape", [(2, 3, 4, 5), (2, 1, 4, 5), (2, 3, 1, 1), (2, 1, 1, 1), (1, 3, 1, 5), (2, 3, 1, 4, 1)]
)
def test_the_layout_is_the_one_that_pytorch_would_take(shape):
    last = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    for order in itertools.permutations(range(len(shape))):
        tensor = torch.empty_permuted(shape, order)
        assert aten._is_channels_last(tensor) == torch.ops.aten.is_strides_like_format(tensor, last)


@pytest.mark.parametrize(("op", "wins"), [("conv", [True, True, False]), ("sdpa", [True, False, False])])
def test_a_tie_goes_to_a_convolutions_plan_and_to_pytorchs_attention(op, wins):
    assert [plans_win(op, [Comparison("", us, 50.0), Comparison("", 50.0, 50.0)]) for us in (47, 50, 53)] == wins


@pytest.mark.parametrize(
    ("name", "warning"),
    [
        ("no such name", None),
        ("_get_cudnn_deterministic", "read more slowly"),
        ("TensorGuards", "every call stays with PyTorch"),
        ("FunctionalTensor", "compiled calls stay with PyTorch"),
        ("require_exact_strides", "through the dispatcher"),
    ],
)
def test_a_missing_private_name_costs_one_warning_and_no_result(name, warning):
    code = """
        import logging, pkgutil, torch
        logging.basicConfig(stream=sys.stdout)
        resolve = pkgutil.resolve_name
        pkgutil.resolve_name = lambda path: resolve(path + "_gone" if path.endswith(sys.argv[1]) else path)
        from fe_tuner.pytorch import accelerate, summary, trace
        model, x = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 3)), torch.randn(1, 2, 5, 5)
        wanted = model(x)
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            traced = trace(model, x)
        assert '"deterministic": true, "tf32": false' in repr(traced) or sys.argv[1] == "TensorGuards"
        accelerate(model, on_miss="tune")
        assert model(x).equal(wanted) and model(x).equal(wanted)
        assert torch.compile(model, backend="aot_eager", fullgraph=True)(x).equal(wanted)
        print(len(summary(model)) > 0)
        """
    *warnings, routed = run_python(code, name).splitlines()
    warnings = [line for line in warnings if "lacks a name" in line]
    assert routed == "True" and [warning in line for line in warnings] == ([True] if warning else [])
