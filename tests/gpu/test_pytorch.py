"""Accelerated calls and models are as close to float64 as PyTorch's own, in each way that PyTorch runs them."""

import copy
import importlib.util
import re
from unittest import mock

import pytest
from support import command, run_python

import fe_tuner
from fe_tuner.cache import open_store
from fe_tuner.cache.entry import Comparison
from fe_tuner.gpu.system.device import open_device
from fe_tuner.workload.reader import read_workloads

torch = pytest.importorskip("torch")

from attention_cases import STRIDED  # noqa: E402
from torch import nn  # noqa: E402
from torch._inductor.utils import run_and_get_code  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch_cases import CALLS, PADDING_MASK, Calling, gradients  # noqa: E402

from benchmarks.pytorch import zoo  # noqa: E402
from fe_tuner.pytorch import accelerate, aten, native, op, summary, trace  # noqa: E402
from fe_tuner.pytorch.comparing import example_inputs  # noqa: E402
from fe_tuner.pytorch.compile import backend as fe_tuner_backend  # noqa: E402
from fe_tuner.pytorch.eager import routes  # noqa: E402
from fe_tuner.pytorch.peers import Peer  # noqa: E402

pytestmark = pytest.mark.gpu


def store_plans(cache, traced, plan_us=500.0, pytorch_us=1000.0):
    """Tunes, and stores times of our choosing, so that the choice does not depend on a timing."""
    traced.save(cache.with_name("traced.yaml"))
    store = open_store(cache)
    for _, graph, options, *_ in read_workloads([cache.with_name("traced.yaml")]):
        fe_tuner.tune(graph, limit=3, **options.restrictions._asdict())
        for entry in store.entries(graph.key):
            times = tuple(
                Comparison(Peer().name(graph, False) + way, plan_us, pytorch_us) for way in ("", ", compiled")
            )
            store.add(entry.key, entry._replace(comparisons=times, created=entry.created + 1).encode())


def on_plans(model):
    return [row.runs_on == "plan" for row in summary(model)]


def error(found, exact):
    assert found.shape == exact.shape
    return ((found.double() - exact).norm() / exact.norm()).item()


def assert_as_close(ours, theirs, exact):
    for number, (our, their, wanted) in enumerate(zip(ours, theirs, exact, strict=True)):
        assert our.dtype == their.dtype
        assert error(our, wanted) <= 1.5 * error(their, wanted) + 2e-4, number


def calling(case):
    return Calling(lambda *tensors: getattr(nn.functional, case.function)(*tensors, **case.settings))


