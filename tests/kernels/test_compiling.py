"""The kernels compile for each card, and move real layers' data in wide loads and stores."""

import re
from itertools import groupby
from random import Random

import pytest
from kernel_cases import RULES, depthwise_case, epilogue_case, form_case, norm_case

import fe_tuner
from fe_tuner.candidates import depthwise, norms
from fe_tuner.candidates.forms.fusion import split_program
from fe_tuner.candidates.forms.remap_kernel import remap_kernel
from fe_tuner.candidates.forms.rules import repack
from fe_tuner.gpu.measure.early_reads import late_writer
from fe_tuner.gpu.runtime.triton_compiler import compile_triton, compiled_by_triton
from fe_tuner.hardware import Gpu
from fe_tuner.program import Program

pytest.importorskip("triton")


def assert_compiles(program, gpu):
    for kernel in program.kernels:
        cubin, shared_bytes = compile_triton(kernel.source, gpu.capability)
        assert f".text.{kernel.name}".encode() in cubin and gpu.resident_blocks(shared_bytes) >= 1
        assert fe_tuner.__path__[0].encode() not in cubin


@pytest.mark.parametrize("capability", ["7.5", "8.0", "8.9", "9.0", "10.0", "12.0"])
def test_each_family_compiles(capability):
    random, gpu = Random(capability), Gpu("any", capability, 40)
    cases = (
        depthwise_case(random),
        form_case(random, random.choice(RULES)),
        epilogue_case(random),
        norm_case(random, gpu),
    )
    for _, program in cases:
        assert_compiles(program, gpu)


@pytest.mark.parametrize("capability", ["9.0", "10.0", "12.0"])
def test_a_fence_waits_before_the_next_kernel_may_start_and_a_late_write_comes_after(capability):
    def order(kernel):
        ptx = compiled_by_triton(kernel.source, capability).asm["ptx"]
        return [word for word, _ in groupby(re.findall(r"\.wait|launch_dependents|\.exch|nanosleep|st\.global", ptx))]

    fence = Program(()).fenced(fe_tuner.conv((1, 8, 4), (8, 8, 1))).fence
    assert order(fence) == [".wait", "launch_dependents"]
    assert order(late_writer(3)) == [".wait", ".exch", "launch_dependents", "nanosleep", "st.global"]


def widths(kernel):
    """The bytes of each load and store in the kernel's PTX."""
    found = re.findall(r"(?:ld|st)\.global(?:\.v(\d))?\.b(\d+)", compiled_by_triton(kernel.source, "9.0").asm["ptx"])
    return {int(count or 1) * int(bits) // 8 for count, bits in found}


def test_copies_and_epilogues_move_16_bytes():
    padded = next(repack.forms(fe_tuner.conv((32, 64, 56, 56), (60, 64, 1, 1))))
    fused = fe_tuner.conv((8, 64, 56, 56), (64, 64, 1, 1), bias=True, residual=True, layout="nhwc")
    assert widths(remap_kernel(padded.before[:1])) == widths(remap_kernel(padded.before[1:])) == {16}
    assert widths(split_program(fused).kernels[0]) == {16}


def test_a_depthwise_kernel_moves_whole_vectors():
    graph = fe_tuner.conv((32, 96, 56, 56), (96, 1, 3, 3), padding=1, groups=96, bias=True, layout="nhwc")
    program = next(depthwise.direct_programs(graph, constant_weights=True))
    assert widths(program.kernels[-1]) == {2 * dict(program.choices[0].parameters)["channels"]}


def test_a_norm_moves_16_bytes():
    graph = fe_tuner.group_norm((8, 320, 64, 64), groups=32, layout="nhwc")
    kernels = norms.first_guess(graph, Gpu("H200", "9.0", 132)).kernels
    assert not any(widths(kernel) & {2} for kernel in kernels) and 16 in widths(kernels[-1])
