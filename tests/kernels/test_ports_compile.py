"""The kernels in Triton compile for each card, and move real layers' data in wide loads and stores."""

from random import Random

import pytest
from port_cases import H200, norm_case
from test_compiling import assert_compiles, widths

import fe_tuner
from fe_tuner.candidates.norms import port as norms
from fe_tuner.hardware import Gpu

pytest.importorskip("triton")


@pytest.mark.parametrize("capability", ["7.5", "8.0", "8.9", "9.0", "10.0", "12.0"])
def test_each_family_compiles(capability):
    random, gpu = Random(capability), Gpu("any", capability, 40)
    assert_compiles(norm_case(random, gpu)[1], gpu)


def test_a_norm_moves_16_bytes():
    program = norms.first_guess(fe_tuner.group_norm((8, 320, 64, 64), groups=32, layout="nhwc"), H200)
    assert not any(widths(kernel) & {2} for kernel in program.kernels) and 16 in widths(program.kernels[-1])
