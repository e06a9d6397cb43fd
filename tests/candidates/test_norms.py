"""The group norm: its builder, its reference, and its tilings."""

from random import Random

import pytest
from definitions import solved
from feature_cases import random_norm

import fe_tuner
from fe_tuner.candidates import norms
from fe_tuner.gpu.runtime.compiler import compile_kernel
from fe_tuner.hardware import Gpu
from fe_tuner.ops.references import reference
from fe_tuner.workload.reader import read_workloads

H100 = Gpu("H100", "9.0", 132)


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
        for kernel in programs[-1].kernels if number < 3 else ():
            assert compile_kernel(kernel, random.choice(["7.5", "9.0"]))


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