@pytest.mark.parametrize("name", CALLS)
def test_each_kind_of_call_eager_compiled_and_as_an_operator(name, cache):
    case, model = CALLS[name], calling(CALLS[name])

    def run(module, dtype=torch.float16):
        tensors, _ = case.arguments("cuda", dtype)
        return gradients(module(*tensors), tensors)

    theirs, exact = run(model), run(model, torch.float64)
    store_plans(cache, trace(model, *case.arguments("meta", torch.float16)[0]))
    accelerate(model, on_miss="error")
    assert_as_close(run(model), theirs, exact)
    assert all(on_plans(model)), summary(model)

    known = set(op.layers)
    assert_as_close(run(torch.compile(model, backend="aot_eager", fullgraph=True)), theirs, exact)
    assert op.layers.keys() > known
    for layer in op.layers.keys() - known:
        inputs = example_inputs(op.layers[layer].graph, open_device())
        torch.library.opcheck(op.RUN, (layer, inputs, []), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("name", STRIDED)
def test_attentions_result_is_laid_out_as_pytorchs_kernel_would(name, dtype):
    operands = STRIDED[name](lambda *shape: torch.randn(shape, dtype=dtype, device="cuda"))
    ours = native.result_of(call := aten.describe(aten.ATTENTION, operands, ((), {}), None))
    assert ours.has_strides(aten.ATTENTION.original(*operands)[(None,) * call.added_dimensions].stride())


@pytest.mark.parametrize("backend", [None, "fe_tuner"])
def test_float32_attention_is_exact_unless_products_may_use_tf32(backend, cache):
    case, model = CALLS["packed heads"], calling(CALLS["packed heads"])

    def run(module, dtype=torch.float32):
        tensors, _ = case.arguments("cuda", dtype)
        return gradients(module(*tensors), tensors)

    exact, traced = run(model, torch.float64), trace(model, *case.arguments("meta", torch.float32)[0])
    with pytest.raises(fe_tuner.CacheMiss):
        run(accelerate(copy.deepcopy(model), on_miss="error"))
    store_plans(cache, traced)
    fast = torch.compile(model, backend=fe_tuner_backend) if backend else accelerate(model)
    with mock.patch.object(routes.Route, "__init__", autospec=True, side_effect=routes.Route.__init__) as made:
        assert max(map(error, run(fast), exact)) < 3e-6
    assert made.called  # which happens only for a call that has a plan


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_row_that_has_only_the_lowest_value_spoils_no_other(dtype, cache):
    model = calling(PADDING_MASK)

    def run(dtype):
        tensors, _ = PADDING_MASK.arguments("cuda", dtype)
        return gradients(model(*tensors) * (torch.arange(48, device="cuda") != 5)[:, None], tensors)

    theirs, exact = run(dtype), run(torch.float64)
    store_plans(cache, trace(model, *PADDING_MASK.arguments("meta", dtype)[0]))
    accelerate(model, on_miss="error")
    assert_as_close(run(dtype), theirs, exact)
    assert all(on_plans(model))


def small(dtype=torch.float32):
    torch.manual_seed(0)
    layers = (nn.Conv2d(8, 32, 3, padding=1), nn.GELU(), nn.Conv2d(32, 32, 3, 2, groups=4, bias=False))
    return nn.Sequential(*layers).to("cuda", dtype), torch.randn(4, 8, 20, 20, device="cuda").to(dtype)


def results(model, x):
    return gradients(model(x), list(model.parameters()))


def exact_results(model, x):
    return results(copy.deepcopy(model).double(), x.double())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_autocast_streams_cuda_graphs_and_weight_updates(layout, cache):
    model, x = small()
    ours = copy.deepcopy(model.to(memory_format=layout))
    with torch.autocast("cpu", torch.float16):
        store_plans(cache, trace(copy.deepcopy(model).cpu(), x.cpu()))
    accelerate(ours, on_miss="error")

    def step(module):
        module.zero_grad()
        with torch.autocast("cuda"):
            y = module(x)
        y.float().square().sum().backward()
        return [y.detach(), *(parameter.grad for parameter in module.parameters())]

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(ours)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(ours)
    with torch.no_grad():
        for parameter in (*model.parameters(), *ours.parameters()):
            parameter.mul_(-0.5)
    x.normal_()
    graph.replay()
    wanted = step(model)
    assert max(error(found, their.double()) for found, their in zip(captured, wanted)) < 3e-3
    assert captured[0].stride() == wanted[0].stride()
    assert on_plans(ours) == [True] * 5 and {row.calls for row in summary(ours)} == {2}

    with torch.no_grad(), torch.autocast("cuda"):
        assert error(ours(x), wanted[0].double()) < 3e-3
    with torch.inference_mode(), torch.autocast("cuda"):
        assert error(copy.deepcopy(ours)(x), wanted[0].double()) < 3e-3


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_runs_the_plans_with_no_graph_break(mode, cache):
    model, x = small(torch.float16)
    theirs, exact = results(model, x), exact_results(model, x)
    store_plans(cache, trace(model, x))
    fast = torch.compile(accelerate(model, on_miss="error"), fullgraph=True, mode=mode)
    code = "".join(run_and_get_code(lambda: results(fast, x) and None)[1])
    assert code.count("= extern_kernels.fe_tuner(") == 5 and not re.search(r"= \S*convolution\S*\(", code)
    for _ in range(20):  # by then both we and the compiler replay CUDA graphs
        torch.compiler.cudagraph_mark_step_begin()
        assert_as_close(results(fast, x), theirs, exact)


@pytest.mark.parametrize("name", ["misaligned", "packed heads", "repeated mask"])
def test_inductor_gives_views_to_a_plan_as_it_takes_them(name, cache):
    model = calling(CALLS[name])

    def run(module, dtype=torch.float16):
        tensors, _ = CALLS[name].arguments("cuda", dtype)
        with torch.no_grad():
            inferred = module(*tensors)
        return [inferred, *gradients(module(*tensors), tensors)]

    theirs, exact = run(model), run(model, torch.float64)
    for backward in (False, True):
        store_plans(cache, trace(model, *CALLS[name].arguments("meta", torch.float16)[0], backward=backward))
    ours, code = run_and_get_code(run, torch.compile(accelerate(model, on_miss="error"), fullgraph=True))
    assert_as_close(ours, theirs, exact)
    assert all(on_plans(model)) and "= extern_kernels.fe_tuner(" in code[0]
    assert "= torch.ops.fe_tuner" not in "".join(code)


def test_a_compiled_call_is_timed_against_the_compilers_own_way(cache):
    model, x = small(torch.float16)
    theirs, exact = results(model, x), exact_results(model, x)
    assert_as_close(results(torch.compile(accelerate(model, on_miss="tune"), fullgraph=True), x), theirs, exact)
    peers = [found.peer for entry in open_store(cache).entries() for found in entry.comparisons]
    assert len(peers) == 5 and all(peer.endswith(", compiled") for peer in peers)


def test_pytorchs_switches_are_honoured(cache):
    model, x = small()
    exact = exact_results(model, x)
    accelerate(model, on_miss="tune")
    results(model, x)
    with torch.no_grad():
        for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float32):
            with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
                assert model(x).dtype == dtype and error(model(x), exact[0]) < 0.01
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        store_plans(cache, trace(model, x))
        accelerate(model, on_miss="error")
        first, second = results(model, x), results(model, x)
    assert all(on_plans(model)) and all(one.equal(other) for one, other in zip(first, second))
    assert max(map(error, first, exact)) < 1e-5
    with torch.backends.cudnn.flags(enabled=False):
        model(x)
    assert "switched off" in summary(model)[-1].reason


