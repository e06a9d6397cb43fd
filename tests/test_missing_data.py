"""Results are finite exactly where the definition's are: the check that tells, and the kernel that mends."""

import itertools
from random import Random

import interpreted
import numpy as np
import pytest
from definitions import ACTIVATIONS, evaluate, solved
from feature_cases import fused
from support import small_convolution

import fe_tuner
from fe_tuner.gpu.runtime.compiler import compile_kernel
from fe_tuner.ops.conv.mending import mending_kernel
from fe_tuner.ops.missing_data import gaps

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(scope="module")
def interpreter():
    with interpreted.process() as process:
        yield lambda kernel, buffers: process.submit(interpreted.run, kernel, buffers).result()


def tiny(random, **choices):
    return small_convolution(random, (1, 2, 3), (1, 2, 5), (1, 1, 2, 3), sizes=(1, 2, 3, 5), **choices)


@pytest.mark.parametrize("seed", range(60))
def test_a_gap_reaches_the_outputs_that_depend_on_it(seed):
    graph = tiny(Random(seed)) if seed % 10 else fe_tuner.matmul((3, 4, 5)[seed % 20 // 10 :], (5, 6))
    memory = solved(graph)
    for gap in gaps(graph, memory):
        spoilt = memory.arrays[gap.tensor.name].copy()
        spoilt[np.ix_(*gap.axes)] = gap.value
        [result] = evaluate(graph, memory.arrays | {gap.tensor.name: spoilt}).values()
        assert (~np.isfinite(result[np.ix_(*gap.reached)])).sum() == (~np.isfinite(result)).sum(), graph
        assert (~np.isfinite(result)).sum() == gap.dependents == gap.fewest, graph


def assert_mends(interpreter, graph, random, run=0, share_spoilt=0.3):
    """Spoils whole runs of a right result, beside those that an Inf and a NaN in the input reach."""
    arrays, [result] = solved(graph).arrays, graph.outputs
    for value in (np.nan, np.inf):
        arrays[graph.inputs[0].name].flat[random.randrange(graph.inputs[0].span)] = value
    buffers = {tensor.name: interpreted.as_bytes(tensor, arrays[tensor.name]) for tensor in graph.inputs}
    rounded = {tensor.name: interpreted.view(tensor, buffers[tensor.name]).astype(float) for tensor in graph.inputs}
    wanted = evaluate(graph, rounded)[result.name]
    buffers[result.name] = interpreted.as_bytes(result, wanted)
    spoilt = interpreted.view(result, buffers[result.name])
    if run:
        runs = buffers[result.name].view(spoilt.dtype).reshape(-1, run)
        runs[[random.random() < share_spoilt for _ in runs]] = np.nan
    else:
        members = 1 if graph.op == "conv_wgrad" else result.shape[1] // graph.groups
        lots = np.random.default_rng(0).random((result.shape[0], result.shape[1] // members, *result.shape[2:]))
        spoilt[np.repeat(lots < share_spoilt, members, axis=1)] = np.nan
    found = interpreted.view(result, interpreter(mending_kernel(graph, run), buffers)[result.name]).astype(float)
    assert (np.isfinite(found) == np.isfinite(wanted)).all(), graph
    error = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-5}[graph.dtype]
    np.testing.assert_allclose(*(each[np.isfinite(wanted)] for each in (found, wanted)), error, error, err_msg=graph)


@pytest.mark.parametrize("seed", range(32))
def test_spoilt_outputs_are_computed_again(seed, interpreter):
    random = Random(seed)
    graph = tiny(random, ops=[("conv", "conv_dgrad", "conv_wgrad", "conv_transpose")[seed % 4]])
    assert_mends(interpreter, fused(random, graph), random)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_is_applied_again(activation, interpreter):
    graph = fe_tuner.conv((1, 2, 9), (4, 2, 2), bias=True, channel_scale=True, activation=activation, dtype="float32")
    assert_mends(interpreter, graph, Random(0), share_spoilt=1)


@pytest.mark.parametrize(("layout", "run"), [("nchw", 0), ("nhwc", 0), ("nhwc", 24)])
def test_one_sentinel_stands_for_its_run(layout, run, interpreter):
    graph = fe_tuner.conv((1, 4, 264), (6, 2, 3), padding="causal", groups=2, layout=layout)
    assert_mends(interpreter, graph, Random(0), run, share_spoilt=0.03)
    assert mending_kernel(graph, run).blocks <= 34  # each reads 16 sentinels, and there are 1,584 outputs


def test_a_run_is_of_neighbours_in_memory_in_any_layout(interpreter):
    assert_mends(interpreter, fe_tuner.conv((1, 1, 264), (1, 1, 3), padding="causal"), Random(0), run=8)


def test_one_compilation_serves_every_size():
    sizes = itertools.product((1, 64), (9, 300), (1, 3), (1, 2))
    graphs = (fe_tuner.conv((n, 8, s, s), (16, 8, k, k), stride=step, layout="nhwc") for n, s, k, step in sizes)
    assert len({mending_kernel(graph).source for graph in graphs}) == 1


@pytest.mark.parametrize(
    ("op", "capability"), [("conv", "7.5"), ("conv_wgrad", "8.0"), ("conv_transpose", "9.0"), ("conv_dgrad", "12.1")]
)
def test_the_kernel_compiles(op, capability):
    graph = fused(Random(1), getattr(fe_tuner, op)((2, 8, 16, 16), (8, 8, 3, 3), padding=1))
    assert b".text.mend_nonfinite" in compile_kernel(mending_kernel(graph), capability)
