"""Training programs as people write them. Each must leave the weights, buffers and gradients that eager leaves."""

import copy
import functools

import pytest

torch = pytest.importorskip("torch")

from backend_cases import Net, randomized  # noqa: E402
from by_definition import ByDefinition  # noqa: E402
from torch import nn  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh_compiler")

X = torch.randn(3, 8, 20, generator=torch.Generator().manual_seed(0))


def loss(y):
    return y.float().sin().sum()


def left_by(program, model, compile):
    with torch.enable_grad():
        program(model, compile)
    found = model.state_dict() | {f"gradient of {name}": each.grad for name, each in model.named_parameters()}
    return {name: each.full_tensor() if hasattr(each, "full_tensor") else each for name, each in found.items()}


def assert_like_eager(program, tolerance=1e-4):
    torch.manual_seed(0)
    first = nn.Sequential(nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8), nn.ReLU())
    second = nn.Sequential(nn.Conv1d(8, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv1d(8, 4, 1))
    model = randomized(Net(lambda net, x: net.second(net.first(x)), first=first, second=second)).train()
    session = ByDefinition()
    wanted, found = left_by(program, copy.deepcopy(model), lambda code: code), left_by(program, model, session.compile)
    torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance)
    assert any(graph.op == "conv_wgrad" for graph in session.graphs) and session.calls


def accumulating(model, compile):
    fast = compile(model)
    (loss(fast(X)) + loss(fast(X * 2))).backward()
    loss(fast(-X)).backward()


def retaining_the_graph(model, compile):
    (total := loss(compile(model)(X))).backward(retain_graph=True)
    total.backward()


def with_a_hook_that_makes_saved_tensors_contiguous(model, compile):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda tensor: tensor):
        total = loss(compile(model)(X))
    total.backward()


def inside_a_checkpoint(model, compile):
    loss(checkpoint(compile(model), X, use_reentrant=False)).backward()


@pytest.mark.parametrize(
    "program", [accumulating, retaining_the_graph, with_a_hook_that_makes_saved_tensors_contiguous, inside_a_checkpoint]
)
def test_saved_tensors_last_as_long_as_they_are_needed(program):
    assert_like_eager(program)


def validating_and_then_freezing(model, compile):
    loss((fast := compile(model))(X)).backward()
    with torch.no_grad():
        fast.eval()(X)
        fast.train()(X * 3)
    model.first.requires_grad_(False)
    loss(fast(X)).backward()


def with_a_hook_on_a_gradient(model, compile):
    def forward(x):
        (y := model.first[0](x)).register_hook(lambda gradient: gradient * 2 + 1)
        return model.second(model.first[1:](y))

    loss(compile(forward)(X)).backward()


def with_a_selective_checkpoint(model, compile):
    saves = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.convolution.default])
    loss(compile(lambda x: checkpoint(model.second, x, use_reentrant=False, context_fn=saves))(X)).backward()


def with_a_memory_budget(model, compile):
    with torch._functorch.config.patch(activation_memory_budget=0.3):
        loss(compile(model)(X)).backward()


def with_the_optimizer_compiled_too(model, compile):
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step(x):
        optimizer.zero_grad()
        loss(model(x)).backward()
        optimizer.step()

    for x in (X, X * 2, -X):
        compile(step)(x)


def with_a_penalty_through_func(model, compile):
    penalty = compile(lambda x: torch.func.grad(lambda x: loss(model.second(x)))(x).square().sum())
    penalty(X).backward()


def with_a_penalty_through_autograd(model, compile):
    def penalty(x):
        return torch.autograd.grad(loss(model(x)), x, create_graph=True)[0].square().sum()

    if not hasattr(torch._dynamo.config, "trace_autograd_ops"):
        pytest.skip("this PyTorch cannot compile autograd.grad")
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        compile(penalty)(X.clone().requires_grad_()).backward()


def under_ddp(model, compile):
    fast = compile(wrapped := nn.parallel.DistributedDataParallel(model))
    with wrapped.no_sync():
        loss(fast(X)).backward()
    loss(fast(-X)).backward()


def under_fsdp(model, compile):
    sharded = fully_shard(nn.Sequential(compile(model)), mesh=init_device_mesh("cpu", (1,)))
    for x in (X, -X):
        loss(sharded(x)).backward()


@pytest.mark.parametrize(
    "program",
    [
        *(validating_and_then_freezing, with_a_hook_on_a_gradient, with_a_selective_checkpoint, with_a_memory_budget),
        *(with_the_optimizer_compiled_too, with_a_penalty_through_func, with_a_penalty_through_autograd),
        *(under_ddp, under_fsdp),
    ],
)
def test_a_program_trains_as_in_eager(program, process_group, without_inductor):
    assert_like_eager(program, 1e-3)


def test_a_loss_scaler_skips_the_step_that_overflows(without_inductor):
    def program(model, compile):
        optimizer, fast = torch.optim.SGD(model.parameters(), 1e-3), compile(model)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**15 * 1.9, backoff_factor=2.0**-14)
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                total = fast(X).float().sum()
            scaler.scale(total).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == pytest.approx(3.8)

    assert_like_eager(program, 0.1)
