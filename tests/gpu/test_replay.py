"""Replay keeps each of its promises. It is made to win, so that no test depends on a time."""

import copy
import gc
import logging
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

torch = pytest.importorskip("torch")

from backend_cases import CASES, example_inputs, randomized  # noqa: E402
from support import run_python  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch_cases import Calling  # noqa: E402

import fe_tuner.pytorch  # noqa: E402
from fe_tuner.pytorch.compile.replay import arena, capture, loans, region  # noqa: E402

from .random_models import fill_free_memory, forced_replay  # noqa: E402

pytestmark = pytest.mark.gpu

CALLS = 9


@pytest.fixture(autouse=True)
def replays():
    """The region of each replay."""
    torch.compiler.reset()
    with forced_replay() as found:
        yield found


def compiled(model, dynamic=None, **options):
    options = {"on_miss": "pytorch", "triton.autotune_pointwise": False} | options
    return torch.compile(model, backend="fe_tuner", dynamic=dynamic, options=options)


def net(*last):
    model = nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 32), *last)
    torch.manual_seed(0)
    for layer in model:
        getattr(layer, "reset_parameters", list)()
    return model.cuda()


def rows(count=16):
    return torch.randn(count, 32, device="cuda")


def close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=2e-4)


def reasons(model):
    return " ".join(row.reason for row in fe_tuner.pytorch.summary(model).regions)


@torch.no_grad()
def test_outputs_are_the_callers_and_inputs_are_anywhere(replays):
    fast = compiled(model := net().eval())
    inputs = [rows(17).flatten()[number : number + 512].view(16, 32) for number in range(CALLS)]
    outputs = [fast(x) for x in inputs]
    with torch.inference_mode():
        outputs += [fast(x) for x in inputs]
    fill_free_memory()
    close(outputs, [model(x) for x in inputs * 2])
    assert len(replays) >= CALLS and fe_tuner.pytorch.summary(model).regions[0].is_replayed


@torch.no_grad()
def test_mutations_and_aliases(replays):
    def function(x, state, wide):
        state.add_(x.sum(0))
        y = x * state + wide
        return y, y[1:], y.t(), y.view(torch.int32), x[2:], x, state, y[:0], 3

    fast, states = compiled(function), [torch.zeros(32, device="cuda") for _ in range(2)]
    for _ in range(CALLS):
        x, wide = rows(), rows().repeat(1, 2)[:, ::2]
        found, wanted = fast(x, states[0], wide), function(x, states[1], wide)
        close(found[:3] + found[4:], wanted[:3] + wanted[4:])
        assert found[5] is x and found[6] is states[0] and found[4].data_ptr() == x[2:].data_ptr()
        found[0].zero_()
        assert not any(each.any() for each in found[1:4])
    assert replays


def test_random_numbers_are_those_of_plain_torch_compile(replays):
    def steps(model):
        fast, found = model(net(nn.Dropout(0.5))), []
        for _ in range(CALLS):
            found += [y := fast(rows()), *torch.autograd.grad(y.sum(), list(fast.parameters()))]
        return [*found, rows()]

    close(steps(compiled), steps(torch.compile))
    assert {each.is_backward for each in replays} == {False, True}


@torch.no_grad()
@pytest.mark.parametrize("constant", [False, True])
def test_weights_on_plans_may_change_move_and_be_replaced(constant, replays, monkeypatch):
    monkeypatch.setattr("fe_tuner.pytorch.choose.plans_win", lambda op, times: True)
    case = CASES["bottleneck"]
    model, [x] = randomized(case.build()).cuda().half(), example_inputs(case, "cuda", torch.half)
    fast = compiled(model, on_miss="tune", limit=2, constant_weights=constant)
    first = next(each for each in model.modules() if isinstance(each, nn.Conv2d))

    def edit_through_data():
        first.weight.data.neg_()
        fe_tuner.pytorch.refresh(model)

    def replace():
        first.weight = nn.Parameter(first.weight.flip(0))

    for change in (
        lambda: None,
        lambda: first.weight.mul_(0.5),
        edit_through_data,
        replace,
        lambda: model.cpu().cuda(),
    ):
        change()
        replays.clear()
        for _ in range(CALLS):
            torch.testing.assert_close(fast(x := x.roll(1, 2)), model(x), atol=0.05, rtol=0.02)
        assert replays
    assert any(row.runs_on == "plan" for row in fe_tuner.pytorch.summary(model))


