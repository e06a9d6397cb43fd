"""A model in `eval()` that is called without `no_grad` is fused, and autograd still gives eager's results."""

import copy

import pytest

torch = pytest.importorskip("torch")

from backend_cases import IMAGE, Attending, Net, conv, randomized  # noqa: E402
from by_definition import ByDefinition  # noqa: E402
from mode_cases import MODES, modes_now  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from fe_tuner.pytorch.compile import deferring  # noqa: E402

CLOSE = {"atol": 2e-3, "rtol": 2e-3}


@pytest.fixture(autouse=True)
def with_gradients(fresh_compiler):
    deferring._warn.cache_clear()
    with torch.enable_grad():
        yield


def block():
    return randomized(nn.Sequential(conv(), nn.BatchNorm2d(16), nn.Tanh(), conv(16, 8)))


def sides(model, constant=False, **settings):
    """The session, and the compiled model and an eager twin, each with the module that holds its parameters."""
    session, twin = ByDefinition(constant), copy.deepcopy(model)
    return session, [(session.compile(model, **settings), model), (twin, twin)]


def assert_alike(program, pairs, **tolerances):
    found, wanted = ([program(call, module), [p.grad for p in module.parameters()]] for call, module in pairs)
    torch.testing.assert_close(found, wanted, **CLOSE | tolerances)


def warnings_of(caplog):
    return [record.message for record in caplog.records if "without torch.no_grad" in record.message]


@pytest.mark.parametrize("constant", [False, True])
def test_it_is_fused_until_a_gradient_is_asked_for_and_then_trains(constant, caplog):
    (session, pairs), x = sides(randomized(Attending()), constant), torch.randn(IMAGE)
    for _ in range(2):
        assert_alike(lambda call, _: (y := call(x), y.requires_grad, y.relu_()), pairs)
    assert (session.calls, session.passes) == (6, 2) and not warnings_of(caplog)

    def step(call, module):
        (loss := call(x).square().mean()).backward()
        torch.optim.SGD(module.parameters(), lr=0.05).step()
        return loss

    for _ in range(3):
        assert_alike(step, pairs)
    assert session.calls > 9 and "conv_wgrad" in {graph.op for graph in session.graphs}


def second_derivative(call, module):
    [gradient] = torch.autograd.grad(call(X).square().mean(), module[0].weight, create_graph=True)
    gradient.square().sum().backward()


def two_calls_and_a_kept_graph(call, module):
    loss = (call(X) * call(X * 2)).mean()
    loss.backward(retain_graph=True)
    loss.backward()


def an_input_from_its_own_weight(call, module):
    call(X * module[0].weight.mean()).mean().backward()


def two_checkpoints(call, module):
    sum(checkpoint(call, X * n, use_reentrant=False).mean() for n in (1, 2)).backward()


def with_a_hook(call, module):
    module[0].weight.register_hook(lambda gradient: gradient * 3)
    call(X).mean().backward()


X = torch.randn(IMAGE, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "program",
    [second_derivative, two_calls_and_a_kept_graph, an_input_from_its_own_weight, two_checkpoints, with_a_hook],
)
def test_autograd_gives_eagers_gradients(program):
    session, pairs = sides(block())
    pairs[0][0](X)
    assert session.calls == 2
    assert_alike(program, pairs, atol=1e-5)


def test_the_backward_pass_keeps_the_forwards_autocast():
    def program(call, module):
        with torch.autocast("cpu", torch.bfloat16):
            y = call(X)
        y.backward(torch.ones_like(y))

    assert_alike(program, sides(block())[1], atol=0, rtol=0)


def test_outputs_keep_their_kinds_and_sizes_may_vary():
    def forward(net, x):
        y = net.conv(x)
        return y.relu(), y.argmax(1), x * 2, net.other(x).mean(), y.shape[-1] + 1

    def program(call, module):
        outputs = call(X)
        outputs[0].sum().backward()
        return [getattr(each, "requires_grad", each) for each in outputs], call(torch.ones(3, 8, 5, 6))[::2]

    session, pairs = sides(Net(forward, conv=conv(), other=conv()).eval(), dynamic=True)
    assert_alike(program, pairs)
    assert session.calls == 2


def test_a_slice_of_a_container_does_not_count_as_training():
    session, pairs = sides(Net(lambda net, x: net.block[:2](x), block=block()).eval())
    assert_alike(lambda call, _: call(X), pairs)
    assert session.calls == 1


def _with_no_grad(net, x):
    with torch.no_grad():
        scale = net.conv.weight.mean()
    return net.conv(x) * scale


@pytest.mark.parametrize(
    ("words", "forward"),
    [
        ("changes an input or a buffer", lambda net, x: net.conv(x) + net.count.add_(1)),
        ("shares memory", lambda net, x: ((y := net.conv(x))[0], y)),
        ("modes of its own", _with_no_grad),
        ("random numbers", lambda net, x: net.conv(x) * torch.rand(IMAGE[0], 16, 1, 1)),
    ],
)
def test_what_cannot_run_twice_takes_the_training_path_and_says_so_once(words, forward, caplog):
    def program(call, module):
        torch.manual_seed(1)
        for _ in range(2):
            (loss := call(X)[0].square().mean()).backward()
        return loss, module.count

    model = Net(forward, conv=conv(), count=nn.Buffer(torch.ones(1))).eval()
    assert_alike(program, sides(model, options={"fallback_random": True})[1])
    [warning] = warnings_of(caplog)
    assert words in warning


@pytest.mark.parametrize("reason", ["a module trains", "the input has a gradient"])
def test_plain_training_is_not_deferred_and_gets_no_warning(reason, caplog):
    model, x = block(), X.clone().requires_grad_(reason == "the input has a gradient")
    model[0].train(reason == "a module trains")
    session, pairs = sides(model)
    pairs[0][0](x * 2)
    assert "conv_wgrad" in {graph.op for graph in session.graphs} and not warnings_of(caplog)


@pytest.mark.parametrize("name", MODES)
def test_a_model_that_switches_a_mode_gets_its_gradients_and_leaves_the_mode_as_it_was(name, without_inductor):
    def program(call, module):
        for _ in range(3):
            (loss := call(X).float().square().mean()).backward()
        return loss, modes_now()

    before = modes_now()
    session, pairs = sides(Net(lambda net, x: MODES[name](net.conv, x), conv=conv()).eval())
    assert_alike(program, pairs, atol=0.01, rtol=0.01)
    assert session.calls and modes_now() == before
