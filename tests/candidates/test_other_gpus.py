"""Five GPUs besides the H100, in cuDNN's deviceless mode and NVRTC. Plans are listed and built, and none runs."""

import dataclasses
import itertools
import os
import re
import shutil
from collections import defaultdict
from random import Random
from unittest.mock import patch

import card_table
import cards
import feature_cases as cases
import pytest

import fe_tuner
from fe_tuner.candidates import attention, banded, depthwise, implicit_gemm, norms, weight_gradient
from fe_tuner.candidates.forms.rules import all_forms
from fe_tuner.gpu.measure import kernels as checking_kernels
from fe_tuner.gpu.runtime.compiler import architecture, compile_cubin, compile_kernel
from fe_tuner.gpu.system import loader
from fe_tuner.gpu.system.versions import release
from fe_tuner.ops.attention.faults import faulty_engines

pytestmark = pytest.mark.skipif(
    not loader.installed(r"nvidia-cudnn-cu\d+") or not shutil.which("gcc"), reason="needs a CUDA extra, and gcc"
)

RAGGED = fe_tuner.sdpa((2, 4, 128, 128), ragged=True)
WIDE_VALUES = fe_tuner.sdpa((2, 4, 128, 128), v=(2, 4, 128, 256), lengths=True)


@pytest.fixture(scope="module")
def pool():
    with cards.processes() as processes:
        yield processes


def sample(name, cells):
    """One cell of each feature of products and of attention, and of each other operation. Each card draws its own.

    The activations count as one feature. A fused `conv_transpose` takes up to 6 s to build, so none is drawn.
    """
    groups = defaultdict(list)
    for op, feature, dtype in sorted(cells):
        if op in cases.ATTENTIONS:
            groups["attention", feature].append((op, feature, dtype))
        elif op in ("conv", "matmul"):
            groups["product", "activation" if feature in cases.ACTIVATIONS else feature].append((op, feature, dtype))
        elif feature == "alone":
            groups[op, feature].append((op, feature, dtype))
    random = Random(name)
    return {random.choice(group) for group in groups.values()}


@pytest.fixture(scope="module")
def surveys(pool):
    """Every cell is listed. Building takes about a second, so only a sample is, and whatever the table leaves out."""
    version, working = card_table.documented()
    if release(loader.libraries().version) < release(version):
        pytest.skip(f"the table is for cuDNN {version}")
    every = set(card_table.all_graphs())
    to_build = {name: sample(name, cells) | (every - cells) for name, cells in working.items()}
    return {name: pool.submit(card_table.refusals, name, to_build[name]) for name in reversed(cards.OTHERS)}


@pytest.mark.parametrize("name", cards.OTHERS)
def test_the_table_says_what_builds(name, surveys):
    (version, working), refusals = card_table.documented(), surveys[name].result()
    assert {cell: refusals[cell] for cell in working[name] if refusals[cell]} == {}
    if loader.libraries().version == version:  # a later one may build more
        assert {cell for cell, reason in refusals.items() if not reason} == working[name]
    assert [reason for reason in refusals.values() if reason and re.search(r"lists no plan|Warning:", reason)] == []


def own_programs(gpu):
    """Small and large layers for each source of kernels, and the kernels that change a layout."""
    for size, dtype in ((14, "bfloat16"), (112, "float16")):
        layer = {"x": (8, 128, size, size), "padding": 1, "layout": "nhwc", "dtype": dtype}
        dense = fe_tuner.conv(**layer, w=(64, 128, 3, 3), bias=True, activation="gelu")
        yield [candidate.program for candidate in implicit_gemm.candidates(dense, gpu, most=60)]
        for builder in (fe_tuner.conv, fe_tuner.conv_wgrad):
            yield list(depthwise.direct_programs(builder(**layer, w=(128, 1, 3, 3), groups=128)))
        norm = fe_tuner.group_norm(layer["x"], groups=8, activation="silu", layout="nhwc", dtype=dtype)
        yield [norms.program(norm, tiling) for tiling in norms.tilings(norm, gpu)]
        for source, graph in (
            (attention, fe_tuner.sdpa((1, 8, 2, 128), (1, 2, 64 * size, 128), page_size=16, dtype=dtype)),
            (attention, fe_tuner.sdpa_backward((2, 4, size, 256), dtype="float32")),
            (banded, fe_tuner.conv(**layer | {"padding": 13}, w=(128, 1, 27, 27), groups=128)),
            (weight_gradient, fe_tuner.conv_wgrad(**layer, w=(128, 16, 3, 3), groups=8)),
        ):
            yield list(itertools.islice(source.programs(graph, gpu), 60))
    for graph in (
        fe_tuner.conv((2, 3, 32, 32), (16, 3, 3, 3), stride=2),
        fe_tuner.sdpa((1, 2, 2, 64), (1, 2, 4096, 64)),
    ):
        yield [form.program(constant_weights=False) for form in all_forms(graph)]


