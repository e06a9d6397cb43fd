"""The kernels of a frame, in Triton's interpreter. Gaps hold NaN, and a write to one fails."""

import re
from random import Random

import cards
import interpreted
import interpreted_products
import numpy as np
import pytest
from definitions import evaluate, solved
from feature_cases import fused, in_a_frame
from support import small_convolution

import fe_tuner
from fe_tuner.candidates.forms.fusion import split_program
from fe_tuner.candidates.forms.rules import all_forms
from fe_tuner.candidates.implicit_gemm import gathering, patches
from fe_tuner.candidates.implicit_gemm.layer import Layer
from fe_tuner.gpu.runtime.triton_compiler import compiled_by_triton
from fe_tuner.ops.references import reference
from fe_tuner.ops.tensor import packed_strides
from fe_tuner.program import CudnnStep, Program, framed
from fe_tuner.program.framing import in_place

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(scope="module")
def run():
    with interpreted_products.process() as process:
        yield lambda graph, program, arrays: process.submit(interpreted.run_program, program, graph, arrays).result()


def compiled(kernel, capability):
    """A launch passes the operands, the arguments and two pointers of Triton's, so empty tuples must take no place."""
    found = compiled_by_triton(kernel.source, capability)
    parameters = set(re.findall(rf"{kernel.name}_param_\d+", found.asm["ptx"]))
    assert len(parameters) == len(kernel.operands) + len(kernel.arguments) + 2
    return found


def round_cudnn(graph):
    return framed(graph, Program.plain(graph.plain, CudnnStep(0)))


def drawn(random, step=1, **choices):
    counts = (8, 16) if step > 1 else (1, 2, 3, 8)
    choices = {"ops": ["conv", "conv", "conv_transpose"], "sizes": (1, 2, 3, 4), "taps": (1, 2, 3)} | choices
    return in_a_frame(random, fused(random, small_convolution(random, counts, counts, **choices)), step).anonymous


@pytest.mark.parametrize("seed", range(40))
def test_each_way_to_run_cudnn(seed, assert_right, request):
    if seed % 5 == 0:
        request.getfixturevalue("wide_offsets")
    graph = drawn(Random(seed), step=8 if seed % 2 else 1)
    for program in filter(None, [round_cudnn(graph), split_program(graph), *in_place(graph)]):
        if program.frame:
            assert_right(graph, program)


@pytest.mark.parametrize("seed", range(8))
def test_a_form_in_a_frame(seed, assert_right):
    random = Random(seed)
    graph = drawn(random, layouts=["nchw"], ranks=[2], sizes=(3, 4))
    form = random.choice(all_forms(graph.plain))
    program = framed(graph, form.program(bool(seed % 2)))
    assert not any(kernel.weights_only for kernel in program.kernels[1:])
    assert_right(graph, program)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_many_blocks_and_every_kind_of_operand(layout, assert_right):
    kinds = {"r": "element", "a": "scalar", "b": "float32 channel", "c": "sample", "e": "element", "k": "sample"}

    def strides(channels):
        return (channels * 288, 1, channels * 24, channels) if layout == "nhwc" else (channels * 288, 288, 24, 1)

    graph = fe_tuner.conv(
        *((3, 16, 12, 24), (8, 16, 1, 1)),
        layout=layout,
        prologue="silu(x * b + c) * a + e",
        epilogue="y * k + r, relu(y)",
        operands=kinds,
        x_strides=strides(24),
        y_strides=strides(32),
        other_strides={"e": strides(40), "r": strides(16), "y2": strides(48)},
    )
    assert all(kernel.blocks > 1 for kernel in round_cudnn(graph).kernels)
    assert_right(graph, round_cudnn(graph))
    assert_right(graph, split_program(graph))


