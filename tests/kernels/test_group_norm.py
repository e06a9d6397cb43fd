"""The group norm's kernels, in Triton's interpreter. The reference's inputs have a large mean, and outliers."""

from random import Random

import numpy as np
import pytest
from kernel_cases import norm_case

import fe_tuner
from fe_tuner.candidates import norms
from fe_tuner.hardware import Gpu

H200 = Gpu("NVIDIA H200", "9.0", 132)


def program_of(graph, **changes):
    return norms.program(graph, norms.tilings(graph, H200)[0]._replace(**changes))


@pytest.mark.parametrize("seed", range(14))
def test_a_drawn_tiling(seed, assert_right):
    assert_right(*norm_case(Random(seed), H200, most_blocks=24))


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("kernels", [1, 2, 3])
def test_each_number_of_kernels_with_wide_offsets(kernels, layout, assert_right, wide_offsets, monkeypatch):
    monkeypatch.setattr("fe_tuner.candidates.norms.tiling._FEW_SUMS", 0 if kernels == 3 else 1024)
    epilogue = {"epilogue": "silu(y * s) + skip, y", "operands": {"s": "sample", "skip": "element"}}
    graph = fe_tuner.group_norm((2, 20, 6, 12), groups=2, layout=layout, **epilogue)
    program = program_of(graph, threads=256, parts=1 if kernels == 1 else 3)
    assert len(program.steps) == kernels
    assert_right(graph, program)


def test_more_parts_than_are_merged_at_once(assert_right, monkeypatch):
    monkeypatch.setattr("fe_tuner.candidates.norms.tiling._FEW_SUMS", 2000)
    graph = fe_tuner.group_norm((1, 512, 17), groups=128, dtype="float32", layout="nhwc")
    assert_right(graph, program_of(graph, lanes=128, threads=256, parts=9))


@pytest.mark.parametrize("outlier", [0, 1234, -1])
def test_a_large_mean_and_an_outlier_cost_no_digits(outlier, run):
    graph = fe_tuner.group_norm((1, 1, 2**16), groups=1, affine=False, dtype="float32")
    x = np.random.default_rng(0).normal(300, 1, graph.x).astype(np.float32).astype(float)
    x[..., outlier] = 800
    found = run(graph, program_of(graph, threads=256, parts=1), {"x": x})["y"]
    np.testing.assert_allclose(found, (x - x.mean()) / (x.var() + graph.eps) ** 0.5, 2e-5, 2e-5)


def test_a_nan_stays_in_its_group(run):
    graph = fe_tuner.group_norm((1, 12, 7), groups=3, affine=False, layout="nhwc")
    x = np.random.default_rng(0).normal(size=graph.x)
    x[0, 5, 6] = np.nan
    found = run(graph, program_of(graph), {"x": x})["y"].reshape(3, -1)
    assert np.isnan(found[1]).all() and np.isfinite(found[::2]).all()


def test_sizes_share_a_compilation():
    graphs = (fe_tuner.group_norm((n, 320, s, s), groups=32, layout="nhwc") for n, s in [(1, 64), (8, 96), (3, 50)])
    programs = [program_of(graph, lanes=20, threads=256, parts=9) for graph in graphs]
    assert len({kernel.source for program in programs for kernel in program.kernels}) == 2