def compiled_kernels(name):
    """Compiles the checker's kernels, and one kernel of each name. Returns the names."""
    gpu, kernels = cards.gpu(name), {}
    for programs in own_programs(gpu):
        for program in programs:
            for kernel in program.kernels:
                kernels.setdefault(kernel.name, kernel)
    assert compile_cubin(checking_kernels.source(), gpu.capability)
    return {each for each in kernels if f".text.{each}".encode() in compile_kernel(kernels[each], gpu.capability)}


@pytest.fixture(scope="module")
def compilations(pool):
    return {name: pool.submit(compiled_kernels, name) for name in cards.OTHERS}


@pytest.mark.parametrize("name", cards.OTHERS)
def test_our_kernels_compile_for_the_card(name, compilations):
    wanted = {"depthwise", "depthwise_wgrad", "sum_parts", "norm_sums", "norm_statistics", "group_norm"}
    wanted |= {"rearrange", "merge_splits"}
    compiled = compilations[name].result()
    assert wanted <= compiled
    on_tensor_cores = {"gathering_gemm", "banded_filter", "weight_gradient_parts", "weight_gradient_sum"}
    on_tensor_cores |= {f"attention_{part}" for part in ("forward", "merge", "query_gradient", "key_gradients")}
    assert "patch_gemm" not in compiled  # which only Hopper runs
    assert on_tensor_cores & compiled == (set() if name == "T4" else on_tensor_cores)  # they need capability 8.0


