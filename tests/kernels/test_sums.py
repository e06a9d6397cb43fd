"""A product's sums and statistics, from its own kernel and from a separate pass, in Triton's interpreter."""

import re
from random import Random

import interpreted
import interpreted_products
import numpy as np
import pytest
from definitions import add_up_by_definition, evaluate, solved
from feature_cases import SUMS, summed
from gemm_cases import KERNELS_AND_TYPES, drawn_with_sums, has_kernel
from support import small_convolution

import fe_tuner
from fe_tuner.candidates import norms
from fe_tuner.candidates.forms.fusion import split_program
from fe_tuner.candidates.implicit_gemm import candidates_with_sums
from fe_tuner.gpu.runtime.triton_compiler import compiled_by_triton
from fe_tuner.hardware import Gpu
from fe_tuner.ops.references import reference
from fe_tuner.program import CudnnStep, Program, framed

H100 = Gpu("H100", "9.0", 132)
KERNELS = ["gathering_gemm", "patch_gemm", "channel_sums"]


@pytest.fixture(scope="module")
def results():
    pytest.importorskip("triton")
    with interpreted_products.process() as process:

        def of(graph, program, **inputs):
            memory = solved(graph, **inputs)
            for tensor in graph.inputs:
                memory.arrays[tensor.name] = (
                    memory.arrays[tensor.name].astype(interpreted.TYPES[tensor.dtype]).astype(float)
                )
            memory.arrays |= process.submit(interpreted.run_program, program, graph, memory.arrays).result()
            return memory

        yield of


def faults(graph, memory):
    """By the check that a search makes."""
    return [each.tensor.name for each in reference(graph, memory, True) if not each.error(memory) <= each.tolerance]


def assert_right(graph, memory):
    wanted, y = evaluate(graph.plain, memory.arrays), memory.arrays[graph.outputs[0].name]
    for name, values in wanted.items():
        np.testing.assert_allclose(memory.arrays[name], values, 3e-2, 3e-2, err_msg=repr(graph))
    for name, values in add_up_by_definition(graph, y, memory.arrays).items():
        np.testing.assert_allclose(memory.arrays[name], values, 1e-5, 2e-6 * np.abs(values).max(), err_msg=repr(graph))
    assert not faults(graph, memory), graph


def separate(graph):
    return framed(graph, Program.plain(graph.plain, CudnnStep(0)))


def program_with(kernel, graph, gpu=H100):
    programs = [each.program for each in candidates_with_sums(graph, gpu, most=500)]
    return next(each for each in (*programs, separate(graph)) if has_kernel(each, kernel))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("kernel", "dtype"), KERNELS_AND_TYPES)
def test_a_drawn_tiling_makes_them(kernel, dtype, seed, results):
    def is_quick(program):
        return all(each.blocks <= (100 if each is program.kernels[-1] else 12) for each in program.kernels)

    graph, program = drawn_with_sums(Random(f"{dtype}{seed}"), kernel, dtype, H100, is_wanted=is_quick)
    assert_right(graph, results(graph, program))


@pytest.mark.parametrize("seed", range(12))
def test_a_separate_pass_makes_them_and_may_apply_the_epilogue(seed, results, monkeypatch):
    random = Random(seed)
    monkeypatch.setattr("fe_tuner.ops.summed.kernels._THREADS", 32)
    monkeypatch.setattr("fe_tuner.ops.summed.kernels._BLOCKS", random.choice([1, 3, 500]))
    monkeypatch.setattr("fe_tuner.ops.triton_kernel._FEWEST_WIDE", random.choice([0, 2**30]))
    kind = {"ops": ["conv", "conv_transpose"], "layouts": ["nhwc"]}
    graph = (
        small_convolution(random, [3], [1, 6, 24, 37], [1], **kind)
        if seed % 4
        else fe_tuner.matmul((3, 70, 5), (5, 12))
    )
    graph = summed(random, graph)
    assert_right(graph, results(graph, (seed % 2 and split_program(graph)) or separate(graph)))


@pytest.mark.parametrize("kernel", KERNELS)
def test_statistics_keep_their_digits_when_the_mean_is_large(kernel, results):
    graph = fe_tuner.conv((3, 8, 23, 19), (8, 8, 1, 1), layout="nhwc", bias=True, stats=True)
    bias = [1000, -2000, 500.5, 0, 1023.5, 3000, -300, 7]
    assert_right(graph, results(graph, program_with(kernel, graph, H100._replace(sm_count=1)), bias=bias))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("settings", SUMS[::2], ids=str)
def test_an_overflow_reaches_only_its_own_group(kernel, settings, results):
    graph = fe_tuner.conv((2, 16, 9, 7), (16, 8, 3, 3), groups=2, padding=1, layout="nhwc", **settings)
    x = np.ones(graph.inputs[0].shape)
    x[1, 3, 8, 6] = np.inf
    ones = {"out_": np.ones(graph.outputs[0].shape)} if "operands" in settings else {}
    arrays = results(graph, program_with(kernel, graph), x=x, **ones).arrays
    assert all(np.isfinite(arrays[each.name]).tolist() == [False] * 8 + [True] * 8 for each in graph.totals)


@pytest.mark.parametrize("settings", SUMS, ids=str)
def test_the_check_sees_a_few_rows_that_are_left_out(settings):
    graph = fe_tuner.conv((4, 8, 5000), (8, 8, 1), layout="nhwc", dtype="bfloat16", **settings)
    memory = solved(graph)
    assert not faults(graph, memory)
    fewer = {name: values[..., 2:] if values.ndim > 1 else values for name, values in memory.arrays.items()}
    memory.arrays |= add_up_by_definition(graph, fewer["y"], fewer)
    assert faults(graph, memory) == [each.name for each in graph.totals]


def test_a_form_makes_them_only_if_its_kernel_writes_the_result_itself():
    def offered(**settings):
        return candidates_with_sums(fe_tuner.conv_transpose((8, 64, 28, 28), (64, 64, 3, 3), **settings), H100)

    assert offered(layout="nhwc", sums="y") and not offered(layout="nhwc", sums="y", stride=2)


@pytest.mark.parametrize("capability", ["8.0", "9.0", "12.0"])
@pytest.mark.parametrize("settings", [SUMS[0], SUMS[4]], ids=["stats", "sums"])
def test_they_compile_to_wide_accesses(settings, capability):
    pytest.importorskip("triton")
    gpu, x = Gpu("any", capability, 132), (64, 64, 28, 28)
    graph = fe_tuner.conv(x, (128, 64, 1, 1), layout="nhwc", dtype="bfloat16", **settings)
    takers = fe_tuner.batch_norm(x, given_stats=True), fe_tuner.batch_norm_backward(x, given_sums=True)
    programs = [program_with(name, graph, gpu) for name in KERNELS if name != "patch_gemm" or capability == "9.0"]
    for kernel in (
        *(kernel for each in programs for kernel in each.kernels),
        *norms.first_guess(takers["sums" in settings], gpu).kernels,
    ):
        assert not re.search(r"(ld|st)\.global\.b16", compiled_by_triton(kernel.source, capability).asm["ptx"]), (
            kernel.name
        )
