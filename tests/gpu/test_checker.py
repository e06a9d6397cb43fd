"""Faults planted round a real plan must be caught."""

import contextlib

import numpy as np
import pytest

import fe_tuner
from fe_tuner.candidates import implicit_gemm
from fe_tuner.gpu.measure.bench import open_graph_bench, workbench
from fe_tuner.gpu.measure.checker import ReferenceChecker, reads_past_its_workspace
from fe_tuner.gpu.measure.kernels import GUARD_BYTES
from fe_tuner.gpu.measure.memory import GpuMemory
from fe_tuner.gpu.measure.watch import Watch
from fe_tuner.gpu.runtime.executor import Executable
from fe_tuner.gpu.runtime.planner import Failure, GraphPlanner, deserialize
from fe_tuner.gpu.system import loader
from fe_tuner.gpu.system.device import open_device
from fe_tuner.ops.references import fill_inputs
from fe_tuner.search.options import Options, Restrictions

from . import oracle

pytestmark = pytest.mark.gpu

# Large enough that the reference covers only a sample.
GRAPH = fe_tuner.conv((32, 64, 56, 56), (64, 64, 3, 3), padding=1, layout="nhwc")
[Y] = GRAPH.outputs
ROW_BYTES = Y.strides[2] * 2


def verify(graph, plant, has_witness=True):
    """`plant` stands in for the plan's launch. It gets the real launch, the last output and the workspace."""
    device = open_device()
    program, good = GraphPlanner(graph, device, Restrictions()).first_guess()
    place = program.steps.index(program.cudnn_step)

    def launch(addresses, workspace, stream):
        def overwrite(address, byte, count):
            loader.cupy().cuda.runtime.memsetAsync(address, byte, count, stream)

        plant(
            lambda: good.launches[place](addresses, workspace, stream),
            overwrite,
            addresses[-1],
            workspace + good.workspace_bytes,
        )

    with workbench(device):
        memory = GpuMemory(graph.inputs + graph.outputs)
        fill_inputs(graph, memory)
        checker, launches = ReferenceChecker(graph, memory, True), list(good.launches)
        launches[place] = launch
        error = checker.verify(Executable(device, graph, program, launches, good.cudnn_bytes), Watch())
        checker.verify_the_rest([good] * has_witness)
        return error


@contextlib.contextmanager
def rejected(outcome, reason):
    with pytest.raises(Failure, match=reason) as caught:
        yield
    assert caught.value.outcome == outcome


@pytest.mark.parametrize("has_witness", [True, False])
def test_the_plan_itself_passes_and_one_wrong_pixel_anywhere_does_not(has_witness):
    assert 0 < verify(GRAPH, lambda run, *_: run(), has_witness) < 2**-10
    for pixel in (11_111, 54_321, 99_999):
        with rejected("wrong", "differs from the float64 reference"):
            verify(GRAPH, lambda run, overwrite, y, _, at=128 * pixel: (run(), overwrite(y + at, 0x50, 2)), has_witness)


@pytest.mark.parametrize(
    "graph", [GRAPH, fe_tuner.sdpa((2, 2, 8, 64), (2, 2, 128, 64), lengths=True)], ids=["conv", "sdpa"]
)
def test_an_unwritten_output(graph):
    with rejected("wrong", "unwritten"):
        verify(graph, lambda *_: None)


