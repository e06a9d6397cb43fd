"""The products in Triton and Gluon give the convolution on the CPU, and compile to the instructions that they need."""

import json
import re
import subprocess
from random import Random

import interpreted
import interpreted_products
import numpy as np
import pytest
from definitions import evaluate, solved
from gemm_cases import KERNELS_AND_TYPES, drawn, has_kernel

import fe_tuner
from fe_tuner.candidates.implicit_gemm import SOURCE, candidates, gathering, patches
from fe_tuner.candidates.implicit_gemm.layer import Layer
from fe_tuner.candidates.implicit_gemm.strips import ways_to_cut
from fe_tuner.fusion.functions import FUNCTIONS, OPERATORS
from fe_tuner.gpu.runtime.triton_compiler import compiled_by_triton
from fe_tuner.hardware import Gpu
from fe_tuner.ops.references import reference
from fe_tuner.ops.triton_kernel import divisor
from fe_tuner.program import Program
from fe_tuner.search.options import Options

H100, L4, T4 = Gpu("H100", "9.0", 132), Gpu("L4", "8.9", 58), Gpu("T4", "7.5", 40)
KERNELS = ["gathering_gemm", "patch_gemm"]
EVERY_KIND = {
    "epilogue": "relu(y * a + b + 0.5) + skip, y * scale",
    "operands": {"a": "float32 channel", "b": "sample", "skip": "element", "scale": "scalar"},
}


@pytest.fixture(scope="module")
def interpreter():
    with interpreted_products.process() as process:
        yield process


def conv(x, w, **settings):
    return fe_tuner.conv(x, w, layout="nhwc", **settings)


def programs(graph, gpu=H100, kernel=""):
    found = [candidate.program for candidate in candidates(graph, gpu, most=500)]
    return [program for program in found if not kernel or has_kernel(program, kernel)]


def outputs_of(interpreter, graph, program, arrays):
    """The inputs in `arrays` are rounded to their types."""
    buffers = {tensor.name: interpreted.as_bytes(tensor, arrays[tensor.name]) for tensor in graph.inputs}
    arrays |= {tensor.name: interpreted.view(tensor, buffers[tensor.name]).astype(float) for tensor in graph.inputs}
    buffers |= {tensor.name: interpreted.as_bytes(tensor, np.nan) for tensor in graph.outputs}
    [kernel] = program.steps
    buffers = interpreter.submit(interpreted.run, kernel, buffers).result()
    return {tensor.name: interpreted.view(tensor, buffers[tensor.name]).astype(float) for tensor in graph.outputs}


def assert_right(interpreter, graph, program):
    """Against the operation's definition, and by the check that a search makes."""
    memory, error = solved(graph), {"float16": 2e-3, "bfloat16": 1e-2, "float32": 1e-2}[graph.dtype]
    found = outputs_of(interpreter, graph, program, memory.arrays)
    for name, values in evaluate(graph, memory.arrays).items():
        np.testing.assert_allclose(found[name], values, error, error, err_msg=f"{name}, {program}: {graph}")
    memory.arrays |= found
    for expected in reference(graph, memory, program.kernels[0].tf32):
        assert expected.error(memory) <= expected.tolerance, f"{expected.tensor.name}, {program}: {graph}"


def patch_launch(graph, tiling, pitch, keeps_filters=True):
    """Two blocks share the boxes."""
    [strips] = (each for each in ways_to_cut(graph) if each.pitch == pitch)
    launch = patches.launch_of(Layer(graph, 1), tiling, strips, keeps_filters, H100)
    return launch._replace(turns=min(2, launch.boxes))


