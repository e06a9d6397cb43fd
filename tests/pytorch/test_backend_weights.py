"""The backend is right for any weights at any time, and keeps no more of them than it needs."""

import copy
import gc
import weakref

import pytest

torch = pytest.importorskip("torch")

from backend_cases import CASES, IMAGE, Net, assert_has_layers, assert_like_eager, conv, randomized  # noqa: E402
from by_definition import ByDefinition  # noqa: E402
from torch import nn  # noqa: E402

import fe_tuner.pytorch  # noqa: E402
from fe_tuner.pytorch.compile import folded  # noqa: E402
from fe_tuner.pytorch.compile.folded import constant_addresses  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh_compiler", "without_inductor")
BOTH = pytest.mark.parametrize("constant", [False, True])


def assert_each_channel_is_right(found, model, x):
    wanted = copy.deepcopy(model).double()(x.double())
    assert wanted.abs().max() < 65504
    errors, sizes = (torch.linalg.vector_norm(each, dim=(0, 2, 3)) for each in (found - wanted, wanted))
    assert (errors <= 2e-3 * sizes).all(), errors / sizes


def conv_norm(weight=1.0, variance=1.0, mean=0.0):
    model = nn.Sequential(conv(bias=False), nn.BatchNorm2d(16)).eval().half()
    model[1].weight.fill_(weight), model[1].running_var.fill_(variance), model[1].running_mean.fill_(mean)
    return model


@BOTH
def test_small_channels_keep_their_digits(constant):
    scale = nn.Parameter(torch.logspace(-6, 0, 16).view(16, 1, 1))
    model, x = (
        Net(lambda net, x: net.conv(x) * net.scale, conv=conv(), scale=scale).half(),
        torch.randn(IMAGE).half() * 5e3,
    )
    assert_each_channel_is_right((session := ByDefinition(constant)).compile(model)(x), model, x)
    assert_has_layers(session.graphs, [("conv", {"channel_scale": True, "bias_dtype": "float32"})])


@BOTH
@pytest.mark.parametrize(("weight", "variance", "size"), [(3000.0, 0.0, 1e-3), (1e-3, 6e4, 1e3)])
def test_a_second_model_of_the_class_may_have_any_weights(weight, variance, size, constant):
    session, x = ByDefinition(constant), torch.randn(IMAGE).half()
    for model, given in ((conv_norm(), x), (conv_norm(weight, variance), x * size)):
        assert_each_channel_is_right(session.compile(model)(given), model, given)
    assert len(session.graphs) == 1  # so they share their code


def test_a_shift_may_be_too_large_for_float16():
    model = conv_norm(weight=100, mean=1000)  # whose shift is -100,000
    model[0].weight.zero_()[:, 0, 1, 1] = 1
    x = (torch.randn(IMAGE) * 50 + 1000).half()
    assert_each_channel_is_right(ByDefinition().compile(model)(x), model, x)


@BOTH
def test_an_upsampled_layers_taps_may_add_up_to_more_than_float16_holds(constant):
    model = nn.Sequential(nn.Upsample(scale_factor=2), conv(bias=False)).half()
    model[1].weight[:8] = torch.rand(8, 8, 3, 3) * 6e4
    x = torch.randn(IMAGE).half() / 100
    assert_each_channel_is_right((session := ByDefinition(constant)).compile(model)(x), model, x)
    assert_has_layers(session.graphs, [("conv_transpose", {})])


def test_a_norms_weights_under_autocast_stay_in_float32():
    model = Net(lambda net, x: net.norm(x.float()).half(), norm=nn.GroupNorm(2, 8))
    model.norm.weight.fill_(1e5)
    x = torch.randn(IMAGE).half() / 1e4  # which eps keeps small
    assert_each_channel_is_right(
        (session := ByDefinition()).compile(model)(x), Net(lambda net, x: net.norm(x), norm=model.norm), x
    )
    assert_has_layers(session.graphs, [("group_norm", {"dtype": "float16", "affine_dtype": "float32"})])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "step",
    [
        lambda y, zeros: y / zeros,
        lambda y, zeros: y * zeros.reciprocal(),
        lambda y, zeros: y * zeros.rsqrt(),
        lambda y, zeros: y * zeros.log(),
        lambda y, zeros: y / 0,
        lambda y, zeros: y * torch.inf,
    ],
)
def test_an_infinite_scale_gives_inf_and_not_nan(step, dtype):
    zeros = nn.Parameter(torch.arange(16.0).view(16, 1, 1) % 2)
    model = Net(lambda net, x: step(net.conv(x), net.zeros).sigmoid(), conv=conv(), zeros=zeros).to(dtype)
    found, wanted = ByDefinition().compile(model)(x := torch.randn(IMAGE).to(dtype)), model(x)
    assert not found.isnan().any() and (found - wanted).abs().mean() < 0.01


