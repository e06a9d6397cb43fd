"""Calling a plan: array libraries, refusals, streams, threads, CUDA graphs and fork."""

import contextlib
import importlib.util
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import run_python

import fe_tuner
from fe_tuner.gpu.system import loader

from . import oracle
from .oracle import torch

pytestmark = pytest.mark.gpu

# In this layout cuDNN transposes through a workspace, which is what sharing could corrupt.
GRAPH = fe_tuner.conv((2, 64, 14, 14), (64, 64, 3, 3), padding=1)


@pytest.fixture(scope="module")
def tuned_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    fe_tuner.tune(GRAPH, limit=1, deterministic=True, cache=folder)
    return folder


@pytest.fixture
def plan(tuned_cache):
    plan = fe_tuner.load(GRAPH, on_miss="error", cache=tuned_cache)
    assert plan.workspace_bytes > 0
    return plan


@pytest.fixture
def cupy():
    return loader.cupy()


@pytest.mark.parametrize("public", ["0", "1"])
@pytest.mark.parametrize("graph", [GRAPH, fe_tuner.sdpa((1, 2, 64, 64), stats=True)], ids=["conv", "sdpa"])
def test_both_frontend_entry_points(graph, public, monkeypatch):
    from fe_tuner.gpu.runtime.planner import GraphPlanner, deserialize
    from fe_tuner.gpu.system.device import open_device
    from fe_tuner.search.options import Restrictions

    monkeypatch.setenv("FE_TUNER_PUBLIC_FRONTEND", public)
    oracle.assert_right(fe_tuner.tune(graph, limit=1))
    planner = GraphPlanner(graph, open_device(), Restrictions())
    program, built = planner.first_guess()
    for executable in (built, deserialize(graph, open_device(), program, planner.export(program)[0])):
        assert ("private" in executable.launches[0].__name__) == (public == "0")


@pytest.mark.parametrize(
    "graph", [GRAPH, fe_tuner.sdpa_backward((1, 4, 70, 64), (1, 2, 90, 64), dtype="bf16")], ids=["conv", "sdpa"]
)
def test_example_inputs_are_cupy_arrays_that_fit(graph, cupy):
    plan = fe_tuner.load(graph)
    inputs = plan.example_inputs()

    def as_torch(arrays):
        return [torch.from_dlpack(array.astype(np.float32)) for array in arrays]

    for results in (plan(*inputs), plan(**inputs)):
        results = results if isinstance(results, tuple) else [results]
        assert all(isinstance(result, cupy.ndarray) for result in results)
        assert oracle.error_of(graph, as_torch(inputs), as_torch(results)) < 8


def test_by_name_and_into_out(plan):
    x, w = oracle.random_inputs(GRAPH)
    out = oracle.empty(GRAPH.outputs[0])
    assert plan(x, w=w, out=out) is out
    assert torch.equal(out, plan(w=w, x=x)) and oracle.error_of(GRAPH, [x, w], out) < 8


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX, as a third array library")
def test_a_dlpack_array_comes_back_in_its_own_library(tuned_cache):
    run_python(
        """
        import fe_tuner, jax, jax.numpy as jnp
        graph = fe_tuner.conv((2, 64, 14, 14), (64, 64, 3, 3), padding=1)
        plan = fe_tuner.load(graph, on_miss="error", cache=sys.argv[1])
        y = plan(*(jnp.ones(tensor.shape, jnp.float16) for tensor in graph.inputs))
        assert isinstance(y, jax.Array) and (y[0, 0, 0, 0], y[1, 5, 5, 5]) == (256, 576)
        """,
        tuned_cache,
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
    )


