"""The copies and the separate epilogue, in Triton's interpreter, round each inner graph's definition."""

from random import Random

import pytest
from definitions import ACTIVATIONS
from kernel_cases import RULES, epilogue_case, form_case

import fe_tuner
from fe_tuner.candidates.forms.fusion import split_program
from fe_tuner.candidates.forms.remap_kernel import remap_kernel
from fe_tuner.candidates.forms.remap_layout import layout_of
from fe_tuner.candidates.forms.rules import all_forms, repack


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr("fe_tuner.candidates.forms.remap_kernel._MANY_LOADS", 0)
    monkeypatch.setattr("fe_tuner.candidates.forms.remap_layout._FEW_FOR_VECTORS", 0)
    monkeypatch.setattr("fe_tuner.candidates.forms.remap_layout._FEW_FOR_LARGE_TILES", 0)


@pytest.mark.parametrize(
    "fixtures", [(), ("as_if_large",), ("wide_offsets",), ("as_if_large", "wide_offsets")], ids=str
)
@pytest.mark.parametrize("rule", RULES)
def test_a_drawn_form(rule, fixtures, assert_right, request):
    for name in fixtures:
        request.getfixturevalue(name)
    assert_right(*form_case(Random(f"{rule}{fixtures}"), rule))


@pytest.mark.parametrize("pixels", [(8, 9), (7, 10), (5, 13)])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_transposition_in_tiles(dtype, pixels, assert_right, as_if_large):
    epilogue = {"epilogue": "y * s + b + skip, y", "operands": {"s": "sample", "b": "channel", "skip": "element"}}
    graph = fe_tuner.conv((2, 68, *pixels), (20, 68, 1, 1), dtype=dtype, **epilogue)
    form = next(form for form in all_forms(graph) if form.before and form.after and form.inner.layout == "nhwc")
    assert layout_of(form.before[0]).tile == 64 and layout_of(form.after[0]).tile
    assert_right(graph, form.program(False))


def test_a_sum_of_more_terms_than_load_at_once(assert_right):
    graph = fe_tuner.conv((1, 8, 9, 9), (2, 8, 7, 7), padding=3)
    form = next(form for form in all_forms(graph) if form.choices[0].kind == "sum_taps")
    assert_right(graph, form.program(False))


@pytest.mark.parametrize("seed", range(8))
def test_a_separate_epilogue(seed, assert_right, as_if_large):
    assert_right(*epilogue_case(Random(seed)))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(activation, assert_right, as_if_large):
    graph = fe_tuner.conv((2, 2, 30), (8, 2, 1), bias=True, activation=activation, dtype="float32", layout="nhwc")
    assert_right(graph, split_program(graph))


def test_sizes_share_a_compilation():
    graphs = (fe_tuner.conv((n, c, s, s), (c, c, 1, 1)) for n, c, s in [(2, 32, 16), (5, 128, 40), (3, 72, 24)])
    kernels = [remap_kernel(next(repack.forms(graph)).before) for graph in graphs]
    assert len({kernel.source for kernel in kernels}) == 1 and len({kernel.arguments for kernel in kernels}) == 3