def test_a_norm_that_the_model_writes_out_is_still_taken_in():
    def forward(net, x):
        return (net.conv(x) / (net.variance + 1e-5).sqrt() * (net.variance + 1e-5).rsqrt()).relu()

    model = Net(forward, conv=conv(), variance=nn.Buffer(torch.rand(16, 1, 1) + 0.1))
    assert_like_eager((session := ByDefinition()).compile(model), model, torch.randn(IMAGE))
    assert_has_layers(session.graphs, [("conv", {"activation": "relu"})])


def test_live_weights_follow_every_change():
    model, x = randomized(CASES["bottleneck"].build()), torch.randn(IMAGE)
    compiled = (session := ByDefinition()).compile(model)
    changes = [
        lambda: model.load_state_dict(randomized(CASES["bottleneck"].build(), seed=1).state_dict()),
        lambda: model.first.weight.data.add_(torch.randn(16, 1, 1, 1) * torch.randn(8, 3, 3)),
        lambda: model.norm.running_var.data.mul_(3),
        lambda: setattr(model.second.bias, "data", torch.randn(24)),
    ]
    last = compiled(x)
    for change in changes:
        change()
        assert_like_eager(compiled, model, x)
        assert not torch.allclose(last, last := compiled(x))
    assert len(session.graphs) == 3


def test_constant_weights_are_folded_once_and_for_each_model():
    session, x = ByDefinition(constant_weights=True), torch.randn(IMAGE)
    models = [randomized(CASES["bottleneck"].build(), seed) for seed in range(2)]
    compiled = list(map(session.compile, models))
    for _ in range(2):
        for each, model in zip(compiled, models):
            assert_like_eager(each, model, x)
    assert len(session.graphs) == 3  # so they share their code
    before = compiled[0](x)
    models[0].norm.running_var.data.mul_(3)
    assert torch.equal(compiled[0](x), before)


@pytest.mark.parametrize("kind", [torch.Tensor.clone, nn.Parameter])
def test_an_input_is_no_constant_whatever_its_name_or_type(kind):
    class Model(nn.Conv2d):
        def forward(self, audio_buffers, state_parameters):
            return super().forward(audio_buffers * 2 - 1) * state_parameters["_buffers"]

    compiled = ByDefinition(constant_weights=True).compile(model := Model(8, 8, 3))
    x, state = kind(torch.randn(IMAGE)), {"_buffers": kind(torch.randn(8, 1, 1))}
    for _ in range(2):
        x.normal_(), state["_buffers"].normal_()
        torch.testing.assert_close(compiled(x, state), model(x, state), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "output",
    [
        lambda w: w * 2,
        lambda w: (w * 2)[1:].mT,
        lambda w: (w * 2).chunk(2)[1],
        lambda w: (w * 2).unbind()[0],
        lambda w: w.transpose(0, 1).reshape(-1),
        lambda w: torch.ops.aten._unsafe_view(w * 2, [-1]),
    ],
)
def test_an_output_is_the_callers_own(output):
    model = Net(lambda net, x: (net.conv(x), output(net.conv.weight)), conv=conv())
    compiled, x = ByDefinition(constant_weights=True).compile(model), torch.randn(IMAGE)
    compiled(x)[1].zero_()
    assert_like_eager(compiled, model, x)


def test_a_buffer_that_the_model_changes_is_no_constant():
    model = Net(lambda net, x: net.conv(x) * net.count.add_(1), conv=conv(), count=nn.Buffer(torch.ones(1)))
    twin, compiled, x = copy.deepcopy(model), ByDefinition(constant_weights=True).compile(model), torch.randn(IMAGE)
    for _ in range(3):
        assert_like_eager(compiled, twin, x)


def folded_bytes():
    gc.collect()
    return sum(tensor.nbytes for tensor in folded._by_origin.values())