def accumulate(model, x):
    for half in (x, x + 1):
        model(half).square().mean().backward()


def two_forward_passes(model, x):
    first, second = model(x), model(x + 1)
    second.square().mean().backward()
    first.sin().mean().backward()


def retain_the_graph(model, x):
    loss = model(x).square().mean()
    loss.backward(retain_graph=True)
    model(x + 1).sum().backward()
    loss.backward()


def with_a_hook(model, x):
    (y := model(x)).register_hook(lambda gradient: gradient * 2)
    y.square().mean().backward()


def checkpointed(reentrant):
    return lambda model, x: checkpoint(model, x, use_reentrant=reentrant).square().mean().backward()


STEPS = {
    "accumulation": accumulate,
    "two forward passes": two_forward_passes,
    "retain_graph": retain_the_graph,
    "a hook": with_a_hook,
    "a reentrant checkpoint": checkpointed(True),
    "a checkpoint": checkpointed(False),
}


def assert_trains_alike(fast, model, eager, step):
    kept = []
    for _ in range(CALLS):
        x, found = rows(), []
        for run, own in ((fast, model), (eager, eager)):
            own.zero_grad()
            step(run, leaf := x.clone().requires_grad_())
            found.append([leaf.grad, *(each.grad for each in own.parameters()), *map(torch.clone, own.buffers())])
            with torch.no_grad():
                for parameter in own.parameters():
                    parameter.mul_(0.9)
        assert not any(each.is_lent for arenas in arena._by_stream.values() for each in arenas)
        kept.append(found)
    close(*zip(*kept))


@pytest.mark.parametrize("name", STEPS)
@torch._functorch.config.patch(donated_buffer=False)  # as retain_graph needs under plain torch.compile
def test_training(name, replays):
    model, eager = net(), net()
    assert_trains_alike(compiled(model), model, eager, STEPS[name])
    if name != "a checkpoint":
        assert {each.is_backward for each in replays} == {False, True}


@torch._functorch.config.patch(donated_buffer=False)
def test_saved_tensors_are_used_again_unless_the_program_keeps_one():
    fast, storages = compiled(net()), []

    def step(keep=lambda tensor: None):
        y = fast(rows())
        [*_, saved] = (each for each in y.grad_fn.saved_tensors if each.untyped_storage() in loans.lent_storages)
        storages.append(weakref.ref(saved.untyped_storage()))
        kept = keep(saved)
        del saved, _
        y.sum().backward()
        return kept

    for _ in range(CALLS):
        step()
    assert storages[-1]() is storages[-2]() is not None
    kept = step(torch.detach)
    wanted = kept.clone()
    fast(rows()).sum().backward()
    torch.testing.assert_close(kept, wanted, atol=0, rtol=0, equal_nan=True)


def test_a_gradient_never_lies_in_the_memory_of_a_replayed_forward_pass(replays, monkeypatch):
    monkeypatch.setattr(region, "_obstacles", lambda graph: iter(["a test"] * ("tangents" in str(graph))))
    model, eager = net(nn.Sigmoid()), net(nn.Sigmoid())
    assert_trains_alike(compiled(model), model, eager, accumulate)
    assert {each.is_backward for each in replays} == {False}


