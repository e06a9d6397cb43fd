"""The checker's references, run on NumPy, against the definitions written out as loops."""

import copy
import importlib
import random

import numpy as np
import pytest
from definitions import solved
from feature_cases import (
    DTYPES,
    NORMS,
    fused,
    random_attention_features,
    random_matmul,
    random_norm,
    random_norm_of_training,
    with_feature,
)
from support import random_attention, random_convolution

import fe_tuner
from fe_tuner.gpu.measure.kernels import MAX_TERMS
from fe_tuner.gpu.measure.memory import offset_table
from fe_tuner.ops import sampling
from fe_tuner.ops.conv import reference as conv_reference
from fe_tuner.ops.differences import disputed, is_complete
from fe_tuner.ops.references import reference


@pytest.fixture(params=["whole", "sampled in blocks"])
def budget(request, monkeypatch):
    if request.param != "whole":
        for module in ("sampling", "conv.reference", "matmul.reference", "attention.passes", "norm.sums"):
            found = importlib.import_module(f"fe_tuner.ops.{module}")
            for name, value in (("SAMPLE_ELEMENTS", 200), ("BLOCK_ELEMENTS", 3000)):
                monkeypatch.setattr(found, name, value, raising=False)
        monkeypatch.setattr("fe_tuner.ops.norm.sums._MOST_READ", 500)


@pytest.mark.parametrize("op", ["conv", "conv_dgrad", "conv_wgrad", "conv_transpose", "sdpa", "sdpa_backward"])
def test_reference_equals_the_definition(op, budget):
    seeded = random.Random(op)
    for _ in range(25):
        make, layout = (random_attention, "bshd") if "sdpa" in op else (random_convolution, "nhwc")
        graph = make(seeded, op, "float16", layout)
        memory = solved(graph, hard=seeded.random() < 0.3)
        expected = reference(graph, memory, True)
        assert [sample.tensor for sample in expected] == list(graph.outputs)
        assert max(sample.error(memory) for sample in expected) < 1e-9, graph


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("op", ["conv", "conv_transpose", "matmul", "sdpa", "sdpa_backward"])
def test_reference_with_features_equals_the_definition(op, budget):
    seeded = random.Random(op)
    for _ in range(40):
        if "sdpa" in op:
            graph = random_attention_features(seeded, op)
        elif op == "matmul":
            graph = random_matmul(seeded, seeded.choice(DTYPES))
        else:
            graph = fused(seeded, random_convolution(seeded, op, "float16", "nhwc"))
        memory = solved(graph)
        expected = reference(graph, memory, True)
        assert [sample.tensor for sample in expected] == list(graph.outputs)
        assert max(sample.error(memory) for sample in expected) < 1e-9, graph


@pytest.mark.parametrize("op", NORMS)
def test_reference_of_a_norm_of_training_equals_the_definition(op, budget):
    seeded = random.Random(op)
    for _ in range(40):
        memory = solved(graph := random_norm_of_training(seeded, op))
        expected = reference(graph, memory, True)
        assert [sample.tensor for sample in expected] == list(graph.outputs)
        assert max(sample.error(memory) for sample in expected) < 1e-9, graph


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("budget", ["sampled in blocks"], indirect=True)
@pytest.mark.parametrize("op", ["conv", "conv_dgrad", "conv_wgrad", "matmul", *NORMS, "sdpa", "sdpa_backward"])
def test_float64_settles_each_difference_from_another_plan(op, budget):
    seeded, escaped = random.Random(op), 0
    for _ in range(20):
        if "sdpa" in op:
            graph = random_attention_features(seeded, op)
        elif "conv" in op:
            graph = fused(seeded, random_convolution(seeded, op, "float16", "nhwc"))
        elif op == "matmul":
            graph = random_matmul(seeded, "float16")
        else:
            is_plain = op == "group_norm" and seeded.random() < 0.5
            graph = random_norm(seeded, dtype="float16") if is_plain else random_norm_of_training(seeded, op)
        right = solved(graph)
        sample, wrong, tensor = reference(graph, right, True), copy.deepcopy(right), seeded.choice(graph.outputs)
        values = wrong.arrays[tensor.name]
        if not len(places := np.flatnonzero(np.isfinite(values) & (values != 0))):
            continue
        values.flat[seeded.choice(places)] += 1000

        def verdicts(ours, theirs, graph=graph, sample=sample):
            return {each.error(ours) <= each.tolerance for each in disputed(graph, sample, ours, theirs, True)}

        assert not verdicts(right, right), graph
        assert verdicts(right, wrong) == verdicts(right, None) == {True}, graph
        assert False in verdicts(wrong, right) and False in verdicts(wrong, None), graph
        if all(each.error(wrong) <= each.tolerance for each in sample):
            escaped += 1
            assert not is_complete(sample)
    assert escaped or op == "sdpa_backward"  # or the sample alone would have done