def test_what_a_plan_cannot_follow_stays_with_pytorch(cache):
    model, x = small()
    store_plans(cache, trace(model, x.requires_grad_()))
    ours = accelerate(copy.deepcopy(model), on_miss="error")

    def unusual(module):
        [dx] = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
        second = torch.autograd.grad(dx.square().sum(), module[0].weight)
        recomputed = torch.autograd.grad(checkpoint(module, x, use_reentrant=False).square().sum(), x)
        return [*second, *recomputed, torch.func.jvp(module, (x,), (x,))[1], torch.vmap(module)(x[None])]

    assert max(error(our, their.double()) for our, their in zip(unusual(ours), unusual(model))) < 5e-3


def test_misses_and_the_stored_choice(cache, caplog):
    model, x = small(torch.float16)
    wanted = model(x)
    assert accelerate(model, record_misses=cache.with_name("misses.yaml"))(x).equal(wanted) and not any(on_plans(model))
    assert "0 hits, 5 misses, 0 stale" in caplog.text and len(read_workloads([cache.with_name("misses.yaml")])) == 5
    with pytest.raises(fe_tuner.CacheMiss, match="no stored plan for conv"):
        accelerate(model, on_miss="error")(x)

    trace(model.eval(), x).save(cache.with_name("model.yaml"))
    command("tune", cache.with_name("model.yaml"))
    y = accelerate(model, on_miss="error")(x)  # forward passes alone need no plan for a gradient
    with pytest.raises(fe_tuner.CacheMiss, match="conv_dgrad"):
        y.sum().backward()
    assert sum(len(entry.comparisons) for entry in open_store(cache).entries()) == 2

    files, before = open_store(cache).paths(), [row for row in summary(model) if "us, and" in row.reason]
    printed = run_python(
        """
        import torch
        from fe_tuner.pytorch import accelerate, summary
        from gpu.test_pytorch import small
        model, x = small(torch.float16)
        accelerate(model, on_miss="error")(x)
        print(summary(model))
        """
    )
    assert len(before) == 2 and all(row.reason in printed for row in before) and open_store(cache).paths() == files


