"""Random webs of pointwise steps after a layer keep their results, however much of them a fusion takes in."""

from random import Random

import pytest

torch = pytest.importorskip("torch")

from backend_cases import CASES, Net, assert_like_eager, example_inputs, randomized  # noqa: E402
from by_definition import ByDefinition  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh_compiler", "without_inductor")

OF_ONE = [
    *(torch.sin, torch.cos, torch.neg, torch.abs, torch.erf, torch.square, torch.sigmoid, torch.clone, torch.floor),
    *(F.relu, F.gelu, F.silu, F.softplus, F.hardswish, F.hardtanh, F.relu6, F.selu, F.mish),
    lambda x: F.softplus(x, 2.0),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: F.leaky_relu(x, -0.5),
    lambda x: (x.abs() + 1).rsqrt(),
    lambda x: (x.square() + 1).log(),
    lambda x: x.clamp(-0.5, 2),
    lambda x: 2 ** x.tanh(),
    lambda x: 1.5 - x,
    lambda x: x / 1,
    lambda x: x.double().float(),
    lambda x: x.reshape(x.shape),
]
OF_TWO = [
    *(torch.add, torch.add, torch.sub, torch.mul, torch.mul, torch.maximum, torch.minimum),
    lambda a, b: torch.sub(a, b, alpha=0.5),
    lambda a, b: torch.rsub(a, b, alpha=2),
    lambda a, b: a / (b.abs() + 1),
    lambda a, b: (a.abs() + 1) ** b.tanh(),
]


def drawn(random):
    """A model and its inputs. Each step reads recent values, weights and inputs, in shapes that broadcast."""
    batch, rows, columns = random.choice([1, 4]), random.choice([1, 4, 4]), random.choice([3, 4])
    linear = Net(lambda net, x: net.part(x.movedim(1, -1)).movedim(-1, 1), part=nn.Linear(4, 4))
    layer, shape = random.choice([nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), linear]), (batch, 4, rows, columns)
    shapes = [
        (),
        (1,),
        (4, 1, 1),
        (1, 4, 1, 1),
        (batch, 4, 1, 1),
        (batch, 1, 1, 1),
        (columns,),
        shape[1:],
        shape,
        shape,
    ]
    weights = {name: nn.Parameter(torch.randn(random.choice(shapes))) for name in "ab"}
    inputs = [torch.randn(each) for each in (shape, *random.choices(shapes, k=2))]
    steps = [
        (random.choice(OF_ONE), [-1]) if random.random() < 0.45
        else (random.choice(OF_TWO), random.sample([-1, random.choice([0, 1, 2, 3, 4, 5, -1, -2, -3])], 2))
        for _ in range(random.randint(1, 7))
    ]  # fmt: skip

    def run(net, *inputs):
        values = [net.a, net.b, *inputs, net.layer(inputs[0])]
        for function, places in steps:
            values.append(function(*(values[place] for place in places)))
        return values[-1].contiguous()

    return randomized(Net(run, layer=layer, **weights)), inputs


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_a_web_of_steps_keeps_its_result(first):
    expressions = 0
    for seed in range(first, first + 10):
        torch.manual_seed(seed)
        torch.compiler.reset()
        (model, inputs), session = drawn(Random(seed)), ByDefinition(constant_weights=seed % 3 == 0)
        compiled = session.compile(model, dynamic=seed % 4 == 0)
        assert_like_eager(compiled, model, *inputs, msg=lambda text, seed=seed: f"seed {seed}: {text}")
        expressions += sum("epilogue" in graph.arguments for graph in session.graphs)
    assert expressions >= 2


def test_a_fusion_whose_operand_has_another_shape_than_its_graphs_is_not_made(monkeypatch):
    monkeypatch.setattr("fe_tuner.pytorch.compile.fusing.proposal.flat", lambda node: node)
    session, model = ByDefinition(), CASES["Snake"].build()
    with torch.no_grad():
        assert_like_eager(session.compile(model), model, *example_inputs(CASES["Snake"]))
    assert session.graphs and "sin" not in repr(session.graphs)