@pytest.mark.parametrize("op", ["conv", "matmul", "sdpa", "sdpa_backward"])
def test_fp8_is_checked_with_its_scales_and_a_wrong_scale_is_caught(op):
    graph = with_feature(op, "alone", "float8_e4m3fn")
    graph = getattr(fe_tuner, op)((2, 2, 48, 32), dtype="e4m3") if "sdpa" in op else graph
    memory = solved(graph)
    for sample in reference(graph, memory, True):
        assert sample.error(memory) < 1e-9 and 8 < abs(memory.arrays[sample.tensor.name]).max() < 448
        memory.arrays[sample.tensor.name] *= 1.5
        assert sample.error(memory) > sample.tolerance


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("causal", [False, "top_left", "bottom_right"])
def test_reference_with_lengths_ignores_the_padding(causal):
    graph = fe_tuner.sdpa((4, 4, 6, 8), (4, 2, 9, 8), causal=causal, lengths=True, stats=True)
    memory = solved(graph, kv_len=[9, 0, 3, 5], q_len=[6, 2, 5, 0])
    memory.arrays["k"][2, :, 3:] = memory.arrays["v"][2, :, 3:] = np.nan
    assert max(sample.error(memory) for sample in reference(graph, memory, True)) < 1e-9


def test_hard_inputs_give_very_negative_scores():
    memory = solved(fe_tuner.sdpa((1, 2, 17, 64), stats=True, scale=0.5), hard=True)
    assert memory.arrays["stats"].min() > -125 and memory.arrays["stats"].max() < -110


@pytest.mark.parametrize("op", ["conv", "conv_dgrad"])
@pytest.mark.parametrize("row", [0, 1, -2, -1])
def test_a_small_sample_still_finds_one_wrong_border_row(op, row, monkeypatch):
    monkeypatch.setattr(conv_reference, "SAMPLE_ELEMENTS", 1)
    graph = getattr(fe_tuner, op)((5, 2, 41, 12), (2, 2, 5, 3), padding=(2, 1))
    memory = solved(graph)
    [expected] = reference(graph, memory, True)
    assert expected.values.size < memory.arrays[expected.tensor.name].size / 10
    memory.arrays[expected.tensor.name][:, :, row] *= 1.02
    assert expected.error(memory) > expected.tolerance


def test_a_huge_filter_does_not_make_every_output_a_border(monkeypatch):
    monkeypatch.setattr(conv_reference, "SAMPLE_ELEMENTS", 1)
    monkeypatch.setattr(conv_reference, "_MOST_BORDER_TERMS", 16 * 15 * 15)
    graph = fe_tuner.conv((1, 1, 4, 4), (1, 1, 15, 15), padding=14)
    memory = solved(graph)
    [expected] = reference(graph, memory, True)
    assert expected.values.size == 5 * 5 and expected.error(memory) < 1e-12


def test_tolerance_follows_the_dtype_and_the_length_of_the_sum():
    strict, tf32 = (sampling.tolerance("float32", 1000, tf32) for tf32 in (False, True))
    assert strict < 1e-4 < tf32 < sampling.tolerance("bfloat16", 1000) < 0.03
    assert sampling.tolerance("float32", 10**7) > 10 * strict


def test_offset_table_locates_elements_as_the_kernel_reads_it():
    [tensor] = fe_tuner.conv((2, 3, 4, 5), (6, 3, 1, 1), layout="nhwc").outputs
    n, c, h, w = np.ix_([1, 0], [5, 2], [-1, 3, 4], [0, 4])
    indices = (n, c, h + 0 * w, w.ravel())
    shape, table = offset_table(tensor, indices)
    for element, coordinates in enumerate(np.ndindex(shape)):
        at = table[:MAX_TERMS].copy()
        for size, *strides in table[MAX_TERMS : MAX_TERMS + len(shape) * (MAX_TERMS + 1)].reshape(len(shape), -1):
            element, index = divmod(element, size)
            at += index * np.array(strides)
        wanted = [np.broadcast_to(index, shape)[coordinates] for index in indices]
        assert max(table[at].sum(), -1) == (np.dot(wanted, tensor.strides) if 0 <= wanted[2] < 4 else -1)
