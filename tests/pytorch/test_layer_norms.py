"""Layer norm and RMS norm under the backend, in the ways that programs use them."""

import copy

import pytest

torch = pytest.importorskip("torch")

from backend_cases import Net, conv, randomized  # noqa: E402
from by_definition import ByDefinition  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

pytestmark = [
    pytest.mark.usefixtures("fresh_compiler", "without_inductor"),
    pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm]),
]


def block(norm):
    def forward(net, x):
        return net.second(net.norm(net.first(x).movedim(1, -1)).movedim(-1, 1))

    return randomized(Net(forward, first=conv(), norm=norm, second=conv(16, 8)))


def ops_if_like_eager(model, run, **settings):
    session, twin = ByDefinition(), copy.deepcopy(model)
    with torch.enable_grad():
        torch.manual_seed(0)
        found = run(session.compile(model, **settings))
        torch.manual_seed(0)
        wanted = run(twin)
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3)
    return {graph.op for graph in session.graphs if "norm" in graph.op}


def gradients(model):
    model(x := torch.randn(2, 8, 9, 7, requires_grad=True)).sin().sum().backward()
    return [x.grad, *(each.grad for each in model.parameters())]


def test_sizes_may_vary(norm):
    @torch.no_grad()
    def run(model):
        return [model(torch.randn(batch, 8, height, 7)) for batch, height in ((2, 9), (3, 5), (4, 11))]

    assert ops_if_like_eager(block(norm(16)), run) == {"layer_norm"}


@pytest.mark.parametrize("frozen", ["norm", "first"])
def test_a_part_may_be_frozen(norm, frozen):
    getattr(model := block(norm(16)).train(), frozen).requires_grad_(False)
    assert ops_if_like_eager(model, gradients) == {"layer_norm", "layer_norm_backward"}


def test_it_may_have_no_weights(norm):
    model = block(norm(16, elementwise_affine=False)).train()
    assert ops_if_like_eager(model, gradients) == {"layer_norm", "layer_norm_backward"}


def test_one_over_two_dimensions_stays(norm):
    assert not ops_if_like_eager(block(norm((7, 16))).train(), gradients)


def test_in_a_checkpoint(norm):
    model = Net(lambda net, x: checkpoint(net.part, x, use_reentrant=False), part=block(norm(16))).train()
    assert len(ops_if_like_eager(model, gradients)) == 2 * (norm is nn.LayerNorm)


def test_a_model_in_eval_mode_may_still_be_differentiated(norm):
    def run(model):
        model(torch.randn(2, 8, 9, 7)).sin().sum().backward()
        return [each.grad for each in model.parameters()]

    assert "layer_norm" in ops_if_like_eager(block(norm(16)), run)


def test_under_transforms(norm):
    part = block(norm(16))
    tangents = Net(lambda net, x: torch.func.jvp(net.part, (x,), (x.cos(),)), part=part)
    mapped = Net(lambda net, x: torch.vmap(net.part)(x[:, None]), part=part)
    for model in (mapped, tangents)[: 1 + (norm is nn.RMSNorm)]:  # Dynamo fails on a layer norm's tangents
        ops_if_like_eager(model, torch.no_grad()(lambda model: model(torch.randn(2, 8, 9, 7))))
