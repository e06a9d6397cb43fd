"""NVRTC can make right code that is slow. This is a way in which it has, read from the PTX."""

import re

import pytest

import fe_tuner
from fe_tuner.candidates import attention, banded
from fe_tuner.gpu.system import loader
from fe_tuner.hardware import Gpu

H100 = Gpu("H100", "9.0", 132)
NEIGHBOURING_WORDS = re.compile(r"(st\.global\.[buf]32)\s+\[(%\w+)\][^;]*;\s+\1\s+\[\2\+4\]")


def ptx(kernel):
    nvrtc = loader.cupy().cuda.nvrtc
    unit = nvrtc.createProgram(kernel.source, "kernel.cu", [], [])
    nvrtc.compileProgram(unit, ["-arch=compute_90a", "-std=c++17"])
    return nvrtc.getPTX(unit).decode()


@pytest.mark.parametrize(
    ("programs", "graph"),
    [
        (attention.programs, fe_tuner.sdpa((512, 6, 49, 32))),
        (attention.programs, fe_tuner.sdpa_backward((512, 6, 49, 32))),
        (attention.programs, fe_tuner.sdpa((4, 32, 1, 128), (4, 8, 4096, 128), lengths=True)),
        (banded.programs, fe_tuner.conv((8, 3, 256, 256), (3, 1, 21, 21), groups=3, dtype="float32")),
    ],
    ids=["attention", "its gradients", "split keys", "banded"],
)
def test_a_vector_is_not_stored_word_by_word(programs, graph):
    for kernel in next(programs(graph, H100)).kernels:
        assert not NEIGHBOURING_WORDS.search(ptx(kernel)), kernel.name