def is_quick(program):
    return len(program.steps) == 1 and program.steps[0].blocks <= 12


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("kernel", "dtype"), KERNELS_AND_TYPES)
def test_a_drawn_tiling_gives_the_product(kernel, dtype, seed, interpreter):
    assert_right(interpreter, *drawn(Random(f"{dtype}{seed}"), kernel, dtype, H100, is_wanted=is_quick))


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("keeps_filters", [False, True])
def test_a_block_takes_box_after_box_across_strips_and_samples(keeps_filters, stages, interpreter):
    graph = conv((3, 40, 5, 13), (24, 40, 3, 3), padding=[(1, 2), (0, 1)], dilation=(2, 1), **EVERY_KIND)
    tiling = patches.Tiling(rows=64, columns=16, depth=16, slices=1, warps=4, stages=stages)
    launch = patch_launch(graph, tiling, 8, keeps_filters)
    assert launch.strips.across > 1 and launch.boxes > launch.turns and launch.chunks > stages
    assert_right(interpreter, graph, patches.program(launch, graph.tensor_names))


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (7, {"padding": 1}),
        (13, {"padding": [(2, 0), (1, 2)], "dilation": (1, 2)}),
        (13, {"padding": 1, "stride": 2}),
        (12, {"padding": [(1, 0), (2, 2)], "stride": (3, 1)}),
        (11, {}),
    ],
    ids=str,
)
def test_every_way_to_cut_an_image_with_slices_and_two_spans(size, settings, interpreter):
    graph = conv((3, 40, size, size), (24, 40, 3, 3), **settings)
    for strips in ways_to_cut(graph):
        launch = patch_launch(graph, patches.Tiling(64, 24, 16, 3, 4, 1), strips.pitch)
        assert_right(interpreter, graph, patches.program(launch, graph.tensor_names))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("merged", [1, 2])
def test_an_inf_reaches_other_groups_only_if_the_program_says_so(kernel, merged, interpreter):
    graph = conv((2, 32, 4, 5), (32, 8, 3, 3), padding=1, groups=4)
    program = next(each for each in programs(graph, kernel=kernel) if each.merged_groups == merged)
    arrays = solved(graph).arrays
    arrays["x"][0, 17, 3, 4] = np.inf
    spoilt = np.zeros(graph.result.shape, bool)
    spoilt[0, 16 : 16 + 8 * merged, 2:, 3:] = True
    assert np.array_equal(~np.isfinite(outputs_of(interpreter, graph, program, arrays)["y"]), spoilt)
    assert program.spreads_nonfinite == (merged > 1)


def test_tf32_is_rounded_to_the_nearest_and_keeps_inf_and_nan(interpreter):
    graph = fe_tuner.matmul((4, 4), (4, 4), layout="nt", dtype="float32")
    [program, *_], a = programs(graph), np.zeros((4, 4), np.float32)
    a[:, 0] = 1 + 0.75 * 2**-10, -1 - 0.25 * 2**-10, -np.inf, np.int32(0x7FFFFFFF).view(np.float32)
    found = outputs_of(interpreter, graph, program, {"a": a, "b": np.ones((4, 4))})["c"]
    np.testing.assert_array_equal(found[:, 0], [1 + 2**-10, -1, -np.inf, np.nan])
    assert program.kernels[0].tf32