@pytest.mark.parametrize("prologue", [None, "x * 2 + 1"])
def test_the_mending_runs_before_the_result_is_moved(prologue, run):
    layer = {"x": (2, 16, 5), "w": (16, 8, 1), "groups": 2, "layout": "nhwc", "residual": True, "prologue": prologue}
    slices = {"x_strides": (131, 1, 24), "y_strides": (170, 1, 33), "other_strides": {"residual": (99, 1, 17)}}
    graph = fe_tuner.conv(**layer, **slices)
    operands = tuple(tensor.name for tensor in graph.plain.inputs + graph.plain.outputs)
    program = framed(graph, gathering.program(Layer(graph.plain, 2), gathering.TILINGS[-1], operands))
    arrays = solved(graph).arrays
    arrays["x"][1, 3, 2] = np.nan
    wanted = evaluate(graph, arrays)["y"]
    assert np.isnan(run(graph, program, arrays)["y"]).sum() == 2 * np.isnan(wanted).sum() == 16
    np.testing.assert_allclose(run(graph, program.mended(graph), arrays)["y"], wanted, 4e-3, 4e-3)


def test_the_mending_of_a_bare_product_leaves_the_epilogue_to_the_frame(run):
    graph = fe_tuner.conv((2, 4, 5), (4, 4, 1), epilogue="y + 1", y_strides=(40, 5, 1))
    program = split_program(graph).mended(graph)
    without_cudnn = program._replace(steps=program.steps[1:])  # so that all of the product is NaN
    arrays = solved(graph).arrays
    np.testing.assert_allclose(run(graph, without_cudnn, arrays)["y"], arrays["y"], 4e-3, 4e-3)


def of_channels(random):
    """A layer that the gathering GEMM can take in place."""
    choices = {"ops": ["conv"], "layouts": ["nhwc"], "sizes": (1, 2, 3, 5), "taps": (1, 1, 2, 3)}
    drawn = in_a_frame(random, fused(random, small_convolution(random, (8, 24), (8, 16), (1, 1, 2), **choices)))
    gap, strides = random.choice([0, 8, 16]), {}
    for tensor in drawn.inputs + drawn.outputs:
        if len(tensor.shape) > 2 and tensor.name != "w":
            own = gap if tensor.name == "x" or tensor in drawn.prologue_operands else random.choice([0, 8, 24])
            shape = (tensor.shape[0], tensor.shape[1] + own, *tensor.shape[2:])
            strides[tensor.name] = packed_strides(shape, drawn.plain.memory_order)
    settings = {name: value for name, value in drawn.arguments.items() if not name.endswith("_strides")}
    names = {tensor.name: other.name for tensor, other in zip(drawn.inputs, fe_tuner.conv(**settings).inputs)}
    strides = {names.get(name, name): value for name, value in strides.items()}
    graph = fe_tuner.conv(**settings, x_strides=strides.pop("x"), y_strides=strides.pop("y"), other_strides=strides)
    return graph if graph.plain != graph else of_channels(random)


@pytest.mark.parametrize(
    ("product", "seed"), [*((gathering, n) for n in range(30)), *((patches, n) for n in range(10))]
)
def test_a_product_in_place(product, seed, run):
    random = Random(seed)
    while not (offers := product.offers_in_place(graph := of_channels(random), cards.gpu("H100"))):
        assert product is patches
    memory = solved(graph)
    for tensor in graph.inputs:
        memory.arrays[tensor.name] = memory.arrays[tensor.name].astype(interpreted.TYPES[tensor.dtype]).astype(float)
    program = random.choice(offers).program(graph.inner.tensor_names)
    wanted, error = evaluate(graph, memory.arrays), 3e-2 if graph.dtype == "bfloat16" else 1e-2
    memory.arrays |= run(graph, program, memory.arrays)
    assert len(program.steps) == 1
    for expected in reference(graph, memory, True):
        name = expected.tensor.name
        np.testing.assert_allclose(memory.arrays[name], wanted[name], error, error, err_msg=f"{program}: {graph}")
        assert expected.error(memory) <= expected.tolerance


