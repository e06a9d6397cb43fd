"""The checker's references, run on NumPy, against the definitions written out as loops."""

import random

import numpy as np
import pytest
from support import random_attention, random_convolution

import fe_tuner
from fe_tuner.gpu.kernels import MAX_TERMS
from fe_tuner.gpu.memory import offset_table
from fe_tuner.ops import sampling
from fe_tuner.ops.conv import reference as conv_reference


class NumpyMemory:
    xp = np

    def __init__(self, graph):
        self.arrays = {tensor.name: np.full(tensor.shape, np.nan) for tensor in graph.inputs + graph.outputs}
        self.random = np.random.default_rng(0)

    def read(self, tensor, *indices):
        indices = np.broadcast_arrays(*indices)
        inside = np.all([(index >= 0) & (index < size) for index, size in zip(indices, tensor.shape)], axis=0)
        return np.where(inside, self.arrays[tensor.name][tuple(index * inside for index in indices)], 0.0)

    def write(self, tensor, values, *indices):
        self.arrays[tensor.name][indices] = values.reshape(np.broadcast_shapes(*map(np.shape, indices)))

    def randomize(self, tensor, mean=0.0, deviation=1.0):
        self.arrays[tensor.name][...] = self.random.normal(mean, deviation, tensor.shape)


def convolve_by_definition(graph, arrays):
    image, weights, response = (np.nan_to_num(arrays[tensor.name]) for tensor in graph.tensors)
    filters, channels = len(weights) // graph.groups, weights.shape[1]
    for position in np.ndindex(response.shape[2:]):
        for tap in np.ndindex(weights.shape[2:]):
            geometry = zip(position, tap, graph.stride, graph.padding, graph.dilation)
            pixel = [p * step - before + r * gap for p, r, step, (before, _), gap in geometry]
            if not all(0 <= index < size for index, size in zip(pixel, image.shape[2:])):
                continue
            for group in range(graph.groups):
                c, k = slice(group * channels, (group + 1) * channels), slice(group * filters, (group + 1) * filters)
                x, w, y = image[:, c, *pixel], weights[k, :, *tap], response[:, k, *position]
                if graph.op == "conv":
                    y += x @ w.T
                elif graph.op == "conv_wgrad":
                    w += y.T @ x
                else:
                    x += y @ w
    return {tensor.name: array for tensor, array in zip(graph.tensors, (image, weights, response))}


def attend_by_definition(graph, arrays):
    q, k, v = (arrays[name] for name in "qkv")
    results = {name: np.zeros(graph.tensors[name].shape) for name in ("o", "dq", "dk", "dv")}
    results["stats"] = np.full(graph.tensors["stats"].shape, -np.inf)
    for b, h, s in np.ndindex(q.shape[:3]):
        g = h // (q.shape[1] // k.shape[1])
        queries, keys = (int(arrays[n][b]) for n in ("q_len", "kv_len")) if graph.lengths else (q.shape[2], k.shape[2])
        seen = {None: keys, "top_left": min(keys, s + 1), "bottom_right": keys - queries + s + 1}[graph.causal]
        if s >= queries or seen <= 0:
            continue
        weights = np.exp(k[b, g, :seen] @ q[b, h, s] * graph.score_scale)
        p = weights / weights.sum()
        results["o"][b, h, s], results["stats"][b, h, s] = p @ v[b, g, :seen], np.log(weights.sum())
        if graph.op == "sdpa_backward":
            do = arrays["do"][b, h, s]
            ds = (np.diag(p) - np.outer(p, p)) @ (v[b, g, :seen] @ do) * graph.score_scale
            results["dq"][b, h, s] = ds @ k[b, g, :seen]
            results["dk"][b, g, :seen] += np.outer(ds, q[b, h, s])
            results["dv"][b, g, :seen] += np.outer(p, do)
    return results


def solved(graph, hard=False, **inputs):
    memory = NumpyMemory(graph)
    graph.fill_inputs(memory, hard)
    memory.arrays |= {name: np.array(value, dtype=float) for name, value in inputs.items()}
    results = (attend_by_definition if "sdpa" in graph.op else convolve_by_definition)(graph, memory.arrays)
    memory.arrays |= {tensor.name: results[tensor.name] for tensor in graph.outputs}
    return memory


@pytest.fixture(params=["whole", "sampled in blocks"])
def budget(request, monkeypatch):
    if request.param != "whole":
        for module in ("sampling", "conv.reference", "attention.reference"):
            __import__(f"fe_tuner.ops.{module}")
            for name, value in (("SAMPLE_ELEMENTS", 200), ("BLOCK_ELEMENTS", 3000)):
                monkeypatch.setattr(f"fe_tuner.ops.{module}.{name}", value, raising=False)


@pytest.mark.parametrize("op", ["conv", "conv_dgrad", "conv_wgrad", "conv_transpose", "sdpa", "sdpa_backward"])
def test_reference_equals_the_definition(op, budget):
    seeded = random.Random(op)
    for _ in range(25):
        make, layout = (random_attention, "bshd") if "sdpa" in op else (random_convolution, "nhwc")
        graph = make(seeded, op, "float16", layout)
        memory = solved(graph, hard=seeded.random() < 0.3)
        expected = graph.reference(memory, True)
        assert [sample.tensor for sample in expected] == list(graph.outputs)
        assert max(sample.error(memory) for sample in expected) < 1e-9, graph


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("causal", [False, "top_left", "bottom_right"])
def test_reference_with_lengths_ignores_the_padding(causal):
    graph = fe_tuner.sdpa((4, 4, 6, 8), (4, 2, 9, 8), causal=causal, lengths=True, stats=True)
    memory = solved(graph, kv_len=[9, 0, 3, 5], q_len=[6, 2, 5, 0])
    memory.arrays["k"][2, :, 3:] = memory.arrays["v"][2, :, 3:] = np.nan
    assert max(sample.error(memory) for sample in graph.reference(memory, True)) < 1e-9


def test_hard_inputs_give_very_negative_scores():
    memory = solved(fe_tuner.sdpa((1, 2, 17, 64), stats=True, scale=0.5), hard=True)
    assert memory.arrays["stats"].min() > -125 and memory.arrays["stats"].max() < -110


@pytest.mark.parametrize("op", ["conv", "conv_dgrad"])
@pytest.mark.parametrize("row", [0, 1, -2, -1])
def test_a_small_sample_still_finds_one_wrong_border_row(op, row, monkeypatch):
    monkeypatch.setattr(conv_reference, "SAMPLE_ELEMENTS", 1)
    graph = getattr(fe_tuner, op)((5, 2, 41, 12), (2, 2, 5, 3), padding=(2, 1))
    memory = solved(graph)
    [expected] = graph.reference(memory, True)
    assert expected.values.size < memory.arrays[expected.tensor.name].size / 10
    memory.arrays[expected.tensor.name][:, :, row] *= 1.02
    assert expected.error(memory) > expected.tolerance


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
