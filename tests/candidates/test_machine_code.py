"""NVRTC can make right code that is slow. These are the ways in which it has, read from the PTX."""

import re

import pytest

import fe_tuner
from fe_tuner.candidates import attention, banded, implicit_gemm, norms
from fe_tuner.gpu.system import loader
from fe_tuner.hardware import Gpu

H100 = Gpu("H100", "9.0", 132)
NEIGHBOURING_WORDS = re.compile(r"(st\.global\.[buf]32)\s+\[(%\w+)\][^;]*;\s+\1\s+\[\2\+4\]")


def ptx(kernel):
    nvrtc = loader.cupy().cuda.nvrtc
    unit = nvrtc.createProgram(kernel.source, "kernel.cu", [], [])
    nvrtc.compileProgram(unit, ["-arch=compute_90a", "-std=c++17"])
    return nvrtc.getPTX(unit).decode()


@pytest.mark.parametrize(("capability", "kernel"), [("9.0", "warpgroup_gemm"), ("10.0", "implicit_gemm")])
def test_the_sums_of_a_long_epilogue_stay_in_registers(capability, kernel):
    graph = fe_tuner.matmul((50000, 96), (96, 512), layout="nt", bias=True, activation="gelu")
    found = implicit_gemm.candidates(graph, H100._replace(capability=capability), most=4)
    kernels = [candidate.program.kernels[0] for candidate in found]
    assert kernel in [each.name for each in kernels]
    assert not any(".local" in ptx(each) for each in kernels)


def norm_programs(graph, gpu):
    yield norms.first_guess(graph, gpu)


@pytest.mark.parametrize(
    ("programs", "graph"),
    [
        (norm_programs, fe_tuner.group_norm((2, 256, 96, 96), groups=32, activation="silu", layout="nhwc")),
        (norm_programs, fe_tuner.group_norm((2, 96, 40, 40), groups=8, dtype="float32", layout="nhwc")),
        (attention.programs, fe_tuner.sdpa((512, 6, 49, 32))),
        (attention.programs, fe_tuner.sdpa_backward((512, 6, 49, 32))),
        (attention.programs, fe_tuner.sdpa((4, 32, 1, 128), (4, 8, 4096, 128), lengths=True)),
        (banded.programs, fe_tuner.conv((8, 3, 256, 256), (3, 1, 21, 21), groups=3, dtype="float32")),
    ],
    ids=["norm", "float32 norm", "attention", "its gradients", "split keys", "banded"],
)
def test_a_vector_is_not_stored_word_by_word(programs, graph):
    for kernel in next(programs(graph, H100)).kernels:
        assert not NEIGHBOURING_WORDS.search(ptx(kernel)), kernel.name
