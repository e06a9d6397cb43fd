"""The compiler backend on real plans. Every plan is made to win, so that no test depends on a time."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")

import training_cases  # noqa: E402
from attention_cases import VARYING  # noqa: E402
from backend_cases import CASES, Net, example_inputs, flat, randomized  # noqa: E402
from model_checks import faults_of  # noqa: E402
from real_models import REAL_MODELS  # noqa: E402
from support import command, run_python  # noqa: E402
from torch import nn  # noqa: E402

import fe_tuner.pytorch  # noqa: E402
from fe_tuner.gpu.runtime import compiler  # noqa: E402
from fe_tuner.gpu.runtime.branches import Branch  # noqa: E402
from fe_tuner.workers import ahead  # noqa: E402
from fe_tuner.workers.pool import ProcessPool  # noqa: E402

from .random_models import fill_free_memory, forced_replay, outcome  # noqa: E402

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def plans_win(monkeypatch):
    monkeypatch.setattr("fe_tuner.pytorch.choose.plans_win", lambda op, times: True)
    torch.compiler.reset()
    with torch.no_grad():
        yield


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="fe_tuner", dynamic=dynamic, options={"limit": 2} | options)


def on_plans(model):
    return [row.graph for row in fe_tuner.pytorch.summary(model) if row.runs_on == "plan"]


def assert_as_right_as_eager(ours, model, *inputs):
    with torch.autocast("cuda", enabled=False):
        exact = flat(copy.deepcopy(model).double()(*(tensor.double() for tensor in inputs)))
    found, eager = (flat(side(*(tensor.clone() for tensor in inputs))) for side in (ours, model))
    for one, other, wanted in zip(found, eager, exact, strict=True):
        assert (one.dtype, one.stride()) == (other.dtype, other.stride())
        assert (one - wanted).norm() <= 2 * (other - wanted).norm() + 1e-4 * wanted.norm()


def built(name, dtype=torch.float16):
    return randomized(CASES[name].build()).to("cuda", dtype), *example_inputs(CASES[name], "cuda", dtype)


@pytest.mark.parametrize(("number", "name"), list(enumerate(CASES)))
def test_a_rewrite_runs_on_plans(number, name):
    model, *inputs = built(name, torch.bfloat16 if number % 3 == 2 else torch.float16)
    assert_as_right_as_eager(compiled(model, constant_weights=bool(number % 2)), model, *inputs)
    assert sorted({graph.split("(")[0] for graph in on_plans(model)}) == sorted({op for op, _ in CASES[name].layers})


@pytest.mark.parametrize("name", ["diffusion block", "upsampling"])
def test_autocast(name):
    model, *inputs = built(name, torch.float32)
    with torch.autocast("cuda"):
        assert_as_right_as_eager(compiled(model, constant_weights=True), model, *inputs)
    assert len(on_plans(model)) == len(CASES[name].layers)
    in_float32 = [graph for graph in on_plans(model) if " dtype='float32'" in graph]
    assert len(in_float32) == (name == "diffusion block")  # the input's own norm


@pytest.mark.parametrize("constant", [False, True])
def test_cuda_graphs_of_inductor_and_of_the_caller(constant):
    model = randomized(nn.Sequential(nn.Conv2d(3, 16, 7, 2, 3), nn.BatchNorm2d(16), nn.ReLU())).cuda().half()
    x, options = torch.randn(8, 3, 64, 64).cuda().half(), {"constant_weights": constant, "limit": 6}
    theirs, plain = compiled(model, mode="reduce-overhead", **options), compiled(model, **options)
    plain(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = plain(x)
    for _ in range(4):
        x.normal_()
        model[1].running_var.data.mul_(1.5), model[0].weight.data.neg_()
        fe_tuner.pytorch.refresh(model)
        assert_as_right_as_eager(theirs, model, x)
        assert_as_right_as_eager(lambda _: graph.replay() or y, model, x)


@pytest.mark.parametrize("on_miss", [None, "tune", "nearest", "pytorch", "error"])
def test_each_size_of_a_dynamic_model_goes_by_on_miss(on_miss):
    model, x = built("bottleneck")
    compiled(model)(x)
    ours, other = (
        compiled(model, dynamic=True, **{"on_miss": on_miss} if on_miss else {}),
        torch.randn(5, 8, 12, 6).to(x),
    )
    assert_as_right_as_eager(ours, model, x)
    if on_miss == "error":
        with pytest.raises(fe_tuner.CacheMiss):
            ours(other)
    else:
        assert_as_right_as_eager(ours, model, other)
        assert len(set(on_plans(model))) == (3 if on_miss == "pytorch" else 6)


@pytest.mark.parametrize("name", ["packed and causal", "a repeated mask", "keys of one length"])
def test_attention_has_a_plan_at_each_size_and_in_a_capture(name):
    model = Net(lambda net, x: VARYING[name](x))
    ours = compiled(model)
    for length in (24, 40, 72):
        assert_as_right_as_eager(ours, model, x := torch.randn(2, length, 192, dtype=torch.float16, device="cuda"))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ours(x)
    assert_as_right_as_eager(lambda _: graph.replay() or y, model, x)
    rows = fe_tuner.pytorch.summary(model)
    assert {row.runs_on for row in rows} == {"plan"} and len({row.graph for row in rows}) == 3, rows


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("build", REAL_MODELS)
def test_a_real_architecture(build, constant):
    torch.manual_seed(0)
    model, inputs = build()
    model, inputs = model.eval().cuda().half(), [tensor.cuda().half() for tensor in inputs]
    ours = compiled(model, constant_weights=constant, limit=1 + constant)
    ours(*inputs)
    fill_free_memory()
    assert_as_right_as_eager(ours, model, *inputs)
    assert on_plans(model)


# In 102, attention's gradient is transposed. In 279, a residual comes from the kernel before. 314 reflects its padding.
@pytest.mark.parametrize("seed", [0, 1, 2, 3, 102, 279, 314, 500, 506, 512, 514])
def test_a_random_model(seed, cache):
    own, shared, winners, _ = outcome(cache, seed)
    assert winners and not own and not any("is off" in fault for fault in shared)


def test_upsampling_picks_the_right_pixels_at_every_length():
    model = Net(lambda net, x: net.conv(net.up(x)[..., 1:]), up=nn.Upsample(scale_factor=2), conv=nn.Conv1d(8, 8, 3))
    ours = compiled(model.cuda(), dynamic=True, on_miss="pytorch")
    for length in range(41, 141):
        x = torch.randn(2, 8, length).cuda()
        torch.testing.assert_close(ours(x), model(x), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("way", ["the backend", "accelerate"])
def test_a_gradient_passes_through_buffers_that_inductor_would_pad(way):
    def forward(net, x):
        y = net.norm((y := net.first(x)) * y.sigmoid())
        y = y * y.sigmoid() + x[:1]
        return net.second(torch.cat([y, y.flip(-1)]))

    def gradient(run, x):
        with torch.enable_grad():
            y = run(x := x.clone().requires_grad_())
            fill_free_memory()
            return torch.autograd.grad(y.double().sin().sum(), x)[0]

    parts = {"first": nn.Conv2d(3, 3, 3, padding=1), "second": nn.Conv2d(3, 3, 3, padding=1, padding_mode="replicate")}
    model = Net(forward, norm=nn.GroupNorm(3, 3), **parts).cuda().half().to(memory_format=torch.channels_last)
    x = torch.randn(3, 22, 20, 3).cuda().half().movedim(-1, 1)  # a sample's 1,320 elements fill no whole cache lines
    exact = gradient(copy.deepcopy(model).double(), x.double())
    ours = (
        compiled(model) if way == "the backend" else torch.compile(fe_tuner.pytorch.accelerate(model, on_miss="tune"))
    )
    assert (gradient(ours, x) - exact).norm() < 0.02 * exact.norm() and len(on_plans(model)) >= 6


def assert_trains_on_plans(case, number, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)  # or float32 linear layers are left alone
    made = []
    drawn = case.drawn(autocast=(torch.bfloat16, torch.float16, None)[number % 3], channels_last=number % 2)
    with forced_replay() as replays:
        faults = faults_of(drawn, "cuda", lambda model: made.append(model) or compiled(model), fill_free_memory, 5)
    assert not faults and {each.is_backward for each in replays} == {False, True}
    assert {graph.split("(")[0] for graph in on_plans(made[0])} >= {op for op, _ in case.layers}
    return list(fe_tuner.pytorch.summary(made[0]))


@pytest.mark.parametrize(("number", "name"), list(enumerate(training_cases.CASES)))
def test_training_runs_on_fused_plans(number, name, monkeypatch):
    assert_trains_on_plans(training_cases.CASES[name], number, monkeypatch)


@pytest.mark.parametrize(("number", "name"), list(enumerate(training_cases.WITH_SUMS))[:5])
def test_products_make_the_sums_in_training(number, name, monkeypatch, small_layers_make_sums):
    rows = assert_trains_on_plans(training_cases.WITH_SUMS[name], number, monkeypatch)
    assert any("sums=" in row.graph and row.runs_on == "plan" for row in rows), "\n".join(map(str, rows))


def test_a_residual_network_learns_real_digits_as_in_eager():
    """Its losses follow eager's as closely as those of two seeds of eager follow each other."""
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    images, labels = torch.tensor(digits.images[:, None] / 8 - 1).float().cuda(), torch.tensor(digits.target).cuda()

    @torch.enable_grad()
    def losses(seed, compile):
        torch.manual_seed(seed)
        blocks = training_cases.residual_block(16, 16), training_cases.residual_block(16, 32, 2)
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
        model = nn.Sequential(training_cases.normed(1, 16), nn.ReLU(), *blocks, *head).cuda()
        run, optimizer, found = compile(model), torch.optim.SGD(model.parameters(), 0.02, 0.9), []
        for batch in torch.randint(len(labels), (300, 64), generator=torch.Generator().manual_seed(0)).cuda():
            with torch.autocast("cuda", torch.bfloat16):
                loss = nn.functional.cross_entropy(run(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            found.append(loss.detach())
        return torch.stack(found), model.eval()(images).argmax(1).eq(labels).float().mean()

    (ours, accuracy), (eager, _), (other, _) = losses(0, compiled), losses(0, lambda m: m), losses(1, lambda m: m)
    assert (ours - eager).norm() <= (other - eager).norm() and accuracy > 0.98


def test_a_model_in_eval_mode_is_fused_without_no_grad():
    model, x = built("bottleneck", torch.float32)
    with torch.enable_grad():
        ours = compiled(model)
        ours(x)
        assert any("activation" in graph for graph in on_plans(model))
        for _ in range(2):
            found, wanted = (
                torch.autograd.grad(side(x).square().sum(), model.first.weight)[0] for side in (ours, model)
            )
            assert (found - wanted).norm() < 0.02 * wanted.norm()


SHIP = """
import pytest, torch, fe_tuner.pytorch
from backend_cases import Attending, randomized
from fe_tuner.plans import tuning
from fe_tuner.pytorch import choose, comparing
choose.plans_win = lambda op, times: True
model = randomized(Attending(), seed=len(sys.argv[1])).cuda().half()
inputs = [torch.randn(size).cuda().half() for size in ((2, 8, 16, 16), (3, 8, 24, 20), (4, 8, 20, 12))]
if sys.argv[1] == "save":
    sys.exit(fe_tuner.pytorch.save(model, sys.argv[2], [(x,) for x in inputs[:2]], constant_weights=True, limit=3))
import triton, torch._dynamo.convert_frame
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
torch._dynamo.convert_frame.compile_frame = None
fast = fe_tuner.pytorch.load(model, sys.argv[2])
with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
    for module, name in ((tuning, "search"), (comparing, "_measure"), (triton, "compile")):
        patch.setattr(module, name, None)
    patch.setattr(CachingAutotuner, "benchmark_all_configs", None)
    for x in inputs:
        if x is inputs[2]:  # a new size is checked and timed
            patch.undo()
        torch.testing.assert_close(fast(x), model(x), atol=0.05, rtol=0.02)
print(sum(row.runs_on == "plan" for row in fe_tuner.pytorch.summary(fast)))
"""


def test_a_saved_model_runs_in_a_new_process_with_no_tracing_compiling_or_timing(tmp_path):
    run_python(SHIP, "save", tmp_path / "model.zip")
    empty = {name: str(tmp_path / name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FE_TUNER_CACHE")}
    assert run_python(SHIP, "serve", tmp_path / "model.zip", **empty).split() == [str(4 * 3)]  # layers, sizes


SERVE = """
import torch, fe_tuner.pytorch, fe_tuner.pytorch.choose
from backend_cases import CASES, example_inputs, randomized
from torch._dynamo.utils import counters
fe_tuner.pytorch.choose.plans_win = lambda op, times: True
torch.manual_seed(0)
case = CASES["bottleneck"]
model, [x] = randomized(case.build()).cuda().half(), example_inputs(case, "cuda", torch.half)
options = dict(zip(("cache", "on_miss", "record_misses"), sys.argv[1:]), constant_weights=True)
with torch.no_grad():
    found = torch.compile(model, backend="fe_tuner", options=options)(x)
    torch.testing.assert_close(found, model(x), atol=0.05, rtol=0.02)
on_plans = sum(row.runs_on == "plan" for row in fe_tuner.pytorch.summary(model))
print(on_plans, counters["aot_autograd"]["autograd_cache_hit"])
"""


def test_misses_are_recorded_tuned_and_served_from_a_bundle_and_inductors_cache(tmp_path, cache):
    misses, bundle, own = (
        tmp_path / "misses.yaml",
        tmp_path / "plans.zip",
        {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "i")},
    )
    assert run_python(SERVE, cache, "pytorch", misses, **own).split() == ["0", "0"]
    command("tune", misses, "--limit", 2)
    command("cache", "export", bundle)
    for hits in "01":  # the first code had no plans, so it must not be found again
        assert run_python(SERVE, bundle, "error", **own).split() == ["3", hits]


def test_a_models_candidates_are_compiled_ahead_in_other_processes(monkeypatch):
    handed_over, collect = [], ahead.collect
    monkeypatch.setattr(ahead, "_pool", functools.cache(lambda device: ProcessPool(4, int)))
    monkeypatch.setattr(ahead, "collect", lambda *search: handed_over.append(collect(*search)) or handed_over[-1])
    compiler._compiled.cache_clear()
    model, x = built("activations")
    assert_as_right_as_eager(compiled(model, limit=3), model, x)
    assert len(on_plans(model)) == 6 and not handed_over[0] and any(handed_over)
    assert not compiler.handed_over  # the last search took all its kernels


@torch.enable_grad()
def test_weight_gradients_run_beside_the_rest_in_the_callers_graph(monkeypatch):
    def gradients():
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = fast(x).float().square().mean()
        return torch.autograd.grad(loss, list(model.parameters()))

    branches, launch = [], Branch.launch
    monkeypatch.setattr(Branch, "launch", lambda *given: branches.append(launch(*given)))
    model = nn.Sequential(*(training_cases.residual_block(32, 32) for _ in range(4))).cuda()
    fast, x = compiled(model, cuda_graphs=False), torch.randn(16, 32, 48, 48, device="cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        gradients()
        assert not branches
        with torch.cuda.graph(graph, stream=stream):
            found = gradients()
        assert len(branches) == 7
        for _ in range(20):
            x.normal_()
            graph.replay()
            for ours, launched in zip(found, gradients()):
                assert (ours - launched).norm() <= 0.01 * launched.norm()


def test_blocks_that_are_compiled_one_by_one_train_on_plans_at_each_ones_size():
    def by_block(model):
        for block in model.part:
            block.compile(backend="fe_tuner", options={"limit": 2})
        made.append(model)
        return model

    case = training_cases.Case(lambda: nn.Sequential(*(training_cases.residual_block(stride=2) for _ in range(2))), [])
    drawn, made = case.drawn(autocast=torch.bfloat16), []
    with forced_replay() as replays:
        faults = faults_of(drawn, "cuda", by_block, fill_free_memory, 5)
    assert not faults and {each.is_backward for each in replays} == {False, True}
    assert any(graph.startswith("conv_wgrad") and "3, 8, 3, 2" in graph for graph in on_plans(made[0]))


ONE_OF_TWO_RANKS = """
import copy, torch
from torch import nn
from gpu.random_models import forced_replay
from gpu.test_backend import compiled
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
torch.backends.cudnn.allow_tf32 = False
torch.manual_seed(0)
whole = nn.Sequential(nn.Conv2d(8, 16, 3, bias=False), nn.BatchNorm2d(16), nn.SiLU(), nn.Conv2d(16, 8, 3)).cuda()
fast = compiled(part := nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole)))
with forced_replay():
    for _ in range(5):
        x = torch.randn(2, 3, 8, 12, 12, device="cuda") + torch.arange(2, device="cuda").view(2, 1, 1, 1, 1)
        found, wanted = fast(x[rank]), whole(x.flatten(0, 1))
        gradients = torch.autograd.grad(found.square().sum(), list(part.parameters()))
        for gradient in gradients:
            torch.distributed.all_reduce(gradient)
        exact = torch.autograd.grad(wanted.square().sum(), list(whole.parameters()))
        expected = [wanted.chunk(2)[rank], *exact, *whole.buffers()]
        for ours, theirs in zip([found, *gradients, *part.buffers()], expected, strict=True):
            assert (ours - theirs).float().norm() <= 1e-3 * theirs.float().norm()
torch.distributed.destroy_process_group()
"""


def test_sync_batch_norm_on_two_ranks_is_batch_norm_of_the_whole_batch(tmp_path):
    def run(rank):
        run_python(ONE_OF_TWO_RANKS, rank, tmp_path / "store", GLOO_SOCKET_IFNAME="lo")

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(run, range(2)))
