"""The group norm: its builder, its reference, and its kernels run on the CPU."""

from random import Random

import numpy as np
import pytest
from definitions import solved
from feature_cases import random_norm
from on_the_cpu import assert_right_on_the_cpu, needs_compiler, run_on_the_cpu

import fe_tuner
from fe_tuner.candidates import norms
from fe_tuner.gpu.runtime.compiler import compile_cubin
from fe_tuner.hardware import Gpu
from fe_tuner.ops.references import reference
from fe_tuner.workload.reader import read_workloads

H100 = Gpu("H100", "9.0", 132)


@needs_compiler
@pytest.mark.parametrize("seed", range(8))
def test_a_kernel_gives_the_norm(seed, tmp_path, monkeypatch):
    random = Random(seed)
    graph = random_norm(random, dtype=random.choice(["float32", "bfloat16"]))
    monkeypatch.setattr("fe_tuner.candidates.norms.tiling._FEW_SUMS", random.choice([1, 1024]))
    tiling = random.choice(norms.tilings(graph, H100))._replace(parts=random.choice([1, 1, 3]))
    assert_right_on_the_cpu(norms.program(graph, tiling), graph, tmp_path)


@needs_compiler
def test_statistics_stay_right_with_a_large_mean_and_an_outlier(tmp_path):
    graph = fe_tuner.group_norm((1, 8, 128, 128), groups=2, affine=False, dtype="float32", layout="nhwc")
    x = np.random.default_rng(0).normal(0, 1, graph.x).astype(np.float32).astype(np.float64)
    x[:, :4] = (x[:, :4] + 1e4).astype(np.float32)
    x[0, 4, 0, 0] = 1e3
    tiling = norms.tilings(graph, H100)[0]._replace(threads=256, parts=1)
    found = run_on_the_cpu(norms.program(graph, tiling), graph, {"x": x}, tmp_path)["y"].reshape(2, -1)
    np.testing.assert_allclose(found.std(1), 1, atol=2e-5)
    np.testing.assert_allclose(found.mean(1), 0, atol=1e-3)  # float32 holds a mean of 10,000 no closer


def test_the_reference_is_the_definition_and_sees_another_groups_statistics():
    random = Random(0)
    for _ in range(40):
        memory = solved(graph := random_norm(random))
        assert max(expected.error(memory) for expected in reference(graph, memory, tf32=False)) < 1e-9, graph
    graph = fe_tuner.group_norm((1, 8, 64, 64), groups=4, affine=False)
    memory = solved(graph)
    memory.arrays["y"] = solved(fe_tuner.group_norm(graph.x, groups=2, affine=False), x=memory.arrays["x"]).arrays["y"]
    [expected] = reference(graph, memory, tf32=False)
    assert expected.error(memory) > 10 * expected.tolerance


def test_every_norm_has_programs_that_compile():
    random = Random(1)
    wide = [fe_tuner.group_norm((2, channels, 7), groups=1, layout="nhwc") for channels in (1023, 8192)]
    for number, graph in enumerate([*wide, *(random_norm(random, large=True) for _ in range(100))]):
        programs = [norms.program(graph, tiling) for tiling in norms.tilings(graph, H100)]
        assert programs and len(set(map(str, programs))) == len(programs), graph
        for kernel in programs[-1].kernels if number < 6 else ():
            assert compile_cubin(kernel.source, random.choice(["7.5", "9.0"]))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"groups": 5}, "must divide"),
        ({"eps": 0}, "eps must be above 0"),
        ({"dtype": "fp8"}, "cannot be FP8"),
        ({"x": (2, 12)}, "1 to 3 spatial"),
        ({"x": (2, 1025, 4), "groups": 1, "layout": "nhwc"}, "too wide"),
    ],
)
def test_bad_arguments_name_their_cause(settings, cause):
    with pytest.raises(fe_tuner.ArgumentError, match=cause):
        fe_tuner.group_norm(**{"x": (2, 12, 5), "groups": 3} | settings)


def test_a_workload_takes_both_norms(tmp_path):
    file = tmp_path / "norms.yaml"
    file.write_text(
        "defaults: {layout: nhwc, groups: 4}\ngraphs:\n"
        "  - {op: group_norm, x: [1, 8, 5], eps: 1e-6, activation: silu}\n"
        "  - {op: instance_norm, x: [1, 8, 5], affine: false, sweep: {batch: [2]}}\n"
    )
    assert [item.graph for item in read_workloads([file], {})] == [
        fe_tuner.group_norm((1, 8, 5), groups=4, eps=1e-6, activation="silu", layout="nhwc"),
        fe_tuner.group_norm((2, 8, 5), groups=8, affine=False, layout="nhwc"),
    ]
