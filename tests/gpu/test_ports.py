"""The kernels in Triton pass the check that a search makes, and agree in full with PyTorch in float64."""

from random import Random

import pytest
from port_cases import norm_case

import fe_tuner
from fe_tuner.candidates.norms import port as norms
from fe_tuner.candidates.norms.tiling import tilings
from fe_tuner.gpu.system.device import open_device

from .test_own_kernels import assert_cases_are_right, passing

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("seed", range(2))
def test_group_norm(seed):
    random, gpu = Random(seed), open_device().platform.gpu
    assert_cases_are_right(norm_case(random, gpu, large=True) for _ in range(10))


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_every_tiling_of_a_large_norm(layout):
    graph = fe_tuner.group_norm((2, 320, 96, 100), groups=32, activation="silu", layout=layout)
    programs = [norms.program(graph, tiling) for tiling in tilings(graph, open_device().platform.gpu)]
    assert passing(graph, programs) == programs