def test_a_backward_pass_whose_capture_fails_changes_nothing(monkeypatch):
    def fail(self, key, region, code, inputs, own, saved):
        capture._Recording(region, lambda inputs: inputs[-1].sum().item(), inputs, own, [])

    monkeypatch.setattr(capture.BackwardCapture, "__init__", fail)
    model, eager = net(), net()
    assert_trains_alike(compiled(model), model, eager, with_a_hook)
    assert "could not be captured" in reasons(model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gradients_under_autocast_are_those_of_no_replay(dtype, replays):
    def gradients(**options):
        fast, found = compiled(model := net(), **options), []
        for _ in range(CALLS):
            with torch.autocast("cuda", dtype):
                y = fast(x := rows().requires_grad_())
            found.append(torch.autograd.grad(y.float().square().sum(), [x, *model.parameters()]))
        return found

    torch.testing.assert_close(gradients(), gradients(cuda_graphs=False), atol=0.02, rtol=0.02, check_stride=True)
    assert any(each.casts for each in replays)


def test_blocks_that_share_their_code(replays):
    def blocks():
        return nn.Sequential(net(), net(), net())

    model, eager = blocks(), blocks()
    assert_trains_alike(nn.Sequential(*map(compiled, model)), model, eager, accumulate)
    assert sum(each.is_backward for each in replays) > CALLS


def test_distributed_data_parallel(replays, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, eager = (net(nn.Linear(32, 2**14), nn.Tanh(), nn.Linear(2**14, 32)) for _ in range(2))
        wrapped = nn.parallel.DistributedDataParallel(Calling(model), bucket_cap_mb=1)
        assert_trains_alike(compiled(wrapped), model, eager, with_a_hook)
    finally:
        torch.distributed.destroy_process_group()
    assert {each.is_backward for each in replays} == {False, True}


@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_call_one_model_while_others_wait_for_the_gpu_and_draw_numbers(own_streams, replays):
    fast, done = compiled(model := net().eval()), threading.Event()

    @torch.no_grad()
    def serve(calls):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            pairs = [(x := rows(), fast(x)) for _ in range(calls)]
            close([y for _, y in pairs], [model(x) for x, _ in pairs])

    def disturb():
        while not done.is_set():
            rows()
            torch.cuda.synchronize()

    serve(1)
    with ThreadPoolExecutor(5) as threads:
        disturbing = threads.submit(disturb)
        try:
            for _ in range(2):  # the first time, the others may be done before one has captured
                replays.clear()
                list(threads.map(serve, [60] * 4))
        finally:
            done.set()
        disturbing.result()
    assert len(replays) > 60


@torch.no_grad()
def test_another_thread_may_empty_the_cache_at_any_time(replays):
    fast, done = compiled(model := net().eval()), threading.Event()

    def disturb():
        while not done.wait(0.01):
            torch.cuda.empty_cache()

    fast(rows())
    with ThreadPoolExecutor(1) as thread:
        disturbing = thread.submit(disturb)
        try:
            pairs = [(x := rows(), fast(x)) for _ in range(3000)]
        finally:
            done.set()
        disturbing.result()
    inputs, outputs = map(torch.cat, zip(*pairs))
    close(outputs, model(inputs))


@torch.no_grad()
def test_inside_the_callers_own_capture_it_only_launches(replays):
    fast, x, graph = compiled(model := net().eval()), rows(), torch.cuda.CUDAGraph()
    for _ in range(CALLS):
        fast(x)
    count = len(replays)
    with torch.cuda.graph(graph):
        y = fast(x)
    x.copy_(rows())
    graph.replay()
    close(y, model(x))
    assert len(replays) == count > 0


@torch.no_grad()
@pytest.mark.parametrize("options", [{"cuda_graphs": False}, {"mode": "reduce-overhead"}])
def test_it_can_be_turned_off(options, replays):
    fast = compiled(model := net().eval(), **options)
    for _ in range(CALLS):
        close(fast(x := rows()).clone(), model(x))
    assert not replays and "cuda_graphs is off" in reasons(model)


@torch.library.custom_op("fe_tuner_tests::logged", mutates_args=())
def logged(x: torch.Tensor) -> torch.Tensor:
    logging.getLogger("logged").warning("called")
    return x.clone()


logged.register_fake(torch.empty_like)


@torch.no_grad()
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (logged, "may do work on the host"),
        (lambda x: x.cpu(), "a tensor on the CPU"),
        (lambda x: torch.linalg.eigvalsh(x @ x.T / 100), "not known to work"),
    ],
)
def test_what_cannot_be_captured_runs_and_says_why(function, reason, replays, caplog):
    fast = compiled(model := net(Calling(function)).eval())
    for _ in range(CALLS):
        close(fast(x := rows()), model(x))
    assert not replays and reason in reasons(model)
    assert caplog.text.count("called") == 2 * CALLS * (function is logged)


@torch.library.custom_op("fe_tuner_tests::waits", mutates_args=())
def waits(x: torch.Tensor) -> torch.Tensor:
    return x * x.max().item()


waits.register_fake(torch.empty_like)


@torch.no_grad()
def test_a_capture_that_fails_changes_nothing(replays, monkeypatch):
    monkeypatch.setattr(region, "_obstacles", lambda graph: iter(()))
    fast, other = compiled(model := net(Calling(waits)).eval()), compiled(plain := net().eval())
    for _ in range(CALLS):
        close(fast(x := rows()), model(x))
    assert not replays and "could not be captured" in reasons(model)
    for _ in range(CALLS):
        close(other(x := rows()), plain(x))
    assert replays