def test_sizes_share_their_folded_weights_and_a_reset_frees_them():
    model = randomized(CASES["bottleneck"].build())
    compiled = ByDefinition(constant_weights=True).compile(model, dynamic=False)
    compiled(torch.randn(IMAGE))
    first = {tensor.data_ptr() for each in folded._all for made in each.made.values() for tensor in made.constants}
    for batch in (3, 4):
        assert_like_eager(compiled, model, torch.randn(batch, *IMAGE[1:]))
    assert set(constant_addresses) == first and folded_bytes() > model.first.weight.nbytes
    torch.compiler.reset()
    assert not folded_bytes() and not constant_addresses
    model.norm.running_var.data.mul_(3)
    assert_like_eager(compiled, model, torch.randn(IMAGE))


def test_a_model_that_is_dropped_frees_its_weights_and_their_folded_copies():
    session = ByDefinition(constant_weights=True)
    for build in (CASES["bottleneck"].build, lambda: nn.Sequential(conv(size=1))):  # the second needs no copy
        session.compile(model := randomized(build()))(torch.randn(IMAGE))
        storages = [weakref.ref(weight.untyped_storage()) for weight in model.parameters()]
        assert constant_addresses
        del model
        assert not folded_bytes() and not constant_addresses and not any(storage() for storage in storages)


def test_a_prepared_filter_lasts_while_any_compiled_code_holds_its_weight():
    weight = torch.ones(8)
    first, second, address = weight.detach(), weight.detach(), weight.data_ptr()
    constant_addresses.add(first)
    constant_addresses[address]["plan"] = "its filter"  # which a captured CUDA graph may read
    constant_addresses.add(second)
    del first
    assert constant_addresses.get(address) == {"plan": "its filter"}
    del second
    assert address not in constant_addresses


@BOTH
@pytest.mark.parametrize("assign", [False, True])
def test_weights_may_be_swapped_or_assigned(assign, constant):
    # Dynamo drops its own weak references by itself, but only for a backend that is given by name.
    if not hasattr(torch._dynamo.config, setting := "invalidate_compile_context_weakrefs"):
        pytest.skip("this PyTorch keeps weak references of its own")
    model, x = randomized(CASES["bottleneck"].build()), torch.randn(IMAGE)
    with torch._dynamo.config.patch({setting: True}):
        (compiled := ByDefinition(constant).compile(model))(x)
    gc.collect()
    other = randomized(CASES["bottleneck"].build(), seed=1)
    if assign:
        model.load_state_dict(other.state_dict(), assign=True)
    else:
        for ours, theirs in zip(*(each.state_dict(keep_vars=True).values() for each in (model, other))):
            torch.utils.swap_tensors(ours, theirs)
    assert_like_eager(compiled, model, x)
    assert [row.runs_on for row in fe_tuner.pytorch.summary(model)] == ["plan"] * 3
    with pytest.raises(fe_tuner.ArgumentError, match="has not compiled it"):
        fe_tuner.pytorch.summary(other)


@pytest.mark.parametrize("constant", [False, True])
def test_layers_may_compute_another_layers_operand_from_weights_alone(constant):
    def forward(net, x):  # as Swin v2 makes its position bias
        return (
            net.body(x * net.positions(net.table).sigmoid().mean((2, 3), keepdim=True))
            + net.shift(net.table)[0, :, :1, :1]
        )

    def stack(depth):
        return nn.Sequential(*(layer for _ in range(depth) for layer in (conv(8, 8), nn.BatchNorm2d(8), nn.ReLU())))

    table = nn.Buffer(torch.randn(1, 8, 5, 5))
    model = randomized(Net(forward, table=table, positions=stack(2), shift=stack(1), body=stack(3)))
    assert_like_eager((session := ByDefinition(constant)).compile(model), model, torch.randn(IMAGE))
    assert session.calls == (3 if constant else 6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_norms_mean_loses_no_digits(dtype, without_inductor):
    model = nn.Sequential(conv(8, 8, 1, bias=False), nn.BatchNorm2d(8, eps=2**-30)).eval()
    nn.init.dirac_(model[0].weight)
    model[1].running_mean.fill_(30.007)  # which both dtypes round to 30
    with torch.autocast("cpu", dtype):
        y = (session := ByDefinition()).compile(model)(torch.full(IMAGE, 30.0))
    assert session.calls == 1
    torch.testing.assert_close(y.float(), torch.full(IMAGE, -0.007), atol=1e-4, rtol=0)