def test_what_would_be_misread_is_refused(plan, cupy):
    x, w = oracle.random_inputs(GRAPH)
    plan(x, w), plan(x, w)  # the refusals must hold after a call has been accepted
    shifted = torch.empty(w.numel() + 1, dtype=w.dtype, device="cuda")[1:].view(w.shape)
    for message, call in {
        "x has shape": lambda: plan(x[:1], w),
        "w has dtype bfloat16": lambda: plan(x, w.bfloat16()),
        "x has strides": lambda: plan(x.contiguous(memory_format=torch.channels_last), w),
        "x is not on a GPU": lambda: plan(x.cpu(), w),
        "w is not on a GPU": lambda: plan(x, w.cpu()),
        "x is not on a GPU: it is a ndarray": lambda: plan(x.cpu().numpy(), w),
        "w starts at address": lambda: plan(x, shifted),
        "w must be a PyTorch tensor": lambda: plan(x, cupy.from_dlpack(w)),
        "w must be a CuPy array": lambda: plan(cupy.from_dlpack(x), w),
        "w has strides": lambda: plan(cupy.from_dlpack(x), cupy.from_dlpack(w)[::-1]),
        "w requires grad": lambda: plan(x, torch.nn.Parameter(w)),
        r"out \(y\) has shape": lambda: plan(x, w, out=w),
        r"out \(y\) shares memory with x": lambda: plan(x, w, out=x),
        "did not get w": lambda: plan(x),
        "got x twice": lambda: plan(x, x=x),
        "stream must be": lambda: plan(x, w, stream="default"),
        "w has shape": lambda: plan.bind(x, x),
    }.items():
        with pytest.raises(fe_tuner.ArgumentError, match=message):
            call()
    with torch.no_grad():
        assert torch.equal(plan(x, torch.nn.Parameter(w)), plan(x, w))


def test_the_stride_of_a_dimension_of_size_one_is_free():
    graph = fe_tuner.conv((1, 16, 5, 5), (8, 16, 1, 1), layout="nhwc")
    x, w = oracle.random_inputs(graph)
    assert oracle.error_of(graph, [x, w], fe_tuner.load(graph)(x, w.as_strided(w.shape, (16, 1, 1, 1)))) < 8


@pytest.mark.parametrize("how", ["current", "given", "bound", "cupy current", "cupy given"])
def test_work_is_queued_on_the_callers_stream(plan, cupy, how):
    """The input is written late on that stream, so a plan on any other would read zeros."""
    late, w = oracle.random_inputs(GRAPH)
    wanted, x, stream = plan(late, w), torch.zeros_like(late), torch.cuda.Stream()
    arrays = [cupy.from_dlpack(tensor) if "cupy" in how else tensor for tensor in (x, w)]
    bound = plan.bind(x, w, stream=stream)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        x.copy_(late)
        if how == "current":
            y = plan(*arrays)
    if how == "cupy current":
        with cupy.cuda.Stream.from_external(stream):
            y = plan(*arrays)
    elif how != "current":
        y = bound() if how == "bound" else plan(*arrays, stream=stream)
    torch.cuda.synchronize()
    assert torch.equal(torch.from_dlpack(y), wanted)