@pytest.mark.parametrize("name", cards.OTHERS)
def test_no_kernel_is_offered_that_is_too_large_for_the_card(name):
    limits, programs = cards.LIMITS[name], own_programs(cards.gpu(name))
    for kernel in (kernel for group in programs for program in group for kernel in program.kernels):
        assert kernel.threads <= 1024 and kernel.shared_bytes <= 1024 * limits.block_shared_kib
        if resident := re.search(r"#define RESIDENT (\d+)", kernel.source):
            assert int(resident[1]) <= min(limits.sm_blocks, limits.sm_threads // kernel.threads)


def refusal(name, graph, version=None):
    return cards.Card(name, version, forms=False).refusal(graph, builds=False)


@pytest.mark.parametrize(
    ("name", "graph", "cause"),
    [
        ("L4", fe_tuner.sdpa_backward((2, 4, 128, 256)), "less than or equal to 128"),
        ("T4", cases.with_feature("conv", "alone", "bfloat16"), "bfloat16_supported"),
    ],
)
def test_a_refusal_gives_cudnns_cause(name, graph, cause, pool):
    assert cause in pool.submit(refusal, name, graph).result().partition(f"{graph!r}: ")[2]


def first_guess_that_builds(name, graph):
    card = cards.Card(name)
    return card.refusal(graph) or str(card.planner(graph).listed()[0])


@pytest.mark.parametrize(("name", "size"), [("L4", 256), ("H100", 512)])
def test_a_backward_pass_that_cudnn_refuses_gets_our_kernels(name, size, pool):
    graph = fe_tuner.sdpa_backward((2, 4, 128, size))
    assert pool.submit(first_guess_that_builds, name, graph).result().startswith("attention kernel")


@pytest.mark.parametrize(
    ("capability", "cudnn", "lack"),
    [
        ("8.0", "9.18.1", None),
        ("8.9", "9.18.0", "ragged attention below compute capability 9.0 needs cuDNN 9.18.1 or later"),
        ("9.0", "9.5.0", None),
        ("9.0", "9.4.0", "ragged attention needs cuDNN 9.5 or later"),
        ("7.5", "9.29.0", "attention needs compute capability 8.0 or later"),
    ],
)
def test_what_ragged_attention_needs(capability, cudnn, lack):
    faults = (need.unmet(capability, cudnn) for need in RAGGED.needs)
    assert next((fault.partition(",")[0] for fault in faults if fault), None) == lack


@pytest.mark.parametrize(
    ("graph", "capability", "cudnn", "fault"),
    [
        (RAGGED, "12.0", "9.25.1", "crashes"),
        (RAGGED, "12.0", "9.26.0", None),
        (RAGGED, "9.0", "9.19.0", None),
        (fe_tuner.sdpa_backward((2, 4, 128, 128), ragged=True), "12.0", "9.25.1", None),
        (WIDE_VALUES, "12.0", "9.25.1", None),
        (WIDE_VALUES, "10.0", "9.23.0", None),
        (WIDE_VALUES, "10.0", "9.23.1", "wrong"),
        (WIDE_VALUES, "10.3", "9.28.1", "wrong"),
        (WIDE_VALUES, "10.0", "9.29.0", None),
        (RAGGED, "10.0", "9.28.1", None),
    ],
)
def test_where_an_engine_is_known_to_be_faulty(graph, capability, cudnn, fault):
    reasons = faulty_engines(graph, capability, cudnn).values()
    assert (reasons and all(fault in reason for reason in reasons)) if fault else not reasons


def plans_lost_to_a_fault(name, graph):
    """How many plans an older cuDNN keeps, and what it says to each of the others, as a stored recipe may name one."""
    card = cards.Card(name, "9.25.1")
    planner, answers = card.planner(graph), []
    kept = planner.listed()
    for program in cards.Card(name, "9.29.0").planner(graph).listed():
        if program not in kept:
            with pytest.raises(ValueError) as refused:
                card.build(planner, program)
            answers.append(str(refused.value))
    return len(kept), answers


@pytest.mark.parametrize(("name", "graph", "fault"), [("RTX 5090", RAGGED, "crashes"), ("B200", WIDE_VALUES, "wrong")])
def test_a_faulty_engine_is_neither_listed_nor_built(name, graph, fault, pool):
    kept, answers = pool.submit(plans_lost_to_a_fault, name, graph).result()
    assert kept and answers and all(fault in answer for answer in answers)


def is_refused_with_a_workspace_limit(deterministic):
    graph, description = fe_tuner.sdpa_backward((2, 4, 128, 64)), cards.Card("A100").description
    with patch.dict(os.environ, CUDNN_FRONTEND_ATTN_DP_WORKSPACE_LIMIT="0"):
        try:
            graph.to_cudnn(deterministic=deterministic, **description)
        except fe_tuner.SetupError as error:
            return "unset CUDNN_FRONTEND_ATTN_DP_WORKSPACE_LIMIT" in str(error)
    return False


def test_determinism_is_not_promised_under_a_workspace_limit(pool):
    is_affected = release(loader.libraries().version) >= (9, 25)
    assert list(pool.map(is_refused_with_a_workspace_limit, [False, True])) == [False, is_affected]


def guarded_by_the_frontend_alone(name):
    """The graphs with a composite node that the frontend guards against an engine, and we do not."""
    card, random, missed = cards.Card(name), Random(0), []
    from cudnn.sdpa.fwd.backend_guard import backend_engine_guard
    from cudnn.sdpa.graph_analyzer import analyze

    gpu, software, _ = card.platform
    for graph in (RAGGED, WIDE_VALUES, *(cases.random_attention_features(random, "sdpa", True) for _ in range(100))):
        if (graph.lengths or graph.ragged) and graph.q[2] > 1:
            pygraph = graph.to_cudnn(**card.description)
            pygraph.validate()
            # The frontend asks the real GPU for this.
            facts = dataclasses.replace(analyze(pygraph), device_cc=release(gpu.capability))
            assert facts.invalid is None or graph.mask or graph.bias  # it cannot read one that the queries share
            ours = graph.faulty_engines(gpu.capability, software.cudnn)
            if backend_engine_guard(pygraph, facts).keys() - ours.keys():
                missed.append(graph)
    return missed


@pytest.mark.parametrize("name", ["A100", "L4", "B200", "RTX 5090"])
def test_we_have_each_of_the_frontends_guards_for_a_composite_node(name, pool):
    assert pool.submit(guarded_by_the_frontend_alone, name).result() == []


@pytest.mark.parametrize(
    ("capability", "wanted"), [("10.3", "100"), ("12.1", "120"), ("10.1", "101"), ("9.0", "90a"), ("13.0", "130")]
)
def test_a_gpu_that_is_newer_than_nvrtc_gets_the_code_of_its_major_version(capability, wanted):
    of_nvrtc_12_8 = (50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120)
    assert architecture(capability, of_nvrtc_12_8) == wanted