def test_one_unwritten_element_in_the_interior():
    with rejected("wrong", "1 of the .* unwritten"):
        verify(GRAPH, lambda run, overwrite, y, _: (run(), overwrite(y + Y.nbytes // 3 // 2 * 2, 0xFF, 2)))


@pytest.mark.parametrize("offset", [0, Y.nbytes - ROW_BYTES], ids=["first", "last"])
def test_one_wrong_border_row(offset):
    with rejected("wrong", "differs from the float64 reference"):
        verify(GRAPH, lambda run, overwrite, y, _: (run(), overwrite(y + offset, 0, ROW_BYTES)))


@pytest.mark.parametrize("offset", [Y.nbytes, -1], ids=["after", "before"])
def test_a_write_outside_the_output(offset):
    with rejected("overrun", "1 bytes outside y"):
        verify(GRAPH, lambda run, overwrite, y, _: (run(), overwrite(y + offset, 0, 1)))


def test_nan_lies_before_and_after_each_input():
    with workbench(open_device()):
        fill_inputs(GRAPH, memory := GpuMemory(GRAPH.inputs + GRAPH.outputs))
        for tensor in GRAPH.inputs:
            block = memory.buffers[tensor.name]._block
            values = memory.xp.ndarray((tensor.span + GUARD_BYTES,), "float16", block).get()
            assert np.array_equal(np.flatnonzero(~np.isnan(values)), np.arange(tensor.span) + GUARD_BYTES // 2)


def test_a_write_past_the_workspace():
    with rejected("overrun", "outside its workspace"):
        verify(GRAPH, lambda run, overwrite, _, end: (run(), overwrite(end, 0, 4)))


@pytest.mark.parametrize(("offset", "is_outside"), [(-2, True), (256, True), (None, False)])
def test_a_read_past_the_workspace(offset, is_outside):
    device, runtime = open_device(), loader.cupy().cuda.runtime
    program, _ = GraphPlanner(GRAPH, device, Restrictions(forms=False)).first_guess()

    def launch(addresses, workspace, stream):
        runtime.memsetAsync(addresses[-1], 0, Y.nbytes, stream)
        if is_outside:
            runtime.memcpyAsync(addresses[-1], workspace + offset, 2, runtime.memcpyDeviceToDevice, stream)

    with workbench(device):
        executable, memory = Executable(device, GRAPH, program, [launch], 256), GpuMemory(GRAPH.inputs + GRAPH.outputs)
        assert reads_past_its_workspace(executable, memory, GRAPH.outputs, Watch()) == is_outside


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_each_of_cudnns_plans_may_take_its_residual_from_the_kernel_before(dtype):
    """Ours lets the next kernel start at once, and on Hopper some of cuDNN's then read their epilogue's operands."""
    layer = {"x": (4, 64, 23, 15), "w": (64, 64, 3, 1), "padding": (1, 0), "dtype": dtype, "layout": "nhwc"}
    first, graph = fe_tuner.conv(**layer), fe_tuner.conv(**layer, residual=True, activation="hardswish")
    device, torch = open_device(), oracle.torch
    own = next(iter(implicit_gemm.candidates(first, device.platform.gpu))).program
    before = GraphPlanner(first, device, Restrictions()).build(own)
    with open_graph_bench(device, graph, Options()) as bench:
        built = {each: bench.finish(each) for each in bench.candidates()[:3] if bench.check(each).outcome == "ok"}
    x, w = oracle.random_inputs(first)
    for program, (blobs, _, _, *added) in built.items():
        executable = deserialize(graph, device, program.amended(graph, *added), blobs)
        between, y = (oracle.empty(graph.outputs[0]).fill_(torch.nan) for _ in range(2))
        workspace = torch.empty(executable.workspace_bytes + before.workspace_bytes, dtype=torch.uint8, device="cuda")
        with torch.cuda.graph(both := torch.cuda.CUDAGraph()):
            for each, tensors in ((before, (x, w, between)), (executable, (between, w, between, y))):
                stream = torch.cuda.current_stream().cuda_stream
                each.run([tensor.data_ptr() for tensor in tensors], workspace.data_ptr(), stream)
        both.replay()
        assert oracle.error_of(graph, [between, w, between], y) < 8, program
    assert built


def test_a_long_bfloat16_sum_keeps_only_accurate_plans():
    """Some of cuDNN's plans add up a weight gradient in bfloat16."""
    from .test_builders import assert_rejected_plans_are_off

    graph = fe_tuner.conv_wgrad((768, 32, 31, 31), (48, 32, 5, 5), stride=2, padding=1, dtype="bf16", layout="nhwc")
    plan = fe_tuner.tune(graph, limit=0)
    oracle.assert_right(plan)
    assert_rejected_plans_are_off(plan)


def test_attention_is_right_on_very_negative_scores():
    graph = fe_tuner.sdpa_backward((1, 2, 192, 64), dtype="bfloat16")
    plan = fe_tuner.tune(graph)
    q, k, v, o, do, stats = oracle.random_inputs(graph)
    q[..., 0], k[..., 0] = 30, -32
    for tensor, value in zip((o, stats), oracle.attention(graph.arguments, q.double(), k.double(), v.double())):
        tensor.copy_(value)
    assert all(gradient.isfinite().all() for gradient in plan(q, k, v, o, do, stats))