@pytest.mark.parametrize(
    "settings",
    [
        {"x_strides": (144, 1, 48, 12)},
        {"y_strides": (240, 1, 80, 16)},
        {"y_strides": (200, 1, 64, 16)},
        {"x_strides": (192, 2, 64, 16)},
        {"x_strides": (192, 1, 64, 16), "prologue": "x + e", "operands": {"e": "element"}},
        {"prologue": "relu(x)", "layout": "nchw"},
    ],
    ids=str,
)
def test_the_gathering_gemm_leaves_other_slices_to_the_copies(settings):
    graph = fe_tuner.conv((2, 8, 3, 4), (8, 8, 1, 1), **{"layout": "nhwc"} | settings)
    assert not gathering.offers_in_place(graph, cards.gpu("H100"))


@pytest.mark.parametrize(
    ("card", "dtype"), [("A100", "float32"), ("L4", "bfloat16"), ("H100", "float16"), ("B200", "float16")]
)
def test_the_gathering_gemm_compiles_in_place(card, dtype):
    prologue = {"prologue": "silu(x * s + t)", "operands": {"s": "channel", "t": "sample"}}
    for settings in ({}, prologue, {"prologue": "relu(x)"}):
        graph = channel_slices(8, 128, 28, dtype=dtype, residual=True, **settings)
        [kernel] = (
            min(gathering.offers_in_place(graph, cards.gpu(card)), key=lambda each: each.estimated_us)
            .program(graph.inner.tensor_names)
            .kernels
        )
        found = compiled(kernel, cards.LIMITS[card].capability)
        assert found.metadata.shared <= 1024 * cards.LIMITS[card].block_shared_kib
        assert all(".v4." in line for line in found.asm["ptx"].splitlines() if "st.global" in line)


def test_the_patch_gemm_compiles_in_place():
    graph = channel_slices(8, 64, 28, residual=True)
    best = min(patches.offers_in_place(graph, cards.gpu("H100")), key=lambda each: each.estimated_us)
    found = compiled(*best.program(graph.inner.tensor_names).kernels, "9.0")
    assert {".v4." in line for line in found.asm["ptx"].splitlines() if "st.global" in line} == {True}


def channel_slices(batch=2, channels=32, size=8, layout="nhwc", **settings):
    pixels, wide = size * size, 3 * channels
    strides = (pixels * wide, 1, size * wide, wide) if layout == "nhwc" else (pixels * wide, pixels, size, 1)
    shapes = (batch, channels, size, size), (channels, channels, 1, 1)
    return fe_tuner.conv(*shapes, layout=layout, x_strides=strides, y_strides=strides, **settings)


def test_sizes_share_a_compilation():
    graphs = [channel_slices(*sizes) for sizes in [(2, 32, 8), (1, 64, 50), (5, 8, 7)]]
    kernels = [kernel for graph in graphs for kernel in round_cudnn(graph).kernels]
    assert len({kernel.source for kernel in kernels}) == 1 and len({kernel.arguments for kernel in kernels}) == 6


@pytest.mark.parametrize(
    ("capability", "layout", "dtype"),
    [
        *(("7.5", "nhwc", "float16"), ("8.0", "nchw", "bfloat16"), ("8.9", "nhwc", "float32")),
        *(("9.0", "nhwc", "float16"), ("10.0", "nchw", "float16"), ("12.0", "nhwc", "bfloat16")),
    ],
)
def test_the_kernel_compiles_and_moves_whole_vectors(capability, layout, dtype):
    prologue = {"prologue": "silu(x * s + t) + e", "operands": {"s": "channel", "t": "sample", "e": "element"}}
    for kernel in round_cudnn(channel_slices(layout=layout, dtype=dtype, **prologue)).kernels:
        lines = compiled(kernel, capability).asm["ptx"].splitlines()
        loads, stores = ([".v4." in line for line in lines if f"{way}.global" in line] for way in ("ld", "st"))
        assert stores and all(stores) and sum(loads) >= len(stores)
