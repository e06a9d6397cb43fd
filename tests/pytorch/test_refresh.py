"""Constant weights follow the changes that PyTorch counts, and `refresh` follows the rest."""

import copy

import pytest

torch = pytest.importorskip("torch")

from backend_cases import CASES, IMAGE, Net, assert_like_eager, conv, randomized  # noqa: E402
from by_definition import ByDefinition  # noqa: E402
from torch import nn  # noqa: E402

import fe_tuner.pytorch  # noqa: E402
from fe_tuner.gpu.runtime.calls import PreparedFilter  # noqa: E402
from fe_tuner.pytorch.compile.folded import constant_addresses  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh_compiler", "without_inductor")


def bottleneck(seed=0):
    return randomized(CASES["bottleneck"].build(), seed)


def edit_unseen(model):
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) / 4


def take_a_step(model, fused=False):
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    torch.optim.SGD(model.parameters(), lr=0.2, fused=fused).step()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(bottleneck(seed=1).state_dict()),
        torch.inference_mode()(lambda model: model.first.weight.mul_(2)),
        lambda model: model.norm.running_var[:4].mul_(3),
        lambda model: setattr(model.first.weight, "data", torch.randn(16, 8, 3, 3)),
        take_a_step,
        lambda model: take_a_step(model, fused=True),
    ],
)
def test_a_change_that_can_be_seen_needs_no_call(change):
    model, x = bottleneck(), torch.randn(IMAGE)
    before = (compiled := (session := ByDefinition(constant_weights=True)).compile(model))(x)
    change(model)
    assert_like_eager(compiled, model, x)
    assert not torch.allclose(before, compiled(x)) and len(session.graphs) == 3


@pytest.mark.parametrize("given", ["compiled", "module", "method", "compiled method"])
def test_refresh_folds_every_size_again_in_place(given):
    model, session = bottleneck(), ByDefinition(constant_weights=True)
    compiled = session.compile(model.forward if "method" in given else model, dynamic=False)
    inputs = [torch.randn(batch, *IMAGE[1:]) for batch in (2, 3)]
    before, addresses = list(map(compiled, inputs)), set(constant_addresses)
    edit_unseen(model)
    assert not torch.allclose(compiled(inputs[0]), model(inputs[0]), atol=1e-2)
    fe_tuner.pytorch.refresh(compiled if "compiled" in given else model.forward if given == "method" else model)
    for x, old in zip(inputs, before):
        torch.testing.assert_close(compiled(x), model(x), atol=1e-4, rtol=1e-4)
        assert not torch.allclose(compiled(x), old)
    assert set(constant_addresses) == addresses and len(session.graphs) == 6


def test_refresh_does_its_work_at_once_for_a_cuda_graph_to_see():
    model, prepared = bottleneck(), []
    ByDefinition(constant_weights=True).compile(model)(torch.randn(IMAGE))
    for address, filters in constant_addresses.items():
        filters["kernel"] = PreparedFilter(None, lambda stream, address=address: prepared.append(address))
    fe_tuner.pytorch.refresh(model)
    assert set(prepared) == set(constant_addresses) != set()


def test_a_twin_with_equal_weights_keeps_its_own():
    session, x = ByDefinition(constant_weights=True), torch.randn(IMAGE)
    models = [model := bottleneck(), copy.deepcopy(model)]
    compiled = list(map(session.compile, models))
    assert torch.equal(*(each(x) for each in compiled))
    edit_unseen(model)
    fe_tuner.pytorch.refresh(model)
    for each, own in zip(compiled, models):
        assert_like_eager(each, own, x)


def test_refreshing_a_part_reaches_the_model_that_holds_it():
    model, x = bottleneck(), torch.randn(IMAGE)
    (compiled := ByDefinition(constant_weights=True).compile(model))(x)
    edit_unseen(model.first)
    fe_tuner.pytorch.refresh(model.first)
    assert_like_eager(compiled, model, x)


def test_weights_from_inference_mode_can_be_refreshed():
    with torch.inference_mode():
        model, x = bottleneck(), torch.randn(IMAGE)
        (compiled := ByDefinition(constant_weights=True).compile(model))(x)
        model.load_state_dict(bottleneck(seed=1).state_dict())
        fe_tuner.pytorch.refresh(model)
        assert_like_eager(compiled, model, x)


def test_like_formulas_of_the_same_weights_stay_apart():
    def forward(net, x):
        scales = net.a * net.b + net.a, net.a * net.b + net.b, net.a - net.b, net.b - net.a, net.a * 2, net.a * 3
        return torch.stack([x * scale for scale in scales]), net.conv(x)

    a, b = (nn.Parameter(torch.randn(8, 1, 1)) for _ in range(2))
    model = Net(forward, a=a, b=b, conv=conv())
    assert_like_eager(ByDefinition(constant_weights=True).compile(model), model, torch.randn(IMAGE))


def test_refresh_leaves_live_weights_alone_and_refuses_what_is_no_model():
    model, x = bottleneck(), torch.randn(IMAGE)
    (compiled := ByDefinition().compile(model))(x)
    fe_tuner.pytorch.refresh(compiled)
    assert not constant_addresses
    with pytest.raises(fe_tuner.ArgumentError, match="Module or one of its methods, not function"):
        fe_tuner.pytorch.refresh(torch.compile(lambda x: model(x)))
