"""The implicit GEMM's kernels pass the check that a search makes, with its guards, Inf and NaN."""

from random import Random

import pytest
from gemm_cases import KERNELS_AND_TYPES, drawn, has_kernel

import fe_tuner
from fe_tuner.candidates.implicit_gemm import candidates, gathering, patches
from fe_tuner.gpu.system.device import open_device

from .test_own_kernels import assert_cases_are_right, passing

pytestmark = pytest.mark.gpu


def gpu_for(kernel):
    gpu = open_device().platform.gpu
    if float(gpu.capability) < 8 or (kernel == "patch_gemm" and gpu.capability != "9.0"):
        pytest.skip(f"{gpu} does not have this kernel")
    return gpu


def assert_all_pass(graph, programs):
    assert programs and passing(graph, programs) == programs


@pytest.mark.parametrize("channels", [16, 32, 64])
def test_a_tap_may_start_at_any_row_of_each_swizzle(channels):
    """Only the hardware can show this."""
    graph = fe_tuner.conv((2, channels, 300), (32, channels, 9), layout="nhwc")
    found = [each.program for each in candidates(graph, gpu_for("patch_gemm"), most=500)]
    found = [each for each in found if has_kernel(each, "patch_gemm")]
    assert_all_pass(graph, [each for each in found if ("depth", channels) in each.choices[-1].parameters][:2])


@pytest.mark.parametrize(("kernel", "dtype"), KERNELS_AND_TYPES)
def test_drawn_tilings(kernel, dtype):
    random, gpu = Random(dtype), gpu_for(kernel)
    assert_cases_are_right(drawn(random, kernel, dtype, gpu, sizes=[1, 3, 7, 14, 33]) for _ in range(12))


@pytest.mark.parametrize(
    "settings",
    [
        {"x": (32, 64, 56, 56), "w": (64, 64, 3, 3), "padding": 1, "bias": True, "residual": True},
        {"x": (32, 256, 28, 28), "w": (256, 8, 3, 3), "padding": 1, "groups": 32},
        {"x": (2, 96, 16, 32, 32), "w": (48, 96, 3, 3, 3), "padding": 1, "sample_bias": True},
        {"x": (32, 64, 56, 56), "w": (256, 64, 1, 1), "bias": True, "activation": "gelu"},
    ],
)
def test_the_most_promising_on_a_layer_that_fills_the_gpu(settings):
    graph = fe_tuner.conv(**settings, layout="nhwc")
    assert_all_pass(graph, [each.program for each in candidates(graph, gpu_for("gathering_gemm"), most=4)])


@pytest.mark.parametrize("prologue", [{}, {"prologue": "silu(x * s + t)", "operands": {"s": "channel", "t": "sample"}}])
def test_slices_and_a_prologue_in_place(prologue):
    slices = dict.fromkeys(("x_strides", "y_strides"), (14 * 14 * 96, 1, 14 * 96, 96))
    graph = fe_tuner.conv(
        (3, 64, 14, 14), (32, 64, 3, 3), padding=1, layout="nhwc", residual=True, **slices, **prologue
    )
    offers = gathering.offers_in_place(graph, gpu_for("gathering_gemm"))[::3]
    assert_all_pass(graph, [offer.program(graph.inner.tensor_names) for offer in offers])


@pytest.mark.parametrize("taps", [1, 3])
def test_patches_of_slices(taps):
    def strides(pitch):
        return 14 * 14 * pitch, 1, 14 * pitch, pitch

    slices = {"x_strides": strides(96), "y_strides": strides(56), "other_strides": {"residual": strides(72)}}
    graph = fe_tuner.conv(
        (3, 64, 14, 14), (48, 64, taps, taps), padding=taps // 2, layout="nhwc", residual=True, **slices
    )
    offers = Random(taps).sample(patches.offers_in_place(graph, gpu_for("patch_gemm")), 4)
    assert_all_pass(graph, [offer.program(graph.inner.tensor_names) for offer in offers])
