"""The kernels of layer norm and RMS norm, in Triton's interpreter and compiled, and their builders."""

import json
import re
from random import Random

import numpy as np
import pytest
from definitions import solved
from feature_cases import random_layer_norm

import fe_tuner
from fe_tuner.candidates import norms
from fe_tuner.candidates.norms import rows
from fe_tuner.gpu.runtime.triton_compiler import compiled_by_triton
from fe_tuner.hardware import Gpu
from fe_tuner.ops import rebuild
from fe_tuner.ops.differences import disputed
from fe_tuner.ops.family import family_of
from fe_tuner.ops.references import reference

OPS = ["layer_norm", "layer_norm_backward"]


def faults(graph, memory):
    return [each.tensor.name for each in reference(graph, memory, False) if not each.error(memory) <= each.tolerance]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("op", OPS)
def test_a_drawn_tiling(op, seed, assert_right):
    graph = random_layer_norm(random := Random(f"{op} {seed}"), op)
    assert_right(graph, random.choice(norms.programs(graph, Gpu("any", "9.0", random.choice([1, 132])))))
    assert rebuild(json.loads(json.dumps(graph.problem))).key == graph.key


def test_operands_of_each_kind_with_wide_offsets(assert_right, wide_offsets):
    kinds = {"s": "sample", "t": "float32 sample", "c": "channel", "skip": "element"}
    graph = fe_tuner.layer_norm((3, 5, 24), affine=False, epilogue="y * (1 + s) + t, y * c + skip", operands=kinds)
    assert_right(graph, rows.program(graph, rows.Tiling(2, 1, tiles=4)))


def test_blocks_take_several_tiles_with_wide_offsets(assert_right, wide_offsets):
    graph = fe_tuner.layer_norm_backward((5, 7, 24), dx_sum=True)
    assert_right(graph, rows.program(graph, rows.Tiling(4, 1, parts=2)))


@pytest.mark.parametrize("rms", [False, True])
@pytest.mark.parametrize("op", OPS)
def test_an_overflow_stays_in_its_row(op, rms, run):
    graph = getattr(fe_tuner, op)((6, 20), rms=rms)
    arrays = solved(graph).arrays
    arrays[graph.inputs[0].name][4, 19] = np.inf
    result = run(graph, rows.program(graph, rows.Tiling(4, 1, 2, 2)), arrays)[graph.outputs[0].name]
    assert np.isfinite(result).all(1).tolist() == [True] * 4 + [False, True]


@pytest.mark.parametrize("op", OPS)
def test_the_check_tells_the_two_norms_apart(op):
    graph, other = (getattr(fe_tuner, op)((40, 96), rms=rms, affine=False, dtype="bfloat16") for rms in (True, False))
    memory = solved(graph)
    assert not faults(graph, memory)
    assert faults(graph, solved(other, **{tensor.name: memory.arrays[tensor.name] for tensor in graph.inputs}))


def test_the_check_sees_a_row_that_is_left_out_of_the_sums():
    graph = fe_tuner.layer_norm_backward((5000, 16), dx_sum=True, dtype="bfloat16")
    memory = solved(graph)
    inputs = {tensor.name: memory.arrays[tensor.name].copy() for tensor in graph.inputs}
    inputs["dy"][17] = 0
    memory.arrays |= {tensor.name: solved(graph, **inputs).arrays[tensor.name] for tensor in graph.sums}
    assert faults(graph, memory) == ["dweight", "dbias", "dx_sum"]


@pytest.mark.parametrize("op", OPS)
def test_the_full_check_finds_what_the_sample_leaves_out(op, monkeypatch):
    monkeypatch.setattr("fe_tuner.ops.layer_norm.reference.SAMPLE_ELEMENTS", 4 * 9 * 8)
    memory = solved(graph := getattr(fe_tuner, op)((6, 7, 8)))
    sample = reference(graph, memory, False)
    left_out = [min({*range(size)} - {*index.flat}) for size, index in zip((6, 7), sample[0].indices)]
    memory.arrays[graph.outputs[0].name][*left_out, 3] += 5
    assert not faults(graph, memory)
    assert any(each.error(memory) > each.tolerance for each in disputed(graph, sample, memory, None, False))


def test_a_layers_other_sizes_are_its_other_rows():
    name, sizes = family_of(fe_tuner.layer_norm((2, 7, 7, 96)).problem)
    assert sizes == [98] and family_of(fe_tuner.layer_norm((5, 9, 96)).problem)[0] == name
    assert family_of(fe_tuner.layer_norm((2, 7, 7, 192)).problem)[0] != name


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"x": (8,)}, "2 to 5 dimensions"), ({"x": (2, 8200)}, "limit of 8192"), ({"x": (2, 8), "eps": 0}, "eps must")],
)
@pytest.mark.parametrize("op", OPS)
def test_bad_arguments_are_refused_with_the_reason(op, settings, reason):
    with pytest.raises(fe_tuner.ArgumentError, match=reason):
        getattr(fe_tuner, op)(**settings)


@pytest.mark.parametrize("capability", ["7.5", "9.0", "12.0"])
@pytest.mark.parametrize("op", OPS)
def test_they_compile_to_wide_accesses(op, capability):
    pytest.importorskip("triton")
    for kernel in norms.first_guess(getattr(fe_tuner, op)((64, 56, 56, 96)), Gpu("any", capability, 40)).kernels:
        assert not re.search(r"(ld|st)\.global\.b16", compiled_by_triton(kernel.source, capability).asm["ptx"])
