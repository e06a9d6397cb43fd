"""The banded filter and the weight gradient's kernels, run on the CPU, and the exact matrix product."""

import itertools
import json
from random import Random

import numpy as np
import pytest
from definitions import evaluate, solved
from form_cases import large_filter, narrow_weight_gradient
from on_the_cpu import assert_right_on_the_cpu, needs_compiler

import fe_tuner
from fe_tuner.candidates import banded, weight_gradient
from fe_tuner.candidates.forms.exact_product import exact_program
from fe_tuner.gpu.runtime.compiler import compile_cubin
from fe_tuner.hardware import Gpu
from fe_tuner.program import Program
from fe_tuner.search.options import Options

H100, L4, T4 = Gpu("H100", "9.0", 132), Gpu("L4", "8.9", 58), Gpu("T4", "7.5", 40)
TYPICAL = {
    banded: lambda **kind: fe_tuner.conv((4, 8, 56, 56), (8, 1, 21, 21), padding=10, groups=8, **kind),
    weight_gradient: lambda **kind: fe_tuner.conv_wgrad((16, 20, 32, 32), (12, 20, 3, 3), padding=1, **kind),
}


@needs_compiler
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("source", "draw"), [(banded, large_filter), (weight_gradient, narrow_weight_gradient)])
def test_a_kernel_gives_the_convolution(source, draw, seed, tmp_path):
    random, found = Random(seed), []
    while not found:
        graph, gpu = draw(random, ["bfloat16", "float32"]), H100._replace(sm_count=random.choice([1, 4]))
        found = list(itertools.islice(source.programs(graph, gpu), 30))
    assert_right_on_the_cpu(random.choice(found), graph, tmp_path)


@pytest.mark.parametrize("gpu", [H100, L4])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("source", TYPICAL)
def test_programs_fit_their_gpu_compile_and_survive_storage(source, dtype, gpu):
    found = list(itertools.islice(source.programs(TYPICAL[source](dtype=dtype), gpu), 8))
    assert len(set(map(str, found))) == len(found) == 8
    for program in found:
        assert Program.from_json(json.loads(json.dumps(program.to_json()))) == program
        assert program.kernels[0].shared_bytes < gpu.shared_bytes and program.kernels[0].tf32 == (dtype == "float32")
    assert all(compile_cubin(kernel.source, gpu.capability) for kernel in found[0].kernels)


@pytest.mark.parametrize("source", TYPICAL)
def test_none_is_offered_where_it_cannot_run(source):
    graph, applies = TYPICAL[source](dtype="float32"), source.SOURCE.applies
    assert applies(graph, Options()) and not list(source.programs(graph, T4))
    assert not applies(graph, Options(tf32=False)) and not applies(graph, Options(forms=False))
    assert not applies(fe_tuner.conv_wgrad((8, 256, 14, 14), (256, 256, 3, 3)), Options())
    assert not applies(fe_tuner.conv((8, 8, 56, 56), (8, 1, 21, 21), stride=2, groups=8), Options())


@pytest.mark.parametrize("layout", ["nn", "nt"])
@pytest.mark.parametrize(("a", "b"), [((5, 3), (3, 4)), ((2, 5, 3), (3, 4)), ((2, 5, 3), (2, 3, 4))])
def test_an_exact_product_is_a_convolution_on_the_same_memory(a, b, layout):
    graph = fe_tuner.matmul(a, b, dtype="float32", layout=layout)
    arrays, step = solved(graph).arrays, exact_program(graph).cudnn_step
    memory = {tensor.name: np.zeros(tensor.span) for tensor in graph.inputs + graph.outputs}

    def view(name, tensor):
        assert tensor.span == len(memory[name])
        return np.lib.stride_tricks.as_strided(memory[name], tensor.shape, [8 * stride for stride in tensor.strides])

    for tensor in graph.inputs:
        view(tensor.name, tensor)[...] = arrays[tensor.name]
    inputs = {tensor.name: view(name, tensor) for name, tensor in zip(step.operands, step.graph.inputs)}
    [view(step.operands[-1], step.graph.outputs[0])[...]] = evaluate(step.graph, inputs).values()
    np.testing.assert_allclose(view("c", graph.outputs[0]), arrays["c"])