def test_eight_threads_on_their_own_streams(plan):
    problems = [oracle.random_inputs(GRAPH, seed) for seed in range(8)]
    wanted = [plan(*inputs) for inputs in problems]
    assert all(oracle.error_of(GRAPH, inputs, y) < 8 for inputs, y in zip(problems, wanted))
    streams = [torch.cuda.Stream() for _ in problems]
    torch.cuda.synchronize()

    def work(thread, calls):
        with torch.cuda.stream(streams[thread]):
            batches = (torch.stack([plan(*problems[thread]) for _ in range(100)]) for _ in range(calls // 100))
            return sum((batch != wanted[thread]).sum() for batch in batches).item()

    reserved = []
    for calls in (300, 10_000):
        with ThreadPoolExecutor(8) as threads:
            assert list(threads.map(work, range(8), [calls] * 8)) == [0] * 8
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[1] <= reserved[0]


def test_a_hundred_plans_share_one_workspace(plan, tuned_cache):
    inputs, out = oracle.random_inputs(GRAPH), oracle.empty(GRAPH.outputs[0])
    before = torch.cuda.memory_allocated()
    bound = [fe_tuner.load(GRAPH, cache=tuned_cache).bind(*inputs, out=out) for _ in range(100)]
    assert all(call() is out for call in bound)
    assert torch.cuda.memory_allocated() - before <= 2 * plan.workspace_bytes
    assert oracle.error_of(GRAPH, inputs, out) < 8


def churn(allocate):
    """Load and run another plan, then take and fill whatever memory the allocator believes to be free."""
    oracle.assert_right(fe_tuner.load(fe_tuner.conv((8, 64, 28, 28), (64, 64, 3, 3))))
    return [allocate(2**power) for power in range(9, 22) for _ in range(6)]


def test_capture_from_pytorch(plan):
    (x, w), (later, _) = oracle.random_inputs(GRAPH), oracle.random_inputs(GRAPH, seed=1)
    bound, graph = plan.bind(x, w), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = plan(x, w), bound()
    bystanders = churn(lambda size: torch.full((size,), 7, dtype=torch.uint8, device="cuda"))
    x.copy_(later)
    graph.replay()
    assert all(oracle.error_of(GRAPH, [later, w], y) < 8 for y in results)
    assert all((array == 7).all() for array in bystanders)


def test_capture_from_cupy(plan, cupy):
    (x, w), (later, _) = oracle.random_inputs(GRAPH), oracle.random_inputs(GRAPH, seed=1)
    arrays = cupy.from_dlpack(x), cupy.from_dlpack(w)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        y = plan(*arrays)
        graph = stream.end_capture()
        bystanders = churn(lambda size: cupy.full(size, 7, dtype=np.uint8))
        x.copy_(later)
        torch.cuda.synchronize()
        graph.launch()
        assert all((array == 7).all() for array in bystanders)
    assert oracle.error_of(GRAPH, [later, w], torch.from_dlpack(y)) < 8


def test_a_plan_follows_its_inputs_to_another_gpu(plan):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x, w = oracle.random_inputs(GRAPH)
    y = plan(x.to("cuda:1"), w.to("cuda:1"))
    assert (y.device.index, torch.cuda.current_device()) == (1, 0)
    assert oracle.error_of(GRAPH, [x, w], y.to("cuda:0")) < 8


def test_use_after_fork_is_a_clear_error(tuned_cache):
    printed = run_python(
        """
        import os, fe_tuner
        graph = fe_tuner.conv((2, 64, 14, 14), (64, 64, 3, 3), padding=1)
        plan = fe_tuner.load(graph, cache=sys.argv[1])
        inputs = plan.example_inputs()
        bound = plan.bind(*inputs)
        if os.fork() == 0:
            for use in (lambda: plan(*inputs), bound, lambda: fe_tuner.load(graph), lambda: fe_tuner.tune(graph)):
                try:
                    use()
                except fe_tuner.SetupError as error:
                    print(error, flush=True)
            os._exit(0)
        os.wait()
        assert float(abs(bound()).max()) > 0
        """,
        tuned_cache,
    )
    assert printed.count("forked") == 4


def test_repeated_calls_stay_right_when_their_memory_is_given_back_and_taken_again():
    """Repeated calls are launched directly or as CUDA graphs. Some of these plans have a memset in theirs."""
    from fe_tuner.gpu.runtime.planner import Failure, GraphPlanner
    from fe_tuner.gpu.system.device import open_device
    from fe_tuner.plans.plan import GraphPlan
    from fe_tuner.search.options import Restrictions

    graph = fe_tuner.conv_wgrad((2, 32, 14, 14), (32, 32, 3, 3), dtype="float32", layout="nhwc")
    planner = GraphPlanner(graph, open_device(), Restrictions())
    for program in planner.listed()[:3] + planner.listed()[-4:-1]:
        with contextlib.suppress(Failure):
            plan = GraphPlan(graph, program, planner.build(program), "heuristic", None, None)
        for seed in range(3):
            inputs = oracle.random_inputs(graph, seed)
            assert oracle.error_of(graph, inputs, [plan(*inputs).clone() for _ in range(40)][-1]) < 8
            del inputs
            torch.cuda.empty_cache()


def test_our_cuda_graphs_do_not_break_a_capture_under_way(plan):
    x, w = oracle.random_inputs(GRAPH)
    out, side, graph = oracle.empty(GRAPH.outputs[0]), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    bound = plan.bind(x, w)
    torch.cuda.synchronize()
    with ThreadPoolExecutor(1) as other_thread, torch.cuda.stream(torch.cuda.Stream()):
        other_thread.submit(plan, x, w, out=out, stream=side).result()  # so that its workspace is cached
        graph.capture_begin()
        y = plan(x, w)
        del bound
        other_thread.submit(lambda: [plan(x, w, out=out, stream=side) for _ in range(40)]).result()
        graph.capture_end()
    graph.replay()
    torch.cuda.synchronize()
    assert torch.equal(y, out) and oracle.error_of(GRAPH, [x, w], y) < 8