def test_where_pytorch_is_faster_it_keeps_the_call(cache):
    model, x = small(torch.float16)
    store_plans(cache, trace(model, x), plan_us=1100.0)
    accelerate(model, on_miss="error")(x)
    assert {row[1:3] for row in summary(model)} == {("PyTorch", "the plan takes 1100.0 us, and PyTorch 1000.0")}


def test_a_tie_goes_to_a_convolutions_plan_and_to_pytorchs_attention(cache):
    for name, side in (("channels last", "plan"), ("packed heads", "PyTorch")):
        model, (tensors, _) = calling(CALLS[name]), CALLS[name].arguments("cuda", torch.float16)
        store_plans(cache, trace(model, *tensors, backward=False), 100.0, 100.0)
        with torch.no_grad():
            accelerate(model, on_miss="error")(*tensors)
        assert [row.runs_on for row in summary(model)] == [side]


def test_slight_gains_leave_autograd_to_pytorch_until_they_are_captured(cache):
    model, x = small(torch.float16)
    store_plans(cache, trace(model, x), 5.0, 10.0)
    wanted = accelerate(model, on_miss="error")(x).detach()
    assert len(summary(model)) == 5 and all("saves less" in row.reason for row in summary(model))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = model(x)
    graph.replay()
    assert on_plans(model)[5:] == [True] * 5 and error(y, wanted.double()) < 3e-3


def test_training_keeps_its_plans_while_the_gpu_waits_for_the_host(cache):
    layers, x = small(torch.float16)
    layers.register_forward_hook(lambda *_: torch.cuda.synchronize())
    store_plans(cache, trace(model := nn.Sequential(layers), x))
    accelerate(model, on_miss="error")
    assert all("Differentiable" in type(model(x).grad_fn).__name__ for _ in range(20))


@pytest.mark.parametrize("name", ["channels last", "misaligned", "packed heads", "repeated mask"])
def test_inference_again_and_again(name, cache):
    model, (tensors, _) = calling(CALLS[name]), CALLS[name].arguments("cuda", torch.float16)
    with torch.no_grad():
        wanted = model(*(tensor.double() if tensor.is_floating_point() else tensor for tensor in tensors))
        store_plans(cache, trace(model, *tensors, backward=False), 5.0, 10.0)
        accelerate(model, on_miss="error")
        assert max(error(model(*tensors), wanted) for _ in range(40)) < 1e-3
    assert [row[1::2] for row in summary(model)] == [("plan", 40)]


@pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("torchvision", "timm", "transformers"))),
    reason="needs torchvision, timm and transformers",
)
@pytest.mark.parametrize("name", [*list(zoo.MODELS)[:4], "ViT-B/16", "Whisper encoder", "Llama"])
def test_whole_models(name, cache, record_property):
    torch.manual_seed(0)
    job = zoo.Job(name, True, 1 if name in ("Whisper encoder", "Llama") else 4)
    model, x = job.make(zoo.MODELS[name].build().cuda())
    model.eval()  # a batch norm's own statistics would amplify rounding until all sides are equally far off

    def run(module, x, autocast):
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            y = zoo.output_of(module, x)
        y, *grads = gradients(y, list(module.parameters()))
        return y, torch.cat([grad.flatten() for grad in grads])

    exact = run(copy.deepcopy(model).double(), x.double() if x.is_floating_point() else x, False)
    theirs = run(model, x, True)
    with job.autocast():
        store_plans(cache, trace(model, x, backward=True))
    ours = run(accelerate(model, on_miss="error"), x, True)
    errors = [f"{error(found, wanted):.2e}" for side in (ours, theirs) for found, wanted in zip(side, exact)]
    record_property("errors", f"{name}: {errors}, {sum(on_plans(model))} of {len(summary(model))} on plans")
    assert_as_close(ours, theirs, exact)
    assert all(row.runs_on == "plan" for row in summary(model)), summary(model)