def wide():
    return nn.Sequential(nn.Linear(32, 8192), nn.Tanh(), nn.Linear(8192, 32)).cuda().eval()


@torch.no_grad()
def test_sizes_share_their_memory_and_the_least_used_graphs_go(replays):
    def peak(fast):
        fast(rows(100))
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        for count in Random(0).sample(range(4000, 16000), 200):
            for _ in range(5):
                y = fast(x := rows(count))
            close(y[-8:], model(x[-8:]))
        return torch.cuda.max_memory_reserved() - before

    model = wide()
    plain = peak(torch.compile(model, dynamic=True))
    assert peak(compiled(model, dynamic=True)) <= 1.25 * plain and len(replays) >= 20


PEAK = """
import torch
from gpu.random_models import forced_replay
from gpu.test_replay import *
width, count, trains = {}
model = nn.Sequential(*[each for _ in range(8) for each in (nn.Linear(width, width), nn.Tanh())]).cuda()
x = torch.randn(count, width, device="cuda")

def peak(fast):
    def step():
        with torch.autocast("cuda", torch.bfloat16), torch.set_grad_enabled(trains):
            y = fast(x).float().mean()
        if trains:
            y.backward()
            model.zero_grad()

    torch._C._cuda_clearCublasWorkspaces()
    step()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(CALLS):
        step()
    return torch.cuda.max_memory_reserved()

plain = peak(torch.compile(model))
with forced_replay() as replays:
    ours = peak(compiled(model))
assert replays[-1].is_backward == trains and ours <= 1.25 * plain, (plain >> 20, ours >> 20, reasons(model))
"""


@pytest.mark.parametrize("case", [(256, 16, False), (256, 16, True), (1024, 16, True), (512, 2**16, True)], ids=str)
def test_a_step_reserves_little_more_than_with_no_replay(case):
    run_python(PEAK.format(case))


@torch.no_grad()
def test_memory_does_not_grow_with_the_calls(replays):
    def after(calls):
        for _ in range(calls):
            fast(x.clone())
        count = len(replays)
        replays.clear()
        gc.collect()
        return count, torch.cuda.memory_reserved(), sys.getallocatedblocks()

    fast, x = compiled(net().eval()), rows()
    (_, reserved, blocks), (count, later_reserved, later_blocks) = after(100), after(100_000)
    assert count == 100_000 and later_reserved <= reserved and later_blocks < blocks + 5000


SHORT = """
import torch
from gpu.random_models import forced_replay
from gpu.test_replay import *
with forced_replay() as replays:
    with torch.no_grad():
        fast = compiled(model := wide())
        for _ in range(CALLS):
            fast(rows(16000))
        count, reserved = len(replays), torch.cuda.memory_reserved()
        assert count and reserved > 2**28, reasons(model)
        torch.cuda.set_per_process_memory_fraction((reserved + 2**27) / torch.cuda.mem_get_info()[1])
        filler = torch.full((reserved - 2**27,), 255, dtype=torch.uint8, device="cuda")
        del filler
        torch.cuda.empty_cache()
        for _ in range(CALLS):
            y = fast(x := rows(16000))
            close(y[-8:], model(x[-8:]))
        assert len(replays) > count, reasons(model)
    torch.cuda.set_per_process_memory_fraction(1.0)
    model, eager = net(), net()
    assert_trains_alike(compiled(model), model, eager, two_forward_passes)
    assert replays[-1].is_backward, (reasons(model), [each.name for each in replays])
"""


@pytest.mark.parametrize("allocator", ["expandable_segments:False", "expandable_segments:True"])
def test_graphs_give_their_memory_to_any_allocation_that_needs_it(allocator):
    run_python(SHORT, PYTORCH_CUDA_ALLOC_CONF=allocator)


@torch.no_grad()
def test_two_models_of_one_class_each_get_their_own_weights(replays):
    models = [net().eval(), copy.deepcopy(net().eval())]
    models[1][0].weight.neg_()
    for _ in range(CALLS):
        for model in models:
            close(compiled(model)(x := rows()), model(x))
    assert len(replays) > CALLS
