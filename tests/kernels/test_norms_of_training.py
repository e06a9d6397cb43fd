"""The kernels of batch norm, of the norms' statistics and of their gradients, in Triton's interpreter."""

from random import Random

import numpy as np
import pytest
from definitions import solved
from feature_cases import NORMS
from kernel_cases import training_norm_case

import fe_tuner
from fe_tuner.candidates.norms import backward
from fe_tuner.hardware import Gpu
from fe_tuner.ops.references import reference

H200 = Gpu("NVIDIA H200", "9.0", 132)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("op", NORMS)
def test_a_drawn_tiling(op, seed, assert_right):
    assert_right(*training_norm_case(Random(f"{op} {seed}"), op, H200, most_blocks=60))


@pytest.mark.parametrize("parts", [0, 1, 3])
@pytest.mark.parametrize("keep_gradient", [False, True])
def test_several_turns_and_slabs_with_wide_offsets(parts, keep_gradient, assert_right, wide_offsets):
    settings = {"gradient": "where(y, dy * s + skip, 0)", "operands": {"s": "sample", "skip": "element"}}
    graph = fe_tuner.batch_norm_backward((3, 24, 15, 19), keep_gradient=keep_gradient, residual=True, **settings)
    assert_right(graph, backward.program(graph, backward.Tiling(16, 64, parts)))


@pytest.mark.parametrize("parts", [1, 3])
def test_the_sum_of_dx_over_samples_parts_and_slabs(parts, assert_right):
    graph = fe_tuner.group_norm_backward((3, 24, 15, 19), groups=2, keep_gradient=True, dx_sum=True, dtype="float32")
    assert_right(graph, backward.program(graph, backward.Tiling(16, 64, parts)))


def test_more_sums_than_are_merged_at_once(assert_right, monkeypatch):
    monkeypatch.setattr(backward, "_MERGED_AT_ONCE", 4)
    graph = fe_tuner.group_norm_backward((3, 6, 40), groups=2, dtype="float32")
    assert_right(graph, backward.program(graph, backward.Tiling(8, 32, 3)))


@pytest.mark.parametrize("parts", [0, 2])
def test_an_overflow_reaches_its_channel_unless_relu_has_dropped_it(parts, run):
    graph = fe_tuner.batch_norm_backward((2, 8, 9), gradient="where(y, dy, 0)", affine=False)
    arrays = solved(graph).arrays
    arrays["x"][0, :2, 0], arrays["dy"][0, :2, 0] = arrays["mean"][:2] + np.array([1, -1]), np.inf
    dx = run(graph, backward.program(graph, backward.Tiling(8, 32, parts)), arrays)["dx"]
    assert not np.isfinite(dx[:, 0]).any() and np.isfinite(dx[:, 1:]).all()


@pytest.mark.parametrize("name", ["dx", "dweight", "dbias"])
def test_the_check_sees_a_part_that_is_left_out_of_the_sums(name):
    graph = fe_tuner.batch_norm_backward((8, 4, 500), gradient="where(y, dy, 0)", dtype="bfloat16")
    memory = solved(graph)
    dy = memory.arrays["dy"].copy()
    dy[0 if name == "dx" else (0, slice(None), slice(40))] = 0
    wrong = solved(graph, **{tensor.name: memory.arrays[tensor.name] for tensor in graph.inputs} | {"dy": dy})
    memory.arrays[name][1:] = wrong.arrays[name][1:]
    assert [each.tensor.name for each in reference(graph, memory, False) if each.error(memory) > each.tolerance] == [
        name
    ]
