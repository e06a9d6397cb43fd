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
from fe_tuner.ops.conv import mending
from fe_tuner.ops.conv.mending import least_box, mending_kernel
from fe_tuner.ops.references import gaps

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


def assert_mends(interpreter, graph, random, merged_groups=0, boxes=6):
    """Spoils least boxes of a right result, beside those that an Inf and a NaN in the input reach."""
    arrays, result = solved(graph).arrays, graph.result
    for value in (np.nan, np.inf):
        arrays[graph.inputs[0].name].flat[random.randrange(graph.inputs[0].span)] = value
    buffers = {tensor.name: interpreted.as_bytes(tensor, arrays[tensor.name]) for tensor in graph.inputs}
    rounded = {tensor.name: interpreted.view(tensor, buffers[tensor.name]).astype(float) for tensor in graph.inputs}
    wanted = evaluate(graph, rounded)
    buffers |= {name: interpreted.as_bytes(result, values) for name, values in wanted.items()}
    channels, *spans = least_box(graph, merged_groups)
    for _ in range(boxes):
        group = random.randrange(result.shape[1] // channels)
        box = [random.randrange(result.shape[0]), slice(group * channels, (group + 1) * channels)]
        for size, span in zip(result.shape[2:], spans[5 - len(result.shape) :], strict=True):
            first = random.randrange(1 - span, size)
            box.append(slice(max(first, 0), first + span))
        for name in wanted:
            interpreted.view(result, buffers[name])[tuple(box)] = np.nan
    mended = interpreter(mending_kernel(graph, merged_groups), buffers)
    error = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-5}[graph.dtype]
    for name, values in wanted.items():
        found, is_finite = interpreted.view(result, mended[name]).astype(float), np.isfinite(values)
        assert (np.isfinite(found) == is_finite).all(), graph
        np.testing.assert_allclose(found[is_finite], values[is_finite], error, error, err_msg=graph)


@pytest.mark.parametrize("seed", range(32))
def test_spoilt_outputs_are_computed_again(seed, interpreter):
    random = Random(seed)
    graph = tiny(random, ops=[("conv", "conv_dgrad", "conv_wgrad", "conv_transpose")[seed % 4]])
    assert_mends(interpreter, fused(random, graph), random)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_is_applied_again(activation, interpreter):
    graph = fe_tuner.conv((1, 2, 9), (4, 2, 2), bias=True, channel_scale=True, activation=activation, dtype="float32")
    assert_mends(interpreter, graph, Random(0), boxes=30)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize(("op", "merged_groups"), [("conv", 1), ("conv", 2), ("conv", 0), ("conv_dgrad", 1)])
def test_no_box_slips_between_the_sentinels(op, merged_groups, layout, interpreter, monkeypatch):
    monkeypatch.setattr(mending, "_FEWEST_BLOCKS", 4)  # so that a small result has tiles of many sentinels
    graph = getattr(fe_tuner, op)((2, 4, 21, 38), (8, 1, 3, 5), padding=1, stride=(1, 2), groups=4, layout=layout)
    assert 4 <= mending_kernel(graph, merged_groups).blocks < 32
    assert_mends(interpreter, graph, Random(0), merged_groups, boxes=12)


def test_a_large_filter_needs_few_sentinels():
    small, large = (fe_tuner.conv((32, 64, 224, 224), (64, 1, k, k), padding=k // 2, groups=64) for k in (1, 7))
    assert mending_kernel(large, 1).blocks * 20 < mending_kernel(small, 1).blocks


def test_one_compilation_serves_every_size():
    sizes = itertools.product((1, 64), (9, 300), (1, 3), (1, 2))
    graphs = (fe_tuner.conv((n, 8, s, s), (16, 8, k, k), stride=step, layout="nhwc") for n, s, k, step in sizes)
    assert len({mending_kernel(graph, 1).source for graph in graphs}) == 1


@pytest.mark.parametrize(
    ("op", "capability"), [("conv", "7.5"), ("conv_wgrad", "8.0"), ("conv_transpose", "9.0"), ("conv_dgrad", "12.1")]
)
def test_the_kernel_compiles(op, capability):
    graph = fused(Random(1), getattr(fe_tuner, op)((2, 8, 16, 16), (8, 8, 3, 3), padding=1))
    assert b".text.mend_nonfinite" in compile_kernel(mending_kernel(graph, 1), capability)