def test_a_divisor_is_exact_for_every_index():
    random = Random(0)
    for number in [
        1,
        2,
        3,
        7,
        2**30,
        2**30 + 1,
        2**31 - 1,
        *(random.randrange(1, 2 ** random.randint(2, 31)) for _ in range(500)),
    ]:
        _, multiplier, shift = divisor(number)
        last = (2**31 - 1) // number * number
        multiplier %= 2**32
        assert all(index * multiplier >> shift == index // number for index in (0, number, last - 1, last, 2**31 - 1))


def machine_code(program, gpu, folder):
    import triton

    compiled = compiled_by_triton(program.kernels[0].source, gpu.capability)
    (folder / "cubin").write_bytes(compiled.asm["cubin"])
    tool = triton.knobs.nvidia.cuobjdump.path
    return subprocess.check_output([tool, "-sass", folder / "cubin"], text=True)


@pytest.mark.parametrize("capability", ["8.0", "8.9", "10.0", "12.0"])
def test_every_card_has_the_gathering_kernel_alone(capability):
    gpu = H100._replace(capability=capability)
    graph = conv((8, 64, 56, 56), (64, 16, 3, 3), padding=1, groups=4, **EVERY_KIND)
    found = programs(graph, gpu)
    assert {program.kernels[0].name for program in found} == {"gathering_gemm"}
    compiled, sizes = compiled_by_triton(found[0].kernels[0].source, capability), dict(found[0].choices[0].parameters)
    tiling = gathering.Tiling(*map(sizes.get, gathering.Tiling._fields))
    assert compiled.metadata.shared <= gathering.shared_bytes(graph, tiling) < gpu.shared_bytes
    assert "mma" in compiled.asm["ptx"] and "cp.async.cg" in compiled.asm["ptx"]
    assert not compiled.metadata.global_scratch_size


@pytest.mark.parametrize(
    ("kernel", "graph"),
    [
        ("gathering_gemm", conv((64, 64, 56, 56), (256, 64, 1, 1), bias=True, residual=True, activation="relu")),
        ("gathering_gemm", conv((64, 32, 56, 56), (64, 32, 3, 3), stride=2, padding=1, dtype="bfloat16")),
        ("patch_gemm", conv((64, 64, 56, 56), (64, 64, 3, 3), padding=1, bias=True, activation="relu")),
        ("patch_gemm", conv((8, 32, 24000), (32, 32, 7), padding=9, dilation=3, dtype="bfloat16", residual=True)),
    ],
)
def test_on_hopper_products_overlap_and_memory_moves_in_whole_pieces(kernel, graph, tmp_path):
    code = machine_code(program := programs(graph, kernel=kernel)[0], H100, tmp_path)
    assert code.count("HGMMA") > 2 >= code.count("WARPGROUP.DEPBAR")
    cached = {"LDGSTS.E.64"} if '"CACHED": true' in program.kernels[0].source else set()
    assert set(re.findall(r"(?:LDGSTS|STG)\.\S+", code)) == cached | {"LDGSTS.E.BYPASS.128", "STG.E.128"}
    assert not re.search("LDL|STL|MUFU.RCP", code)  # spills and divisions


def test_gluon_takes_every_function_and_kind_of_operand():
    calls = (
        f"{name}({', '.join(['y', '0.5', '2'][: len(row.parameters)])})"
        for name, row in FUNCTIONS.items()
        if name not in OPERATORS
    )
    epilogue = f"{EVERY_KIND['epilogue']}, y ** a / 3 - {' + '.join(calls)}"
    graph = conv((1, 16, 8, 8), (16, 16, 1, 2), **EVERY_KIND | {"epilogue": epilogue})
    launch = patch_launch(graph, patches.Tiling(64, 16, 16, 1, 4, 2), 8)
    [kernel] = patches.program(launch, graph.tensor_names).steps
    compiled = compiled_by_triton(kernel.source, "9.0")
    assert compiled.metadata.shared <= launch.shared_bytes
    assert not compiled.metadata.global_scratch_size


def test_programs_differ_survive_storage_and_share_compilations():
    graph, other = (conv((n, 64, height, 56), (64, 64, 3, 3), padding=1) for n, height in ((64, 56), (21, 90)))
    found = programs(graph)
    assert len({program.variant for program in found}) == len(found) > 5
    assert all(Program.from_json(json.loads(json.dumps(program.to_json()))) == program for program in found)
    for kernel in KERNELS:
        sources = {program.kernels[0].source for program in programs(other, kernel=kernel)}
        assert programs(graph, kernel=kernel)[0].kernels[0].source in sources


def test_other_graphs_come_through_forms_or_not_at_all():
    settings = {"x": (2, 16, 9, 9), "w": (16, 16, 3, 3)}
    for graph in (fe_tuner.conv(**settings, layout="nchw"), fe_tuner.conv_dgrad(**settings, layout="nhwc")):
        found = programs(graph)
        assert found and all(len(program.choices) > 1 and not program.uses_cudnn for program in found)
    assert not programs(conv(**settings), T4)
    assert not programs(fe_tuner.conv_wgrad(**settings, layout="nhwc"), L4)
    assert not programs(conv(**settings | {"x": (2**11, 16, 256, 256)}), L4)


def test_a_wide_layer_is_left_to_cudnn():
    assert not candidates(conv((32, 256, 28, 28), (256, 256, 3, 3), padding=1), H100)
    assert not candidates(conv((64, 2048, 14, 14), (2048, 2048, 1, 1)), H100)


def test_float32_needs_tf32():
    graph = conv((2, 16, 9, 9), (16, 16, 3, 3), dtype="float32")
    assert SOURCE.applies(graph, Options()) and not SOURCE.applies(graph, Options(tf32=False))
